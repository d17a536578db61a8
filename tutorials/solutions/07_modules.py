"""Solutions for chapter 7. Try the exercises first."""

import torch
from torch import nn


def lift(graph_module):
    old, new = graph_module.graph, torch.fx.Graph()
    held = [node for node in old.nodes if node.op == "get_attr"]
    copies = {node: new.placeholder(node.name) for node in held}
    for node in old.nodes:
        if node not in copies:
            copies[node] = new.node_copy(node, copies.get)
    return torch.fx.GraphModule({}, new), [node.target for node in held]


class Layer(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.name = f"layer{number}"
        self.linear = nn.Linear(4, 4)
        # A string or a number is guarded by value. A tensor is an input of the graph.
        self.register_buffer("depth", torch.tensor(number + 1.0), persistent=False)

    def forward(self, x):
        return x + self.linear(x) / self.depth
