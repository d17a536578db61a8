"""`extend.replace_pattern`: a pass made of two plain functions (Inductor: `register_replacement`).

For each place that has the pattern's ops, it tries what the inputs may be (matching.py), until the
pattern, traced on those, is just what the graph computes. Then the replacement is traced on them.
"""

import itertools
import math
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch.fx import GraphModule, Node

from minidynamo.errors import blaming
from minidynamo.events.tracing import parse_stack
from minidynamo.lowering import graphs
from minidynamo.lowering.graphs import Function, effects_at, metadata_of, value_of
from minidynamo.plugins import NAMES
from minidynamo.research import matching, snippets
from minidynamo.research.matching import Choice, Link, Miss, Number, computes, source_of
from minidynamo.research.rearrangements import MOVES, PERMUTES, RESHAPES, chain_to, undo
from minidynamo.settings import name_of
from minidynamo.tensors import FakeMode, hint_of
from minidynamo.tensors.fake_tensor import same
from minidynamo.tensors.numbers import SYMBOLIC, expression_of
from minidynamo.tensors.operators import values_in

_MOST_TRIES = 500


class replace_pattern:
    """A pass that puts `replacement(*inputs)` wherever a graph computes `pattern(*inputs)`.

    Both return one tensor. `example_inputs` are tensors of any size, and numbers.
    """

    def __init__(self, pattern: Function, replacement: Function, example_inputs: Any) -> None:
        self.pattern, self.replacement, self.examples = pattern, replacement, example_inputs
        self.__name__ = f"{name_of(pattern)} -> {name_of(replacement)}"
        self.matches = 0
        """How many places it has replaced, in all the graphs that it was given."""
        self.misses: list[str] = []
        """For each place that came close, where it is and why it was left."""
        with blaming("the pattern", pattern):
            if not isinstance(example_inputs, list | tuple):
                raise TypeError("example_inputs must be a list or tuple of its arguments")
            _check_pattern(wanted := _trace_examples(pattern, example_inputs))
        with blaming("the replacement", replacement):
            given = _trace_examples(replacement, example_inputs)
            _check_result(given.meta["returned"], wanted.meta["returned"])

    def __str__(self) -> str:
        counts = f"{self.__name__}: {self.matches} replaced, {len(self.misses)} missed"
        return "\n    ".join([counts, *dict.fromkeys(self.misses)])

    def __call__(self, module: GraphModule) -> None:
        if not isinstance(module, GraphModule) or any(
            "example_value" in x.meta for x in module.graph.nodes
        ):
            raise TypeError('a pattern is for the levels "forward", "joint" and "aten"')
        search = _Search(self, module)
        for node in [*reversed(module.graph.nodes)]:
            if node.users and graphs.is_tensor(node) and node.target not in MOVES:
                self.matches += search.replace(node)
        for node, reason in sorted((search.outline.near_misses() | search.misses).items()):
            lines = parse_stack(node.stack_trace)[-1:]
            where = "".join(f"{os.path.basename(x.filename)}:{x.line}, " for x in lines)
            self.misses.append(f"{where}at {node.name}: {reason}")


NAMES["replace_pattern"] = replace_pattern


class _Search:
    """For one pattern in one graph."""

    def __init__(self, rule: replace_pattern, module: GraphModule) -> None:
        self.rule, self.mode = rule, module.meta["fake_mode"]
        self.outline = matching.Outline(_trace(FakeMode(), rule.pattern, rule.examples).graph)
        self.symbolic = [*map(Choice, snippets.symbolic_inputs(module.graph))]
        self.misses: dict[Node, str] = {}
        self._traces: dict[Any, GraphModule] = {}
        self._agreements: dict[Any, bool] = {}

    def replace(self, last: Node) -> bool:
        """Replace the place that ends in this node, if there is one."""
        missed, source = [], source_of(last)
        for choices in itertools.islice(self.outline.inputs_at(last), _MOST_TRIES):
            try:
                self._compare(choices, last, hint_of)  # A wrong guess must add no guard.
                self._swap(choices, last, self._compare(choices, last, snippets.as_it_is))
            except Miss as miss:
                missed.append(miss)
            else:
                self.misses.pop(source, None)
                return True
        if missed:
            self.misses[source] = min(missed, key=lambda each: each.differences).reason
        return False

    def _trace_on(
        self, function: Function, choices: Sequence[Choice], number: Number
    ) -> GraphModule:
        given = (*choices, *(() if number is hint_of else self.symbolic))
        examples = [snippets.example_of(each.value, number) for each in given]
        return _trace(self.mode, lambda *x: function(*map(Choice.viewed, choices, x)), examples)

    def _compare(self, choices: Sequence[Choice], last: Node, number: Number) -> list[Node]:
        """Gives the pattern's node for `last`, and the views of it that the pattern ends in."""
        if (key := (number, *(each.key for each in choices))) not in self._traces:
            try:
                self._traces[key] = self._trace_on(self.rule.pattern, choices, number)
            except Exception as error:
                raise Miss(f"the pattern raises on these inputs: {error}", math.inf) from error
        graph = self._traces[key].graph
        placeholders = graph.find_nodes(op="placeholder")
        inputs = dict(zip(placeholders, (x.value for x in choices), strict=False))
        tail = chain_to(matching.result_of(graph), RESHAPES | PERMUTES)
        misses = [Miss("on these inputs the pattern has other ops", math.inf)]
        ways = matching.linkings([Link(tail[0], last, last)], dead_ends=[])
        for links in itertools.islice(ways, _MOST_TRIES):
            if found := [*filter(None, (matching.difference(x, inputs, hint_of) for x in links))]:
                misses.append(Miss(found[0], len(found)))
            elif not any(matching.difference(each, inputs, number) for each in links):
                return tail
        raise min(misses, key=lambda each: each.differences)

    def _swap(self, choices: Sequence[Choice], last: Node, tail: list[Node]) -> None:
        inside = matching.nodes_of_place(last, [x.value for x in choices if computes(x.value)])
        returned = (
            x for out in last.graph.output_node().all_input_nodes for x in chain_to(out, MOVES)
        )
        # The caller may write to a result, so the replacement must not have saved that tensor.
        is_exposed, like = last.meta.get("requires_grad") and last in returned, metadata_of(last)
        has_writes = any("in_place" in node.meta for node in last.graph.nodes)

        def replacement(*inputs: Any) -> torch.Tensor:
            _check_result(result := self.rule.replacement(*inputs), value_of(tail[-1]))
            result = undo(tail, result).reshape(like.size)
            is_shared = has_writes and cast(Any, result).fake_storage.is_input
            if is_exposed or is_shared or not all(map(same, result.stride(), like.stride)):
                return result.new_empty_strided(like.size, like.stride).copy_(result)
            return result

        try:
            snippet = self._trace_on(replacement, choices, snippets.as_it_is)
        except Exception as error:
            raise Miss(f"the replacement does not fit: {error}") from error
        effects = map(effects_at, (*snippet.graph.nodes, *inside))
        if not (any(each.random or each.opaque for each in effects) or self._agree_on(choices)):
            raise Miss("on inputs like these, the replacement gives other values than the pattern")
        (new,) = snippets.insert(snippet, [x.value for x in (*choices, *self.symbolic)], last)
        last.replace_all_uses_with(new)
        for node in reversed(inside):
            if not node.users:
                node.graph.erase_node(node)

    def _agree_on(self, choices: Sequence[Choice]) -> bool:
        """A replacement may be right only for inputs like the examples, as `x.sum(-1)` is for
        `x.sum(1)`. One that is meant to differ has to stay about as close as it is on those."""
        if (key := tuple(each.key for each in choices)) not in self._agreements:
            usual = _error(self.rule, [*map(Choice, self.rule.examples)], {})
            errors = (_error(self.rule, choices, symbols) for symbols in _trials(choices))
            self._agreements[key] = not any(error > 10 * usual + 1 for error in errors)
        return self._agreements[key]


def _trace(mode: FakeMode, function: Function, inputs: Sequence[Any]) -> GraphModule:
    named = (("x", each) for each in inputs)
    module = snippets.record(mode, lambda _, *given: mode.call(function, given, {}), named)
    if not isinstance(returned := module.meta["returned"], torch.Tensor):
        raise TypeError(f"it must return one tensor, not {type(returned).__name__}")
    if module.meta["constants"]:
        raise ValueError("it uses a tensor that is not one of its arguments")
    return module


@torch.enable_grad()
def _trace_examples(function: Function, examples: Sequence[Any]) -> GraphModule:
    module = _trace(FakeMode(), function, examples)
    if module.meta["stops_gradients"]:
        raise ValueError(
            "ATen ops cannot stand for its `no_grad` or `autograd.Function`; "
            "use `detach`, or a custom op with `register_autograd`"
        )
    return module


def _check_pattern(module: GraphModule) -> None:
    if chain_to(matching.result_of(module.graph), MOVES)[0].op == "placeholder":
        raise ValueError("it computes nothing but views")
    for place, node in enumerate(module.graph.nodes):
        if node.op == "placeholder" and computes(node) and not node.users:
            raise ValueError(f"it does not use the values of argument {place}")
        if effects_at(node).random and graphs.op_behind(node).namespace == "aten":
            raise ValueError("it draws random numbers, so replacing it would change the stream")


def _check_result(given: Any, wanted: Any) -> None:
    if (given.dtype, given.dim(), given.shape) != (wanted.dtype, wanted.dim(), wanted.shape):
        raise ValueError(f"it gives {given.metadata} where the pattern gives {wanted.metadata}")


def _trials(choices: Sequence[Choice]) -> Iterator[dict[str, Any]]:
    """Values for the symbols: those of this call, and then two others for each in turn."""
    yield {}
    numbers = values_in([getattr(value_of(x.value), "shape", value_of(x.value)) for x in choices])
    expressions = (expression_of(each) for each in numbers if isinstance(each, SYMBOLIC))
    for symbol in dict.fromkeys(symbol for each in expressions for symbol in each.symbols()):
        yield from ({symbol.name: symbol.hint + 1}, {symbol.name: symbol.hint * 2})


def _error(rule: replace_pattern, choices: Sequence[Choice], symbols: dict[str, Any]) -> float:
    """That of the replacement, in units of what rounding may do. NaN if nothing can be said."""
    generator = torch.Generator().manual_seed(0)

    def draw(like: Any) -> Any:
        """Integers are 0 or 1, and so may be masks or indices."""
        if isinstance(like, SYMBOLIC):
            values = {x.name: x.hint for x in expression_of(like).symbols()} | symbols
            return expression_of(like).evaluate(values.get, operator.call)
        if not isinstance(like, torch.Tensor):
            return like
        drawn = torch.randn([*map(draw, like.shape)], generator=generator, device="cpu")
        return (drawn if like.is_floating_point() else drawn > 0).to(like.device, like.dtype)

    try:
        inputs = [each.viewed(draw(value_of(each.value))) for each in choices]
        wanted, given = rule.pattern(*inputs), rule.replacement(*inputs)
        exact, close = (each[wanted.isfinite()].float() for each in (wanted, given))
    except Exception:
        return math.nan
    return float((close - exact).norm() / exact.norm()) / (0.05 if wanted.itemsize < 4 else 1e-3)
