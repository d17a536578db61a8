"""What `compile` and `disable` return for an `nn.Module` (Dynamo: `OptimizedModule`).

There is one real module, and `self` in its methods and hooks is always that one. The compiled
module is a proxy: it passes everything on, and turns the frame hook on for the module's calls.
"""

import copy
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Generator
from typing import Any

import torch

from minidynamo import markers
from minidynamo._runtime import Hooked
from minidynamo.compiled import PROXIES, CompiledFunction, hook_arguments
from minidynamo.driver import Compiler

# As a slot, `__call__` is the compiled call itself, with no Python frame in between.
SLOTS = ("__call__", "_original_module", "_remake")
NOT_PASSED_ON = frozenset({*SLOTS, "_orig_mod", "__reduce_ex__", "__copy__", "__deepcopy__"})
# Special methods that are about making, finding or ending an object, and not about using it.
LIFE_CYCLE = frozenset({"__new__", "__init__", "__init_subclass__", "__getattr__", "__del__"})
# Through these the keys of a checkpoint reach a module, directly or from its parent.
LOADERS = frozenset({"load_state_dict", "_load_from_state_dict"})


def wrap(fn: Any, compiler: Compiler | None, remake: Callable[[Any], Any]) -> Any:
    """`fn` is a module or a method of one. Either may have come through a proxy already."""
    fn = original_of(fn)
    if isinstance(fn, types.MethodType) and isinstance(fn.__func__, Method):
        fn = types.MethodType(fn.__func__.__wrapped__, original_of(fn.__self__))
    if not isinstance(fn, torch.nn.Module):
        return CompiledFunction(fn, compiler, remake)

    proxy = object.__new__(proxy_class(type(fn)))
    parts = {
        "__call__": Hooked(*hook_arguments(fn, compiler)),
        "_original_module": fn,
        "_remake": remake,
        "__dict__": vars(fn),  # for whoever goes round the proxy with `object.__setattr__`
    }
    for name, part in parts.items():
        object.__setattr__(proxy, name, part)
    return proxy


PROXIES["modules"] = wrap


def original_of(value: Any) -> Any:
    return value._original_module if issubclass(type(value), CompiledModule) else value


class CompiledModule(torch.nn.Module):
    __slots__ = SLOTS
    _original_module: Any
    _remake: Any

    def __getattribute__(self, name: str) -> Any:
        if name in NOT_PASSED_ON:
            return object.__getattribute__(self, name)
        module = object.__getattribute__(self, "_original_module")
        value = getattr(module, name)
        if type(value) is types.MethodType and value.__self__ is module:
            kind = Loader if name in LOADERS else Method
            return types.MethodType(kind(value.__func__, name == "forward"), self)
        return self if value is module else value

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` believes this."""
        return self._original_module.__class__

    @property
    def _orig_mod(self) -> Any:
        """The name that torch.compile has for the original."""
        return self._original_module

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original_module, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._original_module, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._remake, (self._original_module,)

    def __copy__(self) -> Any:
        return self._remake(copy.copy(self._original_module))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        module = copy.deepcopy(self._original_module, memo)
        # If the module refers to this proxy, copying it has already come through here.
        return memo.setdefault(id(self), self._remake(module))


class Method:
    """A method that was reached through the proxy. It runs on the original module."""

    def __init__(self, function: Any, is_forward: bool) -> None:
        self.__wrapped__, self.__doc__, self.is_forward = function, function.__doc__, is_forward

    def __call__(self, proxy: Any, /, *args: Any, **kwargs: Any) -> Any:
        module = original_of(proxy)
        method = types.MethodType(self.__wrapped__, module)
        if module is proxy or (not self.is_forward and is_torchs_own(self.__wrapped__)):
            result = method(*args, **kwargs)
        elif proxy.__call__._compiler is None:
            markers.graph_break()
            result = Hooked(method, None, None, None)(*args, **kwargs)
        elif markers.is_compiling():
            result = method(*args, **kwargs)
        elif self.is_forward:
            result = Hooked(*hook_arguments(method, proxy.__call__._compiler))(*args, **kwargs)
        else:
            result = compiling_forward(proxy, method)(*args, **kwargs)
            result = resumed_alike(proxy, result)
        return proxy if result is module else result  # `eval()` and `to()` return `self`.

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `inspect` finds the source."""
        return self.__wrapped__.__class__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Method) and self.__wrapped__ is other.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


class Loader(Method):
    """Also takes the keys that torch.compile's wrapper would have, with `_orig_mod.` in them."""

    def __call__(self, proxy: Any, /, *args: Any, **kwargs: Any) -> Any:
        match args, kwargs:
            case (dict() as state, str() as prefix, *_), _:  # The parent reads on in its own copy.
                drop_prefix(state, prefix)
            case (dict() as state, *rest), _:
                args = (without_prefix(state), *rest)
            case (), {"state_dict": dict() as state}:
                kwargs["state_dict"] = without_prefix(state)
        return super().__call__(proxy, *args, **kwargs)


def drop_prefix(state: dict[Any, Any], outer: str) -> None:
    start = f"{outer}_orig_mod."
    for key in [key for key in state if f"{key}".startswith(start)]:
        state[outer + key.removeprefix(start)] = state.pop(key)


def without_prefix(state: dict[Any, Any]) -> dict[Any, Any]:
    """The caller's dict stays as it is. `_metadata` has the versions of the modules' formats."""
    if not any(f"{key}".startswith("_orig_mod.") for key in state):
        return state
    bare: Any = OrderedDict(state)
    bare._metadata = OrderedDict(getattr(state, "_metadata", ()))
    torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(bare, "_orig_mod.")
    return bare


def is_torchs_own(function: Any) -> bool:
    """Such as `parameters` and `__getitem__`, which never call `forward`."""
    return type(function) is types.FunctionType and f"{function.__module__}".startswith("torch.nn.")


def compiling_forward(proxy: Any, function: Callable[..., Any]) -> Hooked:
    """Runs `function` as it is, but for its calls of the module and of `forward`."""
    module = proxy._original_module
    forward = module.forward
    if not isinstance(forward, types.FunctionType | types.MethodType):
        # A wrapper, such as a partial, has no frame to wait for. What it wraps has.
        forward = types.MethodType(type(module).forward, module)
    compiled_forward = Hooked(*hook_arguments(forward, proxy.__call__._compiler))
    return Hooked(function, (module.__call__, proxy.__call__, compiled_forward), None, None)


def resumed_alike(proxy: Any, result: Any) -> Any:
    """The body of a generator or a coroutine only runs after its method has returned."""

    def generator() -> Generator[Any, Any, Any]:
        return (yield from Resumed(proxy, result))

    async def coroutine() -> Any:
        return await Resumed(proxy, result)

    if isinstance(result, types.GeneratorType):
        return generator()
    return coroutine() if isinstance(result, types.CoroutineType) else result


class Resumed:
    def __init__(self, proxy: Any, suspended: Any) -> None:
        self.send = compiling_forward(proxy, suspended.send)
        self.throw = compiling_forward(proxy, suspended.throw)
        self.close = suspended.close

    def __iter__(self) -> Any:
        return self

    __await__ = __iter__

    def __next__(self) -> Any:
        return self.send(None)


class ProxyClass(type):
    """`type(compiled)` passes everything on as well, to the module's class."""

    __wrapped__: type

    def __getattribute__(cls, name: str) -> Any:
        if is_special(name):
            return super().__getattribute__(name)
        return getattr(cls.__wrapped__, name)

    def __setattr__(cls, name: str, value: Any) -> None:
        setattr(cls.__wrapped__, name, value)

    def __delattr__(cls, name: str) -> None:
        delattr(cls.__wrapped__, name)

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return cls.__wrapped__(*args, **kwargs)


_proxy_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def proxy_class(cls: type) -> Any:
    """Python looks for special methods on the type, so it must have just those of the module."""
    if (known := _proxy_classes.get(id(cls))) is not None:
        return known
    namespace: dict[str, Any] = {
        name: passing_on(name)
        for base in cls.__mro__[:-1]
        for name, value in vars(base).items()
        if is_special(name) and callable(value)
        if name not in LIFE_CYCLE and name not in vars(CompiledModule)
    }
    namespace |= {"__slots__": (), "__module__": cls.__module__, "__wrapped__": cls}
    made = _proxy_classes[id(cls)] = ProxyClass(cls.__name__, (CompiledModule,), namespace)
    return made


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def passing_on(name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: getattr(self, name)(*args, **kwargs)
