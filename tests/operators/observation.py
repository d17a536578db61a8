"""Everything that a caller can see of a call on tensors, and when two such sights agree."""

import copy
from dataclasses import dataclass, field

import torch
from harness import TOLERANCE
from torch.utils import _pytree as pytree

import minidynamo


@dataclass
class Observation:
    facts: dict = field(default_factory=dict)
    """What must be equal."""
    tensors: dict = field(default_factory=dict)
    """What must be equal up to rounding."""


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


def observe(function, arguments):
    """Call `function`, then differentiate each result that has a history."""
    seen, inputs = Observation(), tensors_of(arguments)
    versions = [each._version for each in inputs]
    devices = sorted({"cpu", *(each.device.type for each in inputs)})
    torch.manual_seed(0) if len(devices) > 1 else torch.default_generator.manual_seed(0)
    try:
        results = function(*arguments)
    except minidynamo.MinidynamoError:
        raise
    except Exception as error:
        seen.facts["exception"] = type(error), str(error)
        results = None
    else:
        seen.facts["exception"] = None
    seen.facts["structure"] = str(pytree.tree_structure(results))
    seen.facts["next random number"] = [torch.rand((), device=each).item() for each in devices]
    seen.facts["written"] = [each._version != old for each, old in zip(inputs, versions)]

    named = {f"input {place}": each for place, each in enumerate(inputs)}
    for place, result in enumerate(pytree.tree_leaves(results)):
        if isinstance(result, torch.Tensor):
            named[f"result {place}"] = result
        else:
            seen.facts[f"result {place}"] = repr(result)
    for name, tensor in named.items():
        seen.facts[name] = _describe(tensor, named)
        seen.tensors[name] = tensor.detach().clone()
    _differentiate(seen, tensors_of(results) + [x for x in inputs if not x.is_leaf], inputs)
    return seen


def _describe(tensor, named):
    facts = {"dtype": tensor.dtype, "shape": tensor.shape, "layout": tensor.layout}
    facts |= {"requires_grad": tensor.requires_grad, "is_leaf": tensor.is_leaf}
    facts["is"] = next(name for name, other in named.items() if other is tensor)
    if tensor.layout is torch.strided and tensor.numel():
        facts["strides"] = [step for n, step in zip(tensor.shape, tensor.stride()) if n > 1]
        strided = [each for each in named.items() if each[1].layout is torch.strided]
        owner = next(each for each in strided if torch._C._is_alias_of(tensor, each[1]))
        facts["memory"] = owner[0], tensor.storage_offset() - owner[1].storage_offset()
        facts["is_conj"] = tensor.is_conj()
    return facts


def _differentiate(seen, results, inputs):
    roots = [each for each in results if each.requires_grad and each.layout is torch.strided]
    leaves = [each for each in inputs if each.requires_grad and each.is_leaf]
    if not roots or not leaves:
        return
    try:
        weights = list(map(weights_like, roots))
        gradients = torch.autograd.grad(roots, leaves, weights, allow_unused=True)
    except minidynamo.MinidynamoError:
        raise
    except Exception as error:
        seen.facts["gradients"] = type(error), str(error).partition(":")[0]
        return
    seen.facts["gradients"] = [x if x is None else (x.dtype, x.shape, x.layout) for x in gradients]
    seen.tensors |= {f"gradient {n}": x for n, x in enumerate(gradients) if x is not None}


def assert_agree(got, want, exact=None, values=True, least_tolerance=0):
    """`exact()` observes the same call in float64. Being as near to it as eager is will do."""
    for name, fact in want.facts.items():
        assert got.facts.get(name) == fact, f"{name}: {got.facts.get(name)} for {fact}"
    for name in want.tensors if values else ():
        ours, theirs = got.tensors[name].to_dense(), want.tensors[name].to_dense()
        if theirs.dtype == torch.complex32:  # torch cannot compare these.
            ours, theirs = torch.view_as_real(ours), torch.view_as_real(theirs)
        if torch.equal(ours, theirs):
            continue
        tolerance = TOLERANCE.get(theirs.real.dtype, 0)
        tolerance = tolerance and max(tolerance, least_tolerance)
        try:
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
        except AssertionError as error:
            truth = exact().tensors.get(name) if exact and tolerance else None
            if truth is None or not _is_as_accurate(ours, theirs, truth, tolerance):
                raise AssertionError(f"{name}: {error}") from None


def _is_as_accurate(ours, theirs, truth, tolerance):
    ours, theirs = ours.to(truth.dtype), theirs.to(truth.dtype)
    near = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
    is_close = torch.isclose(ours, theirs, **near) | torch.isclose(ours, truth, **near)
    eager_error = (theirs - truth).abs().nan_to_num(0, 0, 0).max()
    return bool((is_close | ((ours - truth).abs() <= 2 * eager_error)).all())


def in_float64(arguments):
    def widen(value):
        if isinstance(value, torch.nn.Module):
            return value.double()
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.detach().double().requires_grad_(value.requires_grad)
        return value

    return pytree.tree_map(widen, arguments)
