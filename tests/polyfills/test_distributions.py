"""`torch.distributions` is ordinary Python, and traces as one graph."""

import pytest
import torch
from harness import assert_same, check
from torch import distributions as D

import minidynamo

FAMILIES = {
    "Categorical": lambda x: D.Categorical(logits=x),
    "Normal": lambda x: D.Normal(x, 2.0),
    "Bernoulli": lambda x: D.Bernoulli(x.sigmoid()),
    "MultivariateNormal": lambda x: D.MultivariateNormal(x, torch.diag_embed(x.exp())),
    "Independent": lambda x: D.Independent(D.Normal(x, x.exp()), 1),
    "Laplace": lambda x: D.Laplace(x, 1.0),
    "Exponential": lambda x: D.Exponential(x.exp()),
}


@pytest.fixture(autouse=True)
def without_validation(monkeypatch):
    monkeypatch.setattr(D.Distribution, "_validate_args", False)


@pytest.mark.needs("autograd")
@pytest.mark.parametrize("backend", ["eager", pytest.param("auto", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_values_gradients_and_the_random_stream(family, backend):
    def function(x):
        p, q = FAMILIES[family](x), FAMILIES[family](x * 2)
        drawn = p.rsample((2,)) if p.has_rsample else p.sample((2,))
        return drawn, q.log_prob(drawn).sum() + p.entropy().sum() + D.kl_divergence(p, q).sum()

    def run(call):
        torch.manual_seed(0)
        x = torch.randn(3, 4, requires_grad=True)
        drawn, loss = call(x)
        return drawn, loss, torch.autograd.grad(loss, x), torch.rand(1)

    assert_same(run(minidynamo.compile(function, backend=backend, fullgraph=True)), run(function))
    assert minidynamo.stats().graphs == 1


@pytest.mark.needs("scalars")
@pytest.mark.parametrize(
    "covariance", [[[2.0, 1.0], [1.0, 2.0]], [[2.0, 1.0], [0.0, 2.0]], [[1.0, 2.0], [2.0, 1.0]]]
)
def test_a_covariance_is_validated_in_the_graph(covariance):
    def function(x, covariance):
        return D.MultivariateNormal(x, covariance, validate_args=True).log_prob(x + 1)

    check(function, torch.ones(2), torch.tensor(covariance), fullgraph=True, raises=True)


def test_a_distribution_and_its_lazy_properties_outlive_the_graph():
    def function(x):
        made = D.Categorical(logits=x)
        return made, made.probs, D.Categorical.probs

    made, probs, lazy = minidynamo.compile(function, fullgraph=True)(torch.randn(3))
    assert vars(made)["probs"] is probs and lazy.fget is D.Categorical.probs.fget


def test_new_takes_sizes_or_data():
    check(lambda x: (x.new(2, 3).zero_(), x.new(x.shape).fill_(1), x.new()), torch.ones(2).long())
    check(lambda x: x.new((2, 3)) + 1, torch.ones(2), breaks=1)
