"""`torch._foreach_add_` and the like, as loops over their tensors.

They exist to save eager its calls. A loop of plain ops fuses with its neighbours, so that an
optimizer makes one pass over each parameter. It is also what eager does on the CPU.
"""

from collections.abc import Callable
from typing import Any

import torch

from minidynamo.tensors import hint_of, torch_private
from minidynamo.tensors.fake_mode import SUBSTITUTES
from minidynamo.tensors.operators import map_values
from minidynamo.tracer.models.markers import give_up
from minidynamo.tracer.registry import polyfill

# For most, the op on one tensor is the method of the same name.
OTHER_OPS: dict[str, Callable[..., Any]] = {
    "maximum": torch.Tensor.clamp_min,
    "maximum_": torch.Tensor.clamp_min_,
    "minimum": torch.Tensor.clamp_max,
    "minimum_": torch.Tensor.clamp_max_,
    "norm": torch.linalg.vector_norm,
    "pow": torch.pow,
}
KEYWORDS = {"alpha", "value", "ord", "dtype", "non_blocking"}


def example_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.ones([1] * value.dim(), dtype=value.dtype, device="cpu")
    return hint_of(value)


def unroll(function: Any, name: str, op: Callable[..., Any]) -> None:
    def substitute(*args: Any, **kwargs: Any) -> Any:
        lengths = {len(each) for each in args if isinstance(each, list | tuple)}
        has_scale = name.startswith("addc") and len(args) == 4
        is_plain = kwargs.keys() <= KEYWORDS and not (has_scale and torch.is_tensor(args[3]))
        if len(lengths) != 1 or 0 in lengths or not is_plain:
            return function(*args, **kwargs)  # It raises, or it is left as one op.
        with torch_private.without_dispatch_to_python():  # It refuses more than a loop would.
            function(*map_values(example_of, args), **map_values(example_of, kwargs))
        results = []
        for place in range(lengths.pop()):
            operands = [each[place] if isinstance(each, list | tuple) else each for each in args]
            scale = {"value": operands.pop()} if has_scale else {}
            results.append(op(*operands, **scale, **kwargs))
        return args[0] if name.endswith("_") else tuple(results)

    SUBSTITUTES[function] = substitute


for _name in (each.removeprefix("_foreach_") for each in dir(torch) if "_foreach_" in each):
    if _op := OTHER_OPS.get(_name) or getattr(torch.Tensor, _name, None):
        unroll(getattr(torch, f"_foreach_{_name}"), _name, _op)


@polyfill(torch_private.group_tensors)
def group_by_device_and_dtype(lists: Any, with_indices: bool = False) -> Any:
    """The first list decides. One that is empty stays so in each group."""
    groups: dict[Any, Any] = {}
    if not lists or not lists[0] or any(len(each) not in (0, len(lists[0])) for each in lists):
        give_up("grouping lists of tensors that differ in length")
    for index, first in enumerate(lists[0]):
        key = first.device, first.dtype
        if key not in groups:
            groups[key] = [[] for _ in lists], []
        for group, tensors in zip(groups[key][0], lists, strict=True):
            if tensors:
                if not goes_with(tensors[index], first):
                    give_up("grouping tensors that differ in device or dtype")
                group.append(tensors[index])
        if with_indices:
            groups[key][1].append(index)
    return groups


def goes_with(tensor: Any, first: Any) -> bool:
    """A count of steps may be on the CPU, and have a dtype of its own."""
    if tensor is None or (tensor.device == first.device and tensor.dtype is first.dtype):
        return True
    is_near = tensor.is_cpu or tensor.device == first.device
    return is_near and tensor.dtype in (torch.float32, torch.float64)
