"""Torch-level functions that would go wrong on fake tensors, and what runs in their place."""

import operator
from typing import Any, cast

import torch

from minidynamo.tensors import operators
from minidynamo.tensors.fake_mode import SUBSTITUTES
from minidynamo.tensors.fake_tensor import FakeTensor, NeedsData
from minidynamo.tensors.numbers import SYMBOLIC


def _refuse(function: Any, reason: str) -> None:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NeedsData(f"{function.__name__} {reason}")

    SUBSTITUTES[function] = refuse


# These answer without running an op, so the mode would never hear of them.
_NEED_THE_REAL_TENSOR = """data_ptr untyped_storage storage storage_offset numpy tolist is_set_to
    is_shared is_pinned is_inference share_memory_ apply_ map_ map2_ __array__ __dlpack__ __repr__
    __format__ __reduce_ex__ __deepcopy__"""
_function: Any
for _name in _NEED_THE_REAL_TENSOR.split():
    _refuse(getattr(torch.Tensor, _name), "needs the real tensor")
for _function in (torch.from_numpy, torch.frombuffer, torch.from_dlpack):
    _refuse(_function, "shares memory with an object that is not a tensor")
for _function in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad):
    _refuse(_function, "runs autograd on real tensors")
for _function in (torch.Tensor.register_hook, torch.Tensor.retain_grad):
    _refuse(_function, "changes what a later backward pass does")


def _from_data(function: Any, place: int) -> None:
    """`torch.tensor` and its kin read their data directly, in C++."""

    def substitute(*args: Any, **kwargs: Any) -> Any:
        data: Any = args[place] if len(args) > place else kwargs.get("data", kwargs.get("obj"))
        if not isinstance(data, FakeTensor) and operators.tensors_in(data):
            raise NeedsData(f"{function.__name__} reads the values of the tensors in a list")
        if isinstance(data, SYMBOLIC) and len(args) > place:
            example = function(*args[:place], type(data.node.hint)(), *args[place + 1 :], **kwargs)
            result = example.new_full((), cast(Any, data))
            return result.requires_grad_(example.requires_grad)
        return function(*args, **kwargs)

    SUBSTITUTES[function] = substitute


for _function in (torch.tensor, torch.as_tensor, torch.asarray):
    _from_data(_function, 0)
_from_data(torch.Tensor.new_tensor, 1)


def _one_hot(tensor: Any, num_classes: Any = -1) -> Any:
    """On a tensor subclass, torch's own definition skips the check for classes out of range."""
    if num_classes == -1:
        raise NeedsData("the number of classes of one_hot depends on data")
    if tensor.dtype is not torch.int64:
        raise RuntimeError("one_hot is only applicable to index tensor of type LongTensor.")
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter(-1, tensor.unsqueeze(-1), 1)


SUBSTITUTES[torch.nn.functional.one_hot] = _one_hot


def _max_pool1d(function: Any) -> None:
    """Without gradients, a real CPU tensor gets a kernel whose result is always contiguous. A
    tensor subclass gets the two-dimensional one, which keeps the layout of its input."""

    def substitute(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if isinstance(result, tuple) or result.requires_grad or result.device.type != "cpu":
            return result
        return result.contiguous()

    SUBSTITUTES[function] = substitute


for _function in (torch.max_pool1d, torch.nn.functional.max_pool1d):
    _max_pool1d(_function)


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
