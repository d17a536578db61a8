"""Lab 3: the service that got slower.

This model sums up a sequence of any length. It was compiled to make it faster, and now most of
the first requests wait for the compiler, and the later ones gain nothing.

    python tutorials/labs/lab3_slow_service.py    # shows the symptom
    python tutorials/check.py --lab 3

Change the model and `serve` so that there is no graph break, and at most three graphs serve all the
requests. The results, the gradients and `float(model.largest_norm)` must stay as they are. Start
from `MINIDYNAMO_LOGS=graph_breaks,recompiles`, mend one cause at a time, and write down each.
"""

import torch
from torch import nn

import minidynamo


class Summary(nn.Module):
    def __init__(self, width, limit):
        super().__init__()
        self.linear, self.limit = nn.Linear(width, width), limit
        self.largest_norm = 0.0

    def forward(self, tokens, request):
        hidden = torch.tanh(self.linear(tokens))
        summary = torch.zeros(hidden.shape[1])
        for row in hidden:
            summary = 0.9 * summary + row
        norm = summary.norm()
        self.largest_norm = max(self.largest_norm, norm.item())
        if norm > self.limit:
            summary = summary * (self.limit / norm)
        return summary * (0.5 if request.startswith("trial-") else 1.0)


def serve(compile, model, requests):
    """The result of each request, which is a name and a matrix with a row for each token."""
    compiled = compile(model)
    return [compiled(tokens, name) for name, tokens in requests]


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
