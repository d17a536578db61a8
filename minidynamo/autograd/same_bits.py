"""Find the values that the backward pass must not compute again, for fear of other bits.

The two passes are compiled apart, so one may run `gelu` in ATen and the other in a kernel, with a
difference in the last place. That is mere rounding, until the copy meets something that was made
from the original: `y == y.amax()` is then false everywhere, and `sqrt(y - y.amin())` is NaN.
"""

from collections.abc import Collection, Iterable

from torch.fx import Node

from minidynamo.lowering import excerpts, graphs
from minidynamo.tensors import operators

# These round once or never, so every target gives the same bits.
_EXACT = {"add", "sub", "rsub", "mul", "neg", "abs", "relu", "maximum", "minimum", "clamp"}
_EXACT |= {"where", "masked_fill", "tril", "triu", "_to_copy", "clone", "copy", "fill"}
_EXACT |= {"mm", "addmm", "bmm", "baddbmm", "convolution"}  # ATen runs these in both passes.


def met_by_their_originals(
    forward: Collection[Node], backward: Collection[Node], saved: Collection[Node]
) -> list[Node]:
    """The recomputed values that one op reads, at any remove, both anew and through a saved one.

    Of a chain of them it gives the last, since saving that may be enough. Sets are bits of an int.
    """
    if not backward:
        return []
    graph, kept = next(iter(backward)).graph, set(saved)
    again = set(excerpts.missing_ancestors(backward, kept.__contains__))
    inexact: list[Node] = []
    made_from: dict[Node, int] = {}
    """The inexact recomputed values behind each forward value."""
    old: dict[Node, int] = {}
    new: dict[Node, int] = {}
    """Those that reach each value of the backward graphs with their first bits, and with others."""
    after_gradients: set[Node] = set()
    found: dict[Node, None] = {}
    for node in graph.nodes:
        arguments, bit = node.all_input_nodes, 0
        if node in again and node in forward and not _is_exact(node):
            bit = 1 << len(inexact)
            inexact.append(node)
        made_from[node] = _union(made_from, arguments) | bit
        if node in kept:
            old[node] = made_from[node]
        elif node in again:
            first, second = _union(old, arguments), _union(new, arguments)
            met = first & second
            while met:
                last = inexact[met.bit_length() - 1]
                found[last] = None
                met &= ~made_from[last]
            is_gradient = node.op == "placeholder" and node.meta.get("backward")
            if is_gradient or not after_gradients.isdisjoint(arguments):
                after_gradients.add(node)  # A gradient is only scaled and added, never compared.
            else:
                old[node], new[node] = first, second | bit
    return list(found)


def _union(sets: dict[Node, int], nodes: Iterable[Node]) -> int:
    union = 0
    for node in nodes:
        union |= sets.get(node, 0)
    return union


def _is_exact(node: Node) -> bool:
    """Whether equal arguments are sure to give equal bits. A tuple is judged by its items."""
    if graphs.is_free(node) or not graphs.is_tensor(node):
        return True
    if not graphs.metadata_of(node).dtype.is_floating_point:
        return True
    name = operators.name_of(graphs.op_behind(node))
    is_factory = all(map(graphs.is_number, node.all_input_nodes))
    has_alpha = "alpha" in node.kwargs or (name in ("add", "sub", "rsub") and len(node.args) > 2)
    return is_factory or (name in _EXACT and not has_alpha)
