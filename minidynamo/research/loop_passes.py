"""Run the user's passes on kernels, after fusion and before memory is planned."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from minidynamo.codegen.compiler import AROUND_GENERATION
from minidynamo.codegen.loops import Kernel, Statement
from minidynamo.codegen.ops import FOLDS, OPS
from minidynamo.codegen.scheduler import GraphScheduler
from minidynamo.errors import blaming
from minidynamo.plugins import NAMES

OTHER_OPS = ("load", "store", "constant", "argument", "position", "cast")


def rewrite(kernel: Kernel, rule: Callable[[Statement, Kernel], Statement | int | None]) -> Kernel:
    """A new kernel, with each statement replaced by `rule(statement, new)`.

    The operands of `statement` are numbers in `new.body`, and the rule may `new.add()` more. It
    returns a statement, or the number of one that has the same value, or None for no change.
    """
    new = kernel.blank()

    def replaced(statement: Statement) -> Statement | int:
        result = rule(statement, new)
        return statement if result is None else result

    return kernel.copy_into(new, rewrite=replaced)


@contextlib.contextmanager
def _edit_schedule(module: GraphModule, scheduler: GraphScheduler) -> Iterator[None]:
    """The passes come with the graph, which must not keep them alive afterwards."""
    if edit := module.meta.pop("edit_kernel", None):
        scheduler.steps = [edit(x) if isinstance(x, Kernel) else x for x in scheduler.steps]
    yield


AROUND_GENERATION["loop passes"] = _edit_schedule
NAMES["rewrite"] = rewrite


def run_passes(kernel: Kernel, passes: Sequence[Callable[[Kernel], Any]]) -> Kernel:
    for each in passes:
        with blaming("the loops pass", each):
            result = each(edited := kernel.copy())
            if not isinstance(result, Kernel | None):
                raise TypeError(f"it must return a Kernel or None, not {type(result).__name__}")
            kernel = _checked(kernel, result or edited)
    return kernel


def _checked(before: Kernel, after: Kernel) -> Kernel:
    """The kernel without its dead statements, if the steps around it can still rely on it."""
    for number, statement in enumerate(after.body):
        if statement.op not in (*OPS, *FOLDS, *OTHER_OPS):
            raise ValueError(f"v{number} has the unknown op {statement.op!r}")
        if not all(0 <= operand < number for operand in statement.operands):
            raise ValueError(f"the operands of v{number} must be earlier statements")
        if statement.op in OPS and _arity(statement.op) not in (0, len(statement.operands)):
            raise ValueError(f"v{number}: {statement.op} takes {_arity(statement.op)} operands")
    if set(after.buffers("store")) != set(before.buffers("store")):
        raise ValueError("the kernel must store to the same buffers")
    if not set(after.buffers("load")) <= set(before.buffers("load")):
        raise ValueError("the kernel may load only from the buffers that it loaded from")
    after.origins |= before.origins
    origin = None
    for number in reversed(range(len(after.body))):  # A new statement belongs to the next op.
        origin = after.body[number].origin or origin
        after.body[number] = replace(after.body[number], origin=origin)
    return after.keeping_stores(lambda _: True)


def _arity(op: str) -> int:
    """Zero if only NumPy's spelling is known, which does not show it."""
    return sum(f"{{{place}}}" in OPS[op].c + OPS[op].triton for place in range(9))
