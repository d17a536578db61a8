"""What is claimed of each listed NumPy function holds on other data than the probe's."""

import itertools
import warnings

import numpy as np
import pytest

import minidynamo
from minidynamo.arrays.fake_array import FakeArray
from minidynamo.arrays.functions import LISTED

SIGNATURES = [
    *("A", "V", "I", "V[0]", "A, B", "V, W", "I, J", "A, V", "A, J", "A, 1", "A, 2", "V, 0.5"),
    *("A, 0, 1", "A, (9,)", "A, (3, 3)", "[A, B]", "A, J, 0", "V, W, W", "A > B, A, B", "3"),
    *("A, J, V", "A, J[None], 1", "A, J[None], 7.0, 1", "A, 'f4'", "'ij,j', A, V", "3, 2"),
    *(
        "[A > B], [A], 0.0",
        "J, [V, W, V]",
        "V, np.arange(3)",
        "np.eye(3) + A * A.T * 0",
        "A[:1, :1]",
    ),
    *("np.add, A", "np.add, A, B", "np.add, A, J", "np.add, A, J, 1.0", "A, B, A", "V[0], W[0]"),
    "(3, 3)",
]
FILLS = [
    lambda *shape: np.random.random(shape) + 0.1,
    lambda *shape: np.zeros(shape),
    lambda *shape: np.random.choice([np.nan, -np.inf, -1.0, 1.0], shape),
]


def inputs(fill):
    np.random.seed(0)
    indices = (np.random.randint(0, 3, 3) for _ in range(2))
    return fill(3, 3), fill(3, 3), fill(3), fill(3), *indices


def metadata(value):
    if isinstance(value, tuple | list):
        return [metadata(each) for each in value]
    if isinstance(value, FakeArray | np.ndarray | np.generic):
        cls = value.cls if isinstance(value, FakeArray) else type(value)
        return cls, value.dtype, value.shape, value.strides
    return value


def check_claims(program):
    """Returns whether the program is one call in a graph."""
    explanation = minidynamo.explain(program, backend="eager")(*inputs(FILLS[0]))
    if explanation.graph_break_count or not explanation.graphs:
        return False
    nodes = list(explanation.graphs[0].graph.nodes)
    calls = [node for node in nodes if node.op.startswith("call")]
    call = next(node for node in reversed(calls) if not node.name.startswith("getitem"))
    storages = {
        n.name.lower(): n.meta["example_value"].storage for n in nodes if n.op == "placeholder"
    }
    for fill in FILLS:
        given = inputs(fill)
        before = [each.copy() for each in given]
        try:
            result = program(*given)
        except Exception:
            assert call.meta["may_raise"]
            continue
        assert metadata(result) == metadata(call.meta["example_value"])
        for name, old, new in zip("abvwij", before, given, strict=True):
            if not np.array_equal(old, new, equal_nan=True):
                assert storages[name] in call.meta["written"]
    return True


NUMPYS = [
    each
    for each in LISTED.values()
    if not each.is_question and each.function.__name__ not in ("numpy", "from_numpy", "isnat")
]


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_shapes_failures_and_writes(part):
    untried = []
    for listed in NUMPYS[part::4]:
        programs = (
            eval(f"lambda A, B, V, W, I, J: f({each})", {"f": listed.function, "np": np})
            for each in SIGNATURES
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tried = filter(check_claims, filter(runs, programs))
            if not list(itertools.islice(tried, 2)):
                untried.append(listed.function.__qualname__)
    # A scalar has few of the methods that it inherits.
    assert [name for name in untried if not name.startswith("generic.")] == []


def runs(program):
    try:
        program(*inputs(FILLS[0]))
    except Exception:
        return False
    return True
