"""Check mode: on each call, run every stage beside the one before, and name the first that differs.

    traced graph -> torch passes -> lowered graph                    results, writes, gradients
                                    ATen graph -> ATen passes -> kernels -> loop passes

The second row runs inside the first, for each forward and backward graph, and so is heard first.
PyTorch's counterparts are the accuracy minifier and `CompilerBisector`.
"""

import bisect
import contextlib
import contextvars
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch.fx import GraphModule, Interpreter, Node

from minidynamo import events
from minidynamo.errors import CheckError
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.tracing import parse_stack
from minidynamo.lowering.graphs import call_of, copy_of
from minidynamo.research.comparison import Reference, clone, difference
from minidynamo.research.edits import counterparts
from minidynamo.research.passes import Pass, lower_with_passes
from minidynamo.settings import name_of
from minidynamo.tensors.operators import map_values, values_in

Function = Callable[..., Any]
Generate = Callable[[GraphModule, Sequence[Pass]], Function]
"""Makes the kernels of a graph, with these loop passes."""
Blame = Callable[[Reference, str], CheckError]
"""Finds out why compiled code disagrees with the graph that it was compiled from."""


def checked(
    level: str, passes: Sequence[Pass], history: list[GraphModule], compiled: Function, blame: Blame
) -> Function:
    """`compiled`, which first checks itself and the graphs that it was made from."""

    def run(*inputs: Any) -> Any:
        reference = Reference(history[0], inputs, grads=level == "torch")
        for culprit, after in zip(passes, history[1:], strict=True):
            if found := reference.disagreement(after.forward):
                node = _first_changed(reference, after)
                raise _error(f"the {level} pass {name_of(culprit)}", found, node, culprit)
            reference = Reference(after, inputs, reference.grads)
        if found := reference.disagreement(compiled):
            raise blame(reference, found)
        return compiled(*inputs)

    return run


def blame_backend(what: str, reference: Reference, found: str) -> CheckError:
    """Nothing is known of its insides, so the node is the one that gives the wrong result."""
    graph = reference.module.graph
    suspects = {f"result {n} ": node for n, node in enumerate(values_in(graph.output_node().args))}
    for node in graph.find_nodes(op="placeholder"):
        user = next(iter(node.users), node)
        suspects |= {f"the input {node.name} ": user, f"the gradient of {node.name} ": user}
    node = next((node for start, node in suspects.items() if found.startswith(start)), None)
    return _error(what, found, node)


def blame_lowering(
    forward: Sequence[Pass], joint: Sequence[Pass], reference: Reference, found: str
) -> CheckError:
    """Lower the graph again, with one more of these passes each time."""
    passes, changed = [*forward, *joint], list[Node]()

    def watched(module: GraphModule) -> Any:
        before, result = copy_of(module), passes[count](module)
        calls = {call_of(node) for node in module.graph.nodes if node.users}
        changed.extend(x for x in before.graph.nodes if x.users and call_of(x) not in calls)
        return result

    def fails(tried: list[Pass]) -> bool:
        levels, copy = (tried[: len(forward)], tried[len(forward) :]), copy_of(reference.module)
        lowered = lower_with_passes(*levels, lambda aten: aten.forward, copy, reference.inputs)
        return bool(reference.disagreement(lowered))

    for count, culprit in enumerate(() if unheard(fails, []) else passes):
        changed.clear()
        if unheard(fails, [*passes[:count], watched]):
            what = f"the {'forward' if count < len(forward) else 'joint'} pass {name_of(culprit)}"
            return _error(what, found, next(iter(changed), None), culprit)
    return blame_backend("the lowered graph", reference, found)


def unheard(function: Function, *args: Any) -> Any:
    """An attempt to find the culprit is no part of any explanation."""
    return contextvars.Context().run(function, *args)


def blame_kernels(
    generate: Generate, passes: Sequence[Pass], reference: Reference, found: str
) -> CheckError:
    """Add the loop passes one by one. Then bisect for the first op that must not be in a kernel."""

    def attempt(count: int, left: Collection[str] = ()) -> tuple[Function, list[events.Event]]:
        copy = copy_of(reference.module)
        for node in copy.graph.nodes:
            if node.name in left:
                node.meta["unfused"] = "check mode tries without it"
        with events.recording() as record:
            return generate(copy, passes[:count]), record

    def fails(count: int, left: Sequence[Node] = ()) -> bool:
        return bool(reference.disagreement(unheard(attempt, count, {x.name for x in left})[0]))

    count = next((count for count in range(len(passes)) if fails(count)), len(passes))
    made = [each for each in unheard(attempt, count)[1] if isinstance(each, KernelGenerated)]
    kernels = {name: each.name for each in made for name in each.nodes}
    fused = [node for node in reference.module.graph.nodes if node.name in kernels]
    kept = bisect.bisect_left(range(len(fused)), True, key=lambda n: fails(count, fused[n:]))
    if kept == 0:
        return blame_backend("the wrapper of the kernels", reference, found)
    node, culprit = fused[kept - 1], passes[count - 1] if count else None
    what = f"the kernel {kernels[node.name]}"
    what = f"the loops pass {name_of(culprit)}, in {what}," if culprit else what
    error = _error(what, found, node, culprit)
    error.kernel = kernels[node.name]
    return error


class _Values(Interpreter):
    """Keeps what each node gave, before anything could overwrite it."""

    def __init__(self, module: GraphModule, reference: Reference) -> None:
        super().__init__(module)
        self.values: dict[Node, list[Any]] = {}
        with contextlib.suppress(Exception):  # The node that raised has no value, and so differs.
            reference.run(self.run)

    def run_node(self, node: Node) -> Any:
        value = super().run_node(node)
        self.values[node] = [*values_in(map_values(clone, value))]
        return value


def _first_changed(reference: Reference, after: GraphModule) -> Node | None:
    """Among the nodes that a pass changed or replaced, the first whose value changed with it."""
    before = reference.module
    old, new = (_Values(each, reference).values for each in (before, after))
    matches = counterparts(before.graph, after.graph)
    suspects: list[tuple[Any, Any]] = []
    for node in filter(matches.__contains__, after.graph.nodes):
        model = matches[node]
        if node.target == model.target:  # If a node was cut out, its user is given another.
            given = zip(values_in(node.args), values_in(model.args), strict=False)
            suspects += [pair for pair in given if all(isinstance(each, Node) for each in pair)]
        suspects += [] if node.op == "output" else [(node, model)]
    suspects = [(node, model) for node, model in suspects if call_of(node) != call_of(model)]
    for node, model in suspects:
        if node not in new or any(map(difference, new[node], old.get(model, ()))):
            return model
    kept = set(matches.values())
    gone = (node for node in before.graph.nodes if node not in kept)
    return suspects[0][1] if suspects else next(gone, None)


def _error(what: str, found: str, node: Node | None, culprit: Pass | None = None) -> CheckError:
    where, location = "", None
    if node is not None:
        op = node.target if hasattr(node.target, "namespace") else name_of(node.target).strip("'")
        where = f" at the node {node.name} ({op})"
        where += " of the backward graph" if node.meta.get("backward") else ""
        location = next(reversed(parse_stack(node.stack_trace)), None)
    message = f"{what} disagrees with eager{where}: {found}"
    if location:
        message += f"\n  {os.path.basename(location.filename)}:{location.line}: {location.source}"
    error = CheckError(message)
    error.culprit_pass, error.location = name_of(culprit) if culprit else None, location
    error.node = node.name if node else None
    return error
