# %% [markdown]
# # 5. Graph breaks and resume functions
#
# **The tracer is halfway through a function when it meets something that no graph can hold. Python
# cannot start a function in the middle. How do both halves still get compiled?**
#
# This chapter assumes chapters 2 and 3. It takes about an hour, and the exercises as long again.

# %% tags=["remove-cell"]
from importlib.util import find_spec

SOURCE = ""  # On a hosted service: the course's git+https://, https:// or file:// URL.
if not (find_spec("course") and find_spec("minidynamo")):
    assert SOURCE, "The course is not installed. Set SOURCE, or see the course's README."
    # %pip install --quiet "{SOURCE}" "{SOURCE}#subdirectory=tutorials"

# %%
import dis
import types

import torch
from bytecode import Bytecode, Instr, Label
from course import demo, draw, quote, show, torch_logs, under_both

import minidynamo


def scale(a, b):
    x = a / (a.abs() + 1)
    if b.sum() < 0:
        b = b * -1
    return x * b


a, b = torch.tensor([1.0, 3.0]), torch.tensor([2.0, 2.0])

# %% [markdown]
# ## By hand: cutting the source
#
# The `if` needs the value of `b.sum() < 0`, so all before it must really have run. Cut the function
# there. The part before the cut is a graph. Each place where Python may go next becomes a function
# of its own, a *resume function*, which is compiled if it is ever called.
#
# **Predict:** which of `a`, `b` and `x` must be passed to the resume functions?


# %%
def first_graph(a, b):
    return a / (a.abs() + 1), b.sum() < 0


def resume_inside_if(x, b):
    b = b * -1
    return x * b


def resume_after_if(x, b):
    return x * b


def scale_by_hand(a, b):
    x, condition = first_graph(a, b)
    if condition:  # The one instruction that is left to Python.
        return resume_inside_if(x, b)
    return resume_after_if(x, b)


print(scale_by_hand(a, -b), scale(a, -b))

# %% [markdown]
# Only `x` and `b` are *live*: some path from the cut reads them before it writes them. That matters
# for speed, since a tensor that crosses the cut must be written to memory, and a dead one may be
# fused away.
#
# ## By hand: cutting the bytecode
#
# Source can only be cut between statements, and not inside a loop. Bytecode has a `goto`. So a
# resume function can be a copy of the whole function, with other parameters and one jump in front.


# %%
def resume_function(function, line, live):
    code = Bytecode.from_code(function.__code__)
    start = next(at for at, each in enumerate(code) if getattr(each, "lineno", None) == line)
    here = Label()
    code.insert(start, here)
    code.insert(1, Instr("JUMP_FORWARD", here))  # After RESUME, with which the code begins.
    code.argnames, code.argcount = live, len(live)
    return types.FunctionType(code.to_code(), function.__globals__)


resume = resume_function(scale, scale.__code__.co_firstlineno + 3, ["x", "b"])
dis.dis(resume)
print(resume(first_graph(a, -b)[0], -b))

# %% [markdown]
# The instructions between the jump and its target never run. A cut in the middle of an expression
# needs one thing more: the values on the stack are passed as arguments too, and pushed again before
# the jump.
#
# ## Build your part: graph breaks
#
# A cut needs three things: the live values, the one instruction for Python to run, and a place to
# go on from. In step 4 you write them. The instruction runs in a *stub*, code that
# `encode.stub_code` assembles much as you did above. Each way out of the stub is a `ResumePoint`
# with a code cache of its own, so the rest of the function is compiled as any frame is. To stay
# short, nano hands over every bound local, even a dead one.
#
# Check your work with `python tutorials/check.py --step 4`.
#
# **Predict:** a `while` loop tests a tensor on each of seven turns. How many graphs does it need?

# %%
demo(4)

# %% [markdown]
# ## Ours
#
# When the tracer meets something that it cannot do, it raises `Unsupported`. It does not try to
# undo the half-finished instruction. Tracing changes nothing, so the driver traces again from the
# start, and stops just before that instruction.

# %%
quote("minidynamo.driver.Compiler.trace")

# %% [markdown]
# **Predict:** the first call does not enter the `if`. How many graphs are compiled for it? How many
# more for a call that does?

# %%
explanation = minidynamo.explain(scale, backend="eager")(a, b)
print(explanation.summary)
print(explanation.again(a, -b).summary)
draw(explanation.diagram("graph"), "05_graphs")

# %% [markdown]
# Compare the rewritten frames with `scale_by_hand`.

# %%
show(explanation.text("rewritten"))

# %% [markdown]
# The first does not branch, and calls no resume function. It *returns* the live locals, the stack,
# and a *break stub*, `step_at_line_N`: a tiny code object that runs the one instruction, and tells
# which way it went. A loop in C, the *trampoline*, runs the stub, and then looks in the cache of
# the *resume point* that it leads to. On a miss, the tracer starts from the middle of the original
# bytecode.

# %%
draw(explanation.diagram("rewritten"), "05_rewritten")

# %% [markdown]
# So minidynamo needs your `resume_function` only when the rest of a call must run uncompiled.

# %%
quote("minidynamo.cpython.encode.resume_code")

# %% [markdown]
# ### A break inside a call
#
# The tracer follows calls into their bytecode, but only the outermost frame can be cut.
#
# **Predict:** there is one `.tolist()` here, which needs the data. How many graphs are there?


# %%
def normalise(x):
    squares = x * x
    return x / max(squares.tolist())


def model(x):
    return normalise(x + 1).tanh()


explanation = minidynamo.explain(model, backend="eager")(a)
print(explanation.summary)
print(explanation.break_reasons[0])

# %% [markdown]
# Four. The break moves out to the call in `model`, which cuts `model` in two. The stub then makes
# that call for real, the hook sees a new frame, and `normalise` is cut in two as well. One break at
# the bottom of a deep model cuts every frame above it. In the diagram, `stack0` and `stack1` are
# values that were on the stack at a cut.

# %%
draw(explanation.diagram("frames"), "05_frames")

# %% [markdown]
# ### A break inside a loop
#
# If each part *called* the next, as in `scale_by_hand`, a loop with a break would go one call
# deeper on every turn. That is why the parts return to a trampoline.
#
# **Predict:** how many graphs does a loop of 2,000 turns need?


# %%
def settle(x, turns):
    for _ in range(turns):
        x = x.cos()
        if x.sum() < 0:
            x = -x
        x = x * 0.5
    return x


explanation = minidynamo.explain(settle, backend="eager")(a / 4, 2000)
print(explanation.summary)
show(explanation.text("graph"))

# %% [markdown]
# Two, as this input never enters the `if`. The resume points are keyed on a position in the
# original code, so each turn finds the entries that earlier turns made.
#
# ### Refusing to break
#
# A break is always correct, but it ends fusion and costs a trip through Python. With
# `fullgraph=True` it is an error, which is the quickest way to find them all. The manual has a
# [catalogue of breaks](../docs/graph_breaks.md), with a remedy for each.

# %%
try:
    minidynamo.compile(scale, fullgraph=True)(a, b)
except minidynamo.GraphBreakError as error:
    print(error)

# %% [markdown]
# ## The real thing
#
# Dynamo does what you did by hand. `torch/_dynamo/resume_execution.py` makes the resume function,
# and the rewritten bytecode calls it, so that the hook sees it as one more frame. These lines are
# from `TORCH_LOGS=bytecode`. Find the graph, the two resume functions, and your jump.

# %%
with torch_logs("bytecode", keep=r"BYTECODE|__compiled_fn|__resume_at|JUMP"):
    torch.compile(scale, backend="eager")(a, b)

# %% [markdown]
# **Predict:** on which of the three examples do the two systems differ?

# %%
under_both(scale, (a, b), (a, -b))

# %%
under_both(model, (a,))

# %%
under_both(settle, (a / 4, 2000))

# %% [markdown]
# On the loop. Dynamo has no trampoline, so when a break falls inside a loop it gives up on that
# frame, and runs it uncompiled. Functions that the loop calls are still compiled, which is why
# moving a loop's body into a function is a common remedy there.
#
# ## Exercises
#
# Write your answers in `tutorials/exercises/05_graph_breaks.py`, and check them with
# `python tutorials/check.py 5`.
#
# 1. **`clip_and_scale`**: remove three graph breaks from a function, and keep its results.
# 2. **`live_variables`**: find the variables that must cross a cut, even in a loop.
# 3. **`trampoline`**: run the parts of a cut function, so that a long loop needs no deep stack.
