"""The stages that are FX graphs: the captured ones with their breaks, ATen's, and the joint."""

from collections.abc import Sequence

from minidynamo.events import Event
from minidynamo.events.lowering import GraphLowered, GraphPartitioned
from minidynamo.events.tracing import FrameCompiled
from minidynamo.views import drawing
from minidynamo.views.diagrams.dataflow import MEANINGS, Panel, Picture, folded
from minidynamo.views.diagrams.frames import draw_stub, shown_entries, stubs_of
from minidynamo.views.diagrams.outline import Op, ops_of
from minidynamo.views.drawing import Diagram, Row, add_box, bold, label, literal, note
from minidynamo.views.entries import (
    compiled_entries,
    counted,
    in_bytes,
    of_kind,
    title,
    traced_nodes,
)


def picture_of(name: str, ops: list[Op], events: Sequence[Event], diagram: Diagram) -> Picture:
    """An input of a lowered graph has the name that it had in the captured one."""
    holders = ("._parameters[", "._buffers[")
    sources = {node.name: node.meta.get("source", "") for node in traced_nodes(events)}
    weights = (key for key, source in sources.items() if any(each in source for each in holders))
    return Picture(name, ops, frozenset(weights), diagram.letters)


def heading_of(frame: FrameCompiled, levels: Sequence[str], place: int) -> list[Row]:
    """One captured graph may be lowered into several of a level."""
    level, count = levels[place], levels.count(levels[place])
    piece = f", {levels[:place].count(level) + 1} of {count}" * (count > 1)
    return [bold(f"{frame.graph}: {level}{piece}"), note(title(frame))]


def draw_graphs(record: Sequence[Event], fold: bool) -> Diagram:
    diagram = Diagram.blank("graph", "TB")
    entries = shown_entries(record, fold)
    panels: dict[int, Panel] = {}
    for number, (frame, events) in enumerate(entries):
        ops = ops_of(traced_nodes(events))
        picture = picture_of(f"entry{number}", ops, events, diagram)
        heading: list[Row] = [bold(frame.graph or "no graph"), note(title(frame))]
        panels[frame.serial] = picture.draw(diagram, heading, folded(ops, fold))
    for name, (stub, frames) in stubs_of(entries).items():
        draw_stub(diagram, name, stub, frames)
        for tail in (panels[frame.serial] for frame in frames):
            looks = {"ltail": f"cluster_{tail.name}", "minlen": "2", **drawing.HAND_OFF}
            diagram.edge(tail.output, name, **looks)
        for number, (_, resume) in enumerate(stub.exits):
            heads = [panels[frame.serial] for frame, _ in entries if frame.cache == resume.name]
            if not heads:
                rows = [literal(resume.name), note("not reached, or left uncompiled")]
                add_box(diagram, f"{name}_{number}", label(rows), drawing.OMITTED)
                diagram.edge(name, f"{name}_{number}", **drawing.NOT_TAKEN)
            for head in heads:
                first, *others = head.tops
                looks = {"lhead": f"cluster_{head.name}", "minlen": "2", **drawing.HAND_OFF}
                diagram.edge(name, first, **looks)
                for other in others:
                    diagram.edge(name, other, style="invis", minlen="2")
    for each in panels.values():
        each.picture.draw_insides(diagram)
    diagram.tile(4)
    return diagram.finish(MEANINGS)


def draw_aten(record: Sequence[Event], fold: bool) -> Diagram:
    diagram = Diagram.blank("aten", "TB")
    for number, (frame, events) in enumerate(compiled_entries(record)):
        lowered = [event for event in of_kind(events, GraphLowered) if event.level != "joint"]
        for place, event in enumerate(lowered):
            ops = ops_of(event.graph_module.graph.nodes)
            picture = picture_of(f"entry{number}_{place}", ops, events, diagram)
            picture.most_panels = 3 if event.level == "aten" else 1
            heading = heading_of(frame, [each.level for each in lowered], place)
            picture.draw(diagram, heading, folded(ops, fold))
            picture.draw_insides(diagram)
    diagram.tile(5)
    return diagram.finish(MEANINGS)


def draw_joint(record: Sequence[Event], fold: bool) -> Diagram:
    diagram = Diagram.blank("joint", "TB")
    for number, (frame, events) in enumerate(compiled_entries(record)):
        joints = [event for event in of_kind(events, GraphLowered) if event.level == "joint"]
        for joint, split in zip(joints, of_kind(events, GraphPartitioned), strict=False):
            ops = ops_of(joint.graph_module.graph.nodes)
            picture = picture_of(f"entry{number}", ops, events, diagram)
            picture.is_joint, picture.most_panels = True, 1
            picture.saved = {each.name: each.bytes for each in split.saved if not each.is_input}
            picture.remarks = dict.fromkeys(split.recomputed, "□ computed again, not saved")
            for node in joint.graph_module.graph.nodes:
                if node.meta.get("accumulates"):
                    picture.remarks[node.name] = "adds up two gradients"
            saved = f"saves {counted(len(picture.saved), 'tensor')}, {in_bytes(split.saved_bytes)}"
            heading: list[Row] = [bold(f"{frame.graph}: joint"), note(f"{title(frame)}; {saved}")]
            picture.draw(diagram, heading, folded(ops, fold, is_joint=True))
            picture.draw_insides(diagram)
    diagram.tile(2)
    return diagram.finish(MEANINGS, "dashed arrow: a value that the backward pass needs")
