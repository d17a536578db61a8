"""Check mode: on each call, run every stage beside the one before, and name the first that differs.

    traced graph -> torch passes -> lowered graph                    results, writes, gradients
                                    ATen graph -> ATen passes -> kernels -> loop passes

The second row runs inside the first, for each forward and backward graph, and so is heard first.
PyTorch's counterparts are the accuracy minifier and `CompilerBisector`.
"""

import bisect
import contextvars
import os
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule, Interpreter, Node

from minidynamo import events
from minidynamo.errors import CheckError
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.tracing import parse_stack
from minidynamo.lowering.graphs import call_of, copy_of
from minidynamo.research.comparison import Reference, clone, difference
from minidynamo.research.edits import counterparts
from minidynamo.research.passes import Pass, PassResult
from minidynamo.settings import name_of
from minidynamo.tensors.operators import map_values, values_in

Function = Callable[..., Any]
Generate = Callable[[GraphModule, Sequence[Pass]], Function]
"""Makes the kernels of a graph, with these loop passes."""
Blame = Callable[[Reference, str], CheckError]
"""Finds out why compiled code disagrees with the graph that it was compiled from."""


def checked(level: str, history: list[PassResult], compiled: Function, blame: Blame) -> Function:
    """`compiled`, which first checks itself and the graphs that it was made from."""
    names = [node.name for node in history[0].graph.graph.find_nodes(op="placeholder")]

    def run(*inputs: Any) -> Any:
        before = history[0].graph
        reference = Reference(before, inputs, names, grads=level == "torch")
        for culprit, after in history[1:]:
            if found := reference.disagreement(after.forward):
                node = _first_changed(before, after, reference)
                raise _error(f"the {level} pass {name_of(culprit)}", found, node, culprit)
            before, reference = after, Reference(after, inputs, names, reference.grads)
        if found := reference.disagreement(compiled):
            raise blame(reference, found)
        return compiled(*inputs)

    return run


def blame_backend(module: GraphModule, what: str) -> Blame:
    """Nothing is known of its insides, so the node is the one that gives the wrong result."""

    def blame(reference: Reference, found: str) -> CheckError:
        results = enumerate(values_in(module.graph.output_node().args))
        suspects = {f"result {place} ": node for place, node in results}
        for node in module.graph.find_nodes(op="placeholder"):
            user = next(iter(node.users), node)
            suspects |= {f"the input {node.name} ": user, f"the gradient of {node.name} ": user}
        node = next((node for start, node in suspects.items() if found.startswith(start)), None)
        return _error(what, found, node)

    return blame


def blame_kernels(module: GraphModule, generate: Generate, passes: Sequence[Pass]) -> Blame:
    """Add the loop passes one by one. Then bisect for the first op that must not be in a kernel."""

    def attempt(count: int, left: Sequence[Node] = ()) -> tuple[Function, list[events.Event]]:
        copy, names = copy_of(module), {node.name for node in left}
        for node in copy.graph.nodes:
            if node.name in names:
                node.meta["unfused"] = "check mode tries without it"
        with events.recording() as record:
            return generate(copy, passes[:count]), record

    def blame(reference: Reference, found: str) -> CheckError:
        unheard = contextvars.Context().run  # These attempts are no part of any explanation.

        def fails(count: int, left: Sequence[Node] = ()) -> bool:
            return bool(reference.disagreement(unheard(attempt, count, left)[0]))

        count = next((count for count in range(len(passes)) if fails(count)), len(passes))
        made = [each for each in unheard(attempt, count)[1] if isinstance(each, KernelGenerated)]
        kernels = {name: each.name for each in made for name in each.nodes}
        fused = [node for node in module.graph.nodes if node.name in kernels]
        kept = bisect.bisect_left(range(len(fused)), True, key=lambda n: fails(count, fused[n:]))
        if kept == 0:
            return blame_backend(module, "the wrapper of the kernels")(reference, found)
        node, culprit = fused[kept - 1], passes[count - 1] if count else None
        what = f"the loops pass {name_of(culprit)}, in " * bool(count) + "the kernel"
        error = _error(f"{what} {kernels[node.name]}{',' * bool(count)}", found, node, culprit)
        error.kernel = kernels[node.name]
        return error

    return blame


class _Values(Interpreter):
    """Keeps what each node gave, before anything could overwrite it."""

    def __init__(self, module: GraphModule, reference: Reference) -> None:
        super().__init__(module)
        self.values: dict[Node, list[Any]] = {}
        try:
            reference.run(self.run)
        except Exception:
            return  # The node that raised has no value, and so differs.

    def run_node(self, node: Node) -> Any:
        value = super().run_node(node)
        self.values[node] = [*values_in(map_values(clone, value))]
        return value


def _first_changed(before: GraphModule, after: GraphModule, reference: Reference) -> Node | None:
    """Among the nodes that a pass changed or replaced, the first whose value changed with it."""
    old, new = (_Values(each, reference).values for each in (before, after))
    matches = counterparts(before.graph, after.graph)
    suspects: list[tuple[Any, Any]] = []
    for node in filter(matches.__contains__, after.graph.nodes):
        model = matches[node]
        if node.target == model.target:  # If a node was cut out, its user is given another.
            given = zip(values_in(node.args), values_in(model.args), strict=False)
            suspects += [pair for pair in given if all(isinstance(each, Node) for each in pair)]
        suspects += [(node, model)] * (node.op != "output")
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
        where += " of the backward graph" * bool(node.meta.get("backward"))
        location = next(reversed(parse_stack(node.stack_trace)), None)
    message = f"{what} disagrees with eager{where}: {found}"
    if location:
        message += f"\n  {os.path.basename(location.filename)}:{location.line}: {location.source}"
    error = CheckError(message)
    error.culprit_pass, error.location = name_of(culprit) if culprit else None, location
    error.node = node.name if node else None
    return error
