"""A write to a part of an input stores only that part: others may be writing to the rest."""

import gc
import weakref

import pytest
import torch
from lowering.checks import check, graph_of

from minidynamo.lowering import lower

NEEDS_AUTOGRAD = pytest.mark.needs("autograd")
ROWS = torch.tensor([1, 2])

# Each leaves the last row of `x` alone.
WRITES = {
    "row": lambda x, y, rows: x[1].copy_(y[0]),
    "most rows": lambda x, y, rows: x[:-1].mul_(y[:-1]),
    "views of views": lambda x, y, rows: x.t().unsqueeze(0)[0, 1:, :2].add_(y[0, :2]),
    "chunk": lambda x, y, rows: x.view(-1)[:12].view(2, 6).sub_(y[:2]),
    "saved result": lambda x, y, rows: x[0].add_(y[0]).sigmoid_(),
    "window": lambda x, y, rows: x.unfold(0, 2, 2)[0].add_(y[:2].t()),
    "index_put": lambda x, y, rows: x.index_put_((rows,), y[:2]),
    "index_add": lambda x, y, rows: x.index_add_(0, rows, y[:2]),
    "index_copy": lambda x, y, rows: x.index_copy_(0, rows, y[:2]),
    "scatter": lambda x, y, rows: x.scatter_(0, rows[:, None].expand(2, 6), y[:2]),
    "mask": lambda x, y, rows: x.masked_fill_(torch.arange(4)[:, None] < 2, y[0, 0]),
    "triangle": lambda x, y, rows: x.tril_(2),
}


def with_gradients(*names):
    return ["", *(pytest.param(each, marks=NEEDS_AUTOGRAD) for each in names)]


def inputs(gradients):
    x, y = (torch.randn(4, 6, requires_grad=name in gradients) for name in "xy")
    return x * 1, y, ROWS, torch.randn(6, requires_grad=bool(gradients))


def program_with(write):
    def program(x, y, rows, weight):
        before = x.clone() * weight
        write(x, y * 2, rows)
        return before.sin(), (x * weight).cos()

    return program


@pytest.mark.parametrize("gradients", with_gradients("w", "y", "xy"))
@pytest.mark.parametrize("name", WRITES)
def test_same_as_eager(name, gradients):
    check(program_with(WRITES[name]), lambda: inputs(gradients))


@pytest.mark.parametrize("gradients", with_gradients("w", "xy"))
@pytest.mark.parametrize("name", WRITES)
def test_what_another_writes_meanwhile_is_kept(name, gradients):
    x, *rest = inputs(gradients)
    last_row, counts = x.detach().numpy()[-1], []
    last_row[:] = 0

    def compiler(graph_module):
        class Interrupted(torch.fx.Interpreter):
            def run_node(self, node):
                last_row[:] += 1
                counts.append(1)
                return super().run_node(node)

        return Interrupted(graph_module).run

    program = program_with(WRITES[name])
    lower(graph_of(program, (x, *rest)), (x, *rest), compiler)(x, *rest)
    assert counts and (last_row == len(counts)).all()


@pytest.mark.parametrize("gradients", with_gradients("w", "xy"))
def test_whole_and_partial_writes_take_turns(gradients):
    def program(x, y, rows, weight):
        x.mul_(y)
        x[0] = y[1] * weight
        middle = x + 1
        x.add_(y)
        return middle * weight, x[1]

    check(program, lambda: inputs(gradients))


@NEEDS_AUTOGRAD
def test_input_that_is_a_view_gets_its_history():
    def program(x, y):
        x[0] = y * 2
        return ((x * y).sin(),)

    def make_inputs():
        whole = torch.randn(5, 6, requires_grad=True) * 1
        return whole[1:], torch.randn(6, requires_grad=True)

    check(program, make_inputs)


@NEEDS_AUTOGRAD
def test_parts_of_a_parameter_are_updated_without_gradients():
    def program(weight, x):
        with torch.no_grad():
            first, second = weight.chunk(2)
            first.mul_(2)
            first[0].add_(second[1])
        return ((weight * x).sin(),)

    check(program, lambda: (torch.randn(4, 6, requires_grad=True), torch.randn(6)))


def test_data_is_stored_before_the_flag_that_announces_it():
    def publish(data, ready):
        data.add_(1)
        ready[0] = 1
        return (ready * 2,)

    data, ready, seen = torch.zeros(3), torch.zeros(2), []

    def compiler(graph_module):
        def run(*inputs):
            seen.append((data[0].item(), ready[0].item()))
            return graph_module.forward(*inputs)

        return run

    lower(graph_of(publish, (data, ready)), (data, ready), compiler)(data, ready)
    assert seen == [(0, 0), (1, 1)]


def test_column_of_an_expanded_input():
    def program(x):
        x[:, 0].add_(1)
        return (x * 2,)

    check(program, lambda: (torch.arange(4.0)[:, None].expand(4, 4),))


@NEEDS_AUTOGRAD
def test_later_write_to_a_saved_input_is_noticed_and_no_cycle_holds_it():
    def program(cache, key):
        cache[0] = key * 2
        return (cache @ key,)

    cache, key = torch.zeros(4, 6), torch.randn(6, requires_grad=True)
    compiled = check(program, lambda: (torch.zeros(4, 6), torch.randn(6, requires_grad=True)))
    (scores,) = compiled(cache, key)
    cache[1] = 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        scores.sum().backward()
    watched = weakref.ref(cache)
    del cache, scores
    gc.collect()
    assert watched() is None


def fill_rows(out, x):
    for i in range(24):
        out[i] = x[i].sin() * 2
    return ()


@pytest.mark.needs("cheap_breaks")
@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("gradients", [False, pytest.param(True, marks=NEEDS_AUTOGRAD)])
def test_loop_of_writes_is_computed_by_one_graph(gradients, symbolic):
    def make_inputs():
        return torch.zeros(24, 8), torch.randn(24, 8, requires_grad=gradients)

    compiled = check(fill_rows, make_inputs, symbolic=symbolic)
    assert len(compiled.graphs("forward" if gradients else "aten")) == 1


@pytest.mark.needs("cheap_breaks")
def test_rows_that_wait_for_their_write_take_little_memory():
    compiled = check(fill_rows, lambda: (torch.zeros(24, 1 << 16), torch.randn(24, 1 << 16)))
    rows = [len(graph.output_node().args[0]) for graph in compiled.graphs("aten")]
    assert rows == [7, 7, 7, 3]  # An eighth of the inputs' 48, and the one that eager has too.


@pytest.mark.parametrize(
    "row",
    [
        lambda out, x, i: out[i - 1].sin(),
        lambda out, x, i: out.t().sum(1) + x[i],
        lambda out, x, i: torch.rand(8) + x[i],
    ],
)
def test_what_reads_the_written_memory_or_has_effects_follows_the_write(row):
    def program(out, x):
        for i in range(4):
            out[i] = row(out, x, i)
        return ()

    assert len(check(program, lambda: (torch.randn(4, 8), torch.randn(4, 8))).graphs("aten")) == 4


def test_input_that_was_stored_before_a_write_is_read_after_it():
    def program(out, x):
        x.add_(1)
        out[0] = 1
        out[1] = x[0] * 2
        return ()

    check(program, lambda: (torch.randn(4, 8), torch.randn(4, 8)))


def test_overlapping_inputs_see_each_write():
    def make_inputs():
        whole = torch.randn(25, 8)
        return whole[1:], whole[:-1]

    check(fill_rows, make_inputs)
