# %% [markdown]
# # 8a. Lowering
#
# **The graph holds whatever the user called: any of thousands of functions, with views and writes.
# How does it become a few pure operators, without ever being run on data?**
#
# This chapter assumes chapters 1 and 3. It takes about an hour, and the exercise as long again.

# %% tags=["remove-cell"]
from importlib.util import find_spec

SOURCE = ""  # On a hosted service: the course's git+https://, https:// or file:// URL.
if not (find_spec("course") and find_spec("minidynamo")):
    assert SOURCE, "The course is not installed. Set SOURCE, or see the course's README."
    # %pip install --quiet "{SOURCE}" "{SOURCE}#subdirectory=tutorials"

# %%
import torch
import torch.nn.functional as F
from course import demo, draw, ops_of, quote, show
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import minidynamo

torch.manual_seed(0)
aten = torch.ops.aten


def layer(x, weight, bias):
    y = F.linear(x, weight, bias)
    y[0] += 1
    return y


inputs = torch.randn(2, 3), torch.randn(4, 3), torch.randn(4)

# %% [markdown]
# ## Dispatch modes: hearing every operator
#
# A call such as `F.linear` sinks through layers before it touches data. *Autocast* may cast its
# operands. *Autograd* notes it for the backward pass. A *composite* function calls simpler ones.
# What reaches the bottom is an operator of *ATen*, PyTorch's library of kernels, with one spelling
# however the user wrote it.
#
# A *dispatch mode* sits just above those kernels. While it is active it is handed each operator,
# and what it returns is the result. It is switched off while it runs, so it may call the operator
# itself.
#
# **Predict:** how many ATen operators are behind `F.linear`? Behind `y[0] += 1`?


# %%
class PrintOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        print(" ", operator)
        return operator(*args, **(kwargs or {}))


with PrintOperators():
    layer(*inputs)

# %% [markdown]
# Two and four: Python reads `y[0]`, adds in place, and then assigns the sum to `y[0]` again. After
# the name comes the *overload*, which says what types it takes.
#
# So to *lower* a graph to ATen, run it under a mode that writes down what it hears. But we may not
# run it on the user's tensors: that would be slow, and would make its writes twice.
#
# ## By hand: a fake tensor
#
# A tensor is *metadata* (sizes, strides, dtype, device) and a pointer to data. For nearly every
# operator, the metadata of the result follows from that of the operands. On torch's `meta` device,
# which chapter 3 used, there is no data, and each kernel computes only metadata.
#
# **Predict:** is the dtype of this result the same on the `meta` device?

# %%
with torch.autocast("cpu"):
    print("real:", F.linear(*inputs).dtype)
    print("meta:", F.linear(*(each.to("meta") for each in inputs)).dtype)

# %% [markdown]
# No. The upper layers look at the device: to decide whether to cast, or which attention kernel to
# use. User code does too, with `if x.is_cuda`. A trace on `meta` tensors is a trace of another
# program.
#
# A *fake tensor* claims the real device, so that all the upper layers behave as they really would.
# Only at the bottom does it swap in a `meta` tensor. A subclass of `Tensor` can have a
# `__torch_dispatch__` of its own, which hears of each operator that is given one.


# %%
class Fake(torch.Tensor):
    def __new__(cls, like, device):
        layout = {"strides": like.stride(), "dtype": like.dtype, "device": device}
        self = torch.Tensor._make_wrapper_subclass(cls, like.shape, **layout)  # It has no data.
        self.meta = like.to("meta")
        return self

    def __repr__(self):
        return f"Fake({self.dtype}, {list(self.shape)}, {self.device})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        device = next(each.device for each in args if isinstance(each, Fake))
        args, kwargs = tree_map_only(Fake, lambda each: each.meta, (args, kwargs or {}))
        result = operator(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda each: Fake(each, device), result)


x, weight, bias = (Fake(each, "cpu") for each in inputs)
with torch.autocast("cpu"):
    print(F.linear(x, weight, bias))
column = Fake(torch.empty(10**6, 1, device="meta"), "cpu")
print(column * column.T, "would take 4 TB")
print(F.linear(x, weight.requires_grad_(), bias).grad_fn.name())

# %% [markdown]
# Autocast has cast it, its size costs nothing, and autograd has kept its books, which chapter 10
# will use. Fake tensors are how the tracer knows `x.shape`, how lowering runs a graph, and how code
# generation knows the size of each buffer. In chapter 11 their sizes become symbols.
#
# **Predict:** which of these can a fake tensor not do?

# %%
for name, attempt in {
    "sort": lambda: x.sort().values,
    "item": lambda: x.sum().item(),
    "nonzero": lambda: x.nonzero(),
    "a wrong shape": lambda: x @ x,
}.items():
    try:
        print(f"{name}: {attempt()}")
    except RuntimeError as error:
        print(f"{name}: {type(error).__name__}: {str(error)[:70]}")

# %% [markdown]
# The last is the user's mistake, and is found without data. `item` gives a *value* of the data, and
# `nonzero` has a *shape* that depends on it. These two kinds of operator are where graphs break,
# unless the value is only computed with: then the graph can do that, on a symbol with no guards.
#
# ## By hand: functionalisation
#
# `add_` above writes into a view of `y`, and so changes `y` behind the graph's back: no edge leads
# from it to the result. But a compiler wants to drop, reorder and repeat nodes by their edges
# alone.
#
# **Predict:** PyTorch's `make_fx` is a mode that writes down a graph. What does this one return,
# once the nodes that nothing uses are dropped?

# %%
from torch.fx.experimental.proxy_tensor import make_fx


def bump(x):
    y = x * 2
    y[0].add_(1)
    return y


def run_used_nodes(graph, x):
    module = torch.fx.GraphModule({}, torch.fx.Graph())
    module.graph.output(module.graph.graph_copy(graph, {}))
    module.graph.eliminate_dead_code(is_impure_node=lambda node: node.op != "call_function")
    module.recompile()
    return module(x).tolist()


ones = torch.ones(2, 2)
graph = make_fx(bump)(ones).graph
print("eager:", bump(ones).tolist())
print("without its unused nodes:", run_used_nodes(graph, ones))

# %% [markdown]
# To *functionalise* a graph is to replace each write by an operator that returns a new value. For a
# whole tensor that is renaming: `y.add_(1)` becomes `y1 = y + 1`, and whoever reads `y` later reads
# `y1`. So for each tensor we keep the node that holds its present contents.
#
# A view has no contents of its own. To *read* it, apply the view to the present contents of its
# base. To *write* it, compute what the base becomes, and write that. `select_scatter` gives a copy
# of a tensor with one row replaced.


# %%
class Memory:
    def __init__(self, contents):
        self.contents = contents

    def read(self):
        return self.contents

    def write(self, value):
        self.contents = value


class Selected:
    def __init__(self, base, dim, index):
        self.base, self.where = base, (dim, index)

    def read(self):
        return aten.select.int(self.base.read(), *self.where)

    def write(self, value):
        self.base.write(aten.select_scatter.default(self.base.read(), value, *self.where))


TWINS = {aten.add_.Tensor: aten.add.Tensor, aten.mul_.Tensor: aten.mul.Tensor}


def functionalise(graph):
    new, tensors = torch.fx.Graph(), {}
    tracer = torch.fx.proxy.GraphAppendingTracer(new)  # An operator on a `Proxy` appends a node.

    def read(arguments):
        return torch.fx.map_arg(arguments, lambda node: tensors[node].read())

    for node in graph.nodes:
        if node.op == "placeholder":
            tensors[node] = Memory(torch.fx.Proxy(new.placeholder(node.name), tracer))
        elif node.op == "output":
            new.output(read(node.args[0]).node)
        elif node.target is aten.select.int:
            tensors[node] = Selected(tensors[node.args[0]], *node.args[1:])
        elif node.target in TWINS:
            tensors[node] = tensors[node.args[0]]  # A write returns the tensor that it wrote to.
            tensors[node].write(TWINS[node.target](*read(node.args)))
        else:
            tensors[node] = Memory(node.target(*read(node.args)))
    return new


functional = functionalise(graph)
show(functional.python_code("self").src.strip())
print("functional, without its unused nodes:", run_used_nodes(functional, ones))

# %% [markdown]
# Now every dependence is an edge. The copy looks wasteful, but fusion will make it a choice between
# two values inside one loop. One hole is left, for the exercise: a write to an *input* is lost,
# although the caller must see it.
#
# ## By hand: decomposition
#
# ATen still has many hundreds of operators. Most can be written in terms of a few others, and a
# rule that does so is a *decomposition*. In eager that would be slower, since each part is a pass
# over memory. For a compiler that fuses the parts again it is free, and a code generator need know
# only the few. It is one more mode.
#
# **Predict:** which operators reach `PrintOperators`, which lies beneath `Decompose`?

# %%
DECOMPOSITIONS = {
    aten.addmm.default: lambda bias, a, b: torch.mm(a, b) + bias,
    aten.silu.default: lambda x: x * torch.sigmoid(x),
}


class Decompose(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return DECOMPOSITIONS.get(operator, operator)(*args, **(kwargs or {}))


with PrintOperators(), Decompose():
    result = F.silu(F.linear(*inputs))
print("right:", torch.allclose(result, F.silu(F.linear(*inputs)), atol=1e-6))

# %% [markdown]
# ## Build your part: lowering
#
# In step 7 the mode that listens, the functionalisation and the decompositions become one class,
# `Recorder`. nano takes two short cuts. It runs on real tensors in place of fakes, which costs time
# and no code. And it knows a view by its storage and its strides, so one operator, `as_strided`,
# stands for every kind of view. Then `backend="aten"` works.
#
# Check your work with `python tutorials/check.py --step 7`.
#
# **Predict:** `y = x.sigmoid(); y[0].mul_(2); return y + 1`. In the lowered graph, which node does
# the `+` read?

# %%
demo(7)

# %% [markdown]
# ## Ours
#
# minidynamo's `FakeMode` is the mode and the fakes in one. Being a mode, it also catches operators
# that take no tensor, such as `torch.zeros`. It does not use the `meta` kernels, which do not
# always give the real kernel's strides. It has rules for sizes, and learns the rest from a *probe*:
# it runs the real kernel on a miniature with no size above 2. `infer` tries the cheapest way first,
# and remembers the outcome.

# %%
quote("minidynamo.tensors.fake_mode.FakeMode.infer")

# %% [markdown]
# A recorder listens to that mode, and functionalises as it goes. In `lowering/aliases.py`, a
# `Memory` is yours, an `Alias` is your `Selected` for any view, and `read` and `write` do what
# yours do.
#
# **Predict:** what is left of the six operators of `layer`? And what becomes of a write to an
# input?


# %%
def decay(x):
    x *= 0.9
    return x.sum()


explanation = minidynamo.explain(layer, backend="aten")(*inputs)
show(explanation.text("aten"))
draw(explanation.diagram("aten"), "08_aten")
show(minidynamo.explain(decay, backend="aten")(torch.ones(3)).text("aten"))

# %% [markdown]
# The assignment of `y[0]` to itself is gone. The input is written once, by a `copy_` at the very
# end, where it can get in nobody's way.
#
# Decomposition comes last in minidynamo. Its rules give not ATen operators but a few dozen
# *primitives* on single numbers, for the next chapter to fuse. This is the whole rule for softmax.
# `out` is the fake result, and `widen_float` makes half precision compute in float32.

# %%
quote("minidynamo.nn.decompositions.normalizations.softmax")

# %% [markdown]
# ## The real thing
#
# In PyTorch this stage is a part of AOTAutograd, and is a stack of three modes:
#
# | Mode | Yours | In `torch/` |
# |---|---|---|
# | `FunctionalTensorMode` | `functionalise` | `_subclasses/functional_tensor.py` |
# | `ProxyTorchDispatchMode` | `PrintOperators`, `Decompose` | `fx/experimental/proxy_tensor.py` |
# | `FakeTensorMode` | `Fake` | `_subclasses/fake_tensor.py` |
#
# **Predict:** does it lower `layer` to the same operators?

# %%
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func


def printing(graph_module, example_inputs):
    print(*(name.partition(".")[0] for name in ops_of(graph_module)))
    return make_boxed_func(graph_module.forward)  # AOTAutograd passes the inputs as one list.


result = torch.compile(layer, backend=aot_autograd(fw_compiler=printing))(*inputs)

# %% [markdown]
# It begins alike, and then also functionalises the assignment of `y[0]` to itself, which Inductor
# has to clean up. Its decompositions are in `torch/_decomp/`, and each backend picks those it
# wants:

# %%
rules = torch._decomp.get_decompositions([aten._softmax])
backend = aot_autograd(fw_compiler=printing, decompositions=rules)
result = torch.compile(lambda x: x.softmax(-1), backend=backend)(ones)

# %% [markdown]
# ## Exercises
#
# Write your answer in `tutorials/exercises/08_lowering.py`, and check it with
# `python tutorials/check.py 8`, which also checks exercises 1 to 3, of the next chapter.
#
# 4. **`functionalise`**: finish the one above, for slices, transposes, views of views, and writes
#    to inputs. The check runs it on random programs.
