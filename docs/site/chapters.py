"""Run a tutorial as a notebook, and keep its outputs for as long as nothing behind them changes.

The tests call `run` and the site calls `executed`, so CI runs each chapter once for both.
"""

import functools
import hashlib
import os
import re
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import jupytext
import nbformat
from nbclient import NotebookClient

CHECKOUT = Path(__file__).resolve().parents[2]
KEPT = CHECKOUT / "build" / "chapters"
SOURCES = ("tutorials/course.py", "minidynamo/**/*", "codegen/**/*", "runtime/*", "docs/site/chap*")


@functools.cache
def state_of_the_project() -> bytes:
    digest = hashlib.sha256(f"{sys.version} {metadata.version('torch')}".encode())
    for path in sorted(path for pattern in SOURCES for path in CHECKOUT.glob(pattern)):
        if path.is_file() and path.suffix not in (".pyc", ".so", ".pyd"):
            digest.update(path.read_bytes())
    return digest.digest()


def place_for(text: str) -> Path:
    key = hashlib.sha256(state_of_the_project() + text.encode()).hexdigest()[:16]
    (number,) = re.findall(r"^# # (\d+[a-z]?)\. ", text, re.MULTILINE)
    return KEPT / f"{number}_{key}.ipynb"


def run(text: str) -> nbformat.NotebookNode:
    """Run the source of a chapter in a new kernel, and keep the notebook that results."""
    notebook = jupytext.reads(text, "py:percent")
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    resources = {"metadata": {"path": CHECKOUT / "tutorials"}}
    client = NotebookClient(notebook, timeout=600, resources=resources)
    with tempfile.TemporaryDirectory() as folder:
        if os.name == "posix":  # Sockets in a folder: two kernels may otherwise race for a port.
            client.config.KernelManager.update(transport="ipc", ip=f"{folder}/kernel")
        client.execute(env=os.environ | {"MINIDYNAMO_STRICT": "1"})
    for cell in notebook.cells:
        join_prints(cell.get("outputs", []))
    written = without_local_paths(nbformat.writes(notebook))

    place = place_for(text)
    KEPT.mkdir(parents=True, exist_ok=True)
    for outdated in KEPT.glob(f"{place.name.partition('_')[0]}_*"):
        outdated.unlink()
    place.write_text(written, encoding="utf-8")
    return nbformat.reads(written, as_version=4)


def executed(text: str) -> nbformat.NotebookNode:
    """The chapter with its outputs, from an earlier run if that still holds."""
    place = place_for(text)
    return nbformat.read(place, as_version=4) if place.exists() else run(text)


def join_prints(outputs: list[nbformat.NotebookNode]) -> None:
    """Text arrives in pieces. nbclient's own joining would move it past the diagrams between."""
    for at in reversed(range(1, len(outputs))):
        if outputs[at].output_type == "stream" and outputs[at].name == outputs[at - 1].get("name"):
            outputs[at - 1].text += outputs.pop(at).text


def without_local_paths(written: str) -> str:
    """A kernel names each cell's code after a temporary file, which tells a reader nothing."""
    written = re.sub(r"(?:[\w./-]*/ipykernel_\d+/)?\b\d{5,10}\.py\b", "cell", written)
    return written.replace(f"{CHECKOUT}/", "")


def text_of(notebook: nbformat.NotebookNode) -> str:
    """All that the cells printed or displayed as text."""
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return "\n".join(each.get("text") or each["data"].get("text/plain", "") for each in outputs)
