"""What a callback holds on to: the attributes of its `ctx`, or the cells of its closure.

The callback is traced on a copy of that. In the copy, each value from outside is unread again, and
is a *root*: the call holds it for the backward pass, where the guards on it start from.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from minidynamo.autograd.subgraphs import refuse
from minidynamo.cpython import generated
from minidynamo.guards.sources import Source
from minidynamo.rewrite.rebuild import Builder
from minidynamo.tracer import mappings, reading
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    Computed,
    Constant,
    Dict,
    Lazy,
    List,
    Number,
    Object,
    Sequence,
    Tensor,
    Tuple,
    Variable,
)

_CONTENTS = object()


class Closure:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.roots: list[Source] = []
        self.tensors: list[Computed] = []
        """Those that the graph hands to the callback."""
        self._copies: dict[int, Any] = {}
        self._contents: dict[Object, list[Any]] = {}
        """Each object that the traced code has made, and what it held when it was copied."""
        self._places: set[tuple[int, Any]] = set()
        """What the callback has read from outside: the id of an object, and a key or a name."""
        self._class_attributes: set[str] = set()

    def save(self, tensor: Any) -> Computed:
        """As `save_for_backward` does: even a tensor from outside is handed over by the graph."""
        if id(tensor) not in self._copies:
            twin = self._copies[id(tensor)] = self._unread(tensor) if tensor.source else tensor
            self.tensors.append(twin)
        return self._copies[id(tensor)]

    def _unread(self, tensor: Tensor) -> Tensor:
        self.trace.graph.node_of(tensor)
        twin = copy.copy(tensor)
        twin.source, twin.fields, twin.attributes = self._root(tensor), {}, None
        return twin

    def _root(self, value: Variable) -> Source:
        assert value.source
        self.roots.append(copy.copy(value.source))
        return self.roots[-1]

    def keep(self, value: Any) -> Any:
        value = getattr(value, "known", None) or value
        if value is None or isinstance(value, Constant | Number):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if value.source:
            return self._copies.setdefault(id(value), Lazy(value.real, self._root(value)))
        if isinstance(value, Tensor) or (isinstance(value, Computed) and value.cls in (int, float)):
            return self.save(value)  # The second is a number that the graph reads from a tensor.
        if type(value) not in (Object, Tuple, List, Dict):
            raise refuse(f"it holds a {value.cls.__name__}")
        return self._copy(value)

    def _copy(self, value: Object) -> Object:
        self._contents[value] = _contents_of(value)
        twin = self._copies[id(value)] = copy.copy(value)
        twin.fields = {name: self.keep(each) for name, each in value.fields.items()}
        twin.attributes = self.keep(value.attributes)
        if maker := twin.fields.get(".globals of"):
            twin.fields[".globals of"] = reading.read(self.trace, maker)
        if isinstance(twin, Sequence):
            twin.items = [*map(self.keep, twin.items or ())]
        if isinstance(twin, Dict):
            if not all(map(mappings.is_plain_key, twin.entries)):
                raise refuse("it holds a dict with objects as keys")
            twin.entries = {key: (x, self.keep(y)) for key, (x, y) in twin.entries.items()}
            twin.owner = self.keep(twin.owner)
        return twin

    def is_outdated(self, builder: Builder) -> bool:
        """Whether an original has changed since, or outlives the graph and so may yet change."""
        return any(
            _contents_of(value) != contents
            or (id(value) in builder.names and not isinstance(value, Tuple))
            for value, contents in self._contents.items()
        )

    def note_reads(self) -> None:
        """While the trace knows only of what the callback has read."""
        self._class_attributes = {name for _, name in self.trace.class_attributes}
        for address, value in self.trace.objects.items():
            keys = [*value.fields, *(value.entries if isinstance(value, Dict) else ())]
            self._places |= {(address, key) for key in (*keys, _CONTENTS)}

    def reads_what_is_written(self) -> bool:
        """By the function itself, in each call. The callback would then miss in each call."""
        trace = self.trace
        written = {(id(target.real), key) for target, key in trace.journal.premises}
        written |= {(id(each.real), _CONTENTS) for each in trace.graph.written_inputs.values()}
        return bool(
            written & self._places or trace.written_class_attributes & self._class_attributes
        )

    def in_python(self, function: Any, held: list[Variable]) -> tuple[list[Source], Any]:
        """The sources of the values that a call must hold, and `Callback.python` for them."""
        builder = _Rebuilder(self)
        call = f"{builder.helper(function)}({builder.join(held)}, *{builder.gradients})"
        builder.finish()
        lines = [
            f"def callback({builder.values}, {builder.tensors}, {builder.gradients}):",
            f"[{', '.join(builder.parameters.values())}] = {builder.values}",
            *builder.lines,
            f"return {call}",
        ]
        return list(builder.parameters), _on_first_call("\n    ".join(lines), builder.namespace)


def _contents_of(value: Object) -> list[Any]:
    parts: list[Any] = [*value.fields.items(), value.attributes]
    if isinstance(value, Sequence):
        parts += value.items or ()
    if isinstance(value, Dict):
        parts += value.entries.values()
    return parts


class _Rebuilder(Builder):
    """Makes the objects as a rewritten frame would, but is handed the tensors."""

    def __init__(self, closure: Closure) -> None:
        super().__init__(closure.trace)
        names = map(self.fresh, ("values", "tensors", "gradients"))
        self.values, self.tensors, self.gradients = names
        self._places = {id(each): place for place, each in enumerate(closure.tensors)}
        for root in closure.roots:
            self.parameter(root)

    def build(self, value: Variable) -> str:
        if id(value) in self._places:
            return f"{self.tensors}[{self._places[id(value)]}]"
        return super().build(value)


def _on_first_call(text: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    """Most callbacks never miss."""
    defined = functools.cache(lambda: generated.execute("callback", f"{text}\n", namespace))
    return lambda *args: defined()["callback"](*args)
