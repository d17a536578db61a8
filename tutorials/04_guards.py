# %% [markdown]
# # 4. Guards and recompilation
#
# **A graph is traced from one call. How do we know, in about a microsecond, that it is right for
# the next?**
#
# This chapter assumes chapter 3. It takes about 45 minutes, and the exercises as long again.

# %% tags=["remove-cell"]
from importlib.util import find_spec

SOURCE = ""  # On a hosted service: the course's git+https://, https:// or file:// URL.
if not (find_spec("course") and find_spec("minidynamo")):
    assert SOURCE, "The course is not installed. Set SOURCE, or see the course's README."
    # %pip install --quiet "{SOURCE}" "{SOURCE}#subdirectory=tutorials"

# %%
import warnings
from types import SimpleNamespace

import torch
from course import demo, draw, quote, race, show, torch_logs, under_both

import minidynamo


def activate(x, settings):
    if settings.leaky:
        return torch.maximum(x, x * settings.slope)
    return x.relu()


x = torch.tensor([-2.0, 3.0])
settings = SimpleNamespace(leaky=False, slope=0.1, name="first run")

# %% [markdown]
# Tracing decides each `if` and turns each number into a constant, so a graph is *specialised*: it
# is right only under assumptions. A *guard* is one of those assumptions, as a test.
#
# Guards can be wrong in two ways. With one too few, an old graph runs where it should not, and the
# result is silently wrong. With one too many, we compile again for nothing.
#
# **Predict:** with these `settings`, which of `leaky`, `slope` and `name` need a guard?
#
# ## By hand: reading is guarding
#
# A function cannot depend on what it does not read. So we need not understand the function: it is
# enough to note each value that it reads from outside, and the path by which it got there. That
# path is the value's *source*.


# %%
class Watched:
    def __init__(self, real, source, guards):
        self.real, self.source, self.guards = real, source, guards

    def __getattr__(self, name):
        value = getattr(self.real, name)
        self.guards.append(f"{self.source}.{name} == {value!r}")
        return value


def tiny_compile(function):
    entries = []

    def call(x, settings):
        for guards, graph in entries:
            if all(eval(guard, {"settings": settings}) for guard in guards):
                return graph(x)
        guards = []
        graph = torch.fx.symbolic_trace(
            lambda x: function(x, Watched(settings, "settings", guards))
        )
        print("  compiled, under", guards)
        entries.append((guards, graph))
        return graph(x)

    return call


# %% [markdown]
# **Predict:** each call below changes one setting. Which of them compile?

# %%
compiled = tiny_compile(activate)
for change in ({}, {"slope": 0.2}, {"leaky": True}, {"name": "second run"}, {"leaky": False}):
    vars(settings).update(change)
    print(f"after {change}:")
    torch.testing.assert_close(compiled(x, settings), activate(x, settings))

# %% [markdown]
# `slope` has no guard until a trace reads it, and `name` never has one. The last call goes back to
# the first entry: a recompile adds to the cache, and replaces nothing.
#
# `Watched` sees only the attributes of one argument. An interpreter sees every read: of globals,
# closures, dicts, classes, and the shapes of tensors.
#
# ## Build your part: guards
#
# nano's trace already does what `Watched` does: `Trace.read` notes each value from outside, with
# its `Source`. In step 3 you decide which facts about those values must stay the same, and turn the
# notes into guards. Then `nano.compile(f, backend="eager")` works.
#
# Check your work with `python tutorials/check.py --step 3`.
#
# **Predict:** `scale(x, n)` is called with an `n` of 2, and then of 2.0. Since `2 == 2.0`, may one
# graph serve both?

# %%
demo(3)

# %% [markdown]
# ## Ours
#
# A value from outside enters the tracer as `Lazy`: the real object and its source, with no guard.
# It can be passed along, stored and returned that way. An instruction that needs to know what it is
# calls `read`, and the guard is made there.

# %%
quote(
    "minidynamo.tracer.reading.read",
    "minidynamo.tracer.reading.look_at",
    "minidynamo.tracer.reading.look_at_object",
)

# %% [markdown]
# So a constant is guarded by value, and any other object only by type. Its contents are lazy in
# their turn.
#
# **Predict:** does `tag`, which is only handed back, get a guard? Is there one that mentions
# `torch`?


# %%
def tagged(x, settings, tag):
    return activate(x, settings), tag


settings.leaky = True
explanation = minidynamo.explain(tagged, backend="eager")(x, settings, "anything")
show(explanation.text("guards"))

# %% [markdown]
# There is none on `tag`. There are many that you did not think of, since Python lets almost
# anything change: someone may rebind `activate`, swap its code, or patch `torch.maximum`. (`G` is
# the function's globals.) The tensor is guarded on all but its data, and the state of torch, such
# as grad mode, is an input too.
#
# Sources share their beginnings, so the guards form a tree. The diagram folds the routine ones.

# %%
draw(explanation.diagram("guards"), "04_guards")

# %% [markdown]
# ### Checking them quickly
#
# Guards run on every call, and `eval` would cost more than many graphs do. So the tree is flattened
# to a program for a small machine in `runtime/guards.c`. Each instruction loads one value or checks
# one, and refers to earlier instructions by number.
#
# **Predict:** these two guards both go through `layers[0]`. How often is that loaded?

# %%
from minidynamo.events.tracing import Location
from minidynamo.guards.checks import Equal, Guard, has_type
from minidynamo.guards.program import GuardProgram
from minidynamo.guards.sources import Argument, Item, Known, Length

first = Item(Argument(0, "layers"), Known(0))
checks = [has_type(first, list), Equal(Length(first), 3)]
program = GuardProgram(Guard(check, Location("by hand", 1, ""), False) for check in checks)
print(*(check.expression for check in checks), sep=" and ")
for number, (operation, operands, _) in enumerate(program.instructions):
    print(f"{number}: {operation:<9} {list(operands)}")

# %% [markdown]
# Once, by instruction 2, and both checks refer to it. `weak` loads the class `list`. Guards hold
# classes by weak references, so that a cache keeps none alive.
#
# ### When a guard fails
#
# On a miss, minidynamo runs the nearest entry's guards again, past the failures, to say what
# changed.
#
# **Predict:** which of these five calls recompile?

# %%
for what, arguments in {
    "other data": (x + 1, settings, "anything"),
    "another tag": (x, settings, 42),
    "a copy of the settings": (x, SimpleNamespace(**vars(settings)), "anything"),
    "another dtype": (x.double(), settings, "anything"),
    "a view with gaps": (torch.ones(4).double()[::2], settings, "anything"),
}.items():
    before = len(explanation.recompiles)
    recompiles = explanation.again(*arguments).recompiles[before:]
    print(f"{what}:", *(recompiles[0].failures if recompiles else ["the same entry"]))

# %% [markdown]
# The last two. The settings were guarded by what was read of them, so a copy passes.
#
# `explain` has a cache of its own. To see what a running program does with its real cache, put it
# inside `watch`.

# %%
compiled = minidynamo.compile(activate, backend="eager")
with minidynamo.watch() as calls:
    for each in (x, x.double(), x):
        compiled(each, settings)
print(calls)

# %% [markdown]
# A value that is new in every call would make the cache grow for ever. Numbers and sizes have a
# way out, which is chapter 11. For the rest there is a limit, and past it the function runs
# uncompiled.


# %%
def scale_by_name(x, name):
    return x * len(name)


compiled = minidynamo.compile(scale_by_name, backend="eager")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for step in range(20):
        compiled(x, f"step {step}")
print(*(warning.message for warning in caught))

# %% [markdown]
# ## The real thing
#
# Dynamo's `read` is `VariableBuilder`, in `torch/_dynamo/variables/builder.py`. Its sources print
# as `L['x']` for a local and `G['x']` for a global. `guards.py` arranges them in a tree of C++
# `GuardManager`s. Here are the checks in that tree, from `TORCH_LOGS=guards`.

# %%
with torch_logs("guards", keep=r"_MATCH|GLOBAL_STATE"):
    torch.compile(tagged, backend="eager")(x, settings, "anything")

# %% [markdown]
# `TORCH_LOGS=recompiles` is the first thing to try when a compiled model is slow.

# %%
with torch_logs("recompiles"):
    compiled = torch.compile(activate, backend="eager")
    compiled(x, settings)
    compiled(x.double(), settings)

# %% [markdown]
# **Predict:** is `f(x, x)` the same case as `f(x, y)`? Think of what the graph takes as inputs.


# %%
def add(a, b):
    return a + b


under_both(add, (x, x), (x, x + 1), (x + 1, x + 2))

# %% [markdown]
# In both systems one real tensor is one input of the graph, so the first graph computes `a + a`,
# and holds only while `a is b`.
#
# Last, the price. With two elements and no fusion, all that a compiler can add is its overhead:
# the hook, the guards and the rewritten frame.

# %%
race(
    {
        "eager": activate,
        "minidynamo": minidynamo.compile(activate, backend="eager"),
        "torch.compile": torch.compile(activate, backend="eager"),
    },
    x,
    settings,
)

# %% [markdown]
# ## Exercises
#
# Write your answers in `tutorials/exercises/04_guards.py`, and check them with
# `python tutorials/check.py 4`.
#
# 1. **`tensor_guard`**: write the guard for a tensor, neither too weak nor too strong.
# 2. **`model_switch_interval`**: `sys.getswitchinterval()` is a graph break. Teach the tracer to
#    read it, with the guard that makes this safe.
# 3. **`run_steps`**: a loop compiles again on every turn. Find out why, and mend it.
