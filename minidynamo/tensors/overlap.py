"""Writes whose result depends on the order in which elements are visited.

In `x[1:] += x[:-1]`, eager either raises or reads values that it has just written. A graph reads
all old values first, so such a write is left to eager.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np

from minidynamo.tensors import operators
from minidynamo.tensors.fake_tensor import FakeTensor, NeedsData
from minidynamo.tensors.metadata import Metadata
from minidynamo.tensors.size_rules import copy, pointwise, rule_for


def refuse_overlapping_write(
    op: Any, written: list[FakeTensor], operands: list[FakeTensor]
) -> None:
    rule = rule_for(op)
    elementwise = rule is not None and rule.sizes in (pointwise, copy)
    elementwise = elementwise or operators.name_of(op).startswith("_foreach_")
    for target in written:
        if _overlaps_itself(target.metadata):
            raise NeedsData(f"{op} writes to a tensor in which elements share memory")
        sharing = [each for each in operands if each.fake_storage is target.fake_storage]
        sharing.pop(next(place for place, each in enumerate(sharing) if each is target))
        for other in sharing:
            if elementwise and other.metadata.key == target.metadata.key:
                continue
            if _may_overlap(target.metadata, other.metadata):
                raise NeedsData(f"{op} writes to memory that it also reads")


def _overlaps_itself(x: Metadata) -> bool:
    reach = 0
    for dim in x.order():
        if x.size[dim] > 1 and x.stride[dim] <= reach:
            return bool(x.numel != 0)
        reach += (x.size[dim] - 1) * x.stride[dim]
    return False


def _may_overlap(first: Metadata, second: Metadata) -> bool:
    if first.dtype != second.dtype:
        return True
    if first.offset + first.extent() <= second.offset:
        return False
    if second.offset + second.extent() <= first.offset:
        return False
    if first.is_symbolic or second.is_symbolic:
        return True
    # Interleaved, as two columns are. NumPy solves this exactly, and never reads the memory.
    try:
        return np.shares_memory(_as_array(first), _as_array(second), max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _as_array(x: Metadata) -> np.ndarray:
    interface = {"data": (1 + x.offset, True), "shape": x.size, "strides": x.stride}
    return np.asarray(
        SimpleNamespace(__array_interface__={**interface, "typestr": "|u1", "version": 3})
    )
