"""Whole programs on a GPU. The kernel suite runs there too: `pytest tests -k cuda`."""

import copy
import subprocess
import sys

import pytest
import torch
from cases import tensor_semantics
from cases.test_cases import cases_in, compare
from harness import assert_same, check, name_of, of_kind
from torch import nn

import minidynamo
from minidynamo import events
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.lowering import GraphNotLowered, RanEagerly
from minidynamo.events.tracing import GraphBreak

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def ran_triton(record):
    return {kernel.target for kernel in of_kind(record, KernelGenerated)} >= {"triton"}


def gated(x):
    return (torch.tanh(x) * x + 1).softmax(-1)


# On a GPU, a bad index is an assertion that ends the process's use of the device, in eager too.
CASES = [
    case
    for prefix in ("tensor_", "grad_", "shape_")
    for case in cases_in(tensor_semantics, prefix)
    if case is not tensor_semantics.tensor_bad_indices_raise
]


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_cases_with_cuda_as_the_default_device(case, backend):
    with torch.device("cuda"):
        compare(case, backend=backend)
    assert minidynamo.stats().graphs


def test_a_graph_may_mix_devices():
    def mixed(x, scale):
        return (x * scale.sum() + 1).cpu().sin() * 2, gated(scale.cuda())

    assert ran_triton(check(mixed, torch.randn(64, 64).cuda(), torch.randn(8), backend="auto"))


def test_a_probe_trips_no_assertion_on_the_device():
    def factors(x):
        return torch.lu_unpack(*torch.linalg.lu_factor(x * 2 + 1))

    check(factors, torch.randn(4, 4).cuda(), backend="auto")


def test_the_device_is_guarded():
    compiled, x = minidynamo.compile(gated), torch.randn(64, 64)
    for each in (x, x.cuda(), x):
        assert_same(compiled(each), gated(each))
    assert minidynamo.stats().graphs == 2


def test_random_numbers_are_eagers():
    def noisy(x):
        return nn.functional.dropout(gated(x), 0.3) * torch.rand_like(x) + 1

    assert ran_triton(check(noisy, torch.randn(64, 64).cuda(), backend="auto"))


def test_kernels_run_on_the_current_stream_and_can_be_captured():
    compiled, x = minidynamo.compile(gated), torch.randn(256, 256).cuda()
    compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = compiled(x)
    x.normal_()
    graph.replay()
    assert_same(result, gated(x))
    assert minidynamo.stats().kernels


def test_a_view_that_is_not_aligned_shares_the_kernel():
    compiled, memory = minidynamo.compile(gated), torch.randn(4100).cuda()
    for start in range(4):
        x = memory[start : start + 4096].view(64, 64)
        assert_same(compiled(x), gated(x))
    assert (minidynamo.stats().graphs, minidynamo.stats().kernels) == (1, 1)


CLASSIFY = """
import torch, minidynamo
loss = minidynamo.compile(torch.nn.functional.cross_entropy, backend="triton", fullgraph=True)
x = torch.randn(3, 5, device="cuda")
for last in (-100, {}):
    loss(x, torch.tensor([0, 4, last], device="cuda")).item()
    print(minidynamo.stats().kernels > 0)
"""


@pytest.mark.parametrize("wrong", [-1, 5])
def test_a_class_that_is_out_of_range_trips_an_assertion_on_the_device(wrong):
    command = [sys.executable, "-c", CLASSIFY.format(wrong)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.count("True") == 1 and "device-side assert" in done.stderr


def test_more_elements_than_32_bits_can_count():
    x = torch.ones(2**31 + 5, dtype=torch.int8, device="cuda")
    doubled, total = minidynamo.compile(lambda x: (x * 2 + 1, (x + 1).sum()))(x)
    assert doubled[-3:].tolist() == [3] * 3 and total.item() == 2 * x.numel()
    assert minidynamo.stats().kernels


def transformer():
    layer = nn.TransformerEncoderLayer(64, 4, 128, 0.0, "gelu", batch_first=True, norm_first=True)
    return nn.Sequential(layer, nn.LayerNorm(64), nn.Linear(64, 10)), (4, 32, 64)


def convolutions():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(2), nn.GroupNorm(2, 8)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 49, 10)), (4, 3, 16, 16)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("build", [transformer, convolutions], ids=name_of)
def test_training(build, dtype, dynamic):
    model, shape = build()
    twin, x = copy.deepcopy(model.cuda()), torch.randn(shape).cuda()
    sides = []
    compiled = minidynamo.compile(twin, backend="triton", fullgraph=True, dynamic=dynamic)
    for module in (compiled, model):
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = module(x).float().square().mean()
        loss.backward()
        sides.append([loss, *(each.grad for each in module.parameters()), *module.buffers()])
    tolerance = 1e-3 if dtype is None else 3e-2
    torch.testing.assert_close(*sides, rtol=tolerance, atol=tolerance)
    assert minidynamo.stats().kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["GPT2", "Llama", "Bert", "T5", "ViT", "ResNet"])
def test_transformers_train_as_one_graph(name, dtype):
    pytest.importorskip("transformers")
    from lowering.architectures import ARCHITECTURES, build

    model, make_inputs = build(next(each for each in ARCHITECTURES if each.startswith(name)))
    inputs = {key: value.cuda() for key, value in make_inputs(2, 40).items()}
    model.cuda()(**inputs)  # The first call may log a warning, which is a graph break.
    twin, sides = copy.deepcopy(model), []
    for module in (minidynamo.compile(twin, fullgraph=True), model):
        torch.manual_seed(0)
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = module(**inputs).loss
        loss.backward()
        sides.append([loss, *(each.grad for each in module.parameters())])
    tolerance = 2e-3 if dtype == torch.float32 else 5e-2
    torch.testing.assert_close(*sides, rtol=tolerance, atol=tolerance)
    assert minidynamo.stats().kernels


def train(compile, make_optimizer):
    """Six steps, of which the first makes the optimizer's state. The learning rate falls."""

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(16, 300), nn.LayerNorm(300), nn.GELU(), nn.Linear(300, 4)
    ).cuda()
    optimizer = make_optimizer(model.parameters())
    scheduler, step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), compile(step)
    losses = []
    for x in torch.randn(6, 32, 16).cuda():
        losses.append(step(x))
        scheduler.step()
    assert all(type(loss) is float for loss in losses)
    assert all(each.grad is None for each in model.parameters())
    return losses, model.state_dict(), optimizer.state_dict()["state"]


OPTIMIZERS = {
    "AdamW": lambda weights: torch.optim.AdamW(weights, 0.01),
    "fused": lambda weights: torch.optim.AdamW(weights, 0.01, fused=True),
    "capturable": lambda weights: torch.optim.Adam(weights, 0.01, capturable=True),
    "SGD": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, weight_decay=0.01),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_whole_training_step(name):
    with events.recording() as record:
        ours = train(minidynamo.compile, OPTIMIZERS[name])
    theirs = train(lambda step: step, OPTIMIZERS[name])
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    assert ran_triton(record) and not of_kind(record, GraphNotLowered | RanEagerly)
    assert all("backward" in str(each) for each in of_kind(record, GraphBreak))
    assert minidynamo.stats().graphs == 3  # The loss, the first update, and every later one.


def test_an_assertion_on_data_raises_on_the_host():
    def root(x):
        y = gated(x) * x + 1
        if not (y >= 0).all():  # What `assert` is, where pytest does not rewrite it.
            raise AssertionError(f"{int((y < 0).sum())} are negative")
        return y.sqrt()

    x = torch.rand(64, 64).cuda()
    assert ran_triton(check(root, x, backend="auto"))
    compiled, wrong = minidynamo.compile(root), x - 1000
    with pytest.raises(AssertionError, match="4096 are negative"):
        compiled(wrong)
    assert_same(compiled(x), root(x))


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        return (x * scale).round() / scale

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * (x.abs() < 1) * 0.5, None


def test_a_custom_function_and_a_hook():
    def loss(x):
        y = RoundThrough.apply(x * 2, 4)
        y.register_hook(lambda grad: grad.clamp(-0.5, 0.5) * 3)
        return (y.tanh() * x).sum()

    x, sides = torch.randn(64, 64).cuda().requires_grad_(), []
    with events.recording() as record:
        for function in (minidynamo.compile(loss, fullgraph=True), loss):
            value = function(x)
            sides.append((value, torch.autograd.grad(value, x)))
    torch.testing.assert_close(*sides, rtol=1e-4, atol=1e-4)
    assert ran_triton(record) and not of_kind(record, GraphNotLowered | RanEagerly)


def test_a_lone_op_is_left_to_aten():
    check(lambda x: (x @ x).exp(), torch.rand(8, 8).cuda(), backend="auto")
    assert not minidynamo.stats().kernels
