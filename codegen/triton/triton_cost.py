"""The cost model of "auto" on a GPU: does a kernel save more than it takes to launch it?

A launch from Python takes longer than a call to ATen, so a kernel has to replace several ops, or
spare the GPU some trips to memory. The host and the GPU work side by side, and only the whole
program decides which one waits, so their times are added. All are in nanoseconds, and only their
ratios matter. They are estimates for an H100, and have not been fitted to measurements.
"""

import math
from collections.abc import Mapping

from torch import fx

from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.native.verdicts import Results, bytes_of, groups_of, with_twins
from minidynamo.codegen.ops import FOLDS
from minidynamo.codegen.targets import COST_MODELS, CostModel
from minidynamo.codegen.translation import fakes_of
from minidynamo.tensors.operators import name_of

_ATEN_CALL, _LAUNCH, _ALLOCATION = 6_000, 7_000, 3_000
_BYTE = 0.0004

_ATEN_SLOWDOWN = 1.25
"""ATen's kernels serve any size and layout, so on large tensors ours get the benefit of doubt."""

# The calls that an op is worth, where ATen launches several kernels for it.
_CALLS = {
    **dict.fromkeys(["logsumexp", "_safe_softmax", "binary_cross_entropy_with_logits"], 4),
    **dict.fromkeys(["native_group_norm", "native_batch_norm", "_native_batch_norm_legit"], 3),
    **dict.fromkeys(["masked_fill", "mse_loss", "smooth_l1_loss", "huber_loss"], 2),
    **dict.fromkeys(["native_layer_norm_backward", "nll_loss_backward", "constant_pad_nd"], 2),
    **dict.fromkeys(["slice_backward", "select_backward", "slice_scatter", "select_scatter"], 2),
    "nll_loss_forward": -2,  # Beside a kernel, it takes three calls to check the classes.
}


def aten_time(node: fx.Node) -> float:
    moved = sum(map(bytes_of, fakes_of([node, *node.all_input_nodes])))
    return _ATEN_CALL * _CALLS.get(name_of(node.target), 1) + _ATEN_SLOWDOWN * _BYTE * moved


def triton_time(kernel: Kernel) -> float:
    launches, buffers = 1, len(kernel.buffers("store"))
    if kernel.is_split:  # A second stage folds the partial results.
        launches, buffers = 2, buffers + len(kernel.numbers_of(*FOLDS))
    moved = kernel.bytes_moved("load") + kernel.bytes_moved("store")
    return _LAUNCH * launches + _ALLOCATION * buffers + _BYTE * moved


def unprofitable(
    kernels: list[Kernel], decomposed: Mapping[fx.Node, Results]
) -> dict[fx.Node, str]:
    losers: dict[fx.Node, str] = {}
    for nodes, members in groups_of(kernels, "cuda"):
        if math.fsum(map(triton_time, members)) > math.fsum(map(aten_time, nodes)):
            losers |= dict.fromkeys(nodes, "a Triton kernel would not pay for its launch")
    return with_twins(losers, decomposed)


# No op is too small or too slow in itself: fusing small ones saves launches.
COST_MODELS["cuda"] = CostModel("triton", unprofitable)
