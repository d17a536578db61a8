"""A reduction that several workers share runs in two stages (Inductor: split reductions).

In the first, each worker folds its part and keeps the partial result. In the second, these are
folded together, and whatever comes after the reduction is computed.
"""

from minidynamo.codegen.loops import Access, Buffer, Kernel, Statement
from minidynamo.codegen.ops import FOLDS
from minidynamo.codegen.sizes import Index, row_major


def split(kernel: Kernel) -> tuple[Kernel, Kernel, list[Buffer]]:
    """The two stages, which have the loops of the original, and the partial results.

    How far apart those of two workers lie is the target's choice: in the second stage, the first
    reduced axis counts the workers.
    """
    folds, stores = kernel.numbers_of(*FOLDS), kernel.numbers_of("store")
    shape = tuple(kernel.sizes[axis] for axis in kernel.parallel)
    partials = {
        number: Buffer(f"p{count}", shape, (), kernel.body[number].dtype, kernel.device)
        for count, number in enumerate(folds)
    }
    place = row_major(kernel.parallel, kernel.sizes)
    first, second = kernel.blank(), kernel.blank()

    early = [store for store in stores if kernel.is_per_element(store)]
    kernel.copy_into(first, kernel.needed_by(folds + early))
    for fold, partial in zip(first.numbers_of(*FOLDS), partials.values(), strict=True):
        first.add(Statement("store", partial.dtype, (fold,), Access(partial, place)))

    late = kernel.needed_by(set(stores) - set(early), known=partials.__contains__)
    remaining = iter([partials[number] for number in late if number in partials])

    def fold_partials(statement: Statement) -> Statement:
        if statement.op not in FOLDS:
            return statement
        access = Access(next(remaining), place + Index.along(min(kernel.reduced)))
        load = second.add(Statement("load", statement.dtype, (), access))
        return Statement(statement.op, statement.dtype, (load,), None, statement.origin)

    kernel.copy_into(second, late, rewrite=fold_partials)
    return first, second, list(partials.values())
