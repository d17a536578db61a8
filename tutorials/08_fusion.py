# %% [markdown]
# # 8. Lowering and fusion
#
# **We have a graph, and running it saves only some Python. Where does the speed come from?**
#
# This chapter assumes chapters 1 and 3, and a little NumPy. It takes about an hour, and the
# exercises as long again. Its last section runs Inductor, which needs a C++ compiler, and takes
# about half a minute the first time.

# %%
import numpy as np
import torch
import torch.nn.functional as F
from course import draw, inductor_available, quote, race, show
from torch.utils._python_dispatch import TorchDispatchMode

import minidynamo

# %% [markdown]
# ## Lowering: fewer operations, and no writes
#
# The tracer's graph holds whatever the user called, and torch has thousands of functions. Beneath
# them all is *ATen*, a smaller set of operators. A *dispatch mode* hears of each one that runs, so
# *lowering* a graph is just running it under such a mode, on fake tensors.
#
# **Predict:** how many ATen operators are behind `F.linear`? Behind `y[0] += 1`?


# %%
class PrintOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        print(" ", operator)
        return operator(*args, **(kwargs or {}))


def layer(x, weight, bias):
    y = F.linear(x, weight, bias)
    y[0] += 1
    return y


inputs = torch.ones(2, 3), torch.ones(4, 3), torch.ones(4)
with PrintOperators():
    layer(*inputs)

# %% [markdown]
# Two and four: Python reads `y[0]`, adds in place, and then assigns the sum to `y[0]` again.
#
# `add_` writes into a view of `y`, and so changes `y` behind the graph's back: no edge leads from
# it to the result. A compiler that reorders or drops nodes would get that wrong. So lowering also
# *functionalises*: each write becomes an operation that returns a new value. `select_scatter` gives
# a copy of `y` with one row replaced.

# %%
explanation = minidynamo.explain(layer, backend="aten")(*inputs)
show(explanation.text("aten"))
draw(explanation.diagram("aten"), "08_aten")

# %% [markdown]
# ## By hand: fusion is substitution
#
# An addition takes less time than fetching its operands from memory does. So the cost of a graph of
# simple operations is the bytes that it moves, and the way to make it fast is not to store what
# lies in between.
#
# Here is the trick, which is Inductor's too. Represent a tensor not by its data, but by a function
# that, given an index, returns *the code for that one element*. An operation makes a new such
# function out of its operands'. Nothing gets a loop until we ask for one.


# %%
class Lazy:
    def __init__(self, shape, at):
        self.shape, self.at = shape, at


def load(name, shape):  # A size of 1 ignores its index. That is all there is to broadcasting.
    return Lazy(
        shape, lambda i, j: f"{name}[{i if shape[0] > 1 else 0}, {j if shape[1] > 1 else 0}]"
    )


def pointwise(template, *operands):
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    return Lazy(shape, lambda i, j: template.format(*(each.at(i, j) for each in operands)))


def transpose(x):
    return Lazy(x.shape[::-1], lambda i, j: x.at(j, i))


def row_sums(x):
    return Lazy((x.shape[0], 1), lambda i, j: f"sum({x.at(i, 'k')} for k in range({x.shape[1]}))")


def realize(name, value, lines):
    """Give a value memory and a loop of its own. Those who use it from now on load it."""
    lines += [
        f"{name} = np.empty({value.shape})",
        f"for i, j in np.ndindex{value.shape}:",
        f"    {name}[i, j] = {value.at('i', 'j')}",
    ]
    return load(name, value.shape)


# %% [markdown]
# **Predict:** `np.exp(x.T + bias) * 2` is a view, a broadcast and three operations. How many loops?

# %%
lines, data = [], {"np": np, "x": np.arange(6.0).reshape(3, 2), "bias": np.ones((1, 3))}
shifted = pointwise("({} + {})", transpose(load("x", (3, 2))), load("bias", (1, 3)))
realize("out", pointwise("{} * 2", pointwise("np.exp{}", shifted)), lines)
show("\n".join(lines))
exec("\n".join(lines), data)
print("right:", np.allclose(data["out"], np.exp(data["x"].T + data["bias"]) * 2))

# %% [markdown]
# One, with nothing stored in between. We never searched for things to fuse: they fused because we
# did not stop them. The real decisions are where to stop.
#
# **Predict:** softmax is `exp(x) / row_sums(exp(x))`. Fused into one loop, how many times does it
# call `exp` for a row of 100? And if the sums are realized first?

# %%
for realizes_sums in (False, True):
    lines, calls = [], []
    exponentials = pointwise("exp({})", load("x", (1, 100)))
    sums = (
        realize("sums", row_sums(exponentials), lines) if realizes_sums else row_sums(exponentials)
    )
    realize("out", pointwise("{} / {}", exponentials, sums), lines)
    show("\n".join(lines))
    counting = {"exp": lambda each, calls=calls: calls.append(each) or np.exp(each)}
    exec("\n".join(lines), {"np": np, "x": np.ones((1, 100)), **counting})
    print(len(calls), "calls of exp")

# %% [markdown]
# Substitution copies work. So a value gets memory when it is a reduction, or is costly and read
# many times. After that, two loops over the same rows can still be *merged*, so that each row is
# used while it is in the cache. Those are the two halves of fusion.
#
# ## Ours
#
# First each ATen operator is *decomposed* into lazy values, made of a few dozen primitives. This is
# the whole rule for softmax:

# %%
quote("minidynamo.nn.decompositions.normalizations.softmax")

# %% [markdown]
# Then the scheduler decides which values to realize, and tries to merge each new loop with an
# earlier one. Two loops can be one if every element is read on the turn that wrote it.

# %%
quote("minidynamo.codegen.fusion.merge")

# %% [markdown]
# **Predict:** how many kernels does `attend` become? Which of its operations is in none?


# %%
def attend(scores, mask, values):
    weights = torch.softmax(scores * 0.125 + mask, dim=-1)
    return torch.tanh(weights @ values) + 1


inputs = torch.randn(256, 1024), torch.randn(1024), torch.randn(1024, 64)
explanation = minidynamo.explain(attend, backend="numpy")(*inputs)
for kernel in explanation.kernels:
    print(f"{kernel.name} moves {kernel.bytes_moved:,} bytes")
draw(explanation.diagram("fusion"), "08_fusion")

# %% [markdown]
# Two, with the matrix product between them. That one is left to ATen: it is bound by arithmetic and
# not by memory, and its library has been tuned for years.
#
# Here are the loops, in a form that belongs to no language yet. `max` and `sum` are taken over the
# whole of the loop that is marked "reduced", so what uses them must wait for another pass over the
# row. That is left to the *target*, which prints the loops in one language.

# %%
show(explanation.kernels[0].loops, "text")

# %% [markdown]
# ### Printing a loop in NumPy
#
# A Python loop over elements would be hundreds of times too slow. So the NumPy target takes a
# *tile* of rows at a time, small enough for the cache, and calls one NumPy function for each
# primitive, with `out=` so that scratch memory is used again. `@tiled` runs those calls on each
# tile, on several threads. Below the kernels is the *wrapper*, which allocates, and calls them and
# ATen in order.

# %%
show(explanation.text("kernels"))

# %% [markdown]
# That source is what runs. To stop a debugger inside it, see [`dump`](../docs/debugging.md).
#
# ### What it buys
#
# **Predict:** a long chain on a big tensor, and a single operation on a tensor that is in the cache
# anyway. Where does fusion gain more? Could it lose?


# %%
def gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * x * x * x)))


def silu(x):
    return F.silu(x)


for function, x in ((gelu, torch.randn(2**22)), (silu, torch.randn(2**14))):
    kernels = minidynamo.explain(function)(x).kernels
    print(f"{function.__name__} on {x.nbytes // 1024:,} KiB. Kernels under auto: {len(kernels)}")
    backends = {
        name: minidynamo.compile(function, backend=name) for name in ("aten", "numpy", "auto")
    }
    race({"eager": function, **backends}, x)

# %% [markdown]
# `"aten"` is the lowered graph without fusion, so it shows how little a graph alone is worth.
# `"numpy"` fuses whatever it can. But it makes a pass for each primitive, where ATen's `silu` is
# one loop, and if the tensor is in the cache there is no traffic to save. So the default, `"auto"`,
# estimates both times, and leaves to ATen what would not gain.
#
# ## The real thing
#
# In PyTorch, AOTAutograd lowers and functionalises, with a dispatch mode as here. Inductor's
# `Pointwise` and `Reduction`, in `torch/_inductor/ir.py`, are your `Lazy`: their `inner_fn` is your
# `at`, and `realize` has the same name. Merging is `can_fuse`, in `scheduler.py`. On a CPU it
# prints C++, which the next chapter looks at. These are the calls in its wrapper:

# %%
if inductor_available():
    from torch._inductor.utils import run_and_get_code

    result, (module,) = run_and_get_code(torch.compile(attend), *inputs)
    torch.testing.assert_close(result, attend(*inputs))
    calls = [line.strip() for line in module.splitlines() if line.startswith("    ")]
    show("\n".join(line for line in calls if line.startswith(("cpp_fused", "extern_kernels"))))

# %% [markdown]
# The same two kernels, on either side of the same product.
#
# ## Exercises
#
# Write your answers in `tutorials/exercises/08_fusion.py`, and check them with
# `python tutorials/check.py 8`.
#
# 1. **`concatenate`**: one more lazy operation, so that `cat` fuses too.
# 2. **`may_merge`**: write the fusion rule: when can two loops be one? The check runs each pair
#    both ways, to see if you were right.
# 3. **`one_reduction_each`**: write a fusion policy, which the check puts into minidynamo itself.
