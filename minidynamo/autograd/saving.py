"""The user's say in what is saved: `config.save_policy` and `config.memory_budget`.

Both put a price on running an op again, in bytes, which the minimum cut weighs against saving. For
a budget, all prices are lowered together until what is saved fits (Lagrangian relaxation).
"""

import math
from collections.abc import Callable, Collection
from typing import Any

from torch.fx import Node

from minidynamo.autograd.partition import is_drawn
from minidynamo.errors import ExtensionError, blaming
from minidynamo.lowering import graphs
from minidynamo.settings import switches
from minidynamo.tensors import hint_of
from minidynamo.tensors.operators import name_of, tensors_in, values_in

Prices = dict[Node, float]
_VERDICTS = {"save": math.inf, "recompute": -1}


def choose(forward: Collection[Node], cut: Callable[[Prices], list[Node]]) -> list[Node]:
    """What to save. `cut` gives the best choice at some prices."""
    policy, budget = switches().save_policy, switches().memory_budget
    prices: Prices = {node: math.inf for node in forward if node.meta.get("must_save")}
    ops = [node for node in forward if _may_run_twice(node) and node not in prices]
    if policy:
        prices |= {node: price for node in ops if (price := _ask(policy, node))}
    saved = cut(prices)
    if budget is not None and hint_of(_bytes_of(saved)) > budget:
        saved = _within(budget, ops, lambda others: cut(others | prices))
    if budget is not None and _bytes_of(saved) > budget:  # With symbolic sizes, this is a guard.
        raise ExtensionError(
            f"config.memory_budget is {budget} bytes, but the least that this graph can save is "
            f"{hint_of(_bytes_of(saved))}"
        )
    return saved


def _ask(policy: Callable[[Node], Any], node: Node) -> float | None:
    with blaming("the save policy", policy):
        if (verdict := policy(node)) not in (*_VERDICTS, None):
            raise TypeError(f'it must return "save", "recompute" or None, not {verdict!r}')
    return _VERDICTS.get(verdict)


def _within(budget: int, ops: list[Node], cut: Callable[[Prices], list[Node]]) -> list[Node]:
    """The least work that fits, or else the fewest bytes."""
    # Like layers must not all give way at one price, so each op costs a little more than the last.
    work = {node: _work_of(node) * (1 + place / len(ops)) for place, node in enumerate(ops)}
    saved = cut(dict.fromkeys(ops, 0))
    low, high = -16.0, 8.0  # The logarithm of what a unit of work is worth.
    for _ in range(12):
        middle = (low + high) / 2
        tried = cut({node: int(each * 2**middle) for node, each in work.items()})
        if hint_of(_bytes_of(tried)) <= budget:
            low, saved = middle, tried
        else:
            high = middle
    return saved


def _may_run_twice(node: Node) -> bool:
    is_op = graphs.op_behind(node) is node.target and "on_data" not in node.meta
    return is_op and not (
        is_drawn(node) or graphs.effects_at(node).written or "read_late" in node.meta
    )


def _bytes_of(saved: list[Node]) -> int:
    tensors = (graphs.metadata_of(node) for node in saved if node.op != "placeholder")
    return sum(each.numel * each.dtype.itemsize for each in tensors)


def _work_of(node: Node) -> float:
    """About its time, in units of writing one byte."""
    name, products = name_of(node.target), 0
    shapes = [graphs.metadata_of(x).size for x in values_in(node.args) if graphs.is_tensor(x)]
    if name.endswith("mm"):
        products = shapes[-1][-2]
    elif name == "convolution":
        products = math.prod(shapes[1][1:])
    elif "attention" in name:
        products = 2 * shapes[1][-2]
    written = sum(each.numel() * each.itemsize for each in tensors_in(node.meta["val"]))
    return hint_of(written) * (1 + hint_of(products) / 16)
