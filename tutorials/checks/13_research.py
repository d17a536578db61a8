"""The checks for the exercises of chapter 13."""

import itertools
import random

import torch
import torch.nn.functional as F
from course import expect

import minidynamo
from minidynamo import extend


@torch.library.custom_op("course::huber", mutates_args=())
def huber(x: torch.Tensor, limit: float) -> torch.Tensor:
    return F.huber_loss(x, torch.zeros_like(x), reduction="none", delta=limit)


huber.register_fake(lambda x, limit: torch.empty_like(x))


def check_cancel_negations(answers):
    left_over = {
        "-a * -b": 0,
        "(n := -a) * -b + n * c + n * 2": 1,
        "-a * b": 1,
        "-a + -b": 2,
        "(-a - -b) * (-c).exp()": 3,
        "(-a * -b) * (-b * -c)": 0,
    }
    passes = {"aten": [answers.cancel_negations]}
    for expression in random.sample(list(left_over), len(left_over)):
        function, inputs = eval(f"lambda a, b, c: {expression}"), torch.randn(3, 4)
        explanation = minidynamo.explain(function, backend="aten", passes=passes)(*inputs)
        expect(explanation.result, function(*inputs), f"the result of `{expression}`")
        what = f"the number of negations that are left of `{expression}`"
        expect(explanation.text("aten").count("aten.neg"), left_over[expression], what)


def check_huber_rule(answers):
    def loss(x):
        return huber(x * 2, limit) + 1

    x, limit = torch.linspace(-2, 2, 17), random.uniform(1.1, 3)
    with extend.temporarily():
        extend.elementwise(huber)(answers.huber_rule)
        explanation = minidynamo.explain(loss, backend="numpy")(x)
    expect(explanation.result, loss(x), f"the result for a limit of {limit:.2f}")
    expect(len(explanation.kernels), 1, "the number of kernels")


def check_counting_backend(answers):
    def layers(x, weights, biases):
        for weight, bias in zip(weights, biases, strict=True):
            x = (x @ weight if bias is None else F.linear(x, weight.t(), bias)).relu()
        return x

    for has_bias in ([True, False], random.choices([True, False], k=random.randint(3, 4))):
        rows, *widths = random.sample(range(2, 12), len(has_bias) + 2)
        shapes, counts = list(itertools.pairwise(widths)), []
        weights = [torch.rand(shape) for shape in shapes]
        biases = [
            torch.rand(n) if has else None for n, has in zip(widths[1:], has_bias, strict=True)
        ]
        inputs = torch.rand(rows, widths[0]), weights, biases
        backend = answers.counting_backend(counts)
        compiled = minidynamo.compile(layers, backend=backend, dynamic=False)
        expect(compiled(*inputs), layers(*inputs), "the result")
        what = f"for {rows} rows and weights of shapes {shapes}, the list of counts"
        expect(counts, [rows * inner * columns for inner, columns in shapes], what)
