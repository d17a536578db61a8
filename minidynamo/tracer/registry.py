"""The tables that say what to do about a callable whose bytecode cannot or must not be inlined.

`@model` gives a function of the tracer's, which works on symbolic values. `@polyfill` gives
plain Python to inline instead (Dynamo: `polyfills`). `PURE` callables just run, on constants.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

from minidynamo import plugins
from minidynamo.plugins import Table
from minidynamo.tracer.values import Variable

Function = TypeVar("Function", bound=Callable[..., Any])


# By id, since not every callable can be hashed. `TARGETS` keeps the ids valid.
MODELS: Table[int, Callable[..., Any]] = Table("models")
"""Functions of the tracer's that do to variables what a callable does to real values."""
POLYFILLS: Table[int, Callable[..., Any]] = Table("polyfills")
"""Python functions that are inlined in place of a callable."""
PURE: Table[int, Any] = Table("pure functions")
"""Callables that are run while tracing."""
TARGETS: Table[int, Any] = Table("known callables")
"""All that the other three tables have entries for."""


def knows(real: Any) -> bool:
    if callable(real):
        plugins.load(POLYFILLS.name)
    if type(real) is types.FunctionType:
        plugins.load(f"{MODELS.name}: {real.__module__}")
        plugins.ask_torch("functions", real)
    return id(real) in TARGETS


def registering(table: dict[int, Any], targets: tuple[Any, ...]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for target in targets:
            TARGETS[id(target)], table[id(target)] = target, function
        return function

    return register


def model(*targets: Any) -> Callable[[Function], Function]:
    """Register `function(trace, ...)` as what calling any of the targets does.

    Its annotations say how to pass each argument. `Variable` passes it as it is, perhaps lazy; a
    subclass of `Variable` reads it; anything else makes it a plain Python constant of that type.
    An argument that does not fit is a graph break. It may return a value or plain data.
    """
    return registering(MODELS, targets)


def model_of_each(*targets: Any) -> Callable[[Function], Function]:
    """Like `model`, for `function(target, trace, ...)`, which is told which one was called."""

    def register(function: Function) -> Function:
        for target in targets:
            model(target)(functools.partial(function, target))
        return function

    return register


def polyfill(*targets: Any) -> Callable[[Function], Function]:
    """Register a Python function to be inlined in place of any of the targets."""
    return registering(POLYFILLS, targets)


def pure(*targets: Any) -> None:
    """Register callables whose result depends only on their arguments, and is new or immutable."""
    for target in targets:
        TARGETS[id(target)] = PURE[id(target)] = target


@functools.lru_cache(maxsize=4096)
def conversions(model: Any, count: int, keywords: tuple[str, ...]) -> list[Any] | None:
    """For each argument of such a call that is not passed as it is: its place, the class that it
    must have, and whether that is a symbolic one. None if the call does not fit."""
    signature = inspect.signature(model)
    try:
        bound = signature.bind(None, *range(count), **{name: name for name in keywords})
    except TypeError:
        return None
    found = {}
    for name, given in bound.arguments.items():
        annotation = signature.parameters[name].annotation
        for each in given if isinstance(given, tuple | dict) else (given,):
            found[each] = {Variable | None: Variable, Any: object}.get(annotation, annotation)
    return [
        (place, kind, type(kind) is type and issubclass(kind, Variable))
        for place, kind in enumerate(found[each] for each in (*range(count), *keywords))
        if kind is not Variable
    ]


def methods(classes: Any, names: str) -> list[Any]:
    """The methods of these names that the classes have, unbound."""
    return [
        inspect.getattr_static(cls, name)
        for cls in (classes if isinstance(classes, tuple) else (classes,))
        for name in names.split()
        if any(name in vars(base) for base in cls.__mro__[:-1] or (object,))
    ]
