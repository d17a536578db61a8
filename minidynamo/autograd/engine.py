"""The private names of torch's autograd engine, each behind a public one.

When a new release of torch moves something, mend this file or `tensors/torch_private.py`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

_C: Any = torch._C
Function = Callable[..., Any]

next_autograd_sequence_number = _C._autograd._get_sequence_nr
preserving_version = torch.autograd._unsafe_preserve_version_counter
saved_tensors_hooks = functools.partial(_C._autograd._top_saved_tensors_default_hooks, False)
backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
backward_fills_every_grad = torch.autograd._is_checkpoint_valid
is_batched_by_autograd = _C._functorch.is_legacy_batchedtensor
replaying_views = torch.autograd._force_original_view_tracking


def sequence_number_of(grad_fn: Any) -> int:
    return grad_fn._sequence_nr()


def forward_results_of(grad_fn: Any) -> Sequence[Any]:
    """The `shape` and `dtype` of each tensor whose gradient this autograd node receives."""
    return grad_fn._input_metadata


def runs_only_once(grad_fn: Any) -> bool:
    """Whether a backward pass frees something of the node's, so that a second one raises."""
    for name in fields_for_saving(grad_fn):
        saved = getattr(grad_fn, name)
        if any(x.data is not None for x in (saved if type(saved) is tuple else [saved]) if x):
            return True
    return type(grad_fn).__name__ == "CopySlices"  # It frees the node that it wraps.


def fields_for_saving(grad_fn: Any) -> list[str]:
    return [name for name in dir(grad_fn) if name.startswith("_raw_saved_")]


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd takes this one to be a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


@contextlib.contextmanager
def outside_batched_gradients() -> Iterator[None]:
    """`is_grads_batched=True` forbids `backward()`. Batched tensors work outside it as well."""
    depth = _C._vmapmode_increment_nesting()
    for _ in range(depth):
        _C._vmapmode_decrement_nesting()
    try:
        yield
    finally:
        for _ in range(depth - 1):
            _C._vmapmode_increment_nesting()


def _batch_level() -> int:
    _C._vmapmode_increment_nesting()
    return _C._vmapmode_decrement_nesting()


def unbatched(tensor: Any) -> Any:
    """The tensor behind a gradient of `is_grads_batched=True`. Any other value passes through."""
    if tensor is None or not is_batched_by_autograd(tensor):
        return tensor
    return torch._remove_batch_dim(tensor, _batch_level(), 1, 0)


def batched_like(tensor: Any, original: Any) -> Any:
    """Undo `unbatched(original)`."""
    if original is None or not is_batched_by_autograd(original):
        return tensor
    return torch._add_batch_dim(tensor, 0, _batch_level())


def hidden_from_dynamo(function: Function) -> Function:
    """If torch.compile has made the graph, its frame hook is still on when autograd calls us."""
    skip = _C._dynamo.eval_frame._FrameAction.SKIP
    with_callees = _C._dynamo.eval_frame._FrameExecStrategy(skip, skip)
    _C._dynamo.eval_frame.set_code_exec_strategy(function.__code__, with_callees)
    return function


def is_of_custom_op(grad_fn: Any) -> bool:
    return type(grad_fn).__name__.startswith("GeneratedBackwardFor")


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1
