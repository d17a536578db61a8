"""What recorded ops do to the inputs of their graph.

If a graph raises, its segment is run again uncompiled. So no op may fail after a write to an
input, unless that write can be undone. `rewrite/recovery.py` does the undoing.

A custom op may have effects of its own, so its graph never runs again. No op of such a graph may
fail in a place where more has to happen than that the error leaves the function.
"""

import itertools
import types
from typing import Any

import torch

from minidynamo.guards.checks import is_exactly
from minidynamo.guards.sources import Apply, Field
from minidynamo.tensors import Effects
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Computed, Object, Tensor, serial_numbers

# An input up to this size is copied before the graph runs, if an op might fail after writing it.
LARGEST_SAVED_INPUT = 1 << 16
BOUND = (types.MethodType, types.BuiltinMethodType)
ONLY_SWITCH = (
    torch.no_grad,
    torch.enable_grad,
    torch.set_grad_enabled,
    torch.inference_mode,
    torch.autocast,
)


def note_tensor_op(trace: Trace, function: Any, effects: Effects) -> None:
    if effects.may_raise:
        note_possible_failure(trace, function, effects.opaque)
    for each in note_writes(trace, effects):
        if isinstance(each, Tensor):
            guard_writable(trace, each)
    trace.graph.is_random |= effects.random
    if effects.may_raise and not trace.custom_ops:
        prepare_for_failure(trace, function)
    for check in trace.graph.after_each_op.values():
        check()


def note_writes(trace: Trace, effects: Effects) -> list[Computed]:
    """Returns the inputs that had not been written before."""
    graph = trace.graph
    graph.written |= effects.written
    memories = {graph.borrowed.get(each, each) for each in effects.written}
    if any(storage.is_input for storage in memories):
        trace.irreversible.append(next(serial_numbers))
        trace.has_deferred_writes |= not effects.opaque
        graph.writes_in_part |= effects.in_part
    new = memories - graph.written_inputs.keys()
    if not any(storage.is_input for storage in new):
        return []
    for each in itertools.islice(trace.objects.values(), graph.objects_seen, None):
        if isinstance(each, Computed):
            graph.holders.setdefault(each.storage, []).append(each)
    graph.objects_seen = len(trace.objects)
    found = sorted((x for at in new for x in graph.holders.get(at, ())), key=lambda x: x.serial)
    graph.written_inputs.update({each.storage: each for each in found})
    return found


def note_possible_failure(trace: Trace, function: Any, is_custom: bool) -> None:
    has_writes = trace.has_deferred_writes or any(trace.journal.writes.values())
    trace.needs_recovery = trace.needs_recovery or has_writes or is_in_a_block(trace)
    if trace.needs_recovery and (is_custom or trace.custom_ops):
        name = getattr(function, "__name__", "an op")
        reason = f"{name} might fail after a write or a check, or in a block, beside a custom op"
        raise Unsupported(Break.CUSTOM_OP, reason)
    if is_custom:
        trace.irreversible.append(next(serial_numbers))
        trace.custom_ops.append((trace.irreversible[-1], function))


def is_in_a_block(trace: Trace) -> bool:
    """Whether an error here would meet a handler, but for one that only restores grad mode or
    autocast. It is raised where the segment began, so the blocks that are open there count too."""
    root: Any = trace.frames[0]
    if root.program.instructions[root.start].handler:
        return True
    for frame in (each for each in trace.frames if each.instruction.handler):
        names = [instruction.name for instruction in frame.program.instructions]
        if names.count("PUSH_EXC_INFO") > names.count("WITH_EXCEPT_START"):
            return True
        held = frame.stack[: frame.instruction.handler.depth]  # type: ignore[union-attr]
        for value in (each for each in held if getattr(each, "cls", None) in BOUND):
            owner = isinstance(value, Object) and value.fields.get("__self__")
            if not owner or owner.source or owner.cls not in ONLY_SWITCH:
                return True
    return False


def prepare_for_failure(trace: Trace, function: Any) -> None:
    graph = trace.graph
    graph.may_raise = True
    if len(graph.saved_inputs) == len(graph.written_inputs):
        return
    for storage, written in graph.written_inputs.items():
        is_small = written.real.nbytes <= LARGEST_SAVED_INPUT or trace.options.fullgraph
        has_history = isinstance(written, Tensor) and written.fake.grad_fn is not None
        if has_history or not is_small:
            assert written.source
            name = getattr(function, "__name__", "an op")
            reason = f"{name} might fail after {written.source.name} is written"
            raise Unsupported(Break.ERROR_AFTER_WRITE, reason)
        graph.saved_inputs[storage] = written


def guard_writable(trace: Trace, tensor: Tensor) -> None:
    """Whether torch allows a write depends on more than the usual guard checks."""
    assert tensor.source
    real = tensor.real
    if real.requires_grad:
        trace.guard(is_exactly(Field(tensor.source, "is_leaf"), real.is_leaf))
    if not (torch.is_inference_mode_enabled() or real.is_inference()):
        trace.guard(is_exactly(Apply(torch.Tensor.is_inference, tensor.source), False))
