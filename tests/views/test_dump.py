import ast
import collections
import re
import shutil
import sys

import pytest
import torch
from harness import assert_same, check
from runtime.debugging import debug

import minidynamo
from minidynamo import events
from minidynamo.views.calls import calls_of
from minidynamo.views.dump import dump
from minidynamo.views.watching import recording_calls


def toy(a, b):
    x = a / (torch.abs(a) + 1)
    if b.sum() < 0:
        b = b * -1
    return x * b


A, B = torch.arange(4.0), torch.ones(4)


def contents(folder):
    return {path.name: path.read_text("utf-8") for path in folder.iterdir() if path.is_file()}


def line_of(path, text):
    lines = path.read_text("utf-8").split("\n")
    return next(n for n, line in enumerate(lines, 1) if re.search(text, line.partition("#")[0]))


def test_every_stage_is_written_as_python_even_if_it_was_compiled_before(tmp_path):
    compiled = minidynamo.compile(toy, backend="numpy")
    compiled(A, B)
    with dump(tmp_path / "new" / "folder") as folder:
        assert_same(compiled(A, B), toy(A, B))
    files, first = contents(folder), toy.__code__.co_firstlineno
    stages = ("guards", "rewritten", "graph", "aten", "kernels")
    entries = ("toy_0", f"resume_toy_at_line_{first + 4}_0")
    assert set(files) >= {f"{entry}_{stage}.py" for entry in entries for stage in stages}
    for text in files.values():
        ast.parse(text)
    untaken = files[f"resume_toy_at_line_{first + 3}.py"]
    assert "#     live locals: b, x\n        b = b * -1\n    return x * b\n" in untaken

    frames = minidynamo.stats().frames
    shutil.rmtree(folder)
    assert_same(compiled(A, B), toy(A, B))
    assert minidynamo.stats().frames == frames and not folder.exists()


@pytest.mark.parametrize(
    "backend, file, statement",
    [
        ("eager", "toy_0_graph.py", r"truediv = "),
        ("aten", "toy_0_aten.py", r"div\w* = "),
        ("numpy", "toy_0_kernels.py", r"np\.(true_)?divide\("),
    ],
)
def test_pdb_stops_in_the_files_as_they_run(tmp_path, backend, file, statement):
    compiled = minidynamo.compile(toy, backend=backend)
    places = {"toy_0_rewritten.py": "graph_0", file: statement}
    with dump(tmp_path):
        compiled(A, B)
        commands = [f"break {tmp_path / at}:{line_of(tmp_path / at, places[at])}" for at in places]
        commands += ["continue", "p a.tolist()", "continue", "continue"]
        result, stops, output = debug(commands, lambda: compiled(A, B))
    assert stops == list(places), output
    assert "[0.0, 1.0, 2.0, 3.0]" in output
    assert_same(result, toy(A, B))


def test_the_tiles_of_a_large_kernel_run_where_the_debugger_sees_them(tmp_path):
    compiled = minidynamo.compile(lambda x: x.sin() + 1, backend="numpy")
    x, seen = torch.ones(1 << 22), []

    def trace(frame, event, argument):
        if "kernels" in frame.f_code.co_filename:
            seen.append(frame.f_code.co_name)

    with dump(tmp_path):
        compiled(x)
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            result = compiled(x)
        finally:
            sys.settrace(before)
    assert_same(result, x.sin() + 1)
    assert max(collections.Counter(seen).values()) > 4


def test_the_guards_are_listed_under_their_lines(tmp_path):
    with dump(tmp_path):
        minidynamo.compile(lambda x, mode: x + len(mode), backend="eager")(A, "old")
    listing = contents(tmp_path)["lambda_0_guards.py"]
    assert "# test_dump.py:" in listing and "    assert mode == 'old'\n" in listing


def test_tracebacks_point_to_the_users_lines(tmp_path):
    def function(x, index):
        minidynamo.graph_break()
        return (x + 1)[index]

    with dump(tmp_path):
        check(function, A, torch.tensor([9]), backend="numpy", breaks=1, raises=True)


def test_a_backward_pass_and_a_watch_inside_a_dump(tmp_path):
    x = torch.ones(4, requires_grad=True)
    with dump(tmp_path), recording_calls() as record:
        minidynamo.compile(lambda x: (x * x).sum(), backend="numpy")(x).backward()
    assert x.grad.tolist() == [2] * 4 and [len(x.segments) for x in calls_of(record)] == [1]
    assert any(name.endswith("backward.py") for name in contents(tmp_path))


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.needs("codegen.c")
def test_the_c_source_is_written(tmp_path):
    with dump(tmp_path):
        assert_same(minidynamo.compile(lambda x: x * 2 + 1, backend="c")(A), A * 2 + 1)
    assert "for (" in contents(tmp_path)["lambda_0_kernels.c"]


def test_a_second_dump_replaces_its_own_files_and_no_others(tmp_path):
    def write():
        with dump(tmp_path):
            minidynamo.compile(lambda x: x + 1, backend="eager")(A)
        minidynamo.reset()
        return contents(tmp_path)

    first = write()
    assert write() == first
    mine = {
        "lambda_0_graph.py": "mine = 1\n",
        "lambda_0_guards.py": "# A note.\n" + first["lambda_0_guards.py"],
    }
    for name, text in mine.items():
        (tmp_path / name).write_text(text)
    renamed = {name.replace(".py", "_2.py"): first[name] for name in mine}
    assert write() == first | mine | renamed


def test_a_folder_that_cannot_be_used_is_refused_at_once(tmp_path):
    (tmp_path / "file").write_text("mine")
    for folder, error, words in (
        (tmp_path / "file", NotADirectoryError, "is a file"),
        (tmp_path / "file" / "below", OSError, "(cannot write to|needs a folder, but) .*below"),
        ("", ValueError, "empty"),
        (3, TypeError, "not int"),
    ):
        with pytest.raises(error, match=words), dump(folder):
            pass
    assert contents(tmp_path) == {"file": "mine"} and not events.watching()


def test_a_folder_that_vanishes_costs_one_warning_and_no_result(tmp_path):
    with dump(tmp_path / "gone") as folder, pytest.warns(minidynamo.FallbackWarning) as caught:
        folder.rmdir()
        assert_same(minidynamo.compile(toy, backend="numpy")(A, B), toy(A, B))
    assert [each.filename for each in caught] == [__file__]
    assert minidynamo.stats().kernels


def test_odd_names_and_text_stay_text(tmp_path):
    odd = "</script> \"\"\" ''' {0} \\ é \x0c \u2028 # coding: nothing"
    source = (
        f"def größe(item, torch, text):\n"
        f"    item = item + len(text)  # {odd}\n"
        f"    note = f'''first\n{{print(end='')}}'''\n"
        f"    return item + \\\n        (print(end='') or torch) * len(note)\n"
    )
    path, namespace = tmp_path / "coding=a b.py", {}
    path.write_text(source, "utf-8")
    exec(compile(source, str(path), "exec"), namespace)
    function = namespace["größe"]
    function.__code__ = function.__code__.replace(co_qualname="../" + "é" * 300)
    with dump(tmp_path / "ou t é", reveal=True) as folder:
        check(function, A, B, odd, backend="numpy", graphs=None, breaks=None)
    files = contents(folder)
    for name in files:
        ast.parse((folder / name).read_bytes())
    assert any(repr(odd) in text for text in files.values())
    views = [text for text in files.values() if "==>" in text]
    assert len(views) == 2
    assert all(
        ast.dump(ast.parse(text).body[1]) == ast.dump(ast.parse(source).body[0]) for text in views
    )
