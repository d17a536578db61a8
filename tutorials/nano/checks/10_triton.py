"""The checks for step 10, Triton."""

import random
import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parent))

from nano_checking import captured, counted, number, same


def check_offsets(nano):
    shape = torch.Size(random.sample(range(2, 7), 3))
    a, b, c = shape
    for what, size, strides in [
        ("contiguous", shape, (b * c, c, 1)),
        ("transposed", shape, (1, a, a * b)),
        ("sliced", shape, (4 * b * c, 2 * c, 2)),
        ("a row", (c,), (1,)),
        ("a column", (a, 1, 1), (1, 1, 1)),
        ("one number", (), ()),
    ]:
        code = nano.print_offset(shape, torch.empty_strided(size, strides, device="meta"))
        found = eval(code, {"index": torch.arange(a * b * c)})
        expected = torch.arange(4 * a * b * c).as_strided(size, strides).expand(shape).flatten()
        same(found, expected, f"the offsets `{code}`, for a tensor that is {what},")
        assert what != "contiguous" or code == "index", f'`{code}` should be just "index"'


def check_kernels(nano):
    scale = number()

    def chain(x, row):
        y = torch.sigmoid(x * scale + row)
        return y, torch.where(y > 0.5, y.tanh(), x.relu()) - 1

    compiled = nano.compile(chain, backend="triton")
    rows, columns = random.randint(35, 45), random.choice([31, 33, 37])
    for x in (torch.randn(rows, columns), torch.randn(columns, rows).T):
        row = torch.randn(columns)
        with counted(nano, "a chain of pointwise operators", kernels=1, launches=1):
            same(compiled(x, row), chain(x, row), f"the result for the strides {x.stride()}")


def check_stays_in_bounds(nano):
    def chain(x):
        return (x.sin() * 2,)

    x = torch.randn(random.randint(2, 99))
    graph = nano.fuse(nano.lower(captured(chain), [x]), nano.TRITON).graph
    (source,) = [node.target.source for node in graph.nodes if hasattr(node.target, "source")]
    accesses = [line for line in source.splitlines() if "tl.load(" in line or "tl.store(" in line]
    assert len(accesses) == 2, f"the kernel should load once and store once:\n{source}"
    assert all("mask" in line for line in accesses), f"a load or a store has no mask:\n{source}"
    inputs, outputs = torch.randn(nano.BLOCK), torch.zeros(nano.BLOCK)
    nano.load_triton(source)([inputs[: len(x)]], [outputs[: len(x)]])
    same(outputs[: len(x)], chain(inputs[: len(x)])[0], "the output")
    assert not outputs[len(x) :].any(), f"the kernel writes past the end of its output:\n{source}"
