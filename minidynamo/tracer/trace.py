"""The state of one run of the tracer (Dynamo: `OutputGraph` and `SideEffects`)."""

from __future__ import annotations

import bisect
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from types import TracebackType
from typing import TYPE_CHECKING, Any, Protocol

from torch.fx import Node

from minidynamo import events
from minidynamo._runtime import handled_exception, outer_exception
from minidynamo.cache.skip_rules import MINIDYNAMO
from minidynamo.events.tracing import Location
from minidynamo.guards.checks import Check, Distinct, Guard
from minidynamo.guards.sources import Apply
from minidynamo.plugins import Table
from minidynamo.settings import config
from minidynamo.tensors import FakeMode
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.journal import Journal
from minidynamo.tracer.values import Dict, Lazy, List, Object, Set, Tensor, Variable

if TYPE_CHECKING:
    from minidynamo.tracer.frame import Frame
    from minidynamo.tracer.graph import GraphBuilder
    from minidynamo.tracer.numbers import SymbolOrigin
    from minidynamo.tracer.patches import Reach
    from minidynamo.tracer.torch_state import TorchState

# A loop with a break enters its resume points with new values every turn. Compile for this many,
# so that a flag or a short cycle is still a constant, and then stop asking what the value is.
MOST_VALUES = 3


class StepListener(Protocol):
    """Takes notes on one trace. It must read no value, or watching would add guards."""

    def before_instruction(self, frame: Frame) -> None: ...
    def after_node(self, graph: GraphBuilder, node: Node) -> None: ...
    def finish(self, root: Frame, name: str, has_stopped: bool) -> None: ...


RECORDERS: Table[str, Callable[[], StepListener]] = Table("recorders")
"""Under "instructions", what follows each trace while somebody is watching."""


@dataclass(frozen=True)
class Options:
    fullgraph: bool = False
    dynamic: bool | None = None
    is_resumed: bool = False
    history: dict[str, set[Any]] = field(default_factory=dict)
    """The values that each number and size had in earlier traces of this place."""
    has_foreign_backend: bool = False
    has_default_backend: bool = False
    is_experiment: bool = False  # A pass or policy may ask a node for its modules.

    def observe(self, name: str, real: Any) -> int:
        """How many different values have been seen under this name, this one included."""
        seen = self.history.setdefault(name, set())
        if len(seen) <= max(MOST_VALUES, config.recompile_limit):
            seen.add(repr(real) if isinstance(real, float) else hash((real, real == -1)))
        return len(seen)


class Trace:
    graph: GraphBuilder
    torch_state: TorchState
    has_dropped = False
    """Whether the root frame has let go of an object that it was handed."""
    read_only_before = 0
    """Objects with a lower serial number may not be written, during a speculation."""
    at_end: tuple[Callable[[Any], None], ...] = ()
    """What plug-ins want called with the rewritten frame's `Builder`, once it has built all."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.frames: list[Frame] = []
        self.instruction_count = 0
        self.note_progress()
        self.step_starts: list[int] = []
        """For each instruction of the root frame so far, the next serial number at its start."""
        self.step_lines: list[int] = []
        is_wanted = events.watching() or options.is_experiment
        self.recorder = make() if is_wanted and (make := RECORDERS.find("instructions")) else None

        # Read now: later, the tracer may be handling an exception of its own.
        self.handled_at_entry = Lazy(handled_exception(), Apply(handled_exception))
        self.handled_further_out = Lazy(outer_exception(), Apply(outer_exception))
        self.innermost_at_entry = Lazy(sys.exception(), Apply(sys.exception))
        self.handled: list[Variable] = [self.handled_at_entry]
        """The exception being handled by the root frame, and by each generator that is running."""

        self.guards: list[Guard] = []
        self.break_guards: list[Guard] = []
        """Guards on what may cause a break. They are kept even if tracing stops short of it."""
        self.reaches: dict[int, Reach] = {}
        """By the id of an op, what has been guarded against patches."""
        self.given_names: set[str] = set()
        self.objects: dict[int, Object] = {}
        """Every real object that was read, by its id."""
        self.class_attributes: dict[tuple[type, str], Variable | None] = {}
        self.class_dicts: dict[type, Dict] = {}
        self.compared: dict[Object, None] = {}
        """The real objects that were used as keys, or given to `id()`."""

        self.journal = Journal(self)
        self.irreversible: list[int] = []
        """A serial number for each op that cannot be undone: a write to an input, a custom op."""
        self.custom_ops: list[tuple[int, Any]] = []
        """Those that may have effects, each with its serial number."""
        self.has_deferred_writes = False
        """Whether an ATen op writes to an input. A backend may put that off until the end."""
        self.needs_recovery = False
        """Whether an op can fail where more must happen than that its error leaves the function."""
        self.written_class_attributes: set[str] = set()
        self.generators: dict[Any, None] = {}
        """All that were made. Each has a `frame`, and is told to `abandon` it at the end."""

        self.fake_mode = FakeMode()
        self.symbols: dict[str, SymbolOrigin] = {}
        self.shape_guards_seen = self.fixed_seen = 0

    def note_progress(self) -> None:
        """An op that is worth compiling was recorded. Tracing on without one soon stops paying."""
        self.last_progress = self.instruction_count
        patience = config.max_instructions // (1 if self.options.fullgraph else 10)
        self.instruction_limit = min(self.last_progress + patience, config.max_instructions)

    def user_stack(self) -> tuple[Location, ...]:
        """The frames being traced, outermost first, without those of libraries if any are left."""
        frames = [frame for frame in self.frames if not frame.is_library] or [
            frame for frame in self.frames if not frame.location.filename.startswith(MINIDYNAMO)
        ]
        return tuple(frame.location for frame in frames or self.frames[:1])

    def guard(self, check: Check) -> Guard:
        frame = next((each for each in reversed(self.frames) if not each.is_library), None)
        innermost = self.frames[-1]
        guard = Guard(check, (frame or innermost).location, frame is not innermost)
        self.guards.append(guard)
        return guard

    def step_at(self, serial: int) -> int:
        """The step of the root frame during which this serial number was drawn."""
        return max(bisect.bisect(self.step_starts, serial) - 1, 0)

    def outlives(self, value: Object) -> Unsupported:
        """The break for a value that exists only in the tracer, and is needed after the trace."""
        what = "an exception" if value.cls is TracebackType else f"a {value.cls.__name__}"
        step = self.step_at(value.serial)
        failure = Unsupported(Break.OUTLIVES, f"{what} is still in use when the graph ends", step)
        failure.stack = (self.frames[0].location._replace(line=self.step_lines[step]),)
        return failure

    def guard_aliasing(self) -> None:
        """Two objects were traced as two. Where that mattered, they must be two in every call.

        It matters for tensors, for objects used as keys, and for a written object and any other
        that a write to it could have shown up in.
        """
        kinds = defaultdict(list)
        for each in self.objects.values():
            kinds[aliasing_kind(each)].append(each)
        at_stake = dict.fromkeys([Tensor, *map(aliasing_kind, self.journal.writes)])
        for group in (*(kinds[kind] for kind in at_stake), self.compared):
            if len(group) > 1:
                self.guard(Distinct(*(each.source for each in group if each.source)))


def aliasing_kind(value: Object) -> type:
    return type(value) if isinstance(value, Dict | List | Set | Tensor) else value.cls
