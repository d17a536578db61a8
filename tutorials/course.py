"""What the chapters share: ways to show code, diagrams and timings in a terminal or a notebook.

Nothing here is a part of the compiler, and no chapter needs you to have read it.
"""

import contextlib
import inspect
import logging
import math
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import textwrap
import timeit
import traceback
import warnings
from pathlib import Path

import numpy
import torch
from grading.exercises import everything, exercises_of
from grading.snapshots import write_snapshot
from grading.verdicts import load

import minidynamo

CHECKOUT = Path(__file__).resolve().parents[1]
IS_INSTALLED = CHECKOUT.name == "minidynamo_course"  # By pip, as setup.py describes.
IN_NOTEBOOK = "ipykernel" in sys.modules and sys.modules["IPython"].get_ipython() is not None

warnings.filterwarnings("ignore", "IProgress not found")  # Of progress bars that nobody shows.
if IN_NOTEBOOK:
    from IPython import get_ipython
    from IPython.display import display

    minidynamo.load_ipython_extension(get_ipython())


def show(code, language="python"):
    """Print code. A notebook highlights it."""
    if IN_NOTEBOOK:
        fenced = f"````{language}\n{code.rstrip()}\n````"
        display({"text/markdown": fenced, "text/plain": code}, raw=True)
    else:
        print(code.rstrip(), end="\n\n")


def source_of(name):
    """The file and the source of `package.module.function`, or of `runtime/file.c:function`."""
    if ".c:" in name:
        file, function = name.split(":")
        comment = r"(^/\*((?!\*/).)*\*/\n)?"
        definition = rf"^\w[^\n]*\b{function}\([^;{{]*\{{\n.*?^\}}"
        text = (CHECKOUT / file).read_text(encoding="utf-8")
        if not (found := re.search(comment + definition, text, re.DOTALL | re.MULTILINE)):
            raise LookupError(f"{file} defines no function {function}")
        return file, found[0]
    found = inspect.unwrap(pkgutil.resolve_name(name))
    module = inspect.getmodule(found)
    file = f"{module.__name__}.__init__" if hasattr(module, "__path__") else module.__name__
    file = file.removeprefix("minidynamo.")
    file = file if file.startswith(("codegen.", "torch.")) else f"minidynamo.{file}"
    return file.replace(".", "/") + ".py", textwrap.dedent(inspect.getsource(found))


def quote(*names):
    """Show functions or classes by name, as they are in the source today."""
    for name in names:
        try:
            file, source = source_of(name)
        except (AttributeError, ImportError, LookupError, FileNotFoundError):
            whose = f"torch {torch.__version__}" if name.startswith("torch.") else "This minidynamo"
            print(f"{whose} has no {name}.")  # A notebook may be older than the source.
        else:
            is_c = file.endswith(".c")
            heading = f"/* {file} */" if is_c else f"# {file}"
            show(f"{heading}\n{source}", "c" if is_c else "python")


def draw(diagram, name):
    """Show a diagram in a notebook. A script saves it in `out/`, and says where."""
    if IN_NOTEBOOK:
        display(diagram)
    else:
        path = Path("out", f"{name}.svg")
        path.parent.mkdir(exist_ok=True)
        diagram.save(path)
        print(f"The diagram is in {path.resolve()}")


def report(explanation, name):
    """Save the HTML report in `out/`. A notebook also shows it."""
    path = Path("out", f"{name}.html")
    path.parent.mkdir(exist_ok=True)
    explanation.save(path)
    print(f"The report is in {path.resolve()}")
    if IN_NOTEBOOK:
        display(explanation)


def race(functions, *args, tolerance=1e-4):
    """Check that the functions agree on `args`. Then time each, and compare it with the first."""
    results = [function(*args) for function in functions.values()]
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=tolerance, atol=tolerance)
    del results
    timers = {name: timeit.Timer(lambda f=f: f(*args)) for name, f in functions.items()}
    calls = max(1, int(0.01 / min(next(iter(timers.values())).repeat(2, 1))))
    # The rivals take turns, so that a busy moment of the machine does not fall on just one.
    rounds = [[timer.timeit(calls) / calls for timer in timers.values()] for _ in range(7)]
    best = [min(times) for times in zip(*rounds, strict=True)]
    unit, scale = ("ms", 1e3) if best[0] > 1e-3 else ("us", 1e6)
    width = max(map(len, functions))
    for name, seconds in zip(functions, best, strict=True):
        print(f"{name:<{width}} {seconds * scale:9.2f} {unit}   speed {best[0] / seconds:5.2f}x")


def ops_of(graph_module):
    """The names of the operations in an FX graph, in order."""
    targets = [node.target for node in graph_module.graph.nodes if node.op.startswith("call")]
    return [getattr(target, "__name__", target).removesuffix(".default") for target in targets]


def under_both(function, *calls, **options):
    """Make the same calls under both compilers, and list the graphs that each call compiles.

    A call is a tuple of arguments. The options go to `compile`. Both start with empty caches.
    """
    for system, reset in ((minidynamo, minidynamo.reset), (torch, torch.compiler.reset)):
        graphs = []

        def spy(graph_module, example_inputs, graphs=graphs):
            graphs.append(graph_module)
            return graph_module.forward

        reset()
        print(f"{system.__name__}.compile")
        compiled = system.compile(function, backend=spy, **options)
        for number, arguments in enumerate(calls, 1):
            graphs.clear()
            logging.disable(logging.WARNING)  # Dynamo's advice would get between the lines.
            try:
                compiled(*arguments)
            finally:
                logging.disable(logging.NOTSET)
            listed = " ".join(f"[{', '.join(ops_of(graph))}]" for graph in graphs)
            line = f"  call {number}: {listed or 'no new graph'}"
            print(textwrap.fill(line, 100, subsequent_indent=" " * 10))


@contextlib.contextmanager
def torch_logs(channel, keep=""):
    """What `TORCH_LOGS=channel` prints, without timestamps. `keep` is a regex that picks lines."""

    class Printer(logging.Handler):
        def emit(self, record):
            if record.name.endswith(f"__{channel}"):
                lines.extend(record.getMessage().splitlines())

    lines, logger = [], logging.getLogger("torch._dynamo")
    torch.compiler.reset()
    torch._logging.set_logs(**{channel: True})
    handlers, logger.handlers = logger.handlers, [Printer()]
    try:
        yield
    finally:
        logger.handlers = handlers
        torch._logging.set_logs()
    for line in lines:
        if re.search(keep, line):
            line = re.sub(r"\s{2,}# .*", "", line).rstrip()
            print(line if len(line) <= 120 else line[:117] + "...")


def available(backend):
    """Whether one of minidynamo's backends can work here. If not, say what is missing."""
    try:
        minidynamo.compile(backend=backend)
    except minidynamo.BackendUnavailableError as error:
        print(f"Skipped, because {error}")
        return False
    return True


def inductor_available():
    """Whether the C++ compiler that Inductor needs on a CPU is here. If not, say so."""
    from torch._inductor import cpp_builder

    try:
        cpp_builder.get_cpp_compiler()
    except Exception:  # Its type differs between versions of torch.
        print("Skipped, because Inductor needs a C++ compiler, such as g++, and none was found.")
        return False
    return True


def own_copy(exercise):
    """The file for the answers. What pip has installed is copied into `exercises/` first."""
    if not IS_INSTALLED:
        return exercise.answers
    path = Path("exercises", exercise.answers.name).resolve()
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        shutil.copyfile(exercise.answers, path)
    return path


def part_of_the_course(chapter, step, lab):
    numbers = {"chapter": chapter, "step": step, "lab": lab}
    given = [(kind, [number]) for kind, number in numbers.items() if number is not None]
    if len(given) != 1:
        raise TypeError("give one of a chapter's number, step= and lab=")
    return exercises_of(*given[0])


def edit(chapter=None, *, step=None, lab=None):
    """Offer a file of answers as a new cell of the notebook, which saves it when it is run.

    A chapter is given by its number, or by its name, such as "03_bytecode".
    """
    named = [each for each in everything() if chapter in (each.answers.name, each.answers.stem)]
    path, *others = dict.fromkeys(map(own_copy, named or part_of_the_course(chapter, step, lab)))
    print(f"Your answers go in {path}")
    for other in others:
        print(f'The chapter has more exercises: course.edit("{other.stem}")')
    if IN_NOTEBOOK:
        text = path.read_text(encoding="utf-8-sig")
        get_ipython().set_next_input(f'%%writefile "{os.path.relpath(path)}"\n{text}')


def check(chapter=None, *, step=None, lab=None):
    """Do from a notebook what `python tutorials/check.py` does."""
    exercises = part_of_the_course(chapter, step, lab)
    kind, number = exercises[0].kind, str(exercises[0].number)
    command = [sys.executable, "-X", "utf8", CHECKOUT / "tutorials" / "check.py"]
    command += [number] if kind == "chapter" else [f"--{kind}", number]
    (folder,) = {own_copy(exercise).parent for exercise in exercises}
    command += ["--answers", folder] if IS_INSTALLED else []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, encoding="utf-8", **pipes) as checker:
        for line in checker.stdout:  # A notebook shows only what Python's own `print` writes.
            print(line, end="")


def own_nano():
    return own_copy(exercises_of("step")[0])


def demo(step):
    """Show what your nano can do after a step. Until it can, a clone shows the finished one."""
    from nano import demos, steps

    if step not in demos.DEMOS:
        raise ValueError(f"there is no step {step!r}; they are 1 to {len(demos.DEMOS)}")
    try:
        diagram = demos.demo(step, load(own_nano(), "demo"))
    except Exception:  # A chapter that runs as a script must get past a nano that is half done.
        traceback.print_exc()
        return
    if diagram is None and steps.REFERENCE.exists():
        print("This is what the finished nano shows.\n")
        diagram = demos.demo(step, load(steps.REFERENCE, "finished"))
    if diagram is not None:
        draw(diagram, f"nano_{step}")


def snapshot(step):
    """Write nano as it is after a step beside your own."""
    write_snapshot(step, own_nano().parent)


def expect(actual, expected, what):
    """For the checks of the exercises: fail, and say how, unless the two are equal."""
    if isinstance(expected, torch.Tensor | numpy.ndarray):
        is_short = math.prod(expected.shape) <= 20
        wrong = f"is\n{actual!r}\nand should be\n{expected!r}\n" if is_short else "is wrong. "
        torch.testing.assert_close(actual, expected, msg=lambda how: f"{what} {wrong}{how}")
    elif actual != expected:
        raise AssertionError(f"{what} is {actual!r}, and should be {expected!r}")
