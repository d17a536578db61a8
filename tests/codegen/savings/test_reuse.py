"""Results overwrite the inputs that they update, and temporaries that are no longer needed."""

import pytest
import torch
import torch.nn.functional as F


def allocates(compiled):
    return "= allocate(" in compiled.source or "empty_strided(" in compiled.source


def adam(weight, grad, mean, square):
    mean.lerp_(grad, 0.1)
    square.mul_(0.999).addcmul_(grad, grad, value=0.001)
    weight.addcdiv_(mean, square.sqrt() + 1e-8, value=-0.01)


@pytest.mark.needs("codegen.formulas")
def test_an_optimizer_step_is_one_kernel_that_allocates_nothing(check):
    tensors = [torch.rand(33, 7) for _ in range(4)]
    compiled = check(adam, *tensors, kernels=1)
    assert not allocates(compiled) and "copy_" not in compiled.source


def test_a_kernel_overwrites_the_temporary_that_it_reads_last(check):
    def layer(x, weight, bias):
        return torch.nn.functional.linear(x, weight, bias).tanh() * 2

    tensors = check.copies([torch.randn(2, 3, 8), torch.randn(5, 8), torch.randn(5)])
    compiled = check(layer, *tensors, kernels=1, unfused=["addmm"])
    assert not allocates(compiled)
    assert compiled(*tensors)._base is None


def test_ops_that_are_left_reuse_temporaries_and_write_to_inputs(checker):
    def function(x, total):
        total.mul_(3).add_(x, alpha=2)
        return ((x @ x).view(-1) * 2 + 1).relu(), F.pad(x, (1, 1)).view(6, 4) * 2

    compiled = checker("auto")(
        function, torch.randn(4, 4), torch.randn(4, 4), kernels=0, unfused=None
    )
    assert "= Tensor.mul_(arg1" in compiled.source and compiled.source.count("out=") == 3
    assert compiled.source.count(".add_(") == 1 and "relu_(" in compiled.source
    assert ".copy_(" not in compiled.source
