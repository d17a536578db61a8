"""What a cached call costs: the time that it adds to `x + y`, and the guards of a 12-layer GPT-2.

Both compilers run `x + y` on their default backends, and again on "eager", which shows the front
end's share. The guards are timed alone, on the cache entry that each compiler made for one call.
"""

from collections.abc import Callable

import torch
import transformers
from harness import Row, assert_close, interleave, print_header, print_row, print_rows, progress
from torch._dynamo.eval_frame import _debug_get_cache_entry_list

import minidynamo
from minidynamo.cache.code_cache import all_caches

COMPILERS = {"minidynamo": minidynamo.compile, "torch.compile": torch.compile}


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.{2 if seconds < 1e-5 else 0}f} µs"


def added_to_a_call() -> Row:
    x, y = torch.randn(8), torch.randn(8)

    def rival(
        wrap: Callable[..., Callable[..., torch.Tensor]], **options: str
    ) -> Callable[[], object]:
        add = wrap(eval("lambda x, y: x + y"), **options)  # A code object, and a cache, for each.
        assert_close("x + y", add(x, y), x + y)
        return lambda: add(x, y)

    rivals = {"plain": rival(lambda function: function)}
    for name, compile in COMPILERS.items():
        progress(f"compiling x + y with {name}")
        rivals[name], rivals[f"{name}, eager"] = rival(compile), rival(compile, backend="eager")
    times = interleave(rivals, seconds=3)
    added = {name: time - times["plain"] for name, time in times.items()}

    print_header([f"added to `x + y` ({microseconds(times['plain'])})", *COMPILERS])
    for label, suffix in (("default backend", ""), ('backend="eager"', ", eager")):
        print_row([label, *(microseconds(added[name + suffix]) for name in COMPILERS)])
    ours, theirs = (added[name] for name in COMPILERS)
    peer = f"torch.compile: {microseconds(theirs)}"
    return Row(
        "Time added to a cached call of `x + y`", microseconds(ours), peer, theirs / ours, 10
    )


def logits(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, use_cache=False).logits


@torch.no_grad()
def guards_of_gpt2() -> Row:
    """The model is narrow, which changes no guard."""
    config = transformers.GPT2Config(
        n_layer=12, n_embd=48, vocab_size=100, bos_token_id=0, eos_token_id=0
    )
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(100, (2, 16))
    for name, compile in COMPILERS.items():
        progress(f"tracing GPT-2 with {name}")
        compiled = compile(logits, backend="eager", fullgraph=True)
        assert_close("GPT-2", compiled(model, tokens), logits(model, tokens))

    (ours,) = (x for cache in all_caches if cache.name == "logits" for x in cache.all_entries)
    entry = ours.guards.entry(None, lambda *inputs: True)
    (peer,) = _debug_get_cache_entry_list(logits.__code__)
    check, variables = peer.guard_manager.root.check, {"model": model, "tokens": tokens}
    rivals = {
        "ours": lambda: entry.run(logits, (model, tokens)),
        "Dynamo": lambda: check(variables),
    }
    assert all(passes() is True for passes in rivals.values())
    ours, theirs = interleave(rivals, seconds=2).values()
    peer = f"Dynamo: {microseconds(theirs)}"
    return Row("Guard checks of a 12-layer GPT-2", microseconds(ours), peer, theirs / ours, 1)


def rows() -> list[Row]:
    return [added_to_a_call(), guards_of_gpt2()]


if __name__ == "__main__":
    print_rows(rows())
