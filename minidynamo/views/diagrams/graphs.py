"""The stages that are FX graphs: the captured ones with their breaks, ATen's, and the joint."""

from collections.abc import Hashable

from torch.fx import GraphModule

from minidynamo.events.lowering import GraphPartitioned
from minidynamo.views import drawing
from minidynamo.views.diagrams.dataflow import MEANINGS, Panel, Picture, folded
from minidynamo.views.diagrams.frames import draw_stub, shown_entries, stubs_of
from minidynamo.views.diagrams.outline import ops_of
from minidynamo.views.drawing import Diagram, Row, bold, literal, note
from minidynamo.views.entries import FOR_KERNELS, Entry, Graph, Record, counted, in_bytes, title
from minidynamo.views.focus import Focus
from minidynamo.views.listings import operation, subgraphs, type_of


def heading_of(entry: Entry, graph: Graph, graphs: list[Graph]) -> list[Row]:
    """One captured graph may be lowered into several of a level."""
    alike = [each for each in graphs if each.kind == graph.kind]
    piece = f", {alike.index(graph) + 1} of {len(alike)}" if len(alike) > 1 else ""
    level = "calls" if graph.level == "torch" else graph.kind
    return [bold(f"{entry.frame.graph}: {level}{piece}"), note(title(entry.frame))]


def draw_graphs(record: Record, fold: bool) -> Diagram:
    diagram, letters = Diagram.blank("graph"), dict[Hashable, str]()
    entries, focus = shown_entries(record, fold), Focus.of(record)
    panels: dict[Entry, Panel] = {}
    for entry in entries:
        module = next((graph.module for graph in entry.graphs_at("torch")[-1:]), None)
        parts = folded(ops_of(entry.nodes), fold, focus)
        picture = Picture(entry.name, entry, module, focus, parts, letters)
        picture.remarks = subgraphs_named(module) if module else {}
        heading: list[Row] = [bold(entry.frame.graph or "no graph"), note(title(entry.frame))]
        if parts or not focus.paths:
            panels[entry] = picture.draw_overview(diagram, heading)
        if module:
            draw_subgraphs(diagram, picture, module, fold)
    looks = {"minlen": "2", **drawing.HAND_OFF}
    for name, (stub, tails) in stubs_of([] if focus.paths else entries).items():
        draw_stub(diagram, name, stub, tails)
        for tail in tails:
            diagram.edge(panels[tail].output, name, ltail=f"cluster_{tail.name}", **looks)
        for number, (_, resume) in enumerate(stub.exits):
            heads = [panels[entry] for entry in entries if entry.frame.cache == resume.name]
            if not heads:
                rows = [literal(resume.name), note("not reached, or left uncompiled")]
                diagram.box(f"{name}_{number}", rows, drawing.OMITTED)
                diagram.edge(name, f"{name}_{number}", **drawing.NOT_TAKEN)
            for head in heads:
                first, *others = head.tops
                diagram.edge(name, first, lhead=f"cluster_{head.name}", **looks)
                for other in others:
                    diagram.edge(name, other, style="invis", minlen="2")
    for each in panels.values():
        each.picture.draw_insides(diagram)
    return diagram.finish(MEANINGS, abreast=4)


def subgraphs_named(module: GraphModule) -> dict[str, str]:
    """For each op that takes subgraphs, the words that point to their panels."""
    names, found = subgraphs(module), dict[str, str]()
    for node in module.graph.find_nodes(op="get_attr"):
        for user in node.users if node.target in names else ():
            found[user.name] = f"{found.get(user.name, '')} ▸ {node.target}".strip()
    return found


def draw_subgraphs(diagram: Diagram, outer: Picture, module: GraphModule, fold: bool) -> None:
    """A panel for each. Those that do the same ops, as in a stack of layers, share one."""
    alike: dict[Hashable, list[str]] = {}
    for name, child in subgraphs(module).items():
        calls = (node for node in child.graph.nodes if node.op.startswith("call"))
        calls = (node for node in calls if outer.focus.holds(node.meta.get("modules", ())))
        signature = tuple((operation(node), type_of(node)) for node in calls)
        alike.setdefault(signature if fold and signature else name, []).append(name)
    for name, *others in alike.values():
        child = subgraphs(module)[name]
        parts = folded(ops_of(child.graph.nodes), fold, outer.focus)
        picture = Picture(
            f"{outer.name}_{name}", outer.entry, child, outer.focus, parts, outer.letters
        )
        picture.remarks, picture.most_panels = subgraphs_named(child), 1
        more = f", and {len(others)} more like it" if others else ""
        picture.draw(diagram, [bold(name), note(f"a subgraph of {outer.entry.frame.graph}{more}")])
        draw_subgraphs(diagram, picture, child, fold)


def draw_aten(record: Record, fold: bool) -> Diagram:
    diagram, letters, focus = Diagram.blank("aten"), dict[Hashable, str](), Focus.of(record)
    for entry in record.entries():
        graphs = entry.graphs_at(*FOR_KERNELS)
        for place, graph in enumerate(graphs):
            parts = folded(ops_of(graph.nodes.values()), fold, focus)
            picture = Picture(f"{entry.name}_{place}", entry, graph.module, focus, parts, letters)
            picture.most_panels = 3 if graph.level == "aten" else 1
            picture.draw(diagram, heading_of(entry, graph, graphs))
    return diagram.finish(MEANINGS, abreast=5)


def draw_joint(record: Record, fold: bool) -> Diagram:
    diagram, letters, focus = Diagram.blank("joint"), dict[Hashable, str](), Focus.of(record)
    for entry in record.entries():
        splits = entry.of_kind(GraphPartitioned)
        joints = entry.graphs_at("joint")  # The subgraphs of a branch or a loop have their own.
        for place, (joint, split) in enumerate(zip(joints, splits, strict=False)):
            ops = ops_of(joint.nodes.values())
            forward, backward = ([op for op in ops if op.is_backward == x] for x in (False, True))
            parts = folded(forward, fold, focus) + folded(backward, fold, focus)
            picture = Picture(f"{entry.name}_{place}", entry, joint.module, focus, parts, letters)
            picture.backward, picture.most_panels = backward, 1
            shown = {x.name for x in joint.nodes.values() if focus.holds(x.meta.get("modules", ()))}
            kept = (each for each in split.saved if each.name in shown and not each.is_input)
            picture.saved = {each.name: each.bytes for each in kept}
            picture.remarks = dict.fromkeys(split.recomputed, "□ computed again, not saved")
            sums = (node.name for node in joint.nodes.values() if node.meta.get("accumulates"))
            picture.remarks |= dict.fromkeys(sums, "adds up two gradients")
            saved = (
                f"{counted(len(picture.saved), 'tensor')}, {in_bytes(sum(picture.saved.values()))}"
            )
            subtitle = note(f"{title(entry.frame)}; saves {saved}")
            picture.draw(diagram, [heading_of(entry, joint, joints)[0], subtitle])
    remark = "dashed arrow: a value that the backward pass needs"
    return diagram.finish(MEANINGS, remark, abreast=2)
