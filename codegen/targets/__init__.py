"""The languages that a kernel can be printed in. To add one, add a module and an entry here."""

from collections.abc import Sequence
from typing import Protocol

from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.signature import Signature
from minidynamo.codegen.targets import c_target, numpy_target, triton_target


class Target(Protocol):
    """What the module of a target offers."""

    DEVICES: tuple[str, ...]

    def check_available(self) -> None:
        """Raise `BackendUnavailableError` if this machine lacks something."""

    def print_kernel(self, kernel: Kernel, signature: Signature) -> str:
        """The kernel in the target's language."""

    def print_definitions(self, kernels: Sequence[tuple[Kernel, Signature, str]]) -> str:
        """Python that imports what the printed kernels need, and defines a function for each."""


PRINTERS: dict[str, Target] = {"numpy": numpy_target, "c": c_target, "triton": triton_target}
