"""Lists and tuples. Most methods are the real ones, applied to a real list of symbolic values."""

import operator
from typing import Any

import torch

from minidynamo.tracer import calls, data, iteration, operators, reading, sequences
from minidynamo.tracer.registry import methods, model, model_of_each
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


@model(*methods(SEQUENCES, "__contains__"))
def contains(trace: Trace, sequence: Sequence, item: Variable, /) -> bool:
    return any(operators.equal(trace, each, item) for each in sequences.items_of(trace, sequence))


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


@model_of_each(*methods(SEQUENCES, "__add__ __radd__"))
def add(method: Any, trace: Trace, sequence: Sequence, other: Variable, /) -> Variable:
    second = reading.read(trace, other)
    if type(second) is not type(sequence):
        return NOT_IMPLEMENTED
    own, more = sequences.items_of(trace, sequence), sequences.items_of(trace, second)
    return like(sequence, own + more if method.__name__ == "__add__" else more + own)


@model_of_each(list.__iter__, list.__reversed__, tuple.__iter__)
def iterate(method: Any, trace: Trace, sequence: Sequence, /) -> Variable:
    items = sequences.items_of(trace, sequence)  # No copy: a list may change while it is walked.
    real = method(items if isinstance(sequence, List) else tuple(items))
    return Iterator(type(real), real)
