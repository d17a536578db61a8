"""Everything that a caller can see of a call on tensors, and of a backward pass after it."""

import copy

import torch
from comparer import Snapshot
from torch.utils import _pytree as pytree

import minidynamo


def leaves_of(tree):
    """The values in nested containers, with the parameters and buffers of modules."""
    found = []
    for leaf in pytree.tree_leaves(tree):
        is_module = isinstance(leaf, torch.nn.Module)
        found += [*leaf.parameters(), *leaf.buffers()] if is_module else [leaf]
    return found


def tensors_of(tree):
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(function, tree):
    return pytree.tree_map_only(torch.Tensor, function, tree)


def fresh_copy(arguments, gradients):
    """New leaves with the same strides, offsets and sharing of memory."""
    memo = {}

    def copy_of(value):
        if isinstance(value, torch.nn.Module):
            return copy.deepcopy(value).requires_grad_(gradients)
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in copies:
            plain = value.detach()
            made = copy.deepcopy(plain, memo) if plain.layout is torch.strided else plain.clone()
            copies[id(value)] = made.requires_grad_(gradients and value.requires_grad)
        return copies[id(value)]

    copies = {}
    return pytree.tree_map(copy_of, arguments)


def weights_like(tensor):
    """Stands for the gradient of a result. Every float type holds these values exactly."""
    steps = torch.arange(tensor.numel(), device=tensor.device) * 5 % 7 - 2.5
    return (steps / 4).view(tensor.shape).to(tensor.dtype)


def observe(function, arguments, beside=(), order=1):
    """Call `function`, then differentiate each result that has a history, `order` times over.

    `beside` are tensors that the call may affect: leaves behind its inputs, or memory around them.
    """
    inputs = tensors_of([arguments, beside])
    versions = [each._version for each in inputs]
    devices = sorted({"cpu", *(each.device.type for each in inputs)})
    torch.manual_seed(0) if len(devices) > 1 else torch.default_generator.manual_seed(0)
    results, exception = None, None
    try:
        results = function(*arguments)
    except minidynamo.MinidynamoError:
        raise
    except Exception as error:
        exception = type(error), str(error)
    seen = {"exception": exception, "structure": str(pytree.tree_structure(results))}
    seen["next random number"] = [repr(torch.rand((), device=each).item()) for each in devices]
    seen["written"] = [each._version != old for each, old in zip(inputs, versions)]
    seen["call"] = Snapshot({"inputs": inputs, "results": pytree.tree_leaves(results)})
    roots = tensors_of(results) + [each for each in inputs if not each.is_leaf]
    seen["gradients"] = _differentiate(roots, inputs, order)
    return seen


def _differentiate(results, inputs, order):
    roots = [each for each in results if each.requires_grad and each.layout is torch.strided]
    leaves = [each for each in inputs if each.requires_grad and each.is_leaf]
    if not roots or not leaves or not order:
        return []
    try:
        weights = list(map(weights_like, roots))
        gradients = torch.autograd.grad(
            roots, leaves, weights, allow_unused=True, create_graph=order > 1
        )
    except minidynamo.MinidynamoError:
        raise
    except Exception as error:
        return [f"{type(error).__name__}: {str(error).partition(':')[0]}"]
    return [
        *map(_as_accumulated, gradients),
        *_differentiate(tensors_of(gradients), leaves, order - 1),
    ]


def _as_accumulated(gradient):
    """Autograd promises nothing of a gradient's strides or memory until it is stored in `.grad`."""
    if gradient is None or gradient.layout is not torch.strided:
        return gradient
    return gradient.detach().resolve_conj().clone(memory_format=torch.contiguous_format)


def in_float64(arguments):
    def widen(value):
        if isinstance(value, torch.nn.Module):
            return value.double()
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.detach().double().requires_grad_(value.requires_grad)
        return value

    return pytree.tree_map(widen, arguments)
