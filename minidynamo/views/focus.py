"""Find the module that a diagram is asked for by its path (Dynamo: `nn_module_stack`)."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import GraphModule, Node

from minidynamo.events import Event
from minidynamo.views.entries import Record


@dataclass(frozen=True)
class Focus(Event):
    """What to draw of a record. It is added as an event, so that it is redacted with the rest."""

    paths: tuple[str, ...] = ()
    """Of the module, or of the members of one that is never called. With none, all is drawn."""

    @staticmethod
    def of(record: Record) -> "Focus":
        return [Focus(), *record.of_kind(Focus)][-1]

    def holds(self, modules: Sequence[tuple[str, str]]) -> bool:
        """Whether an op that ran in these modules is to be drawn."""
        return not self.paths or any(path in self.paths for path, _ in modules)


def focus_on(record: Record, name: str) -> Focus:
    """A path may leave out the variable that it starts from, as those of `named_modules` do."""
    if not isinstance(name, str):
        raise TypeError(f"module is a path such as 'layers[0].attn', not {type(name).__name__}")
    paths = [*dict.fromkeys(path for op in captured_ops(record) for path in paths_of(op))]
    wanted = steps_of(name)
    for start in (0, 1):
        inside = [path for path in paths if steps_of(path)[start:][: len(wanted)] == wanted]
        if inside and wanted:  # Only the outermost: other layers may share what these hold.
            held = tuple(path + mark for path in inside for mark in ".[")
            return Focus(tuple(path for path in inside if not path.startswith(held)))
    raise ValueError(f"no op was traced in a module {name!r}; {advice(wanted, paths)}")


def captured_ops(record: Record) -> list[Node]:
    """With those of subgraphs, such as a checkpoint's."""
    modules = (each for graph in record.graphs_at("torch") for each in graph.module.modules())
    graphs = (each.graph for each in modules if isinstance(each, GraphModule))
    return [node for graph in graphs for node in graph.nodes if node.op.startswith("call")]


def paths_of(op: Node) -> list[str]:
    return [path for path, _ in op.meta.get("modules", ()) if path]


def steps_of(path: str) -> list[str]:
    """The same for `h[2].attn` and `h.2.attn`."""
    return [step for step in re.findall(r"-?\w+", path) if step != "_modules"]


def advice(wanted: list[str], paths: list[str]) -> str:
    def likeness(path: str) -> tuple[int, float]:
        matcher = difflib.SequenceMatcher(None, ".".join(wanted), ".".join(steps_of(path)))
        return len({*wanted} & {*steps_of(path)}), matcher.ratio()

    nearest = sorted((x.removeprefix("self.") for x in paths), key=likeness, reverse=True)[:4]
    if not nearest:
        return "no module was called, or its code was compiled before the watching began"
    return f"the nearest are {', '.join(nearest)}"
