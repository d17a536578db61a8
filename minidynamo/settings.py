"""`minidynamo.config`: the limits and switches of the compiler (Dynamo: `config.py`)."""

import contextlib
import contextvars
import dataclasses
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from minidynamo.markers import graph_break


class Switches(NamedTuple):
    """The options that are a part of the cache key. `Config` says what each means."""

    inlining: bool
    fusion: bool
    cse: bool
    recomputation: bool
    fusion_policy: Callable[..., Any] | None
    save_policy: Callable[..., Any] | None
    memory_budget: int | None


def name_of(value: Any) -> str:
    """What messages call the value of a switch, or a function of the user's."""
    if not callable(value):
        return repr(value)
    return getattr(getattr(value, "func", value), "__name__", type(value).__name__)


on_switch: list[Callable[[], None]] = []
"""Called after a switch has changed. So the caches can follow, and no call has to check."""


ON = ("1", "true", "t", "on", "yes", "y", "enable", "enabled")
OFF = ("0", "false", "f", "off", "no", "n", "disable", "disabled", "none", "")


def variable(name: str) -> str:
    """An environment variable, without the spaces and quotes that `set` and `.env` files keep."""
    text = os.environ.get(name, "").strip()
    is_quoted = text[:1] in ("'", '"') and text.find(text[0], 1) == len(text) - 1
    return text[1:-1].strip() if is_quoted else text


def is_on(name: str) -> bool:
    text = variable(name).lower()
    if text.isdecimal():
        return int(text) > 0
    if text not in (*ON, *OFF):
        raise ValueError(f"{name} must be 1, true, on or yes, or 0, false, off or no, not {text!r}")
    return text in ON


@dataclass
class Config:
    strict: bool = is_on("MINIDYNAMO_STRICT")
    """Raise on a fault inside minidynamo, instead of warning and running uncompiled."""

    recompile_limit: int = 8
    """How many versions of one frame are compiled before further misses run uncompiled."""

    max_instructions: int = 2_000_000
    """How many instructions one trace may interpret, inlined calls included."""

    max_graph_nodes: int = 50_000
    """How many operations one graph may hold."""

    max_loop_turns: int = 5_000
    """How many turns of one loop are unrolled."""

    max_unrolled_ops: int = 1_000
    """How many operations a loop is unrolled into, if its turns are large and all alike."""

    max_inline_depth: int = 100
    """How deeply calls are inlined."""

    max_container_items: int = 10_000
    """The size of the largest list, tuple, dict or set whose items are traced and guarded."""

    inlining: bool = True
    """Trace into the user's functions. Otherwise each call is a break, and a frame of its own."""

    fusion: bool = True
    """Let one kernel compute several ops."""

    cse: bool = True
    """Compute a common subexpression once."""

    recomputation: bool = True
    """Let the backward pass compute cheap values again, instead of saving them."""

    fusion_policy: Callable[..., Any] | None = None
    """Decides whether two kernels become one, in place of `fusion.default_policy`."""

    save_policy: Callable[..., Any] | None = None
    """Says of an op whether the backward pass gets its result saved, or computes it again."""

    memory_budget: int | None = None
    """The most bytes that one graph may save for its backward pass."""

    def __setattr__(self, name: str, value: object) -> None:
        kinds = {field.name: field.type for field in dataclasses.fields(self)}
        if name not in kinds:
            raise AttributeError(f"unknown option {name!r}; the options are {', '.join(kinds)}")
        if kinds[name] is bool:
            expected, fits = "True or False", type(value) is bool
        elif kinds[name] is int:
            expected, fits = "a positive int", type(value) is int and value > 0
        elif kinds[name] == int | None:
            is_count = isinstance(value, int) and type(value) is not bool and value >= 0
            expected, fits = "a number of bytes, as an int, or None", is_count or value is None
        else:
            expected, fits = "a function or None", value is None or callable(value)
        if not fits:
            raise ValueError(f"config.{name} must be {expected}, not {value!r}")
        if name not in Switches._fields:
            return super().__setattr__(name, value)
        graph_break()  # Compiled code that throws a switch has to do it for real.
        super().__setattr__(name, value)
        global _current
        _current = Switches(*(getattr(self, each) for each in Switches._fields))
        for follow in on_switch:
            follow()

    @contextlib.contextmanager
    def patch(self, **options: object) -> Iterator[None]:
        """Change options for the length of a `with` block."""
        before = dict(vars(self))
        try:
            for name, value in options.items():
                setattr(self, name, value)
            yield
        finally:
            for name in options.keys() & before.keys():
                setattr(self, name, before[name])


_current: Switches
config = Config()

_pinned: contextvars.ContextVar[Switches | None] = contextvars.ContextVar("switches", default=None)


def switches() -> Switches:
    """Those that hold for what this thread is compiling."""
    return _pinned.get() or _current


@contextlib.contextmanager
def pinned(chosen: Switches) -> Iterator[None]:
    """Compile under the switches of an earlier time, as a backward graph does."""
    token = _pinned.set(chosen)
    try:
        yield
    finally:
        _pinned.reset(token)
