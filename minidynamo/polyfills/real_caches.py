"""What guards and rewritten frames call to look into a real `lru_cache`, and to use it.

A call is given as `keywords, wrapper, *given`. The last of `given` are its keyword arguments.
"""

import gc
import itertools
import operator
from collections.abc import Callable
from typing import Any

from minidynamo._runtime import MISSING
from minidynamo.api import disable
from minidynamo.tracer.reading import CONSTANT_CLASSES


def split(keywords: tuple[str, ...], given: tuple[Any, ...]) -> tuple[Any, dict[str, Any]]:
    count = len(given) - len(keywords)
    return given[:count], dict(zip(keywords, given[count:], strict=True))


def cached_result(keywords: tuple[str, ...], wrapper: Any, *given: Any) -> Any:
    """What the call would return without calling the function, or MISSING.

    Making the call would count as a use. So this looks at what the garbage collector is shown: the
    class; key, result and class of each link, if the cache is bounded; the table; the function; and
    the mark that a key has before its keywords.
    """
    parts, (_, _, room, size) = gc.get_referents(wrapper), wrapper.cache_info()
    if room == 0:
        return MISSING
    end = 1 if room is None else 1 + 3 * size
    table, _, mark = parts[end : end + 3]
    key, named = split(keywords, given) if keywords else (given, {})
    if named:
        key += sum(named.items(), (mark,))
    if wrapper.cache_parameters()["typed"]:
        key += tuple(map(type, given))
    elif len(key) == 1 and type(key[0]) in (str, int):
        key = key[0]
    found = table.get(key, MISSING)
    if room is None or found is MISSING:
        return found
    # That is a link, which does not show its result. The latest used come last.
    places = (at for at in range(end - 3, 0, -3) if table.get(parts[at]) is found)
    return next((parts[at + 1] for at in places), MISSING)


def is_missing_or_equal(cached: Any, traced: Any) -> bool:
    return cached is MISSING or is_equal(cached, traced)


def is_equal(cached: Any, traced: Any) -> bool:
    """Unlike with `==`, 1 differs from 1.0, and no code of the user's runs."""
    if cached is traced or type(cached) is not type(traced):
        return cached is traced
    if type(cached) is dict:
        return is_equal(list(cached.items()), list(traced.items()))
    if isinstance(cached, tuple | list):
        return len(cached) == len(traced) and all(map(is_equal, cached, traced))
    return type(cached) in CONSTANT_CLASSES and repr(cached) == repr(traced)


call_uncompiled = disable(operator.call)


def use_cache(keywords: tuple[str, ...], wrapper: Any, *given: Any) -> None:
    args, kwargs = split(keywords, given)
    call_uncompiled(wrapper, *args, **kwargs)  # Or on a miss the hook would compile the function.


def after_early_use() -> Callable[..., None]:
    """`use_cache` for a call that was made while tracing: that was the first run's use."""
    runs = itertools.count()

    def use_cache_from_second_run(*call: Any) -> None:
        if next(runs):
            use_cache(*call)

    return use_cache_from_second_run
