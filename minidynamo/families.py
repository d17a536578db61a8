"""Telling apart the callers that share one code object, and the frames that are worth compiling.

Every `nn.Module` runs `Module.__call__`, and every function under one decorator runs its wrapper.
If they shared one recompile limit, the ninth model in a process would never be compiled.
"""

import gc
import itertools
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from minidynamo.guards.checks import Check, is_exactly
from minidynamo.guards.sources import ClosureCell, Field, Function, Source

LIBRARIES = frozenset({"torch", "numpy"})


@dataclass(frozen=True)
class Family:
    """The modules, and the code of the wrapped functions, on whose behalf a frame runs."""

    members: list[tuple[Any, Source]]

    @property
    def key(self) -> tuple[int, ...]:
        """Each family has a recompile limit of its own."""
        return tuple(id(real) for real, _ in self.members)

    @property
    def kin(self) -> tuple[int, ...]:
        """The same for modules of one class: a number that differs among them becomes dynamic."""
        return tuple(id(x if type(x) is types.CodeType else type(x)) for x, _ in self.members)

    def checks(self) -> list[Check]:
        return [is_exactly(source, real) for real, source in self.members]


def family_of(function: Any, inputs: list[tuple[Any, Source]]) -> Family:
    closure = [
        (cell, ClosureCell(Function(), index, name))
        for index, (name, cell) in enumerate(
            zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        )
    ]
    found: list[tuple[Any, Source]] = []
    for real, source in [*inputs, *closure]:
        is_enclosed = isinstance(source, ClosureCell)
        if type(real) is types.CellType:
            real, source = contents(real), Field(source, "cell_contents")
        if type(real) is types.MethodType and is_enclosed:
            real, source = real.__self__, Field(source, "__self__")
        if issubclass(type(real), torch.nn.Module):
            found.append((real, source))
        elif type(real) is types.FunctionType and is_enclosed:
            found.append((real.__code__, Field(source, "__code__")))
    return Family(found)


def contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def may_touch_tensors(function: Any, values: tuple[Any, ...]) -> bool:
    """A quick look, which spares the logging and parsing that uncompiled code calls a trace."""
    named = (function.__globals__.get(name) for name in function.__code__.co_names)
    layer = [*values, *(function.__closure__ or ())]
    if any(map(is_numerical, named)) or LIBRARIES.intersection(function.__code__.co_names):
        return True
    for _ in range(4):
        if any(map(is_numerical, layer)):
            return True
        layer = list(itertools.islice(itertools.chain.from_iterable(map(parts_of, layer)), 500))
    return False


def is_numerical(real: Any) -> bool:
    cls = type(real)
    if cls is types.ModuleType:
        return vars(real).get("__name__", "").partition(".")[0] in LIBRARIES
    if cls in (types.FunctionType, types.BuiltinFunctionType):
        return str(real.__module__).partition(".")[0] in LIBRARIES
    return issubclass(cls, torch.Tensor | torch.nn.Module | numpy.ndarray)


def parts_of(real: Any) -> Iterator[Any]:
    """What an object refers to, found without running any of its code."""
    if not issubclass(type(real), type | types.ModuleType | types.FunctionType):
        yield from gc.get_referents(real)[:100]
