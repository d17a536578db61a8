"""Compile Triton kernels while a failure can still be recovered from.

A kernel is only compiled when it is launched, and may fail then. Once an input is written, the call
cannot be made again. `rehearse` is in `triton_launch.py`.
"""

from collections.abc import Callable
from typing import Any

from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.sizes import hint
from minidynamo.codegen.targets import Signature
from minidynamo.codegen.wrapper import WrapperCodegen
from minidynamo.tensors.operators import aten


def print_rehearsals(wrapper: WrapperCodegen, device: str) -> None:
    present = {*map(wrapper.names.of, wrapper.inputs), *wrapper.constants}
    has_written = False
    for step in wrapper.scheduler.steps:
        writes_input = any(each.updates_input for each in wrapper.scheduler.writes(step))
        if not isinstance(step, Kernel):
            writes_input |= step.node.target is aten.copy_.default
        # The first writer fails before it writes, unless it takes two launches.
        elif step.device.type == device and (has_written or (writes_input and step.is_split)):
            arguments = _arguments(step, wrapper.signatures[step], present, wrapper.spell)
            wrapper.write.listing("rehearse(", arguments, ")")
        has_written |= writes_input


def early_rehearsal(kernel: Kernel, signature: Signature) -> str | None:
    """A backward graph frees its inputs as it goes. Its kernels compile when they are defined."""
    if not any(node.meta.get("backward") for node in kernel.origins):
        return None
    arguments = _arguments(kernel, signature, set(), lambda number: str(hint(number)))
    return f"rehearse({', '.join(arguments)})\n"


def _arguments(
    kernel: Kernel, signature: Signature, present: set[str], spell: Callable[[Any], str]
) -> list[str]:
    """Only sizes choose a kernel's version. Another number may be still to come from a tensor."""
    arguments, sizes = [signature.name, f'"{kernel.device}"'], kernel.run_time_sizes()
    for buffer in signature.buffers:
        name = (buffer.home or buffer).name
        arguments.append(name if name in present else str(buffer.dtype))
    return arguments + [spell(x if x in sizes else type(hint(x))()) for x in signature.numbers]
