"""The checks for the exercises of chapter 9."""

import random
from types import SimpleNamespace

import numpy as np
import torch
from course import expect


def check_offset_of(answers):
    shape = random.sample(range(3, 10), 3)
    base = torch.arange(np.prod(shape)).view(shape)
    for view in (base, base.permute(2, 0, 1), base[:, ::2, :3], base[0, :, :1].expand(-1, 5)):
        code = answers.offset_of(tuple(view.shape), view.stride())
        offsets = [eval(code.replace("/", "//"), {"i": i}) for i in range(view.numel())]
        expect(offsets, view.flatten().tolist(), f"the list of offsets from `{code}`")


class Pointer:
    def __init__(self, memory, offsets=0):
        self.memory, self.offsets = memory, offsets

    def __add__(self, offsets):
        return Pointer(self.memory, self.offsets + offsets)

    __radd__, __array_ufunc__ = __add__, None  # For `offsets + pointer`.

    def within(self, mask):
        mask = np.broadcast_to(mask, self.offsets.shape)
        assert (self.offsets[mask] < len(self.memory)).all(), "an unmasked offset is out of bounds"
        return mask


def load(pointer, mask=True, other=np.nan):
    block, mask = np.full(pointer.offsets.shape, other, float), pointer.within(mask)
    block[mask] = pointer.memory[pointer.offsets[mask]]
    return block


def store(pointer, block, mask=True):
    mask = pointer.within(mask)
    pointer.memory[pointer.offsets[mask]] = block[mask]


def check_softmax_program(answers):
    block = random.choice([8, 16])
    width = random.randrange(block // 2 + 1, block)
    source = np.random.randn(3, width) + np.array([[0], [-2000], [2000]])
    target = np.zeros_like(source)
    functions = {name: getattr(np, name) for name in ("arange", "exp", "max", "sum", "where")}
    tl = SimpleNamespace(load=load, store=store, **functions)
    for row in (2, 0, 1):
        tl.program_id = lambda axis, row=row: row
        with np.errstate(all="ignore"):
            answers.softmax_program(
                tl, Pointer(source.ravel()), Pointer(target.ravel()), width, block
            )
    expect(
        target, torch.tensor(source).softmax(1).numpy(), "the softmax, with rows near 0 and ±2000,"
    )


def check_logsumexp(answers):
    def blocks(row):
        block = np.empty(4)
        for start in range(0, len(row), 4):
            block[:] = row[start : start + 4]
            yield block

    length = 4 * random.randint(3, 8)
    for low, high in [(0, 3), (0, 2000), (2000, 0), (-2003, -2000)]:
        row = np.linspace(low, high, length) + np.random.randn(length)
        with np.errstate(all="ignore"):
            result = torch.tensor(answers.logsumexp(blocks(row)), dtype=torch.float64)
        expect(result, torch.tensor(row).logsumexp(0), f"the result for a row from {low} to {high}")
