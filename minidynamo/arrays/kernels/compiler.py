"""The driver: cut a graph into groups, compile them, and join it again."""

import operator
from typing import Any

import numpy as np
from torch import fx

from minidynamo.arrays.kernels import cost
from minidynamo.arrays.kernels.groups import FusionGroup, destination_of
from minidynamo.arrays.kernels.layouts import basic_index, example_of, is_array, is_view
from minidynamo.arrays.kernels.replacements import GraphItem, Replacement, join, used_outside
from minidynamo.arrays.kernels.run_time import with_fallback
from minidynamo.arrays.kernels.schedule import GroupScheduler
from minidynamo.arrays.kernels.tensor_runs import compile_runs
from minidynamo.arrays.kernels.wrapper import EditKernel, GroupPrinter, refusal
from minidynamo.arrays.user_lines import forward_of
from minidynamo.backends import Backend, Function
from minidynamo.codegen.source import run_module
from minidynamo.codegen.targets import COST_MODELS
from minidynamo.codegen.values import Unsupported
from minidynamo.events import emit, timed
from minidynamo.events.kernels import WrapperGenerated
from minidynamo.tensors.numbers import SYMBOLIC

_LANGUAGES = {"auto": "numpy", "numpy": "numpy", "c": "c"}

_QUIET: set[Any] = {np.arange, np.empty, np.zeros, np.ones, np.copy, "copy"}
_QUIET |= {np.empty_like, np.zeros_like, np.ones_like}
"""Calls that neither warn nor raise, and that NumPy does as fast as a kernel would."""

_MAX_EARLY_ARRAYS = 4
"""Of those that go before one group, or a loop would hold the arrays of all its turns at once."""


def compile_arrays(
    module: fx.GraphModule,
    target: str | None,
    compile_tensors: Backend,
    edit_kernel: EditKernel = None,
) -> Function:
    """A function that does what a graph with NumPy calls does. Other targets than "auto",
    "numpy" and "c" leave those calls as they are. `compile_tensors` gets each run of torch ops."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        if destination := destination_of(node):
            node.replace_all_uses_with(destination)
    if target not in _LANGUAGES or (target == "auto" and not COST_MODELS.find("cpu")):
        return forward_of(join(module, compile_runs(module, list(graph.nodes), compile_tensors)))
    with timed("code generation"):
        printed = GroupPrinter(graph, _LANGUAGES[target], edit_kernel)
        cutter = _Cutter(module, graph, printed, weighs_costs=target == "auto")
        source, kernels = printed.finish(cutter.unfused)
        groups = [item for item in cutter.items if isinstance(item, Replacement)]
        namespace = run_module(source, {}) if groups else {}
        for group in groups:
            group.function = with_fallback(namespace[group.name], forward_of(group.extract(module)))
    joined = join(module, compile_runs(module, cutter.items, compile_tensors))
    reasons = tuple(refusal(node, reason) for node, reason in cutter.unfused.items())
    emit(WrapperGenerated(f"{source}\n\n{joined.code.strip()}\n", kernels, reasons))
    return forward_of(joined)


class _Cutter:
    """One walk over the graph. Each call joins the open group, goes before it, or ends it."""

    def __init__(
        self, module: fx.GraphModule, graph: fx.Graph, printed: GroupPrinter, weighs_costs: bool
    ) -> None:
        self.printed, self.weighs_costs = printed, weighs_costs
        self.constants = {
            node: operator.attrgetter(str(node.target))(module)
            for node in graph.find_nodes(op="get_attr")
        }
        self.items: list[GraphItem] = []
        self.unfused: dict[fx.Node, str] = {}
        self._start_group()
        for node in graph.nodes:
            if not self._takes(node):
                self._end_group(self._group)
                self._start_group()
                if not self._takes(node):
                    self.items.append(node)

    def _start_group(self) -> None:
        veto = cost.veto if self.weighs_costs else None
        self._group = FusionGroup(self.constants, veto)
        self._early_arrays = 0

    def _takes(self, node: fx.Node) -> bool:
        if self._may_run_early(node):
            self.items.append(node)
            self._early_arrays += node.target in _QUIET and bool(self._group.nodes)
            return True
        if "written" not in node.meta or "unfused" in node.meta:
            return False
        try:
            self._group.add(node)
        except Unsupported as unsupported:
            self.unfused[node] = str(unsupported)
            return False
        self.unfused.pop(node, None)
        return True

    def _may_run_early(self, node: fx.Node) -> bool:
        """Whether a node can go before the open group, so that it does not cut it in two."""
        group, sources = self._group, node.all_input_nodes
        if node.op in ("placeholder", "get_attr"):
            return True
        if node.op == "output" or any(map(group.affects, sources)):
            return False
        if isinstance(example_of(node), SYMBOLIC):  # Python's arithmetic, which may raise.
            return not group.writes and not any(map(is_array, sources))
        if is_view(node):
            return True
        is_element = node.target is operator.getitem and basic_index(node.args[1]) is not None
        is_quiet = node.target in _QUIET and self._early_arrays < _MAX_EARLY_ARRAYS
        if not is_array(node) or not (is_element or is_quiet):
            return False
        arrays = [each for each in sources if each not in self.constants]
        return all(is_array(each) and not group.is_written(each) for each in arrays)

    def _end_group(self, group: FusionGroup) -> None:
        escaping = list(filter(is_array, used_outside(group.nodes)))
        outputs = dict.fromkeys(group.makers[example_of(node).storage] for node in escaping)
        schedule_of = cost.schedule_if_it_pays if self.weighs_costs else GroupScheduler
        try:
            if not group.results:
                raise Unsupported("it computes nothing")
            schedule = schedule_of(group, list(outputs), self.printed.names, self.printed.language)
        except Unsupported as unsupported:
            self.unfused.update(dict.fromkeys(group.results, str(unsupported)))
            self.items += group.nodes
            return
        replacement = Replacement(group.nodes, list(outputs))
        replacement.name = self.printed.add(schedule, replacement.inputs)
        # The views that are used later are taken again, of the arrays that the kernels made.
        needed = set(escaping)
        for node in reversed(group.nodes):
            if node in needed and node not in outputs:
                needed.update(filter(group.affects, node.all_input_nodes))
        self.items += [replacement, *(n for n in group.nodes if n in needed and n not in outputs)]
