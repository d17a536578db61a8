"""Record a forward pass that autograd follows."""

import bisect
from collections import defaultdict
from typing import Any

import torch
from torch.fx import GraphModule, Node

from minidynamo import markers
from minidynamo.autograd import callbacks
from minidynamo.autograd.autograd_graph import Edge, Hooks
from minidynamo.autograd.tapes import Tape
from minidynamo.lowering.aliases import Memory
from minidynamo.lowering.graphs import CannotLower, Compiler, NeedsPlugin
from minidynamo.lowering.recorder import Recorder
from minidynamo.lowering.recording import Interpreter, Recording, computes_number
from minidynamo.tensors import FakeTensor, Storage, global_state, operators, torch_private
from minidynamo.tensors.fake_tensor import Metadata
from minidynamo.tensors.inference import key_of
from minidynamo.tensors.operators import aten
from minidynamo.tensors.size_rules import rule_for

# Their derivatives raise if a loss depends on a complex vector's phase, but never for a fake.
_CHECK_PHASE = {"linalg_eig", "_linalg_eigh", "_linalg_svd"}


class _Recorder(Recorder):
    _shared: frozenset[Storage] = frozenset()

    def accept_gradient(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        is_complex = any(each.dtype.is_complex for each in operators.tensors_in(result))
        if is_complex and operators.name_of(op) in _CHECK_PHASE:
            raise CannotLower(f"the derivative of {op} checks the values of its gradients")
        if op.namespace == "aten" and not rule_for(op):
            # Compiled graphs run without it, and then oneDNN's LSTM keeps nothing for its backward.
            with_grad = self.mode.infer(op, args, kwargs)
            with torch.no_grad():
                if key_of(self.mode.infer(op, args, kwargs)) != key_of(with_grad):
                    raise CannotLower(f"the results of {op} depend on grad mode")

    def as_new(self, fake: FakeTensor) -> FakeTensor:
        """The same memory, in a tensor that neither autograd nor the wrapper takes for a view."""
        with self.mode:
            twin = FakeTensor(self.mode, fake.metadata, fake.fake_storage)
        node = self.builder.call(aten.view.default, self.read(fake), [*fake.shape])
        node.meta["read_only"] = True  # Autograd forbids a write to a view that a Function gave.
        self._new_memory(twin, node)
        if fake.fake_storage not in self._shared:  # Both have seen every write so far.
            self._last_written.pop(fake.fake_storage, None)
        self._shared |= {fake.fake_storage}
        return twin


class ForwardInterpreter(Interpreter):
    def __init__(self, graph_module: GraphModule, compiler: Compiler, in_place: bool) -> None:
        super().__init__(_Recorder(graph_module.meta["fake_mode"], in_place))
        self.compiler = compiler
        """For the subgraphs that are compiled by themselves."""
        self.kept_alive: list[Any] = []
        """What the compiled graph knows only by a number."""
        self.tapes: dict[Node, Tape] = {}
        self.hooks: Hooks = defaultdict(list)
        self.ports: list[tuple[Edge, Metadata, FakeTensor]] = []
        """Each tensor whose gradient a callback is given, and the input that holds its state."""
        self.views: dict[int, str] = {}
        """By its id, each view that passes for a new tensor, and the Function that gave it."""
        self.reentrant: dict[int, set[int]] = {}
        """For each reentrant checkpoint, the ids of the inputs that autograd must not see."""
        self.starts: list[tuple[int, dict[str, Any]]] = []
        """For each call, the number of the first autograd node that it may make, and its tags."""

    def call(self, node: Node, args: Any, kwargs: Any) -> Any:
        if id(node.target) not in markers.allowed_in_graph or computes_number(node, args):
            return super().call(node, args, kwargs)
        self.blame(node)
        self.tapes[node] = Tape(self.mode)
        return self.tapes[node].record(node.target, args, kwargs)

    def blame(self, node: Node) -> None:
        super().blame(node)
        self.node = node
        self.starts.append((torch_private.next_autograd_sequence_number(), dict(self.tags)))


class Forward(Recording):
    def __init__(self, graph_module: GraphModule, compiler: Compiler, in_place: bool) -> None:
        self.state_at_entry = global_state.snapshot(), torch.is_inference_mode_enabled()
        self.interpreter = ForwardInterpreter(graph_module, compiler, in_place)
        super().__init__(graph_module, self.interpreter)
        wanted = {alias.memory for alias in self.returned if alias.fake.requires_grad}
        self.differentiable: list[Memory] = [
            memory
            for memory in self.results
            if memory.placeholder is not None or (memory in wanted and memory.root.requires_grad)
        ]
        """The results that must get an autograd history."""

    def accept_histories(self) -> None:
        """Those that the wrapper can rebuild. It also makes each write that autograd must see."""
        for each in self.inputs:
            if not each.gains_history:
                continue
            if each.fake.grad_fn is None:
                raise CannotLower("it changes whether an input requires grad")
            if not each.memory.is_written:
                raise CannotLower("it changes the history of an input without writing to it")
            self.results[each.memory] = each.memory.contents
        for alias in (each for each in self.returned if each.fake.requires_grad):
            root = alias.memory.root
            if any(callbacks.is_traced_function(each.fake.grad_fn) for each in alias.lineage()[1:]):
                raise CannotLower("it returns a view that an autograd.Function has made")
            if torch_private.base_of(alias.fake) is not root:
                raise CannotLower("a result shares memory with a tensor that has another history")
            if root.is_leaf and (alias.memory in self.results or not root.requires_grad):
                raise CannotLower("it makes a new leaf that requires grad")

    def tags_of(self, grad_fn: Any) -> dict[str, Any]:
        """The tags of the call that made an autograd node, found by the node's number."""
        starts, number = self.interpreter.starts, torch_private.sequence_number_of(grad_fn)
        return starts[max(bisect.bisect(starts, number, key=lambda each: each[0]) - 1, 0)][1]


def require_plugin(interpreter: Interpreter) -> None:
    """Lowering begins with the core's interpreter. It starts over if an op needs ours."""
    if not isinstance(interpreter, ForwardInterpreter):
        raise NeedsPlugin("gradients")
