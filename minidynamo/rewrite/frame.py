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
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.fx import GraphModule

from minidynamo import _runtime
from minidynamo.cache.code_cache import BreakStub, CodeCache
from minidynamo.cpython import generated
from minidynamo.cpython.instructions import ResumePoint
from minidynamo.cpython.liveness import live_locals
from minidynamo.guards.sources import Argument, Source
from minidynamo.rewrite.commit import Commit
from minidynamo.rewrite.onlookers import has_onlooker
from minidynamo.rewrite.rebuild import LITERALS, Builder
from minidynamo.rewrite.recovery import Recovery
from minidynamo.tensors import FakeTensor
from minidynamo.tracer.breaks import LeaveUncompiled
from minidynamo.tracer.root import RootFrame
from minidynamo.tracer.values import NULL, Constant, Iterator, Lazy, Tensor, Variable, reachable

# Through these, code can keep or change the dict of its locals, which belongs to one real frame.
NEED_ONE_FRAME = frozenset({"locals", "exec"})


class RewrittenFrame:
    """Building one raises `Unsupported` if the trace must stop earlier than it did."""

    def __init__(self, site: CodeCache, frame: RootFrame, result: Variable | None) -> None:
        self.trace = trace = frame.trace
        self.builder = Builder(trace)
        self.name = self.builder.fresh(site.name)
        self.step: BreakStub | None = None
        if result is None or site.is_resume_point:
            site.note_work(frame)
        self.exit = self.hand_off(site, frame) if result is None else self.builder.build(result)
        self.commit = Commit(trace, self.builder)
        self.switches = self.replay_switches()
        self.builder.finish()
        self.graph = self.finish_graph()
        self.call_lines: list[str] = []

    def hand_off(self, site: CodeCache, frame: RootFrame) -> str:
        program = frame.program
        if NEED_ONE_FRAME.intersection(program.code.co_names):
            raise LeaveUncompiled("it has a graph break, and uses locals() or exec()")
        live = live_locals(program, frame.current)
        bound = sorted(frame.slots.keys() & {*program.code.co_varnames, *program.code.co_cellvars})
        names = [
            name
            for name in bound
            if name in live or keeps_something_alive(frame.slots[name], frame.stack)
        ]
        if names != bound and has_onlooker(frame):
            names = bound
        nulls = tuple(value is NULL for value in frame.stack)
        values = [frame.slots[name] for name in names] + [x for x in frame.stack if x is not NULL]
        items = [self.builder.build(value) for value in values]
        self.step = choose_step(site, frame, ResumePoint(frame.current, tuple(names), nulls))
        items.append(self.builder.helper(self.step, self.step.name))
        return f"[{', '.join(items)}]"

    def replay_switches(self) -> list[str]:
        """Leave the thread as the traced code did: its exception, its grad mode and the like."""
        trace, builder, lines = self.trace, self.builder, []
        state = trace.torch_state
        if trace.handled[0] is not trace.handled_at_entry:
            lines.append(builder.call(_runtime.set_handled_exception, *trace.handled))
        if state.clears_autocast_cache:
            lines.append(builder.call(torch.clear_autocast_cache))
        for switch, value in state.current().items():
            if value != state.at_entry[switch]:
                lines.append(builder.call(switch.setter, *map(Constant, (*switch.args, value))))
        return lines

    def finish_graph(self) -> GraphModule | None:
        graph = self.trace.graph
        if graph.op_count == 0:
            return None
        self.trace.torch_state.bring_graph_up_to_date(self.trace.torch_state.at_entry)
        return generated.forgetful(graph.finish(list(self.builder.outputs)))

    @property
    def example_inputs(self) -> list[Any]:
        return [real for _, real in self.trace.graph.inputs.values()]

    def call_graph(
        self, name: str, compiled: Callable[..., Any], on_fault: Callable[[Exception], None]
    ) -> None:
        builder = self.builder
        inputs = [builder.parameter(source) for source, _ in self.trace.graph.inputs.values()]
        recovery = self.recovery(on_fault)
        recover, snapshot = builder.helper(recovery, "recover"), "None"
        if recovery.needs_snapshot:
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

    def recovery(self, on_fault: Callable[[Exception], None]) -> Recovery:
        graph = self.trace.graph
        assert self.graph
        positions = {source: index for index, (source, _) in enumerate(graph.inputs.values())}
        written = {key: positions[x.source] for key, x in graph.written_inputs.items() if x.source}
        examples = (node.meta.get("example_value") for node in self.graph.graph.nodes)
        devices = dict.fromkeys(each.device for each in examples if isinstance(each, FakeTensor))
        return Recovery(
            self.graph,
            dict(self.trace.torch_state.at_entry),
            tuple(at for storage, at in written.items() if storage in graph.saved_inputs),
            tuple(at for storage, at in written.items() if storage not in graph.saved_inputs),
            tuple(devices) if graph.is_random and graph.may_raise else (),
            None if self.trace.has_custom_op else on_fault,
        )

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


def choose_step(site: CodeCache, frame: RootFrame, point: ResumePoint) -> BreakStub:
    work = site.shared.work
    if loop := work.idle_loop(frame):
        if step := site.step_at(point, loop):
            return step
        if not loop.body.isdisjoint(work.on_scalars):
            raise LeaveUncompiled("a loop over single elements has a graph break")
    step = site.step_at(point)
    assert step
    return step


def keeps_something_alive(value: Variable, stack: list[Variable]) -> bool:
    """Whether a local that nobody reads again must be kept all the same.

    An object from outside may have a finaliser, as a temporary directory does, and eager would
    not run that before the function returns. Numbers and strings can go. So can a tensor, unless
    it has a weak reference, or the instruction at the break might give it one.
    """
    if isinstance(value, Tensor) and any(value is each for each in stack):
        return True
    if isinstance(value, Lazy) and type(value.real) is torch.Tensor:
        return weakref.getweakrefcount(value.real) > 0 or any(value is each for each in stack)
    parts = list(reachable(value))
    if any(isinstance(part, Iterator) for part in parts):
        return False
    kinds = (
        type(part.real) if isinstance(part, Lazy) else part.cls for part in parts if part.source
    )
    return any(kind not in (*LITERALS, torch.Tensor) for kind in kinds)
