"""The checks for the exercises of chapter 12."""

import warnings

import numpy as np
from course import expect

import minidynamo


def check_probe(answers):
    for expression, expected in {
        "x.T": ((3, 2), np.int16, "view"),
        "x.ravel()": ((6,), np.int16, "view"),
        "x.T.reshape(6)": ((6,), np.int16, "new"),
        "x[[0]]": ((1, 3), np.int16, "new"),
        "x[0, 0]": ((), np.int16, "scalar"),
        "x[0, 0, ...]": ((), np.int16, "view"),
        "np.log(x)": ((2, 3), np.float32, "new"),
    }.items():
        with warnings.catch_warnings(action="error"):
            found = answers.probe(eval(f"lambda x: {expression}", {"np": np}), (2, 3), np.int16)
        expect(tuple(found), expected, f"the answer for {expression}")


def check_may_write_in_place(answers):
    arrays = {"x": np.zeros((4, 4)), "y": np.zeros((4, 4))}
    for target, sources, expected in [
        ("x", "[y, y.T]", True),
        ("x[1:]", "[x[1:], y[1:]]", True),
        ("x[1:]", "[x[1:], x[:-1]]", False),
        ("x", "[x.T]", False),
        ("x", "[x[::-1]]", False),
        ("x[::2]", "[x[1::2]]", True),
    ]:
        verdict = answers.may_write_in_place(eval(target, arrays), eval(sources, arrays))
        expect(bool(verdict), expected, f"the verdict on {target} = f(*{sources})")


def check_nearest_distances(answers):
    points, centres = np.random.rand(6, 2), np.random.rand(3, 2)
    compiled = minidynamo.compile(answers.nearest_distances, backend="numpy", fullgraph=True)
    expected = [min(np.linalg.norm(point - centre) for centre in centres) for point in points]
    expect(compiled(points, centres), np.array(expected), "the result")
