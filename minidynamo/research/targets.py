"""Targets of the user's own: the door that ours use, with checks and blame around it."""

import contextlib
import ctypes
import re
import textwrap
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import fx

from minidynamo.api import reset
from minidynamo.backends import list_backends
from minidynamo.codegen import targets
from minidynamo.codegen.compiler import REFUSALS
from minidynamo.codegen.loops import Access, Buffer, Kernel, Statement
from minidynamo.codegen.ops import FOLDS, OPS, TYPES, type_name
from minidynamo.codegen.sizes import hint
from minidynamo.codegen.source import run_module
from minidynamo.codegen.targets import TARGETS, Signature
from minidynamo.errors import blaming
from minidynamo.plugins import NAMES
from minidynamo.research.loop_passes import OTHER_OPS

Function = Callable[..., Any]
_added: set[str] = set()


def register_target(
    name: str,
    print_kernel: Callable[[Kernel, Signature], str],
    spellings: Mapping[str, Any] | str,
    print_definitions: Function = lambda printed: printed[0][-1],
    reserved: Collection[str] = (),
    *,
    devices: tuple[str, ...] = ("cpu",),
    dtypes: Collection[torch.dtype] = tuple(TYPES),
    in_place: bool = False,
    load: Function | None = None,
    check_available: Function = lambda: None,
) -> None:
    """Add the backend `name`, whose kernels `print_kernel` prints. See docs/extending.md."""
    blamed = blaming("the target", name)
    with blaming("the target", name):
        if not isinstance(name, str) or (name in list_backends() and name not in _added):
            raise ValueError("its name must be a string that no other backend has")
        if not all(map(callable, (print_kernel, print_definitions, check_available, load or id))):
            raise TypeError("what prints, loads or checks must be a function")
        if not set(dtypes) <= set(TYPES):
            raise ValueError(f"its dtypes must be among {', '.join(map(str, TYPES))}")
        if isinstance(reserved, str) or isinstance(devices, str):
            raise TypeError("its reserved names and its devices must be lists of strings")
        words = {*reserved, *_words_in(spellings)}
        devices = tuple(torch.device(each).type for each in devices)

    def printed(kernel: Kernel, signature: Signature) -> str:
        if not isinstance(source := print_kernel(kernel, signature), str):
            raise TypeError(f"print_kernel must return a string, not {type(source).__name__}")
        return source

    def define(source: str, kernel: Kernel, signature: Signature) -> Function:
        return run_module(print_definitions([(kernel, signature, source)]), {})[signature.name]

    def loaded(source: str, kernel: Kernel, signature: Signature) -> Function:
        function = (load or define)(source, kernel, signature)
        _rehearse(function, signature)
        return blamed(function)

    if name in TARGETS:  # A cell of a notebook has been edited, and is run again.
        reset()
    _added.add(name)
    fields = blamed(printed), spellings, _as_comments, words, devices, dtypes, in_place
    targets.register_target(name, *fields, blamed(loaded), blamed(check_available))


def _words_in(spellings: Any) -> list[str]:
    """Check the spellings, and return the names that they use."""
    if spellings in ("numpy", "c", "triton"):
        return []
    if not isinstance(spellings, Mapping) or not {"load", "store"} <= set(spellings):
        raise TypeError("its spellings must be a dict with entries for 'load' and 'store'")
    if unknown := set(spellings) - {*OPS, *FOLDS, *OTHER_OPS}:
        raise ValueError(f"no statement has the op {unknown.pop()!r}")
    if odd := [op for op, each in spellings.items() if not (callable(each) or type(each) is str)]:
        raise TypeError(f"the spelling of {odd[0]} must be a string or a function")
    texts = (re.sub(r"{.*?}", "", each) for each in spellings.values() if not callable(each))
    return re.findall(r"[A-Za-z_]\w*", " ".join(texts))


def _as_comments(printed: list[tuple[Kernel, Signature, str]]) -> str:
    sources = "\n".join(f"{source.rstrip()}\n" for _, _, source in printed)
    return textwrap.indent(f"The target has loaded these itself.\n\n{sources}", "# ", bool)


def _rehearse(function: Function, signature: Signature) -> None:
    """Most mistakes show only when a kernel runs. Let that be before any input is written."""

    def ones(buffer: Buffer) -> torch.Tensor:
        layout = [*map(hint, buffer.shape)], [*map(hint, buffer.strides)]
        return torch.empty_strided(*layout, dtype=buffer.dtype, device=buffer.device).fill_(1)

    with contextlib.suppress(ArithmeticError, ValueError), np.errstate(all="ignore"):  # Our data.
        function(*map(ones, signature.buffers), *map(hint, signature.numbers))


def spell(statement: Statement, signature: Signature, spellings: Mapping[str, Any]) -> str:
    """The statement's spelling, filled in. An operand is `v` and the number of its statement."""
    fields: dict[str, Any] = {"dtype": type_name(statement.dtype)}
    match statement.op, statement.detail:
        case _, Access(buffer, index):
            fields |= {"buffer": buffer.name, "index": index.spell(signature.spell)}
        case "position", index:
            fields["index"] = index.spell(signature.spell)
        case "argument", number:
            fields["value"] = signature.spell(number)
        case "constant", number:
            fields["value"] = number
        case op, _ if op in FOLDS:
            fields["value"] = FOLDS[op].identity(statement.dtype)
    spelling = spellings[statement.op]
    fill = spelling if callable(spelling) else spelling.format
    return fill(*(f"v{operand}" for operand in statement.operands), **fields)


def flat(tensor: torch.Tensor) -> np.ndarray:
    """A CPU tensor's memory from its first element on. `numpy()` would make it unresizable."""
    size = tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * tensor.itemsize
    memory: Any = (ctypes.c_char * (size if tensor.numel() else 0)).from_address(tensor.data_ptr())
    memory.owner = tensor  # The array must keep it alive.
    return np.frombuffer(memory, TYPES[tensor.dtype].numpy.removeprefix("np."))


def _unspelled(kernels: list[Kernel], languages: dict[str, str]) -> dict[fx.Node, str]:
    return {
        statement.origin: reason
        for kernel in kernels
        for statement in kernel.body
        if statement.origin and (reason := _lack(languages[kernel.device.type], statement))
    }


def _lack(language: str, statement: Statement) -> str | None:
    target, op = TARGETS[language], statement.op
    if target.dtypes is not None and statement.dtype not in target.dtypes:
        return f"the target {language} has no {type_name(statement.dtype)}"
    if isinstance(target.spellings, str):
        is_spelled = op not in OPS or getattr(OPS[op], target.spellings)
    else:
        is_spelled = op in target.spellings
    return None if is_spelled else f"the primitive {op} has no spelling in {language}"


REFUSALS["spellings"] = _unspelled
NAMES.update(register_target=register_target, spell=spell, flat=flat)
