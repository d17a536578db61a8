"""The kernel suite, part 4: writes to inputs, and the reuse of memory."""

import weakref

import pytest
import torch

import minidynamo


def test_a_write_gives_the_tensor_a_new_version(check):
    (x,) = check.copies([torch.randn(9)])
    compiled, before = check(lambda x: x.mul_(2).add_(1), x), x._version
    compiled(x)
    assert x._version > before


@pytest.mark.needs("codegen.formulas")
def test_old_values_are_read_before_they_are_overwritten(check):
    def swap(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)

    def snapshot(a, b):
        b.copy_(a)
        a.mul_(2)

    def update_then_use_old(a, b):
        old = a * 1
        a.copy_(torch.where(b > 0, b, a))
        b.mul_(old)
        return old + b

    def mirror(a, b):
        a.sub_(a.flip(0) * 2)
        b.add_(b.t().clone())

    def center(a, b):
        a.sub_(a.mean(1, keepdim=True))
        b.div_(b.abs().sum(0) + a[0])

    def shift(a, b):
        a[:, 1:] = a[:, :-1].clone()
        b[2] = a[3] + b[1]

    for function in (swap, snapshot, update_then_use_old, mirror, center, shift):
        check(function, torch.randn(40, 40), torch.randn(40, 40))


def test_a_strided_input_is_written_in_its_own_places(check):
    base = check.copies([torch.zeros(6, 8)])[0]
    compiled = check(lambda x: x.add_(1).mul_(2), base[1:5, ::2])
    compiled(base[1:5, ::2])
    assert base.sum() == 32 and (base[1:5, ::2] == 2).all()


def test_no_input_is_written_before_an_op_that_raises(checker):
    def function(total, table, index):
        total.add_(1)
        return table[index] * 2

    total, table = torch.zeros(5), torch.randn(4)
    compiled = checker("numpy")(function, total, table, torch.tensor([1]), unfused=["index"])
    try:
        compiled(total, table, torch.tensor([9]))
    except IndexError:
        assert not total.any()
    else:
        raise AssertionError("the index was accepted")


def test_a_temporary_that_is_read_again_is_kept(check):
    def function(x):
        product = x @ x
        return (product.sin() @ x) + product, product.t().cos() @ x, (product @ x).t() + 1

    check(function, torch.randn(6, 6), unfused=["mm"])


def test_results_are_fresh_and_everything_stays_resizable(check):
    (x,) = check.copies([torch.randn(50)])
    compiled = check(lambda x: (x.exp() + 1, torch.ones_like(x)), x)
    first, second = compiled(x), compiled(x)
    assert len({each.data_ptr() for each in (*first, *second)}) == 4
    for tensor in (x, *first):
        assert tensor.resize_(5000).shape == (5000,)


def test_random_numbers_are_drawn_in_eager_order(checker):
    def function(x):
        noise = torch.randn_like(x)
        torch.rand(3)
        return torch.nn.functional.dropout(x * 2 + noise, 0.3) + torch.rand_like(x)

    compiled = checker("numpy")(function, torch.randn(8, 9), unfused=None)
    assert any("bernoulli" in op for op in compiled.unfused)


@pytest.mark.parametrize("keeps_graph", [False, True])
def test_a_backward_graph_frees_what_was_saved_as_it_goes(keeps_graph):
    saved, alive = [], []

    @torch.library.custom_op("codegen_tests::count_alive", mutates_args=())
    def count_alive(x: torch.Tensor) -> torch.Tensor:
        alive.append(sum(each() is not None for each in saved))
        return x.clone()

    count_alive.register_fake(torch.empty_like)
    count_alive.register_autograd(lambda _, gradient: count_alive(gradient))

    def pack(tensor):
        copy = tensor.detach().clone()
        saved.append(weakref.ref(copy.untyped_storage()))
        return copy

    x = torch.randn(8, 8, requires_grad=True)
    compiled = minidynamo.compile(lambda x: (count_alive(x).tanh() @ x).sin().sum(), fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = compiled(x)
    loss.backward(retain_graph=keeps_graph)
    assert len(saved) >= 3 and alive[-1] == (len(saved) if keeps_graph else 0)
