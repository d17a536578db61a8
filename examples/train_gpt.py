"""Train a small GPT twice, in eager and compiled, and compare the two loss curves.

    python examples/train_gpt.py [--steps 200] [--backend numpy]

It learns to continue Python source, one byte at a time, from a module of the standard library.
Both runs see the same batches and the same dropout masks, so only rounding tells them apart.
"""

import argparse
import copy
import inspect
import time
from collections.abc import Callable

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


def step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> float:
    """Compiled, this is three graphs: forward, backward and update."""
    loss = model(batch[:, :-1], batch[:, 1:])
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def train(
    take_step: Callable[..., float], model: nn.Module, steps: int
) -> tuple[list[float], float]:
    """The loss at each step, and the seconds that a typical step took."""
    text = torch.tensor(list(inspect.getsource(argparse).encode()))
    windows = text.unfold(0, CONTEXT + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, eta_min=1e-3)
    losses, times = [], []
    torch.manual_seed(1)
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        start = time.perf_counter()
        losses.append(take_step(model, optimizer, batch))
        times.append(time.perf_counter() - start)
        scheduler.step()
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
    compiled_step = minidynamo.compile(step, backend=options.backend)
    eager, eager_time = train(step, copy.deepcopy(model), options.steps)
    compiled, compiled_time = train(compiled_step, model, options.steps)

    print("step   eager  compiled")
    for at in sorted({*range(0, options.steps, 20), options.steps - 1}):
        print(f"{at:4}  {eager[at]:.4f}    {compiled[at]:.4f}")
    gap = max(abs(a - b) for a, b in zip(eager, compiled, strict=True))
    print(f"largest difference: {gap:.1e}")
    print(f"one step: {eager_time * 1e3:.1f} ms in eager, {compiled_time * 1e3:.1f} ms compiled")
    print(minidynamo.stats())
    if not gap < 1e-2:
        raise SystemExit("the loss curves differ by more than rounding explains")


if __name__ == "__main__":
    main()
