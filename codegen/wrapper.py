"""Print the Python function that allocates buffers and calls the kernels and ATen in order.

Inductor's counterpart is `PythonWrapperCodegen`.
"""

import itertools
import keyword
import math
import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from minidynamo.codegen.aten_calls import (
    ARITHMETIC,
    ELEMENTWISE,
    FIRST_RESULT,
    IN_PLACE,
    METHODS,
    PRODUCTS,
    TAKE_OUT,
    spell_call,
)
from minidynamo.codegen.decompositions import RULES
from minidynamo.codegen.loops import Buffer, Kernel
from minidynamo.codegen.memory import MemoryPlan
from minidynamo.codegen.scheduler import ExternCall, SchedulerNode
from minidynamo.codegen.signature import Signature
from minidynamo.codegen.sizes import Symbolic, contiguous_strides, shape_of, size_of, strides_of
from minidynamo.codegen.source import Writer, tuple_of
from minidynamo.codegen.support.buffers import HUGE
from minidynamo.codegen.translation import base_of, is_view, op_of
from minidynamo.lowering.graphs import is_number
from minidynamo.tensors.expressions import Symbol
from minidynamo.tensors.operators import name_of


def symbol_sources(graph: fx.Graph) -> Iterator[tuple[str, fx.Node, str]]:
    """Each symbol's name, the input that it can be read from, and what to append to read it."""
    for node in graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        places: dict[str, Any] = {"": value} if is_number(node) else {}
        if isinstance(value, torch.Tensor):
            places = {f".size({dim})": size for dim, size in enumerate(value.shape)}
            places |= {f".stride({dim})": stride for dim, stride in enumerate(value.stride())}
        for reading, number in places.items():
            size = size_of(number)
            if isinstance(size, Symbolic) and isinstance(size.expr, Symbol):
                yield size.expr.name, node, reading


def _is_restrided(node: fx.Node) -> bool:
    """Whether a view is spelled by its strides, because it is more than one quick call."""
    return is_view(node) and (node.target not in METHODS or is_view(node.all_input_nodes[0]))


def _transposed(addmm: Any) -> fx.Node | None:
    """The `weight` of `addmm(bias, x, weight.t())`, which `linear` does in one call."""
    bias, _, matrix = addmm.args
    is_linear = matrix.target is torch.ops.aten.t.default and bias.meta["val"].ndim == 1
    return (
        matrix.args[0] if is_linear and not addmm.kwargs and not is_view(matrix.args[0]) else None
    )


def _is_always_small(buffer: Buffer) -> bool:
    is_static = not any(isinstance(size, Symbolic) for size in buffer.shape)
    return is_static and buffer.elements * buffer.dtype.itemsize < HUGE


def _is_contiguous(fake: torch.Tensor) -> bool:
    return strides_of(fake) == contiguous_strides(shape_of(fake))


class Wrapper:
    def __init__(
        self,
        module: fx.GraphModule,
        plan: MemoryPlan,
        signatures: Mapping[Kernel, Signature],
        compiled_late: Collection[Kernel],
    ) -> None:
        """`compiled_late` are the kernels that are only compiled when they are launched."""
        self.module, self.plan, self.signatures = module, plan, signatures
        self.names = plan.schedule.names
        self.constants: dict[str, Any] = {}
        """The objects that the source refers to by name, because they have no spelling."""
        self.write = Writer()
        self._allocated: set[Buffer] = set()
        self._strict = self._buffers_whose_strides_matter()
        self._as_predicted: set[Buffer | None] = set()
        """The buffers that are sure to have the strides that were predicted."""
        self._numbers: dict[str, str] = {}
        """The name of each number that is made into a tensor once and for all."""
        self._is_backward = any(node.meta.get("backward") for node in module.graph.nodes)
        self._print_function(compiled_late)

    def _print_function(self, compiled_late: Collection[Kernel]) -> None:
        module = self.module
        inputs = [self.names.of(node) for node in module.graph.find_nodes(op="placeholder")]
        if self._is_backward:  # It takes its inputs out of a list, so that it can free them.
            self.write("def consume(inputs):")
        else:
            self.write.listing("def call(", inputs, "):")
        with self.write.indented():
            if self._is_backward:
                self.write.listing("[", inputs, "] = inputs")
                self.write("inputs.clear()")
            self._bind_symbols()
            self._check_saved_tensors()
            for node in module.graph.find_nodes(op="get_attr"):
                self.constants[self.names.of(node)] = operator.attrgetter(str(node.target))(module)
            if compiled_late:
                self._print_rehearsals({*compiled_late}, {*inputs, *self.constants})
            self._print_steps(kept={*self.constants, *(() if self._is_backward else inputs)})
        if self._is_backward:
            self.write.lines += ["", "", "call = lambda *inputs: consume(list(inputs))"]
            self.write("call.consume = consume")
        definitions = [f"{name} = {source}" for source, name in self._numbers.items()]
        self.write.lines[:0] = [*definitions, "", ""] if definitions else []

    def _buffers_whose_strides_matter(self) -> set[Buffer | None]:
        graph, buffer_of = self.module.graph, self.plan.schedule.buffer_of
        return {
            *(buffer for kernel in self.signatures for buffer in kernel.buffers("load")),
            *self.plan.homes.values(),
            *(buffer_of(node) for node in graph.nodes if _is_restrided(node)),
            *map(buffer_of, graph.output_node().all_input_nodes),
        }

    def _check_saved_tensors(self) -> None:
        """No guard covers the inputs of a backward graph, and a hook may have repacked them."""
        graph, is_backward = self.module.graph, self._is_backward
        for buffer in map(self.plan.schedule.buffer_of, graph.find_nodes(op="placeholder")):
            if buffer is None or (is_backward and buffer not in self._strict):
                continue
            self._as_predicted.add(buffer)
            if is_backward and buffer.shape:
                strides = tuple_of(buffer.strides)
                self.write(f"{buffer.name} = with_strides({buffer.name}, {strides})")

    def _bind_symbols(self) -> None:
        bound = set()
        for symbol, node, reading in symbol_sources(self.module.graph):
            if symbol not in bound:
                self.write(f"{symbol} = {self.names.of(node)}{reading}")
                bound.add(symbol)

    def _print_rehearsals(self, kernels: set[Kernel], present: set[str]) -> None:
        """Once an input is written, the call cannot be made again, so no kernel may fail."""
        late = list(itertools.dropwhile(lambda x: not self.plan.writes_input(x), self.plan.steps))
        for step in late:
            # The first writer fails before it writes, unless it takes two launches.
            if isinstance(step, Kernel) and step in kernels and (step != late[0] or step.is_split):
                signature = self.signatures[step]
                arguments = [signature.name, f'"{step.device}"']
                for buffer in signature.buffers:
                    name = self.plan.homes.get(buffer, buffer).name
                    is_there = buffer.name in present or (
                        buffer in self.plan.inputs and name in present
                    )
                    arguments.append(name if is_there else str(buffer.dtype))
                self.write.listing("rehearse(", [*arguments, *map(str, signature.numbers)], ")")

    def _print_steps(self, kept: set[str]) -> None:
        """Each variable is deleted after its last use, so that its memory can be used again."""
        steps = self.plan.steps
        last_use = {name: place for place, step in enumerate(steps) for name in self._names(step)}
        for place, step in enumerate(steps):
            if isinstance(step, Kernel):
                self._print_kernel(step)
            else:
                self._print_call(step)
            dead = [n for n in self._names(step) if last_use[n] == place and n not in kept]
            if dead and place < len(steps) - 2:
                self.write(f"del {', '.join(dead)}")

    def _names(self, step: SchedulerNode) -> list[str]:
        """The variables that a step reads or sets. Numbers are left out, since views read them."""
        if isinstance(step, Kernel):
            return [buffer.name for buffer in step.buffers("load", "store")]
        nodes = [node for node in map(base_of, step.inputs) if self._has_variable(node)]
        nodes = [node for node in nodes if not is_number(node)]
        nodes += [step.node] * bool(step.node.users and not step.check)
        homes = [
            self.plan.homes[new] for new in self.plan.results_of(step) if new in self.plan.homes
        ]
        return list(dict.fromkeys([*map(self.names.of, nodes), *(home.name for home in homes)]))

    def _has_variable(self, node: fx.Node) -> bool:
        is_absent = op_of(node) in self.plan.schedule.translation.decomposed
        is_absent = is_absent and node.meta.get("val") is None
        return node.op == "placeholder" or not (is_number(node) or is_absent)

    def _memory_for(self, buffer: Buffer) -> str:
        home = self.plan.homes.get(buffer)
        layout = f"{tuple_of(buffer.shape)}, {tuple_of(buffer.strides)}"
        if home is None and buffer.device.type == "cpu" and _is_always_small(buffer):
            return f'torch.empty_strided({layout}, dtype={buffer.dtype}, device="cpu")'
        if home is None:
            device = "" if buffer.device.type == "cpu" else f', "{buffer.device}"'
            return f"allocate({layout}, {buffer.dtype}{device})"
        if (home.shape, home.strides) == (buffer.shape, buffer.strides):
            return home.name
        # A temporary changes its own shape, so that no result turns into a view.
        method = "as_strided" if buffer in self.plan.inputs else "as_strided_"
        return f"Tensor.{method}({home.name}, {layout})"

    def _print_kernel(self, kernel: Kernel) -> None:
        written = [buffer for buffer in kernel.buffers("store") if buffer not in self._allocated]
        for buffer in written:
            self.write(f"{buffer.name} = {self._memory_for(buffer)}")
        self._allocated.update(written)
        self._as_predicted.update(written)
        signature = self.signatures[kernel]
        arguments = [buffer.name for buffer in signature.buffers]
        arguments += map(str, signature.numbers)
        self.write.listing(f"{signature.name}(", arguments, ")")
        for buffer in written:
            if buffer in self.plan.inputs:
                self.write(f"mark_written({buffer.name})")

    def _print_call(self, call: ExternCall) -> None:
        node = call.node
        if node.op == "output":
            results = node.args[0] if isinstance(node.args[0], tuple | list) else node.args
            self.write(f"return {tuple_of(map(self._spell, results))}")
            return
        self.write.note(node)
        if call.check:
            checked = self._spell(node.args[call.check.argument])
            self.write(f"{call.check.check}({', '.join([checked, *map(str, call.check.limits)])})")
            return
        buffer = self.plan.schedule.buffer_of(node)
        source = self._spell_op(node, buffer)
        if buffer is not None and (self._chooses_memory(node, buffer) or self._is_plain(node)):
            self._as_predicted.add(buffer)
        elif buffer is not None and buffer in self._strict:
            source = f"with_strides({source}, {tuple_of(buffer.strides)})"
            self._as_predicted.add(buffer)
        self.write(f"{self.names.of(node)} = {source}" if node.users else source)

    def _is_plain(self, node: fx.Node) -> bool:
        """Whether a result is contiguous beyond doubt: it is a product, or all that an ordinary
        op was given is contiguous."""
        op, buffer_of = op_of(node), self.plan.schedule.buffer_of
        if not _is_contiguous(node.meta["val"]):
            return False
        return op.target in PRODUCTS or (
            op.target in RULES
            and all(
                buffer_of(each) in self._as_predicted and _is_contiguous(each.meta["val"])
                for each in op.all_input_nodes
                if not is_number(each)
            )
        )

    def _chooses_memory(self, node: fx.Node, result: Buffer) -> bool:
        """Whether we tell ATen where to put a result: in old memory, or in huge pages."""
        is_huge = result.device.type == "cpu" and result.elements * result.dtype.itemsize >= HUGE
        return result in self.plan.homes or (is_huge and node.target in TAKE_OUT)

    def _spell_op(self, node: fx.Node, result: Buffer | None) -> str:
        op: Any = node.target
        arguments = [*map(self._spell, node.args)]
        arguments += [f"{key}={self._spell(value)}" for key, value in node.kwargs.items()]
        if op is operator.getitem:
            return f"{arguments[0]}[{arguments[1]}]"
        if not hasattr(op, "namespace") or any(map(keyword.iskeyword, str(op).split("."))):
            return f"{self._constant(op)}({', '.join(arguments)})"
        if op is torch.ops.aten.copy.default and result is not None:
            return f"Tensor.copy_({', '.join([self._memory_for(result), *arguments[1:]])})"
        if op in FIRST_RESULT and all(user.args[1:] == (0,) for user in node.users):
            return f"({FIRST_RESULT[op]}({', '.join(arguments)}),)"
        if op in ARITHMETIC and result is not None:
            arguments[1] = self._as_tensor(node, result) or arguments[1]
        if result is not None and self._chooses_memory(node, result):
            memory, method = self._memory_for(result), f"{name_of(op)}_"
            is_update = op in ELEMENTWISE and memory == arguments[0]
            if op in IN_PLACE or (is_update and hasattr(torch.Tensor, method)):
                return f"Tensor.{method}({', '.join([memory, *arguments[1:]])})"
            arguments.append(f"out={memory}")
        elif op is torch.ops.aten.addmm.default and (weight := _transposed(node)):
            return f"torch._C._nn.linear({arguments[1]}, {self._spell(weight)}, {arguments[0]})"
        return spell_call(op, arguments, bool(node.args) and isinstance(node.args[0], fx.Node))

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

    def _spell_view(self, node: fx.Node) -> str:
        """A chain of views is a single call (Inductor: `reinterpret_tensor`)."""
        if not _is_restrided(node):
            return self._spell_op(node, None)
        view: Any = self.plan.schedule.translation.values[node]
        base, whole = self.names.of(base_of(node)), view.inputs[0]
        if (view.shape, view.strides, view.offset) == (whole.shape, whole.strides, 0):
            return base
        offset = f", {base}.storage_offset() + {view.offset}" * (view.offset != 0)
        layout = f"{tuple_of(view.shape)}, {tuple_of(view.strides)}{offset}"
        return f"Tensor.as_strided({base}, {layout})"

    def _spell(self, value: Any) -> str:
        match value:
            case fx.Node() if is_view(value):
                return self._spell_view(value)
            case fx.Node() if self._has_variable(value):
                return self.names.of(value)
            case fx.Node():
                return self._spell(value.meta.get("val"))
            case torch.SymInt() | torch.SymFloat() | torch.SymBool():
                number = size_of(value)
                return str(number) if isinstance(number, Symbolic) else self._spell(number)
            case list():
                return f"[{', '.join(map(self._spell, value))}]"
            case tuple():
                return tuple_of(map(self._spell, value))
            case float() if not math.isfinite(value):
                return f'float("{value}")'
            case torch.device():
                return f'torch.device("{value}")'
            case torch.dtype() | torch.layout() | torch.memory_format():
                return str(value)
        is_literal = value is None or type(value) in (bool, int, float, str)
        return repr(value) if is_literal else self._constant(value)

    def _constant(self, value: object) -> str:
        name = self.names.fresh("constant")
        self.constants[name] = value
        return name
