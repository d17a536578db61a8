"""Follow two programs through minidynamo, check them against eager, and time them.

Run it with `make demo`. The diagrams and reports go into out/.
"""

import math
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

import minidynamo


def scale(a, b):
    x = a / (torch.abs(a) + 1)
    if b.sum() < 0:
        b = b * -1
    return x * b


class Block(nn.Module):
    """One layer of GPT-2, with its activation written out as the original has it."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def attention(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.project(y.transpose(1, 2).flatten(2))

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        h = self.up(self.norm2(x))
        h = 0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
        return x + self.down(h)


def announce(text):
    print(f"\n{'#' * 80}\n# {text}\n{'#' * 80}\n")


def show(name, explanation):
    print(explanation)
    largest = max(explanation.kernels, key=lambda kernel: len(kernel.ops))
    print(f"\nThe kernel that fuses the most ops, as it runs:\n\n{largest.source}")
    for stage in ("bytecode", "frames", "rewritten", "graph", "guards", "aten", "fusion", "loops"):
        print("Saved", explanation.diagram(stage).save(f"out/{name}_{stage}.svg"))
    explanation.save(f"out/{name}.html")
    print(f"Saved out/{name}.html")


def race(name, eager, *inputs):
    """Check the compiled result, then time both in turns, so that noise hits them alike."""
    compiled = minidynamo.compile(eager)
    torch.testing.assert_close(compiled(*inputs), eager(*inputs), rtol=1e-4, atol=1e-4)
    seconds = {eager: [], compiled: []}
    for _ in range(7):
        for function, samples in seconds.items():
            start = time.perf_counter()
            function(*inputs)
            samples.append(time.perf_counter() - start)
    before, after = map(statistics.median, seconds.values())
    print(
        f"{name}: same as eager. {before * 1e3:.1f} ms eager, {after * 1e3:.1f} ms compiled: "
        f"a speed-up of {before / after:.2f}"
    )


def main():
    torch.manual_seed(0)
    a, b = torch.randn(2**23), torch.rand(2**23)
    block, tokens = Block(width=128, heads=4).eval(), torch.randn(128, 128, 128)

    announce("A branch on a tensor's data, called once for each side")
    show("branch", minidynamo.explain(scale)(a, b).again(a, -b))

    announce("A GPT-2 block")
    show("block", minidynamo.explain(block)(tokens))

    announce(f"Against eager, on {torch.get_num_threads()} threads, without gradients")
    race(f"the branch, {len(a):,} elements", scale, a, -b)
    race("the block, 128 x 128 tokens of width 128", block, tokens)


if __name__ == "__main__":
    with torch.no_grad():
        main()
