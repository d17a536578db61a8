"""`%%minidynamo`, in a real IPython shell."""

import sys

import pytest
import torch

pytestmark = pytest.mark.slow  # Only `make test-slow` installs IPython.

CELL = """
import torch, minidynamo

@minidynamo.compile(backend="numpy")
def scale(x):
    y = x.exp() + 1
    if y.sum() > 0:
        y = y * 2
    return y

x = torch.randn(4)
%env A_LINE_MAGIC
scale(x)
"""


@pytest.fixture
def shell(tmp_path, monkeypatch):
    from IPython.core.interactiveshell import InteractiveShell

    monkeypatch.setenv("A_LINE_MAGIC", "works")
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # The shell replaces it.
    shell = InteractiveShell.instance(ipython_dir=str(tmp_path))
    shell.run_cell("%load_ext minidynamo").raise_error()
    yield shell
    InteractiveShell.clear_instance()


def test_a_cell_is_run_and_explained(shell, capsys):
    result = shell.run_cell(f"%%minidynamo{CELL}").result
    torch.testing.assert_close(result, (shell.user_ns["x"].exp() + 1) * 2)
    printed = capsys.readouterr().out
    assert "2 graphs, 1 graph break" in printed and "if y.sum() > 0:" in printed

    shell.run_cell("%%minidynamo calls\ny = scale(x.double())").raise_error()
    assert "x.dtype was torch.float32, is now torch.float64" in capsys.readouterr().out


def test_stages_are_drawn_or_printed(shell, capsys, monkeypatch):
    shown = []
    monkeypatch.setattr(shell.display_pub, "publish", lambda data, metadata: shown.append(data))
    shell.run_cell(f"%%minidynamo frames kernels{CELL}").raise_error()
    assert len(shown) == 1 and "scale" in shown[0]["image/svg+xml"]
    assert "def fused_" in capsys.readouterr().out


@pytest.mark.parametrize("cell", ["x = 1", "# Nothing."])
def test_a_cell_that_compiles_nothing(shell, capsys, cell):
    assert shell.run_cell(f"%%minidynamo graph\n{cell}").success
    assert capsys.readouterr().out == "This cell called no compiled function.\n"


def test_an_error_fails_the_cell(shell):
    assert type(shell.run_cell("%%minidynamo\n1 / 0").error_in_exec) is ZeroDivisionError


def test_an_unknown_stage_is_refused_before_the_cell_runs(shell):
    error = shell.run_cell("%%minidynamo grpah\nran = True").error_in_exec
    assert "unknown stage 'grpah'" in str(error) and "ran" not in shell.user_ns
