"""nano, the course's compiler, does what eager does on ordinary programs, and captures them."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import importlib.util
import io
import math
import pickle
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

SOURCE = Path(__file__).parents[2] / "tutorials" / "nano" / "nano.py"
specification = importlib.util.spec_from_file_location("reference_nano", SOURCE)
nano = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
specification.loader.exec_module(nano)

STORIES = {}


def story(whole=False, at_least=1, **counts):
    """A generator that is given `compile`, and yields all that it sees.

    It must capture `at_least` so many graphs, with no break if `whole`, and the `counts` of
    `nano.stats` exactly.
    """
    counts |= {"breaks": 0} if whole else {}
    return lambda function: STORIES.setdefault(function.__name__, (function, at_least, counts))[0]


def program(**expected):
    """A function of two matrices. It is called on other data, other shapes, and with gradients."""

    def register(function):
        @story(**expected)
        @functools.wraps(function)
        def calls(compile):
            compiled = compile(function)
            for shape, requires_grad in [((3, 4), False)] * 2 + [((4, 2), False), ((3, 4), True)]:
                leaves = [torch.randn(shape, requires_grad=requires_grad) for _ in range(2)]
                x, y = (each * 1 for each in leaves)
                result = outcome(compiled, x, y)
                yield result, x, y
                roots = [each for each in nano.tensors_in(result, x) if each.requires_grad]
                if roots:
                    yield outcome(sum((r * torch.randn_like(r)).sum() for r in roots).backward)
                    yield [each.grad for each in leaves]

    return register


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return error


def picture(value, seen):
    """A copy of what can be observed, which includes what is the same object or shares memory."""
    if isinstance(value, torch.Tensor):
        memory = seen.setdefault(id(value.untyped_storage()), (len(seen), value))[0]
        identity = seen.setdefault(id(value), (len(seen), value))[0]
        strides = [step for step, size in zip(value.stride(), value.shape) if size > 1]
        facts = type(value), value.requires_grad, strides, identity, memory
        return [repr(facts), value.detach().clone()]
    if isinstance(value, list | tuple | dict):
        identity = None if isinstance(value, tuple) else seen.setdefault(id(value), (len(seen),))
        items = [list(pair) for pair in value.items()] if isinstance(value, dict) else value
        seen[object()] = items
        return [repr((type(value).__name__, identity)), *(picture(x, seen) for x in items)]
    return value if type(value) is float else repr(value)


def assert_same(actual, expected):
    if isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected), (actual, expected)
        for pair in zip(actual, expected):
            assert_same(*pair)
    elif isinstance(expected, str):
        assert actual == expected
    else:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


def observe(function, compile):
    torch.manual_seed(0)
    random.seed(0)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        seen = [picture(each, {}) for each in function(compile)]
    return [seen, printed.getvalue(), torch.rand(2), repr(torch.is_grad_enabled())]


# ---- Tensors -------------------------------------------------------------------------------------


@program(whole=True, graphs=3, backwards=1)
def pointwise(x, y):
    return (x * y + 1).sin() - torch.sigmoid(x) / (y.abs() + 2)


@program(whole=True)
def numbers_on_the_left(x, y):
    total, product = 0, 2
    total += x
    product *= y
    return total, product, 1 - x, 2 / y, (-2) ** x.round().detach(), -3 // y.detach(), 2**y


@program(whole=True)
def reductions(x, y):
    return (x - x.mean(0)) / x.std(0, keepdim=True), y.sum(), x.logsumexp(-1), y.argmax()


@program(whole=True)
def matrices(x, y):
    return F.softmax(x @ y.T / math.sqrt(x.size(-1)), dim=-1) @ torch.einsum("ab,ab->ab", x, y)


@program(whole=True)
def vectors_and_matrices(x, y):
    return (x[0] @ y.T).relu_() * 2 + 1, F.linear(y[0], x) + x @ y[1]


@program()
def matrix_product_is_not_in_place(x, y):
    a = x + 1
    b = a
    a @= y.T
    return a + 1, b + 1


@program(whole=True)
def indexing(x, y):
    return x[0], x[1:, ::2] * 2, x[..., None] + 1, x[[0, 2]], y[torch.arange(2), 1], x[-1, -1]


@program(whole=True)
def several_results(x, y):
    values, places = x.max(dim=1)
    first, second = y.chunk(2, dim=1)
    return values * 2, places, first * second, x.sort(0).values, torch.topk(y, 2)


@program(whole=True)
def dtypes(x, y):
    return (x > 0) * y, x.double() * y + 1, x.long() // 2 + 1, x.half() * 2 + 1, (x > y).sum() / 2


@program(whole=True)
def infinities_and_nan(x, y):
    z = x.masked_fill(y > 0, float("-inf"))
    return z.exp() + 1, (z * 0).relu() + 1, y.log() * 2, x / 0 + 1, x * math.nan + math.inf


@program(whole=True)
def selection(x, y):
    return torch.where(x > 0, x * 2, y * 3) + 1, torch.where(x <= y, 0.0, y) * 2, x.clamp(0, 1)


@program(whole=True)
def broadcasting_and_strides(x, y):
    return (x.T * 2 + y[:, 0]).tanh(), x[:, :1] * y[0] + x.sum() * 2, x[0].expand(2, -1) * 2 + 1


@program(whole=True)
def empty_and_scalar(x, y):
    return x[:0] * 2 + 1, (x[0, 0] * 2 + y[1, 1]).cos()


@program(whole=True)
def factories(x, y):
    return x + torch.ones(x.shape) * torch.tensor([2.0]), torch.eye(3) + 1, torch.zeros_like(y)


@program(whole=True)
def random_numbers(x, y):
    torch.rand(3)
    return F.dropout(x, 0.5) * 2 + torch.randn_like(y) * torch.rand(1)


@program(whole=True)
def joining(x, y):
    return torch.cat([x, y * 2], dim=1) + 1, torch.stack((x, y)).flatten(1).reshape(-1)


@program(whole=True)
def returns_its_input(x, y):
    return x, y.contiguous(), x.view(-1), x.detach()


@program(whole=True)
def returns_aliases(x, y):
    z = x + y
    return z, z, z[0], z.T


@program(whole=True)
def equal_results_stay_apart(x, y):
    return x + 1, x + 1, x * 1, x.clone()


@program(whole=True)
def writes_to_its_own(x, y):
    z = x * 2
    before = z + 1
    z += y
    z.mul_(3).relu_()
    return z, before


@program(whole=True)
def writes_through_views(x, y):
    z = x + 1
    row, column = z[0], z.T[1]
    row.mul_(2)
    z[1:, 0] = y[1:, 1]
    column += 1
    return z * 1, row * column[0]


@program(whole=True)
def fills_a_buffer(x, y):
    out = torch.zeros(len(x), 2)
    for i in range(len(x)):
        out[i, 0] = x[i].dot(y[i])
    out[out < 0] = 0
    return out


@program()
def writes_to_its_input(x, y):
    before = x + 1
    x.mul_(2)
    y[0] = 5
    x.view(-1)[1] += 1
    return before, x + y


@program()
def out_argument(x, y):
    z = torch.empty(x.shape)
    torch.add(x.detach(), 1, out=z)
    return z * y


@program()
def changes_a_shape_in_place(x, y):
    z = x + 1
    z.unsqueeze_(0)
    z = z * 2
    z.squeeze_(0)
    return z * z.dim(), z.shape


@program()
def writes_to_data(x, y):
    z = x + 1
    z.data *= 2
    return z + y


@program()
def tensor_of_tensors(x, y):
    return torch.tensor([x.detach().sum(), y.detach().sum()]) * 2


@program()
def through_numpy(x, y):
    z = x.detach() + 1
    array = z.numpy()
    array[0] = np.float32(7)
    return z * y, torch.from_numpy(np.tanh(array)) + 1


# ---- Python --------------------------------------------------------------------------------------


@program(whole=True)
def branches_on_shapes(x, y):
    rows, columns = x.shape
    if rows > columns and x.dtype == torch.float32:
        return x * rows
    return y / columns if x.ndim in (2, 3) else None


@program(whole=True)
def loops(x, y):
    for i, (a, b) in enumerate(zip(x, y), start=1):
        if i == 2:
            continue
        x = x + a * b * i
    n = 3
    while n:
        n, x = n - 1, x * 0.5
    for k in reversed(range(9)):
        if k < 7:
            break
    else:
        k = 0
    return x * k


@program(whole=True)
def containers(x, y):
    parts = {"a": x + 1, "b": [y]}
    parts["b"].append(x * 2)
    parts["c"] = (*parts["b"], 3)
    for name, value in parts.items():
        if isinstance(value, torch.Tensor):
            y = y + value
    return parts, parts["b"], y, parts.get("d", 1), "a" in parts


@program(whole=True)
def comprehensions(x, y):
    i = 10
    rows = [row * i for i, row in enumerate(x) if i != 1]
    return torch.stack([a + y[0] for a in rows]) * i


@program(whole=True)
def calls_with_every_kind_of_argument(x, y):
    def inner(a, b=2, *rest, scale=1.0, **more):
        return a * b * scale + len(rest) + more.get("shift", 0)

    return inner(x), inner(x, y, 1, 2), inner(b=x, a=y, shift=3), inner(*[x, y], **{"scale": 2})


@program(whole=True)
def closures(x, y):
    total, late = x, []

    def add(value):
        nonlocal total
        total = total + value

    add(y)
    add(2)
    return total, [f(1) for f in [lambda a: a * total + i for i in range(2)]], late


def power(x, n):
    return x if n == 1 else x * power(x, n - 1)


@program(whole=True)
def recursion(x, y):
    return power(x, 4) + y


@program()
def deep_recursion(x, y):
    return power(x * 0 + 1, 45)


@program()
def generators(x, y):
    def halves(z):
        for _ in range(3):
            z = z / 2
            yield z

    return sum(halves(x + 1)) + sum(row.sum() for row in y), list(map(torch.sin, [x, y]))


@program()
def other_containers(x, y):
    queue, groups = collections.deque([x + 1], maxlen=2), collections.defaultdict(list)
    queue.append(y)
    groups["k"].append(queue.pop() * 2)
    first, *rest = sorted({3, 1, 2}, key=lambda n: -n)
    return dict(groups), first * x, rest, {k: x * k for k in rest}


@program()
def list_methods(x, y):
    items = [x, y, x + y]
    same, copied = items, items[:]
    items.reverse()
    items.insert(0, items.pop() * 2)
    del items[1]
    items *= 2
    items[1:3] = [y * 3]
    return same, copied, items is same


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Pair:
    a: object
    b: object = 2

    def __add__(self, other):
        return Pair(self.a + other.a, self.b * other.b)


@program()
def makes_objects(x, y):
    point, pair = Point(x + 1, y), Pair(x) + Pair(y, 3)
    match pair:
        case Pair(a, 6):
            return point.x * a, point
    return None


@program()
def strings(x, y):
    name = f"{x.shape[0]:03d} by {tuple(y.shape)!r}".upper()
    return x * len(name), name + "%d" % x.dim(), "-".join(name.split())


@program()
def returns_an_iterator_and_a_function(x, y):
    z = x + 1
    rows = iter([z, y])
    next(rows)
    print("between")
    return next(rows), (lambda: z * 2)()


# ---- Graph breaks and errors ---------------------------------------------------------------------


@program(graphs=6)
def prints(x, y):
    z = x + y
    print("shape", z.shape)
    return z * 2


@program(at_least=4)
def branches_on_data(x, y):
    z = x * 2
    if z.sum() > 0:
        return z + y
    return z - y


@program()
def items(x, y):
    return x * y.max().item() + int(x.sum()) + len(y.tolist()), x[: (y > 0).sum() % 3]


@program()
def sizes_from_data(x, y):
    kept = x[y > 0]
    return kept * 2, len(kept), torch.nonzero(x > 0).shape, (x > 0).long().unique()


@program()
def loop_until_small(x, y):
    steps = 0
    while x.norm() > 0.001:
        x, steps = x / 2, steps + 1
    return x, steps


@program()
def break_in_a_loop_and_a_callee(x, y):
    def noisy(z, i):
        z = z + 1
        print(i)
        return z * 2

    for i in range(3):
        x = y + noisy(x, i) * 3
    return [noisy(row, "row") for row in x]


@program()
def catches(x, y):
    z = x + 1
    try:
        z = z * 2
        z = z @ y
    except RuntimeError as error:
        print(type(error).__name__)
        z = z - 1
    finally:
        z = z * 3
    return z


@program()
def raises(x, y):
    z = x + 1
    print("before")
    assert len(z) == 3, "three rows"
    if z.requires_grad:
        raise ValueError("no gradients")
    return {"a": z}["b"]


@program()
def unbound_local(x, y):
    z = x + y
    if len(z) == 3:
        w = z
    del z
    return w * 2


@program()
def no_grad_inside(x, y):
    a = x * 2
    with torch.no_grad():
        b = a * y + 1
    return a * b, b


@program()
def autocast_inside(x, y):
    x = x + 1
    with torch.autocast("cpu"):
        z = x @ y.T
    return z * 2 + 1


@program()
def reseeds(x, y):
    a = torch.rand(2) + 1
    torch.manual_seed(3)
    return a, torch.rand(2) * random.random(), random.choice([1, 2, 3]) * x


@story(whole=True, graphs=1)
def error_only_on_a_later_call(compile):
    log = []

    def f(x, index):
        log.append("start")
        noise = torch.rand(1)
        try:
            found = x[index] * 2 + noise
        except IndexError:
            found = noise
        log.append("end")
        return found

    f = compile(f)
    for index in (1, 9, 2):
        yield f(torch.randn(3), torch.tensor([index])), log


@story()
def error_only_for_some_random_numbers(compile):
    for _ in range(12):
        yield outcome(compile(lambda x: x[torch.randint(3, (1,))] * 2 + 1), torch.ones(2))


@program()
def names_that_the_compiler_uses(x, y):
    tangent, Self = x * 2, y + 1
    print("between")
    return tangent * Self + 1


@story(at_least=0)
def wrong_arguments(compile):
    def inner(a):
        return a

    yield outcome(compile(lambda x: inner(x, x)), torch.ones(1))
    yield outcome(compile(lambda x: x.no_such_method()), torch.ones(1))
    yield outcome(compile(lambda x: undefined + x), torch.ones(1))
    yield outcome(compile(lambda x, n: x * (1 // n)), torch.ones(1), 0)


@story()
def warns_each_time(compile):
    f = compile(lambda x: F.softmax(x + 1) * 2)
    for _ in range(2):
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield f(torch.randn(2, 2)), len(caught)


# ---- Second calls, after something has changed ---------------------------------------------------

SCALE, CALLS, HISTORY = 2, 0, []


@story(whole=True, graphs=6)
def numbers_that_compare_equal(compile):
    f = compile(lambda x, n: 1 / (x * n) if n == 0 else x * n)
    for n in (1, 1.0, True, 0.0, -0.0, math.nan, math.nan, 1):
        yield f(torch.arange(1, 4), n)


@story(whole=True, graphs=5)
def tensors_that_differ(compile):
    f, x = compile(lambda x: (x * 2 + 1, x.is_contiguous(), x.shape)), torch.randn(4, 4)
    for each in (x, x.T, x.double(), x[:2], x[2:], x.int(), x + 1):
        yield f(each)


@story(whole=True, graphs=3)
def any_number_of_arguments(compile):
    f = compile(lambda x, *rest, **named: x * len(rest) + len(named))
    x = torch.randn(2)
    yield f(x), f(x, x + 1), f(x), f(x, a=x)


@story()
def a_parameter_is_not_a_plain_tensor(compile):
    f = compile(lambda x: x + 1 if isinstance(x, nn.Parameter) else x - 1)
    yield f(nn.Parameter(torch.ones(2))), f(torch.ones(2, requires_grad=True))


@story(whole=True, graphs=3)
def a_global_changes(compile):
    global SCALE
    f = compile(lambda x: x * SCALE)
    for SCALE in (2, 3, torch.randn(2), torch.randn(2), 2):
        yield f(torch.ones(2))


@story(whole=True, graphs=2)
def a_builtin_is_shadowed(compile):
    f = compile(lambda x: abs(x) + 1)
    yield f(-torch.ones(2))
    globals()["abs"] = torch.sin
    yield f(-torch.ones(2))
    del globals()["abs"]


@story(whole=True, graphs=4)
def a_function_is_replaced(compile):
    def scaler(k):
        return lambda x, shift=0: x * k + shift

    f = compile(lambda x: helper(x))
    for helper in (scaler(2), scaler(3), scaler(2), torch.cos):
        yield f(torch.ones(2))
    helper = scaler(2)
    helper.__defaults__ = (5,)
    yield f(torch.ones(2))


@story(whole=True, graphs=4)
def containers_change(compile):
    weights, options = [1, 2], {"a": 1, "b": 2}

    @compile
    def f(x):
        for each in [*weights, *options.values()]:
            x = x * 2 + each
        return x

    yield f(torch.ones(1))
    weights.append(3)
    yield f(torch.ones(1))
    weights[0] = 7
    yield f(torch.ones(1))
    options["a"] = options.pop("a")
    yield f(torch.ones(1))


@story(whole=True, graphs=5)
def attributes_and_classes_change(compile):
    class Settings:
        scale = 2

        @property
        def twice(self):
            return self.scale * 2

        def apply(self, x):
            return x * self.twice

    class Other(Settings):
        scale = 9

    f, settings, x = compile(lambda s, x: s.apply(x)), Settings(), torch.ones(2)
    yield f(settings, x), f(Other(), x)
    Settings.scale = 3
    yield f(settings, x)
    settings.scale = 4
    yield f(settings, x)
    Settings.apply = lambda self, x: -x
    yield f(settings, x)


@story()
def objects_with_their_own_rules(compile):
    class Mode(enum.Enum):
        A, B = 1, 2

    class Odd:
        __slots__ = ("n",)

        def __getattr__(self, name):
            self.n += 1
            return self.n

        def __bool__(self):
            return self.n > 1

    odd = Odd()
    odd.n = 0
    f = compile(lambda x, mode: x * odd.anything + (1 if odd else 2) + (mode is Mode.A))
    for mode in (Mode.A, Mode.B, Mode.A):
        yield f(torch.ones(2), mode)


@story(whole=True, graphs=2)
def the_same_tensor_twice(compile):
    f = compile(lambda a, b: (a * 2 + b, b))
    x, y = torch.randn(2), torch.randn(2)
    yield f(x, x), f(x, y), f(y, y), x, y


@story(graphs=8)
def more_values_than_the_limit(compile):
    f = compile(lambda x, n: x * n + 1)
    yield [f(torch.ones(1), n) for n in range(12)]


@story(whole=True, graphs=3)
def modes_change(compile):
    f, x = compile(lambda x: (x @ x + 1, torch.ones(1) * 2)), torch.eye(2, requires_grad=True)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            yield f(x)
    with torch.autocast("cpu"):
        yield f(x)
    yield torch.vmap(f)(torch.randn(3, 2, 2))
    torch.set_default_dtype(torch.float64)
    result = outcome(f, x)
    torch.set_default_dtype(torch.float32)
    yield result


# ---- Side effects --------------------------------------------------------------------------------


@story(whole=True)
def writes_globals(compile):
    global CALLS, HISTORY
    CALLS, HISTORY = 0, []

    @compile
    def f(x):
        global CALLS
        CALLS += 1
        HISTORY.append(x * CALLS)
        return HISTORY[-1]

    for _ in range(3):
        yield f(torch.randn(2)), CALLS, HISTORY


@story(whole=True, graphs=1)
def appends_without_recompiling(compile):
    f, log = compile(lambda x, log: log.append(x + 1)), []
    for _ in range(3):
        yield f(torch.randn(2), log), log


@story(whole=True, graphs=2)
def two_names_for_one_list(compile):
    def f(x, a, b):
        a.append(x + 1)
        a += [2]
        return x * len(b), b

    f, shared = compile(f), []
    yield f(torch.ones(1), [], []), f(torch.ones(1), shared, shared), shared


@story(whole=True, graphs=1)
def swaps_attributes(compile):
    def f(pair):
        old = pair.a
        pair.a, pair.b = pair.b * 2, pair.a
        pair.c = [old]
        pair.c.append(pair.a)
        return old, pair.c

    f, pair = compile(f), Pair(torch.randn(2), torch.randn(2))
    for _ in range(3):
        yield f(pair), vars(pair)


@story(whole=True)
def fills_a_cache(compile):
    def f(x, key, cache={}):
        if key not in cache:
            cache[key] = x + 1
        return cache[key] * x, cache

    f = compile(f)
    for key in "abab":
        yield f(torch.randn(2), key)


@story()
def effects_are_in_order(compile):
    log = []

    def f(x):
        log.append(1)
        print(log)
        log.append(2)
        x = x + 1
        log[0] = 3
        raise KeyError(len(log))

    yield outcome(compile(f), torch.ones(1)), log


@story()
def returns_a_closure(compile):
    def make(x):
        total = x * 2

        def add(n):
            nonlocal total
            total = total + n
            return total

        return add

    add = compile(make)(torch.ones(2))
    yield add(1), compile(add)(2), add(3)


@story(whole=True)
def decorated_and_methods(compile):
    def twice(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs) * 2

        return wrapper

    @twice
    def shifted(x, by=1):
        return x + by

    yield (
        compile(shifted)(torch.ones(2), by=3),
        compile(functools.partial(power, n=2))(torch.ones(2)),
    )


@story()
def a_compiled_method(compile):
    class Average:
        value = 0

        @compile
        def update(self, x):
            self.value = 0.9 * self.value + 0.1 * x
            return self.value

    first, second = Average(), Average()
    yield [each.update(torch.randn(2)) for each in (first, first, second, first)]


# ---- Modules and gradients -----------------------------------------------------------------------


def train_and_evaluate(compile, model, *shape):
    compiled, optimizer = compile(model), torch.optim.SGD(model.parameters(), 0.1)
    for is_training in (True, True, False, True):
        compiled.train(is_training)
        output = nano.tensors_in(compiled(torch.randn(shape)))[0]
        optimizer.zero_grad()
        output.square().mean().backward()
        optimizer.step()
        yield output, [each.grad for each in model.parameters()], list(model.state_dict().values())


@story(whole=True, graphs=2, backwards=2)
def perceptron(compile):
    layers = nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Dropout(), nn.LayerNorm(8), nn.GELU()
    yield from train_and_evaluate(compile, nn.Sequential(*layers, nn.Linear(8, 2), nn.SiLU()), 3, 4)


@story()
def convolutions_and_batch_norm(compile):
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 2)
    yield from train_and_evaluate(compile, nn.Sequential(*layers), 2, 1, 6, 6)


@story(at_least=0)
def recurrent(compile):
    yield from train_and_evaluate(compile, nn.GRU(3, 2), 4, 2, 3)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.heads = nn.ModuleDict({"used": nn.Linear(4, 4), "unused": nn.Linear(4, 4)})
        self.heads["used"].weight = self.layers[0].weight
        self.register_buffer("shift", torch.randn(4))
        self.last = None

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
        self.last = self.layers[-1](x).detach()
        return self.heads["used"](x) + self.shift


@story(whole=True, graphs=1)
def tied_and_unused_weights(compile):
    model = Residual()
    yield from train_and_evaluate(compile, model, 3, 4)
    yield model.last


@story()
def a_module_that_updates_its_buffers(compile):
    class Running(Residual):
        def forward(self, x):
            self.shift = self.shift * 0.5 + x.mean(0)
            self.shift += 1
            return super().forward(x)

    yield from train_and_evaluate(compile, Running(), 3, 4)


@story(at_least=4)
def a_module_is_changed(compile):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.randn(2)
    compiled = compile(model)
    yield compiled(x)
    model[0].weight.data.mul_(2)
    model[0].bias = nn.Parameter(torch.ones(2))
    yield compiled(x)
    model[1] = nn.Sigmoid()
    yield compiled(x)
    model.append(nn.Linear(2, 1))
    yield compiled(x)
    handle = model[0].register_forward_hook(lambda module, args, output: output * 0)
    yield compiled(x)
    handle.remove()
    model.requires_grad_(False)
    yield compiled(x), copy.deepcopy(compiled).double()(x.double()), list(compiled.state_dict())


@story()
def new_modules_from_a_compiled_one(compile):
    model, x = compile(nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))), torch.randn(2)
    yield model(x), model[:1](x), type(model)(nn.ReLU())(x)
    normed = compile(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    copied = copy.deepcopy(normed)
    copied.bias.data += 1
    yield normed(x), copied(x)


@story()
def copies_of_what_holds_a_compiled_function(compile):
    model, x = nn.Linear(2, 2), torch.randn(2)
    model.forward, model.activation = compile(model.forward), compile(F.softsign)
    copied = copy.deepcopy(model)
    copied.bias.data += 1
    yield model(x), copied(x), pickle.loads(pickle.dumps(model.activation))(x)


@story()
def a_whole_training_step(compile):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    @compile
    def step(tokens):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens), tokens)
        loss.backward()
        optimizer.step()
        return loss.item()

    yield [step(torch.randint(5, (6,))) for _ in range(3)]


@story()
def descent_by_hand(compile):
    w = torch.randn(3, requires_grad=True)

    @compile
    def step(x):
        nonlocal w
        ((w * x - 1) ** 2).sum().backward()
        with torch.no_grad():
            w -= 0.1 * w.grad
        w.grad.zero_()

    for _ in range(3):
        yield step(torch.randn(3)), w


@story(whole=True, backwards=1)
def second_derivative(compile):
    x = torch.randn(3, requires_grad=True)
    (slope,) = torch.autograd.grad(compile(lambda x: (x.sin() * x).sum())(x), x, create_graph=True)
    yield slope, torch.autograd.grad(slope.square().sum(), x)


@story(whole=True, backwards=2)
def gradient_of_one_output_by_another(compile):
    def f(x):
        hidden = x.sin() * 2
        return hidden, (hidden * hidden).sum()

    hidden, loss = compile(f)(torch.randn(3, requires_grad=True))
    hidden.retain_grad()
    loss.backward()
    yield hidden.grad


@story(whole=True)
def two_losses_and_two_calls(compile):
    f = compile(lambda x: (x.exp().sum(), x.cos().sum()))
    x = torch.randn(3, requires_grad=True)
    first, second = f(x), f(x * 2)
    for loss in (*first, second[0]):
        loss.backward()
        yield x.grad
    yield type(outcome(first[0].backward))


@story(whole=True)
def a_saved_tensor_is_overwritten(compile):
    x = torch.randn(3, requires_grad=True)
    y = compile(lambda x: (x + 1).exp())(x)
    y.add_(1)
    yield type(outcome(y.sum().backward))


@story()
def custom_function_and_tensor_hook(compile):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return -grad

    def f(x):
        hidden = x * 2 + 1
        output = Reverse.apply(hidden.sin() * 3).sum()
        hidden.register_hook(lambda grad: grad * 10)
        return output

    x = torch.randn(3, requires_grad=True)
    compile(f)(x).backward()
    yield x.grad


@pytest.mark.parametrize("name", STORIES)
def test_the_same_as_eager(name):
    function, at_least, counts = STORIES[name]
    expected = observe(function, lambda function: function)
    nano.stats.clear()
    assert_same(observe(function, nano.compile), expected)
    assert nano.stats["graphs"] >= at_least
    assert {name: nano.stats[name] for name in counts} == counts


def test_a_chain_is_one_kernel():
    nano.stats.clear()
    x = torch.randn(50_001)
    torch.testing.assert_close(nano.compile(lambda x: F.silu(x * 2 + 1))(x), F.silu(x * 2 + 1))
    assert (nano.stats["kernels"], nano.stats["launches"]) == (1, 1)


def test_a_fault_of_the_backend_is_not_hidden():
    with pytest.raises(ZeroDivisionError):
        nano.compile(lambda x: x + 1, backend=lambda graph, inputs: lambda x: 1 / 0)(torch.ones(1))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="'inductor' is not a function, nor one of .*'numpy'"):
        nano.compile(power, backend="inductor")
    with pytest.raises(TypeError, match="'numpy' is neither"):
        nano.compile("numpy")


@pytest.mark.parametrize("backend", ["eager", "aten", "numpy"])
def test_a_compiled_module_can_be_pickled(backend):
    model, x = nano.compile(nn.Linear(2, 2), backend=backend), torch.randn(2)
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), model(x))
