"""The checks for step 6, calls and modules."""

import sys
from pathlib import Path

import torch
from torch import nn

sys.path.append(str(Path(__file__).parent))

from nano_checking import Watched, counted, matrix, number, printed_by, same


def in_one_graph(nano, watched, *args, when, graphs):
    with counted(nano, f"the call {when}", breaks=0):
        watched.agrees(*args, when=when)
        watched.has_no_break(when)
        watched.has_graphs(graphs, when)


def check_calls(nano):
    default = number()

    def affine(x, scale=default, *rest, shift=1, **more):
        return x * scale + shift + len(rest) - len(more)

    def power(x, n):
        return x if n == 1 else x * power(x, n - 1)

    def calls(x):
        parts = [affine(x, i, 0, 0, other=1) for i in range(45)]
        return affine(x), affine(shift=x, x=2), parts[-1], (lambda y: power(y, 3) - x)(x + 1)

    watched, x = Watched(nano, calls), matrix()
    in_one_graph(nano, watched, x, when="with every kind of argument", graphs=1)
    affine.__defaults__ = (default + 1,)
    in_one_graph(nano, watched, x, when="after a default has changed", graphs=2)
    affine.__kwdefaults__["shift"] = number()
    in_one_graph(nano, watched, x, when="after a keyword's default has changed", graphs=3)


def check_what_cannot_be_inlined(nano):
    def talks(x):
        x = x.sin()
        print("inside")
        return x.cos()

    def outer(x):
        return talks(x + 1) * 2

    def count_down(n):
        return count_down(n - 1) + 1 if n else 0

    watched, x = Watched(nano, outer), matrix()
    same(printed_by(watched.compiled, x), printed_by(outer, x), "(result, printed)")
    watched.has_graphs(4, "when a callee breaks")
    watched = Watched(nano, lambda x: (x + 1) * count_down(45))
    watched.agrees(x, when="of a recursion that is too deep to inline", graphs=2)


def check_objects(nano):
    class Scaler:
        factor = number()

        @property
        def twice(self):
            return self.factor * 2

        @staticmethod
        def negated(x):
            return -x

        def apply(self, x):
            return x * self.twice

        def __len__(self):
            return 3

        def __call__(self, x, shift):
            return self.apply(x) + shift

    watched, x = Watched(nano, lambda x, s: s(x, shift=len(s))), matrix()
    in_one_graph(nano, watched, x, Scaler(), when="with methods and a property", graphs=1)
    Scaler.factor += 1
    in_one_graph(nano, watched, x, Scaler(), when="after the class has changed", graphs=2)
    Scaler.__len__ = lambda self: 4
    in_one_graph(nano, watched, x, Scaler(), when="after `__len__` was replaced", graphs=3)
    Watched(nano, lambda x, s: s.negated(x + 1)).agrees(x, Scaler(), when="of a static method")

    class Nothing:
        def __get__(self, instance, owner):
            return None

    Scaler.nothing = Nothing()
    watched = Watched(nano, lambda x, s: x + 1 if s.nothing is None else x - 1)
    watched.agrees(x, Scaler(), when="of an attribute that a `__get__` computes")


def check_modules(nano):
    x = matrix()

    def make():
        return nn.Sequential(nn.Linear(x.shape[1], 4), nn.Tanh(), nn.Dropout(1.0), nn.LayerNorm(4))

    watched, model = Watched(nano, lambda model, x: model(x)), make().eval()
    in_one_graph(nano, watched, model, x, when="of a module", graphs=1)
    in_one_graph(nano, watched, make().eval(), x, when="of a module of the same kind", graphs=1)
    in_one_graph(nano, watched, model.train(), x, when="in training mode", graphs=2)
    model[1] = nn.ReLU()
    in_one_graph(nano, watched, model.eval(), x, when="after a layer was replaced", graphs=3)
    model[0].register_forward_hook(lambda module, args, output: output + torch.arange(4))
    same(watched.compiled(model, x), model(x), "the result after a hook was added")
