"""What NumPy does about a division by zero, an overflow and their kin: `numpy.errstate`."""

import warnings
from typing import Any

import numpy

KINDS = ("divide", "over", "under", "invalid")
MODES = ("ignore", "warn", "raise", "call", "print", "log")


def error_mode(kind: Any) -> str:
    return numpy.geterr()[kind]  # type: ignore[literal-required]


def set_error_mode(kind: str, mode: Any) -> None:
    numpy.seterr(**{kind: mode})


def arithmetic_may_raise() -> bool:
    """Whether a floating-point error would be an exception, or a warning that is made one."""
    if not {*numpy.geterr().values()} <= {"ignore", "warn"}:
        return True
    return any(
        action == "error" and issubclass(RuntimeWarning, category)
        for action, _, category, _, _ in warnings.filters
    )
