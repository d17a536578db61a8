"""Lazy iterators: `zip`, `map`, `enumerate` and `itertools`.

The real ones check their arguments and call `iter()` on them at once, and do the rest on demand.
So no stand-in here is a generator function: each returns a generator. A generator expression
calls `iter()` at once too. For an argument that may be bad, the real function runs instead.
"""

import itertools
from collections.abc import Iterator
from operator import add, index
from types import NoneType
from typing import Any

from minidynamo.polyfills.primitives import Absent, give_up
from minidynamo.tracer.registry import methods, polyfill, pure


def opened(iterable: Any) -> Iterator[Any]:
    """`iter(iterable)`, but a loop over the result calls no `__iter__` a second time."""
    return (item for item in iterable)


@polyfill(zip)
def zip_(*iterables: Any, strict: bool = False) -> Iterator[Any]:
    return zipped([iter(each) for each in iterables], strict)


def zipped(iterators: list[Any], strict: bool) -> Iterator[Any]:
    while iterators:
        row: list[Any] = []
        for iterator in iterators:
            item = next(iterator, Absent)
            if item is Absent:
                if strict and (row or any(next(x, Absent) is not Absent for x in iterators[1:])):
                    give_up("a strict zip() of different lengths")
                return
            row.append(item)
        yield tuple(row)


@polyfill(map)
def map_(function: Any, first: Any, /, *others: Any) -> Iterator[Any]:
    if others:
        return (function(*row) for row in zip(first, *others))  # noqa: B905
    return (function(item) for item in first)


@polyfill(filter)
def filter_(test: Any, iterable: Any, /) -> Iterator[Any]:
    return (item for item in iterable if (item if test is None else test(item)))


@polyfill(enumerate)
def enumerate_(iterable: Any, start: int = 0) -> Iterator[Any]:
    number = index(start) - 1
    return ((number := number + 1, item) for item in iterable)


@polyfill(reversed)
def reversed_(sequence: Any, /) -> Any:
    if hasattr(type(sequence), "__reversed__"):
        return type(sequence).__reversed__(sequence)
    if not hasattr(type(sequence), "__getitem__"):
        give_up("reversed() of what is not a sequence")
    return (sequence[at] for at in range(len(sequence) - 1, -1, -1))


@polyfill(itertools.chain)
def chain(*iterables: Any) -> Iterator[Any]:
    return (item for iterable in iterables for item in iterable)


@polyfill(*methods(itertools.chain, "from_iterable"))
def chain_from_iterable(cls: type, iterables: Any, /) -> Iterator[Any]:
    if cls.__base__ is not object:
        give_up("a subclass of chain")
    return (item for iterable in iterables for item in iterable)


@polyfill(itertools.count)
def count(start: Any = 0, step: Any = 1) -> Iterator[Any]:
    if type(start) not in (int, float) or type(step) not in (int, float):
        give_up("count() of anything but ints and floats")
    return counted(start, step)


def counted(start: Any, step: Any) -> Iterator[Any]:
    while True:
        yield start
        start = start + step


@polyfill(itertools.repeat)
def repeat(object: Any, times: Any = Absent) -> Iterator[Any]:
    return (object for _ in (count() if times is Absent else range(times)))


@polyfill(itertools.cycle)
def cycle(iterable: Any, /) -> Iterator[Any]:
    return cycled(opened(iterable))


def cycled(items: Iterator[Any]) -> Iterator[Any]:
    seen = []
    for item in items:
        seen.append(item)
        yield item
    while seen:
        for item in seen:
            yield item


@polyfill(itertools.islice)
def islice(iterable: Any, /, *bounds: Any) -> Iterator[Any]:
    if not 1 <= len(bounds) <= 3 or any(type(x) not in (int, NoneType) for x in bounds):
        give_up("islice() with these bounds")
    part = slice(*bounds)
    start, stop, step = part.start or 0, part.stop, 1 if part.step is None else part.step
    if start < 0 or step < 1 or (stop is not None and stop < 0):
        give_up("islice() with these bounds")
    positions = count() if stop is None else range(max(start, stop))
    pairs = zip(positions, iterable)  # noqa: B905
    return (item for at, item in pairs if at >= start and (at - start) % step == 0)


@polyfill(itertools.accumulate)
def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    total = Absent if initial is None else initial
    return accumulated(opened(iterable), add if func is None else func, total)


def accumulated(items: Iterator[Any], function: Any, total: Any) -> Iterator[Any]:
    if total is not Absent:
        yield total
    for item in items:
        total = item if total is Absent else function(total, item)
        yield total


@polyfill(itertools.starmap)
def starmap(function: Any, iterable: Any, /) -> Iterator[Any]:
    return (function(*args) for args in iterable)


@polyfill(itertools.filterfalse)
def filterfalse(test: Any, iterable: Any, /) -> Iterator[Any]:
    return (item for item in iterable if not (item if test is None else test(item)))


@polyfill(itertools.compress)
def compress(data: Any, selectors: Any) -> Iterator[Any]:
    return (item for item, chosen in zip(data, selectors) if chosen)  # noqa: B905


@polyfill(itertools.takewhile)
def takewhile(test: Any, iterable: Any, /) -> Iterator[Any]:
    return taken(test, opened(iterable))


def taken(test: Any, items: Iterator[Any]) -> Iterator[Any]:
    for item in items:
        if not test(item):
            return
        yield item


@polyfill(itertools.dropwhile)
def dropwhile(test: Any, iterable: Any, /) -> Iterator[Any]:
    is_dropping = True
    return (item for item in iterable if not (is_dropping := is_dropping and bool(test(item))))


@polyfill(itertools.pairwise)
def pairwise(iterable: Any, /) -> Iterator[Any]:
    return paired(opened(iterable))


def paired(items: Iterator[Any]) -> Iterator[Any]:
    previous = Absent
    for item in items:
        if previous is not Absent:
            yield previous, item
        previous = item


@polyfill(itertools.zip_longest)
def zip_longest(*iterables: Any, fillvalue: Any = None) -> Iterator[Any]:
    return padded([opened(each) for each in iterables], fillvalue)


def padded(iterators: list[Any], fillvalue: Any) -> Iterator[Any]:
    while True:
        row = [next(iterator, Absent) for iterator in iterators]
        if all(item is Absent for item in row):
            return
        yield tuple([fillvalue if item is Absent else item for item in row])


@polyfill(itertools.groupby)
def groupby(iterable: Any, key: Any = None) -> Iterator[Any]:
    return grouped((item if key is None else key(item), item) for item in iterable)


def grouped(keyed: Iterator[Any]) -> Iterator[Any]:
    ahead: list[Any] = []  # The one item that has been read and not yet given out.
    groups = 0

    def has_more() -> bool:
        if not ahead:
            ahead.extend(islice(keyed, 1))
        return bool(ahead)

    def goes_on(label: Any) -> bool:
        return has_more() and (label is ahead[0][0] or label == ahead[0][0])

    def group(label: Any, number: int) -> Iterator[Any]:
        while number == groups and goes_on(label):
            yield ahead.pop()[1]

    while has_more():
        label = ahead[0][0]
        yield label, group(label, groups)
        groups += 1
        while goes_on(label):
            ahead.pop()


@polyfill(itertools.tee)
def tee(iterable: Any, n: int = 2, /) -> tuple[Iterator[Any], ...]:
    if type(n) is not int or n < 1:
        give_up("tee() into this many")
    iterator = opened(iterable)
    seen: list[Any] = []

    def branch() -> Iterator[Any]:
        for position in count():
            if position == len(seen):
                seen.extend(islice(iterator, 1))
            if position == len(seen):
                return
            yield seen[position]

    return tuple([branch() for _ in range(n)])


@polyfill(itertools.product)
def product(*iterables: Any, repeat: int = 1) -> Iterator[Any]:
    if type(repeat) is not int or repeat < 1:
        give_up("product() with this repeat")
    rows: list[tuple[Any, ...]] = [()]
    for pool in [tuple(each) for each in iterables] * repeat:
        rows = [(*row, item) for row in rows for item in pool]
    return (row for row in rows)


def chosen_positions(name: str, size: int, length: int | None) -> list[tuple[int, ...]]:
    rows = list(itertools.islice(getattr(itertools, name)(range(size), length), 10_001))
    if len(rows) > 10_000:
        raise MemoryError("too many to unroll")
    return rows


pure(chosen_positions)


def choose(name: str, pool: tuple[Any, ...], length: int | None) -> Iterator[Any]:
    return (tuple([pool[at] for at in row]) for row in chosen_positions(name, len(pool), length))


@polyfill(itertools.combinations)
def combinations(iterable: Any, r: int) -> Iterator[Any]:
    return choose("combinations", tuple(iterable), r)


@polyfill(itertools.combinations_with_replacement)
def combinations_with_replacement(iterable: Any, r: int) -> Iterator[Any]:
    return choose("combinations_with_replacement", tuple(iterable), r)


@polyfill(itertools.permutations)
def permutations(iterable: Any, r: int | None = None) -> Iterator[Any]:
    return choose("permutations", tuple(iterable), r)
