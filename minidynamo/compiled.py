"""What `compile` and `disable` return (Dynamo: `eval_frame.py`)."""

import contextlib
import copy
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from minidynamo import _runtime
from minidynamo.driver import Compiler
from minidynamo.tracer import reading


class CompiledFunction(_runtime.Hooked):
    """Calls a function with the frame hook on, or without a compiler, with the hook off."""

    __wrapped__: Any
    _remake: Callable[[Any], Any]

    def __new__(
        cls, fn: Any, compiler: Compiler | None, remake: Callable[[Any], Any]
    ) -> "CompiledFunction":
        """`remake` wraps a copy of `fn` in the same way. It keeps the backend alive."""
        inner = fn.__func__ if isinstance(fn, types.MethodType) else fn
        has_frame = type(inner) is types.FunctionType and not reading.is_constant(inner)
        target = fn if has_frame or compiler is None else give_a_frame(fn)
        code = (inner if has_frame else target).__code__ if compiler else None
        self = super().__new__(cls, target, compiler, compiler and compiler.key, code)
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


def give_a_frame(self: Any) -> Callable[..., Any]:
    """The hook needs a Python frame to start on. A module, a class or a builtin brings none.

    Guards call the callable by the name that it has here.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    return call


class CompiledModule:
    """Mixed into a module's own class. The result shares its `__dict__` with the original, so it
    has the same attributes, methods, hooks and `state_dict` keys, and only calling it differs."""

    __slots__ = ()
    _original_module: torch.nn.Module
    _compiled_forward: CompiledFunction

    def __init_subclass__(cls) -> None:
        """The module's own class must not hear of this subclass, and register it."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)` makes an ordinary module."""
        return cls.__bases__[1](*args, **kwargs)

    @property
    def __class__(self) -> type:
        return type(self._original_module)

    @__class__.setter
    def __class__(self, cls: type) -> None:
        """Parametrizations work by changing a module's class."""
        self._original_module.__class__ = cls
        vars(object)["__class__"].__set__(self, compiled_class(cls))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._compiled_forward._remake, (self._original_module,)

    def __copy__(self) -> Any:
        return self._compiled_forward._remake(copy.copy(self._original_module))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._compiled_forward._remake(copy.deepcopy(self._original_module, memo))


# As a slot, `__call__` is the compiled function itself, with no Python frame in between.
SLOTS = ("__call__", "_compiled_forward", "_original_module")


class CompiledModuleWithSlots(CompiledModule):
    """An object can only change to a class that has its slots from the same base."""

    __slots__ = SLOTS


_compiled_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def compiled_class(cls: Any) -> Any:
    if (known := _compiled_classes.get(id(cls))) is not None:
        return known

    def forward(self: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled_forward(*args, **kwargs)

    with contextlib.suppress(AttributeError):  # Callers may inspect its signature.
        functools.update_wrapper(forward, cls.forward)
    has_own_layout = cls.__basicsize__ != torch.nn.Module.__basicsize__
    mixin, slots = (CompiledModule, SLOTS) if has_own_layout else (CompiledModuleWithSlots, ())
    namespace = {"__slots__": slots, "__module__": cls.__module__, "forward": forward}
    made = type.__new__(type(cls), cls.__name__, (mixin, cls), namespace)
    _compiled_classes[id(cls)] = made
    return made


def wrap(fn: Any, compiler: Compiler | None, remake: Callable[[Any], Any]) -> Any:
    if isinstance(fn, staticmethod):
        return staticmethod(wrap(fn.__func__, compiler, remake))
    if isinstance(fn, CompiledModule):
        fn = fn._original_module
    elif isinstance(fn, CompiledFunction) and fn._compiler:
        fn = fn.__wrapped__
    if not isinstance(fn, torch.nn.Module):
        return CompiledFunction(fn, compiler, remake)

    module = object.__new__(compiled_class(type(fn)))
    parts = {
        "__dict__": vars(fn),
        "__call__": CompiledFunction(fn, compiler, remake),
        "_compiled_forward": CompiledFunction(fn.forward, compiler, remake),
        "_original_module": fn,
    }
    for name, part in parts.items():
        object.__setattr__(module, name, part)
    return module
