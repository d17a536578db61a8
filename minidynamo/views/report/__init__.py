"""The report: one HTML page that needs no network (Dynamo's nearest counterpart is tlparse).

Python turns the record into plain data, and the page's scripts draw it. The user's text travels as
JSON and reaches the page only as text nodes, so nothing in it can become markup.

sources.py     numbers the lines of source, which link everything else together
overview.py    breaks, recompiles, calls and compile time        overview.js
stages.py      bytecode, guards, graphs and kernels, as rows     stages.js
stepper.py     each traced instruction                           stepper.js
               the diagrams                                      diagrams.js
page.html, page.css and page.js hold these four tabs, and rows.js draws their rows of code.
"""

import json
import re
from pathlib import Path
from typing import Any

from minidynamo.views.diagrams import DIAGRAMS
from minidynamo.views.entries import entries_of
from minidynamo.views.explanation import Views
from minidynamo.views.redaction import HIDDEN, redacted
from minidynamo.views.report.overview import overview_of
from minidynamo.views.report.sources import Sources
from minidynamo.views.report.stages import Stages
from minidynamo.views.report.stepper import stepper_of
from minidynamo.views.steps import steps_by_entry

WHAT_IS_HIDDEN = (
    f"{HIDDEN} and '<hidden>' stand for numbers and strings from outside the source. To see them, "
    "save with reveal=True, or run with --reveal."
)


def data_of(record: Views, reveal: bool = False) -> dict[str, Any]:
    events = list(record.events) if reveal else redacted(record.events)
    record, sources = Views(events), Sources(shows_paths=reveal)
    traces = list(zip(entries_of(events), steps_by_entry(events), strict=True))
    stages = Stages(traces, sources)
    data: dict[str, Any] = {
        "summary": record.summary,
        "overview": overview_of(events, sources),
        "stages": stages.as_data(),
        "stepper": stepper_of(traces, sources),
        "diagrams": {
            stage: record.diagram(stage).pipe("svg", encoding="utf-8") for stage in DIAGRAMS
        },
        "sources": sources.as_data(),  # Last, when all the lines that are needed are known.
    }
    if not reveal and re.search(f"{HIDDEN}|<hidden", str([data["overview"], data["stages"]])):
        data["overview"]["notices"].append(WHAT_IS_HIDDEN)
    return data


def page_of(data: dict[str, Any]) -> str:
    """`page.html`, with the data and each file in the place of its `{{name}}`."""

    def read(name: str) -> str:
        if name == "data":  # Without a "<", no text can end its script element.
            return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
        return Path(__file__).with_name(name).read_text(encoding="utf-8")

    return re.sub(r"\{\{([\w.]+)\}\}", lambda found: read(found[1]), read("page.html"))
