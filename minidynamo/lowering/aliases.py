"""Express views and writes without mutation (PyTorch: functionalization).

All views of one tensor share a `Memory`, which knows the node that holds its current contents.
A view is a recipe for reading from that node. A write to a view computes the new contents by
undoing the recipe op by op, and from then on every view reads from the new node.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from minidynamo.lowering.graphs import AtenGraphBuilder, CannotLower, metadata_of
from minidynamo.tensors import FakeTensor, operators
from minidynamo.tensors.metadata import Metadata, same
from minidynamo.tensors.operators import aten

# A write undoes each step and takes it again, so a loop that does both would take quadratic time.
_MOST_STEPS = 32
_INVERTIBLE = operators.overloads("""alias detach t transpose.int permute slice.Tensor select.int
    diagonal.default unbind.int split.Tensor split_with_sizes unsafe_split.Tensor
    unsafe_split_with_sizes.default view.default _unsafe_view.default _reshape_alias expand
    unsqueeze squeeze.default squeeze.dim squeeze.dims""")


@dataclass(eq=False)
class Memory:
    root: FakeTensor
    """The tensor that the memory was made for."""
    contents: Node
    """It always has the strides of `root`, so that every view of the one is a view of the other."""
    placeholder: Node | None = None
    is_written: bool = False
    is_written_in_place: bool = False
    """Whether `contents` holds different values in different stretches of the graph."""
    has_views: bool = False


@dataclass(eq=False)
class ViewOp:
    """One call of a view op, and all the views that it returned."""

    parent: "Alias"
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tags: dict[str, Any]
    grad_enabled: bool
    results: list["Alias"] = field(default_factory=list)
    read_from: Node | None = None
    result: Any = None
    """The contents of the memory when the step was last taken, and the nodes that it gave."""


@dataclass(eq=False)
class Alias:
    """What a fake tensor stands for: a memory itself, or the result of a step from there."""

    fake: FakeTensor
    metadata: Metadata
    memory: Memory
    step: ViewOp | None = None
    index: int | None = None

    def pick(self, result: Any) -> Node:
        """This view, among the results of its step."""
        return result if self.index is None else result[self.index]

    def lineage(self) -> list["Alias"]:
        """The root, each view on the way, and this one."""
        chain = [self]
        while (step := chain[-1].step) is not None:
            chain.append(step.parent)
        return chain[::-1]


def read(builder: AtenGraphBuilder, alias: Alias) -> Node:
    contents, unread = alias.memory.contents, []
    while alias.step is not None and alias.step.read_from is not contents:
        unread.append(alias)
        alias = alias.step.parent
    node = contents if alias.step is None else alias.pick(alias.step.result)
    for view in reversed(unread):
        step = view.step
        assert step is not None
        current, builder.tags = builder.tags, step.tags
        step.read_from, step.result = contents, _apply(builder, step, node)
        builder.tags = current
        node = view.pick(step.result)
    return node


def _apply(builder: AtenGraphBuilder, step: ViewOp, parent: Node) -> Any:
    if step.op in (aten.detach.default, aten.alias.default):
        return parent
    if step.op is aten._reshape_alias.default:  # A `view` that was told its strides.
        return builder.call(aten.view.default, parent, step.args[0])
    return builder.call(step.op, parent, *step.args, **step.kwargs)


def write(builder: AtenGraphBuilder, alias: Alias, value: Node) -> None:
    """Record that `alias` now holds `value`, which has its sizes and dtype."""
    root, *views = alias.lineage()
    steps = [view.step for view in views if view.step is not None]
    if len(steps) > _MOST_STEPS:
        raise CannotLower(f"it writes through more than {_MOST_STEPS} views of views")
    repeats = any(view.metadata.repeats_elements() for view in views)
    has_one_dtype = all(view.metadata.dtype == root.metadata.dtype for view in views)
    if all(step.op in _INVERTIBLE for step in steps) and not repeats:
        for view, step in zip(views[::-1], steps[::-1], strict=True):
            value = _undo(builder, step, view, value)
    elif alias.memory.placeholder is None and has_one_dtype:
        where = [*alias.metadata.size], [*alias.metadata.stride], alias.metadata.offset
        value = builder.call(aten.as_strided_scatter.default, alias.memory.contents, value, *where)
    else:
        raise CannotLower("it writes through a view that cannot be undone")
    if not all(map(same, metadata_of(value).stride, root.metadata.stride)):
        value = builder.call(aten.copy.default, builder.empty_like(root.metadata), value)
    alias.memory.contents, alias.memory.is_written = value, True


def _undo(builder: AtenGraphBuilder, step: ViewOp, view: Alias, value: Node) -> Node:
    """The new value of a view's parent, given the view's."""
    parent, sizes = step.parent, [*step.parent.metadata.size]
    _, *arguments = operators.bind(step.op, (None, *step.args), step.kwargs).values()

    def scatter(op: Any, *where: Any) -> Node:
        return builder.call(op.default, read(builder, parent), value, *where)

    match operators.name_of(step.op):
        case "alias" | "detach":
            return value
        case "t" | "transpose":
            return builder.call(aten.transpose.int, value, *(arguments or (0, -1)))
        case "permute":
            dims = [dim % len(sizes) for dim in arguments[0]]
            return builder.call(aten.permute.default, value, [*map(dims.index, sorted(dims))])
        case "slice":
            is_whole = all(map(same, view.metadata.size, sizes))
            return value if is_whole else scatter(aten.slice_scatter, *arguments)
        case "select":
            return scatter(aten.select_scatter, *arguments)
        case "diagonal":
            return scatter(aten.diagonal_scatter, *arguments)
        case "unbind":
            return scatter(aten.select_scatter, *arguments, view.index)
        case "split" | "split_with_sizes" | "unsafe_split" | "unsafe_split_with_sizes":
            _, dim = arguments
            start = sum(each.metadata.size[dim] for each in step.results[: view.index])
            return scatter(aten.slice_scatter, dim, start, start + view.metadata.size[dim])
    if not metadata_of(value).is_contiguous():  # The others only change the sizes.
        value = builder.call(aten.clone.default, value, memory_format=torch.contiguous_format)
    return builder.call(aten.view.default, value, sizes)
