"""Run the cases on a backend and in eager. Say which agree, and what really ran."""

import re
import textwrap
from typing import Any, NamedTuple

import torch

from minidynamo import events
from minidynamo.backends import find_backend
from minidynamo.codegen.conformance.cases import Case, cases
from minidynamo.compiled import wrap
from minidynamo.driver import Compiler
from minidynamo.events.kernels import KernelGenerated, WrapperGenerated
from minidynamo.plugins import NAMES
from minidynamo.settings import config
from minidynamo.tensors.operators import tensors_in

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 2e-5, torch.float64: 1e-11}


class Verdict(NamedTuple):
    error: str | None
    """How it differs from eager, or what it raised."""
    kernels: int | None
    """None for a backend that is no target, and so is handed the whole graph."""
    left_to_aten: dict[str, str]
    """The reason for each op."""

    def __str__(self) -> str:
        ran = {None: "the backend ran", 0: "fell back", 1: "1 kernel"}
        how = ran.get(self.kernels, f"{self.kernels} kernels")
        if self.left_to_aten:
            how += f"; ATen ran {textwrap.shorten(', '.join(self.left_to_aten), 50)}"
        return f"WRONG  {self.error}" if self.error else f"right  {how}"


class Verdicts(dict[str, Verdict]):
    @property
    def wrong(self) -> list[str]:
        return [name for name, each in self.items() if each.error]

    def __repr__(self) -> str:
        fell_back = sum(each.kernels == 0 and not each.error for each in self.values())
        total = f"{len(self)} cases: {len(self.wrong)} wrong, and {fell_back} fell back wholly"
        return "\n".join([*(f"{name:<27}{each}" for name, each in self.items()), total])


def conformance(backend: Any, only: str = "", *, device: str = "cpu") -> Verdicts:
    """Try a backend, or its name, on the cases whose names match the pattern `only`."""
    backend = find_backend(backend)
    chosen = {name: x for name, x in cases().items() if only == name or re.search(only, name)}
    if not chosen:
        raise ValueError(f"no case matches {only!r}; the cases are {', '.join(cases())}")
    return Verdicts({name: _judge(backend, case, device) for name, case in chosen.items()})


@torch.enable_grad()
def _judge(backend: Any, case: Case, device: str) -> Verdict:
    compiled = wrap(case.function, Compiler(lambda: backend, True, case.dynamic), conformance)
    expected, error = _outcome(case.function, case, device), None
    with events.recording() as record, config.patch(strict=True):
        try:
            pairs = zip(_outcome(compiled, case, device), expected, strict=True)
            for place, (got, want) in enumerate(pairs):
                _compare(f"tensor {place}", got, want, case.exact)
        except Exception as raised:
            error = f"{type(raised).__name__}: {' '.join(str(raised).split())}"
    kernels = sum(isinstance(each, KernelGenerated) for each in record)
    wrappers = [each for each in record if isinstance(each, WrapperGenerated)]
    left = {x.op.split(".")[1]: x.reason for each in wrappers for x in each.unfused}
    left.pop("copy_", None)  # That is how inputs are written.
    return Verdict(error, kernels if wrappers else None, left)


def _outcome(function: Any, case: Case, device: str) -> list[torch.Tensor]:
    """The results, then the inputs as they are afterwards, then their gradients."""
    inputs = [_copy(each, device) for each in case.inputs]
    results = tensors_in(function(*inputs))
    leaves = [each for each in inputs if each.requires_grad]
    return [*results, *inputs, *(torch.autograd.grad(results[0].sum(), leaves) if leaves else ())]


def _copy(x: torch.Tensor, device: str) -> torch.Tensor:
    memory = x.untyped_storage().clone().to(device=torch.device(device))
    copy = x.new_empty(0, device=device).set_(memory, x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


def _compare(what: str, got: torch.Tensor, want: torch.Tensor, exact: bool) -> None:
    limit = 0 if exact else TOLERANCES.get(want.dtype, 0)
    if want.dtype == got.dtype == torch.bool:  # A copy of a true byte may hold any other.
        got, want = got.view(torch.uint8) != 0, want.view(torch.uint8) != 0
    options: Any = {"rtol": limit, "atol": limit, "equal_nan": True, "check_stride": True}
    torch.testing.assert_close(got, want, **options, msg=lambda text: f"{what}: {text}")
    if exact and not torch.equal(got[want == 0].signbit(), want[want == 0].signbit()):
        raise AssertionError(f"{what}: a zero has the wrong sign")


NAMES["conformance"] = conformance
