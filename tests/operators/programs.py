"""A Hypothesis strategy for tensor programs, as source text that a failure can be kept as.

Each statement runs in eager as it is drawn, and is dropped if it raises. Inputs hold small
multiples of a half, so most ops are exact. Only exact values reach an op that would magnify a
rounding error, such as a comparison or a cast.
"""

import math
import os
import string
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st

from minidynamo.tensors.probes import caught_warnings

DTYPES = "float32 float32 float32 float64 int64 bfloat16 int32 float16 uint8 bool".split()
LAYOUTS = ("contiguous", "permuted", "gaps", "offset", "expanded")
LARGEST = 200
DEVICE = os.environ.get("FUZZ_DEVICE", "cpu")

# In a template, x and y are tensors that broadcast; d and e are dims of x; i and n index dim d.
VIEWS = """{x}.transpose({d}, {e}); {x}.narrow({d}, {i}, {n}); {x}.select({d}, {i}); {x}[..., ::2]
    {x}.unsqueeze({d}); {x}.squeeze(); {x}.flatten(); {x}.reshape({shape}); {x}.movedim({d}, -1)
    {x}.expand(2, *{x}.shape); {x}.diagonal(0, {d}, {e}); {x}.unfold({d}, {n}, 1); {x}[1:]
    {x}.chunk(2, {d})[-1]; {x}.unbind({d})[{i}]; {x}.detach(); {x}.contiguous(); {x}.view(-1)"""
MOVES = """{x}.clone(); {x}.flip({d}); {x}.roll({n}, {d}); torch.cat([{x}, {y}], {d}); {x}.tril()
    torch.cat([{x}, {x}.narrow({d}, {i}, {n}) * 2], {d}); torch.stack([{x}, -{x}], {d})
    F.pad({x}, (1, {n})); {x}.repeat(2, *[1] * {x}.dim()); {x}[torch.tensor([0, -1, 0])]
    torch.zeros_like({x}); {x}.new_full({x}.shape, {c})
    {x} + torch.arange({x}.size(-1), device={x}.device)"""
ARITHMETIC = """{x} + {y}; {x} - {y}; {x} * {y}; {x} * {c}; {c} - {x}; -{x}; {x} / 2; {x} ** 2
    torch.add({x}, {y}, alpha=2); torch.addcmul({x}, {y}, {y}); {x} @ {x}.mT; {x} * {x}.size({d})"""
REDUCTIONS = """{x}.sum(); {x}.sum({d}); {x}.sum({d}, keepdim=True); {x}.sum(({d}, {e}))
    {x} - {x}.sum({d}, keepdim=True); {x}.cumsum({d})"""
WRITES = """{x}.add_({y}); {x}.mul_({c}); {x}.copy_({y}); {x}.zero_(); {x}.fill_({c}); {x}.neg_()
    {x}.select({d}, {i}).sub_(1); {x}.narrow({d}, {i}, {n}).mul_(2); torch.add({y}, 1, out={x})
    {x}.transpose({d}, {e}).add_(1); {x}.sub_({y}.clone())
    {x}.index_fill_({d}, torch.tensor([0], device={x}.device), 1)"""
NEED_EXACT_VALUES = """{x} > {y}; {x} == {c}; torch.where({x} > {y}, {x}, {y}); {x} % 3
    {x}.to(torch.{dtype}); {x}.argmax({d}); {x}.prod({d})
    {x}.relu(); {x}.abs(); {x}.clamp(-1, 2); torch.maximum({x}, {y}); {x}.floor(); {x} // 2
    {x}.masked_fill({y} > 0, {c}); {x}.amax({d}); {x}.amin(({d}, {e}), keepdim=True)
    {x}.max({d})[0]; {x}.any({d}); {x}.relu_(); {x}.masked_fill_({y} < 0, {c}); {x} & {y}"""
ROUND = """{x}.sin(); {x}.tanh(); {x}.sigmoid(); F.gelu({x}); {x}.softmax({d}); {x}.mean({d})
    {x}.logsumexp({d}); {x}.var({d}, correction=0); F.dropout({x}); {x} / 3; {x}.cos_()
    F.layer_norm({x}, {x}.shape[-1:], eps=0.5)"""


def seeded(count):
    """The same `count` examples in every run. FUZZ_TIMES multiplies it; FUZZ_SEED gives others."""
    chosen = settings(
        max_examples=count * int(os.environ.get("FUZZ_TIMES", 1)),
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    return lambda test: seed(int(os.environ.get("FUZZ_SEED", 0)))(chosen(test))


def templates_in(text):
    return [each.strip() for each in text.replace("\n", ";").split(";")]


KINDS = (ARITHMETIC, VIEWS, WRITES, REDUCTIONS, MOVES, NEED_EXACT_VALUES, ROUND, ARITHMETIC, VIEWS)


def make_tensor(shape, dtype, layout, requires_grad=False, growth=0):
    """With `growth`, the same kind of tensor with longer dimensions."""
    shape = [size + growth * (size > 1) for size in shape]
    stored = {"permuted": shape[::-1], "expanded": [1, *shape[1:]]}.get(layout, shape)
    count = math.prod(stored) * (2 if layout == "gaps" else 1) + 3
    values = torch.randint(-4, 5, (count,), generator=torch.Generator().manual_seed(count))
    dtype = getattr(torch, dtype)
    memory = (values / 2 if dtype.is_floating_point else values.abs()).to(DEVICE, dtype)
    memory = memory[3:] if layout == "offset" else memory[:-3]
    x = (memory[::2] if layout == "gaps" else memory).view(stored)
    x = x.permute(*range(len(shape))[::-1]) if layout == "permuted" and shape else x
    return (x.expand(shape) if layout == "expanded" else x).detach().requires_grad_(requires_grad)


@dataclass(frozen=True)
class Program:
    inputs: tuple
    """The arguments of `make_tensor` for x0, x1, ..."""
    body: tuple

    def arguments(self, growth=0):
        return [make_tensor(*each, growth=growth) for each in self.inputs]

    def function(self):
        names = ", ".join(f"x{place}" for place in range(len(self.inputs)))
        namespace = {"torch": torch, "F": F}
        exec("\n    ".join([f"def program({names}):", *self.body]), namespace)
        return namespace["program"]


@st.composite
def inputs(draw):
    sizes = st.sampled_from([2, 3, 4, 3, 4, 1, 5, 17])
    common, made = draw(st.lists(sizes, min_size=1, max_size=3)), []
    common[0] *= draw(st.integers(0, 19)) != 19  # Now and then, no elements.
    has_gradients = not draw(st.booleans())
    for _ in range(draw(st.integers(1, 3))):
        shape = draw(st.sampled_from([common, common, common[1:], [*common[:-1], 1], common[::-1]]))
        dtype = draw(st.sampled_from(DTYPES))
        layout = draw(st.sampled_from(LAYOUTS)) if shape else "contiguous"
        requires_grad = has_gradients and "float" in dtype and draw(st.integers(0, 2)) < 2
        made.append((tuple(shape), dtype, layout, requires_grad))
    return tuple(made)


def _broadcast(x, y):
    return all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1]))


def _fill_in(draw, template, values):
    """The statement, and the tensors that it reads."""
    newest_first = list(values)[::-1]
    chosen = {"x": draw(st.sampled_from(newest_first[:2] + newest_first))}
    x = values[chosen["x"]]
    dims = st.integers(0, max(x.dim() - 1, 0))
    chosen["d"] = draw(dims)
    length = max(x.size(chosen["d"]) if x.dim() else 1, 1)
    chosen["i"] = draw(st.integers(0, length - 1))
    options = {
        "y": st.sampled_from([name for name in newest_first if _broadcast(x, values[name])]),
        "e": dims,
        "n": st.integers(1, length - chosen["i"]),
        "c": st.sampled_from([2, -1, 0.5, 0, True]),
        "dtype": st.sampled_from(DTYPES),
        "shape": st.sampled_from([(-1, 2), (3, -1), (2, -1, 2), tuple(x.shape[::-1])]),
    }
    wanted = [name for _, name, _, _ in string.Formatter().parse(template) if name in options]
    chosen |= {name: draw(options[name]) for name in dict.fromkeys(wanted)}
    return template.format(**chosen), [values[chosen[name]] for name in "xy" if name in chosen]


def _memory_of(tensor):
    return tensor.untyped_storage()._cdata


@st.composite
def programs(draw):
    torch.default_generator.manual_seed(0)  # What dropout keeps can decide where a program ends.
    specifications, body, rounded = draw(inputs()), [], set()
    values = {f"x{place}": make_tensor(*each) for place, each in enumerate(specifications)}
    for _ in range(draw(st.sampled_from([1, 6, 10, 14, 20, 20]))):
        kind = draw(st.sampled_from(KINDS))
        text, operands = _fill_in(draw, draw(st.sampled_from(templates_in(kind))), values)
        rounds = kind is ROUND or any(_memory_of(each) in rounded for each in operands)
        is_wide = all(each.dtype in (torch.float32, torch.float64) for each in operands)
        if rounds and (kind is NEED_EXACT_VALUES or not is_wide):
            continue
        if "tensor([0" in text and operands[0].numel() == 0:
            continue  # On a GPU, an index out of range would end all use of the device.
        try:
            with caught_warnings() as warned:
                result = eval(text, {"torch": torch, "F": F}, values)
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        if warned:  # Such a statement breaks the graph, and it may have had an effect.
            break
        name = f"x{len(values)}"
        values[name] = result
        body.append(f"{name} = {text}")
        rounded |= {_memory_of(result)} if rounds else set()
        if result.numel() > 5000 or result.dim() > 5 or (result.double().abs() > LARGEST).any():
            break
    returned = draw(st.lists(st.sampled_from(list(values)), max_size=3, unique=True))
    return Program(specifications, (*body, f"return {', '.join([list(values)[-1], *returned])}"))
