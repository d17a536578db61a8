"""The checks for step 3, guards."""

import copy
import gc
import math
import random
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import torch

sys.path.append(str(Path(__file__).parent))

from nano_checking import Watched, matrix, number, same

SCALE = 1


def check_tensors(nano):
    def describe(x):
        facts = {"dtype": x.dtype, "contiguous": x.is_contiguous(), "grad": x.requires_grad}
        return x * x.shape[0], facts

    watched, x = Watched(nano, describe), matrix()
    watched.agrees(x, when="at first", graphs=1)
    watched.agrees(torch.randn_like(x), when="for other data in the same shape", graphs=1)
    watched.agrees(x[1:], when="for another shape", graphs=2)
    watched.agrees(x.double(), when="for another dtype", graphs=3)
    watched.agrees(x.T.contiguous().T, when="for other strides", graphs=4)
    watched.agrees(x.clone().requires_grad_(), when="for a tensor that requires grad", graphs=5)
    watched.agrees(x + 1, when="for the first kind of tensor again", graphs=5)


def check_constants(nano):
    n, x = random.randint(2, 99), torch.arange(1, 5)
    watched = Watched(nano, lambda x, n: 1 / (x * n) if n == 0 else x * n)
    for count, value in enumerate([n, n + 1, float(n), 0.0, -0.0, math.nan], 1):
        watched.agrees(x, value, when=f"once the number is {value!r}", graphs=count)
    watched.agrees(x, float("nan"), when="for NaN again", graphs=6)

    watched = Watched(nano, lambda x, items: x * items[0] if items else -x)
    for count, items in enumerate([(), (x + 1,), (n,), (float(n),)], 1):
        watched.agrees(x, items, when=f"once the tuple is {items!r}", graphs=count)


def check_globals_and_objects(nano):
    global SCALE

    def read(x, settings, unused):
        return x * SCALE + settings.shifts[-1]

    watched, x, SCALE = Watched(nano, read), matrix(), number()
    settings = SimpleNamespace(shifts=[1, 2])
    watched.agrees(x, settings, 1, when="at first", graphs=1)
    watched.agrees(x, copy.deepcopy(settings), "a", when="for an equal object", graphs=1)
    watched.agrees(
        x, SimpleNamespace(shifts=[1, 2], more=x), 1, when="for what is not read", graphs=1
    )
    passes_on = Watched(nano, lambda x, tag: tag if (x + 1).ndim else None)
    for tag in (1, 2):
        passes_on.agrees(x, tag, when="for an argument that is only returned", graphs=1)
    SCALE += 1
    watched.agrees(x, settings, 1, when="after a global has changed", graphs=2)
    settings.shifts[1] = number()
    watched.agrees(x, settings, 1, when="after an item of a list has changed", graphs=3)

    def fails(call):
        raise IndexError

    guard = nano.Guard(nano.facts_about, [SimpleNamespace(load=fails)], None)
    assert not guard.holds(None), "a guard whose source cannot be loaded must not hold"
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None, "the guards keep the user's tensor alive"


def check_aliasing(nano):
    a = matrix()
    b = torch.randn_like(a)
    same(nano.aliasing(a, b, a, a.clone(), b), [0, 1, 0, 3, 1], "aliasing(a, b, a, a.clone(), b)")
    watched = Watched(nano, lambda x, y: x * 2 - y)
    watched.agrees(a, a, when="for f(a, a)", graphs=1)
    watched.agrees(a, b, when="for f(a, b) after f(a, a)", graphs=2)
    watched.agrees(b, b, when="for f(b, b) after f(a, a)", graphs=2)


def check_global_state(nano):
    def reads_state(x):
        dtypes = {"default dtype": torch.ones(2).dtype, "dtype of a product": (x @ x.T).dtype}
        return {"requires_grad": (x * 2).requires_grad}, dtypes, x + 1

    watched, x = Watched(nano, reads_state), matrix(requires_grad=True)
    watched.agrees(x, when="at first", graphs=1)
    with torch.no_grad():
        watched.agrees(x, when="under no_grad", graphs=2)
    with torch.autocast("cpu"):
        same(watched.compiled(x), reads_state(x), "the result under autocast")
    torch.set_default_dtype(torch.float64)
    try:
        watched.agrees(x, when="under another default dtype", graphs=3)
    finally:
        torch.set_default_dtype(torch.float32)
