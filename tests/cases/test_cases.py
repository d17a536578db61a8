"""Programs that must behave the same compiled. Each stands for a kind of fault."""

import functools
import inspect

import pytest
from cases import exactness, outside_state, python_semantics, tensor_semantics
from harness import assert_same, name_of, observe

import minidynamo


def cases_in(module, prefix=""):
    return [
        case
        for name, case in vars(module).items()
        if inspect.isfunction(case) and case.__module__ == module.__name__
        if name.startswith(prefix) and not name.startswith("_")
    ]


def compare(case, **options):
    got = observe(lambda: case(functools.partial(minidynamo.compile, **options)))
    want = observe(lambda: case(lambda function: function))
    for side in (got, want):
        if isinstance(side["value"], Exception):
            raise side["value"]
    assert_same(got, want)
    assert minidynamo.stats().fallbacks == 0


@pytest.mark.parametrize("case", cases_in(python_semantics), ids=name_of)
def test_python_semantics(case):
    compare(case)
    assert minidynamo.stats().graphs


@pytest.mark.parametrize("backend", ["auto", "numpy", "c"])
@pytest.mark.parametrize("case", cases_in(tensor_semantics, "tensor_"), ids=name_of)
def test_tensor_semantics(case, backend):
    compare(case, backend=backend)
    assert minidynamo.stats().graphs


@pytest.mark.slow
@pytest.mark.parametrize("case", cases_in(tensor_semantics, "tensor_"), ids=name_of)
def test_tensor_semantics_in_tritons_interpreter(case, stub_gpu):
    compare(case, backend="triton")
    assert minidynamo.stats().graphs


@pytest.mark.parametrize("case", cases_in(tensor_semantics, "grad_"), ids=name_of)
def test_gradients(case):
    compare(case)
    assert minidynamo.stats().graphs


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("case", cases_in(tensor_semantics, "shape_"), ids=name_of)
def test_dynamic_shapes(case, dynamic):
    compare(case, dynamic=dynamic, backend="numpy")
    assert minidynamo.stats().kernels


@pytest.mark.parametrize("backend", ["auto", "numpy", "c"])
@pytest.mark.parametrize("case", cases_in(tensor_semantics, "numpy_"), ids=name_of)
def test_numpy_programs_keep_their_meaning(case, backend):
    compare(case, backend=backend)
    assert minidynamo.stats().graphs


WITH_KERNELS = [
    *cases_in(exactness, ("tensor_", "numpy_", "grad_of_")),
    outside_state.thread_rows_of_a_shared_result,
    outside_state.grad_activations_kept_in_bfloat16_with_dropout,
    outside_state.float_learning_rate_overflows,
    outside_state.numpy_write_through_ravel_of_a_mixed_order_result,
    outside_state.warning_made_an_error_for_this_module,
]
OTHERS = [
    case for case in cases_in(exactness) + cases_in(outside_state) if case not in WITH_KERNELS
]


@pytest.mark.parametrize("backend", ["auto", "numpy", pytest.param("c", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", WITH_KERNELS, ids=name_of)
def test_kernels_are_exact(case, backend):
    compare(case, backend=backend)
    assert minidynamo.stats().graphs


@pytest.mark.parametrize("case", OTHERS, ids=name_of)
def test_state_outside_the_graph(case):
    compare(case)
    # Anomaly mode must see each op's own derivative, so nothing is compiled under it.
    is_eager = case is exactness.grad_anomaly_mode_sees_a_nan_that_is_masked_later
    assert minidynamo.stats().graphs or is_eager
