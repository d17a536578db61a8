"""Everyday PyTorch stays in one graph: default devices, attention backends, loggers and more."""

import contextlib
import contextvars
import logging
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import Graphs, assert_same, check, of_kind
from torch import nn
from torch._higher_order_ops.associative_scan import associative_scan
from torch.nn.attention import SDPBackend, sdpa_kernel

import minidynamo
from minidynamo import events
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.lowering import GraphLowered
from minidynamo.events.tracing import GraphBreak
from minidynamo.tensors import global_state


@pytest.fixture(autouse=True)
def switches_are_left_as_they_were():
    before = global_state.snapshot()
    yield
    assert global_state.snapshot() == before


@contextlib.contextmanager
def default_device(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


# Default devices


@pytest.mark.parametrize("outside", [contextlib.nullcontext, default_device, torch.device])
def test_a_device_block(outside):
    def function(x):
        with torch.device("cpu") as device, torch.device("cpu:0"):
            inner = torch.get_default_device()
            y = (x * torch.arange(3)).sin() + torch.ones(3)
        return y + 1, device, inner, torch.get_default_device()

    with outside("cpu"):
        record = check(function, torch.ones(3), backend="numpy", fullgraph=True)
    assert of_kind(record, KernelGenerated) and minidynamo.stats().graphs == 1


def test_a_break_in_a_device_block():
    def function(x):
        with torch.device("cpu:0"):
            y = x + torch.ones(3)
            print(global_state.default_devices())
            y = y * 2
        print(global_state.default_devices())
        return y

    check(function, torch.ones(3), graphs=2, breaks=None)


def test_an_error_in_a_device_block():
    def function(x, index):
        with torch.device("cpu"):
            return x[index] + torch.ones(1)

    check(function, torch.ones(3), torch.tensor([7]), raises=True)


def test_the_meta_device_is_left_to_eager():
    def function(x):
        with torch.device("meta"):
            empty = torch.ones(3)
        return x + 1, empty.device

    assert minidynamo.compile(function)(torch.ones(3))[1].type == "meta"


def test_setting_the_default_device_inside():
    def function(x):
        torch.set_default_device("cpu:0")
        return x + torch.ones(3)

    compiled = minidynamo.compile(function, fullgraph=True)
    with default_device(None):
        for _ in range(3):
            assert_same(compiled(torch.ones(3)), torch.full((3,), 2.0))
            assert global_state.default_devices() == (torch.device("cpu:0"),)


@pytest.mark.needs("nn")
def test_layers_that_ask_about_modes_under_a_default_device():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()

    def function(x):
        return layer(x), 2 ** x.norm(), x.split(1), nn.init.uniform_(torch.empty(2))

    with default_device("cpu"), torch.no_grad():
        check(function, torch.randn(2, 3, 8), fullgraph=True)


# Attention backends


@pytest.mark.needs("nn", "autograd")
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("backends", "is_flash"),
    [([SDPBackend.MATH], False), ([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], True)],
)
def test_sdpa_kernel_chooses_the_kernel(backends, is_flash, requires_grad):
    def attend(q):
        with sdpa_kernel(backends, set_priority=is_flash):
            return F.scaled_dot_product_attention(q, q, q) + 1

    q = torch.randn(1, 2, 5, 4, requires_grad=requires_grad)
    record = check(attend, q, backend="aten", fullgraph=True)
    assert ("flash" in str(of_kind(record, GraphLowered)[0].graph_module.graph)) == is_flash


def test_setting_a_context_variable_is_a_break():
    def scaled(x):
        token = scale.set(3)
        try:
            return x * scale.get()
        finally:
            scale.reset(token)

    scale = contextvars.ContextVar("scale", default=1)
    check(scaled, torch.ones(2), graphs=None, breaks=None)


def test_a_break_inside_sdpa_kernel():
    def attend(q):
        with sdpa_kernel(SDPBackend.MATH):
            y = F.scaled_dot_product_attention(q, q, q)
            print(torch.backends.cuda.flash_sdp_enabled())
            return y + 1

    check(attend, torch.randn(1, 2, 5, 4), graphs=None, breaks=None)


# Loggers


def test_a_logger_logs_as_in_eager_whenever_it_is_on(caplog):
    def function(x):
        y = x.sin()
        logging.getLogger("everyday.child").debug("shape %s", x.shape)
        return y + 1

    def logged(call):
        caplog.clear()
        assert_same(call(torch.ones(2)), torch.ones(2).sin() + 1)
        return [(each.getMessage(), each.funcName, each.lineno) for each in caplog.records]

    compiled = minidynamo.compile(function, backend=(graphs := Graphs()))
    assert logged(compiled) == logged(compiled) == [] and len(graphs) == 1
    with caplog.at_level(logging.DEBUG, "everyday"), events.recording() as record:
        assert logged(compiled) == logged(compiled) == logged(function) != []
    assert [each.kind for each in of_kind(record, GraphBreak)] == ["LOGGER_ON"]
    assert logged(compiled) == [] and len(graphs) == 3


def test_a_logger_that_the_function_turns_on(caplog):
    logger = logging.getLogger("everyday.switched")

    def function(x):
        logger.disabled = False
        logger.error("heard")
        logger.disabled = True
        return x + 1

    logger.disabled = True
    minidynamo.compile(function)(torch.ones(1))
    assert caplog.messages == ["heard"]


# Subclasses of Parameter


class Tagged(nn.Parameter):
    scale = 3

    def __repr__(self):
        return "tagged"

    def scaled(self):
        return self * self.scale


@pytest.mark.needs("nn", "autograd")
def test_a_plain_subclass_of_parameter():
    layer = nn.Linear(4, 4)
    layer.weight = Tagged(layer.weight.data)

    def function(x):
        return layer(x) @ layer.weight.scaled(), layer.weight.float()

    def run(call):
        layer.zero_grad()
        y, same = call(torch.ones(2, 4, requires_grad=True))
        y.sum().backward()
        return y, same is layer.weight, layer.weight.grad

    assert_same(run(minidynamo.compile(function, fullgraph=True)), run(function))


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("__torch_function__", classmethod(lambda cls, *call, **named: torch.zeros(2))),
        ("shape", property(lambda self: (5,))),
        ("__mul__", lambda self, other: other - 7),
    ],
)
def test_a_subclass_that_stops_being_plain(name, override):
    class Late(nn.Parameter):
        pass

    def function(weight):
        return weight * torch.ones(2) + weight.shape[0]

    compiled, weight = minidynamo.compile(function), Late(torch.ones(2), requires_grad=False)
    assert_same(compiled(weight), function(weight))
    assert (minidynamo.stats().graphs, minidynamo.stats().graph_breaks) == (1, 0)
    setattr(Late, name, override)
    assert_same(compiled(weight), function(weight))


# The rest


@pytest.mark.parametrize("reverse", [False, True])
def test_associative_scan(reverse):
    def combine(left, right):
        return left[0] * right[0], right[0] * left[1] + right[1]

    def function(a, b):
        return associative_scan(combine, (a, b), -2, reverse, combine_mode="generic")

    check(function, torch.rand(2, 5, 3), torch.rand(2, 5, 3), fullgraph=True)


def test_new_subclasses_are_noticed():
    class Base:
        pass

    compiled = minidynamo.compile(lambda x: x * len(Base.__subclasses__()), fullgraph=True)
    children = []
    for count in range(3):
        assert compiled(torch.ones(())) == count
        children.append(type("Child", (Base,), {}))


AFTER_TORCH_COMPILE = """
import torch, minidynamo
torch.compile(torch.sin, backend="eager")(torch.ones(2))
assert "_dynamo" in torch.nn.Module.__init__.__code__.co_filename
layers, x = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3))), torch.ones(4)

def function(x):
    restored = torch.nn.Tanh.__new__(torch.nn.Tanh)
    restored.__setstate__(dict(vars(torch.nn.Tanh())))
    return restored(torch.nn.Softmax(0)(layers[:2](x)))

torch.testing.assert_close(minidynamo.compile(function, fullgraph=True)(x), function(x))
assert minidynamo.stats().graphs == 1

for options in ({}, {"fused": True}):
    ours, theirs = (torch.nn.Parameter(torch.ones(3)) for _ in range(2))
    steps = [torch.optim.AdamW([each], **options).step for each in (ours, theirs)]
    ours.grad = theirs.grad = torch.arange(3.0)
    for step in steps * 2 + [minidynamo.compile(lambda: steps[0](), fullgraph=True), steps[1]]:
        step()
    torch.testing.assert_close(ours, theirs)
"""


@pytest.mark.slow
@pytest.mark.needs("nn", "optimizers")
def test_modules_and_optimizers_after_the_real_torch_compile_has_run():
    subprocess.run([sys.executable, "-c", AFTER_TORCH_COMPILE], check=True)
