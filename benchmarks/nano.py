"""Time the fused NumPy kernels of nano, the course's compiler, against eager.

    python benchmarks/nano.py [--elements N] [--threads N]

Both run in this one process, in turns, and nano is first checked against eager.
"""

import argparse
import functools
import math
import runpy
from pathlib import Path

import torch
from harness import assert_close, describe_machine, interleave, print_header, print_row

NANO = Path(__file__).resolve().parents[1] / "tutorials" / "nano" / "nano.py"


def gated_gelu(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) * y


def polynomial(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    for coefficient in (0.1, -0.2, 0.3, -0.4, 0.5, -0.6):
        y = y * x + coefficient
    return y.relu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--elements", type=int, default=2**24, help="of each float32 input")
    parser.add_argument("--threads", type=int, help="for eager; nano's kernels use one")
    options = parser.parse_args()
    if options.elements < 1 or (options.threads is not None and options.threads < 1):
        parser.error("--elements and --threads must be at least 1")
    torch.set_num_threads(options.threads or torch.get_num_threads())

    nano = runpy.run_path(str(NANO))
    inputs = torch.randn(options.elements), torch.randn(options.elements)
    print(describe_machine())
    print_header(["chain", "kernels", "nano's speed over eager"])
    for function in (gated_gelu, polynomial):
        nano["stats"].clear()
        rivals = {"eager": function, "nano": nano["compile"](function)}
        assert_close(function.__name__, rivals["nano"](*inputs), function(*inputs))
        times = interleave({name: functools.partial(f, *inputs) for name, f in rivals.items()})
        ratio = times["eager"] / times["nano"]
        print_row([function.__name__, nano["stats"]["kernels"], f"{ratio:.2f}"])


if __name__ == "__main__":
    main()
