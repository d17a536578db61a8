"""Infer the metadata of an op's results from that of its arguments, in the cheapest sound way.

1. A view has a rule for its sizes, strides and offset.
2. Most other ops have a rule for their sizes. The real kernel runs on a miniature of the
   arguments and shows the rest: dtype, order of dimensions, errors. That costs microseconds, and
   it is eager's answer by construction.
3. Without a rule, the real kernel runs at full size, and any symbolic size is fixed.
"""

from dataclasses import replace
from typing import Any

import torch

from minidynamo.nn import layer_rules  # noqa: F401
from minidynamo.tensors import operators
from minidynamo.tensors.fake_tensor import NeedsData
from minidynamo.tensors.metadata import Metadata, contiguous_strides, shrink
from minidynamo.tensors.numbers import SYMBOLIC, fix, hint_of
from minidynamo.tensors.probes import Outcome, metadata_in, probe
from minidynamo.tensors.size_rules import Rule, rule_for
from minidynamo.tensors.view_rules import VIEW_RULES, Declined, require

aten = torch.ops.aten

# Arguments that hold sizes, and so shrink with the tensors.
_SIZE_ARGUMENTS = {"size", "normalized_shape", "repeats", "num_weights"}
# They return nothing, and would fail on made-up data.
_CHECKS = operators.overloads("_linalg_check_errors _assert_async")
_SCATTERS = operators.overloads("slice_scatter.default select_scatter.default")
_GRADIENTS_OF_PARTS = {
    aten.select_backward.default: aten.select.int,
    aten.slice_backward.default: aten.slice.Tensor,
}
# The sizes of their results depend on data, though no tag says so.
_UNTAGGED = {"_pack_padded_sequence", "_unique", "_nested_tensor_from_mask", "_print", "set_"}


def infer(op: Any, args: Any, kwargs: Any) -> Outcome:
    _refuse_if_data_decides(op, args, kwargs)
    if op is aten.repeat_interleave.Tensor:
        return Outcome(args[0].viewed([kwargs["output_size"]], [1], -args[0].offset))
    try:
        if op in VIEW_RULES:
            return Outcome(VIEW_RULES[op](*operators.bind(op, args, kwargs).values()))
        rule = rule_for(op)
        # A loop over the rows of a tensor makes many of these. None may cost a full-size run.
        if rule is not None and op in _SCATTERS and not args[0].repeats_elements():
            rule.sizes(*operators.bind(op, args, kwargs).values())
            return Outcome(replace(args[0], offset=0))
        if op in _GRADIENTS_OF_PARTS:
            gradient, size, *where = args
            whole = gradient.viewed(size, contiguous_strides(size), -gradient.offset)
            require(VIEW_RULES[_GRADIENTS_OF_PARTS[op]](whole, *where).size == gradient.size)
            return Outcome(whole)
        if rule is not None and (rule.miniature or _is_symbolic((args, kwargs))):
            return _follow_rule(rule, op, args, kwargs)
    except Declined:
        pass
    if operators.changes_layout(op):
        raise NeedsData(f"{op} changes the memory behind a tensor")
    if op in _CHECKS:
        return Outcome(None)
    try:
        return probe(op, *_map_numbers(fix, (args, kwargs)))
    except RuntimeError as error:
        # The values in a tensor of lengths or counts must fit the other arguments, and ours do not.
        dtypes = {each.dtype for each in metadata_in((args, kwargs))}
        has_counts = rule_for(op) is None and dtypes & {torch.int32, torch.int64}
        if has_counts or isinstance(error, torch.linalg.LinAlgError):
            raise NeedsData(f"{op} fails on made-up data: {error}") from error
        raise


def _refuse_if_data_decides(op: Any, args: Any, kwargs: Any) -> None:
    if torch.Tag.data_dependent_output in op.tags:
        raise NeedsData(f"the result of {op} is a value read from a tensor")
    if op is aten.index.Tensor:
        dynamic = any(each and each.dtype in (torch.bool, torch.uint8) for each in args[1])
    else:
        dynamic = torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
    if dynamic or operators.name_of(op) in _UNTAGGED:
        raise NeedsData(f"the shape of the result of {op} depends on data")


def _is_symbolic(arguments: Any) -> bool:
    return any(
        each.is_symbolic if isinstance(each, Metadata) else isinstance(each, SYMBOLIC)
        for each in operators.values_in(arguments)
    )


def _map_numbers(function: Any, arguments: Any) -> Any:
    return operators.map_values(
        lambda each: each.map(function) if isinstance(each, Metadata) else function(each), arguments
    )


def _follow_rule(rule: Rule, op: Any, args: Any, kwargs: Any) -> Outcome:
    arguments = operators.bind(op, args, kwargs)
    outs = operators.out_names(op)
    sizes = rule.sizes(*(value for name, value in arguments.items() if name not in outs))
    tensors = metadata_in(arguments)
    # Shrinking guards all that the layout of the results can depend on, so it is always done.
    examples = {id(each): each.miniature() for each in tensors}
    if not rule.miniature:
        examples = {id(each): each.map(hint_of) for each in tensors}

    def example(name: str, value: Any) -> Any:
        number = shrink if rule.miniature and name in _SIZE_ARGUMENTS else hint_of
        return operators.map_values(lambda each: examples.get(id(each)) or number(each), value)

    args = tuple(example(name, value) for name, value in zip(arguments, args, strict=False))
    try:
        outcome = probe(op, args, {name: example(name, value) for name, value in kwargs.items()})
    except Exception:
        raise Declined from None  # Only the real sizes can tell whether eager would complain.
    require(not outcome.warned)
    several = isinstance(outcome.results, tuple | list)
    results, pairs = [], [(examples[id(each)], each) for each in tensors]
    for place, probed in enumerate(outcome.results if several else [outcome.results]):
        size = sizes[place] if isinstance(sizes, list) else sizes
        if written := operators.returned_names(op)[place]:
            require(arguments[written].size == size)
            results.append(arguments[written])
        elif operators.name_of(op) in ("empty_strided", "new_empty_strided"):
            results.append(probed.viewed(size, arguments["stride"]))
        else:
            results.append(probed and _enlarge(probed, size, pairs))
    return Outcome(tuple(results) if several else results[0])


def _enlarge(probed: Metadata, size: Any, inputs: list[tuple[Metadata, Metadata]]) -> Metadata:
    """Lay out a result of the given size as the kernel laid out the probed one."""
    has_empty_input = any(0 in example.size for example, _ in inputs)
    if probed.size == (0,) and inputs and not has_empty_input and size != (0,):
        return probed  # A result that this call leaves out, such as statistics in eval mode.
    require(tuple(map(shrink, size)) == tuple(map(shrink, probed.size)))
    result = probed.resized(size)
    # A kernel that keeps the layout of an input also keeps its gaps, and its unused strides.
    regular = {1} | {n * step for n, step in zip(probed.size, probed.stride, strict=True) if n > 1}
    if result is None or not regular.issuperset(probed.stride):
        for example, x in inputs:
            if (example.size, example.stride) == (probed.size, probed.stride) and x.size == size:
                return replace(probed, size=x.size, stride=x.stride)
        require(result is not None and 0 not in probed.size)
    assert result is not None
    return result
