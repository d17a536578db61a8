"""A kernel's loops as plain data, and the ops that each line of generated code works for."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch.fx import Node

from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.ops import type_name
from minidynamo.events import DESCRIBERS
from minidynamo.events.kernels import KernelGenerated, Origin, WrapperGenerated


@dataclass(frozen=True)
class LoopStatement:
    text: str
    op: str
    operands: tuple[int, ...]
    """The numbers of earlier statements."""
    axes: frozenset[int]
    """The loops that it varies along."""
    passes: int
    """How many passes over the reduced loops must end before it is known."""
    node: str | None
    """The name in the ATen graph of the op that it is a part of."""
    buffer: str | None
    """What it loads or stores. A buffer that holds a node of the graph has that node's name."""


def describe_kernel(event: KernelGenerated, kernel: Kernel) -> KernelGenerated:
    return dataclasses.replace(
        event,
        sizes=tuple(map(str, kernel.sizes)),
        reduced=kernel.reduced,
        statements=tuple(statements_of(kernel)),
        writes=tuple(f"{type_name(x.dtype)}{[*x.shape]}" for x in kernel.buffers("store")),
        origins=tuple(map(Origin.of, sorted(kernel.origins))),
        line_origins=line_origins(event.source, event.source, sorted(kernel.origins)),
    )


def describe_wrapper(event: WrapperGenerated, ending: str) -> WrapperGenerated:
    return dataclasses.replace(event, line_origins=line_origins(event.source, ending, []))


DESCRIBERS.update(kernel=describe_kernel, wrapper=describe_wrapper)


def statements_of(kernel: Kernel) -> Iterator[LoopStatement]:
    texts = str(kernel).splitlines()[len(kernel.sizes) :]
    parts = zip(texts, kernel.body, kernel.axes, kernel.passes, strict=True)
    for text, each, axes, passes in parts:
        node = each.origin.name if each.origin else None
        buffer = each.detail.buffer.name if each.op in ("load", "store") else None
        yield LoopStatement(text.strip(), each.op, each.operands, axes, passes, node, buffer)


def line_origins(source: str, ending: str, whole: Iterable[Node]) -> tuple[tuple[Origin, ...], ...]:
    """Only a `Writer` knows them. If none printed the `ending`, each line is for the `whole`."""
    count = len(source.splitlines())
    start, nodes = count - len(ending.splitlines()), getattr(ending, "nodes", None)
    lines = (nodes.get(number - start, ()) if nodes else whole for number in range(count))
    return tuple(tuple(Origin.of(node) for node in line if node) for line in lines)
