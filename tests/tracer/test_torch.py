"""Torch's own machinery: modules, switches, views, randomness, and tensors that are not traced."""

import collections
import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from harness import Graphs, assert_same, check, collect, name_of, observe
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import minidynamo
from minidynamo import plugins

PROGRAMS = []
program = collect(PROGRAMS)


@torch.library.custom_op("minidynamo_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * 2)


twice.register_fake(torch.empty_like)


@minidynamo.allow_in_graph
def opaque(x, times=2):
    return sum(x for _ in range(times))


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clamp(-1, 1)


class Forgetful(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.add_(1))
        return x * 2


def test_a_function_that_marks_an_input_dirty_gets_autograds_own_checks():
    check(lambda x: Forgetful.apply(x + 1), torch.ones(2), graphs=None, breaks=None, raises=True)


@program
def indexing(x):
    y = x.clone()
    y[0], y[:, 1:3], y[[1, 2], [0, 0]] = 1, x[:, :2], 5.0
    y[..., -1] += x[None, 0, :3].squeeze(0)
    return y, x[1][::2], x[torch.tensor([2, 0])], [row * 2 for row in x], x.T, x.mT[0]


@program
def masked_reductions(x):
    total = torch.masked.sum(x, 1, mask=x > 0, keepdim=True)
    return total.expand(torch.broadcast_shapes(x.shape, (2, 1, 1))), torch.masked.amax(x, 0)


@program
def operators(x):
    total = 0
    total += x
    n = (x * 4).long()
    square = x @ x.t()
    before = square
    square @= square
    return total, 2 - x, (-2) ** n, 1 / x, n // 2, n % 3, ~n, n & 1, (x > 0) ^ True, abs(x), before


@program
def metadata(x):
    size = x.size()
    facts = x.ndim, x.numel(), len(x), x.stride(), x.is_contiguous(), x.t().is_contiguous()
    kinds = x.dtype, x.device.type, x.is_floating_point(), torch.is_tensor(x), x.grad, x.type()
    return x.view(size[:1] + (2, -1)), size.numel(), facts, kinds, torch.finfo(x.dtype).min


@program
def several_results(x):
    best = x.max(dim=1)
    first, second = x.chunk(2, dim=1)
    return best, best.values + 1, torch.cat([second, first], 1), x.split([1, 2]), torch.var_mean(x)


@program
def factories_and_casts(x):
    made = torch.zeros(2, dtype=float), torch.arange(3), torch.tensor([[1, 2]]), x.new_ones(2)
    return (
        made,
        x.to(torch.float64),
        x.half(),
        x.type(torch.int32),
        x.type_as(made[1]),
        x.cpu() is x,
    )


@program
def random_stream(x):
    torch.rand(3)  # Unused, but it moves the generator.
    return F.dropout(x, 0.5) + torch.randn_like(x), torch.randint(9, (4,)), torch.randperm(5)


@program
def writes_through_views(x):
    row = x[0]
    x.mul_(2)
    row.add_(1)
    x.data.sub_(0.5)
    torch.add(row, 1, out=x[1])
    return row, x.sum()


@torch.no_grad()
def add_one_without_gradients(x):
    return x + 1


@program
def grad_modes(x):
    with torch.no_grad():
        inner = torch.is_grad_enabled()
        with torch.set_grad_enabled(True):
            y = x * 2
    return add_one_without_gradients(y), inner, torch.is_grad_enabled()


@program
def autocast(x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        low = x @ x.t()
        with torch.autocast("cpu", enabled=False):
            high = x @ x.t()
        return low, high, low.dtype, torch.is_autocast_enabled("cpu")


@program
def inference_mode(x):
    with torch.inference_mode():
        y = (x * 2).view(-1)
        inside = torch.is_inference_mode_enabled()
    return y, x + 1, inside, torch.is_inference_mode_enabled()


@program
def custom_and_aten_ops(x):
    return twice(x) + torch.ops.minidynamo_tests.twice(x), torch.ops.aten.hypot.default(x, x)


@program
def functions_that_are_not_looked_into(x):
    return opaque(x, times=3), Clip.apply(x * 3), torch.einsum("ij,kj->ik", x, x), x.norm()


@pytest.mark.parametrize("backend", ["eager", "numpy"])
@pytest.mark.parametrize("function", PROGRAMS, ids=name_of)
@pytest.mark.needs("polyfills", "autograd")
def test_traces_as_one_graph(function, backend):
    check(function, torch.linspace(-1, 2, 12).view(3, 4), backend=backend)


@pytest.mark.skipif(plugins.is_present("polyfills"), reason="the test above says more")
@pytest.mark.parametrize("function", PROGRAMS, ids=name_of)
def test_without_polyfills_it_may_break_but_is_the_same(function):
    compiled = minidynamo.compile(function, backend="eager")
    got, want = (
        observe(each, torch.linspace(-1, 2, 12).view(3, 4)) for each in (compiled, function)
    )
    assert_same(got, want)
    assert minidynamo.stats().frames and not minidynamo.stats().fallbacks


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4)
        self.layers = nn.ModuleList([nn.Linear(4, 4) for _ in range(3)])
        self.named = nn.ModuleDict({"norm": nn.BatchNorm1d(4), "drop": nn.Dropout(0.5)})
        self.gains = nn.ParameterList([nn.Parameter(torch.ones(4))])
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.zeros(()))
        self.layers[0].register_forward_hook(lambda module, args, output: output + 1)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers[1:] + self.layers[:1]:
            x = layer(x)
        for layer in self.named.values():
            x = layer(x)
        self.calls += 1
        penalty = sum(each.square().sum() for each in self.parameters())
        return F.cross_entropy(self.head(x * self.gains[0]), tokens) + penalty


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.needs("polyfills")
def test_a_module_with_everything(training):
    model = Zoo().train(training)
    twin = copy.deepcopy(model)
    compiled, tokens = minidynamo.compile(model, fullgraph=True), torch.tensor([1, 5, 2])
    for _ in range(2):
        assert_same(observe(compiled, tokens), observe(twin, tokens))
    assert_same(model.state_dict(), twin.state_dict())
    assert minidynamo.stats().graphs == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        lambda: nn.Sequential(
            nn.Conv1d(3, 4, 3), nn.GroupNorm(2, 4), nn.MaxPool1d(2), nn.Flatten()
        ),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 2)),
        lambda: nn.Sequential(nn.Flatten(), nn.GRUCell(24, 5)),
        lambda: nn.LSTM(8, 4),
    ],
)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.needs("polyfills")
def test_standard_modules(make, training):
    model, x = make().train(training), torch.randn(2, 3, 8)
    assert_same(observe(minidynamo.compile(model), x), observe(model, x))
    assert minidynamo.stats().graphs == 1


def test_nodes_have_metadata_and_the_users_stack():
    def helper(layer, x):
        return layer(x).relu()

    def outer(layer, x):
        return helper(layer, x)

    graphs = Graphs()
    minidynamo.compile(outer, backend=graphs)(nn.Linear(3, 2), torch.ones(5, 3))
    (graph,) = graphs
    assert isinstance(graph, torch.fx.GraphModule)
    calls = [node for node in graph.graph.nodes if node.op.startswith("call")]
    assert [node.target for node in calls] == [F.linear, "relu"]
    for node in calls:
        example = node.meta["example_value"]
        assert (example.shape, example.dtype) == ((5, 2), torch.float32)
        assert node.stack_trace.splitlines()[1::2] == [
            "    return helper(layer, x)",
            "    return layer(x).relu()",
        ]
        assert node.stack_trace.startswith(f'  File "{__file__}", line ')
    text = graph.print_readable(print_output=False)
    assert "return layer(x).relu()" in text and "f32[5, 2]" in text


@pytest.mark.needs("polyfills")
def test_results_of_inference_mode_are_inference_tensors():
    @torch.inference_mode()
    def function(x):
        return x * 2 + 1

    assert minidynamo.compile(function, fullgraph=True)(torch.ones(3)).is_inference()
    with torch.inference_mode():
        plain = minidynamo.compile(lambda x: (x.view(-1) * 2).add_(1), fullgraph=True)
        assert plain(torch.ones(3)).is_inference()
    assert not torch.is_inference_mode_enabled() and minidynamo.stats().graphs == 2


@pytest.mark.parametrize("backend", ["eager", "numpy"])
def test_overlapping_and_identical_inputs(backend):
    def update(a, b):
        a.add_(1)
        return a * b

    compiled = minidynamo.compile(update, backend=backend)
    for pick in (lambda x: (x[:4], x[4:]), lambda x: (x[:4], x[2:6]), lambda x: (x[:4],) * 2):
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        assert_same((compiled(*pick(ours)), ours), (update(*pick(theirs)), theirs))


def arithmetic(x):
    return (x * 2 + x).sum()


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.ones(3, 3, dtype=torch.complex64) * 1j,
        lambda: (torch.ones(3, 3, dtype=torch.complex64) * 1j).conj(),
        lambda: (torch.ones(3, 3, dtype=torch.complex64) * 1j).conj().imag,
        lambda: torch.eye(3).as_subclass(Tagged),
    ],
)
def test_unusual_tensors_give_eagers_result_and_spoil_nothing(make):
    compiled = minidynamo.compile(arithmetic, backend="numpy")
    assert_same(compiled(make()), arithmetic(make()))
    before = minidynamo.stats().kernels
    assert_same(compiled(torch.eye(3)), arithmetic(torch.eye(3)))
    assert minidynamo.stats().kernels > before
    assert_same(compiled(make()), arithmetic(make()))


def test_active_modes_see_every_op():
    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen[function.__name__] += 1
            return function(*args, **(kwargs or {}))

    class Dispatches(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    compiled, x = minidynamo.compile(arithmetic), torch.ones(3)
    compiled(x)
    for mode in (Functions, Dispatches):
        counts = []
        for function in (compiled, arithmetic):
            seen = collections.Counter()
            with mode():
                function(x)
            counts.append(seen)
        assert counts[0] == counts[1] and counts[0].total() == 3


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.vmap,
        torch.func.grad,
        torch.func.jacfwd,
        lambda f: lambda x: torch.func.jvp(f, (x,), (x,)),
    ],
)
def test_function_transforms_outside_and_inside(transform):
    compiled, x = minidynamo.compile(arithmetic), torch.randn(3, 3)
    compiled(x), compiled(x[0])
    want = transform(arithmetic)(x)
    assert_same(transform(compiled)(x), want)
    assert_same(minidynamo.compile(lambda x: transform(arithmetic)(x + 0))(x), want)


def test_a_warning_of_an_op_comes_with_every_call():
    compiled = minidynamo.compile(lambda x: F.softmax(x + 1) * 2)
    for _ in range(2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            compiled(torch.ones(2, 3))
        assert ["Implicit dimension" in str(each.message) for each in caught] == [True]


@pytest.mark.needs("optimizers", "scalars", "polyfills")
def test_an_optimizer_step_inside_a_compiled_function():
    def train(model, optimizer, x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    losses = []
    for step, own in ((minidynamo.compile(train), model), (train, copy.deepcopy(model))):
        optimizer = torch.optim.Adam(own.parameters(), lr=0.1)
        losses.append([step(own, optimizer, x) for _ in range(12)])
    assert_same(*losses)
    assert minidynamo.stats().graphs == 4  # The loss and the update, with and without old state.


@pytest.mark.needs("views")
def test_torchs_own_markers_are_respected():
    @torch.compiler.disable
    def excluded(x):
        return inner(x) + torch.compiler.is_compiling()

    def inner(x):
        return x.sin()

    def function(x):
        x = excluded(x + 1) * 2
        torch._dynamo.graph_break()
        return x - 1, torch.compiler.is_compiling(), minidynamo.is_compiling()

    explanation = minidynamo.explain(function)(torch.ones(2))
    assert_same(explanation.result, (function(torch.ones(2))[0], True, True))
    assert (explanation.graph_count, explanation.op_count) == (3, 3)
    assert [each.kind for each in explanation.break_reasons] == ["REQUESTED"] * 2
