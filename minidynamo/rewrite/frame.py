"""The rewritten frame: call the graph, commit the side effects, and return or hand off.

Dynamo writes it as bytecode. Ours is Python source, so what you can read is what runs:

    def toy(a, b):
        try:
            [x, lt] = graph_0(a, b)
        except BaseException as error:
            return recover(error, None, a, b)
        return [b, x, lt, step_at_line_3]
"""

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.fx import GraphModule

from minidynamo import _runtime
from minidynamo.cache.code_cache import BreakStub, CodeCache
from minidynamo.cpython import generated
from minidynamo.guards.sources import Argument, Source
from minidynamo.rewrite.commit import Commit
from minidynamo.rewrite.hand_off import HAND_OFFS, hand_off
from minidynamo.rewrite.rebuild import Builder
from minidynamo.rewrite.recovery import Recovery
from minidynamo.tensors import torch_private
from minidynamo.tracer.root import RootFrame
from minidynamo.tracer.values import Constant, Variable


class RewrittenFrame:
    """Building one raises `Unsupported` if the trace must stop earlier than it did."""

    stub: BreakStub | None = None
    graph: GraphModule | None = None
    graph_name: str | None = None

    def __init__(self, cache: CodeCache, frame: RootFrame, result: Variable | None) -> None:
        """`result` is None if the trace stopped at a graph break."""
        trace, builder = self.trace, self.builder = frame.trace, Builder(frame.trace)
        self.name = builder.fresh(cache.name)
        self.call_lines: list[str] = []
        if (result is None or cache.is_resume_point) and (note := HAND_OFFS.find("segments")):
            note(cache, frame)
        if result is None:
            self.exit, self.stub = hand_off(cache, frame, builder)
        else:
            self.exit = builder.build(result)
        self.commit = Commit(trace, builder)
        if trace.journal.writes or trace.journal.cache_hits or trace.custom_ops:
            self.commit.replay_journal()
        self.switches: list[str] = []
        if trace.torch_state.at_entry or trace.handled[0] is not trace.handled_at_entry:
            self.replay_switches()
        builder.finish()
        for check in trace.at_end:
            check(builder)
        if trace.graph.op_count:  # Only now is it known which of its nodes are outputs.
            if switches := trace.torch_state.at_entry:
                trace.torch_state.bring_graph_up_to_date(switches)
            self.graph = torch_private.forgetful(trace.graph.finish(list(builder.outputs)))
        if trace.recorder:
            trace.recorder.finish(frame, cache.name, has_stopped=result is None)

    def replay_switches(self) -> None:
        """Leave the thread as the traced code did: its exception, its grad mode and the like."""
        trace, builder, lines = self.trace, self.builder, self.switches
        state = trace.torch_state
        if trace.handled[0] is not trace.handled_at_entry:
            lines.append(builder.call(_runtime.set_handled_exception, *trace.handled))
        if state.clears_autocast_cache:
            lines.append(builder.call(torch.clear_autocast_cache))
        for switch, value in state.current().items():
            if value != state.at_entry[switch]:
                lines.append(builder.call(switch.setter, *map(Constant, (*switch.args, value))))

    @property
    def example_inputs(self) -> list[Any]:
        return [real for _, real in self.trace.graph.inputs.values()]

    def call_graph(
        self, name: str, compiled: Callable[..., Any], on_fault: Callable[[Exception], None]
    ) -> None:
        trace, builder, self.graph_name = self.trace, self.builder, name
        inputs = [builder.parameter(source) for source, _ in trace.graph.inputs.values()]
        assert self.graph
        handler = None if trace.custom_ops else on_fault
        recovery = Recovery(self.graph, dict(trace.torch_state.at_entry), handler)
        recover, snapshot = builder.helper(recovery, "recover"), "None"
        if trace.graph.written_inputs or (trace.graph.is_random and trace.graph.may_raise):
            recovery.plan_snapshot(trace.graph)
            has_tensors = any(isinstance(each, torch.Tensor) for each in self.example_inputs)
            if has_tensors or recovery.saved or recovery.random_devices:
                snapshot = builder.fresh("snapshot")
                self.call_lines.append(f"{snapshot} = {recover}.snapshot({', '.join(inputs)})")
        targets = f"[{', '.join(builder.outputs.values())}] = " if builder.outputs else ""
        self.call_lines += [
            "try:",
            f"    {targets}{builder.helper(compiled, name)}({', '.join(inputs)})",
            "except BaseException as error:",
            *(f"    {line}" for line in self.commit.on_error),
            f"    return {recover}({', '.join(['error', snapshot, *inputs])})",
        ]

    @property
    def parameters(self) -> list[Source]:
        """The frame's own arguments first, in their order."""
        sources = self.builder.parameters
        return sorted(sources, key=lambda at: at.constant if isinstance(at, Argument) else math.inf)

    @property
    def source(self) -> str:
        body = [*self.commit.before_graph, *self.call_lines, *self.builder.lines]
        body += [*self.commit.after_graph, *self.switches, f"return {self.exit}"]
        header = f"def {self.name}({', '.join(map(self.builder.parameter, self.parameters))}):\n"
        return header + "".join(f"    {line}\n" for line in body)

    def function(self) -> FunctionType:
        return generated.execute("rewritten", self.source, self.builder.namespace).pop(self.name)
