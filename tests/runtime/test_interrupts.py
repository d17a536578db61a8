"""Ctrl-C, at any moment, leaves `finally` blocks run and the compiler usable."""

import collections
import gc
import itertools
import signal
import sys

import pytest
import torch
from harness import assert_same

import minidynamo
from minidynamo import events
from minidynamo.cache.code_cache import Start, all_caches


def guarded(x, state):
    state.clear()
    try:
        begin(state)
        with torch.no_grad():
            y = (x * 2).sin()
        for _ in range(2):
            minidynamo.graph_break()
            y = y + x
        return y
    finally:
        end(state)


@minidynamo.disable
def begin(state):
    state["open"] = True


@minidynamo.disable
def end(state):
    state["open"] = False


def interrupt(number, function, *args, only=""):
    """Raise at the start of the Python call with that number, where CPython looks for signals."""
    calls, before = itertools.count(), sys.getprofile()

    def profile(frame, event, argument):
        is_users = frame.f_code.co_filename == __file__
        counts = event == "call" and not is_users and frame.f_code.co_qualname.endswith(only)
        if counts and next(calls) == number:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        function(*args)
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(before)
    return next(calls)


def assert_usable(compiled, x, state):
    assert not state.get("open")
    assert torch.is_grad_enabled() and gc.isenabled() and not events.watching()
    assert not torch._C._len_torch_dispatch_stack() and not torch._C._len_torch_function_stack()
    assert not all_caches.lock._is_owned()
    assert_same(compiled(x, state), guarded(x, {}))
    assert minidynamo.stats().kernels and not minidynamo.stats().fallbacks


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_at_many_moments_of_compiling():
    compiled, x, state = minidynamo.compile(guarded, backend="numpy"), torch.ones(3), {}
    compiled(x, state), minidynamo.reset()
    total = interrupt(-1, compiled, x, state)
    for number in range(0, total, total // 60):
        minidynamo.reset()
        interrupt(number, compiled, x, state)
        assert_usable(compiled, x, state)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_as_a_fake_mode_ends():
    compiled, x, state = minidynamo.compile(guarded, backend="numpy"), torch.ones(3), {}
    total = interrupt(-1, compiled, x, state, only="FakeMode.__exit__")
    assert total > 2
    for number in range(total):
        minidynamo.reset()
        interrupt(number, compiled, x, state, only="FakeMode.__exit__")
        assert not torch._C._autograd._saved_tensors_hooks_set_tracing(False)
        assert_usable(compiled, x, state)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_as_any_block_of_the_compiler_ends():
    compiled, x, state = minidynamo.compile(guarded, backend="numpy"), torch.ones(3), {}
    compiled(x, state), minidynamo.reset()
    for number in range(interrupt(-1, compiled, x, state, only="__exit__")):
        minidynamo.reset()
        interrupt(number, compiled, x, state, only="__exit__")
        assert_usable(compiled, x, state)


def test_generated_code_has_its_cache_before_it_first_runs():
    """Making one runs Python, and an interrupt there would belong to no frame of the user's."""

    def profile(frame, event, argument):
        if event == "call" and frame.f_code is Start.__init__.__code__:
            makers[frame.f_locals["code"].co_name].append(frame.f_back.f_code.co_name)

    makers, before = collections.defaultdict(list), sys.getprofile()
    compiled = minidynamo.compile(guarded, backend="eager")
    sys.setprofile(profile)
    try:
        compiled(torch.ones(3), {})
    finally:
        sys.setprofile(before)
    assert len(makers["guarded"]) > 2 and set(makers["guarded"][1:]) == {"new_stub"}


def test_at_every_call_of_running():
    compiled, x, state = minidynamo.compile(guarded, backend="numpy"), torch.ones(3), {}
    compiled(x, state)
    total = interrupt(-1, compiled, x, state)
    assert total > 10
    for number in range(total):
        interrupt(number, compiled, x, state)
        assert_usable(compiled, x, state)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_by_real_signals():
    def endless(x, state):
        try:
            begin(state)
            while True:
                minidynamo.graph_break()
                x = x + 1
        finally:
            end(state)

    compiled, state = minidynamo.compile(endless, backend="eager"), {}
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(60):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.004, 0.5)  # A finalizer may swallow one.
                try:
                    compiled(torch.ones(3), state)
                finally:
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            assert not state.get("open")
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert minidynamo.stats().graphs and state == {"open": False}
