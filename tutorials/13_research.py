# %% [markdown]
# # 13. A research project
#
# **You have an idea for making models faster. How do you try it in an afternoon, and find out
# whether it is any good?**
#
# This chapter assumes chapters 8a to 10. It takes about an hour, and the exercises as long again.
# It adds a pass, an op and a backend, and edits no file of minidynamo.
#
# The idea: `tanh` is the costly part of GELU, and a network may not need its last digits. A ratio
# of two polynomials is a few multiplications and one division. Is that faster, and how wrong is it?

# %% tags=["remove-cell"]
from importlib.util import find_spec

SOURCE = ""  # On a hosted service: the course's git+https://, https:// or file:// URL.
if not (find_spec("course") and find_spec("minidynamo")):
    assert SOURCE, "The course is not installed. Set SOURCE, or see the course's README."
    # %pip install --quiet "{SOURCE}" "{SOURCE}#subdirectory=tutorials"

# %%
import timeit

import torch
from course import available, draw, ops_of, quote, race, report, show

import minidynamo
from minidynamo import extend

torch.manual_seed(0)
aten = torch.ops.aten


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * x * x * x)))


def rational(x, where=torch.where):
    x = where(x > 3, 3, where(x < -3, -3, x))
    return x * (27 + x * x) / (27 + 9 * x * x)


x = torch.randn(2**20)
print(f"the greatest error is {(rational(3 * x) - torch.tanh(3 * x)).abs().max():.4f}")

# %% [markdown]
# ## By hand: edit the graph
#
# A backend is handed a graph, and may do as it likes with it. This is the smallest possible pass.
#
# **Predict:** the three functions below all compute `tanh`. In which does the pass find it?


# %%
def by_hand(graph_module, example_inputs):
    found = graph_module.graph.find_nodes(op="call_function", target=torch.tanh)
    for node in found:
        node.target = rational
    graph_module.recompile()
    print(f"  replaced {len(found)}")
    return graph_module.forward


spellings = (lambda x: torch.tanh(x), lambda x: x.tanh(), lambda x: (x + 0).tanh_())
for function in spellings:
    minidynamo.compile(function, backend=by_hand)(x)

# %% [markdown]
# Only in the first. The traced graph has each operation as the user spelled it. After lowering
# there is one spelling, there are no writes, and the backward pass is there too. Most passes belong
# there.
#
# ## Ours
#
# ### An op
#
# We give the approximation a name in torch's own registry, so that it can be a node of an ATen
# graph. `register_fake` says what it returns, for tracing without data.


# %%
@torch.library.custom_op("course::fast_tanh", mutates_args=())
def fast_tanh(x: torch.Tensor) -> torch.Tensor:
    return rational(x)


@fast_tanh.register_fake
def fake_tanh(x):
    return torch.empty_like(x)


# %% [markdown]
# ### A pass
#
# A pass is a function that edits a graph. `passes` says at which level it runs: `"torch"`, `"aten"`
# or `"loops"`.
#
# **Predict:** `gelu` was one kernel. How many is it with the new op in its middle?


# %%
def approximate_tanh(graph_module):
    for node in graph_module.graph.find_nodes(op="call_function", target=aten.tanh.default):
        node.target = torch.ops.course.fast_tanh.default


passes = {"aten": [approximate_tanh]}
for function in spellings:
    lowered = minidynamo.explain(function, backend="aten", passes=passes)(x).text("aten")
    print("found:", "fast_tanh" in lowered)

before = minidynamo.explain(gelu, backend="numpy")(x)
opaque = minidynamo.explain(gelu, backend="numpy", passes=passes)(x)
show(str(before.diff(opaque)), "diff")
draw(opaque.diagram("fusion"), "13_opaque")

# %% [markdown]
# Two, and more memory traffic than before. The compiler knows nothing of what the op does, so it
# can only call it. Had we timed this, we would have dropped the idea for the wrong reason.
#
# ### A rule
#
# A rule says what an op is in terms of primitives. It is run on the lazy values of chapter 8b,
# which have the same arithmetic as tensors, so `rational` itself will do. The built-in ops have
# rules of just this kind:

# %%
quote("minidynamo.nn.decompositions.activations.silu")


# %%
@extend.elementwise(fast_tanh)
def fast_tanh_rule(x):
    return rational(x, extend.where)


after = minidynamo.explain(gelu, backend="numpy", passes=passes)(x)
show(str(opaque.diff(after)), "diff")
show(after.kernels[0].source)

# %% [markdown]
# One kernel again, with no `tanh` in it.
#
# ### Is it right?
#
# With `check=True`, each call is also run without the compiler's changes, and the first difference
# is traced to the pass or kernel that made it. Turn it on for any pass that is meant to be exact.
# Ours is not, and check mode says so:

# %%
try:
    minidynamo.compile(gelu, passes=passes, check=True)(x)
except minidynamo.CheckError as error:
    print(error)

# %% [markdown]
# For an approximation, the question is whether it matters for the task. Here is a small one: fit a
# curve, from the same starting weights, with and without the pass.
#
# **Predict:** the op has no derivative. Why does training work at all?


# %%
def loss_of(points, up, bias, down):
    return (gelu(points * up + bias) @ down - torch.sin(2 * points)).square().mean()


def train(function, steps=300):
    torch.manual_seed(0)
    points = torch.linspace(-2, 2, 64)[:, None]
    weights = [torch.randn(shape).requires_grad_() for shape in ((1, 32), (32,), (32, 1))]
    optimizer = torch.optim.Adam(weights, lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        function(points, *weights).backward()
        optimizer.step()
    return function(points, *weights).item()


print(f"untrained:   {train(loss_of, steps=0):.4f}")
print(f"exact:       {train(loss_of):.4f}")
print(f"approximate: {train(minidynamo.compile(loss_of, backend='numpy', passes=passes)):.4f}")

# %% [markdown]
# An ATen pass runs after the backward graph has been made. That graph has the derivative of the
# real `tanh`, which is `1 - y * y`, and now applies it to our `y`.
#
# ### Is it faster?
#
# Change one thing at a time. The baseline is not eager, but the same backend without the pass.
#
# **Predict:** the pass turns one primitive into about a dozen. On which target could that pay?

# %%
targets = ["numpy", "c"] if available("c") else ["numpy"]
for target in targets:
    exact, approximate = (minidynamo.compile(gelu, backend=target, passes=p) for p in ({}, passes))
    race({f"{target}, exact": exact, f"{target}, approximate": approximate}, x, tolerance=0.05)

# %% [markdown]
# In NumPy each primitive is a pass over a tile, and `np.tanh` is already vectorised, so a dozen
# cheap ones may well cost more. In C they stay in registers. Your own numbers decide, and another
# machine may decide otherwise.
#
# ### A backend
#
# So let the compiler measure. This backend compiles a graph in several ways, times each on the
# example inputs, and keeps the best. That is *autotuning*. It runs the graph many times, so it is
# only for graphs that write to no input and draw no random numbers.


# %%
@minidynamo.register_backend
def fastest(graph_module, example_inputs):
    seconds, compiled = {}, {}
    for target in targets:
        for label, chosen in {"exact": {}, "approximate": passes}.items():
            backend, name = minidynamo.get_backend(target, passes=chosen), f"{target}, {label}"
            run = compiled[name] = backend(graph_module, example_inputs)
            seconds[name] = min(timeit.repeat(lambda run=run: run(*example_inputs), number=1))
    best = min(seconds, key=seconds.get)
    print(f"of {len(seconds)} ways to run {len(ops_of(graph_module))} ops, the fastest is: {best}")
    return compiled[best]


race({"eager": gelu, "fastest": minidynamo.compile(gelu, backend="fastest")}, x, tolerance=0.05)

# %% [markdown]
# To show someone what you did, save the whole compilation as one page. It has every stage, and
# steps through the tracing one instruction at a time.

# %%
report(after, "13_report")

# %% [markdown]
# ## The real thing
#
# The op is already PyTorch's, and a backend has the same signature there. So the experiment runs
# under the real Dynamo as it is:

# %%
result = torch.compile(gelu, backend=fastest)(x)
print("close to gelu:", torch.allclose(result, gelu(x), atol=0.05))

# %% [markdown]
# To move it into Inductor, these are the places:
#
# | Here | In PyTorch |
# |---|---|
# | `passes={"torch": ...}` | `torch._inductor.config.pre_grad_custom_pass` |
# | `passes={"aten": ...}` | `torch._inductor.config.post_grad_custom_post_pass` |
# | `extend.elementwise` | `register_lowering`, in `torch/_inductor/lowering.py` |
# | `register_backend` | `torch._dynamo.register_backend` |
#
# ## Exercises
#
# Write your answers in `tutorials/exercises/13_research.py`, and check them with
# `python tutorials/check.py 13`.
#
# 1. **`cancel_negations`**: an exact pass, which check mode must accept.
# 2. **`huber_rule`**: a rule, so that a custom op fuses.
# 3. **`counting_backend`**: a backend that counts the multiplications in matrix products.
#
# That is the end of the course. [Extending](../docs/extending.md) has the other things that you can
# change from outside, and [the architecture](../docs/architecture.md) has an order in which to read
# the source, ours and then PyTorch's.
