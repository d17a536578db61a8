"""The checks for the exercises of chapter 7."""

import random

import torch
from course import expect
from torch import nn

import minidynamo


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(3, 3)), nn.Parameter(torch.randn(3))

    def forward(self, x):
        return (x @ self.weight + self.bias).tanh() @ self.weight


def check_lift(answers):
    layers = random.randint(2, 6)
    traced, other = (nn.Sequential(*(Affine() for _ in range(layers))) for _ in range(2))
    lifted, names = answers.lift(torch.fx.symbolic_trace(traced))
    assert all(node.op != "get_attr" for node in lifted.graph.nodes), "a get_attr node is left"
    x = torch.randn(2, 3)
    expect(lifted(*map(other.get_parameter, names), x), other(x), "the result on other weights")


def check_Layer(answers):
    x = torch.randn(2, 4)
    for number in (0, *random.sample(range(1, 50), 3)):
        layer = answers.Layer(number)
        result = minidynamo.compile(layer, backend="eager")(x)
        expect(result, x + layer.linear(x) / (number + 1), f"the result of layer {number}")
    expect(minidynamo.stats().graphs, 1, "the number of graphs for four layers")
