import gc
import subprocess
import sys
import threading
import weakref

import torch
from harness import Graphs, of_kind

import minidynamo
from minidynamo import events
from minidynamo.events.tracing import FrameCompiled


def helper(x):
    return x.sin()


def test_the_hook_is_only_on_inside_compiled_calls():
    minidynamo.compile(lambda x: x + 1)(torch.ones(1))
    helper(torch.ones(1))
    assert minidynamo.stats().frames == 1


def test_callees_of_uncompiled_code_are_compiled_but_libraries_are_not_started_on():
    def function(x):
        exec("")  # With a break, this makes the frame run uncompiled.
        return torch.nn.Softplus()(helper(x))

    with events.recording() as record:
        minidynamo.compile(function)(torch.ones(1))
    assert [frame.name for frame in of_kind(record, FrameCompiled)] == ["helper"]


def test_printing_a_tensor_compiles_none_of_torchs_helpers():
    with events.recording() as record:
        minidynamo.compile(lambda x: print(x.mean()))(torch.ones(2))
    assert {frame.location.filename for frame in of_kind(record, FrameCompiled)} == {__file__}


def test_another_thread_is_not_hooked():
    def function(x):
        thread = threading.Thread(target=helper, args=(x,))
        thread.start()
        thread.join()
        return x + 1

    graphs = Graphs()
    minidynamo.compile(function, backend=graphs)(torch.ones(1))
    assert len(graphs) == 1 and "sin" not in graphs[0].code


def test_threads_share_compiled_code():
    def function(x):
        minidynamo.graph_break()
        return x * 2 + 1

    compiled, results = minidynamo.compile(function, backend="numpy"), []

    def work(n):
        results.append(all(compiled(torch.full((9,), n)).sum() == 18 * n + 9 for _ in range(200)))

    threads = [threading.Thread(target=work, args=(n,)) for n in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 8 and minidynamo.stats().graphs == 1


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096


def test_a_million_calls_change_no_reference_count_and_grow_no_memory():
    captured = object()

    def function(first, *rest, flag, **others):
        if flag == 1:
            return first, rest, captured
        try:
            minidynamo.graph_break()
            if flag == 3:
                raise KeyError(first)
        finally:
            others.clear()
        return first, captured

    compiled, token = minidynamo.compile(function, dynamic=False), object()

    def call(times):
        for _ in range(times // 10):
            for flag in (1, 1, 1, 1, 1, 1, 1, 1, 2, 3):  # A return, a hand-off and an exception.
                try:
                    compiled(token, token, flag=flag, other=token)
                except KeyError:
                    pass

    def measure():
        gc.collect()
        watched = (token, captured, function, function.__code__, compiled, globals(), KeyError)
        return [sys.getrefcount(each) for each in watched], sys.getallocatedblocks()

    call(10_000)
    frames, (counts, blocks) = minidynamo.stats().frames, measure()
    resident = resident_bytes() if sys.platform == "linux" else 0
    call(1_000_000)
    assert measure()[0] == counts
    assert measure()[1] - blocks < 100
    assert not resident or resident_bytes() - resident < 1 << 20
    assert minidynamo.stats().frames == frames > 3


def test_compiled_code_keeps_no_function_module_or_class_alive():
    namespace = {"torch": torch}
    exec(
        "class Model(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        for _ in range(2):\n"
        "            print(end='')\n"
        "            x = super().forward(x)\n"
        "        return x\n",
        namespace,
    )
    model = namespace["Model"](2, 2)
    minidynamo.compile(model)(torch.ones(2))
    assert minidynamo.stats().graphs
    watched = (model, model.weight, type(model), model.forward.__code__)
    references = [weakref.ref(each) for each in watched]
    del model, namespace, watched
    gc.collect(), gc.collect()
    assert [each() for each in references] == [None] * 4


def test_deep_recursion_gives_pythons_result_or_its_error():
    script = """
import sys, torch, minidynamo
def down(x, n):
    return x + 1 if n == 0 else down(x, n - 1)
@minidynamo.compile(backend="eager")
def again(n):
    minidynamo.graph_break()
    return n and again(n - 1)
compiled = minidynamo.compile(down, backend="eager")
assert compiled(torch.ones(()), 900) == 2
for call in (lambda: compiled(torch.ones(()), 5000), lambda: again(5000)):
    try: call()
    except RecursionError: print("error")
sys.setrecursionlimit(200_000)
assert compiled(torch.ones(()), 100_000) == 2
try: again(100_000)
except RecursionError: print("error")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["error"] * 3), done.stderr[-2000:]
