"""What holds for whole graphs: events, generated source, the cost model and compile time."""

import importlib
import linecache
import subprocess
import sys

import pytest
import torch

import minidynamo
from minidynamo.codegen import check_available
from minidynamo.codegen.source import Writer
from minidynamo.codegen.targets import TARGETS


def network(x, weight):
    hidden = (x * 2 + 1).relu()
    return (hidden @ weight).exp().sum(0)


@pytest.mark.needs("views")
def test_a_kernel_tells_what_it_fused_and_why_it_stopped(check):
    tensors = check.copies([torch.randn(4, 8), torch.randn(8, 3)])
    first, second = minidynamo.explain(network, backend=check.target)(*tensors).kernels
    assert (first.name, first.target) == ("fused_mul_add_relu_0", check.target)
    assert first.ops == ("aten.mul.Tensor", "aten.add.Tensor", "aten.relu.default")
    assert list(map(str, first.refusals)) == [
        "mm (aten.mm.default): it has no decomposition into loops"
    ]
    assert (first.bytes_read, first.bytes_written, second.bytes_moved) == (128, 128, 60)
    assert "test_compiler.py" in first.source and "hidden = (x * 2 + 1).relu()" in first.source
    assert "# reduced" in second.loops and "sum(" in second.loops


@pytest.mark.needs("nn")
def test_the_reason_for_a_boundary_between_kernels_is_recorded(checker):
    def reasons(function, *tensors):
        kernels = checker("numpy")(function, *tensors, kernels=2).kernels
        return " ".join(refusal.reason for refusal in kernels[1].refusals)

    x = torch.randn(6, 6)
    assert "broadcast" in reasons(lambda x, w: x * w.exp(), x, torch.randn(6))
    assert "another turn" in reasons(lambda x: (y := x.exp()) + y.t(), x)
    assert "different axes" in reasons(lambda x: x.softmax(1).sum(0), x)


def test_the_source_is_what_runs_and_is_the_same_every_time(checker):
    tensors = torch.randn(4, 8), torch.randn(8, 3)
    compiled = [checker("numpy").compile(network, *tensors) for _ in range(2)]
    sources = [each.source for each in compiled]
    assert sources[0] == sources[1]
    registered = [entry[2] for name, entry in linecache.cache.items() if "<minidynamo" in name]
    assert sources[0].strip() in ["".join(lines).strip() for lines in registered]


@pytest.mark.needs("views")
def test_the_users_text_stays_a_comment(check, tmp_path, monkeypatch):
    (tmp_path / "odd_é.py").write_text(
        "def function(double, tile, np, v0):\n"
        "    y = double * 2  # \"\"\" ''' */ {é} \\N \\x ??/\n"
        "    y = y + tile  # \f ends in a backslash \\\n"
        "    return y * np + \\\n        v0.exp()\n",
        encoding="utf-8",
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "odd_é", raising=False)
    function = importlib.import_module("odd_é").function
    tensors = check.copies([torch.randn(5) for _ in range(4)])
    (kernel,) = minidynamo.explain(function, backend=check.target)(*tensors).kernels
    assert "\"\"\" ''' */ {é} \\N" in kernel.source
    compiled = minidynamo.compile(function, backend=check.target)
    check.assert_same(compiled(*tensors), function(*tensors))


def test_long_lists_are_broken_into_lines():
    write = Writer()
    write.listing("f(", ["a" * 60, "b" * 60], ")")
    assert str(write) == f"f(\n    {'a' * 60},\n    {'b' * 60},\n)\n"


def test_a_long_chain_becomes_a_few_kernels(checker):
    def chain(x):
        for turn in range(600):
            x = x * 0.999 + turn / 1000
        return x

    assert len(checker("numpy")(chain, torch.randn(10)).kernels) <= 8


def test_a_chain_of_stencils_does_not_repeat_its_work(checker):
    def smooth(x):
        for _ in range(20):
            x = (x[1:] + x[:-1]) * 0.5
        return x

    assert len(checker("numpy")(smooth, torch.randn(50), kernels=20).source) < 20_000


def test_custom_ops_and_complex_numbers_go_to_aten(checker):
    @torch.library.custom_op("codegen_tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return (x * 2).t().contiguous().t()

    double.register_fake(torch.empty_like)  # It predicts the wrong strides.

    def function(x):
        return double(x + 1).exp().sum(0), (torch.complex(x, x) * 2j).imag + 1

    compiled = checker("numpy")(function, torch.randn(3, 4), unfused=None)
    assert {"codegen_tests.double.default", "aten.complex.default"} <= set(compiled.unfused)


@pytest.mark.parametrize("target", ["auto", "numpy"])
def test_a_temporary_lives_while_a_view_of_its_merged_duplicate_is_read(checker, target):
    def function(x):
        first = (x @ x).view(-1) * 2
        return first.cumsum(0), (x @ x).t() @ x, (x @ x).view(torch.int32).cumsum(0)

    checker(target)(function, torch.randn(4, 4), kernels=int(target == "numpy"), unfused=None)


def test_a_target_in_the_table_is_a_backend(monkeypatch):
    plain, printed = TARGETS["numpy"], []

    def print_kernel(kernel, signature):
        printed.append(signature.name)
        return plain.print_kernel(kernel, signature)

    monkeypatch.setitem(TARGETS, "noting", plain._replace(print_kernel=print_kernel))
    x = torch.randn(9)
    assert "noting" in minidynamo.list_backends()
    assert torch.equal(minidynamo.compile(lambda x: x * 2 + 1, backend="noting")(x), x * 2 + 1)
    assert len(printed) == 1


@pytest.mark.needs("codegen.c", "codegen.triton")
def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(ValueError, match="auto, numpy, c, triton"):
        check_available("fortran")


@pytest.mark.slow
def test_importing_loads_neither_triton_nor_dynamo():
    code = "import sys, minidynamo.codegen; print({'triton', 'torch._dynamo'} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "set()\n"


def test_a_loss_that_is_left_to_aten_keeps_its_default_reduction(checker):
    losses = torch.nn.functional.binary_cross_entropy, torch.nn.functional.mse_loss
    x, y = torch.rand(4), torch.rand(4)
    checker("auto")(lambda x, y: [loss(x, y) for loss in losses], x, y, kernels=0, unfused=None)
