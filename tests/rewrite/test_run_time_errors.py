"""An op that fails on its data reaches the user's handler, after the effects that precede it."""

import pytest
import torch
from harness import assert_same, check, observe

import minidynamo
from minidynamo import driver

BACKENDS = pytest.mark.parametrize("backend", ["eager", "numpy"])


def lookup(table, index, log):
    log.append("before")
    table.mul_(2)
    noise = torch.rand(3)
    try:
        with torch.no_grad(), torch.autocast("cpu"):
            return table[index] + noise[0]
    except IndexError:
        log.append("handled")
        return noise, torch.rand(1), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")


@pytest.mark.needs("polyfills")
@BACKENDS
@pytest.mark.parametrize("index", [1, 7])
def test_the_segment_runs_again_with_everything_undone(backend, index):
    check(lookup, torch.ones(3), torch.tensor([index]), [], backend=backend)


@pytest.mark.needs("polyfills")
@BACKENDS
def test_a_large_input_is_not_copied_but_breaks_the_graph(backend):
    arguments = torch.ones(100_000), torch.tensor([10**6]), []
    check(lookup, *arguments, backend=backend, breaks=1, graphs=None)


@BACKENDS
def test_an_uncaught_error_has_eagers_traceback(backend):
    def divide(a, b):
        return a // b

    def function(a, b):
        print("resumed")
        return divide(a + 1, b)

    arguments = torch.tensor([1]), torch.tensor([0])
    check(function, *arguments, backend=backend, breaks=1, graphs=None, raises=True)


@pytest.mark.needs("polyfills")
@BACKENDS
def test_inference_mode_ends_when_its_body_fails(backend):
    def function(x, index):
        with torch.inference_mode():
            return (x + 1)[index]

    check(function, torch.ones(2), torch.tensor([5]), backend=backend, graphs=None, raises=True)
    assert not torch.is_inference_mode_enabled() and torch.is_grad_enabled()


def test_wrong_shapes_raise_eagers_error():
    check(lambda x: (x + 1) @ x, torch.ones(2, 3), breaks=1, raises=True)


@pytest.mark.needs("polyfills")
def test_fullgraph_lets_the_users_own_exception_through():
    def function(x, strict):
        if strict:
            raise ValueError("no")
        return x + 1

    compiled = minidynamo.compile(function, fullgraph=True)
    for strict in (True, False, True):
        assert_same(
            observe(compiled, torch.ones(1), strict), observe(function, torch.ones(1), strict)
        )
    assert minidynamo.stats().graphs == 1


def test_fullgraph_lets_an_ops_own_error_through():
    with pytest.raises(RuntimeError, match="size mismatch"):
        minidynamo.compile(lambda x: x @ torch.ones(3), fullgraph=True)(torch.ones(2, 2))


@pytest.mark.needs("polyfills")
def test_writing_to_a_new_inference_tensor_reaches_the_handler():
    def function(x):
        with torch.inference_mode():
            y = x * 2
        try:
            y.add_(1)
        except RuntimeError:
            return "refused"

    check(function, torch.ones(2), backend="numpy", breaks=1)


def test_an_interrupt_while_compiling_a_resume_point_runs_finally(monkeypatch):
    def function(x, log):
        try:
            minidynamo.graph_break()
            return x + 1
        finally:
            log.append("finally")

    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(driver.Compiler, "call_backend", interrupt)
    log = []
    with pytest.raises(KeyboardInterrupt):
        minidynamo.compile(function)(torch.ones(1), log)
    assert log == ["finally"]
    monkeypatch.undo()
    assert minidynamo.compile(function)(torch.ones(1), log) == 2
