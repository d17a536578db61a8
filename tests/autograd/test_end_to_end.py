"""Training through `minidynamo.compile`: the tracer, lowering and generated kernels together."""

import copy
import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import minidynamo
from minidynamo import events
from minidynamo.errors import FallbackWarning
from minidynamo.events.lowering import GraphLowered, GraphNotLowered, GraphPartitioned
from minidynamo.lowering import lower


def of_kind(record, kind):
    return [each for each in record if isinstance(each, kind)]


def graphs(record, level):
    return [
        each.graph_module.graph for each in of_kind(record, GraphLowered) if each.level == level
    ]


def leaf(*shape):
    return torch.randn(shape, dtype=torch.double, requires_grad=True)


def train_both(model, step, **options):
    """Run `step` on a model and on a compiled copy, compare all state, and return the record."""
    observed = []
    with events.recording() as record:
        for compile in (
            lambda module: module,
            lambda module: minidynamo.compile(module, **options),
        ):
            module = copy.deepcopy(model)
            torch.manual_seed(1)
            result = step(compile(module))
            observed.append(
                (result, module.state_dict(), [each.grad for each in module.parameters()])
            )
    torch.testing.assert_close(observed[1], observed[0], rtol=1e-4, atol=1e-5)
    assert graphs(record, "backward") and not of_kind(record, GraphNotLowered)
    return record


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradcheck_and_gradgradcheck(dynamic):
    @minidynamo.compile(backend="numpy", fullgraph=True, dynamic=dynamic)
    def layer(x, weight):
        hidden = F.layer_norm(F.silu(x @ weight), (4,))
        return (
            hidden[1:, x.size(0) - 2],
            hidden[:, x.size(0) - 1],
            hidden.softmax(-1).square().sum(),
        )

    inputs = leaf(3, 2), leaf(2, 4)
    assert torch.autograd.gradcheck(layer, inputs)
    assert torch.autograd.gradgradcheck(layer, inputs)


def test_backward_nodes_point_to_the_forward_line():
    def program(x):
        shared = x.sin()
        left = shared.tanh()
        return (left * shared).sum()

    with events.recording() as record:
        minidynamo.compile(program, backend="aten")(leaf(3))
    (joint,) = graphs(record, "joint")
    backward = [node for node in joint.nodes if node.meta.get("backward") and node.op != "output"]
    lines = {node.name: node.stack_trace.splitlines()[-1].strip() for node in backward}
    assert lines["cos"] == "shared = x.sin()"
    assert lines["tanh_backward"] == "left = shared.tanh()"
    assert all(line in inspect.getsource(program) for line in lines.values())
    accumulations = [node.target for node in joint.nodes if node.meta.get("accumulates")]
    assert accumulations == [torch.ops.aten.add.Tensor]


@pytest.mark.parametrize("outer", [torch.no_grad, torch.inference_mode])
def test_graph_that_turns_gradients_on(outer):
    def program(x):
        with torch.inference_mode(False), torch.enable_grad():
            return (x.sin() * 2)[1:]

    x = leaf(3)
    with outer(), events.recording() as record:
        result = minidynamo.compile(program, backend="aten")(x)
        assert not torch.is_grad_enabled()
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (result, program(x))))
    assert graphs(record, "backward")


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_with_batch_norm_and_dropout(layout):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.Dropout(0.2),
        nn.MaxPool2d(2),
        nn.utils.parametrizations.spectral_norm(nn.Conv2d(8, 4, 1)),
        nn.AdaptiveAvgPool2d(1),
    ).to(memory_format=layout)

    def step(module):
        for size in (10, 12, 15):
            module(torch.randn(4, 3, size, size).to(memory_format=layout)).square().sum().backward()

    assert len(graphs(train_both(model, step, backend="numpy"), "forward")) <= 2


def test_gradient_penalty_through_a_module():
    model = nn.Sequential(
        nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.SiLU(), nn.Linear(8, 1)
    )

    def step(module):
        x = torch.randn(5, 6, requires_grad=True)
        (slope,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
        slope.norm(dim=1).sub(1).square().mean().backward()

    train_both(model, step)


def test_autocast_around_a_module():
    def step(module):
        with torch.autocast("cpu"):
            output = module(torch.randn(5, 8))
        output.float().sum().backward()
        return output

    train_both(
        nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2)), step, backend="aten"
    )


class Blocks(nn.Module):
    def __init__(self, checkpointed):
        super().__init__()
        self.checkpointed = checkpointed
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16), nn.Dropout()
            )
            for _ in range(3)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x))
        return x.square().mean()


@pytest.mark.parametrize("dynamic", [False, True])
def test_checkpoint_saves_only_its_inputs_and_masks(dynamic):
    def step(module):
        module(torch.randn(32, 16)).backward()

    plain, checkpointed = (
        of_kind(train_both(Blocks(each), step, fullgraph=True, dynamic=dynamic), GraphPartitioned)[
            0
        ]
        for each in (False, True)
    )
    activation, mask = 32 * 16 * 4, 32 * 16
    assert checkpointed.saved_bytes == 3 * (activation + mask) < plain.saved_bytes / 5
    assert any(name.startswith("addmm") for name in checkpointed.recomputed)


@pytest.mark.parametrize("reentrant", [False, True])
def test_compiled_module_inside_an_eager_checkpoint(reentrant):
    def step(module):
        x = torch.randn(8, 16, requires_grad=True)
        for _ in range(2):
            checkpoint(module, x, use_reentrant=reentrant).backward()
        return x.grad

    train_both(Blocks(False), step)


def test_first_compiled_call_happens_during_a_backward_pass():
    compiled, x, found = minidynamo.compile(lambda x: (x.sin() * x).sum()), leaf(3), []

    def hook(gradient):
        with torch.enable_grad():
            found.append(compiled(x))

    other = leaf()
    (middle := other * 2).register_hook(hook)
    torch.autograd.grad(middle * 3, other)
    assert found[0].grad_fn.name() == "CompiledBackward"
    torch.testing.assert_close(torch.autograd.grad(found[0], x)[0], x.sin() + x * x.cos())


def test_backward_graph_is_compiled_on_first_use_and_survives_a_fault():
    compiled_graphs = []

    def compiler(graph_module):
        compiled_graphs.append(graph_module)
        if len(compiled_graphs) > 1:
            raise NotImplementedError
        return graph_module.forward

    x = leaf(3)
    loss = minidynamo.compile(lambda x: x.sin().sum(), backend=lambda g, i: lower(g, i, compiler))(
        x
    )
    assert len(compiled_graphs) == 1
    with minidynamo.config.patch(strict=False), pytest.warns(FallbackWarning):
        loss.backward()
    torch.testing.assert_close(x.grad, x.cos())


def test_double_backward_through_a_checkpoint():
    def step(module):
        x = torch.randn(8, 16, requires_grad=True)
        torch.autograd.grad(module(x), x, create_graph=True)[0].square().sum().backward()

    train_both(Blocks(checkpointed=True), step, fullgraph=True)


def test_double_backward_through_ops_on_lists():
    def program(x, y):
        first, second = torch._foreach_mul([x, y], [y, x.sin()])
        return (first * second).sum()

    inputs = leaf(3), leaf(3)
    assert torch.autograd.gradgradcheck(minidynamo.compile(program, fullgraph=True), inputs)


def test_functions_of_sizes_stay_symbolic():
    def program(x):
        return (x / math.sqrt(x.size(0)) * math.log(x.size(0)) + round(x.size(0) / 3)).sin().sum()

    compiled = minidynamo.compile(program, backend="numpy", dynamic=True, fullgraph=True)
    for x in (leaf(4), leaf(7), leaf(11)):
        torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, program)))
    assert minidynamo.stats().graphs == 1


@pytest.mark.parametrize(
    "op, dtype, good, bad",
    [
        (lambda x, number: x.masked_fill(x > 0, number), torch.half, 2.5, -1e9),
        (lambda x, number: F.threshold(x, 0, number), torch.int8, 2, 300),
        (lambda x, number: torch.full_like(x, number), torch.int32, 2, 2**40),
        (lambda x, number: x**number, torch.int64, 2, -2),
    ],
)
def test_symbolic_number_out_of_range_raises_even_if_the_result_is_unused(op, dtype, good, bad):
    def function(x, number):
        op(x, number)
        return x + 1

    x = torch.ones(4, dtype=dtype)
    compiled = minidynamo.compile(function, backend="numpy", dynamic=True)
    for number in (good, good + 1):
        assert torch.equal(compiled(x, number), x + 1)
    with pytest.raises(RuntimeError, match=r"overflow|negative"):
        compiled(x, bad)
