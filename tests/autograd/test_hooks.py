"""Hooks that compiled code registers on its tensors."""

import pytest
import torch
from autograd.subgraph_checks import check_breaks, check_compiled, compare, differentiated, leaf
from harness import collect, name_of, of_kind
from torch.utils.checkpoint import checkpoint

from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.tracing import GraphBreak, GraphCaptured

FUNCTIONS = []
function = collect(FUNCTIONS)


def clip(gradient):
    return gradient.clamp(-0.4, 0.4)


@function
def sees_the_sum_of_all_uses(x):
    hidden = x.tanh()
    earlier = hidden.sin()
    hidden.register_hook(clip)
    return earlier + hidden * 0.3


@function
def run_in_their_order(x):
    hidden, size = x.tanh(), x.size(0)
    hidden.register_hook(lambda gradient: gradient * size)
    hidden.register_hook(lambda gradient: None)
    hidden.register_hook(hook=clip)
    hidden.register_hook(lambda gradient: gradient + hidden * x)
    return hidden.exp()


@function
def closure_is_bound_late(x):
    for gain in (2, 3):
        x = x.sin()
        x.register_hook(lambda gradient: gradient * gain)  # noqa: B023
        x.register_hook(clip)
    gain = 5
    return x.cos()


@function
def stays_with_the_old_value(x):
    hidden = x * 2
    hidden.register_hook(clip)
    return hidden.sigmoid_()


@function
def on_views(x):
    first, second = (x * 2).chunk(2, 1)
    first.register_hook(clip)
    (flat := x.view(-1)).register_hook(clip)
    return first * second, flat.sin()


@function
def on_the_base_of_a_result(x):
    hidden = x.sin()
    hidden.register_hook(clip)
    return hidden.t(), hidden * 2


@function
def on_an_input(x):
    x.register_hook(clip)
    return x.sin()


@function
def in_a_checkpoint(x):
    return checkpoint(sees_the_sum_of_all_uses, x * 2, use_reentrant=False).sin()


@pytest.mark.parametrize("backend", ["eager", "aten"])
@pytest.mark.parametrize("model", FUNCTIONS, ids=name_of)
def test_one_graph_with_eagers_gradients(model, backend):
    check_compiled(differentiated(model), backend)


def test_a_hook_is_fused_for_any_size():
    program = differentiated(run_in_their_order, [(3, 4), (5, 6)])
    record = check_compiled(program, "numpy", dynamic=True)
    assert len(of_kind(record, GraphCaptured)) == 1
    assert any({"clamp", "add"} <= set(each.nodes) for each in of_kind(record, KernelGenerated))


@pytest.mark.parametrize("backend", ["eager", "aten"])
def test_on_a_result_it_comes_before_the_callers(backend):
    def model(x):
        hidden = x.tanh()
        hidden.register_hook(clip)
        return hidden, (hidden * 5).sum()

    def program(compile):
        hidden, loss = compile(model)(x := leaf(3, 4))
        hidden.register_hook(lambda gradient: gradient * 10)
        hidden.retain_grad()
        asked = torch.autograd.grad(loss, hidden, retain_graph=True)
        (loss - hidden.sum() * 4.9).backward()
        return asked, hidden.grad, x.grad

    check_compiled(program, backend)


@pytest.mark.parametrize("backend", ["eager", "aten"])
def test_state_is_read_when_the_hook_runs(backend):
    def program(compile):
        gains = {"now": 1.0}

        def model(x):
            hidden = x.sin()
            hidden.register_hook(lambda gradient: gradient * gains["now"] * hidden)
            return hidden.sum()

        loss = compile(model)(x := leaf(3))
        gains["now"] = 4.0
        return torch.autograd.grad(loss, x)

    check_compiled(program, backend, replays="has changed since the forward pass")


@pytest.mark.parametrize("backend", ["eager", "aten"])
def test_a_second_order_term_is_added_before_the_hook(backend):
    def program(compile):
        loss = compile(sees_the_sum_of_all_uses)(x := leaf(3, 4)).sum() * 0.3
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + gradient.square().sum() * 5).backward()
        return gradient, x.grad

    assert of_kind(compare(program, backend=backend, fullgraph=True), GraphCaptured)


def test_an_unused_result_gives_its_hook_none():
    def model(x):
        first, second = (x * 2).chunk(2, 1)
        second.register_hook(lambda gradient: None if gradient is None else gradient * 2)
        return first.sin()

    assert of_kind(compare(differentiated(model), backend="aten", fullgraph=True), GraphCaptured)


def test_a_side_effect_breaks_the_graph():
    def program(compile):
        seen = []

        def model(x):
            hidden = x.sin()
            hidden.register_hook(seen.append)
            return hidden * 2

        return differentiated(model)(compile), seen

    check_breaks(program, "BACKWARD", "a hook on a tensor", "changes a list")


@pytest.mark.parametrize("use", [lambda handle, _: handle.remove(), lambda x, kept: kept.append(x)])
def test_a_handle_that_is_used_is_real(use):
    def program(compile):
        kept = []

        def model(x):
            hidden = x.sin()
            use(hidden.register_hook(clip), kept)
            return hidden * 2

        loss = compile(model)(x := leaf(3)).sum()
        for handle in kept:
            handle.remove()
        return torch.autograd.grad(loss, x)

    assert of_kind(compare(program, backend="aten"), GraphBreak)


@pytest.mark.parametrize("hooked, hook", [(torch.detach, clip), (torch.sin, torch.Tensor.double)])
def test_misuse_raises_eagers_error(hooked, hook):
    def model(x):
        hidden = hooked(x * 2)
        hidden.register_hook(hook)
        return hidden * x

    compare(differentiated(model), raises=True, backend="aten")


def test_a_hook_that_reads_what_the_function_writes_stays_real():
    class Masked(torch.nn.Module):
        def forward(self, x):
            hidden = x.sin()
            hidden.register_hook(lambda gradient: gradient * self.mask)
            self.mask = hidden > 0
            return hidden.cos()

    def program(compile):
        model = Masked()
        model.mask = torch.ones(3, 4)
        return differentiated(model, [(3, 4), (3, 4)])(compile)

    check_compiled(program)


def test_a_result_that_a_hook_holds_may_change():
    def model(x):
        hidden, mask = x.sin(), x.detach().cos()
        hidden.register_hook(lambda gradient, mask=mask: gradient * mask)
        return hidden.exp().sum(), mask

    def program(compile):
        loss, mask = compile(model)(x := leaf(3))
        mask.mul_(3)
        return torch.autograd.grad(loss, x)

    check_compiled(program, "numpy")


def test_a_real_hook_before_a_write_breaks_the_graph():
    def model(x):
        x.register_hook(lambda gradient: gradient * 2)
        return x.mul_(3).sin()

    def program(compile):
        return torch.autograd.grad(compile(model)((x := leaf(3)) * 1).sum(), x)

    check_breaks(program, "BACKWARD", "is then written to")
