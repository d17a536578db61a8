"""Record the backward pass after the forward one, in stages (PyTorch: the joint graph).

Each stage becomes one compiled graph and one node in the real autograd graph. With a single
stage, as in AOTAutograd, a gradient for any result would run all of it. So nodes share a stage
only if the same results depend on them. Then exactly those nodes run that would run in eager:
an unused result gives its inputs no gradient, and one result can be differentiated by another.

Long stages are cut further, so that saved tensors are freed along the way as in eager.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from minidynamo.autograd import autograd_graph
from minidynamo.autograd.autograd_graph import Edge, edge_of, propagate
from minidynamo.autograd.forward import Forward
from minidynamo.lowering import graphs
from minidynamo.lowering.aliases import Alias
from minidynamo.lowering.graphs import CannotLower
from minidynamo.lowering.recording import Input
from minidynamo.tensors import hint_of, simplified, torch_private
from minidynamo.tensors.fake_tensor import Metadata, contiguous_strides

# A stage may end once its nodes have made this share of all activations, and this many bytes.
_MOST_STAGES, _LEAST_BYTES = 16, 1 << 22
# Cutting before one of these loses no fusion.
_HEAVY = ("Mm", "Addmm", "Bmm", "Baddbmm", "Convolution")


@dataclass(eq=False)
class Stage:
    nodes: list[Any] = field(default_factory=list)
    """Autograd nodes, in the order in which they run."""
    tangents: dict[Edge, Node] = field(default_factory=dict)
    """The gradients that come in, as placeholders."""
    exits: dict[Edge, Node | None] = field(default_factory=dict)
    """The gradients that go out. None where the derivative is undefined."""
    states: list[int] = field(default_factory=list)
    """The positions of the inputs that hold the Python state of its callbacks."""
    ports: dict[Edge, Metadata] = field(default_factory=dict)
    """The gradients that callbacks are given. A callback need not be linear, so a second-order
    term must come in here, and be added to the others before the callback sees the sum."""
    unseen: list[bool] | None = None
    """If it is a reentrant checkpoint: for each exit, whether that is a leaf whose `.grad` it
    fills by itself."""
    runs_only_once: bool = True
    """Without `retain_graph`. What counts is whether eager saves a tensor, not whether we do."""
    stretch: int = 0
    saved: list[Node] = field(init=False)
    compiled: Callable[[list[Any]], Any] = field(init=False)
    """From a list of the symbols, the saved tensors and the tangents to each exit's gradient."""

    def gradients(self) -> list[Node]:
        return [node for node in self.exits.values() if node is not None]


class Backward:
    def __init__(self, recording: Forward) -> None:
        self.recording = recording
        self.visible = _visible_edges(recording)
        """The edges of the tensors that the caller holds."""
        inputs = {edge for edge, what in self.visible.items() if isinstance(what, Input)}
        starts = [each.fake for each in recording.returned]
        starts += [each.fake for each in recording.inputs if each.gains_history]
        self.nodes = autograd_graph.discover(starts, inputs)
        for edges in self.nodes.values():
            if any(isinstance(edge[0], int) and edge not in inputs for edge in edges):
                raise CannotLower("it makes a new leaf that requires grad")
        self.hooks = recording.interpreter.hooks
        if not self.visible.keys().isdisjoint(self.hooks):
            raise CannotLower("it registers a hook on a tensor that it returns")
        self.stages: list[Stage] = []
        """In the order of the backward pass."""
        roots = [memory.root for memory in recording.differentiable]
        arriving = {edge_of(root): root.metadata for root in roots}
        for stage in self._plan(roots):
            members = set(stage.nodes)
            entries = {edge: like for edge, like in arriving.items() if edge[0] in members}
            if entries:
                stage.runs_only_once = any(map(torch_private.runs_only_once, stage.nodes))
                self._record(stage, entries, arriving)
                self._note_callbacks(stage, members)
                self._note_reentrance(stage)
                self.stages.append(stage)

    def _note_reentrance(self, stage: Stage) -> None:
        region = self.recording.tags_of(stage.nodes[0])["checkpoint"]
        if (unseen := self.recording.interpreter.reentrant.get(region)) is not None:
            stage.unseen, stage.runs_only_once = [edge[0] in unseen for edge in stage.exits], True
            if all(stage.unseen):
                raise CannotLower("no gradient leads to an argument of a reentrant checkpoint")

    def _note_callbacks(self, stage: Stage, members: set[Any]) -> None:
        own = [port for port in self.recording.interpreter.ports if port[0][0] in members]
        stage.ports = {edge: like for edge, like, _ in own}
        states = {id(state) for _, _, state in own}
        stage.states = [each.position for each in self.recording.inputs if id(each.fake) in states]

    def _plan(self, roots: list[Any]) -> list[Stage]:
        order = list(autograd_graph.in_backward_order(self.nodes))
        reached_by = dict.fromkeys(order, 0)  # A set of results, as bits.
        for bit, root in enumerate(roots):
            reached_by[root.grad_fn] |= 1 << bit
        for node in order:
            for target, _ in self.nodes[node]:
                if target in reached_by:
                    reached_by[target] |= reached_by[node]
        stages: dict[tuple[int, int, int], Stage] = {}
        for node, cut in zip(order, self._cuts(order), strict=True):
            # Edges lead only to larger sets and later cuts, so sorting gives a valid order.
            key = (reached_by[node].bit_count(), cut, reached_by[node])
            if not self._is_returned_view(node):
                stages.setdefault(key, Stage()).nodes.append(node)
        return [stages[key] for key in sorted(stages)]

    def _cuts(self, order: list[Any]) -> list[int]:
        """Number the nodes so that the number goes up wherever the backward pass is to be cut."""
        results = (() if _is_free(node) else torch_private.results_of(node) for node in order)
        sizes = [sum(map(_bytes_of, each)) for each in results]
        budget = max(sum(sizes) // _MOST_STAGES, _LEAST_BYTES)
        reentrant = self.recording.interpreter.reentrant  # Each of those is a stage of its own.
        numbers, number, used, last_region = [], 0, 0, None
        for node, size in zip(order, sizes, strict=True):
            # A cut inside a checkpoint would make both sides recompute it.
            region = self.recording.tags_of(node)["checkpoint"]
            may_cut = region != last_region or (region is None and node.name().startswith(_HEAVY))
            must_cut = region != last_region and not reentrant.keys().isdisjoint(
                {region, last_region}
            )
            if must_cut or (used >= budget and may_cut):
                number, used = number + 1, 0
            numbers.append(number)
            used, last_region = used + size, region
        return numbers

    def _record(
        self, stage: Stage, entries: dict[Edge, Metadata], arriving: dict[Edge, Metadata]
    ) -> None:
        recorder, mode = self.recording.recorder, self.recording.mode
        tags = recorder.builder.tags
        stage.stretch = tags["stretch"] = tags["stretch"] + 1
        tags["backward"] = True
        recorder.write_in_place = False

        def before_node(node: Any) -> None:
            forward = self.recording.tags_of(node)
            tags.update({key: forward[key] for key in ("stack_trace", "modules", "checkpoint")})
            mode.shape_env.blame(node.name(), forward["stack_trace"])

        def accumulate(total: Any, gradient: Any) -> Any:
            total = total + gradient
            recorder.read(total).meta["accumulates"] = True
            return total

        gradients = {}
        for edge, like in entries.items():
            before_node(edge[0])
            gradients[edge] = mode.make_input(like.compacted())
            stage.tangents[edge] = recorder.add_input("gradient", gradients[edge])

        def run() -> None:
            with mode, torch.no_grad(), torch_private.without_autocast():
                propagate(stage.nodes, gradients, before_node, accumulate, hooks=self.hooks)

        mode.observer = recorder
        try:
            autograd_graph.outside_any_backward(run)
        except Exception as error:  # Eager would raise only if the user did run this backward.
            reason = f"its backward pass cannot be traced: {error}"
            raise CannotLower(reason, tags["stack_trace"]) from error
        finally:
            mode.observer = None

        members = set(stage.nodes)
        for node in stage.nodes:
            for edge in self.nodes[node]:
                if edge in self.visible or edge[0] not in members:
                    gradient = gradients.get(edge)
                    stage.exits[edge] = recorder.read(gradient)
                    if edge not in self.visible:
                        like = _contiguous_gradient(edge) if gradient is None else gradient.metadata
                        arriving.setdefault(edge, like)
        if not stage.exits:
            raise CannotLower("a result requires grad, but no input leads to it")
        for owner in map(graphs.owner_of, stage.gradients()):
            graphs.mark(owner, "result")

    def _is_returned_view(self, node: Any) -> bool:
        """The wrapper makes those views with real ops, and so real autograd differentiates them."""
        alias = self.visible.get((node, 0))
        return isinstance(alias, Alias) and alias.fake is not alias.memory.root


def _visible_edges(recording: Forward) -> dict[Edge, Input | Alias]:
    visible: dict[Edge, Input | Alias] = {}
    for returned in recording.returned:
        for alias in returned.lineage()[1:] if returned.fake.requires_grad else ():
            assert alias.made_by is not None
            siblings = alias.made_by.results
            visible |= {edge_of(each.fake): each for each in siblings if each.fake.grad_fn}
    for memory in recording.differentiable:
        visible[edge_of(memory.root)] = recording.recorder.alias_of(memory.root)
    for each in recording.inputs:
        if each.required_grad:
            visible[each.grad_fn or id(each.fake), 0] = each
    return visible


def _contiguous_gradient(edge: Edge) -> Metadata:
    result = torch_private.results_of(edge[0])[edge[1]]
    size = tuple(map(simplified, result.shape))
    return Metadata(size, tuple(contiguous_strides(size)), 0, result.dtype, torch.device("cpu"))


def _is_free(node: Any) -> bool:
    """A view holds no memory. But that of a weight stands for the weight's gradient."""
    return node.name().startswith(("View", "UnsafeView", "Transpose", "Slice", "Expand"))


def _bytes_of(result: Any) -> int:
    return torch.Size(map(hint_of, result.shape)).numel() * result.dtype.itemsize
