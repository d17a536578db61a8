"""The programs that `fused_kernels.py` times, written as their users write them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH = 1024


@dataclass(frozen=True)
class Program:
    function: Callable[..., Any]
    inputs: Callable[[int], tuple[Tensor, ...]]
    """Given a number of rows, makes arguments whose largest has `rows * WIDTH` elements."""


PROGRAMS: dict[str, Program] = {}


def program(name: str, inputs: Callable[[int], tuple[Tensor, ...]]) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        PROGRAMS[name] = Program(function, inputs)
        return function

    return register


def normal(matrices: int, vectors: int = 0) -> Callable[[int], tuple[Tensor, ...]]:
    return lambda rows: (
        *(torch.randn(rows, WIDTH) for _ in range(matrices)),
        *(torch.randn(WIDTH) for _ in range(vectors)),
    )


def positive(matrices: int) -> Callable[[int], tuple[Tensor, ...]]:
    return lambda rows: tuple(torch.rand(rows, WIDTH) + 0.5 for _ in range(matrices))


@program("GELU, written out", normal(1))
def gelu_new(x: Tensor) -> Tensor:
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * x**3)))


@program("bias and GELU", normal(1, 1))
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias, approximate="tanh")


@program("SwiGLU", normal(1))
def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value


@program("RMS norm", normal(1, 1))
def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


@program("layer norm, written out", normal(1, 2))
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    mean = x.mean(-1, keepdim=True)
    variance = x.var(-1, keepdim=True, unbiased=False)
    return (x - mean) / torch.sqrt(variance + 1e-5) * weight + bias


@program("residual and layer norm", normal(2, 2))
def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x + residual, (WIDTH,), weight, bias)


def _scores(rows: int) -> tuple[Tensor, ...]:
    side = 256 if rows >= 64 else 32
    return torch.randn(rows * WIDTH // side**2, side, side), torch.ones(side, side).triu(1).bool()


@program("causal softmax", _scores)
def causal_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    return F.softmax((scores / 8.0).masked_fill(mask, float("-inf")), dim=-1)


@program("cross entropy", lambda rows: (torch.randn(rows, WIDTH), torch.randint(WIDTH, (rows,))))
def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits, target)


@program("Gaussian likelihood loss", normal(3))
def gaussian_loss(mean: Tensor, log_variance: Tensor, target: Tensor) -> Tensor:
    return 0.5 * (log_variance + (target - mean) ** 2 * torch.exp(-log_variance)).mean()


@program("Huber loss, written out", normal(2))
def huber_loss(prediction: Tensor, target: Tensor) -> Tensor:
    error = (prediction - target).abs()
    return torch.where(error < 1.0, 0.5 * error**2, error - 0.5).mean()


@program("AdamW step", positive(4))
def adamw(weight: Tensor, grad: Tensor, average: Tensor, square: Tensor) -> None:
    weight.mul_(1 - 1e-3 * 0.01)
    average.lerp_(grad, 1 - 0.9)
    square.mul_(0.999).addcmul_(grad, grad, value=1 - 0.999)
    denominator = (square.sqrt() / math.sqrt(1 - 0.999**10)).add_(1e-8)
    weight.addcdiv_(average, denominator, value=-1e-3 / (1 - 0.9**10))


def _heads(rows: int) -> tuple[Tensor, ...]:
    length = min(rows, 128)
    return torch.randn(rows // length, 8, length, 128), *torch.randn(2, length, 128)


@program("rotary embedding", _heads)
def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return x * cos + torch.cat((-second, first), dim=-1) * sin


@program("Black-Scholes", positive(3))
def black_scholes(spot: Tensor, strike: Tensor, years: Tensor) -> tuple[Tensor, Tensor]:
    def cdf(x: Tensor) -> Tensor:
        return 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))

    rate, volatility = 0.02, 0.3
    spread = volatility * torch.sqrt(years)
    d1 = (torch.log(spot / strike) + (rate + 0.5 * volatility**2) * years) / spread
    discounted = strike * torch.exp(-rate * years)
    call = spot * cdf(d1) - discounted * cdf(d1 - spread)
    return call, call - spot + discounted


@program("column sums of a gradient", normal(2))
def tanh_layer_backward(grad: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    grad = grad * (1 - y * y)
    return grad, grad.sum(0)


@program("LSTM cell, on four chunks", normal(1))
def lstm_cell(gates: Tensor) -> tuple[Tensor, Tensor]:
    enter, forget, update, leave = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * update + enter.sigmoid() * update.tanh()
    return leave.sigmoid() * cell.tanh(), cell


@program("five-point stencil, on slices", normal(1))
def diffuse(u: Tensor) -> Tensor:
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    return u[1:-1, 1:-1] + 0.1 * (around - 4 * u[1:-1, 1:-1])


@program("magnitudes, on every other element", normal(1))
def magnitudes(x: Tensor) -> Tensor:
    return torch.sqrt(x[:, ::2] ** 2 + x[:, 1::2] ** 2)


@program("standardized columns", normal(1))
def standardize(x: Tensor) -> Tensor:
    return (x - x.mean(0)) / (x.std(0) + 1e-5)


@program("cosine of two whole tensors", normal(2))
def cosine(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum() / torch.sqrt((x * x).sum() * (y * y).sum())


@program("a x + y", normal(2))
def axpy(x: Tensor, y: Tensor) -> Tensor:
    return 2.5 * x + y


MEMORY_BOUND = (
    "RMS norm",
    "Huber loss, written out",
    "AdamW step",
    "column sums of a gradient",
    "five-point stencil, on slices",
    "cosine of two whole tensors",
    "a x + y",
)
"""The programs with so little arithmetic that a large one waits for memory."""


class Block(nn.Module):
    """One layer of GPT-2, which `compile_time.py` compiles."""

    def __init__(self, width: int = 768, heads: int = 12) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.expand, self.shrink = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        q, k, v = (
            part.view(batch, length, self.heads, -1).transpose(1, 2)
            for part in self.qkv(self.norm1(x)).split(width, dim=2)
        )
        future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        scores = (q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))).masked_fill(future, -math.inf)
        attended = (F.softmax(scores, dim=-1) @ v).transpose(1, 2).reshape(batch, length, width)
        x = x + self.project(attended)
        return x + self.shrink(gelu_new(self.expand(self.norm2(x))))
