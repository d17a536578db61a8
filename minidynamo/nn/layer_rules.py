"""Size rules for layers, forward and backward. See `tensors/size_rules.py`."""

import math
from collections.abc import Callable
from typing import Any

from minidynamo.tensors.fake_tensor import Metadata, Sizes
from minidynamo.tensors.size_rules import (
    Size,
    broadcast,
    like_first,
    pointwise,
    put,
    require,
    size_rule,
    sizes_of,
)

_NO_REDUCTION = 0


def _require_size(size: Sizes, *tensors: Metadata | None) -> None:
    require(all(each is None or each.size == tuple(size) for each in tensors))


# Activations

size_rule(
    """gelu gelu_backward elu elu_backward leaky_relu leaky_relu_backward softplus softplus_backward
    hardtanh hardtanh_backward hardswish hardswish_backward hardsigmoid hardsigmoid_backward
    hardshrink hardshrink_backward softshrink softshrink_backward mish mish_backward silu_backward
    celu threshold _prelu_kernel _prelu_kernel_backward native_dropout_backward
    log_sigmoid_forward mse_loss_backward smooth_l1_loss_backward huber_loss_backward"""
)(pointwise)
size_rule("native_dropout _softmax _log_softmax _safe_softmax log_sigmoid_backward")(like_first)


@size_rule("_softmax_backward_data _log_softmax_backward_data")
def like_both(x: Metadata, other: Metadata, *rest: Any) -> Size:
    require(x.size == other.size)
    return x.size


# Normalisation


@size_rule("native_layer_norm")
def layer_norm(x: Metadata, normalized: Sizes, weight: Any, bias: Any, eps: float) -> list[Size]:
    outer = x.rank - len(normalized)
    require(x.size[outer:] == tuple(normalized))
    _require_size(normalized, weight, bias)
    statistics = x.size[:outer] + (1,) * len(normalized)
    return [x.size, statistics, statistics]


size_rule("native_layer_norm_backward", takes="input normalized_shape normalized_shape")(sizes_of)


@size_rule(
    """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training"""
)
def batch_norm(x: Metadata, *rest: Any) -> list[Size]:
    _require_size(x.size[1:2], *(each for each in rest if isinstance(each, Metadata)))
    return [x.size, *[x.size[1:2]] * 4]


@size_rule("native_batch_norm_backward")
def batch_norm_backward(gradient: Metadata, x: Metadata, *rest: Any) -> list[Size]:
    return [x.size, x.size[1:2], x.size[1:2]]


@size_rule("native_group_norm", takes="input weight bias N C group", miniature=False)
def group_norm(x: Metadata, weight: Any, bias: Any, batch: Any, channels: Any, groups: int) -> Any:
    require(channels % groups == 0)
    _require_size([channels], weight, bias)
    return [x.size, (batch, groups), (batch, groups)]


size_rule("native_group_norm_backward", miniature=False)(batch_norm_backward)


@size_rule("glu", miniature=False)
def glu(x: Metadata, dim: int) -> Size:
    require(x.size[dim] % 2 == 0)
    return put(x.size, dim, x.size[dim] // 2)


# Embedding and attention


@size_rule("embedding", may_raise=True)
def embedding(weight: Metadata, indices: Metadata, *options: Any) -> Size:
    return (*indices.size, weight.size[1])


@size_rule("embedding_dense_backward", may_raise=True)
def embedding_backward(gradient: Metadata, indices: Metadata, rows: Any, *options: Any) -> Size:
    return rows, gradient.size[-1]


@size_rule("_scaled_dot_product_flash_attention_for_cpu", takes="query key value attn_mask")
def attention(query: Metadata, key: Metadata, value: Metadata, mask: Any) -> list[Size]:
    require(key.size == value.size and key.rank == 4)
    batch, heads, length, width = query.size
    require(key.size[0] == batch and key.size[3] == width and heads % key.size[1] == 0)
    scores = batch, heads, length, key.size[2]
    require(mask is None or broadcast(scores, mask.size) == scores)
    return [query.size, query.size[:3]]


size_rule("_scaled_dot_product_flash_attention_for_cpu_backward", takes="query key value")(sizes_of)


# Windows that slide: convolution, pooling, padding and resampling


def _for_each_dim(count: int, *options: Sizes) -> Any:
    return zip(*(list(each) * count if len(each) == 1 else each for each in options), strict=True)


def _positions(length: Any, kernel: Any, stride: int, pad: int, dilation: int, ceil: bool) -> Any:
    room = length + 2 * pad - dilation * (kernel - 1) - 1
    count = (room + (stride - 1 if ceil else 0)) // stride + 1
    if ceil and (count - 1) * stride >= length + pad:  # A window may not start in the padding.
        count -= 1
    require(count >= 1)
    return count


@size_rule("convolution", miniature=False)
def convolution(x: Metadata, weight: Metadata, bias: Any, *options: Any) -> Size:
    stride, padding, dilation, transposed, extra, groups = options
    require(x.size[1] == (weight.size[0] if transposed else weight.size[1] * groups))
    channels = weight.size[1] * groups if transposed else weight.size[0]
    _require_size([channels], bias)
    dims = _for_each_dim(x.rank - 2, x.size[2:], weight.size[2:], stride, padding, dilation, extra)
    if transposed:
        lengths = [(n - 1) * s - 2 * p + d * (k - 1) + e + 1 for n, k, s, p, d, e in dims]
    else:
        lengths = [_positions(n, k, s, p, d, ceil=False) for n, k, s, p, d, _ in dims]
    return x.size[0], channels, *lengths


@size_rule("convolution_backward", takes="grad_output input weight", miniature=False)
def convolution_backward(gradient: Metadata, x: Metadata, weight: Metadata) -> list[Size]:
    return [x.size, weight.size, gradient.size[1:2]]


def pool(count: int) -> Callable[..., Size]:
    def sizes(x: Metadata, kernel: Any, stride: Any, pad: Any, dilation: Any, ceil: bool) -> Size:
        dims = _for_each_dim(count, x.size[-count:], kernel, stride or kernel, pad, dilation or [1])
        return (*x.size[:-count], *(_positions(n, k, s, p, d, ceil) for n, k, s, p, d in dims))

    return sizes


_WINDOW = "self kernel_size stride padding dilation ceil_mode"
size_rule("max_pool2d_with_indices avg_pool2d", takes=_WINDOW, miniature=False)(pool(2))
size_rule("max_pool3d_with_indices avg_pool3d", takes=_WINDOW, miniature=False)(pool(3))

_RESAMPLINGS = [
    *(f"upsample_nearest{count}d" for count in (1, 2, 3)),
    *(f"_upsample_nearest_exact{count}d" for count in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    *(f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic")),
]
_POOLS = [f"{kind}_pool{n}d" for kind in ("_adaptive_avg", "adaptive_max") for n in (2, 3)]
_PADS = [f"{kind}_pad{count}d" for kind in ("reflection", "replication") for count in (1, 2, 3)]


@size_rule(" ".join(f"{name}.default" for name in _RESAMPLINGS + _POOLS), miniature=False)
def resample(x: Metadata, lengths: Sizes, *options: Any) -> Size:
    return (*x.size[: -len(lengths)], *lengths)


@size_rule("constant_pad_nd", miniature=False)
def pad(x: Metadata, amounts: Sizes, *value: Any) -> Size:
    size = list(x.size)
    for place, amount in enumerate(amounts):
        size[-1 - place // 2] += amount
        require(amount >= 0 or size[-1 - place // 2] >= 0)
    return tuple(size)


size_rule(" ".join(_PADS), may_raise=True, miniature=False)(pad)


def _backward(*names: str) -> str:
    return " ".join(f"{name}_backward" for name in names)


_WINDOWS = ["max_pool2d_with_indices", "max_pool3d_with_indices", "avg_pool2d", "avg_pool3d"]
size_rule(_backward(*_WINDOWS, *_POOLS, *_PADS, "glu"), takes="self", miniature=False)(sizes_of)
size_rule(_backward(*_RESAMPLINGS), takes="input_size", miniature=False)(sizes_of)


@size_rule("pixel_shuffle", miniature=False)
def pixel_shuffle(x: Metadata, factor: int) -> Size:
    *batch, channels, height, width = x.size
    require(channels % factor**2 == 0)
    return (*batch, channels // factor**2, height * factor, width * factor)


@size_rule("pixel_unshuffle", miniature=False)
def pixel_unshuffle(x: Metadata, factor: int) -> Size:
    *batch, channels, height, width = x.size
    require(height % factor == 0 and width % factor == 0)
    return (*batch, channels * factor**2, height // factor, width // factor)


@size_rule("im2col", miniature=False)
def im2col(x: Metadata, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Size:
    *batch, channels, rows, columns = pool(2)(x, kernel, stride, padding, dilation, False)
    return (*batch, channels * math.prod(kernel), rows * columns)


@size_rule("grid_sampler_2d grid_sampler_3d", miniature=False)
def grid_sample(x: Metadata, grid: Metadata, *options: Any) -> Size:
    require(x.size[0] == grid.size[0] and grid.size[-1] == x.rank - 2)
    return (*x.size[:2], *grid.size[1:-1])


_GRIDS = _backward("grid_sampler_2d", "grid_sampler_3d")
size_rule(_GRIDS, takes="input grid", miniature=False)(sizes_of)


# Losses


@size_rule("nll_loss_forward nll_loss2d_forward", may_raise=True)
def nll_loss(x: Metadata, target: Metadata, weight: Any, reduction: int, _: Any) -> list[Size]:
    classes = 1 if x.rank > 1 else 0
    require(target.size == put(x.size, classes))
    _require_size([x.size[classes]], weight)
    return [target.size if reduction == _NO_REDUCTION else (), ()]


size_rule("nll_loss_backward nll_loss2d_backward", takes="self", may_raise=True)(sizes_of)
size_rule("binary_cross_entropy_backward", takes="self")(sizes_of)

_LOSS = "reduction self target weight pos_weight"


@size_rule("mse_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits", takes=_LOSS)
def pointwise_loss(reduction: int, *tensors: Metadata | None) -> Size:
    size = pointwise(*tensors)
    return size if reduction == _NO_REDUCTION else ()


@size_rule("binary_cross_entropy", takes=_LOSS, may_raise=True)
def binary_loss(reduction: int, x: Metadata, target: Metadata, *weights: Metadata | None) -> Size:
    require(pointwise(x, *weights) == like_both(x, target))
    return x.size if reduction == _NO_REDUCTION else ()
