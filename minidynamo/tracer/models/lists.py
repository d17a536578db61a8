"""Lists and tuples. Most methods are the real ones, applied to a real list of symbolic values."""

import operator
from collections.abc import Iterator as HostIterator
from typing import Any

import torch

from minidynamo.tracer import calls, data, iteration, reading, sequences
from minidynamo.tracer.registry import methods, model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    NOT_IMPLEMENTED,
    Constant,
    Iterator,
    List,
    Sequence,
    Variable,
    new_list,
    new_tuple,
)

SEQUENCES = (list, tuple, torch.Size)

model(*methods(SEQUENCES, "__len__"))(sequences.length_of)
model(list.append)(sequences.append)


def like(sequence: Sequence, items: list[Variable]) -> Variable:
    if isinstance(sequence, List):
        return new_list(items)
    is_size = sequence.cls is torch.Size and all(getattr(x, "cls", int) is int for x in items)
    return new_tuple(items, torch.Size if is_size else tuple)


@model(*methods(SEQUENCES, "__getitem__"))
def get_item(trace: Trace, sequence: Sequence, index: Any, /) -> Variable:
    if item := sequences.item_alone(trace, sequence, index):
        return item
    items = sequences.items_of(trace, sequence)
    container = items if isinstance(sequence, List) else tuple(items)  # For the error message.
    found = data.run(trace, operator.getitem, container, index)
    if sequence.source and isinstance(index, int):
        trace.journal.note_read((sequence, index % len(items)))
    return like(sequence, list(found)) if isinstance(index, slice) else found


@model(list.extend)
def extend(trace: Trace, sequence: List, iterable: Variable, /) -> None:
    is_stored = reading.type_of(trace, iterable) in (list, tuple) or iterable is sequence
    for item in (iteration.all_items if is_stored else iteration.iterate)(trace, iterable):
        sequences.append(trace, sequence, item)


@model(list.__init__)
def initialise(trace: Trace, sequence: List, iterable: Variable | None = None, /) -> None:
    if sequence.source or sequence.items:
        calls.call(trace, Constant(list.clear), [sequence])
    if iterable:
        extend(trace, sequence, iterable)


def joined(trace: Trace, pattern: Sequence, left: Variable, right: Variable) -> Variable:
    first, second = reading.read(trace, left), reading.read(trace, right)
    if type(first) is not type(second):
        return NOT_IMPLEMENTED
    return like(pattern, sequences.items_of(trace, first) + sequences.items_of(trace, second))


@model(*methods(SEQUENCES, "__add__"))
def add(trace: Trace, sequence: Sequence, other: Variable, /) -> Variable:
    return joined(trace, sequence, sequence, other)


def walk(items: list[Variable], index: int, step: int) -> HostIterator[Variable]:
    while 0 <= index < len(items):  # The list may change while it is walked.
        yield items[index]
        index += step


@model(*methods(SEQUENCES, "__iter__"))
def iterate(trace: Trace, sequence: Sequence, /) -> Variable:
    cls: type = type(iter([] if isinstance(sequence, List) else ()))
    return Iterator(cls, walk(sequences.items_of(trace, sequence), 0, 1))
