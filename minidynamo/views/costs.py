"""The bytes and floating-point operations of a kernel or a library op, counted and not measured."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import fx

from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.ops import FOLDS, OPS
from minidynamo.codegen.sizes import size_of
from minidynamo.codegen.translation import Translation
from minidynamo.codegen.values import Pointwise, Reduction
from minidynamo.lowering import graphs
from minidynamo.tensors.expressions import Expr
from minidynamo.tensors.operators import aten, map_values, name_of, tensors_in

# These read no more elements of a table than they give.
_LOOKUPS = ("embedding", "gather", "index", "index_select", "take")


class Costs:
    """At some values of the symbols. The others have the values that were traced."""

    def __init__(self, symbols: Mapping[str, Any] = {}) -> None:
        self.symbols = symbols

    def value(self, size: Any) -> Any:
        size = size_of(size) if isinstance(size, torch.SymInt) else size
        if not isinstance(size, Expr):
            return size
        values = {each.name: self.symbols.get(each.name, each.hint) for each in size.symbols()}
        return size.evaluate(values.get, lambda function, *operands: function(*operands))

    def count(self, sizes: Iterable[Any]) -> int:
        return math.prod(map(self.value, sizes))

    def of_kernel(self, kernel: Kernel) -> tuple[int, int]:
        """Each primitive on floats counts as one operation, however costly."""
        moved = flops = 0
        for each, axes in zip(kernel.body, kernel.axes, strict=True):
            turns = self.count(
                kernel.sizes if each.op in FOLDS else (kernel.sizes[a] for a in axes)
            )
            if each.op in ("load", "store"):
                moved += min(turns, self.count(each.detail.buffer.shape)) * each.dtype.itemsize
            elif each.op in OPS or each.op in FOLDS:
                flops += turns * kernel.body[each.operands[-1]].dtype.is_floating_point
        return moved, flops

    def bytes_of(self, node: fx.Node) -> int:
        op = graphs.op_behind(node)
        if op is not node.target or graphs.is_view(node) or graphs.is_number(node):
            return 0
        tensors = tensors_in([each.meta["val"] for each in (node, *node.all_input_nodes)])
        layouts = [] if "empty" in str(op) else [each.metadata.map(self.value) for each in tensors]
        most = layouts[0].numel if name_of(op) in _LOOKUPS else math.inf
        return sum(min(each.numel, each.extent(), most) * each.dtype.itemsize for each in layouts)

    def flops_of(self, node: Any, translate: Callable[[fx.Graph], Translation]) -> int:
        """By torch's formula, or else as a kernel would do the op."""
        from torch.utils.flop_counter import flop_registry  # It imports Triton.

        def shape_of(value: Any) -> Any:
            is_tensor = isinstance(value, torch.Tensor)
            return torch.Size(map(self.value, value.shape)) if is_tensor else self.value(value)

        # Torch has no formula for the CPU's attention, which takes its tensors in the same order.
        op = getattr(node.target, "overloadpacket", None)
        if "attention_for_cpu" in str(op):
            op = getattr(aten, name_of(node.target).replace("_for_cpu", ""))
        if formula := flop_registry.get(op):
            fakes = fx.node.map_arg((node.args, node.kwargs, node), lambda each: each.meta["val"])
            args, kwargs, result = map_values(shape_of, fakes)
            return formula(*args, **kwargs, out_val=result)
        pending, seen = [*translate(node.graph).decomposed.get(node, ())], set()
        while pending:
            if (value := pending.pop()) not in seen and not getattr(value, "node", None):
                seen.add(value)
                pending += value.inputs if value is not None else ()
        return sum(
            self.count((each.inputs[0] if isinstance(each, Reduction) else each).shape)
            for each in seen
            if isinstance(each, Pointwise | Reduction) and each.op != "cast"
            if each.inputs[-1].dtype.is_floating_point
        )
