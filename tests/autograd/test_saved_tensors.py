"""Whatever happens to a tensor between the two passes, the gradients are eager's."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, of_kind
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import minidynamo
from minidynamo import events
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.lowering import RanEagerly


def program(x, weight):
    return (F.dropout((x * 1.37).sin().relu(), 0.5) * weight).tanh().sum()


def inputs(rows=6):
    torch.manual_seed(0)
    return torch.randn(rows, 4, requires_grad=True), torch.randn(4, requires_grad=True)


def compare(step, function=program):
    """Returns the calls that ran in eager."""
    with events.recording() as record:
        got = step(minidynamo.compile(function, backend="numpy", fullgraph=True))
    assert_same(got, step(function))
    assert of_kind(record, KernelGenerated)
    return of_kind(record, RanEagerly)


def same(tensor):
    return tensor


def quantise(tensor):
    scale = tensor.abs().max() / 127
    return (tensor / scale).round().char(), scale


def round_if_large(tensor):
    if tensor.numel() > 8:
        tensor = tensor.bfloat16().float()
    return tensor


class Watcher:
    def __init__(self):
        self.seen = []

    def pack(self, tensor):
        self.seen.append(tensor.dtype)
        if tensor.is_leaf:
            return tensor
        return tensor.detach()


def under(hooks):
    def step(function):
        arguments = inputs()
        with hooks:
            loss = function(*arguments)
        return torch.autograd.grad(loss, arguments)

    return step


@pytest.mark.parametrize(
    "pack, unpack",
    [
        (torch.Tensor.bfloat16, torch.Tensor.float),
        (lambda x: x.half(), same),
        (same, lambda x: x.double()),
        (quantise, lambda packed: packed[0] * packed[1]),
        (round_if_large, same),
        (lambda x: x.round() if x.dim() > 1 else x, same),
        (lambda x: x + torch.rand_like(x), same),
    ],
)
def test_hooks_that_change_values_are_given_what_eager_saves(pack, unpack):
    assert compare(under(saved_tensors_hooks(pack, unpack)))


def test_hooks_that_only_watch_see_the_compiled_graph():
    watcher = Watcher()
    assert not compare(under(saved_tensors_hooks(watcher.pack, same)))
    assert torch.bool in watcher.seen


def test_save_on_cpu_stays_compiled():
    assert not compare(under(save_on_cpu()))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_around_a_compiled_function_stays_compiled(use_reentrant):
    def step(function):
        arguments = inputs()
        checkpoint(function, *arguments, use_reentrant=use_reentrant).backward()
        return [each.grad for each in arguments]

    assert not compare(step)


def test_checkpoint_of_a_call_that_was_compiled_again_before_its_backward_pass():
    def step(function):
        batches = inputs(6), inputs(8), inputs(10)
        sum(checkpoint(function, *each, use_reentrant=False) for each in batches).backward()
        return [each.grad for batch in batches for each in batch]

    assert not compare(step)


def cube(x, scale):
    return (x * x * x * scale).sum()


def after(change):
    def step(function):
        x, scale = inputs()[0], torch.arange(24.0).view(6, 4)
        loss = function(x, scale)
        change(scale, loss)
        return torch.autograd.grad(loss, x)[0].contiguous()

    return step


@pytest.mark.parametrize(
    "convert", [torch.Tensor.half, torch.Tensor.double, lambda x: x.t().contiguous().t()]
)
def test_data_of_a_saved_input_is_assigned(convert):
    assert not compare(after(lambda x, _: setattr(x, "data", convert(x.data))), cube)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda x, _: setattr(x, "data", torch.ones(2)), "its shape was"),
        (lambda x, _: x.untyped_storage().resize_(0), "freed"),
        (lambda x, _: x.untyped_storage().resize_(8), "shrunk"),
    ],
)
def test_saved_input_that_no_kernel_can_read_is_refused(change, message):
    with pytest.raises(RuntimeError, match=message):
        after(change)(minidynamo.compile(cube, backend="numpy"))


def test_without_recomputation_a_write_between_the_passes_has_eagers_effect():
    def step(function):
        x, weight = inputs()
        loss = function(x, weight)
        weight.data.mul_(2)
        return torch.autograd.grad(loss, (x, weight))

    with minidynamo.config.patch(recomputation=False):
        assert not compare(step, lambda x, weight: (x * weight).sin().sum())


def test_hook_assigns_to_the_data_of_a_gradient():
    def halve(gradient):
        gradient.data = gradient.data.half()

    assert compare(after(lambda _, loss: loss.register_hook(halve)), cube)


def test_later_write_to_an_input_that_the_graph_wrote_spoils_no_gradient():
    def overwriting(x):
        x.select(0, 0).sub_(1)
        y = F.gelu(x, approximate="tanh")
        x.index_fill_(0, torch.tensor([0]), 1)  # It may fail, so the graph ends before it.
        return y

    x = torch.randn(1, requires_grad=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(overwriting(x * 1), x)
    with events.recording() as record:
        got = torch.autograd.grad(minidynamo.compile(overwriting, backend="numpy")(x * 1), x)
    assert_same(got, torch.autograd.grad(F.gelu(x - 1, approximate="tanh"), x))
    assert of_kind(record, KernelGenerated) and not of_kind(record, RanEagerly)
