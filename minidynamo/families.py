"""Telling apart the callers that share one code object.

Every `nn.Module` runs `Module.__call__`, and every function under one decorator runs its wrapper.
If they shared one recompile limit, the ninth model in a process would never be compiled.
"""

import types
from dataclasses import dataclass
from typing import Any

import torch

from minidynamo.guards.checks import Check, is_exactly
from minidynamo.guards.sources import ClosureCell, Field, Function, Source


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
