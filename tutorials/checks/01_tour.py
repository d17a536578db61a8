"""The checks for the exercises of chapter 1."""

import torch
from course import expect

import minidynamo


def check_shift(answers):
    compiled = minidynamo.compile(answers.shift, backend="eager", fullgraph=True)
    for x, expected in [([3.0, -1], [8.0, 0]), ([-3.0, 2], [2.0, -3]), ([1.0, -1], [-2.0, 0])]:
        expect(compiled(torch.tensor(x), 1), torch.tensor(expected), f"shift({x}, 1)")


def check_tiled_mean(answers):
    def square(tile):
        assert len(tile) <= 4, f"the function was given {len(tile)} elements, and size is 4"
        return tile * tile

    for length in (8, 10, 1):
        x = torch.arange(1.0, length + 1)
        mean = torch.as_tensor(answers.tiled_mean(square, x, 4))
        expect(mean, (x * x).mean(), f"the mean of {length} elements")
