"""What runs on fakes in place of `interpolate` and the `_foreach_` ops, to keep sizes symbolic."""

import math
from typing import Any

import torch

from minidynamo.tensors import FakeTensor, hint_of, operators
from minidynamo.tensors.fake_mode import SUBSTITUTES


def _unroll_foreach(name: str) -> None:
    """A loop over the tensors fuses with its neighbours, and keeps a learning rate symbolic."""
    function, method = getattr(torch, f"_foreach_{name}"), getattr(torch.Tensor, name)

    def substitute(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        lists = [each for each in args if isinstance(each, list | tuple)]
        if (
            not tensors
            or any(len(each) != len(tensors) for each in lists)
            or kwargs.keys() - {"alpha", "value"}
        ):
            return function(tensors, *args, **kwargs)
        results = []
        for place, tensor in enumerate(tensors):
            operands = [each[place] if isinstance(each, list | tuple) else each for each in args]
            scale = {"value": operands.pop()} if name.startswith("addc") and len(args) == 3 else {}
            results.append(method(tensor, *operands, **scale, **kwargs))
        return tensors if name.endswith("_") else tuple(results)

    SUBSTITUTES[function] = substitute


_UNROLLED = "add sub mul div addcmul addcdiv lerp neg abs sign sqrt rsqrt reciprocal"
for _name in _UNROLLED.split():
    _unroll_foreach(_name)
    _unroll_foreach(f"{_name}_")


def _interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Any:
    """Torch works out the new size in C++ that knows no symbolic sizes."""
    options = (size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    is_symbolic = isinstance(input, FakeTensor) and input.metadata.is_symbolic
    if not is_symbolic or mode == "area" or recompute_scale_factor or antialias:
        return torch.nn.functional.interpolate(input, *options)
    # Torch checks the arguments, and autocast picks the dtype, on an example without symbols.
    with type(input.fake_mode)() as unobserved:
        example = unobserved.make_input(input.metadata.map(hint_of))
        hints = operators.map_values(hint_of, tuple(map(_listed, options)))
        dtype = torch.nn.functional.interpolate(example, *hints).dtype
    count = input.dim() - 2
    scales: list[Any] = [None] * count
    if size is None:
        scales = [float(each) for each in _repeated(scale_factor, count)]
        size = [
            n * int(by) if by.is_integer() else math.trunc(n * by)
            for n, by in zip(input.shape[2:], scales, strict=True)
        ]
    name = (
        f"_upsample_nearest_exact{count}d"
        if mode == "nearest-exact"
        else f"upsample_{mode}{count}d"
    )
    corners = () if mode.startswith("nearest") else (bool(align_corners),)
    return getattr(operators.aten, name).default(
        input.to(dtype), _repeated(size, count), *corners, *scales
    )


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _repeated(value: Any, count: int) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] * count


SUBSTITUTES[torch.nn.functional.interpolate] = _interpolate
