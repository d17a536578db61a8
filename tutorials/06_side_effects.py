# %% [markdown]
# # 6. Side effects and inlining
#
# **A graph takes tensors and returns tensors. Real code appends to lists, sets attributes and calls
# other functions. How does all that fit into one graph?**
#
# This chapter assumes chapters 3 to 5. It takes about 45 minutes, and the exercises as long again.

# %% tags=["remove-cell"]
from importlib.util import find_spec

SOURCE = ""  # On a hosted service: the course's git+https://, https:// or file:// URL.
if not (find_spec("course") and find_spec("minidynamo")):
    assert SOURCE, "The course is not installed. Set SOURCE, or see the course's README."
    # %pip install --quiet "{SOURCE}" "{SOURCE}#subdirectory=tutorials"

# %%
import dataclasses
from types import SimpleNamespace

import torch
from course import demo, draw, quote, show, torch_logs, under_both

import minidynamo


def update(x, state):
    state.total = state.total + x
    state.total = state.total * 0.5
    return x - state.total


x = torch.tensor([2.0, 4.0])

# %% [markdown]
# **Predict:** `torch.fx.symbolic_trace` calls a function on impostors, as we did in chapter 1. What
# is in `state.total` afterwards? And do two calls of the graph agree with two calls of `update`?

# %%
state = SimpleNamespace(total=torch.zeros(2))
graph = torch.fx.symbolic_trace(lambda x: update(x, state))
print("after tracing, state.total is", state.total)
print("graph:", graph(x), graph(x))
state = SimpleNamespace(total=torch.zeros(2))
print("eager:", update(x, state), update(x, state))

# %% [markdown]
# Both went wrong. The write happened during tracing, when it should not have, and then never again.
#
# ## By hand: write it down, and do it later
#
# Give the function a `Pending` in place of the real object. A write goes into a dict. A read looks
# in that dict first, so the function sees its own writes. What it reads from the real object
# becomes an input of the graph, and what it has written becomes an output. After the graph has
# run, a few lines of Python *replay* the writes.
#
# **Predict:** `update` writes `total` twice. How many writes are replayed?


# %%
class Pending:
    def __init__(self, new_input):
        vars(self).update(new_input=new_input, reads={}, writes={})

    def __getattr__(self, name):
        if name in self.writes:
            return self.writes[name]
        if name not in self.reads:
            self.reads[name] = self.new_input(name)
        return self.reads[name]

    def __setattr__(self, name, value):
        self.writes[name] = value


def tiny_compile(function, object_count=1):
    graph = torch.fx.Graph()
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)

    def new_input(name):
        return torch.fx.Proxy(graph.placeholder(name), tracer)

    pending = [Pending(new_input) for _ in range(object_count)]
    result = function(new_input("x"), *pending)
    reads = [(at, name) for at, each in enumerate(pending) for name in each.reads]
    writes = [(at, name) for at, each in enumerate(pending) for name in each.writes]
    graph.output([result.node, *(pending[at].writes[name].node for at, name in writes)])
    module = torch.fx.GraphModule({}, graph)
    show(module.code.strip())

    def rewritten(x, *objects):
        result, *values = module(x, *(getattr(objects[at], name) for at, name in reads))
        for (at, name), value in zip(writes, values, strict=True):
            setattr(objects[at], name, value)
        return result

    return rewritten


compiled, state = tiny_compile(update), SimpleNamespace(total=torch.zeros(2))
print("by hand:", compiled(x, state), compiled(x, state))

# %% [markdown]
# One: only the last value matters. The graph is pure again, and the object ends up as it should.
#
# There is a hole in this. **Predict:** what if `source` and `target` are one object?


# %%
def transfer(x, target, source):
    target.total = x * 10
    return source.total + 1


def on_one_object(function):
    state = SimpleNamespace(total=torch.zeros(2))
    return function(x, state, state)


print("by hand:", on_one_object(tiny_compile(transfer, object_count=2)))
print("eager:  ", on_one_object(transfer))

# %% [markdown]
# The read should have seen the write. Two things close the hole. One real object must be one
# symbolic object, by whatever path it is reached. And objects that were two during tracing need a
# guard that they are still two.
#
# ## Build your part: side effects
#
# In step 5 `Pending` becomes a `Journal`, for lists, dicts, cells and attributes. It keeps every
# write, in order, since two appends are not one. The hole is closed already: `Trace.read` has one
# Variable for each object, and you guarded their aliasing in step 3.
#
# Check your work with `python tutorials/check.py --step 5`.
#
# **Predict:** the demo traces `log.append(state.mean); state.mean = 0.9 * state.mean + 0.1 * x`.
# The append happens after the graph has run. Which mean does the log get, the old or the new?

# %%
demo(5)

# %% [markdown]
# ## Ours
#
# `look_at`, in chapter 4, does the first: it keeps each object that it has seen, by `id`. This does
# the second:

# %%
quote("minidynamo.tracer.trace.Trace.guard_aliasing")

# %%
one, other = SimpleNamespace(total=torch.zeros(2)), SimpleNamespace(total=torch.ones(2))
explanation = minidynamo.explain(transfer, backend="eager")(x, one, other).again(x, one, one)
print(explanation.result)
print("recompiled, because", *explanation.recompiles[0].failures)

# %% [markdown]
# The replay is a part of the rewritten frame.
#
# **Predict:** this function makes two lists, a dict and an object, and changes a list from outside.
# Which of them does the rewritten frame have to build?


# %%
@dataclasses.dataclass
class Report:
    mean: torch.Tensor


def summarise(x, history):
    powers = [x**exponent for exponent in (1, 2)]
    named = {"sum": powers[0] + powers[1]}
    history.append(named["sum"])
    extremes = [x.min(), x.max()]
    return Report(mean=(extremes[0] + extremes[1]) / 2)


explanation = minidynamo.explain(summarise, backend="eager")(x, [])
show(explanation.text("rewritten"))

# %% [markdown]
# Only the `Report`, because only it *escapes*. The lists and the dict existed inside the tracer,
# and cost nothing at run time. `Report.__init__` is not called either: it was traced, and what is
# replayed is its effect. The append is replayed as an append, by `commit`, and not by copying the
# list back, which would erase what another thread had added meanwhile.
#
# A write into a *tensor*, such as `x.add_(1)`, is different: it stays in the graph as an operation.
# Chapter 8a deals with those. And an effect that cannot wait or cannot be modelled, such as
# `print`, is a graph break.
#
# ## Inlining
#
# `Report.__init__` is a function of its own. When the tracer meets a call of Python code, it makes
# a new symbolic frame, and interprets that into the same graph. This is *inlining*. In chapter 3's
# tracer it would take little: `apply` would call `interpret`.

# %%
quote("minidynamo.tracer.calls.inline")

# %% [markdown]
# A function written in C has no bytecode. For those there are four tables:

# %%
quote("minidynamo.tracer.calls.call_known", "minidynamo.tracer.calls.call_builtin")

# %% [markdown]
# A *model* is a function of the tracer's that works on symbolic values, as for `list.append`. A
# tensor operation becomes a node. A *pure* function, such as `math.sqrt`, runs at once on
# constants. And a *polyfill* is the simplest: the same function written in Python, to be inlined
# instead.

# %%
quote("minidynamo.polyfills.builtins.product")

# %% [markdown]
# **Predict:** a closure, a generator, `zip`, `sum`, and an exception that is caught. How many
# graphs?


# %%
def polynomial(x, options):
    def powers():
        power = x
        while True:
            yield power
            power = power * x

    try:
        weights = options["weights"]
    except KeyError:
        weights = (3, 5)
    return sum(weight * power for weight, power in zip(weights, powers(), strict=False))


explanation = minidynamo.explain(polynomial, backend="eager")(x, {})
print(explanation.summary)
draw(explanation.diagram("graph"), "06_graph")

# %% [markdown]
# One. A generator is just a symbolic frame that is kept between its turns. The `KeyError` was
# raised and caught inside the tracer, and left only a guard behind:

# %%
print(*(guard for guard in explanation.guards if "weights" in guard.expression))

# %% [markdown]
# ## The real thing
#
# Dynamo keeps pending writes in `SideEffects`, in `torch/_dynamo/side_effects.py`, and replays them
# with bytecode. It inlines with an `InliningInstructionTranslator`, and has polyfills too.
# Where minidynamo has one model of objects, Dynamo has a `VariableTracker` class for each of a
# great many kinds.

# %%
with torch_logs("side_effects", keep="Mutating"):
    torch.compile(summarise, backend="eager")(x, [])

# %%
under_both(polynomial, (x, {}))

# %% [markdown]
# **Predict:** the next call does have `"weights"`. What must happen?

# %%
for system in (minidynamo, torch):
    compiled = system.compile(polynomial, backend="eager")
    compiled(x, {})
    is_right = torch.equal(compiled(x, {"weights": (1,)}), polynomial(x, {"weights": (1,)}))
    print(f"{system.__name__} {system.__version__}: {'right' if is_right else 'WRONG'}")

# %% [markdown]
# It must compile again: to find a key missing is to read it. If your torch says WRONG, as 2.13
# does, you have just seen what one missing guard looks like. There is no error, only the old
# answer.
#
# **Predict:** `summarise` only appends to `history`, which is longer in each call. Must that
# recompile?

# %%
history = []
under_both(summarise, (x, history), (x, history), (x, history))

# %% [markdown]
# It need not: an append depends on nothing in the list. minidynamo keeps appended items apart, and
# does not read the list. Dynamo reads it, and so guards its length.
#
# ## Exercises
#
# Write your answers in `tutorials/exercises/06_side_effects.py`, and check them with
# `python tutorials/check.py 6`.
#
# 1. **`PendingDict`**: the same idea for a dict, where keys can also be deleted.
# 2. **`bisect_right`**: write a polyfill for a function that is written in C, so that calling it on
#    a list of objects is no longer a graph break.
