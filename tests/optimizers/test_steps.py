"""An optimizer's step, the clipping of gradients and `zero_grad` are one graph."""

import copy
import warnings

import numpy as np
import pytest
import torch
from harness import name_of, of_kind
from torch import nn, optim

import minidynamo
from minidynamo import events
from minidynamo.events.lowering import GraphNotLowered, RanEagerly


class Lion(optim.Optimizer):
    """As a user writes one: through `.data`, and with a count that is a Python int."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "beta": 0.9})

    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                if not state:
                    state.update(step=0, average=torch.zeros_like(p.data))
                state["step"] += 1
                state["average"].lerp_(p.grad.data, 1 - group["beta"])
                size = group["lr"] / (1 - group["beta"] ** state["step"])
                state["last"] = state.get("last", 0) * 0.5 + state["average"].tanh()
                p.data -= size * state["last"]


class Run:
    """A model with tied weights and an unused layer, in two groups."""

    def __init__(self, cls, compile=lambda function: function, width=8, **options):
        torch.manual_seed(0)
        is_flat = cls.__name__ != "Muon"
        self.model = nn.Sequential(*(nn.Linear(width, width, bias=is_flat) for _ in range(3)))
        self.model[2].weight = self.model[0].weight
        first, *rest = self.parameters = [*self.model.parameters(), nn.Parameter(torch.ones(2, 2))]
        groups = [{"params": [first], "lr": 0.02}, {"params": rest}]
        self.optimizer = cls(groups, **{"lr": 0.01} | options)
        self.update = compile(self.eager_update)
        self.batches = torch.Generator().manual_seed(1)

    def eager_update(self):
        norm = nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def backward(self):
        x = torch.randn(4, self.model[0].in_features, generator=self.batches)
        self.model(x).square().sum().backward()

    def steps(self, count, scheduler=None):
        norms = []
        for _ in range(count):
            self.backward()
            norms.append(self.update())
            if scheduler:
                scheduler.step()
        state = self.optimizer.state_dict()
        rates = [group["lr"] for group in state["param_groups"]]
        return norms, state["state"], rates, self.parameters, [p.grad for p in self.parameters]


def compiler(backend="numpy", **options):
    return minidynamo.compile(backend=backend, fullgraph=True, **options)


def compare(cls, backend="numpy", steps=7, **options):
    """Returns how many graphs it took. The learning rates change, but not at once."""
    sides = []
    with events.recording() as record:
        for compile in (compiler(backend), lambda function: function):
            run = Run(cls, compile, **copy.deepcopy(options))
            sides.append(run.steps(steps, optim.lr_scheduler.StepLR(run.optimizer, 3, 0.5)))
    torch.testing.assert_close(*sides, **{"rtol": 2e-2, "atol": 1e-3} if is_rough(cls) else {})
    assert not of_kind(record, GraphNotLowered | RanEagerly)
    assert minidynamo.stats().kernels or backend not in ("numpy", "c")
    return minidynamo.stats().graphs


def is_rough(cls):
    return cls.__name__ == "Muon"  # It computes in bfloat16.


NEED_NO_CLOSURE = [
    cls
    for cls in vars(optim).values()
    if isinstance(cls, type) and cls not in (optim.Optimizer, optim.LBFGS, optim.SparseAdam)
]


@pytest.mark.slow
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("cls", NEED_NO_CLOSURE, ids=name_of)
def test_every_optimizer(cls, foreach):
    graphs = compare(cls, **{} if is_rough(cls) else {"foreach": foreach})
    # One graph makes the state. RAdam changes its formula at its sixth step.
    assert graphs <= (3 if cls is optim.RAdam else 2)


@pytest.mark.every_python
@pytest.mark.slow
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    "cls, options",
    [
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "maximize": True}),
        (optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
        (optim.RMSprop, {"centered": True, "momentum": 0.5}),
        (optim.ASGD, {"t0": 2}),
    ],
)
def test_options(cls, options, foreach):
    assert compare(cls, foreach=foreach, **options) <= 3


@pytest.mark.parametrize("backend", ["eager", "auto", pytest.param("c", marks=pytest.mark.slow)])
def test_adamw(backend):
    assert compare(optim.AdamW, backend, steps=4) == 2


def test_plain_sgd_compiles_once():
    assert compare(optim.SGD, foreach=True) == 1


@pytest.mark.slow
@pytest.mark.parametrize("cls", [optim.SGD, optim.Adam], ids=name_of)
def test_a_learning_rate_in_a_tensor(cls):
    assert compare(cls, lr=torch.tensor(0.01)) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", [np.float64, np.float32])
def test_a_learning_rate_from_numpy(kind):
    sides = []
    for compile in (compiler(), lambda function: function):
        run = Run(optim.AdamW, compile)
        scheduler = optim.lr_scheduler.LambdaLR(run.optimizer, lambda at: kind(np.cos(at / 9)))
        sides.append(run.steps(6, scheduler))
    torch.testing.assert_close(*sides)
    assert minidynamo.stats().graphs == 2


@pytest.mark.slow
def test_one_that_a_user_wrote():
    assert compare(Lion) <= 3  # Its count is a constant until it has been seen to change.
    minidynamo.reset()
    Run(Lion, minidynamo.compile).steps(4)
    assert not minidynamo.stats().graph_breaks


@pytest.mark.slow
@pytest.mark.parametrize("cls", [optim.AdamW, optim.Adagrad, optim.SGD], ids=name_of)
def test_fused(cls):
    assert compare(cls, fused=True) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "c"])
@pytest.mark.parametrize(
    "options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str
)
def test_the_update_is_in_place_and_copies_no_parameter(backend, options):
    run = Run(optim.AdamW, compiler(backend), width=256, **options)
    run.steps(2)
    run.backward()
    addresses = [each.data_ptr() for each in run.parameters]
    with torch.profiler.profile(profile_memory=True) as profile:
        run.update()
    largest = max(each.cpu_memory_usage for each in profile.events())
    assert largest < run.parameters[0].nbytes / 10
    assert addresses == [each.data_ptr() for each in run.parameters]
    assert minidynamo.stats().graphs == 2


@pytest.mark.slow
def test_a_run_resumes_with_or_without_compiling():
    expected = Run(optim.AdamW).steps(6)[1:]
    for compilers in ([compiler(), lambda f: f], [lambda f: f, compiler()]):
        before, after = (Run(optim.AdamW, compile) for compile in compilers)
        before.steps(3)
        after.model.load_state_dict(before.model.state_dict())
        after.optimizer.load_state_dict(copy.deepcopy(before.optimizer.state_dict()))
        after.batches = before.batches
        torch.testing.assert_close(after.steps(3)[1:], expected)


def test_hooks_run_and_schedulers_warn_as_in_eager():
    def story(compile, steps_first):
        run, heard = Run(optim.SGD, compile), []
        run.optimizer.register_step_pre_hook(lambda *_: heard.append("before"))
        run.optimizer.register_step_post_hook(lambda *_: heard.append("after"))
        scheduler = optim.lr_scheduler.StepLR(run.optimizer, 1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if not steps_first:
                scheduler.step()
            run.steps(2, scheduler)
        return heard, [str(each.message) for each in caught]

    for steps_first in (True, False):
        heard, warned = story(compiler("eager"), steps_first)
        assert (heard, warned) == story(lambda function: function, steps_first)
        assert len(heard) == 4 and bool(warned) != steps_first


@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_values_and_keeping_the_gradients(foreach):
    def gradients(compile):
        run = Run(optim.SGD, foreach=foreach)

        def update():
            nn.utils.clip_grad_value_(run.parameters, 0.01, foreach=foreach)
            run.optimizer.step()
            run.optimizer.zero_grad(set_to_none=False)

        run.update = compile(update)
        return run.steps(2)[1:]

    torch.testing.assert_close(gradients(compiler()), gradients(lambda function: function))
    assert minidynamo.stats().graphs == 1


def test_a_step_that_fails_leaves_what_eager_leaves():
    def outcome(compile):
        run = Run(optim.Adam, compile)
        run.steps(2)
        run.optimizer.state[run.parameters[2]]["step"].fill_(-1)
        with pytest.raises(ZeroDivisionError):
            run.steps(1)
        return run.parameters, run.optimizer.state_dict()["state"], torch.is_grad_enabled()

    torch.testing.assert_close(outcome(compiler()), outcome(lambda function: function))


def test_markers_outside_torch_optim_still_break():
    def marked(x):
        torch._dynamo.graph_break()

    Run(optim.SGD, compiler("eager")).steps(1)
    with pytest.raises(minidynamo.GraphBreakError, match="graph_break"):
        compiler("eager")(marked)(torch.ones(1))


@pytest.mark.slow
def test_after_torch_compile_has_patched_the_optimizers():
    torch.compile(torch.sin, backend="eager")(torch.ones(2))
    assert hasattr(optim.Adam._init_group, "__wrapped__")
    assert compare(optim.Adam, steps=3, fused=True) == 2


def test_a_closure_runs_between_graphs():
    def fit(compile):
        weight = torch.ones(3, requires_grad=True)
        optimizer = optim.Adam([weight])

        def closure():
            optimizer.zero_grad()
            loss = (weight - 3).square().sum()
            loss.backward()
            return loss

        compile(lambda: optimizer.step(closure))()
        return weight

    torch.testing.assert_close(fit(minidynamo.compile), fit(lambda function: function))
    assert minidynamo.stats().graphs


def test_a_whole_step_is_two_graphs_and_one_break():
    def step(run, x):
        hidden = run.model(x).tanh()
        hidden.register_hook(torch.neg)
        loss = hidden.square().mean()
        loss.backward()
        run.eager_update()
        return loss.item()

    x, run = torch.randn(4, 8), Run(optim.AdamW)
    story = minidynamo.explain(step)(run, x)
    assert (story.graph_count, story.graph_break_count) == (2, 1)
    assert "backward() runs between graphs" in story.break_reasons[0].reason
    assert "addcdiv" in story.text("aten")
    assert "addcdiv" in story.diagram("graph", fold=False).source
    step(eager := Run(optim.AdamW), x)
    torch.testing.assert_close(run.parameters, eager.parameters)
