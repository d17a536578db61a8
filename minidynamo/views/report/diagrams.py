"""The report's diagrams. A page cannot run Graphviz, so all that it can open are drawn now."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from minidynamo.views.diagrams import DIAGRAMS
from minidynamo.views.explanation import OF_FUNCTIONS, Views
from minidynamo.views.focus import captured_ops, paths_of
from minidynamo.views.report.links import named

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
        yield (folded := svg_of(record, stage, module=path))
        can_unfold = stage == "joint" or (stage in ("graph", "aten", "fusion") and not path)
        if can_unfold and (ops[path] if stage == "joint" else len(nodes)) <= MOST_OPS_UNFOLDED:
            unfolded = svg_of(record, stage, module=path, fold=False)
            yield from [unfolded] if unfolded.count("<g ") != folded.count("<g ") else []

    found = {stage: {"": [*pictures(stage, "")]} for stage in DIAGRAMS}
    for stage, by_path in found.items():
        if stage not in OF_FUNCTIONS and "nothing reached the stage" not in by_path[""][0]:
            for path in large[:MOST_MODULES]:
                by_path[path] = [*pictures(stage, path)]
    return found


def svg_of(record: Views, stage: str, **options: Any) -> str:
    """Without Graphviz's names for the boxes, which a browser would show as tooltips."""
    svg = record.diagram(stage, **options).pipe("svg", encoding="utf-8")
    return re.sub(r"(?m)^<!-- .* -->$|^<title>.*</title>$", "", svg)
