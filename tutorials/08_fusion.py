# %% [markdown]
# # 8b. Fusion
#
# **We have a graph, and running it saves only some Python. Where does the speed come from?**
#
# This chapter assumes chapters 1 and 8a, and a little NumPy. It takes about 45 minutes, and the
# exercises an hour. Its last section runs Inductor, which needs a C++ compiler, and takes
# about half a minute the first time.

# %% tags=["remove-cell"]
from importlib.util import find_spec

SOURCE = ""  # On a hosted service: the course's git+https://, https:// or file:// URL.
if not (find_spec("course") and find_spec("minidynamo")):
    assert SOURCE, "The course is not installed. Set SOURCE, or see the course's README."
    # %pip install --quiet "{SOURCE}" "{SOURCE}#subdirectory=tutorials"

# %%
import numpy as np
import torch
import torch.nn.functional as F
from course import demo, draw, inductor_available, quote, race, show

import minidynamo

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
# ## Build your part: fusion
#
# In step 8 nano gets fast. It fuses only pointwise operators of one shape, and so has no need of
# lazy values: `schedule` puts the nodes into groups, and each group is printed as the tiled loop of
# chapter 1. Reductions and matrix products stay calls of ATen, between the kernels. Then
# `nano.compile(f)` works.
#
# Check your work with `python tutorials/check.py --step 8`.
#
# **Predict:** `F.silu((x * 2 + 1) @ weight)` lowers to eight operators. How many kernels?

# %%
demo(8)

# %% [markdown]
# ## Ours
#
# The rules that decompose ATen operators, such as that for softmax in chapter 8a, run on lazy
# values like yours. Then the *scheduler* decides which values to realize, and tries to merge each
# new loop with an earlier one. A `Kernel` is a nest of loops and a list of statements. `merge`
# finds loops that suit both kernels, and copies the statements of both into them. The rule is in
# `forward`: two loops can be one if every element is read on the turn that wrote it.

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
# Inductor's `Pointwise` and `Reduction`, in `torch/_inductor/ir.py`, are your `Lazy`: their
# `inner_fn` is your `at`, and `realize` has the same name. Merging is `can_fuse`, in
# `scheduler.py`. On a CPU it prints C++, which the next chapter looks at. These are the calls in
# its wrapper:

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
