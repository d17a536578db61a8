"""Random Python programs do the same compiled as in eager. `campaign.py` runs many more."""

import random

import pytest
from fuzz.campaign import shrink
from fuzz.comparison import compare
from fuzz.programs import write_program
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

programs = st.randoms(use_true_random=False).map(write_program)
seeded = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@settings(seeded, max_examples=100)
@given(programs)
def test_random_programs(source):
    assert compare(source) >= 1


def test_moving_a_key_to_where_it_is_changes_nothing():
    source = """
DYNAMIC = None

def function(x, y, n, m, a, b, d, s, o, p):
    KEPT.append(x + 1)
    for label in ORDERED:
        ORDERED.move_to_end('k')

def main(call):
    call(*arguments())
    call(*arguments())
"""
    assert compare(source) >= 1


@pytest.mark.slow
@settings(seeded, max_examples=500)
@given(programs)
def test_more_random_programs(source):
    assert compare(source) >= 1


@pytest.mark.parametrize(
    ("statement", "what"),
    [
        ("print(compiled)", "printed"),
        ("o.count = compiled", "arguments"),
        ("b[:] = [a if compiled else a[:]]", "arguments"),
        ("return x[:] if compiled else x.clone()", "result"),
        ("if compiled:\n        raise KeyError\n    raise KeyError", "result"),
    ],
)
def test_a_difference_is_noticed(statement, what):
    source = f"""
def function(x, y, n, m, a, b, d, s, o, p):
    KEPT.append(x + 1)
    compiled = torch.compiler.is_compiling()
    {statement}

def main(call):
    call(*arguments())
"""
    with pytest.raises(AssertionError, match=rf"^call\[0\]\['{what}'\]"):
        compare(source)


@pytest.mark.slow
def test_a_failure_is_shrunk():
    wrong = "print(torch.compiler.is_compiling())"
    source = write_program(random.Random(0)).replace("KEPT.append(x + 1)", wrong, 1)
    shrunk = shrink(source, ("AssertionError", "printed"))
    assert wrong in shrunk
    assert len(shrunk.splitlines()) <= 7
