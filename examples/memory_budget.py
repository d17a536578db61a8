"""Memory against time: one training step of a small transformer, under five memory budgets.

    python examples/memory_budget.py [plot.png]     # The plot needs matplotlib.

The less a forward pass may save, the more the backward pass computes again: first what is cheap for
its size, such as norms and activations, and at last the matrix products.
"""

import sys
import timeit

import torch
import torch.nn.functional as F
from torch import nn

import minidynamo

BATCH, LENGTH, WIDTH, HEADS, LAYERS = 8, 128, 128, 4, 4
SHARES = (1, 0.75, 0.5, 0.25, 0.1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        up, down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), up, nn.GELU(), down)

    def forward(self, x):
        parts = self.project(self.norm(x)).chunk(3, dim=-1)
        q, k, v = (each.unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def gradients_of(function, model, x):
    return torch.autograd.grad(function(x).square().mean(), [*model.parameters()])


def measure(model, x, budget):
    """The bytes that are saved, the peak, and the milliseconds of both passes."""
    with minidynamo.config.patch(memory_budget=budget):
        story = minidynamo.explain(model, fullgraph=True)(x)
        ours = gradients_of(story.compiled, model, x)
        times = timeit.repeat(lambda: gradients_of(story.compiled, model, x), number=1, repeat=5)
        peak = story.profile(x).peak_bytes
    torch.testing.assert_close(ours, gradients_of(model, model, x))
    return story.saved_bytes, peak, 1000 * min(times)


def plot(points, path):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(5, 3.2), layout="constrained").subplots()
    saved, peaks, times = zip(*points, strict=True)
    axes.plot([each / 1e6 for each in saved], times, "o-", label="saved for the backward pass")
    axes.plot([each / 1e6 for each in peaks], times, "s--", label="peak")
    axes.set(xlabel="MB", ylabel="forward and backward, ms", xlim=0, ylim=(0, 1.1 * max(times)))
    axes.legend()
    axes.figure.savefig(path)


def main():
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(LAYERS)))
    x = torch.randn(BATCH, LENGTH, WIDTH)
    usual = minidynamo.explain(model, fullgraph=True)(x).saved_bytes
    budgets = [int(share * usual) for share in SHARES]
    points = [measure(model, x, budget) for budget in budgets]

    print(f"{'share':>6}{'budget':>13}{'saved bytes':>13}{'peak bytes':>13}{'ms':>8}")
    for share, budget, (saved, peak, time) in zip(SHARES, budgets, points, strict=True):
        print(f"{share:>6.0%}{budget:>13,}{saved:>13,}{peak:>13,}{time:>8.1f}")
    if sys.argv[1:]:
        plot(points, sys.argv[1])


if __name__ == "__main__":
    main()
