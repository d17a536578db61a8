# %% [markdown]
# # 10. Autograd and checkpointing
#
# **Autograd records each operation as it runs. A fused kernel runs none that autograd can see. So
# where does the backward pass come from?**
#
# This chapter assumes chapters 8a and 8b, and the chain rule. It takes about an hour, and the
# exercises as long again.

# %% tags=["remove-cell"]
from importlib.util import find_spec

SOURCE = ""  # On a hosted service: the course's git+https://, https:// or file:// URL.
if not (find_spec("course") and find_spec("minidynamo")):
    assert SOURCE, "The course is not installed. Set SOURCE, or see the course's README."
    # %pip install --quiet "{SOURCE}" "{SOURCE}#subdirectory=tutorials"

# %%
import networkx
import torch
from course import demo, draw, ops_of, quote, show
from torch.utils._python_dispatch import TorchDispatchMode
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
# ## By hand: recording the backward pass
#
# We wrote those derivatives ourselves, and a compiler need not: autograd knows them all. Each
# result has a `grad_fn`, a node that turns the gradient of that result into the gradients of the
# operands. Its `next_functions` are the nodes of those operands. A node can be called, and
# `backward()` is little more than a loop that calls them, from the result back to the inputs.
#
# The nodes do their work with ordinary ATen operators, so a dispatch mode hears of it. And none of
# this needs data: autograd keeps its books on a tensor without any, as on a real one.
#
# **Predict:** which operators does the node of one `sin` run? Which forward values do they read?


# %%
class Recorder(TorchDispatchMode):
    def __init__(self, **inputs):
        super().__init__()
        self.names = {tensor: name for name, tensor in inputs.items()}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.names[result] = f"v{len(self.names) - 1}"
        print(f"    {self.names[result]} = {operator}({', '.join(map(self.names.get, args))})")
        return result


example = torch.empty(1000, device="meta", requires_grad=True)
gradient = torch.empty(1000, device="meta")
with Recorder(x=example, gradient=gradient):
    print("forward")
    node = waves(example).grad_fn
    while node.next_functions:  # The node of `x` has none. It would add to `x.grad`.
        print(node.name())
        with torch.no_grad():
            gradient = node(gradient)
        node, _ = node.next_functions[0]

# %% [markdown]
# That is the backward of `SavesAll`, and nobody wrote it. The two passes are now one graph, the
# *joint graph*, with one more input: the gradient of the result, which PyTorch calls a *tangent*.
# Where a backward line reads a forward value, here `v2`, `v1` and `x`, eager saves that value.
#
# `waves` is a chain. In general the nodes form a graph: a value that was used twice gets the sum of
# two gradients, so its node must wait for both. `torch.autograd.grad(result, inputs, gradient)` is
# the loop that sees to that, and it can be recorded in the same way.
#
# ## By hand: the best choice
#
# Now we may cut the joint graph in two wherever we like. A set of values is enough to save if all
# that the backward pass reads can be computed from it, by cheap operations alone. We want the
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
# a set is a *cut*.
#
# ### A minimum cut, and node splitting
#
# Think of the edges as pipes, each with a *capacity*, and push as much water as will go from one
# end to the other. The pipes that limit the flow are the cheapest set whose removal separates the
# ends. So a maximum flow, which takes polynomial time, finds a *minimum cut*.
#
# But that cuts edges, and we pay for values. Let `h`, of 4 bytes, be costly. `a` and `b`, of 3
# bytes each, are made from it, and the backward pass reads both. The obvious network gives each
# edge the size of the value that travels along it. An edge with no capacity is never cut.
#
# **Predict:** what is best to save? What does this network say?


# %%
def minimum_cut(never_cut, capacities):
    network = networkx.DiGraph(never_cut)
    network.add_weighted_edges_from(capacities, weight="capacity")
    total, (before, after) = networkx.minimum_cut(network, "costly", "backward")
    print(
        total, "bytes:", [edge for edge in network.edges if edge[0] in before and edge[1] in after]
    )


minimum_cut(
    never_cut=[("costly", "h")],
    capacities=[("h", "a", 4), ("h", "b", 4), ("a", "backward", 3), ("b", "backward", 3)],
)

# %% [markdown]
# Saving `h` takes 4 bytes, but this network charges for it once for each user, and so prefers `a`
# and `b`. The remedy is *node splitting*. Make each value two vertices, "in" and "out", joined by
# one edge whose capacity is its size. All that it is made from leads to "in", all its users hang on
# "out", and none of those edges can be cut. Now to cut an edge is to save a value, once.

# %%
minimum_cut(
    never_cut=[
        ("costly", "h in"),
        ("h out", "a in"),
        ("h out", "b in"),
        ("a out", "backward"),
        ("b out", "backward"),
    ],
    capacities=[("h in", "h out", 4), ("a in", "a out", 3), ("b in", "b out", 3)],
)

# %% [markdown]
# ## Build your part: the backward pass
#
# In step 9 the `Recorder` listens while `torch.autograd.grad` runs, which gives one *joint graph*
# for both passes. You cut it in two, in the simplest way: save all that the backward pass reads.
# Each half goes through your fusion, and an `autograd.Function` joins them. Then nano trains a GPT.
# A minimum cut for it is one of the projects.
#
# Check your work with `python tutorials/check.py --step 9`.
#
# **Predict:** for `(x * w).sin()`, where only `w` requires grad, which tensors are saved?

# %%
demo(9)

# %% [markdown]
# ## Ours
#
# Lowering runs the graph on fake tensors, with the recorder of chapter 8a listening. Then it runs
# your loop, for any graph of nodes. An *edge* is a node and one of its results, and `gradients`
# holds what has arrived at each. `_call` calls a node, and pairs what it returns with its
# `next_functions`. `_fit` sums a gradient over the dimensions that were broadcast. `before_node`
# tells the recorder which line of source the next operators are the derivative of.

# %%
quote("minidynamo.autograd.autograd_graph.propagate")

# %%
explanation = minidynamo.explain(waves, backend="numpy")(x)
show(explanation.text("joint"))
draw(explanation.diagram("joint"), "10_joint")

# %% [markdown]
# The *partitioner* cuts that in two. Its policy is two functions, in `choose_saved`:
#
# | Value | `cost_to_repeat` | `cost_to_save` |
# |---|---|---|
# | An input or a result | Infinite | Nothing, if eager saves it too: it is alive anyway |
# | A pointwise op or a cast | Nothing, unless a backward matrix product reads it | Its bytes |
# | A view | Nothing | It is never saved: its base is |
# | A matrix product, a reduction, random numbers | Infinite | Its bytes |
#
# The rest is your network. `needed` are the values that the backward pass reads, and `room[a][b]`
# is the capacity that is left on an edge. The first loop splits each node, into `_BEFORE` and
# `_AFTER`, and `_END` is your "costly": the water runs against the data here. The second loop
# pushes water along any path that has room. When none is left, `stuck` holds the vertices that the
# water still reaches, and a value is saved if the cut falls between its two halves.

# %%
quote("minidynamo.autograd.partition._minimum_cut")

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
# ### Your own backward
#
# A `Function` inside compiled code is traced too, and its `backward` joins the joint graph.
#
# **Predict:** `SavesAll` asks for three tensors to be saved. Does the partitioner obey?

# %%
compiled = minidynamo.compile(lambda x: SavesAll.apply(x), backend="numpy", fullgraph=True)
torch.testing.assert_close(gradient_of(compiled), gradient_of(waves))
print(f"SavesAll, compiled, saves {saved_bytes(compiled, x)} bytes")

# %% [markdown]
# No: `save_for_backward` only says what the backward needs, and the cut decides how it gets there.
# The four bytes are a placeholder, by which a double backward would find the `Function`.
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
# ### The whole step
#
# A step of training has three parts: the forward pass, the backward pass, and the update.
#
# **Predict:** how many graphs does the tracer capture of `step`? How many become kernels?

# %%
weight = torch.randn(16, 64, requires_grad=True)
optimizer = torch.optim.AdamW([weight], lr=0.01)


def step(x):
    loss = (x @ weight).tanh().square().mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_([weight], 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


batch = torch.randn(32, 16)
step(batch)  # The first step makes the optimizer's state, and so has a graph of its own.
explanation = minidynamo.explain(step, backend="numpy")(batch)
print(explanation.summary)
print(explanation.break_reasons[0].reason)
print(*(kernel.name for kernel in explanation.kernels), sep="\n")

# %% [markdown]
# Two are captured, and three become kernels. `backward()` is a graph break, but what it runs is the
# backward graph that was made from the forward one. The optimizer is ordinary Python, and is
# inlined like any other. Clipping and AdamW are one kernel here, which updates the weight, its
# gradient and its two averages where they are.
#
# AdamW keeps its count of steps in a tensor, and reads it with `.item()`. That number stays in the
# graph as the symbol `u0`. Python computes with it, so no step needs another compile, and does so
# before the first write, so a division by zero would leave the weights as they were.

# %%
wrapper = explanation.text("kernels").rpartition("def call")[2]
print(*(line.strip() for line in wrapper.splitlines() if line.startswith("    u")), sep="\n")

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
