"""Let `lower` take a graph from another tracer, such as `torch.fx.symbolic_trace`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from minidynamo.lowering.graphs import Compiler, Function, copy_of
from minidynamo.lowering.pipeline import LOWERINGS, lower
from minidynamo.tensors import FakeMode, global_state


def specialize_on_inputs(module: GraphModule, examples: Any, compiler: Compiler) -> Function:
    """It comes without fakes and guards, so lower it again for each kind of input."""
    lowered: dict[Any, Function] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.shape, value.stride(), value.dtype, value.device, value.requires_grad
        return repr(value)

    def find(inputs: Sequence[Any]) -> Function:
        key = *global_state.snapshot(), torch.is_inference_mode_enabled(), *map(describe, inputs)
        if key not in lowered:
            copy = copy_of(module)
            mode = copy.meta["fake_mode"] = FakeMode()
            for node, x in zip(copy.graph.find_nodes(op="placeholder"), inputs, strict=True):
                node.meta["example_value"] = mode.from_real(x) if torch.is_tensor(x) else x
            function = lower(copy, inputs, compiler)
            lowered[key] = module.forward if function == copy.forward else function
        return lowered[key]

    if not any(isinstance(each, torch.SymInt | torch.SymFloat) for each in examples):
        find(examples)
    return lambda *inputs: find(inputs)(*inputs)


LOWERINGS["other tracers"] = specialize_on_inputs
