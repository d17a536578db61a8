"""Programs that must behave the same compiled. Each stands for a kind of fault."""

import functools
import inspect

import pytest
from cases import python_semantics, tensor_semantics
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
