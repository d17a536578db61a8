"""Time training steps against eager and torch.compile, and print the tables of docs/training.md.

    python benchmarks/training.py [--device cuda] [--only TEXT] [--no-peer]

A step is one forward and one backward pass, without the optimizer. All rivals run in this one
process, in turns, and each is first checked against eager's loss and gradients. Peak memory is
the most that torch's allocator holds during a step, beyond the parameters and the batch.
"""

import argparse
import functools
import itertools
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from harness import (
    assert_close,
    describe_machine,
    geometric_mean,
    interleave,
    print_header,
    print_row,
)
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import minidynamo
from minidynamo.codegen import check_available

WIDTH, HEADS, VOCABULARY = 256, 4, 1024


def gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * x**3)))


def split_heads(x: Tensor) -> list[Tensor]:
    return [part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in x.chunk(3, dim=-1)]


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    return attended.transpose(1, 2).flatten(2)


class GPTBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.heads, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.mix(attend(*split_heads(self.heads(self.first_norm(x))))))
        return x + self.dropout(self.down(gelu(self.up(self.second_norm(x)))))


class LlamaBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        linear = functools.partial(nn.Linear, bias=False)
        self.first_gain, self.second_gain = (nn.Parameter(torch.ones(WIDTH)) for _ in range(2))
        self.heads, self.mix = linear(WIDTH, 3 * WIDTH), linear(WIDTH, WIDTH)
        self.gate, self.up = linear(WIDTH, 3 * WIDTH), linear(WIDTH, 3 * WIDTH)
        self.down = linear(3 * WIDTH, WIDTH)

    @staticmethod
    def normalise(x: Tensor, gain: Tensor) -> Tensor:
        return gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    @staticmethod
    def rotate(x: Tensor) -> Tensor:
        length, half = x.size(2), x.size(3) // 2
        rates = 1e-4 ** (torch.arange(half, device=x.device) / half)
        angles = torch.outer(torch.arange(length, device=x.device), rates).repeat(1, 2)
        return x * angles.cos() + torch.cat((-x[..., half:], x[..., :half]), -1) * angles.sin()

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = split_heads(self.heads(self.normalise(x, self.first_gain)))
        x = x + self.mix(attend(self.rotate(query), self.rotate(key), value))
        hidden = self.normalise(x, self.second_gain)
        return x + self.down(F.silu(self.gate(hidden)) * self.up(hidden))


class LanguageModel(nn.Module):
    def __init__(self, block: Callable[[], nn.Module], checkpointed: bool = False) -> None:
        super().__init__()
        self.checkpointed = checkpointed
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(block() for _ in range(4))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(128, 128) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + gelu(layer(x))
        return x.square().mean()


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def layer(channels: int) -> nn.Module:
            return nn.Sequential(
                nn.Conv2d(channels, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32)
            )

        self.stem = layer(3)
        self.blocks = nn.ModuleList(
            nn.Sequential(layer(32), nn.ReLU(inplace=True), layer(32)) for _ in range(3)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x).relu()
        for block in self.blocks:
            x = (x + block(x)).relu()
        return x.mean((2, 3)).square().mean()


def tokens() -> Tensor:
    return torch.randint(VOCABULARY, (4, 257))


MODELS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    "MLP": lambda: (MLP(), torch.randn(8192, 128)),
    "GPT": lambda: (LanguageModel(GPTBlock), tokens()),
    "GPT, checkpointed": lambda: (LanguageModel(GPTBlock, checkpointed=True), tokens()),
    "Llama": lambda: (LanguageModel(LlamaBlock), tokens()),
    "ResNet": lambda: (ResNet(), torch.randn(32, 3, 32, 32)),
}


def step(function: Callable[[Tensor], Tensor], model: nn.Module, batch: Tensor) -> Any:
    torch.manual_seed(0)
    loss = function(batch)
    loss.backward()
    gradients = [each.grad for each in model.parameters()]
    model.zero_grad()
    return loss.detach(), gradients


def peak_bytes(function: Callable[[], object], device: str) -> int:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    changes = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    changes.sort(key=lambda each: each.start_ns())
    return max(itertools.accumulate(each.nbytes() for each in changes))


def choose_rivals(options: argparse.Namespace) -> dict[str, Callable[[Any], Any]]:
    compile = functools.partial(minidynamo.compile, fullgraph=True, dynamic=False)
    rivals: dict[str, Callable[[Any], Any]] = {"eager": lambda model: model, "default": compile}
    if options.device == "cpu":
        try:
            check_available("c")
        except minidynamo.BackendUnavailableError as error:
            print(f"Without C or Inductor: {error}")
            return rivals
        rivals["C"] = functools.partial(compile, backend="c")
    if options.peer:
        rivals["Inductor"] = functools.partial(torch.compile, dynamic=False)
    return rivals


def run(options: argparse.Namespace) -> None:
    rivals, device = choose_rivals(options), options.device
    compiled = [name for name in rivals if name != "eager"]
    print(f"{describe_machine(device)}. In float32.")
    print_header(["speed over eager", "eager, ms", *compiled])
    speeds, peaks = [], {}
    for title, make in MODELS.items():
        if options.only.lower() not in title.lower():
            continue
        torch.manual_seed(0)
        model, batch = (each.to(device) for each in make())
        steps = {
            name: functools.partial(step, wrap(model), model, batch)
            for name, wrap in rivals.items()
        }
        expected = steps["eager"]()
        for name in compiled:
            actual = steps[name]()
            # Inductor draws other dropout masks than eager, so it can be only roughly the same.
            has_dropout = any(isinstance(each, nn.Dropout) for each in model.modules())
            assert_close(
                name, actual, expected, 5e-2 if name == "Inductor" and has_dropout else 2e-4
            )
        times = interleave(steps, options.seconds, device)
        speeds.append([times["eager"] / times[name] for name in compiled])
        print_row([title, f"{times['eager'] * 1e3:.0f}", *(f"{each:.2f}" for each in speeds[-1])])
        peaks[title] = [peak_bytes(each, device) for each in steps.values()]
    means = map(geometric_mean, zip(*speeds, strict=True))
    print_row(["**geometric mean**", "", *(f"**{mean:.2f}**" for mean in means)])

    print_header(["peak memory, MiB", *rivals])
    for title, row in peaks.items():
        print_row([title, *(f"{each / 2**20:.0f}" for each in row)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", default="", help="a part of the names of the models to run")
    parser.add_argument("--no-peer", dest="peer", action="store_false", help="skip torch.compile")
    parser.add_argument("--seconds", type=float, default=10.0, help="how long each race lasts")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        return
    with tempfile.TemporaryDirectory() as folder, minidynamo.config.patch(strict=True):
        os.environ.setdefault("MINIDYNAMO_CACHE_DIR", folder)
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler prints between our rows.
        run(options)


if __name__ == "__main__":
    main()
