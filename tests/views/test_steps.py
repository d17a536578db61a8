"""`Explanation.steps`: tracing, one instruction at a time."""

import torch

import minidynamo
from minidynamo.views.steps import MOST_ROWS, Steps


def double(x):
    return x * 2


def outer(x, shift):
    y = double(x) + shift
    if y.sum() > 0:
        return y.sin()
    return y


def explain(function, *args):
    return minidynamo.explain(function, backend="eager")(*args)


def test_a_step_has_the_state_before_it_and_what_it_added():
    steps = explain(outer, torch.ones(3), 5).steps
    (step,) = [each for each in steps if str(each.instruction) == "OPERATOR add"]
    assert step.stack == ("mul: float32[3]", "unread shift")
    assert step.locals == {"x": "x: float32[3]", "shift": "unread shift"}
    assert [node.name for node in step.nodes] == ["add"]
    assert any("shift == 5" in guard for guard in step.guards)
    assert step.location.source == "y = double(x) + shift"
    assert steps[step.number] is step
    assert steps[step.number + 1].stack == ("add: float32[3]",)


def test_the_steps_make_every_node_of_every_graph():
    explanation = explain(outer, torch.ones(3), 5)
    made = [node for step in explanation.steps for node in step.nodes]
    nodes = [node for each in explanation.graphs for node in each.graph.nodes]
    assert len(explanation.graphs) == 2
    assert set(made) == {node for node in nodes if node.op != "output"}
    assert [step.number for step in explanation.steps] == list(range(len(explanation.steps)))
    assert len({step.frame for step in explanation.steps}) == 2


def test_an_inlined_step_knows_its_caller():
    inlined = [step for step in explain(outer, torch.ones(3), 5).steps if step.depth]
    assert {step.location.function for step in inlined} == {"double"}
    (caller,) = {step.caller for step in inlined}
    assert (caller.instruction.name, caller.location.function) == ("CALL", "outer")


def test_library_code_can_be_left_out():
    layer = torch.nn.Linear(3, 3)
    steps = explain(lambda x: layer(x), torch.ones(3)).steps
    own = steps.without_libraries()
    assert 0 < len(own) < len(steps)
    assert {step.location.filename for step in own} == {__file__}


def test_printing():
    steps = explain(double, torch.ones(3)).steps
    text = str(steps)
    assert text.count("return x * 2") == 1
    assert "+ node  mul: float32[3] = x * 2" in text
    assert str(steps[2]).startswith("Step 2 of double: OPERATOR mul")
    assert "stack   [unread x, 2]" in str(steps[2])
    assert [step.number for step in steps[1:3]] == [1, 2]
    assert str(Steps()) == "No instruction was traced."


def test_the_repr_of_many_steps_is_short():
    steps = explain(torch.nn.Linear(3, 3), torch.ones(3)).steps
    assert repr(steps).endswith(f"... and {len(steps) - MOST_ROWS} steps more")
    assert len(repr(steps)) < len(str(steps))
