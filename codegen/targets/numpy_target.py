"""Print a kernel as NumPy calls on one tile, which `support/tiles.py` runs over the whole loop.

Each statement is one pass over the tile, into scratch that is used again as soon as it is free,
so a chain of any length touches main memory only for its inputs and results. Every array has one
dim for each axis, of size 1 where it does not vary, and NumPy's broadcasting does the rest.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from minidynamo.codegen.loops import Access, Buffer, Kernel, Statement
from minidynamo.codegen.ops import FOLDS, HALVES, OPS, TYPES
from minidynamo.codegen.signature import Signature
from minidynamo.codegen.sizes import Index
from minidynamo.codegen.source import Writer, tuple_of
from minidynamo.codegen.splitting import split
from minidynamo.codegen.support import arrays

DEVICES: tuple[str, ...] = ("cpu",)


def check_available() -> None:
    """NumPy is always there."""


def print_definitions(kernels: Sequence[tuple[Kernel, Signature, str]]) -> str:
    sources = [source for _, _, source in kernels]
    used = sorted(set(arrays.__all__) & set(re.findall(r"\w+(?=\()", "".join(sources))))
    write = Writer()
    write("import numpy as np")
    write(f"from minidynamo.codegen.support.arrays import {', '.join(used)}")
    write("from minidynamo.codegen.support.tiles import run_tiles")
    return "\n\n".join([str(write), *sources])


def print_kernel(kernel: Kernel, signature: Signature) -> str:
    write = Writer()
    write.listing(f"def {signature.name}(", signature.parameters, "):")
    with write.indented():
        for argument in (statement for statement in kernel.body if statement.op == "argument"):
            given, dtype = signature.spell(argument.detail), TYPES[argument.dtype].numpy
            write(f"{_argument_name(argument, signature)} = scalar({given}, {dtype})")
        if kernel.is_split:
            stages = split(kernel)
            _Tile(stages.first, signature, stages.partials).print(write, "tile")
            write()
            _Tile(stages.second, signature, stages.partials).print(write, "finish")
        else:
            _Tile(kernel, signature, []).print(write, "tile")
    return str(write)


def _argument_name(statement: Statement, signature: Signature) -> str:
    return f"{signature.spell(statement.detail)}_{TYPES[statement.dtype].numpy.removeprefix('np.')}"


def _literal(value: bool | int | float, dtype: torch.dtype) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return "np.nan" if math.isnan(value) else "np.inf" if value > 0 else "-np.inf"
    return str(np.float32(value)) if dtype == torch.float32 else repr(value)


Kind = tuple[torch.dtype, frozenset[int]]
"""Two scratch arrays can stand for each other if they have the same dtype and axes."""


class _Tile:
    """The function that computes one tile, and the call that runs it."""

    def __init__(self, kernel: Kernel, signature: Signature, partials: list[Buffer]) -> None:
        self.kernel, self.signature, self.partials = kernel, signature, partials
        self.arrays: dict[object, str] = {}
        self.scratch: dict[str, Kind] = {}
        self._free: list[str] = []
        self._names: dict[int, str] = {}
        self._body = Writer()
        self._name_arrays()
        self._last_use = {
            operand: number
            for number, statement in enumerate(kernel.body)
            for operand in statement.operands
        }
        self._destinations = self._choose_destinations()
        # A store that needs a copy comes last, when nothing reads what it overwrites any more.
        copied = [n for n in kernel.numbers_of("store") if n not in self._destinations.values()]
        self._last_use.update({kernel.body[n].operands[0]: len(kernel.body) for n in copied})
        for number, statement in enumerate(kernel.body):
            if statement.op != "store":
                self._compute(number, statement)
        self._copy_results(copied)

    def _name_arrays(self) -> None:
        accesses = dict.fromkeys(self.kernel.accesses("load", "store"))
        totals, seen = Counter(access.buffer for access in accesses), Counter[Buffer]()
        for access in accesses:
            suffix = f"_part{seen[access.buffer]}" if totals[access.buffer] > 1 else ""
            self.arrays[access] = access.buffer.name + suffix
            seen[access.buffer] += 1

    def _choose_destinations(self) -> dict[int, int]:
        """The statements that can write straight into a result, and the store that each does."""
        kernel, destinations = self.kernel, {}
        loads = {kernel.body[number].detail: number for number in kernel.numbers_of("load")}
        for store in kernel.numbers_of("store"):
            (value,), access = kernel.body[store].operands, kernel.body[store].detail
            statement = kernel.body[value]
            old = loads.get(access)
            is_stored = old is not None and any(
                kernel.body[n].operands == (old,) for n in kernel.numbers_of("store")
            )
            needed_until = (
                -1 if old is None else self._last_use.get(old, -1) + (statement.op == "where")
            )
            if (
                statement.operands
                and value not in destinations
                and kernel.axes[value] == access.index.axes
                and needed_until <= value
                and not is_stored
            ):
                destinations[value] = store
        return destinations

    def _take_scratch(self, kind: Kind) -> str:
        name = next((name for name in reversed(self._free) if self.scratch[name] == kind), None)
        if name is None:
            name = f"t{len(self.scratch)}"
            self.scratch[name] = kind
        else:
            self._free.remove(name)
        return name

    def _as_array(self, number: int, axes: frozenset[int], temporaries: list[str]) -> str:
        """An operand that is a real array along `axes`, where a number would not do."""
        statement = self.kernel.body[number]
        if statement.op not in ("constant", "argument") and self.kernel.axes[number] >= axes:
            return self._names[number]
        temporaries.append(self._take_scratch((statement.dtype, axes | self.kernel.axes[number])))
        self._body(f"np.copyto({temporaries[-1]}, {self._names[number]})")
        return temporaries[-1]

    def _compute(self, number: int, statement: Statement) -> None:
        match statement.op:
            case "load":
                self._names[number] = self.arrays[statement.detail]
            case "constant":
                self._names[number] = _literal(statement.detail, statement.dtype)
            case "argument":
                self._names[number] = _argument_name(statement, self.signature)
            case "position":
                self._names[number] = self.arrays[statement.detail] = f"i{number}"
            case _:
                self._body.note(statement.origin)
                self._call(number, statement)

    def _call(self, number: int, statement: Statement) -> None:
        kernel, op = self.kernel, statement.op
        operands = [self._names[operand] for operand in statement.operands]
        done = [
            self._names[n] for n in dict.fromkeys(statement.operands) if self._last_use[n] == number
        ]
        if op in FOLDS and operands[0] not in [partial.name for partial in self.partials]:
            operands[0] = self._as_array(
                statement.operands[0], frozenset(range(len(kernel.sizes))), done
            )
        elif all(kernel.body[n].op in ("constant", "argument") for n in statement.operands):
            operands[0] = self._as_array(statement.operands[0], frozenset(), done)
        done = [name for name in done if name in self.scratch]
        if op != "where":  # It reads an operand again after its first write.
            self._free += done
        if number in self._destinations:
            out = self.arrays[kernel.body[self._destinations[number]].detail]
        else:
            out = self._take_scratch((statement.dtype, kernel.axes[number]))
        if op == "where":
            self._free += done
        self._names[number] = out
        self._body(self._spell_call(statement, operands, out))

    def _spell_call(self, statement: Statement, operands: list[str], out: str) -> str:
        if statement.op in FOLDS:
            axes = tuple_of(sorted(self.kernel.reduced))
            return f"{statement.op}_over({axes}, {operands[0]}, out={out})"
        if statement.op != "cast":
            return f"{OPS[statement.op].numpy}({', '.join(operands)}, out={out})"
        if statement.dtype in HALVES or self.kernel.body[statement.operands[0]].dtype in HALVES:
            return f"convert_half({operands[0]}, out={out})"
        return f'np.copyto({out}, {operands[0]}, casting="unsafe")'

    def _copy_results(self, stores: list[int]) -> None:
        sources = {store: self._names[self.kernel.body[store].operands[0]] for store in stores}
        targets = {self.arrays[self.kernel.body[store].detail]: store for store in stores}
        for store, source in sources.items():
            if targets.get(source, store) < store:  # A swap: the source is overwritten first.
                sources[store] = f"t{len(self.scratch)}"
                self.scratch[sources[store]] = (
                    self.kernel.body[store].dtype,
                    self.kernel.axes[store],
                )
                self._body(f"np.copyto({sources[store]}, {source})")
        for target, store in targets.items():
            if target != sources[store]:
                self._body(f"np.copyto({target}, {sources[store]})")

    def _spell_array(self, key: object) -> str:
        spell, kernel = self.signature.spell, self.kernel
        index = key.index if isinstance(key, Access) else key
        assert isinstance(index, Index)
        if isinstance(key, Access) and key.buffer in self.partials:
            return key.buffer.name
        axes = range(len(kernel.sizes))
        shape = tuple_of(spell(kernel.sizes[a]) if a in index.axes else 1 for a in axes)
        layout = f"{shape}, {tuple_of(spell(index.step(axis)) for axis in axes)}"
        layout += f", {spell(index.offset)}" * (index.offset != 0)
        if isinstance(key, Access):
            return f"borrow({key.buffer.name}, {TYPES[key.buffer.dtype].numpy}, {layout})"
        return f"Positions({layout})"

    def print(self, write: Writer, name: str) -> None:
        kernel = self.kernel
        kept = [buffer for buffer in kernel.buffers("store") if buffer in self.partials]
        given = [key for key in self.arrays if not (isinstance(key, Access) and key.buffer in kept)]
        parameters = [self.arrays[key] for key in given] + [buffer.name for buffer in kept]
        write.listing(f"def {name}(", parameters + list(self.scratch), "):")
        with write.indented():
            for line in self._body.lines or ["pass"]:
                write(line)
        write()
        results = tuple_of(buffer.name for buffer in kept) + " = " if kept else ""
        with write.block(f"{results}run_tiles(", ")"):
            write(f"{name},")
            if self.partials and not kept:
                write(f"shape={self.partials[0].name}.shape,")
            else:
                write(f"shape={tuple_of(map(self.signature.spell, kernel.sizes))},")
            write.listing("arrays=[", [self._spell_array(key) for key in given], "],")
            kinds = [
                f"({TYPES[t].numpy}, {tuple_of(sorted(axes))})" for t, axes in self.scratch.values()
            ]
            if kinds:
                write.listing("scratch=[", kinds, "],")
            if kernel.reduced:
                write(f"reduced={tuple_of(sorted(kernel.reduced))},")
            if kept:
                write.listing("partials=[", [TYPES[buffer.dtype].numpy for buffer in kept], "],")
