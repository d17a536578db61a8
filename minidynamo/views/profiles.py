"""`explanation.profile(*args)`: where the time and the memory of a call go, by torch's profiler."""

import bisect
import functools
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd import profiler  # Unlike `torch.profiler`, it does not import Dynamo.

from minidynamo.cache.skip_rules import TORCH
from minidynamo.codegen.translation import Translation, fakes_of
from minidynamo.events.tracing import Location, parse_stack
from minidynamo.tensors.operators import tensors_in
from minidynamo.tensors.torch_private import QuickLabel
from minidynamo.views import labels
from minidynamo.views.costs import Costs
from minidynamo.views.diagrams.roofline import roofline
from minidynamo.views.drawing import Diagram
from minidynamo.views.entries import few, in_bytes, place

RUNS, RUN = 5, "minidynamo run"


class Measured(NamedTuple):
    """A kernel or a library op. Its numbers are sums over the times that one call runs it."""

    name: str
    is_kernel: bool
    is_backward: bool
    location: Location | None
    seconds: float
    flops: int
    bytes: int | None
    """None for an op that ran outside generated code. Those of one name share a row."""

    @property
    def where(self) -> str:
        line = (
            place(self.location)
            if self.location
            else "outside generated code" * (self.bytes is None)
        )
        return f"{line}, backward" if self.is_backward else line

    def __str__(self) -> str:
        moved = "?" if self.bytes is None else in_bytes(self.bytes)
        return f"{self.seconds * 1e6:10,.0f} {moved:>9} {self.flops:15,}  {self.name}  {self.where}"


@dataclass(frozen=True, repr=False)
class Profile:
    rows: tuple[Measured, ...]
    """The slowest first."""
    seconds: float
    """Of the whole call, with the Python between the rows."""
    peak_bytes: int
    """The most that tensors held at once, above what they held when the call began."""
    device: str

    @property
    def flops(self) -> int:
        return sum(each.flops for each in self.rows)

    def plot(self) -> Diagram:
        """Each row against the bandwidth and the arithmetic that this machine reaches."""
        return roofline(self.rows, self.device)

    def __repr__(self) -> str:
        inside = sum(each.seconds for each in self.rows)
        total = f"{self.seconds * 1e6:,.0f} us, of which {inside * 1e6:,.0f} in these rows"
        total += f"; {self.flops:,} FLOPs; peak memory {in_bytes(self.peak_bytes)}"
        heading = f"{'us':>10} {'bytes':>9} {'FLOPs':>15}  kernel or op, and source line"
        return "\n".join([heading, *few([*map(str, self.rows)], 40), total])


def profile(call: functools.partial[Any]) -> Profile:
    allocations = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    _with_backward(call)  # This run warms up, and shows where the work is done.
    is_on_gpu = torch.cuda.memory_stats().get("allocation.all.allocated", 0) > allocations
    device = "cuda" if is_on_gpu else "cpu"
    options: Any = {"use_device": "cuda" if is_on_gpu else None, "use_kineto": True}
    log: labels.Log = []
    labels.logs.append(log)
    try:
        with profiler.profile(profile_memory=True, with_flops=True, **options) as heard:
            for _ in range(RUNS):
                with QuickLabel(RUN):
                    _with_backward(call)
                    getattr(torch, device).synchronize()
    finally:
        labels.logs.pop()
    runs = [each for each in heard.function_events if each.name == RUN]
    rows = sorted(_rows(heard.function_events, runs, log, device), key=lambda row: -row.seconds)
    seconds = statistics.median(each.cpu_time_total for each in runs) / 1e6
    return Profile(tuple(rows), seconds, _peak(heard.kineto_results.events(), device), device)


def _with_backward(call: functools.partial[Any]) -> None:
    """Call, and differentiate the results, unless the call has. No `.grad` changes by that."""
    ends = [each for each in tensors_in(call()) if each.grad_fn]
    # The history of the arguments is the caller's, and differentiating it would free it.
    made_earlier = [each for each in tensors_in([call.args, call.keywords]) if each.grad_fn]
    pending, nodes = [each.grad_fn for each in ends], {each.grad_fn for each in made_earlier}
    while pending:
        if (node := pending.pop()) and node not in nodes:
            nodes.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
    leaves = made_earlier + [node.variable for node in nodes if hasattr(node, "variable")]
    with labels.label(labels.UNLISTED):
        tangents = [*map(torch.ones_like, ends)]
    try:
        if ends and leaves:
            torch.autograd.grad(ends, leaves, tangents, allow_unused=True)
    except RuntimeError as error:
        if "second time" not in str(error):
            raise


def _rows(events: Any, runs: list[Any], log: labels.Log, device: str) -> Iterator[Measured]:
    starts = [each.time_range.start for each in runs]
    found: dict[Any, list[list[Any]]] = defaultdict(lambda: [[] for _ in runs])
    steps = (each for each in events if each.name.startswith(labels.STEP))
    around_others = {id(caller) for each in steps for caller in _callers(each)}
    for event in events:
        run = bisect.bisect(starts, event.time_range.start) - 1
        if id(event) in around_others:  # A wrapper, or a `cond` whose branches have rows.
            continue
        if event.name.startswith(labels.STEP):
            site, symbols = log[int(event.name.removeprefix(labels.STEP))]
            found[site][run].append((event, Costs(symbols)))
        elif _is_op(event) and not any(map(_is_op, _callers(event))):
            found[labels.Site(event.name)][run].append((event, None))
    found.pop(labels.UNLISTED, None)
    translate = functools.cache(
        lambda graph: Translation(graph, {x.device.type for x in fakes_of(graph.nodes)}, {}, [])
    )
    clock = "cpu_time_total" if device == "cpu" else "device_time_total"
    for site, each_run in found.items():
        time = statistics.median(sum(getattr(x, clock) for x, _ in run) for run in each_run) / 1e6
        counts = [_count(site, event, costs, translate) for event, costs in each_run[-1]]
        moved, flops = (sum(each[column] for each in counts) for column in (0, 1))
        if time and not site.nodes:
            yield Measured(site.name, False, False, None, time, flops, None)
        elif time and moved:  # Otherwise it is a view, or it only picks a result.
            node = site.nodes[-1]
            stack = reversed(parse_stack(node.stack_trace))
            line = min(stack, key=lambda each: each.filename.startswith(TORCH), default=None)
            is_backward = any(each.meta.get("backward") for each in node.graph.nodes)
            yield Measured(site.name, bool(site.kernel), is_backward, line, time, flops, moved)


def _count(site: labels.Site, event: Any, costs: Costs, translate: Any) -> tuple[int, int]:
    """Bytes and FLOPs."""
    if site.kernel:
        return costs.of_kernel(site.kernel)
    if site.nodes:
        return costs.bytes_of(site.nodes[0]), costs.flops_of(site.nodes[0], translate)
    return 0, event.flops or sum(_count(site, x, costs, None)[1] for x in event.cpu_children)


def _is_op(event: Any) -> bool:
    return event.name.startswith(("aten::", labels.STEP))


def _callers(event: Any) -> Iterator[Any]:
    while event := event.cpu_parent:
        yield event


def _peak(events: list[Any], device: str) -> int:
    """In the last run. Each record is of one allocation, or with a negative size of one release."""
    start = max(each.start_ns() for each in events if each.name() == RUN)
    records = (each for each in events if each.name() == "[memory]" and each.start_ns() >= start)
    records = (each for each in records if each.device_type().name == device.upper())
    changes = (each.nbytes() for each in sorted(records, key=lambda each: each.start_ns()))
    return max(itertools.accumulate(changes, initial=0))
