"""What runs under the kernels: threads and floating-point flags."""

import os
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

on_the_cpu = pytest.mark.parametrize("target", ["numpy", "c"])
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform cannot fork")


def normalize(x):
    shifted = (x * 2 + 1).exp()
    return shifted / shifted.sum(1, keepdim=True), shifted.amax()


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@on_the_cpu
def test_several_threads_may_call_one_kernel(checker, target, three_threads):
    inputs = [torch.randn(700, 600) for _ in range(4)]
    compiled = checker(target)(normalize, inputs[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(compiled, inputs * 3))
    checker.assert_same(results, [normalize(x) for x in inputs * 3])


@forks
@on_the_cpu
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_kernels_run_after_a_fork(checker, target, three_threads):
    x = torch.randn(700, 600)
    compiled, expected = checker(target)(normalize, x), normalize(x)[0].numpy()
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        try:
            os._exit(not np.allclose(compiled(x)[0].numpy(), expected))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


FIRST_KERNEL_AFTER_A_FORK = """
import os, signal, sys, torch, minidynamo

torch.set_num_threads(2)
x = torch.ones(2**20).exp()
expected = (x * 2 + 1).numpy()
if os.fork() == 0:
    signal.alarm(60)
    result = minidynamo.compile(lambda x: x * 2 + 1, backend=sys.argv[1])(x)
    os._exit(not (result.numpy() == expected).all())
sys.exit(os.wait()[1] != 0)
"""


@forks
@on_the_cpu
@pytest.mark.slow
def test_a_target_that_is_loaded_after_a_fork_knows_of_it(target):
    subprocess.run([sys.executable, "-c", FIRST_KERNEL_AFTER_A_FORK, target], check=True)


def test_numpy_kernels_never_warn(checker):
    x = torch.tensor([0.0, -1.0, 1e38, float("nan")]).repeat(2**17)
    with warnings.catch_warnings(), np.errstate(all="raise"):
        warnings.simplefilter("error")
        checker("numpy")(lambda x: (1 / x, x.log(), x * x, (x * 1e-38) * 1e-30, x.int() * 0), x)
