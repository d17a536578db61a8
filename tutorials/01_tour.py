# %% [markdown]
# # 1. A tour
#
# **How can one line, `compile(f)`, make a PyTorch function faster without changing what it does?**
#
# This chapter follows one function through every stage. It assumes that you know Python and have
# used PyTorch. It takes about half an hour, and the exercises a quarter. At each **Predict**,
# decide on an answer before you run the cell, or read on.

# %% tags=["remove-cell"]
from importlib.util import find_spec

SOURCE = ""  # On a hosted service: the course's git+https://, https:// or file:// URL.
if not (find_spec("course") and find_spec("minidynamo")):
    assert SOURCE, "The course is not installed. Set SOURCE, or see the course's README."
    # %pip install --quiet "{SOURCE}" "{SOURCE}#subdirectory=tutorials"

# %%
import torch
from course import draw, ops_of, quote, race, show

import minidynamo

torch.manual_seed(0)
torch.set_num_threads(1)  # So that the timings compare memory traffic, and nothing else.


def gelu(x):
    inner = 0.79788456 * (x + 0.044715 * x * x * x)
    return 0.5 * x * (1 + torch.tanh(inner))


# %% [markdown]
# ## What is slow
#
# PyTorch runs each operation as Python reaches it, and cannot know what comes next. So each
# operation reads its operands from memory and writes a whole new tensor back.
#
# **Predict:** how many tensors does one call of `gelu` write, to return one?


# %%
class CountWrites(torch.overrides.TorchFunctionMode):
    tensors = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.tensors += 1
        return function(*args, **(kwargs or {}))


x = torch.randn(2**22)
with CountWrites() as written:
    gelu(x)
print(f"{written.tensors} tensors of {x.nbytes // 2**20} MiB each")

# %% [markdown]
# ## A compiler by hand
#
# To do better we must see the whole computation before any of it runs. The simplest way is to call
# the function on an impostor that writes down what is done to it. What it writes is a *graph*.


# %%
class Impostor:
    def __init__(self, name, lines):
        self.name, self.lines = name, lines

    def __repr__(self):
        return self.name

    def record(self, expression):
        result = Impostor(f"v{len(self.lines)}", self.lines)
        self.lines.append(f"{result} = {expression}")
        return result

    def __add__(self, other):
        return self.record(f"{self} + {other}")

    def __mul__(self, other):
        return self.record(f"{self} * {other}")

    def __gt__(self, other):
        return self.record(f"{self} > {other}")

    def sum(self):
        return self.record(f"{self}.sum()")

    __radd__, __rmul__ = __add__, __mul__

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return args[0].record(f"torch.{function.__name__}({args[0]})")


def trace(function):
    lines = []
    result = function(Impostor("x", lines))
    source = "\n    ".join(["def graph(x):", *lines, f"return {result}"])
    namespace = {"torch": torch}
    exec(source, namespace)
    return source, namespace["graph"]


source, graph = trace(gelu)
print(source)

# %% [markdown]
# Every line of this graph works element by element. So we may run all of it on a small *tile* of
# `x`, then on the next. The tensors in between are now small enough to stay in the processor's
# cache. That is *fusion*.
#
# **Predict:** the tiled version does the same arithmetic, plus a Python loop. Is it slower?


# %%
def tiled(x, size=2**15):
    result = torch.empty_like(x)
    for start in range(0, len(x), size):
        result[start : start + size] = graph(x[start : start + size])
    return result


race({"eager": gelu, "by hand": tiled}, x)

# %% [markdown]
# ## Where the impostor lies
#
# The impostor hears of operations on itself, and of nothing else that the function does.
#
# **Predict:** `shift` reads a global and branches on its data. What does its graph return for
# negative input? And after `OFFSET` has changed?

# %%
OFFSET = 1


def shift(x):
    y = x + OFFSET
    if x.sum() > 0:
        return y * 2
    return y * -1


def compare(name, function):
    global OFFSET
    for OFFSET, value in [(1, 3.0), (1, -3.0), (10, 3.0)]:
        expected, actual = shift(torch.tensor(value)), function(torch.tensor(value))
        verdict = "right" if actual == expected else f"WRONG, should be {expected}"
        print(f"{name}: OFFSET={OFFSET}, x={value} gives {actual}: {verdict}")
    OFFSET = 1


compare("by hand", trace(shift)[1])
compare("minidynamo", minidynamo.compile(shift))

# %% [markdown]
# ## Ours
#
# minidynamo does not call the function to trace it. It interprets the function's *bytecode*, so it
# also sees the read of `OFFSET` and the `if`. It has an answer for each:
#
# - A **guard** is a check of something that the graph assumes. Guards run before every call, and
#   when one fails, the function is compiled again.
# - A **graph break** ends the graph at something that no graph can hold. Python runs that one
#   instruction, and tracing **resumes** after it with a new graph.
#
# `explain` compiles a call and tells what happened. `again` adds another call to the story.
#
# **Predict:** how many graphs does `shift` have after one call? After both sides of the `if` have
# run? After a third call like the first?

# %%
positive = torch.ones(4)
explanation = minidynamo.explain(shift, backend="numpy")(positive)
print(explanation.summary)
print(explanation.again(-positive).summary)
print(explanation.again(positive).summary)

# %% [markdown]
# Here is the whole story. Find the guard on `OFFSET`, the break, and the two resume points. The
# *rewritten frame* is what runs in place of your function from now on. If its graph raises,
# `recover` runs the original code instead, so that the error comes from the right line.

# %%
print(explanation)

# %% [markdown]
# Each stage also has a diagram. A notebook shows it below the cell, and a script saves it in
# `out/`.

# %%
draw(explanation.diagram("graph"), "01_graphs")

# %% [markdown]
# **Predict:** which guard fails when `OFFSET` changes, and which of the graphs is traced again?

# %%
OFFSET = 10
explanation.again(positive)
for recompile in explanation.recompiles:
    print(f"{recompile.frame}:", *recompile.failures)
print(explanation.summary)
OFFSET = 1

# %% [markdown]
# ## From a graph to a kernel
#
# The graph goes to a *backend*. Ours *lowers* it to ATen, the operators that PyTorch itself is made
# of. It takes those apart into loops over *primitives*, such as one `mul` of two numbers, and fuses
# the loops. Each loop that is left is printed as a NumPy function, called a *kernel*.
#
# **Predict:** how many loops do the operations of `gelu` become?

# %%
explanation = minidynamo.explain(gelu)(x)
show(explanation.text("aten"))
for kernel in explanation.kernels:
    show(kernel.loops, "text")
    show(kernel.source)

# %% [markdown]
# One. It is the tiling that you did by hand, with two refinements: the tiles reuse their scratch
# memory, and `@tiled` spreads them over as many threads as torch may use.

# %%
race({"eager": gelu, "by hand": tiled, "minidynamo": minidynamo.compile(gelu)}, x)

# %% [markdown]
# All of these stages are called from one method. Read it for its outline: trace, call the backend,
# build the guards, and install the result in a cache.

# %%
quote("minidynamo.driver.Compiler.compile")

# %% [markdown]
# ## The real thing
#
# In PyTorch the tracer is called TorchDynamo, lowering is AOTAutograd, and the code generator is
# Inductor. A backend is any function that takes a graph and returns something to call. It has the
# same signature in both systems, so one function can spy on either.
#
# **Predict:** does `torch.compile` cut `shift` in the same places?


# %%
def spy(graph_module, example_inputs):
    print("   ", ops_of(graph_module))
    return graph_module.forward


for system in (minidynamo, torch):
    print(f"{system.__name__}.compile")
    compiled = system.compile(shift, backend=spy)
    for each in (positive, -positive):
        torch.testing.assert_close(compiled(each), shift(each))

# %% [markdown]
# It does. Later chapters make this comparison with `under_both`, and find places where it does not.
#
# ## Exercises
#
# Write your answers in `tutorials/exercises/01_tour.py`, and check them with
# `python tutorials/check.py 1`.
#
# 1. **`shift`**: rewrite it so that it is one graph.
# 2. **`tiled_mean`**: tile a computation that ends in a mean. What must a compiler know about an
#    operation before it may fuse it?
#
# One thing is still unexplained. We never changed `shift`, so how did other code come to run in
# its place? That is chapter 2.
