"""Time five whole jobs against eager and torch.compile: four on pretrained models, and training.

    python benchmarks/whole_jobs.py [--device cuda] [--only TEXT] [--no-peer]

The models come from the Hugging Face hub, about 550 MB in all. All rivals run in this one process,
in turns. Each has a copy of the model, and is first checked against eager's results.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from harness import (
    Row,
    assert_close,
    geometric_mean,
    interleave,
    print_header,
    print_row,
    print_rows,
)
from models import Figures, peak_bytes, worst
from rivals import Compiler, choose_rivals, chosen_names, parse_options, strictly
from torch import Tensor, nn

import minidynamo

Job = Callable[[Compiler], Callable[[], Any]]
"""Given a compiler, it makes the function to time."""


def inference(model: nn.Module, output: str, **inputs: Tensor) -> Job:
    def prepare(compile: Compiler) -> Callable[[], Tensor]:
        compiled = compile(copy.deepcopy(model))
        return torch.no_grad()(lambda: compiled(**inputs)[output])

    return prepare


def encoder(sentences: int, length: int, device: str) -> Job:
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokens = torch.randint(1000, 20000, (sentences, length), device=device)
    lengths = torch.linspace(length, length // 2, sentences, device=device)
    mask = (torch.arange(length, device=device) < lengths[:, None]).long()
    return inference(model.to(device), "last_hidden_state", input_ids=tokens, attention_mask=mask)


def resnet(device: str) -> Job:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images = torch.randn(2, 3, 224, 224, device=device)
    return inference(model.to(device), "logits", pixel_values=images)


def generation(device: str) -> Job:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)
    prompt = torch.randint(1000, 20000, (1, 12), device=device)
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, "pad_token_id": 0}

    def prepare(compile: Compiler) -> Callable[[], Tensor]:
        own = copy.deepcopy(model)
        own.forward = compile(own.forward)
        return lambda: own.generate(prompt, attention_mask=torch.ones_like(prompt), **options)

    return prepare


def step(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: Tensor) -> float:
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def llama() -> nn.Module:
    sizes = {"hidden_size": 256, "intermediate_size": 688, "vocab_size": 2048}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=3, num_attention_heads=4, use_cache=False
    )
    return transformers.LlamaForCausalLM(config)


def training(device: str) -> Job:
    model, batches = llama().to(device), torch.randint(2048, (64, 2, 64), device=device)
    model(batches[0], labels=batches[0])  # The first call logs a warning.

    def prepare(compile: Compiler) -> Callable[[], float]:
        own, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
        function = functools.partial(compile(step), own, torch.optim.AdamW(own.parameters(), 1e-4))
        return lambda: function(batches[torch.randint(64, (), generator=generator)].clone())

    return prepare


TRAINING = "Llama, a training step"
JOBS: dict[str, Callable[[str], Job]] = {
    "MiniLM, 8 x 128 tokens": functools.partial(encoder, 8, 128),
    "MiniLM, one sentence": functools.partial(encoder, 1, 16),
    "ResNet-50, two images": resnet,
    "DistilGPT-2, generating 12 tokens": generation,
    TRAINING: training,
}


def measure(
    titles: list[str], rivals: dict[str, Compiler], options: Any
) -> tuple[Figures, Figures]:
    times: Figures = {}
    peaks: Figures = {}
    print_header(["speed over eager", "eager, ms", *rivals])
    for title in titles:
        minidynamo.reset()
        torch.compiler.reset()  # Or it would take a size that differs between jobs to be dynamic.
        torch.manual_seed(0)
        prepare = JOBS[title](options.device)
        calls = {"eager": prepare(lambda function: function)}
        for rival, compile in rivals.items():  # With the defaults, as a user would compile.
            calls[rival] = prepare(functools.partial(compile, fullgraph=False, dynamic=None))
        results = {who: [call() for _ in range(3)] for who, call in calls.items()}
        for rival in rivals:
            assert_close(f"{title}, {rival}", results[rival], results["eager"], 2e-3)
        assert minidynamo.stats().graphs and not minidynamo.stats().fallbacks
        took = times[title] = interleave(calls, options.seconds, options.device)
        speeds = (f"{took['eager'] / took[rival]:.2f}" for rival in rivals)
        print_row([title, f"{took['eager'] * 1e3:.0f}", *speeds])
        peaks[title] = {who: peak_bytes(call, options.device) for who, call in calls.items()}
    means = (f"**{speed(times, rival, 'eager'):.2f}**" for rival in rivals)
    print_row(["**geometric mean**", "", *means])
    print_header(["peak memory, MiB", "eager", *rivals])
    for title, row in peaks.items():
        print_row([title, *(f"{each / 2**20:.1f}" for each in row.values())])
    return times, peaks


def speed(times: Figures, ours: str, peer: str) -> float:
    return geometric_mean(took[peer] / took[ours] for took in times.values())


def job_rows(times: Figures, peaks: Figures, rivals: Sequence[str]) -> Iterator[Row]:
    targets = {"default": ("Default backend", 1.05, 1.35), "C": ("C target", 1.25, 1.6)}
    for rival in (each for each in targets if each in rivals):
        name, over_inductor, in_training = targets[rival]
        if "Inductor" in rivals:
            ours, peer = (
                f"{speed(times, x, 'eager'):.2f} times eager" for x in (rival, "Inductor")
            )
            ratio = speed(times, rival, "Inductor")
            yield Row(f"{name}, whole jobs", ours, f"Inductor: {peer}", ratio, over_inductor)
        yield Row(f"{name}, its worst job", *worst(times, rival, "eager", "ms", 1e3), 0.97)
        if TRAINING in times:
            figures = worst({"Llama": times[TRAINING]}, rival, "eager", "ms", 1e3)
            yield Row(f"{name}, a whole training step", *figures, in_training)
    if TRAINING in peaks:
        memory = worst({"Llama": peaks[TRAINING]}, "default", "eager", "MiB", 2**-20)
        yield Row("Peak memory of a whole training step", *memory, 1)


def rows(words: Sequence[str] | None = ()) -> list[Row]:
    options = parse_options(__doc__, 8.0, words)
    rivals = choose_rivals(options)
    titles = chosen_names(options, JOBS)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with strictly():
        return list(job_rows(*measure(titles, rivals, options), list(rivals)))


if __name__ == "__main__":
    print_rows(rows(None))
