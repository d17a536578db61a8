"""What runs on fakes in the place of functions that would specialize a size, or go wrong."""

import math
import operator
from typing import Any

import torch

from minidynamo.tensors import FakeTensor, NeedsData, hint_of, operators
from minidynamo.tensors.fake_mode import SUBSTITUTES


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
        listed = [list(each) if isinstance(each, tuple) else each for each in options]
        hints = operators.map_values(hint_of, listed)
        dtype = torch.nn.functional.interpolate(example, *hints).dtype
    count = input.dim() - 2
    scales: list[Any] = [None] * count
    if size is None:
        scales = [float(each) for each in _repeated(scale_factor, count)]
        size = [
            n * int(by) if by.is_integer() else math.trunc(n * by)
            for n, by in zip(input.shape[2:], scales, strict=True)
        ]
    name = "_upsample_nearest_exact" if mode == "nearest-exact" else f"upsample_{mode}"
    op = getattr(operators.aten, f"{name}{count}d").default
    corners = () if mode.startswith("nearest") else (bool(align_corners),)
    return op(input.to(dtype), _repeated(size, count), *corners, *scales)


def _repeated(value: Any, count: int) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] * count


SUBSTITUTES[torch.nn.functional.interpolate] = _interpolate


def _one_hot(tensor: Any, num_classes: Any = -1) -> Any:
    """On a tensor subclass, torch's own definition skips the check for classes out of range."""
    if num_classes == -1:
        raise NeedsData("the number of classes of one_hot depends on data")
    if tensor.dtype is not torch.int64:
        raise RuntimeError("one_hot is only applicable to index tensor of type LongTensor.")
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter(-1, tensor.unsqueeze(-1), 1)


SUBSTITUTES[torch.nn.functional.one_hot] = _one_hot


def _make_contiguous(pool: Any) -> None:
    """Without gradients, a real CPU tensor gets a kernel whose result is always contiguous. A
    tensor subclass gets the two-dimensional one, which keeps the layout of its input."""

    def substitute(*args: Any, **kwargs: Any) -> Any:
        result = pool(*args, **kwargs)
        if isinstance(result, tuple) or result.requires_grad or result.device.type != "cpu":
            return result
        return result.contiguous()

    SUBSTITUTES[pool] = substitute


_make_contiguous(torch.max_pool1d)
_make_contiguous(torch.nn.functional.max_pool1d)


def _select_symbolic(tensor: Any, index: Any) -> tuple[Any, Any]:
    """Apply the symbolic integers of a subscript, which torch would turn into plain ones."""
    items = list(index) if type(index) is tuple else [index]
    if not isinstance(tensor, FakeTensor) or not any(isinstance(x, torch.SymInt) for x in items):
        return tensor, index
    widths = [_dimensions_indexed(item) for item in items]
    kept, dim, rank = [], 0, tensor.dim()
    for item, width in zip(items, widths, strict=True):
        if isinstance(item, torch.SymInt):
            tensor = tensor.select(dim, item)
        else:
            kept.append(item)
            dim += rank - sum(widths) if item is ... else width
    return tensor, tuple(kept)


def _dimensions_indexed(item: Any) -> int:
    if item is None or item is ... or isinstance(item, bool):
        return 0
    is_mask = isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8)
    return item.dim() if is_mask else 1


def _getitem(tensor: Any, index: Any) -> Any:
    selected, rest = _select_symbolic(tensor, index)
    if selected is not tensor and all(each is ... or _is_whole(each) for each in rest):
        return selected
    return selected[rest]


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def _setitem(tensor: Any, index: Any, value: Any) -> None:
    operator.setitem(*_select_symbolic(tensor, index), value)


SUBSTITUTES[operator.getitem] = SUBSTITUTES[torch.Tensor.__getitem__] = _getitem
SUBSTITUTES[operator.setitem] = SUBSTITUTES[torch.Tensor.__setitem__] = _setitem
