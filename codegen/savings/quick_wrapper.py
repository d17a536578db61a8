"""Print a wrapper that puts results in old memory, and calls ATen as cheaply as it can."""

from typing import Any

import torch
from torch import fx

from minidynamo.codegen.compiler import WRAPPERS
from minidynamo.codegen.decompositions import RULES
from minidynamo.codegen.loops import Buffer
from minidynamo.codegen.savings import products
from minidynamo.codegen.savings.aten_calls import (
    ARITHMETIC,
    ELEMENTWISE,
    FIRST_RESULT,
    IN_PLACE,
    METHODS,
    PRODUCTS,
    TAKE_OUT,
    binding_of,
)
from minidynamo.codegen.savings.memory import MemoryPlanner
from minidynamo.codegen.sizes import contiguous_strides, shape_of, strides_of
from minidynamo.codegen.support.buffers import HUGE
from minidynamo.codegen.translation import is_strided_view
from minidynamo.codegen.wrapper import WrapperCodegen
from minidynamo.lowering.graphs import is_number, maker_of
from minidynamo.tensors.operators import aten, name_of
from minidynamo.tensors.torch_private import NN_FUNCTIONS


def _transposed(product: Any) -> fx.Node | None:
    """The `weight` of `x @ weight.t() + bias`, which `linear` does in one call."""
    *bias, _, matrix = product.args
    has_plain_bias = all(each.meta["val"].ndim == 1 for each in bias)
    if matrix.target is not aten.t.default or not has_plain_bias or product.kwargs:
        return None
    return None if is_strided_view(matrix.args[0]) else matrix.args[0]


def _is_contiguous(fake: torch.Tensor) -> bool:
    return strides_of(fake) == contiguous_strides(shape_of(fake))


def _chooses_memory(node: fx.Node, result: Buffer) -> bool:
    """Whether we tell ATen where to put a result: in old memory, or in huge pages."""
    is_huge = result.device.type == "cpu" and result.elements * result.dtype.itemsize >= HUGE
    return result.home is not None or (is_huge and node.target in TAKE_OUT)


class QuickWrapperCodegen(WrapperCodegen):
    def __init__(self, *args: Any) -> None:
        """It plans memory at once, since that changes the kernels."""
        super().__init__(*args)
        self.scheduler.steps = MemoryPlanner(self.scheduler).choose_homes()
        self._numbers: dict[str, str] = {}
        """The name of each number that is made into a tensor once and for all."""
        self._certain: set[Buffer | None] = set()
        """The buffers that are sure to have the strides that were predicted, with no check."""
        if not self.is_backward:  # Guards cover them.
            self._certain.update(map(self.scheduler.buffer_of, self.inputs))

    def print_function(self, targets: Any) -> str:
        function = super().print_function(targets)
        definitions = "".join(f"{name} = {source}\n" for source, name in self._numbers.items())
        return f"{definitions}\n\n{function}" if definitions else function

    def memory_for(self, buffer: Buffer) -> str:
        if (home := buffer.home) is None:
            return super().memory_for(buffer)
        if (home.shape, home.strides) == (buffer.shape, buffer.strides):
            return home.name
        # A temporary changes its own shape, so that no result turns into a view.
        method = "as_strided" if buffer.updates_input else "as_strided_"
        layout = f"{self.spell(buffer.shape)}, {self.spell(buffer.strides)}"
        return f"Tensor.{method}({home.name}, {layout})"

    def is_as_predicted(self, node: fx.Node, result: Buffer) -> bool:
        if _chooses_memory(node, result) or self._is_plain(node):
            self._certain.add(result)
        return result in self._certain

    def _is_plain(self, node: fx.Node) -> bool:
        """Whether a result is contiguous beyond doubt: it is a product, or all that an ordinary
        op was given is contiguous."""
        op = maker_of(node)
        if not _is_contiguous(node.meta["val"]):
            return False
        tensors = [each for each in op.all_input_nodes if not is_number(each)]
        is_ordinary = op.target in RULES
        return op.target in PRODUCTS or (is_ordinary and all(map(self._arrives_plain, tensors)))

    def _arrives_plain(self, node: fx.Node) -> bool:
        buffer = self.scheduler.buffer_of(node)
        is_known = buffer in self._certain or buffer in self.allocated or buffer in self.strict
        return buffer is not None and is_known and _is_contiguous(node.meta["val"])

    def is_restrided(self, node: fx.Node) -> bool:
        """Not a view that is one quick call."""
        if not is_strided_view(node):
            return False
        return node.target not in METHODS or is_strided_view(node.all_input_nodes[0])

    def spell_overload(self, node: Any, arguments: list[str], result: Buffer | None) -> str:
        op = node.target
        if op in FIRST_RESULT and all(user.args[1:] == (0,) for user in node.users):
            return f"({FIRST_RESULT[op]}({', '.join(arguments)}),)"
        if op in ARITHMETIC and result is not None:
            arguments[1] = self._as_tensor(node, result) or arguments[1]
        if result is not None and _chooses_memory(node, result):
            memory, method = self.memory_for(result), f"{name_of(op)}_"
            is_update = op in ELEMENTWISE and memory == arguments[0]
            if op in IN_PLACE or (is_update and hasattr(torch.Tensor, method)):
                return f"Tensor.{method}({', '.join([memory, *arguments[1:]])})"
            arguments.append(f"out={memory}")
        elif products.has_few_rows(node):
            *bias, x, matrix = arguments
            return self._call(products.multiply_few_rows, x, matrix, *bias)
        elif products.is_product_of_pixels(node):
            return self._call(products.multiply_pixels, *arguments)
        elif op in (aten.addmm.default, aten.mm.default) and (weight := _transposed(node)):
            *bias, x, _ = arguments
            return f"{NN_FUNCTIONS}.linear({', '.join([x, self.spell(weight), *bias])})"
        if op in METHODS and node.args and isinstance(node.args[0], fx.Node):
            if len(arguments) == 2 and arguments[1].startswith("[") and arguments[1] != "[]":
                arguments[1] = arguments[1][1:-1]  # Loose sizes are parsed faster.
            return f"Tensor.{name_of(op)}({', '.join(arguments)})"
        if function := binding_of(op):
            return f"{function}({', '.join(arguments)})"
        return super().spell_overload(node, arguments, result)

    def _call(self, function: Any, *arguments: str) -> str:
        known = (name for name, value in self.constants.items() if value is function)
        name = next(known, None) or self._constant(function, function.__name__)
        return f"{name}({', '.join(arguments)})"

    def _as_tensor(self, node: Any, result: Buffer) -> str | None:
        """The name of a tensor that can stand for the number in `x + 1` or `x * 0.5`."""
        x, number = node.args[:2]
        if not (
            type(number) in (int, float)
            and abs(number) < 2**53
            and isinstance(x, fx.Node)
            and getattr(x.meta["val"], "dtype", None) == result.dtype
            and result.dtype in (torch.float32, torch.float64)
            and result.device.type == "cpu"
        ):
            return None
        source = f'torch.tensor({number!r}, dtype={result.dtype}, device="cpu")'
        if source not in self._numbers:
            self._numbers[source] = self.names.fresh("number")
        return self._numbers[source]


WRAPPERS["quick"] = QuickWrapperCodegen
