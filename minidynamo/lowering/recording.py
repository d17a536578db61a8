"""Run a torch-level graph on fakes under a recorder, and work out what its caller can observe."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from minidynamo import tensors
from minidynamo.lowering import graphs
from minidynamo.lowering.aliases import Memory
from minidynamo.lowering.graphs import CannotLower, NeedsPlugin
from minidynamo.lowering.recorder import Recorder
from minidynamo.plugins import Table
from minidynamo.tensors import FakeTensor, NeedsData, global_state, torch_private
from minidynamo.tensors.numbers import SYMBOLIC, is_unbacked
from minidynamo.tensors.operators import tensors_in, values_in

HIGHER_ORDER_OPS: Table[Any, Callable[..., Any]] = Table("higher-order ops")
"""For an op that takes a subgraph, the `function(interpreter, *args)` that records it."""

_STATE_CHANGES = (
    torch_private.set_grad_enabled,
    torch.set_autocast_enabled,
    torch.set_autocast_dtype,
    torch.set_autocast_cache_enabled,
    torch.autocast_increment_nesting,
    torch.autocast_decrement_nesting,
    torch.clear_autocast_cache,
    tensors.enter_inference_mode,
    tensors.exit_inference_mode,
    *(each.setter for each in (global_state.DEFAULT_DEVICES, *global_state.ATTENTION_BACKENDS)),
)
_ORIGIN = {"stack_trace": None, "modules": (), "captured": ""}


class Interpreter:
    """Calls the nodes of a graph, and tells the recorder which line of the user's each is from."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.mode, self.tags = recorder, recorder.mode, recorder.builder.tags

    def run(self, graph_module: GraphModule, inputs: Any) -> Any:
        values: dict[Node, Any] = {}
        remaining_inputs, nodes = iter(inputs), iter(graph_module.graph.nodes)
        try:
            for node in nodes:
                args: Any = map_arg(node.args, values.__getitem__)
                if node.op == "placeholder":
                    values[node] = next(remaining_inputs)
                elif node.op == "output":
                    return args[0]
                elif node.op in ("get_attr", "call_module"):
                    values[node] = _subgraph_at(graph_module, node)
                else:
                    values[node] = self.call(node, args, map_arg(node.kwargs, values.__getitem__))
        finally:
            # The changes of state in a graph cancel out. After an error, the rest still must.
            for node in nodes:
                if node.target in _STATE_CHANGES:
                    values[node] = node.target(*map_arg(node.args, values.__getitem__))

    def call(self, node: Node, args: Any, kwargs: Any) -> Any:
        function: Any = node.target
        if function in _STATE_CHANGES:
            return function(*args, **kwargs)
        if "on_data" in node.meta:
            return self.mode.shape_env.unbacked.record(self, node, args)
        if node.op == "call_method":
            function = getattr(type(args[0]), function)
        elif computes_number(node, args):
            return tensors.calculate(function, *args)
        self.blame(node)
        if args and isinstance(args[0], GraphModule) and function in HIGHER_ORDER_OPS:
            return HIGHER_ORDER_OPS[function](self, *args, **kwargs)
        return self.mode.call(function, args, kwargs)

    def blame(self, node: Node) -> None:
        self.tags.update({key: node.meta.get(key, unknown) for key, unknown in _ORIGIN.items()})
        name = getattr(node.target, "__name__", None) or str(node.target)
        self.mode.shape_env.blame(name, node.stack_trace)


def _subgraph_at(graph_module: GraphModule, node: Node) -> GraphModule:
    body = getattr(graph_module, str(node.target), None)
    if node.op == "call_module" or not isinstance(body, GraphModule):
        raise CannotLower(f"the graph holds {node.target} instead of taking it as an input")
    return body


def computes_number(node: Node, args: Any) -> bool:
    """Whether it is a function such as `math.sqrt`, which would specialize a symbolic argument."""
    values = (node.meta.get("example_value"), *args)
    return not node.kwargs and all(isinstance(each, (int, float, *SYMBOLIC)) for each in values)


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
        """Whether autograd has recorded a change to it."""
        return (self.fake.grad_fn, self.fake.requires_grad) != (self.grad_fn, self.required_grad)


class Recording:
    def __init__(self, graph_module: GraphModule, interpreter: Interpreter) -> None:
        self.graph_module, self.mode = graph_module, interpreter.mode
        self.recorder, self.builder = interpreter.recorder, interpreter.recorder.builder
        self.placeholders: list[Node] = []
        self.inputs: list[Input] = []
        values = [self._add_input(node) for node in graph_module.graph.find_nodes(op="placeholder")]
        self.builder.find_symbols(self.placeholders)

        self.mode.observer = self.recorder
        try:
            self.outputs = interpreter.run(graph_module, values)
        except NeedsPlugin:
            raise
        except (CannotLower, NeedsData) as reason:
            raise CannotLower(str(reason), self.builder.tags["stack_trace"]) from reason
        finally:
            self.mode.observer = None

        self.returned = [self.recorder.alias_of(each) for each in tensors_in(self.outputs)]
        memories = [alias.memory for alias in self.returned if alias.memory.placeholder is None]
        self.results: dict[Memory, Node] = {memory: memory.contents for memory in memories}
        """The memories that the compiled graph must return, with their final contents."""
        self.accept_histories()
        for node in self.results.values():
            graphs.mark(node, "result")
        self.inference_mode = self._choose_inference_mode()
        for each in self.inputs:
            if each.memory.contents is not each.placeholder and each.memory not in self.results:
                self.recorder.store(each.memory)

    def _add_input(self, node: Node) -> Any:
        """The tracer's fakes have been written to and differentiated, so take new ones."""
        x = node.meta["example_value"]
        x = self.mode.from_real(x) if isinstance(x, torch.Tensor) else x
        position, placeholder = len(self.placeholders), self.recorder.add_input(node.name, x)
        self.placeholders.append(placeholder)
        if isinstance(x, FakeTensor):
            memory = self.recorder.alias_of(x).memory
            self.inputs.append(Input(position, x, memory, placeholder, x.grad_fn, x.requires_grad))
        return x

    def accept_histories(self) -> None:
        """A forward pass alone can give no tensor an autograd history."""
        is_changed = any(each.gains_history for each in self.inputs)
        if is_changed or any(alias.fake.requires_grad for alias in self.returned):
            raise NeedsPlugin("gradients")

    def _choose_inference_mode(self) -> bool:
        """The inference mode in which the compiled graph has to run."""
        modes = {memory.root.is_inference() for memory in self.results}
        modes |= self.recorder.inference_modes_of_writes
        if len(modes) > 1:
            raise CannotLower("it has results from both inside and outside inference mode")
        return modes.pop() if modes else torch.is_inference_mode_enabled()

    def only_computes(self) -> bool:
        """Whether the recorded graph, called as it is, does all that the caller can observe."""
        new = [node for node in self.results.values() if not graphs.is_view(node)]
        returns_new_tensors = (
            isinstance(self.outputs, tuple)
            and all(isinstance(each, FakeTensor) for each in self.outputs)
            and all(alias.made_by is None for alias in self.returned)
            and 0 < len(new) == len(self.outputs)
        )
        writes = self.recorder.wrote_new_tensor_in_place or self.written_inputs()
        switches_state = (
            global_state.is_any_autocast_enabled()
            or self.inference_mode != torch.is_inference_mode_enabled()
            or self.is_followed_by_autograd()
        )
        return returns_new_tensors and not (writes or self.recorder.constants or switches_state)

    def wanted(self) -> tuple[Node, ...]:
        """The results, and the numbers from tensors that the caller gets."""
        numbers = filter(is_unbacked, values_in(self.outputs)) if self.builder.numbers else ()
        return (*self.results.values(), *map(self.builder.number, numbers))

    def written_inputs(self) -> list[Input]:
        return [each for each in self.inputs if each.memory.is_written]

    def is_followed_by_autograd(self) -> bool:
        return torch.is_grad_enabled() and any(each.required_grad for each in self.inputs)
