"""Random NumPy programs, with views, writes and reductions, against plain NumPy."""

import functools
import random
import warnings

import numpy as np
import pytest
from arrays.comparison import compare

DTYPES = ["float64"] * 3 + ["float32"] * 2 + ["int64", "int32", "int8", "uint8", "bool"]
LAYOUTS = [
    "x",
    "x",
    "np.asfortranarray(x)",
    "x[::-1].copy()[::-1]",
    "np.repeat(x, 2, -1)[..., ::2]",
]
NUMBERS = ["2", "3", "0.5", "-1.25", "True", "np.float32(0.75)", "np.int16(3)", "300", "0"]
NUMBERS += ["rate", "count"]  # Arguments, which every other program takes as symbols.

# Comparisons and roundings take only `exact` operands, or a last digit would decide them.
SMOOTH = """
{a} + {b}; {a} - {b}; {a} * {b}; {a} + {n}; {n} - {a}; {a} * {n}; -{a}; abs({a}); {a} ** 2
{a} / (abs({b}) + 1.5); np.maximum({a}, {b}); np.minimum({a}, {n}); np.where({e} > 1, {a}, {b})
np.where({e}, {a}, {n}); np.clip({a}, 0, 2); {a}.clip({b}, None); {a}.copy(); np.square({a})
np.add({a}, {b}, dtype=np.float64); np.fmax({a}, {b}); np.roll({a}, {shift}, {axis})
np.diff({a}, axis={axis}); {a}.max({axis}); np.min({a}, axis={axis}, keepdims=True); {a}.max()
np.concatenate([{a}, {b}], {axis}); np.stack([{a}, {b}], {axis}); np.zeros_like({a})
"""
ROUGH = """
np.tanh({a} / 100); np.exp(-abs({a} * 1.0)); np.sqrt(abs({e} * 1.0)); np.log1p(abs({a} * 1.0))
{a}.sum({axis}); np.sum({a}); np.mean({a}, axis={axis}, keepdims=True); {a}.mean(); {e} ** 3
{e}.var({axis}); np.std({e}, ddof=1); np.linalg.norm({a}, axis={axis}); {a}.sum(axis=(0, -1))
np.hypot({a}, {b}); abs({e}) ** 0.5; np.cumsum({a}, {axis}); np.arctan2({e}, {f}); np.sin({e})
"""
SHARP = """
{e} > {f}; {e} == {n}; {e} <= {n}; {e} & {f}; ~{e}; {e} // 3; {e} % 3; {e} % -2.5; {e} >> 1
np.floor({e}); np.sign({e}); {e}.astype(np.{dtype}); {e}.any({axis}); np.all({e}); {e} / {f}
{e}.argmin({axis}); np.argmax({e}); np.logical_or({e}, {f}); np.isnan({e}); np.round({e})
np.count_nonzero({e}, axis={axis})
"""
VIEWS = """
{a}[1:]; {a}[:-1]; {a}[..., 1:]; {a}[..., :-1]; {a}[::-1]; {a}[..., ::2]; {a}.T; {a}[1]
{a}[..., None]; {a}[None]; {a}.reshape(-1); {a}[..., 0]; {a}[1:-1, 1:-1]; {a}.swapaxes(0, -1)
"""
WRITES = """
{e} += {f}; {e} *= {n}; {e} -= {f} * 2; {e}[...] = {f} + 1; {e}[1:] = {e}[:-1] * 2; {e}[0] = {n}
{e}[1:] += {e}[:-1]; {e}[..., :-1] -= {f}[..., 1:]; {e}[{f} > 1] = {n}; np.add({f}, {n}, out={e})
np.negative({f}, {e}); np.divide({e}, {f}, out={e}, where={f} != 0); np.clip({f}, 0, 2, out={e})
{e}[::-1] = {e} + {f}; {e}[::2] = {f}[::2] > 0; {e}[:] = {f}
"""
KINDS = {"smooth": SMOOTH, "rough": ROUGH, "sharp": SHARP, "view": VIEWS, "write": WRITES}
PARAMETERS = ["x", "y", "z", "rate", "count"]


def make_inputs(seed, shape):
    generator, choices, inputs = np.random.default_rng(seed), random.Random(seed), []
    for each in (shape, shape, shape[choices.randrange(len(shape)) :]):
        x = generator.integers(-12, 13, each) / 4
        dtype = np.dtype(choices.choice(DTYPES))
        x = (x if dtype.kind == "f" else (4 * x).astype(int)).astype(dtype)
        inputs.append(eval(choices.choice(LAYOUTS)))
    return [*inputs, choices.choice([0.25, -3.5]), choices.choice([2, 5, 200])]


def make_program(seed, shape):
    """Each line is tried on real arrays, and kept if NumPy takes it."""
    choices, lines = random.Random(seed), []
    scope = dict(zip(PARAMETERS, make_inputs(seed, shape), strict=True), np=np)
    names, exact = list("xyz"), list("xyz")
    while len(lines) < 12:
        (kind,) = choices.choices(list(KINDS), [5, 2, 2, 2, 3])
        template = choices.choice(KINDS[kind].strip().replace("\n", "; ").split("; "))
        picks = {key: choices.choice(names[-3:] * 2 + names) for key in "ab"}
        picks |= {key: choices.choice(exact[-3:] * 2 + exact) for key in "ef"}
        line = template.format(
            **picks,
            n=choices.choice(NUMBERS),
            axis=choices.choice([0, 1, -1]),
            shift=choices.randint(-2, 2),
            dtype=choices.choice(DTYPES),
        )
        name = f"v{len(lines)}"
        line = line if kind == "write" else f"{name} = {line}"
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="error"):
                exec(line, scope)
        except (ArithmeticError, IndexError, TypeError, ValueError, Warning):
            continue
        result = scope.get(name, np.zeros(2))
        if not 0 < np.size(result) <= 40 * np.prod(shape) or result.dtype == np.float16:
            continue
        lines.append(line)
        if kind != "write":
            names.append(name)
            used = [picks[key] for key in "ab" if f"{{{key}}}" in template]
            exact += [name] * (kind != "rough" and set(used) <= set(exact))
    results = ", ".join([*choices.sample(names, 2), *names[-2:]])
    return "\n    ".join([f"def program({', '.join(PARAMETERS)}):", *lines, f"return {results}"])


def check_program(seed, backend):
    shape = random.Random(seed).choice([(6, 6), (37, 3), (5, 4, 23), (41,), (3, 70), (270, 260)])
    source, scope = make_program(seed, shape), {"np": np}
    print(source)
    exec(source, scope)
    arguments = functools.partial(make_inputs, seed, shape)
    # A float64 may have been a float32 on the way.
    kernels, reruns = compare(
        scope["program"],
        arguments,
        backend,
        least_tolerance=1e-5,
        fullgraph=False,
        dynamic=bool(seed % 2),
    )
    return len(kernels) > len(reruns)


@pytest.mark.parametrize(
    "backend, seeds",
    [
        ("numpy", range(40)),
        pytest.param("numpy", range(40, 400), marks=pytest.mark.slow),
        pytest.param("c", range(400, 450), marks=pytest.mark.slow),
    ],
)
def test_random_programs(backend, seeds):
    ran_kernels = [check_program(seed, backend) for seed in seeds]
    assert sum(ran_kernels) > 0.8 * len(seeds)
