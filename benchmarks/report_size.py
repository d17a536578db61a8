"""How long the report of a 12-layer GPT-2 takes to write, and how large it is.

    python benchmarks/report_size.py [--keep FILE]

The model is transformers' own, at its usual size, with random weights. Its compile time is that of
an ordinary compile, which nobody watches and which is therefore the quicker.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformers
from harness import Row, describe_machine, print_rows

import minidynamo

MOST_COMPILE_TIMES, MOST_MEGABYTES = 10, 5


def seconds_of(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@torch.no_grad()
def rows(keep: Path | None = None) -> Iterator[Row]:
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)).eval()
    tokens = torch.randint(model.config.vocab_size, (1, 32))
    model(tokens)
    compiled = minidynamo.compile(model, backend="numpy", fullgraph=True)
    compiling = seconds_of(lambda: compiled(tokens)) - seconds_of(lambda: compiled(tokens))
    explanation = minidynamo.explain(model, backend="numpy")(tokens)
    with tempfile.TemporaryDirectory() as folder:
        path = keep or Path(folder, "report.html")
        writing = seconds_of(lambda: explanation.save(path))
        megabytes = path.stat().st_size / 1e6
    name, ratio = "Report of a 12-layer GPT-2", compiling / writing
    peer = f"compiling it: {compiling:.1f} s"
    yield Row(f"{name}: time", f"{writing:.1f} s", peer, ratio, 1 / MOST_COMPILE_TIMES)
    limit = f"the limit: {MOST_MEGABYTES} MB"
    yield Row(f"{name}: size", f"{megabytes:.1f} MB", limit, MOST_MEGABYTES / megabytes, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keep", type=Path, help="write the report to this file")
    keep = parser.parse_args().keep
    print(describe_machine())
    print_rows(rows(keep))
