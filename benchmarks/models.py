"""Time whole models against eager and torch.compile, and measure their peak memory.

    python benchmarks/models.py [--device cuda] [--only TEXT] [--no-peer] [--dynamic]

A training step is one forward and one backward pass, without the optimizer. All rivals run in this
one process, in turns, and each is first checked against eager's results and gradients.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from harness import Row, assert_close, interleave, print_header, print_row, print_rows
from rivals import Compiler, choose_rivals, chosen_names, parse_options, strictly
from torch import Tensor, nn

import minidynamo

VOCABULARY, WIDTH, HEADS, LAYERS = 2048, 256, 4, 2
NOISE = 0.03
"""Two rivals that are this close count as level: the same code differs as much from itself."""

Batch = tuple[nn.Module, Tensor, Tensor]


def gpt2(width: int = WIDTH, vocabulary: int = VOCABULARY, length: int = 256) -> Batch:
    config = transformers.GPT2Config(
        vocab_size=vocabulary, n_embd=width, n_head=HEADS, n_layer=LAYERS, use_cache=False
    )
    return transformers.GPT2LMHeadModel(config), *torch.randint(vocabulary, (2, 4, length))


def bert() -> Batch:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "vocab_size": VOCABULARY}
    config = transformers.BertConfig(**sizes, num_attention_heads=HEADS, num_hidden_layers=LAYERS)
    return transformers.BertForMaskedLM(config), *torch.randint(VOCABULARY, (2, 4, 256))


def resnet() -> Batch:
    config = transformers.ResNetConfig(
        embedding_size=32, hidden_sizes=[32, 64, 128], depths=[1, 1, 1], layer_type="basic"
    )
    model = transformers.ResNetForImageClassification(config)
    return model, torch.randn(16, 3, 128, 128), torch.randint(2, (16,))


def mlp() -> Batch:
    layers = [(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.SiLU()) for _ in range(3)]
    model = nn.Sequential(*itertools.chain(*layers), nn.Linear(WIDTH, 10))
    return model, torch.randn(4096, WIDTH), torch.randint(10, (4096,))


MODELS = {"GPT-2": gpt2, "BERT": bert, "ResNet": resnet, "MLP": mlp}


def logits(model: nn.Module, x: Tensor) -> Tensor:
    output = model(x)
    return output if isinstance(output, Tensor) else output.logits


def loss(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits(model, x).flatten(0, -2), labels.flatten())


def inference(compile: Compiler, model: nn.Module, x: Tensor, labels: Tensor) -> Callable[[], Any]:
    return torch.no_grad()(functools.partial(compile(logits), model.eval(), x))


def training(compile: Compiler, model: nn.Module, x: Tensor, labels: Tensor) -> Callable[[], Any]:
    function, parameters = compile(loss), list(model.train().parameters())

    def step() -> Any:
        torch.manual_seed(0)
        value = function(model, x, labels)
        return value.detach(), torch.autograd.grad(value, parameters)

    return step


def peak_bytes(function: Callable[[], object], device: str) -> int:
    """The most that torch's allocator holds during a call, beyond what it held before."""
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


Figures = dict[str, dict[str, float]]
"""For each model and mode, a figure for eager and for each rival."""


def measure(names: list[str], rivals: dict[str, Compiler], options: Any) -> tuple[Figures, Figures]:
    times: Figures = {}
    peaks: Figures = {}
    print_header(["speed over eager", "eager, ms", *rivals])
    for name, mode in itertools.product(names, (inference, training)):
        minidynamo.reset()
        torch.manual_seed(0)
        title, batch = f"{name}, {mode.__name__}", [x.to(options.device) for x in MODELS[name]()]
        steps = {"eager": mode(lambda function: function, *batch)}
        steps |= {rival: mode(compile, *batch) for rival, compile in rivals.items()}
        expected = steps["eager"]()
        is_random = any(isinstance(x, nn.Dropout) and x.training for x in batch[0].modules())
        for rival in rivals:
            if rival == "Inductor" and is_random:  # It draws other dropout masks than eager.
                assert_close(f"{title}, {rival}", steps[rival]()[0], expected[0], 1e-2)
            else:
                assert_close(f"{title}, {rival}", steps[rival](), expected, 1e-3)
        took = times[title] = interleave(steps, options.seconds, options.device)
        speeds = (f"{took['eager'] / took[rival]:.2f}" for rival in rivals)
        print_row([title, f"{took['eager'] * 1e3:.1f}", *speeds])
        peaks[title] = {who: peak_bytes(step, options.device) for who, step in steps.items()}
    print_header(["peak memory, MiB", "eager", *rivals])
    for title, row in peaks.items():
        print_row([title, *(f"{each / 2**20:.1f}" for each in row.values())])
    return times, peaks


def worst(
    figures: Figures, ours: str, peer: str, unit: str, scale: float
) -> tuple[str, str, float]:
    title = min(figures, key=lambda title: figures[title][peer] / figures[title][ours])
    mine, theirs = figures[title][ours] * scale, figures[title][peer] * scale
    return f"{mine:.1f} {unit}: {title}", f"{peer}: {theirs:.1f} {unit}", theirs / mine


def model_rows(times: Figures, peaks: Figures, rivals: Sequence[str]) -> Iterator[Row]:
    yield Row("Default backend, its worst model", *worst(times, "default", "eager", "ms", 1e3), 1)
    if {"C", "Inductor"} <= set(rivals):
        yield Row("C target, its worst model", *worst(times, "C", "Inductor", "ms", 1e3), 1 - NOISE)
    memory = worst(peaks, "default", "eager", "MiB", 2**-20)
    yield Row("Peak memory while running, at worst", *memory, 1)


def compiling_row(default: Compiler, device: str) -> Row:
    """The first call of a model that is nearly all weights, against a later one."""
    minidynamo.reset()
    batch = [each.to(device) for each in gpt2(width=768, vocabulary=50257, length=4)]
    forward = functools.partial(default(loss), *batch)
    added = max(peak_bytes(forward, device) - peak_bytes(forward, device), 0) / 2**20
    weights = sum(each.nbytes for each in batch[0].parameters()) / 2**20
    peer = f"a copy of the weights: {weights:.0f} MiB"
    measure = "Peak memory of tensors that compiling adds"
    return Row(measure, f"{added:.1f} MiB", peer, weights / max(added, 1), 10)


def rows(words: Sequence[str] | None = ()) -> list[Row]:
    options = parse_options(__doc__, 3.0, words)
    rivals = choose_rivals(options)
    names = chosen_names(options, MODELS)
    transformers.logging.set_verbosity_error()
    with strictly():
        found = list(model_rows(*measure(names, rivals, options), list(rivals)))
        return [*found, compiling_row(rivals["default"], options.device)]


if __name__ == "__main__":
    print_rows(rows(None))
