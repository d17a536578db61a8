"""Values as literals, for the Python that we write: guards, rewritten frames and listings."""

import enum
import keyword
import re
import types
from typing import Any

import numpy
import torch

from minidynamo._runtime import MISSING
from minidynamo.cpython.generated import identifier

STRING = r"""(?P<string>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_STEP = re.compile(rf"\._(?:modules|parameters|buffers)\['(?P<key>[^'\\]*)'\]|{STRING}")


def with_short_paths(text: str) -> str:
    """`self._modules['h']._modules['2']` is what a user knows as `self.h[2]`."""
    return _STEP.sub(lambda found: found["string"] or _step_to(found["key"]), text)


def _step_to(key: str) -> str:
    if key.isidentifier() and not keyword.iskeyword(key):
        return f".{key}"
    return f"[{key}]" if key.isdigit() else f"['{key}']"


def literal_of(value: Any, article: str = "that_") -> str:
    """A literal for `value`, or else a name for it. Never an address, and no code of the user's.

    An object that has no name goes by its class, after the `article`.
    """
    kind = type(value)
    if value is MISSING:
        return "MISSING"
    if kind is float and value - value != 0:
        return f"float('{value}')"
    if kind is int and value.bit_length() > 4000:
        return hex(value)  # Python refuses to print so many decimal digits.
    if kind in (int, float, bool, str, bytes, range, types.NoneType, types.EllipsisType):
        return repr(value)
    if kind in (torch.dtype, torch.layout, torch.memory_format):
        return repr(value)
    if kind is torch.device:
        return f"torch.device({str(value)!r})"
    if issubclass(kind, numpy.dtype):
        return f"numpy.dtype({str(value)!r})"
    if kind is tuple:
        items = ", ".join(literal_of(each, article) for each in value)
        return f"({items}{',' * (len(value) == 1)})"
    if kind is types.CodeType:
        return f"code_of_{identifier(value.co_name)}"
    if issubclass(kind, enum.Enum):
        return f"{identifier(kind.__name__)}.{identifier(str(value._name_))}"
    if issubclass(kind, type | types.ModuleType) or (
        callable(value) and kind.__module__ in ("builtins", "numpy")
    ):
        return identifier(getattr(value, "__name__", kind.__name__))
    return f"{article}{identifier(kind.__name__)}"
