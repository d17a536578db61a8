"""Telling apart the callers that share one code object.

Every `nn.Module` runs `Module.__call__`, and every function under one decorator runs its wrapper.
If they shared one recompile limit, the ninth model in a process would never be compiled.
"""

import types
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from minidynamo.guards.checks import Check, is_exactly
from minidynamo.guards.sources import ClosureCell, Field, Function, Source


class Identity:
    """Like `id()`, but never equal to that of a later object at the same address."""

    def __init__(self, real: Any) -> None:
        self.target, self.address = weakref.ref(real), id(real)

    def __eq__(self, other: Any) -> bool:
        return self.target() is other.target() is not None

    def __hash__(self) -> int:
        return self.address


Key = tuple[Identity, ...]


def has_died(key: Key) -> bool:
    return any(each.target() is None for each in key)


@dataclass(frozen=True)
class Family:
    """The modules, closures and code of wrapped functions on whose behalf a frame runs."""

    members: list[tuple[Any, Source]]

    @property
    def key(self) -> Key:
        """Each family has a recompile limit of its own."""
        return tuple(Identity(real) for real, _ in self.members)

    @property
    def kin(self) -> Key:
        """The same for modules of one class: a number that differs among them becomes dynamic."""
        return tuple(Identity(x if type(x) is types.CodeType else type(x)) for x, _ in self.members)

    def checks(self) -> list[Check]:
        return [is_exactly(source, real) for real, source in self.members]


def family_of(function: Any, inputs: list[tuple[Any, Source]], is_root: bool) -> Family:
    """`is_root` says that the function is the one that was handed to `compile`."""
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
    has_state = function.__closure__ or function.__defaults__ or function.__kwdefaults__
    if is_root and has_state and all(type(real) is types.CodeType for real, _ in found):
        found.append((function, Function()))
    return Family(found)


def contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
