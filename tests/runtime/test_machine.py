"""The guard machine alone, and what it assumes about CPython and about torch's DLPack export."""

import itertools
import os
import warnings
from pathlib import Path

import pytest
import torch

from minidynamo import _runtime
from minidynamo.guards.checks import Equal, Guard, TensorMatch
from minidynamo.guards.program import GuardProgram
from minidynamo.guards.sources import Argument, Item, Known

X = Argument(0, "x")
CAPSULE = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)


def checker(check):
    entry = GuardProgram([Guard(check, None, False)]).entry(None, lambda: True)
    return lambda value: entry.run(None, (value,)) is True


def matcher(tensor):
    passes = checker(TensorMatch(X, tensor, tuple(tensor.shape), tensor.stride()))
    assert passes(tensor) and passes(tensor)  # The first match learns DLPack's codes.
    return passes


@pytest.fixture(params=["dlpack", "attributes"])
def way_of_reading(request):
    _runtime.set_tensor_type(torch._C.TensorBase, CAPSULE if request.param == "dlpack" else None)
    with warnings.catch_warnings(action="ignore"):
        yield
    _runtime.set_tensor_type(torch._C.TensorBase, CAPSULE)


@pytest.mark.skipif(torch.__version__ < (2, 11), reason="this torch may not export it")
def test_torch_exports_the_dlpack_functions_that_make_guards_fast():
    assert _runtime.set_tensor_type(torch._C.TensorBase, CAPSULE)


def test_a_tensor_matches_itself_and_no_other_kind(way_of_reading):
    names = "bool uint8 int8 int16 uint16 int32 int64 half bfloat16 float double cfloat cdouble"
    names += " chalf float8_e4m3fn float8_e4m3fnuz float8_e5m2 bits8 uint4"
    base = torch.ones(8)
    tensors = [torch.empty(2, dtype=getattr(torch, name)) for name in names.split()]
    tensors += [base[0], base[:0], base[:1], base[::8], base[:4:2], base[0].expand(2)]
    tensors += [base[None], base[:, None], base.as_strided((1, 8), (1, 1))]
    tensors += [torch.ones(2, requires_grad=True)]
    for tensor in tensors:
        passes = matcher(tensor)
        assert [(each.dtype, each.shape, each.stride()) for each in filter(passes, tensors)] == [
            (tensor.dtype, tensor.shape, tensor.stride())
        ]


def test_a_tensor_that_only_looks_alike_does_not_match(way_of_reading):
    real, complex = torch.ones(2, 2), torch.ones(2, 2, dtype=torch.cfloat)
    others = [real._neg_view(), torch._efficientzerotensor(2, 2), real.to("meta"), None, 1]
    others += [real.to_sparse(), real.to_sparse_csr(), torch.nested.nested_tensor([*real])]
    assert not any(map(matcher(real), others))
    assert not matcher(complex)(complex.conj())


def test_a_key_is_found_wherever_it_moves_in_a_dict():
    passes = checker(Equal(Item(X, Known("b")), 2))
    for keys in (*itertools.permutations("abc"), "b", "ac", "", "defghijklmnb"):
        table = {key: ord(key) - ord("`") for key in keys}
        assert passes(table) == ("b" in keys)
        table.pop("b", None)
        assert not passes(table)
        assert not passes(table | {"b": 3})


@pytest.mark.parametrize(
    "instruction",
    [
        ("jump", (), None),
        ("type", (1,), None),
        ("type", (-1,), None),
        ("type", (0, 0), None),
        ("same", (), None),
        ("field", (0,), 7),
        ("has_length", (0,), -1),
        ("tensor", (0,), (1, 2, 3, (1,), ())),
    ],
)
def test_a_bad_program_is_refused(instruction):
    with pytest.raises((ValueError, OverflowError, IndexError)):
        _runtime.Entry(None, (("argument", (), 0), instruction), (), None)


@pytest.mark.skipif("ASAN_OPTIONS" not in os.environ, reason="for tests/sanitize")
def test_the_sanitizers_run_on_their_own_build():
    assert b"__asan_report" in Path(_runtime.__file__).read_bytes()
