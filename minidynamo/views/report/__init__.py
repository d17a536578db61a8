"""The report: one HTML page that needs no network (Dynamo's nearest counterpart is tlparse).

Python turns the record into plain data, and the page's scripts draw it. The user's text travels as
JSON and reaches the page only as text nodes, so nothing in it can become markup.

sources.py     numbers the lines of source, which link everything else together
modules.py     the tree of modules                               filters.js
overview.py    breaks, recompiles, training, calls and time      overview.js
stages.py      bytecode, guards, graphs and kernels, as rows     stages.js
stepper.py     each traced instruction                           stepper.js
diagrams.py    the diagrams, of all and of each module           diagrams.js
state.js keeps what the reader has chosen, page.js draws page.html from it, and rows.js has the
rows of code that the tabs share.
"""

import html
import json
import re
from pathlib import Path
from typing import Any

from minidynamo.views.entries import title
from minidynamo.views.explanation import Views
from minidynamo.views.redaction import HIDDEN, redacted
from minidynamo.views.report.diagrams import diagrams_of
from minidynamo.views.report.modules import Modules
from minidynamo.views.report.overview import notice, overview_of
from minidynamo.views.report.sources import Sources
from minidynamo.views.report.stages import Stages
from minidynamo.views.report.stepper import stepper_of
from minidynamo.views.step_recording import SegmentTraced
from minidynamo.views.steps import traces_of

WHAT_IS_HIDDEN = (
    f"{HIDDEN} and '<hidden>' stand for numbers and strings from outside the source. To see them, "
    "save with reveal=True, or run with --reveal."
)


def data_of(record: Views, reveal: bool = False) -> dict[str, Any]:
    record = Views(list(record.events) if reveal else redacted(record.events))
    traces, sources = traces_of(record), Sources(shows_paths=reveal)
    segments = record.of_kind(SegmentTraced)
    modules = Modules(step.modules for segment in segments for step in segment.steps)
    data: dict[str, Any] = {
        "name": title(traces[0][0].frame) if traces else "nothing compiled",
        "summary": record.summary,
        "stages": Stages(traces, sources, modules).as_data(record.break_reasons),
        "modules": [*modules.as_data()],
        "overview": overview_of(record, sources),
        "stepper": stepper_of(traces, sources, modules),
        "diagrams": diagrams_of(record),
        "sources": sources.as_data(),  # Last, when all the lines that are needed are known.
    }
    if not reveal and re.search(f"{HIDDEN}|<hidden", str([data["overview"], data["stages"]])):
        data["overview"]["notices"].append(notice(WHAT_IS_HIDDEN))
    return data


def inline(data: dict[str, Any]) -> str:
    """For a notebook. The sandbox keeps the page's scripts and styles apart from the notebook's."""
    frame = 'title="minidynamo report" sandbox="allow-scripts allow-downloads"'
    looks = "width: 100%; height: 720px; border: 1px solid #d9dee4"
    return f'<iframe {frame} style="{looks}" srcdoc="{html.escape(page_of(data))}"></iframe>'


def page_of(data: dict[str, Any]) -> str:
    """`page.html`, with the data and each file in the place of its `{{name}}`."""

    def read(name: str) -> str:
        if name == "data":  # Without a "<", no text can end its script element.
            return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
        return Path(__file__).with_name(name).read_text(encoding="utf-8")

    return re.sub(r"\{\{([\w.]+)\}\}", lambda found: read(found[1]), read("page.html"))
