"""How the wrapper spells a call to ATen (Inductor: `ExternKernel`).

`torch.ops.aten.add.Tensor(x, y)` takes twice as long to reach its kernel as `torch.add(x, y)`,
which matters for small tensors. So the common ops go through the bindings that eager code uses.
"""

from typing import Any

from minidynamo.tensors.operators import name_of, overloads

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

_FUNCTIONS = TAKE_OUT | frozenset(
    overloads(
        "relu.default abs.default cat.default stack.default embedding.default "
        "convolution.default native_layer_norm.default native_batch_norm.default "
        "native_group_norm.default sum.default "
        "sum.dim_IntList mean.default mean.dim amax.default rsub.Scalar"
    )
)
_LAYER_FUNCTIONS = frozenset(overloads("gelu.default silu.default"))

METHODS = frozenset(
    overloads(
        "view.default t.default transpose.int permute.default expand.default unsqueeze.default "
        "squeeze.dim select.int detach.default clone.default "
        "copy_.default masked_fill.Scalar"
    )
)


def spell_call(op: Any, arguments: list[str], first_is_tensor: bool) -> str:
    if op in METHODS and first_is_tensor:
        return f"{arguments[0]}.{name_of(op)}({', '.join(arguments[1:])})"
    if op in _LAYER_FUNCTIONS:
        function = f"torch._C._nn.{name_of(op)}"
    elif op in _FUNCTIONS:
        function = f"torch.{name_of(op)}"
    else:
        function = str(op) if op.namespace == "aten" else f"torch.ops.{op}"
    return f"{function}({', '.join(arguments)})"
