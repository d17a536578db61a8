"""Variables: what stands on the tracer's stack (Dynamo: `VariableTracker`).

There are few kinds, because a kind says only where the data is kept. Behaviour comes from `cls`,
the real class, through Python's own protocols. A function, a cell, an exception and an
`nn.Module` are all an `Object`; a namedtuple and a `torch.Size` are both a `Tuple`.
"""

import itertools
from collections import deque
from collections.abc import Hashable, Iterable
from collections.abc import Iterator as HostIterator
from dataclasses import dataclass
from typing import Any

import torch

from minidynamo.guards.sources import Source
from minidynamo.tensors import Storage, storage_of

serial_numbers = itertools.count()


class Variable:
    cls: type
    source: Source | None = None
    """Where the value came from, or None if the traced code made it."""
    counted_from: "Variable | None" = None
    """For a sum of numbers, its first term."""

    def need_original(self) -> None:
        """It is written, rebuilt or asked for its identity. A mere copy raises here."""


class Null(Variable):
    """CPython's NULL: the empty slot beside a callable, or a saved local that was unbound."""


class Lazy(Variable):
    """A value from outside that nothing has looked at yet, and that has no guard."""

    source: Source

    def __init__(self, real: Any, source: Source) -> None:
        self.real, self.source = real, source
        self.known: Variable | None = None


class Constant(Variable):
    """A value that is the same in every call: a number, a string, a class, a builtin."""

    def __init__(self, real: Any, source: Source | None = None) -> None:
        self.real, self.source, self.cls = real, source, type(real)


class Number(Variable):
    """An int, float or bool that may differ from call to call: an expression over symbols."""

    def __init__(self, symbolic: Any, cls: type) -> None:
        self.symbolic, self.cls = symbolic, cls


class IntOrFloat:
    """The `cls` of a number such as `max(1, x.item())`, whose class only the graph finds out."""


@dataclass(frozen=True)
class Identity(Variable):
    """`id(of)`. It can be compared and be a key, without anyone knowing the number."""

    of: Any
    cls = int


class Object(Variable):
    """Anything with an identity. One real object is one `Object`, by whatever path it is read."""

    def __init__(self, cls: type, source: Source | None = None, real: Any = None) -> None:
        self.cls, self.source, self.real = cls, source, real
        self.serial = next(serial_numbers)
        """Tells in which order objects were made."""
        self.fields: dict[str, Variable | None] = {}
        """What C keeps outside `__dict__`, such as slots or a cell's contents. None if empty.
        A name that starts with a dot is for what C keeps and Python cannot see."""
        self.attributes: Dict | None = None
        self.base: type | None = None
        """For a new instance, the builtin class whose `__new__` made it."""


def new_object(cls: type, **fields: Variable | None) -> Object:
    made = Object(cls)
    made.fields = fields
    return made


class Computed(Object):
    """What a graph computes with."""

    def __init__(self, cls: type, fake: Any, source: Source | None = None, real: Any = None):
        super().__init__(cls, source, real)
        self.fake = fake
        self.node: torch.fx.Node | None = None
        """The last node that gave this value. An input has none until an op uses it."""

    @property
    def storage(self) -> Storage:
        return storage_of(self.fake)


class Tensor(Computed):
    symbolic_layout: Any = None
    """For an input that has symbols, its metadata at entry."""
    stride_symbols: Iterable[Any] = ()


class Sequence(Object):
    items: list[Variable] | None = None
    """None while the items of a real sequence have not been read."""


class Tuple(Sequence):
    pass


class List(Sequence):
    def __init__(self, cls: type, source: Source | None = None, real: Any = None) -> None:
        super().__init__(cls, source, real)
        self.appended: list[Variable] = []
        """Appending to a real list needs neither its items nor its length."""


class Dict(Object):
    def __init__(self, cls: type, source: Source | None = None, real: Any = None) -> None:
        super().__init__(cls, source, real)
        self.entries: dict[Hashable, tuple[Variable, Variable]] = {}
        self.is_complete = source is None
        """Until it is, `entries` has only the keys that were asked for or written."""
        self.absent: set[Hashable] = set()
        self.owner: Variable | None = None
        """The new object, or the class, whose `__dict__` this is."""


class Set(Object):
    def __init__(self, cls: type, source: Source | None = None, real: Any = None) -> None:
        super().__init__(cls, source, real)
        self.keys: Any = None if source else set()
        """A real set of keys, so that it iterates in the order that eager's would."""
        self.members: dict[Hashable, Variable] = {}
        self.added: dict[Hashable, Variable] = {}
        """Adding to a real set needs none of its members."""
        self.history: list[Any] | None = []
        """The calls that made a new set, on which its order depends. None if that is unknown."""
        self.changes = 0


class Deque(Object):
    """A deque that traced code made. One from outside is a plain `Object`, and breaks the graph."""

    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self.items: deque[Variable] = deque()
        self.base = deque


class Iterator(Object):
    """An iterator that traced code made. It cannot outlive the trace."""

    def __init__(self, cls: type, items: HostIterator[Variable]) -> None:
        super().__init__(cls)
        self.items = items


def new_tuple(items: Iterable[Variable], cls: type = tuple) -> Tuple:
    made = Tuple(cls)
    made.items, made.base = list(items), tuple
    return made


def new_list(items: Iterable[Variable] = (), cls: type = list) -> List:
    made = List(cls)
    made.items, made.base = list(items), list
    return made


def new_dict(items: dict[str, Variable] | None = None, cls: type = dict) -> Dict:
    made = Dict(cls)
    made.entries = {key: (Constant(key), value) for key, value in (items or {}).items()}
    made.base = dict
    return made


def reachable(start: Variable) -> HostIterator[Variable]:
    """The value and all that it holds, each once. Nothing that came from outside is looked into."""
    seen: set[int] = set()
    pending: list[Variable | None] = [start]
    while pending:
        value = pending.pop()
        if value is None or id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, Object) and value.source is None:
            parts = [*value.fields.values(), value.attributes]
            if isinstance(value, Sequence | Deque):
                parts += value.items or ()
            elif isinstance(value, Dict):
                parts += itertools.chain.from_iterable(value.entries.values())
            elif isinstance(value, Set):
                parts += (value.members[key] for key in value.keys)
            pending += reversed(parts)


NULL = Null()
NONE, TRUE, FALSE = Constant(None), Constant(True), Constant(False)
NOT_IMPLEMENTED = Constant(NotImplemented)
