"""NumPy programs as fused kernels, against plain NumPy."""

import concurrent.futures
import platform
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from arrays.comparison import assert_alike, compare, observe
from harness import check, collect, name_of, of_kind

import minidynamo
from minidynamo import events
from minidynamo.arrays.kernels import rules
from minidynamo.events.kernels import KernelGenerated, WrapperGenerated
from minidynamo.events.lowering import RanEagerly

on_both_targets = pytest.mark.parametrize(
    "backend", ["numpy", pytest.param("c", marks=pytest.mark.slow)]
)


def pair(shape=(24, 40), dtype=np.float64):
    def make():
        generator = np.random.default_rng(0)
        return [generator.uniform(1, 9, shape).astype(dtype) for _ in range(2)]

    return make


def fused_ops(kernels):
    return {op.removeprefix("numpy.") for kernel in kernels for op in kernel.ops}


ONE_KERNEL = []
one_kernel = collect(ONE_KERNEL)


@one_kernel
def chain(x, y):
    return np.sqrt(x * x + y**2) / (1 + np.exp(-x)) ** 0.5


@one_kernel
def softmax(x, y):
    exponentials = np.exp(x - x.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


@one_kernel
def stencil(x, y):
    return x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2] - 4 * y[1:-1, 1:-1]


@one_kernel
def scalar_result(x, y):
    return np.sum(x * y) / 2


@one_kernel
def elements_as_coefficients(x, y):
    return y[0, 0] + x * (y[0, 1] + x * y[0, 2])


@one_kernel
def layouts_of_results(x, y):
    return x.T * 2 + y.T


@one_kernel
def views_of_a_result(x, y):
    z = x * y
    return z, z.T, z[1:, ::-2][0]


@one_kernel
def updates_of_a_temporary(x, y):
    z = x * y
    z += 1
    np.log(z, out=z)
    z[z < 2] = 0
    return np.clip(z, 0, 3, out=z)


@one_kernel
def written_where_it_is_wanted(x, y):
    z = np.zeros_like(x)
    z[1:-1, ::-1] = x[2:] - y[:-2] * 2
    return z


@one_kernel
def nearest(x, y):
    return ((x[:, None, :3] - y[None, :5, :3]) ** 2).sum(-1)


@one_kernel
def statistics(x, y):
    return x.std(1, ddof=1) + np.linalg.norm(y, axis=1), (x > 8).any(1), np.argmin(x, 1)


@one_kernel
def promotion(x, y):
    small = x.astype(np.int8)
    return small * 100, small * np.int16(100), small / 2, x.astype(np.float32) * 0.1, small > 300.0


@on_both_targets
@pytest.mark.parametrize("program", ONE_KERNEL, ids=name_of)
def test_fuses_into_one_kernel(program, backend):
    kernels, reruns = compare(program, pair(), backend)
    assert (len(kernels), reruns) == (1, [])


WRITES = []
writes = collect(WRITES)


@writes
def overlap_reads_old_values(x, y):
    x[1:] = x[:-1] * 2
    y[:, 1:] += y[:, :-1]
    return x


@writes
def reads_between_writes(x, y):
    before = x + 1
    x *= y
    between = x + 1
    x[::2] -= y[::2] * 3
    return before, between, x + 1


@writes
def in_place_operators_return_their_operand(x, y):
    x += y * 2
    return x, np.multiply(x, 2, out=y)[1:]


@writes
def masked_ufunc_does_not_warn(x, y):
    divisor = np.floor(y) - 3
    return np.divide(x, divisor, out=x + 1, where=divisor != 0)


@writes
def writes_round_to_their_destination(x, y):
    z = x.astype(np.float32)
    z += y
    whole = np.zeros(x.shape, np.int16)
    whole[:] = z * 7
    return z, whole


@writes
def scalars_are_never_written(x, y):
    total = before = (x * y).sum()
    total += 1
    total *= y
    return before, total


@on_both_targets
@pytest.mark.parametrize("program", WRITES, ids=name_of)
def test_writes(program, backend):
    kernels, reruns = compare(program, pair(), backend)
    # A C compiler may move a division out from under its mask, which costs time and nothing else.
    assert kernels and (not reruns or (program, backend) == (masked_ufunc_does_not_warn, "c"))


def assign_under_a_mask(x, mask):
    x[mask] = 0


def add_under_a_mask(x, mask):
    np.add(x, 1, out=x, where=mask)


@pytest.mark.parametrize("write", [assign_under_a_mask, add_under_a_mask], ids=name_of)
def test_no_kernel_stores_what_a_mask_leaves_of_an_input(write):
    """Another thread may be writing there. A new array is nobody else's, and so it fuses."""

    def to_input(x, y):
        write(x, y > 5)

    def to_new_array(x, y):
        write(z := x * 2, y > 5)
        return z

    for program, is_fused in [(to_input, False), (to_new_array, True)]:
        compare(program, pair(), "numpy")
        minidynamo.reset()
        with events.recording() as record:
            minidynamo.compile(program, backend="numpy")(*pair()())
        refusals = [each for event in of_kind(record, WrapperGenerated) for each in event.unfused]
        assert any("mask picks" in each.reason for each in refusals) != is_fused


SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 95.0, -800.0, 800.0, 3e38, np.inf, -np.inf, np.nan]


@on_both_targets
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_ufunc_warns_and_computes_like_numpy(dtype, backend):
    """One value at a time, or the rerun for one would hide what the kernel did to the others."""
    for ufunc in rules.FORMULAS:
        if not any(types.startswith("d") for types in ufunc.types) or ufunc is np.floor_divide:
            continue
        minidynamo.reset()
        compiled = minidynamo.compile(lambda *args, ufunc=ufunc: ufunc(*args), backend=backend)
        cases = [
            (a, b)[: ufunc.nin] for a in SPECIAL for b in SPECIAL[:: 2 if ufunc.nin > 1 else 99]
        ]
        with events.recording() as record:
            for case in cases:
                for numbers in (case, (0.5, 0.5)[: ufunc.nin]):  # The second ends the pause.
                    arguments = [np.full(64, number, dtype) for number in numbers]
                    got, want = (observe(f, arguments.copy) for f in (compiled, ufunc))
                    assert_alike(got, want)
        assert of_kind(record, KernelGenerated), ufunc


WARNINGS = []
warns = collect(WARNINGS)


@warns
def division_by_zero(x, y):
    return np.maximum(x / (y - y), 0) * 2


@warns
def in_the_side_not_chosen(x, y):
    return np.where(x > 5, np.log(x - 5), y)


@warns
def in_elements_that_are_dropped(x, y):
    return (y / (x - x[0]))[1:] + 1


@warns
def in_a_result_that_is_dropped(x, y):
    _ = np.sqrt(-x) > 0
    return x + y


@warns
def in_a_cast(x, y):
    return (x * 1e30).astype(np.int32) + 1


@warns
def between_writes(x, y):
    x += y
    y *= 1e308
    x -= 1


@on_both_targets
@pytest.mark.parametrize("program", WARNINGS, ids=name_of)
@pytest.mark.parametrize("mode", ["warn", "raise", "ignore"])
def test_errstate(program, mode, backend):
    with np.errstate(divide=mode, over=mode, invalid=mode):
        kernels, reruns = compare(program, pair(), backend)
    assert kernels and bool(reruns) == (mode != "ignore")


@on_both_targets
def test_a_warning_from_what_a_compiler_could_skip(backend):
    def zeroed(x):
        y = np.sqrt(x - 1)
        y[x < 1] = 0
        return y

    for program in (
        lambda x: np.where(x > 0, 1 / x, 0),
        lambda x: np.where(False, np.log(x), x),
        lambda x: (np.log(x) > 0) & False,
        lambda x: np.log(x) ** 0,
        zeroed,
    ):
        # Too few elements for a vector, whose lanes would all be computed.
        kernels, reruns = compare(program, lambda: [np.array([1.0, 2.0, 0.0])], backend)
        assert kernels and reruns


@on_both_targets
def test_a_warning_from_any_thread_is_seen(backend):
    def arguments():
        x = np.ones(300_000)
        x[-1] = 0
        return [x]

    assert compare(lambda x: 1 / x + 1, arguments, backend)[1]


def test_errstate_inside_the_function():
    def program(x, y):
        with np.errstate(divide="ignore"):
            quiet = x / (y - y) + 1
        return quiet, np.log(x - x) + 1

    kernels, reruns = compare(program, pair(), "numpy")
    assert (len(kernels), len(reruns)) == (2, 1)


def test_underflow_is_left_to_numpy():
    with np.errstate(under="warn"):
        assert compare(lambda x, y: np.exp(-200 * x) + y, pair(), "numpy")[1]


def test_a_program_that_always_warns_seldom_works_twice():
    compiled = minidynamo.compile(division_by_zero, backend="numpy")
    with events.recording() as record, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(100):
            compiled(*pair()())
    assert len(caught) == 100 and len(of_kind(record, RanEagerly)) < 10


@on_both_targets
@pytest.mark.parametrize("dtype, numbers", [("f4", [0.1, 0.3, 1e300]), ("i1", [2, 3, 1000])])
def test_numbers_that_change_stay_weak(dtype, numbers, backend):
    def program(x, y, number):
        return x * number + y

    compiled = minidynamo.compile(program, backend=backend, dynamic=True)
    with events.recording() as record:
        for number in numbers:
            got, want = (
                observe(each, lambda number=number: [*pair(dtype=dtype)(), number])
                for each in (compiled, program)
            )
            assert_alike(got, want)
    assert len(of_kind(record, KernelGenerated)) == 1


def test_integer_scalars_warn_when_they_overflow():
    compare(lambda x, y: (x + y).max() * np.int8(100), pair(dtype=np.int8), "numpy")


def test_what_kernels_lack_stays_a_numpy_call():
    def program(x, y):
        return np.cumsum(x * 2 + 1, axis=1) * y - 1, (x * 1j + y) * 2

    with events.recording() as record:
        kernels, _ = compare(program, pair(), "numpy")
    (wrapper,) = of_kind(record, WrapperGenerated)
    assert fused_ops(kernels) == {"mul", "add", "sub"}
    assert {each.op for each in wrapper.unfused} == {"numpy.cumsum", "numpy.mul", "numpy.add"}


def test_unfused_calls_reuse_their_temporaries():
    def program(z, w):
        kept = z * w
        return np.exp(z * z / 100 + w) - kept, kept

    with events.recording() as record:
        compare(program, pair((200, 200), np.complex128), "auto")
    assert of_kind(record, WrapperGenerated)[0].source.count("out = ") == 4


def test_memory_that_something_else_holds_is_no_temporary():
    def program(z, w):
        tensor, made = torch.tensor(z), z * w
        part, _ = np.atleast_2d(made, w)
        again = torch.from_numpy(made).numpy()
        return tensor.numpy() * w, part * w, again * w, made[:] * w, tensor, made

    compare(program, pair((200, 200), np.complex128), "auto")


def test_a_reduction_that_nobody_reads():
    def program(x, y):
        z = x + y
        z.max()
        return z

    assert compare(program, pair((300, 300)), "numpy")[0]


@pytest.mark.needs("codegen.c")
def test_c_kernels_leave_the_cores_to_blas():
    def sources(program):
        with events.recording() as record:
            compare(program, pair((200, 200)), "c")
        return of_kind(record, WrapperGenerated)[0].source.partition("def group")[2]

    assert "threads=1" in sources(lambda x, y: np.tanh(x @ y) + 1)
    assert "threads=1" not in sources(lambda x, y: np.tanh(x * y) + 1)


def test_python_threads_share_the_helpers():
    compiled, (x, y) = minidynamo.compile(chain, backend="numpy"), pair((300, 300))()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scale: compiled(x * scale, y), range(1, 25)))
    np.testing.assert_allclose(results, [chain(x * scale, y) for scale in range(1, 25)], 1e-12)


def test_the_turns_of_a_loop_share_their_kernels():
    def program(x, y):
        for _ in range(10):
            x[1:-1] = (x[2:] + x[:-2]) / 2

    assert len(compare(program, pair(), "numpy")[0]) == 2


def test_auto_fuses_only_where_it_pays():
    assert not compare(lambda x, y: x * y + 1, pair(), "auto")[0]
    assert not compare(lambda x, y: x + y, pair((500, 500)), "auto")[0]
    waves = compare(lambda x, y: np.sin(x - y).argmax(), pair((500, 500)), "auto")[0]
    has_vector_math = (platform.libc_ver()[0], platform.machine()) == ("glibc", "x86_64")
    assert fused_ops(waves) >= {"sub", "sin"} or not has_vector_math
    assert not compare(lambda x, y: x % y + 1, pair((500, 500)), "auto")[0]
    assert len(compare(lambda x, y: np.sqrt(x * x + y) / 3, pair((500, 500)), "auto")[0]) == 1


def test_auto_counts_what_numpy_spends_on_slices():
    def stencil(x, y):
        y[1:-1, 1:-1] = x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]

    assert len(compare(stencil, pair((100, 100)), "auto")[0]) == 1


def test_calls_that_are_left_write_over_their_temporaries():
    def program(x, y, scale):
        return ((x - y) ** 2 * scale).argmax()

    compiled, arguments = (
        minidynamo.compile(program, backend="aten", dynamic=True),
        pair((300, 300)),
    )
    assert_alike(compiled(*arguments(), 1.5), program(*arguments(), 1.5))
    x, y = arguments()
    tracemalloc.start()
    try:
        compiled(x, y, 2.5)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * x.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_ops_and_numpy_calls_both_fuse(dynamic):
    def program(tensor, array):
        shared = (tensor.sin() * 2).numpy()
        shared += np.cos(array) * 3
        return torch.from_numpy(shared).relu() + 1, shared

    arguments = torch.randn(8, 9), np.random.default_rng(0).random((8, 9), np.float32)
    record = check(program, *arguments, backend="numpy", dynamic=dynamic)
    assert {"aten.sin.default", "cos", "aten.relu.default"} <= fused_ops(
        of_kind(record, KernelGenerated)
    )


def test_gradients_pass_through_runs_of_torch_ops():
    def program(weight, array):
        scaled = (weight * 2).sin()
        return (scaled * torch.from_numpy(np.exp(-array) + 1)).sum()

    weight, array = torch.randn(9, dtype=torch.float64, requires_grad=True), pair((9,))()[0]
    compiled = minidynamo.compile(program, backend="numpy")
    got, want = (torch.autograd.grad(each(weight, array), weight) for each in (compiled, program))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("backend", ["numpy", "aten"])
def test_torch_ops_that_change_state_run_as_they_are(backend):
    def program(tensor, array):
        tensor = tensor * 2
        with torch.no_grad():
            quiet = tensor + torch.from_numpy(array * 2 + 1)
        tensor.t_()
        return quiet, tensor * torch.from_numpy(array.T + 1)

    check(program, torch.randn(3, 4, requires_grad=True), pair((3, 4))()[0], backend=backend)


@pytest.mark.parametrize("backend", ["numpy", "auto"])
def test_a_product_with_a_vector_fuses_if_that_saves_storing_the_matrix(backend):
    def arguments():
        random = np.random.default_rng(0)
        return random.random((900, 700)), random.random(700), random.random(900)

    def scaled(a, x, y):
        return 1.5 * a @ x + y, np.dot(y, a * a), (x * x + 1).dot(x)

    def plain(a, x, y):
        return a @ x, y @ a, (a * 2) @ a.T

    assert {"matmul", "dot"} <= fused_ops(compare(scaled, arguments, backend)[0])
    assert "matmul" not in fused_ops(compare(plain, arguments, backend)[0])


def test_the_outer_method_of_a_ufunc_fuses():
    def relax(d):
        d[:] = np.minimum(d, np.add.outer(d[:, 1], d[1]))
        return np.less.outer(d[:2], d[0]), np.subtract.outer(d[0, 0], d[1])

    kernels, _ = compare(relax, lambda: (np.arange(49).reshape(7, 7) % 5,), "numpy")
    assert {"outer", "minimum"} <= fused_ops(kernels)


@pytest.mark.parametrize("mode", ["warn", "raise"])
def test_a_kernel_writes_straight_to_an_input_unless_numpy_may_raise(mode):
    def divide(source, target):
        target[1:] = 1 / source[1:] + source[:-1]

    with np.errstate(divide=mode), warnings.catch_warnings():
        warnings.simplefilter("always")
        kernels, reruns = compare(divide, lambda: (np.arange(-3.0, 4), np.ones(7)), "numpy")
    assert len(kernels) == (1 if mode == "warn" else 2) and reruns
