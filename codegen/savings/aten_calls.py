"""The cheapest ways to call ATen (Inductor: `ExternKernel`).

`torch.ops.aten.add.Tensor(x, y)` takes twice as long to reach its kernel as `torch.add(x, y)`,
which matters for small tensors. So the common ops go through the bindings that eager code uses.
"""

import functools
from typing import Any

import torch

from minidynamo.tensors.operators import aten, name_of, overloads
from minidynamo.tensors.torch_private import NN_FUNCTIONS, aten_functions, nn_functions, schema_of

# Each reads an element before it writes the same one, so `out=` may be an input.
ELEMENTWISE = frozenset(
    overloads(
        "add.Tensor sub.Tensor mul.Tensor div.Tensor addcmul.default addcdiv.default lerp.Scalar "
        "lerp.Tensor pow.Tensor_Scalar neg.default sqrt.default rsqrt.default exp.default "
        "log.default tanh.default sigmoid.default erf.default sin.default cos.default "
        "clamp.default clamp_min.default maximum.default minimum.default reciprocal.default "
        "gelu.default silu.default"
    )
)

IN_PLACE = frozenset(overloads("relu.default masked_fill.Scalar"))
"""Ops whose `out=` makes a copy, but which can overwrite their first argument."""

PRODUCTS = frozenset(overloads("mm.default addmm.default bmm.default baddbmm.default"))

TAKE_OUT = (
    ELEMENTWISE
    | PRODUCTS
    | frozenset(overloads("_softmax.default _log_softmax.default where.self"))
)
"""Ops whose `out=` costs nothing."""

ARITHMETIC = frozenset(overloads("add.Tensor sub.Tensor mul.Tensor div.Tensor"))
"""Ops that make a tensor of a Python number on each call, which takes longer than a small op."""

_FUNCTIONS = TAKE_OUT | frozenset(
    overloads(
        "abs.default cat.default stack.default sum.default sum.dim_IntList mean.default mean.dim "
        "rsub.Scalar var.correction max.dim min.dim max.default min.default eq.Scalar ne.Scalar "
        "lt.Scalar le.Scalar gt.Scalar ge.Scalar eq.Tensor ne.Tensor lt.Tensor le.Tensor "
        "gt.Tensor ge.Tensor gather.default index_select.default cumsum.default"
    )
)

METHODS = frozenset(
    overloads(
        "view.default t.default transpose.int permute.default expand.default unsqueeze.default "
        "squeeze.dim select.int detach.default clone.default "
        "copy_.default masked_fill.Scalar"
    )
)


FIRST_RESULT = {
    aten.nll_loss_forward.default: f"{NN_FUNCTIONS}.nll_loss",
    aten.native_layer_norm.default: "torch.layer_norm",
}
"""Quicker functions of the same arguments, for when only the first result of an op is used."""


@functools.cache
def binding_of(op: Any) -> str | None:
    """The function that was generated from this very schema, if it can mean no other."""
    name = name_of(op)
    is_alone = op.namespace == "aten" and set(op.overloadpacket.overloads()) <= {"default", "out"}
    # A binding makes one argument of a new tensor's dtype, layout and device. And it reads a
    # loss's default, `at::Reduction::Mean`, as the number 0, which means no reduction.
    differs = any(each.name in ("layout", "reduction") for each in schema_of(op).arguments)
    if op not in _FUNCTIONS and (not is_alone or not str(op).endswith(".default") or differs):
        return None
    if getattr(torch, name, None) is getattr(aten_functions, name, False):
        return f"torch.{name}"
    return f"{NN_FUNCTIONS}.{name}" if hasattr(nn_functions, name) else None
