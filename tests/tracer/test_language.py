"""Python that must trace as one graph, with no break, and give what eager gives."""

import abc
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import inspect
import itertools
import math
import operator
import os
import re
import sys
import types
import typing

import pytest
import torch
from harness import assert_same, check, collect, name_of, observe

import minidynamo
from minidynamo import plugins

PROGRAMS = []
program = collect(PROGRAMS)


class Colour(enum.Enum):
    RED = 1
    GREEN = 2

    def scale(self):
        return self.value * 10


class Mode(str, enum.Enum):
    FAST = "fast"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


SIZES = SAME_SIZES = (1, 2)
Pair = collections.namedtuple("Pair", "left right", defaults=[7])


class Typed(typing.NamedTuple):
    value: torch.Tensor
    gain: float = 2.0

    def scaled(self):
        return self.value * self.gain


@dataclasses.dataclass(frozen=True, order=True)
class Frozen:
    rank: int
    label: str = "x"


@dataclasses.dataclass(slots=True)
class Slotted:
    value: torch.Tensor
    notes: list = dataclasses.field(default_factory=list)


class Vector:
    count = 0

    def __init__(self, data):
        self.data = data

    def __add__(self, other):
        return Vector(self.data + other.data) if isinstance(other, Vector) else NotImplemented

    def __radd__(self, other):
        return Vector(self.data + other)

    def __rmul__(self, other):
        return Vector(other * self.data)

    def __imul__(self, other):
        self.data = self.data * other
        return self

    def __neg__(self):
        return Vector(-self.data)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        if index >= len(self):
            raise IndexError(index)
        return self.data[index]

    def __call__(self, by):
        return self.data * by

    def __repr__(self):
        return f"Vector of {len(self)}"

    @property
    def total(self):
        return self.data.sum()

    @functools.cached_property
    def doubled(self):
        return self.data * 2

    @classmethod
    def ones(cls, size):
        return cls(torch.ones(size))

    @staticmethod
    def half(x):
        return x / 2


class Loud(Vector):
    def __init__(self, data):
        super().__init__(data + 1)

    def __radd__(self, other):
        return "the subclass goes first"

    @property
    def total(self):
        return super().total * 2


class Record(dict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setitem__(self, key, value):
        super().__setitem__(key.lower(), value)

    def __missing__(self, key):
        if key == "zero":
            return 0
        raise KeyError(key)


class Stack(list):
    def top(self):
        return self[-1]

    def append(self, item):
        super().append(item * 2)


class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...


class Square(Shape):
    def area(self):
        return 4


class Countdown:
    def __init__(self, start):
        self.left = start

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left


class Failure(Exception):
    def __init__(self, code, *, hint=None):
        super().__init__(f"code {code}")
        self.hint = hint


def scaled_by(factor):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs) * factor

        return wrapper

    return decorate


@scaled_by(3)
def decorated(x, /, shift=1, *rest, gain=2, **others):
    return (x + shift) * gain + len(rest) + len(others)


@contextlib.contextmanager
def logged(log, swallow=()):
    log.append("in")
    try:
        yield len(log)
    except swallow as error:
        log.append(repr(error))
    finally:
        log.append("out")


@program
def operator_overloading(x):
    v = Vector(x)
    v *= 2
    return (v + Vector.ones(4)).data, (1 + v).data, (x * v).data, (-v)(3), v + Loud(x), sum([v, v])


@program
def properties_and_method_kinds(x):
    v = Loud(x)
    return v.total, v.doubled is v.doubled, Vector.half(x), v.half(x), Loud.ones(2), repr(v), f"{v}"


@program
def iteration_by_subscript_and_by_next(x):
    return [*Vector(x)], list(Countdown(3)), 1 in Countdown(3), list(reversed(Vector(x + 1)))


@program
def enums(x):
    table = {Colour.RED: x, Colour(2): -x}
    facts = Colour["RED"].name, Mode.FAST == "fast", [c.value for c in Colour], str(Colour.RED)
    return table[Colour.GREEN] * Colour.RED.scale(), facts, Access.READ in Access(1), Mode("fast")


@program
def named_tuples(x):
    pair = Pair(x)._replace(right=x + 1)
    left, right = pair
    return pair, pair._asdict(), Typed(left).scaled() + right, Pair._make([1, 2]) == (1, 2)


@program
def data_classes(x):
    box = Slotted(x + 1)
    box.notes.append(Frozen(1) < Frozen(2))
    box.value += 1
    try:
        Frozen(1).rank = 5
    except dataclasses.FrozenInstanceError as error:
        box.notes.append(str(error))
    names = [field.name for field in dataclasses.fields(box)]
    return (
        box.value,
        box.notes,
        names,
        dataclasses.replace(Frozen(1), rank=3),
        Frozen(1) == Frozen(1),
    )


@program
def container_subclasses(x):
    record, stack = Record(a=1), Stack([x])
    record["B"] = x * 2
    stack.append(x)
    return record, record.b, record["zero"], hasattr(record, "c"), stack, stack.top(), dict(record)


@program
def lists(x):
    items = [3, 1, 2] * 2 + [5]
    items.insert(0, items.pop())
    items.remove(2)
    items[1:3] = (9,)
    items.sort(key=lambda n: -n)
    items.reverse()
    del items[0]
    items += range(2)
    return x + items.index(5), items.count(1), items[::-2], items < [9], items.copy(), str(items)


@program
def dicts(x):
    table = dict.fromkeys("abc", 0) | {"d": x}
    table.update([("e", 1)], f=2)
    table.setdefault("g", []).append(table.pop("a"))
    table["a"] = table.popitem()
    del table["b"]
    views = list(table.items())[0], table.keys() & {"c"}, 0 in table.values(), list(reversed(table))
    return table["d"] + 1, table, views, {1: 2} == {1.0: 2}, table.get("z", 5), f"{ {1: 'a'} }"


@program
def collections_module(x):
    ordered = collections.OrderedDict(a=1, b=2, c=3)
    ordered.move_to_end("c", last=False)
    groups = collections.defaultdict(list)
    for n in range(4):
        groups[n % 2].append(x * n)
    counts = collections.Counter("abca")
    chain = collections.ChainMap({"a": 1}, {"b": 2})
    space = types.SimpleNamespace(gain=3)
    return ordered.popitem(), ordered, groups, counts.most_common(), chain["b"], space


@program
def deques(x):
    window = collections.deque([1, 2], maxlen=3)
    for n in (3, 4):
        window.append(x * n)
    window.appendleft(0)
    return window.popleft(), window[-1], len(window), list(window), bool(window), window.maxlen


@program
def sets(x):
    seen = {3, 1, 2}
    seen.add(x.dim())
    seen -= {2}
    seen.discard(7)
    frozen = frozenset("ab")
    return (
        x + len(seen),
        seen | {8},
        list(seen),
        "a" in frozen,
        seen <= {1, 3, 4},
        {frozen: 1},
        x in {x},
    )


@program
def generators(x):
    def accumulate(total):
        while (step := (yield total)) is not None:
            total = total + step
        return "done"

    def outer():
        result = yield from accumulate(x)
        yield result

    running = outer()
    seen = [next(running), running.send(2), running.send(x), next(running), next(running, "end")]
    unfinished = accumulate(1)
    next(unfinished)
    unfinished.close()
    return seen


@program
def builtins(x):
    pairs = list(zip(range(3), "abc", strict=True))
    return (
        sum(x * n for n, _ in pairs) + max(1, 5, 2) + min([4, 2], key=lambda n: -n),
        dict(enumerate(map(str.upper, filter(None, ["", "a"])), start=1)),
        sorted({"b": 1, "a": 2}.items(), key=operator.itemgetter(1), reverse=True),
        (any(pairs), all([]), abs(-2), divmod(7, 2), round(2.567, 1), pow(2, 5), sum([0.1] * 10)),
        (int("12"), float("1.5"), bool([]), callable(len), chr(ord("a") + 1), max([], default=0)),
        (isinstance(x, (int, torch.Tensor)), issubclass(bool, int | str), type(x).__name__),
    )


@program
def sorting_what_is_not_plain_data(x):
    named = {"b": x + 1, "c": x, "a": x * 2}
    ranks = [Frozen(2, "p"), Frozen(1), Frozen(2, "o"), Frozen(0)]
    return (
        sorted(named.items()),
        sorted(ranks, key=lambda each: (each.rank,), reverse=True),
        max(ranks),
    )


@program
def odds_and_ends(x):
    items, ordered, frozen = [1], collections.OrderedDict(a=1, b=2), frozenset("a")
    items *= 2
    facts = ordered == collections.OrderedDict(b=2, a=1), ("a", 1) in ordered.items()
    return (
        x.type(torch.DoubleTensor) / math.prod(x.shape),
        items,
        facts,
        frozenset(frozen) is frozen,
        f"{Frozen(1)}",
    )


@program
def itertools_module(x):
    it = itertools
    return x + 1, [
        list(each)
        for each in (
            it.chain([1], (2, 3)),
            it.chain.from_iterable(["ab", "c"]),
            it.islice(it.count(5, 2), 1, 6, 2),
            it.islice(it.cycle("ab"), 3),
            it.repeat(1, 2),
            it.product("ab", repeat=2),
            it.accumulate([1, 2, 3], operator.mul, initial=2),
            it.zip_longest("abc", [1], fillvalue=0),
            it.starmap(pow, [(2, 3)]),
            it.pairwise("abc"),
            it.takewhile(lambda n: n < 2, range(9)),
            it.dropwhile(lambda n: n < 2, range(4)),
            it.compress("abc", [1, 0, 1]),
            it.filterfalse(None, [0, 1]),
            it.combinations("abc", 2),
            it.permutations([1, 2]),
            ((key, list(group)) for key, group in it.groupby("aabca", str.upper)),
            zip(*it.tee(range(3))),
        )
    ]


@program
def functools_operator_and_math(x):
    add = functools.partial(functools.partial(torch.add, x), alpha=2)
    total = functools.reduce(operator.add, [x, x, x], 1)
    getters = operator.attrgetter("shape", "dtype.is_floating_point")(x), operator.neg(x)
    scale = math.sqrt(x.size(0)) * math.pi + math.prod(x.shape) + math.floor(2.5)
    return add(x), total * scale, getters, operator.methodcaller("sum", 0)(x), math.isnan(1.0)


@program
def decorators_and_star_arguments(x):
    @scaled_by(2)
    def local(y, *, k=1):
        """Doc."""
        return y + k

    about = local.__name__, local.__doc__, list(inspect.signature(decorated).parameters)
    return decorated(x, 2, 3, gain=1, x=5), local(*[x], **{"k": 2}), about


@program
def exceptions(x):
    log = []
    for attempt in (
        lambda: {}["k"],
        lambda: [][1],
        lambda: 1 / 0,
        lambda: int("z"),
        lambda: Vector(x).nothing,
        lambda: Vector.nothing,
        lambda: math.nothing,
        lambda: next(iter(())),
        lambda: iter(3),
    ):
        try:
            attempt()
        except Exception as error:
            log.append((type(error), str(error), error.args))
    try:
        try:
            raise Failure(3, hint=x * 2)
        except Failure as inner:
            raise KeyError("outer") from inner
        finally:
            log.append(sys.exc_info()[0])
    except LookupError as error:
        return error.__cause__.hint, str(error.__context__), log


@program
def context_managers(x):
    log = []
    with logged(log) as depth, logged(log, swallow=ValueError):
        x = x + depth
        raise ValueError("inside")
    with contextlib.suppress(KeyError), contextlib.nullcontext(2) as two:
        x = x * two
        {}[0]
    with contextlib.ExitStack() as stack:
        stack.enter_context(logged(log))
        stack.callback(log.append, "callback")
    return x, log


@program
def pattern_matching(x):
    found = []
    for subject in (Pair(1, 2), {"a": [1, 2, 3]}, Frozen(4), x, Colour.RED, 2.5):
        match subject:
            case Pair(a, right=2):
                found.append(a)
            case {"a": [_, *rest]}:
                found.append(rest)
            case Frozen(rank) if rank > 3:
                found.append(rank)
            case torch.Tensor(ndim=1):
                found.append(subject + 1)
            case Colour.RED:
                found.append("red")
            case float(number):
                found.append(number)
    return found


@program
def strings(x):
    name = "layer_{}.{kind}".format(3, kind="weight")
    parts = name.upper().replace("_", ".").split(".")
    text = f"{x.shape} {x.dtype} {tuple(x.shape)!r:>8} {1 / 3:.3f} {type(x)} {x.device}"
    return x * int(parts[1]), "-".join(p[0] for p in parts), text, re.match(r"\D+(\d)", name)[1]


@program
def imports_and_the_environment(x):
    from os import path

    import torch.nn.functional as F

    return F.relu(x), path.sep, os.environ.get("MINIDYNAMO_NO_SUCH_NAME", "unset")


@program
def abstract_classes(x):
    sizes = [isinstance(each, collections.abc.Sized) for each in ([], 1, Vector(x))]
    return x * Square().area(), isinstance(Square(), Shape), sizes


@program
def copies(x):
    original = Vector({"deep": [1, (2, 3)]})
    original.again = original.data
    deep, shallow = copy.deepcopy(original), copy.copy(original)
    deep.data["deep"].append(4)
    return x + 1, deep, deep.again is deep.data, shallow.data is original.data


@program
def values_that_leave_the_graph(x):
    def later(y, gain=2):
        return x * y * gain

    cyclic = [x + 1]
    cyclic.append({"self": cyclic})
    return (cyclic[1]["self"] is cyclic, cyclic[0]), slice(1, 2), Failure(1, hint=x), later(x)


@program
def exceptions_that_are_made_and_returned(x):
    nan = float("nan")
    return x + 1, SystemExit("why"), StopIteration(2).value, [nan, nan].count(nan)


@program
def annotations_and_identities(x):
    def inner(y: typing.Optional[torch.Tensor], z: list[int] | None = None) -> tuple[int, ...]:
        return typing.cast(typing.List[int], y)

    return inner(x) + 1, id(SIZES) == id(SAME_SIZES)


@pytest.mark.parametrize("function", PROGRAMS, ids=name_of)
@pytest.mark.needs("polyfills")
def test_traces_as_one_graph(function):
    function(torch.arange(4.0))  # Fill the standard library's caches, as a first call would.
    check(function, torch.arange(4.0))


@pytest.mark.skipif(plugins.is_present("polyfills"), reason="the test above says more")
@pytest.mark.parametrize("function", PROGRAMS, ids=name_of)
def test_without_polyfills_it_may_break_but_is_the_same(function):
    compiled = minidynamo.compile(function, backend="eager")
    got, want = (observe(each, torch.arange(4.0)) for each in (compiled, function))
    assert_same(got, want)
    assert minidynamo.stats().frames and not minidynamo.stats().fallbacks
