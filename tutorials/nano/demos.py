"""What your nano can do after each step. `demo(step, nano)` prints that, and returns a diagram.

python tutorials/nano/demos.py 4    # runs tutorials/exercises/nano.py, and saves out/nano_4.svg
"""

import argparse
import copy
import importlib.util
import runpy
import sys
import traceback
from collections import Counter
from operator import getitem
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from minidynamo.cpython.decode import decode
from minidynamo.cpython.instructions import ResumePoint
from minidynamo.views.drawing import (
    COMPUTED,
    GIVEN,
    KERNEL,
    OMITTED,
    RETURNED,
    STOPPED,
    Diagram,
    bold,
    code,
    note,
)

HERE = Path(__file__).resolve().parent
NODES = {GIVEN: "input", COMPUTED: "operation", RETURNED: "output"}


def name_of(function):
    return getattr(function, "__name__", function).removesuffix(".default")


def text_of(node):
    if node.op == "placeholder":
        return node.name
    shown = [name_of(x) if callable(x) else repr(x) for x in node.args]
    return f"{node.name} = {name_of(node.target)}({', '.join(shown)})"


def draw_node(canvas, prefix, node):
    style = RETURNED if any(user.op == "output" for user in node.users) else COMPUTED
    style = GIVEN if node.op == "placeholder" else style
    canvas.box(prefix + node.name, [code(text_of(node))], style)


def draw_edges(canvas, prefix, nodes):
    for node in nodes:
        canvas.edges((prefix + each.name, prefix + node.name) for each in node.all_input_nodes)


def draw_graph(diagram, prefix, heading, graph_module):
    nodes = [node for node in graph_module.graph.nodes if node.op != "output"]
    with diagram.panel(prefix, [bold(heading)]) as panel:
        for node in nodes:
            draw_node(panel, prefix, node)
        draw_edges(panel, prefix, nodes)


def listing(graph_module):
    nodes = graph_module.graph.nodes if graph_module else ()
    return [text_of(node) for node in nodes if node.op.startswith("call")]


def root_cache(compiled):
    return next(iter(compiled._compiler.caches.values()))


def first_frame(nano, function, *args):
    """Compile a call, and return the RewrittenFrame for the start of the function."""
    compiled = nano.compile(function, backend="eager")
    compiled(*args)
    return root_cache(compiled).all_entries[0].rewritten


def hook(nano):
    def double(x):
        return x * 2

    def outer(x):
        return double(F.relu(x))

    conversions, runs = Counter(), []

    def triple(call):
        runs.append(call)
        return call.values[0] * 3

    def convert(cache, call):
        conversions[call.function] += 1
        return nano.CacheEntry([], triple if call.function is double else None)

    hooked, x = nano.hook(outer, nano.Compiler(convert)), torch.tensor([-1.0, 1.0])
    results = [hooked(x) for _ in range(3)]
    print(f"We put `x * 3` in the place of each frame of `double`. For x = {x}:")
    print(f"  outer(x)  = {outer(x)}\n  hooked(x) = {results[-1]}")
    diagram = Diagram.blank("hook")
    diagram.box("call", [code("hooked(x)"), note("called 3 times")], GIVEN)
    for function, style in ((outer, COMPUTED), (double, STOPPED)):
        rows = [code(function.__name__), note(f"calls of convert: {conversions[function]}")]
        diagram.box(function.__name__, rows, style)
    diagram.box("relu", [code("F.relu")], OMITTED)
    diagram.box("yours", [code("x * 3"), note(f"runs: {len(runs)}")], RETURNED)
    diagram.edges([("call", "outer"), ("outer", "relu"), ("outer", "double"), ("double", "yours")])
    meanings = {COMPUTED: "left to Python", STOPPED: "replaced", OMITTED: "skipped by the hook"}
    return diagram.finish(meanings)


def interpreter(nano):
    def scale(x, n):
        return x.sin() * (n + 1)

    def describe(variable):
        if isinstance(variable, nano.Lazy):
            return variable.source.name
        if isinstance(variable, nano.Method):
            return f"{describe(variable.items[1])}.{name_of(variable.items[0].value)}"
        return "NULL" if variable is nano.NULL else repr(variable.node or variable.value)

    steps, step = [], nano.Frame.step

    def watched_step(frame):
        name, argument, *_ = frame.program.instructions[frame.index]
        result = step(frame)
        if name in ("OPERATOR", "CALL"):
            argument = name_of(argument[0]) if name == "OPERATOR" else argument[0]
        text = name if name in ("PUSH_NULL", "RETURN_VALUE") else f"{name} {argument}"
        steps.append((text, list(map(describe, frame.stack)), list(frame.trace.graph.nodes)))
        return result

    program, x = decode(scale.__code__), torch.ones(2)
    nano.Frame.step = watched_step
    try:
        call = nano.Call(scale, (x, 2))
        rewritten = nano.interpret(program, ResumePoint(0, program.parameters), call)
    finally:
        nano.Frame.step = step
    rewritten.compiled = rewritten.graph.forward
    print("The graph of `x.sin() * (n + 1)`, for n = 2:", *listing(rewritten.graph), sep="\n  ")
    for n in (2, 9):
        print(f"For n = {n} it gives {rewritten(nano.Call(scale, (x, n)))}; eager, {scale(x, n)}")
    print("The graph is wrong for another n. That is what step 3 is for.")

    diagram, drawn = Diagram.blank("interpreter", ranksep="0.12", nodesep="0.5"), []
    for index, (text, stack, nodes) in enumerate(steps):
        row = (code(text), note(f"[{', '.join(stack)}]"))
        diagram.box(f"step{index}", [row], OMITTED)
        if index:
            diagram.edge(f"step{index - 1}", f"step{index}", weight="99")
        for node in nodes[len(drawn) :]:
            if node.op != "placeholder":
                with diagram.subgraph(graph_attr={"rank": "same"}) as row:
                    row.box(node.name, [code(text_of(node))], COMPUTED)
                    row.edge(f"step{index}", node.name, style="dashed")
                inputs = [each for each in node.all_input_nodes if each.op != "placeholder"]
                diagram.edges((each.name, node.name) for each in inputs)
        drawn = nodes
    return diagram.finish({OMITTED: "an instruction, and the stack after it", COMPUTED: "a node"})


def guards(nano):
    def scale(x, n):
        return x * n

    compiled, diagram = nano.compile(scale, backend="eager"), Diagram.blank("guards", "LR")
    for index, (size, n) in enumerate([(3, 2), (3, 2), (3, 2.0), (5, 2), (3, 2.0)]):
        text, call = f"scale(randn({size}), {n})", nano.Call(scale, (torch.randn(size), n))
        before = nano.stats["graphs"]
        compiled(*call.values)
        is_new, cache = nano.stats["graphs"] > before, root_cache(compiled)
        entry = compiled._compiler.entry_for(cache, call)
        place = [each is entry for each in cache.all_entries].index(True) + 1
        print(f"{text:<22}{'compiles' if is_new else 'reuses'} entry {place}")
        diagram.box(f"call{index}", [code(f"{index + 1}. {text}")], STOPPED if is_new else GIVEN)
        diagram.edge(f"call{index}", f"entry{place}", minlen="2")
        if is_new:
            rows = [bold(f"entry {place}")]
            for guard in entry.guards:
                about = ", ".join(source.name for source in guard.sources)
                facts = repr(guard.expected).replace("<class '", "").replace("'>", "")
                rows.append(code(f"{name_of(guard.describe)}({about}) == {facts}", 9))
            diagram.box(f"entry{place}", rows, COMPUTED, align="left")
    return diagram.finish({STOPPED: "no entry fits", GIVEN: "an entry fits"})


def graph_breaks(nano):
    def halve(x):
        x = x.abs()
        while x.max() > 1:
            x = x / 2
        return x - 1

    compiled, x = nano.compile(halve, backend="eager"), torch.tensor([-100.0, 8.0])
    print(f"A loop that tests a tensor gives {compiled(x)}, and in eager {halve(x)}.")
    root, diagram = root_cache(compiled), Diagram.blank("graph_breaks", ranksep="0.35")
    caches = [cache for cache in (root, *root.siblings.values()) if cache.all_entries]
    print(f"Its seven turns need only {len(caches)} graphs: before, in and after the loop.")
    for place, cache in enumerate(caches):
        rewritten = cache.all_entries[0].rewritten
        heading = f"from instruction {cache.point.index}"
        rows = [bold(heading), *map(code, listing(rewritten.graph))]
        diagram.box(f"graph{place}", rows, COMPUTED if rewritten.stub else RETURNED, align="left")
        if rewritten.stub:
            name = cache.program.instructions[rewritten.point.index].name
            rows = [code(f"{rewritten.point.index}: {name}"), note(rewritten.reason)]
            diagram.box(f"stub{place}", rows, STOPPED)
            diagram.edge(f"graph{place}", f"stub{place}")
            exits = [caches.index(each) for each in rewritten.stub.exits if each in caches]
            diagram.edges((f"stub{place}", f"graph{each}") for each in exits)
    meanings = {
        COMPUTED: "a graph",
        STOPPED: "a stub, which Python runs",
        RETURNED: "the last graph",
    }
    return diagram.finish(meanings)


def side_effects(nano):
    def update(x, state, log):
        log.append(state.mean)
        state.mean = 0.9 * state.mean + 0.1 * x
        log.append("updated")
        return x - state.mean

    state, log = SimpleNamespace(mean=torch.zeros(1)), []
    rewritten = first_frame(nano, update, torch.ones(1), state, log)
    print(f"One graph, no break, and then {len(rewritten.writes)} writes.\n  {state}\n  log={log}")
    diagram = Diagram.blank("side_effects")
    rows = [bold("first the graph, which writes nothing"), *map(code, listing(rewritten.graph))]
    diagram.box("0", rows, COMPUTED, align="left")
    for place, (container, key, value) in enumerate(rewritten.writes, 1):
        if nano.OUTPUTS in value.operands:
            shown = rewritten.outputs[value.operands[1]].name
        else:
            shown = repr(value.step()) if value.name == "built" else f"<the old {value.name}>"
        action = f".append({shown})" if key is nano.MISSING else f"[{key!r}] = {shown}"
        diagram.box(str(place), [code(container.name + action)], STOPPED)
        diagram.edge(str(place - 1), str(place))
    diagram.box("end", [code(f"return {rewritten.outputs[0].name}")], RETURNED)
    diagram.edge(str(len(rewritten.writes)), "end")
    return diagram.finish({STOPPED: "a write from the journal"})


def calls_and_modules(nano):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4, bias=False))

        def forward(self, x):
            return x + self.layers(x)

    compiled, before = nano.compile(lambda model, x: model(x), backend="eager"), nano.stats.copy()
    for _ in range(3):
        compiled(Residual(), torch.randn(4))
    entry, grown = root_cache(compiled).all_entries[0], nano.stats - before
    print(f"Three models, each of five modules: {grown['graphs']} graph, {grown['breaks']} breaks.")
    print(f"The parameters are inputs, and {len(entry.guards)} guards stand for the Python.")
    diagram = Diagram.blank("calls_and_modules")
    draw_graph(diagram, "graph", "five calls of forward, in one graph", entry.rewritten.graph)
    return diagram.finish(NODES)


def lowering(nano):
    def gate(x):
        y = x.sigmoid()
        y[0].mul_(2)
        return y + 1

    x = torch.randn(2, 3)
    graph = first_frame(nano, gate, x).graph
    lowered = nano.lower(graph, [x])
    print("As captured:", *listing(graph), sep="\n  ")
    print("Lowered, with no write left:", *listing(lowered), sep="\n  ")
    print("The same as eager:", torch.allclose(lowered(x)[0], gate(x)))
    diagram = Diagram.blank("lowering")
    draw_graph(diagram, "before", "captured: no arrow leaves mul_", graph)
    draw_graph(diagram, "after", "lowered: the arrows say it all", lowered)
    return diagram.finish(NODES, abreast=2)


def fusion(nano):
    def layer(x, weight):
        return F.silu((x * 2 + 1) @ weight)

    inputs = [torch.randn(8, 8), torch.randn(8, 8)]
    lowered = nano.lower(first_frame(nano, layer, *inputs).graph, inputs)
    fused = nano.fuse(lowered)
    calls = [x for x in fused.graph.nodes if x.op == "call_function" and x.target is not getitem]
    print(*(node.target.source for node in calls if hasattr(node.target, "source")), sep="\n\n")
    print(f"\n{len(listing(lowered))} passes over memory have become {len(calls)}.")
    print("The same as eager:", torch.allclose(fused(*inputs)[0], layer(*inputs), atol=1e-5))
    diagram, nodes = Diagram.blank("fusion"), list(lowered.graph.nodes)
    for place, group in enumerate(nano.schedule(nodes)):
        if len(group) > 1:
            with diagram.panel(f"kernel{place}", [bold("one kernel")], KERNEL) as panel:
                for node in group:
                    draw_node(panel, "", node)
        elif group[0].op != "output":
            draw_node(diagram, "", group[0])
    draw_edges(diagram, "", nodes[:-1])
    return diagram.finish(NODES)


def backward(nano):
    def wave(x, w):
        return (x * w).sin()

    inputs = [torch.randn(3), torch.randn(3, requires_grad=True)]
    joint = nano.lower_joint(first_frame(nano, wave, *inputs).graph, inputs, 0)
    first, second = nano.partition(joint)
    diagram = Diagram.blank("backward", nodesep="0.3")
    draw_graph(diagram, "forward", "forward", first)
    draw_graph(diagram, "backward", "backward", second)
    saved = first.graph.output_node().args[0][1:]
    for node, placeholder in zip(saved, second.graph.find_nodes(op="placeholder"), strict=False):
        diagram.edge(f"forward{node.name}", f"backward{placeholder.name}", style="dashed")

    gpt = SimpleNamespace(**runpy.run_path(str(HERE / "checks" / "nano_gpt.py")))
    counting = [(torch.randint(99, (4, 1)) + torch.arange(9)) % gpt.VOCABULARY for _ in range(31)]
    model, before = gpt.GPT(), nano.stats.copy()
    ours = gpt.train(nano.compile(copy.deepcopy(model)), counting, seed=0)
    eagers, grown = gpt.train(model, counting, seed=0), nano.stats - before
    print(f"A GPT learns to count, on {grown['graphs']} graph with {grown['kernels']} kernels.")
    print("  step   your loss   eager's")
    for step in range(0, len(counting), 5):
        print(f"  {step:4}   {ours[step]:9.4f}   {eagers[step]:7.4f}")
    return diagram.finish(NODES, "dashed: saved for the backward pass")


def triton(nano):
    def shifted(x, row):
        return (x + row).relu()

    inputs, diagram = [torch.randn(25, 100), torch.randn(100)], Diagram.blank("triton")
    lowered = nano.lower(first_frame(nano, shifted, *inputs).graph, inputs)
    nodes = [node for node in lowered.graph.nodes if node.op == "call_function"]
    reads, writes = nano.boundary(nodes)
    source = nano.print_triton(reads, nodes, writes)
    print(source)
    if importlib.util.find_spec("triton"):
        result = nano.compile(shifted, backend="triton")(*inputs)
        print(
            "\nIn Triton's interpreter, the same as eager:", torch.equal(result, shifted(*inputs))
        )
    else:
        print("\nIt was not run, because Triton is not installed.")
    diagram.box("kernel", [code(line, 10) for line in source.splitlines()], KERNEL, align="left")
    size = inputs[0].numel()
    for program, start in enumerate(range(0, size, nano.BLOCK)):
        end = start + nano.BLOCK
        masked = f"{end - size} masked off" if end > size else "all in range"
        rows = [bold(f"program {program}"), code(f"index {start} to {end - 1}"), note(masked)]
        diagram.box(str(program), rows, STOPPED if end > size else COMPUTED)
        diagram.edge("kernel", str(program))
    return diagram.finish({}, f"{size} elements. On a GPU, the programs run at the same time.")


FRONT_END = hook, interpreter, guards, graph_breaks, side_effects, calls_and_modules
DEMOS = dict(enumerate([*FRONT_END, lowering, fusion, backward, triton], 1))


def demo(step, nano):
    """Run the module `nano` on an example for this step. Return a diagram, which has `save`.

    If a function that it needs is still to be written, say which, and return None.
    """
    try:
        with torch.random.fork_rng([]), torch.enable_grad():
            torch.manual_seed(0)
            return DEMOS[step](nano)
    except NotImplementedError as error:
        if error.args:
            raise
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        print(f"`{frame.f_code.co_qualname}` is not written yet, and step {step}'s demo needs it.")
        return None


if __name__ == "__main__":
    sys.path.append(str(HERE.parent))
    from grading.verdicts import load

    parser = argparse.ArgumentParser(description="Show what your nano can do after a step.")
    parser.add_argument("step", type=int, choices=DEMOS)
    parser.add_argument("file", type=Path, nargs="?", default=HERE.parent / "exercises" / "nano.py")
    options = parser.parse_args()
    if not options.file.is_file():
        parser.error(f"there is no file {options.file}")
    picture = demo(options.step, load(options.file, "demo"))
    if picture is None:
        raise SystemExit(1)
    Path("out").mkdir(exist_ok=True)
    print(f"The diagram is in {picture.save(f'out/nano_{options.step}.svg')}")
