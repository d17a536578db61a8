"""What only Triton's binder and compiler show, and its interpreter hides."""

import gc
import re
import weakref

import pytest
import torch
from harness import assert_same, check

import minidynamo
from minidynamo.errors import FallbackWarning

triton_launch = pytest.importorskip("minidynamo.codegen.triton.triton_launch")


def run(gpu, function, *args, **options):
    check(function, *args, backend="triton", **options)
    assert gpu.launches


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_division_of_a_range_that_begins_below_zero(stub_gpu, dtype):
    def divide(x):
        steps = torch.arange(512, dtype=dtype) - 256
        quotient = torch.div(steps, 16, rounding_mode="trunc")
        return x + steps % 16, x + steps.fmod(16), x + quotient, x + steps // 16

    stub_gpu.emulates = True
    run(stub_gpu, divide, torch.zeros(512, dtype=dtype), calls=1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_division_of_the_least_and_greatest_integers(stub_gpu, dtype):
    def divide(a, b):
        return a // b, a % b, a.fmod(b), torch.div(a, b, rounding_mode="trunc")

    limits = torch.iinfo(dtype)
    numbers = torch.tensor([limits.min, limits.min + 1, limits.max, 3, 7], dtype=dtype)
    run(stub_gpu, divide, numbers[:, None], numbers[numbers != 0])


def test_an_input_is_read_before_another_thread_fills_it(stub_gpu):
    def fill(x, y):
        above = x > y[0]
        x.copy_(y[0])
        return above

    stub_gpu.emulates = True
    run(stub_gpu, fill, torch.randn(1024), torch.zeros(3), calls=1)


def test_inputs_may_have_the_names_that_triton_uses(stub_gpu):
    def add(params, options, backend, debug, num_warps, specialization, params_ptr, adopt, grid):
        return params + options + backend + debug + specialization + params_ptr + adopt + grid

    def scale(x, options, num_warps, row, block):
        return x * options + num_warps + x * row - x * block

    run(stub_gpu, add, *torch.randn(9, 8))
    run(stub_gpu, scale, torch.randn(8), 3, 0.5, 4, 5, dynamic=True)


def two_updates(x, y):
    x.mul_(2).add_(1)
    y.mul_(3).add_(1)


def test_a_kernel_that_cannot_be_compiled_fails_before_any_write(stub_gpu, monkeypatch):
    def refuse_the_second(kernel, *launch):
        if kernel.fn.__name__.endswith("_1_kernel"):
            raise RuntimeError("out of shared memory")
        stub_gpu.launch(kernel, *launch)

    monkeypatch.setattr(triton_launch, "_interpret", refuse_the_second)
    monkeypatch.setattr(minidynamo.config, "strict", False)
    x, y = torch.ones(8), torch.ones(5)
    with pytest.warns(FallbackWarning, match="out of shared memory"):
        minidynamo.compile(two_updates, backend="triton")(x, y)
    assert_same((x, y), (torch.full((8,), 3.0), torch.full((5,), 4.0)))


@pytest.mark.needs("autograd")
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_backward_kernel_that_cannot_be_compiled_costs_no_gradient(dynamic, monkeypatch):
    def refuse_the_cosine(kernel, *launch):
        if "cos" in kernel.fn.__name__:
            raise RuntimeError("out of shared memory")
        interpret(kernel, *launch)

    interpret = triton_launch._interpret
    monkeypatch.setattr(triton_launch, "_interpret", refuse_the_cosine)
    monkeypatch.setattr(minidynamo.config, "strict", False)
    x = torch.rand(8, requires_grad=True)
    compiled = minidynamo.compile(lambda x: x.sin() * 2, backend="triton", dynamic=dynamic)
    with pytest.warns(FallbackWarning, match="out of shared memory"):
        compiled(x).sum().backward()
    torch.testing.assert_close(x.grad, x.cos() * 2)


@pytest.mark.slow
@pytest.mark.needs("autograd")
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_rehearsal_of_a_backward_kernel_compiles_the_version_that_runs(stub_gpu, dynamic):
    x = torch.rand(5, 7, requires_grad=True)
    compiled = minidynamo.compile(lambda x: x.sin() * 2, backend="triton", dynamic=dynamic)
    compiled(x).backward(torch.ones(5, 7))
    rehearsed = [built for grid, _, built in stub_gpu.launches if grid[0] == 0]
    assert rehearsed == [stub_gpu.launches[-1][2]]


def test_each_version_of_a_kernel_is_rehearsed_once(stub_gpu):
    compiled = minidynamo.compile(two_updates, backend="triton", dynamic=True)
    for y, rehearsals in [(torch.ones(5), 1), (torch.ones(5), 0), (torch.ones(70), 1)]:
        stub_gpu.launches.clear()
        compiled(torch.ones(8), y)
        empty = [built for grid, _, built in stub_gpu.launches if grid[0] == 0]
        assert empty == [stub_gpu.launches[-1][2]] * rehearsals
        assert (y == 4).all()


@pytest.mark.slow
def test_triton_is_asked_once_for_each_version_of_a_kernel(stub_gpu, monkeypatch):
    def shift(x, number, scale):
        return (x + number) * scale

    def counting(kernel, *args, **kwargs):
        asked.append(kernel)
        return ask(kernel, *args, **kwargs)

    asked, ask = [], triton_launch.triton.JITFunction.run
    monkeypatch.setattr(triton_launch.triton.JITFunction, "run", counting)
    compiled, memory = minidynamo.compile(shift, backend="triton", dynamic=True), torch.arange(99)
    versions = [(0, 20, 3), (1, 20, 3), (0, 32, 3), (0, 40, 3), (0, 20, 32), (0, 20, 2**31 + 1)]
    for turn, (start, size, number) in enumerate([*versions, *versions, (2, 21, -7)]):
        asked.clear()
        args = memory[start : start + size], number, turn + 0.5
        assert_same(compiled(*args), shift(*args))
        assert len(asked) == 1 + (turn < len(versions))  # The stub asks too, to compare.
    assert minidynamo.stats().graphs == 1


@pytest.mark.parametrize("edge", [-(2**63), -(2**31), 0, 16, 2**31, 2**63 - 20])
def test_numbers_of_one_kind_are_alike_to_triton(edge):
    from triton.backends.nvidia.compiler import CUDABackend

    seen = {}
    for number in [*range(max(edge - 18, -(2**63)), edge + 18), 2, 32, True, False, 1.0, 16.0]:
        theirs = triton_launch.jit.native_specialize_impl(CUDABackend, number, False, True, True)
        assert seen.setdefault(triton_launch._kind_of_number(number), theirs) == theirs


@pytest.mark.slow
@pytest.mark.needs("scalars")
def test_a_kernel_is_rehearsed_before_its_numbers_have_been_read(stub_gpu):
    def update(x, y, rate, count):
        scale, shift = 1 - rate.item() ** 2, count.item()
        x.mul_(scale).add_(shift)
        y.mul_(scale).add_(shift)

    compiled = minidynamo.compile(update, backend="triton", fullgraph=True)
    for count in (3, 1, 32, -(2**40)):
        ours, theirs = ([torch.ones(8), torch.ones(5)] for _ in range(2))
        compiled(*ours, torch.tensor(0.5), torch.tensor(count))
        update(*theirs, torch.tensor(0.5), torch.tensor(count))
        assert_same(ours, theirs)
    assert stub_gpu.launches[0][0] == (0, 1)
    assert len({built for _, _, built in stub_gpu.launches}) == 2


@pytest.mark.slow
def test_kernels_that_differ_only_in_their_names_are_compiled_once(stub_gpu):
    def layers(x, narrow):
        for scale in (2, 2, 2, 3):
            x = (x * scale + 1).cumsum(0)
        return x, (narrow * 2 + 1).cumsum(0)

    stub_gpu.emulates = True
    run(stub_gpu, layers, torch.arange(8), torch.arange(8, dtype=torch.int32), calls=1)
    assert len(stub_gpu.launches) == minidynamo.stats().kernels == 5
    assert len({built for _, _, built in stub_gpu.launches}) < 5


def test_a_function_may_have_any_name(stub_gpu):
    def größe(x):
        return x * 17 + 19

    run(stub_gpu, größe, torch.randn(8))
    assert stub_gpu.launches[0][2].asm["ptx"].isascii()


def test_a_size_just_under_2_to_the_31_is_widened_before_it_is_rounded_up(stub_gpu, monkeypatch):
    monkeypatch.setattr(triton_launch, "index_type", lambda *_: triton_launch.tl.int64)
    run(stub_gpu, lambda x: (x * x).sum(), torch.randn(2**16 + 1), dynamic=True, calls=1)
    code = stub_gpu.launches[0][2].asm["ttir"]
    assert re.search(r"arith.divsi .*: i64", code)
    assert not re.search(r"arith.(addi|divsi) .*: i32", code)


@pytest.mark.slow
def test_blocks_stay_small_when_a_symbolic_size_grows(stub_gpu):
    def softmax(x):
        return x.softmax(0)

    compiled = minidynamo.compile(softmax, backend="triton")
    for width in (3, 4, 100):  # The second call makes the width symbolic.
        x = torch.randn(1024, width)
        assert_same(compiled(x), softmax(x))
    assert minidynamo.stats().graphs == 2
    assert max(block["ROWS"] * block["COLUMNS"] for _, block, _ in stub_gpu.launches) <= 4096


def test_kernels_die_with_their_graph(stub_gpu, monkeypatch):
    def remember(kernel, *launch):
        kernels.append(weakref.ref(kernel))
        stub_gpu.launch(kernel, *launch)

    kernels = []
    monkeypatch.setattr(triton_launch, "_interpret", remember)
    minidynamo.compile(lambda x: x * 2 + 1, backend="triton")(torch.ones(8))
    stub_gpu.launches.clear()
    minidynamo.reset()
    gc.collect()
    assert kernels and not any(kernel() for kernel in kernels)
