"""The visual language of all diagrams, and how they are rendered without a `dot` program.

Each kind of thing has an outline of its own. Colour only repeats it, so greyscale loses nothing.
"""

import contextlib
import contextvars
import copy
import functools
import html
import itertools
import os
import re
import sys
import tempfile
import textwrap
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import graphviz

from minidynamo.events.tracing import Location
from minidynamo.views import files
from minidynamo.views.entries import cut_short

FORMATS = ("svg", "png", "pdf", "dot")
PROSE, CODE = "DejaVu Sans,Helvetica,Arial,sans-serif", "DejaVu Sans Mono,Menlo,Consolas,monospace"
if sys.platform == "darwin":  # Quartz, which measures the text there, takes a list for one name.
    PROSE, CODE = "Helvetica", "Courier"
INK, FAINT, LINE = "#1f2933", "#59636e", "#9aa5b1"
LONGEST_ROW = 400
"""Graphviz refuses a text of over 16,384 bytes, and a box of over 65,535 points."""
PLAIN_PANEL = {"color": LINE, "style": "solid", "penwidth": "1"}


@dataclass(frozen=True)
class Style:
    fill: str
    outline: str = "solid"
    border: int = 1
    is_double: bool = False

    @property
    def attributes(self) -> dict[str, str]:
        style = f"filled,{self.outline}"
        found = {"style": style, "fillcolor": self.fill, "penwidth": str(self.border)}
        return found | {"peripheries": "2"} if self.is_double else found

    @property
    def sample(self) -> str:
        outline = "" if self.outline == "solid" else f' style="{self.outline}"'
        frame = f'bgcolor="{self.fill}" color="{INK}" border="{self.border}"{outline}'
        cell = f'<td border="{self.is_double:d}" width="18" height="8"></td>'
        return f"<table {frame}><tr>{cell}</tr></table>"


GIVEN = Style("#d6e7fa", "rounded")
"""What compiled code is given: an input, a load, or an object that guards look at."""
COMPUTED = Style("#ffffff")
"""What the tracer captured."""
RETURNED = Style("#d9f0da", "rounded", border=2)
FOLDED = Style("#efeafa", is_double=True)
"""Many things in one box."""
KERNEL = Style("#fff5cf", border=2)
STOPPED = Style("#fbd9c6", border=3)
"""Where the fast path ends: a graph break, or a guard that failed."""
OMITTED = Style("#fcfcfc", "dashed")
"""What the compiler never saw, or left alone."""
SOURCE = Style("#e9ecef", border=0)

HAND_OFF = {"penwidth": "2", "color": INK}
NOT_TAKEN = {"style": "dashed"}


def literal(text: str) -> str:
    """Text that Graphviz shows as it is. It reads both HTML and escapes like `\\N` in a label."""
    visible = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
    rows = (visible[start : start + LONGEST_ROW] for start in range(0, len(visible), LONGEST_ROW))
    escaped = (html.escape(row).replace("\\", "\\\\").replace("]", "&#93;") for row in rows)
    return '<br align="left"/>'.join(escaped) or " "


def line_class(location: Location) -> str:
    """The SVG class of each box that comes from this line, by which a page can link the two."""
    return f"line-{zlib.crc32(os.fsencode(location.filename))}-{location.line}"


def module_class(path: str) -> str:
    return f"module-{zlib.crc32(os.fsencode(path.removeprefix('self.')))}"


def classes_of(ops: Sequence[Any]) -> Iterator[str]:
    """For a box of ops: their own lines, those that called them, and their modules."""
    for op in ops:
        yield from map(line_class, op.stack[-1:])
        yield from (f"caller-{line_class(each)}" for each in op.stack[:-1])
        yield from (module_class(path) for path, _ in op.modules)


def code(text: str, size: int = 11, color: str = INK) -> str:
    return f'<font face="{CODE}" point-size="{size}" color="{color}">{literal(text)}</font>'


def note(text: str) -> str:
    return f'<font point-size="10" color="{FAINT}">{literal(text)}</font>'


def bold(text: str) -> str:
    return f"<b>{literal(text)}</b>"


is_folding = contextvars.ContextVar("is_folding", default=True)
"""The `fold` of the diagram that is being drawn. Without it, the next three cut nothing."""


def wrapped(text: str, width: int, lines: int = 4) -> list[str]:
    if text and not is_folding.get():
        return [text]
    longest_name = max(map(len, re.findall(r"[\w.]{1,80}", text)), default=0)
    width = max(width, longest_name + len("(...)"))
    return textwrap.wrap(text, width, break_on_hyphens=False, max_lines=lines, placeholder=" ...")


def clipped(text: str, width: int) -> str:
    return cut_short(text, width) if is_folding.get() else text


def abridged(texts: Sequence[str], most: int) -> list[str]:
    """At most so many rows, from the beginning and the end."""
    if len(texts) <= most or not is_folding.get():
        return [*texts]
    tail = (most - 1) // 2
    gap = f"... {len(texts) - most + 1} more"
    return [*texts[: most - 1 - tail], gap, *texts[len(texts) - tail :]]


class Band(str):
    """A row of source code, which has a grey ground."""


def source(text: str) -> Band:
    return Band(code(text, size=10))


def numbered(line: Location) -> str:
    """Code that was typed into `exec` has no source."""
    return f"{line.line}: {line.source}" if line.source else f"line {line.line}"


TIMES = "\N{MULTIPLICATION SIGN}"
Row = str | tuple[str, str]
Links = Iterable[Location | str]


def label(rows: Iterable[Row], align: str = "center", padding: int = 2) -> str:
    """A table of marked-up rows. A pair goes to the left and right."""
    lines = []
    for row in rows:
        if isinstance(row, tuple):
            cells = f'<td align="left">{row[0]}</td><td align="right">{row[1]}</td>'
        elif isinstance(row, Band):
            cells = f'<td colspan="2" align="left" bgcolor="{SOURCE.fill}">{row}</td>'
        else:
            cells = f'<td colspan="2" align="{align}">{row}</td>'
        lines.append(f"<tr>{cells}</tr>")
    frame = f'border="0" cellspacing="0" cellpadding="{padding}" color="{LINE}"'
    return f"<<table {frame}>{''.join(lines)}</table>>"


def columns(*cells: Iterable[str]) -> str:
    """A row that is made of columns of marked-up lines, with rules between them."""
    plain = 'border="0" cellspacing="0" cellpadding="0"'
    # Graphviz would spread a short column over the height of the others.
    full = zip(*itertools.zip_longest(*cells, fillvalue=code(" ", 10)), strict=True)
    lists = ("".join(f'<tr><td align="left">{row}</td></tr>' for row in each) for each in full)
    texts = (f'<td valign="top"><table {plain}>{rows}</table></td>' for rows in lists)
    frame = f'border="0" cellspacing="0" cellpadding="3" color="{LINE}"'
    return f"<table {frame}><tr>{'<vr/>'.join(texts)}</tr></table>"


@functools.cache
def load_graphviz() -> Any:
    """On first use, since it is slow. Its fontconfig is older than many systems' settings, and
    warns in C of those that it skips. That is harmless, so pass on only what else is printed."""
    import pygraphviz

    with contextlib.suppress(OSError), tempfile.TemporaryFile() as printed:
        standard_error = os.dup(2)
        try:
            os.dup2(printed.fileno(), 2)
            pygraphviz.AGraph(string="digraph { fonts }").draw(format="svg", prog="dot")
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
        printed.seek(0)
        os.write(2, b"".join(line for line in printed if not line.startswith(b"Fontconfig warn")))
    return pygraphviz


class Diagram(graphviz.Digraph):
    """A `graphviz.Digraph` that is laid out by the Graphviz inside pygraphviz."""

    twin: Callable[[], "Diagram"] | None = None
    """Draws the same from a redacted record. That is what is saved."""
    drawn = 0
    """How many lines of the body are ours. The user may add more."""

    def with_twin(self, twin: Callable[[], "Diagram"]) -> "Diagram":
        self.twin, self.drawn = twin, len(self.body)
        return self

    def copy(self) -> "Diagram":
        return copy.deepcopy(self)

    def redacted(self) -> "Diagram":
        saved = self.copy()
        if self.twin:
            saved.body[: self.drawn] = self.twin().body
        return saved

    @property
    def panels(self) -> list["Diagram"]:
        """Each outermost frame alone, with the legend: a picture for one slide."""
        starts = (n for n, line in enumerate(self.body) if line.startswith("\tsubgraph "))
        legend = [line for line in self.body if line.startswith("\tlabel=")]
        parts = []
        for start in starts:
            parts.append(part := self.copy())
            part.body = self.body[start : self.body.index("\t}\n", start) + 1] + legend
        parts = parts[::-1] if self.graph_attr["rankdir"] == "LR" else parts
        twins = functools.cache(lambda: self.redacted().panels)
        for number, part in enumerate(parts):
            part.with_twin(functools.partial(lambda place: twins()[place], number))
        return parts or [self]

    @classmethod
    def blank(cls, name: str, direction: str = "TB", **spacing: str) -> "Diagram":
        font = {"fontname": PROSE, "fontsize": "11", "fontcolor": INK}
        layout = {"rankdir": direction, "nodesep": "0.2", "ranksep": "0.25", "pad": "0.15"}
        layout["nslimit"] = "4"  # Stop straightening arrows early: GPT-2 takes ten times as long.
        box = {"shape": "box", "margin": "0.07,0.02", "width": "0", "height": "0", "color": INK}
        edge = {"color": FAINT, "arrowsize": "0.7"}
        layout |= {"id": name, "compound": "true", **spacing}  # The id keeps inline SVGs apart.
        return cls(name, graph_attr=font | layout, node_attr=font | box, edge_attr=font | edge)

    def box(
        self, name: str, rows: Iterable[Row], style: Style, links: Links = (), **layout: Any
    ) -> None:
        """`links` are lines that it comes from, or other classes. `layout` is that of `label`."""
        names = (each if isinstance(each, str) else line_class(each) for each in links)
        classes = " \\\n".join(dict.fromkeys(names)) or None  # One line might be too long.
        self.node(name, label(rows, **layout), **style.attributes, **{"class": classes})

    @contextlib.contextmanager
    def panel(
        self, name: str, heading: Sequence[Row], style: Style | None = None
    ) -> Iterator[Self]:
        """A frame with a heading, around the boxes that are added to it."""
        looks = style.attributes | {"color": INK} if style else PLAIN_PANEL
        with self.subgraph(name=f"cluster_{name}") as inner:
            inner.attr(label=label(heading, "left", padding=1), labeljust="l", margin="8", **looks)
            yield inner

    def finish(self, meanings: dict[Style, str], *remarks: str, abreast: int = 0) -> "Diagram":
        """Add the legend: a sample of each style that was used, with what it means here.

        So many of the parts that no arrow joins are set `abreast`, in the order of drawing. In a
        diagram that runs from left to right, these are columns that fill from the bottom up.
        """
        if abreast:
            self.graph_attr.update(pack="14", packmode=f"array_ti{abreast}")
        if not self.body:
            self.box("nothing", [literal(f"nothing reached the stage {self.name}")], OMITTED)
            return self
        drawn = "".join(self.body)
        cells = [
            f'<td>{style.sample}</td><td align="left">{note(f"{text}   ")}</td>'
            for style, text in meanings.items()
            if f'color="{style.fill}"' in drawn
        ]
        cells += (f"<td>{note(f'{text}   ')}</td>" for text in remarks)
        rows = f"<tr><td> </td></tr><tr>{''.join(cells)}</tr>"
        self.attr(label=f'<<table border="0" cellspacing="2">{rows}</table>>', labelloc="b")
        return self

    def pipe(self, format: str | None = None, *, encoding: str | None = None, **_: Any) -> Any:
        """The picture as bytes, or with an `encoding` as text. Jupyter calls this."""
        format = format or self.format
        if format not in FORMATS:
            raise ValueError(f"unknown format {format!r}; the formats are {', '.join(FORMATS)}")
        if format == "dot":
            data = self.source.encode()
        else:
            graph = load_graphviz().AGraph(string=self.source)
            if format == "png":
                graph.graph_attr.setdefault("dpi", "144")
            data = graph.draw(format=format, prog=self.engine)
        return data.decode(encoding) if encoding else data

    def save(
        self, filename: Any = None, directory: Any = None, *, reveal: bool = False, **_: Any
    ) -> str:
        """Write the diagram in the format that the file's suffix names, and return the path.

        Strings and numbers from outside the source are hidden, unless you `reveal` them.
        """
        path = Path(directory or self.directory, filename or self.filename)
        kind = "dot" if path.suffix == ".gv" else path.suffix[1:].lower() or "dot"
        files.write(path, kind, (self if reveal else self.redacted()).pipe(kind))
        return os.fspath(path)

    def render(
        self, filename: Any = None, directory: Any = None, view: bool = False, **options: Any
    ) -> str:
        """`save`, under the name and arguments that users of `graphviz` know."""
        name = f"{filename or self.filename}.{options.get('format') or self.format}"
        path = self.save(options.get("outfile") or name, directory, **options)
        if view:
            graphviz.view(path)
        return path
