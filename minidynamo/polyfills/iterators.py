"""`zip`, `map`, `itertools`, `sorted` and the like: the real ones, run on the tracer's variables.

They only pass items along, so they never notice. What they ask of an item or a callable is traced,
by way of the adapters below. So each asks for the same things as in eager, at the same moments.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from minidynamo.settings import config
from minidynamo.tracer import calls, data, iteration, objects, operators, reading
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.iteration import natively
from minidynamo.tracer.kinds import is_from_a_tensor
from minidynamo.tracer.registry import methods, model, model_of_each
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Constant, Iterator, Variable, new_tuple

ZERO, ONE = Constant(0), Constant(1)


@dataclass
class Items:
    """A real iterable for a traced one. Unlike a generator, it goes on after an error."""

    trace: Trace
    walked: Variable
    convert: Callable[[Trace, Variable], Any] = lambda _, item: item
    turns: int = 0

    def __iter__(self) -> "Items":
        self.walked = iteration.get_iterator(self.trace, self.walked)
        return self

    def __next__(self) -> Any:
        if self.turns > config.max_loop_turns:
            raise Unsupported(Break.LIMIT, "a loop has more turns than config.max_loop_turns")
        self.turns += 1
        if (item := iteration.next_item(self.trace, self.walked)) is None:
            raise StopIteration
        return self.convert(self.trace, item)


def caller(trace: Trace, function: Variable) -> Callable[..., Variable]:
    """A real callable for a traced one."""
    return lambda *args: calls.call(trace, function, list(args))


def optional_caller(trace: Trace, function: Variable) -> Callable[..., Variable]:
    """As a `key` or a filter's test, None stands for the item itself."""
    return (lambda item: item) if reading.is_none(trace, function) else caller(trace, function)


class Key:
    """What `key` gives for an item. Real comparisons of two of these are traced."""

    def __init__(self, trace: Trace, key: Variable, item: Variable) -> None:
        self.trace, self.value = trace, optional_caller(trace, key)(item)

    def holds(self, name: str, other: "Key") -> bool:
        answer = operators.binary(self.trace, name, self.value, other.value)
        return operators.truth(self.trace, answer)

    __lt__, __gt__ = functools.partialmethod(holds, "lt"), functools.partialmethod(holds, "gt")

    def __eq__(self, other: Any) -> bool:
        return operators.equal(self.trace, self.value, other.value)


def lazy(function: Any, *args: Any, **kwargs: Any) -> Variable:
    """The variable for the real iterator that this call makes. It gives variables, or tuples."""
    real = natively(function, *args, **kwargs)
    return Iterator(type(real), map(data.from_python, real))


# These never look at an item.


CHOICES = (itertools.permutations, itertools.combinations, itertools.combinations_with_replacement)


@model_of_each(itertools.islice, itertools.cycle, itertools.pairwise, *CHOICES)
def pick(function: Any, trace: Trace, iterable: Variable, /, *args: Any, **kwargs: Any) -> Variable:
    return lazy(function, Items(trace, iterable), *args, **kwargs)


@model_of_each(zip, itertools.product, itertools.chain)
def combine(function: Any, trace: Trace, /, *iterables: Variable, **options: Any) -> Variable:
    return lazy(function, *(Items(trace, each) for each in iterables), **options)


@model(itertools.zip_longest)
def zip_longest(trace: Trace, /, *iterables: Variable, fillvalue: Variable = NONE) -> Variable:
    return lazy(itertools.zip_longest, *(Items(trace, x) for x in iterables), fillvalue=fillvalue)


@model(*methods(itertools.chain, "from_iterable"))
def chain_from_iterable(trace: Trace, cls: type, iterables: Variable, /) -> Variable:
    if cls is not itertools.chain:
        raise unsupported("a subclass of chain")
    return lazy(itertools.chain.from_iterable, Items(trace, iterables, Items))


@model(itertools.repeat)
def repeat(trace: Trace, /, object: Variable, *times: Any, **named: Any) -> Variable:
    return lazy(itertools.repeat, object, *times, **named)


@model(itertools.tee)
def tee(trace: Trace, iterable: Variable, count: int = 2, /) -> Variable:
    items = Items(trace, iterable)
    branches = natively(itertools.tee, items, count)
    if hasattr(items.walked.cls, "__copy__"):
        raise unsupported("tee() of an iterator that can copy itself")
    return new_tuple(lazy(iter, each) for each in branches)


@model(reversed)
def reversed_(trace: Trace, sequence: Variable, /) -> Variable:
    if found := calls.try_special(trace, sequence, "__reversed__"):
        return found
    if not objects.class_attribute(trace, reading.type_of(trace, sequence), "__getitem__"):
        raise Unsupported(Break.RAISES, "reversed() needs a sequence")
    return lazy(reversed, iteration.Subscripts(trace, sequence))


# These call a function on each item.


@model(map)
def map_(trace: Trace, function: Variable, /, *iterables: Variable) -> Variable:
    return lazy(map, caller(trace, function), *(Items(trace, each) for each in iterables))


@model(itertools.starmap)
def starmap(trace: Trace, function: Variable, iterable: Variable, /) -> Variable:
    rows = Items(trace, iterable, iteration.all_items)
    return lazy(itertools.starmap, caller(trace, function), rows)


@model_of_each(filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile)
def select(function: Any, trace: Trace, test: Variable, iterable: Variable, /) -> Variable:
    is_filter = function in (filter, itertools.filterfalse)
    ask = optional_caller(trace, test) if is_filter else caller(trace, test)
    return lazy(function, lambda item: operators.truth(trace, ask(item)), Items(trace, iterable))


@model(itertools.compress)
def compress(trace: Trace, /, data: Variable, selectors: Variable) -> Variable:
    return lazy(itertools.compress, Items(trace, data), Items(trace, selectors, operators.truth))


@model(itertools.accumulate)
def accumulate(
    trace: Trace, /, iterable: Variable, func: Variable = NONE, *, initial: Variable = NONE
) -> Variable:
    function = caller(trace, Constant(operator.add) if reading.is_none(trace, func) else func)
    first = None if reading.is_none(trace, initial) else initial
    return lazy(itertools.accumulate, Items(trace, iterable), function, initial=first)


# These count, perhaps from a symbolic number.


@model(itertools.count)
def count(trace: Trace, /, start: Variable = ZERO, step: Variable = ONE) -> Iterator:
    if not all(reading.type_of(trace, each) in (int, float) for each in (start, step)):
        raise unsupported("count() of anything but ints and floats")
    add = functools.partial(operators.binary, trace, "add")
    sums = itertools.accumulate(itertools.repeat(step), add, initial=start)
    return Iterator(itertools.count, sums)


@model(enumerate)
def enumerate_(trace: Trace, /, iterable: Variable, start: Variable = ZERO) -> Variable:
    numbers = count(trace, caller(trace, Constant(operator.index))(start)).items
    pairs = Items(trace, iterable, lambda _, item: new_tuple([next(numbers), item]))
    return Iterator(enumerate, iter(pairs))


# These compare items.


@model(itertools.groupby)
def groupby(trace: Trace, /, iterable: Variable, key: Variable = NONE) -> Variable:
    def pair(label: Key, group: Any) -> Variable:
        return new_tuple([label.value, lazy(iter, group)])

    groups = itertools.groupby(Items(trace, iterable), functools.partial(Key, trace, key))
    return Iterator(itertools.groupby, itertools.starmap(pair, groups))


@model(sorted)
def sorted_(trace: Trace, items: Variable, /, *, key: Variable = NONE, reverse: int = False) -> Any:
    key_of = functools.partial(Key, trace, key)
    return natively(sorted, iteration.all_items(trace, items), key=key_of, reverse=reverse)


@model_of_each(min, max)
def extreme(
    function: Any, trace: Trace, /, *args: Variable, key: Variable = NONE, **default: Variable
) -> Variable:
    if key is NONE and any(map(is_from_a_tensor, args)):  # To compare them here would be a branch.
        return data.fold(trace, function, list(args), default)
    given = [Items(trace, args[0])] if len(args) == 1 else args
    return natively(function, *given, key=functools.partial(Key, trace, key), **default)


@model_of_each(all, any)
def quantify(function: Any, trace: Trace, iterable: Variable, /) -> bool:
    return function(Items(trace, iterable, operators.truth))
