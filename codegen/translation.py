"""Give each node of an ATen graph a lazy value, or the reason why ATen has to run it.

Inductor's counterpart is `GraphLowering`.
"""

import operator
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from minidynamo.codegen.decompositions import RULES, Checked
from minidynamo.codegen.ops import TYPES, type_name
from minidynamo.codegen.sizes import hint, shape_of, size_of, strides_of
from minidynamo.codegen.values import TensorBox, Unsupported, Value, View, cast
from minidynamo.lowering.graphs import STRIDED_VIEWS, is_number, maker_of
from minidynamo.tensors.expressions import Expr
from minidynamo.tensors.operators import tensors_in

# Cutting loops compares sizes many times, at a cost that grows with their length.
_DEEPEST_SIZE = 12

Veto = Callable[[fx.Node, list[Value | None]], str | None]
"""Given an op and its decomposed results, a reason to leave it to ATen after all."""


def is_strided_view(node: fx.Node) -> bool:
    return node.op == "call_function" and maker_of(node).target in STRIDED_VIEWS


def base_of(node: Any) -> fx.Node:
    """Unlike `owner_of`, it stops at the views that ATen runs, such as `view(dtype)`."""
    while is_strided_view(node):
        node = node.args[0]
    return node


def readers_of(node: fx.Node) -> Iterator[fx.Node]:
    """The ops that read a node's elements, directly or through views."""
    pending = list(node.users)[::-1]
    while pending:
        user = pending.pop()
        if is_strided_view(user) or user.target is operator.getitem:
            pending += reversed(user.users)
        elif not is_number(user) or "on_data" in user.meta:
            yield user


def fakes_of(nodes: Any) -> list[Any]:
    return tensors_in([node.meta.get("val") for node in nodes])


class Translation:
    def __init__(
        self,
        graph: fx.Graph,
        devices: Container[str],
        left: Mapping[fx.Node, str],
        vetoes: list[Veto],
    ) -> None:
        """Kernels are made for `devices`, and not for the ops that are `left` to ATen."""
        self.values: dict[fx.Node, Value] = {}
        self.decomposed: dict[fx.Node, list[Any]] = {}
        """The results of each op that kernels will compute."""
        self.checks: dict[fx.Node, Checked] = {}
        self.unfused: dict[fx.Node, str] = {}
        self._devices, self._left, self._vetoes = devices, left, vetoes
        for node in graph.nodes:
            if node.op == "call_function" and node is maker_of(node):
                self._decompose(node)
            if isinstance(node.meta.get("val"), torch.Tensor) and node.op != "output":
                self.values[node] = self._value_of(node, node.meta["val"])

    def _value_of(self, node: Any, fake: torch.Tensor) -> Value:
        shape, strides = shape_of(fake), strides_of(fake)
        if is_strided_view(node):
            base = base_of(node)
            offset = size_of(fake.storage_offset()) - size_of(base.meta["val"].storage_offset())
            return View(shape, fake.dtype, (self.values[base],), strides, offset)
        if maker_of(node) not in self.decomposed:
            return TensorBox(shape, fake.dtype, (), strides, node)
        result = self.decomposed[maker_of(node)][0 if node is maker_of(node) else node.args[1]]
        return TensorBox(shape, fake.dtype, (result,), strides, node)

    def _decompose(self, node: fx.Node) -> None:
        if is_strided_view(node) or is_number(node) or "on_data" in node.meta:
            return
        try:
            self._check_op(node)
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._argument)
            result = RULES[node.target](node.meta["val"], *args, **kwargs)
            results = _conform(node, result.result if isinstance(result, Checked) else result)
            for veto in self._vetoes:
                if reason := veto(node, results):
                    raise Unsupported(reason)
        except Unsupported as unsupported:
            self.unfused[node] = str(unsupported)
            return
        self.decomposed[node] = results
        # ATen looks at no element of its arguments if the result has none.
        if isinstance(result, Checked) and 0 not in shape_of(fakes_of([node])[0]):
            self.checks[node] = result

    def _argument(self, node: fx.Node) -> Any:
        return self.values.get(node, node.meta.get("val"))

    def _check_op(self, node: fx.Node) -> None:
        if RULES.find(node.target) is None:
            raise Unsupported("it has no decomposition into loops")
        if node in self._left:
            raise Unsupported(self._left[node])
        fakes = fakes_of([node, *node.all_input_nodes])
        if len({fake.device for fake in fakes}) != 1:
            raise Unsupported("its tensors are on different devices")
        if fakes[0].device.type not in self._devices:
            raise Unsupported(f"the target has no kernels for {fakes[0].device.type}")
        for fake in fakes:
            if fake.dtype not in TYPES:
                raise Unsupported(f"kernels have no {type_name(fake.dtype)}")
            for size in shape_of(fake):
                if isinstance(size, Expr) and hint(size) < 2:
                    raise Unsupported("a size that is 0 or 1 now, and may broadcast, is symbolic")
                if isinstance(size, Expr) and size.depth > _DEEPEST_SIZE:
                    raise Unsupported("the formula for a size is too long to reason about")


def _conform(node: fx.Node, result: Any) -> list[Value | None]:
    """Cast each result of a rule to the dtype that ATen gives it. None is one that nobody uses."""
    if isinstance(fake := node.meta["val"], torch.Tensor):
        return [cast(result, fake.dtype)]
    if any(user.target is not operator.getitem for user in node.users):
        raise Unsupported("its results are used as one tuple")
    used = {user.args[1] for user in node.users}
    results: list[Value | None] = []
    for place, (fake, value) in enumerate(zip(node.meta["val"], result, strict=True)):
        if fake is None or place not in used:
            results.append(None)
        elif value is None and 0 not in shape_of(fake):
            raise Unsupported(f"the rule does not compute result {place}")
        else:
            results.append(cast(0 if value is None else value, fake.dtype))
    return results
