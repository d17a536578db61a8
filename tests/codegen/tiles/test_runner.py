"""The tile runner in C does what the NumPy source of a kernel says."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from minidynamo.codegen.support.tiles import Tiled
from minidynamo.codegen.tiles import inner_loops

PROGRAMS = {
    "broadcast": lambda x, w: (x * w + x[:, :1]).relu() - x[:1, 5:6],
    "gaps": lambda x, w: x[::2, 1::3] * x[1::2, 2::3].exp().flip(1),
    "transposed": lambda x, w: (x[:300, :300] + x[:300, :300].t().tanh()).half(),
    "short rows": lambda x, w: (x.view(-1, 3) * w[:3]).sum(1),
    "rows": lambda x, w: F.layer_norm(x, w.shape, w).masked_fill(w > 1, -torch.inf).softmax(1),
    "columns": lambda x, w: (x.softmax(0), (x * w).amin(0), x.view(6, 100, -1).var(1)),
    "everything": lambda x, w: (F.gelu(x).mean(), (x > w).sum(), x.tril().amax()),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_runner_and_the_python_source_agree(checker, monkeypatch, name):
    tensors = torch.randn(600, 999), torch.randn(999)
    with monkeypatch.context() as patch:
        patch.setattr(Tiled, "run_in_python", None)
        from_runner = checker("numpy")(PROGRAMS[name], *tensors, unfused=None)(*tensors)
    monkeypatch.setattr(Tiled, "program", None)
    checker.assert_same(checker("numpy").compile(PROGRAMS[name], *tensors)(*tensors), from_runner)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_without_vector_math_the_loops_are_numpys(checker, monkeypatch, dtype):
    monkeypatch.setattr(inner_loops, "vector_math", lambda *_: None)
    monkeypatch.setattr(Tiled, "run_in_python", None)
    x = torch.randn(999, dtype=dtype)
    checker("numpy")(lambda x: (x.exp().log1p(), x.erf(), x.erfc(), x.abs() ** x), x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, out: np.copyto(out, x * 2),
        lambda x, out: np.multiply(x, 2, out=out, where=True),
        lambda x, out: np.multiply(x, np.float64(2), out=out),
        lambda x, out: np.multiply(x, 2 if np.any(x) else 3, out=out),
    ],
)
def test_a_function_that_cannot_be_traced_runs_in_python(function):
    double = Tiled(function, [(np.float32, (0,))] * 2, [], ())
    x, out = np.arange(9, dtype=np.float32), np.empty(9, np.float32)
    double(2, (9,), (x, (1,)), (out, (1,)))
    assert double.program is None and (out == 2 * x).all()


THREADS_AFTER_A_KERNEL = """
import os, torch, minidynamo

torch.set_num_threads(2)
x = torch.ones(2**20).exp()
compiled = minidynamo.compile(lambda x: x * 2 + 1, backend="numpy")
before = len(os.listdir("/proc/self/task"))
assert torch.equal(compiled(x), x * 2 + 1)
assert len(os.listdir("/proc/self/task")) == before
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_kernels_run_on_the_threads_of_torch():
    subprocess.run([sys.executable, "-c", THREADS_AFTER_A_KERNEL], check=True)
