"""Arrange a kernel's statements into passes over its reduced axes, for targets that print loops.

Softmax has three: one for the maximum, one for the sum, and one that stores the result. A value
that several passes need is computed in each of them, since keeping it would take memory.
The passes that a user writes to edit a kernel are another thing.
"""

from dataclasses import dataclass

from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.ops import FOLDS


@dataclass(frozen=True)
class Pass:
    before: list[int]
    """The statements that are the same for a whole row, and can be computed by now."""

    folds: list[int]
    stores: list[int]
    """What the loop over the row is for. The last entry of a list of passes has neither."""


def passes_of(kernel: Kernel) -> list[Pass]:
    """Elements are stored only in the last loop, as they may overwrite what earlier ones read."""
    folds, all_stores = kernel.numbers_of(*FOLDS), kernel.numbers_of("store")
    stores = [number for number in all_stores if kernel.is_per_element(number)]
    count = max(
        [kernel.passes[n] for n in folds] + [kernel.passes[n] + 1 for n in stores], default=0
    )
    per_row = [
        number
        for number, statement in enumerate(kernel.body)
        if not kernel.is_per_element(number) and statement.op not in (*FOLDS, "store")
    ]
    late_stores = [number for number in all_stores if number not in stores]
    return [
        Pass(
            before=[n for n in per_row if kernel.passes[n] == done] + late_stores * (done == count),
            folds=[n for n in folds if kernel.passes[n] == done + 1],
            stores=stores * (done == count - 1),
        )
        for done in range(count + 1)
    ]


def loop_body(kernel: Kernel, passes: list[Pass], kept: frozenset[int] = frozenset()) -> list[int]:
    """The statements that the loops of some passes compute for each element, stores aside.

    Those in `kept` can be had from memory, so what they were computed from is not needed.
    """
    ends = [kernel.body[n].operands[0] for each in passes for n in each.folds + each.stores]
    needed = kernel.needed_by(ends, known=lambda n: n in kept or not kernel.is_per_element(n))
    return [number for number in needed if kernel.is_per_element(number)]
