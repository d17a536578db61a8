"""Compile Triton kernels while a failure can still be recovered from.

A kernel is only compiled when it is launched, and may fail then. Once an input is written, the call
cannot be made again. `rehearse` is in `triton_launch.py`.
"""

from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.sizes import hint
from minidynamo.codegen.targets import Signature
from minidynamo.codegen.wrapper import WrapperCodegen
from minidynamo.tensors.expressions import Expr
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
            _print_rehearsal(wrapper, step, present)
        has_written |= writes_input


def _print_rehearsal(wrapper: WrapperCodegen, kernel: Kernel, present: set[str]) -> None:
    signature = wrapper.signatures[kernel]
    arguments = [signature.name, f'"{kernel.device}"']
    for buffer in signature.buffers:
        name = (buffer.home or buffer).name
        arguments.append(name if name in present else str(buffer.dtype))
    sizes = run_time_sizes(kernel)
    for number in signature.numbers:  # One that is no size may be still to come from a tensor.
        arguments.append(wrapper.spell(number if number in sizes else type(hint(number))()))
    wrapper.write.listing("rehearse(", arguments, ")")


def early_rehearsal(kernel: Kernel, signature: Signature) -> str | None:
    """A backward graph frees its inputs as it goes. Its kernels compile when they are defined."""
    if not any(node.meta.get("backward") for node in kernel.origins):
        return None
    sizes, dtypes = run_time_sizes(kernel), [buffer.dtype for buffer in signature.buffers]
    numbers = [hint(each) if each in sizes else type(hint(each))() for each in signature.numbers]
    return f'rehearse({signature.name}, "{kernel.device}", {str([*dtypes, *numbers])[1:-1]})\n'


def run_time_sizes(kernel: Kernel) -> set[Expr]:
    """The numbers that shape a kernel's loops and addresses. Only these choose its version."""
    sizes = [*kernel.sizes]
    for index in kernel.indices():
        sizes += [index.offset, *(step for _, step in index.terms)]
    return {size for size in sizes if isinstance(size, Expr)}
