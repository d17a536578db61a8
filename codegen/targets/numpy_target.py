"""Print a kernel as NumPy calls on one tile, which `support/tiles.py` runs over the whole loop.

Each statement is one pass over the tile, into scratch that is used again as soon as it is free,
so a chain of any length touches main memory only for its inputs and results. Every array has one
dim for each axis, of size 1 where it does not vary, and NumPy's broadcasting does the rest.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from minidynamo.codegen.loops import Access, Kernel, Statement
from minidynamo.codegen.ops import FOLDS, HALVES, OPS, TYPES, type_name
from minidynamo.codegen.sizes import Index
from minidynamo.codegen.source import Writer, tuple_of
from minidynamo.codegen.support.tiles import IN_KERNELS
from minidynamo.codegen.targets import Signature, register_target
from minidynamo.plugins import Table

STAGED_TILES: Table[str, Callable[[Kernel, Signature], list["Tile"]]] = Table("staged tiles")
"""Under "numpy", what cuts a long reduction into stages. Without it, a tile holds all of one."""

_IMPORTS = """\
import numpy as np
from minidynamo.codegen.support.tiles import {}
from torch import get_num_threads
"""


def print_definitions(kernels: Sequence[tuple[Kernel, Signature, str]]) -> str:
    sources = [source for _, _, source in kernels]
    used = IN_KERNELS.intersection(re.findall(r"\w+(?=\()", "".join(sources)))
    return "\n\n".join([_IMPORTS.format(", ".join(sorted(used))), *sources])


def print_kernel(kernel: Kernel, signature: Signature) -> str:
    in_stages = STAGED_TILES.find("numpy") if has_stages(kernel) else None
    tiles = in_stages(kernel, signature) if in_stages else [Tile("tile", kernel, signature)]
    write = Writer()
    for tile in tiles:
        tile.print_definition(write)
    write.listing(f"def {signature.name}(", signature.parameters, "):")
    with write.indented():
        write("threads = get_num_threads()")
        for tile in tiles:
            tile.print_call(write)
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


def total_of(fold: Statement) -> tuple[str, torch.dtype]:
    """Its first value, and its dtype: in float32, a long sum would lose each term's low digits."""
    is_widened = (fold.op, fold.dtype) == ("sum", torch.float32)
    identity = _literal(FOLDS[fold.op].identity(fold.dtype), fold.dtype)
    return identity, torch.float64 if is_widened else fold.dtype


def _literal(value: bool | int | float, dtype: torch.dtype) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return "np.nan" if math.isnan(value) else "np.inf" if value > 0 else "-np.inf"
    return str(np.float32(value)) if dtype == torch.float32 else repr(value)


def kind_of(dtype: torch.dtype, axes: Iterable[int]) -> str:
    """Two scratch arrays of the same kind can stand for each other."""
    return f"({TYPES[dtype].numpy}, {tuple_of(sorted(axes))})"


class Tile:
    """The function that computes one tile, and the call that runs it."""

    def __init__(self, stage: str, kernel: Kernel, signature: Signature) -> None:
        self.name, self.kernel, self.spell = f"{signature.name}_{stage}", kernel, signature.spell
        self.sizes, self.whole = [*map(self.spell, kernel.sizes)], sorted(kernel.reduced)
        self.body = Writer()
        self.kinds: dict[str, str] = {}  # Of each array that the function is given.
        self.layouts: dict[str, str] = {}  # Likewise.
        self.scratch: dict[str, str] = {}  # The kind of each.
        self.free: list[str] = []
        self.arrays: dict[Access, str] = {}
        self.names: dict[int, str] = {}
        self.last_use: dict[int, int] = {}

    def print_definition(self, write: Writer) -> None:
        self._print_body()
        with write.block("@tiled(", ")"):
            write.listing("arrays=[", [*self.kinds.values()], "],")
            if self.scratch:
                write.listing("scratch=[", [*self.scratch.values()], "],")
            if self.whole:
                write(f"whole={tuple_of(self.whole)},")
        write.listing(f"def {self.name}(", [*self.kinds, *self.scratch], "):")
        if not self.body.lines:
            self.body("pass")
        with write.indented():
            write.include(self.body)
        write.lines += ["", ""]

    def print_call(self, write: Writer, start: str = "return ") -> None:
        arguments = ["threads", tuple_of(self.sizes), *self.layouts.values()]
        write.listing(f"{start}{self.name}(", arguments, ")")

    def _print_body(self) -> None:
        body, stores = self.kernel.body, self.kernel.numbers_of("store")
        for access in dict.fromkeys(self.kernel.accesses("load", "store")):
            self._add_array(access)
        for number, statement in enumerate(body):
            self.last_use |= dict.fromkeys(statement.operands, number)
        # A store that needs a copy comes last, when nothing reads what it overwrites any more.
        self.last_use |= {body[store].operands[0]: len(body) for store in stores}
        direct = {body[store].operands[0]: store for store in stores if self._is_direct(store)}
        for number, statement in enumerate(body):
            if not statement.operands:
                self.names[number] = self._read(number, statement)
            elif statement.op != "store":
                result = self.arrays[body[direct[number]].detail] if number in direct else None
                self.names[number] = self._compute(number, statement, result)
        if copied := [store for store in stores if store not in direct.values()]:
            self._copy_results(copied)

    # Arrays

    def _add_array(self, access: Access) -> None:
        """A buffer that is walked in several ways, as by a stencil, is several arrays."""
        buffer, index = access.buffer, access.index
        count = sum(other.buffer is buffer for other in self.arrays)
        self.arrays[access] = name = f"{buffer.name}_part{count}" if count else buffer.name
        self.kinds[name] = kind_of(buffer.dtype, index.axes)
        self.layouts[name] = self._layout(buffer.name, index)

    def _layout(self, memory: str, index: Index) -> str:
        steps = tuple_of(self.spell(index.step(axis)) for axis in range(len(self.sizes)))
        offset = f", {self.spell(index.offset)}" if index.offset != 0 else ""
        return f"({memory}, {steps}{offset})"

    def _has_gaps(self, access: Access) -> bool:
        return has_gaps(self.kernel, access)

    def _is_direct(self, store: int) -> bool:
        """Whether the pass that computes a result can write it straight into its place."""
        kernel = self.kernel
        (value,), access = kernel.body[store].operands, kernel.body[store].detail
        overwritten = [n for n in kernel.numbers_of("load") if kernel.body[n].detail == access]
        return (
            bool(kernel.body[value].operands)
            and kernel.axes[value] == access.index.axes
            and not self._has_gaps(access)
            and all(self.last_use.get(load, 0) <= value for load in overwritten)
        )

    def _take_scratch(self, dtype: torch.dtype, axes: Iterable[int]) -> str:
        kind = kind_of(dtype, axes)
        if fitting := [name for name in self.free if self.scratch[name] == kind]:
            self.free.remove(fitting[-1])
            return fitting[-1]
        name = f"t{len(self.scratch)}"
        self.scratch[name] = kind
        return name

    def _copy_to_scratch(self, source: str, dtype: torch.dtype, axes: Iterable[int]) -> str:
        name = self._take_scratch(dtype, axes)
        self.body(f"np.copyto({name}, {source})")
        return name

    # Statements

    def _read(self, number: int, statement: Statement) -> str:
        """The spelling of a statement without operands."""
        match statement.op:
            case "constant":
                return _literal(statement.detail, statement.dtype)
            case "load" if self._has_gaps(statement.detail):
                return self._gather(number, statement)
            case "load":
                return self.arrays[statement.detail]
        return self._add_number(number, statement)

    def _gather(self, number: int, load: Statement) -> str:
        """Copy it into scratch, where all later passes find it dense, unless there are none."""
        name = self.arrays[load.detail]
        if any(number in each.operands for each in self.kernel.body if each.op != "store"):
            return self._copy_to_scratch(name, load.dtype, self.kernel.axes[number])
        return name

    def _add_number(self, number: int, statement: Statement) -> str:
        """Positions and the kernel's run-time numbers come as arrays too."""
        if statement.op == "position":
            name = f"i{number}"
            self.kinds[name] = f"(int, {tuple_of(sorted(statement.detail.axes))})"
            self.layouts[name] = self._layout("None", statement.detail)
        else:
            value, dtype = self.spell(statement.detail), statement.dtype
            name = f"{value}_{type_name(dtype)}"
            self.kinds[name] = kind_of(dtype, ())
            self.layouts[name] = self._layout(f"scalar({value}, {TYPES[dtype].numpy})", Index())
        return name

    def _compute(self, number: int, statement: Statement, out: str | None) -> str:
        """Print one pass, into `out` or else into scratch, and return where its result is."""
        self.body.note(statement.origin)
        operands = [self.names[operand] for operand in statement.operands]
        done = [self.names[n] for n in set(statement.operands) if self.last_use[n] == number]
        if (axes := self._missing_axes(statement)) is not None:
            dtype = self.kernel.body[statement.operands[0]].dtype
            operands[0] = self._copy_to_scratch(operands[0], dtype, axes)
            done.append(operands[0])
        done = [name for name in self.scratch if name in done]
        if statement.op in FOLDS:  # It writes its result before it reads.
            out = out or self._take_scratch(statement.dtype, self.kernel.parallel)
            self._fold(statement, operands[0], out)
            self.free += done
        else:
            self.free += done
            out = out or self._take_scratch(statement.dtype, self.kernel.axes[number])
            self.body(self._spell_call(statement, operands, out), statement.origin)
        return out

    def _missing_axes(self, statement: Statement) -> range | None:
        """If the first operand will not do as it is, the axes of the array that it must become.
        A fold counts each term, and bare numbers would not tell NumPy the dtype."""
        kernel, every_axis = self.kernel, range(len(self.sizes))
        typed = statement.operands[:1] if statement.op == "where" else statement.operands
        is_bare = all(kernel.body[operand].op == "constant" for operand in typed)
        if statement.op in FOLDS and (is_bare or len(kernel.axes[typed[0]]) < len(every_axis)):
            return every_axis
        return range(0) if is_bare else None

    def _spell_call(self, statement: Statement, operands: list[str], out: str) -> str:
        if statement.op != "cast":
            return f"{OPS[statement.op].numpy}({', '.join(operands)}, out={out})"
        if statement.dtype in HALVES or self.kernel.body[statement.operands[0]].dtype in HALVES:
            return f"convert_half({operands[0]}, out={out})"
        return f'np.copyto({out}, {operands[0]}, casting="unsafe")'

    def _fold(self, fold: Statement, terms: str, out: str) -> None:
        if not self.kernel.reduced:
            return self.body(f"np.copyto({out}, {terms})", fold.origin)
        identity, dtype = total_of(fold)
        total = out if dtype == fold.dtype else self._take_scratch(dtype, self.kernel.parallel)
        self.body(f"np.copyto({total}, {identity})")
        self.body(f"fold({OPS[FOLDS[fold.op].combine].numpy}, {terms}, out={total})", fold.origin)
        if total != out:
            self.body(f'np.copyto({out}, {total}, casting="unsafe")')
            self.free.append(total)

    def _copy_results(self, stores: list[int]) -> None:
        body, copies = self.kernel.body, dict[str, tuple[str, int]]()
        for store in stores:
            source = self.names[body[store].operands[0]]
            if source in copies:  # A swap: the source is overwritten first.
                source = self._copy_to_scratch(source, body[store].dtype, self.kernel.axes[store])
            copies[self.arrays[body[store].detail]] = source, store
        for target, (source, store) in copies.items():
            if target != source:
                self.body(f"np.copyto({target}, {source})", body[store].origin)


_RESERVED = {*IN_KERNELS, "np", "get_num_threads", "threads", "errors"}
register_target("numpy", print_kernel, "numpy", print_definitions, _RESERVED)
