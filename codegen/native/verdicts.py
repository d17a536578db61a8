"""What cost models share: the work of an op, and which ops can only go to ATen together."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import fx

from minidynamo.codegen import values
from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.ops import OPS
from minidynamo.codegen.sizes import hint, shape_of, strides_of

Results = Sequence[values.Value | None]
Group = tuple[set[fx.Node], list[Kernel]]


def groups_of(kernels: Iterable[Kernel], device: str) -> list[Group]:
    """The ops and kernels of a type of device. Kernels that share an op stand or fall together."""
    groups: dict[fx.Node, Group] = {}
    for kernel in kernels:
        if kernel.device.type != device:
            continue
        nodes, members = set(kernel.origins), [kernel]
        for shared in {id(groups[n]): groups[n] for n in kernel.origins if n in groups}.values():
            nodes |= shared[0]
            members += shared[1]
        groups.update(dict.fromkeys(nodes, (nodes, members)))
    return list({id(group): group for group in groups.values()}.values())


def with_twins(
    losers: dict[fx.Node, str], decomposed: Mapping[fx.Node, Results]
) -> dict[fx.Node, str]:
    """Equal ops stay apart if one is a result. On two targets, they could round differently."""
    if not losers:
        return losers
    firsts: dict[tuple[object, str], fx.Node] = {}
    first_of: dict[fx.Node, fx.Node] = {}
    for node in next(iter(losers)).graph.nodes:
        arguments = fx.node.map_arg((node.args, node.kwargs), first_of.get)
        first_of[node] = firsts.setdefault((node.target, repr(arguments)), node)
    lost = {first_of[node] for node in losers}
    twins = [
        node
        for node, results in decomposed.items()
        if first_of[node] in lost and node not in losers
        if any(op in OPS and OPS[op].is_costly for op, _, _ in primitives_of(results))
    ]
    return losers | dict.fromkeys(twins, "ATen runs an equal op, and the two must round alike")


def primitives_of(results: Results) -> list[tuple[str, int, torch.dtype]]:
    """The op, number of elements and dtype of each primitive in one decomposition."""
    found, pending = [], [result for result in results if result is not None]
    seen = set(pending)
    while pending:
        value = pending.pop()
        if isinstance(value, values.TensorBox) and value.node is not None:
            continue
        if isinstance(value, values.Pointwise | values.Reduction):
            widest = value if isinstance(value, values.Pointwise) else value.inputs[0]
            found.append((value.op, math.prod(map(hint, widest.shape)), value.inputs[-1].dtype))
        pending += [operand for operand in dict.fromkeys(value.inputs) if operand not in seen]
        seen.update(value.inputs)
    return found


def bytes_of(fake: torch.Tensor) -> int:
    sizes = [n for n, stride in zip(shape_of(fake), strides_of(fake), strict=True) if stride != 0]
    return math.prod(map(hint, sizes)) * fake.dtype.itemsize
