"""What Triton kernels call besides Triton (Inductor: `triton_helpers.py`).

A fold takes a block, and leaves one column of the same dtype.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as types of its own.

import triton
import triton.language as tl


@triton.jit
def negate(x):
    """Triton's `-x` may be `0 - x`, which loses the sign of a zero."""
    return x * tl.full([], -1, tl.int8).to(x.dtype)


@triton.jit
def maximum(a, b):
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a, b):
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def sum_over(block):
    return tl.sum(block, 1, keep_dims=True).to(block.dtype)


@triton.jit
def _multiply(a, b):
    return a * b


@triton.jit
def prod_over(block):
    return tl.reduce(block, 1, _multiply, keep_dims=True)


@triton.jit
def _unless_nan(block, extreme):
    """`tl.max` and `tl.min` skip a NaN. A sum of the NaNs alone is one, if there are any."""
    if block.dtype.is_floating():
        nan = sum_over(tl.where(block != block, block, 0))
        extreme = tl.where(nan != nan, nan, extreme)
    return extreme.to(block.dtype)


@triton.jit
def max_over(block):
    return _unless_nan(block, tl.max(block, 1, keep_dims=True))


@triton.jit
def min_over(block):
    return _unless_nan(block, tl.min(block, 1, keep_dims=True))


# Triton's own conversions would do on a GPU, but those of its interpreter round wrongly.


@triton.jit
def from_bfloat16(x):
    return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def to_bfloat16(x):
    bits = x.to(tl.uint32, bitcast=True)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return tl.where(x != x, 0x7FC0, rounded).to(tl.uint16).to(tl.bfloat16, bitcast=True)
