"""The languages that a kernel can be printed in.

To add one, add a module `<name>_target`, its spellings to `ops.py`, and its name to `TARGETS` in
`compiler.py`.
"""

import importlib
from collections.abc import Sequence
from typing import Protocol, cast

from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.signature import Signature


class Target(Protocol):
    """What the module of a target offers."""

    DEVICES: tuple[str, ...]

    def check_available(self) -> None:
        """Raise `BackendUnavailableError` if this machine lacks something."""

    def print_kernel(self, kernel: Kernel, signature: Signature) -> str:
        """The kernel in the target's language."""

    def print_definitions(self, kernels: Sequence[tuple[Kernel, Signature, str]]) -> str:
        """Python that imports what the printed kernels need, and defines a function for each."""


class _Printers(dict[str, Target]):
    def __missing__(self, name: str) -> Target:
        """A target that is not used is never imported."""
        return cast(
            Target,
            importlib.import_module(
                f"minidynamo.codegen.{'targets' if name == 'numpy' else name}.{name}_target"
            ),
        )


PRINTERS = _Printers()
