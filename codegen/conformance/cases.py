"""Small programs with awkward inputs. Together they use every kind of statement of the loop IR."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from minidynamo.codegen.ops import TYPES, type_name


class Case(NamedTuple):
    function: Callable[..., Any]
    inputs: tuple[torch.Tensor, ...]
    exact: bool = False
    """Whether not even rounding may differ."""
    dynamic: bool = False


def special(dtype: torch.dtype) -> torch.Tensor:
    if dtype.is_floating_point:
        finite = [0.0, -0.0, 0.3, -0.5, 1.0, -1.0, 1.5, 2.5, -7.25, 30.0]
        return torch.tensor([*finite, math.inf, -math.inf, math.nan], dtype=dtype)
    if dtype == torch.bool:  # Any byte but 0 is true.
        return torch.tensor([0, 1, 255], dtype=torch.uint8).view(dtype)
    limits = torch.iinfo(dtype)
    return torch.tensor([0, 1, 2, 7, -1, -3, -13, 100, limits.max, limits.min + 1]).to(dtype)


def pairs(dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    values = special(dtype)
    return values.repeat_interleave(len(values)), values.repeat(len(values))


def whole(*shape: int) -> torch.Tensor:
    """Small whole numbers, on which the order of a sum does not matter."""
    return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def arithmetic(x: Any, y: Any) -> Any:
    sums = x + y, x - y, x * y, -x, x.abs(), 3 - x, x * x + y, x**2, torch.where(x > y, x, y)
    rounded = x.floor(), x.ceil(), x.trunc(), x.round(), x.sign(), x.signbit(), x.isnan(), x.isinf()
    return *sums, *rounded, x == y, x != y, x < y, x <= y, x >= 1, x.logical_and(y), x.logical_not()


def extremes(x: Any, y: Any) -> Any:
    clamped = x.clamp(-1, 2), x.clamp(min=y), x.clamp(max=1), x.clamp(3, 2)
    return x.maximum(y), x.minimum(y), x.relu(), *clamped


def math_library(x: Any) -> Any:
    names = """exp exp2 expm1 log log2 log10 log1p erf erfc sin cos tan asin acos atan sinh cosh
    tanh asinh acosh atanh sqrt rsqrt reciprocal sigmoid"""
    return [getattr(torch, name)(x) for name in names.split()]


def powers(x: Any, y: Any, n: Any) -> Any:
    fixed = [x**e for e in (0, 1, 2, 3, 5, -1, -2, 0.5, -0.5, 1.7, -3)]
    return *fixed, x**y, 2**x, n**3, n**0.5, x.atan2(y), x.hypot(y)


def division(x: Any, y: Any) -> Any:
    both = x / y, x // y, x.div(y, rounding_mode="trunc")
    if x.is_floating_point():
        return *both, x % -2.5, x.fmod(1), x // 0.1, x.copysign(y)
    return *both, x % y, x.fmod(y), x // 7, x % 3


def bitwise(x: Any, y: Any) -> Any:
    shifts = () if x.dtype == torch.bool else (x << 3, x >> 2, x & 6)
    return x & y, x | y, x ^ y, ~x, x + y, x * y, x > y, x.maximum(y), *shifts


def casts(x: Any) -> Any:
    return [x.to(dtype, copy=True) for dtype in TYPES]


def folds(*dims: int) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        y = x * 2
        return y, y.sum(dims), y.mean(dims, keepdim=True) + 1, y.amax(dims), (y + 1).amin(dims)

    return function


def rows(x: Any) -> Any:
    several_passes = x.argmax(1), x.argmin(1), x.logsumexp(1), x.softmax(1), x.log_softmax(1)
    return x.sum(1), x.prod(1), x.amax(1), x.amin(1), x.amax(0), x.max(), *several_passes


def swap(x: Any, y: Any) -> Any:
    old = x.clone()
    return x.copy_(y * 2).sum(), y.copy_(old - old.mean(1, keepdim=True)).sum()


def pointwise(x: Any, y: Any) -> Any:
    return (x * y + 1).tanh()


def broadcast(x: Any, y: Any) -> Any:
    return x * 2 + y, (y * x).sum(1), (y - x).amax((0, 2))


def cases() -> dict[str, Case]:
    found, cube = {}, whole(6, 5, 7)
    for dtype in TYPES:
        name, (x, y) = type_name(dtype), pairs(dtype)
        numbers = torch.tensor([0, 1, -1, 0.5, 2.7, -2.7, 100.3, 127, -0.0]).double().to(dtype)
        found[f"casts of {name}"] = Case(casts, (numbers,), exact=True)
        if dtype != torch.bool:
            found[f"arithmetic of {name}"] = Case(arithmetic, (x, y), exact=True)
            found[f"extremes of {name}"] = Case(extremes, (x, y))
        if dtype.is_floating_point:
            found[f"math library of {name}"] = Case(math_library, (special(dtype).repeat(3),))
        else:
            found[f"bits of {name}"] = Case(bitwise, (x, y))
        if dtype in (torch.float32, torch.float64):
            found[f"division of {name}"] = Case(division, (x, y), exact=True)
        elif not dtype.is_floating_point and dtype != torch.bool:
            found[f"division of {name}"] = Case(division, (x, y.masked_fill(y == 0, 5)))
    for shape in [(), (1,), (0,), (3, 0, 2), (1, 1, 5), (1031,), (3, 515)]:
        found[f"size {shape}"] = Case(pointwise, (whole(*shape) / 7, whole(1, *shape)[0] / 5))
    for name, x in {
        "transposed": whole(7, 5, 6).permute(2, 1, 0),
        "sliced": whole(8, 11, 9)[1:7, ::2][:, :5, 2:],
        "expanded": whole(6, 1, 7).expand(6, 5, 7),
        "row": whole(7),
        "column": whole(6, 5, 1),
        "scalar": whole(),
    }.items():
        found[f"{name} operand"] = Case(broadcast, (x, cube))
    for dims in [(2,), (1,), (0,), (0, 2), (0, 1, 2)]:
        found[f"folds over {dims}"] = Case(folds(*dims), (cube,))
    return found | {
        "math library of int32": Case(math_library, (torch.arange(-3, 9).int().repeat(3),)),
        "powers": Case(powers, (*pairs(torch.float32), torch.arange(169))),
        "a long fold": Case(folds(0), (whole(70001),)),
        "folds of NaN and infinity": Case(rows, (torch.stack(pairs(torch.float32), 1),)),
        "softmax": Case(lambda x: ((x / 3).softmax(2), (x / 3).softmax(0)), (cube,)),
        "positions": Case(lambda x: (x.tril(1), x.flip(0, 2) + x.argmax(0)), (cube,)),
        "pieces": Case(lambda x: torch.cat([x + 1, x[:, :0], -x[:, 1:3]], 1) * 2, (cube,)),
        "writes to inputs": Case(swap, (whole(9, 8), whole(9, 16)[:, ::2])),
        "symbolic sizes": Case(lambda x: (x[1:] * x.size(1)).mean(2), (cube,), dynamic=True),
        "gradients": Case(pointwise, ((cube / 9).requires_grad_(), whole(7).requires_grad_())),
    }
