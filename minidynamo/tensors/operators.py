"""What an ATen op's schema says about it: its arguments, what it writes, its functional twin."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from minidynamo.tensors.torch_private import schema_of

aten = torch.ops.aten

Arguments = dict[str, Any]
_NESTED = (tuple, list, dict)


def overloads(names: str) -> list[Any]:
    """The ops that a list such as "add mul.Tensor" names, among those that this torch has."""
    found = []
    for name in names.split():
        packet_name, _, overload = name.partition(".")
        packet = getattr(aten, packet_name, None)
        available = packet.overloads() if packet is not None else []
        found += [getattr(packet, each) for each in available if overload in ("", each)]
    return found


@functools.cache
def name_of(op: Any) -> str:
    """`add` for `aten.add.Tensor`. Ops from outside ATen keep their namespace."""
    return schema_of(op).name.removeprefix("aten::")


@functools.cache
def _defaults(op: Any) -> Arguments:
    return {each.name: each.default_value for each in schema_of(op).arguments}


def bind(op: Any, args: Any, kwargs: Any) -> Arguments:
    """All arguments by name, in the order of the schema."""
    defaults = _defaults(op)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def map_values(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to each value inside lists, tuples and dicts."""
    if isinstance(value, dict):
        return {name: map_values(function, each) for name, each in value.items()} if value else {}
    is_tuple = type(value) is tuple
    if not (is_tuple or isinstance(value, list)):
        return function(value)
    mapped = []
    for each in value:  # Every op passes here several times, so a leaf costs no recursive call.
        mapped.append(map_values(function, each) if isinstance(each, _NESTED) else function(each))
    return tuple(mapped) if is_tuple else mapped


def values_in(value: Any) -> list[Any]:
    if not isinstance(value, _NESTED):
        return [value]
    found: list[Any] = []
    for each in value.values() if isinstance(value, dict) else value:
        found += values_in(each) if isinstance(each, _NESTED) else (each,)
    return found


def tensors_in(value: Any) -> list[Any]:
    return [each for each in values_in(value) if isinstance(each, torch.Tensor)]


# These return views without saying so, to keep autograd from tracking them as views.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
# These update their running statistics without saying so.
_UNDECLARED_WRITERS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_UNDECLARED_WRITERS |= {"batch_norm_update_stats", "batch_norm_gather_stats"}
_UNDECLARED_WRITERS |= {"batch_norm_gather_stats_with_counts"}


@functools.cache
def is_view(op: Any) -> bool:
    """Whether the results share the memory of the first argument."""
    return op.is_view or name_of(op) in _UNDECLARED_VIEWS


def is_factory(op: Any) -> bool:
    return op is not None and "pin_memory" in _defaults(op) and op is not aten._to_copy.default


@functools.cache
def changes_layout(op: Any) -> bool:
    return torch.Tag.inplace_view in op.tags


@functools.cache
def declared_writes(op: Any) -> tuple[str, ...]:
    arguments = schema_of(op).arguments
    return tuple(each.name for each in arguments if each.alias_info and each.alias_info.is_write)


def written_tensors(op: Any, args: Any, kwargs: Any) -> list[Any]:
    names = declared_writes(op)
    if name_of(op) in _UNDECLARED_WRITERS and bind(op, args, kwargs).get("training", True):
        names = ("running_mean", "running_var", *names)
    return tensors_in([bind(op, args, kwargs)[name] for name in names]) if names else []


@functools.cache
def returned_names(op: Any) -> tuple[str | None, ...]:
    """For each result, the name of the written argument that it is, if it is one."""
    schema = schema_of(op)
    written = [each for each in schema.arguments if each.name in declared_writes(op)]
    names = {frozenset(each.alias_info.before_set): each.name for each in written}
    return tuple(
        names.get(frozenset(each.alias_info.before_set)) if each.alias_info else None
        for each in schema.returns
    )


@functools.cache
def out_names(op: Any) -> tuple[str, ...]:
    return tuple(each.name for each in schema_of(op).arguments if each.is_out)


@functools.cache
def functional_twin(op: Any) -> Any:
    """The op that returns what this one writes: `add` for `add_` and for `add.out`. Or None."""

    def signature(overload: Any) -> list[tuple[str, bool]]:
        arguments = schema_of(overload).arguments
        return [(str(each.type), each.kwarg_only) for each in arguments if not each.is_out]

    name = name_of(op)
    if name.startswith("__i"):
        name = "__" + name.removeprefix("__i")
    elif not name.endswith("__"):
        name = name.removesuffix("_")
    if op.namespace == "aten":
        for twin in overloads(f"{name}_functional {name}"):
            writes = declared_writes(twin) or name_of(twin) in _UNDECLARED_WRITERS
            if not writes and signature(twin) == signature(op):
                return twin
    return None
