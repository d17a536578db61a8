"""Print a long reduction as two tile functions, with a row of running totals for each thread.

The first folds each tile into its thread's row. The second folds the rows, and computes the rest.
"""

import torch

from minidynamo.codegen.loops import Access, Buffer, Kernel, Statement
from minidynamo.codegen.native.splitting import split
from minidynamo.codegen.ops import FOLDS, OPS, TYPES
from minidynamo.codegen.source import Writer, tuple_of
from minidynamo.codegen.targets import Signature
from minidynamo.codegen.targets.numpy_target import STAGED_TILES, Tile, kind_of, total_of

Total = tuple[str, torch.dtype]


def in_stages(kernel: Kernel, signature: Signature) -> list[Tile]:
    first, second, partials = split(kernel)
    folds = [kernel.body[number] for number in kernel.numbers_of(*FOLDS)]
    totals = dict(zip(partials, map(total_of, folds), strict=True))
    folding = _FirstStage("tile", first, signature, totals)
    return [folding, _SecondStage("finish", second, signature, totals)]


class _Stage(Tile):
    def __init__(
        self, stage: str, kernel: Kernel, signature: Signature, totals: dict[Buffer, Total]
    ) -> None:
        super().__init__(stage, kernel, signature)
        self.totals = totals

    def _add_array(self, access: Access) -> None:
        if access.buffer not in self.totals:
            return super()._add_array(access)
        steps, parallel = ["0"] * len(self.sizes), self.kernel.parallel
        for place, axis in enumerate(parallel, 1):
            steps[axis] = " * ".join(self.sizes[inner] for inner in parallel[place:]) or "1"
        self.arrays[access] = name = access.buffer.name
        self.kinds[name] = kind_of(self.totals[access.buffer][1], access.index.axes)
        if self.whole:  # The second stage walks over the rows of all threads.
            steps[self.whole[0]] = f"{name}.shape[1]"
        own_row = "" if self.whole else f", 0, {name}.shape[1]"
        self.layouts[name] = f"({name}, {tuple_of(steps)}{own_row})"

    def _has_gaps(self, access: Access) -> bool:
        return access.buffer not in self.totals and super()._has_gaps(access)


class _FirstStage(_Stage):
    def print_definition(self, write: Writer) -> None:
        self.whole = []
        super().print_definition(write)

    def print_call(self, write: Writer, start: str = "errors = ") -> None:
        shape = tuple_of(self.sizes[axis] for axis in self.kernel.parallel)
        for partial, (identity, dtype) in self.totals.items():
            write(f"{partial.name} = partials(threads, {shape}, {identity}, {TYPES[dtype].numpy})")
        super().print_call(write, start)

    def _fold(self, fold: Statement, terms: str, out: str) -> None:
        self.body(f"fold({OPS[FOLDS[fold.op].combine].numpy}, {terms}, out={out})", fold.origin)


class _SecondStage(_Stage):
    def print_call(self, write: Writer, start: str = "return errors | ") -> None:
        for axis in self.whole:
            self.sizes[axis] = "threads" if axis == self.whole[0] else "1"
        super().print_call(write, start)

    def _missing_axes(self, statement: Statement) -> range | None:
        return None if statement.op in FOLDS else super()._missing_axes(statement)


STAGED_TILES["numpy"] = in_stages
