"""The checks for the exercises of chapter 12."""

import random
import warnings

import numpy as np
from course import expect

import minidynamo


def check_probe(answers):
    shape, dtype = tuple(random.sample(range(2, 8), 2)), random.choice([np.int16, np.int32])
    for expression, kind in {
        "x.T": "view",
        "x.ravel()": "view",
        "x.T.reshape(-1)": "new",
        "x[[0]]": "new",
        "x[0, 0]": "scalar",
        "x[0, 0, ...]": "view",
        "np.log(x)": "new",
    }.items():
        function = eval(f"lambda x: {expression}", {"np": np})
        with warnings.catch_warnings(action="error"):
            found = answers.probe(function, shape, dtype)
        result = function(np.ones(shape, dtype))
        what = f"the answer for {expression}, where x is {dtype.__name__}{list(shape)},"
        expect(tuple(found), (result.shape, result.dtype, kind), what)


def random_slices():
    """Two slices of `z` with one step, and whether no turn reads what another turn writes."""
    step, span = random.choice([(1, 3), (2, 6), (3, 9)])
    written, read = random.choices(range(6), k=2)
    target, source = (f"z[{start}:{start + span}:{step}]" for start in (written, read))
    is_safe = written == read or read not in range(written - span + step, written + span, step)
    return target, f"[{source}]", is_safe


def check_may_write_in_place(answers):
    arrays = {"x": np.zeros((4, 4)), "y": np.zeros((4, 4)), "z": np.zeros(16)}
    for target, sources, expected in [
        ("x", "[y, y.T]", True),
        ("x[1:]", "[x[1:], y[1:]]", True),
        ("x[1:]", "[x[1:], x[:-1]]", False),
        ("x", "[x.T]", False),
        ("x", "[x[::-1]]", False),
        ("x[::2]", "[x[1::2]]", True),
        *(random_slices() for _ in range(30)),
    ]:
        verdict = answers.may_write_in_place(eval(target, arrays), eval(sources, arrays))
        expect(bool(verdict), expected, f"the verdict on {target} = f(*{sources})")


def check_nearest_distances(answers):
    width, *counts = random.sample(range(2, 9), 3)
    points, centres = (np.random.rand(count, width) for count in counts)
    compiled = minidynamo.compile(answers.nearest_distances, backend="numpy", fullgraph=True)
    expected = [min(np.linalg.norm(point - centre) for centre in centres) for point in points]
    expect(compiled(points, centres), np.array(expected), "the result")
