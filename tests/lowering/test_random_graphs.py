"""Random programs with many results, differentiated in random ways, against eager autograd."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import minidynamo
from minidynamo import events
from minidynamo.events.lowering import GraphLowered, GraphNotLowered
from minidynamo.lowering import backward

STEPS = [
    lambda a, b: a * b,
    lambda a, b: a + b,
    lambda a, b: (a @ b).tanh(),
    lambda a, b: a.t(),
    lambda a, b: a[:1].expand(4, 4),
    lambda a, b: a.sin() * b.detach(),
    lambda a, b: F.dropout(a),
    lambda a, b: F.layer_norm(a, (4,), b[0]),
    lambda a, b: (a - b).relu_(),
    lambda a, b: torch.cat([a.chunk(2)[1], b[:2]]),
    lambda a, b: (a[None] @ b)[0].softmax(0),
    lambda a, b: checkpoint(lambda: F.dropout(a @ b).sigmoid() + a, use_reentrant=False),
    lambda a, b: checkpoint(lambda x: x.exp().mean(0).expand(4, 4), a.cos(), use_reentrant=False),
]


def make_program(rng):
    steps = [(rng.choice(STEPS), rng.randrange(n), rng.randrange(n)) for n in range(3, 15)]
    returned = rng.sample(range(3, 15), rng.randint(1, 5))

    def program(*inputs):
        values = list(inputs)
        for step, first, second in steps:
            values.append(step(values[first], values[second]))
        return [values[place] for place in returned]

    return program


def differentiate(program, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    leaves = [torch.randn(4, 4, dtype=torch.double, requires_grad=True) for _ in range(3)]
    outputs = program(leaves[0], leaves[1].t(), leaves[2] * 1)
    observed = [outputs]
    for _ in range(3):
        chosen = rng.sample(outputs, rng.randint(1, len(outputs)))
        weights = [torch.randn(4, 4, dtype=torch.double) for _ in chosen]
        by = rng.sample(leaves + outputs, 3)
        observed.append(
            torch.autograd.grad(chosen, by, weights, retain_graph=True, allow_unused=True)
        )
    first = torch.autograd.grad(chosen, leaves, weights, create_graph=True, allow_unused=True)
    sum((each.square().sum() for each in first if each is not None), outputs[0].sum()).backward()
    return observed, first, [each.grad for each in leaves]


@pytest.mark.parametrize("seed", range(24))
def test_same_gradients(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(backward, "_LEAST_BYTES", 1)  # Cut wherever a cut is allowed.
    program = make_program(random.Random(seed))
    backend, dynamic = ("numpy" if seed % 3 == 0 else "aten"), seed % 4 == 0
    with events.recording() as record:
        compiled = minidynamo.compile(program, backend=backend, fullgraph=True, dynamic=dynamic)
        torch.testing.assert_close(differentiate(compiled, seed), differentiate(program, seed))
    assert not any(isinstance(each, GraphNotLowered) for each in record)
    assert any(isinstance(each, GraphLowered) for each in record)
