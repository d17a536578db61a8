"""`minidynamo run`, compared with Python itself."""

import subprocess
import sys

import pytest

from minidynamo.views.command_line import main

PROBE = """\
import os, pickle, sys
class Own: pass
print(ascii("é"), __name__, ascii((__file__, sys.argv, sys.path[0])), __spec__)
print(type(pickle.loads(pickle.dumps(Own()))) is Own)
import neighbour
"""
COMPILING = """\
import os, torch, minidynamo
@minidynamo.compile(backend="numpy")
def f(x):
    return x.sin() if x.sum() > 0 else x
f(torch.ones(2)), f(torch.ones(2).double())
os.chdir(os.sep)
raise SystemExit(3)
"""
LATE = """\
import os, threading, torch, minidynamo
def work():
    threading.main_thread().join()
    minidynamo.compile(torch.sin, backend="eager")(torch.ones(2))
threading.Thread(target=work).start()
os.mkdir("report.html")
"""


def run(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "source, status",
    [
        (PROBE.replace("\n", "\r\n").encode("utf-8-sig"), 0),
        (f"# coding: latin-1\n{PROBE}sys.exit('bad')".encode("latin-1"), 1),
        (f"{PROBE}def f(): 1 / 0\nf()".encode(), 1),
        (b"def f(:", 1),
    ],
    ids=["BOM and CRLF", "coding line", "exception", "syntax error"],
)
def test_a_script_runs_as_python_runs_it(tmp_path, source, status):
    (tmp_path / "dé jà").mkdir()
    (tmp_path / "dé jà" / "my scrïpt.py").write_bytes(source)
    (tmp_path / "dé jà" / "neighbour.py").touch()
    command = ["dé jà/my scrïpt.py", "--", "--report", "a b", "-h"]
    expected, actual = run(tmp_path, *command), run(tmp_path, "-m", "minidynamo", "run", *command)
    assert (actual.returncode, actual.stdout) == (status, expected.stdout)
    assert expected.returncode == status and expected.stderr in actual.stderr
    assert "minidynamo: nothing was compiled" in actual.stderr


@pytest.mark.slow
def test_the_summary_report_and_dump_are_written_however_the_script_ends(tmp_path):
    (tmp_path / "script.py").write_text(COMPILING)
    options = ["--report", "out/report.html", "--dump", "dump"]
    done = run(tmp_path, "-m", "minidynamo", "run", *options, "script.py")
    assert (done.returncode, done.stdout) == (3, ""), done.stderr
    assert "minidynamo: 4 graphs, 1 graph break, " in done.stderr
    assert "break at script.py:4: return x.sin() if" in done.stderr
    assert "1 recompile of f: x.dtype changed" in done.stderr
    assert "resume_f_at_line_4" in (tmp_path / "out" / "report.html").read_text("utf-8")
    assert any("np.sin(" in path.read_text("utf-8") for path in (tmp_path / "dump").rglob("*.py"))


@pytest.mark.slow
def test_the_summary_waits_for_threads_and_leaves_the_exit_status_alone(tmp_path):
    (tmp_path / "script.py").write_text(LATE)
    done = run(tmp_path, "-m", "minidynamo", "run", "--report", "report.html", "script.py")
    assert done.returncode == 0, done.stderr
    assert "minidynamo: 1 graph, " in done.stderr and "cannot write the report" in done.stderr


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "required: command"),
        (["run"], "the script is missing"),
        (["run", "absent.py"], "No such file or directory: 'absent.py'"),
        (["run", "--report", ".", "script.py"], "cannot write the report to '.'"),
        (["run", "--report", "script.py", "script.py"], "would overwrite the script"),
        (["run", "--dump", "script.py", "script.py"], "script.py"),
    ],
)
def test_bad_arguments_stop_it_before_the_script_starts(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text("print('started')")
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    output = capsys.readouterr()
    assert (stop.value.code, output.out) == (2, "") and message in output.err
    assert (tmp_path / "script.py").read_text() == "print('started')"
