"""The conformance cases on our own targets, which must leave nothing to ATen."""

import pytest
import torch

from minidynamo import extend
from minidynamo.codegen.conformance.cases import cases
from minidynamo.codegen.ops import FOLDS, OPS
from minidynamo.codegen.targets import TARGETS

CASES = cases()
THROUGH_THE_TRACER = ["symbolic sizes", "gradients"]


@pytest.mark.parametrize("name", [name for name in CASES if name not in THROUGH_THE_TRACER])
def test_case(check, name):
    case = CASES[name]
    is_integer_division = name.startswith("division") and "int" in name
    left = ["clamp"] if name == "extremes of uint8" else []  # Its limit of -1 does not fit.
    unfused = None if is_integer_division and check.device != "cpu" else left
    kernels = 1 if name.startswith("size") else None
    check(case.function, *case.inputs, exact=case.exact, kernels=kernels, unfused=unfused)


@pytest.mark.parametrize("name", THROUGH_THE_TRACER)
def test_case_through_the_tracer(check, name):
    verdict = extend.conformance(check.target, name, device=check.device)[name]
    assert verdict.error is None and verdict.kernels and not verdict.left_to_aten


@pytest.mark.slow
def test_the_cases_use_every_kind_of_statement(monkeypatch):
    plain, used = TARGETS.find("numpy"), set()

    def print_kernel(kernel, signature):
        used.update(statement.op for statement in kernel.body)
        return plain.print_kernel(kernel, signature)

    monkeypatch.setitem(TARGETS, "numpy", plain._replace(print_kernel=print_kernel))
    assert extend.conformance("numpy").wrong == []
    every = {*OPS, *FOLDS, "load", "store", "constant", "argument", "position", "cast"}
    assert every - used == {"floor_divide"}  # Only NumPy programs have it.


def test_a_backend_that_is_no_target_is_judged_too():
    def off_by_one(graph, example_inputs):
        return lambda *inputs: [each + 1 for each in graph(*inputs)]

    def raising(graph, example_inputs):
        raise KeyError("no such op")

    state = torch.get_rng_state()
    assert "right  the backend ran" in str(extend.conformance("eager", "pieces"))
    assert extend.conformance(off_by_one, "pieces|softmax").wrong == ["softmax", "pieces"]
    assert "no such op" in extend.conformance(raising, "pieces")["pieces"].error
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(ValueError, match="no case matches 'peices'.*pieces"):
        extend.conformance("eager", "peices")


def test_a_case_is_found_by_a_name_with_brackets():
    assert [*extend.conformance("eager", "size (0,)")] == ["size (0,)"]
