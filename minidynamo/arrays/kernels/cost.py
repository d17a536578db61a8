"""The cost model of "auto" for arrays: are a group's kernels faster than its NumPy calls?

Kernels have to win on one thread, since BLAS or another process may hold the other cores. All
times are in nanoseconds, and as rough as those of the model for tensors.
"""

import functools
import itertools
import math
import operator

import numpy as np
from numpy.lib.introspect import opt_func_info
from torch import fx

from minidynamo.arrays.fake_array import FakeArray
from minidynamo.arrays.kernels.groups import FusionGroup, count_of, parts_of
from minidynamo.arrays.kernels.layouts import example_of, is_array, name_of
from minidynamo.arrays.kernels.rules import PRODUCTS, ufunc_of
from minidynamo.arrays.kernels.schedule import GroupScheduler
from minidynamo.codegen import values
from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.ops import OPS
from minidynamo.codegen.sizes import hint
from minidynamo.codegen.source import Names
from minidynamo.codegen.targets import COST_MODELS
from minidynamo.codegen.values import TensorBox, Unsupported, Value

MARGIN = 0.85
"""Kernels must be expected to take less than this share of NumPy's time."""

_CALL, _SCALAR_CALL, _GROUP, _QUICKER = 500, 80, 2_000, 1_000
_ROW, _REDUCED_ROW, _PASS = 6, 18, 0.07
_BUFFER, _BUFFERED_BYTE, _UNBUFFERED_ROW = 600, 0.03, 4096
_NEAR, _FEW = 2**19, 2**9
_ARITHMETIC_BYTE = 0.012
"""What a pass of arithmetic was found to take here, beyond the rate for tensors."""

_WIDE_MATH = {"pow": 1.8, "atan2": 0.8} | dict.fromkeys(
    "exp exp2 expm1 log log2 log1p sin cos tan asin acos atan sinh cosh tanh".split(), 0.5
)
_WIDE_MATH |= dict.fromkeys(["asinh", "acosh", "atanh"], 0.8)
_WIDER_IN_NUMPY = frozenset({"exp", "log", "log2", "log1p", "tanh"})

# For the calls that NumPy does not do in one vectorized pass: as how many passes each counts.
_PASSES = {"where": 3, "setitem": 2, "var": 4, "std": 4, "norm": 3, "clip": 1.5}
# For those that are written in Python, or set up a reduction: as how many calls each counts.
_CALLS = {"roll": 14, "var": 20, "std": 22, "mean": 7, "stack": 5, "norm": 4, "clip": 4, "diff": 4}
_CALLS |= dict.fromkeys(["sum", "min", "max", "amin", "amax", "any", "all", "outer"], 3)


def schedule_if_it_pays(group: FusionGroup, names: Names, language: str) -> GroupScheduler:
    theirs = _calls_time(group)
    if theirs < 4 * _GROUP:
        raise Unsupported("there is too little work for a kernel to pay")
    schedule = GroupScheduler(group, names, language)
    if (ours := _kernels_time(schedule)) > MARGIN * theirs:
        raise Unsupported(f"kernels would take about {ours / theirs:.1f} times as long as NumPy")
    return schedule


def saving_of(schedule: GroupScheduler) -> float:
    return _calls_time(schedule.group) - _kernels_time(schedule)


def _calls_time(group: FusionGroup) -> float:
    return math.fsum(map(_call_time, group.results.values()))


def _kernels_time(schedule: GroupScheduler) -> float:
    # What waits to be copied pushes the operands out of the cache.
    waiting = sum(_traffic_time(_bytes_of(write.value)) for write in schedule.copies)
    kernels = [*schedule.kernels, *schedule.copies.values()]
    return _GROUP + waiting + math.fsum(map(_kernel_time, kernels))


def _kernel_time(kernel: Kernel) -> float:
    """As for tensors, but for the time of memory, and arrays are quicker to make and to pass."""
    model = COST_MODELS["cpu"]
    time = model.kernel_time(kernel, has_threads=False) - _QUICKER * len(kernel.buffers("store"))
    for number, statement in enumerate(kernel.body):
        if statement.op in ("add", "sub", "mul") and statement.dtype.is_floating_point:
            count = kernel.elements(kernel.axes[number])
            time += _ARITHMETIC_BYTE * statement.dtype.itemsize * count
    for op in ("load", "store"):
        for access in kernel.accesses(op):
            size = kernel.elements(access.index.axes) * access.buffer.dtype.itemsize
            time += _traffic_time(size) - model.traffic_time(size)
    return time


def veto(result: TensorBox) -> str | None:
    """A reason to leave one call to NumPy, whatever it could be fused with."""
    if result.node and result.node.target in PRODUCTS:  # Its group has asked for it.
        return None
    parts = list(parts_of(result))
    if any(map(_is_slow_in_kernels, parts)) or sum(map(_pass_time, parts)) > 2 * _call_time(result):
        return "NumPy's own loop for it is much faster than a kernel's passes"
    return None


def _is_slow_in_kernels(value: Value) -> bool:
    op = getattr(value, "op", None)
    if count_of(value) < _FEW or not value.dtype.is_floating_point:
        return False
    is_near = _bytes_of(value) < 4 * _NEAR  # Further out, the wait for memory hides the difference.
    is_outrun = op == "pow" or (op in _WIDER_IN_NUMPY and value.dtype.itemsize == 8 and is_near)
    return op == "fmod" or (is_outrun and _has_wide_math())


@functools.cache
def _has_wide_math() -> bool:
    """With AVX-512, NumPy has a vector library of its own, which is quicker than the kernels'."""
    loops = opt_func_info("^tan$").get("tan", {}).values()
    return any(mark in loop["current"] for loop in loops for mark in ("AVX512", "X86_V4"))


def _rate(op: str, width: int) -> float:
    """Of NumPy's loop, for each element."""
    if op in _WIDE_MATH and _has_wide_math() and not (op in ("sin", "cos") and width == 8):
        return _WIDE_MATH[op] * width / 4
    return (OPS[op].numpy_cost if op in OPS else _PASS) * width / 4


def _pass_time(value: Value) -> float:
    if not isinstance(value, values.Pointwise | values.Reduction):
        return 0.0
    width = max(each.dtype.itemsize for each in (value, *value.inputs))
    return _rate(value.op, width) * max(map(count_of, (value, *value.inputs)))


def _call_time(result: TensorBox) -> float:
    """One pass for its costliest primitive, from memory and to memory."""
    parts = list(parts_of(result))
    widest = max([result, *parts], key=count_of)
    if not widest.shape:
        return _SCALAR_CALL
    views = [part for part in parts if isinstance(part, values.View)]
    arrays = {*views, *(part for part in parts if isinstance(part, TensorBox))}
    arrays -= {view.inputs[0] for view in views}
    time = max(map(_pass_time, parts)) + sum(_traffic_time(_bytes_of(array)) for array in arrays)
    assert result.node is not None
    is_power = ufunc_of(result.node.target) is np.power and result.dtype.is_floating_point
    if is_power and result.node.args[1] in (3, 4):  # A kernel multiplies, and NumPy does not.
        time += _rate("pow", result.dtype.itemsize) * count_of(result)
    kind = result.shape, result.dtype
    if any(each.inputs and (each.shape, each.dtype) == kind for each in arrays):
        time += _traffic_time(_bytes_of(result)) / 2  # It may be written over a temporary.
    elif not result.node.meta["written"]:
        time += _traffic_time(_bytes_of(result), is_fresh=True)
    if result.node.target in PRODUCTS:
        return _CALL + sum(_traffic_time(_bytes_of(array)) for array in arrays)
    if count_of(result) not in (1, count_of(widest)):
        time += _REDUCED_ROW * count_of(widest) / hint(widest.shape[-1])
    name = name_of(result.node)
    start = _CALL * _CALLS.get(name, 1)
    return start + time * _PASSES.get(name, 1) + _buffering_time(result.node, widest)


def _buffering_time(node: fx.Node, widest: Value) -> float:
    """A ufunc copies each operand that is sliced or broadcast, to have long rows to work on."""
    if len(widest.shape) < 2 or (row := hint(widest.shape[-1])) >= _UNBUFFERED_ROW:
        return 0.0
    operands = [example_of(each) for each in node.all_input_nodes if is_array(each)]
    if node.target is operator.setitem:
        return _ROW * count_of(widest) / row
    if not ufunc_of(node.target) and name_of(node) != "outer":
        return 0.0
    if node.meta["written"]:
        operands += operands[:1]  # It is copied back too.
    uneven = [x for x in operands if 1 < x.size < count_of(widest) or not _is_one_row(x)]
    each_time = _BUFFER + _BUFFERED_BYTE * _bytes_of(widest) + _ROW * count_of(widest) / row
    return len(uneven) * each_time


def _is_one_row(array: FakeArray) -> bool:
    """Whether one step leads from each element to the next."""
    axes = sorted(
        (abs(step), n) for step, n in zip(array.strides, array.shape, strict=True) if n > 1
    )
    return all(outer == inner * n for (inner, n), (outer, _) in itertools.pairwise(axes))


def _traffic_time(size: int, is_fresh: bool = False) -> float:
    """The model for tensors starts from the last level of the cache. Many arrays fit the second."""
    return COST_MODELS["cpu"].traffic_time(size, is_fresh) * (0.5 if size < _NEAR else 1.25)


def _bytes_of(value: Value) -> int:
    return count_of(value) * value.dtype.itemsize
