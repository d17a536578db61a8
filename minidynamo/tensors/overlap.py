"""Writes whose result depends on the order in which elements are visited.

In `x[1:] += x[:-1]`, eager either raises or reads values that it has just written. A graph reads
all old values first, so such a write is left to eager.
"""

from typing import Any

from minidynamo.tensors import operators
from minidynamo.tensors.fake_tensor import FakeTensor, Metadata, NeedsData
from minidynamo.tensors.size_rules import copy, pointwise, rule_for


def refuse_overlapping_write(
    op: Any, written: list[FakeTensor], operands: list[FakeTensor]
) -> None:
    rule = rule_for(op)
    elementwise = rule is not None and rule.sizes in (pointwise, copy)
    elementwise = elementwise or operators.name_of(op).startswith("_foreach_")
    for target in written:
        if overlaps_itself(target.metadata):
            raise NeedsData(f"{op} writes to a tensor in which elements share memory")
        sharing = [each for each in operands if each.fake_storage is target.fake_storage]
        sharing.pop(next(place for place, each in enumerate(sharing) if each is target))
        for other in sharing:
            if elementwise and other.metadata.key == target.metadata.key:
                continue
            if _may_overlap(target.metadata, other.metadata):
                raise NeedsData(f"{op} writes to memory that it also reads")


def overlaps_itself(x: Metadata) -> bool:
    reach = 0
    for dim in x.order():
        if x.size[dim] > 1 and x.stride[dim] <= reach:
            return bool(x.numel != 0)
        reach += (x.size[dim] - 1) * x.stride[dim]
    return False


def _may_overlap(first: Metadata, second: Metadata) -> bool:
    if first.dtype != second.dtype:
        return True
    if _are_apart(first.offset, first.extent(), second.offset, second.extent()):
        return False
    # Two columns are interleaved, but they are apart within each row.
    for row in [first.stride[dim] for dim in first.order()[::-1] if first.size[dim] > 1]:
        places = [_place_in_row(x, row) for x in (first, second)]
        if places[0] and places[1] and _are_apart(*places[0], *places[1]):
            return False
    return True


def _are_apart(start: Any, length: Any, other_start: Any, other_length: Any) -> bool:
    return bool(start + length <= other_start or other_start + other_length <= start)


def _place_in_row(x: Metadata, row: Any) -> tuple[Any, Any] | None:
    """With memory cut into rows of this length: the start and length of what `x` covers in each."""
    pairs = zip(x.size, x.stride, strict=True)
    start, length = x.offset % row, 1 + sum((n - 1) * step for n, step in pairs if step % row != 0)
    return (start, length) if start + length <= row else None
