"""The checks for the exercises of chapter 13."""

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
    def products(a, b, c):
        minus_a = -a
        return minus_a * -b + minus_a * c + minus_a * 2

    passes = {"aten": [answers.cancel_negations]}
    explain = minidynamo.explain(products, backend="aten", passes=passes, check=True)
    lowered = explain(*torch.randn(3, 4)).text("aten")
    expect(lowered.count("aten.neg"), 1, "the number of negations that are left")


def check_huber_rule(answers):
    def loss(x):
        return huber(x * 2, 1.5) + 1

    x = torch.linspace(-2, 2, 17)
    with extend.temporarily():
        extend.elementwise(huber)(answers.huber_rule)
        explanation = minidynamo.explain(loss, backend="numpy")(x)
    expect(explanation.result, loss(x), "the result")
    expect(len(explanation.kernels), 1, "the number of kernels")


def check_counting_backend(answers):
    def layers(x, weight, bias, last):
        return F.linear(x, weight, bias).relu() @ last

    counts, inputs = [], [torch.randn(shape) for shape in ((2, 3), (5, 3), (5,), (5, 7))]
    compiled = minidynamo.compile(layers, backend=answers.counting_backend(counts))
    expect(compiled(*inputs), layers(*inputs), "the result")
    expect(counts, [2 * 3 * 5, 2 * 5 * 7], "the list of counts")
