"""A symbol for each number that a graph reads from a tensor, or computes from such a number.

There is no algebra on them: every result is a new symbol. And there are no guards, since the value
is not known until the graph runs. `ShapeEnv` raises `NeedsData` if an op asks.
"""

from typing import Any

from minidynamo.scalars import lowering
from minidynamo.tensors import NeedsData, numbers, operators, torch_private
from minidynamo.tensors.expressions import Unbacked
from minidynamo.tensors.shape_env import ShapeEnv


class UnbackedSymbols:
    """What `ShapeEnv.unbacked` holds."""

    record = staticmethod(lowering.record)

    def __init__(self) -> None:
        self.count = 0
        self.ranges: list[tuple[Any, Any, Any]] = []
        """The numbers that the latest op takes only within limits, each with its limits."""

    def refuse_sizes(self, op: Any, args: Any, kwargs: Any) -> None:
        """Such a number may be an operand, but not a size, a dimension or an index."""
        given = operators.bind(op, args, kwargs)
        for argument in torch_private.schema_of(op).arguments:
            is_operand = any(word in str(argument.type) for word in ("number", "Tensor"))
            if not (is_operand and op.namespace == "aten"):
                if any(map(numbers.is_unbacked, operators.values_in(given[argument.name]))):
                    raise NeedsData(f"its argument {argument.name} was read from a tensor")


def new_symbol(env: ShapeEnv, cls: type) -> Any:
    """A SymInt, SymFloat or SymBool, named as in PyTorch: u0, u1 and so on."""
    symbols = env.unbacked = env.unbacked or UnbackedSymbols()
    while (name := f"u{symbols.count}") in env.symbols:
        symbols.count += 1
    env.symbols[name] = Unbacked(name, cls(1), is_size=False)
    return numbers.wrap(env, env.symbols[name])
