"""`explain`: compile a call afresh, and tell what happened (Dynamo: `torch._dynamo.explain`)."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.fx import GraphModule

from minidynamo import events
from minidynamo.api import check_callable, check_options
from minidynamo.backends import Backend
from minidynamo.compiled import wrap
from minidynamo.driver import Compiler
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.tracing import FrameCompiled, GraphBreak, GraphCaptured, GuardRecord

Kind = TypeVar("Kind", bound=events.Event)


class Explanation:
    def __init__(self, record: list[events.Event], result: Any) -> None:
        self.events, self.result = record, result

    def of_kind(self, kind: type[Kind]) -> list[Kind]:
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def graphs(self) -> list[GraphModule]:
        return [event.graph_module for event in self.of_kind(GraphCaptured)]

    @property
    def break_reasons(self) -> list[GraphBreak]:
        return self.of_kind(GraphBreak)

    @property
    def guards(self) -> list[GuardRecord]:
        return [guard for frame in self.of_kind(FrameCompiled) for guard in frame.guards]

    @property
    def kernels(self) -> list[KernelGenerated]:
        return self.of_kind(KernelGenerated)

    @property
    def graph_count(self) -> int:
        return len(self.graphs)

    @property
    def graph_break_count(self) -> int:
        return len(self.break_reasons)

    @property
    def op_count(self) -> int:
        return sum(event.op_count for event in self.of_kind(GraphCaptured))


def explain(
    fn: Any,
    *,
    backend: str | Backend = "auto",
    fullgraph: bool = False,
    dynamic: bool | None = None,
    **unknown: Any,
) -> Callable[..., Explanation]:
    """`explain(fn)(*args)` compiles and runs that call in a cache of its own, and explains it."""
    function = check_options(backend, fullgraph, dynamic, unknown)
    check_callable("explain", fn)

    def run(*args: Any, **kwargs: Any) -> Explanation:
        compiled = wrap(fn, Compiler(lambda: function, fullgraph, dynamic), explain)
        with events.recording() as record:
            result = compiled(*args, **kwargs)
        return Explanation(record, result)

    return run
