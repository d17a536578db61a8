"""The report's diagrams. A page cannot run Graphviz, so all that it can open are drawn now."""

import base64
import zlib
from collections import Counter
from collections.abc import Iterator

from minidynamo.views.diagrams import DIAGRAMS
from minidynamo.views.explanation import OF_FUNCTIONS, Views

MOST_MODULES = 48
"""The largest get diagrams of their own. The rest are picked out in those."""
FEWEST_OPS = 9
MOST_BOXES_UNFOLDED = 300
CAN_UNFOLD = ("graph", "aten", "joint", "fusion")


def diagrams_of(record: Views) -> dict[str, dict[str, list[str]]]:
    """For each stage and module: its picture, and an unfolded one if that shows more."""
    nodes = (node for entry in record.entries() for node in entry.nodes if node.op != "placeholder")
    ops = Counter(path for node in nodes for path, _ in node.meta.get("modules", ()) if path)
    paths = [path for path, count in ops.most_common(MOST_MODULES) if count >= FEWEST_OPS]
    return {
        stage: {
            path.removeprefix("self."): [*pictures(record, stage, path)]
            for path in ["", *([] if stage in OF_FUNCTIONS else paths)]
        }
        for stage in DIAGRAMS
    }


def pictures(record: Views, stage: str, path: str) -> Iterator[str]:
    folded = record.diagram(stage, module=path)
    yield packed(folded.pipe("svg")) if path else folded.pipe("svg").decode()
    if stage in CAN_UNFOLD:
        unfolded = record.diagram(stage, module=path, fold=False)
        if len(folded.body) != len(unfolded.body) and unfolded.source.count("label=") < MOST_BOXES_UNFOLDED:
            yield packed(unfolded.pipe("svg"))


def packed(svg: bytes) -> str:
    """A seventh of the size. diagrams.js unpacks it."""
    return base64.b64encode(zlib.compress(svg, 9)).decode()
