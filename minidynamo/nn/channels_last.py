"""Keep the images of a convolutional network with their channels last (Inductor: `layout_opt`).

On a CPU, a convolution rearranges a contiguous image on the way in and again on the way out, and
pooling one uses no vectors. So what lies between convolutions gets the other layout, if that saves
more than the copies at its borders cost. No tensor that the caller can see changes.
"""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from minidynamo.codegen.sizes import elements_of
from minidynamo.lowering import cleanup, graphs
from minidynamo.tensors import FakeTensor
from minidynamo.tensors.fake_tensor import Storage, channels_last_strides, same
from minidynamo.tensors.numbers import hint_of
from minidynamo.tensors.operators import aten, name_of, overloads, tensors_in
from minidynamo.tensors.size_rules import is_pointwise

# What the layout saves for each element of an op's images, in about the time of copying one.
_SAVINGS = {
    **dict.fromkeys(overloads("convolution.default convolution_backward.default"), 0.4),
    **dict.fromkeys(overloads("max_pool2d_with_indices.default avg_pool2d.default"), 3.0),
    **dict.fromkeys(
        overloads(
            "max_pool2d_with_indices_backward.default avg_pool2d_backward.default cat.default "
            "native_batch_norm.default native_batch_norm_backward.default "
            "_native_batch_norm_legit_functional.default "
            "_native_batch_norm_legit_no_training.default "
            "upsample_nearest2d.default upsample_bilinear2d.default"
        ),
        0.0,
    ),
}
_WEIGHT_AT = {aten.convolution.default: 1, aten.convolution_backward.default: 2}
_TAKE_ANY_LAYOUT = frozenset(overloads("sum.dim_IntList mean.dim sym_size.int"))

LEAST_SAVING = 2**16


def choose_layouts(graph: Graph, handed_on: Mapping[Node, Node]) -> None:
    """`handed_on` has, for each gradient that only passes from one stage of the backward pass to
    the next, its placeholder there and its node here. Those may change their layout too."""
    chosen = _choose_nodes(graph, handed_on)
    copies = _copies_at_borders(graph, chosen, handed_on)
    saving = sum(
        _SAVINGS.get(node.target, 0) * sum(map(elements_of, _activations(node))) for node in chosen
    )
    if saving - sum(elements_of(node.meta["val"]) for node, *_ in copies) < LEAST_SAVING:
        return
    for (node, *_), users in copies.items():
        if users[0] not in chosen:
            _insert_copy(node, users, torch.contiguous_format)
        elif any(_weight_of(user) is not node or user.args[0] is node for user in users):
            _insert_copy(node, users, torch.channels_last)  # A weight is copied by ATen.
    for node in chosen:
        value = node.meta["val"]
        is_one = isinstance(value, FakeTensor)
        node.meta["val"] = _rearranged(value) if is_one else tuple(map(_rearranged, value))


cleanup.LAYOUTS["convolution.default"] = choose_layouts


def _is_image(value: Any) -> bool:
    """Whether a value is a contiguous tensor for which the two layouts differ."""
    if not isinstance(value, FakeTensor) or value.metadata.rank != 4:
        return False
    x = value.metadata
    _, channels, height, width = x.size
    strides = channels * height * width, height * width, width, 1
    is_plain = all(map(same, x.stride, strides)) and elements_of(value) > 0
    return is_plain and hint_of(channels) > 1 and hint_of(height * width) > 1


def _images(node: Node) -> list[Any]:
    return [each for each in tensors_in(node.meta.get("val")) if _is_image(each)]


def _activations(node: Node) -> list[Any]:
    """The images that an op reads and writes, without a convolution's weight or its gradient."""
    if node.target in _WEIGHT_AT:
        first, second = (graphs.value_of(each) for each in node.args[:2])
        return [first, node.meta["val"] if node.target is aten.convolution.default else second]
    return [image for each in (node, *node.all_input_nodes) for image in _images(each)]


def _weight_of(node: Node) -> Any:
    return node.args[_WEIGHT_AT[node.target]] if node.target in _WEIGHT_AT else None


def _is_worth_starting(node: Node) -> bool:
    """A large weight is slower to rearrange, on each call, than the images would be."""
    images, weight = _activations(node), graphs.value_of(_weight_of(node))
    if not all(
        _is_image(x) and x.dtype == torch.float32 and x.device.type == "cpu" for x in images
    ):
        return False
    saving = _SAVINGS[node.target] * sum(map(elements_of, images))
    return saving > _is_image(weight) * elements_of(weight)


def _follows_its_inputs(node: Node) -> bool:
    """Whether an op gives the same values in any layout, and in the layout that it was given."""
    if node.op != "call_function" or graphs.is_free(node) or "memory_format" in node.kwargs:
        return False
    if node.target in _SAVINGS:
        return True
    if not hasattr(node.target, "namespace") or not is_pointwise(node.target):
        return False
    return not (graphs.effects_at(node).random or "_like" in name_of(node.target))


def _is_seen(node: Node) -> bool:
    """By the caller, or by an in-place op, beside which there is no room for a copy."""
    is_in_place = any(each.meta.get("in_place") for each in (node, *node.users))
    return bool(is_in_place or node.meta.get("result") or node.meta.get("exposed"))


def _choose_nodes(graph: Graph, handed_on: Mapping[Node, Node]) -> dict[Node, None]:
    """Start at the convolutions, and go on for as long as the ops do not mind."""
    chosen: dict[Node, None] = {}
    for node in graph.nodes:
        if node.op != "call_function" or node.target is operator.getitem:
            continue
        chosen.update({x: None for x in node.all_input_nodes if handed_on.get(x) in chosen})
        parts = [user for user in node.users if user.target is operator.getitem]
        is_seen = any(map(_is_seen, (node, *parts)))
        is_seen = is_seen and not node.meta.get("backward")  # A gradient can be copied back.
        if is_seen or not _images(node) or not _follows_its_inputs(node):
            continue
        is_next = not chosen.keys().isdisjoint(node.all_input_nodes)
        if _is_worth_starting(node) if node.target in _WEIGHT_AT else is_next:
            chosen.update(dict.fromkeys([node, *filter(_images, parts)]))
    return chosen


def _copies_at_borders(
    graph: Graph, chosen: Mapping[Node, None], handed_on: Mapping[Node, Node]
) -> dict[tuple[Any, ...], list[Node]]:
    """The users that need a node in the other layout. Those in one stretch share a copy."""
    output: Any = graph.output_node()
    unseen = [node for placeholder, node in handed_on.items() if placeholder in chosen]
    copies: dict[tuple[Any, ...], list[Node]] = {}
    for user in graph.nodes:
        if user.target in _TAKE_ANY_LAYOUT or user.target is operator.getitem:
            continue
        for node in user.all_input_nodes:
            if user is output and unseen.count(node) == output.args[0].count(node):
                continue
            if _crosses_border(node, user, chosen):
                scope = (node if user is output else user).meta
                key = node, user is output, scope["stretch"], scope["checkpoint"]
                copies.setdefault(key, []).append(user)
    return copies


def _crosses_border(node: Node, user: Node, chosen: Mapping[Node, None]) -> bool:
    value: Any = node.meta.get("val")
    if user.op == "output" and node.target is operator.getitem and node.args[0] in chosen:
        # The two layouts of a 1 x 1 weight's gradient differ only in strides, but those are seen.
        return value is not None and value.ndim == 4
    return (node in chosen) != (user in chosen) and _is_image(value)


def _insert_copy(node: Node, users: list[Node], layout: torch.memory_format) -> None:
    """The copy belongs to its first user, so the backward pass makes its own and none is saved."""
    owner = node if users[0].op == "output" else users[0]
    with node.graph.inserting_before(users[0]):
        copy = node.graph.call_function(aten.clone.default, (node,), {"memory_format": layout})
    own = ("result", "exposed", "accumulates", "effects")
    copy.meta = {key: value for key, value in owner.meta.items() if key not in own}
    copy.meta["val"] = _rearranged(node.meta["val"], layout)
    for user in users:
        user.replace_input_with(node, copy)


def _rearranged(value: Any, layout: torch.memory_format = torch.channels_last) -> Any:
    if not _is_image(value):
        return value
    x = value.metadata
    strides = channels_last_strides(x.size) if layout is torch.channels_last else x.stride
    return FakeTensor(value.fake_mode, x.viewed(x.size, strides, -x.offset), Storage())
