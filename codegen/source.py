"""Writing source code: names, indented lines, the user's lines as comments, and running it."""

import builtins
import contextlib
import hashlib
import keyword
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import fx

from minidynamo.cpython import generated
from minidynamo.events.tracing import parse_stack
from minidynamo.plugins import Table
from minidynamo.tensors.torch_private import PROFILER_IS_ON

EXTRA_NAMES: Table[str, Any] = Table("names in kernels")
"""The names in the spellings of added primitives, which no variable may have. Each comes with the
Python function that it stands for, or with None."""


class Names:
    """Gives out identifiers that clash with nothing in Python, in C, or in a kernel."""

    _LOCAL = re.compile(
        r"fused_.*_\d+.*"  # Kernels,
        r"|[vtinp]\d+(_total|_parts)?|.*_part\d+|[sn]\d+_(bool|u?int\d+|float\d+)"  # their locals,
        r"|[A-Z][A-Z_]+|u?int\d+_t|(to|from)_b?float16"  # and C's macros and types.
    )
    # In a formula, a name that is not that of a function or a module, nor the text 'inf'.
    _SYMBOL = re.compile(r"(?<![\w.])[^\W\d]\w*\b(?![(.'])")

    def __init__(self, reserved: Iterable[str], symbols: Collection[str] = ()) -> None:
        """The symbols have the names of the user's variables, and keep those that are free."""
        self._taken = {*reserved, *EXTRA_NAMES, *keyword.kwlist, *dir(builtins)}
        self._counts: Counter[str] = Counter()
        self._nodes: dict[fx.Node, str] = {}
        clashing = [name for name in symbols if not self._is_free(name)]
        self._taken.update(symbols)
        self._symbols = {name: self.fresh(f"{name}_") for name in clashing}

    def _is_free(self, name: str) -> bool:
        return name not in self._taken and not self._LOCAL.fullmatch(name)

    def in_formula(self, formula: str) -> str:
        """A formula of symbols, with the names that they have here."""
        return self._SYMBOL.sub(lambda name: self._symbols.get(name[0], name[0]), formula)

    def of(self, node: fx.Node) -> str:
        if node not in self._nodes:
            name = re.sub(r"[^A-Za-z0-9_]", "_", node.name).lstrip("_0123456789") or "value"
            if not self._is_free(name):
                name = self.fresh(f"{name}_")
            self._taken.add(name)
            self._nodes[node] = name
        return self._nodes[node]

    def fresh(self, stem: str) -> str:
        while (name := f"{stem}{self._counts[stem]}") in self._taken:
            self._counts[stem] += 1
        self._taken.add(name)
        return name


class Source(str):
    """Generated code, with the nodes that each line works for, by the line's index."""

    nodes: dict[int, tuple[fx.Node | None, ...]]


class Writer:
    def __init__(self, comment: str = "#") -> None:
        self.lines: list[str] = []
        self.nodes: dict[int, tuple[fx.Node | None, ...]] = {}
        self._comment, self._depth, self._last_note = comment, 0, ""

    def __call__(self, line: str = "", *nodes: fx.Node | None) -> None:
        self.nodes[len(self.lines)] = nodes
        self.lines.append("    " * self._depth + line if line else "")

    def include(self, other: "Writer") -> None:
        for number, line in enumerate(other.lines):
            self(line, *other.nodes.get(number, ()))

    @contextlib.contextmanager
    def indented(self) -> Iterator[None]:
        self._depth += 1
        yield
        self._depth -= 1

    @contextlib.contextmanager
    def block(self, opening: str, closing: str | None = None) -> Iterator[None]:
        self(opening)
        with self.indented():
            yield
        if closing is not None:
            self(closing)

    def listing(self, opening: str, items: list[str], closing: str, *nodes: fx.Node) -> None:
        """On one line if it fits, and otherwise an item to a line."""
        line = opening + ", ".join(items) + closing
        if 4 * self._depth + len(line) <= 100:
            return self(line, *nodes)
        self(opening, *nodes)
        for place, item in enumerate(items, 1):
            comma = "," if self._comment == "#" or place < len(items) else ""
            self(f"    {item}{comma}", *nodes)
        self(closing, *nodes)

    def note(self, node: fx.Node | None) -> None:
        """Quote the user's line that caused a node, unless it was the last one quoted."""
        text = user_line(node) if node is not None else ""
        if text and text != self._last_note:
            self(f"{self._comment} {text}", node)
            self._last_note = text

    def heed_profiler(self, function: str) -> None:
        """Begin a function. `labelled` needs `__printed__`: this writer, and the signatures."""
        if EXTRA_NAMES.find("labelled"):
            self(f"if {PROFILER_IS_ON}:")
            self(f"    return labelled({function})(**locals())")

    def __str__(self) -> Source:
        source = Source("\n".join(self.lines) + "\n")
        source.nodes = self.nodes
        return source


_TORCH = f"{os.sep}torch{os.sep}"


def user_line(node: fx.Node) -> str:
    """`model.py:12: y = x * 2`, from the innermost frame that is not torch's."""
    stack = parse_stack(node.stack_trace)
    if not stack:
        return ""
    location = next((each for each in stack[::-1] if _TORCH not in each.filename), stack[-1])
    text = f"{os.path.basename(location.filename)}:{location.line}"
    if location.source:
        text += f": {location.source[:160]}"
    # Nothing in it may end the comment, or in C continue it on the next line.
    text = "".join(character if character.isprintable() else " " for character in text)
    return re.sub(r"(\\|\?\?/| )+$", "", text)


def tuple_of(items: Iterable[object]) -> str:
    spelled = [str(item) for item in items]
    return f"({', '.join(spelled)}{',' * (len(spelled) == 1)})"


def run_module(source: str, namespace: dict[str, Any]) -> dict[str, Any]:
    """Execute generated source so that tracebacks, debuggers and Triton can read it."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:12]
    namespace |= {name: function for name, function in EXTRA_NAMES.items() if function}
    namespace["__name__"] = f"minidynamo.generated_{digest}"
    return generated.execute("kernels", source, namespace)
