"""Graphs that write: what the caller sees is eager's, and the compiler sees no mutation."""

import random

import pytest
import torch
import torch.nn.functional as F
from lowering.checks import assert_same, check, lowered

from minidynamo import events
from minidynamo.events.lowering import RanEagerly
from minidynamo.lowering import recorder


def matrices():
    return torch.randn(4, 6), torch.randn(4, 6)


def swap_through_a_snapshot(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)
    return ()


def view_sees_a_later_write(x, y):
    z = x * 2
    row = z[1]
    z.add_(y)
    return row + 1, row


def write_through_chunks(x, y):
    z = x + y
    left, right = z.chunk(2, 1)
    right.mul_(left)
    z.unbind(0)[2].zero_()
    return z, left


def write_through_unusual_views(x, y):
    z = x + y
    z.diagonal(1).fill_(3)
    z.unfold(1, 2, 2)[:, 1].neg_()
    z.view(2, 2, 6).permute(2, 0, 1)[1:3].add_(1)
    z[:1].expand(3, 6)[1].mul_(2)
    return (z,)


def write_with_another_dtype(x, y):
    half, whole = x.half(), y.int()
    half.add_(y)
    whole.copy_(x * 10)
    whole.lt_(0)
    return half, whole


def write_keeps_the_layout_of_its_target(x, y):
    z = x.t().contiguous().t()
    z.masked_fill_(y > 0, 1.0)
    z.cumsum_(0)
    return z, z.t().view(-1)


def out_arguments(x, y):
    grown, indices = torch.empty(0), torch.empty(4, dtype=torch.long)
    torch.mul(x, y, out=grown)
    torch.add(x, 1, out=y)
    torch.max(grown, 1, out=(x[:, 0], indices))
    joined = torch.cat([grown, y], out=torch.empty(8, 6))
    return grown, indices, joined


def layout_changes_in_place(x, y):
    z = x + y
    z.unsqueeze_(0).transpose_(1, 2).add_(1)
    return z * 2, x[0] @ y.t()


def subscripts(x, y):
    x[1] = 0
    x[:, 2] += 1
    x[torch.tensor([0, 3])] = y[:2]
    y[y > 0] = -1.0
    x[:, 0] = x[:, 1]
    return ()


def random_numbers_in_any_layout(x, y):
    z = x.t() * 1
    return F.dropout(z), z.normal_(), x.uniform_(), y[:, ::2].exponential_(), torch.rand(3)


def write_that_leaves_the_version_alone(x, y):
    x.data.mul_(2)
    return (x + y,)


def running_statistics(x, y):
    return (F.batch_norm(x, y[0], y[1], training=True),)


def foreach_update(x, y):
    torch._foreach_mul_([x, y], 0.5)
    torch._foreach_add_([x], [y], alpha=2)
    return ()


PROGRAMS = [
    swap_through_a_snapshot,
    view_sees_a_later_write,
    write_through_chunks,
    write_through_unusual_views,
    write_with_another_dtype,
    write_keeps_the_layout_of_its_target,
    out_arguments,
    layout_changes_in_place,
    subscripts,
    random_numbers_in_any_layout,
    write_that_leaves_the_version_alone,
    running_statistics,
    foreach_update,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_same_as_eager(program):
    check(program, matrices)


@pytest.mark.parametrize("program", PROGRAMS)
def test_inputs_with_offsets_and_gaps(program):
    check(program, lambda: (torch.randn(9, 12)[1:9:2, 3:9], torch.randn(7, 4)[1:].t()))


def _random_view(rng, x):
    dim = rng.randrange(x.dim()) if x.dim() else None
    choices = [lambda: x.unsqueeze(0), lambda: x.reshape(-1), lambda: x.squeeze()]
    if dim is not None:
        length = x.size(dim)
        choices += [
            lambda: x.transpose(0, dim),
            lambda: x.select(dim, rng.randrange(length)),
            lambda: x.narrow(dim, length // 2, length - length // 2),
            lambda: rng.choice(x.split(2, dim)) if not x.requires_grad else x.movedim(dim, -1),
            lambda: x[..., ::2],
        ]
    return rng.choice(choices)()


@pytest.mark.parametrize(
    "needs_grad", [False, pytest.param(True, marks=pytest.mark.needs("autograd"))]
)
@pytest.mark.parametrize("seed", range(25))
def test_random_programs_of_views_and_writes(seed, needs_grad, monkeypatch):
    if seed % 3 == 0:
        monkeypatch.setattr(recorder, "_BIG", 0)

    def program(x, y):
        rng, pool = random.Random(seed), [x, y, x - 2 * y]
        for _ in range(12):
            chosen, action = rng.choice(pool), rng.random()
            if action < 0.45:
                pool.append(_random_view(rng, chosen))
            elif action < 0.6:
                pool.append((chosen * 0.5).sin() + 1)
            elif action < 0.8:
                chosen.add_(rng.choice(pool).mean())
            else:
                chosen.copy_(chosen.flip(list(range(chosen.dim()))) * 2)
        return tuple(rng.sample(pool, 3))

    def make_inputs():
        x, y = (torch.randn(3, 4, 5, dtype=torch.double, requires_grad=needs_grad) for _ in "xy")
        return x * 1, (y * 1).transpose(0, 2).contiguous().transpose(0, 2)

    def with_or_without_writing_to_x(x, y):
        return program(x.clone(), y) if needs_grad and seed % 2 else program(x, y)

    check(with_or_without_writing_to_x, make_inputs)


def test_small_write_into_a_big_input_copies_nothing():
    def update(cache, key, query):
        cache[:, 5] = key * 2
        return ((cache @ query).softmax(-1),)

    compiled = check(update, lambda: (torch.randn(8, 512, 16), torch.randn(8, 16), torch.randn(16)))
    assert not {"copy_", "copy", "select_scatter"} & set(compiled.ops("aten"))
    assert {"mul", "_softmax"} <= set(compiled.ops("aten"))


def test_an_input_is_written_once_when_the_graph_raises():
    def update(table, where):
        table[0] += 1
        return (table[where],)

    table = torch.zeros(4, 8)
    compiled = lowered(update, table, torch.tensor([0]))
    with pytest.raises(IndexError):
        compiled(table, torch.tensor([4]))
    assert table.sum() == 8


@pytest.mark.parametrize("symbolic", [False, True])
def test_written_input_that_overlaps_another(symbolic):
    def update(x, y):
        x.add_(1)
        return (y * 2,)

    def slices(start):
        whole = torch.arange(12.0)
        return whole[:4], whole[start : start + 4]

    def arrays():
        whole = torch.arange(12.0).numpy()
        return torch.from_numpy(whole[2:6]), torch.from_numpy(whole[:4])

    compiled = lowered(update, torch.zeros(4), torch.zeros(4), symbolic=symbolic)
    for make_inputs, overlaps in [(lambda: slices(3), 1), (lambda: slices(4), 0), (arrays, 1)]:
        with events.recording() as record:
            assert_same(update, compiled, make_inputs)
        assert sum(isinstance(each, RanEagerly) for each in record) == overlaps


def test_write_that_reads_its_own_neighbours_is_left_to_eager():
    def smear(x):
        x[:, 1:] += x[:, :-1]
        return ()

    compiled = check(smear, lambda: (torch.ones(3, 5),), may_refuse=True)
    assert "also reads" in compiled.refusals[0]


@torch.library.custom_op("lowering_tests::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def test_custom_op_that_writes_runs_between_compiled_graphs():
    def program(x, y):
        z, twin = x + y, x + y
        double_(z[1])
        return z + twin, z

    assert len(check(program, matrices).graphs("aten")) == 2


@pytest.mark.parametrize("into_input", [False, True])
def test_write_through_a_view_that_passes_for_a_new_tensor(into_input):
    def program(x, y):
        target = y if into_input else y * 2
        torch.ops.aten._unsafe_view(target, [24]).add_(x.view(-1))
        return (target + 1,)

    assert bool(check(program, matrices, may_refuse=True).refusals) != into_input


def test_augmented_assignment_writes_once():
    def program(x, y):
        z = x * 2
        z[0] += y[1]
        return (z,)

    assert check(program, matrices).ops("aten").count("select_scatter") == 1


def test_filling_a_big_tensor_row_by_row_never_copies_it():
    def program(x, where):
        out, untouched = torch.zeros(20, 1024), torch.zeros(20, 1024)
        for row in range(20):
            out[row] = x * row + out[row - 1]
        return out, out[where] + untouched[where]

    compiled = check(program, lambda: (torch.randn(1024), torch.tensor([3])))
    assert "select_scatter" not in compiled.ops("aten")


@pytest.mark.parametrize("program", PROGRAMS)
def test_same_as_eager_when_every_tensor_counts_as_big(program, monkeypatch):
    monkeypatch.setattr(recorder, "_BIG", 0)
    check(program, matrices)
