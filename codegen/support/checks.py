"""The errors that ATen would raise from inside an op. Kernels cannot, so these run before them."""

import torch


def check_divisor(divisor: torch.Tensor | int) -> None:
    if not (divisor.all() if isinstance(divisor, torch.Tensor) else divisor):
        raise RuntimeError("ZeroDivisionError")


def check_classes(target: torch.Tensor, classes: int, ignored: int) -> None:
    if target.device.type != "cpu":  # As in ATen, the GPU asserts instead of making us wait.
        torch._assert_async((((target >= 0) & (target < classes)) | (target == ignored)).all())
        return
    least, greatest = map(int, torch.aminmax(target))
    if least < 0 or greatest >= classes:
        wrong = target[((target < 0) | (target >= classes)) & (target != ignored)]
        if len(wrong):
            raise IndexError(f"Target {int(wrong[0])} is out of bounds.")
