"""Print the kernels of a graph's groups, and for each group the function that calls them."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from torch import fx

from minidynamo import events
from minidynamo.arrays.kernels.groups import Write
from minidynamo.arrays.kernels.layouts import example_of, is_array, name_of
from minidynamo.arrays.kernels.replacements import inputs_of
from minidynamo.arrays.kernels.schedule import GroupScheduler
from minidynamo.codegen import report
from minidynamo.codegen.compiler import RESERVED
from minidynamo.codegen.loops import Buffer, Kernel
from minidynamo.codegen.ops import TYPES
from minidynamo.codegen.source import Names, Writer, tuple_of
from minidynamo.codegen.targets import TARGETS, Signature
from minidynamo.events.kernels import KernelGenerated, Origin, Refusal, WrapperGenerated

_HEADER = """\
import numpy as np
from minidynamo.arrays.kernels.run_time import as_array, check_flags, expect
"""

_PRODUCTS = {"matmul", "imatmul", "dot", "vdot", "inner", "tensordot", "cov", "corrcoef"}


def _refusal(node: fx.Node, reason: str) -> Refusal:
    return Refusal(node.name, f"numpy.{name_of(node)}", reason, Origin.of(node))


def _may_use_blas_threads(node: fx.Node) -> bool:
    """Those and OpenMP's spin when idle, so each team would wait for the cores of the other."""
    module, name = getattr(node.target, "__module__", None), name_of(node)
    is_product = name in _PRODUCTS or (module == "numpy.linalg" and name != "norm")
    operands = map(example_of, filter(is_array, node.all_input_nodes))
    return is_product and any(each.size >= 2**12 for each in operands)


def _source_of_index(item: Any) -> str:
    if not isinstance(item, slice):
        return "..." if item is ... else repr(item)
    parts = ["" if each is None else str(each) for each in (item.start, item.stop, item.step)]
    return ":".join(parts).removesuffix(":")


class GroupPrinter:
    """The source of all groups of one graph."""

    def __init__(self, graph: fx.Graph, language: str) -> None:
        self.language = language
        reserved = {*RESERVED, *TARGETS[language].reserved, "flags"}
        self.names = Names(reserved.union(_HEADER.replace(",", " ").split()))
        self.unfused: dict[fx.Node, str] = {}
        self._calls_blas = any(map(_may_use_blas_threads, graph.nodes))
        self._functions = Writer()
        self._kernels: dict[object, tuple[Kernel, Signature, str]] = {}
        self._signatures: dict[Kernel, Signature] = {}
        self.constants = {"__printed__": (self._functions, self._signatures)}
        self._boundaries: dict[fx.Node | None, str] = {}

    def add(self, schedule: GroupScheduler) -> str:
        """Print the function for a group, and return its name."""
        name, write = self.names.fresh("group_"), self._functions
        write.lines += ["", ""]
        self._boundaries |= schedule.boundaries
        write.listing(f"def {name}(", [*map(self.names.of, inputs_of(schedule.group.nodes))], "):")
        with write.indented():
            write.heed_profiler(name)
            self._print_inputs(schedule, write)
            self._print_kernels(schedule, write)
            results = [
                schedule.realized[value].name + ("[()]" if example_of(node).is_scalar else "")
                for node, value in schedule.outputs.items()
            ]
            write(f"return {tuple_of(results)}")
        return name

    def _print_inputs(self, schedule: GroupScheduler, write: Writer) -> None:
        group = schedule.group
        for (node, dtype), value in group.inputs.items():
            if not value.shape:
                number = f"{self.names.of(node)}, {TYPES[dtype].numpy}"
                write(f"{schedule.realized[value].name} = as_array({number})")
        arrays = [node for node, _ in group.inputs] + [each.array for each in group.writes]
        for node in dict.fromkeys(arrays):
            if node.op != "placeholder" and is_array(node) and (layout := example_of(node)).shape:
                write(f"expect({self.names.of(node)}, {layout.shape}, {layout.strides})")

    def _print_kernels(self, schedule: GroupScheduler, write: Writer) -> None:
        kept = {schedule.realized[value] for value in schedule.outputs.values()}
        kept.update(kernel.buffers("load")[0] for kernel in schedule.copies.values())
        last_use = {b: each for each in schedule.kernels for b in each.buffers("load", "store")}
        made: set[Buffer] = set()
        if schedule.may_warn:
            write("flags = 0")
        for kernel in schedule.kernels:
            for buffer in (each for each in kernel.buffers("store") if each not in made):
                write(f"{buffer.name} = {self._memory_for(buffer, schedule.direct.get(buffer))}")
                made.add(buffer)
            self._print_call(kernel, write, may_warn=schedule.may_warn)
            used = kernel.buffers("load", "store")
            dead = [each.name for each in used if each in made - kept and last_use[each] is kernel]
            if dead and kernel is not schedule.kernels[-1]:
                write(f"del {', '.join(dead)}")
        if schedule.may_warn:
            write("check_flags(flags)")
        for each, kernel in schedule.copies.items():
            (target,) = kernel.buffers("store")
            write(f"{target.name} = {self._memory_for(target, each)}")
            self._print_call(kernel, write, may_warn=False, stem="copy")

    def _memory_for(self, buffer: Buffer, write: Write | None) -> str:
        if write is not None:
            return f"{self.names.of(write.array)}[{', '.join(map(_source_of_index, write.key))}]"
        strides = tuple_of(step * buffer.dtype.itemsize for step in buffer.strides)
        dtype = TYPES[buffer.dtype].numpy
        return f"np.ndarray({tuple_of(buffer.shape)}, {dtype}, strides={strides})"

    def _print_call(self, kernel: Kernel, write: Writer, may_warn: bool, stem: str = "") -> None:
        """A Python loop is unrolled in the graph, and its turns all share one kernel."""
        buffers = kernel.buffers("load", "store")
        key = _structure(kernel, buffers)
        if key not in self._kernels:
            ops = dict.fromkeys(name_of(node).strip("_") for node in sorted(kernel.origins))
            name = self.names.fresh(f"{stem or '_'.join(['fused', *list(ops)[:4]])}_")
            signature = self._signatures[kernel] = Signature.of(kernel, name)
            source = TARGETS[self.language].print_kernel(kernel, signature)
            self._kernels[key] = kernel, signature, source
        first, signature, source = self._kernels[key]
        first.origins |= kernel.origins
        function, arguments = signature.name, [buffer.name for buffer in buffers]
        if self.language == "c":
            if self._calls_blas or "omp parallel" not in source:
                arguments.append("threads=1")
            function += ".float_errors" if may_warn else ""
        opening = f"flags |= {function}(" if may_warn else f"{function}("
        write.listing(opening, arguments, ")", *sorted(kernel.origins))

    def finish(self) -> WrapperGenerated:
        """Report the kernels. The source is for the caller to run, and then to report."""
        kernels = list(self._kernels.values())
        for kernel, signature, source in kernels:
            nodes = sorted(kernel.origins)
            ops = [f"numpy.{name_of(node)}" for node in nodes]
            refusals = list(self._refusals(nodes))
            described = kernel, signature.name, self.language, source, ops, refusals
            events.emit_lazily(KernelGenerated, functools.partial(report.describe, *described))
        definitions = [TARGETS[self.language].print_definitions(kernels)] if kernels else []
        functions = str(self._functions) if self._functions.lines else ""
        source = "\n\n".join([_HEADER, *definitions]) + functions
        unfused = tuple(_refusal(*each) for each in sorted(self.unfused.items()))
        return WrapperGenerated(source, tuple(each.name for _, each, _ in kernels), unfused)

    def with_forward(self, printed: WrapperGenerated, module: fx.GraphModule) -> WrapperGenerated:
        """Add the function that FX has printed. It ends with a line for each node but inputs."""
        write, code = Writer(), ["", "", *module.code.strip().split("\n")]
        nodes = [node for node in module.graph.nodes if node.op != "placeholder"]
        write.include(self._functions)
        write.lines += code[: -len(nodes)]
        for line, node in zip(code[-len(nodes) :], nodes, strict=True):
            write(line, *node.meta.get("replaces", [node]))
        event = dataclasses.replace(printed, source=printed.source + "\n".join([*code, ""]))
        return events.described("wrapper", event, str(write)) or event

    def _refusals(self, nodes: list[fx.Node]) -> Iterable[Refusal]:
        inside = set(nodes)
        for node in nodes:
            edges = [(each, each) for each in node.all_input_nodes]
            for neighbour, producer in edges + [(each, node) for each in node.users]:
                reason = self.unfused.get(neighbour) or self._boundaries.get(producer)
                if reason and neighbour not in inside:
                    yield _refusal(neighbour, reason)


def _structure(kernel: Kernel, buffers: list[Buffer]) -> object:
    """All that a kernel does, with its buffers known only by their places."""
    places = {buffer: place for place, buffer in enumerate(buffers)}
    statements = [
        (each.op, each.dtype, each.operands, repr(each.detail))
        if each.op not in ("load", "store")
        else (each.op, each.dtype, each.operands, places[each.detail.buffer], each.detail.index)
        for each in kernel.body
    ]
    return kernel.sizes, kernel.reduced, tuple(statements)
