"""Each snapshot of nano passes its own checks and fails the next, and wrong answers are caught."""

import copy
import functools
import random
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TUTORIALS = Path(__file__).parents[2] / "tutorials"
sys.path += [str(TUTORIALS), str(TUTORIALS / "nano" / "checks")]

from grading.verdicts import load  # noqa: E402
from nano import demos, steps  # noqa: E402
from nano_gpt import GPT, VOCABULARY, train  # noqa: E402

each_step = pytest.mark.parametrize("step", steps.STEPS, ids=lambda step: step.name)


def checks_of(step):
    if step.name == "triton":
        pytest.importorskip("triton")
    path = TUTORIALS / "nano" / "checks" / f"{step.number:02}_{step.name}.py"
    checks = [value for name, value in runpy.run_path(path).items() if name.startswith("check_")]
    assert len(checks) >= 3
    return checks


def run(check, nano, seed=0):
    random.seed(seed)
    torch.manual_seed(seed)
    check(nano)


@pytest.fixture(scope="module")
def module_of(tmp_path_factory):
    """A nano, loaded as the grader loads a student's. Its file stays, since FX reads it."""

    def load_source(source):
        path = tmp_path_factory.mktemp("nano") / "nano.py"
        path.write_text(source, encoding="utf-8")
        return load(path, path.parent.name)

    return load_source


@pytest.fixture(scope="module")
def after(module_of):
    return functools.cache(lambda number: module_of(steps.snapshot(number)))


def test_the_starting_file_has_not_drifted():
    remedy = "run `python tutorials/nano/steps.py 0 > tutorials/exercises/nano.py`"
    assert (TUTORIALS / "exercises" / "nano.py").read_text("utf-8") == steps.snapshot(0), remedy


def test_the_last_snapshot_is_the_reference_and_is_short():
    source = steps.snapshot(10)
    assert source == steps.REFERENCE.read_text("utf-8")
    assert len(source.splitlines()) <= 1500
    borrowed = [line.split()[1] for line in source.splitlines() if "from minidynamo" in line]
    assert {name for name in borrowed if not name.startswith("minidynamo.cpython")} == {
        "minidynamo"
    }
    assert "from minidynamo import _runtime\n" in source


def test_a_snapshot_that_does_not_exist_is_refused():
    with pytest.raises(ValueError, match="no snapshot -1; they are 0 to 10"):
        steps.snapshot(-1)


def test_the_command_prints_a_snapshot():
    command = [sys.executable, TUTORIALS / "nano" / "steps.py", "3"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == steps.snapshot(3)


@each_step
def test_a_step_has_its_chapter_and_its_row_in_the_readme(step):
    assert (TUTORIALS / f"{step.chapter}.py").exists()
    readme = (TUTORIALS / "nano" / "README.md").read_text("utf-8")
    assert f"| {step.number} | {step.title} | [{step.chapter}](../{step.chapter}.py) |" in readme


@each_step
def test_a_snapshot_passes_its_own_checks(step, after):
    for check in checks_of(step):
        run(check, after(step.number))


@each_step
def test_the_snapshot_before_fails_every_check(step, after):
    for check in checks_of(step):
        with pytest.raises(NotImplementedError):
            run(check, after(step.number - 1))


@pytest.mark.slow
@each_step
def test_the_reference_passes_with_other_seeds(step, after):
    for check in checks_of(step):
        for seed in (1, 2, 3):
            run(check, after(10), seed)


# The step, a piece of the reference, and a mistake to put in its place.
MISTAKES = [
    (1, "if all(guard.holds(call)", "if not entry.guards or any(guard.holds(call)"),
    (1, "if place not in self.caches:", "if True:"),
    (1, ">= RECOMPILE_LIMIT", "> RECOMPILE_LIMIT"),
    (1, "if entry is None or entry.rewritten is None:", "if True:"),
    (1, "root = function.forward if", "root = function if"),
    (2, "dict(zip(keywords, args[split:], strict=True))", "{}"),
    (2, "(self.pop().value is None) ==", "(not self.pop().value) =="),
    (2, "is_constant(result) and function is not operator.setitem", "is_constant(result)"),
    (2, "if not is_constant(result):", "if False:"),
    (2, "if instruction.name not in OPCODES:", "if True:"),
    (3, "value.shape, value.stride(),", "value.shape,"),
    (3, "repr(value) if kind in (float, range, slice) else value", "value"),
    (3, "Guard(aliasing, list(objects), aliasing(*objects.values()))", ""),
    (3, "return is_torch_ordinary(), torch.is_grad_enabled(),", "return is_torch_ordinary(),"),
    (3, "in self.sources]) == self.expected", "in self.sources]) is None"),
    (3, "return self.stack.pop()\n", "return self.pop()\n"),
    (4, "sorted(frame.slots.keys() - free)", "sorted(frame.slots)"),
    (4, "if after not in cache.siblings:", "if True:"),
    (4, "[frame.slots[name] for name in names] + stack", "stack + [frame.slots[n] for n in names]"),
    (4, "[frame.slots[name] for name", "[frame.look_at(frame.slots[name]) for name"),
    (4, "stop = failure.step\n", "stop = 0\n"),
    (5, "in reversed(self):", "in self:"),
    (5, "if target is container and written_key == key:", "if written_key == key:"),
    (5, "for container, key, value in writes:", "for container, key, value in writes[::-1]:"),
    (5, "if target is container:", "if False:"),
    (5, "trace, write = frame.trace, frame.trace.journal.write", "raise Unsupported"),
    (6, "    trace.depth -= 1\n", ""),
    (6, "if trace.depth >= 40:", "if True:"),
    (6, "is_hookless, module.source).value:", "bool, module.source).value:"),
    (6, ' or hasattr(type(on_class.value), "__get__"):', ":"),
    (7, "self.views[base.untyped_storage()].clear()", "pass"),
    (7, " == layout_of(twin(*args, **kwargs)):", ":"),
    (7, "torch.reciprocal(torch.exp(-x) + 1)", "torch.exp(x) * torch.reciprocal(torch.exp(x) + 1)"),
    (7, "copy = base.clone()", "copy = base"),
    (7, "return fx.GraphModule({}, recorder.graph)\n\n\n# ---", "return graph_module\n\n\n# ---"),
    (8, "if other != shape and any(", "if shape is None and any("),
    (8, "torch.empty_strided(x.shape, x.stride(), dtype", "torch.empty(x.shape, dtype"),
    (8, 'np.errstate(all="ignore")', "contextlib.nullcontext()"),
    (8, "join(groups, functools.partial(make_kernel, target=target))", "graph_module"),
    (9, "[node for node in forward if node in needed]", "forward"),
    (9, "if torch.is_grad_enabled() or not", "if not"),
    (9, "if torch.is_grad_enabled() or not", "if True or not"),
    (9, 'torch.empty_like(ctx.plan.tangent, device="cpu").copy_(tangent)', "tangent"),
    (10, "example.shape == shape and example.is_contiguous()", "example.shape == shape"),
    (10, "mask = index < {math.prod(shape)}", "mask = index < {math.prod(shape) - 1}"),
    (10, "tl.program_id(0).to(tl.int64) * BLOCK + ", ""),
]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "right", "wrong"), MISTAKES)
def test_a_wrong_answer_is_caught(number, right, wrong, module_of):
    source = steps.snapshot(number)
    assert source.count(right) == 1
    nano = module_of(source.replace(right, wrong))
    checks = checks_of(steps.STEPS[number - 1])
    with pytest.raises(Exception) as caught:
        for check in checks:
            run(check, nano)
    assert caught.type is not NotImplementedError


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numpy", "triton"])
def test_a_gpt_learns_with_the_losses_of_eager(backend, after):
    if backend == "triton":
        pytest.importorskip("triton")
    nano, model = after(10), GPT(depth=1 if backend == "triton" else 2)
    count = 4 if backend == "triton" else 40
    batches = [(torch.randint(99, (4, 1)) + torch.arange(9)) % VOCABULARY for _ in range(count)]
    nano.stats.clear()
    ours = train(nano.compile(copy.deepcopy(model), backend=backend), batches, seed=0)
    torch.testing.assert_close(ours, train(model, batches, seed=0), rtol=1e-3, atol=1e-4)
    assert [nano.stats[name] for name in ("graphs", "breaks", "backwards")] == [1, 0, 1]
    assert nano.stats["launches"] >= 2 * count
    assert backend == "triton" or ours[-1] < ours[0] / 4


@pytest.mark.slow
@each_step
def test_a_demo_runs_on_its_snapshot_and_says_what_is_missing_before(step, after, tmp_path, capsys):
    if step.name == "triton":
        pytest.importorskip("triton")
    assert demos.demo(step.number, after(step.number - 1)) is None
    printed = capsys.readouterr().out
    assert any(f"`{name}` is not written" in printed for name in step.functions)
    diagram = demos.demo(step.number, after(step.number))
    assert "not written" not in capsys.readouterr().out
    for _ in range(2):  # A demo that is run again replaces its picture.
        diagram.save(tmp_path / "demo.svg")
    assert (tmp_path / "demo.svg").read_text("utf-8").count('class="edge"') >= 2
