"""Express views and writes without mutation (PyTorch: functionalization).

All views of one tensor share a `Memory`, which knows the node that holds its current contents.
A view is a recipe for reading from that node. A write to a view computes the new contents by
undoing the recipe step by step, and from then on every view reads from the new node.
"""

from collections.abc import Callable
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


@dataclass(eq=False)
class Memory:
    root: FakeTensor
    """The tensor that the memory was made for."""
    contents: Node
    """It always has the strides of `root`, so that every view of the one is a view of the other."""
    placeholder: Node | None = None
    is_written: bool = False
    is_written_in_place: bool = False
    """Whether `contents` holds different values in different pieces of the graph."""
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
    if all(step.op in _INVERSES for step in steps) and not any(map(_repeats, views)):
        for view, step in zip(views[::-1], steps[::-1], strict=True):
            arguments = list(operators.bind(step.op, (None, *step.args), step.kwargs).values())
            value = _INVERSES[step.op](builder, step.parent, view, value, *arguments[1:])
    elif alias.memory.placeholder is None and all(
        v.metadata.dtype == root.metadata.dtype for v in views
    ):
        where = [*alias.metadata.size], [*alias.metadata.stride], alias.metadata.offset
        value = builder.call(aten.as_strided_scatter.default, alias.memory.contents, value, *where)
    else:
        raise CannotLower("it writes through a view that cannot be undone")
    alias.memory.contents = with_layout(builder, value, root.metadata)
    alias.memory.is_written = True


def _repeats(view: Alias) -> bool:
    return view.metadata.repeats_elements()


def with_layout(builder: AtenGraphBuilder, value: Node, wanted: Metadata) -> Node:
    if all(map(same, metadata_of(value).stride, wanted.stride)):
        return value
    return builder.call(aten.copy.default, builder.empty_like(wanted), value)


# Each inverse gives the parent's new value from the view's.

_INVERSES: dict[Any, Callable[..., Node]] = {}


def _inverse(names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        _INVERSES.update(dict.fromkeys(operators.overloads(names), function))
        return function

    return register


@_inverse("alias detach")
def _unchanged(builder: AtenGraphBuilder, parent: Alias, view: Alias, value: Node) -> Node:
    return value


@_inverse("""view.default _unsafe_view.default _reshape_alias expand unsqueeze squeeze.default
    squeeze.dim squeeze.dims""")
def _reshape(
    builder: AtenGraphBuilder, parent: Alias, view: Alias, value: Node, *rest: Any
) -> Node:
    if not metadata_of(value).is_contiguous():
        value = builder.call(aten.clone.default, value, memory_format=torch.contiguous_format)
    return builder.call(aten.view.default, value, [*parent.metadata.size])


@_inverse("t transpose.int")
def _transpose(
    builder: AtenGraphBuilder, parent: Alias, view: Alias, value: Node, *dims: int
) -> Node:
    return builder.call(aten.transpose.int, value, *(dims or (0, -1)))


@_inverse("permute")
def _permute(builder: AtenGraphBuilder, parent: Alias, view: Alias, value: Node, dims: Any) -> Node:
    back = sorted(range(len(dims)), key=lambda place: dims[place] % len(dims))
    return builder.call(aten.permute.default, value, back)


def _scatter(op: Any) -> Callable[..., Node]:
    def inverse(
        builder: AtenGraphBuilder, parent: Alias, view: Alias, value: Node, *where: Any
    ) -> Node:
        if op is aten.slice_scatter.default and all(
            map(same, view.metadata.size, parent.metadata.size)
        ):
            return value
        return builder.call(op, read(builder, parent), value, *where)

    return inverse


_inverse("slice.Tensor")(_scatter(aten.slice_scatter.default))
_inverse("select.int")(_scatter(aten.select_scatter.default))
_inverse("diagonal.default")(_scatter(aten.diagonal_scatter.default))


@_inverse("unbind.int")
def _unbind(builder: AtenGraphBuilder, parent: Alias, view: Alias, value: Node, dim: int) -> Node:
    return builder.call(aten.select_scatter.default, read(builder, parent), value, dim, view.index)


@_inverse("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes.default")
def _split(
    builder: AtenGraphBuilder, parent: Alias, view: Alias, value: Node, _: Any, dim: int
) -> Node:
    assert view.step is not None
    start = sum(each.metadata.size[dim] for each in view.step.results[: view.index])
    end = start + view.metadata.size[dim]
    return builder.call(aten.slice_scatter.default, read(builder, parent), value, dim, start, end)
