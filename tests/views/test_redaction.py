"""What is saved holds no string from outside the source, no data and no absolute path."""

import ast
import base64
import enum
import importlib.util
import os
import re
import shutil
import sys
import types
import zlib

import numpy as np
import pytest
import torch
from harness import assert_same
from torch import nn

import minidynamo
from minidynamo.views.diagrams import DIAGRAMS
from minidynamo.views.explanation import STAGES, Views
from minidynamo.views.redaction import redacted

# At the top level, so that none is in the source of a function.
TOKEN, OTHER, KEY, PHRASE = "hf_Qzx81vK", "it's-Wjq77", "quokka", "the value of the first line"
LONG = "Zq" * 20 + " " + PHRASE * 4
INTEGERS, FLOATS, LABELS = [48213, 77391], [6893.125, 0.31873], [7, 2, 1]
PRIVATE = [
    *("Qzx", "QZX", "qzx", "Wjq", KEY, PHRASE, "the_value", "ZqZq", "48213", "77391", "48214"),
    *("125604", "6893", "31873", "31872", "13786", os.path.dirname(__file__), sys.prefix),
]
X = torch.arange(6.0).reshape(2, 3)
SETTINGS = {"token": TOKEN}


def environment(x):
    return x * len(os.environ["SERVICE_TOKEN"]), SETTINGS["token"].upper()


def derived_strings(x, text):
    parts = [text, text[3:].lower(), text.encode(), f"Bearer {text}"]
    return x + len(parts[0]), parts


def keys(x, table, owner):
    for name, tensor in table.items():
        x = x + tensor * getattr(owner, name)
    return x, {name: 1 for name in table}


def nested_keys(x, owner):
    for tables in owner.rows["first"].values():
        for table in tables.columns.values():
            x = x + table.columns["last"]
    return x


def data(x, integers, floats):
    first, second = integers.tolist()
    scale = floats[0].item()
    return x * (first + 1) + (first + second) + x / (scale * 2) + float(floats[1]), f"{second}"


def numbers(x, integers, floats, table):
    return x * floats[1] + integers[0] + table[integers[1]] + floats[0]


def arrays(a, scalar, source):
    return np.exp(a * source.tolist()[1]) + scalar + int(scalar)


@minidynamo.allow_in_graph
def refuse(x, text):
    raise KeyError(text)


def exceptions(x, text):
    try:
        return refuse(x + 1, text)
    except KeyError:
        return x


def current_token():
    return TOKEN


def user_guard(x):
    return x * len(minidynamo.guard(current_token))


def keyed(name):
    return X, {name: X + 1}, types.SimpleNamespace(**{name: 2})


def nested(name):
    inner = types.SimpleNamespace(columns={"last": X + 1})
    return X, types.SimpleNamespace(rows={"first": {0: type(inner)(columns={name: inner})}})


PROGRAMS = {
    environment: [(X,)],
    user_guard: [(X,)],
    derived_strings: [(X, TOKEN), (X, OTHER), (X, LONG)],
    keys: [keyed(KEY), keyed(PHRASE)],
    nested_keys: [nested(KEY), nested(TOKEN)],
    data: [(X, torch.tensor(INTEGERS[::way]), torch.tensor(FLOATS)) for way in (1, -1)],
    numbers: [(X, INTEGERS, FLOATS, dict.fromkeys(INTEGERS, X + 1))],
    arrays: [(np.ones(4), np.int64(INTEGERS[0]), np.array(FLOATS))],
    exceptions: [(X, f"{PHRASE} {__file__}")],
}


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", TOKEN)


def leaks(text):
    """Digits in the middle of a longer number, such as a timing, are there by chance."""
    return [each for each in PRIVATE if re.search(start_of(each) + re.escape(each), text)]


def start_of(secret):
    return r"(?<!\d)" if secret.isdigit() else ""


def in_words(views):
    return "\n".join([*(each.reason for each in views.break_reasons), *map(views.text, STAGES)])


def read(folder):
    """With the diagrams that a report has packed. "eN" is how zlib's header begins in base64."""
    text = "\n".join(path.name + path.read_text("utf-8") for path in folder.iterdir())
    return re.sub(
        r'(?<=")eN[\w+/=]{100,}', lambda x: zlib.decompress(base64.b64decode(x[0])).decode(), text
    )


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_record_and_a_dump_hide_what_came_from_outside(program, tmp_path):
    compiled = minidynamo.compile(program, backend="numpy")
    with minidynamo.dump(tmp_path), minidynamo.watch() as calls:
        for args in PROGRAMS[program]:
            assert_same(compiled(*args), program(*args))
    assert calls.graphs and leaks(in_words(calls))
    saved = Views(redacted(calls.events))
    diagrams = [saved.diagram(stage, fold=False).source for stage in DIAGRAMS]
    assert not leaks("".join([in_words(saved), *diagrams, read(tmp_path)]))
    for path in tmp_path.iterdir():
        compile(path.read_bytes(), path.name, "exec")


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("is_earlier", [False, True])
def test_a_report_hides_it_unless_asked(program, is_earlier, tmp_path):
    compiled = minidynamo.compile(program, backend="numpy")
    for args in PROGRAMS[program] if is_earlier else ():
        compiled(*args)
    with minidynamo.watch() as calls:
        for args in PROGRAMS[program]:
            compiled(*args)
    calls.save(tmp_path / "report.html")
    assert not leaks(read(tmp_path))
    calls.save(tmp_path / "report.html", reveal=True)
    assert len(leaks(read(tmp_path))) > 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aten", "c", "triton"])
def test_the_hidden_values_are_what_runs(backend, tmp_path):
    if backend == "c" and not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    if backend == "triton" and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    (args,) = PROGRAMS[numbers]
    for reveal in (False, True, False):
        with minidynamo.dump(tmp_path, reveal=reveal):
            assert_same(minidynamo.compile(numbers, backend=backend)(*args), numbers(*args))
        assert bool(leaks(read(tmp_path))) is reveal


def test_every_way_of_saving_a_diagram_hides_it(tmp_path):
    explanation = minidynamo.explain(derived_strings)(X, TOKEN).again(X, OTHER)
    diagram = explanation.diagram("guards")
    diagram.node("remark", "added by hand")
    assert leaks(diagram.source)
    diagram.save(tmp_path / "whole.dot")
    diagram.copy().render(tmp_path / "copy", format="svg")
    for number, panel in enumerate(diagram.panels):
        panel.save(tmp_path / f"panel_{number}.gv")
    assert not leaks(read(tmp_path)) and read(tmp_path).count("added by hand") == 2
    diagram.save(tmp_path / "whole.dot", reveal=True)
    assert leaks(read(tmp_path))


def test_even_small_data_is_hidden_where_it_was_read_in_the_record():
    def weigh(x, labels):
        first, second, third = labels.tolist()
        return x * first + x * 2 if second + third else x

    explanation = minidynamo.explain(weigh, backend="numpy")(X, torch.tensor(LABELS))
    saved = Views(redacted(explanation.events))
    assert [each.expected for each in saved.guards if "stack0[" in each.expression].count(
        "HIDDEN"
    ) == 3
    assert "x * HIDDEN" in saved.text("graph") and "x * 2" in saved.text("graph")
    assert "float32[2, 3]" in saved.text("graph") and "7.0" not in saved.text("kernels")


def test_a_program_without_secrets_is_saved_as_it_is():
    def loss(model, x, reduction):
        y = model(x) * 0.3175 / x.shape[0]
        return y.sum() if reduction == "in total" else y

    model = nn.Sequential(nn.Linear(37, 53), nn.ReLU(), nn.LayerNorm(53))
    explanation = minidynamo.explain(loss, backend="numpy")(model, torch.ones(29, 37), "in total")
    explanation.again(model, torch.ones(131, 37), "in total")
    saved = Views(redacted(explanation.events))
    for stage in ("calls", "graph", "guards", "rewritten", "joint", "saved", "kernels"):
        assert saved.text(stage) == explanation.text(stage)


def test_names_sizes_and_literals_stay_beside_a_secret():
    def scale(weights, token):
        return weights * 0.3175 + 1234 if token.startswith("hf_") else weights

    explanation = minidynamo.explain(scale, backend="numpy")(torch.ones(29, 37), TOKEN)
    text = in_words(Views(redacted(explanation.events)))
    for kept in ("weights: float32[29, 37]", "weights * 0.3175", "'hf_'", "token == '<hidden 1>'"):
        assert kept in text
    kernels = Views(redacted(explanation.events)).text("kernels")
    assert ast.dump(ast.parse(kernels)) == ast.dump(ast.parse(explanation.text("kernels")))


def test_the_member_of_an_enum_that_was_made_from_data_is_hidden(tmp_path):
    member = enum.Enum("Tenant", ["".join(reversed("xqzwvk"))])(1)
    minidynamo.explain(lambda x: (x + member.value, member.name))(torch.ones(2)).save(
        tmp_path / "report.html"
    )
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Tenant" in page and member.name not in page
