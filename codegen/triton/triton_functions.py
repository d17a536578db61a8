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


# Triton's compiler takes the dividend of a signed `//` or `%` to be non-negative, and so gives
# wrong results on a range that begins below zero (its issue 7749). We divide magnitudes.


@triton.jit
def _magnitude(x):
    """Unsigned, since the least integer has no opposite."""
    if x.dtype.primitive_bitwidth == 64:
        magnitude = tl.abs(x).to(tl.uint64)
    else:
        magnitude = tl.abs(x.to(tl.int32)).to(tl.uint32)
    return magnitude


@triton.jit
def quotient(a, b):
    magnitude = (_magnitude(a) // _magnitude(b)).to(a.dtype)
    return tl.where((a < 0) == (b < 0), magnitude, negate(magnitude))


@triton.jit
def remainder(a, b):
    magnitude = (_magnitude(a) % _magnitude(b)).to(a.dtype)
    return tl.where(a < 0, negate(magnitude), magnitude)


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
