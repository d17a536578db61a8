"""Generated Python: its names, and running it so that debuggers can read it (`PyCodeCache`).

The source lives in `linecache`. Inside `minidynamo.dump` it goes by the name of a real file, since
that is what a debugger's breakpoints refer to. That file has the same lines, with secrets hidden.
"""

import contextlib
import contextvars
import itertools
import keyword
import linecache
import re
import unicodedata
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

writer: contextvars.ContextVar[Callable[[str, str], str | None] | None] = contextvars.ContextVar(
    "minidynamo dump", default=None
)
"""Inside `dump`, a function that takes a name for a file and its text, and returns its path."""

_prefix = contextvars.ContextVar("minidynamo entry", default="")
_numbers = itertools.count()

assembled: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
"""The code that `encode` has made, by its id."""


class CachedText:
    """Keeps a text in `linecache` for as long as it is itself among the globals of its code."""

    def __init__(self, filename: str, text: str) -> None:
        lines = [f"{line}\n" for line in text.split("\n")]  # `splitlines` splits at more.
        linecache.cache[filename] = entry = (len(text), None, lines, filename)

        def forget() -> None:
            if linecache.cache.get(filename) is entry:  # A later dump may use the name again.
                del linecache.cache[filename]

        weakref.finalize(self, forget).atexit = False


def is_dumping() -> bool:
    """Whether a debugger may want to stop in generated code, which it cannot on other threads."""
    return writer.get() is not None


@contextlib.contextmanager
def for_entry(label: str) -> Iterator[None]:
    """Begin the names of the files that are made inside the block with a cache entry's label."""
    token = _prefix.set(f"{label}_")
    try:
        yield
    finally:
        _prefix.reset(token)


def is_in_an_entry() -> bool:
    return bool(_prefix.get())


def identifier(text: str) -> str:
    """The nearest valid Python name."""
    text = unicodedata.normalize("NFKC", text)  # As the parser does.
    name = text if text.isidentifier() else re.sub(r"[^0-9A-Za-z]+", "_", text).strip("_")
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"_{name}"


def fresh_name(hint: str, taken: set[str]) -> str:
    """A name like `hint` that is not among those taken. It is added to them."""
    name = base = identifier(hint)
    number = 1
    while name in taken:
        name, number = f"{base}_{number}", number + 1
    taken.add(name)
    return name


def comment(text: str) -> str:
    """A Python comment. Nothing in the user's text can end it."""
    return "# " + "".join(each if each.isprintable() else " " for each in text).rstrip()


def write(filename: str, text: str) -> str | None:
    """Inside `dump`, write a file and return its path."""
    to_folder = writer.get()
    return to_folder(_prefix.get() + filename, text) if to_folder else None


def execute(name: str, text: str, namespace: dict[str, Any]) -> dict[str, Any]:
    """Run a module's source in `namespace`. `name` says what it is, such as "kernels"."""
    path = write(f"{name}.py", text)
    filename = path or f"<minidynamo {_prefix.get()}{name} {next(_numbers)}>"
    namespace["__generated__"] = CachedText(filename, text)
    exec(compile(text, filename, "exec"), namespace)
    return namespace
