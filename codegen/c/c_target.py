"""Print a kernel as a C function: plain loops, with OpenMP pragmas for threads and vectors.

The innermost loop always walks the innermost axis, so that the compiler can vectorize it. If
that axis is parallel and others are reduced, as in a sum over dim 0, a block of its *lanes* is
reduced at once, each in an element of a small array. Inductor's counterpart is `codegen/cpp.py`,
which writes the vector instructions itself.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from minidynamo.codegen.c.c_library import find_compiler
from minidynamo.codegen.c.c_prelude import header_for
from minidynamo.codegen.loops import Access, Buffer, Kernel
from minidynamo.codegen.native.passes import Pass, loop_body, passes_of
from minidynamo.codegen.native.splitting import split
from minidynamo.codegen.ops import FOLDS, HALVES, OPS, TYPES, type_name
from minidynamo.codegen.sizes import divide, hint
from minidynamo.codegen.source import Writer
from minidynamo.codegen.targets import Signature, register_target
from minidynamo.tensors.expressions import Expr

GRAIN = 2**15
"""The number of cheap elements from which it pays to wake other threads."""

SPREAD, STRETCH = 32, 4096
"""Each step of a total has to wait for the last. So a long row is folded into `SPREAD` subtotals,
which join the total after each `STRETCH`. That is short enough for a sum in float32."""

_RESERVED = {
    *"""library Library threads chunk start stretch failed malloc free fabs fabsf llabs inline_expf
    inline_tanhf asm auto case char const default do double enum extern goto inline linux long
    register restrict short signed sizeof static struct switch typedef typeof union unix unsigned
    void volatile true false within_one_f4 within_one_f8""".split(),
    *(f"{name}{suffix}" for name, op in OPS.items() if op.floats_only for suffix in ("", "f")),
}


def print_definitions(kernels: Sequence[tuple[Kernel, Signature, str]]) -> str:
    functions = "\n".join(source for _, _, source in kernels)
    source = f"{header_for(functions)}\n\n{functions}"
    quoted = source.replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
    write = Writer()
    write("from minidynamo.codegen.c.c_library import Library\n")
    write(f'library = Library("""\\\n{quoted}""")')
    for _, signature, _ in kernels:
        numbers = ", ".join(f'"{_number_type(number)}"' for number in signature.numbers)
        arguments = [f'"{signature.name}"', f"tensors={len(signature.buffers)}"]
        arguments += [f"numbers=[{numbers}]"] * bool(numbers)
        write.listing(f"{signature.name} = library.kernel(", arguments, ")")
    return str(write)


def print_kernel(kernel: Kernel, signature: Signature) -> str:
    written, write = kernel.buffers("store"), Writer(comment="//")
    parameters = [
        f"{'const ' * (buffer not in written)}{_memory_type(buffer)} *restrict {buffer.name}"
        for buffer in signature.buffers
    ]
    parameters += [f"{_number_type(number)} {name}" for number, name in signature.numbers.items()]
    write.listing(f"int {signature.name}(", [*parameters, "int threads"], ") {")
    with write.indented():
        if kernel.is_split:
            _print_stages(kernel, signature, write)
        else:
            _Loops(kernel, signature, write).print()
        if not any("(threads)" in line for line in write.lines):
            write("(void)threads;")
        write("return 0;")
    write("}")
    return str(write)


def _print_stages(kernel: Kernel, signature: Signature, write: Writer) -> None:
    first, second, partials = split(kernel)
    count = " * ".join(["threads", *(signature.spell(kernel.sizes[a]) for a in kernel.parallel)])
    names = [partial.name for partial in partials]
    for partial in partials:
        ctype = _memory_type(partial)
        write(f"{ctype} *{partial.name} = malloc(sizeof({ctype}) * {count} + 1);")
    with write.block(f"if ({' && '.join(names)}) {{", "}"):
        write("// Each thread reduces one chunk.")
        _Loops(first, signature, write, partials).print()
        write("// The results of the chunks are put together.")
        with write.block("{", "}"):
            _Loops(second, signature, write, partials).print()
    write(f"const bool failed = !({' && '.join(names)});")
    for name in names:
        write(f"free({name});")
    write("if (failed) return 1;")


def _number_type(number: Expr) -> str:
    return "double" if isinstance(hint(number), float) else "int64_t"


def _memory_type(buffer: Buffer) -> str:
    return "uint8_t" if buffer.dtype == torch.bool else TYPES[buffer.dtype].c


def _literal(value: bool | int | float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return str(value).lower()
    if not math.isfinite(value):
        text = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    elif dtype.is_floating_point:
        text = f"{np.float32(value)!s}f" if dtype == torch.float32 else repr(float(value))
    else:
        text = "INT64_MIN" if value == -(2**63) else str(value)
    return f"({text})" if text.startswith("-") else text


def _counting(counter: str, first: str, end: str, step: int = 1) -> str:
    advance = "++" if step == 1 else f" += {step}"
    return f"for (int64_t {counter} = {first}; {counter} < {end}; {counter}{advance}) {{"


def _axis_across(kernel: Kernel) -> int | None:
    """The axis along which a transposed operand lies in memory. Walking a narrow block of lanes
    down that axis uses each line of the cache in full."""
    for index in () if kernel.reduced else kernel.indices():
        if abs(hint(index.step(len(kernel.sizes) - 1))) >= 16:
            return next((axis for axis, step in index.terms if step == 1), None)
    return None


class _Loops:
    """One nest of loops: a whole kernel, or one stage of a split reduction."""

    def __init__(
        self, kernel: Kernel, signature: Signature, write: Writer, partials: Sequence[Buffer] = ()
    ) -> None:
        self.kernel, self.signature, self.write, self.partials = kernel, signature, write, partials
        self.makes_partials = any(buffer in partials for buffer in kernel.buffers("store"))
        inner = len(kernel.sizes) - 1
        self.lane = inner if inner in kernel.parallel else None
        """The innermost axis, if it is parallel."""
        self.width = (1024 if partials else 128) if kernel.reduced else 2**14
        self.across = _axis_across(kernel)
        self.width = self.width if self.across is None else 32
        is_long = inner in kernel.reduced and hint(kernel.sizes[inner]) >= 8 * SPREAD
        self.is_spread = is_long and (self.makes_partials or not partials)
        self.is_even = self.is_spread and divide(kernel.sizes[inner], SPREAD) is not None
        self._arrays: set[int] = set()
        """The statements that have a value for each lane of the block."""

    def print(self) -> None:
        kernel = self.kernel
        if kernel.reduced:
            with self._outer_loops(self._parallel_loops(in_blocks=self.lane is not None)):
                self._print_passes(passes_of(kernel))
        elif len(kernel.sizes) < 2:
            with self._outer_loops([self._loop(axis) for axis in kernel.parallel], " simd"):
                self._print_statements(passes_of(kernel)[0].before)
        else:
            in_blocks = hint(kernel.sizes[-1]) > 2 * self.width
            numbers = passes_of(kernel)[0].before
            with self._outer_loops(self._parallel_loops(in_blocks)):
                self._print_statements([n for n in numbers if self.lane not in kernel.axes[n]])
                with self._lane_loop(in_blocks):
                    self._print_statements([n for n in numbers if self.lane in kernel.axes[n]])

    # Loops

    def _size(self, axis: int) -> str:
        return self.signature.spell(self.kernel.sizes[axis])

    def _loop(self, axis: int) -> str:
        return _counting(f"i{axis}", "0", self._size(axis))

    def _parallel_loops(self, in_blocks: bool) -> list[str]:
        loops = [_counting("chunk", "0", "threads")] * self.makes_partials
        loops += [self._loop(axis) for axis in self.kernel.parallel if axis != self.lane]
        if in_blocks and self.lane is not None:
            loop = _counting("start", "0", self._size(self.lane), self.width)
            loops.insert(len(loops) if self.across is None else self.across, loop)
        return loops

    @contextlib.contextmanager
    def _nested(self, loops: list[str], innermost_pragma: str = "") -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for place, loop in enumerate(loops, 1):
                if innermost_pragma and place == len(loops):
                    self.write(innermost_pragma)
                stack.enter_context(self.write.block(loop, "}"))
            yield

    @contextlib.contextmanager
    def _outer_loops(self, loops: list[str], simd: str = "") -> Iterator[None]:
        kernel = self.kernel
        axes = kernel.parallel if self.partials and not self.makes_partials else None
        sizes = kernel.sizes if axes is None else [kernel.sizes[axis] for axis in axes]
        costs = [OPS[each.op].aten_cost for each in kernel.body if each.op in OPS]
        least = int(GRAIN / (1 + 4 * sum(costs)))
        is_static = not any(isinstance(size, Expr) for size in sizes)
        if loops and (not is_static or kernel.elements(axes) >= least):
            pragma = f"#pragma omp parallel for{simd} num_threads(threads)"
            pragma += f" collapse({len(loops)})" * (len(loops) > 1)
            count = " * ".join(map(self.signature.spell, sizes))
            self.write(pragma + f" if (parallel: {count} >= {least})" * (not is_static))
        elif loops and simd:
            self.write("#pragma omp simd")
        with self._nested(loops):
            yield

    def _lane_loop(self, in_blocks: bool = True) -> contextlib.AbstractContextManager[None]:
        if self.lane is None:
            return contextlib.nullcontext()
        end = f"MINIMUM(start + {self.width}, {self._size(self.lane)})"
        loop = _counting(f"i{self.lane}", "start", end) if in_blocks else self._loop(self.lane)
        return self._nested([loop], "#pragma omp simd")

    def _reduced_bounds(self) -> dict[str, tuple[str, str]]:
        """The counter of each loop of a reduction, with its first value and its end."""
        kernel = self.kernel
        if self.partials and not self.makes_partials:
            return {"chunk": ("0", "threads")}
        bounds = {f"i{axis}": ("0", self._size(axis)) for axis in sorted(kernel.reduced)}
        if self.makes_partials:
            axis = max(sorted(kernel.reduced), key=lambda axis: min(hint(kernel.sizes[axis]), 64))
            size = f"(int64_t){self._size(axis)}"
            whole = f" / {SPREAD} * {SPREAD}" * (self.is_even and axis == len(kernel.sizes) - 1)
            first, end = (f"{size} * {at} / threads{whole}" for at in ("chunk", "(chunk + 1)"))
            bounds[f"i{axis}"] = first, end
        return bounds

    @contextlib.contextmanager
    def _reduced_loops(self, folds: list[int]) -> Iterator[Callable[[int], str]]:
        """Declare the totals and open the loops. It gives where each fold's terms are to go."""
        bounds, write = self._reduced_bounds(), self.write
        pragma = " ".join(["#pragma omp simd", *map(self._start_fold, folds)])
        loops = [_counting(counter, *each) for counter, each in bounds.items()]
        if not (self.is_spread and folds):
            with self._nested(loops, pragma * (self.lane is None)), self._lane_loop():
                yield self._total
            return
        counter, (first, end) = bounds.popitem()
        loops.pop()
        if not (end.isdigit() and int(end) <= STRETCH):
            loops.append(_counting("stretch", first, end, STRETCH))
            first, end = "stretch", f"MINIMUM(stretch + {STRETCH}, {end})"
        stop = f"start + {SPREAD}" if self.is_even else f"MINIMUM(start + {SPREAD}, {end})"
        inner = [_counting("start", first, end, SPREAD), _counting(counter, "start", stop)]
        each_subtotal = _counting("start", "0", str(SPREAD))
        with self._nested(loops):
            for number in folds:
                fold = self.kernel.body[number]
                identity = _literal(FOLDS[fold.op].identity(fold.dtype), fold.dtype)
                write(f"{TYPES[fold.dtype].c} v{number}_parts[{SPREAD}];")
                write(f"{each_subtotal} v{number}_parts[start] = {identity}; }}")
            with self._nested(inner, "#pragma omp simd"):
                yield lambda number: f"v{number}_parts[{counter} - start]"
            with self._nested([each_subtotal], pragma):
                for number in folds:
                    self._fold_in(number, self._total(number), f"v{number}_parts[start]")

    # Passes

    def _print_passes(self, passes: list[Pass]) -> None:
        parked: dict[int, Access] = {}
        finished: list[int] = []
        for place, current in enumerate(passes):
            self._print_per_row(finished + current.before)
            if current.folds or current.stores:
                self._print_loop(current, passes[place + 1 :], parked)
            finished = current.folds

    def _print_per_row(self, numbers: list[int]) -> None:
        kernel = self.kernel
        self._print_statements([n for n in numbers if self.lane not in kernel.axes[n]])
        numbers = [number for number in numbers if self.lane in kernel.axes[number]]
        for number in numbers:
            if kernel.body[number].op != "store":
                self.write(f"{TYPES[kernel.body[number].dtype].c} v{number}[{self.width}];")
                self._arrays.add(number)
        if numbers:
            with self._lane_loop():
                self._print_statements(numbers)

    def _print_loop(self, current: Pass, later: list[Pass], parked: dict[int, Access]) -> None:
        kernel, write = self.kernel, self.write
        with self._reduced_loops(current.folds) as total_of:
            numbers = loop_body(kernel, [current], frozenset(parked))
            for number in numbers:
                write.note(kernel.body[number].origin)
                self._define(number, self._element(parked[number]) if number in parked else None)
            for number in current.folds:
                self._fold_in(number, total_of(number), self._name(*kernel.body[number].operands))
            for number in self._park(numbers, later, parked):
                write(f"{self._element(parked[number])} = v{number};  // Kept for the next pass.")
            self._print_statements(current.stores)

    def _fold_in(self, fold: int, total: str, term: str) -> None:
        combine = OPS[FOLDS[self.kernel.body[fold].op].combine]
        self.write(f"{total} = {combine.c.format(total, term)};", self.kernel.body[fold].origin)

    def _park(self, numbers: list[int], later: list[Pass], parked: dict[int, Access]) -> list[int]:
        """Choose costly values to keep for later passes, in results that are not yet written."""
        kernel, chosen = self.kernel, []
        places = [kernel.body[store].detail for each in later for store in each.stores]
        for number in reversed(numbers):
            statement = kernel.body[number]
            if number in parked or statement.op not in OPS or not OPS[statement.op].is_costly:
                continue
            needed = loop_body(kernel, later, frozenset([number, *parked]))
            taken = [parked.get(other, kernel.body[other].detail) for other in needed]
            free = [p for p in places if p.buffer.dtype == statement.dtype and p not in taken]
            if number in needed and free:
                for other in [other for other in parked if parked[other] == free[0]]:
                    del parked[other]
                parked[number] = free[0]
                chosen.append(number)
        return chosen

    def _total(self, fold: int) -> str:
        return f"v{fold}_total" + (f"[i{self.lane} - start]" if self.lane is not None else "")

    def _start_fold(self, number: int) -> str:
        """Declare a running total, and return the clause that lets it be vectorized."""
        statement = self.kernel.body[number]
        fold = FOLDS[statement.op]
        dtype = statement.dtype
        length = math.prod(self.kernel.sizes[axis] for axis in self.kernel.reduced)
        is_short = isinstance(length, int) and length <= (STRETCH if self.is_spread else 64)
        if (statement.op, dtype) == ("sum", torch.float32) and not is_short:
            dtype = torch.float64  # In float32, a long sum would lose the low digits of each term.
        identity = _literal(fold.identity(dtype), dtype)
        if self.lane is None:
            self.write(f"{TYPES[dtype].c} v{number}_total = {identity};")
        else:
            self.write(f"{TYPES[dtype].c} v{number}_total[{self.width}];")
            with self._lane_loop():
                self.write(f"{self._total(number)} = {identity};")
        operator = {"add": "+", "mul": "*"}.get(fold.combine, fold.combine)
        return f"reduction({operator}: v{number}_total)"

    # Statements

    def _print_statements(self, numbers: list[int]) -> None:
        for number in numbers:
            statement = self.kernel.body[number]
            if statement.op == "store":
                value = self._name(*statement.operands)
                self.write(f"{self._element(statement.detail)} = {value};", statement.origin)
            elif statement.op != "constant":
                self.write.note(statement.origin if statement.operands else None)
                self._define(number)

    def _define(self, number: int, value: str | None = None) -> None:
        statement, value = self.kernel.body[number], value or self._expression(number)
        declaration = "" if number in self._arrays else f"const {TYPES[statement.dtype].c} "
        self.write(f"{declaration}{self._name(number)} = {value};", statement.origin)

    def _name(self, number: int) -> str:
        statement = self.kernel.body[number]
        if statement.op == "constant":
            return _literal(statement.detail, statement.dtype)
        return f"v{number}[i{self.lane} - start]" if number in self._arrays else f"v{number}"

    def _element(self, access: Access) -> str:
        if access.buffer not in self.partials:
            return f"{access.buffer.name}[{access.index.spell(self.signature.spell)}]"
        index = "chunk"
        for axis in self.kernel.parallel:
            index = f"{index if index == 'chunk' else f'({index})'} * {self._size(axis)} + i{axis}"
        return f"{access.buffer.name}[{index}]"

    def _expression(self, number: int) -> str:
        statement = self.kernel.body[number]
        operands = [self._name(operand) for operand in statement.operands]
        types = [self.kernel.body[operand].dtype for operand in statement.operands]
        match statement.op:
            case "load":
                return self._element(statement.detail)
            case "argument":
                return self.signature.spell(statement.detail)
            case "position":
                return statement.detail.spell(self.signature.spell)
            case "cast" if statement.dtype in HALVES:
                return f"to_{type_name(statement.dtype)}({operands[0]})"
            case "cast" if types[0] in HALVES:
                return f"from_{type_name(types[0])}({operands[0]})"
            case "cast":
                return f"({TYPES[statement.dtype].c}){operands[0]}"
            case op if op in FOLDS:
                return self._total(number)
        if all(self.kernel.body[operand].op == "constant" for operand in statement.operands):
            operands[0] = f"({TYPES[types[0]].c}){operands[0]}"  # A bare literal has 32 bits.
        return OPS[statement.op].c.format(*operands, f="f" * (types[-1] == torch.float32))


register_target("c", print_kernel, "c", print_definitions, _RESERVED, check_available=find_compiler)
