"""The user's own passes (Inductor: `pre_grad_custom_pass` and `post_grad_custom_post_pass`)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule

from minidynamo.arrays import is_array_node
from minidynamo.errors import blaming
from minidynamo.events.timing import timed
from minidynamo.lowering import edits

Pass = Callable[[Any], Any]
PassResult = tuple[Pass | None, GraphModule]
"""A pass and the graph that it left, or None and the graph before any."""
Generate = Callable[[GraphModule, Sequence[Pass]], Callable[..., Any]]
"""Makes the kernels of a graph, with these loop passes."""


class Passes(NamedTuple):
    torch: tuple[Pass, ...] = ()
    aten: tuple[Pass, ...] = ()
    loops: tuple[Pass, ...] = ()

    @staticmethod
    def of(given: Any) -> "Passes":
        """From the argument `passes=`."""
        levels = ", ".join(map(repr, Passes._fields))
        if not isinstance(given, Mapping | None):
            raise TypeError(
                f"passes must be a dict such as {{'aten': [my_pass]}}, not a "
                f"{type(given).__name__}; the levels are {levels}"
            )
        found = {}
        for level, listed in (given or {}).items():
            if level not in Passes._fields:
                raise ValueError(f"unknown level {level!r} in passes; the levels are {levels}")
            found[level] = tuple(listed) if isinstance(listed, list | tuple) else (listed,)
            for each in found[level]:
                if not callable(each):
                    raise TypeError(f"a pass must be callable, not {type(each).__name__}")
        return Passes(**found)


def run_passes(module: GraphModule, level: str, passes: tuple[Pass, ...]) -> list[PassResult]:
    """Edit a graph in place, so that the views show what is compiled. Returns its history."""
    history: list[PassResult] = []
    latest = None
    for each in passes:
        with timed("passes"):
            history.append((latest, before := edits.copy_of(module)))
            with blaming(f"the {level} pass", each):
                for part in [*module.modules()]:  # The body of a checkpoint is a graph of its own.
                    if isinstance(part, GraphModule):
                        _adopt(part, each(part))
                if any(map(is_array_node, before.graph.nodes)):
                    _note_changes_to_arrays(before, module)
                else:
                    edits.repair(before, module, is_aten=level == "aten")
        latest = each
    return [*history, (latest, module)]


def _note_changes_to_arrays(before: GraphModule, after: GraphModule) -> None:
    """Only the tracer knows what a NumPy call gives and writes, and kernels depend on that."""
    after.graph.lint()
    old, new = ([*map(edits.call_of, each.graph.nodes)] for each in (before, after))
    if old != new:
        after.meta["has_unknown_arrays"] = True
    for node, model in edits.counterparts(before.graph, after.graph).items():
        node.meta = model.meta | node.meta


def _adopt(module: GraphModule, result: Any) -> None:
    result = getattr(result, "graph_module", result)  # As in FX's `PassResult`.
    if isinstance(result, GraphModule):
        for node in result.graph.nodes:
            if node.op in ("get_attr", "call_module"):
                name = node.target.partition(".")[0]
                setattr(module, name, getattr(result, name))
        result = result.graph
    if not isinstance(result, Graph | None):
        raise TypeError(f"it must return a GraphModule or None, not {type(result).__name__}")
    module.graph = result or module.graph  # This also compiles it again.
