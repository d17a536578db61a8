"""Random tensor programs: program N is drawn from the seed N, and is the same on every run."""

import contextlib
import dataclasses
import math
import os
import random
import string
from dataclasses import dataclass

import torch
from operators.statements import KIND_OF, NAMESPACE, TEMPLATES, Rehearsal, Statement, UnfairError

DEVICE = os.environ.get("FUZZ_DEVICE", "cpu")
DTYPES = [*["float32"] * 6, "float64", "int64", "bfloat16", "int32", "float16", "uint8", "bool"]
LAYOUTS = ("contiguous", "contiguous", "permuted", "gaps", "offset", "expanded")
FILLINGS = ("ties", "ties", "distinct", "distinct", "constant rows")
SCALES = ("as it is", "many tiles", "split reductions")
FUSING_SHAPES = [(67, 61), (64, 64), (8, 16, 33), (4099,), (5, 701), (230, 17), (3, 40, 50)]
"""Just large enough for "auto" to make kernels. Odd rows leave a tail after the last vector."""
KINDS = [*TEMPLATES, "arithmetic", "arithmetic", "smooth", "smooth", "view", "extreme"]
GROWTH = 2
"""What each size gains in the second call of a program with symbolic sizes."""


@dataclass(frozen=True)
class Input:
    shape: tuple
    dtype: str = "float32"
    layout: str = "contiguous"
    filling: str = "ties"
    gradient: str = "none"
    """Or "leaf", or "history" for a tensor that was computed from a leaf and may be written."""

    def make(self, growth=0, seed=0, true=255, is_precise=False):
        """The tensor, and the leaf behind it or else all of the memory that it is a part of."""
        shape = [size + growth * (size > 1) for size in self.shape]
        stored = {"permuted": shape[::-1], "expanded": [1, *shape[1:]]}.get(self.layout, shape)
        count = math.prod(stored) * (2 if self.layout == "gaps" else 1) + 3
        dtype = getattr(torch, self.dtype)
        values = self._values(stored, torch.Generator().manual_seed(count + seed))
        values = values if dtype.is_floating_point else (values * 2).abs() % 5
        memory = torch.full((count,), 3, dtype=dtype, device=DEVICE)
        self._part_of(memory, stored).copy_(values.to(dtype))
        if dtype is torch.bool:
            memory = (memory.to(torch.uint8) * true).view(torch.bool)
        if is_precise and dtype.is_floating_point:
            memory = memory.double()
        memory.requires_grad_(self.gradient == "history")
        x = self._part_of(memory * 1 if memory.requires_grad else memory, stored)
        x = x.permute(*range(len(shape))[::-1]) if self.layout == "permuted" else x
        x = x.expand(shape) if self.layout == "expanded" else x
        return x if x.requires_grad else x.detach().requires_grad_(self.gradient == "leaf"), memory

    def _part_of(self, memory, shape):
        memory = memory[3:] if self.layout == "offset" else memory[:-3]
        return (memory[::2] if self.layout == "gaps" else memory).view(shape)

    def _values(self, shape, generator):
        if self.dtype == "bool":
            return torch.randint(0, 2, shape, generator=generator)
        if self.filling == "ties":
            return torch.randint(-4, 5, shape, generator=generator) / 2
        if self.filling == "distinct":
            count = math.prod(shape)
            return (torch.randperm(count, generator=generator).view(shape) + 0.3) / count * 4 - 2
        is_permuted = self.layout == "permuted"
        rows = [1, *shape[1:]] if is_permuted else [*shape[:-1], 1][: len(shape)]
        levels = torch.tensor([0, 0.1, -0.7, 1.5, 3.3, 100.1], dtype=torch.float64)
        return levels[torch.randint(0, len(levels), rows, generator=generator)].expand(shape)


@dataclass(frozen=True)
class Program:
    inputs: tuple
    statements: tuple
    returned: tuple
    order: int = 1
    """How many times over it is differentiated."""
    dynamic: bool = False
    scale: str = "as it is"

    @property
    def growths(self):
        return (0, GROWTH) if self.dynamic else (0,)

    @property
    def source(self):
        names = ", ".join(f"x{place}" for place in range(len(self.inputs)))
        body = [f"{each.name} = {each.expression}" for each in self.statements]
        return "\n    ".join(
            [f"def program({names}):", *body, f"return {', '.join(self.returned)}"]
        )

    def function(self):
        namespace = dict(NAMESPACE)
        exec(self.source, namespace)
        return namespace["program"]

    def arguments(self, growth=0, **options):
        """The inputs, and for each the tensor that it is a part of."""
        made = [each.make(growth, seed, **options) for seed, each in enumerate(self.inputs)]
        return [x for x, _ in made], [memory for _, memory in made]

    def rehearse(self, growth=0):
        torch.default_generator.manual_seed(0)  # What dropout keeps can decide what is fair.
        rehearsal = Rehearsal(self.arguments(growth, true=1)[0])
        for statement in self.statements:
            rehearsal.run(statement)
        if not rehearsal.values.keys() >= set(self.returned):
            raise UnfairError
        return rehearsal

    def is_fair(self):
        with contextlib.suppress(UnfairError):
            return all(self.rehearse(growth) for growth in self.growths)
        return False

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


def draw_program(seed):
    rng = random.Random(seed)
    program = Program(_draw_inputs(rng), (), (), scale=rng.choice(SCALES))
    rehearsal, length = program.rehearse(), rng.choice([3, 5, 7, 9, 14])
    for _ in range(4 * length):
        statement = _draw_statement(rng, program, rehearsal.values)
        try:
            rehearsal.run(statement)
        except UnfairError:
            if statement.writes or "dropout" in statement.template:
                rehearsal = program.rehearse()
            continue
        program = program.but(statements=(*program.statements, statement))
        if len(program.statements) == length:
            break
    read = {name for each in program.statements for name in each.operands}
    unread = [each.name for each in program.statements if each.name not in read]
    others = rng.sample(list(rehearsal.values), rng.randint(0, 1))
    program = program.but(returned=tuple(dict.fromkeys(unread[-4:] + others)) or ("x0",))
    if rng.random() < 0.15 and not any(each.writes for each in program.statements):
        program = program.but(order=2)
    symbolic = program.but(dynamic=True)
    return symbolic if rng.random() < 0.25 and symbolic.is_fair() else program


def _draw_inputs(rng):
    if rng.random() < 0.75:
        common = list(rng.choice(FUSING_SHAPES))
    else:
        common = rng.choices([2, 3, 4, 3, 4, 1, 5, 17], k=rng.randint(1, 3))
        common[0] *= rng.random() > 0.05  # Now and then, no elements.
    shapes = [common, common, common, common[1:], [*common[:-1], 1], common[::-1]]
    gradients = ["leaf", "leaf", "history", "none"] if rng.random() < 0.7 else ["none"]
    dtypes = rng.choices(DTYPES, k=rng.randint(1, 3)) + ["bool"] * (rng.random() < 0.3)
    if "leaf" in gradients and "float" not in dtypes[0]:
        dtypes[0] = "float32"
    inputs = []
    for dtype in dtypes:
        shape = tuple(rng.choice(shapes) if inputs else common)
        layout = rng.choice(LAYOUTS) if shape else "contiguous"
        gradient = (
            rng.choice(gradients if inputs else gradients[:3]) if "float" in dtype else "none"
        )
        inputs.append(Input(shape, dtype, layout, rng.choice(FILLINGS), gradient))
    return tuple(inputs)


def _broadcast(x, y):
    return all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1]))


def _draw_statement(rng, program, values):
    kind, names = rng.choice(KINDS), list(values)
    favoured = names[: len(program.inputs)] if kind in ("write", "spread") else names[-1:]
    name = rng.choice(favoured if rng.random() < 0.6 else names)
    follows_smooth = program.statements and KIND_OF[program.statements[-1].template] == "smooth"
    if follows_smooth and rng.random() < 0.5:  # Recomputing such a value may change its last bit.
        kind, name = rng.choice(["extreme", "extreme", "place"]), names[-1]
    template, x = rng.choice(TEMPLATES[kind]), values[name]
    dims = [*range(x.dim()), max(x.dim() - 1, 0)]
    dim = rng.choice(dims)
    length = max(x.size(dim) if x.dim() else 1, 1)
    start = rng.randrange(length)
    partners = [each for each in names if _broadcast(x, values[each])]
    options = {
        "x": [name],
        "y": partners,
        "m": [each for each in partners if values[each].dtype is torch.bool] or ["missing"],
        "d": [dim],
        "e": dims,
        "i": [start],
        "n": range(1, length - start + 1),
        "c": [2, -1, 0.5, 0, True],
        "dtype": DTYPES[4:],
        "shape": [(-1, 2), (3, -1), (2, -1, 2), tuple(x.shape[::-1])],
    }
    roles = dict.fromkeys(role for _, role, _, _ in string.Formatter().parse(template) if role)
    choices = {role: rng.choice(options[role]) for role in roles}
    return Statement(f"x{len(values)}", template, choices)
