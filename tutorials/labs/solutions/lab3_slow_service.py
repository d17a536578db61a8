"""A solution to lab 3. Try the lab first.

There were four causes. The loop fixes the length, so each length compiles again. So does each
request's name, since a string is guarded by value. `largest_norm` is a constant until it changes,
which is one more recompile. And the `if` needs the tensor's data, which is a graph break.
"""

import torch
from torch import nn

import minidynamo


class Summary(nn.Module):
    def __init__(self, width, limit):
        super().__init__()
        self.linear, self.limit = nn.Linear(width, width), limit
        self.register_buffer("largest_norm", torch.zeros(()), persistent=False)

    def forward(self, tokens, scale):
        hidden = torch.tanh(self.linear(tokens))
        ages = torch.arange(hidden.shape[0]).flip(0)
        summary = 0.9**ages @ hidden
        norm = summary.norm()
        self.largest_norm = torch.maximum(self.largest_norm, norm.detach())
        return summary * (self.limit / norm.clamp(min=self.limit)) * scale


def serve(compile, model, requests):
    """The result of each request, which is a name and a matrix with a row for each token."""
    compiled = compile(model)
    return [
        compiled(tokens, 0.5 if name.startswith("trial-") else 1.0) for name, tokens in requests
    ]


def main():
    torch.manual_seed(0)
    names = [f"{'trial' if number % 3 else 'paid'}-{number}" for number in range(12)]
    requests = [(name, torch.randn(length, 8)) for length, name in enumerate(names, 2)]
    serve(minidynamo.compile, Summary(8, limit=3.0), requests)
    stats = minidynamo.stats()
    remark = "  <- TOO MANY" if stats.graphs > 3 or stats.graph_breaks else ""
    print(f"12 requests: {stats.graphs} graphs, and {stats.graph_breaks} graph breaks{remark}")


if __name__ == "__main__":
    main()
