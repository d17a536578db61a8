"""The comparer notices each kind of difference, planted in a value that is otherwise the same."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from comparer import EXACT, Snapshot, assert_same


class Box:
    def __init__(self, item):
        self.item = item


@dataclasses.dataclass
class Record:
    item: object


def ones(*shape, **options):
    return torch.ones(shape or (2, 3), **options)


def both(value, relative=lambda value: value):
    return value, relative(value)


def with_gradient(gradient):
    leaf = ones(requires_grad=True)
    leaf.grad = gradient
    return leaf


def in_inference():
    with torch.inference_mode():
        return ones()


def raised(error, cause=None):
    try:
        raise error from cause
    except Exception as caught:
        return caught


def one_of_many(number):
    return torch.cat([ones(5000), torch.tensor([number])])


# For each difference: what the complaint says, then how to make one side and the other.
PLANTED = {
    "int for bool": ("type", lambda: 1, lambda: True),
    "list for tuple": ("type", lambda: [1], lambda: (1,)),
    "parameter": ("type", lambda: torch.nn.Parameter(ones(), False), ones),
    "dtype": ("dtype", lambda: ones(dtype=torch.float64), ones),
    "shape": ("shape", lambda: ones(1, 3), ones),
    "strides": ("strides", lambda: ones(3, 2).t(), ones),
    "expanded": ("strides", lambda: ones(1, 3).expand(2, 3), ones),
    "requires_grad": ("requires_grad", lambda: ones(requires_grad=True), ones),
    "history": ("is_leaf", lambda: with_gradient(None) * 1, lambda: with_gradient(None)),
    "lost gradient": ("grad type", lambda: with_gradient(None), lambda: with_gradient(ones())),
    "inference": ("is_inference", in_inference, ones),
    "sparse": ("layout", lambda: ones().to_sparse(), ones),
    "one tensor twice": ("identity", lambda: both(ones()), lambda: both(ones(), torch.detach)),
    "copy": ("memory", lambda: both(ones(), torch.clone), lambda: both(ones(), torch.detach)),
    "row": ("memory", lambda: both(ones(), lambda x: x[0]), lambda: both(ones(), lambda x: x[1])),
    "one element": ("1 of 5001", lambda: one_of_many(1.01), lambda: one_of_many(1.0)),
    "nan": ("nan for 1", lambda: one_of_many(torch.nan), lambda: one_of_many(1.0)),
    "no nan": ("inf for nan", lambda: one_of_many(torch.inf), lambda: one_of_many(torch.nan)),
    "large int": ("differ", lambda: torch.tensor(2**60 + 1), lambda: torch.tensor(2**60)),
    "imaginary": ("differ", lambda: torch.tensor(1 + 1j), lambda: torch.tensor(1 - 1j)),
    "c type": ("c_type", lambda: np.ones(2, "q"), lambda: np.ones(2, "l")),
    "scalar's c type": ("type", lambda: np.longlong(1), lambda: np.long(1)),
    "0-d array": ("type", lambda: np.array(1.0), lambda: np.float64(1)),
    "order": ("strides", lambda: np.ones((2, 3), order="F"), lambda: np.ones((2, 3))),
    "read-only": ("writeable", lambda: np.frombuffer(bytes(8)), lambda: np.zeros(1)),
    "large ints": ("differ", lambda: np.array([10**9 + 1]), lambda: np.array([10**9])),
    "array": ("memory", lambda: both(np.ones(2), np.copy), lambda: both(np.ones(2), np.ravel)),
    "tensor of an array": (
        "memory",
        lambda: both(np.ones(2), torch.tensor),
        lambda: both(np.ones(2), torch.from_numpy),
    ),
    "one list twice": ("identity", lambda: both([1]), lambda: both([1], list)),
    "key order": ("parts", lambda: {"a": 1, "b": 1}, lambda: {"b": 1, "a": 1}),
    "key type": ("type", lambda: {(1,): 0}, lambda: {(1.0,): 0}),
    "set order": ("0 for 8", lambda: set([0, 8]), lambda: set([8, 0])),
    "maxlen": ("maxlen", lambda: collections.deque([1], 2), lambda: collections.deque([1], 3)),
    "attribute": ("item strides", lambda: Box(ones(3, 2).t()), lambda: Box(ones())),
    "field": ("item type", lambda: Record(1), lambda: Record(1.0)),
    "float": ("differ", lambda: 1.001, lambda: 1.0),
    "message": ("message", lambda: KeyError("a"), lambda: KeyError("b")),
    "traceback": ("traceback", lambda: KeyError(), lambda: raised(KeyError())),
    "cause": ("cause", lambda: raised(KeyError(), OSError()), lambda: raised(KeyError())),
}


@pytest.mark.parametrize("complaint, make_one, make_other", PLANTED.values(), ids=PLANTED)
def test_a_planted_difference_is_noticed(complaint, make_one, make_other):
    assert_same(make_one(), make_one())
    assert_same(make_other(), make_other())
    with pytest.raises(AssertionError, match=complaint):
        assert_same({"deep": [make_one()]}, {"deep": [make_other()]})
    with pytest.raises(AssertionError):
        assert_same(make_other(), make_one())


@pytest.mark.parametrize("got, want", [(1 + 1e-6, 1.0), (-0.0, 0.0)])
def test_rounding_passes_unless_it_is_ruled_out(got, want):
    assert_same(torch.tensor(got), torch.tensor(want))
    with pytest.raises(AssertionError):
        assert_same(torch.tensor(got), torch.tensor(want), tolerances=EXACT)


def test_being_nearer_to_the_truth_passes_and_being_further_does_not():
    def truth():
        return torch.tensor([1.0], dtype=torch.float64)

    assert_same(torch.tensor([1.001]), torch.tensor([1.01]), truth=truth)
    with pytest.raises(AssertionError):
        assert_same(torch.tensor([1.1]), torch.tensor([1.01]), truth=truth)


def test_a_snapshot_keeps_what_was_there():
    tensor, array, items = ones(), np.ones(2), []
    items.append(items)
    for change in (tensor.zero_, lambda: array.fill(0), items.clear):
        before = Snapshot([tensor, array, items])
        assert_same(Snapshot([tensor, array, items]), before)
        change()
        with pytest.raises(AssertionError):
            assert_same(Snapshot([tensor, array, items]), before)
