"""Print a kernel in Triton: each program of the grid computes one block of elements.

The parallel axes are flattened into *rows* and the reduced axes into *columns*, and a block has
`ROWS` by `COLUMNS` elements. If a whole row fits in a block, every value stays in registers and
later passes are free. Otherwise each pass is a loop. Inductor, in `codegen/triton.py`, calls the
two kinds persistent and looped reductions.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.torch_version import TorchVersion

from minidynamo.codegen.loops import Access, Buffer, Kernel, Statement
from minidynamo.codegen.native.passes import Pass, loop_body, passes_of
from minidynamo.codegen.native.splitting import split
from minidynamo.codegen.ops import FOLDS, OPS, TYPES
from minidynamo.codegen.sizes import hint
from minidynamo.codegen.source import Writer
from minidynamo.codegen.targets import Signature, register_target
from minidynamo.codegen.triton.rehearsals import early_rehearsal, print_rehearsals
from minidynamo.codegen.triton.triton_blocks import longest_whole_row
from minidynamo.errors import BackendUnavailableError
from minidynamo.tensors.expressions import Expr

_IMPORTS = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice
from minidynamo.codegen.triton import triton_functions as extra
from minidynamo.codegen.triton.triton_blocks import choose_block, grid
from minidynamo.codegen.triton.triton_launch import adopt, index_type, launch, rehearse
"""
_LOCALS = "block row row_mask column column_mask span chunk start"
_RESERVED = f"{_IMPORTS} {_LOCALS}".replace(",", " ").split()


def check_available() -> None:
    remedy = "Install it with: pip install triton"
    try:
        import triton
    except ImportError as error:
        raise BackendUnavailableError(f"Triton is not installed. {remedy}") from error
    if TorchVersion(triton.__version__) < "3.6":
        raise BackendUnavailableError(f"Triton 3.6 or later is needed. {remedy}")
    try:  # Triton builds its driver from C when it is first asked about a GPU.
        gpu = torch.cuda.is_initialized() and triton.runtime.driver.active.get_current_target()
    except Exception as error:
        needs = "it needs a C compiler and Python's headers"
        raise BackendUnavailableError(f"Triton cannot start ({needs}): {error}") from error
    if gpu and gpu.backend != "cuda":
        raise BackendUnavailableError("The Triton kernels are written for NVIDIA's GPUs only.")


def print_definitions(kernels: Sequence[tuple[Kernel, Signature, str]]) -> str:
    early = [early_rehearsal(kernel, signature) for kernel, signature, _ in kernels]
    return "\n\n".join([_IMPORTS, *(source for _, _, source in kernels), *filter(None, early)])


def print_kernel(kernel: Kernel, signature: Signature) -> str:
    programs, launcher = [_Program(kernel, signature, "kernel")], Writer()
    partials: list[Buffer] = []
    chunks = 1
    if kernel.is_split:
        first, second, partials = split(kernel)
        # Enough programs to fill a GPU, each with enough to do.
        chunks = max(min(kernel.elements() // 2**13, kernel.elements(kernel.reduced) // 64, 512), 2)
        programs = [
            _Program(first, signature, "kernel", partials, chunks),
            _Program(second, signature, "finish", partials, chunks),
        ]
    for program in programs:
        launcher.include(program.print())
        launcher.lines += ["", ""]
    launcher.listing(f"def {signature.name}(", signature.parameters, "):")
    with launcher.indented():
        for partial in partials:
            count = f"{programs[0].count(kernel.parallel)} * {chunks}"
            like = signature.buffers[0].name
            launcher(f"{partial.name} = {like}.new_empty({count}, dtype={partial.dtype})")
        for program in programs:
            program.print_launch(launcher)
    return str(launcher)


class _Program:
    """One Triton function: a whole kernel, or one stage of a split reduction."""

    def __init__(
        self,
        kernel: Kernel,
        signature: Signature,
        suffix: str,
        partials: Sequence[Buffer] = (),
        chunks: int = 1,
    ) -> None:
        self.kernel, self.signature = kernel, signature
        self.partials, self.chunks = partials, chunks
        self.name, self.write = f"{signature.name}_{suffix}", Writer()
        self.makes_partials = any(buffer in partials for buffer in kernel.buffers("store"))
        self.reads_partials = bool(partials) and not self.makes_partials
        self.reduced = sorted(kernel.reduced)
        self.length = str(chunks) if self.reads_partials else self.count(self.reduced)
        self.columns_are_adjacent = self.reads_partials or len(kernel.sizes) - 1 in kernel.reduced
        count = self.count(kernel.parallel)
        rows = int(count) if count.isdigit() else None
        longest = longest_whole_row(rows, self.columns_are_adjacent)
        self.loops = self.makes_partials or not self.length.isdigit() or int(self.length) > longest
        self.buffers = [buffer.name for buffer in kernel.buffers("load", "store")]
        self.unit = "[1, 1]" if kernel.reduced else "[1]"

    def count(self, axes: Sequence[int]) -> str:
        sizes = [self.kernel.sizes[axis] for axis in axes]
        fixed = math.prod(size for size in sizes if isinstance(size, int))
        factors = [self.signature.spell(size) for size in sizes if isinstance(size, Expr)]
        return " * ".join(factors + [str(fixed)] * (fixed != 1 or not factors))

    def print_launch(self, write: Writer) -> None:
        kernel = self.kernel
        if kernel.run_time_sizes():
            everything = self.count(range(len(kernel.sizes)))
            index = f"index_type({', '.join([everything, *self.buffers])})"
        else:
            ends = [index.extremes(kernel.sizes) or (0, 0) for index in kernel.indices()]
            largest = max(kernel.elements(), *(hint(high) for _, high in ends))
            index = "tl.int32" if largest < 2**30 else "tl.int64"
        shape = [self.count(kernel.parallel)]
        if kernel.reduced:
            shape.append(self.length + f" // {self.chunks}" * self.makes_partials)
            shape += ["columns_are_adjacent=False"] * (not self.columns_are_adjacent)
            shape += ["loops=True"] * self.loops
        write(f"block = choose_block({', '.join(shape)})")
        chunks = f", {self.chunks}" if self.makes_partials else ""
        grid = f"grid({shape[0]}, block{chunks})"
        arguments = [self.name, grid, *self.buffers, *self.signature.numbers.values()]
        write.listing("launch(", [*arguments, f"INDEX={index}", "**block"], ")")

    def print(self) -> Writer:
        kernel, write = self.kernel, self.write
        # Sizes are worth a version of the kernel for multiples of 16. No other number is.
        sizes, names = kernel.run_time_sizes(), self.signature.numbers
        others = {names[number]: _type_of(number) for number in names if number not in sizes}
        numbers = [f"{name}: {others[name]}" if name in others else name for name in names.values()]
        constants = ["ROWS", *["COLUMNS"] * bool(kernel.reduced), "INDEX"]
        write("@adopt")
        write(f"@triton.jit(do_not_specialize={[*others]})" if others else "@triton.jit")
        pointers = map(_pointer, kernel.buffers("load", "store"))
        parameters = [*pointers, *numbers, *(f"{name}: tl.constexpr" for name in constants)]
        write.listing(f"def {self.name}(", parameters, "):")
        with write.indented():
            rows = "tl.arange(0, ROWS)" + "[:, None]" * bool(kernel.reduced)
            write(f"row = tl.program_id(0).to(INDEX) * ROWS + {rows}")
            self._print_counters("row", kernel.parallel, self._wide_count(kernel.parallel))
            if self.makes_partials:
                length = self._wide_count(self.reduced)
                write(f"span = tl.cdiv({length}, {self.chunks} * COLUMNS) * COLUMNS")
                write("chunk = tl.program_id(1).to(INDEX)")
            if not self.loops:
                self._print_in_one_block()
            else:
                for current in passes_of(kernel):
                    self._print_statements(current.before)
                    self._print_loop(current)
        return write

    def _wide_count(self, axes: Sequence[int]) -> str:
        """Arithmetic on run-time sizes must not overflow the 32 bits that each arrives in."""
        first, *rest = self.count(axes).split(" * ")
        return " * ".join([first if first.isdigit() else f"tl.cast({first}, INDEX)", *rest])

    def _print_counters(self, flat: str, axes: list[int], count: str) -> None:
        self.write(f"{flat}_mask = {flat} < {count}")
        for place, axis in enumerate(axes):
            divisors = self.count(axes[place + 1 :]).split(" * ")
            quotient = " // ".join([flat, *(each for each in divisors if each != "1")])
            self.write(f"i{axis} = {quotient}" + f" % {self.count([axis])}" * (place > 0))

    def _print_columns(self, start: str) -> None:
        self.write(f"column = {start}tl.arange(0, COLUMNS)[None, :].to(INDEX)")
        if self.reads_partials:
            self._print_counters("column", [], self.length)
        else:
            self._print_counters("column", self.reduced, self._wide_count(self.reduced))

    def _print_in_one_block(self) -> None:
        kernel = self.kernel
        if kernel.reduced:
            self._print_columns("")
        stores = kernel.numbers_of("store")
        self._print_statements([n for n in range(len(kernel.body)) if n not in stores] + stores)

    def _print_loop(self, current: Pass) -> None:
        """Each column of the block keeps a total of its own, and they are folded at the end."""
        kernel, write = self.kernel, self.write
        if not current.folds and not current.stores:
            return
        folds = {number: kernel.body[number] for number in current.folds}
        for number, fold in folds.items():
            identity, dtype = _identity(fold), TYPES[fold.dtype].triton
            write(f"v{number}_total = tl.full([ROWS, COLUMNS], {identity}, {dtype})")
        is_counted = self.length.isdigit() and not self.makes_partials
        if is_counted:
            loop = f"for start in range(0, {self.length}, COLUMNS):"
        else:  # The interpreter of Triton 3.6 has no `range` with a run-time end.
            write(f"start = {'chunk * span' if self.makes_partials else 'tl.full([], 0, INDEX)'}")
            end = "(chunk + 1) * span" if self.makes_partials else self._wide_count(self.reduced)
            loop = f"while start < {end}:"
        with write.block(loop):
            self._print_columns("start + ")
            self._print_statements(loop_body(kernel, [current]))
            for number, fold in folds.items():
                total = f"v{number}_total"
                step = OPS[FOLDS[fold.op].combine].triton.format(total, f"v{fold.operands[0]}")
                write(f"{total} = tl.where(column_mask, {step}, {total})", fold.origin)
            self._print_statements(current.stores)
            if not is_counted:
                write("start += COLUMNS")
        for number, fold in folds.items():
            write(f"v{number} = extra.{fold.op}_over(v{number}_total)", fold.origin)

    def _print_statements(self, numbers: list[int]) -> None:
        loaded, has_waited = self.kernel.buffers("load"), False
        for number in numbers:
            statement = self.kernel.body[number]
            if statement.op in OPS or statement.op in FOLDS:
                self.write.note(statement.origin)
            if statement.op == "store":
                if statement.detail.buffer in loaded and not has_waited:
                    # The thread that stores an element need not be the one that loads it.
                    self.write("tl.debug_barrier()")
                    has_waited = True
                address, mask = self._address(statement.detail, is_store=True)
                self.write(
                    f"tl.store({address}, v{statement.operands[0]}, {mask})", statement.origin
                )
            elif not self._is_literal(number):
                self.write(f"v{number} = {self._expression(statement)}", statement.origin)

    def _address(self, access: Access, is_store: bool = False) -> tuple[str, str]:
        if access.buffer in self.partials:
            column = "chunk" if self.makes_partials else "column"
            mask = "row_mask" + " & column_mask" * self.reads_partials
            return f"{_pointer(access.buffer)} + row * {self.chunks} + {column}", mask
        axes, index = access.index.axes, access.index.spell(self.signature.spell)
        masks = ["row_mask"] * bool(axes - self.kernel.reduced)
        masks += ["column_mask"] * bool(axes & self.kernel.reduced)
        if is_store and not masks:  # A block of values needs a block of addresses.
            index, masks = "row" if index == "0" else f"{index} + row", ["row_mask"]
        elif not masks:
            # Every value is a block: the interpreter mistypes scalars that it compares.
            index = f"tl.full({self.unit}, {index}, INDEX)"
        offset = f"({index})" if " + " in index else index
        return f"{_pointer(access.buffer)} + {offset}", " & ".join(masks)

    def _is_literal(self, number: int) -> bool:
        """Triton takes a bare number for a float32, and only an operator accepts one."""
        statement, body = self.kernel.body[number], self.kernel.body
        if statement.op != "constant" or statement.dtype != torch.float32:
            return False
        return (1e-30 < abs(statement.detail) < 1e30 or repr(statement.detail) == "0.0") and all(
            user.op in OPS
            and OPS[user.op].triton.startswith("{0} ")
            and any(body[operand].op != "constant" for operand in user.operands)
            for user in body
            if number in user.operands
        )

    def _expression(self, statement: Statement) -> str:
        body, dtype = self.kernel.body, TYPES[statement.dtype].triton
        operands = [
            str(np.float32(body[number].detail)) if self._is_literal(number) else f"v{number}"
            for number in statement.operands
        ]
        match statement.op, statement.detail:
            case "load", access:
                return f"tl.load({', '.join(filter(None, self._address(access)))})"
            case "constant", value if repr(value) == "-0.0":  # `tl.full` would drop the sign.
                return f"extra.negate(tl.full({self.unit}, 0, {dtype}))"
            case "constant", value:
                return f"tl.full({self.unit}, {_number(value)}, {dtype})"
            case "argument", number:
                return f"tl.full({self.unit}, {self.signature.spell(number)}, {dtype})"
            case "position", index:
                counted = index.spell(self.signature.spell, counter="i{}.to(tl.int64)")
                return counted if index.terms else f"tl.full({self.unit}, {counted}, {dtype})"
            case "cast", _ if statement.dtype == torch.bfloat16:
                return f"extra.to_bfloat16({operands[0]})"
            case "cast", _ if body[statement.operands[0]].dtype == torch.bfloat16:
                return f"extra.from_bfloat16({operands[0]})"
            case "cast", _:
                return f"{operands[0]}.to({dtype})"
            case op, _ if op in FOLDS:
                identity = f"tl.full([1, 1], {_identity(statement)}, {dtype})"
                return f"extra.{op}_over(tl.where(column_mask, {operands[0]}, {identity}))"
        return OPS[statement.op].triton.format(*operands)


def _type_of(number: Expr) -> str:
    return "tl.float64" if isinstance(hint(number), float) else "tl.int64"


def _pointer(buffer: Buffer) -> str:
    """Triton mixes a kernel's parameters with names of its own, such as `options` and `debug`."""
    return f"{buffer.name}_ptr"


def _identity(fold: Statement) -> str:
    return _number(FOLDS[fold.op].identity(fold.dtype))


def _number(value: bool | int | float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


register_target(
    "triton",
    print_kernel,
    "triton",
    print_definitions,
    _RESERVED,
    devices=("cuda", "cpu"),
    check_available=check_available,
    print_prologue=print_rehearsals,
)
