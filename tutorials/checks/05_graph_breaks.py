"""The checks for the exercises of chapter 5."""

import torch
from course import expect

import minidynamo


def check_clip_and_scale(answers):
    compiled = minidynamo.compile(answers.clip_and_scale, backend="eager", fullgraph=True)
    for x, expected in [
        ([3.0, -4], [2.4, -0.4]),
        ([0.0, -4], [0.0, -2]),
        ([2.0, -1], [4.0, 1]),
        ([0.0, 0], [0.0, 0]),
    ]:
        expect(compiled(torch.tensor(x), 2.0), torch.tensor(expected), f"the result for {x}")


def check_live_variables(answers):
    def example(a, b, rows):
        total = a * 2
        for row in rows:
            scaled = row * b
            if scaled > 0:
                total = total + scaled
        a = total + 1
        return a

    for line, live in {
        1: {"a", "b", "rows"},
        3: {"b", "row", "total"},
        5: {"b", "scaled", "total"},
        6: {"total"},
    }.items():
        expect(set(answers.live_variables(example, line)), live, f"the set before line {line}")


def check_trampoline(answers):
    def header(total, turn):
        return [total, turn, body] if turn else total

    def body(total, turn):
        return [total + turn, turn - 1, header]

    expect(answers.trampoline(header, 7, 0), 7, "the result of no turns")
    expect(answers.trampoline(header, 0, 10_000), 50_005_000, "the result of 10,000 turns")
