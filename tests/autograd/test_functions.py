"""An `autograd.Function`: its forward is inlined, and its backward joins the backward graph."""

import functools
import gc
import weakref

import pytest
import torch
from autograd.subgraph_checks import check_breaks, check_compiled, compare, differentiated, leaf
from harness import Graphs, collect, name_of, of_kind
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import minidynamo
from minidynamo.autograd.functions import TAKES_KEYWORDS
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.lowering import GraphNotLowered
from minidynamo.events.tracing import GraphBreak, GraphCaptured

FUNCTIONS = []
function = collect(FUNCTIONS)


def make(forward, backward, **more):
    parts = {"forward": forward, "backward": backward, **more}
    return type("Custom", (Function,), {name: staticmethod(x) for name, x in parts.items()})


class Round(Function):
    @staticmethod
    def forward(ctx, x, limit):
        ctx.save_for_backward(x, None)
        ctx.limit, ctx.shape = limit, x.shape
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        x, _ = ctx.saved_tensors
        grad = grad.clone()
        grad[x.abs() > getattr(ctx, "bound", ctx.limit)] = 0
        return grad.reshape(ctx.shape), None, None


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


class Cube(Function):
    @staticmethod
    def forward(x, gain=2):
        return gain * x**3, x.argmax(-1), "label", x.exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.gain = inputs[1]
        ctx.save_for_backward(inputs[0], output[3])
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, grad, of_index, of_label, of_exp):
        x, exp = ctx.saved_tensors
        assert of_label is None
        return grad * 3 * ctx.gain * x * x + of_exp * exp + of_index[:, None], None


class Sparing(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first + 1 if second is None else second if first is None else first * second


class Linear(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return (x.mm(weight.t()) + bias).view(1, -1, len(bias))

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    @once_differentiable
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        of_x = grad[0].to(x.dtype).mm(weight) if ctx.needs_input_grad[0] else None
        of_weight = grad[0].to(x.dtype).t().mm(x) if ctx.needs_input_grad[1] else None
        return of_x, of_weight, grad


class InFloat(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x @ x.t()

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        return (grad + grad.t()) @ ctx.saved_tensors[0]


class InPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        ctx.save_for_backward(x.clamp_(min=0))
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0] + 1)


Clip = make(lambda ctx, x: x, lambda ctx, grad: grad.clamp(-0.3, 0.3))
Stop = make(lambda ctx, x: x * 2, lambda ctx, grad: None)
Offset = make(lambda ctx, x: x * 2, lambda ctx, grad: grad + 1)
Nested = make(lambda ctx, x: Clip.apply(x * 2), lambda ctx, grad: Round.apply(grad * 5, 1))


@function
def straight_through(x):
    return Round.apply(Round.apply(x * 2, 1.0).tanh() + x, 2)


@function
def reversal_within(x):
    hidden = (x * 2).relu_()
    return Reverse.apply(hidden, 0.5).sin() + hidden


@function
def reversal_of_an_input_is_returned(x):
    return Reverse.apply(x, 0.5)


@function
def reversal_is_returned_with_its_base(x):
    hidden = (x * 2).relu_()
    return Reverse.apply(hidden, 0.5).t(), hidden, Clip.apply(hidden)


@function
def several_outputs(x):
    cube, index, label, exp = Cube.apply(x)
    return cube + index[:, None] * len(label), exp


@function
def an_unused_output_gets_zeros(x):
    return (Cube.apply(x, gain=3) if TAKES_KEYWORDS else Cube.apply(x, 3))[3]


@function
def an_unused_output_gets_none(x):
    first, second = Sparing.apply(x)
    return Sparing.apply(first)[0] + Sparing.apply(second)[1]


@function
def only_the_gradients_that_are_needed(x):
    return Linear.apply(x.detach(), x * 2, x[:, 0]), Linear.apply(x, x.detach(), x[:, 1].double())


@function
def under_autocast(x):
    with torch.autocast("cpu", torch.float16):
        return InFloat.apply(Linear.apply(x, x * 2, x[:, 0].half())[0]).half()


@function
def marked_dirty(x):
    hidden = x * 2
    return InPlace.apply(hidden) + hidden


@function
def none_becomes_zeros_further_up(x):
    return Stop.apply(Offset.apply(x).sin())


def scale_to_one(ctx, x):
    ctx.peak = x.abs().max().item()
    return x / ctx.peak


Scaled = make(scale_to_one, lambda ctx, grad: grad / ctx.peak)


@function
def a_number_from_a_tensor(x):
    return Scaled.apply(x * 2).sin()


@function
def nested(x):
    return Nested.apply(x).sin()


@function
def in_a_checkpoint(x):
    return checkpoint(straight_through, x.sin(), use_reentrant=False).cos()


@function
def without_grad_mode(x):
    with torch.no_grad():
        others = Clip.apply(x) + Reverse.apply(x, 2) + InPlace.apply(x * 2)
    return others * x + Clip.apply(x.detach())


@pytest.mark.parametrize("backend", ["eager", "aten"])
@pytest.mark.parametrize("model", FUNCTIONS, ids=name_of)
def test_one_graph_with_eagers_gradients(model, backend):
    check_compiled(differentiated(model), backend)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"backend": "numpy", "check": True}, {"backend": "c"}], ids=str
)
@pytest.mark.parametrize("model", FUNCTIONS, ids=name_of)
def test_with_kernels(model, options):
    record = compare(differentiated(model), fullgraph=True, **options)
    assert of_kind(record, GraphCaptured)


def test_the_backward_is_fused_with_its_neighbours():
    record = check_compiled(differentiated(lambda x: Clip.apply(x.sin()).cos()), "numpy")
    assert any({"clamp", "mul"} <= set(each.nodes) for each in of_kind(record, KernelGenerated))


@pytest.mark.parametrize(
    "model", [straight_through, reversal_is_returned_with_its_base], ids=name_of
)
def test_sizes_stay_symbolic(model):
    record = check_compiled(differentiated(model, [(3, 4), (5, 6), (7, 2)]), dynamic=True)
    assert len(of_kind(record, GraphCaptured)) == 1


def test_a_changing_argument_compiles_twice():
    def program(compile):
        model, x = compile(lambda x, strength: Reverse.apply(x.sin(), strength).cos()), leaf(3)
        return [torch.autograd.grad(model(x, turn / 7).sum(), x) for turn in range(1, 12)]

    assert len(of_kind(check_compiled(program), GraphCaptured)) == 2


def test_the_forward_may_have_side_effects():
    def program(compile):
        log, total = [], torch.zeros(())

        def forward(ctx, x):
            log.append(x.abs().max())
            total.add_(x.sum())
            return x * 2

        counted = make(forward, lambda ctx, grad: grad * 3)
        return differentiated(lambda x: counted.apply(x), [(3,), (3,)])(compile), log, total

    check_compiled(program)


# State is read when the backward runs


def reading_state(change, turns=1):
    def program(compile):
        layer, seen = torch.nn.Linear(1, 1), []
        layer.gain, layer.mask = 1.0, torch.ones(3)

        def forward(ctx, x, layer):
            ctx.layer = layer
            return x * layer.gain * layer.mask.sum()

        custom = make(forward, lambda ctx, grad: (grad * ctx.layer.gain * ctx.layer.mask, None))
        model = compile(lambda x: custom.apply(x.sin(), layer).sum())
        for _ in range(turns):
            loss = model(x := leaf(3))
            change(layer, custom)
            seen += torch.autograd.grad(loss, x)
        return seen

    return program


CHANGES = {
    "number": lambda layer, _: setattr(layer, "gain", layer.gain + 1),
    "tensor": lambda layer, _: setattr(layer, "mask", layer.mask * 2),
    "data": lambda layer, _: setattr(layer.mask, "data", layer.mask * 2),
    "code": lambda _, custom: setattr(custom, "backward", lambda ctx, grad: (grad * 7, None)),
}


@pytest.mark.parametrize("backend", ["eager", "aten"])
@pytest.mark.parametrize("what", CHANGES)
def test_a_change_after_the_forward_pass_runs_the_python(what, backend):
    program = reading_state(CHANGES[what], turns=1 if what == "code" else 3)
    check_compiled(program, backend, replays="has changed since the forward pass")


@pytest.mark.parametrize("backend", ["eager", "aten"])
def test_a_tensor_is_read_as_it_is_then(backend):
    check_compiled(reading_state(lambda layer, _: layer.mask.mul_(2), turns=2), backend)


def test_a_cached_function_is_first_called_in_the_backward_pass():
    def program(compile):
        gain = [1]
        scale = functools.cache(lambda n: n * gain[0])
        custom = make(lambda ctx, x: x * 2, lambda ctx, grad: grad * scale(3))
        loss = compile(lambda x: custom.apply(x).sum())(x := leaf(3))
        gain[0] = 5
        return torch.autograd.grad(loss, x)

    check_compiled(program, replays="has changed since the forward pass")


def test_a_saved_tensor_must_not_change():
    x = leaf(3) * 1
    loss = minidynamo.compile(lambda x: Round.apply(x, 1).sum(), fullgraph=True)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def holds_its_result(ctx, x):
    ctx.result = x.sin()
    return ctx.result.clone(), ctx.result


def holds_a_view(ctx, x):
    ctx.result = x.detach().t().t()
    return x.sin(), x.cos()


@pytest.mark.parametrize("backend", ["aten", "numpy"])
@pytest.mark.parametrize("forward", [holds_its_result, holds_a_view], ids=name_of)
def test_a_tensor_that_is_held_but_not_saved_may_change(forward, backend):
    custom = make(forward, lambda ctx, first, second: first * ctx.result)

    def model(x):
        first, second = custom.apply(x)
        return (first * (second.detach() + 1)).sum(), second

    def program(compile):
        x = leaf(3, 4)
        loss, second = compile(model)(x)
        second.detach().mul_(3)
        x.detach().mul_(2)
        return torch.autograd.grad(loss, x)

    check_compiled(program, backend)


def test_the_strides_of_a_saved_tensor_are_known():
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    custom = make(forward, lambda ctx, grad: grad * ctx.saved_tensors[0].stride(1))
    check_compiled(differentiated(lambda x: custom.apply(x.sin().t())))


def test_a_second_backward_finds_what_the_context_holds():
    def program(compile):
        loss = compile(lambda x: Square.apply(x + 1).sum())(x := leaf(3))
        return [torch.autograd.grad(loss, x) for _ in range(3)]

    check_compiled(program)


def write_inside(compile):
    return compile(lambda x: Reverse.apply(x * 2, 1).relu_())(leaf(3))


def write_to_a_view_of_it(compile):
    return compile(lambda x: Reverse.apply(x * 2, 1)[1:])(leaf(3)).relu_()


def write_to_an_argument_given_back(compile):
    return compile(lambda x: Clip.apply(x))(leaf(3) * 2).relu_()


def write_to_the_base(compile):
    view, base = compile(lambda x: (Reverse.apply(base := x * 2, 1), base))(leaf(3))
    return base.add_(1) * view


def write_to_the_argument(compile):
    view = compile(lambda x: Reverse.apply(x, 1))(base := leaf(3) * 2)
    return base.add_(1) * view


WRITES = [write_inside, write_to_a_view_of_it, write_to_an_argument_given_back]


@pytest.mark.parametrize("backend", ["aten", "numpy"])
@pytest.mark.parametrize(
    "program", [*WRITES, write_to_the_base, write_to_the_argument], ids=name_of
)
def test_a_view_from_a_function_must_not_be_written(program, backend):
    record = compare(program, raises=True, backend=backend)
    assert of_kind(record, GraphCaptured) and not of_kind(record, GraphNotLowered)


def test_compiled_code_keeps_no_state_alive():
    owner = torch.nn.Identity()
    owner.gain = 2

    def forward(ctx, x, owner):
        ctx.owner = owner
        return x + 1

    custom = make(forward, lambda ctx, grad: (grad * ctx.owner.gain, None))
    model = minidynamo.compile(lambda x, owner: custom.apply(x, owner), fullgraph=True)
    model(leaf(3), owner).sum().backward()
    owner = weakref.ref(owner)
    gc.collect()
    assert owner() is None


# Second order


def with_penalty(model, weight):
    def program(compile):
        x = leaf(3, 4)
        loss = compile(model)(x * 1).sum()
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        penalty = gradient.square().sum()
        (loss * weight + penalty if weight else penalty).backward()
        return gradient, x.grad

    return program


def keeps_its_input(ctx, x):
    ctx.x = x
    return x * x


Square = make(keeps_its_input, lambda ctx, grad: grad * 2 * ctx.x)
SECOND_ORDER = {
    "saved": lambda x: sum(Cube.apply(x.sin())[::3]).sin(),
    "nonlinear": lambda x: Clip.apply(x.sin()).exp() * 0.2,
    "attribute": lambda x: Square.apply(x).sin(),
}


@pytest.mark.parametrize("weight", [0, 1])
@pytest.mark.parametrize("backend", ["eager", "aten"])
@pytest.mark.parametrize("kind", SECOND_ORDER)
def test_double_backward(kind, backend, weight):
    assert of_kind(
        compare(with_penalty(SECOND_ORDER[kind], weight), backend=backend, fullgraph=True),
        GraphCaptured,
    )


def test_a_double_backward_reaches_what_only_the_python_uses():
    def program(compile):
        weight, x = leaf(3), leaf(3)
        doubled = weight * 2
        custom = make(
            keeps_its_input,
            lambda ctx, grad: grad * doubled * ctx.x if torch.is_grad_enabled() else grad,
        )
        loss = compile(lambda x: custom.apply(x * 2).sin().sum())(x)
        torch.autograd.grad(loss, x, create_graph=True)[0].square().sum().backward()
        return x.grad, weight.grad

    assert of_kind(compare(program, backend="aten", fullgraph=True), GraphCaptured)


def test_once_differentiable_raises_the_second_time():
    def program(compile):
        x = leaf(3, 4)
        loss = compile(lambda x: Linear.apply(x, x, x[:, 0]).sin())(x).sum()
        torch.autograd.grad(loss, x, create_graph=True)[0].sum().backward()

    compare(program, raises=True, backend="aten", fullgraph=True)


# What breaks the graph

LOG = []


@pytest.mark.parametrize(
    "backward, why",
    [
        (lambda ctx, grad: print("here") or grad, "print()"),
        (lambda ctx, grad: LOG.append(1) or grad, "changes a list"),
        (lambda ctx, grad: grad.mul_(2), "writes to a tensor"),
        (lambda ctx, grad: grad * torch.rand_like(grad), "random numbers"),
        (lambda ctx, grad: grad * grad.stride(0), "stride()"),
        (lambda ctx, grad: grad * (grad * 2).is_contiguous(), "is_contiguous()"),
        (lambda ctx, grad: grad if grad.sum() > 0 else -grad, "tensor"),
    ],
)
def test_a_backward_that_cannot_be_a_subgraph(backward, why):
    custom = make(lambda ctx, x: x * 2, backward)
    program = differentiated(lambda x: custom.apply(x.sin()).cos())
    check_breaks(program, "BACKWARD", "autograd.Function Custom", why)


@pytest.mark.parametrize(
    "backward", [lambda ctx, x: (x, x), lambda ctx, x: x[0], lambda ctx, x: 1 / 0, lambda ctx, x: 1]
)
def test_a_faulty_backward_raises_eagers_error(backward):
    custom = make(lambda ctx, x: x * 2, backward)
    check_breaks(differentiated(lambda x: custom.apply(x.sin())), "BACKWARD", raises=True)


def test_what_the_context_holds_is_changed_later():
    def forward(ctx, x, options):
        ctx.options = options
        return x * 2

    custom = make(forward, lambda ctx, grad: (grad * ctx.options["gain"], None))

    def model(x):
        options = {"gain": 1}
        result = custom.apply(x.sin(), options)
        options["gain"] = 5
        return result

    check_breaks(differentiated(model), "BACKWARD", "Custom.backward", "is changed")


def test_a_backward_that_would_miss_in_every_call():
    def program(compile):
        custom = make(lambda ctx, x: x * 2, lambda ctx, grad: grad * custom.gain)
        custom.gain = 1

        def model(x):
            custom.gain += 1
            return custom.apply(x.sin())

        return differentiated(model)(compile)

    check_breaks(program, "BACKWARD", "is changed by the function")


def test_a_function_just_before_a_break():
    program = differentiated(lambda x: (Clip.apply(x.sin()), minidynamo.graph_break())[0] * 2)
    check_breaks(program, "REQUESTED")


# Backends of the user's


def test_a_backend_that_runs_the_graph_gets_all_of_it():
    graphs = Graphs()
    compare(reading_state(CHANGES["number"]), backend=graphs)
    assert len(graphs) == 1 and hasattr(graphs[0], "custom_backward")


def with_make_fx(graph, inputs):
    return make_fx(graph)(*inputs)


def with_aot_autograd(graph, inputs):
    from functorch.compile import nop
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(fw_compiler=nop)(graph, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [with_make_fx, with_aot_autograd], ids=name_of)
def test_a_backend_that_records_the_graph_gets_a_break(backend):
    (event,) = of_kind(compare(reading_state(CHANGES["number"]), backend=backend), GraphBreak)
    assert "Custom" in event.reason and "the backend cannot take it" in event.reason


@pytest.mark.slow
def test_aot_autograd_takes_a_whole_graph():
    compare(differentiated(straight_through), backend=with_aot_autograd, fullgraph=True)


def test_the_views_show_each_subgraph():
    explanation = minidynamo.explain(straight_through, backend="aten")(leaf(3, 4))
    assert "def round_backward_1(gradient" in explanation.text("graph")
    diagram = explanation.diagram("graph").source
    assert "▸ round_backward" in diagram and "and 1 more like it" in diagram
