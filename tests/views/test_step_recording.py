import torch

import minidynamo
from minidynamo import events
from minidynamo.events import PhaseTimed, timed
from minidynamo.events.tracing import FrameCompiled, GraphCaptured
from minidynamo.views.step_recording import SegmentTraced


def double(x):
    return x * 2


def branch(x, unused):
    y = double(x).sum()
    if y > 0:
        return y + 1
    return y


def record(kind):
    with events.recording() as found:
        minidynamo.compile(branch, backend="eager")(torch.ones(3), [1])
    return found, [event for event in found if isinstance(event, kind)]


def test_steps_follow_inlined_calls_and_stop_at_the_break():
    _, (first, second) = record(SegmentTraced)
    assert first.listing is second.listing
    assert first.listing.instructions[first.stop].name == "POP_JUMP_IF"
    assert (first.start, second.stop) == (0, None)
    (product,) = [step for step in first.steps if "mul" in step.node_names]
    assert (product.depth, product.location.source) == (1, "return x * 2")
    assert product.stack == ("unread x", "2")
    assert "type(x) is Tensor" in product.guards
    assert dict(first.steps[-1].locals) == {
        "x": "x: float32[3]",
        "unused": "unread unused",
        "y": "sum_1: float32[]",
    }


def test_steps_add_up_to_the_graph_and_the_guards():
    found, (segment, _) = record(SegmentTraced)
    graph = next(each for each in found if isinstance(each, GraphCaptured)).graph_module.graph
    entry = next(each for each in found if isinstance(each, FrameCompiled))
    nodes = {name for step in segment.steps for name in step.node_names}
    assert nodes == {node.name for node in graph.nodes} - {"output"}
    guards = {guard for step in segment.steps for guard in step.guards}
    assert {each.expression for each in entry.guards if "x" in each.path} <= guards
    assert not any("unused" in guard for guard in guards)


def test_a_phase_is_emitted_after_those_inside_it():
    with events.recording() as found, timed("outer"), timed("inner"):
        pass
    assert [event.phase for event in found] == ["inner", "outer"]
    assert {"tracing", "backend", "guards"} <= {event.phase for event in record(PhaseTimed)[1]}
