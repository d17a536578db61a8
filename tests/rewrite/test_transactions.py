"""What a segment writes is done as eager does it, and is safe from threads and from Ctrl-C."""

import collections
import functools
import gc
import itertools
import signal
import threading
import types
import weakref

import pytest
import torch
from harness import assert_same, check, collect, name_of

import minidynamo


def meanwhile(action):
    """A backend whose graph has another thread act while it runs, once it is armed."""

    def backend(graph, example_inputs):
        def run(*inputs):
            if backend.is_armed:
                backend.is_armed = False
                thread = threading.Thread(target=action)
                thread.start(), thread.join()
            return graph.forward(*inputs)

        return run

    backend.is_armed = False
    return backend


def race(function, action, *args, **options):
    backend = meanwhile(action)
    compiled = minidynamo.compile(function, backend=backend, **options)
    backend.is_armed = True
    result = compiled(*args)
    assert not backend.is_armed, "no graph ran"
    return result


def test_what_another_thread_adds_stays():
    def function(x, items, cache, members):
        items[0] = x + 1
        cache.move_to_end("a")
        del cache["b"]
        members.add(1)

    def add():
        items.append("theirs"), cache.update(theirs=0), members.add("theirs")

    items, cache, members = [0], collections.OrderedDict(a=1, b=2, c=3), {0}
    race(function, add, torch.ones(1), items, cache, members)
    assert items[1:] == ["theirs"] and list(cache) == ["c", "theirs", "a"]
    assert members == {0, 1, "theirs"}


@pytest.mark.parametrize("writes_input", [False, True])
@pytest.mark.parametrize("kind", [list, dict])
def test_a_job_is_taken_once(kind, writes_input):
    def take():
        return jobs.pop() if kind is list else jobs.popitem()[1]

    def work(x):
        job = take()
        if writes_input:
            x += job
        return job, x * job

    jobs, theirs = [1, 2, 3] if kind is list else {1: 1, 2: 2, 3: 3}, []
    x = torch.zeros(1)
    ours, _ = race(work, lambda: theirs.append(take()), x)
    assert sorted([ours, *theirs]) == [2, 3] and len(jobs) == 1
    assert x == (ours if writes_input else 0)


class Slot:
    __slots__ = ("count",)


@pytest.mark.needs("polyfills")
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("write", ["never", "first", "last"])
def test_no_count_is_lost(write, fullgraph):
    table, row, plain, slot, cell = {"count": 0}, [0.0], types.SimpleNamespace(count=0), Slot(), 0
    slot.count = 0

    def count():
        nonlocal cell
        table["count"] += 1
        row[0] += 1
        plain.count = plain.count + 1
        slot.count += 1
        cell += 1

    def function(x):
        if write == "first":
            x += 1
        count()
        if write == "last":
            x += 1
        return x * 2

    x = torch.zeros(1)
    for _ in range(3):
        race(function, count, x, fullgraph=fullgraph)
    assert [table["count"], row[0], plain.count, slot.count, cell] == [6] * 5
    assert x == (0 if write == "never" else 3) and not minidynamo.stats().graph_breaks


@pytest.mark.parametrize("writes_first", [False, True])
def test_two_threads_never_draw_one_ticket(writes_first):
    state, out, other = types.SimpleNamespace(next=0), torch.zeros(2), torch.zeros(1)

    def function():
        if writes_first:
            other.add_(1)
        ticket = state.next
        state.next += 1
        out[ticket] += 1

    race(function, function)
    assert out.tolist() == [1, 1] and state.next == 2


def test_a_count_that_is_returned_after_a_write_is_the_threads_own():
    state, counts = types.SimpleNamespace(done=0), []

    def function(x):
        x += 1
        state.done += 1
        return state.done

    counts.append(race(function, lambda: counts.append(function(torch.ones(1))), torch.ones(1)))
    assert counts == [1, 2]


def test_a_position_moves_on_only_when_its_row_is_written():
    def function(rows):
        rows[state.filled] = 1
        state.filled += 1
        return rows[: state.filled] * 2

    state, seen = types.SimpleNamespace(filled=0), []
    race(function, lambda: seen.append(state.filled), torch.zeros(2))
    assert (seen, state.filled, minidynamo.stats().graph_breaks) == ([0], 1, 0)


def test_a_counter_may_be_taken_away_meanwhile():
    def function(x):
        x += 1
        counts["calls"] += 1

    counts, taken = collections.Counter(calls=5), []
    race(function, lambda: taken.append(counts.pop("calls")), torch.ones(1))
    assert (taken, counts) == ([5], {"calls": 1})


def test_a_flag_before_a_model_that_writes_leaves_the_model_compiled():
    def function(x, state, model):
        if state.is_busy:
            return None
        state.is_busy = True
        y = model(x)
        state.is_busy = False
        return y

    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    check(function, torch.randn(3, 2), types.SimpleNamespace(is_busy=False), model, breaks=1)


def test_of_equal_keys_the_first_stays():
    def function(x, counts):
        for key in (1, 1.0, True):
            counts[key] = counts.get(key, 0) + 1
        return x + 1

    counts = {}
    minidynamo.compile(function, fullgraph=True)(torch.ones(1), counts)
    assert repr(counts) == "{1: 3}"


def test_a_count_is_taken_back_before_a_failed_graph_runs_again():
    def function(x, index, state):
        state.count += 1
        x += 1
        return x[index]

    state = types.SimpleNamespace(count=0)
    check(function, torch.ones(2), torch.tensor([5]), state, raises=True, calls=3)


@pytest.mark.needs("polyfills")
def test_assigning_a_buffer_beside_a_write_is_one_graph():
    def function(x, module):
        module.total = module.total + x.mul_(2)
        return module.total

    module = torch.nn.Module()
    module.register_buffer("total", torch.zeros(2))
    check(function, torch.ones(2), module)


@pytest.mark.needs("polyfills")
def test_fullgraph_raises_on_a_conflict_that_it_cannot_settle():
    def work(x):
        x += jobs.pop()

    jobs = [1, 2]
    with pytest.raises(minidynamo.MinidynamoError, match="another thread"):
        race(work, jobs.pop, torch.zeros(1), fullgraph=True)


def test_recovery_restores_only_what_the_graph_wrote():
    def function(out, index):
        out[0] += 1
        return out[index]

    out = torch.zeros(3)
    with pytest.raises(IndexError):
        race(function, lambda: out[2].fill_(7), out, torch.tensor([5]))
    assert out.tolist() == [1, 0, 7]


def test_an_interrupt_waits_for_the_commit():
    def backend(graph, example_inputs):
        def run(*inputs):
            results = graph.forward(*inputs)
            signal.raise_signal(signal.SIGINT)
            return [each for each in results]

        return run

    @minidynamo.compile(backend=backend)
    def function(weights, log):
        log.append(weights.sum())
        weights += 1

    weights, log = torch.ones(2), []
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    try:
        with pytest.raises(KeyboardInterrupt):
            function(weights, log)
            [abs(each) for each in range(100)]
    finally:
        signal.signal(signal.SIGINT, before)
    assert weights.tolist() == [2, 2] and log == [2]


def test_an_interrupt_in_a_finalizer_while_compiling_is_not_lost():
    class Litter:
        def __del__(self):
            raise KeyboardInterrupt

    def backend(graph, example_inputs):
        Litter()
        return graph.forward

    with pytest.raises(KeyboardInterrupt):
        minidynamo.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert gc.isenabled()


SETS = []
sets = collect(SETS)


@sets
def from_a_list(ids, outside):
    return set(ids)


@sets
def grown_and_shrunk(ids, outside):
    made = set(range(40))
    for each in range(40):
        made.discard(each)
    made.update(ids)
    return made


@sets
def from_a_dict_and_frozen(ids, outside):
    return set(dict.fromkeys(ids * 2 + [31, 39])), frozenset(ids), {23, 15, 7}


@sets
def from_sets_that_change_later(ids, outside):
    first = set(ids)
    second = first | outside
    first.add(31)
    return first, second, second - {15}, outside.copy()


@sets
def from_a_long_line_of_others(ids, outside):
    made = set(ids)
    for each in range(400):
        made = made | {each * 8}
    return made


@sets
def one_from_outside(ids, outside):
    outside.discard(8)
    outside |= set(ids)
    outside.add(31)
    return outside


@pytest.mark.needs("polyfills")
@pytest.mark.parametrize("function", SETS, ids=name_of)
def test_sets_have_eagers_order_now_and_later(function):
    def orders(function):
        outside = set(range(64))
        outside -= set(range(64)) - {0, 8, 16, 40}
        made = function([7, 15, 23], outside)
        made = made if isinstance(made, tuple) else (made,)
        return [(list(each), list(each | {47, 55})) for each in made]

    assert orders(minidynamo.compile(function, fullgraph=True)) == orders(function)


@pytest.mark.needs("polyfills")
def test_a_loop_in_the_caller_goes_on_over_a_list_that_was_changed():
    def function(x, items):
        items.reverse()
        items.append(x + 1)
        items.pop()
        items[0] = items.pop(0)
        items.insert(1, 9)

    check(function, torch.ones(1), [1, 2, 3], calls=3, graphs=None)


@pytest.mark.needs("views")
def test_only_the_last_value_of_a_place_leaves_the_graph():
    def function(x, state, row):
        for _ in range(5):
            state.total = row[0] = row[0] + x
            state.scratch = iter([x])
            del state.scratch

    arguments = torch.ones(1), types.SimpleNamespace(), [torch.zeros(1)]
    check(function, *arguments)
    (graph,) = minidynamo.explain(function)(*arguments).graphs
    assert len(graph.graph.output_node().args[0]) == 1


@pytest.mark.needs("polyfills")
def test_a_generator_sees_the_container_that_it_extends():
    def function(x):
        queue, members = collections.deque([0]), {0}
        queue.extendleft(len(queue) for _ in range(3))
        members.update(len(members) for _ in range(3))
        return x + 1, list(queue), members

    check(function, torch.ones(1))


DROPS = {
    "attribute": lambda owner: setattr(owner, "held", None),
    "item": lambda owner: owner.held["deep"].__setitem__(0, None),
    "pop": lambda owner: owner.held["deep"].pop() and None,
    "clear": lambda owner: owner.held.clear(),
}


@pytest.mark.parametrize("drop", DROPS.values(), ids=DROPS)
@pytest.mark.parametrize("by_callback", [False, True])
def test_a_finalizer_runs_where_eager_runs_it(drop, by_callback):
    class Plain:
        pass

    class Mortal:
        def __del__(self):
            log.append("died")

    def function(x, owner):
        log.append("before")
        drop(owner)
        log.append("after")
        return x * len(log)

    def run(function):
        results = []
        for is_mortal in (False, True):  # The first call compiles for an object without one.
            inner = Mortal() if is_mortal and not by_callback else Plain()
            if is_mortal and by_callback:
                weakref.finalize(inner, log.append, "died")
            owner = types.SimpleNamespace(held={"deep": [types.SimpleNamespace(inner=inner)]})
            del inner
            log.clear()
            results.append((function(torch.ones(1), owner), list(log)))
        return results

    log = []
    assert_same(run(minidynamo.compile(function)), run(function))
    assert minidynamo.stats().graphs


def test_what_lives_on_is_dropped_without_a_break():
    def function(x, state, index):
        state.current = state.all[index]
        return x + 1

    state = types.SimpleNamespace(all=[(each for each in "ab"), (each for each in "cd")])
    compiled = minidynamo.compile(function, fullgraph=True, dynamic=False)
    for index in (0, 1, 0, 1):
        compiled(torch.ones(1), state, index)
        assert state.current is state.all[index]
    assert minidynamo.stats().frames == 2


def test_keys_and_tensors_die_where_eager_drops_them():
    class Key:
        def __del__(self):
            log.append("died")

    def function(x, table):
        table.clear()
        log.append("after")
        y = x * 2
        reference = weakref.ref(y)
        z = y + 1
        del y
        return z, reference() is None

    log = []
    assert minidynamo.compile(function)(torch.ones(1), {Key(): 1}) == (3, True)
    assert log == ["died", "after"] and minidynamo.stats().graphs


@pytest.mark.parametrize("size", [2, None])
def test_an_lru_cache_sees_eagers_uses(size):
    def run(wrap):
        serials = itertools.count()
        serial = functools.lru_cache(size)(lambda key: next(serials))
        function = wrap(lambda x, key: x * serial(key) + serial(key))
        return [function(torch.ones(1), key) for key in "abacabcbaacb"], tuple(serial.cache_info())

    assert_same(run(minidynamo.compile), run(lambda function: function))
    assert minidynamo.stats().graphs
