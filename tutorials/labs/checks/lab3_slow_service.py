"""The checks for lab 3."""

import functools
import random

import torch
from course import expect

import minidynamo


def original(model, limit, name, tokens):
    """The result of a request, and its norm."""
    rows = torch.tanh(model.linear(tokens))
    summary = functools.reduce(lambda total, row: 0.9 * total + row, rows)
    norm = summary.norm()
    clipped = summary * (limit / norm) if norm > limit else summary
    return clipped * (0.5 if name.startswith("trial-") else 1.0), norm.item()


def serve(answers, lengths, **options):
    """Compare with the original, and give the ops that were compiled."""
    ops = []

    def backend(graph_module, example_inputs):
        ops.extend(
            getattr(node.target, "__name__", node.target) for node in graph_module.graph.nodes
        )
        return graph_module.forward

    width = random.randint(4, 8)
    names = [f"{('paid', 'trial')[at % 2]}-{random.randrange(1000)}" for at in range(len(lengths))]
    requests = [(name, torch.randn(n, width)) for name, n in zip(names, lengths, strict=True)]
    for limit in (random.uniform(0.05, 0.1), random.uniform(50, 100)):  # All are clipped; none is.
        minidynamo.reset()
        model = answers.Summary(width, limit)
        compile = functools.partial(minidynamo.compile, backend=backend, **options)
        results = torch.stack(answers.serve(compile, model, requests))
        expected, norms = zip(*(original(model, limit, *each) for each in requests), strict=True)
        expect(results, torch.stack(expected), f"the results for a limit of {limit:.2f}")
        largest = torch.tensor(float(model.largest_norm))
        expect(largest, torch.tensor(max(norms)), "largest_norm")
        weight = model.linear.weight
        gradients = (
            torch.autograd.grad(x.mean(), weight)[0] for x in (results, torch.stack(expected))
        )
        expect(*gradients, "the gradient")
    assert {"linear", "tanh"} <= set(ops), "the linear layer and its tanh are no longer compiled"


def check_no_breaks(answers):
    serve(answers, [random.randint(2, 5)] * 2, fullgraph=True)


def check_few_graphs(answers):
    serve(answers, random.sample(range(2, 14), 6))
    stats = minidynamo.stats()
    found = f"{stats.graphs} graphs and {stats.graph_breaks} graph breaks for 6 requests"
    assert stats.graphs <= 3 and not stats.graph_breaks, f"there are {found}"
