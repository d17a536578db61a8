"""What a saved file may show: the names, literals and sizes of a program, and our own words.

Whatever else a record holds came from outside the program's source, and `redaction.py` hides it.
"""

import builtins
import dis
import functools
import itertools
import linecache
import operator
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.fx import GraphModule

from minidynamo import codegen
from minidynamo.cache.skip_rules import MINIDYNAMO
from minidynamo.events import Event, tracing
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.lowering import GraphLowered
from minidynamo.events.tracing import GuardFailure, Location, parse_stack
from minidynamo.tensors import torch_private
from minidynamo.tracer.kinds import PluginFake
from minidynamo.views.calls import CallStarted
from minidynamo.views.guard_records import GuardKind, GuardOrigin, GuardRecord
from minidynamo.views.listings import example_of, operation, subgraphs
from minidynamo.views.records import lines_around
from minidynamo.views.step_recording import Listing, SegmentTraced

WORD = r"[^\W\d]\w*"
NUMBER = r"0x[0-9a-f]+|\d[\d_]*\.?\d*(?:e[-+]?\d+)?"
STRING = r"""(?<!\w)[brf]?(['"])((?:\\.|.)*?)(?:\1|$)"""
QUOTED = 16
"""By so many characters, a comment in generated code is known to quote the source."""
COUNT_OF_OBJECTS = re.compile(r"len\(\{id\(each\) for .*\}\) == (\d+)")
ABOUT_SIZES = re.compile(r"(\.shape|\.strides|\.stride\(\d*\)|\.size\(\d+\))$|^len\(")


def value_of(number: str) -> float:
    number = number.replace("_", "")
    is_integer = number.startswith("0x") or number.isdigit()
    return int(number, 16 if number.startswith("0x") else 10) if is_integer else float(number)


def numbers_in(text: str) -> set[float]:
    return {value_of(each) for each in re.findall(rf"(?<!\w)(?:{NUMBER})", text)}


def pieces_of(words: Iterable[str]) -> set[str]:
    """Generated names join others with underscores, number them, and may change their case."""
    return {piece.rstrip("0123456789") for word in words for piece in word.lower().split("_")}


@functools.cache
def our_words() -> frozenset[str]:
    """Every word of our own messages and generated code, and the names that Python, torch and
    NumPy define. These are read from the source, so that no list has to be kept up."""
    folders = {Path(MINIDYNAMO), Path(codegen.__file__).parent}
    files = (path for each in folders for kind in ("*.py", "*.h") for path in each.rglob(kind))
    text = " ".join(path.read_text("utf-8") for path in files)
    owners = (builtins, operator, numpy, numpy.ndarray, torch, torch.Tensor, torch.nn.functional)
    names = (name for each in (*owners, torch.nn, torch.nn.Module()) for name in dir(each))
    return frozenset([*re.findall(WORD, text), *names, *dis.opname])


@functools.cache
def our_pieces() -> frozenset[str]:
    return frozenset(pieces_of(our_words()))


@functools.cache
def torch_numbers() -> frozenset[float]:
    """The limits of its dtypes, and the defaults of its optimizers. They tell nothing of a user."""
    limits: list[Any] = [*map(torch.finfo, (torch.half, torch.bfloat16, torch.float, torch.double))]
    limits += map(torch.iinfo, (torch.short, torch.int, torch.long))
    optimizers: Any = (each for each in vars(torch.optim).values() if isinstance(each, type))
    defaults = [each.__init__.__defaults__ for each in optimizers]
    return frozenset(numbers_in(f"{[(each.min, each.max) for each in limits]} {defaults}"))


class Vocabulary:
    def __init__(self) -> None:
        self.names: set[str] = set()
        """Of the source's variables and attributes, and of classes, functions, files and ops."""
        self.pieces: set[str] = set()
        self.strings: set[str] = set()
        """The source's string literals as they are spelled, without the quotes."""
        self.literals: set[float] = {0, 1}
        self.sizes: set[float] = set()
        self.lines: set[tuple[str, int]] = set()
        self.beginnings = {""}
        self.listings: set[Listing] = set()

    def learn(self, event: Event) -> None:
        for failure in failures_of(event):
            self.add_guard(failure.guard)
            self.sizes |= numbers_in(failure.new) if ABOUT_SIZES.search(failure.subject) else set()
        match event:
            case SegmentTraced():
                for listing in {event.listing, *(step.listing for step in event.steps)}:
                    self.add_listing(listing)
            case tracing.GraphCaptured() | GraphLowered():
                self.add_graph(event.graph_module)
            case KernelGenerated():
                self.add_names(event.name)
                self.sizes |= numbers_in(" ".join(filter(str.isdigit, event.sizes)))
            case tracing.FrameCompiled():
                exits = [point.name for _, point in event.stub.exits] if event.stub else []
                self.add_names(event.name, event.cache, event.graph or "", *event.resumes, *exits)
                self.add_source(event.location)
                for guard in event.guards:
                    self.add_guard(guard)
            case tracing.GraphBreak():
                self.add_source(*event.stack)
            case tracing.SizeFixed():
                self.add_source(event.location)
            case CallStarted():
                for call in event.call.walk():
                    self.add_names(call.name, call.raised or "", *call.resumes)
                    self.add_source(call.location, *(each.location for each in call.segments))

    def add_names(self, *texts: str) -> None:
        words = set(re.findall(WORD, " ".join(texts))) - self.names
        self.names |= words
        self.pieces |= pieces_of(words)

    def add_literals(self, text: str) -> None:
        self.strings.update(content for _, content in re.findall(STRING, text))
        for value in numbers_in(text):
            self.literals.add(value)
            if value < 1e38:  # As kernels spell it.
                self.literals |= {float(numpy.float32(value)), float(str(numpy.float32(value)))}

    def add_source(self, *locations: Location) -> None:
        for filename, line, function in locations:
            self.add_names(function)
            if (filename, line) not in self.lines:
                self.add_names(Path(filename).name)
                for number in lines_around(filename, line):
                    self.lines.add((filename, number))
                    self.add_names(text := linecache.getline(filename, number))
                    self.add_literals(text.rstrip())
                    self.beginnings.add(text.strip()[:QUOTED])

    def add_listing(self, listing: Listing) -> None:
        """Its constants are the source's literals too, as Python has joined and folded them."""
        if listing in self.listings:
            return
        self.listings.add(listing)
        self.add_names(listing.qualified_name)
        self.add_source(listing.location)
        for each in listing.instructions:
            if each.name != "LOAD_CONST":
                self.add_names(each.argument)
            elif listing.location.source:
                self.add_literals(each.argument)

    def add_graph(self, module: GraphModule) -> None:
        for stack_trace in {node.stack_trace for node in module.graph.nodes}:
            self.add_source(*parse_stack(stack_trace))
        for node in module.graph.nodes:
            if node.op.startswith("call"):
                self.add_names(node.name, operation(node), *node.kwargs)
            self.add_names(*(cls for _, cls in node.meta.get("modules", ())))
            self.add_sizes(example_of(node))
        for child in subgraphs(module).values():
            self.add_graph(child)

    def add_sizes(self, example: object) -> None:
        """Kernels merge neighbouring dimensions, so the products of those are sizes too."""
        if isinstance(example, torch.Tensor | PluginFake):
            sizes = [each for each in example.shape if type(each) is int]
            for start in range(len(sizes)):
                self.sizes.update(itertools.accumulate(sizes[start:], operator.mul))

    def add_guard(self, guard: GuardRecord) -> None:
        self.add_source(guard.location)
        # An argument, a class or a module. Not a member of an enum, which may be made from data.
        self.add_names(re.sub(rf"{STRING}|\.\w+", "", guard.path[0]))
        if guard.origin is GuardOrigin.STATE and is_a_switch_of_torch(guard):
            self.add_literals(guard.expression)
        if count := COUNT_OF_OBJECTS.fullmatch(guard.expression):
            self.sizes.add(int(count[1]))
        if is_about_sizes(guard):
            self.sizes |= numbers_in(guard.expected)
        elif guard.expected.isidentifier():  # A class or a function.
            self.add_names(guard.expected)


def failures_of(event: Event) -> Iterator[GuardFailure]:
    if isinstance(event, tracing.Recompiled):
        yield from event.failures
    elif isinstance(event, CallStarted):
        for call in event.call.walk():
            yield from (failure for segment in call.segments for failure in segment.failures)


def is_a_switch_of_torch(guard: GuardRecord) -> bool:
    """And not a function that the user gave to `minidynamo.guard`."""
    name = guard.expression.partition("(")[0]
    return name.startswith("_get_") and bool(torch_private.getter(name.removeprefix("_get_")))


def is_about_sizes(guard: GuardRecord) -> bool:
    is_shape = guard.kind in (GuardKind.TENSOR, GuardKind.LENGTH)
    return is_shape or bool(ABOUT_SIZES.search(guard.path[-1]))
