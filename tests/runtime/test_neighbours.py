"""Other tools that hook into the interpreter work in the same process."""

import cProfile
import pstats

import pytest
import torch
from harness import assert_same
from runtime.debugging import debug
from runtime.processes import run_script

import minidynamo


def noted(x):
    return x


def branch(x):
    y = minidynamo.disable(noted)(x + 1)
    return y * 2 if y.sum() > 0 else y


X = torch.ones(3)


def test_cprofile_counts_calls_on_both_sides_of_the_hook():
    compiled, profile = minidynamo.compile(branch, backend="numpy"), cProfile.Profile()
    results = profile.runcall(lambda: [compiled(X) for _ in range(5)])
    assert_same(results, [branch(X) for _ in range(5)])
    counts = {name: calls for (_, _, name), (calls, *_) in pstats.Stats(profile).stats.items()}
    assert counts["noted"] == 5 and minidynamo.stats().kernels


def test_pdb_stops_in_what_runs_natively_and_sees_the_users_stack():
    compiled = minidynamo.compile(branch)
    commands = [f"break {__file__}:{noted.__code__.co_firstlineno + 1}", "continue"]
    commands += ["p x.tolist()", "up", "continue"]
    result, _, output = debug(commands, lambda: compiled(X))
    assert "[2.0, 2.0, 2.0]" in output and "branch()\n-> y = minidynamo.disable" in output
    assert_same(result, branch(X))
    assert minidynamo.stats().graphs


@pytest.mark.slow
def test_breakpoint_inside_a_compiled_function_under_coverage(tmp_path):
    coverage = pytest.importorskip("coverage")
    script = """
    import io, pdb
    @minidynamo.disable
    def native(x):
        return x + 1  # seen
    @minidynamo.compile
    def function(x, stop):
        y = native(x * 2)
        if stop:
            breakpoint()
        return y * 3
    print(int(function(torch.ones(()), False)))  # seen
    def stop():
        session = pdb.Pdb(stdin=io.StringIO("p int(y)\\ncontinue\\n"), stdout=output, nosigint=True)
        session.set_trace(sys._getframe(1))
    output, sys.breakpointhook = io.StringIO(), stop
    print(int(function(torch.ones(()), True)), "(Pdb) 3" in output.getvalue())
    print(minidynamo.stats().graphs > 2)
    """
    options = "-m", "coverage", "run", "--include=script.py"
    assert run_script(script, tmp_path, *options) == ["9", "9", "True", "True"]
    data, path = coverage.CoverageData(str(tmp_path / ".coverage")), tmp_path / "script.py"
    data.read()
    seen = {n for n, line in enumerate(path.read_text().split("\n"), 1) if "# seen" in line}
    assert seen <= set(data.lines(str(path)))


@pytest.mark.slow
def test_the_real_torch_compile_beside_inside_and_around(tmp_path):
    script = """
    from torch._dynamo.utils import counters
    def counting(graphs):
        return lambda graph, inputs: graphs.append(graph) or graph.forward
    def fresh(inner):
        names = {"inner": inner}
        exec("def function(x):\\n y = inner(x + 1)\\n print(end='')\\n return y * 2", names)
        return names["function"]
    x, our_graphs, their_graphs = torch.ones(()), [], []
    def ours(inner):
        return minidynamo.compile(fresh(inner), backend=counting(our_graphs))
    def theirs(inner):
        return torch.compile(fresh(inner), backend=counting(their_graphs))
    def report(function):
        our_graphs.clear(), their_graphs.clear(), counters.clear()
        print(int(function(x)), int(function(x)), bool(our_graphs), bool(their_graphs))
        assert counters["frames"]["total"] < 12, "Dynamo compiled minidynamo itself"

    report(ours(abs)), report(theirs(abs)), report(ours(theirs(abs))), report(theirs(ours(abs)))
    report(ours(theirs(ours(abs))))

    # Each hook is installed over the other, and they leave in the wrong order.
    def parked(compile):
        inside, release = threading.Event(), threading.Event()
        wait = torch.compiler.disable(lambda x: inside.set() or release.wait() and x)
        thread = threading.Thread(target=compile(wait), args=(x,))
        thread.start(), inside.wait()
        return lambda: (release.set(), thread.join())
    leave_ours = parked(lambda wait: minidynamo.compile(lambda x: wait.__wrapped__(x)))
    leave_theirs = parked(theirs)
    leave_ours(), report(ours(abs)), leave_theirs()
    report(ours(abs)), report(theirs(abs))
    """
    ours, theirs, both = "4 4 True False", "4 4 False True", "12 12 True True"
    expected = [ours, theirs, both, both, "32 32 True True", ours, ours, theirs]
    assert run_script(script, tmp_path) == " ".join(expected).split()
