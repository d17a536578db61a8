"""Train a small GPT twice, in eager and compiled, and compare the two loss curves.

    python examples/train_gpt.py [--steps 200] [--backend numpy]

It learns to continue Python source, one byte at a time, from a module of the standard library.
Both runs see the same batches and the same dropout masks, so only rounding tells them apart.
"""

import argparse
import copy
import inspect
import time

import torch
import torch.nn.functional as F
from torch import nn

import minidynamo

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 64, 4, 2, 64, 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query_key_value, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.query_key_value(self.attention_norm(x)).chunk(3, dim=-1)
        query, key, value = (each.unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in parts)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        hidden = self.up(self.mlp_norm(x))
        hidden = 0.5 * hidden * (1 + torch.tanh(0.79788456 * (hidden + 0.044715 * hidden**3)))
        return x + self.dropout(self.down(hidden))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.size(1)))
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(model: nn.Module, steps: int) -> tuple[list[float], float]:
    """The loss at each step, and the seconds that a typical step took."""
    text = torch.tensor(list(inspect.getsource(argparse).encode()))
    windows = text.unfold(0, CONTEXT + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses, times = [], []
    torch.manual_seed(1)
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        start = time.perf_counter()
        loss = model(batch[:, :-1], batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
        losses.append(loss.item())
    return losses, sorted(times)[steps // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--backend", default="numpy", choices=minidynamo.list_backends())
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    torch.manual_seed(0)
    model = GPT()
    compiled_model = minidynamo.compile(
        copy.deepcopy(model), backend=options.backend, fullgraph=True
    )
    eager, eager_time = train(model, options.steps)
    compiled, compiled_time = train(compiled_model, options.steps)

    print("step   eager  compiled")
    for step in sorted({*range(0, options.steps, 20), options.steps - 1}):
        print(f"{step:4}  {eager[step]:.4f}    {compiled[step]:.4f}")
    gap = max(abs(a - b) for a, b in zip(eager, compiled, strict=True))
    print(f"largest difference: {gap:.1e}")
    print(f"one step: {eager_time * 1e3:.1f} ms in eager, {compiled_time * 1e3:.1f} ms compiled")
    print(minidynamo.stats())
    if not gap < 1e-2:
        raise SystemExit("the loss curves differ by more than rounding explains")


if __name__ == "__main__":
    main()
