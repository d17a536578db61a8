# %% [markdown]
# # 7. Modules and a real model
#
# **A model is a tree of objects, and its weights change on every step. What of it goes into the
# graph, and what into the guards?**
#
# This chapter assumes chapters 4 and 6. It takes about 45 minutes, and the exercises half an hour.
# Its last example needs the `transformers` package, which `make setup` installs. It downloads
# nothing.

# %% tags=["remove-cell"]
from importlib.util import find_spec

SOURCE = ""  # On a hosted service: the course's git+https://, https:// or file:// URL.
if not (find_spec("course") and find_spec("minidynamo")):
    assert SOURCE, "The course is not installed. Set SOURCE, or see the course's README."
    # %pip install --quiet "{SOURCE}" "{SOURCE}#subdirectory=tutorials"

# %%
import sys
import time

import torch
from course import demo, draw, ops_of, quote, under_both
from torch import nn

import minidynamo

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.dropout = nn.Dropout(0.5)

    def forward(self, x):
        return x + self.dropout(self.linear(x).relu())


block, x = Block().eval(), torch.randn(2, 4)

# %% [markdown]
# ## A module is plain Python
#
# **Predict:** `block.linear(x)` is one operation. How many Python functions run for it? And is
# `"linear"` a key of `block.__dict__`?


# %%
def frames_of_linear():
    codes = []
    sys.setprofile(lambda frame, event, _: event == "call" and codes.append(frame.f_code))
    block.linear(x)
    sys.setprofile(None)
    return [code.co_qualname for code in codes]


print(*frames_of_linear(), sep="\n")
print("linear" in vars(block), "linear" in vars(block)["_modules"])

# %% [markdown]
# `nn.Module` keeps its children and parameters in dicts of its own, and finds them with
# `__getattr__`. Its `__call__` looks for hooks before it calls `forward`. There is nothing here
# that chapter 6 cannot inline. The open question is what to do with the weights.
#
# ## By hand: weights as constants, or as inputs
#
# A graph can *hold* the weights of the module that was traced, or *take* them as inputs. Making
# them inputs is called *lifting*.
#
# **Predict:** we trace `block` in each way, and use the graph for another `Block`. Which is right?

# %%
holding = torch.fx.symbolic_trace(block)


def lifted(x, weight, bias):
    return x + nn.functional.linear(x, weight, bias).relu()


def run_lifted(module, x):
    linear = module._modules["linear"]
    assert type(module) is Block and type(linear) is nn.Linear  # The guards.
    assert not module._modules["dropout"].training
    return lifted(x, linear._parameters["weight"], linear._parameters["bias"])


other = Block().eval()
print("holding the weights:", torch.equal(holding(x), other(x)))
print("taking the weights: ", torch.equal(run_lifted(other, x), other(x)))

# %% [markdown]
# A graph that holds its weights needs a guard on the module's *identity*, so each of a model's
# identical layers is compiled anew. A lifted graph needs guards on the module's *structure*. There
# are more of those, but one graph serves every module of that structure.
#
# ## Build your part: calls and modules
#
# In step 6 nano learns to *inline*, as chapter 6 described: a call of a Python function gets a new
# `Frame`, which writes into the same graph. A module then needs only two things more: its
# parameters are found in `_parameters`, and calling it means calling `forward`, under a guard that
# it has no hooks. That completes the front end.
#
# Check your work with `python tutorials/check.py --step 6`.
#
# **Predict:** three models of one structure, each made of five modules, have different weights. How
# many graphs?

# %%
demo(6)

# %% [markdown]
# ## Ours
#
# The tracer has no kind of value for a module. It inlines `Module.__call__` and
# `Module.__getattr__` as it would any Python, and so it reaches a parameter by a source such as
# `self._modules['linear']._parameters['weight']`. Any tensor with a source becomes an input when an
# operation first uses it. Lifting comes for free.

# %%
quote("minidynamo.tracer.graph.GraphBuilder.node_of")

# %%
explanation = minidynamo.explain(block, backend="eager")(x)
print(explanation)
draw(explanation.diagram("guards"), "07_guards")

# %% [markdown]
# Most of the guards come from torch's own code, and are folded into a count. Among them are these:

# %%
print(*(each for each in explanation.guards if "_forward_hooks" in each.expression), sep="\n")

# %% [markdown]
# **Predict:** which of these changes compile a new graph?

# %%
minidynamo.reset()
compiled = minidynamo.compile(block, backend="eager")
compiled(x)


def after(change, module=compiled):
    before = minidynamo.stats().graphs
    module(x)
    print(f"{change}: {'compiles' if minidynamo.stats().graphs > before else 'the same graph'}")


with torch.no_grad():
    block.linear.weight -= 0.1
after("a step of training")
block.linear.weight = nn.Parameter(torch.randn(4, 4))
after("a new parameter")
after("another Block", minidynamo.compile(other, backend="eager"))
block.train()
after("train()")
block.eval()
after("eval() again")
hook = block.linear.register_forward_hook(lambda module, inputs, output: output * 2)
after("a hook")
hook.remove()

# %% [markdown]
# Only `train()` and the hook, which change what the Python does. A weight is an input, so any
# other of the same shape and dtype passes.
#
# ### The whole model, or a layer at a time
#
# Inlining unrolls the loop over a model's layers, so the graph, and the time to compile it, grow
# with the depth. Since like modules share their code, there is a cheaper way: compile each layer.
#
# **Predict:** how many operations are compiled in each case?

# %%
layers = [Block().eval() for _ in range(12)]


def count(graph_module, example_inputs):
    print(f"  a graph of {len(ops_of(graph_module))} operations")
    return graph_module.forward


print("the whole model:")
minidynamo.compile(nn.Sequential(*layers), backend=count)(x)
print("each layer:")
by_layer = nn.Sequential(*(minidynamo.compile(layer, backend=count) for layer in layers))
result = by_layer(x)

# %% [markdown]
# There are two graphs and not one, because the first layer's input does not require a gradient and
# the others' do. What is lost is fusion across the layers.
#
# ## The real thing
#
# Dynamo once held modules by identity, as `NNModuleVariable`. Today it too inlines them and lifts
# their parameters, as `UnspecializedNNModuleVariable`, in `torch/_dynamo/variables/nn_module.py`.
# PyTorch calls compiling a layer at a time *regional compilation*.


# %%
def call(module, x):
    return module(x)


under_both(call, (block, x), (other, x), (Block().train(), x))

# %% [markdown]
# ### GPT-2
#
# Here is GPT-2 as the `transformers` library wrote it, at a toy size and with random weights. Its
# forward pass goes through decorators, configuration objects, and a dataclass that is also a dict.
#
# **Predict:** how many graphs? Are there more operations, or more guards?


# %%
def compare_on_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 100}
    gpt2 = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    tokens = torch.randint(100, (1, 8))
    expected = gpt2(tokens, use_cache=False).logits

    for system in (minidynamo, torch):
        print(f"{system.__name__}.compile")
        start = time.perf_counter()
        output = system.compile(gpt2, backend=count, fullgraph=True)(tokens, use_cache=False)
        print(f"  traced in {time.perf_counter() - start:.2f} s")
        print("  the same logits as eager:", torch.allclose(output.logits, expected, atol=1e-6))
    print(minidynamo.explain(gpt2, backend="eager")(tokens, use_cache=False).summary)


if find_spec("transformers"):
    compare_on_gpt2()
else:
    print("Skipped, because transformers is not installed: pip install transformers")

# %% [markdown]
# One graph in each system, and in ours far more guards than operations. That is why guards are
# checked in C. The two counts of operations need not agree, since each tracer folds a few things
# that the other records.
#
# `examples/generate.py` goes on from here: it compiles a pretrained model, and generates text.
#
# ## Exercises
#
# Write your answers in `tutorials/exercises/07_modules.py`, and check them with
# `python tutorials/check.py 7`.
#
# 1. **`lift`**: turn a graph that holds its parameters into one that takes them.
# 2. **`Layer`**: these layers should share one graph, but each compiles its own. Mend the class.
