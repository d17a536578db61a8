# %% [markdown]
# # 13. A research project
#
# **You have an idea for making models faster. How do you try it in an afternoon, and find out
# whether it is any good?**
#
# This chapter assumes chapters 8a to 10. It takes an hour and a half, and the exercises an hour.
# It adds a pass, an op, a backend, a pattern and a target, and edits no file of minidynamo.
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
import torch.nn.functional as F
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
# A pass is a function that edits a graph. `passes` says at which level it runs, from `"torch"` down
# to `"loops"`. We begin with `"aten"`, the last graph before kernels are made.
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
# ## A second idea: less memory
#
# ### A pattern
#
# Attention that is written by hand saves its weights for the backward pass, and they grow with the
# square of the length. `scaled_dot_product_attention` does not. To find one and put in the other,
# we need write no pass: `replace_pattern` makes it of two plain functions. The layer below spells
# attention differently, and has other sizes than the examples.
#
# **Predict:** at the level `"aten"`, the backward graph has been made already. What will the
# pattern find there?


# %%
def attention(q, k, v, scale):
    return (q @ k.mT * scale).softmax(-1) @ v


def fused(q, k, v, scale):
    return F.scaled_dot_product_attention(q, k, v, scale=scale)


def layer(tokens, weights):
    q, k, v = (tokens @ each for each in weights[:3])
    scores = torch.einsum("bhqd,bhkd->bhqk", q, k) / 4
    return gelu(torch.matmul(F.softmax(scores, dim=3), v) @ weights[3]).square().mean()


examples = [*torch.randn(3, 2, 2, 4, 8), 0.3]
inputs = torch.randn(2, 4, 256, 16), (torch.randn(4, 16, 16) / 4).requires_grad_()
stories = {}
for level in ("aten", "forward"):
    fuse = extend.replace_pattern(attention, fused, examples)
    stories[level] = minidynamo.explain(layer, passes={level: fuse})(*inputs)
    print(f"{level}: {stories[level].saved_bytes:,} bytes saved\n  {fuse}")

# %% [markdown]
# Nothing that it may replace: the backward graph needs the softmax. A pass at the level `"forward"`
# runs before autograd, which then differentiates what the pass has left.
#
# ### A budget
#
# Chapter 10's minimum cut recomputes only what is nearly free. Under a budget it goes on to
# costlier ops, until what is saved fits. A *profile* measures the price: it has the time, the bytes
# and the arithmetic of each kernel and library op.
#
# **Predict:** with a budget of nothing, the whole forward pass runs twice. Is the peak memory zero?

# %%
usual = stories["forward"].saved_bytes
for budget in (usual, usual // 2, 0):
    with minidynamo.config.patch(memory_budget=budget):
        story = minidynamo.explain(layer, passes={"forward": fuse})(*inputs)
        profile = story.profile(*inputs)
    costs = f"{profile.flops / 1e6:.0f} MFLOPs, peak {profile.peak_bytes:,}"
    print(f"budget {budget:>7,}: {story.saved_bytes:>7,} saved, {costs}")

# %% [markdown]
# No, it has not moved. A budget limits what waits between the two passes, and what is recomputed
# needs memory too. That pays in a deep model, whose backward pass needs one layer at a time. The
# pattern does lower the peak, and the profile shows which tensors it has done away with:

# %%
profiles = {level: story.profile(*inputs) for level, story in stories.items()}
for level, profile in profiles.items():
    largest = max(profile.rows, key=lambda row: row.bytes or 0)
    print(f"{level}: peak {profile.peak_bytes:,}; most bytes: {largest.name}, {largest.bytes:,}")

# %% [markdown]
# ## A third: another language
#
# A *target* only prints loops. Tracing, lowering, fusion and the backward pass come with it, and
# whatever it has no spelling for is left to ATen. This one prints Python, for `+` and `*`.

# %%
SPELLINGS = {"add": "{0} + {1}", "mul": "{0} * {1}", "constant": "float('{value}')"}
SPELLINGS |= {"load": "{buffer}[{index}]", "store": "{buffer}[{index}] = {0}"}


def print_python(kernel, signature):
    lines = [f"{buffer.name} = flat({buffer.name})" for buffer in signature.buffers]
    for axis, size in enumerate(kernel.sizes):
        lines.append("    " * axis + f"for i{axis} in range({signature.spell(size)}):")
    for number, statement in enumerate(kernel.body):
        name = "" if statement.op == "store" else f"v{number} = "
        text = extend.spell(statement, signature, SPELLINGS)
        lines.append("    " * len(kernel.sizes) + name + text)
    head = f"def {signature.name}({', '.join(signature.parameters)}):"
    return "from minidynamo.extend import flat\n" + "\n    ".join([head, *lines])


extend.register_target("python", print_python, SPELLINGS, dtypes=[torch.float32], reserved=["flat"])
printed = minidynamo.explain(gelu, backend="python", check=True)(x[:100])
show(printed.kernels[-1].source)
print("left to ATen:", printed.kernels[0].refusals[0].op)

# %% [markdown]
# `extend.conformance("python")` would run the cases that our own targets are tested on. The
# repository's `examples/` has these three experiments at full size, each a page that you can start
# from: `fuse_attention.py`, `memory_budget.py` and `fourth_target.py`.
#
# ## The real thing
#
# The op is already PyTorch's, and a backend has the same signature there. So the first experiment
# runs under the real Dynamo as it is:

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
# | `passes={"joint": ...}` | `torch._inductor.config.joint_custom_post_pass` |
# | `replace_pattern` | `register_replacement`, in `torch/_inductor/pattern_matcher.py` |
# | `config.memory_budget` | `torch._functorch.config.activation_memory_budget`, which is a share |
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
