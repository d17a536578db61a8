"""`dump`: write generated code to files, and run it from them (PyTorch: the `depyf` package).

Nothing is decompiled. Rewritten frames, graphs and kernels are Python source to begin with, the
guards have a Python rendering, and a resume function is shown as the function that it is a copy of.
"""

import ast
import contextlib
import os
import re
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

from torch.fx import GraphModule

from minidynamo import events, generated, watching
from minidynamo.driver import Compiler
from minidynamo.events.lowering import GraphLowered
from minidynamo.events.tracing import BytecodeLine, FrameCompiled, GraphCaptured, ResumeRecord
from minidynamo.generated import comment
from minidynamo.guards.rendering import Rendering
from minidynamo.rewrite.sites import Site, Version, refresh_all
from minidynamo.tracer.root import argument_sources
from minidynamo.views.dump_folder import Folder
from minidynamo.views.listings import quote_innermost, type_of


class Debugger:
    """Compiles afresh, so that whatever runs inside the block comes from a file."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.twins: weakref.WeakKeyDictionary[Compiler, Compiler] = weakref.WeakKeyDictionary()
        self.checkers: dict[int, Callable[..., bool]] = {}
        self.resume_points: set[str] = set()

    def compiler_for(self, compiler: Compiler) -> Compiler:
        return self.twins.get(compiler) or self.twins.setdefault(compiler, compiler.twin())

    def admits(
        self, site: Site, version: Version, function: FunctionType, values: tuple[Any, ...]
    ) -> bool:
        if not version.compiled:
            return True
        if version.serial not in self.checkers:
            rendering = Rendering(version.guards, argument_sources(site.program, site.point))
            frame = version.compiled
            text = f'"""The guards of {frame.site}, entry {frame.entry}."""\n\n\n{rendering.source}'
            code = generated.execute(f"{frame.label}_guards", text, {})["guards_pass"].__code__
            self.checkers[version.serial] = rendering.checker(code)
        return self.checkers[version.serial](function, *values)

    def hear(self, event: events.Event) -> None:
        match event:
            case GraphCaptured():
                run_from_a_file("graph", f"{event.name}, as it was traced", event.graph_module)
            case GraphLowered():
                run_from_a_file(event.level, f"The {event.level} graph", event.graph_module)
            case FrameCompiled(step=step) if step:
                for _, point in step.exits:
                    if point.name not in self.resume_points:
                        self.resume_points.add(point.name)
                        self.folder.write(f"{point.name}.py", resume_file(point))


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
    for key, child in module.named_children():
        if isinstance(child, GraphModule):
            run_from_a_file(f"{name}_{key}", f"A part of the {name} graph", child)


def resume_file(point: ResumeRecord) -> str:
    source = point.source
    try:
        ast.parse(source)
    except (SyntaxError, ValueError):  # The lines of a lambda, for example.
        source = "".join(f"{comment(line)}\n" for line in source.rstrip().split("\n"))
    header = f'"""{point.name}, for reading. Set breakpoints in the original."""\n'
    return f"{header}\n{comment(str(point.location))}\n{source}\n\n{as_comments(point.bytecode)}"


def as_comments(bytecode: tuple[BytecodeLine, ...]) -> str:
    title = "The resume function's bytecode: a prologue, a jump, and a copy of the original."
    return "".join(f"{comment(str(line))}\n" for line in (title, *bytecode))


@contextlib.contextmanager
def dump(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Write what this thread compiles inside the block to `folder`, whose path it gives.

    Guards, rewritten frames, graphs and kernels run from those files, so a debugger can stop in
    them. The block has a cache of its own: functions that were compiled before are compiled again.
    """
    files = Folder(folder)
    debugger = Debugger(files)
    token = generated.writer.set(files.write)
    try:
        with events.listening(debugger.hear), watching.observing(debugger=debugger):
            yield files.path
    finally:
        generated.writer.reset(token)
        debugger.twins.clear()
        debugger.checkers.clear()
        refresh_all()  # This drops the block's entries.
