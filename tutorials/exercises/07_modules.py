"""Exercises for chapter 7. Check them with `python tutorials/check.py 7`."""

import torch
from torch import nn


def lift(graph_module):
    """Return a graph module that takes what this one holds, and the names of those tensors.

    In `graph_module.graph.nodes`, a parameter is a node whose `op` is "get_attr" and whose `target`
    is its name. The new graph takes the parameters first, in the order of the names, and then the
    old inputs. `torch.fx.Graph` has `placeholder(name)` and `node_copy(node, map_argument)`. A
    placeholder's name must be an identifier, as `node.name` is and "0.weight" is not.
    """
    raise NotImplementedError


class Layer(nn.Module):
    """Layers with different numbers should share one graph, and give the results that they do now.

    To see why they do not, run `MINIDYNAMO_LOGS=recompiles python tutorials/check.py 7`.
    """

    def __init__(self, number):
        super().__init__()
        self.name = f"layer{number}"
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        depth = int(self.name.removeprefix("layer")) + 1
        return x + self.linear(x) / depth
