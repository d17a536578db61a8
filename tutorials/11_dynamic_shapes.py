# %% [markdown]
# # 11. Dynamic shapes
#
# **Each batch of text has another length, and a tensor is guarded on its shape. How can one graph
# serve them all?**
#
# This chapter assumes chapters 3 and 4. It takes about 45 minutes, and the exercises as long again.

# %% tags=["remove-cell"]
from importlib.util import find_spec

SOURCE = ""  # On a hosted service: the course's git+https://, https:// or file:// URL.
if not (find_spec("course") and find_spec("minidynamo")):
    assert SOURCE, "The course is not installed. Set SOURCE, or see the course's README."
    # %pip install --quiet "{SOURCE}" "{SOURCE}#subdirectory=tutorials"

# %%
import operator

import torch
from course import draw, quote, show, torch_logs, under_both

import minidynamo


def average(x):
    return x.sum() / x.shape[0]


# %% [markdown]
# **Predict:** we call `average` on five lengths. How many graphs with `dynamic=False`? How many by
# default?

# %%
for dynamic in (False, None):
    explanation = minidynamo.explain(average, backend="eager", dynamic=dynamic)(torch.ones(4))
    for length in (5, 6, 7, 8):
        explanation.again(torch.ones(length))
    print(f"dynamic={dynamic}: {explanation.graph_count} graphs")
show(explanation.text("graph"))

# %% [markdown]
# Constant sizes make the best code, and most sizes never change. So the first graph is static. Once
# a size has been seen to change, it becomes a *symbol*, here `s0`.
#
# ## By hand: a number that remembers how it was made
#
# Arithmetic on a symbol is easy: build an expression. The trouble is `if length > 8`, for which the
# tracer must choose a side. So a symbol also carries its value in the present call, its *hint*. We
# answer each question from the hint, and keep the question and the answer as a guard.


# %%
class Symbolic:
    def __init__(self, text, hint, guards):
        self.text, self.hint, self.guards = text, hint, guards

    def __repr__(self):
        return self.text

    def __bool__(self):
        self.guards.append(self.text if self.hint else f"not {self.text}")
        return bool(self.hint)

    def __index__(self):  # Python wants the number itself, for `range` or a list's index.
        self.guards.append(f"{self.text} == {self.hint}")
        return self.hint


def arithmetic(sign, function):
    def method(self, other):
        hint = function(self.hint, getattr(other, "hint", other))
        return Symbolic(f"({self} {sign} {other})", hint, self.guards)

    setattr(Symbolic, f"__{function.__name__}__", method)


arithmetic("+", operator.add)
arithmetic("*", operator.mul)
arithmetic("%", operator.mod)
arithmetic(">", operator.gt)
arithmetic("==", operator.eq)

# %% [markdown]
# **Predict:** each of these is traced with `n = 6`. For which other `n` does its trace hold?


# %%
def computes(n):
    return n * 2 + 1


def branches(n):
    return n if n % 2 == 0 else n + 1


def loops(n):
    return sum(range(n))


for function in (computes, branches, loops):
    guards = []
    result = function(Symbolic("n", 6, guards))
    valid = [n for n in range(10) if all(eval(guard, {"n": n}) for guard in guards)]
    print(f"{function.__name__}: returns {result}, under {guards}, so for {valid}")

# %% [markdown]
# Those are the three things that can happen to a symbol. Arithmetic is free. A branch narrows the
# graph to some sizes. And whatever needs the number itself *specialises* it: that fixes the size,
# and makes the graph static again, without any error.
#
# ## Ours
#
# The tracer's `Number` holds a `torch.SymInt`, which torch accepts wherever it takes a size. The
# shapes of fake tensors are then expressions, and a `ShapeEnv` collects the guards. Here is where
# the tracer chooses which sizes are symbols, and its version of `__bool__` and `__index__`.

# %%
quote(
    "minidynamo.tracer.tensor_inputs.dynamic_dimensions",
    "minidynamo.tracer.numbers.truth",
    "minidynamo.tracer.numbers.specialize",
)

# %% [markdown]
# Most questions are asked not by your code, but by the rule that finds an operation's shape.
#
# **Predict:** there is no `if` here. What must be true of the length for this to work, and what is
# the shape of the result?


# %%
def pair_up(x):
    return torch.cat([x, x[1:]])[1:].view(2, -1) + x.view(-1, 2).sum()


def guards_on_sizes(explanation):
    return [
        each for each in map(str, explanation.guards) if ".size(" in each and "dim()" not in each
    ]


explanation = minidynamo.explain(pair_up, backend="eager", dynamic=True)(torch.ones(6))
show(explanation.text("graph"))
print(*guards_on_sizes(explanation), sep="\n")
draw(explanation.diagram("graph"), "11_graph")

# %% [markdown]
# The length must be even, for `x.view(-1, 2)`. Nothing is asked for `view(2, -1)`: sizes are kept
# as polynomials, and `2 * s0 - 2` is even whatever `s0` is.
#
# Every symbolic size is also guarded to be at least 2. A size of 1 broadcasts, and a size of 0 has
# no elements, so nearly every rule would have to ask about them. It is simpler to give those two
# sizes graphs of their own. The remaining guards say the same of `s0 - 1` and `s0 // 2`.
#
# ### When a size is fixed
#
# `explain` names the line that made a symbol a constant.


# %%
def row_by_row(x):
    return sum(x[row] * row for row in range(x.shape[0]))


explanation = minidynamo.explain(row_by_row, backend="eager", dynamic=True)(torch.ones(3, 5))
for fixed in explanation.fixed_sizes:
    print(f"{fixed.condition}, because of {fixed.operation} in: {fixed.location.source}")

# %% [markdown]
# ### In a kernel
#
# A symbol reaches the generated code as an argument. `mark_dynamic` makes one dimension a symbol
# from the first call, and leaves the others constant.

# %%
x = torch.randn(3, 8)
minidynamo.mark_dynamic(x, 0)
explanation = minidynamo.explain(lambda x: (x * x).sum(1), backend="numpy")(x)
show(explanation.text("kernels"))
print(explanation.again(torch.randn(1000, 8)).summary)

# %% [markdown]
# ## The real thing
#
# PyTorch's `ShapeEnv` is in `torch/fx/experimental/symbolic_shapes.py`, and builds its expressions
# with SymPy. It has the same policy, which it calls *automatic dynamic shapes* and *0/1
# specialisation*.
#
# **Predict:** which of the lengths 4, 5, 6, 1 and 7 compile?

# %%
under_both(average, *[(torch.ones(length),) for length in (4, 5, 6, 1, 7)])

# %% [markdown]
# Both compile for 4, 5 and 1. Our symbolic graph asks `x` for its `size`, where Dynamo's takes the
# size as one more input.
#
# **Predict:** the first matrix is square, and the second is not. With `dynamic=True`, does the
# second call compile?

# %%
under_both(average, (torch.ones(4, 4),), (torch.ones(4, 5),), dynamic=True)

# %% [markdown]
# Here they differ. PyTorch gives sizes that happen to be equal one symbol, which it calls *duck
# sizing*, and guards that they stay so. minidynamo makes two sizes one only when an operation needs
# that. Here are PyTorch's guards on the sizes of `pair_up`:

# %%
with torch_logs("guards", keep=r"size\(\)\[0\]"):
    torch.compile(pair_up, backend="eager", dynamic=True)(torch.ones(6))

# %% [markdown]
# ### Sizes that depend on data
#
# How long is `x[x > 0]`? No guard can say, since guards run before the graph, and there is no hint,
# since tracing has no data. In minidynamo such an operation is always a graph break, and by default
# it is one in PyTorch too. But with `fullgraph=True`, or the setting
# `torch._dynamo.config.capture_dynamic_output_shape_ops`, PyTorch makes the size an *unbacked*
# symbol, `u0`: one without a hint, which gets its value while the graph runs.
#
# **Predict:** arithmetic on `u0` is free, as on any symbol. What becomes of a question about it?


# %%
def mean_of_positive(x):
    return x[x > 0].mean()


def with_a_branch(x):
    positive = x[x > 0]
    return positive.mean() if positive.shape[0] > 0 else x.mean()


def with_a_promise(x):
    positive = x[x > 0]
    torch._check(positive.shape[0] > 0)
    return positive.mean() if positive.shape[0] > 0 else x.mean()


x = torch.arange(-2.0, 3.0)
print("minidynamo:", minidynamo.explain(mean_of_positive, backend="eager")(x).summary)
for function in (mean_of_positive, with_a_branch, with_a_promise):
    try:
        torch.compile(function, backend="eager", fullgraph=True)(x)
        print(f"torch, {function.__name__}: one graph")
    except torch._dynamo.exc.UserError as error:
        print(f"torch, {function.__name__}:", str(error).partition(" (unhinted")[0])

# %% [markdown]
# There is no hint to answer it from, so tracing fails. `torch._check` supplies the answer as a
# promise, which the graph checks when it runs: a broken promise is an error, and not a recompile.
# Shape rules ask such questions too ("is this size 1, so that it broadcasts?"), and each must be
# written to do without the answer. That is the work which minidynamo leaves out.
#
# ## Exercises
#
# Write your answers in `tutorials/exercises/11_dynamic_shapes.py`, and check them with
# `python tutorials/check.py 11`.
#
# 1. **`broadcast`**: write the shape rule for broadcasting, with no more guards than it needs.
# 2. **`causal_mean`**: this function fixes its length. Make one graph serve every length.
