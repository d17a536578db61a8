"""Threads, tasks, processes, and the ends of the stack and of the interpreter."""

import asyncio
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import assert_same
from runtime.processes import run_script
from torch import nn

import minidynamo


def broken(x, n):
    y = (x * n).sin()
    minidynamo.graph_break()
    return y + 1 if y.sum() > 0 else y - 1


@pytest.fixture
def in_eight_threads():
    def run(work):
        barrier = threading.Barrier(8)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda n: (barrier.wait(), work(n)), range(8)))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield run
    sys.setswitchinterval(interval)


def test_threads_compile_a_function_once(in_eight_threads):
    compiled = minidynamo.compile(broken, backend="numpy")

    def work(n):
        x = torch.full((9,), n - 3.5)
        for _ in range(100):
            assert_same(compiled(x, 0.5), broken(x, 0.5))

    in_eight_threads(work)
    assert minidynamo.stats().graphs == 4 and minidynamo.stats().recompiles == 0


@pytest.mark.needs("nn")
def test_threads_with_their_own_sizes_and_grad_modes_share_a_model(in_eight_threads):
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4))
    compiled = minidynamo.compile(model, backend="numpy")

    def work(n):
        for rows in (2 + n, 3 + n, 2 + n):
            with torch.set_grad_enabled(n % 2 == 0):
                x = torch.randn(rows, 4, requires_grad=True)
                got, want = compiled(x), model(x)
                assert_same(got, want)
                assert torch.is_grad_enabled() == (n % 2 == 0)
                if got.requires_grad:
                    assert_same(*(torch.autograd.grad(each[0, 0], x) for each in (got, want)))

    in_eight_threads(work)
    assert minidynamo.stats().kernels and not minidynamo.stats().fallbacks


@pytest.mark.needs("views")
def test_threads_reset_and_watch_while_others_compile(in_eight_threads):
    from minidynamo.views.calls import calls_of
    from minidynamo.views.watching import recording_calls

    x = torch.ones(3)

    def work(n):
        for turn in range(12):
            if n == 0:
                minidynamo.reset()
            fresh = eval(f"lambda x: broken(x, {turn % 2})", globals())
            with recording_calls() as record:
                assert_same(minidynamo.compile(fresh, backend="eager")(x), fresh(x))
            assert [len([*call.walk()]) for call in calls_of(record)] == [2]

    in_eight_threads(work)


@pytest.mark.parametrize("where", ["call", "backend"])
def test_reset_during_a_call(where):
    def backend(graph, inputs):
        if where == "backend":
            minidynamo.reset()
        graphs.append(graph)
        return graph.forward

    def function(x):
        for _ in range(3):
            x = x * 2
            reset()
        return x + 1

    graphs, reset = [], minidynamo.disable(minidynamo.reset)
    compiled = minidynamo.compile(function, backend=backend)
    assert [compiled(torch.ones(())) for _ in range(2)] == [9, 9] and len(graphs) >= 4


def test_nested_compiled_calls_and_a_backend_that_calls_one():
    inner, x = minidynamo.compile(broken, backend="numpy"), torch.ones(3)

    def backend(graph, inputs):
        assert_same(inner(x, 3), broken(x, 3))
        return graph.forward

    outer = minidynamo.compile(lambda x: inner(inner(x + 1, 2), 2) * 2, backend=backend)
    for _ in range(2):
        assert_same(outer(x), broken(broken(x + 1, 2), 2) * 2)
    assert minidynamo.stats().kernels


def test_asyncio_tasks_inside_and_outside_compiled_calls():
    compiled, x = minidynamo.compile(broken), torch.ones(3)

    async def task(function, n):
        await asyncio.sleep(0)
        first = function(x, n)
        return first + await asyncio.to_thread(function, x, n)

    async def main(function):
        return await asyncio.gather(*(task(function, n) for n in range(4)))

    want = asyncio.run(main(broken))
    assert_same(asyncio.run(main(compiled)), want)
    graphs = minidynamo.stats().graphs
    assert_same(asyncio.run(minidynamo.compile(main)(broken)), want)
    around = minidynamo.compile(lambda: asyncio.run(main(broken)), backend="eager")
    assert_same(around(), want)
    assert minidynamo.stats().graphs > graphs > 0


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_after_kernels_have_run_and_while_another_thread_compiles(tmp_path):
    script = """
    import shutil, signal
    def work(x):
        return (x * 2).sin() + 1
    large = torch.ones(1 << 20)
    has_c = shutil.which("cc") and "c" in minidynamo.list_backends()
    backends = ["numpy", "c"] if has_c else ["numpy"]
    compiled = [minidynamo.compile(work, backend=each) for each in backends]
    want = work(large)[0]
    def right(results):
        return all(abs(each[-1] - want) < 1e-5 for each in results)
    assert right(each(large) for each in compiled)

    def in_child():
        signal.alarm(200)
        fresh = minidynamo.compile(lambda x: work(x), backend="numpy")
        return right(each(large) for each in (*compiled, fresh)) and gc.isenabled()
    def fork():
        if (child := os.fork()) == 0:
            os._exit(not in_child())
        return os.waitpid(child, 0)[1]

    entered, release = threading.Event(), threading.Event()
    def slow(graph, inputs):
        entered.set(), release.wait()
        return graph.forward
    thread = threading.Thread(target=minidynamo.compile(work, backend=slow), args=(large,))
    thread.start(), entered.wait()
    print(fork())
    release.set(), thread.join()
    print(minidynamo.compile(fork)())

    class Data(torch.utils.data.Dataset):
        __len__ = lambda self: 4
        __getitem__ = lambda self, index: torch.tensor(in_child())
    loader = torch.utils.data.DataLoader(Data(), num_workers=2, multiprocessing_context="fork")
    print(all(loader), minidynamo.compile(lambda: all(loader))())
    """
    assert run_script(script, tmp_path) == ["0", "0", "True", "True"]


@pytest.mark.slow
def test_the_interpreter_exits_with_compiled_calls_still_to_come(tmp_path):
    script = """
    import atexit
    @minidynamo.compile(backend="numpy")
    def function(x):
        minidynamo.graph_break()
        return x + 1
    x = torch.ones(())
    class Late:
        def __del__(self, function=function, x=x, write=os.write):
            write(1, b"%d %d " % (function(x), function(x.long() * 2)))
    late = Late()
    atexit.register(lambda: print(int(function(x.double())), flush=True))
    inside = threading.Event()
    def wait():
        inside.set()
        threading.Event().wait()
    threading.Thread(target=minidynamo.compile(wait), daemon=True).start()
    inside.wait(), function(x)
    sys.modules["holder"] = type(sys)("holder")
    sys.modules["holder"].late, late = late, None
    minidynamo.compile(lambda: sys.exit(0))()
    """
    assert run_script(script, tmp_path) == ["2", "2", "3"]


@pytest.mark.slow
def test_deep_recursion_gives_pythons_result_or_its_error(tmp_path):
    script = """
    def down(x, n):
        return x + 1 if n == 0 else down(x, n - 1)
    @minidynamo.compile(backend="eager")
    def again(n):
        minidynamo.graph_break()
        return n and again(n - 1)
    compiled, x = minidynamo.compile(down, backend="eager"), torch.ones(())
    def attempt(function, *args):
        try:
            print(int(function(*args)))
        except RecursionError:
            print("error")
    def in_a_thread(*args):
        thread = threading.Thread(target=attempt, args=args)
        thread.start(), thread.join()

    attempt(compiled, x, 900), attempt(compiled, x, 5000), attempt(again, 5000)
    sys.setrecursionlimit(2_000_000)
    attempt(compiled, x, 100_000), attempt(again, 1_000_000)
    # The hook is the whole interpreter's, so it costs other threads their C stack too.
    minidynamo.compile(in_a_thread)(down, x, 1_000_000)
    threading.stack_size(512 * 1024)
    in_a_thread(again, 1_000_000), in_a_thread(compiled, x, 20)
    """
    assert run_script(script, tmp_path) == "2 error error 2 error error error 2".split()
