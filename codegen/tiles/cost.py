"""The cost model of the "auto" target: is a NumPy kernel faster than the ops that it replaces?

A NumPy kernel still makes one pass for each primitive, though over a tile in the first-level
cache, while one ATen op such as `layer_norm` is many primitives in a single vectorized loop. So
fusion wins by saving calls and trips to memory, and loses on lone ops and on short rows. All times
are in nanoseconds, and rough: they were fitted on one machine, and only their ratios matter.
"""

import math
from collections.abc import Mapping

import torch
from torch import fx

from minidynamo.codegen.loops import Access, Kernel
from minidynamo.codegen.native.verdicts import (
    Results,
    bytes_of,
    groups_of,
    primitives_of,
    with_twins,
)
from minidynamo.codegen.ops import FOLDS, HALVES, OPS
from minidynamo.codegen.sizes import elements_of, hint, shape_of, strides_of
from minidynamo.codegen.targets import COST_MODELS, CostModel
from minidynamo.codegen.targets.numpy_target import has_gaps, has_stages
from minidynamo.codegen.tiles.inner_loops import vector_math
from minidynamo.codegen.tiles.tile_programs import GRAIN, LEAST_TILE
from minidynamo.codegen.translation import fakes_of
from minidynamo.tensors.operators import name_of

SMALL = 2**10
"""If no tensor has this many elements, kernels save too little to be worth compiling them."""

MARGINS = (0.7, 0.85, 1, 1, 1, 1.2)
"""By the number of ops, the share of their time that a kernel must promise. One or two leave little
room for error. Many do worse than estimated: their temporaries miss the cache, or are new pages."""

_ATEN_CALL, _KERNEL_CALL, _ALLOCATION, _SECOND_STAGE = 1_800, 1_500, 1_500, 5_000
_LOOP_CALL = 9
"""Of an inner loop."""

_PASS, _FOLD, _GAPS = 0.07, 0.08, 0.5
_ATEN_GRAIN, _FINE_GRAIN = 2**15, 2**11
"""With more elements than this, ATen uses another thread. The second is for the ops below."""
_FINELY_SHARED = (
    "gelu _softmax _log_softmax native_layer_norm exp log tanh erf sin cos sqrt".split()
)
_CACHED_BYTE = 0.016
"""Moving a byte to or from the last level of the cache, which all threads do at once."""

# Per element, for the ops whose ATen kernels are slower, or faster, than their primitives suggest.
_SLOWER_IN_ATEN = {
    "gelu": -0.8,
    "nll_loss_forward": -0.22,  # It reads one element of each row.
    "native_layer_norm": 0.1,
    **dict.fromkeys(["var", "std", "var_mean", "std_mean"], 6.0),
    **dict.fromkeys(["silu", "silu_backward", "sigmoid", "_softmax", "_log_softmax"], -0.3),
    "linalg_vector_norm": 0.3,  # That of a whole tensor has one thread.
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


def traffic_time(size: int, is_fresh: bool = False) -> float:
    """Moving `size` bytes once, on one thread."""
    return _CACHED_BYTE * size + _memory_time(size, is_fresh)


def _elements(node: fx.Node) -> int:
    return max(map(elements_of, fakes_of([node, *node.all_input_nodes])))


def _numpy_rate(op: str, dtype: torch.dtype) -> float:
    if op in OPS and vector_math(op, 2 if "{1}" in OPS[op].c else 1, "f4"):
        single = 0.45 if op in ("exp", "tanh") else min(0.3 + 0.3 * OPS[op].aten_cost, 3)
        return single * (3 if dtype.itemsize == 8 else 1)
    if op in ("add", "sub", "mul") and dtype.is_floating_point:  # The runner's own loops.
        return 0.01 * dtype.itemsize
    if op in OPS or op in FOLDS:
        return (OPS[op].numpy_cost if op in OPS else _FOLD) * dtype.itemsize / 4
    return 2 * _PASS * (3 if dtype in HALVES else 1) if op == "cast" else 0.0


def _speedup(elements: int, grain: float) -> float:
    return max(0.9 * min(torch.get_num_threads(), elements // grain), 1)


def aten_time(node: fx.Node, results: Results) -> float:
    work = _SLOWER_IN_ATEN.get(name_of(node.target), 0) * _elements(node) + _aten_row_time(node)
    if node.kwargs.get("approximate") == "tanh":  # ATen computes a tanh where we use an exp.
        work += (OPS["tanh"].aten_cost - OPS["exp"].aten_cost + 1.2) * _elements(node)
    for op, elements, dtype in primitives_of(results):
        rate = OPS[op].aten_cost if op in OPS else 0.03
        work += rate * elements * (2 if dtype.itemsize == 8 else 1)
    read = [bytes_of(fake) for fake in fakes_of(node.all_input_nodes)]
    written = [bytes_of(fake) for fake in fakes_of([node])]
    work += _CACHED_BYTE * sum(read + written)
    memory = sum(map(_memory_time, read)) + sum(_memory_time(size, True) for size in written)
    grain = _FINE_GRAIN if name_of(node.target) in _FINELY_SHARED else _ATEN_GRAIN
    return _ATEN_CALL + work / _speedup(_elements(node) + grain - 1, grain) + memory


def _aten_row_time(node: fx.Node) -> float:
    """ATen too starts anew on each row of an operand that is broadcast, sliced or reduced. It
    uses no vectors on a row that is short or has gaps, as when two layouts meet."""
    if "_norm" in name_of(node.target):  # These have loops of their own.
        return 0.0
    elements, length, innermost = _elements(node), math.inf, set[int]()
    fakes = fakes_of([node, *node.all_input_nodes])
    counts = [elements_of(fake) for fake in fakes]
    is_uniform = set(counts) <= {1, elements}
    for fake in (fake for fake, count in zip(fakes, counts, strict=True) if count == elements):
        layout = zip(map(hint, strides_of(fake)), map(hint, shape_of(fake)), strict=True)
        dims = sorted((step, size, dim) for dim, (step, size) in enumerate(layout) if size > 1)
        dims, run = [each for each in dims if each[0]], 1
        for step, size, _ in dims if is_uniform else dims[:1]:
            run *= size if step == run else 1
        innermost.update(dim - fake.ndim for _, _, dim in dims[:1])
        length = min(length, run if dims else math.inf)
    if length == 1 or len(innermost) > 1:
        return 2 * _GAPS * elements
    return elements * (6 / length + _GAPS * (length < 16))


def numpy_time(kernel: Kernel, has_threads: bool = True) -> float:
    is_staged, work, memory = has_stages(kernel), 0.0, 0.0
    tile = LEAST_TILE * 2
    if kernel.reduced and not is_staged:  # A tile holds whole reductions, and may outgrow L1.
        lanes = 1 if kernel.reduces_rows else min(kernel.elements([len(kernel.sizes) - 1]), 256)
        tile = max(tile, kernel.elements(kernel.reduced) * lanes)
    tiles, least = math.ceil(kernel.elements() / tile), 0.0 if tile <= 4096 else 2 * _PASS
    for number, statement in enumerate(kernel.body):
        axes = kernel.axes[number].union(*(kernel.axes[n] for n in statement.operands))
        if rate := _rate_of(kernel, number):
            work += max(rate, least) * kernel.elements(axes)
            work += _LOOP_CALL * max(tiles, _rows_walked(kernel, number, axes))
    for op in ("load", "store"):
        for access in kernel.accesses(op):
            size = kernel.elements(access.index.axes) * access.buffer.dtype.itemsize
            memory += _memory_time(size, is_fresh=op == "store")
            work += _CACHED_BYTE * size
    start = _KERNEL_CALL + _ALLOCATION * len(kernel.buffers("store")) + _SECOND_STAGE * is_staged
    # The runner shares a kernel among threads sooner than ATen does an op, if it has many passes.
    passes = sum(bool(each.operands) and each.op != "store" for each in kernel.body)
    speedup = _speedup(kernel.elements(), grain=min(GRAIN / max(passes, 1), _ATEN_GRAIN))
    return start + work / (speedup if has_threads else 1) + memory


def _rate_of(kernel: Kernel, number: int) -> float:
    """The time of a statement's pass for each element, or 0 if it needs no pass."""
    statement = kernel.body[number]
    operands = [kernel.body[operand] for operand in statement.operands]
    match statement.op:
        case "load" | "store" if has_gaps(kernel, statement.detail):
            return _GAPS
        case "store":
            is_direct = kernel.axes[statement.operands[0]] == kernel.axes[number]
            return 0.0 if is_direct and operands[0].operands else _PASS
        case "position":
            return 4 * _PASS
        case "cast":
            return max(_numpy_rate("cast", each.dtype) for each in (statement, *operands))
    return _numpy_rate(statement.op, operands[-1].dtype) if operands else 0.0


def _rows_walked(kernel: Kernel, number: int, axes: frozenset[int]) -> float:
    """An inner loop is called anew on each row of an operand that is broadcast or sliced. Very
    short rows are walked across, without vectors, which costs about as much as rows of 16."""
    inner = len(kernel.sizes) - 1

    def breaks_rows(each: int) -> bool:
        if kernel.axes[each] not in (axes, frozenset()):
            return True
        access = kernel.body[each].detail
        if not isinstance(access, Access) or inner - 1 not in kernel.axes[each]:
            return False
        return access.index.step(inner - 1) != kernel.sizes[inner]

    if inner not in axes or not any(map(breaks_rows, (number, *kernel.body[number].operands))):
        return 0
    length = hint(kernel.sizes[inner])
    return kernel.elements(axes) / (length if length >= 8 else 16)


def too_small(graph: fx.Graph) -> dict[fx.Node, str]:
    """The ops of a graph that has only small tensors. Beside large ones, each kernel is judged."""
    ops = [node for node in graph.nodes if node.op == "call_function" and fakes_of([node])]
    ops = [node for node in ops if fakes_of([node])[0].device.type == "cpu"]
    if any(_elements(node) >= SMALL for node in ops):
        return {}
    return dict.fromkeys(ops, "its tensors are too small for a NumPy kernel to pay")


def veto(node: fx.Node, results: Results) -> str | None:
    """A reason to leave one op to ATen, whatever it could be fused with."""
    is_on_cpu = fakes_of([node])[0].device.type == "cpu"
    if is_on_cpu and _elements(node) >= SMALL and _slowdown(node, results) > 2:
        return "ATen's kernel for it is much faster than NumPy's passes"
    return None


def _slowdown(node: fx.Node, results: Results) -> float:
    """NumPy's time for one op over ATen's, even if fusion saved it all trips to memory."""
    work = sum(_numpy_rate(op, dtype) * count for op, count, dtype in primitives_of(results))
    return work / _speedup(_elements(node), _ATEN_GRAIN // 2) / aten_time(node, results)


def unprofitable(
    kernels: list[Kernel], decomposed: Mapping[fx.Node, Results]
) -> dict[fx.Node, str]:
    """The ops that ATen should run after all."""
    losers: dict[fx.Node, str] = {}
    for nodes, members in groups_of(kernels, "cpu"):
        ours = math.fsum(map(numpy_time, members))
        theirs = math.fsum(aten_time(node, decomposed[node]) for node in nodes)
        if ours > theirs * MARGINS[min(len(nodes), len(MARGINS)) - 1]:
            reason = f"a NumPy kernel would take about {ours / theirs:.1f} times as long as ATen"
            # If some ops are to blame, the others get another chance without them.
            slow = [node for node in nodes if _slowdown(node, decomposed[node]) > 1.25]
            losers.update(dict.fromkeys(slow or nodes, reason))
    return with_twins(losers, decomposed)


# Only with the tile runner: in plain Python, a kernel is seldom faster than ATen.
COST_MODELS["cpu"] = CostModel("numpy", unprofitable, veto, too_small, numpy_time, traffic_time)
