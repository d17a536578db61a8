"""Time a whole training step against eager and torch.compile, and measure its peak memory.

    python benchmarks/training_step.py [--device cuda] [--only TEXT] [--no-peer]

One compiled function holds the loss, `backward()`, clipping, AdamW, `zero_grad` and `loss.item()`.
All rivals run in this one process, in turns. Each trains a copy of its own, and is first checked
against eager's losses.
"""

import copy
import functools
import os
from collections.abc import Callable, Iterator, Sequence

import torch
import transformers
from harness import Row, assert_close, interleave, print_header, print_row, print_rows
from models import Figures, peak_bytes, worst
from rivals import Compiler, choose_rivals, parse_options, strictly
from torch import Tensor, nn

import minidynamo

VOCABULARY = 2048
# The update costs the same at any size of batch, so the larger batch is mostly matrix products.
BATCHES = {"2 x 64 tokens": (2, 64), "8 x 128 tokens": (8, 128)}
TARGETS = {"default": 1.35, "C": 1.6}


def llama() -> nn.Module:
    sizes = {"hidden_size": 256, "intermediate_size": 688, "vocab_size": VOCABULARY}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=3, num_attention_heads=4, use_cache=False
    )
    return transformers.LlamaForCausalLM(config)


def step(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: Tensor) -> float:
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def trainer(compile: Compiler, model: nn.Module, batches: Tensor) -> Callable[[], float]:
    model = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    function = functools.partial(compile(step), model, optimizer)
    generator = torch.Generator().manual_seed(0)
    return lambda: function(batches[torch.randint(len(batches), (), generator=generator)].clone())


def measure(
    titles: list[str], rivals: dict[str, Compiler], seconds: float, device: str
) -> tuple[Figures, Figures]:
    times: Figures = {}
    peaks: Figures = {}
    print_header(["a whole step of Llama, speed over eager", "eager, ms", *rivals])
    for title in titles:
        minidynamo.reset()
        torch.manual_seed(0)
        model = llama().to(device)
        batches = torch.randint(VOCABULARY, (64, *BATCHES[title]), device=device)
        model(batches[0], labels=batches[0])  # The first call logs a warning.
        steps = {"eager": trainer(lambda function: function, model, batches)}
        for rival, compile in rivals.items():
            with_break = functools.partial(compile, fullgraph=False)
            steps[rival] = trainer(with_break, model, batches)
        losses = {who: [function() for _ in range(4)] for who, function in steps.items()}
        for rival in rivals:
            assert_close(f"{title}, {rival}", losses[rival], losses["eager"], 1e-3)
        took = times[title] = interleave(steps, seconds, device)
        speeds = (f"{took['eager'] / took[rival]:.2f}" for rival in rivals)
        print_row([title, f"{took['eager'] * 1e3:.0f}", *speeds])
        peaks[title] = {who: peak_bytes(function, device) for who, function in steps.items()}
    print_header(["its peak memory, MiB", "eager", *rivals])
    for title, row in peaks.items():
        print_row([title, *(f"{each / 2**20:.1f}" for each in row.values())])
    return times, peaks


def step_rows(times: Figures, peaks: Figures, rivals: Sequence[str]) -> Iterator[Row]:
    title, took = next(iter(times.items()))
    for rival in (each for each in TARGETS if each in rivals):
        name = "Default backend" if rival == "default" else "C target"
        ours, eager = f"{took[rival] * 1e3:.1f} ms: {title}", f"eager: {took['eager'] * 1e3:.1f} ms"
        speed = took["eager"] / took[rival]
        yield Row(f"{name}, a whole training step", ours, eager, speed, TARGETS[rival])
    memory = worst(peaks, "default", "eager", "MiB", 2**-20)
    yield Row("Peak memory of a whole training step", *memory, 1)


def rows(words: Sequence[str] | None = ()) -> list[Row]:
    options = parse_options(__doc__, 8.0, words)
    rivals = choose_rivals(options)
    titles = [title for title in BATCHES if options.only in title]
    if not titles:
        raise SystemExit(f"no batch has {options.only!r} in its name: {', '.join(BATCHES)}")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler prints between our rows.
    transformers.logging.set_verbosity_error()
    with strictly():
        figures = measure(titles, rivals, options.seconds, options.device)
    return list(step_rows(*figures, list(rivals)))


if __name__ == "__main__":
    print_rows(rows(None))
