"""Draw the pictures of the README and of docs/views.md. `make pictures` runs this."""

from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import minidynamo


def log(x):
    print("mean:", x.mean())


def scale(a, b):
    x = a / (torch.abs(a) + 1)
    log(x)
    if b.sum() < 0:
        b = b * -1
    return x * b


def loss(x, weight, y):
    hidden = torch.tanh(x @ weight)
    return ((hidden - y) ** 2).mean()


def save(diagram, name):
    diagram.attr(dpi="96")
    print("Saved", diagram.save(Path(__file__).with_name(f"{name}.png")))


a, b = torch.randn(10), torch.ones(10)
compiled = minidynamo.compile(scale)
with minidynamo.watch() as calls:
    for _ in range(3):
        compiled(a, b)
save(calls.diagram("frames"), "frames")

inputs = torch.randn(64, 32), torch.randn(32, 16, requires_grad=True), torch.randn(64, 16)
save(minidynamo.explain(loss, backend="numpy")(*inputs).diagram("fusion"), "fusion")

model = GPT2LMHeadModel(GPT2Config(n_layer=12, n_embd=64, n_head=4, use_cache=False)).eval()
with torch.no_grad():
    explanation = minidynamo.explain(model, backend="eager")(torch.randint(50257, (2, 16)))
save(explanation.diagram("graph"), "graph")
