"""Each shape rule against the real op, at random sizes and layouts.

A program is traced once with symbolic sizes, forward and backward. Then, for other sizes that
pass its guards, every ATen op that it ran is run for real, and must return what the rule said.
"""

import functools
import random

import pytest
import torch
import torch.nn.functional as F

from minidynamo.autograd import autograd_graph
from minidynamo.tensors import FakeMode, FakeTensor, expression_of, operators
from minidynamo.tensors.fake_tensor import Metadata
from minidynamo.tensors.inference import probe
from minidynamo.tensors.size_rules import SIZE_RULES
from minidynamo.tensors.view_rules import VIEW_RULES

aten = torch.ops.aten

# In a shape, a letter is a symbolic size and a digit a fixed one. A leading # means integers.
PROGRAMS = {
    "pointwise": (
        "abc bc a1c",
        lambda x, y, z: (x + y, z * y, torch.where(x > 0, z, y), F.gelu(x)),
    ),
    "promotion": ("#abc c", lambda n, y: (n + y, n / 2, n.double(), y.half() * n, n == y)),
    "in place": ("abc bc", lambda x, y: (x * 2).add_(y).masked_fill_(y > 0, 1).copy_(y)),
    "like": ("abc", lambda x: (x.clone(), torch.zeros_like(x), x.flip(1), x.tril(), x.sort(1)[0])),
    "scan": ("abc", lambda x: (x.cumsum(1), x.softmax(0), x.log_softmax(-1), F.dropout(x))),
    "reshape": ("abc", lambda x: (x.reshape(-1), x.flatten(1), x.reshape(x.size(0), 1, -1, 1))),
    "unflatten": ("ab6", lambda x: (x.unflatten(2, (2, 3)), x.reshape(-1, 3))),
    "reorder": ("abc ab", lambda x, y: (x.permute(2, 0, 1), x.transpose(0, -1), y.t(), x.detach())),
    "squeeze": (
        "a1c",
        lambda x: (x.squeeze(), x.squeeze(1), x.unsqueeze(-1), x.expand(2, -1, 5, -1)),
    ),
    "slice": ("abc", lambda x: (x[1:], x[:, :-1], x[..., ::3], x[:, :5], x[-1], x[:, -4:, 0])),
    "split": (
        "a6c",
        lambda x: (*x.split(4, 1), *x.split([1, x.size(0) - 1]), *x.unbind(1), *x.chunk(2, 2)),
    ),
    "windows": ("abc", lambda x: (x.diagonal(1, 0, 2), x.unfold(1, 1, 2))),
    "as_strided": ("ab", lambda x: x.contiguous().mul(2).as_strided([x.size(1)], [1])),
    "scatter a view": (
        "abc bc",
        lambda x, y: (x.select_scatter(y, 0, 0), x.slice_scatter(x[1:], 0, 1)),
    ),
    "reduce": ("abc", lambda x: (x.sum(1), x.mean((0, 2), True), x.amax(-1), x.max(0)[0], x.sum())),
    "statistics": ("a4c", lambda x: (x.var(1), x.norm(dim=0), x.argmax(), x.topk(2, 1)[0])),
    "matmul": ("abc cd c", lambda x, w, v: (x[0] @ w, x.bmm(x.mT), x[0] @ v, v @ v, v @ w)),
    "linear": ("abc dc d", lambda x, w, b: (F.linear(x, w, b), F.linear(x[0], w, b))),
    "join": (
        "abc adc",
        lambda x, y: (torch.cat([x, y], 1), torch.stack([x, x], -1), x.repeat(2, 1, 1, 3)),
    ),
    "factories": (
        "ab",
        lambda x: (
            torch.zeros(x.shape),
            x.new_full((x.size(1), 2), 3),
            torch.arange(x.size(0)),
            torch.arange(x.size(1), -1, -2),
            torch.arange(0, x.size(1), 0.5),
            torch.eye(x.size(0), x.size(1)),
            torch.linspace(0, x.size(0), 5),
            torch.empty_strided(x.shape, x.stride()),
        ),
    ),
    "index": ("abc #d #e1", lambda x, i, j: (x[i], x[:, i, j], x[j, :, i], x.index_select(1, i))),
    "gather": ("abc #adc", lambda x, i: x.gather(1, i)),
    "index_put": (
        "abc #d c",
        lambda x, i, v: (x.index_put((i,), v), x.index_put((x > 0,), v[0].detach())),
    ),
    "reinterpret": (
        "ab2",
        lambda x: (
            x.view(torch.int32),
            torch.view_as_real(
                torch.view_as_complex(x.detach().clone(memory_format=torch.contiguous_format))
            ),
        ),
    ),
    "search": (
        "ab c",
        lambda x, v: (
            torch.searchsorted(v, x.contiguous()),
            torch.bucketize(x.contiguous(), v),
            torch.isin(x, v),
            x.count_nonzero(1),
        ),
    ),
    "sample": (
        "ab",
        lambda x: (
            x.multinomial(1),
            torch.randperm(x.size(1)),
            x.detach().masked_scatter(x > 0, x.detach()),
        ),
    ),
    "geometry": (
        "abc adc",
        lambda x, y: (aten._cdist_forward(x.detach(), y.detach(), 1, None), x.diag_embed(1, 0)),
    ),
    "grid": ("a3bc ade2", lambda x, grid: F.grid_sample(x, grid, align_corners=False)),
    "embedding": ("ab #cd", lambda weight, ids: F.embedding(ids, weight)),
    "layer_norm": ("abc c", lambda x, w: F.layer_norm(x, w.shape, w, w)),
    "batch_norm": ("ab3d b", lambda x, w: F.batch_norm(x, None, None, w, w, training=True)),
    "running stats": ("abcd b", lambda x, w: F.batch_norm(x, w.detach(), w.detach(), w, w)),
    "group_norm": ("a4cd 4", lambda x, w: (F.group_norm(x, 2, w, w), F.glu(x, 1))),
    "attention": (
        "a2b4 a2c4",
        lambda q, k: aten._scaled_dot_product_flash_attention_for_cpu(q, k, k)[0],
    ),
    "convolution": ("a4bc 6233 6", lambda x, w, b: F.conv2d(x, w, b, (2, 1), 2, (1, 2), groups=2)),
    "convolution 1d": ("a4b 423", lambda x, w: F.conv_transpose1d(x, w, None, 2, 1, 1)),
    "pooling": (
        "a3bc",
        lambda x: (
            F.max_pool2d(x, 3, 2, 1),
            F.avg_pool2d(x, 2, 3, 1, ceil_mode=True),
            F.adaptive_avg_pool2d(x, (3, 2)),
        ),
    ),
    "resampling": ("a3bc", lambda x: aten.upsample_bilinear2d(x, [x.size(2) * 2, 5], False)),
    "padding": ("a3bc", lambda x: (F.pad(x, (1, 2, 0, 3)), F.pad(x, (1, 0, 2, 1), "replicate"))),
    "shuffle": ("a4bc", lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2)),
    "patches": ("a2bc", lambda x: F.unfold(x.detach(), 2, padding=1, stride=2)),
    "cross_entropy": (
        "ab #a",
        lambda x, t: (F.cross_entropy(x, t), F.nll_loss(x, t, reduction="none")),
    ),
    "losses": (
        "ab ab",
        lambda x, y: (
            F.mse_loss(x, y),
            F.smooth_l1_loss(x, y, reduction="none"),
            F.binary_cross_entropy_with_logits(x, y),
            torch.ops.aten.binary_cross_entropy(x.sigmoid(), y.sigmoid(), y.detach(), 0),
        ),
    ),
}


class Log:
    def __init__(self, mode):
        self.mode, self.calls = mode, []

    def constant(self, fake, real):
        pass

    def run_op(self, op, args, kwargs):
        before = operators.map_values(_metadata, (args, kwargs))
        result = self.mode.run_op(op, args, kwargs)
        self.calls.append((op, *before, operators.map_values(_metadata, result)))
        return result


def _metadata(value):
    return value.metadata if isinstance(value, FakeTensor) else value


def _random_input(rng, mode, shape, sizes):
    letters = shape.removeprefix("#")
    size = [int(each) if each.isdigit() else sizes[each] for each in letters]
    order = list(range(len(size)))
    if rng.random() < 0.6:
        order = [0, 2, 3, 1] if len(size) == 4 else rng.sample(order, len(order))
    real = torch.empty_permuted(size, order, dtype=torch.long if "#" in shape else torch.float)
    symbolic = {
        dim: mode.shape_env.new_symbol(letter, size[dim], is_size=True)
        for dim, letter in enumerate(letters)
        if letter.isalpha() and size[dim] > 1
    }
    return mode.from_real(real.requires_grad_(real.is_floating_point()), symbolic)


@functools.cache
def trace(name, seed):
    rng, mode = random.Random(f"{name} {seed}"), FakeMode()
    shapes, program = PROGRAMS[name]
    sizes = {letter: rng.choice([1, 2, 3, 5, 7, 8, 11] if seed else [7, 9]) for letter in "abcde"}
    inputs = [_random_input(rng, mode, shape, sizes) for shape in shapes.split()]
    mode.observer = log = Log(mode)
    outputs = operators.tensors_in(mode.run(program, inputs)[0])
    with mode, torch.no_grad():
        edges = {autograd_graph.edge_of(x): torch.ones_like(x) for x in outputs if x.grad_fn}
        nodes = autograd_graph.discover(outputs, ())
        autograd_graph.propagate(autograd_graph.in_backward_order(nodes), edges)
    return mode.shape_env, log.calls


def _evaluate(expr, sizes):
    return expr.evaluate(sizes.__getitem__, lambda function, *operands: function(*operands))


def _at(sizes, values):
    def number(value):
        return _evaluate(expression_of(value), sizes) if hasattr(value, "node") else value

    return operators.map_values(
        lambda x: x.map(number) if isinstance(x, Metadata) else number(x), values
    )


def _describe(x, is_view):
    if x is None or not x.numel:
        return x and (x.size, x.dtype)
    strides = [step for length, step in zip(x.size, x.stride) if length > 1]
    return x.size, x.dtype, strides, x.offset if is_view else None


@pytest.mark.parametrize("name", PROGRAMS)
def test_rules_agree_with_the_real_ops(name):
    other_sizes_checked = 0
    for seed in range(4):
        env, calls = trace(name, seed)
        rng = random.Random(seed)
        candidates = [{symbol: rng.randint(2, 13) for symbol in env.symbols} for _ in range(40)]
        passing = [sizes for sizes in candidates if all(_evaluate(g, sizes) for g in env.guards)]
        other_sizes_checked += len(passing)
        for sizes in [{name: symbol.hint for name, symbol in env.symbols.items()}, *passing[:2]]:
            for op, args, kwargs, expected in calls:
                actual = probe(op, *_at(sizes, (args, kwargs))).results
                described = [
                    [_describe(x, operators.is_view(op)) for x in operators.values_in(results)]
                    for results in (_at(sizes, expected), actual)
                ]
                assert described[0] == described[1], (op, sizes, args)
    assert other_sizes_checked


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_size_is_fixed(name):
    assert not trace(name, 0)[0].fixed


def test_the_programs_use_every_rule():
    ops = {op for name in PROGRAMS for seed in range(4) for op, *_ in trace(name, seed)[1]}
    rules = [*VIEW_RULES.items(), *((op, rule.sizes) for op, rule in SIZE_RULES.items())]
    ops |= set(map(operators.functional_twin, ops))
    used = {rule.__code__ for op, rule in rules if op in ops}
    assert not {rule.__name__ for _, rule in rules if rule.__code__ not in used}


def test_rules_take_arguments_that_their_ops_have():
    trace("layer_norm", 0)  # This loads the plug-in's rules.
    for takes in {rule.takes for rule in SIZE_RULES.values()}:
        ops = [op for op, rule in SIZE_RULES.items() if rule.takes == takes]
        assert set(takes.split()) <= {name for op in ops for name in operators.bind(op, (), {})}


@pytest.mark.parametrize(
    "program",
    [
        lambda x, y: x + y,
        lambda x, y: x @ y,
        lambda x, y: torch.cat([x, y]),
        lambda x, y: x.view(7, -1),
        lambda x, y: x.t().view(-1),
        lambda x, y: x[5],
        lambda x, y: x.sum(2),
        lambda x, y: x.expand(5, 6),
        lambda x, y: x[:1].clone().add_(x),
        lambda x, y: x.int().add_(x),
        lambda x, y: (x > 0) - (x > 0),
        lambda x, y: x.double() @ y.new_ones(4, 2),
        lambda x, y: F.layer_norm(x, (4,), y[0]),
        lambda x, y: F.conv1d(x[None], y[None]),
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_what_eager_rejects_is_rejected(program, symbolic):
    mode, reals = FakeMode(), (torch.ones(3, 4), torch.ones(3, 5))
    fakes = [
        mode.from_real(
            x, {1: mode.shape_env.new_symbol(name, x.size(1), True)} if symbolic else None
        )
        for name, x in zip("ab", reals)
    ]
    with pytest.raises(Exception) as eager:
        program(*reals)
    with pytest.raises(eager.type):
        mode.run(program, fakes)
