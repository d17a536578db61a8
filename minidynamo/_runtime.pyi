"""The C runtime, whose source is in runtime/."""

from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType
from typing import Any, Self

MISSING: Any
RUN_UNCOMPILED: Any
RUN_UNHOOKED: Any
observer: ContextVar[Any]
under_stance: Callable[[Hooked, Any], Hooked | None]

class Hooked:
    _function: Callable[..., Any]
    _compiler: Any
    _root_code: CodeType | None
    def __new__(
        cls, function: Callable[..., Any], compiler: Any, key: object, root_code: CodeType | None, /
    ) -> Self: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

class Cache:
    entries: list[Entry]
    is_library: bool
    is_off_limits: bool

class Entry:
    def __new__(
        cls,
        key: object,
        program: tuple[tuple[str, tuple[int, ...], object], ...],
        outputs: tuple[int, ...],
        rewritten: Callable[..., Any] | None,
        /,
    ) -> Self: ...
    def run(self, function: object, values: tuple[object, ...], /) -> Any: ...
    def diagnose(self, function: object, values: tuple[object, ...], /) -> dict[int, Any]: ...

class BreakStub:
    code: CodeType
    exits: tuple[Cache, ...]
    is_unhooked: bool
    def __new__(cls, code: CodeType, exits: tuple[Cache, ...], /) -> Self: ...

def set_cache_factory(factory: Callable[[CodeType], Cache], /) -> None: ...
def set_tensor_type(base: type, dlpack_capsule: object, /) -> bool: ...
def after_fork() -> None: ...
def commit(writes: list[tuple[Any, ...]], premises: list[tuple[Any, ...]] = ..., /) -> bool: ...
def hold_interrupts() -> None: ...
def instance_dict(owner: object, /) -> dict[str, Any]: ...
def handled_exception() -> BaseException | None: ...
def outer_exception() -> BaseException | None: ...
def set_handled_exception(exception: BaseException | None, /) -> None: ...
