"""The checks for the exercises of chapter 10."""

import functools
import itertools
import random
import weakref

import torch
from course import expect
from torch.utils._python_dispatch import TorchDispatchMode

import minidynamo


def saved_by(function, *arguments):
    """The bytes that a call saves for the backward pass, parameters aside."""
    saved = {}

    def note(tensor):
        if not isinstance(tensor, torch.nn.Parameter):
            saved[tensor.data_ptr()] = tensor
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(*arguments)
    return sum(tensor.nbytes for tensor in saved.values())


def check_ShiftedRelu(answers):
    count = random.randint(100, 200)
    x = (2 * torch.randn(count, dtype=torch.float64)).requires_grad_()
    result, gradient = answers.ShiftedRelu.apply(x), torch.randn_like(x)
    expect(result, 2 * torch.relu(x + 1), "the result")
    kept = [name for name, each in vars(result.grad_fn).items() if torch.is_tensor(each)]
    assert not kept, f"context.{kept[0]} keeps a tensor: use context.save_for_backward"
    (actual,) = torch.autograd.grad(result, x, gradient)
    expect(actual, torch.autograd.grad(2 * torch.relu(x + 1), x, gradient)[0], "the gradient")
    saved = saved_by(answers.ShiftedRelu.apply, x)
    assert 0 < saved <= count, f"save_for_backward is given {saved} bytes for {count} elements"


def can_have(name, saved, made_from):
    operands = made_from[name]
    return name in saved or (operands and all(can_have(x, saved, made_from) for x in operands))


def random_problem(suffix):
    """The arguments of `cheapest_cut` for seven values, and the least size, by trying every set."""
    names = [letter + suffix for letter in "pqabcde"]
    made_from = dict.fromkeys(names[:2])
    for name in names[2:]:
        made_from[name] = random.sample(list(made_from)[-3:], random.randint(1, 2))
    size, needed = {name: random.randint(1, 9) for name in names}, names[-2:]
    choices = (saved for count in range(8) for saved in itertools.combinations(names, count))
    enough = (saved for saved in choices if all(can_have(x, saved, made_from) for x in needed))
    return made_from, size, needed, min(sum(map(size.get, saved)) for saved in enough)


def check_cheapest_cut(answers):
    def compare(made_from, size, needed, least, what):
        saved = set(answers.cheapest_cut(dict(made_from), dict(size), list(needed)))
        lacking = [name for name in needed if not can_have(name, saved, made_from)]
        expect(lacking, [], f"{what} the list of what cannot be had")
        expect(sum(size[name] for name in saved), least, f"{what} the total size")

    all_made_from, all_size, all_needed, total = {}, {}, [], 0
    for number in range(30):
        made_from, size, needed, least = random_problem(str(number))
        compare(made_from, size, needed, least, f"for {made_from=},\n{size=} and {needed=},\n")
        all_made_from |= made_from
        all_size |= size
        all_needed += needed
        total += least
    # Too many values to try every set.
    compare(all_made_from, all_size, all_needed, total, "for 30 small graphs side by side,")


class CountActivations(TorchDispatchMode):
    """Notes the most results of `tanh` that are in memory at one time."""

    def __init__(self):
        super().__init__()
        self.memories, self.peak = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.overloadpacket in (torch.ops.aten.tanh, torch.ops.aten.tanh_):
            self.memories.append(weakref.ref(result.untyped_storage()))
            self.peak = max(self.peak, sum(memory() is not None for memory in self.memories))
        return result


def check_deep(answers):
    width = random.randint(6, 10)
    x = torch.randn(4, width, dtype=torch.float64)
    weights = [torch.nn.Parameter(torch.randn(width, width).double() / 3) for _ in range(16)]
    with CountActivations() as counted:
        torch.autograd.grad(answers.deep(x, weights).sum(), weights)
    assert len(counted.memories) >= 16, f"tanh ran {len(counted.memories)} times for 16 layers"
    peak = counted.peak + 1  # With the input.
    assert peak <= 8, f"the peak is {peak} activations, and should be at most 8"

    results = (
        minidynamo.compile(answers.deep, backend="aten", fullgraph=True)(x, weights),
        functools.reduce(lambda x, weight: torch.tanh(x @ weight), weights, x),
    )
    expect(*results, "the result")
    gradients = (torch.stack(torch.autograd.grad(each.sum(), weights)) for each in results)
    expect(*gradients, "the gradient")
