"""What the GPU's cost model leaves to ATen. Here it is given the CPU's tensors to judge."""

import pytest
import torch
import torch.nn.functional as F

from minidynamo.codegen.targets import COST_MODELS

pytest.importorskip("triton")
pytestmark = pytest.mark.needs("codegen.triton")


@pytest.fixture
def auto(monkeypatch, checker):
    from minidynamo.codegen.triton import triton_cost

    groups_of = triton_cost.groups_of
    COST_MODELS.find("cpu")  # Or it would be loaded over ours.
    monkeypatch.setattr(triton_cost, "groups_of", lambda kernels, _: groups_of(kernels, "cpu"))
    monkeypatch.setitem(COST_MODELS, "cpu", COST_MODELS.find("cuda"))
    return checker("auto")


def test_a_lone_op_is_left_to_aten(auto):
    compiled = auto(torch.exp, torch.randn(8), kernels=0, unfused=["exp"])
    assert "launch" in compiled.wrappers[0].unfused[0].reason


def test_a_chain_is_fused_however_small(auto):
    auto(lambda x: (x * 2 + 1).tanh() * x, torch.randn(2), kernels=1)


def test_each_kernel_is_judged_alone(auto):
    def layers(x):
        return (((x * 2 + 1).tanh() * x) @ x).exp()

    auto(layers, torch.randn(4, 4), kernels=1, unfused=["mm", "exp"])


@pytest.mark.needs("nn")
@pytest.mark.parametrize(("rows", "is_fused"), [(16, False), (2**16, True)])
def test_more_launches_pay_once_they_spare_enough_memory(auto, rows, is_fused):
    logits, classes = torch.empty(rows, 1024), torch.zeros(rows, dtype=torch.int64)
    assert bool(auto.compile(F.cross_entropy, logits, classes).kernels) == is_fused


def test_it_leaves_the_kernels_of_the_cpu_alone(checker, monkeypatch):
    COST_MODELS.find("cpu")
    monkeypatch.setitem(COST_MODELS, "cpu", COST_MODELS.find("cuda")._replace(target="numpy"))
    checker("auto")(torch.exp, torch.randn(8), kernels=1)
