"""Torch-level functions that would go wrong on fake tensors, and what runs in their place."""

from typing import Any, cast

import torch
from torch.nn import functional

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
for _function in (functional.one_hot, functional.max_pool1d, torch.max_pool1d):
    _refuse(_function, "acts differently on a fake tensor")  # A plug-in has substitutes.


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
