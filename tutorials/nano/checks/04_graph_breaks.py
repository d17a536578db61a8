"""The checks for step 4, graph breaks."""

import random
import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parent))

from nano_checking import Watched, matrix, number, ops_of, printed_by, reasons_for_breaks, same


def check_print(nano):
    shift = number()

    def talks(x, word):
        z, a = x.sin() + shift, x.cos()
        print(word, z.shape)
        return z * shift - a

    watched, x = Watched(nano, talks), matrix()
    for _ in range(3):
        args = torch.randn_like(x), [random.random()]
        same(printed_by(watched.compiled, *args), printed_by(talks, *args), "(result, printed)")
    found, expected = list(map(ops_of, watched.graphs)), [["sin", "add", "cos"], ["mul", "sub"]]
    assert found == expected, f"the graphs are {found}, and should be {expected}"
    assert watched.runs == 6, f"three calls should run six graphs, but ran {watched.runs}"
    (start,) = watched.compiled._compiler.caches.values()
    names = start.all_entries[0].rewritten.point.locals
    assert names == ("a", "word", "x", "z"), f"the locals that are handed over are {names}"


def check_branch_on_data(nano):
    def choose(x):
        y = x * 2
        return y + (y.sin() if y.sum() > 0 else y.cos())

    watched, x = Watched(nano, choose), matrix().abs()
    watched.agrees(x, when="for a positive sum", graphs=2)
    watched.agrees(-x, when="for a negative sum", graphs=3)
    watched.agrees(x + 1, when="for a positive sum again", graphs=3)


def check_values_are_only_handed_over(nano):
    def passes_on(x, tag):
        y = x + 1
        unused = tag  # noqa: F841
        y.tolist()
        return y * 2

    watched, x = Watched(nano, passes_on), matrix()
    for tag in random.sample(range(100), 3):
        watched.agrees(x, tag, when="for a number that nothing looks at", graphs=2)


def check_loops(nano):
    def halve(x):
        while x.abs().max() > 1:
            x = x / 2
        return x - 1

    def over_rows(x, rows):
        for row in rows:
            x = x + row
            print("turn")
        return x * 2

    watched, x = Watched(nano, halve), matrix()
    watched.agrees(x * 1e6, when="of a loop with a break in each turn")
    assert len(watched.graphs) <= 3, f"each turn compiles again: {len(watched.graphs)} graphs"
    assert watched.runs > 15, f"each turn should run a graph, but only {watched.runs} ran"

    watched, rows = Watched(nano, over_rows), list(torch.randn(12, *x.shape))
    what = "(result, printed) of a `for` loop, whose iterator is live at the break,"
    same(printed_by(watched.compiled, x, rows), printed_by(over_rows, x, rows), what)
    watched.has_graphs(3, "(the first turn, in which `row` is not yet bound; the others; the end)")
    assert watched.runs == 13, f"twelve turns and the end should run 13 graphs, not {watched.runs}"


def check_exceptions(nano):
    def careful(x, text):
        x = x + 1
        try:
            x = x * int(text)
        except ValueError:
            x = x.cos()
        return x

    watched, x = Watched(nano, careful), matrix()
    watched.agrees(x, "no number", when="when the handler runs", graphs=2)
    watched.agrees(x, str(random.randint(2, 9)), when="when nothing is raised", graphs=3)
    reasons = reasons_for_breaks(watched.compiled)
    assert "no number" in str(reasons[:1]), f"the reason for the break is {reasons[:1]}"
