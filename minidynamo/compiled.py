"""What `compile` and `disable` return (Dynamo: `eval_frame.py`)."""

import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from minidynamo import _runtime, plugins
from minidynamo.driver import Compiler
from minidynamo.plugins import Table
from minidynamo.tracer import reading

PROXIES: Table[str, Callable[..., Any]] = Table("proxies")
"""Under "modules", what wraps an `nn.Module` so that it is still one, and not just callable."""
_runtime.under_stance = functools.partial(plugins.ask_torch, "stances")


def wrap(fn: Any, compiler: Compiler | None, remake: Callable[[Any], Any]) -> Any:
    """`remake` wraps a copy of `fn` in the same way. It keeps the backend alive."""
    if isinstance(fn, staticmethod):
        return staticmethod(wrap(fn.__func__, compiler, remake))
    if isinstance(fn, CompiledFunction) and fn._compiler:
        fn = fn.__wrapped__
    owner = fn.__self__ if isinstance(fn, types.MethodType) else fn
    make_proxy = isinstance(owner, torch.nn.Module) and PROXIES.find("modules")
    return (make_proxy or CompiledFunction)(fn, compiler, remake)


class CompiledFunction(_runtime.Hooked):
    """Calls a function with the frame hook on, or without a compiler, with the hook off."""

    __wrapped__: Any
    _remake: Callable[[Any], Any]

    def __new__(
        cls, fn: Any, compiler: Compiler | None, remake: Callable[[Any], Any]
    ) -> "CompiledFunction":
        self = super().__new__(cls, *hook_arguments(fn, compiler))
        inner = fn.__func__ if isinstance(fn, types.MethodType) else fn
        is_function = isinstance(inner, types.FunctionType)
        functools.update_wrapper(self, fn, updated=("__dict__",) if is_function else ())
        self._remake = remake
        return self

    def __get__(self, instance: Any, cls: type | None = None) -> Any:
        binds = hasattr(type(self.__wrapped__), "__get__") and not inspect.ismethod(
            self.__wrapped__
        )
        if instance is None or not binds:
            return self
        return types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """Under a decorator, the function's name leads here. Otherwise it leads to the function."""
        found: Any = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, name, None)
        return self.__qualname__ if found is self else (self._remake, (self.__wrapped__,))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        inner = copy.deepcopy(self.__wrapped__, memo)
        return self if inner is self.__wrapped__ else self._remake(inner)

    def __repr__(self) -> str:
        return f"<{'compiled' if self._compiler else 'disabled'} {self.__wrapped__!r}>"


def hook_arguments(fn: Any, compiler: Compiler | None) -> tuple[Any, Any, Any, Any]:
    """What `Hooked` needs to compile the calls of `fn`, or without a compiler, not to."""
    if compiler is None:
        return fn, None, None, None
    inner = fn.__func__ if isinstance(fn, types.MethodType) else fn
    if type(inner) is not types.FunctionType or reading.is_constant(inner):
        fn = inner = give_a_frame(fn)
    return fn, compiler, compiler.key, inner.__code__


def give_a_frame(self: Any) -> Callable[..., Any]:
    """The hook needs a Python frame to start on. A module, a class or a builtin brings none.

    Guards call the callable by the name that it has here.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    return call
