"""The checks for the exercises of chapter 5."""

import random

import torch
from course import expect

import minidynamo


def clip_and_scale(x, limit):
    if x.abs().max() > limit:
        x = x * (limit / x.norm().item())
    return x + x[x > 0].sum()


def check_clip_and_scale(answers):
    compiled = minidynamo.compile(answers.clip_and_scale, backend="eager", fullgraph=True)
    limit = random.randint(4, 16) / 4
    edges = limit * torch.tensor([[1.5, -2], [0, -2], [1, -0.5], [0, 0]])
    for x in (*edges, *(limit * torch.randn(4, 2))):
        what = f"the result for {x.tolist()} and a limit of {limit}"
        expect(compiled(x, limit), clip_and_scale(x, limit), what)


def random_block(depth):
    """Statements, each as what it is, its variables, and the blocks inside it."""
    kinds = random.choices(["=", "=", "if", "for"] if depth else ["="], k=random.randint(1, 3))
    counts = {"=": 0, "if": 2, "for": 1}
    return [
        (
            kind,
            random.choices("abcdef", k=3),
            [random_block(depth - 1) for _ in range(counts[kind])],
        )
        for kind in kinds
    ]


def lines_of(block, after, indent):
    """The lines of a block, each with what is live before it, or None if that is not to be asked.

    The variables in `after` are live at its end. Also gives those that are live at its start.
    """
    lines, inner = [], indent + "    "
    for kind, (first, second, third), blocks in reversed(block):
        if kind == "=":
            after = after - {first} | {second, third}
            lines[:0] = [(f"{indent}{first} = {second} + {third}", after)]
        elif kind == "if":
            (yes, live_if_yes), (no, live_if_no) = (lines_of(each, after, inner) for each in blocks)
            after = live_if_yes | live_if_no | {first}
            lines[:0] = [(f"{indent}if {first} > 0:", after), *yes, (f"{indent}else:", None), *no]
        else:
            after = after | lines_of(blocks[0], set(), inner)[1] - {first}  # For the next turn.
            body, _ = lines_of(blocks[0], after, inner)
            after = after | {second}
            lines[:0] = [(f"{indent}for {first} in {second}:", None), *body]
    return lines, after


def try_a_random_function(answers):
    body, _ = lines_of(random_block(2), {"a"}, "    ")
    lines = [("def function(a, b, c, d, e, f):", None), *body, ("    return a", {"a"})]
    exec("\n" * random.randrange(9) + "\n".join(text for text, _ in lines), names := {})
    listing = "\n".join(f"{line:2}  {text}" for line, (text, _) in enumerate(lines))
    for line, (_, live) in enumerate(lines):
        if live is not None:
            found = sorted(set(answers.live_variables(names["function"], line)))
            expect(found, sorted(live), f"in this function\n{listing}\nthe set before line {line}")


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
    for _ in range(10):
        try_a_random_function(answers)


def check_trampoline(answers):
    def header(total, turn):
        return [total, turn, body] if turn else total

    def body(total, turn):
        return [total + turn, turn - 1, header]

    def ends_in_a_tuple(value):
        return value, header

    start, turns = random.randrange(100), random.randint(5000, 10_000)
    expect(answers.trampoline(header, start, 0), start, "the result of no turns")
    expect(answers.trampoline(header, 0, turns), sum(range(turns + 1)), f"the sum of {turns} turns")
    expect(answers.trampoline(ends_in_a_tuple, start), (start, header), "a result that is a tuple")
