"""Record the forward pass of a torch-level graph, and work out what its caller can observe."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from minidynamo.lowering import graphs
from minidynamo.lowering.aliases import Alias, Memory
from minidynamo.lowering.graphs import CannotLower
from minidynamo.lowering.interpreter import Interpreter
from minidynamo.lowering.recorder import Recorder
from minidynamo.tensors import FakeMode, FakeTensor, NeedsData, torch_private
from minidynamo.tensors.operators import tensors_in


@dataclass(frozen=True)
class Input:
    """A tensor input, and what its state was at entry."""

    position: int
    fake: FakeTensor
    memory: Memory
    placeholder: Node
    grad_fn: Any
    required_grad: bool

    @property
    def gains_history(self) -> bool:
        """Whether autograd recorded a write to it."""
        return self.fake.grad_fn is not self.grad_fn and self.fake.grad_fn is not None

    @property
    def is_written_unnoticed(self) -> bool:
        """Whether it was written without a new version, as through `.data` or by batch norm."""
        return self.memory.is_written and torch_private.version_of(self.fake) == 0


class Recording:
    def __init__(
        self, graph_module: GraphModule, mode: FakeMode, examples: Any, in_place: bool
    ) -> None:
        self.graph_module, self.mode = graph_module, mode
        self.recorder = Recorder(mode, in_place)
        self.builder = self.recorder.builder
        self.interpreter = Interpreter(self.recorder)

        values = [mode.from_real(x) if isinstance(x, torch.Tensor) else x for x in examples]
        names = [node.name for node in graph_module.graph.find_nodes(op="placeholder")]
        self.placeholders = list(map(self.recorder.add_input, names, values))
        self.builder.find_symbols(self.placeholders)
        self.inputs = [
            Input(place, x, self.recorder.alias_of(x).memory, node, x.grad_fn, x.requires_grad)
            for place, (x, node) in enumerate(zip(values, self.placeholders, strict=True))
            if isinstance(x, FakeTensor)
        ]
        mode.observer = self.recorder
        try:
            self.outputs = self.interpreter.run(graph_module, values)
        except (CannotLower, NeedsData) as reason:
            raise CannotLower(str(reason), self.builder.tags["stack_trace"]) from reason
        finally:
            mode.observer = None

        self.returned: list[Alias] = [self.recorder.alias_of(x) for x in tensors_in(self.outputs)]
        memories = [alias.memory for alias in self.returned if alias.memory.placeholder is None]
        memories += [each.memory for each in self.inputs if each.gains_history]
        self.results: dict[Memory, Node] = {memory: memory.contents for memory in memories}
        """The memories that the compiled graph must return, with their final contents."""
        graphs.mark_results(self.results.values())
        self._check_that_autograd_state_can_be_rebuilt()
        self.inference_mode = self._choose_inference_mode()
        self._write_inputs_back()

    @property
    def differentiable(self) -> list[Memory]:
        """The results that must get an autograd history."""
        wanted = {alias.memory for alias in self.returned if alias.fake.requires_grad}
        return [
            memory
            for memory in self.results
            if memory.placeholder is not None or (memory in wanted and memory.root.requires_grad)
        ]

    def tensors_with_history(self) -> list[FakeTensor]:
        """Those from which the caller can start a backward pass."""
        return [*tensors_in(self.outputs), *(x.fake for x in self.inputs if x.gains_history)]

    def _choose_inference_mode(self) -> bool:
        """The inference mode in which the compiled graph has to run."""
        modes = {memory.root.is_inference() for memory in self.results}
        modes |= self.recorder.inference_modes_of_writes
        if len(modes) > 1:
            raise CannotLower("it has results from both inside and outside inference mode")
        return modes.pop() if modes else torch.is_inference_mode_enabled()

    def _check_that_autograd_state_can_be_rebuilt(self) -> None:
        for each in self.inputs:
            if each.gains_history and not each.memory.is_written:
                raise CannotLower("it changes the history of an input without writing to it")
            now = each.fake.grad_fn, each.fake.requires_grad
            if not each.gains_history and now != (each.grad_fn, each.required_grad):
                raise CannotLower("it changes whether an input requires grad")
        for alias in self.returned:
            root = alias.memory.root
            if alias.fake.requires_grad and torch_private.base_of(alias.fake) is not root:
                raise CannotLower("a result shares memory with a tensor that has another history")
            if (
                alias.fake.requires_grad
                and root.is_leaf
                and (alias.memory in self.results or not root.requires_grad)
            ):
                raise CannotLower("it makes a new leaf that requires grad")

    def _write_inputs_back(self) -> None:
        """Where autograd has to record the write, the wrapper does it."""
        for each in self.inputs:
            if each.memory.contents is not each.placeholder and not each.gains_history:
                self.recorder.store(each.memory)
