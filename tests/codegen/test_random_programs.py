"""Random programs of views, pieces, reductions and writes, which is where fusion can go wrong."""

import random

import pytest
import torch
import torch.nn.functional as F

from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.support import tile_programs

SHAPES = [(24,), (4, 6), (6, 4), (2, 12), (2, 3, 4), (4, 3, 2), (2, 2, 6)]


def fits(y, x):
    sizes = zip(reversed(y.shape), reversed(x.shape))
    return y.dim() <= x.dim() and all(theirs in (1, ours) for theirs, ours in sizes)


def step(rng, values, inputs):
    x = rng.choice(values[-4:] if rng.random() < 0.7 else values)
    x = x if x.dim() else x.unsqueeze(0)
    y = rng.choice([each for each in values if fits(each, x)])
    dim, other = rng.randrange(x.dim()), rng.randrange(x.dim())
    start = rng.randrange(x.size(dim))
    part = x.narrow(dim, start, rng.randint(1, x.size(dim) - start))
    target = rng.choice(inputs)
    source = rng.choice([each for each in values if fits(each, target)])
    return rng.choice(
        [
            *[lambda: x + y, lambda: x * y.sin(), lambda: x.cos(), lambda: x * 0.5 - 1] * 2,
            lambda: torch.where(x > y + 0.123, x, y),
            lambda: x.transpose(dim, other),
            lambda: x.reshape(rng.choice(SHAPES) if x.numel() == 24 else -1),
            lambda: part,
            lambda: x[..., ::2],
            lambda: x.select(dim, start),
            lambda: x.flip(dim),
            lambda: x.clone(),
            lambda: torch.cat([x, part * 2], dim),
            lambda: torch.stack([x, -x], dim) if x.dim() < 4 else x,
            lambda: F.pad(x, (1, 2)),
            lambda: x.sum(dim, keepdim=rng.random() < 0.7),
            lambda: x.amax(list({dim, other}), keepdim=True),
            lambda: x.softmax(dim),
            lambda: x.cumsum(dim),
            lambda: (values[0] * 3).view(-1)[start:].cumsum(0),
            lambda: (values[0] * 3).view(4, 6) + 1,
            lambda: target.mul_(0.5).add_(source.clone()),
            lambda: target.copy_(source.clone()),
            lambda: target[-1:].sub_(1),
        ]
    )()


def program(seed):
    def function(*inputs):
        rng, values = random.Random(seed), list(inputs)
        for _ in range(rng.randint(3, 16)):
            values.append(step(rng, values, inputs))
        return [values[-1] * 2, *rng.sample(values, 2)]

    rng = random.Random(seed)
    shapes = [rng.choice(SHAPES)] * 2 + [rng.choice(SHAPES)]
    return function, [torch.randn(shape, dtype=torch.float64) for shape in shapes]


@pytest.fixture(params=["whole", "split"])
def as_if_large(request, monkeypatch):
    """Tiny tensors take the paths of large ones: many tiles, and perhaps split reductions."""
    for name, value in {"TILE_BYTES": 0, "LEAST_TILE": 10, "GRAIN": 1}.items():
        monkeypatch.setattr(tile_programs, name, value)
    if request.param == "split":
        monkeypatch.setattr(Kernel, "is_split", property(lambda kernel: bool(kernel.reduced)))


@pytest.mark.parametrize("target, count", [("numpy", 30), ("c", 4)])
def test_random_programs(checker, as_if_large, target, count):
    for seed in range(count):
        function, inputs = program(seed)
        checker(target)(function, *inputs, unfused=None)


def test_random_programs_that_are_left_to_aten(checker):
    for seed in range(40):
        function, inputs = program(seed)
        checker("auto")(function, *inputs, kernels=0, unfused=None)
