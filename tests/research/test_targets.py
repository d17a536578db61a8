"""Targets from outside the package."""

import runpy
import weakref
from pathlib import Path

import pytest
import torch
from harness import check

import minidynamo
from minidynamo import extend
from minidynamo.codegen.targets import TARGETS
from minidynamo.events.kernels import KernelGenerated, WrapperGenerated

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fourth_target.py"))
print_kernel, SPELLINGS = EXAMPLE["print_kernel"], EXAMPLE["SPELLINGS"]


@pytest.fixture(autouse=True)
def scratch():
    with extend.temporarily():
        yield


def register(**changes):
    fields = {"print_kernel": print_kernel, "spellings": SPELLINGS, "dtypes": EXAMPLE["DTYPES"]}
    extend.register_target("loops", **fields | changes)


def left_to_aten(record):
    wrappers = [each for each in record if isinstance(each, WrapperGenerated)]
    return [refusal.reason for each in wrappers for refusal in each.unfused]


def test_a_target_runs_what_it_spells_and_aten_the_rest():
    register()
    function = lambda np: ((np * 2).erf() + np.half().neg()).softmax(0)
    record = check(function, torch.randn(5, 3), backend="loops")
    assert {each.target for each in record if isinstance(each, KernelGenerated)} == {"loops"}
    assert set(left_to_aten(record)) == {
        "the primitive erf has no spelling in loops",
        "the target loops has no float16",
    }
    assert "loops" in minidynamo.list_backends()


def test_a_target_that_only_loads_and_stores_is_right():
    register(spellings={op: SPELLINGS[op] for op in ("load", "store")})
    verdicts = extend.conformance("loops", "softmax|pieces|positions|writes|gradients")
    assert verdicts.wrong == []
    assert str(verdicts["softmax"]) == "right  fell back; ATen ran div, _softmax"


def test_results_stay_resizable():
    register()
    x = torch.ones(3)
    for tensor in (x, minidynamo.compile(lambda x: x + 1, backend="loops")(x)):
        assert tensor.resize_(5000).shape == (5000,)


def test_flat_memory_keeps_its_tensor_alive():
    x = torch.arange(6.0).view(2, 3)[1]
    memory, alive = extend.flat(x), weakref.ref(x)
    del x
    assert alive() is not None and memory.tolist() == [3, 4, 5]
    assert extend.flat(torch.ones(0, 2)).size == 0


def test_a_target_may_load_its_kernels_itself_and_spell_with_functions():
    calls = []

    def load(source, kernel, signature):
        exec(source, namespace := {})
        return lambda *args: calls.append(namespace[signature.name](*args))

    register(load=load)
    compiled = minidynamo.compile(lambda x: x * 2 + 1, backend="loops")
    compiled(torch.ones(2))
    before = len(calls)
    assert compiled(torch.ones(2)).tolist() == [3, 3] and len(calls) == before + 1
    cast = extend.Statement("cast", torch.int8, (4,))
    assert extend.spell(cast, None, {"cast": lambda x, dtype: f"{x} as {dtype}"}) == "v4 as int8"


@pytest.mark.parametrize("name", ["numpy", "c", pytest.param("triton", marks=pytest.mark.slow)])
def test_our_targets_fit_through_the_public_door(name):
    if name == "triton":
        pytest.importorskip("triton")
    ours = TARGETS.find(name)
    extend.register_target("twin", *ours[:4], in_place=True)
    verdicts = extend.conformance("twin", "softmax|writes|symbolic")
    assert verdicts.wrong == [] and all(each.kernels for each in verdicts.values())


@pytest.mark.parametrize(
    "op, spelling, case",
    [
        ("maximum", "max({0}, {1})", "extremes of float32"),
        ("neg", "0 - {0}", "arithmetic of float32"),
        ("sum", "np.{dtype}(1)", "softmax"),
        ("exp", "np.exponential({0})", "softmax"),
    ],
)
def test_conformance_finds_a_wrong_spelling(monkeypatch, op, spelling, case):
    monkeypatch.setitem(SPELLINGS, op, spelling)
    register()
    assert extend.conformance("loops", f"{case}|pieces").wrong == [case]


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"print_kernel": "text"}, "must be a function"),
        ({"load": 3}, "must be a function"),
        ({"spellings": ["add"]}, "must be a dict"),
        ({"spellings": {"add": "{0} + {1}"}}, "'load' and 'store'"),
        ({"spellings": SPELLINGS | {"plus": ""}}, "no statement has the op 'plus'"),
        ({"spellings": SPELLINGS | {"add": None}}, "spelling of add"),
        ({"dtypes": [torch.complex64]}, "dtypes must be among"),
        ({"reserved": "flat"}, "lists of strings"),
        ({"devices": ("abacus",)}, "abacus"),
    ],
)
def test_a_malformed_target_is_refused(changes, words):
    with pytest.raises(minidynamo.ExtensionError, match=f"the target 'loops'.*{words}"):
        register(**changes)
    assert "loops" not in minidynamo.list_backends()


@pytest.mark.parametrize("name", ["numpy", "auto", "eager", 7])
def test_a_name_that_is_taken_is_refused(name):
    with pytest.raises(minidynamo.ExtensionError, match="no other backend has"):
        extend.register_target(name, print_kernel, SPELLINGS)


def with_exp(spelling):
    return lambda *args: print_kernel(*args).replace("np.exp(", spelling)


def whole_write(x):
    x.add_(1)
    return (x @ x).exp()


def partial_write(x):
    x[0] += 1
    return (x @ x).exp()


@pytest.mark.parametrize("function", [whole_write, partial_write])
@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"print_kernel": lambda *_: 1 / 0}, ZeroDivisionError),
        ({"print_kernel": lambda *_: None}, TypeError),
        ({"print_kernel": lambda *_: "def other(): pass"}, KeyError),
        ({"print_kernel": with_exp("((")}, SyntaxError),
        ({"print_kernel": with_exp("unknown(")}, NameError),
        ({"load": lambda *_: None}, TypeError),
        ({"check_available": lambda: 1 / 0}, ZeroDivisionError),
    ],
)
def test_a_failing_target_is_blamed_before_any_write(function, changes, cause):
    register(**changes)
    x = torch.zeros(3, 3)
    with minidynamo.config.patch(strict=False):
        with pytest.raises(minidynamo.ExtensionError, match="the target 'loops'") as raised:
            minidynamo.compile(function, backend="loops")(x)
    assert type(raised.value.__cause__) is cause and not x.any()


def test_a_kernel_that_raises_on_some_data_has_written_nothing():
    register(print_kernel=with_exp("__import__('math').exp("))
    compiled, x = minidynamo.compile(whole_write, backend="loops"), torch.full((3, 3), 99.0)
    compiled(torch.zeros(3, 3))
    with pytest.raises(minidynamo.ExtensionError, match="'loops' failed: OverflowError"):
        compiled(x)
    assert (x == 99).all()


def test_registering_again_replaces_what_was_compiled():
    function, x = lambda x: x.exp(), torch.zeros(2)
    for spelling, result in (("np.exp(", 1), ("np.sin(", 0)):
        register(print_kernel=with_exp(spelling))
        assert minidynamo.compile(function, backend="loops")(x)[0] == result


def test_the_views_show_its_kernels(tmp_path):
    register()
    story = minidynamo.explain(lambda x: (x * 2).sum(0), backend="loops")(torch.ones(2, 3))
    assert "for i0 in range" in story.text("kernels") and "fused_mul_sum_0" in str(story)
    assert "fused_mul_sum_0" in Path(story.save(tmp_path / "report.html")).read_text("utf-8")


@pytest.mark.slow
def test_the_example(capsys):
    EXAMPLE["main"]()
    output = capsys.readouterr().out
    assert "def fused_softmax_mul_0" in output and "cases: 0 wrong" in output
