"""Symbolic numbers mean what Python's do, wherever their guards hold."""

import math
import operator
import random

import pytest
import torch

from minidynamo.tensors import ShapeEnv, expression_of, hint_of, specialize

BINARY = [operator.add, operator.sub, operator.mul] * 2
BINARY += [operator.floordiv, operator.mod, operator.truediv, max, min]
BINARY += [operator.lt, operator.ge, operator.eq, operator.ne]
UNARY = [operator.neg, abs, round, math.floor, math.ceil, math.trunc, bool, lambda x: x**2]


def evaluate(expr, values):
    result = expr.evaluate(values.__getitem__, lambda function, *operands: function(*operands))
    assert repr(eval(str(expr), {"math": math}, values)) == repr(result)
    return result


def random_values(rng):
    return {
        "a": rng.randint(2, 6),
        "b": rng.randint(2, 6),
        "n": rng.randint(-5, 5),
        "x": rng.choice([0.1, -0.7, 2.5, 3.0, 0.0, -0.0]),
    }


def random_program(seed, values):
    rng = random.Random(seed)
    pool = [*values.values(), values["a"], values["b"]]
    for _ in range(6):
        if rng.random() < 0.2:
            pool.append(rng.choice(UNARY)(rng.choice(pool)))
        else:
            operands = [rng.choice(pool[-4:]), rng.choice([*pool, 2, 3, -4, 1, 0.2])]
            pool.append(rng.choice(BINARY)(*rng.sample(operands, 2)))
    return pool


def test_random_arithmetic_is_pythons():
    compared = 0
    for seed in range(600):
        rng, env = random.Random(seed), ShapeEnv()
        hints = random_values(rng)
        symbols = {name: env.new_symbol(name, hint, name in "ab") for name, hint in hints.items()}
        try:
            results = random_program(seed, symbols)
        except ZeroDivisionError:
            with pytest.raises(ZeroDivisionError):
                random_program(seed, hints)
            continue
        assert len(set(env.guards)) == len(env.guards)
        assert all(evaluate(guard, hints) is True for guard in env.guards)
        for values in [hints, *(random_values(rng) for _ in range(6))]:
            if all(evaluate(guard, values) for guard in env.guards):
                actual = [evaluate(expression_of(each), values) for each in results]
                assert repr(actual) == repr(random_program(seed, values)), seed
                compared += 1
    assert compared > 1500


@pytest.fixture
def env():
    return ShapeEnv()


def test_questions_that_need_no_guard(env):
    a, b = env.new_symbol("a", 4, True), env.new_symbol("b", 6, True)
    assert a * (b + 1) == a + b * a
    assert (a * (b + 1) * 12) // (4 * a * b + 4 * a) == 3
    assert (8 * a + 3) % 4 == 3
    assert a * b > a and a != 1 and a // 2 >= 1 and a % 3 < 3 and a < 2**63 - 1
    assert not env.guards


@pytest.mark.parametrize("hint", [10, 10_000])
@pytest.mark.parametrize("limit", [2**60, 2**63 - 1])
def test_a_high_power_of_a_size_may_be_huge(env, hint, limit):
    a = env.new_symbol("a", hint, True)
    assert bool(a * a * a * a * a > limit) == (hint**5 > limit) and env.guards


def test_guards_are_readable_and_not_repeated(env):
    a = env.new_symbol("a", 12, True)
    assert a % 2 == 0 and a % 2 == 0 and a > 10 and a > 5 and not a >= 100
    assert list(map(str, env.guards)) == ["a % 2 == 0", "a > 10", "a < 100"]
    assert not env.fixed


def test_strided_layers_do_not_nest(env):
    size = env.new_symbol("a", 224, True)
    for _ in range(5):
        size = (size - 1) // 2 + 1
    assert str(expression_of(size)) == "(a + 31) // 32"


def test_fixing_replaces_the_symbol(env):
    a, b = env.new_symbol("a", 4, True), env.new_symbol("b", 4, True)
    area = a * b
    assert a == b and str(expression_of(area)) == "a * a"
    assert int(b) == 4 and area + 1 == 17 and type(area + 1) is int
    assert list(map(str, env.guards)) == ["a == b", "a == 4"]
    assert [(str(expr), op) for expr, op in env.fixed] == [("a", "Python code")]


@pytest.mark.parametrize("hint", [math.nan, 0.0, -0.0, math.inf, 1.5])
def test_fixed_float_is_told_from_every_other(env, hint):
    assert repr(specialize(env.new_symbol("x", hint, False))) == repr(hint)
    for other in (math.nan, 0.0, -0.0, math.inf, 1.5):
        passes = all(evaluate(guard, {"x": other}) for guard in env.guards)
        assert passes == (repr(other) == repr(hint))


def test_power_keeps_its_type(env):
    n, x = env.new_symbol("n", 3, False), env.new_symbol("x", -4.0, False)
    assert isinstance(2**n, torch.SymInt) and "n >= 0" in map(str, env.guards)
    assert x**0.5 == (-4.0) ** 0.5


def test_long_loop_stays_small(env):
    rate = env.new_symbol("rate", 1.0, False)
    expected = 1.0
    for _ in range(3000):
        rate, expected = rate * 0.999 + rate * 1e-4, expected * 0.999 + expected * 1e-4
    assert hint_of(rate) == expected
