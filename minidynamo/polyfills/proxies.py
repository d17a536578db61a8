"""`zip`, `itertools`, `sorted`, the `==` of lists and the like: the real ones, run on proxies.

A proxy is a real object that stands for a variable: whatever CPython asks of it is traced. So each
builtin asks for the same things as in eager, at the same moments, and is not written again here.
"""

import functools
import itertools
import operator
from typing import Any

from minidynamo.settings import config
from minidynamo.tracer import calls, data, iteration, objects, operators
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.iteration import natively
from minidynamo.tracer.kinds import is_from_a_tensor
from minidynamo.tracer.models.lists import SEQUENCES
from minidynamo.tracer.reading import is_none, read, type_of
from minidynamo.tracer.registry import methods, model, model_of_each
from minidynamo.tracer.sequences import items_of
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Iterator, Sequence, Variable, new_tuple

ZERO, ONE = Constant(0), Constant(1)


class Proxy:
    def __init__(self, trace: Trace, value: Variable) -> None:
        self.trace, self.value, self.turns = trace, value, 0

    def __iter__(self) -> "Proxy":
        """From now on it stands for the iterator."""
        self.value = iteration.get_iterator(self.trace, self.value)
        return self

    def __next__(self) -> "Proxy":
        if self.turns > config.max_loop_turns:
            raise Unsupported(Break.LIMIT, "a loop has more turns than config.max_loop_turns")
        self.turns += 1
        if (item := iteration.next_item(self.trace, self.value)) is None:
            raise StopIteration
        return Proxy(self.trace, item)

    def __call__(self, *args: Any) -> "Proxy":
        return Proxy(self.trace, calls.call(self.trace, self.value, [*map(unwrap, args)]))

    def __bool__(self) -> bool:
        return operators.truth(self.trace, self.value)

    def __index__(self) -> int:
        return natively(operator.index, data.to_python(self.trace, self.value))

    def __repr__(self) -> str:
        return data.to_python(self.trace, calls.call(self.trace, Constant(repr), [self.value]))

    def __eq__(self, other: object) -> bool:
        return operators.equal(self.trace, self.value, unwrap(other))

    def binary(self, name: str, other: Any) -> "Proxy":
        return Proxy(self.trace, operators.binary(self.trace, name, self.value, unwrap(other)))

    __lt__, __le__ = functools.partialmethod(binary, "lt"), functools.partialmethod(binary, "le")
    __gt__, __ge__ = functools.partialmethod(binary, "gt"), functools.partialmethod(binary, "ge")
    __add__ = functools.partialmethod(binary, "add")


def wrap(trace: Trace, argument: Variable) -> Proxy | None:
    """None stays itself, since a builtin knows it by its address, as in `key=None`."""
    return None if is_none(trace, argument) else Proxy(trace, argument)


def unwrap(real: Any) -> Variable:
    """The variable for what a builtin has made of proxies."""
    if isinstance(real, Proxy):
        return real.value
    if hasattr(real, "__next__"):
        return Iterator(type(real), map(unwrap, real))
    return data.from_python(type(real)(map(unwrap, real)) if type(real) in (tuple, list) else real)


@model_of_each(zip, map, filter, all, any, sorted)
@model_of_each(itertools.chain, itertools.zip_longest, itertools.product, itertools.repeat)
@model_of_each(itertools.starmap, itertools.accumulate, itertools.groupby, itertools.compress)
@model_of_each(itertools.filterfalse, itertools.takewhile, itertools.dropwhile)
@model_of_each(itertools.cycle, itertools.pairwise)
def run(function: Any, trace: Trace, /, *args: Variable, **kwargs: Variable) -> Variable:
    options = {name: wrap(trace, each) for name, each in kwargs.items()}
    return unwrap(natively(function, *(wrap(trace, each) for each in args), **options))


@model_of_each(min, max)
def extreme(function: Any, trace: Trace, /, *args: Variable, **kwargs: Variable) -> Variable:
    if "key" not in kwargs and any(map(is_from_a_tensor, args)):
        return data.fold(trace, function, list(args), kwargs)  # To compare them would be a branch.
    return run(functools.partial(function, *(Proxy(trace, each) for each in args)), trace, **kwargs)


@model_of_each(itertools.islice, itertools.permutations)
@model_of_each(itertools.combinations, itertools.combinations_with_replacement)
def pick(function: Any, trace: Trace, iterable: Variable, /, *args: Any, **kwargs: Any) -> Variable:
    """These need real ints."""
    return unwrap(natively(function, Proxy(trace, iterable), *args, **kwargs))


@model(*methods(itertools.chain, "from_iterable"))
def chain_from_iterable(trace: Trace, cls: type, iterables: Variable, /) -> Variable:
    if cls is not itertools.chain:
        raise unsupported("a subclass of chain")
    return run(itertools.chain.from_iterable, trace, iterables)


@model(itertools.tee)
def tee(trace: Trace, iterable: Variable, count: int = 2, /) -> Variable:
    items = Proxy(trace, iterable)
    branches = natively(itertools.tee, items, count)
    if branches and hasattr(type_of(trace, items.value), "__copy__"):
        raise unsupported("tee() of an iterator that can copy itself")
    return unwrap(branches)


@model(reversed)
def reversed_(trace: Trace, sequence: Variable, /) -> Variable:
    if found := calls.try_special(trace, sequence, "__reversed__"):
        return found
    if not objects.class_attribute(trace, type_of(trace, sequence), "__getitem__"):
        raise Unsupported(Break.RAISES, "reversed() needs a sequence")
    return Iterator(reversed, reversed(iteration.Subscripts(trace, sequence)))


@model(itertools.count)
def count(trace: Trace, /, start: Variable = ZERO, step: Variable = ONE) -> Variable:
    if not all(type_of(trace, each) in (int, float) for each in (start, step)):
        raise unsupported("count() of anything but ints and floats")
    return run(itertools.count, trace, start, step)


@model(enumerate)
def enumerate_(trace: Trace, /, iterable: Variable, start: Variable = ZERO) -> Variable:
    """The real one would make a constant of a symbolic start."""
    numbers: Any = count(trace, calls.call(trace, Constant(operator.index), [start]))
    pairs = map(lambda item: new_tuple([next(numbers.items), item.value]), Proxy(trace, iterable))  # noqa: C417
    return Iterator(enumerate, pairs)


@model_of_each(*methods(SEQUENCES, "__eq__ __ne__ __lt__ __le__ __gt__ __ge__"))
@model_of_each(list.__repr__, tuple.__repr__)
def compare(method: Any, trace: Trace, sequence: Sequence, /, *other: Variable) -> Any:
    """A real `torch.Size` cannot hold proxies, and compares as a tuple does."""
    cls = list if method.__objclass__ is list else tuple
    operands: list[Any] = [sequence, *(read(trace, each) for each in other)]
    if type(operands[-1]) is not type(sequence):
        return NotImplemented
    before = [list(items_of(trace, each)) for each in operands]
    reals = (cls(Proxy(trace, item) for item in items) for items in before)
    answer = natively(getattr(cls, method.__name__), *reals)
    if before != [list(items_of(trace, each)) for each in operands]:
        raise unsupported("changing a list while it is compared or printed")
    return unwrap(answer)
