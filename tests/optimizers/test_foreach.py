"""Each `_foreach_` op becomes a loop over its tensors."""

import pytest
import torch
from harness import check, of_kind

from minidynamo.events.lowering import GraphLowered

UNARY = "abs ceil cos erf exp expm1 floor frac lgamma log log1p neg reciprocal round sigmoid sqrt"
BINARY = "add sub mul div maximum minimum clamp_min clamp_max pow"
CALLS = [(name, lambda a, b: (a,)) for name in UNARY.split()]
CALLS += [(name, lambda a, b: (a, 2)) for name in BINARY.split()]
CALLS += [(name, lambda a, b: (a, [0.5, 3])) for name in BINARY.split()]
CALLS += [(name, lambda a, b: (a, b)) for name in BINARY.split()]
CALLS += [(name, lambda a, b: (a, b, b, [0.5, 2])) for name in ("addcmul", "addcdiv")]
CALLS += [("lerp", lambda a, b: (a, b, 0.3)), ("lerp", lambda a, b: (a, b, b))]
OTHERS = [
    ("norm", lambda a, b: (a, 1)),
    ("max", lambda a, b: (a,)),
    ("pow", lambda a, b: (2, a)),
    ("mul", lambda a, b: (a, b[0].sum())),
    ("zero_", lambda a, b: (a,)),
    ("copy_", lambda a, b: (a, b)),
]


def lists():
    return [[torch.rand(3) + 1, torch.rand(2, 2).double() + 1] for _ in range(2)]


@pytest.mark.parametrize("calls", [CALLS, [(f"{n}_", f) for n, f in CALLS], OTHERS])
def test_they_match_eager(calls):
    def run_all(a, b):
        results = []
        for name, arguments in calls:
            copies = [each.clone() for each in a]
            result = getattr(torch, f"_foreach_{name}")(*arguments(copies, b))
            results.append(copies if name.endswith("_") else result)
        return results

    record = check(run_all, *lists(), backend="aten", calls=1)
    (lowered,) = of_kind(record, GraphLowered)
    assert "_foreach" not in lowered.graph_module.code


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch._foreach_add(a, b[:1]),
        lambda a, b: torch._foreach_mul(a[:1], b[0]),
        lambda a, b: torch._foreach_copy_(a, 2),
    ],
)
def test_what_eager_refuses_raises(function):
    check(function, *lists(), graphs=0, breaks=1, raises=True)
