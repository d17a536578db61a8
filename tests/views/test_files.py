import pytest
import torch

import minidynamo
from minidynamo.views.command_line import main


@pytest.fixture(scope="module")
def explanation():
    return minidynamo.explain(lambda x: x + 1)(torch.ones(2))


@pytest.mark.parametrize(
    "name, mine",
    [
        ("index.html", b"<!doctype html><title>Mine</title>"),
        ("logo.svg", b'<?xml version="1.0"?><svg/>'),
        ("photo.png", b"\x89PNG\r\n\x1a\n" + bytes(99)),
        ("paper.pdf", b"%PDF-1.5\n%\xd0\xd4\xc5\xd8\n"),
        ("plan.dot", b"digraph { a -> b }"),
        ("Makefile", b"all:\n"),
    ],
)
def test_save_replaces_its_own_file_and_no_other(explanation, tmp_path, name, mine):
    path = tmp_path / name
    save = explanation.save if name.endswith("html") else explanation.diagram("graph").save
    path.touch()
    save(path), save(path)
    assert path.stat().st_size > 500
    path.write_bytes(mine)
    with pytest.raises(FileExistsError, match=f"{name} exists and is not a minidynamo"):
        save(path)
    assert path.read_bytes() == mine


def test_a_report_does_not_replace_a_diagram(explanation, tmp_path):
    with pytest.raises(FileExistsError, match="not a minidynamo report"):
        explanation.save(explanation.diagram("graph").save(tmp_path / "graph.svg"))


def test_a_forgotten_name_for_the_report_costs_no_script(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("print('my work')")
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(SystemExit):
        main(["run", "--report", "train.py", "config.json"])
    assert "train.py exists and is not a minidynamo report" in capsys.readouterr().err
    assert (tmp_path / "train.py").read_text() == "print('my work')"
