"""Guarding that an op is still torch's own, and has not been monkey-patched.

An op is one node, and the Python behind it is not traced: `F.softmax` calls `input.softmax`, and
`x + y` calls `Tensor.__add__`. So its code is searched for all that it might call, and each of
those is guarded. An op that might reach a patch breaks the graph, and the patch runs for real.
"""

import functools
import sys
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from minidynamo import markers
from minidynamo._runtime import MISSING
from minidynamo.cache.skip_rules import is_library
from minidynamo.cpython.decode import decode
from minidynamo.cpython.instructions import Instruction
from minidynamo.guards.checks import is_exactly
from minidynamo.guards.sources import (
    ClassAttribute,
    Field,
    InstanceDict,
    Item,
    Known,
    Source,
    lookup,
)
from minidynamo.tensors import torch_private
from minidynamo.tensors.expressions import MIRRORED
from minidynamo.tensors.fake_mode import substitute_for
from minidynamo.tracer import mappings, objects, reading, torch_callables
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Tensor

HOMES_OF_OPS = (*torch_callables.PYTHON_NAMESPACES, torch_private.tensor_module)


class Reach:
    """All that one op might call. It is guarded as it is found."""

    def __init__(self, trace: Trace, op: Any) -> None:
        self.trace = trace
        self.methods: set[str] = set()
        self.globals: dict[tuple[ModuleType, str], Any] = {}
        self.functions: set[FunctionType] = set()
        self.classes: set[type] = set()
        if name := torch_callables.method_name(op):
            self.methods.add(name)
            self.expect(op, lookup(torch.Tensor, name), ClassAttribute(torch.Tensor, name))
        elif getattr(op, "__module__", None) == "_operator":
            self.add_methods(special_methods(op))
        else:
            self.find_function(op)
        if (substitute := substitute_for(op)) is not op:  # What runs on fakes in its place.
            self.add_methods(uses_in(substitute.__code__)[1])

    def check(self, tensors: Collection[Tensor]) -> None:
        """Guard the methods on the classes of these arguments, and on the arguments themselves."""
        for cls in {torch.Tensor, *(each.cls for each in tensors)} - self.classes:
            self.classes.add(cls)
            done: set[str] = set()
            while waiting := sorted(self.methods - done):  # One method may call others.
                done.update(waiting)
                for name in waiting:
                    self.pin(lookup(cls, name), ClassAttribute(cls, name))
        for name in sorted(each for each in self.methods if not each.startswith("__")):
            if any(objects.own_attribute(self.trace, each, name) for each in tensors):
                raise patched(f"{name} of one tensor")
        if self.trace.journal.writes:
            self.refuse_traced_patches()

    def expect(self, op: Any, found: Any, source: Source) -> None:
        """The source of a graph calls an op by its name, and that is where it is found."""
        self.pin(found, source, found is op or getattr(found, "__name__", None) == op.__name__)
        if found is not op and type(op) is FunctionType:
            self.follow(op)

    def pin(self, real: Any, source: Source, is_expected: bool = True) -> None:
        guard = self.trace.guard(is_exactly(source, real))
        if is_foreign(real) or not is_expected:
            self.trace.break_guards.append(guard)
            raise patched(source.name)
        if type(real) is FunctionType:
            self.follow(real)

    def add_methods(self, names: set[str]) -> None:
        self.methods.update(each for each in names if callable(getattr(torch.Tensor, each, None)))

    def find_function(self, op: Any) -> None:
        if torch_callables.is_op(op) and is_of_torch(home := sys.modules.get(op.__module__)):
            if found := vars(home).get(op.__name__):
                self.expect(op, found, source_in(home, op.__name__))
            elif type(op) is FunctionType:
                self.follow(op)
        elif id(op) not in markers.allowed_in_graph and is_foreign(op):
            raise patched("a method of Tensor")  # One that the tracer itself has looked up.

    def refuse_traced_patches(self) -> None:
        """No guard can see a patch that the traced code has itself just made."""
        trace = self.trace
        if written := self.methods & trace.written_class_attributes:
            raise patched(f"Tensor.{min(written)}")
        for (module, name), real in self.globals.items():
            namespace: Any = trace.objects.get(id(vars(module)))
            if namespace in trace.journal.writes:
                now = mappings.lookup(trace, namespace, Constant(name)) or Constant(MISSING)
                if not reading.is_same(trace, now, Constant(real)):
                    raise patched(f"{module.__name__}.{name}")

    def follow(self, function: FunctionType) -> None:
        """Guard what a function that torch wrote in Python consists of, and what it names."""
        if function in self.functions:
            return
        self.functions.add(function)
        code, known = function.__code__, Known(function)
        self.pin(code, Field(known, "__code__"))
        if function.__defaults__:
            self.pin(function.__defaults__, Field(known, "__defaults__"))
        for index, cell in enumerate(function.__closure__ or ()):
            if callable(cell.cell_contents):  # What a decorator wraps.
                source = Item(Field(known, "__closure__"), Known(index))
                self.pin(cell.cell_contents, Field(source, "cell_contents"))
        home = sys.modules.get(function.__globals__.get("__name__", ""))
        if home in HOMES_OF_OPS:
            paths, methods = uses_in(code)
            self.add_methods(methods)
            for path in paths:
                self.follow_path(home, path)

    def follow_path(self, module: Any, path: list[str]) -> None:
        """A global, and attributes of it, as far as they lead through torch's modules."""
        for name in path:
            if "torch_function" in name:
                return  # These serve subclasses and modes, which are never in a graph.
            real = vars(module).get(name, MISSING)
            is_there = callable(real) or is_of_torch(real) or module is torch_private.VF
            if is_there and (module, name) not in self.globals:
                self.globals[module, name] = real
                self.pin(real, source_in(module, name))
            if not is_of_torch(real):
                return
            module = real


def guard_unpatched(trace: Trace, op: Any, tensors: Collection[Tensor]) -> None:
    if id(op) not in trace.reaches:
        trace.reaches[id(op)] = Reach(trace, op)
    trace.reaches[id(op)].check(tensors)


def source_in(module: Any, name: str) -> Source:
    return Item(InstanceDict(Known(module)), Known(name))


def is_of_torch(module: Any) -> bool:
    return isinstance(module, ModuleType) and module.__name__.partition(".")[0] == "torch"


def is_foreign(real: Any) -> bool:
    """Whether calling it, or fetching it from a class, might run code that is not torch's."""
    if type(real) is FunctionType:
        return is_foreign(real.__code__)
    if type(real) is CodeType:
        return not is_library(real.co_filename)
    if not (callable(real) or hasattr(type(real), "__get__")):
        return False
    return not reading.is_constant(real)


def patched(name: str) -> Unsupported:
    return Unsupported(Break.TENSOR_OP, f"an op may call {name}, which has been replaced")


def special_methods(function: Any) -> set[str]:
    """The methods that an operator, such as `operator.iadd`, may look for on a tensor."""
    name = function.__name__.strip("_")
    plain = name.removeprefix("i")
    reflected = MIRRORED[function].__name__ if function in MIRRORED else f"r{plain}"
    return {f"__{each}__" for each in (name, plain, reflected)}


def instructions_within(code: CodeType) -> Iterator[Instruction]:
    """Its own, and those of the functions that it defines."""
    yield from decode(code).instructions
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from instructions_within(constant)


@functools.lru_cache(maxsize=1024)
def uses_in(code: CodeType) -> tuple[list[list[str]], set[str]]:
    """The dotted names that start at a global, and the names that may be methods of a tensor."""
    paths: list[list[str]] = []
    methods: set[str] = set()
    path = None
    for name, argument, *_ in instructions_within(code):
        if name == "LOAD_GLOBAL":
            paths.append(path := [argument])
        elif name == "LOAD_ATTR" and path:
            path.append(argument)
        else:
            path = None
        if name == "LOAD_ATTR" and not path:
            methods.add(argument)
        elif name == "OPERATOR":
            methods |= special_methods(argument[0])
        elif name == "STORE_SUBSCR":
            methods.add("__setitem__")
    return paths, methods
