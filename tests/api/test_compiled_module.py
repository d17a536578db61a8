"""A compiled module is a proxy: whatever is done through it is done to the one real module."""

import asyncio
import copy
import functools
import gc
import inspect
import pickle
import weakref
from collections.abc import Iterable, Sized
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import Graphs, assert_same, collect, name_of
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import minidynamo

pytestmark = pytest.mark.needs("nn")

X = torch.tensor([1.0, -2.0])
SCENES = []


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, x):
        return self.linear(x).relu() + 1

    @torch.no_grad()
    def generate(self, x, turns=2):
        """Feed the result back."""
        for _ in range(turns):
            x = self(x).cos() if x.sum() > 0 else self.forward(x).cos()
        return x

    def stream(self, x):
        while (x := (yield self(x).cos())) is not None:
            pass
        return "done"

    async def serve(self, x):
        await asyncio.sleep(0)
        return self(x).cos()


@collect(SCENES)
def writes_reach_the_class(compile):
    class Counted(Net):
        calls = 0

        def count(self):
            type(self).calls += 1
            return type(self) is Counted and self.__class__ is Counted

    net = compile(Counted())
    seen = net.count(), net.count()
    type(net).calls += 10
    net.__class__.calls += 100
    return net(X), seen, Counted.calls, type(net).__name__, type(type(net)()) is Counted


@collect(SCENES)
def forward_is_replaced_and_restored(compile):
    plain = Net()
    net = compile(plain)
    seen = [net.forward(X)]
    with mock.patch.object(Net, "forward", lambda self, x: x * 3):
        seen += net.forward(X), net(X), net.generate(X)
    with mock.patch.object(net, "forward", return_value=X) as patched:
        seen += net(X), plain(X), net.generate(X), net.forward is patched
    return seen, net.forward(X), "forward" in vars(plain)


@collect(SCENES)
def the_class_changes_under_either_name(compile):
    lazy = compile(nn.LazyLinear(2))
    first = lazy(X)
    plain = nn.Linear(2, 2)
    net = compile(plain)
    parametrizations.weight_norm(net)
    during = net(X), plain.weight
    parametrize.remove_parametrizations(plain, "weight")
    return first, lazy.__class__.__name__, during, net(X), net.weight, net.__class__.__name__


@collect(SCENES)
def a_hook_of_a_child_gets_what_the_parent_lists(compile):
    parent, called = nn.Sequential(compile(Net()), nn.Tanh()), []
    names = {module: name for name, module in parent.named_modules()}
    parent[0].register_forward_hook(lambda module, *_: called.append(names[module]))
    return parent(X), called, list(parent.state_dict())


@collect(SCENES)
def slots_and_a_new_of_its_own(compile):
    class Slotted(Net):
        __slots__ = ("gain",)

        def __new__(cls):
            made = super().__new__(cls)
            made.gain = 2
            return made

        def __call__(self, x):
            return super().__call__(x) * self.gain

    plain = Slotted()
    net = compile(plain)
    first = net(X)
    net.gain = 5
    object.__setattr__(net, "note", "kept")
    return first, net(X), plain.gain, plain.note


@collect(SCENES)
def only_containers_have_a_length(compile):
    net, layers = compile(Net()), compile(nn.Sequential(nn.Linear(2, 2)))
    same = layers
    layers += nn.Sequential(nn.Tanh(), nn.ReLU())
    layers[1] = nn.Sigmoid()
    del layers[2]
    kinds = [isinstance(each, kind) for each in (net, layers) for kind in (Sized, Iterable)]
    table = compile(nn.ModuleDict({"a": nn.Tanh()}))
    found = "a" in table, list(table), bool(net), bool(compile(nn.Sequential()))
    return layers(X), same is layers, len(layers), [*map(repr, layers)], kinds, found, dir(net)


@collect(SCENES)
def methods_look_like_methods(compile):
    net = compile(Net())
    method = net.generate
    facts = method.__name__, method.__doc__, method.__self__ is net, method == net.generate
    signatures = [str(inspect.signature(each)) for each in (method, net.forward)]
    signatures += inspect.getfile(net.forward), inspect.getsource(method)
    copies = [each(X) for each in (copy.deepcopy(method), pickle.loads(pickle.dumps(method)))]
    return facts, inspect.ismethod(method), signatures, copies, net.double().float() is net


@collect(SCENES)
def cycles_are_copied_as_cycles(compile):
    net = compile(Net())
    net.linear.owners = [net]
    twins = copy.deepcopy(net), pickle.loads(pickle.dumps(net))
    return [(twin(X), twin.linear.owners[0] is twin, twin != net) for twin in twins]


@collect(SCENES)
def other_weights_are_swapped_in(compile):
    net = compile(Net())
    ones = {name: torch.ones_like(value) for name, value in net.named_parameters()}
    swapped = torch.func.functional_call(net, ones, (X,))
    net.load_state_dict(ones)
    return swapped, net(X), nn.DataParallel(net)(X)


@pytest.mark.parametrize("scene", SCENES, ids=name_of)
def test_as_with_the_plain_module(scene):
    graphs = Graphs()
    torch.manual_seed(0)
    got = scene(functools.partial(minidynamo.compile, backend=graphs))
    torch.manual_seed(0)
    assert_same(got, scene(lambda module: module))
    assert graphs


def streamed(net):
    stream = net.stream(X)
    items = [next(stream), stream.send(-X)]
    with pytest.raises(StopIteration, match="done"):
        next(stream)
    return items


USES = [lambda net: net.generate(X), streamed, lambda net: asyncio.run(net.serve(X))]


@pytest.mark.parametrize("use", USES)
def test_a_method_compiles_forward_and_nothing_else(use):
    plain, graphs = Net(), Graphs()
    assert_same(use(minidynamo.compile(plain, backend=graphs, fullgraph=True)), use(plain))
    assert graphs and all("relu" in each.code and "cos" not in each.code for each in graphs)


def test_a_method_uses_the_code_that_a_call_compiled():
    net = minidynamo.compile(Net(), backend="eager")
    with torch.no_grad():
        net(X.abs())
    net.generate(X.abs(), turns=1)
    assert minidynamo.stats().frames == 1


def test_a_method_finds_a_forward_under_wrappers():
    class Decorated(Net):
        forward = torch.no_grad()(Net.forward)

    partial = Net()
    partial.forward = functools.partial(partial.forward)
    for plain in (Decorated(), partial):
        graphs = Graphs()
        assert_same(minidynamo.compile(plain, backend=graphs).generate(X), plain.generate(X))
        assert graphs


def test_the_original_and_its_like_stay_uncompiled():
    class Pair(Net):
        def both(self, other):
            return other(X)

    plain, graphs = Pair(), Graphs()
    net = minidynamo.compile(plain, backend=graphs)
    assert_same(net.both(Pair()).shape, plain.generate(X).shape)
    assert not graphs


def test_inside_other_compiled_code_it_is_one_graph():
    def function(net, layers, x):
        net.eval().seen = len(layers)
        for layer in layers:
            x = layer(x)
        return net(x) + net.forward(x) + layers[0](x) * net.linear.bias, net.training

    plain = Net(), nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    compiled = minidynamo.compile(function, backend="eager", fullgraph=True)
    got = compiled(*map(minidynamo.compile, plain), X)
    assert plain[0].seen == 2
    assert_same(got, function(*plain, X))
    assert minidynamo.stats().graphs == 1


def test_a_parent_that_looks_through_its_compiled_children_is_one_graph():
    def function(parent, gains, x):
        for child in parent.children():
            if isinstance(child, Net) and not isinstance(child, Sized):
                x = child(x) * gains[child]
        return x + sum(each.sum() for each in parent.parameters())

    plain = Net()
    parent = nn.Sequential(minidynamo.compile(plain), nn.Tanh())
    gains = {parent[0]: 3.0, plain: 4.0}
    got = minidynamo.compile(function, backend="eager", fullgraph=True)(parent, gains, X)
    assert_same(got, function(nn.Sequential(plain, nn.Tanh()), {plain: 3.0}, X))


def test_a_disabled_module_is_not_compiled_by_any_way_in():
    plain, graphs = Net(), Graphs()

    def function(net):
        return net(X + 1) + net.forward(X) + net.generate(X) + next(net.parameters())

    got = minidynamo.compile(function, backend=graphs)(minidynamo.disable(plain))
    assert_same(got, function(plain))
    assert graphs and not any("relu" in each.code for each in graphs)


def test_it_dies_with_its_last_reference_and_lets_its_class_go():
    cls = type("Passing", (Net,), {})
    net = minidynamo.compile(cls(), backend="eager")
    net(X), net.generate(X)
    weight, cls = weakref.ref(net.linear), weakref.ref(cls)
    del net
    assert weight() is None
    gc.collect()
    assert cls() is None


@pytest.mark.parametrize("file", ["compiled.pickle", "compiled.pt"])
@pytest.mark.needs("interop")
def test_what_version_0_1_saved_still_loads(file):
    path = Path(__file__).parent / "stored" / file
    is_pickle = path.suffix == ".pickle"
    saved = pickle.loads(path.read_bytes()) if is_pickle else torch.load(path, weights_only=False)
    assert len(saved) == 7
    for name, loaded in saved.items():
        minidynamo.reset()
        want = X / (1 + X.abs()) if "function" in name else torch.tensor([-2.5, -5.5])
        assert_same(loaded(X).detach(), want)
        assert minidynamo.stats().graphs == (0 if "disabled" in name else 1)
