"""The report: one HTML page that needs no network (Dynamo's nearest counterpart is tlparse).

Python turns the record into plain data, and the page's scripts draw it. The user's text travels as
JSON and reaches the page only as text nodes, so nothing in it can become markup.

links.py       the lines and modules that link everything        filters.js
overview.py    breaks, recompiles, training, calls and time      page.js
stages.py      bytecode, guards, graphs and kernels, as rows     stages.js
stepper.py     each traced instruction                           stepper.js
diagrams.py    the diagrams, of all and of each module           diagrams.js
state.js keeps what the reader has chosen, page.js draws page.html from it, and rows.js has the
rows of code that the tabs share.
"""

import base64
import html
import json
import re
import zlib
from pathlib import Path

from minidynamo.views.entries import title
from minidynamo.views.explanation import Views
from minidynamo.views.redaction import HIDDEN, redacted
from minidynamo.views.report.diagrams import diagrams_of
from minidynamo.views.report.links import Data, Links, Table, modules_of
from minidynamo.views.report.overview import notice, overview_of
from minidynamo.views.report.stages import Stages
from minidynamo.views.report.stepper import stack_effects, timeline_of
from minidynamo.views.steps import traces_of

WHAT_IS_HIDDEN = (
    f"{HIDDEN} and '<hidden>' stand for numbers and strings from outside the source. To see them, "
    "save with reveal=True, or run with --reveal."
)


def data_of(record: Views, reveal: bool = False) -> Data:
    record = Views(list(record.events) if reveal else redacted(record.events))
    traces, links, listings, words = [*traces_of(record)], Links(), Table(), Table()
    timeline, stages = [*timeline_of(traces, listings, words)], Stages(links)
    for entry, steps in traces:
        stages.add_entry(entry, steps)
    overview = overview_of(record, links)
    if not reveal and re.search(f"{HIDDEN}|<hidden", str([overview, stages.views])):
        overview["notices"].append(notice(WHAT_IS_HIDDEN))
    stages.add_code(listings, shows_paths=reveal)  # Last, when all needed lines are known.
    bulk = {"timeline": timeline, "origins": [*links.origins], "pictures": diagrams_of(record)}
    return {
        "name": title(traces[0][0].frame) if traces else "nothing compiled",
        "summary": record.summary,
        "entries": stages.entries,
        "modules": modules_of(step for _, steps in traces for step in steps),
        "overview": overview,
        "views": stages.views,
        "reasons": {at: x.reason for x in record.break_reasons for at in links.lines(x.stack)[-1:]},
        "words": [*words],
        "effects": stack_effects(),
        # Numbers and pictures are compressed. Texts stay plain, so that the file can be searched.
        "bulk": base64.b64encode(zlib.compress(json.dumps(bulk).encode(), 7)).decode(),
    }


def inline(data: Data) -> str:
    """For a notebook. The sandbox keeps the page's scripts and styles apart from the notebook's."""
    frame = 'title="minidynamo report" sandbox="allow-scripts allow-downloads"'
    looks = "width: 100%; height: 720px; border: 1px solid #d9dee4"
    return f'<iframe {frame} style="{looks}" srcdoc="{html.escape(page_of(data))}"></iframe>'


def page_of(data: Data) -> str:
    """`page.html`, with the data and each file in the place of its `{{name}}`."""

    def read(name: str) -> str:
        if name == "data":  # Without a "<", no text can end its script element.
            return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
        return Path(__file__).with_name(name).read_text(encoding="utf-8")

    return re.sub(r"\{\{([\w.]+)\}\}", lambda found: read(found[1]), read("page.html"))
