"""`import` inside a function: a guarded read of `sys.modules`."""

import contextlib
import importlib
import importlib.util
import sys

from minidynamo.guards.checks import is_present
from minidynamo.guards.sources import InstanceDict, Item, Known
from minidynamo.tracer import (
    attributes,
    data,
    mappings,
    reading,
)
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.frame import Frame
from minidynamo.tracer.opcodes.table import opcode
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    Constant,
    Lazy,
    Variable,
)

MODULES = Item(InstanceDict(Known(sys)), Known("modules"))


def import_module(
    frame: Frame, name: str, level: int, from_list: tuple[str, ...] | None
) -> Variable:
    trace = frame.trace
    if level:
        package = data.to_python(trace, frame.load_global("__package__"))
        try:
            name = importlib.util.resolve_name("." * level + name, package)
        except ImportError as error:
            raise Unsupported(Break.RAISES, str(error)) from None
    module = find_module(trace, name)
    if not from_list:
        return find_module(trace, name.partition(".")[0])
    for member in from_list:
        if attributes.find_attribute(trace, module, member) is None:
            find_module(trace, f"{name}.{member}")
    return module


def find_module(trace: Trace, name: str) -> Variable:
    # A first import runs the module, which may do anything, so it is a graph break. Once it has
    # run, the guard below fails and the frame is traced whole. Only `fullgraph` cannot wait.
    if name not in sys.modules and trace.options.fullgraph:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    modules = reading.read(trace, Lazy(sys.modules, MODULES))
    module = mappings.lookup(trace, modules, Constant(name))
    if module is None or reading.is_none(trace, module):
        if name not in sys.modules:
            trace.break_guards.append(trace.guard(is_present(Item(MODULES, Known(name)), False)))
        raise Unsupported(Break.PYTHON, f"the module {name} has not been imported yet")
    return module


@opcode
def import_name(frame: Frame, name: str) -> None:
    """level, from_list -- module"""
    level, from_list = (data.to_python(frame.trace, each) for each in frame.pop_many(2))
    frame.push(import_module(frame, name, level, from_list))


@opcode
def import_from(frame: Frame, name: str) -> None:
    """module -- module, value"""
    found = attributes.find_attribute(frame.trace, frame.stack[-1], name)
    if found is None:
        raise unsupported(f"importing {name!r}, which its module does not have yet,")
    frame.push(found)
