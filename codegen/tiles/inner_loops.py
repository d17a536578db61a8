"""Find the C function that does the work of a NumPy call on one row of elements.

Most are taken out of NumPy's own ufuncs. For `log`, `sin` and their like, glibc's vector math is
several times faster where it exists, and is what the C target calls too. The rest are written in
`runtime/tiles/loops.c`.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidynamo import _tiles
from minidynamo.codegen.support import tiles

Loop = tuple[int, int]
"""The address of the function, and of the data that it is called with."""

RUNNER = ctypes.CDLL(_tiles.__file__)
_VERSION = ("plain", "wide", "widest")[RUNNER.best_version()]
"""Of our loops: for any processor, for one with AVX2, or for one with AVX-512."""

_PARTLY_OURS = (np.add, np.subtract, np.multiply, np.maximum, np.minimum)
"""Our loops take the common layouts of floats, and hand the others on to NumPy's."""

_C_NAMES = {"power": "pow"}
_VECTOR_MATH = frozenset(
    "exp exp2 expm1 log log2 log1p erf erfc pow hypot "
    "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh".split()
)
"""Not `log10`, which misses powers of ten, so that `floor(log10(x))` would miscount digits."""


def find_loop(function: Any, dtypes: Sequence[np.dtype]) -> Loop | None:
    """For operands of `dtypes`, of which the last is the result."""
    codes = [dtype.str[1:] for dtype in dtypes]  # "f4" is float32, and "b1" is bool.
    match function:
        case np.copyto if codes[0] == codes[1]:
            return own_loop(f"copy_u{dtypes[0].itemsize}")
        case np.copyto:
            return own_loop(f"cast_{codes[0]}_{codes[1]}")
        case np.add if codes == ["f8", "f4", "f8"]:
            return own_loop("add_f8_f4")
        case np.ufunc():
            return _ufunc_loop(function, dtypes)
        case tiles.select if codes == ["b1", *[codes[-1]] * 3]:
            return own_loop(f"select_u{codes[-1][1:]}")
        case tiles.convert_half:
            return own_loop(f"from_{codes[0]}" if codes[1] == "f4" else f"to_{codes[1]}")
        case tiles.negate if codes[0] == codes[1]:
            return own_loop(f"negate_{codes[0].replace('i', 'u')}")
        case tiles.truncated_quotient if len(set(codes)) == 1:
            return own_loop(f"quotient_{codes[0]}")
        case tiles.erf | tiles.erfc if codes[0] == codes[1]:
            name = function.__name__
            return vector_math(name, 1, codes[0]) or own_loop(f"scalar_{name}_{codes[0]}")
    return None


def own_loop(name: str, data: int = 0) -> Loop | None:
    loop = ctypes.cast(getattr(RUNNER, f"{name}_{_VERSION}", 0), ctypes.c_void_p).value
    return (loop, data) if loop else None


def _ufunc_loop(ufunc: np.ufunc, dtypes: Sequence[np.dtype]) -> Loop | None:
    *operands, result = (dtype.char for dtype in dtypes)
    types, code = f"{''.join(operands)}->{result}", dtypes[-1].str[1:]
    if ufunc.signature or types not in ufunc.types:
        return None
    loop = _tiles.ufunc_loop(ufunc, ufunc.types.index(types))
    if loop is None or getattr(np, ufunc.__name__, None) is not ufunc:
        return loop
    if ufunc in _PARTLY_OURS and len(set(dtypes)) == 1:
        return own_loop(f"{ufunc.__name__}_{code}", loop[0]) or loop
    name = _C_NAMES.get(ufunc.__name__, ufunc.__name__.replace("arc", "a"))
    return vector_math(name, ufunc.nin, code) or loop


def address_of(library: str, name: str) -> int | None:
    try:
        return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None


@functools.cache
def vector_math(name: str, arity: int, code: str) -> Loop | None:
    """A vectorized version of a function of the C library: ours, or glibc's for this processor."""
    family, width = ("e", 64) if _VERSION == "widest" else ("d", 32)
    lanes, suffix = (width // 4, "f") if code == "f4" else (width // 8, "")
    if name not in _VECTOR_MATH or code not in ("f4", "f8"):
        return None
    address = address_of("libmvec.so.1", f"_ZGV{family}N{lanes}{'v' * arity}_{name}{suffix}")
    caller = "wave" if name in ("sin", "cos") else "unary" if arity == 1 else "binary"
    from_glibc = own_loop(f"{caller}_{code}", address) if address else None
    return own_loop(f"{name}_{code}") or from_glibc
