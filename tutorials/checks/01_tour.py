"""The checks for the exercises of chapter 1."""

import random

import torch
from course import expect

import minidynamo


def check_shift(answers):
    compiled = minidynamo.compile(answers.shift, backend="eager", fullgraph=True)
    for total in (2, -1, 0, 1, -2):
        first, offset = random.randint(-9, 9), random.randint(2, 9)
        x = torch.tensor([first, total - first], dtype=torch.float32)
        expected = (x + offset) * (2 if total > 0 else -1)
        expect(compiled(x, offset), expected, f"shift({x.tolist()}, {offset})")


def check_tiled_mean(answers):
    size, factor = random.randint(3, 6), random.randint(2, 9)

    def function(tile):
        assert len(tile) <= size, f"the function was given {len(tile)} elements, and size is {size}"
        return factor * tile * tile

    for length in (2 * size, 2 * size + random.randrange(1, size), 1):
        x = torch.randn(length)
        mean = torch.as_tensor(answers.tiled_mean(function, x, size))
        expect(mean, (factor * x * x).mean(), f"the mean of {length} elements in tiles of {size}")
