"""The checks for step 5, side effects."""

import copy
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

sys.path.append(str(Path(__file__).parent))

from nano_checking import Watched, counted, matrix, printed_by, same

TOTAL = 0


def compare(nano, function, make_state, graphs=1):
    """Call a function of (x, state) three times each way. It must have no graph break."""
    watched, x, name = Watched(nano, function), matrix(), function.__name__
    ours = make_state(x)
    eagers = copy.deepcopy(ours)
    for turn in (1, 2, 3):
        x = torch.randn_like(x)
        with counted(nano, f"call {turn} of `{name}`", breaks=0):
            result = watched.call(x, ours, when=f"in call {turn} of `{name}`")
            watched.has_no_break(f"in `{name}`")
        same(result, function(x, eagers), f"the result of call {turn} of `{name}`")
        states = (vars(s) if isinstance(s, SimpleNamespace) else s for s in (ours, eagers))
        same(*states, f"the state after call {turn} of `{name}`")
    watched.has_graphs(graphs, f"after three calls of `{name}`")


def check_lists(nano):
    def only_appends(x, log):
        log.append(x + 1)
        log.extend([x * 2, "end"])

    def reads_what_it_wrote(x, log):
        log.append(x + 1)
        log += (x * 2, x * 3)
        log[0] = log[-2] - log[0]
        return log[0] * len(log)

    def makes_its_own(x, log):
        mine = [x]
        log.append(mine)
        mine.append(x.sin())
        return mine[1] + 1

    compare(nano, only_appends, lambda x: [])
    compare(nano, reads_what_it_wrote, lambda x: [x], graphs=3)
    compare(nano, makes_its_own, lambda x: [])


def check_attributes_and_dicts(nano):
    def swaps(x, state):
        state.a, state.b = state.b + x, state.a
        state.a = state.a * 2
        return state.a - state.b

    def fills(x, tables):
        first, second = tables
        first["sum"] = first["sum"] + x
        x = x * second["sum"]
        second["sum"] = x.tanh()
        return [*second.values()]

    def shadows(x, state):
        state.scale = 5
        return x * state.inner.scale  # The same name, in another object.

    compare(nano, shadows, lambda x: SimpleNamespace(inner=SimpleNamespace(scale=2)))
    compare(nano, swaps, lambda x: SimpleNamespace(a=x + 1, b=x + 2))
    compare(nano, fills, lambda x: [{"sum": x + 1}, {"sum": x + 2, "other": 1}])


def check_globals_and_cells(nano):
    global TOTAL
    TOTAL, last = matrix(), None

    def accumulate(x):
        global TOTAL
        nonlocal last
        last = TOTAL
        TOTAL = TOTAL + x
        return TOTAL - last

    watched = Watched(nano, accumulate)
    for _ in range(3):
        x, before = torch.randn_like(TOTAL), TOTAL
        with counted(nano, "writing a global and a cell", breaks=0):
            same(watched.call(x, when="when a global is written"), x, "the result")
        same(TOTAL, before + x, "the global")
        assert last is before, "the cell should hold the very tensor that the global held"


def check_tracing_changes_nothing(nano):
    def talks(x, log):
        log.append(x + 1)
        print(len(log))
        log.append(x * 2)

    def looks_up(x, index, log):
        log.append("tried")
        log.append(x[index])

    x, ours, eagers, watched = matrix(), [], [], Watched(nano, talks)
    same(printed_by(watched.compiled, x, ours), printed_by(talks, x, eagers), "(result, printed)")
    same(ours, eagers, "the list, after a call that was traced twice because of a break,")
    watched.has_graphs(2, "around a `print`")

    watched, log = Watched(nano, looks_up), []
    watched.call(x, torch.tensor([0]), log, when="for a good index")
    try:
        watched.compiled(x, torch.tensor([99]), log)
    except IndexError:
        same(log, ["tried", x[:1], "tried"], "the list after the graph has raised")
    else:
        raise AssertionError("a bad index should raise IndexError")
