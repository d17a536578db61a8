"""For each kind of graph break, a function that meets it, and one that follows the remedy.

They are named after the kind. catalogue.py runs each on `torch.arange(4.0, requires_grad=True)`.
"""

import functools
import logging

import numpy as np
import torch
import torch.utils.checkpoint

import minidynamo


def requested(x):
    minidynamo.graph_break()
    return x + 1


def data_branch(x):
    return x * 2 if x.sum() > 0 else x - 1


def data_branch_mended(x):
    return torch.where(x.sum() > 0, x * 2, x - 1)


def tensor_data(x):
    return x[x > 1].sum()


def tensor_data_mended(x):
    return (x * (x > 1)).sum()


def tensor_kind(x):
    return x.to("meta").shape


def tensor_op(x):
    return torch.randn(4, generator=torch.default_generator) * x


def array_op(x):
    return np.unique(x.detach().numpy())


def overlap(x, views=(lambda whole: (whole[1:], whole[:-1]))(np.ones(5))):  # noqa: B008
    tail, head = views
    tail += 1
    return head * 2


def error_after_write(x, big=torch.zeros(100_000)):  # noqa: B008
    big += 1
    return big[x.long()]


def shared_state(x, jobs=[1.0, 2.0] * 9, total=torch.zeros(4)):  # noqa: B008
    job = jobs.pop()
    total += x.detach() * job


@torch.library.custom_op("manual::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    print("doubling")
    return x * 2


doubled.register_fake(torch.empty_like)


def custom_op(x, log=[]):  # noqa: B006
    log.append("doubling")
    return doubled(x.detach())


def custom_op_mended(x, log=[]):  # noqa: B006
    y = doubled(x.detach())
    log.append("doubled")
    return y


def finalizer(x, streams=[(n for n in range(3)) for _ in range(9)]):  # noqa: B006
    streams.pop()
    return x + 1


def unknown_call(x):
    print("doubling")
    return x * 2


def unknown_call_mended(x):
    if not minidynamo.is_compiling():
        print("doubling")
    return x * 2


def library_call(x):
    return torch.vmap(lambda row: row @ row)(x.view(2, 2))


def library_call_mended(x):
    return (x.view(2, 2) ** 2).sum(1)


LOGGER = logging.getLogger("manual")
LOGGER.addHandler(logging.NullHandler())


def logger_on(x):
    LOGGER.warning("doubling")
    return x * 2


def logger_on_mended(x):
    LOGGER.debug("doubling")
    return x * 2


def cache_miss(x):  # causal_mask is under functools.cache.
    return x @ causal_mask(len(x))


@functools.cache
def causal_mask(length):
    return torch.ones(length, length).tril()


def python(x):
    class Doubled:
        value = x * 2

    return Doubled.value


def outside_iterator(x, factors=iter(range(1, 100))):  # noqa: B008
    return x * next(factors)


def changing_value(x):
    for name in ("a", "bb", "ccc", "dddd", "eeeee"):
        minidynamo.graph_break()
        x = x * len(name)
    return x


def outlives(x):
    return (x * factor for factor in (2, 3))


def outlives_mended(x):
    return [x * factor for factor in (2, 3)]


def autograd(x):
    (x * x).sum().backward()


def checkpoint(x):
    return torch.utils.checkpoint.checkpoint(lambda y: y / y.sum().item(), x, use_reentrant=False)


def backward(x):
    hidden = x.sin()
    hidden.register_hook(lambda gradient: print(gradient))
    return hidden * 2


def backward_mended(x):
    hidden = x.sin()
    hidden.register_hook(lambda gradient: gradient.clamp(-1, 1))
    return hidden * 2


def control_flow(x):
    return torch.cond(x.sum() > 0, lambda: x[1:] * 2, lambda: x * 3)


def control_flow_mended(x):
    return torch.cond(x.sum() > 0, lambda: x * 2, lambda: x * 3)


def inlining(x):  # Under config.patch(inlining=False).
    return data_branch_mended(x)


def limit(x, depth=200):
    return limit(x + 1, depth - 1) if depth else x
