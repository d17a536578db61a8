"""Flatten guards into instructions for runtime/guards.c, and read back why they failed.

Sources form a tree, since most are a step from another. Equal steps become one instruction, so
a shared prefix such as `self._modules['mlp']` is loaded once. Dynamo: `GuardManager`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minidynamo import _runtime, events
from minidynamo.events.tracing import GuardFailure
from minidynamo.guards.checks import Check, Guard
from minidynamo.guards.sources import Length, Source, TypeOf, length


class GuardProgram:
    """Guards in the order in which the tracer needed them: a type before what lies behind it."""

    def __init__(self, guards: Iterable[Guard], outputs: Sequence[Source] = ()) -> None:
        self.instructions: list[tuple[str, tuple[int, ...], Any]] = []
        self.guards: dict[int, Guard] = {}
        self.registers: dict[Source, int] = {}
        self._numbers: dict[object, int] = {}
        for guard in without_implied(list(guards)):
            self.guards.setdefault(self.add(*instruction_for(guard.check)), guard)
        self.outputs = tuple(self.add(at.operation, at.operands, at.constant) for at in outputs)
        self._numbers.clear()
        self._weak = [target for name, _, target in self.instructions if name == "weak"]

    def add(self, operation: str, sources: tuple[Source, ...], constant: Any) -> int:
        """The number of an instruction. A model has tens of thousands, so it calls little."""
        operands: tuple[int, ...] = ()
        for source in sources:
            number = self.registers.get(source)
            if number is None:
                number = self.add(source.operation, source.operands, source.constant)
                self.registers[source] = number
            operands += (number,)
        kind = type(constant)
        key = operation, operands, kind, constant if kind is str or kind is int else id(constant)
        number = self._numbers.get(key)
        if number is None:
            number = self._numbers[key] = len(self.instructions)
            self.instructions.append((operation, operands, constant))
        return number

    def entry(self, key: object, rewritten: Callable[..., Any] | None) -> _runtime.Entry:
        return _runtime.Entry(key, tuple(self.instructions), self.outputs, rewritten)

    @property
    def is_stale(self) -> bool:
        """Whether an object that the guards name has died, so that they can never pass again."""
        return any(target() is None for target in self._weak)

    def distance(self, report: dict[int, Any]) -> int:
        """How many guards failed or could not be tried, given a report from `Entry.diagnose`."""
        failed = sum(not report.get(number) for number in self.guards)
        return failed + sum(number not in report for number in self.outputs)

    def verdicts(self, report: dict[int, Any]) -> dict[str, bool]:
        """For each thing whose guards could be tried, whether they all passed."""
        found: dict[str, bool] = {}
        for number in self.guards.keys() & report.keys():
            subject = self.guards[number].check.sources[0]
            name = (subject.operands[0] if type(subject) is TypeOf else subject).name
            found[name] = found.get(name, True) and bool(report[number])
        return found

    def failures(self, report: dict[int, Any]) -> list[GuardFailure]:
        def value_of(source: Source) -> Any:
            if source in self.registers:
                return report[self.registers[source]]
            owner = report[self.registers[source.operands[0]]]  # The check did the last step.
            return type(owner) if type(source) is TypeOf else length(owner)

        found = [
            GuardFailure(events.described("guard", guard), *difference)
            for number, guard in self.guards.items()
            if report.get(number) is False
            for difference in guard.check.differences(value_of)
        ]
        untried = [guard for number, guard in self.guards.items() if number not in report]
        if untried and not found:  # A load failed, and no check had said why.
            guard, subject = events.described("guard", untried[0]), untried[0].check.sources[0]
            found.append(GuardFailure(guard, subject.name, "readable", "gone"))
        return found


def instruction_for(check: Check) -> tuple[str, tuple[Source, ...], Any]:
    """Half of a model's guards ask for a type or a length. Each of those is one instruction."""
    subject = check.sources[0]
    if type(subject) is TypeOf and check.operation == "same":
        return "has_type", (subject.operands[0], check.sources[1]), None
    if type(subject) is Length and check.operation == "equal":
        return "has_length", subject.operands, check.constant
    return check.operation, check.sources, check.constant


def without_implied(guards: list[Guard]) -> list[Guard]:
    """Drop "the key is there" where another guard says what is there."""
    pinned = {guard.check.pins for guard in guards}
    return [
        guard
        for guard in guards
        if not (guard.check.asks_for_presence and guard.check.sources[0] in pinned)
    ]
