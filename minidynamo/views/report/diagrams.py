"""The report's diagrams. A page cannot run Graphviz, so all that it can open are drawn now."""

import base64
import re
import zlib
from collections import Counter
from collections.abc import Iterator

from minidynamo.views.diagrams import DIAGRAMS
from minidynamo.views.drawing import Diagram
from minidynamo.views.explanation import OF_FUNCTIONS, Views
from minidynamo.views.focus import captured_ops, paths_of
from minidynamo.views.report.modules import named

MOST_MODULES = 48
"""The largest get diagrams of their own. The rest are picked out in those."""
MOST_OPS_UNFOLDED = 100


def diagrams_of(record: Views) -> dict[str, dict[str, list[str]]]:
    """For each stage and module: its picture, and an unfolded one if that shows more."""
    nodes = captured_ops(record)
    ops = Counter(named(path) for node in nodes for path in paths_of(node))
    large = [path for path, count in ops.most_common() if 1 < count < 0.9 * len(nodes)]
    ops[""] = sum(len(captured_ops(x)) for x in record.entries() if x.graphs_at("joint"))

    def pictures(stage: str, path: str) -> Iterator[str]:
        folded = record.diagram(stage, module=path)
        yield packed(folded) if path else folded.pipe("svg").decode()
        can_unfold = stage == "joint" or (stage in ("graph", "aten", "fusion") and not path)
        if can_unfold and (ops[path] if stage == "joint" else len(nodes)) <= MOST_OPS_UNFOLDED:
            unfolded = record.diagram(stage, module=path, fold=False)
            yield from [packed(unfolded)] if len(unfolded.body) != len(folded.body) else []

    found = {stage: {"": [*pictures(stage, "")]} for stage in DIAGRAMS}
    for stage, by_path in found.items():
        if stage not in OF_FUNCTIONS and "nothing reached the stage" not in by_path[""][0]:
            for path in large[:MOST_MODULES]:
                by_path[path] = [*pictures(stage, path)]
    return found


def packed(diagram: Diagram) -> str:
    """Without Graphviz's names for the boxes, and compressed. diagrams.js unpacks it."""
    svg = re.sub(rb"(?m)^<!-- .* -->$|^<title>.*</title>$", b"", diagram.pipe("svg"))
    return base64.b64encode(zlib.compress(svg, 9)).decode()
