"""Python source that makes symbolic values real (Dynamo: `PyCodegen`).

A value from outside becomes a parameter, which the guard machine loads before anything is
written. A tensor is an output of the graph. A new object is first made empty and filled later,
so that objects can refer to each other, and each is made once, so that aliases stay aliases.
"""

import functools
import types
from collections import OrderedDict, deque
from typing import Any

import torch
from torch.fx import Node

from minidynamo.cpython.generated import fresh_name
from minidynamo.guards.names import literal_of
from minidynamo.guards.sources import Known, Source, short_name
from minidynamo.tracer import calls, data, mappings, numbers, objects, reading
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.journal import DeferredCall
from minidynamo.tracer.kinds import SETS
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    Computed,
    Constant,
    Deque,
    Dict,
    Identity,
    Iterator,
    List,
    Number,
    Object,
    Set,
    Tuple,
    Variable,
)

LITERALS = (int, float, bool, str, bytes, types.NoneType, types.EllipsisType)

# Immutable objects: the fields that make one, and how.
CONSTRUCTORS: dict[type, tuple[Any, tuple[str, ...]]] = {
    slice: (slice, data.SLICE_PARTS),
    super: (super, ("__thisclass__", "__self__")),
    types.MethodType: (types.MethodType, ("__func__", "__self__")),
    types.MappingProxyType: (types.MappingProxyType, (".mapping",)),
    **{
        type(getattr(cls(), part)()): (getattr(cls, part), (".mapping",))
        for cls in (dict, OrderedDict)
        for part in ("keys", "values", "items")
    },
}


class Builder:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.lines: list[str] = []
        self.parameters: dict[Source, str] = {}
        self.outputs: dict[Node, str] = {}
        self.names: dict[int, str] = {}
        self.namespace: dict[str, Any] = {}
        self._taken = {"float", "error", "id", "setattr", "BaseException"}
        self._helpers: dict[int, str] = {}
        self._known: dict[int, Source] = {}
        self._unfilled: deque[Object] = deque()

    def fresh(self, hint: str) -> str:
        return fresh_name(hint, self._taken)

    def assign(self, hint: str, expression: str) -> str:
        name = self.fresh(hint)
        self.lines.append(f"{name} = {expression}")
        return name

    def parameter(self, source: Source) -> str:
        if source not in self.parameters:
            self.parameters[source] = self.fresh(short_name(source))
        return self.parameters[source]

    def helper(self, value: Any, hint: str = "") -> str:
        """A global of the rewritten frame. It is held strongly, so it must not be the user's."""
        if id(value) not in self._helpers:
            self._helpers[id(value)] = self.fresh(hint or literal_of(value))
            self.namespace[self._helpers[id(value)]] = value
        return self._helpers[id(value)]

    def constant(self, real: Any) -> str:
        if type(real) in LITERALS and real == real:  # Containers find a NaN by its identity.
            return literal_of(real)
        if isinstance(real, type) and not objects.is_immutable(real):
            return self.parameter(self._known.setdefault(id(real), Known(real)))  # Held weakly.
        return self.helper(real)

    def function(self, function: Any) -> str:
        """A method that is written in C goes by its class, as in `list.append`."""
        owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
        if isinstance(owner, type):
            return f"{self.helper(owner)}.{function.__name__}"
        return self.helper(function)

    def call(self, function: Any, *values: Variable) -> str:
        return f"{self.function(function)}({self.join(values)})"

    def call_tuple(self, call: DeferredCall, first: Variable | None = None) -> str:
        """A call that is to be made later: `(function, *arguments)`."""
        start = f"{self.build(first)}, " if first else ""
        return f"({start}{self.function(call.function)}, {self.join(call.arguments)})"

    def join(self, values: Any) -> str:
        return ", ".join([self.build(value) for value in values])

    def build(self, value: Variable) -> str:
        """An expression for the real object."""
        if value.source:
            return self.parameter(value.source)
        match value:
            case Constant():
                return self.constant(value.real)
            case Number():
                return self.parameter(numbers.source_of_number(self.trace, value))
            case Identity(of=Object() as target):
                return f"id({self.build(target)})"
            case Identity():
                raise Unsupported(Break.PYTHON, "the id() of a constant outlives the graph")
        assert isinstance(value, Object)
        if id(value) not in self.names:
            make = self.output if isinstance(value, Computed) else self.create
            self.names[id(value)] = make(value)
            self._unfilled.append(value)
        return self.names[id(value)]

    def output(self, value: Any) -> str:
        """What the graph computes becomes one of its outputs."""
        if value.node not in self.outputs:
            self.outputs[value.node] = self.fresh(value.node.name)
        return self.outputs[value.node]

    def create(self, value: Object) -> str:
        value.need_original()
        cls, fields = value.cls, value.fields
        match value:
            case Dict(owner=Object() as owner):
                made = f"{self.helper(object)}.__getattribute__({self.build(owner)}, '__dict__')"
            case Tuple():
                made = f"({self.join(value.items)}{',' * (len(value.items or ()) == 1)})"
                if cls is torch.Size or hasattr(cls, "n_fields"):
                    made = f"{self.constant(cls)}({made})"
                elif cls is not tuple:
                    made = f"{self.helper(tuple)}.__new__({self.constant(cls)}, {made})"
            case Set():
                return SETS["rebuilds"](self, value)
            case List() | Dict() if cls in (list, dict):
                made = "[]" if cls is list else "{}"
            case Object(base=type() as base):
                made = f"{self.helper(base)}.__new__({self.constant(cls)})"
            case Iterator():
                raise self.trace.outlives(value)
            case _:
                made = self.create_builtin(value, {name: x for name, x in fields.items() if x})
        return self.assign(f"new_{cls.__name__}", made)

    def create_builtin(self, value: Object, fields: dict[str, Variable]) -> str:
        if value.cls in CONSTRUCTORS:
            function, names = CONSTRUCTORS[value.cls]
            return self.call(function, *(fields[name] for name in names))
        if value.cls is types.CellType:
            return self.call(types.CellType)
        if value.cls in calls.BOUND:
            method, owner = self.build(fields["__func__"]), self.build(fields["__self__"])
            on_class = (
                reading.type_of(self.trace, fields["__func__"]) is types.ClassMethodDescriptorType
            )
            return f"{method}.__get__({'None, ' * on_class}{owner})"
        if value.cls is functools.partial:
            function, args, keywords = (fields[name] for name in ("func", "args", "keywords"))
            made = self.assign("new_partial", self.call(functools.partial, function))
            state = f"({self.join([function, args, keywords])}, None)"
            self.lines.append(f"{made}.__setstate__({state})")
            return made
        if value.cls is types.FunctionType and not isinstance(fields[".globals of"], Constant):
            namespace = calls.part_of(self.trace, fields[".globals of"], "__globals__")
            closure = fields.get("__closure__", Constant(None))
            none = Constant(None)
            return self.call(types.FunctionType, fields["__code__"], namespace, none, none, closure)
        raise self.trace.outlives(value)

    def finish(self) -> None:
        """Fill the new objects."""
        while self._unfilled:
            value = self._unfilled.popleft()
            if not isinstance(value, Computed):
                statements = self.contents(value)  # This may add lines that create more objects.
                self.lines += statements
            if value.attributes and value.attributes.entries:
                self.build(value.attributes)

    def contents(self, value: Object) -> list[str]:
        """Statements that store what the object holds. They bypass overrides, already traced."""
        name, lines = self.build(value), []
        if isinstance(value, List) and value.items:
            lines = [f"{self.helper(list)}.extend({name}, [{self.join(value.items)}])"]
        elif isinstance(value, Deque):
            items = self.join(value.items)
            lines = [f"{self.helper(deque)}.__init__({name}, [{items}], {value.items.maxlen})"]
        elif isinstance(value, Dict):
            store = mappings.base_of(value).__setitem__
            lines = [self.call(store, value, *pair) for pair in value.entries.values()]
        if arguments := value.fields.get(".initial args"):
            initialiser = self.join([value.fields[".initialiser"]])
            lines.append(f"{initialiser}({name}, *{self.build(arguments)})")
        for field in stored_fields(value):
            if content := value.fields[field]:
                lines.append(self.call(object.__setattr__, value, Constant(field), content))
        return lines


def stored_fields(value: Object) -> list[str]:
    if value.base is None and value.cls not in (types.CellType, types.FunctionType):
        return []
    if isinstance(value, Tuple):
        return []
    fixed = ("__code__", "__closure__")
    return [name for name in value.fields if name[0] != "." and name not in fixed]
