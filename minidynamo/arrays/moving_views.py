"""`a[k]` and `a[k : k + 3]` in the turn of a loop, without a graph for each `k`.

What such a subscript gives has the same shape and strides wherever it lies. So `k` can stay a
symbol, under guards that it is within bounds. That is not so for `a[:k]`, which fixes `k`.
"""

from typing import Any

from minidynamo.arrays.probes import Operand
from minidynamo.tensors import hint_of, simplified
from minidynamo.tracer import data, numbers, objects, reading, sequences
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Constant, Number, Object, Tuple, Variable


class NotBasic(Exception):
    """The subscript has more than ints, slices, `None` and `...`."""


def are_wanted(trace: Trace) -> bool:
    """A function of a turn's number is like the turn itself. But a tensor cannot be made of such
    a view, so with `fullgraph` it is better to compile again."""
    options = trace.options
    return options.is_resumed or (options.has_default_backend and not options.fullgraph)


def key_of(trace: Trace, array: Any, key: Variable) -> tuple[Any, ...] | None:
    """The subscript with its symbols, if it has some and they only say where the result lies."""
    key = reading.read(trace, key)
    is_tuple = isinstance(key, Tuple) and key.cls is tuple
    variables = sequences.items_of(trace, key) if is_tuple else [key]
    try:
        items = tuple(_item(trace, each) for each in variables)
    except NotBasic:
        return None
    indexing, shape = [each for each in items if each is not None], array.fake.shape
    dots = [at for at, each in enumerate(indexing) if each is ...]
    if len(dots) > 1 or len(indexing) - len(dots) > len(shape):
        return None
    if dots:
        indexing[dots[0] : dots[0] + 1] = [slice(None)] * (len(shape) - len(indexing) + 1)
    moving = [pair for pair in zip(indexing, shape, strict=False) if _has_symbol(pair[0])]
    if all(_keeps_its_size(*pair) for pair in moving):
        return items if moving else None
    # The tracer counts the values of a symbol that is fixed, but not those of `k % n`.
    name = f"a subscript at line {trace.user_stack()[-1].line}"
    for value in (value for item, _ in moving for value in _parts_of(item) if _has_symbol(value)):
        numbers.refuse_if_it_keeps_changing(trace, f"{value} in {name}", hint_of(value), True)
    return None


def gives_view(array: Operand, key: tuple[Any, ...]) -> bool:
    return len(key) != array.layout.ndim or any(type(item) is not int for item in key)


def _item(trace: Trace, value: Variable) -> Any:
    match value := reading.read(trace, value):
        case Number() if value.cls is int:
            return simplified(value.symbolic)
        case Constant() if value.cls is int or value.real is None or value.real is ...:
            return value.real
        case Object() if value.cls is slice:
            parts = (objects.field(trace, value, part) or NONE for part in data.SLICE_PARTS)
            return slice(*(_item(trace, part) for part in parts))
    raise NotBasic


def _parts_of(item: Any) -> tuple[Any, ...]:
    return (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)


def _has_symbol(item: Any) -> bool:
    return any(hint_of(part) is not part for part in _parts_of(item))


def _keeps_its_size(item: Any, length: int) -> bool:
    """Each comparison of a symbol adds a guard."""
    if not isinstance(item, slice):
        return bool(-length <= item < length)
    start, stop = item.start, item.stop
    if _has_symbol(item.step) or not all(type(hint_of(end)) is int for end in (start, stop)):
        return False
    if _has_symbol(simplified(stop - start)):
        return False
    return bool(0 <= start <= length and 0 <= stop <= length and (item.step or 1) > 0)
