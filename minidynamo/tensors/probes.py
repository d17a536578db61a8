"""Learn what an op returns by running the real kernel once, on made-up data.

PyTorch has a meta kernel for every op instead. Those import Dynamo, and they do not always give
the strides that the real kernel gives.
"""

import contextlib
import mmap
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from minidynamo.tensors import effects, global_state, operators, torch_private
from minidynamo.tensors.fake_tensor import NeedsData, refusal
from minidynamo.tensors.metadata import Metadata
from minidynamo.tensors.numbers import SYMBOLIC, expression_of


@dataclass(frozen=True)
class Outcome:
    results: Any
    """What the op returned, with `Metadata` in place of each tensor."""
    warned: bool = False


_MAX_REMEMBERED = 20_000
_remembered: dict[Any, Outcome] = {}


def key_of(value: Any) -> Any:
    """A key under which arguments that differ in anything, even 1 and 1.0, differ."""
    kind = type(value)
    if kind is Metadata:
        return value.key
    if kind is int or value is None:
        return value
    if isinstance(value, list | tuple):
        return tuple([key_of(each) for each in value])
    if kind is dict:
        return tuple([(name, key_of(each)) for name, each in value.items()])
    if isinstance(value, SYMBOLIC):
        return expression_of(value)
    if isinstance(value, bool | float | complex | str):
        return repr(value)
    if isinstance(value, torch.dtype | torch.device | torch.layout | torch.memory_format):
        return value
    raise NeedsData(f"an argument of type {kind.__name__} has state that cannot be faked")


def key_of_call(op: Any, args: Any, kwargs: Any) -> Any:
    state = global_state.snapshot(global_state.affecting(operators.name_of(op)))
    return op, key_of(args), key_of(kwargs), state


def metadata_in(arguments: Any) -> list[Metadata]:
    return [each for each in operators.values_in(arguments) if isinstance(each, Metadata)]


def probe(op: Any, args: Any, kwargs: Any) -> Outcome:
    """Run an op whose arguments are concrete, with `Metadata` in place of each tensor."""
    key = key_of_call(op, args, kwargs)
    if key not in _remembered:
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        with torch_private.without_dispatch_to_python(), torch_private.without_torch_function():
            try:
                _remembered[key] = _run(op, args, kwargs, _first_fill(op, args, kwargs))
            except RuntimeError:  # Zeros suit indices, but not divisors or probabilities.
                _remembered[key] = _run(op, args, kwargs, fill=1)
    return _remembered[key]


def _first_fill(op: Any, args: Any, kwargs: Any) -> int:
    """On a GPU, a bad integer, such as a pivot of 0, trips an assertion that cannot be caught.
    So the CPU's kernel says whether the op wants ones."""
    tensors = metadata_in((args, kwargs))
    if not any(x.device.type != "cpu" and x.dtype in (torch.int32, torch.int64) for x in tensors):
        return 0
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


def _run(op: Any, args: Any, kwargs: Any, fill: int) -> Outcome:
    def make(value: Any) -> Any:
        if not isinstance(value, Metadata):
            return value
        length = value.offset + value.extent() if value.numel else 0
        memory = _filled(length, value, 0 if operators.is_view(op) else fill)
        return memory.as_strided(value.size, value.stride, value.offset)

    args, kwargs = operators.map_values(make, (args, kwargs))
    inputs = operators.tensors_in((args, kwargs))
    written = operators.written_tensors(op, args, kwargs)
    sizes = [each.shape for each in written]
    with caught_warnings() as caught, _generators_kept(op, args, kwargs):
        results = _call_and_deliver_warnings(lambda: op(*args, **kwargs))
    resized = any(n.numel() and n != x.shape for n, x in zip(sizes, written, strict=True))
    if resized and not operators.changes_layout(op):
        raise NeedsData(f"{op} resizes the tensor that it writes to")

    def describe(result: Any) -> Metadata | int | None:
        if result is None or (type(result) is int and "_attention" in operators.name_of(op)):
            return result  # A GPU's attention kernels also return the lengths of their inputs.
        if not isinstance(result, torch.Tensor):
            raise NeedsData(f"{op} returns a Python value computed from data")
        if reason := refusal(result):
            raise NeedsData(f"the result of {op} cannot be faked: {reason}")
        metadata = Metadata.of(result)
        if operators.is_view(op) or any(result is each for each in written):
            return metadata
        if any(torch_private.share_storage(result, each) for each in inputs):
            raise NeedsData(f"{op} returns a view without declaring it")
        return replace(metadata, offset=0)

    return Outcome(operators.map_values(describe, results), bool(caught))


def _filled(length: int, like: Metadata, fill: int) -> torch.Tensor:
    """Fresh pages read as zeros and take no memory, so a probe makes no copy of a big weight."""
    size = length * like.dtype.itemsize
    if fill == 0 and like.device.type == "cpu" and size >= 1 << 20:
        return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=like.dtype)
    return torch.empty(length, dtype=like.dtype, device=like.device).fill_(fill)


def _call_and_deliver_warnings(function: Callable[[], Any]) -> Any:
    """A warning from C++ waits until a method of torch's returns, and `torch.ops` has none.

    `apply_` is a method that calls back into Python.
    """
    results = []
    torch.empty((), device="cpu").apply_(lambda _: results.append(function()) or 0)  # type: ignore[func-returns-value]
    return results[0]


def _generators_kept(op: Any, args: Any, kwargs: Any) -> Any:
    if not effects.is_random(op, args, kwargs):
        return contextlib.nullcontext()
    devices = [each.device for each in operators.tensors_in(args)] + [kwargs.get("device")]
    for device in devices:
        if device is not None and device.type != "cpu":
            return torch.random.fork_rng([device], device_type=device.type)
    return torch.random.fork_rng([])
