"""What "auto" fuses, and what it leaves to ATen."""

import torch
import torch.nn.functional as F


def test_small_tensors_are_left_to_aten(checker):
    unfused = ["mul", "add", "tanh"]
    checker("auto")(lambda x: (x * 2 + 1).tanh(), torch.randn(100), kernels=0, unfused=unfused)


def test_a_long_chain_on_a_large_tensor_is_fused(checker):
    checker("auto")(lambda x: ((x * 2 + 1) * x - 3).tanh() * x, torch.randn(2**22), kernels=1)


def test_a_big_op_that_is_left_is_called_whole(checker):
    compiled = checker("auto")(
        lambda x: F.layer_norm(x, [512]), torch.randn(512, 512), kernels=0, unfused=None
    )
    assert compiled.unfused == ["aten.native_layer_norm.default"]
