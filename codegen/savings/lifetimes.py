"""Notice when a lazy value keeps more memory alive than it would take if it were stored.

In `sum(x.roll(i) for i in range(60))`, one kernel could do all the additions. But it would run
last, and until then all sixty terms would be in memory, where eager has one at a time. Inductor
looks at `realize_acc_reads_size_threshold`, and then reorders kernels in its `memory.py`.
"""

from itertools import accumulate

from torch import fx

from minidynamo.codegen.nests import InlinedWork
from minidynamo.codegen.scheduler import LIFETIMES, MOST_HELD
from minidynamo.codegen.translation import Translation, is_strided_view, readers_of
from minidynamo.codegen.values import TensorBox
from minidynamo.lowering.graphs import bytes_of, is_number
from minidynamo.tensors.operators import aten
from minidynamo.tensors.size_rules import is_pointwise

# A part amid zeros. A kernel can follow the seams of only a few, and has the others stored.
_PADDED = (aten.select_backward.default, aten.slice_backward.default)


class Lifetimes:
    def __init__(self, graph: fx.Graph, translation: Translation) -> None:
        def allocates(node: fx.Node) -> bool:
            if node in translation.decomposed:
                return not is_pointwise(node.target)
            return not (is_strided_view(node) or is_number(node))

        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._allocations = [0, *accumulate(map(allocates, graph.nodes))]
        """How many nodes before each place may take new memory."""
        self._last_reads: dict[fx.Node, int] = {}
        self._excused_until = 0

    def may_stay_lazy(self, node: fx.Node, work: InlinedWork) -> bool:
        """Across a call, one value at a time may hold twice its size, as `a @ b + c @ d` does."""
        loaded = [each.node for each in work.loads if isinstance(each, TensorBox) and each.node]
        padded = [each for each in work.nodes if each.target in _PADDED and each is not node]
        held = {each for each in loaded + padded if each.op != "placeholder"}
        start, end = self._places[node], self._last_read(node)
        kept_alive = sum(bytes_of(each) for each in held if self._last_read(each) < end)
        if kept_alive > MOST_HELD * bytes_of(node):
            return False
        if kept_alive > bytes_of(node) and self._allocations[end] > self._allocations[start + 1]:
            if kept_alive > 2 * bytes_of(node) or start < self._excused_until:
                return False
            self._excused_until = end
        return True

    def _last_read(self, node: fx.Node) -> int:
        if node not in self._last_reads:
            self._last_reads[node] = max(map(self._places.__getitem__, readers_of(node)), default=0)
        return self._last_reads[node]


LIFETIMES["bounded"] = Lifetimes
