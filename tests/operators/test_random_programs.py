"""A slice of the campaign of random tensor programs, and tests of the fuzzer itself."""

from collections import Counter

import pytest
import torch
from operators import campaign
from operators.programs import DEVICE, Input, Program, draw_program
from operators.statements import TEMPLATES, Statement

import minidynamo

ON_THE_CPU = [
    ("numpy", range(25)),
    ("auto", range(25, 45)),
    pytest.param("numpy", range(45, 250), marks=pytest.mark.slow),
    pytest.param("auto", range(250, 450), marks=pytest.mark.slow),
    pytest.param("c", range(450, 500), marks=pytest.mark.slow),
]


@pytest.mark.parametrize("backend, seeds", ON_THE_CPU if DEVICE == "cpu" else [("auto", range(50))])
def test_random_programs(backend, seeds):
    seen = Counter(word for seed in seeds for word in campaign.try_seed(seed, backend).split())
    assert seen["passed"] == len(seeds)
    assert seen["whole"] >= 0.8 * len(seeds)
    assert seen["kernels"] >= 0.3 * len(seeds) and seen["backward"] >= 0.25 * len(seeds)


@pytest.mark.slow
def test_every_template_is_drawn():
    drawn = {each.template for seed in range(1000) for each in draw_program(seed).statements}
    assert drawn == {template for templates in TEMPLATES.values() for template in templates}


def chain(first_input, *templates):
    statements = tuple(
        Statement(f"x{place + 1}", template, {"x": f"x{place}", "d": 1})
        for place, template in enumerate(templates)
    )
    return Program((first_input,), statements, (statements[-1].name,))


def test_rounding_may_not_decide_a_step_or_an_index():
    ties, distinct = Input((4, 50)), Input((4, 50), filling="distinct")
    assert chain(ties, "{x}.floor()", "{x}.argmax({d})").is_fair()
    assert chain(distinct, "{x}.tanh()", "{x}.argmax({d})").is_fair()
    assert not chain(ties, "{x}.tanh()", "{x}.argmax({d})").is_fair()
    assert not chain(distinct, "{x}.tanh()", "{x}.floor()").is_fair()


def with_a_fault(monkeypatch, method, faulty):
    """Whatever backend is asked for, use one that gets `method` wrong."""
    compile = minidynamo.compile

    def backend(graph, example_inputs):
        for node in graph.graph.find_nodes(op="call_method", target=method):
            node.op, node.target = "call_function", faulty
        graph.recompile()
        return graph.forward

    monkeypatch.setattr(
        minidynamo, "compile", lambda function, **_: compile(function, backend=backend)
    )


def first_of_ties(x, dim):
    return x.max(dim)[0]


def sum_of_bytes(x, dim):
    return x.view(torch.uint8).sum(dim)


def write_past_the_end(x):
    x.as_strided((x.numel() + 1,), (1,)).zero_()
    return x


def spread_by_squares(x, dim):
    return ((x * x).mean(dim) - x.mean(dim) ** 2).abs().sqrt()


@pytest.mark.parametrize(
    "first_input, template, method, faulty, where",
    [
        (Input((4, 50), gradient="leaf"), "{x}.amax({d})", "amax", first_of_ties, "gradients"),
        (Input((4, 50), "bool"), "{x}.sum({d})", "sum", sum_of_bytes, "results"),
        (Input((4, 50)), "{x}.zero_()", "zero_", write_past_the_end, "inputs"),
        (
            Input((40, 50), filling="constant rows"),
            "{x}.std({d})",
            "std",
            spread_by_squares,
            "results",
        ),
    ],
)
def test_a_planted_fault_is_noticed(monkeypatch, first_input, template, method, faulty, where):
    program = chain(first_input, template)
    assert campaign.failure_of(program, "aten")[0] is None
    with_a_fault(monkeypatch, method, faulty)
    assert where in campaign.failure_of(program, "aten")[0]


def test_a_failure_is_shrunk():
    def fails(program):
        return ".amax(" in program.source

    programs = (draw_program(seed) for seed in range(200))
    long = next(each for each in programs if fails(each) and len(each.statements) > 8)
    shrunk = campaign.shrink(long, fails)
    assert fails(shrunk) and len(shrunk.statements) == 1
    assert max(size for each in shrunk.inputs for size in each.shape) <= 3


def test_a_campaign_resumes_and_counts_a_crash(tmp_path, capsys):
    log = tmp_path / "campaign.log"
    log.write_text("\naten 0 passed whole\naten 1 ")
    assert campaign.main(["0", "3", "--backends", "aten", "--log", str(log)]) == 1
    assert "aten: 3 programs, 1 failed" in capsys.readouterr().out
    assert [line.split()[1] for line in log.read_text().strip().splitlines()] == ["0", "1", "2"]
