"""The NumPy callables that are recorded, and what must be known about each.

A callable is listed only if the shape and dtype of its result depend on no data: `unique`,
`nonzero` and `linalg.eig` are not. Its first few arguments are *data*, which may be arrays or
changing numbers. The others, such as an axis or a shape, have to be constants.
"""

import operator
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from minidynamo.tensors.torch_private import let_fx_print

ALL = 99


@dataclass(frozen=True)
class Listed:
    function: Any
    data_count: int
    """How many of its first positional arguments are data."""
    skips_first: bool = False
    """Whether the very first is a constant all the same, as the shape of `full` is."""
    may_raise: bool = False
    """Whether some data make it fail, as an index out of range or a singular matrix does."""
    writes_first: bool = False
    method: str | None = None
    """The name by which a graph calls it, if it is a method."""
    is_question: bool = False
    """It answers from shapes and dtypes alone, and needs no node."""


DATA_KEYWORDS = frozenset(
    "a a_max a_min append b fill_value initial max mean min out prepend weights where x y".split()
)
SCALAR_TYPES = [
    cls for cls in dict.fromkeys(numpy.sctypeDict.values()) if numpy.dtype(cls).kind in "biufc"
]

IN_PLACE = {
    getattr(operator, f"__{name}__"): getattr(operator, f"__i{name}__")
    for name in "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor".split()
}

LISTED: dict[int, Listed] = {}


def add(owner: Any, data_count: int, names: str, **traits: bool) -> None:
    for name in names.split():
        if function := getattr(owner, name, None):  # Older versions of NumPy lack a few.
            method = name if isinstance(owner, type) else None
            LISTED[id(function)] = Listed(function, data_count, method=method, **traits)


REDUCTIONS = "all any argmax argmin cumprod cumsum max mean min prod std sum trace var"
SHAPING = "astype copy diagonal ravel repeat reshape round squeeze swapaxes transpose argsort"

add(numpy, 0, "arange empty eye identity ones tri zeros")
add(numpy, 1, f"{REDUCTIONS} {SHAPING} amax amin around argpartition count_nonzero ptp sort")
add(numpy, 1, "nanmax nanmean nanmin nanprod nanstd nansum nanvar diff nancumprod nancumsum")
add(numpy, 1, "array asanyarray asarray ascontiguousarray asfortranarray")
add(numpy, 1, "empty_like ones_like zeros_like angle imag real sinc isneginf isposinf isreal")
add(numpy, 1, "array_split broadcast_to expand_dims flip fliplr flipud hsplit matrix_transpose")
add(numpy, 1, "moveaxis pad partition roll rot90 split tile unstack vsplit diag tril triu")
add(numpy, 1, "block column_stack concatenate dstack hstack stack vstack median nan_to_num")
add(numpy, 2, "append convolve correlate cross dot inner isclose isin kron linspace logspace")
add(numpy, 2, "outer polyval searchsorted tensordot trapezoid vdot full_like")
add(numpy, 3, "clip interp select where")
add(numpy, ALL, "atleast_1d atleast_2d atleast_3d einsum meshgrid")
add(numpy, 2, "full", skips_first=True)
add(numpy, 0, "indices tril_indices triu_indices bartlett blackman hamming hanning kaiser")
add(numpy, 2, "corrcoef cov")
add(numpy, 1, "gradient delete")
add(numpy, 1, "average nanargmax nanargmin", may_raise=True)
add(numpy, 2, "choose digitize percentile quantile take take_along_axis", may_raise=True)
add(numpy, 2, "copyto fill_diagonal", writes_first=True)
add(numpy, 3, "put put_along_axis putmask", writes_first=True, may_raise=True)
add(numpy, 1, "iscomplexobj isrealobj ndim shape size", is_question=True)
add(numpy, ALL, "result_type", is_question=True)
add(numpy.lib.stride_tricks, 1, "sliding_window_view")

add(numpy.fft, 1, "fft fft2 fftn fftshift ifft ifft2 ifftn ifftshift irfft irfft2 rfft rfft2")
add(numpy.fft, 0, "fftfreq rfftfreq")
add(numpy.linalg, 1, "det diagonal matrix_transpose multi_dot norm slogdet trace vector_norm")
add(numpy.linalg, 2, "cross matmul outer tensordot vecdot")
add(numpy.linalg, 1, "cholesky cond eigh eigvalsh inv matrix_norm", may_raise=True)
add(numpy.linalg, 1, "matrix_power matrix_rank pinv qr svd svdvals tensorinv", may_raise=True)
add(numpy.linalg, 2, "solve tensorsolve", may_raise=True)

for _cls in (numpy.ndarray, numpy.generic):
    add(_cls, 1, f"{REDUCTIONS} {SHAPING} conj conjugate flatten view")
    add(_cls, 3, "clip")
add(numpy.ndarray, 2, "dot searchsorted")
add(numpy.ndarray, 2, "take", may_raise=True)
add(numpy.ndarray, 1, "partition sort", writes_first=True)
add(numpy.ndarray, 2, "fill", writes_first=True)
add(numpy.ndarray, 3, "put", writes_first=True, may_raise=True)

# A ufunc is the first argument of its own methods.
add(numpy.ufunc, 2, "accumulate reduce", may_raise=True)
add(numpy.ufunc, 3, "outer reduceat", may_raise=True)
add(numpy.ufunc, 4, "at", may_raise=True)
for _name, _ufunc in vars(numpy).items():
    if isinstance(_ufunc, numpy.ufunc):
        add(numpy, _ufunc.nargs, _name)
if not hasattr(numpy.add, "__module__"):  # NumPy 2.1
    let_fx_print(numpy.ufunc, "numpy")
for _cls in SCALAR_TYPES:
    LISTED[id(_cls)] = Listed(_cls, 1)

# The crossings. `torch.tensor` and its like are torch's own ops unless they are given an array.
add(torch, 1, "from_numpy")
add(torch.Tensor, 1, "numpy")


def syntax(function: Any) -> Listed:
    """An operator, a subscript, an attribute, or `torch.tensor` and its like."""
    if function is operator.setitem:
        return Listed(function, 3, writes_first=True)
    return Listed(function, 2, writes_first=function in IN_PLACE.values())


def why_unrecorded(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """The forms of listed functions whose shape depends on data, or that write in passing."""
    if function is numpy.where and len(args) == 1:
        return "the shape of its result depends on data"
    if function is numpy.nan_to_num and (len(args) > 1 or not kwargs.get("copy", True)):
        return "it may overwrite its argument"
    if function in (numpy.median, numpy.percentile, numpy.quantile):
        if len(args) > 3 or kwargs.get("overwrite_input"):
            return "it may overwrite its argument"
    return None


def written_arguments(listed: Listed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    if listed.function is numpy.ufunc.at:
        return [args[1]]
    written = [args[0]] if listed.writes_first and args else []
    if isinstance(listed.function, numpy.ufunc):
        written += args[listed.function.nin :]
    out = kwargs.get("out")
    return [*written, *out] if isinstance(out, tuple) else [*written, out]
