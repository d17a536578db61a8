"""The tables that say what to do about a callable whose bytecode cannot or must not be inlined.

`@model` gives a function of the tracer's, which works on symbolic values. `@stand_in` gives
plain Python to inline instead (Dynamo: `polyfills`). `PURE` callables just run, on constants.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Model:
    function: Callable[..., Any]
    signature: inspect.Signature
    """Without the first parameter, which is the trace."""


# By id, since not every callable can be hashed. `_targets` keeps the ids valid.
MODELS: dict[int, Model] = {}
STAND_INS: dict[int, Callable[..., Any]] = {}
PURE: dict[int, bool] = {}
_targets: dict[int, Any] = {}


def knows(real: Any) -> bool:
    return id(real) in _targets


def _register(table: dict[int, Any], targets: tuple[Any, ...], entry: Any) -> None:
    for target in targets:
        _targets[id(target)] = target
        table[id(target)] = entry


def model(*targets: Any) -> Callable[[Function], Function]:
    """Register `function(trace, ...)` as what calling any of the targets does.

    Its annotations say how to pass each argument. `Value` passes it as it is, perhaps lazy; a
    subclass of `Value` reads it; anything else makes it a plain Python constant of that type.
    An argument that does not fit is a graph break. It may return a value or plain data.
    """

    def register(function: Function) -> Function:
        signature = inspect.signature(function)
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])
        _register(MODELS, targets, Model(function, signature))
        return function

    return register


def stand_in(*targets: Any) -> Callable[[Function], Function]:
    """Register a Python function to be inlined in place of any of the targets."""

    def register(function: Function) -> Function:
        _register(STAND_INS, targets, function)
        return function

    return register


def pure(*targets: Any) -> None:
    """Register callables whose result depends only on their arguments, and is new or immutable."""
    _register(PURE, targets, True)


def methods(classes: Any, names: str) -> list[Any]:
    """The methods of these names that the classes have, unbound."""
    return [
        inspect.getattr_static(cls, name)
        for cls in (classes if isinstance(classes, tuple) else (classes,))
        for name in names.split()
        if any(name in vars(base) for base in cls.__mro__[:-1] or (object,))
    ]
