"""Make a graph whole again after a pass has edited it (Inductor: `FakeTensorUpdater`).

So a pass only has to rewire nodes. Here its new nodes get fake values and source lines, what it
left unused goes, and what it broke is found while the pass can still be named.
"""

import functools
import math
import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from minidynamo.lowering import excerpts, graphs
from minidynamo.lowering.graphs import AtenGraphBuilder, CannotLower, call_of, effects_at, value_of
from minidynamo.lowering.recorder import Recorder
from minidynamo.lowering.recording import Interpreter
from minidynamo.research import snippets
from minidynamo.tensors import FakeMode, NeedsData, calculate, hint_of, torch_private
from minidynamo.tensors.effects import effects_of
from minidynamo.tensors.operators import aten, tensors_in, values_in


def counterparts(before: Graph, after: Graph) -> dict[Node, Node]:
    """For the nodes of `after`, the one in `before` that has its name, or whose place it took."""
    named = {node.name: node for node in before.nodes}
    found = {node: named[node.name] for node in after.nodes if node.name in named}
    found[after.output_node()] = before.output_node()
    for node in reversed(after.nodes):
        if node in found and node.target == found[node].target:
            for new, old in zip(values_in(node.args), values_in(found[node].args), strict=False):
                if isinstance(new, Node) and isinstance(old, Node):
                    found.setdefault(new, old)
    return found


def repair(before: GraphModule, after: GraphModule, is_aten: bool) -> None:
    graph, key = after.graph, "val" if is_aten else "example_value"
    graph.lint()
    old_inputs, inputs = (each.graph.find_nodes(op="placeholder") for each in (before, after))
    if len(inputs) != len(old_inputs):
        raise ValueError("the graph must keep its inputs")
    for node, old in zip(inputs, old_inputs, strict=True):
        node.meta.update(old.meta)
    matches = counterparts(before.graph, graph)
    for node in reversed(graph.nodes):
        # A node of the joint graph has to be there for the first pass that needs it.
        users = sorted(node.users, key=lambda user: user.meta.get("stretch", math.inf))
        models = [*filter(None, (matches.get(node), *users, node.prev))]
        model = next((each for each in models if "stack_trace" in each.meta), node)
        node.meta = snippets.tags_of(model) | node.meta

    mode = before.meta.get("fake_mode")
    if is_aten:
        with torch_private.without_autocast():
            _infer_aten(after, before.meta["fake_mode"], matches)
    if is_aten or (mode and _infer_torch(after, mode)):
        _compare_results(before.graph, graph, key)
        if is_aten:
            _restore_layouts(before.graph, graph, before.meta["fake_mode"])
        _remove_replaced(graph, {node.name for node in before.graph.nodes if not node.users})
    after.recompile()


def _remove_replaced(graph: Graph, never_used: set[str]) -> None:
    for node in reversed(graph.nodes):
        effects = effects_at(node)
        is_kept = node.name in never_used or effects.written or effects.random or effects.opaque
        has_value = node.meta.get("val", node.meta.get("example_value")) is not None
        if node.op.startswith("call") and has_value and not (node.users or is_kept):
            graph.erase_node(node)


def _compare_results(before: Graph, after: Graph, key: str) -> None:
    def describe(result: Any) -> str:
        value = result.meta.get(key) if isinstance(result, Node) else result
        if not isinstance(value, torch.Tensor):
            return "no tensor"
        return f"{value.dtype}{[hint_of(size) for size in value.shape]} on {value.device}"

    old, new = ([*map(describe, values_in(each.output_node().args))] for each in (before, after))
    if old != new:
        raise ValueError(f"the graph must still return {old}, but returns {new}")


# At the torch level


class _Annotator(Interpreter):
    def call(self, node: Node, args: Any, kwargs: Any) -> Any:
        call = super().call
        value, effects = self.mode.run(lambda: call(node, args, kwargs), ())
        node.meta.update(example_value=value, effects=effects)
        return value


def _infer_torch(module: GraphModule, mode: FakeMode) -> bool:
    """False if fake tensors cannot run the graph, through no fault of the pass."""
    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    fakes = [mode.from_real(x) if isinstance(x, torch.Tensor) else x for x in examples]
    try:
        _Annotator(Recorder(mode)).run(module, fakes)
    except (CannotLower, NeedsData):
        return False
    return True


# At the ATen level


def _infer_aten(module: GraphModule, mode: FakeMode, matches: dict[Node, Node]) -> None:
    def is_new(node: Node) -> bool:
        calls = (call_of(each, name=lambda _: ...) for each in (node, matches.get(node, node)))
        return node not in matches or operator.ne(*calls)

    symbolic = snippets.symbolic_inputs(module.graph)
    for node in module.graph.nodes:
        if node.op == "get_attr":
            node.meta["val"] = mode.from_real(operator.attrgetter(node.target)(module))
        elif node.op == "call_module":
            raise ValueError(f"an ATen graph cannot call the module {node.target}")
        elif node.op.startswith("call") and "on_data" not in node.meta:
            if is_new(node) and not _is_bookkeeping(node):
                _record_again(node, symbolic, mode)
            else:
                _infer(node, mode)
                snippets.follow_gradient(node)


def _is_bookkeeping(node: Node) -> bool:
    """Picking from a tuple, computing a size, or the final write to an input."""
    if node.target is operator.getitem:
        return not graphs.is_tensor(node.args[0])
    if node.target is aten.copy_.default:
        return node.all_input_nodes[0].op == "placeholder"
    if isinstance(node.target, torch_private.OpOverload):
        return node.target is aten.sym_size.int
    return getattr(node.target, "__module__", "") in ("_operator", "math") and all(
        map(graphs.is_number, node.all_input_nodes)
    )


def _infer(node: Node, mode: FakeMode) -> None:
    op: Any = node.target
    args: Any = map_arg(node.args, value_of)
    kwargs = map_arg(node.kwargs, value_of)
    if op is operator.getitem:
        node.meta["val"] = args[0][args[1]]
    elif op is aten.sym_size.int:
        node.meta["val"] = graphs.metadata_of(node.all_input_nodes[0]).size[args[1]]
    elif isinstance(op, torch_private.OpOverload):
        node.meta.update(val=mode.run_op(op, args, kwargs), effects=effects_of(op, args, kwargs))
    else:
        node.meta["val"] = calculate(op, *args)


def _record_again(node: Node, symbolic: list[Node], mode: FakeMode) -> None:
    """A pass may call `torch.square`, or leave out defaults. Put in the ATen ops behind it."""
    alone = excerpts.extract(mode, [node], [node], symbolic, may_repeat=lambda _: False)
    inputs = [(each.name, snippets.example_of(each)) for each in alone.inputs]
    snippet = snippets.record(mode, lambda inner, *x: inner.run(alone.graph_module, x), inputs)
    graph, step = node.graph, node.prev
    results = snippets.insert(snippet, alone.inputs, node)
    while (step := step.next) is not node:
        _infer(step, mode)  # For the memory that its views share.
    is_tuple = isinstance(snippet.meta["returned"][0], tuple | list)
    places: Any = {item: item.args[1] for item in node.users} if is_tuple else {node: 0}
    swaps = {old: results[place] for old, place in places.items()}
    for old, new in swaps.items():
        for user in [*old.users]:
            user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: swaps.get(x, x))
        graph.erase_node(old)
        if isinstance(new, Node) and new not in alone.inputs:
            new.name = old.name
    if is_tuple:
        graph.erase_node(node)


def _op_and_shapes(node: Node) -> Any:
    operands = tensors_in([*map(value_of, node.args)])
    return graphs.op_behind(node), [[*map(hint_of, each.shape)] for each in operands]


def _restore_layouts(before: Graph, graph: Graph, mode: FakeMode) -> None:
    """The caller counts on the strides of each result, and on which of them share memory."""

    def sharing(graph: Graph) -> list[int]:
        inputs = graph.find_nodes(op="placeholder")
        nodes = [*inputs, *values_in(graph.output_node().args)]
        owners = [value_of(x).fake_storage if graphs.is_tensor(x) else x for x in nodes]
        return [*map(owners.index, owners[len(inputs) :])]

    @functools.cache
    def restored(old: Any, new: Any) -> Node:
        """A view is taken again of its restored base, so that a write to one is seen in both."""
        if old.op == "placeholder":
            return new
        is_view = graphs.is_view(old) and _op_and_shapes(old) == _op_and_shapes(new)
        base = restored(old.args[0], new.args[0]) if is_view else new
        builder, place = AtenGraphBuilder(mode), new.next
        builder.graph, builder.tags = graph, builder.tags | snippets.tags_of(old)
        while place.op != "output" and not effects_at(place).written:  # `new` may be an input.
            place = place.next
        with graph.inserting_before(place):
            if is_view:
                (view := graph.node_copy(new)).update_arg(0, base)
                _infer(view, mode)
                return view
            builder.find_symbols(graph.find_nodes(op="placeholder"))
            return builder.call(aten.copy.default, builder.empty_like(graphs.metadata_of(old)), new)

    olds, news = (values_in(each.output_node().args) for each in (before, graph))
    results = [*zip(olds, news, sharing(before), sharing(graph), strict=True)]
    changed = {
        shared
        for old, new, shared, shares in results
        if graphs.is_tensor(old)
        if shared != shares or graphs.metadata_of(old).key != graphs.metadata_of(new).key
    }
    news = [restored(old, new) if shared in changed else new for old, new, shared, _ in results]
    graph.output_node().args = (tuple(news),)


# At the joint level


def sort_into_stages(before: Graph, graph: Graph) -> None:
    """What is made from a gradient runs in the backward graph which that gradient comes in to."""
    stages: dict[Node, int] = {}
    for node in graph.nodes:
        found = {stages[each] for each in node.all_input_nodes if each in stages}
        if node.op == "placeholder" and node.meta.get("backward"):
            found = {node.meta["stretch"]}
        if found and node.op != "output":
            stages[node] = max(found)
            node.meta.update(stretch=max(found), backward=True)
            if len(found) > 1:
                raise ValueError(f"{node.name} uses the gradients of two backward graphs")
    for old, new in zip(*(values_in(x.output_node().args) for x in (before, graph)), strict=True):
        if new in stages and stages[new] != old.meta["stretch"]:
            raise ValueError(f"{old.name} is needed before the gradient that {new.name} uses")
