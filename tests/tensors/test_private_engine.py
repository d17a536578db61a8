"""What the private names of autograd's engine are taken to do."""

import pytest
import torch

from minidynamo.tensors import torch_private as private


def leaf():
    return torch.ones(2, 3, requires_grad=True)


def during_backward(question, **options):
    answers, x = [], leaf()
    x.register_hook(lambda gradient: answers.append(question(gradient)))
    weights = torch.ones(4, 2, 3) if options.get("is_grads_batched") else torch.ones(2, 3)
    torch.autograd.grad(x * 2, x, weights, **options)
    return answers[0]


def test_autograd_nodes_are_numbered_and_can_be_called():
    x, number = leaf(), private.next_autograd_sequence_number()
    first = x.double()
    second = first.sum(0)
    assert [private.sequence_number_of(y.grad_fn) for y in (first, second)] == [number, number + 1]
    [result] = private.results_of(second.grad_fn)
    assert (tuple(result.shape), result.dtype) == ((3,), torch.float64)
    assert second.grad_fn(torch.ones_like(second)).shape == (2, 3)
    assert type(first.grad_fn.next_functions[0][0]).__name__ == "AccumulateGrad"


def test_a_node_tells_whether_it_has_saved_a_tensor():
    x, written = leaf(), leaf() + 1
    written[0] = 0
    assert all(private.runs_only_once(y.grad_fn) for y in (x.sin(), x * 2, x[:, [0]], written))
    assert not any(private.runs_only_once(y.grad_fn) for y in (x + 1, x.sum(), x.t()))


def test_questions_about_the_running_backward_pass():
    assert not private.is_in_backward() and during_backward(lambda _: private.is_in_backward())
    for keeps in (False, True):
        assert (
            during_backward(lambda _: private.backward_keeps_graph(), retain_graph=keeps) is keeps
        )
    assert not during_backward(private.is_batched)
    assert during_backward(private.is_batched, is_grads_batched=True)


def test_a_backward_pass_can_run_inside_a_batched_one():
    def run_another(gradient):
        with torch.enable_grad(), private.outside_batched_gradients():
            x = leaf()
            x.sum().backward()
        return x.grad

    assert during_backward(run_another, is_grads_batched=True).sum() == 6


def test_a_written_view_is_differentiated_by_replaying_it_on_request():
    with private.replaying_views(True):
        base = leaf() * 2
        view = base[0]
        base.add_(1)
        assert view.grad_fn.name().startswith("Select")


def test_preserving_version_hides_a_write():
    x = torch.ones(2)
    with private.preserving_version(x):
        x.add_(1)
    assert private.version_of(x) == 0 and x[0] == 2


def test_the_hooks_for_saved_tensors_are_found():
    assert private.saved_tensors_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.detach):
        assert private.saved_tensors_hooks() == (torch.clone, torch.detach)


def test_a_batched_gradient_is_taken_apart_and_put_together():
    def doubled(gradient):
        plain = private.unbatched(gradient)
        assert plain.shape == (3, 2)
        return private.batched_like(plain * 2, gradient)

    x = torch.ones(2, requires_grad=True)
    y = x * 1
    y.register_hook(doubled)
    (gradients,) = torch.autograd.grad(y, x, torch.ones(3, 2), is_grads_batched=True)
    assert gradients.tolist() == [[2, 2]] * 3


def test_a_view_has_a_base():
    x = torch.ones(4)
    assert private.base_of(x[1:][1:]) is x and private.base_of(x) is x


def test_the_backward_node_of_a_custom_op_is_told_from_others():
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    op = torch.library.custom_op("engine::double", double, mutates_args=())
    op.register_autograd(lambda ctx, gradient: gradient * 2)
    x = leaf()
    assert private.is_of_custom_op(op(x).grad_fn) and not private.is_of_custom_op((x * 2).grad_fn)


def test_a_node_has_a_field_for_each_tensor_that_it_saves():
    assert private.fields_for_saving(leaf().exp().grad_fn) == ["_raw_saved_result"]
    assert private.fields_for_saving((leaf() + 1).grad_fn) == []


def test_only_a_plain_backward_fills_every_grad():
    answers, x = [], leaf()
    x.register_hook(lambda _: answers.append(private.backward_fills_every_grad()))
    x.sum().backward()
    x.sum().backward(inputs=[x])
    assert answers == [True, False]


@pytest.mark.slow
def test_dynamo_leaves_a_hidden_function_alone():
    graphs = []
    hidden = private.hidden_from_dynamo(lambda x: x + 1)
    torch.compile(hidden, backend=lambda graph, inputs: graphs.append(graph) or graph)(leaf())
    assert not graphs
