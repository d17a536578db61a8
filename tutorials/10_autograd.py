# %% [markdown]
# # 10. Autograd and checkpointing
#
# **Autograd records each operation as it runs. A fused kernel runs none that autograd can see. So
# where does the backward pass come from?**
#
# This chapter assumes chapter 8, and the chain rule. It takes about an hour, and the exercises as
# long again.

# %%
import torch
from course import draw, ops_of, quote, show
from torch.utils.checkpoint import checkpoint

import minidynamo

torch.manual_seed(0)


def waves(x):
    return x.sin().sin().sin()


x = torch.randn(1000, requires_grad=True)

# %% [markdown]
# The derivative of `sin(a)` is `cos(a)`, so each `sin` must keep its input for the backward pass.
# These *saved tensors* are most of the memory that training takes.
#
# **Predict:** `x` has 4,000 bytes, and is alive anyway. How many more bytes does eager save?


# %%
def saved_bytes(function, *inputs):
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = function(*inputs)
    for each in (*inputs, result):
        saved.pop(each.untyped_storage().data_ptr(), None)
    return sum(saved.values())


print(saved_bytes(waves, x), "bytes")

# %% [markdown]
# ## By hand: one function, forward and backward
#
# An `autograd.Function` is a single step to autograd, with a backward of our own. What happens
# inside either half is our business, so each may be a fused kernel. And *we* now choose what passes
# from one half to the other.


# %%
class SavesAll(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        a = x.sin()
        b = a.sin()
        context.save_for_backward(x, a, b)
        return b.sin()

    @staticmethod
    def backward(context, gradient):
        x, a, b = context.saved_tensors
        return gradient * b.cos() * a.cos() * x.cos()


class Recomputes(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin().sin().sin()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        a = x.sin()
        b = a.sin()
        return gradient * b.cos() * a.cos() * x.cos()


def gradient_of(function):
    return torch.autograd.grad(function(x).sum(), x)[0]


for each in (SavesAll, Recomputes):
    torch.testing.assert_close(gradient_of(each.apply), gradient_of(waves))
    print(f"{each.__name__} saves {saved_bytes(each.apply, x)} bytes")

# %% [markdown]
# In eager, recomputing would trade time for memory. With fusion it may save both. Count the tensors
# that go to or from memory, if each half is one kernel: `SavesAll` moves 4 forward and 5 backward,
# and `Recomputes` 2 and 3.
#
# ## By hand: the best choice
#
# Write the forward and backward passes as one *joint graph*. A set of values is enough to save if
# all that the backward pass reads can be computed from it, by cheap operations alone. We want the
# smallest such set.
#
# **Predict:** `h = x @ w` is too costly to repeat. Then `a = h + 1`, `b = sin(a)` and `c = sin(b)`,
# and the backward pass reads `a` and `b`. What should be saved?

# %%
from itertools import combinations

made_from = {"h": None, "a": ["h"], "b": ["a"], "c": ["b"]}  # None: it may not be recomputed.


def can_have(name, saved):
    if name in saved:
        return True
    return made_from[name] is not None and all(can_have(each, saved) for each in made_from[name])


choices = (saved for count in range(5) for saved in combinations(made_from, count))
enough = [saved for saved in choices if can_have("a", saved) and can_have("b", saved)]
print("the smallest:", [saved for saved in enough if len(saved) == len(enough[0])])

# %% [markdown]
# One tensor, where eager saves two. Trying every set takes exponential time, but look at what
# `can_have` asks: that every path from a costly value to the backward pass holds a saved one. Such
# a set is a *cut*, and the cut with the fewest bytes is found by a maximum flow.
#
# ## Ours
#
# Nobody writes the backward half. Lowering runs the graph on fake tensors, and autograd keeps its
# books on those as on any. Then lowering runs autograd's backward steps under the same dispatch
# mode, and so records them too. Each carries the line of source that it is the derivative of.

# %%
explanation = minidynamo.explain(waves, backend="numpy")(x)
show(explanation.text("joint"))
draw(explanation.diagram("joint"), "10_joint")

# %% [markdown]
# The *partitioner* cuts that in two. `may_recompute` and `cost` are the whole policy: what is cheap
# and not random may be computed again, and a value costs its bytes, unless it is an input or a
# result. On a first reading, pass over what speaks of regions, which are the checkpoints below.

# %%
quote("minidynamo.autograd.partition.choose_saved")

# %% [markdown]
# **Predict:** does it choose as `SavesAll` or as `Recomputes`? How many kernels are there in all?

# %%
show(explanation.text("forward"))
show(explanation.text("backward"))
print("kernels:", *(kernel.name for kernel in explanation.kernels))

compiled = minidynamo.compile(waves, backend="numpy")
torch.testing.assert_close(gradient_of(compiled), gradient_of(waves))
print(f"{compiled(x).grad_fn.name()} saves {saved_bytes(compiled, x)} bytes")

# %% [markdown]
# As `Recomputes`, with one kernel for each half.
#
# ### Checkpointing
#
# The partitioner never repeats a matrix product of its own accord. `checkpoint` is how you tell it
# to: everything inside is computed again from the inputs. It is the same cut, under other rules.
#
# **Predict:** eager saves three tensors of 8,192 bytes in `mlp`. Which can the partitioner do
# without?


# %%
def mlp(x, up, down):
    hidden = x @ up
    return (hidden * torch.sigmoid(1.702 * hidden)) @ down


def checkpointed(x, up, down):
    return checkpoint(mlp, x, up, down, use_reentrant=False)


inputs = [torch.randn(shape, requires_grad=True) for shape in ((32, 16), (16, 64), (64, 16))]
for function in (mlp, checkpointed):
    compiled = minidynamo.compile(function, backend="numpy")
    print(f"{function.__name__}, eager: {saved_bytes(function, *inputs):,} bytes")
    print(f"{function.__name__}, compiled: {saved_bytes(compiled, *inputs):,} bytes")

# %% [markdown]
# It computes the sigmoid again. It keeps the first product, which is costly, and the input of the
# second, which a product in the backward pass has to read from memory in any case.
#
# A checkpoint keeps nothing but its inputs, and costs one more product in the backward pass.

# %%
for function in (mlp, checkpointed):
    explanation = minidynamo.explain(function, backend="aten")(*inputs)
    print(f"{function.__name__}: {explanation.text('backward').count('aten.mm')} products")
    print(explanation.text("saved"), end="\n\n")

# %% [markdown]
# ## The real thing
#
# This stage is AOTAutograd, "ahead of time autograd", in `torch/_functorch/`. Its partitioner is
# `min_cut_rematerialization_partition`, in `partitioners.py`, and its `autograd.Function` is
# `CompiledFunction`. We can hand it two compilers that only print.
#
# **Predict:** does it cut `waves` where we did?

# %%
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition


def printing(graph_module, example_inputs):
    print("  graph:", *(name.removesuffix(".Tensor") for name in ops_of(graph_module)))
    return make_boxed_func(graph_module.forward)


backend = aot_autograd(fw_compiler=printing, partition_fn=min_cut_rematerialization_partition)
for function, arguments in ((waves, [x]), (checkpointed, inputs)):
    print(function.__name__)
    compiled = torch.compile(function, backend=backend)
    compiled(*arguments).sum().backward()
    print(f"  saves {saved_bytes(compiled, *arguments):,} bytes")

# %% [markdown]
# It does: its backward graph begins by computing two sines again. Under the checkpoint it too has
# five products in the backward pass.
#
# ## Exercises
#
# Write your answers in `tutorials/exercises/10_autograd.py`, and check them with
# `python tutorials/check.py 10`.
#
# 1. **`ShiftedRelu`**: a forward and a backward pass that save one byte for each element.
# 2. **`cheapest_cut`**: choose what to save, by bytes, in a graph too big to try every set.
# 3. **`deep`**: place checkpoints in a deep model, so that it needs half the memory.
