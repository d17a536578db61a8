"""The cost model of the "auto" target: is a NumPy kernel faster than the ops that it replaces?

A NumPy kernel still makes one pass for each primitive, though over a tile that stays in the
cache, while one ATen op such as `layer_norm` is many primitives in a single vectorized loop. So
fusion wins by saving trips to memory, and loses on small tensors and on big ops. All times are
in nanoseconds, and rough: they were fitted on one machine, and only their ratios matter.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import fx

from minidynamo.codegen import values
from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.ops import FOLDS, HALVES, OPS
from minidynamo.codegen.sizes import hint, product, shape_of, strides_of
from minidynamo.codegen.support.tiles import TILE
from minidynamo.codegen.translation import fakes_of
from minidynamo.tensors.operators import name_of

Results = Sequence[values.Value | None]

SMALL = 2**16
"""Below this many elements, starting a kernel takes longer than it can save."""

MARGIN = 1.0
"""A kernel is kept if it is expected to take less than this share of ATen's time."""

_ATEN_CALL, _NUMPY_CALL = 8_000, 1_000
_KERNEL_CALL, _THREADS_START = 50_000, 70_000
_FOLD = 0.25
_NEAR = 6
_CACHED_BYTE = 0.016
"""Moving a byte to or from the last level of the cache, which all threads do at once."""

# Per element, for the ops whose ATen kernels are slower than their primitives suggest.
_SLOW_IN_ATEN = {
    **dict.fromkeys(["var", "std", "var_mean", "std_mean"], 6.0),
    "where": 2.5,
    "masked_fill": 1.5,
    "binary_cross_entropy_with_logits": 1.5,
    **dict.fromkeys(["eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf"], 0.8),
    **dict.fromkeys(["argmax", "argmin", "any", "all", "tril", "triu"], 1.0),
    **dict.fromkeys(["logsumexp", "mse_loss", "smooth_l1_loss", "huber_loss"], 0.1),
}


def _memory_time(size: int, is_fresh: bool = False) -> float:
    """Moving a tensor of `size` bytes, on top of what the cache would take. The largest come
    straight from the operating system, which has to clear each page on its first use."""
    rate = 0.0 if size < 2**22 else 0.012 if size < 2**24 else 0.04
    return size * (rate + 0.08 * (is_fresh and size >= 2**25))


def _bytes(fake: torch.Tensor) -> int:
    sizes = [n for n, stride in zip(shape_of(fake), strides_of(fake), strict=True) if stride != 0]
    return math.prod(map(hint, sizes)) * fake.dtype.itemsize


def _elements(node: fx.Node) -> int:
    fakes = fakes_of([node, *node.all_input_nodes])
    return max(math.prod(map(hint, shape_of(fake))) for fake in fakes)


def _primitives(results: Results) -> list[tuple[str, int, torch.dtype]]:
    """The op, number of elements and dtype of each primitive in one decomposition."""
    found, pending = [], [result for result in results if result is not None]
    seen = set(pending)
    while pending:
        value = pending.pop()
        if isinstance(value, values.Tensor) and value.node is not None:
            continue
        if isinstance(value, values.Pointwise | values.Reduction):
            widest = value if isinstance(value, values.Pointwise) else value.inputs[0]
            found.append((value.op, hint(product(map(hint, widest.shape))), value.inputs[-1].dtype))
        pending += [operand for operand in dict.fromkeys(value.operands) if operand not in seen]
        seen.update(value.operands)
    return found


def _numpy_rate(op: str, dtype: torch.dtype) -> float:
    if op in OPS or op in FOLDS:
        return (OPS[op].numpy_cost if op in OPS else _FOLD) * dtype.itemsize / 4
    return 0.3 if op == "cast" else 0.0


def _numpy_threads(elements: int) -> float:
    """Threads wait for each other at the GIL, so that many are little better than a few."""
    threads = min(torch.get_num_threads(), max(elements // TILE, 1))
    return threads / (1 + 0.2 * (threads - 1))


def aten_time(node: fx.Node, results: Results) -> float:
    work = _SLOW_IN_ATEN.get(name_of(node.target), 0) * _elements(node)
    if node.kwargs.get("approximate") == "tanh":  # ATen computes a tanh where we use an exp.
        work += (OPS["tanh"].aten_cost - OPS["exp"].aten_cost + 0.4) * _elements(node)
    for op, elements, dtype in _primitives(results):
        rate = OPS[op].aten_cost if op in OPS else 0.03
        work += rate * elements * (2 if dtype.itemsize == 8 else 1)
    read = [_bytes(fake) for fake in fakes_of(node.all_input_nodes)]
    written = [_bytes(fake) for fake in fakes_of([node])]
    work += _CACHED_BYTE * sum(read + written)
    memory = sum(map(_memory_time, read)) + sum(_memory_time(size, True) for size in written)
    threads = min(torch.get_num_threads(), max(_elements(node) // 2**15, 1))
    return _ATEN_CALL + work / max(0.8 * threads, 1) + memory


def numpy_time(kernel: Kernel) -> float:
    work, calls = 0.0, 0
    for number, statement in enumerate(kernel.body):
        if not statement.operands and statement.op != "position":
            continue
        operands = [kernel.body[operand] for operand in statement.operands]
        axes = kernel.axes[number].union(*(kernel.axes[n] for n in statement.operands))
        if statement.op == "store":
            is_free = operands[0].operands and kernel.axes[statement.operands[0]] == axes
            rate = 0.0 if is_free else 0.15
        elif statement.op == "position":
            rate = 0.5
        else:
            rate = _numpy_rate(statement.op, operands[-1].dtype)
        if any(each.dtype in HALVES for each in [statement, *operands]) and statement.op == "cast":
            calls += 4
        calls += rate > 0
        work += rate * kernel.elements(axes) + _short_row_time(kernel, number, axes)
    memory = 0.0
    for op in ("load", "store"):
        for access in kernel.accesses(op):
            size = kernel.elements(access.index.axes) * access.buffer.dtype.itemsize
            memory += _memory_time(size, is_fresh=op == "store")
            work += _CACHED_BYTE * size
    threads = _numpy_threads(kernel.elements())
    start = _KERNEL_CALL * (1 + kernel.is_split) + _THREADS_START * (threads > 1)
    calls *= math.ceil(kernel.elements() / TILE)
    return start + calls * _NUMPY_CALL + work / threads + memory


def _short_row_time(kernel: Kernel, number: int, axes: frozenset[int]) -> float:
    """NumPy restarts its inner loop on each row of an operand that is broadcast or has gaps."""
    statement, inner = kernel.body[number], len(kernel.sizes) - 1
    if inner < 0 or inner not in axes:
        return 0.0
    rows, elements = kernel.elements(axes - {inner}), kernel.elements(axes)
    if statement.op in FOLDS:
        return 25.0 * rows
    time = 0.0
    for each in (number, *statement.operands):
        if kernel.body[each].op in ("load", "store"):
            index = kernel.body[each].detail.index
            if abs(hint(index.step(inner))) > 1:
                time += 0.5 * elements
                continue
            has_gaps = inner > 0 and index.step(inner - 1) not in (0, kernel.sizes[inner])
        else:
            has_gaps = False
        if has_gaps or kernel.axes[each] not in (axes, frozenset()):
            time += 5.0 * rows + 0.12 * elements
    return time


def too_small(graph: fx.Graph) -> dict[fx.Node, str]:
    """The ops on small tensors, but for the few after a large one, as in `rsqrt(mean + eps)`."""
    distances: dict[fx.Node, int] = {}
    losers = {}
    for node in graph.nodes:
        if node.op != "call_function" or not (fakes := fakes_of([node])):
            continue
        nearest = min((distances.get(each, _NEAR) for each in node.all_input_nodes), default=_NEAR)
        distances[node] = 0 if _elements(node) >= SMALL else nearest + 1
        if distances[node] > _NEAR and fakes[0].device.type == "cpu":
            losers[node] = "its tensors are too small for a NumPy kernel to pay"
    return losers


def veto(node: fx.Node, results: Results) -> str | None:
    """A reason to leave one op to ATen, whatever it could be fused with."""
    is_on_cpu = fakes_of([node])[0].device.type == "cpu"
    if is_on_cpu and _elements(node) >= SMALL and _slowdown(node, results) > 2:
        return "ATen's kernel for it is much faster than NumPy's passes"
    return None


def _slowdown(node: fx.Node, results: Results) -> float:
    """NumPy's time for one op over ATen's, even if fusion saved it all trips to memory."""
    work = sum(_numpy_rate(op, dtype) * count for op, count, dtype in _primitives(results))
    return work / _numpy_threads(_elements(node)) / aten_time(node, results)


def unprofitable(
    kernels: list[Kernel], decomposed: Mapping[fx.Node, Results]
) -> dict[fx.Node, str]:
    """The ops that ATen should run after all. Kernels that share an op stand or fall together."""
    groups: dict[fx.Node, tuple[set[fx.Node], list[Kernel]]] = {}
    for kernel in kernels:
        nodes, members = set(kernel.origins), [kernel]
        for shared in {id(groups[n]): groups[n] for n in kernel.origins if n in groups}.values():
            nodes |= shared[0]
            members += shared[1]
        groups.update(dict.fromkeys(nodes, (nodes, members)))
    losers: dict[fx.Node, str] = {}
    for nodes, members in {id(group): group for group in groups.values()}.values():
        ours = math.fsum(map(numpy_time, members))
        theirs = math.fsum(aten_time(node, decomposed[node]) for node in nodes)
        if ours > MARGIN * theirs:
            reason = f"a NumPy kernel would take about {ours / theirs:.1f} times as long as ATen"
            # If some ops are to blame, the others get another chance without them.
            slow = [node for node in nodes if _slowdown(node, decomposed[node]) > 1.25]
            losers.update(dict.fromkeys(slow or nodes, reason))
    return losers
