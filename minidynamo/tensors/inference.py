"""Infer the metadata of an op's results from that of its arguments, in the cheapest sound way.

1. A view has a rule for its sizes, strides and offset.
2. Most other ops have a rule for their sizes. The real kernel runs on a miniature of the
   arguments and shows the rest: dtype, order of dimensions, errors. That costs microseconds, and
   it is eager's answer by construction.
3. Without a rule, the real kernel runs at full size, and any symbolic size is specialized.

Such a run, on made-up data, is a *probe*. PyTorch has a meta kernel for every op instead. Those
import Dynamo, and they do not always give the strides that the real kernel gives.
"""

import contextlib
import functools
import mmap
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import NoneType
from typing import Any

import torch

from minidynamo.tensors import effects, global_state, operators, torch_private
from minidynamo.tensors.fake_tensor import Metadata, NeedsData, refusal, shrink
from minidynamo.tensors.numbers import SYMBOLIC, expression_of, hint_of, specialize
from minidynamo.tensors.size_rules import Declined, Rule, masks_in, require, rule_for
from minidynamo.tensors.view_rules import VIEW_RULES

# Arguments that hold sizes, and so shrink with the tensors.
_SIZE_ARGUMENTS = {"size", "normalized_shape", "repeats", "num_weights"}
# They return nothing, and would fail on made-up data.
_CHECKS = operators.overloads("_linalg_check_errors _assert_async")
_GIVEN_STRIDES = operators.overloads("empty_strided.default new_empty_strided.default")
# The sizes of their results depend on data, though no tag says so.
_UNTAGGED = {"_pack_padded_sequence", "_unique", "_nested_tensor_from_mask", "_print", "set_"}
_INTEGERS = {torch.int32, torch.int64}


@dataclass(frozen=True)
class Outcome:
    results: Any
    """What the op returned, with `Metadata` in place of each tensor."""
    warned: bool = False


def by_view_rule(op: Any, args: Any, kwargs: Any) -> Outcome | None:
    rule = VIEW_RULES.get(op) if rule_for(op) else VIEW_RULES.find(op)
    with contextlib.suppress(Declined, IndexError):
        return Outcome(rule(*operators.bind(op, args, kwargs).values())) if rule else None
    return None


def by_size_rule(op: Any, args: Any, kwargs: Any) -> Outcome | None:
    rule = rule_for(op)
    if rule is None or not (rule.miniature or _is_symbolic((args, kwargs))):
        return None
    arguments, outs = operators.bind(op, args, kwargs), operators.out_names(op)
    taken = rule.takes.split() or [name for name in arguments if name not in outs]
    try:
        sizes = rule.sizes(*map(arguments.get, taken))
        small = {name: _example(rule, name, value) for name, value in arguments.items()}
        outcome = probe(op, tuple(small.values())[: len(args)], {n: small[n] for n in kwargs})
        require(not outcome.warned)
        results = operators.values_in(outcome.results)
        inputs = dict(zip(metadata_in(small), metadata_in(arguments), strict=True))
        for place, probed in enumerate(results):
            size = sizes[place] if isinstance(sizes, list) else sizes
            is_given = operators.declared_writes(op) or op in _GIVEN_STRIDES
            given = _given_layout(op, arguments, place, probed, size) if is_given else None
            results[place] = given or (probed and _enlarge(probed, size, inputs))
    except Exception:
        return None  # Only the real sizes can tell whether eager would complain.
    return Outcome(tuple(results) if isinstance(outcome.results, tuple | list) else results[0])


def by_probe(op: Any, args: Any, kwargs: Any) -> Outcome:
    _refuse_if_data_decides(op, args, kwargs)
    if op is operators.aten.repeat_interleave.Tensor:  # No made-up counts add up to its size.
        return Outcome(args[0].viewed([kwargs["output_size"]], [1], -args[0].offset))
    if operators.changes_layout(op):
        raise NeedsData(f"{op} changes the memory behind a tensor")
    if op in _CHECKS:
        return Outcome(None)
    try:
        return probe(op, *operators.map_values(_specialized, (args, kwargs)))
    except RuntimeError as error:
        # The values in a tensor of lengths or counts must fit the other arguments, and ours do not.
        dtypes = {each.dtype for each in metadata_in((args, kwargs))}
        has_counts = rule_for(op) is None and dtypes & _INTEGERS
        if has_counts or isinstance(error, torch.linalg.LinAlgError):
            raise NeedsData(f"{op} fails on made-up data: {error}") from error
        raise


def _refuse_if_data_decides(op: Any, args: Any, kwargs: Any) -> None:
    if torch.Tag.data_dependent_output in op.tags:
        raise NeedsData("it reads a value from a tensor")
    is_dynamic = torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
    if op is operators.aten.index.Tensor:
        is_dynamic = bool(masks_in(args[1]))
    if is_dynamic or operators.name_of(op) in _UNTAGGED:
        raise NeedsData("the shape of its result depends on data")


def _is_symbolic(arguments: Any) -> bool:
    return any(
        each.is_symbolic if isinstance(each, Metadata) else isinstance(each, SYMBOLIC)
        for each in operators.values_in(arguments)
    )


def _specialized(value: Any) -> Any:
    return value.map(specialize) if isinstance(value, Metadata) else specialize(value)


def _example(rule: Rule, name: str, value: Any) -> Any:
    """What a probe is given in the place of an argument."""
    if isinstance(value, Metadata):
        miniature = value.miniature()  # Even if unused: this guards all that layouts depend on.
        return miniature if rule.miniature else value.map(hint_of)
    if isinstance(value, list | tuple):
        return [_example(rule, name, each) for each in value]
    return shrink(value) if rule.miniature and name in _SIZE_ARGUMENTS else hint_of(value)


def _given_layout(op: Any, arguments: Any, place: int, probed: Metadata, size: Any) -> Any:
    """That of a result which is an argument, or whose strides are. None for any other."""
    if op in _GIVEN_STRIDES:
        return probed.viewed(size, arguments["stride"])
    written = arguments.get(operators.returned_names(op)[place])
    require(written is None or written.size == size)
    return written


def _enlarge(probed: Metadata, size: Any, inputs: dict[Metadata, Metadata]) -> Metadata:
    """Lay out a result of the given size as the kernel laid out the probed one."""
    if probed.size == (0,) and inputs and all(x.numel for x in inputs) and size != (0,):
        return probed  # A result that this call leaves out, such as statistics in eval mode.
    require(tuple(map(shrink, size)) == tuple(map(shrink, probed.size)))
    regular = {1} | {n * step for n, step in zip(probed.size, probed.stride, strict=True) if n > 1}
    result = probed.resized(size) if regular.issuperset(probed.stride) else None
    return result or _like_an_input(probed, size, inputs)


def _like_an_input(probed: Metadata, size: Any, inputs: dict[Metadata, Metadata]) -> Metadata:
    """A kernel that keeps the layout of an input also keeps its gaps, and its unused strides."""
    for example, x in inputs.items():
        if (example.size, example.stride) == (probed.size, probed.stride) and x.size == size:
            return replace(probed, size=x.size, stride=x.stride)
    result = probed.resized(size)
    if result is None or 0 in probed.size:
        raise Declined
    return result


# Probes

_OWN_KEYS = {int, NoneType, torch.dtype, torch.device, torch.layout, torch.memory_format}
_MAX_REMEMBERED = 20_000
_remembered: dict[Any, Outcome] = {}


def key_of(value: Any) -> Any:
    """A key under which arguments that differ in anything, even 1 and 1.0, differ."""
    kind = type(value)
    if kind is Metadata:
        return value.key
    if kind in _OWN_KEYS:
        return value
    if isinstance(value, list | tuple):
        return tuple(map(key_of, value))
    if isinstance(value, SYMBOLIC):
        return expression_of(value)
    if isinstance(value, bool | float | complex | str):
        return repr(value)
    raise NeedsData(f"an argument of type {kind.__name__} has state that cannot be faked")


def key_of_call(op: Any, args: Any, kwargs: Any) -> Any:
    state = global_state.snapshot(global_state.affecting(operators.name_of(op)))
    return op, key_of(args), key_of(tuple(kwargs.items())), state


def metadata_in(arguments: Any) -> list[Metadata]:
    return [each for each in operators.values_in(arguments) if isinstance(each, Metadata)]


def probe(op: Any, args: Any, kwargs: Any) -> Outcome:
    """Run an op whose arguments are concrete, with `Metadata` in place of each tensor."""
    key = key_of_call(op, args, kwargs)
    if key not in _remembered:
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        on_gpu = {x.dtype for x in metadata_in((args, kwargs)) if x.device.type != "cpu"}
        with torch_private.without_dispatch_to_python(), torch_private.without_torch_function():
            try:
                fill = _safe_fill(op, args, kwargs) if on_gpu & _INTEGERS else 0
                _remembered[key] = _run(op, args, kwargs, fill)
            except RuntimeError:  # Zeros suit indices, but not divisors or probabilities.
                _remembered[key] = _run(op, args, kwargs, fill=1)
    return _remembered[key]


def _safe_fill(op: Any, args: Any, kwargs: Any) -> int:
    """On a GPU, a bad integer, such as a pivot of 0, trips an assertion that cannot be caught.
    So the CPU's kernel says whether the op wants ones."""
    cpu = torch.device("cpu")
    args, kwargs = operators.map_values(
        lambda each: replace(each, device=cpu) if isinstance(each, Metadata) else each,
        (args, kwargs),
    )
    for fill in (0, 1):
        with contextlib.suppress(Exception):
            _run(op, args, kwargs, fill)
            return fill
    return 0


def _run(op: Any, args: Any, kwargs: Any, fill: int) -> Outcome:
    make = functools.partial(_made_up, 0 if operators.is_view(op) else fill)
    args, kwargs = operators.map_values(make, args), operators.map_values(make, kwargs)
    written = {id(each): each.shape for each in operators.written_tensors(op, args, kwargs)}
    is_random = effects.is_random(op, args, kwargs)
    generators = _generators_kept(args, kwargs) if is_random else contextlib.nullcontext()
    with caught_warnings() as caught, generators:
        results = _call_and_deliver_warnings(functools.partial(op, *args, **kwargs))
    inputs = operators.tensors_in((args, kwargs))
    if written and not operators.changes_layout(op):
        _refuse_resizing(op, inputs, written)
    describe = functools.partial(_describe, op, inputs, written)
    return Outcome(operators.map_values(describe, results), bool(caught))


def _made_up(fill: int, x: Any) -> Any:
    if not isinstance(x, Metadata):
        return x
    length = x.offset + x.extent() if x.numel else 0
    size = length * x.dtype.itemsize
    if fill == 0 and x.device.type == "cpu" and size >= 1 << 20:
        # Fresh pages read as zeros and take no memory, so a probe makes no copy of a big weight.
        memory = torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=x.dtype)
    else:
        memory = torch.empty(length, dtype=x.dtype, device=x.device).fill_(fill)
    return memory.as_strided(x.size, x.stride, x.offset)


def _describe(op: Any, inputs: list[Any], written: dict[int, Any], result: Any) -> Any:
    if not isinstance(result, torch.Tensor):
        return _plain_result(op, result)
    if reason := refusal(result):
        raise NeedsData(f"its result is not traced, because {reason}")
    if operators.is_view(op) or id(result) in written:
        return Metadata.of(result)
    if any(torch_private.share_storage(result, each) for each in inputs):
        raise NeedsData(f"{op} returns a view without declaring it")
    return replace(Metadata.of(result), offset=0)


def _plain_result(op: Any, result: Any) -> int | None:
    if result is None or (type(result) is int and "_attention" in operators.name_of(op)):
        return result  # A GPU's attention kernels also return the lengths of their inputs.
    raise NeedsData(f"{op} returns a Python value computed from data")


def _refuse_resizing(op: Any, inputs: list[Any], sizes_before: dict[int, Any]) -> None:
    for each in inputs:
        before = sizes_before.get(id(each), each.shape)
        if before.numel() and before != each.shape:
            raise NeedsData(f"{op} resizes the tensor that it writes to")


def _generators_kept(args: Any, kwargs: Any) -> Any:
    devices = [each.device for each in operators.tensors_in(args)] + [kwargs.get("device")]
    for device in devices:
        if device is not None and device.type != "cpu":
            return torch.random.fork_rng([device], device_type=device.type)
    return torch.random.fork_rng([])


@contextlib.contextmanager
def caught_warnings() -> Iterator[list[Any]]:
    """Hold warnings back, without using up those that torch gives only once."""
    before = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield caught
    finally:
        torch.set_warn_always(before)


def _call_and_deliver_warnings(function: Callable[[], Any]) -> Any:
    """A warning from C++ waits until a method of torch's returns, and `torch.ops` has none.

    `apply_` is a method that calls back into Python.
    """
    results = []
    torch.empty((), device="cpu").apply_(lambda _: results.append(function()) or 0)  # type: ignore[func-returns-value]
    return results[0]
