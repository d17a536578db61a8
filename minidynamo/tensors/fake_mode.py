"""Run torch code on fake tensors (PyTorch: `FakeTensorMode`).

A call such as `F.linear(x, weight)` goes through torch as usual: argument parsing, autocast,
autograd, and the composite ops that are written in terms of others. Only the ATen ops at the
bottom, which would touch data, arrive at `__torch_dispatch__`.
"""

import re
from dataclasses import replace
from typing import Any, Protocol

import torch

from minidynamo import plugins
from minidynamo.tensors import inference, operators, torch_private
from minidynamo.tensors.effects import NO_EFFECTS, Effects, effects_of
from minidynamo.tensors.fake_tensor import QUESTIONS, FakeTensor, Metadata, NeedsData, Storage
from minidynamo.tensors.inference import Outcome, caught_warnings, key_of_call
from minidynamo.tensors.numbers import SYMBOLIC, simplified, specialize
from minidynamo.tensors.overlap import refuse_overlapping_write
from minidynamo.tensors.ranges import guard_ranges
from minidynamo.tensors.shape_env import ShapeEnv

aten = torch.ops.aten

SUBSTITUTES: plugins.Table[Any, Any] = plugins.Table("substitutes")
"""The Python function that runs in the place of a torch-level one. See `substitutes.py`."""


def substitute_for(function: Any) -> Any:
    """A plug-in is asked for by the function's name, or for the whole family `_foreach_`."""
    name = getattr(function, "__name__", "")
    plugins.load(f"substitutes: {'foreach' if name.startswith('_foreach_') else name}")
    return SUBSTITUTES.get(function, function)


class Observer(Protocol):
    """Sees each ATen op that runs. The recorder in `lowering` is one."""

    def constant(self, fake: FakeTensor, real: torch.Tensor) -> None: ...

    def run_op(self, op: Any, args: Any, kwargs: Any) -> Any: ...


class FakeMode:
    def __init__(self) -> None:
        self.shape_env = ShapeEnv()
        self.observer: Observer | None = None
        self.op_names: set[str] = set()
        """The ATen ops that have run since this was last emptied."""
        self._effects = NO_EFFECTS
        self._outcomes: dict[Any, Outcome] = {}
        self._conjugates: dict[Storage, Storage] = {}
        """Each copy that stands for a lazily conjugated view, and the memory behind that view."""
        self._hooks_were_ignored: list[bool] = []

    def from_real(self, tensor: torch.Tensor, sizes: Any = None, layout: Any = None) -> FakeTensor:
        """A fake like `tensor`, but for a dict of symbolic `sizes`, or a whole other `layout`."""
        metadata = tensor.metadata if isinstance(tensor, FakeTensor) else Metadata.of(tensor)
        if sizes:
            size = tuple(sizes.get(dim, each) for dim, each in enumerate(metadata.size))
            metadata = metadata.resized(size) or replace(metadata, size=size)
        return self.make_input(layout or metadata, tensor.requires_grad, tensor.is_leaf)

    def inference_twin(self, fake: FakeTensor) -> FakeTensor:
        with self, torch_private.InferenceMode(True):
            twin = FakeTensor(self, fake.metadata, fake.fake_storage)
            twin.requires_grad = fake.requires_grad
            return twin

    def make_input(
        self, metadata: Metadata, requires_grad: bool = False, is_leaf: bool = True
    ) -> FakeTensor:
        with self, torch_private.InferenceMode(False):  # This also turns grad mode on.
            fake = FakeTensor(self, metadata, Storage(is_input=True))
            if requires_grad and not is_leaf:
                return Rejoined.apply(self.make_input(metadata, True), [fake])
            fake.requires_grad = requires_grad
            return fake

    def run(self, function: Any, args: Any, kwargs: Any = None) -> tuple[Any, Effects]:
        """Call a torch-level function on fakes. Raises `NeedsData` if that cannot be done."""
        outer = self._effects, self.shape_env.current_op
        self._effects = NO_EFFECTS
        self.shape_env.current_op = getattr(function, "__name__", None) or str(function)
        try:
            with caught_warnings() as caught:
                result = self.call(function, args, kwargs or {})
            return result, replace(self._effects, warned=True) if caught else self._effects
        finally:
            self._effects, self.shape_env.current_op = outer

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """`run`, without collecting effects and warnings."""
        function = substitute_for(function)
        self._conjugates.clear()
        with self:
            try:
                result = function(*args, **kwargs)
            except RuntimeError as error:
                result = _try_with_plain_numbers(error, function, args, kwargs)
        if self._conjugates:
            self._refuse_conjugated(result)
        if isinstance(result, torch.Size):
            return torch.Size(map(simplified, result))
        return operators.map_values(simplified, result)

    def __enter__(self) -> "FakeMode":
        """Inside the mode, even ops that take no tensor, such as `torch.zeros`, return fakes."""
        torch_private.push_dispatch_mode(self)
        # The user's hooks, such as those of an enclosing checkpoint, must not be given fakes.
        self._hooks_were_ignored.append(torch_private.ignore_saved_tensors_hooks(True))
        return self

    def __exit__(self, *exception: object) -> None:
        torch_private.ignore_saved_tensors_hooks(self._hooks_were_ignored.pop())
        torch_private.pop_dispatch_mode()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in QUESTIONS:
            return QUESTIONS[op](args[0].metadata, *args[1:], **kwargs)
        if torch_private.is_composite(op):  # Inference mode skipped it.
            with self:
                return torch_private.run_composite(op, args, kwargs)
        args, kwargs = operators.map_values(self._adopt, (args, kwargs))
        if op is aten.lift_fresh.default:
            return args[0]
        if op is aten._conj.default:
            return self._conjugate(args[0])
        self.op_names.add(operators.name_of(op))
        if self.shape_env.symbols:
            guard_ranges(self.shape_env, op, args, kwargs)
        effects = effects_of(op, args, kwargs)
        if effects is not NO_EFFECTS:
            self._add_effects(op, effects)
        return (self.observer or self).run_op(op, args, kwargs)

    def run_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Run one ATen or custom op on fakes directly: no autograd, no autocast, no observer."""
        if op.namespace != "aten":
            return self._run_custom_op(op, args, kwargs)
        if operators.is_view(op):
            return self._run_view(op, args, kwargs)
        if written := operators.written_tensors(op, args, kwargs):
            return self._run_write(op, args, kwargs, written)
        return operators.map_values(self._new_tensor, self.infer(op, args, kwargs))

    def infer(self, op: Any, args: Any, kwargs: Any) -> Any:
        """The metadata of the results of an ATen op, with no tensor made or changed."""
        args, kwargs = operators.map_values(_metadata_of, (args, kwargs))
        key = key_of_call(op, args, kwargs)
        outcome = self._outcomes[key] = (
            self._outcomes.get(key)
            or inference.by_view_rule(op, args, kwargs)
            or inference.by_size_rule(op, args, kwargs)
            or inference.by_probe(op, args, kwargs)
        )
        if outcome.warned:
            self._effects = replace(self._effects, warned=True)
        return outcome.results

    def _new_tensor(self, result: Any) -> Any:
        return FakeTensor(self, result, Storage()) if isinstance(result, Metadata) else result

    def _adopt(self, value: Any) -> Any:
        is_real = isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor)
        return self._constant(value) if is_real else simplified(value)

    def _constant(self, real: torch.Tensor) -> FakeTensor:
        """A real tensor is a constant that torch just made, as for `torch.tensor([1, 2])`."""
        fake = self._new_tensor(Metadata.of(real))
        if self.observer is not None:
            self.observer.constant(fake, real)
        return fake

    def _add_effects(self, op: Any, effects: Effects) -> None:
        self._effects |= effects
        if not effects.written.isdisjoint([*self._conjugates, *self._conjugates.values()]):
            raise NeedsData(f"{op} writes to memory that has a lazily conjugated view")

    def _conjugate(self, fake: FakeTensor) -> FakeTensor:
        """Inside a composite op or a derivative, a copy does as well as a view with a flag."""
        copy = self.__torch_dispatch__(aten._conj_physical.default, (), (fake,))
        self._conjugates[copy.fake_storage] = fake.fake_storage
        return copy

    def _refuse_conjugated(self, result: Any) -> None:
        if any(each.fake_storage in self._conjugates for each in operators.tensors_in(result)):
            raise NeedsData("its result is a lazily conjugated view")

    def _run_view(self, op: Any, args: Any, kwargs: Any) -> Any:
        storage = args[0].fake_storage
        is_restrided_input = op is aten.as_strided.default and storage.is_input
        if is_restrided_input and operators.bind(op, args, kwargs)["storage_offset"] is not None:
            raise NeedsData("it depends on where an input lies in its storage")
        results = self.infer(op, args, kwargs)
        # A view is an inference tensor if its base is one, whatever the current mode.
        with torch_private.InferenceMode(args[0].is_inference()):
            return operators.map_values(lambda each: FakeTensor(self, each, storage), results)

    def _run_write(self, op: Any, args: Any, kwargs: Any, written: list[FakeTensor]) -> Any:
        if not operators.changes_layout(op):
            refuse_overlapping_write(op, written, operators.tensors_in((args, kwargs)))
        results = self.infer(op, args, kwargs)
        if operators.name_of(op).startswith("_foreach_") or operators.out_names(op):
            # Some of these leave it to their kernels, which we do not run.
            torch.autograd.graph.increment_version(written)
        names, arguments = operators.returned_names(op), operators.bind(op, args, kwargs)
        returned = [
            self._new_tensor(result) if name is None else _update(op, arguments[name], result)
            for name, result in zip(names, results if len(names) > 1 else [results], strict=False)
        ]
        return tuple(returned) if len(returned) > 1 else returned[0] if returned else None

    def _run_custom_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        key_of_call(op, *operators.map_values(_metadata_of, (args, kwargs)))  # No process groups.
        implementation = torch_private.fake_implementation(op)
        if implementation is None:
            raise NeedsData(f"the custom op {op} has no fake implementation")

        def no_context() -> None:
            raise NeedsData(f"the shape of the result of {op} depends on data")

        outer = self.observer, self._effects
        self.observer = None
        try:
            with self, torch_private.fake_implementation_context(no_context):
                results = implementation(*args, **kwargs)
        except RuntimeError as error:
            raise NeedsData(f"the fake implementation of {op} failed: {error}") from error
        finally:
            self.observer, self._effects = outer
        if not all(
            each is None or isinstance(each, FakeTensor) for each in operators.values_in(results)
        ):
            raise NeedsData(f"{op} returns a Python value")
        return results


def _try_with_plain_numbers(error: RuntimeError, function: Any, args: Any, kwargs: Any) -> Any:
    """Only the words of an error from torch's C++ show that a fake or a symbol was the cause."""
    message = str(error)
    if re.search("data pointer|data is not allocated|tensor subclasses", message):
        raise NeedsData("it reads the memory of a tensor") from error
    if not re.search("concrete integers|SymInt|SymFloat|symbolic", message):
        raise error
    if not any(isinstance(each, SYMBOLIC) for each in operators.values_in((args, kwargs))):
        for each in operators.tensors_in((args, kwargs)):  # Then the symbol is one of their sizes.
            each.metadata.map(specialize)
    args, kwargs = operators.map_values(specialize, (tuple(args), kwargs))
    return function(*args, **kwargs)


def _metadata_of(value: Any) -> Any:
    return value.metadata if isinstance(value, FakeTensor) else value


def _update(op: Any, fake: Any, metadata: Metadata) -> FakeTensor:
    if operators.changes_layout(op) or metadata.size != fake.metadata.size:
        if fake.fake_storage.is_input and not torch_private.is_view(fake):
            raise NeedsData(f"{op} changes the shape of a tensor that the caller can see")
        fake.change_layout(metadata)
    return fake


class Rejoined(torch.autograd.Function):
    """Gives a tensor the history of another: a fake input a `grad_fn`, as the real one has."""

    @staticmethod
    def forward(ctx: Any, history: torch.Tensor, result: list[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return result[0]

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None]:
        return gradient, None
