"""Replace hand-written attention with `scaled_dot_product_attention`, also in the backward pass.

The model is left as it is. A pass at the level "forward" runs before autograd, which then
differentiates the fused op, and so never saves the [length, length] weights of each head.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

import minidynamo
from minidynamo import extend

BATCH, LENGTH, WIDTH, HEADS, LAYERS = 4, 256, 64, 8, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        up, down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), up, nn.GELU(), down)
        self.register_buffer("earlier", torch.ones(LENGTH, LENGTH).tril())

    def forward(self, x):
        parts = self.project(self.norm(x)).chunk(3, dim=-1)
        q, k, v = (each.unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in parts)
        scores = torch.matmul(q, k.transpose(2, 3)) / math.sqrt(q.size(-1))
        weights = F.softmax(scores.masked_fill(self.earlier == 0, -math.inf), dim=3)
        x = x + self.mix(torch.matmul(weights, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def attention(q, k, v, mask, scale):
    return (q @ k.mT * scale).masked_fill(mask == 0, -math.inf).softmax(-1) @ v


def fused(q, k, v, mask, scale):
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask != 0, scale=scale)


def gradient_of(model, result):
    gradients = torch.autograd.grad(result.square().mean(), [*model.parameters()])
    return torch.cat([each.flatten() for each in gradients])


def main():
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(LAYERS)))
    x = torch.randn(BATCH, LENGTH, WIDTH)
    exact = gradient_of(model, model(x))
    examples = [*torch.randn(3, 2, 2, 4, 8), torch.ones(4, 4), 0.3]  # Any sizes will do.

    rows = []
    for level in (None, "aten", "forward"):
        fuse = extend.replace_pattern(attention, fused, examples)
        story = minidynamo.explain(model, fullgraph=True, passes={level: fuse} if level else {})(x)
        error = (gradient_of(model, story.result) - exact).norm() / exact.norm()
        rows.append(
            f"{level or 'no pass':<10}{fuse.matches:>9}{story.saved_bytes:>14,}{error:>17.1e}"
        )
        if level:
            print(f"At the level {level!r}: {fuse}\n")

    print(f"{'level':<10}{'replaced':>9}{'saved bytes':>14}{'gradient error':>17}", *rows, sep="\n")


if __name__ == "__main__":
    main()
