"""NumPy programs become graphs, and behave as they do uncompiled."""

import math
import types
import warnings

import numpy as np
import pytest
import torch
from harness import assert_same, check, collect, name_of, observe
from numpy import tanh as hyperbolic_tangent
from numpy.linalg import norm

import minidynamo

BACKENDS = pytest.mark.parametrize("backend", ["eager", "auto", "numpy"])


def matrix(seed=0, shape=(4, 4), dtype=np.float64):
    return (np.random.default_rng(seed).random(shape) * 9 + 1).astype(dtype)


def layout(value):
    if isinstance(value, tuple | list):
        return [layout(each) for each in value]
    if isinstance(value, np.ndarray):
        return value.strides, value.flags.writeable
    return None


whole = []


@collect(whole)
def operators(x, y):
    return (
        -x + y * 2 - 1 / y,
        (-2) ** (x > 3),
        x // y % 2,
        pow(abs(x), 0.5),
        x @ y,
        (x < y) & ~(y > 5),
    )


@collect(whole)
def names_however_imported(x, y):
    return hyperbolic_tangent(x) / norm(y, axis=1, keepdims=True)


@collect(whole)
def ufuncs_with_out_and_where(x, y):
    np.add(x, 1, out=x, where=y > 5)
    np.multiply(x, y, y)
    np.add.at(x, ([0, 0], [1, 1]), 1.0)
    return np.divmod(x, y), np.maximum.reduce(x, axis=0), np.subtract.outer(x[0], y[0])


@collect(whole)
def reductions(x, y):
    return np.sum(np.mean(x, 1)), x.max(), y.std(axis=0, ddof=1), np.argmin(x, axis=1), x.cumsum()


@collect(whole)
def attributes(x, y):
    eps = np.finfo(x.dtype).eps + np.iinfo(np.int8).max
    kind = x.dtype == np.float64 and x.dtype.kind == "f" and np.issubdtype(y.dtype, np.floating)
    sizes = x.shape, x.ndim, x.size, len(y), np.shape(x), x.dtype.name, str(y.dtype)
    return x.T.real + eps, kind, sizes, isinstance(x, np.ndarray), np.isscalar(x.sum())


@collect(whole)
def indexing(x, y):
    return x[1:, ::-1], x[..., None], x[1, 2], x[[0, 2]], x[y.argmax(0), np.arange(4)], x[0][1:]


@collect(whole)
def assignment(x, y):
    x[1:-1] = y[:-2] + y[2:]
    x[x > 9] = 0
    x[0] *= 2
    y -= x
    y.sort()
    return x


@collect(whole)
def creation(x, y):
    made = np.zeros((2, 4), dtype=np.float32), np.eye(4), np.linspace(0, x.sum(), 4), np.full(3, 7)
    return made, np.ones_like(x, dtype=int), np.array([x[0, 0], 2]), np.array([[1, 2], [3, 4]])


@collect(whole)
def shapes(x, y):
    left, right = np.split(x, 2, axis=1)
    joined = np.concatenate([right, left]), np.stack((x, y)), np.broadcast_to(y[0], (3, 4))
    return joined, x.reshape(2, -1), x.T.ravel(), np.roll(y, 1, 0), y.astype(np.int16).view("u2")


@collect(whole)
def choices_and_products(x, y):
    return np.where(x > y, x, 0), x.clip(2, y), np.dot(x, y), np.einsum("ij,kj->ik", x, y)


@collect(whole)
def linear_algebra(x, y):
    sign, log = np.linalg.slogdet(x)
    values = np.linalg.svd(y).S
    return np.linalg.det(x) + np.linalg.det(y), np.linalg.solve(x, y), sign * log, values


@collect(whole)
def scalars_are_immutable(x, y):
    total = before = x.sum()
    total += 1
    return total, before, np.float32(total) * np.int8(2), np.sqrt(2.0) * x


@collect(whole)
def loops_over_rows(x, y):
    first, *rest = x
    return sum(row * other for row, other in zip(rest, y)) + first


@collect(whole)
def crossings(x, y):
    tensor = torch.from_numpy(x)
    tensor.mul_(2)
    back = (tensor.t() + 1).numpy()
    return x + back, torch.tensor(y, dtype=torch.float32).sin(), torch.as_tensor(y[1:]).sum()


@collect(whole)
def error_modes(x, y):
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(x - x) / (y - y)


@BACKENDS
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("program", whole, ids=name_of)
def test_one_graph(program, backend):
    check(program, matrix(0), matrix(1), backend=backend)
    compiled = minidynamo.compile(program, backend=backend, fullgraph=True)
    assert layout(compiled(matrix(0), matrix(1))) == layout(program(matrix(0), matrix(1)))


broken = [
    lambda x: np.unique(x + 1) * 2,
    lambda x: x[x > 5] * 2,
    lambda x: np.where(x + 1 > 5)[0] + 1,
    lambda x: np.zeros((x > 5).sum()) + 1,
    lambda x: x[x[:, 0].argmax()] * 2,
    lambda x: x.sum(axis=(x > 99).sum()) + 1,
    lambda x: np.linalg.eigvals(x + 1) * 2,
    lambda x: x * float(x.sum()),
    lambda x: x * math.sqrt(x.max()),
    lambda x: x + 1 if x.sum() > 0 else x,
    lambda x: x + np.random.rand(4),
    lambda x: x * np.allclose(x, x + 1),
    lambda x: np.nan_to_num(x, copy=False) + 1,
    lambda x: (x + 1).tolist(),
    lambda x: f"{x.sum():.2f}",
]


@pytest.mark.parametrize("program", broken)
def test_what_depends_on_data_breaks(program):
    check(program, matrix(), graphs=None, breaks=None)
    assert_same(*(observe(f, matrix(3)) for f in (minidynamo.compile(program), program)))


class Subclass(np.ndarray):
    def __add__(self, other):
        return "not a sum"


@pytest.mark.parametrize(
    "array",
    [
        np.array([1, 2.5], dtype=object),
        np.array(["a", "b"]),
        np.ma.masked_array([1, 2], mask=[0, 1]),
        np.arange(2).view(Subclass),
        np.arange(2, dtype=">i4"),
    ],
    ids=["object", "string", "masked", "subclass", "big-endian"],
)
def test_other_arrays_behave_as_uncompiled(array):
    def twice(x):
        return x + x

    compiled = minidynamo.compile(twice)
    assert repr(compiled(array)) == repr(twice(array))
    assert minidynamo.stats().graphs == 0
    assert_same(compiled(matrix()), twice(matrix()))
    assert minidynamo.stats().graphs == 1


def test_guards_see_dtype_shape_strides_and_writability():
    compiled = minidynamo.compile(lambda x: x.T * 2)
    frozen = matrix()
    frozen.flags.writeable = False
    variants = [matrix(), matrix(dtype=np.float32), matrix(shape=(2, 8)), matrix().T, frozen]
    for array in variants * 2:
        assert_same(compiled(array), array.T * 2)
    assert minidynamo.stats().graphs == len(variants)


@pytest.mark.parametrize("kind", [float, int, np.float32])
def test_a_changing_number_is_an_input(kind):
    def decay(x, rate):
        return x * np.exp(-rate * 0.5) + rate

    compiled = minidynamo.compile(decay, fullgraph=True)
    for rate in map(kind, range(2, 20)):
        assert_same(compiled(matrix(), rate), decay(matrix(), rate))
    assert minidynamo.stats().graphs == 2


@pytest.mark.parametrize("kind", [float, np.float64])
def test_a_changing_scalar_is_still_a_constant_for_a_tensor_or_a_branch(kind):
    def scale(x, size):
        return x / np.sqrt(size) if size > 2 else x * math.log(size)

    compiled = minidynamo.compile(scale, fullgraph=True)
    for size in map(kind, (2, 3, 4, 2)):
        assert_same(compiled(torch.ones(3), size), scale(torch.ones(3), size))


@BACKENDS
def test_numpy_functions_take_cpu_tensors(backend):
    def determinants(x, y):
        return np.linalg.det(x) + np.linalg.det(y)

    x, y = (torch.from_numpy(matrix(seed)) for seed in (0, 1))
    check(determinants, x, y, backend=backend)
    check(lambda x: np.asarray(x.sin()) * 2, x, backend=backend, dynamic=True)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize(
    "program",
    [
        lambda x: np.mean(x, 1),
        lambda x: x.bfloat16().numpy(),
        lambda x: x.numpy() + np.ones(3),
        lambda x: x.numpy().astype(np.uint8) + 300,
    ],
)
def test_numpys_own_errors_reach_the_user(program, fullgraph):
    compiled = minidynamo.compile(program, fullgraph=fullgraph)
    got, want = (observe(each, torch.ones(2, 2))["value"] for each in (compiled, program))
    assert isinstance(want, Exception)
    assert (type(got), str(got)) == (type(want), str(want))


@BACKENDS
def test_a_helper_from_another_module_mixes_both_with_dynamic_shapes(backend):
    helpers = types.ModuleType("helpers")
    source = "import numpy\ndef mix(t, a):\n    return t * 2, numpy.cos(a) + t.sum().numpy()"
    exec(source, vars(helpers))

    def program(tensor):
        doubled, array = helpers.mix(tensor, np.zeros(10))
        if doubled.sum() > 0:
            return doubled + 1, array * 2
        return doubled - 1, array

    compiled = minidynamo.compile(program, dynamic=True, backend=backend)
    for tensor in (torch.ones(3), -torch.ones(5), torch.ones(7)):
        assert_same(compiled(tensor), program(tensor))
    assert (minidynamo.stats().graphs, minidynamo.stats().fallbacks) == (3, 0)


@BACKENDS
@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("strictness", ["outside", "inside", "filter"])
def test_a_floating_point_error_is_raised_once_and_after_earlier_writes(backend, size, strictness):
    def invert(x, log):
        x -= 1
        log.append("written")
        try:
            with np.errstate(**({"divide": "raise"} if strictness == "inside" else {})):
                return 1 / x
        except (FloatingPointError, RuntimeWarning) as error:
            return str(error)

    compiled = minidynamo.compile(invert, backend=backend)
    compiled(np.full(size, 3.0), [])
    with np.errstate(divide="raise" if strictness == "outside" else "warn"):
        with warnings.catch_warnings():
            warnings.simplefilter("error" if strictness == "filter" else "default")
            got, want = (observe(each, np.ones(size), []) for each in (compiled, invert))
    assert want["value"] == "divide by zero encountered in divide"
    assert_same(got, want)
    assert np.geterr()["divide"] == "warn"


@BACKENDS
def test_errstate_around_a_break(backend):
    def program(x):
        with np.errstate(all="ignore"):
            y = x / 0
            print(np.geterr()["divide"])
            return y * 0

    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        check(program, matrix(), graphs=2, breaks=None, backend=backend)


@BACKENDS
def test_a_bad_index_after_a_write_does_not_write_twice(backend):
    def program(x, index):
        x += 1
        return x[index]

    compiled = minidynamo.compile(program, backend=backend)
    for size in (4, 100_000):
        for index in ([0], [10**6]):
            assert_same(*(observe(f, np.zeros(size), np.array(index)) for f in (compiled, program)))


@BACKENDS
def test_inputs_that_overlap(backend):
    def program(x, y):
        x += 1
        return x * 2 + y

    def run(function, first, second):
        memory = np.arange(12.0)
        return function(memory[first], memory[second]), memory

    compiled = minidynamo.compile(program, backend=backend)
    for slices in [np.s_[:4, 4:8], np.s_[:4, 1:5], np.s_[:4, :4], np.s_[:4, 8:]]:
        assert_same(run(compiled, *slices), run(program, *slices))


def test_results_alias_their_inputs_as_in_eager():
    x = matrix()
    same, view, copy = minidynamo.compile(lambda x: (np.asarray(x), x[1:], x + 0))(x)
    assert same is x and view.base is x and not np.shares_memory(copy, x)


def test_a_callee_after_a_break_is_compiled():
    def helper(x):
        print("here")
        return x * 2

    check(lambda x: helper(x + 1), matrix(), graphs=2, breaks=1)


def test_long_lists_are_not_guarded_item_by_item():
    rows = matrix(shape=(100, 100)).tolist()
    explanation = minidynamo.explain(lambda rows: np.array(rows) * 2)(rows)
    assert_same(explanation.result, np.array(rows) * 2)
    assert explanation.graphs and len(explanation.guards) < 300


def test_a_broadcast_array_gives_no_warning():
    def program(x):
        return np.broadcast_arrays(x * 2, x[0])[1] + x

    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        assert_same(minidynamo.compile(program)(matrix()), program(matrix()))


@pytest.mark.parametrize(
    "program",
    [
        lambda x: np.corrcoef(x[0], x[1]) + np.cov(x[0], x[1]),
        lambda x: x[np.triu_indices(4, 1)].sum() * np.hanning(4),
        lambda x: np.delete(x, 0, 1),
    ],
)
def test_idioms_of_statistics_do_not_break(program):
    check(program, matrix())
