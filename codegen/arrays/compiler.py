"""The driver: cut a graph into regions, runs of torch ops and single calls, and join them again."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx

from minidynamo.arrays import is_array_node
from minidynamo.codegen.arrays import cost
from minidynamo.codegen.arrays.layouts import Layouts, basic_index, example_of, name_of
from minidynamo.codegen.arrays.regions import Region, destination_of
from minidynamo.codegen.arrays.run_time import with_fallback
from minidynamo.codegen.arrays.schedule import RegionSchedule
from minidynamo.codegen.arrays.temporaries import reuse_temporaries
from minidynamo.codegen.arrays.wrapper import Module, Passes, refusal
from minidynamo.codegen.compiler import HELPERS
from minidynamo.codegen.source import run_module
from minidynamo.codegen.values import SYMBOLIC, Unsupported
from minidynamo.events import emit
from minidynamo.events.kernels import WrapperGenerated
from minidynamo.events.timing import timed

Function = Callable[..., Any]
Backend = Callable[[fx.GraphModule, list[Any]], Function]

_LANGUAGES = {"auto": "numpy", "numpy": "numpy", "c": "c"}

_QUIET = {np.arange, np.empty, np.zeros, np.ones, np.empty_like, np.zeros_like, np.ones_like}
_QUIET |= {np.copy, "copy"}
"""Calls that neither warn nor raise, and that NumPy does as fast as a kernel would."""


def compile_arrays(
    module: fx.GraphModule, target: str | None, compile_tensors: Backend, passes: Passes = ()
) -> Function:
    """A function that does what a graph with NumPy calls does. Other targets than "auto",
    "numpy" and "c" leave those calls as they are. `compile_tensors` gets each run of torch ops."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        if destination := destination_of(node):
            node.replace_all_uses_with(destination)
    pieces = _Pieces(module, graph, target or "", passes)
    pieces.compile_tensors(compile_tensors)
    return pieces.join()


@dataclass
class _Piece:
    """Nodes that one call replaces, which takes `inputs` and returns `outputs`."""

    nodes: list[fx.Node]
    outputs: list[fx.Node]
    name: str = ""
    function: Function | None = None

    @property
    def inputs(self) -> list[fx.Node]:
        inside = set(self.nodes)
        used = (each for node in self.nodes for each in node.all_input_nodes)
        return [each for each in dict.fromkeys(used) if each not in inside]


def _used_outside(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    inside = set(nodes)
    return [node for node in nodes if not inside.issuperset(node.users)]


class _Pieces:
    @timed("code generation")
    def __init__(
        self, module: fx.GraphModule, graph: fx.Graph, target: str, passes: Passes
    ) -> None:
        self.module, self.graph, self.target = module, graph, target
        self.layouts = Layouts(graph)
        self.constants = {
            node: operator.attrgetter(str(node.target))(module)
            for node in graph.find_nodes(op="get_attr")
        }
        self.steps: list[fx.Node | _Piece] = []
        self.unfused: dict[fx.Node, str] = {}
        self.source = Module(graph, _LANGUAGES.get(target, ""), passes)
        self._region = self._new_region()
        for node in graph.nodes:
            if target not in _LANGUAGES or self._may_run_early(node):
                self.steps.append(node)
            elif not self._joins_region(node):
                self._end_region()
                if self._may_run_early(node) or not self._joins_region(node):
                    self.steps.append(node)

    # Regions

    def _may_run_early(self, node: fx.Node) -> bool:
        """Whether a node can go before the open region, so that it does not cut it in two."""
        region, sources = self._region, node.all_input_nodes
        if node.op in ("placeholder", "get_attr"):
            return True
        if node.op == "output" or any(map(region.affects, sources)):
            return False
        if isinstance(example_of(node), SYMBOLIC):  # Python's arithmetic, which may raise.
            return not region.writes and not any(each in self.layouts for each in sources)
        if self.layouts.is_view(node):
            return True
        is_element = node.target is operator.getitem and basic_index(node.args[1]) is not None
        if node not in self.layouts or not (is_element or node.target in _QUIET):
            return False
        return all(
            each in self.constants.keys() - self.layouts.keys()
            or (each in self.layouts and not region.is_written(self.layouts[each].memory))
            for each in sources
        )

    def _joins_region(self, node: fx.Node) -> bool:
        if node.op == "output" or "written" not in node.meta or node.meta.get("left"):
            return False
        try:
            self._region.add(node)
        except Unsupported as unsupported:
            self.unfused[node] = str(unsupported)
            return False
        self.unfused.pop(node, None)
        return True

    def _end_region(self) -> None:
        region, self._region = self._region, self._new_region()
        escaping = [node for node in _used_outside(region.nodes) if node in self.layouts]
        outputs = list(dict.fromkeys(self.layouts[node].memory.maker for node in escaping))
        try:
            schedule = self._schedule(region, outputs)
        except Unsupported as unsupported:
            self.unfused.update(dict.fromkeys(region.results, str(unsupported)))
            self.steps += region.nodes
            return
        piece = _Piece(region.nodes, outputs)
        piece.name = self.source.add(schedule, piece.inputs)
        # The views that are used later are taken again, of the arrays that the kernels made.
        needed = set(escaping)
        for node in reversed(region.nodes):
            if node in needed and node not in outputs:
                needed.update(filter(region.affects, node.all_input_nodes))
        self.steps += [piece, *(node for node in region.nodes if node in needed - {*outputs})]

    def _schedule(self, region: Region, outputs: list[fx.Node]) -> RegionSchedule:
        if not region.results:
            raise Unsupported("it computes nothing")
        if self.target == "auto":
            return cost.schedule_if_it_pays(region, outputs, self.source.names)
        return RegionSchedule(region, outputs, self.source.names)

    def _new_region(self) -> Region:
        return Region(self.layouts, self.constants, cost.veto if self.target == "auto" else None)

    # Torch ops

    def compile_tensors(self, backend: Backend) -> None:
        ops = [node for node in self.graph.nodes if self._is_torch_op(node)]
        if not all(map(_is_pure, ops)):
            return  # A run would be lowered for the grad mode, or the strides, of another time.
        steps, self.steps, run = self.steps, [], list[fx.Node]()
        for step in steps:
            if isinstance(step, fx.Node) and self._is_torch_op(step):
                run.append(step)
                continue
            if not (isinstance(step, fx.Node) and step.op == "get_attr"):
                self.steps += self._compile_run(run, backend)
                run = []
            self.steps.append(step)

    def _is_torch_op(self, node: fx.Node) -> bool:
        takes_array = any(each in self.layouts for each in node.all_input_nodes)
        return node.op.startswith("call") and not is_array_node(node) and not takes_array

    def _compile_run(self, run: list[fx.Node], backend: Backend) -> Sequence[fx.Node | _Piece]:
        piece = _Piece(run, _used_outside(run), "tensors")
        has_tensors = any(isinstance(example_of(node), torch.Tensor) for node in run)
        if not has_tensors or not all(map(_can_be_passed, piece.inputs)):
            return run
        piece.function = backend(self._extract(piece), list(map(example_of, piece.inputs)))
        return [piece]

    # Putting it together

    def _extract(self, piece: _Piece) -> fx.GraphModule:
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in piece.inputs:
            copies[node] = graph.placeholder(node.name)
            copies[node].target, copies[node].meta = copies[node].name, {**node.meta}
        for node in piece.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in piece.outputs))
        reuse_temporaries(graph)
        module = fx.GraphModule(self.module, graph)
        module.meta.update(self.module.meta)
        return module

    @timed("code generation")
    def join(self) -> Function:
        source, kernels = self.source.finish(self.unfused)
        has_pieces = any(isinstance(step, _Piece) for step in self.steps)
        namespace = run_module(source, {**HELPERS}) if has_pieces else {}
        module, graph = self.module, self._joined_graph(namespace)
        if reuse_temporaries(graph) or has_pieces:
            module = fx.GraphModule(module, graph)
        reasons = tuple(refusal(node, reason) for node, reason in self.unfused.items())
        emit(WrapperGenerated(f"{source}\n\n{module.code.strip()}\n", kernels, reasons))
        return module.forward

    def _joined_graph(self, namespace: dict[str, Any]) -> fx.Graph:
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for step in self.steps:
            if isinstance(step, fx.Node):
                copies[step] = graph.node_copy(step, copies.__getitem__)
                continue
            function = step.function or with_fallback(
                namespace[step.name], self._extract(step).forward
            )
            call = graph.call_function(
                _named(function, step.name), tuple(copies[each] for each in step.inputs)
            )
            for place, node in enumerate(step.outputs):
                copies[node] = graph.create_node(
                    "call_function", operator.getitem, (call, place), name=node.name
                )
                copies[node].meta.update(node.meta)
        return graph


def _named(function: Function, name: str) -> Function:
    """FX prints a function by its module and name."""

    def named(*args: Any) -> Any:
        return function(*args)

    named.__name__ = named.__qualname__ = name
    named.__module__ = "fused"
    return named


def _is_pure(node: fx.Node) -> bool:
    """Whether a torch node changes neither a tensor nor torch's state."""
    is_in_place = name_of(node).endswith("_") or "out" in node.kwargs
    return (
        example_of(node) is not None
        and bool(node.all_input_nodes or _is_tensor(node))
        and not is_in_place
    )


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(example_of(node), torch.Tensor)


def _can_be_passed(node: fx.Node) -> bool:
    """Lowering reads each symbol from an input, which the middle of a graph may lack."""
    example = example_of(node)
    if node.op == "placeholder":
        return True
    return _is_tensor(node) and not any(
        isinstance(n, torch.SymInt) for n in (*example.shape, *example.stride())
    )
