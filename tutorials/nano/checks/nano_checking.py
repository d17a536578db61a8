"""What the checks of nano's steps share."""

import contextlib
import io
import random

import torch
from torch import fx
from torch.utils._pytree import keystr, tree_flatten_with_path


def matrix(**options):
    """Random numbers, in a random shape that is not square."""
    return torch.randn(random.randint(2, 4), random.randint(5, 8), **options)


def number():
    return round(random.uniform(1.5, 4), 3)


def same(actual, expected, what):
    """Fail, and say how, unless two trees of tensors and plain values agree."""
    (leaves, tree), (right_leaves, right_tree) = map(tree_flatten_with_path, (actual, expected))
    assert tree == right_tree, f"{what} is\n{actual!r}\nand should be\n{expected!r}"
    for (path, leaf), (_, right) in zip(leaves, right_leaves, strict=True):
        place = f", at {keystr(path)}," if path else ""
        assert type(leaf) is type(right), f"{what}{place} is {leaf!r}, and should be {right!r}"
        if isinstance(right, torch.Tensor):
            options = {"rtol": 1e-4, "atol": 1e-5, "equal_nan": True}
            torch.testing.assert_close(
                leaf, right, **options, msg=lambda how: f"{what} differs from eager's. {how}"
            )
        else:
            assert leaf == right, f"{what}{place} is {leaf!r}, and should be {right!r}"


def printed_by(function, *args):
    """What a call returns, and what it prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return function(*args), printed.getvalue()


def ops_of(graph_module):
    """The names of a graph's operations, such as "add", whether it is lowered or not."""
    targets = [node.target for node in graph_module.graph.nodes if node.op.startswith("call")]
    return [getattr(target, "__name__", target).partition(".")[0] for target in targets]


def captured(function):
    """A graph such as the front end makes, of a function that returns a tuple of tensors."""
    return fx.symbolic_trace(function)


def reasons_for_breaks(compiled):
    """Those in the first segment of each function."""
    entries = [each for cache in compiled._compiler.caches.values() for each in cache.all_entries]
    return [each.rewritten.reason for each in entries if each.rewritten and each.rewritten.reason]


class Watched:
    """A function that the student's nano has compiled, with a backend that counts."""

    def __init__(self, nano, function):
        self.function, self.graphs, self.runs = function, [], 0
        self.compiled = nano.compile(function, backend=self.backend)

    def backend(self, graph_module, example_inputs):
        def run(*inputs):
            self.runs += 1
            return graph_module.forward(*inputs)

        self.graphs.append(graph_module)
        return run

    def call(self, *args, when):
        """Call it, and insist that a graph runs."""
        before = self.runs
        result = self.compiled(*args)
        assert self.runs > before, f"no graph ran {when}: the call was left to Python"
        return result

    def has_no_break(self, when):
        reasons = reasons_for_breaks(self.compiled)
        assert not reasons, f"the graph breaks {when}: {reasons[0]}"

    def agrees(self, *args, when, graphs=None):
        """Compare a call with eager's. `graphs` is how many there should be by then, in all."""
        same(self.call(*args, when=when), self.function(*args), f"the result {when}")
        if graphs is not None:
            self.has_graphs(graphs, when)

    def has_graphs(self, count, when):
        listed = [ops_of(each) for each in self.graphs]
        assert len(listed) == count, f"there should be {count} graphs {when}, but they are {listed}"


@contextlib.contextmanager
def counted(nano, what, **expected):
    """Insist that some of `nano.stats` grow by so much."""
    before = nano.stats.copy()
    yield
    for name, count in expected.items():
        found = nano.stats[name] - before[name]
        assert found == count, f'{what} should add {count} to stats["{name}"], but adds {found}'
