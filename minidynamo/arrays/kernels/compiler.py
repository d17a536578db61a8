"""The driver: cut a graph into groups, and put the kernels of each in its place."""

import contextlib
import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx

from minidynamo.arrays.kernels import cost
from minidynamo.arrays.kernels.groups import FusionGroup, destination_of
from minidynamo.arrays.kernels.layouts import example_of, is_array, is_view
from minidynamo.arrays.kernels.replacements import copy_of, extract, replace
from minidynamo.arrays.kernels.reuse import reuse_temporaries
from minidynamo.arrays.kernels.run_time import with_fallback
from minidynamo.arrays.kernels.schedule import GroupScheduler
from minidynamo.arrays.kernels.tensor_runs import compile_runs
from minidynamo.arrays.kernels.wrapper import GroupPrinter
from minidynamo.arrays.user_lines import forward_of
from minidynamo.backends import Backend, Function
from minidynamo.codegen.source import Names, run_module
from minidynamo.codegen.targets import COST_MODELS
from minidynamo.codegen.values import Unsupported
from minidynamo.events import emit_lazily, timed
from minidynamo.events.kernels import WrapperGenerated
from minidynamo.tensors import torch_private
from minidynamo.tensors.numbers import SYMBOLIC

_LANGUAGES = {"auto": "numpy", "numpy": "numpy", "c": "c"}

_QUIET: set[Any] = {np.arange, np.empty, np.zeros, np.ones, np.copy, "copy"}
_QUIET |= {np.empty_like, np.zeros_like, np.ones_like}
"""Calls that neither warn nor raise, and that NumPy does as fast as a kernel would."""

_INDEX_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.neg)

_MAX_EARLY_ARRAYS = 4
"""Of those that go before one group, or a loop would hold the arrays of all its turns at once."""


def compile_arrays(
    module: fx.GraphModule, target: str | None, compile_tensors: Backend
) -> Function:
    """A function that does what a graph with NumPy calls does. Other targets than "auto",
    "numpy" and "c" leave those calls as they are. `compile_tensors` gets each run of torch ops."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    _name_destinations(graph)
    report = None
    if target in _LANGUAGES and (target != "auto" or COST_MODELS.find("cpu")):
        report = _fuse(module, graph, target)
    compile_runs(module, graph, compile_tensors)
    if reuse_temporaries(graph) or any("replaces" in node.meta for node in graph.nodes):
        module = torch_private.forgetful(fx.GraphModule(module, graph))
    if report:
        emit_lazily(WrapperGenerated, functools.partial(report, module))
    return forward_of(module)


def expected_savings(nodes: list[fx.Node], constants: dict[str, Any]) -> dict[fx.Node, float]:
    """A dry run of "auto" on a stretch of a graph that is still being traced. The nanoseconds
    that the kernels of a group would save are spread evenly over its calls."""
    if not COST_MODELS.find("cpu"):
        return {}
    graph, copies = copy_of(nodes, [node for node in nodes if is_array(node) and not node.users])
    _name_destinations(graph)
    new_group = functools.partial(FusionGroup, types.SimpleNamespace(**constants), cost.veto)
    shares: dict[fx.Node, float] = {}
    for group in _cut(graph, new_group, {}):
        with contextlib.suppress(Unsupported):
            saving = cost.saving_of(cost.schedule_if_it_pays(group, Names(set()), "numpy"))
            shares |= dict.fromkeys(group.results, saving / len(group.results))
    return {node: shares[copies[node]] for node in nodes if copies[node] in shares}


def _name_destinations(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if destination := destination_of(node):
            node.replace_all_uses_with(destination)


@timed("code generation")
def _fuse(module: fx.GraphModule, graph: fx.Graph, target: str) -> Callable[..., Any]:
    """Returns what makes the wrapper's event, given the finished graph."""
    printer, groups = GroupPrinter(graph, _LANGUAGES[target]), {}
    edit = module.meta.pop("edit_kernel", lambda kernel: kernel)
    new_group = functools.partial(FusionGroup, module, cost.veto if target == "auto" else None)
    schedule_of = cost.schedule_if_it_pays if target == "auto" else GroupScheduler
    for group in _cut(graph, new_group, printer.unfused):
        try:
            schedule = schedule_of(group, printer.names, printer.language)
        except Unsupported as unsupported:
            printer.unfused.update(dict.fromkeys(group.results, str(unsupported)))
        else:
            schedule.kernels = [*map(edit, schedule.kernels)]
            groups[printer.add(schedule)] = group.nodes, list(schedule.outputs)
    printed = printer.finish()
    namespace = run_module(printed.source, printer.constants) if groups else {}
    for name, (nodes, outputs) in groups.items():
        plain = forward_of(extract(module, nodes, outputs))
        replace(nodes, outputs, name, with_fallback(namespace[name], plain))
    return functools.partial(printer.with_forward, printed)


def _cut(
    graph: fx.Graph, new_group: Callable[[], FusionGroup], unfused: dict[fx.Node, str]
) -> list[FusionGroup]:
    """One walk over the graph. Each call goes before the open group, joins it, or ends it."""
    groups = [new_group()]
    for node in graph.nodes:
        if not _takes(groups[-1], node, unfused):
            groups.append(new_group())
            _takes(groups[-1], node, unfused)
    return [group for group in groups if group.results]


def _takes(group: FusionGroup, node: fx.Node, unfused: dict[fx.Node, str]) -> bool:
    if _may_run_early(group, node):
        group.early_arrays += node.target in _QUIET and bool(group.nodes)
        return True
    if "written" not in node.meta or "unfused" in node.meta:
        return False
    unfused.pop(node, None)
    try:
        group.add(node)
    except Unsupported as unsupported:
        unfused[node] = str(unsupported)
    return node not in unfused


def _may_run_early(group: FusionGroup, node: fx.Node) -> bool:
    """Whether a node can go before the open group, so that it does not cut it in two."""
    sources = [each for each in node.all_input_nodes if each.op != "get_attr"]
    if node.op == "output" or any(map(group.affects, sources)):
        return False
    if node.op in ("placeholder", "get_attr") or is_view(node):
        return True
    if isinstance(example_of(node), SYMBOLIC):  # Python's arithmetic, which may raise.
        is_safe = node.target in _INDEX_ARITHMETIC and isinstance(example_of(node), torch.SymInt)
        return (is_safe or not group.writes) and not any(map(is_array, node.all_input_nodes))
    is_lookup = node.target is operator.getitem and not node.meta.get("may_raise")
    is_element = is_lookup and is_array(node) and not example_of(node).shape
    is_quiet = node.target in _QUIET and group.early_arrays < _MAX_EARLY_ARRAYS
    is_settled = all(is_array(each) and not group.is_written(each) for each in sources)
    return is_array(node) and (is_element or is_quiet) and is_settled
