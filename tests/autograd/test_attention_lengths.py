"""A GPU's attention ops return ints among their tensors. Here they are given CPU kernels."""

import pytest
import torch
from harness import assert_same

import minidynamo


@minidynamo.allow_in_graph
def attention(query, key, value):
    return torch._scaled_dot_product_flash_attention(query, key, value)[0]


def forward(query, key, value, *options, **more):
    counts = torch.zeros(1, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    rest = torch.zeros(2), torch.zeros(()), torch.zeros(0)
    return query * key * value, query.sum(-1), *counts, query.size(2), key.size(2), *rest


def backward(gradient, query, key, value, out, sums, starts, key_starts, length, *rest, **more):
    return gradient * length, gradient * key, gradient * value


@pytest.mark.parametrize("backend", ["aten", "numpy"])
def test_the_lengths_reach_the_backward_op(backend):
    def attend(x):
        return attention(x.sin(), x + 1, x).tanh().sum()

    def step(function):
        x = torch.arange(24.0).reshape(1, 2, 3, 4).div(50).requires_grad_()
        loss = function(x)
        return loss, torch.autograd.grad(loss, x)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_flash_attention", forward, "CPU")
        library.impl("_scaled_dot_product_flash_attention_backward", backward, "CPU")
        assert_same(step(minidynamo.compile(attend, backend=backend)), step(attend))
    assert minidynamo.stats().graph_breaks == 0
    assert minidynamo.stats().kernels or backend == "aten"
