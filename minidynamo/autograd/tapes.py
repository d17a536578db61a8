"""Note the ATen ops that run on fakes, to ask about them or to run them again on real tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from minidynamo.lowering.graphs import CannotLower
from minidynamo.tensors import FakeMode, FakeTensor, torch_private
from minidynamo.tensors.operators import map_values, tensors_in


class TapedOp(NamedTuple):
    op: Any
    args: Any
    kwargs: Any
    result: Any
    grad_enabled: bool


class Tape:
    """Inside its `with` block, it stands between the fake mode and that mode's observer."""

    def __init__(self, mode: FakeMode) -> None:
        self.mode, self.observer = mode, mode.observer
        self.ops: list[TapedOp] = []
        self.constants: list[tuple[FakeTensor, torch.Tensor]] = []

    def __enter__(self) -> "Tape":
        self.mode.observer = self
        return self

    def __exit__(self, *exception: object) -> None:
        self.mode.observer = self.observer

    def constant(self, fake: FakeTensor, real: torch.Tensor) -> None:
        self.constants.append((fake, real))
        if self.observer:
            self.observer.constant(fake, real)

    def run_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = (self.observer or self.mode).run_op(op, args, kwargs)
        self.ops.append(TapedOp(op, args, kwargs, result, torch.is_grad_enabled()))
        return result

    def record(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Call a function that is under `allow_in_graph`, so that a replay need not."""
        self.arguments = tensors_in((args, kwargs))
        first = torch_private.next_autograd_sequence_number()
        caches = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # Or a cast could come from outside the tape.
        try:
            with self:
                self.result = self.mode.call(function, args, kwargs)
        finally:
            torch.set_autocast_cache_enabled(caches)
        made = tensors_in([self.result, *((each.args, each.kwargs) for each in self.ops)])
        if any(_is_from_a_function(each, first) for each in made):
            raise CannotLower("a function under allow_in_graph applies an autograd.Function")
        return self.result

    def play(self, args: Any, kwargs: Any, evaluate: Callable[[Any], Any]) -> Any:
        """Run the ops on real tensors. `evaluate` gives a symbolic number its value."""
        real = dict(zip(map(id, self.arguments), tensors_in((args, kwargs)), strict=True))
        real |= {id(fake): constant.clone() for fake, constant in self.constants}

        def look_up(value: Any) -> Any:
            return real[id(value)] if isinstance(value, FakeTensor) else evaluate(value)

        for op, args, kwargs, fakes, grad_enabled in self.ops:
            if op.namespace != "aten":  # A Function has applied it, which hides the grad mode.
                grad_enabled = any(each.requires_grad for each in tensors_in(fakes))
            with torch.set_grad_enabled(grad_enabled), torch_private.without_autocast():
                result = op(*map_values(look_up, args), **map_values(look_up, kwargs))
            real.update(zip(map(id, tensors_in(fakes)), tensors_in(result), strict=True))
        return map_values(look_up, self.result)


def _is_from_a_function(fake: FakeTensor, first: int) -> bool:
    """Its derivative is not that of its ops. A custom op's is, although it is applied by one."""
    node = fake.grad_fn
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        return False
    is_new = torch_private.sequence_number_of(node) >= first
    return is_new and not torch_private.is_of_custom_op(node)
