"""The cost model of "auto" for arrays: are a group's kernels faster than its NumPy calls?

Kernels have to win on one thread, since BLAS or another process may hold the other cores. All
times are in nanoseconds, and as rough as those of the model for tensors.
"""

import math

from minidynamo.arrays.kernels.groups import FusionGroup, count_of, parts_of
from minidynamo.arrays.kernels.layouts import name_of
from minidynamo.arrays.kernels.schedule import GroupScheduler
from minidynamo.codegen import values
from minidynamo.codegen.ops import OPS
from minidynamo.codegen.sizes import hint
from minidynamo.codegen.source import Names
from minidynamo.codegen.targets import COST_MODELS
from minidynamo.codegen.values import TensorBox, Unsupported, Value

MARGIN = 0.85
"""Kernels must be expected to take less than this share of NumPy's time."""

_CALL, _SCALAR_CALL, _GROUP, _KERNEL = 500, 80, 5_000, 1_000
_ROW, _REDUCED_ROW, _PASS = 6, 18, 0.07

# For the calls that NumPy does not do in one vectorized pass: as how many passes each counts.
_PASSES = {"where": 3, "setitem": 2, "var": 4, "std": 4, "norm": 3, "clip": 1.5}


def schedule_if_it_pays(group: FusionGroup, names: Names, language: str) -> GroupScheduler:
    theirs = math.fsum(map(_call_time, group.results.values()))
    if theirs < 3 * _GROUP:
        raise Unsupported("there is too little work for a kernel to pay")
    schedule = GroupScheduler(group, names, language)
    kernels = [*schedule.kernels, *schedule.copies.values()]
    ours = _GROUP + math.fsum(
        _KERNEL + COST_MODELS["cpu"].kernel_time(kernel, has_threads=False) for kernel in kernels
    )
    if ours > MARGIN * theirs:
        raise Unsupported(f"kernels would take about {ours / theirs:.1f} times as long as NumPy")
    return schedule


def veto(result: TensorBox) -> str | None:
    """A reason to leave one call to NumPy, whatever it could be fused with."""
    if sum(map(_pass_time, parts_of(result))) > 2 * _call_time(result):
        return "NumPy's own loop for it is much faster than a kernel's passes"
    return None


def _pass_time(value: Value) -> float:
    if not isinstance(value, values.Pointwise | values.Reduction):
        return 0.0
    rate = OPS[value.op].numpy_cost if value.op in OPS else _PASS
    width = max(each.dtype.itemsize for each in (value, *value.inputs))
    return rate * max(map(count_of, (value, *value.inputs))) * width / 4


def _call_time(result: TensorBox) -> float:
    """One pass for its costliest primitive, from memory and to memory."""
    parts = list(parts_of(result))
    widest = max([result, *parts], key=count_of)
    if not widest.shape:
        return _SCALAR_CALL
    views = [part for part in parts if isinstance(part, values.View)]
    arrays = {*views, *(part for part in parts if isinstance(part, TensorBox))}
    arrays -= {view.inputs[0] for view in views}
    time = max(map(_pass_time, parts))
    traffic_time = COST_MODELS["cpu"].traffic_time
    time += sum(traffic_time(count_of(array) * array.dtype.itemsize) for array in arrays)
    assert result.node is not None
    size = count_of(result) * result.dtype.itemsize
    kind = result.shape, result.dtype
    if any(each.inputs and (each.shape, each.dtype) == kind for each in arrays):
        time += traffic_time(size) / 2  # It may be written over a temporary.
    elif not result.node.meta["written"]:
        time += traffic_time(size, is_fresh=True)
    rows = count_of(widest) / hint(widest.shape[-1])
    if count_of(result) not in (1, count_of(widest)):
        time += _REDUCED_ROW * rows
    elif any(count_of(array) > 1 and array.shape != widest.shape for array in arrays):
        time += _ROW * rows
    return _CALL + time * _PASSES.get(name_of(result.node), 1)
