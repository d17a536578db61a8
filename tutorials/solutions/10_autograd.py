"""Solutions for chapter 10. Try the exercises first."""

import networkx
import torch
from torch.utils.checkpoint import checkpoint


class ShiftedRelu(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x + 1 > 0)
        return 2 * torch.relu(x + 1)

    @staticmethod
    def backward(context, gradient):
        (is_positive,) = context.saved_tensors
        return 2 * gradient * is_positive


def cheapest_cut(made_from, size, needed):
    graph = networkx.DiGraph()
    for name, operands in made_from.items():
        graph.add_edge((name, "in"), (name, "out"), capacity=size[name])  # To cut this is to save.
        origins = ["costly"] if operands is None else [(each, "out") for each in operands]
        graph.add_edges_from((origin, (name, "in")) for origin in origins)
    graph.add_edges_from(((name, "out"), "backward") for name in needed)
    _, (before, after) = networkx.minimum_cut(graph, "costly", "backward")
    return {name for name in made_from if (name, "in") in before and (name, "out") in after}


def layers(x, weights):
    for weight in weights:
        x = torch.tanh(x @ weight)
    return x


def deep(x, weights):
    for start in range(0, len(weights), 4):  # n / k + k is least where k is the square root of n.
        x = checkpoint(layers, x, weights[start : start + 4], use_reentrant=False)
    return x
