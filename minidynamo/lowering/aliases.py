"""Express views and writes without mutation (PyTorch: functionalization).

All views of one tensor share a `Memory`, which knows the node that holds its current contents.
A view is a recipe for reading from that node. A write to a view computes the new contents by
undoing the recipe op by op, and from then on every view reads from the new node.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from minidynamo.lowering.graphs import STRIDED_VIEWS, AtenGraphBuilder, CannotLower, metadata_of
from minidynamo.tensors import FakeTensor, operators
from minidynamo.tensors.fake_tensor import Metadata, same
from minidynamo.tensors.operators import aten

# A write undoes each view op and calls it again, so a long chain would take quadratic time.
_MOST_VIEWS = 32
_INVERTIBLE = STRIDED_VIEWS - {aten.unfold.default}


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
    """The contents of the memory when the op was last called, and the nodes that it gave."""


@dataclass(eq=False)
class Alias:
    """What a fake tensor stands for: a memory itself, or a view of it."""

    fake: FakeTensor
    metadata: Metadata
    memory: Memory
    made_by: ViewOp | None = None
    index: int | None = None

    def pick(self, result: Any) -> Node:
        """This view, among the results of its op."""
        return result if self.index is None else result[self.index]

    def lineage(self) -> list["Alias"]:
        """The root, each view on the way, and this one."""
        chain = [self]
        while (view_op := chain[-1].made_by) is not None:
            chain.append(view_op.parent)
        return chain[::-1]


def read(builder: AtenGraphBuilder, alias: Alias) -> Node:
    contents, unread = alias.memory.contents, []
    while alias.made_by is not None and alias.made_by.read_from is not contents:
        unread.append((alias, alias.made_by))
        alias = alias.made_by.parent
    node = contents if alias.made_by is None else alias.pick(alias.made_by.result)
    for view, view_op in reversed(unread):
        current, builder.tags = builder.tags, view_op.tags
        view_op.read_from, view_op.result = contents, _apply(builder, view_op, node)
        builder.tags = current
        node = view.pick(view_op.result)
    return node


def _apply(builder: AtenGraphBuilder, view_op: ViewOp, parent: Node) -> Any:
    if view_op.op in (aten.detach.default, aten.alias.default) and "verbatim" not in builder.tags:
        return parent
    if view_op.op is aten._reshape_alias.default:  # A `view` that was told its strides.
        return builder.call(aten.view.default, parent, view_op.args[0])
    return builder.call(view_op.op, parent, *view_op.args, **view_op.kwargs)


def write(builder: AtenGraphBuilder, alias: Alias, value: Node) -> None:
    """Record that `alias` now holds `value`, which has its sizes and dtype."""
    root, *views = alias.lineage()
    view_ops = [view.made_by for view in views if view.made_by is not None]
    if len(view_ops) > _MOST_VIEWS:
        raise CannotLower(f"it writes through more than {_MOST_VIEWS} views of views")
    repeats = any(view.metadata.repeats_elements() for view in views)
    has_one_dtype = all(view.metadata.dtype == root.metadata.dtype for view in views)
    if all(view_op.op in _INVERTIBLE for view_op in view_ops) and not repeats:
        for view, view_op in zip(views[::-1], view_ops[::-1], strict=True):
            value = _undo(builder, view_op, view, value)
    elif alias.memory.placeholder is None and has_one_dtype:
        where = [*alias.metadata.size], [*alias.metadata.stride], alias.metadata.offset
        value = builder.call(aten.as_strided_scatter.default, alias.memory.contents, value, *where)
    else:
        raise CannotLower("it writes through a view that cannot be undone")
    if not all(map(same, metadata_of(value).stride, root.metadata.stride)):
        value = builder.call(aten.copy.default, builder.empty_like(root.metadata), value)
    alias.memory.contents, alias.memory.is_written = value, True


def _undo(builder: AtenGraphBuilder, view_op: ViewOp, view: Alias, value: Node) -> Node:
    """The new value of a view's parent, given the view's."""
    parent, sizes = view_op.parent, [*view_op.parent.metadata.size]
    _, *arguments = operators.bind(view_op.op, (None, *view_op.args), view_op.kwargs).values()

    def scatter(op: Any, *where: Any) -> Node:
        return builder.call(op.default, read(builder, parent), value, *where)

    match operators.name_of(view_op.op):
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
            start = sum(each.metadata.size[dim] for each in view_op.results[: view.index])
            return scatter(aten.slice_scatter, dim, start, start + view.metadata.size[dim])
    if not metadata_of(value).is_contiguous():  # The others only change the sizes.
        value = builder.call(aten.clone.default, value, memory_format=torch.contiguous_format)
    return builder.call(aten.view.default, value, sizes)
