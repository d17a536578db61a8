"""Write docs/graph_breaks.md from the code: `python docs/site/catalogue.py`.

The kinds and remedies are `Break`'s, and each example is run.
"""

import contextlib
import inspect
import io
import re
import textwrap
from collections.abc import Callable
from pathlib import Path

import break_examples
import torch

import minidynamo
from minidynamo.tracer.breaks import Break

CHECKOUT = Path(__file__).resolve().parents[2]
PAGE = CHECKOUT / "docs" / "graph_breaks.md"
REPORTED = [kind for kind in Break if not kind.value.startswith("None")]

INTRODUCTION = """\
<!-- Written by docs/site/catalogue.py. Edit that, or the code, and run `make catalogue`. -->

# Graph breaks

A graph break never changes a result. It ends one graph, lets Python run one instruction, and starts
another, so nothing is fused across it. [Chapter 5](../tutorials/05_graph_breaks.py) shows how.

To find the breaks in a program, run it with `MINIDYNAMO_LOGS=graph_breaks`, or make the first one
an error with `fullgraph=True`. Each has a kind, a reason, a stack and a remedy:

```python
import numpy as np
import torch

import minidynamo

explanation = minidynamo.explain(lambda x: x if x.sum() > 0 else -x)(torch.ones(3))
for each in explanation.break_reasons:
    print(each.kind, each)
```

Below is every kind, with its remedy and an example. [Limits](limits.md#what-breaks-the-graph)
lists the features that break the graph.
"""


def breaks_of(example: Callable[..., object]) -> dict[str, str]:
    """The first reason of each kind that a call meets."""
    inlining = minidynamo.config.patch(inlining=example is not break_examples.inlining)
    with inlining, contextlib.redirect_stdout(io.StringIO()):
        explain = minidynamo.explain(example, backend="eager")
        explanation = explain(torch.arange(4.0, requires_grad=True))
    return {each.kind: each.reason for each in reversed(explanation.break_reasons)}


def example_for(kind: Break) -> str:
    example = getattr(break_examples, kind.name.lower(), None)
    if example is None or kind.name not in (met := breaks_of(example)):
        raise ValueError(
            f"break_examples.{kind.name.lower()} must meet a break of kind {kind.name}"
        )
    reason = textwrap.wrap(f"Breaks: {met[kind.name]}", 98, break_long_words=False)
    code = "".join(f"# {line}\n" for line in reason) + inspect.getsource(example)
    if mended := getattr(break_examples, f"{example.__name__}_mended", None):
        if left := breaks_of(mended):
            raise ValueError(f"break_examples.{mended.__name__} still breaks: {left}")
        code += f"\n\n# One graph.\n{inspect.getsource(mended)}"
    return re.sub(r"  # noqa.*", "", code)


def page() -> str:
    parts = [INTRODUCTION]
    for kind in REPORTED:
        parts += [
            f"## {kind.name}\n",
            textwrap.fill(f"**Remedy.** {kind.value}", 100) + "\n",
            f"```python\n{example_for(kind)}```\n",
        ]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
