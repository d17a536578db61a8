"""Note the ATen ops of a function under `allow_in_graph`, so that a replay need not call it."""

from collections.abc import Callable
from typing import Any

import torch

from minidynamo.lowering.graphs import CannotLower
from minidynamo.lowering.recorder import Recorder
from minidynamo.tensors import FakeTensor, torch_private
from minidynamo.tensors.operators import map_values, tensors_in


class Tape:
    """Stands between the fake mode and the recorder for one call."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder: Any = recorder
        self._steps: list[tuple[Any, Any, Any, bool | None, Any]] = []
        """The op, its arguments, the grad mode, and its result. A custom op is applied by an
        `autograd.Function`, which hides the grad mode. It shows later, in the results."""

    def record(self, function: Any, args: Any, kwargs: Any) -> Any:
        mode, caches = self._recorder.mode, torch.is_autocast_cache_enabled()
        self._arguments = tensors_in((args, kwargs))
        first = torch_private.next_autograd_sequence_number()
        mode.observer = self
        torch.set_autocast_cache_enabled(False)  # Or a cast could come from outside the tape.
        try:
            self._result = mode.call(function, args, kwargs)
        finally:
            torch.set_autocast_cache_enabled(caches)
            mode.observer, self._recorder = self._recorder, None
        made = tensors_in([self._result, *(step[1:3] for step in self._steps)])
        if any(_is_from_a_function(each, first) for each in made):
            raise CannotLower("a function under allow_in_graph applies an autograd.Function")
        return self._result

    def constant(self, fake: FakeTensor, real: torch.Tensor) -> None:
        self._recorder.constant(fake, real)
        self._steps.append((real.clone, (), {}, False, fake))

    def run_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = self._recorder.run_op(op, args, kwargs)
        grad_enabled = torch.is_grad_enabled() if op.namespace == "aten" else None
        self._steps.append((op, args, kwargs, grad_enabled, result))
        return result

    def play(self, args: Any, kwargs: Any, evaluate: Callable[[Any], Any]) -> Any:
        """Run the ops on real tensors. `evaluate` gives a symbolic number its value."""
        real = dict(zip(map(id, self._arguments), tensors_in((args, kwargs)), strict=True))

        def look_up(value: Any) -> Any:
            return real[id(value)] if isinstance(value, FakeTensor) else evaluate(value)

        for op, args, kwargs, grad_enabled, fakes in self._steps:
            if grad_enabled is None:
                grad_enabled = any(each.requires_grad for each in tensors_in(fakes))
            with torch.set_grad_enabled(grad_enabled), torch_private.without_autocast():
                result = op(*map_values(look_up, args), **map_values(look_up, kwargs))
            real.update(zip(map(id, tensors_in(fakes)), tensors_in(result), strict=True))
        return map_values(look_up, self._result)


def _is_from_a_function(fake: FakeTensor, first: int) -> bool:
    """Its derivative is not that of its ops. A custom op's is, although it is applied by one."""
    node = fake.grad_fn
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        return False
    is_new = torch_private.sequence_number_of(node) >= first
    return is_new and not torch_private.is_of_custom_op(node)
