"""Print the Python function that allocates buffers and calls the kernels and ATen in order.

Inductor's counterpart is `PythonWrapperCodegen`.
"""

import functools
import keyword
import math
import operator
from typing import Any

import torch
from torch import fx

from minidynamo.codegen.loops import Buffer, Kernel
from minidynamo.codegen.scheduler import ExternCall, GraphScheduler, SchedulerNode
from minidynamo.codegen.sizes import size_of
from minidynamo.codegen.source import Writer, tuple_of
from minidynamo.codegen.support.buffers import HUGE
from minidynamo.codegen.targets import Signature, Target
from minidynamo.codegen.translation import base_of, is_strided_view
from minidynamo.lowering.graphs import is_number, maker_of
from minidynamo.tensors.expressions import Expr, Symbol


def symbol_sources(graph: fx.Graph) -> dict[str, tuple[fx.Node, str]]:
    """For each symbol's name, an input that it can be read from, and what to append to read it."""
    sources: dict[str, tuple[fx.Node, str]] = {}
    for node in graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        places: dict[str, Any] = {"": value} if is_number(node) else {}
        if isinstance(value, torch.Tensor):
            places = {f".size({dim})": size for dim, size in enumerate(value.shape)}
            places |= {f".stride({dim})": stride for dim, stride in enumerate(value.stride())}
        for reading, number in places.items():
            size = size_of(number)
            if isinstance(size, Symbol):
                sources.setdefault(size.name, (node, reading))
    return sources


def is_read(node: fx.Node) -> bool:
    """Whether it is a number that comes from a tensor's data. Its variable is its symbol."""
    return "on_data" in node.meta and is_number(node)


class WrapperCodegen:
    """A subclass may give buffers a `home`, which its `memory_for` then has to spell."""

    def __init__(self, module: fx.GraphModule, scheduler: GraphScheduler) -> None:
        self.module, self.scheduler, self.names = module, scheduler, scheduler.names
        self.inputs = module.graph.find_nodes(op="placeholder")
        self.signatures: dict[Kernel, Signature] = {}
        self.write = Writer()
        self.constants: dict[str, Any] = {"__printed__": (self.write, self.signatures)}
        """The objects that the source refers to by name, because they have no spelling."""
        self.allocated: set[Buffer] = set()
        self.is_backward = any(node.meta.get("backward") for node in module.graph.nodes)

    def print_function(self, targets: dict[str, Target]) -> str:
        """`targets` has the one for each type of device that gets kernels."""
        inputs = [*map(self.names.of, self.inputs)]
        if self.is_backward:
            return self._print_consumer(targets, inputs)
        self.write.listing("def call(", inputs, "):")
        with self.write.indented():
            self.write.heed_profiler("call")
            self._bind_names()
            self._print_steps(targets, kept={*inputs, *self.constants})
        return str(self.write)

    def _print_consumer(self, targets: dict[str, Target], inputs: list[str]) -> str:
        """A backward graph takes its inputs out of a list, so that it can free them."""
        with self.write.block("def consume(inputs):"):
            self.write.heed_profiler("consume")
            self.write.listing("[", inputs, "] = inputs")
            self.write("inputs.clear()")
            self._bind_names()
            # No guard covers these inputs, and a hook may have repacked them.
            for buffer in map(self.scheduler.buffer_of, self.inputs):
                if buffer and buffer.shape and buffer in self.strict:
                    strides = self.spell(buffer.strides)
                    self.write(f"{buffer.name} = with_strides({buffer.name}, {strides})")
            self._print_steps(targets, kept={*self.constants})
        self.write("\n\ncall = lambda *inputs: consume(list(inputs))\ncall.consume = consume")
        return str(self.write)

    def _bind_names(self) -> None:
        for symbol, (node, reading) in symbol_sources(self.module.graph).items():
            self.write(f"{self.names.in_formula(symbol)} = {self.names.of(node)}{reading}")
        for node in self.module.graph.find_nodes(op="get_attr"):
            self.constants[self.names.of(node)] = operator.attrgetter(str(node.target))(self.module)

    def _print_steps(self, targets: dict[str, Target], kept: set[str]) -> None:
        """Each variable is deleted after its last use, so that its memory can be used again."""
        for device, target in targets.items():
            if target.print_prologue:
                target.print_prologue(self, device)
        *steps, output = self.scheduler.steps
        last_use = {name: step for step in [*steps, output] for name in self._variables(step)}
        for step in steps:
            if isinstance(step, Kernel):
                self._print_kernel(step)
            else:
                self._print_call(step)
            dead = [name for name in self._variables(step) if last_use[name] is step]
            dead = [name for name in dead if name not in kept]
            if dead and step is not steps[-1]:
                self.write(f"del {', '.join(dead)}")
        results: Any = self.module.graph.output_node().args[0]
        results = tuple(results) if isinstance(results, tuple | list) else (results,)
        self.write(f"return {self.spell(results)}")

    def _variables(self, step: SchedulerNode) -> list[str]:
        """Those that a step reads or sets. Numbers are left out, since views read them."""
        if isinstance(step, Kernel):
            names = [buffer.name for buffer in step.buffers("load", "store")]
        else:
            nodes = [node for node in map(base_of, step.inputs) if not is_number(node)]
            names = [self.names.of(node) for node in nodes if self._has_variable(node)]
            if step.node.users and not step.check and not is_number(step.node):
                names.append(self.names.of(step.node))
        names += [buffer.home.name for buffer in self.scheduler.writes(step) if buffer.home]
        return list(dict.fromkeys(names))

    def _has_variable(self, node: fx.Node) -> bool:
        is_absent = maker_of(node) in self.scheduler.translation.decomposed
        is_absent = is_absent and node.meta.get("val") is None
        return node.op == "placeholder" or not (is_number(node) or is_absent)

    # Kernels

    def _print_kernel(self, kernel: Kernel) -> None:
        written = [buffer for buffer in kernel.buffers("store") if buffer not in self.allocated]
        for buffer in written:
            self.write(f"{buffer.name} = {self.memory_for(buffer)}")
        self.allocated.update(written)
        signature = self.signatures[kernel]
        arguments = [buffer.name for buffer in signature.buffers]
        arguments += map(self.spell, signature.numbers)
        self.write.listing(f"{signature.name}(", arguments, ")", *sorted(kernel.origins))
        if inputs := [buffer.name for buffer in written if buffer.updates_input]:
            # Or autograd would not notice that a saved tensor has changed.
            self.write(f"torch.autograd.graph.increment_version({tuple_of(inputs)})")

    def memory_for(self, buffer: Buffer) -> str:
        layout = f"{self.spell(buffer.shape)}, {self.spell(buffer.strides)}"
        if buffer.device.type != "cpu":
            return f'allocate({layout}, {buffer.dtype}, "{buffer.device}")'
        is_static = not any(isinstance(size, Expr) for size in buffer.shape)
        if is_static and buffer.elements * buffer.dtype.itemsize < HUGE:
            return f'torch.empty_strided({layout}, dtype={buffer.dtype}, device="cpu")'
        return f"allocate({layout}, {buffer.dtype})"

    # Calls to ATen

    def _print_call(self, call: ExternCall) -> None:
        node = call.node
        self.write.note(node)
        if check := call.check:
            arguments = map(self.spell, [node.args[check.argument], *check.limits])
            name = self._constant(check.check, f"{check.check.__name__}_")
            self.write(f"{name}({', '.join(arguments)})", node)
            return
        if is_read(node):
            self.write(f"{self.spell(node)} = {node.meta['on_data'](self, node)}", node)
            return
        result = self.scheduler.buffer_of(node)
        source = self.spell_op(node, result)
        if result and not self.is_as_predicted(node, result) and result in self.strict:
            source = f"with_strides({source}, {self.spell(result.strides)})"
        self.write(f"{self.names.of(node)} = {source}" if node.users else source, node)

    @functools.cached_property
    def strict(self) -> set[Buffer | None]:
        """The buffers that must have the strides that were predicted for them."""
        graph, buffer_of = self.module.graph, self.scheduler.buffer_of
        return {
            *(buffer for kernel in self.signatures for buffer in kernel.buffers("load")),
            *(buffer.home for buffer in self.scheduler.realized.values()),
            *(buffer_of(node) for node in graph.nodes if self.is_restrided(node)),
            *map(buffer_of, graph.output_node().all_input_nodes),
        }

    def is_as_predicted(self, node: fx.Node, result: Buffer) -> bool:
        """Whether ATen's result is sure to have the strides of its fake."""
        return False

    def is_restrided(self, node: fx.Node) -> bool:
        """Whether a node is spelled by its strides, so that a chain of views is a single call."""
        return is_strided_view(node)

    def spell_op(self, node: fx.Node, result: Buffer | None) -> str:
        op: Any = node.target
        arguments = [*map(self.spell, node.args)]
        arguments += [f"{key}={self.spell(value)}" for key, value in node.kwargs.items()]
        if op is operator.getitem:
            return f"{arguments[0]}[{arguments[1]}]"
        if not hasattr(op, "namespace") or any(map(keyword.iskeyword, str(op).split("."))):
            stem = f"{op.__name__}_" if "on_data" in node.meta else "constant"
            return f"{self._constant(op, stem)}({', '.join(arguments)})"
        if op is torch.ops.aten.copy.default and result is not None:
            return f"Tensor.copy_({', '.join([self.memory_for(result), *arguments[1:]])})"
        return self.spell_overload(node, arguments, result)

    def spell_overload(self, node: Any, arguments: list[str], result: Buffer | None) -> str:
        prefix = "" if node.target.namespace == "aten" else "torch.ops."
        return f"{prefix}{node.target}({', '.join(arguments)})"

    # Arguments

    def spell(self, value: Any) -> str:
        match value:
            case fx.Node() if is_strided_view(value):
                return self._spell_view(value)
            case fx.Node() if self._has_variable(value):
                return self.names.of(value)
            case fx.Node():
                return self.spell(value.meta.get("val"))
            case list():
                return f"[{', '.join(map(self.spell, value))}]"
            case tuple():
                return tuple_of(map(self.spell, value))
            case torch.SymInt() | torch.SymFloat() | torch.SymBool():
                return self.spell(size_of(value))
            case Expr():
                return self.names.in_formula(str(value))
            case float() if not math.isfinite(value):
                return f'float("{value}")'
            case torch.device():
                return f'torch.device("{value}")'
            case torch.dtype() | torch.layout() | torch.memory_format():
                return str(value)
        is_literal = value is None or type(value) in (bool, int, float, str)
        return repr(value) if is_literal else self._constant(value)

    def _spell_view(self, node: fx.Node) -> str:
        if not self.is_restrided(node):
            return self.spell_op(node, None)
        view: Any = self.scheduler.translation.values[node]
        base, whole = self.names.of(base_of(node)), view.inputs[0]
        if (view.shape, view.strides, view.offset) == (whole.shape, whole.strides, 0):
            return base
        arguments = [base, self.spell(view.shape), self.spell(view.strides)]
        if view.offset != 0:
            arguments.append(f"{base}.storage_offset() + {self.spell(view.offset)}")
        return f"Tensor.as_strided({', '.join(arguments)})"

    def _constant(self, value: object, stem: str = "constant") -> str:
        name = self.names.fresh(stem)
        self.constants[name] = value
        return name
