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
from minidynamo.codegen.ops import FOLDS, HALVES, OPS, TYPES, type_name
from minidynamo.codegen.signature import Signature
from minidynamo.codegen.sizes import Index
from minidynamo.codegen.source import Writer, tuple_of
from minidynamo.codegen.splitting import split
from minidynamo.codegen.support import arrays
from minidynamo.codegen.targets import TARGETS, Target


def print_definitions(kernels: Sequence[tuple[Kernel, Signature, str]]) -> str:
    sources = [source for _, _, source in kernels]
    used = sorted(set(arrays.__all__) & set(re.findall(r"\w+(?=\()", "".join(sources))))
    write = Writer()
    write("import numpy as np")
    if used:
        write(f"from minidynamo.codegen.support.arrays import {', '.join(used)}")
    write("from minidynamo.codegen.support.tiles import tiled")
    write("from torch import get_num_threads")
    return "\n\n".join([str(write), *sources])


def print_kernel(kernel: Kernel, signature: Signature) -> str:
    tiles, partials = [_Tile("tile", kernel, signature, [])], []
    if has_stages(kernel):
        stages = split(kernel)
        partials = stages.partials
        tiles = [
            _Tile("tile", stages.first, signature, partials),
            _Tile("finish", stages.second, signature, partials),
        ]
    write = Writer()
    for tile in tiles:
        tile.print_definition(write)
    write.listing(f"def {signature.name}(", signature.parameters, "):")
    with write.indented():
        write("threads = get_num_threads()")
        shape = tuple_of(signature.spell(kernel.sizes[axis]) for axis in kernel.parallel)
        for partial, number in zip(partials, kernel.numbers_of(*FOLDS), strict=False):
            fold = kernel.body[number]
            total = f"{_identity(fold)}, {TYPES[_total_type(fold)].numpy}"
            write(f"{partial.name} = partials(threads, {shape}, {total})")
        if partials:
            tiles[0].print_call(write, "errors = ")
        tiles[-1].print_call(write, "return errors | " if partials else "return ")
    return str(write)


def has_stages(kernel: Kernel) -> bool:
    """A tile that holds whole reductions is too large for the cache long before threads have to
    share one. So here all long reductions keep running totals, if they can."""
    is_long = kernel.elements(kernel.reduced) > (2**14 if kernel.reduces_rows else 2**8)
    has_one_pass = bool(kernel.numbers_of(*FOLDS)) and not kernel.needs_second_pass
    return kernel.is_split or (is_long and has_one_pass)


def has_gaps(kernel: Kernel, access: Access) -> bool:
    """NumPy's loops use vectors only on elements that lie side by side."""
    return access.index.step(len(kernel.sizes) - 1) not in (0, 1)


def _total_type(fold: Statement) -> torch.dtype:
    """In float32, a long sum would lose the low digits of each term."""
    return torch.float64 if (fold.op, fold.dtype) == ("sum", torch.float32) else fold.dtype


def _identity(fold: Statement) -> str:
    return _literal(FOLDS[fold.op].identity(fold.dtype), fold.dtype)


def _literal(value: bool | int | float, dtype: torch.dtype) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return "np.nan" if math.isnan(value) else "np.inf" if value > 0 else "-np.inf"
    return str(np.float32(value)) if dtype == torch.float32 else repr(value)


Kind = tuple[torch.dtype, frozenset[int]]
"""Two scratch arrays can stand for each other if they have the same dtype and axes."""


class _Tile:
    """The function that computes one tile, and the call that runs it."""

    def __init__(
        self, stage: str, kernel: Kernel, signature: Signature, partials: list[Buffer]
    ) -> None:
        self.name = f"{signature.name}_{stage}"
        self.kernel, self.signature, self.partials = kernel, signature, partials
        self._makes_partials = any(buffer in partials for buffer in kernel.buffers("store"))
        self._totals: dict[Buffer, torch.dtype] = {}
        """The dtype in which each of the partial results is really kept."""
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
            needed_until = -1 if old is None else self._last_use.get(old, -1)
            if (
                statement.operands
                and value not in destinations
                and (access.buffer in self.partials or not has_gaps(kernel, access))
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
        if statement.op != "constant" and self.kernel.axes[number] >= axes:
            return self._names[number]
        temporaries.append(self._take_scratch((statement.dtype, axes | self.kernel.axes[number])))
        self._body(f"np.copyto({temporaries[-1]}, {self._names[number]})")
        return temporaries[-1]

    def _compute(self, number: int, statement: Statement) -> None:
        match statement.op:
            case "load" if self._is_gathered(number):
                self._names[number] = self._take_scratch(
                    (statement.dtype, self.kernel.axes[number])
                )
                self._body(f"np.copyto({self._names[number]}, {self.arrays[statement.detail]})")
            case "load":
                self._names[number] = self.arrays[statement.detail]
            case "constant":
                self._names[number] = _literal(statement.detail, statement.dtype)
            case "argument":
                name = f"{self.signature.spell(statement.detail)}_{type_name(statement.dtype)}"
                self._names[number] = self.arrays[statement] = name
            case "position":
                self._names[number] = self.arrays[statement.detail] = f"i{number}"
            case _:
                self._body.note(statement.origin)
                self._call(number, statement)

    def _is_gathered(self, number: int) -> bool:
        """Whether a load is first copied into scratch, where all later passes find it dense."""
        access = self.kernel.body[number].detail
        is_only_copied = self._last_use.get(number) == len(self.kernel.body) and not any(
            number in each.operands for each in self.kernel.body if each.op != "store"
        )
        return has_gaps(self.kernel, access) and not (
            is_only_copied or access.buffer in self.partials
        )

    def _call(self, number: int, statement: Statement) -> None:
        kernel, op = self.kernel, statement.op
        operands = [self._names[operand] for operand in statement.operands]
        done = [
            self._names[n] for n in dict.fromkeys(statement.operands) if self._last_use[n] == number
        ]
        typed = statement.operands[:1] if op == "where" else statement.operands
        if op in FOLDS and operands[0] not in [partial.name for partial in self.partials]:
            operands[0] = self._as_array(
                statement.operands[0], frozenset(range(len(kernel.sizes))), done
            )
        elif all(kernel.body[n].op == "constant" for n in typed):
            operands[0] = self._as_array(statement.operands[0], frozenset(), done)
        done = [name for name in done if name in self.scratch]
        if op not in FOLDS:  # A fold writes its result before it reads.
            self._free += done
        if number in self._destinations:
            out = self.arrays[kernel.body[self._destinations[number]].detail]
        else:
            out = self._take_scratch((statement.dtype, kernel.axes[number]))
        self._names[number] = out
        if op in FOLDS:
            self._fold(statement, operands[0], out)
            self._free += done
        else:
            self._body(self._spell_call(statement, operands, out))

    def _fold(self, statement: Statement, terms: str, out: str) -> None:
        combine, dtype = OPS[FOLDS[statement.op].combine].numpy, _total_type(statement)
        self._totals.update({each: dtype for each in self.partials if each.name in (terms, out)})
        if self._makes_partials:
            self._body(f"fold({combine}, {terms}, out={out})")
        elif not self.kernel.reduced:
            self._body(f"np.copyto({out}, {terms})")
        else:
            is_widened = dtype != statement.dtype
            total = (
                self._take_scratch((dtype, frozenset(self.kernel.parallel))) if is_widened else out
            )
            self._body(f"np.copyto({total}, {_identity(statement)})")
            self._body(f"fold({combine}, {terms}, out={total})")
            if is_widened:
                self._body(f'np.copyto({out}, {total}, casting="unsafe")')
                self._free.append(total)

    def _spell_call(self, statement: Statement, operands: list[str], out: str) -> str:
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

    def _spell_kind(self, key: object) -> str:
        match key:
            case Access(buffer, index) if buffer in self.partials:
                return _spell_kind(self._totals[buffer], index.axes)
            case Access(buffer, index):
                return _spell_kind(buffer.dtype, index.axes)
            case Index():
                return f"(int, {tuple_of(sorted(key.axes))})"
        assert isinstance(key, Statement)
        return _spell_kind(key.dtype, frozenset())

    def _spell_layout(self, key: object) -> str:
        spell, axes = self.signature.spell, range(len(self.kernel.sizes))
        if isinstance(key, Statement):
            number = f"scalar({spell(key.detail)}, {TYPES[key.dtype].numpy})"
            return f"({number}, {tuple_of(0 for _ in axes)})"
        index = key.index if isinstance(key, Access) else key
        assert isinstance(index, Index)
        memory = key.buffer.name if isinstance(key, Access) else "None"
        steps = [spell(index.step(axis)) for axis in axes]
        rest = [spell(index.offset)] * (index.offset != 0)
        if isinstance(key, Access) and key.buffer in self.partials:
            inner = [spell(self.kernel.sizes[axis]) for axis in self.kernel.parallel]
            for place, axis in enumerate(self.kernel.parallel, 1):
                steps[axis] = " * ".join(inner[place:]) or "1"
            if self._makes_partials:
                rest = ["0", f"{memory}.shape[1]"]
            else:
                steps[min(self.kernel.reduced)] = f"{memory}.shape[1]"
        return tuple_of([memory, tuple_of(steps), *rest])

    def print_definition(self, write: Writer) -> None:
        with write.block("@tiled(", ")"):
            write.listing("arrays=[", [*map(self._spell_kind, self.arrays)], "],")
            if self.scratch:
                write.listing("scratch=[", [_spell_kind(*k) for k in self.scratch.values()], "],")
            if self.kernel.reduced and not self._makes_partials:
                write(f"whole={tuple_of(sorted(self.kernel.reduced))},")
        write.listing(f"def {self.name}(", [*self.arrays.values(), *self.scratch], "):")
        with write.indented():
            for line in self._body.lines or ["pass"]:
                write(line)
        write()
        write()

    def print_call(self, write: Writer, start: str) -> None:
        kernel = self.kernel
        sizes = [*map(self.signature.spell, kernel.sizes)]
        if self.partials and not self._makes_partials:
            for axis in kernel.reduced:
                sizes[axis] = "threads" if axis == min(kernel.reduced) else "1"
        arguments = ["threads", tuple_of(sizes), *map(self._spell_layout, self.arrays)]
        write.listing(f"{start}{self.name}(", arguments, ")")


def _spell_kind(dtype: torch.dtype, axes: frozenset[int]) -> str:
    return f"({TYPES[dtype].numpy}, {tuple_of(sorted(axes))})"


_RESERVED = {*arrays.__all__, "np", "tiled", "get_num_threads", "threads", "errors"}
TARGETS["numpy"] = Target(("cpu",), print_kernel, print_definitions, _RESERVED)
