"""Draw graph.png, the picture of the README and of docs/views.md. `make pictures` runs this."""

from pathlib import Path

import torch

import minidynamo


def scale(a, b):
    x = a / (torch.abs(a) + 1)
    if b.sum() < 0:
        b = b * -1
    return x * b


a, b = torch.randn(10), torch.ones(10)
diagram = minidynamo.explain(scale)(a, b).again(a, -b).diagram("graph")
diagram.attr(dpi="84")
print("Saved", diagram.save(Path(__file__).with_name("graph.png")))
