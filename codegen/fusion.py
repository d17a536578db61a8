"""Merge two kernels into one, or say why not (Inductor: `can_fuse` and `FusedSchedulerNode`).

Inlining (`nests.py`) fuses a value into its only reader. Merging does the rest: values with
several readers, siblings that read the same data, and reductions with what follows them.
"""

from collections.abc import Sequence

from minidynamo.codegen.loops import Kernel, Statement
from minidynamo.codegen.nests import may_inline
from minidynamo.codegen.sizes import Index, Size, divide, hint, row_major
from minidynamo.errors import blaming
from minidynamo.settings import switches

MAX_STATEMENTS = 300
MAX_ACCESSES = 40

Counters = dict[int, Index]


def default_policy(first: Kernel, second: Kernel) -> bool | str:
    """Whether two kernels should be one: True, or else False or the reason why not.

    A policy only says what is wanted. Whether it is possible is for `merge` to find out.
    """
    accesses = first.accesses("load") + second.accesses("load")
    if len(first.body) + len(second.body) > MAX_STATEMENTS or len(set(accesses)) > MAX_ACCESSES:
        return "the kernel would be too long"
    return True


def _verdict(first: Kernel, second: Kernel) -> bool | str:
    policy = switches().fusion_policy
    if may_inline() or first.origins & second.origins:  # The parts of one op are no fusion.
        return default_policy(first, second)
    if not switches().fusion or policy is None:
        return "config.fusion is off"
    with blaming("the fusion policy", policy):
        verdict = policy(first, second)
        if not isinstance(verdict, bool | str):
            raise TypeError(f"it must return True, False or a reason, not {verdict!r}")
    return verdict


class Refused(Exception):
    """Two kernels cannot be one. The message says why."""


def merge(first: Kernel, second: Kernel) -> Kernel:
    """One kernel that does the work of both. `second` may read what `first` writes."""
    if first.device != second.device:
        raise Refused("they are on different devices")
    if (verdict := _verdict(first, second)) is not True:
        raise Refused(verdict or "the fusion policy says no")
    if second.reduced and not first.reduced:
        merged, of_second, of_first = _common_loops(second, first)
    else:
        merged, of_first, of_second = _common_loops(first, second)
    if (merged.sizes, merged.reduced) == (first.sizes, first.reduced):
        merged = first.copy()  # The usual case, and far quicker.
    else:
        first.copy_into(merged, counters=of_first)
    stored = {each.detail: each.operands[0] for each in merged.body if each.op == "store"}
    written = first.buffers("store")

    def forward(statement: Statement) -> Statement | int:
        """A load of what the same turn of the loops has stored needs no memory."""
        if statement.op != "load" or statement.detail.buffer not in written:
            return statement
        if statement.detail not in stored:
            raise Refused("elements are read on another turn of the loops than they are written")
        return stored[statement.detail]

    second.copy_into(merged, counters=of_second, rewrite=forward)
    if merged.is_split and merged.needs_second_pass:
        raise Refused("the reduction is shared among threads, and must end before it is used")
    return merged.coalesced()


def _common_loops(host: Kernel, guest: Kernel) -> tuple[Kernel, Counters, Counters]:
    """Loops that can stand for those of both kernels, and the counters of each in terms of them.

    The guest runs once for each element of the host, or once for each of its reductions.
    """
    shared = list(range(len(host.sizes)))
    if not guest.reduced and guest.elements() != host.elements():
        shared = host.parallel
    factors = _common_factors([host.sizes[axis] for axis in shared], guest.sizes)
    if factors is None:
        raise Refused(f"their loops differ: {list(host.sizes)} and {list(guest.sizes)}")
    sizes: list[Size] = []
    of_host: dict[int, list[int]] = {axis: [] for axis in range(len(host.sizes))}
    of_guest: dict[int, list[int]] = {axis: [] for axis in range(len(guest.sizes))}
    for axis in of_host:
        parts = [(size, right) for size, left, right in factors if shared[left] == axis]
        for size, guest_axis in parts or [(host.sizes[axis], -1)]:
            of_host[axis].append(len(sizes))
            of_guest.get(guest_axis, []).append(len(sizes))
            sizes.append(size)
    reduced = frozenset(new for axis in host.reduced for new in of_host[axis])
    if guest.reduced and reduced != {new for axis in guest.reduced for new in of_guest[axis]}:
        raise Refused("they reduce along different axes")
    return (
        Kernel(tuple(sizes), reduced, host.device),
        {axis: row_major(parts, sizes) for axis, parts in of_host.items()},
        {axis: row_major(parts, sizes) for axis, parts in of_guest.items()},
    )


def _common_factors(
    left: Sequence[Size], right: Sequence[Size]
) -> list[tuple[Size, int, int]] | None:
    """Sizes that both lists can be reshaped to by splitting alone, each with the two axes that
    it is a part of. For [6, 4] and [2, 12] they are 2, 3 and 4."""
    left, right, factors = list(left), list(right), []
    while left and right:
        inner = min(left[-1], right[-1], key=hint)
        factors.append((inner, len(left) - 1, len(right) - 1))
        for sizes in (left, right):
            rest = 1 if sizes[-1] == inner else divide(sizes[-1], inner)
            if rest is None:
                return None
            sizes[-1:] = [] if rest == 1 else [rest]
    return None if left or right else factors[::-1]
