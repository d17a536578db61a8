"""Builtins that consume iterables, and the callable objects of `functools` and `operator`."""

import functools
import math
import operator
from operator import gt, lt
from typing import Any

from minidynamo.polyfills.primitives import Absent, fold, give_up
from minidynamo.tracer.registry import polyfill, pure


@polyfill(all)
def all_(iterable: Any, /) -> bool:
    for item in iterable:  # noqa: SIM110
        if not item:
            return False
    return True


@polyfill(any)
def any_(iterable: Any, /) -> bool:
    for item in iterable:  # noqa: SIM110
        if item:
            return True
    return False


@polyfill(sum)
def sum_(iterable: Any, /, start: Any = 0) -> Any:
    if isinstance(start, (str, bytes)):
        give_up("sum() of strings")
    total, items = start, []
    for item in iterable:
        total = total + item
        items.append(item)
    # From 3.12 on, the real one makes up for rounding errors.
    return fold(sum, items, start) if type(total) is float and len(items) > 1 else total


@polyfill(math.prod)
def product(iterable: Any, /, *, start: Any = 1) -> Any:
    for item in iterable:
        start = start * item
    return start


def extreme(is_better: Any, args: Any, key: Any, default: Any) -> Any:
    if not args or (len(args) > 1 and default is not Absent):
        give_up("min() or max() with these arguments")
    best = best_key = Absent
    for item in args[0] if len(args) == 1 else args:
        item_key = item if key is None else key(item)
        if best is Absent or is_better(item_key, best_key):
            best, best_key = item, item_key
    if best is Absent and default is Absent:
        give_up("min() or max() of nothing")
    return default if best is Absent else best


@polyfill(min)
def min_(*args: Any, key: Any = None, default: Any = Absent) -> Any:
    return extreme(lt, args, key, default)


@polyfill(max)
def max_(*args: Any, key: Any = None, default: Any = Absent) -> Any:
    return extreme(gt, args, key, default)


def sorted_positions(keys: list[Any], reverse: bool) -> list[int]:
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)


pure(sorted_positions)


@polyfill(sorted)
def sorted_(iterable: Any, /, *, key: Any = None, reverse: bool = False) -> list[Any]:
    if type(reverse) not in (bool, int):
        give_up("sorted() with this reverse")
    items = list(iterable)
    keys = items if key is None else [key(item) for item in items]
    if all(type(each) in (int, float, str) for each in keys):
        return [items[position] for position in sorted_positions(keys, reverse)]
    order: list[int] = []  # A binary insertion sort, as CPython's is for a short list.
    for position in reversed(range(len(keys))) if reverse else range(len(keys)):
        low, high = 0, len(order)
        while low < high:
            middle = (low + high) // 2
            low, high = (
                (low, middle) if keys[position] < keys[order[middle]] else (middle + 1, high)
            )
        order.insert(low, position)
    return [items[position] for position in (order[::-1] if reverse else order)]


@polyfill(divmod)
def divmod_(dividend: Any, divisor: Any, /) -> Any:
    if type(dividend) is int and type(divisor) is int and divisor != 0:
        return dividend // divisor, dividend % divisor
    return fold(divmod, dividend, divisor)


@polyfill(pow)
def pow_(base: Any, exp: Any, mod: Any = None) -> Any:
    return base**exp if mod is None else fold(pow, base, exp, mod)


@polyfill(operator.is_not)
def is_not(left: Any, right: Any, /) -> bool:
    return left is not right


@polyfill(functools.reduce)
def reduce(function: Any, iterable: Any, total: Any = Absent, /) -> Any:
    try:
        items = (item for item in iterable)
    except TypeError:
        give_up("reduce() of what is not iterable")
    for item in items:
        total = item if total is Absent else function(total, item)
    if total is Absent:
        give_up("reduce() of nothing")
    return total


@polyfill(functools.cached_property.__get__)
def get_cached(self: Any, instance: Any, owner: Any = None) -> Any:
    """The real one takes a lock in 3.11, and no longer does in later versions."""
    if instance is None:
        return self
    if self.attrname is None or not hasattr(instance, "__dict__"):
        give_up("a cached_property that has nowhere to keep its value")
    if self.attrname not in instance.__dict__:
        instance.__dict__[self.attrname] = self.func(instance)
    return instance.__dict__[self.attrname]


@polyfill(operator.itemgetter)
def itemgetter(key: Any, /, *more: Any) -> Any:
    return lambda owner: tuple(owner[each] for each in (key, *more)) if more else owner[key]


def follow(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name)
    return owner


@polyfill(operator.attrgetter)
def attrgetter(path: str, /, *more: str) -> Any:
    if not all(type(each) is str for each in (path, *more)):
        give_up("attrgetter() of what is not a string")
    return lambda x: tuple(follow(x, each) for each in (path, *more)) if more else follow(x, path)


@polyfill(operator.methodcaller)
def methodcaller(name: str, /, *args: Any, **kwargs: Any) -> Any:
    if type(name) is not str:
        give_up("methodcaller() of what is not a string")
    return lambda owner: getattr(owner, name)(*args, **kwargs)
