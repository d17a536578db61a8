"""Time compilation against torch.compile: the first result, tracing, and growth with size.

    python benchmarks/compile_time.py

Every figure is a first call, so each is taken in a process of its own. torch is already imported.
"""

import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from harness import Row, assert_close, print_header, print_row, print_rows, progress
from programs import Block

OP_COUNTS = (1_000, 3_000, 10_000)


def first_result(rival: str) -> float:
    block, x = Block(128, 4), torch.randn(4, 64, 128)
    with torch.no_grad():
        start = time.perf_counter()
        result = __import__(rival).compile(block, fullgraph=True)(x)
        seconds = time.perf_counter() - start
        assert_close(rival, result, block(x))
    return seconds


def tracing(rounds: str) -> dict[str, dict[str, float]]:
    """Importing transformers is slow, so the processes are forks of one that has done that."""
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "lowering"))
    import torch._dynamo
    import transformers
    from architectures import ARCHITECTURES, build

    import minidynamo

    def first_call(name: str, compile: Callable[..., Any]) -> float:
        model, make_inputs = build(name)
        inputs = make_inputs(2, 40)
        labels = inputs.pop("labels")
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = labels
        with torch.no_grad():
            expected = model.eval()(**inputs)
            compiled = compile(model, backend="eager", fullgraph=True)
            start = time.perf_counter()
            result = compiled(**inputs)
            seconds = time.perf_counter() - start
        assert_close(name, result.logits, expected.logits)
        return seconds

    for name in ARCHITECTURES:
        getattr(transformers, name)
    rivals, found = {"minidynamo": minidynamo.compile, "torch": torch.compile}, {}
    for name in ARCHITECTURES:
        progress(f"tracing {name}")
        turns = [
            {rival: in_fork(first_call, name, compile) for rival, compile in rivals.items()}
            for _ in range(int(rounds))
        ]
        found[name] = {rival: min(turn[rival] for turn in turns) for rival in rivals}
    return found


def growth() -> list[float]:
    """A residual network, unrolled, with five ops to a layer of which four fuse."""
    import minidynamo

    def network(x: torch.Tensor, weight: torch.Tensor, layers: int) -> torch.Tensor:
        for _ in range(layers):
            x = torch.tanh(x @ weight * 0.5 + 0.1) + x
        return x

    def first_call(op_count: int) -> float:
        inputs = torch.randn(64, 32), torch.randn(32, 32) / 1000, op_count // 5
        compiled = minidynamo.compile(network, backend="numpy", fullgraph=True, dynamic=False)
        start = time.perf_counter()
        result = compiled(*inputs)
        seconds = time.perf_counter() - start
        assert_close("network", result, network(*inputs), 1e-2)
        return seconds

    first_call(10)  # What is done once in a process would flatter the growth.
    return [first_call(op_count) for op_count in OP_COUNTS]


def in_fork(function: Callable[..., float], *args: Any) -> float:
    reader, writer = os.pipe()
    if os.fork() == 0:
        try:
            os.write(writer, str(function(*args)).encode())
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(0)
    os.close(writer)
    os.wait()
    with open(reader) as pipe:
        return float(pipe.read())


def in_new_process(function: Callable[..., Any], *args: str, cache: str = "") -> Any:
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache} if cache else None
    command = [sys.executable, __file__, function.__name__, *args]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


def first_result_rows() -> list[Row]:
    import minidynamo.codegen

    for package in (minidynamo, minidynamo.codegen):  # As an installation does, and torch's did.
        compileall.compile_dir(package.__path__[0], quiet=1)
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as cache:
        for state in ("an empty cache", "its disk cache"):
            progress(f"the first result, against torch.compile with {state}")
            ours += [in_new_process(first_result, "minidynamo") for _ in range(2)]
            theirs.append(in_new_process(first_result, "torch", cache=cache))
    median, (cold, warm) = statistics.median(ours), theirs
    measure, text = "From import to the first result of a block", f"{median:.2f} s"
    return [
        Row(measure, text, f"torch.compile: {cold:.1f} s", cold / median, 30),
        Row("The same", text, f"torch.compile with its disk cache: {warm:.1f} s", warm / median, 5),
    ]


def tracing_row() -> Row:
    found = in_new_process(tracing, "2")
    print_header(['first call, `backend="eager"`', "minidynamo", "Dynamo", "times faster"])
    for name, seconds in found.items():
        ours, theirs = seconds.values()
        print_row([name, f"{ours:.2f} s", f"{theirs:.2f} s", f"{theirs / ours:.1f}"])
    ours, theirs = (
        statistics.geometric_mean(each[key] for each in found.values()) for key in seconds
    )
    measure = "Tracing six transformers models, geometric mean"
    return Row(measure, f"{ours:.2f} s", f"Dynamo: {theirs:.2f} s", theirs / ours, 5)


def growth_row() -> Row:
    progress("compile time at " + ", ".join(map(str, OP_COUNTS)) + " ops")
    seconds = in_new_process(growth)
    each = [1000 * total / count for total, count in zip(seconds, OP_COUNTS, strict=True)]
    print_header(["ops", 'first call, `backend="numpy"`', "for each op"])
    for count, total, share in zip(OP_COUNTS, seconds, each, strict=True):
        print_row([f"{count:,}", f"{total:.2f} s", f"{share:.2f} ms"])
    measure = f"Compile time for each op, at {OP_COUNTS[-1]:,} ops"
    peer = f"ours at {OP_COUNTS[0]:,} ops: {each[0]:.2f} ms"
    return Row(measure, f"{each[-1]:.2f} ms", peer, each[0] / each[-1], 0.8)


def rows() -> list[Row]:
    return [*first_result_rows(), tracing_row(), growth_row()]


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
    else:
        print_rows(rows())
