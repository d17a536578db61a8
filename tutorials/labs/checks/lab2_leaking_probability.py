"""The checks for lab 2."""

import random

import torch
from course import expect

import minidynamo


def compare(answers, programs):
    """Each program is an expression, with the fused op that it must have, if any."""
    size = random.randint(3, 7)
    for expression, fused in programs.items():
        function = eval(f"lambda x, y, b: {expression}", {"torch": torch})
        inputs = torch.randn(size, size), torch.randn(size, size), torch.randn(size)
        explanation = minidynamo.explain(function, backend="aten", passes=answers.PASSES)(*inputs)
        what = f"for square matrices x and y, and a vector b, the result of `{expression}`"
        expect(explanation.result, function(*inputs), what)
        if fused:
            assert f"aten.{fused}" in explanation.text("aten"), f"`{expression}` has no {fused}"


def check_the_symptom(answers):
    programs = {
        "(e := x.exp()) / e.sum(1)": None,
        "(e := x.exp()) / e.sum(-1)": None,
        "(e := x.exp()) / e.sum(0)": None,
        "(e := x.exp()) / e.sum(1, keepdim=True)": "_softmax",
        "(e := x.exp()) / e.sum(0, keepdim=True)": "_softmax",
        "x.exp() / y.exp().sum(1, keepdim=True)": None,
    }
    compare(answers, programs)


def check_other_programs(answers):
    programs = {
        "x @ y + b": "addmm",
        f"torch.add(x @ y, b, alpha={random.randint(2, 9)})": None,
        "x @ y + 1": None,
        "x @ y + b.double()": None,
        "x * torch.sigmoid(x)": "silu",
        "x * torch.sigmoid(y)": None,
    }
    compare(answers, programs)
