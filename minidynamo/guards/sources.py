"""Sources: paths from what a frame is given to a value that the tracer read.

Each class is one load instruction of runtime/guards.c. Where Python would call a property or
`__getattr__`, the tracer inlines it and guards what that reads. So no load runs code of the user's,
unless they ask for that with `minidynamo.guard`. Dynamo: `source.py`.
"""

import functools
import gc
import types
import weakref
from collections.abc import Callable
from typing import Any

from minidynamo._runtime import MISSING
from minidynamo.cpython.generated import identifier
from minidynamo.guards.names import literal_of
from minidynamo.tensors import expressions


class Source:
    operation: str
    operands: tuple["Source", ...] = ()
    constant: Any = None
    variable: str | None = None
    """For a cell, the name of the variable that it holds."""
    has_fixed_type = False
    """Whether CPython itself guarantees the type, so that it needs no guard."""

    def describe(self) -> str:
        raise NotImplementedError

    @functools.cached_property
    def name(self) -> str:
        """A Python expression for the value."""
        return self.describe()

    @property
    def parent(self) -> "Source | None":
        return next((each for each in self.operands if not isinstance(each, Known)), None)

    @property
    def path(self) -> tuple[str, ...]:
        """The names of the objects on the way to this one, and its own."""
        parent = self.parent
        return (*parent.path, self.name) if parent else (self.name,)


class Argument(Source):
    """An argument of a function, or a local that a resume point is handed."""

    operation = "argument"

    def __init__(self, index: int, label: str, is_cell: bool = False) -> None:
        self.constant, self.label = index, identifier(label)
        self.variable, self.has_fixed_type = self.label if is_cell else None, is_cell

    def describe(self) -> str:
        return f"cell_of_{self.label}" if self.variable else self.label


class StackSlot(Argument):
    """A value that was on the stack at a graph break."""


class Function(Source):
    """The function object whose frame is running. Its globals print as `G`."""

    operation = "function"
    has_fixed_type = True

    def describe(self) -> str:
        return "this_function"


class Known(Source):
    """An object that is fixed at compile time. It is held weakly where it might ever die."""

    def __init__(self, value: Any) -> None:
        self.operation, self.constant = "constant", value
        if type(value).__weakrefoffset__ and not isinstance(value, types.BuiltinFunctionType):
            self.operation, self.constant = "weak", weakref.ref(value)

    @property
    def value(self) -> Any:
        return self.constant() if self.operation == "weak" else self.constant

    def describe(self) -> str:
        return literal_of(self.value)


class Aspect(Source):
    """What a builtin function tells of one object."""

    builtin: str

    def __init__(self, owner: Source) -> None:
        self.operands = (owner,)

    def describe(self) -> str:
        return f"{self.builtin}({self.operands[0].name})"


class TypeOf(Aspect):
    operation = builtin = "type"


class Length(Aspect):
    operation, builtin = "length", "len"
    has_fixed_type = True


class InstanceDict(Aspect):
    operation, builtin = "instance_dict", "vars"
    has_fixed_type = True


class Item(Source):
    """An item of a list, tuple or dict. A dict that lacks the key gives MISSING."""

    operation = "item"

    def __init__(self, container: Source, key: Source) -> None:
        self.operands = (container, key)

    def describe(self) -> str:
        container, key = self.operands
        text = key.constant
        if isinstance(container, InstanceDict) and type(text) is str and text == identifier(text):
            return f"{container.operands[0].name}.{text}"
        return f"{container.name}[{key.name}]"


class ClosureCell(Item):
    has_fixed_type = True

    def __init__(self, function: Source, index: int, variable: str) -> None:
        super().__init__(Field(function, "__closure__"), Known(index))
        self.variable = identifier(variable) if isinstance(function, Function) else None

    def describe(self) -> str:
        return f"cell_of_{self.variable}" if self.variable else super().describe()


class Field(Source):
    """What a descriptor written in C gives: a slot, `__code__`, `cell_contents`. Or MISSING."""

    operation = "field"

    def __init__(self, owner: Source, field: str) -> None:
        self.operands, self.constant = (owner,), field
        self.has_fixed_type = field in ("__globals__", "__builtins__")

    def describe(self) -> str:
        (owner,) = self.operands
        if isinstance(owner, Function) and self.has_fixed_type:
            return "G" if self.constant == "__globals__" else "__builtins__"
        return owner.variable or f"{owner.name}.{self.constant}"


class ClassAttribute(Source):
    """The first entry of that name in the dicts along a class's MRO, unbound. Or MISSING."""

    operation = "class_attribute"

    def __init__(self, cls: type, attribute: str) -> None:
        self.operands, self.constant = (Known(cls),), attribute

    def describe(self) -> str:
        return f"lookup({self.operands[0].name}, {self.constant!r})"


class Apply(Source):
    """The result of a function without side effects, such as `x.size(0) % 2`."""

    operation = "call"

    def __init__(self, function: Callable[..., Any], *arguments: Source) -> None:
        self.operands = (Known(function), *arguments)
        self.symbol = expressions.INFIX.get(function)

    def describe(self) -> str:
        function, *arguments = self.operands
        if self.symbol:
            left, right = ((each.name, precedence_of(each)) for each in arguments)
            return expressions.join(left, self.symbol, right)[0]
        names = [argument.name for argument in arguments]
        if isinstance(function.constant, types.MethodDescriptorType):
            return f"{names[0]}.{function.constant.__name__}({', '.join(names[1:])})"
        return f"{function.name}({', '.join(names)})"


def precedence_of(source: Source) -> int:
    if isinstance(source, Apply) and source.symbol:
        return expressions.PRECEDENCE[source.symbol]
    return expressions.UNARY if source.name.startswith("-") else expressions.ATOM


class Proxied(Item):
    """The mapping behind a read-only proxy, such as a class's `__dict__`."""

    def __init__(self, proxy: Source) -> None:
        super().__init__(Apply(gc.get_referents, proxy), Known(0))

    def describe(self) -> str:
        return self.operands[0].operands[1].name


def lookup(cls: type, attribute: str) -> Any:
    """What `ClassAttribute` loads."""
    for base in cls.__mro__:
        if attribute in base.__dict__:
            return base.__dict__[attribute]
    return MISSING


def length(container: Any) -> int:
    """What `Length` loads, or else -1."""
    for cls in (dict, list, tuple, set, frozenset):
        if issubclass(type(container), cls):
            return cls.__len__(container)
    return -1


def short_name(source: Source) -> str:
    """A variable name for a value: `self_fc_weight` for `self._modules['fc']...['weight']`."""
    name = source.name.removeprefix("G[").replace("[G[", "[")
    for noise in ("._modules[", "._parameters[", "._buffers["):
        name = name.replace(noise, "[")
    return identifier(name if len(name) <= 160 else name[-160:].split("_", 1)[-1])
