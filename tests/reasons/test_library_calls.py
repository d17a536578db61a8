"""A reason names what the user wrote, and not what a library ran into."""

import copy
import json
import random
import time

import numpy as np
import pytest
import torch
from harness import check, of_kind
from torch import nn

import minidynamo
from minidynamo.events.tracing import GraphBreak

pytestmark = pytest.mark.needs("polyfills")

NORM = nn.Sequential(nn.ReLU(), nn.BatchNorm1d(3, momentum=None))
HOOKED, WEIGHT = nn.Tanh(), torch.ones((), requires_grad=True)
HOOKED.register_full_backward_hook(lambda module, of_inputs, of_outputs: None)


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise NotImplementedError


WRAPPER = torch.Tensor._make_wrapper_subclass(Wrapper, (2,))


def without_cudnn(x):
    with torch.backends.cudnn.flags(enabled=False):
        return x + 1


@torch.no_grad()
def helper(x):
    return copy.deepcopy(x)


REASONS = {
    "torch.vmap() is not traced": lambda x: torch.func.vmap(lambda row: row @ row)(x),
    "torch.func.grad() is not traced": lambda x: torch.func.grad(torch.sum)(x),
    "torch.func.jvp() is not traced": lambda x: torch.func.jvp(torch.sin, (x,), (x,)),
    "torch.optim.Adam() is not traced": lambda x: torch.optim.Adam([x]),
    "a module with a hook from register_full_backward_hook()": lambda x: HOOKED(x * WEIGHT),
    "torch.nn.Linear() is not traced": lambda x: nn.Linear(3, 3)(x),
    "torch.manual_seed() is not traced": lambda x: torch.manual_seed(0),
    "torch.backends.cudnn.flags() is not traced": without_cudnn,
    "torch.testing.assert_close() is not traced": lambda x: torch.testing.assert_close(x, x),
    "torch.nn.BatchNorm1d() is not traced, because it needs real tensors": lambda x: NORM(x),
    "copy.deepcopy() is not traced": lambda x: helper(x),
    "json.dumps() is not traced": lambda x: json.dumps([1]),
    "random.choice() is not traced": lambda x: random.choice([1, 2]),
    "random.random() is written in C": lambda x: random.random(),
    "time.time() is written in C": lambda x: time.time(),
    "numpy.random.rand() is written in C": lambda x: np.random.rand(),
    "torch.Tensor() is written in C": lambda x: torch.Tensor([1.0]),
    "indexing needs real tensors: the shape of its result depends on data": lambda x: x[x > 0],
    "a tensor is not traced, because it is a Wrapper, a subclass of Tensor with a "
    "__torch_dispatch__": lambda x: x + WRAPPER,
}


@pytest.mark.parametrize("reason", REASONS)
def test_the_reason_names_the_call(reason):
    with pytest.raises(minidynamo.GraphBreakError) as caught:
        minidynamo.compile(REASONS[reason], fullgraph=True)(torch.ones(4, 3))
    assert f"breaks: {reason}" in str(caught.value)


def test_a_break_in_the_users_code_under_a_library_keeps_its_reason():
    class Branching(nn.Module):
        def forward(self, x):
            return x + 1 if x.sum() > 0 else x - 1

    model = nn.Sequential(Branching())
    record = check(lambda x: model(x), torch.ones(2), graphs=2, breaks=1)
    assert of_kind(record, GraphBreak)[0].kind == "DATA_BRANCH"


@pytest.mark.slow
def test_a_function_that_the_user_disabled_keeps_its_reason():
    disabled = torch.compiler.disable(lambda x: x + 1)
    record = check(lambda x: disabled(x) * 2, torch.ones(2), breaks=1)
    assert of_kind(record, GraphBreak)[0].kind == "REQUESTED"
