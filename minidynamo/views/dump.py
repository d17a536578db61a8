"""`dump`: write generated code to files, and run it from them (PyTorch: the `depyf` package).

Nothing is decompiled. Rewritten frames, graphs and kernels are Python source to begin with, the
guards are expressions, and a resume function is shown as the function that it is a copy of.
"""

import ast
import contextlib
import itertools
import os
import re
import weakref
from collections.abc import Iterator
from pathlib import Path

from torch.fx import GraphModule

from minidynamo import events
from minidynamo.cache.code_cache import all_caches
from minidynamo.cpython import generated
from minidynamo.cpython.generated import comment
from minidynamo.driver import Compiler
from minidynamo.events.lowering import GraphLowered, RanEagerly
from minidynamo.events.tracing import FrameCompiled, GraphCaptured
from minidynamo.plugins import NAMES
from minidynamo.views import watching
from minidynamo.views.dump_folder import Folder
from minidynamo.views.entries import place
from minidynamo.views.listings import quote, quote_innermost, subgraphs, type_of
from minidynamo.views.records import ResumeRecord
from minidynamo.views.redaction import Redactor


class Debugger:
    """Compiles afresh, so that whatever runs inside the block comes from a file."""

    def __init__(self, folder: Folder, reveal: bool) -> None:
        self.folder, self.redactor = folder, None if reveal else Redactor()
        self.twins: weakref.WeakKeyDictionary[Compiler, Compiler] = weakref.WeakKeyDictionary()
        self.resume_points: set[str] = set()
        self.heard: list[events.Event] = []
        self.unwritten: dict[str, str] = {}
        """An entry's files wait for its guards, which tell what is to be hidden in them."""

    def twin_of(self, compiler: Compiler) -> Compiler:
        """One with the same options, and entries of its own."""
        if compiler not in self.twins:
            self.twins[compiler] = Compiler(compiler.backend, compiler.fullgraph, compiler.dynamic)
        return self.twins[compiler]

    def add_file(self, filename: str, text: str) -> str | None:
        if path := self.folder.reserve(filename):
            self.unwritten[path] = text
        if not generated.is_in_an_entry():
            self.write_files()
        return path

    def write_files(self) -> None:
        if self.redactor:
            self.redactor.learn(self.heard)
        self.heard.clear()
        while self.unwritten:
            path, text = self.unwritten.popitem()
            self.folder.write(path, self.redactor.text(text) if self.redactor else text)

    def hear(self, event: events.Event) -> None:
        if not isinstance(event, RanEagerly):  # There is one for each call.
            self.heard.append(event)
        match event:
            case GraphCaptured():
                run_from_a_file("graph", f"{event.name}, as it was traced", event.graph_module)
            case GraphLowered():
                run_from_a_file(event.level, f"The {event.level} graph", event.graph_module)
            case FrameCompiled():
                self.write_files()
                self.write_listings(self.redactor.copy(event) if self.redactor else event)

    def write_listings(self, frame: FrameCompiled) -> None:
        listings = {f"{frame.cache}_{frame.entry}_guards.py": guards_file(frame)}
        for _, point in frame.stub.exits if frame.stub else ():
            if point.name not in self.resume_points:
                self.resume_points.add(point.name)
                listings[f"{point.name}.py"] = resume_file(point)
        for filename, text in listings.items():
            if path := self.folder.reserve(filename):
                self.folder.write(path, text)


def guards_file(frame: FrameCompiled) -> str:
    title = f'"""The guards of {frame.cache}, entry {frame.entry}, for reading. They run in C."""'
    lines = [title, "", "", "def guards():"]
    for location, guards in itertools.groupby(frame.guards, lambda guard: guard.location):
        lines.append(f"    {comment(quote(location))}")
        lines += (f"    assert {guard}" for guard in guards)
    return "\n".join([*lines, "    return True", ""])


def run_from_a_file(name: str, title: str, module: GraphModule) -> None:
    """Give a graph its own code again, from a file, with types and the user's lines."""
    nodes = {node.name: node for node in module.graph.nodes}
    remark = "A backend that generates kernels runs those instead: see `call` in their file."
    lines, quoted = [f'"""{title}.', "", remark, '"""', "", ""], ""
    for line in module.code.strip().split("\n"):
        assignment = re.match(r"    (\w+)(?: : .*?)? = ", line)
        if node := assignment and nodes.get(assignment[1]):
            before, quoted = quoted, quote_innermost(node.stack_trace)
            if quoted and quoted != before:
                lines.append(f"    {comment(quoted)}")
            line += f"  {comment(type_of(node))}" if type_of(node) else ""
        lines.append(line)
    namespace = dict(module.forward.__globals__)
    generated.execute(name, "\n".join([*lines, ""]), namespace)
    type(module).forward = namespace["forward"]  # FX gives each graph a class of its own.
    for key, child in subgraphs(module).items():
        run_from_a_file(f"{name}_{key}", f"A part of the {name} graph", child)


def resume_file(point: ResumeRecord) -> str:
    source = point.source
    try:
        ast.parse(source)
    except (SyntaxError, ValueError):  # The lines of a lambda, for example.
        source = "".join(f"{comment(line)}\n" for line in source.rstrip().split("\n"))
    header = f'"""{point.name}, for reading. Set breakpoints in the original."""\n'
    title = "The resume function's bytecode: a prologue, a jump, and a copy of the original."
    bytecode = "".join(f"{comment(str(line))}\n" for line in (title, *point.bytecode))
    return f"{header}\n{comment(place(point.location))}\n{source}\n\n{bytecode}"


@contextlib.contextmanager
def dump(folder: str | os.PathLike[str], *, reveal: bool = False) -> Iterator[Path]:
    """Write what this thread compiles inside the block to `folder`, whose path it gives.

    Rewritten frames, graphs and kernels run as those files, so a debugger can stop in them. The
    block has a cache of its own: functions that were compiled before are compiled again. On disk,
    strings and numbers from outside the source are hidden, unless you `reveal` them.
    """
    files = Folder(folder)
    debugger = Debugger(files, reveal)
    token = generated.writer.set(debugger.add_file)
    try:
        with events.listening(debugger.hear), watching.observing(twin_of=debugger.twin_of):
            yield files.path
    finally:
        generated.writer.reset(token)
        debugger.twins.clear()
        all_caches.refresh()  # This drops the block's entries.
        debugger.write_files()  # Those of an entry that came to nothing.


NAMES["dump"] = dump
