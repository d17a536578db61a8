"""The stages that are FX graphs: the captured ones with their breaks, ATen's, and the joint."""

from collections.abc import Hashable

from torch import fx
from torch.fx import GraphModule

from minidynamo.views import drawing
from minidynamo.views.diagrams.dataflow import MEANINGS, Panel, Picture, Sheet
from minidynamo.views.diagrams.frames import draw_stub, shown_entries, stubs_of
from minidynamo.views.diagrams.outline import Part, ops_of
from minidynamo.views.drawing import Diagram, bold, literal, note
from minidynamo.views.entries import FOR_KERNELS, Entry, Graph, Record, counted, in_bytes, title
from minidynamo.views.listings import subgraphs

NO_GRAPH = Graph("torch", GraphModule({}, fx.Graph()))


def draw_graphs(record: Record, fold: bool) -> Diagram:
    sheet, entries = Sheet("graph", record, fold), shown_entries(record, fold)
    diagram, panels = sheet.diagram, dict[Entry, Panel]()
    for entry in entries:
        graph = [NO_GRAPH, *entry.graphs_at("torch")][-1]
        heading = [bold(entry.frame.graph or "no graph"), note(title(entry.frame))]
        picture = Picture(sheet, entry.name, entry, graph, heading, subgraphs_named(graph.module))
        panels[entry] = picture.draw_overview(sheet.folded(ops_of(entry.nodes)))
        draw_subgraphs(picture)
    looks = {"minlen": "2", **drawing.HAND_OFF}
    for name, (stub, tails) in stubs_of([] if sheet.focus.paths else entries).items():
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
        each.picture.draw_insides()
    return diagram.finish(MEANINGS, abreast=4)


def subgraphs_named(module: GraphModule) -> dict[str, str]:
    """For each op that takes subgraphs, the words that point to their panels."""
    names, found = subgraphs(module), dict[str, str]()
    for node in module.graph.find_nodes(op="get_attr"):
        for user in node.users if node.target in names else ():
            found[user.name] = f"{found.get(user.name, '')} ▸ {node.target}".strip()
    return found


def draw_subgraphs(outer: Picture) -> None:
    """A panel for each. Those that do the same ops, as in a stack of layers, share one."""
    sheet, alike = outer.sheet, dict[Hashable, list[tuple[str, Graph, list[Part]]]]()
    for name, child in subgraphs(outer.graph.module).items():
        parts = sheet.folded(ops_of(child.graph.nodes))
        signature = Part("stretch", parts).signature if sheet.fold and parts else name
        alike.setdefault(signature, []).append((name, Graph("torch", child), parts))
    for (name, graph, parts), *others in alike.values():
        more = f", and {len(others)} more like it" if others else ""
        heading = [bold(name), note(f"a subgraph of {outer.entry.frame.graph}{more}")]
        picture = Picture(sheet, f"{outer.name}_{name}", outer.entry, graph, heading)
        picture.remarks, picture.most_panels = subgraphs_named(graph.module), 1
        picture.draw(parts)
        draw_subgraphs(picture)


def draw_aten(record: Record, fold: bool) -> Diagram:
    sheet = Sheet("aten", record, fold)
    for picture in sheet.pictures(lambda graph: graph.level in FOR_KERNELS):
        picture.most_panels = 3 if picture.graph.level == "aten" else 1
        picture.draw(sheet.folded(ops_of(picture.graph.nodes.values())))
    return sheet.diagram.finish(MEANINGS, abreast=5)


def draw_joint(record: Record, fold: bool) -> Diagram:
    sheet = Sheet("joint", record, fold)
    for picture in sheet.pictures(lambda graph: graph.split):
        nodes, split = picture.graph.nodes.values(), picture.graph.split
        assert split
        ops = ops_of(nodes)
        forward, backward = ([op for op in ops if op.is_backward == x] for x in (False, True))
        picture.backward, picture.most_panels = backward, 1
        shown = {node.name for node in nodes if sheet.focus.holds(node.meta.get("modules", ()))}
        picture.saved = {x.name: x.bytes for x in split.saved if x.name in shown and not x.is_input}
        picture.remarks = dict.fromkeys(split.recomputed, "□ computed again, not saved")
        sums = (node.name for node in nodes if node.meta.get("accumulates"))
        picture.remarks |= dict.fromkeys(sums, "adds up two gradients")
        saved = f"{counted(len(picture.saved), 'tensor')}, {in_bytes(sum(picture.saved.values()))}"
        picture.heading[1] = note(f"{title(picture.entry.frame)}; saves {saved}")
        picture.draw(sheet.folded(forward) + sheet.folded(backward))
    remark = "dashed arrow: a value that the backward pass needs"
    return sheet.diagram.finish(MEANINGS, remark, abreast=2)
