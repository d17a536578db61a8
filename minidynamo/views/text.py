"""Each event in words. `explain` and the logs both print these."""

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator

from minidynamo.events import Event, PhaseTimed, tracing
from minidynamo.events.kernels import KernelGenerated, Refusal, WrapperGenerated
from minidynamo.events.lowering import GraphLowered, GraphNotLowered, GraphPartitioned, RanEagerly
from minidynamo.events.tracing import FrameCompiled, Location, format_stack
from minidynamo.views import folding
from minidynamo.views.entries import OUTCOMES, Record, counted, cut_short, title
from minidynamo.views.listings import listing, quote, quote_innermost
from minidynamo.views.step_recording import SegmentTraced, TracedInstruction

MOST_GUARDS_SHOWN = 40
WIDTH = 96


def section(heading: str, lines: Iterable[str]) -> str:
    return "\n".join([heading, *(textwrap.indent(line, "    ") for line in lines)])


def fill(text: str) -> str:
    return textwrap.fill(text, WIDTH, subsequent_indent="    ", break_long_words=False)


def under_their_lines(pairs: Iterable[tuple[Location, str]]) -> Iterator[str]:
    for location, group in itertools.groupby(pairs, lambda pair: pair[0]):
        yield f"# {quote(location)}"
        yield from (text for _, text in group)


def folded_guards(frame: FrameCompiled) -> str:
    shown, folded = folding.fold(frame.guards)
    pairs = [(each.location, each.text) for each in shown]
    lines = [*under_their_lines(pairs[:MOST_GUARDS_SHOWN])]
    if rest := pairs[MOST_GUARDS_SHOWN:]:
        lines.append(f"+ {len(rest):,} more like these")
    lines += (f"+ {summary}" for summary in folding.summaries(folded))
    return section(f"Guards ({len(frame.guards):,})", lines)


def all_guards(frame: FrameCompiled) -> str:
    pairs = ((guard.location, str(guard)) for guard in frame.guards)
    return section(f"Guards of {title(frame)}", under_their_lines(pairs))


def short_op(op: str) -> str:
    """`aten.add.Tensor` is `add`."""
    return op.split(".")[1] if op.startswith("aten.") else op.removeprefix("numpy.")


def by_reason(refusals: Iterable[Refusal], prefix: str = "") -> Iterator[str]:
    nodes: dict[str, dict[str, None]] = {}
    for refusal in refusals:
        nodes.setdefault(refusal.reason, {})[refusal.node] = None
    return (fill(f"{prefix}{', '.join(names)}: {reason}") for reason, names in nodes.items())


def primitives(record: Record) -> Iterator[str]:
    """The loops that each kernel's ops were decomposed into, under the lines they came from."""
    for graph in record.graphs_at():
        for kernel in graph.kernels:
            quotes = dict.fromkeys(quote_innermost(x.stack_trace) for x in graph.nodes_of(kernel))
            yield section(f"{kernel.name}:", [*(f"# {x}" for x in quotes if x), kernel.loops])


def trace(event: SegmentTraced) -> Iterator[str]:
    """Each instruction of the user's code, with what it added. Those of libraries are counted."""

    def is_counted(step: TracedInstruction) -> bool:
        return step.listing.is_library and step.depth > 0

    line = None
    for _, group in itertools.groupby(event.steps, lambda step: is_counted(step) or id(step)):
        steps = [*group]
        step, indent = steps[0], "  " * steps[0].depth
        if is_counted(step):
            work = f"{counted(len(steps), 'instruction')} in {step.listing.qualified_name}"
        else:
            if line != step.location:
                yield f"{indent}# {quote(line := step.location)}"
            work = f"{step.at:>3} {step.instruction!s:<28} [{', '.join(step.stack)}]"
        added = [name for each in steps for name in each.node_names]
        if guards := sum(len(each.guards) for each in steps):
            added.append(counted(guards, "guard"))
        yield f"{indent}{work}  + {', '.join(added)}" if added else indent + work
    if event.stop is not None:
        yield f"{event.stop:>3} {event.listing.instructions[event.stop]!s:<28} graph break"


def bytecode(frame: FrameCompiled) -> str:
    parts = [section(f"Rewritten bytecode of {title(frame)}", map(str, frame.rewritten_bytecode))]
    if frame.stub:
        parts.append(section(f"Bytecode of {frame.stub.name}", map(str, frame.stub.bytecode)))
    return "\n".join(parts)


def seconds_by_phase(record: Record) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for each in record.of_kind(PhaseTimed):
        seconds[each.phase] += each.seconds
    return seconds


def timing(record: Record) -> str:
    seconds = seconds_by_phase(record)
    lines = [f"{1000 * time:9.1f} ms  {phase}" for phase, time in seconds.items()]
    return section(f"Compile time: {1000 * sum(seconds.values()):.1f} ms", lines) if lines else ""


def describe(event: Event) -> str:
    match event:
        case tracing.GraphCaptured():
            heading = f"Graph ({counted(event.op_count, 'op')})"
            return section(heading, [listing(event.name, event.graph_module)])
        case SegmentTraced():
            return section(f"Trace of {event.frame}, with the stack before each step", trace(event))
        case PhaseTimed():
            return f"{event.phase}: {1000 * event.seconds:.1f} ms"
        case tracing.GraphBreak():
            stack = textwrap.dedent(format_stack(event.stack)).rstrip()
            return section(f"Graph break: {event.reason}", [stack, fill(f"Remedy: {event.remedy}")])
        case tracing.Recompiled():
            pairs = ((each.guard.location, folding.shorten(str(each))) for each in event.failures)
            heading = f"Recompiled {event.frame}: guards of entry {event.nearest_entry} failed"
            return section(heading, under_their_lines(pairs))
        case tracing.SizeFixed():
            heading = f"Size fixed by {event.operation}: {folding.shorten(event.condition)}"
            return section(heading, [f"# {quote(event.location)}"])
        case GraphLowered():
            return listing(event.level, event.graph_module)
        case GraphPartitioned():
            return describe_partition(event)
        case KernelGenerated():
            traffic = f"reads {event.bytes_read:,} bytes, writes {event.bytes_written:,}"
            lines = [fill(f"fuses {', '.join(map(short_op, event.ops))}")]
            lines += by_reason(event.refusals, "but not ")
            return section(f"Kernel {event.name} ({event.target}; {traffic})", lines)
        case WrapperGenerated():
            is_numpy = any(each.op.startswith("numpy.") for each in event.unfused)
            heading = f"Left to {'NumPy' if is_numpy else 'ATen'}"
            return section(heading, by_reason(event.unfused)) if event.unfused else ""
        case GraphNotLowered():
            lines = [f"# {each}" for each in [quote_innermost(event.stack_trace)] if each]
            return section(f"The graph runs as it is, op by op: {event.reason}", lines)
        case RanEagerly():
            return f"One call of a graph was left to eager: {event.reason}"
        case tracing.FrameSkipped() | tracing.Fallback():
            return f"{event.frame} runs uncompiled: {event.reason}"
        case FrameCompiled():
            lines = event.rewritten_source.splitlines()
            lines = [cut_short(each, WIDTH) for each in lines]
            if event.resumes:
                last = event.rewritten_source.splitlines()[-1]
                what = "the rest of the loop" if "loop_at_line_" in last else "one instruction"
                what = "the start of the loop" if "loop_start_at_line_" in last else what
                lines.append(f"# The break stub runs {what} natively, and hands off to:")
                lines += (f"#     {name}" for name in event.resumes)
            return section("Rewritten frame", lines)
    raise TypeError(f"there are no words for an event of type {type(event).__name__}")


def describe_partition(event: GraphPartitioned) -> str:
    lines = []
    saved = (each for each in event.saved if not each.is_input)
    for origin, group in itertools.groupby(saved, lambda each: quote_innermost(each.stack_trace)):
        lines += [f"# {origin}"] if origin else []
        lines += (f"{each.name}: {each.description}, {each.bytes:,} bytes" for each in group)
    if inputs := [each.name for each in event.saved if each.is_input]:
        lines.append(fill(f"inputs, which cost nothing to keep: {', '.join(inputs)}"))
    if event.recomputed:
        lines.append(fill(f"computed again instead: {', '.join(event.recomputed)}"))
    plain = f"{event.bytes_without_recomputation:,} if nothing were computed again"
    return section(f"Saved for the backward pass: {event.saved_bytes:,} bytes ({plain})", lines)


def describe_all(record: Record, *kinds: type[Event]) -> list[str]:
    return [describe(event) for event in record.events if isinstance(event, kinds)]


def describe_entry(part: Record) -> str:
    """Why a frame was compiled, what was captured, when that is valid, and what it became."""
    texts = describe_all(part, tracing.Recompiled, tracing.GraphCaptured)
    for frame in part.of_kind(FrameCompiled):
        texts = [f"== {title(frame)} ".ljust(80, "="), *texts, folded_guards(frame)]
    texts += dict.fromkeys(describe_all(part, tracing.SizeFixed))  # A restart fixes them again.
    texts += describe_all(part, tracing.GraphBreak, *OUTCOMES)
    lowered = (GraphNotLowered, GraphPartitioned, KernelGenerated, WrapperGenerated)
    for event in part.events:
        if isinstance(event, lowered):
            texts.append(describe(event))
        elif isinstance(event, GraphLowered) and event.level in ("forward", "backward"):
            texts.append(f"-- the {event.level} pass ".ljust(80, "-"))
    return "\n\n".join(filter(None, texts))
