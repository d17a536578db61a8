"""Random programs with many results, differentiated in random ways, against eager autograd."""

import os
import random

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import minidynamo
from minidynamo import events
from minidynamo.autograd import backward
from minidynamo.events.lowering import GraphLowered, GraphNotLowered


def seeded(count):
    """The same `count` examples in every run. FUZZ_TIMES multiplies it; FUZZ_SEED gives others."""
    chosen = settings(
        max_examples=count * int(os.environ.get("FUZZ_TIMES", 1)),
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    return lambda test: hypothesis.seed(int(os.environ.get("FUZZ_SEED", 0)))(chosen(test))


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


@st.composite
def graphs(draw):
    """For each step, its number and its two operands; and which values are returned."""
    kinds, count = st.integers(0, len(STEPS) - 1), 3 + draw(st.integers(1, 12))
    operands = [st.sampled_from(range(known)[::-1]) for known in range(3, count)]
    steps = [draw(st.tuples(kinds, each, each)) for each in operands]
    return steps, draw(st.lists(st.integers(3, count - 1), min_size=1, max_size=5, unique=True))


def make_program(numbered_steps, returned):
    steps = [(STEPS[number], first, second) for number, first, second in numbered_steps]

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


@seeded(20)
@given(
    graphs(), st.integers(0, 99), st.sampled_from(["aten", "numpy"]), st.booleans(), st.booleans()
)
def test_same_gradients(graph, seed, backend, dynamic, cuts_everywhere):
    minidynamo.reset()
    program = make_program(*graph)
    compiled = minidynamo.compile(program, backend=backend, fullgraph=True, dynamic=dynamic)
    with events.recording() as record, pytest.MonkeyPatch.context() as patch:
        if cuts_everywhere:
            patch.setattr(backward, "_LEAST_BYTES", 1)
        torch.testing.assert_close(differentiate(compiled, seed), differentiate(program, seed))
    assert not any(isinstance(each, GraphNotLowered) for each in record)
    assert any(isinstance(each, GraphLowered) for each in record)
