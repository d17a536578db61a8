"""The statements of random tensor programs, and which of them make a fair test.

A program is fair if only rounding can separate a right result from eager's. So each statement is
first run in eager, where we follow which tensors are *rounded*: their last bits depend on who
computes them. Those reach no op that would magnify the error, such as a comparison or a cast.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from minidynamo.tensors.inference import caught_warnings

NAMESPACE = {"torch": torch, "F": F}
LARGEST_VALUE, MOST_ELEMENTS = 4096, 40_000
WIDE = (torch.float32, torch.float64)

# In a template, x and y are tensors that broadcast, and m is a mask that does; d and e are dims of
# x; i and n index dim d; c is a number.
_TEMPLATES = {
    "view": """{x}.transpose({d}, {e}); {x}.narrow({d}, {i}, {n}); {x}.select({d}, {i}); {x}[1:]
        {x}[..., ::2]; {x}.unsqueeze({d}); {x}.squeeze(); {x}.flatten(); {x}.reshape({shape})
        {x}.movedim({d}, -1); {x}.expand(2, *{x}.shape); {x}.diagonal(0, {d}, {e}); {x}.view(-1)
        {x}.unfold({d}, {n}, 1); {x}.chunk(2, {d})[-1]; {x}.unbind({d})[{i}]; {x}.detach()
        {x}.contiguous()""",
    "move": """{x}.clone(); {x}.flip({d}); {x}.roll({n}, {d}); torch.cat([{x}, {y}], {d})
        {x}.tril(); torch.cat([{x}, {x}.narrow({d}, {i}, {n}) * 2], {d}); F.pad({x}, (1, {n}))
        torch.stack([{x}, -{x}], {d}); {x}.repeat(2, *[1] * {x}.dim()); torch.zeros_like({x})
        {x}[torch.tensor([0, -1, 0])]; {x}.new_full({x}.shape, {c})
        {x} + torch.arange({x}.size(-1), device={x}.device)""",
    "arithmetic": """{x} + {y}; {x} - {y}; {x} * {y}; {x} * {c}; {c} - {x}; -{x}; {x} / 2; {x} ** 2
        {x} * {x}.size({d}); {x} * {y} + {x}; ({x} + {c}) * {y}""",
    "mask": """{x} * {m}; {x} + {m}; torch.where({m}, {x}, {y}); {x}.masked_fill({m}, {c}); ~{m}
        {m}.sum(-1); {m}.to(torch.{dtype})""",
    "sum": """{x}.sum(); {x}.sum({d}); {x}.sum({d}, keepdim=True); {x}.sum(({d}, {e}))
        {x} - {x}.sum({d}, keepdim=True); {x}.cumsum({d}); {x} @ {x}.mT; ({x} * {y}).sum({d})
        torch.add({x}, {y}, alpha=2); torch.addcmul({x}, {y}, {y}); {x}.prod({d})""",
    "write": """{x}.add_({y}); {x}.mul_({c}); {x}.copy_({y}); {x}.zero_(); {x}.fill_({c})
        {x}.select({d}, {i}).sub_(1); {x}.narrow({d}, {i}, {n}).mul_(2); {x}.sub_({y}.clone())
        torch.add({y}, 1, out={x}); {x}.transpose({d}, {e}).add_(1); {x}[..., ::2].mul_({c})
        {x}.select({d}, {i}).copy_({x}.select({d}, 0) * 2); {x}[1:].copy_({x}[:-1] + 1)
        {x}.narrow({d}, {i}, {n}).fill_({c}); {x}.diagonal(0, {d}, {e}).zero_(); {x}.neg_()
        {x}.masked_fill_({m}, {c})
        {x}.index_fill_({d}, torch.tensor([0], device={x}.device), 1)""",
    "step": """{x} > {y}; {x} == {c}; torch.where({x} > {y}, {x}, {y}); {x} % 3; {x} // 2; {x} & {y}
        {x}.to(torch.{dtype}); {x}.relu(); {x}.abs(); {x}.clamp(-1, 2); {x}.floor(); {x}.any({d})
        torch.maximum({x}, {y}); torch.minimum({x}, {y}); {x}.masked_fill({y} > 0, {c})
        {x}.relu_(); {x}.masked_fill_({y} < 0, {c}); F.hardtanh({x}); {x} ^ {y}; {x} == {y}""",
    "extreme": """{x}.amax({d}); {x}.amin({d}, keepdim=True); {x}.max({d})[0]; {x}.min({d})[0]
        {x} - {x}.amax({d}, keepdim=True); {x}.gather({d}, {x}.argmax({d}, keepdim=True))
        {x}.max(); {x}.amin(({d}, {e})); {x}.amin({d}); {x}.amax({d}) * 2""",
    "place": """{x}.argmax({d}); {x}.argmin({d}); {x}.max({d})[1]
        {x} == {x}.amax({d}, keepdim=True)""",
    "smooth": """{x}.sin(); {x}.tanh(); {x}.sigmoid(); F.gelu({x}); F.silu({x}); F.softplus({x})
        {x}.softmax({d}); {x}.log_softmax({d}); {x}.mean({d}); {x}.logsumexp({d}); {x} / 3
        {x}.var({d}, correction=0); F.dropout({x}); {x}.cos_(); ({x} * {x} + 1).log()
        ({x} * {x} + 1) ** -0.5; F.layer_norm({x}, {x}.shape[-1:], eps=0.5); {x}.erf()
        F.gelu({x}, approximate='tanh'); F.gelu({x} * {y}); ({x}.sigmoid() + 0.5).log()""",
    "spread": """{x}.std({d}); {x}.var({d}); {x}.norm(dim={d}); F.normalize({x}, dim={d}, eps=0.01)
        F.layer_norm({x}, {x}.shape[-1:]); F.group_norm({x}, 1); F.rms_norm({x}, {x}.shape[-1:])""",
}
TEMPLATES = {
    kind: [each.strip() for each in text.replace("\n", ";").split(";")]
    for kind, text in _TEMPLATES.items()
}
KIND_OF = {template: kind for kind, templates in TEMPLATES.items() for template in templates}


@dataclass(frozen=True)
class Statement:
    name: str
    template: str
    choices: dict

    @property
    def expression(self):
        return self.template.format(**self.choices)

    @property
    def operands(self):
        return [self.choices[role] for role in "xym" if role in self.choices]

    @property
    def writes(self):
        return "_(" in self.template or "out=" in self.template


class UnfairError(Exception):
    """The statement raises or warns in eager, or its result is not defined up to rounding."""


class Rehearsal:
    """A program in the making, run in eager. After an `UnfairError`, a write may be half done."""

    def __init__(self, inputs):
        self.values = {f"x{place}": each for place, each in enumerate(inputs)}
        self.has_close_calls = False
        """Whether rounding picks an extreme, and so decides where its gradient goes."""
        self._rounded = set()

    def run(self, statement):
        if not self.values.keys() >= set(statement.operands):
            raise UnfairError
        operands = [self.values[name] for name in statement.operands]
        try:
            rounds = self._judge(statement, operands)
            with caught_warnings() as warned:
                result = eval(statement.expression, dict(NAMESPACE), self.values)
            for each in self.values.values():
                each.grad_fn  # It raises for a result of `chunk` whose base has been written.
        except (RuntimeError, IndexError, TypeError, ValueError):
            raise UnfairError from None
        if warned or result.numel() > MOST_ELEMENTS or result.dim() > 5:
            raise UnfairError
        if not (result.detach().double().abs() <= LARGEST_VALUE).all():
            raise UnfairError
        self.values[statement.name] = result
        if rounds:
            self._rounded.add(_memory_of(result))

    def _judge(self, statement, operands):
        """Whether the result will be rounded."""
        kind, x = KIND_OF[statement.template], operands[0].detach()
        reads_rounded = any(_memory_of(each) in self._rounded for each in operands)
        if reads_rounded and kind in ("step", "spread"):
            raise UnfairError
        if reads_rounded and any(each.dtype not in (*WIDE, torch.bool) for each in operands):
            raise UnfairError
        if _is_undefined(statement, operands):
            raise UnfairError
        if reads_rounded and kind in ("extreme", "place") and _has_close_call(x, statement):
            if kind == "place":
                raise UnfairError
            self.has_close_calls = True
        if kind == "sum" and not all(map(_has_few_bits, operands)):
            return True
        return kind in ("smooth", "spread") or (reads_rounded and kind != "place")


def _memory_of(tensor):
    return tensor.untyped_storage()._cdata


def _has_few_bits(tensor):
    """Sums of such numbers, and of their products, are the same in any order."""
    eighths = tensor.detach().double() * 8
    return bool((eighths == eighths.round()).all() and eighths.square().sum() < 2**24)


def _is_undefined(statement, operands):
    x, template = operands[0], statement.template
    if "tensor([0" in template and not x.numel():
        return True  # On a GPU, an index out of range would end all use of the device.
    if ".prod(" in template and x.dim() and x.size(statement.choices["d"]) > 4:
        return True  # Whether it overflows on the way depends on the order.
    if ".to(" in template or "copy_({y})" in template:
        source = operands[-1].detach()
        to_bytes = statement.choices.get("dtype") == "uint8" or x.dtype is torch.uint8
        if to_bytes and source.is_floating_point() and ((source < 0) | (source > 255)).any():
            return True
    if not statement.writes:
        return False
    reads_itself = any(_memory_of(each) == _memory_of(x) for each in operands[1:] if each is not x)
    return (reads_itself and "clone" not in template) or _overlaps_itself(x, template)


def _overlaps_itself(x, template):
    if "select" in template and "copy_" not in template and 0 in x.stride():
        return False  # Eager refuses if the selected part does.
    places = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return places.unique().numel() < x.numel()


def _has_close_call(x, statement):
    choices, template = statement.choices, statement.template
    dims = sorted({choices[role] for role in "de" if "{" + role + "}" in template})
    dims = dims or list(range(x.dim()))
    length = math.prod(x.size(dim) for dim in dims) if x.dim() else 1
    if length < 2 or not x.numel():
        return False
    rows = x.double().movedim(dims, list(range(len(dims)))).reshape(length, -1)
    best, second = rows.topk(2, dim=0, largest="min" not in template).values
    return bool(((best - second).abs() < 2e-5 * rows.abs().max().clamp(min=1)).any())
