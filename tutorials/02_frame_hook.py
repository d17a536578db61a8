# %% [markdown]
# # 2. The frame hook
#
# **`compile(f)` changes neither `f` nor the functions that `f` calls. How does other code get to
# run in their place?**
#
# This chapter assumes chapter 1, and that you can read a little C. It takes about 45 minutes, and
# the exercises half an hour.

# %%
import sys

import torch
from course import draw, quote, show, under_both

import minidynamo


def activate(x):
    print("activating")
    return torch.relu(x) * 2


def model(x):
    return activate(x + 1).sum()


x = torch.arange(-2.0, 2.0)

# %% [markdown]
# **Predict:** only `model` is handed to the compiler, and the `print` in `activate` is a graph
# break. Does `torch.relu(x) * 2` end up in a graph?

# %%
show(minidynamo.explain(model)(x).text("graph"))

# %% [markdown]
# It does. The call of `activate` could not be traced as a part of `model`, so Python ran it as an
# ordinary call. Something noticed that call start, and compiled it as well. (`stack0` is what it
# returned, which has no name in the source.)
#
# ## Code, functions and frames
#
# CPython keeps three things apart. A *code object* is the bytecode, made once when the source is
# compiled. A *function* joins it with globals and a closure, each time that `def` runs. A *frame*
# holds the locals of one call.
#
# **Predict:** `double` and `triple` are two functions. How many code objects do they have?


# %%
def multiplier(factor):
    def multiply(x):
        return x * factor

    return multiply


double, triple = multiplier(2), multiplier(3)
print("the same function:", double is triple)
print("the same code:", double.__code__ is triple.__code__)

# %% [markdown]
# Compiled code belongs with the code object, so that functions which are made again and again
# share it. Whatever else it relies on, such as `factor`, needs a guard.
#
# ## By hand: a decorator
#
# Here is that idea in a few lines: each code object has a list of *entries*, and an entry is a
# guard and a replacement. Our "compiler" does not improve anything yet.
#
# **Predict:** which of the three calls compile something? Is `activate` ever compiled?

# %%
caches = {}


def tiny_compile(function):
    def call(x):
        entries = caches.setdefault(function.__code__, [])
        for guard, replacement in entries:
            if guard(x):
                return replacement(x)
        shape = x.shape
        print(f"  compiling {function.__name__} for {list(shape)}")
        entries.append((lambda x: x.shape == shape, function))
        return function(x)

    return call


for size in (4, 4, 5):
    tiny_compile(model)(torch.ones(size))

# %% [markdown]
# A decorator sees only the call that it wraps. Python does have a way to hear of every frame,
# which profilers use.


# %%
def listen(frame, event, argument):
    if event == "call" and frame.f_globals is globals():
        print(f"  a frame of {frame.f_code.co_name} starts with {frame.f_locals}")


def overhear(function, x):
    sys.setprofile(listen)
    function(x)
    sys.setprofile(None)


overhear(model, x)

# %% [markdown]
# Now we see `activate`, and its arguments. But a profiler may only watch: when `listen` returns,
# the frame runs its own bytecode.
#
# ## PEP 523
#
# Once CPython has made a frame and filled in the arguments, it passes the frame to one C function,
# the bytecode interpreter. PEP 523 lets an extension put a function of its own in that place.
# Whatever that function returns is the result of the call. This is how minidynamo does it:

# %%
quote("runtime/hook.c:claim", "runtime/hook.c:switch_scope")

# %% [markdown]
# The hook is on only for the length of a compiled call, and only for the calling thread. Each frame
# of that thread then goes from `evaluate_frame` to `evaluate_hooked`. `pass_on` hands a frame to
# CPython's own interpreter. Find the three kinds of frame that run as they are, without a look at
# their entries. (There is a `witness` only while something such as `explain` is watching. Read past
# it.)

# %%
quote("runtime/hook.c:evaluate_hooked")

# %% [markdown]
# They are what is not a plain function, such as a generator; a library's code; and code that is
# off limits, such as that of `import`, which also hides all that it calls.
#
# For all other frames, `replace_frame` calls `run_segment`, which is the loop of `tiny_compile`, in
# C. The cache hangs on the code object itself, in a slot that PEP 523 also provides.

# %%
quote("runtime/trampoline.c:run_segment")

# %% [markdown]
# ## By hand: a compiler on the real hook
#
# On a miss, the hook calls back into Python. We can give it a callback of our own. `Hooked` is the
# type behind what `compile` returns. It takes the function to call, the callback, a key that
# tells this compiler's entries from those of others, and the code that was asked for by name.
#
# A callback that returns no entry leaves the frame to run as it is.
#
# **Predict:** of which frames does it hear? `torch.nn.functional.relu` is written in Python too.

# %%
from minidynamo._runtime import Hooked


def spy(hooked, cache, function, arguments):
    print(f"  miss: {function.__name__}{arguments}")


def with_a_library(x):
    return torch.nn.functional.relu(model(x))


result = Hooked(with_a_library, spy, object(), with_a_library.__code__)(x)

# %% [markdown]
# Not of `relu`: the hook starts on no frame of torch, NumPy or the standard library.
#
# Now let us replace a frame. An entry is a program of guards, the values to pass, and the function
# to pass them to. `Argument(0, "x")` stands for the frame's first argument, and its name is only
# for messages. So are the last two fields of a `Guard`: which line needed it, and whether that line
# is a library's.
#
# **Predict:** which calls print "activating"? How often is `activate` a miss?

# %%
from minidynamo.events.tracing import Location
from minidynamo.guards.checks import Guard, has_type
from minidynamo.guards.program import GuardProgram
from minidynamo.guards.sources import Argument

KEY = object()


def quiet_activate(x):
    return x.clamp(min=0) * 2


def replace_activate(hooked, cache, function, arguments):
    if function is not activate:
        return None
    print("  miss: activate")
    first = Argument(0, "x")
    guard = Guard(has_type(first, type(arguments[0])), Location("tutorial", 1, "by hand"), False)
    entry = GuardProgram([guard], outputs=[first]).entry(KEY, quiet_activate)
    cache.entries.append(entry)
    return entry


hooked_model = Hooked(model, replace_activate, KEY, model.__code__)
for name, function in [("hooked", hooked_model), ("hooked", hooked_model), ("plain", model)]:
    print(f"{name}:")
    print(" ", function(x))

# %% [markdown]
# `model` and `activate` are untouched, and yet inside the hooked call the body of `activate` never
# ran. The second time, no Python of ours ran either before the replacement: the guard passed in C.
#
# ## Ours
#
# minidynamo's callback differs from yours in that it derives the guards and the replacement from
# the bytecode. Before that, it decides whether the frame is worth the trouble. And if it
# fails, the frame still runs, uncompiled.

# %%
quote(
    "minidynamo.driver.Compiler.__call__",
    "minidynamo.cache.requests.CompileRequest.reuse_or_skip",
)

# %% [markdown]
# These are the replacements that it writes for our example. One that returns a list ending in a
# *break stub* is not finished: the runtime runs the stub, the one instruction that could not be
# traced, and then looks in the cache of the place after it.

# %%
explanation = minidynamo.explain(model)(x)
show(explanation.text("rewritten"))

# %% [markdown]
# And this is what the hook did with each frame, in that call and in a second.

# %%
draw(explanation.again(x).diagram("frames"), "02_frames")

# %% [markdown]
# **Predict:** `double` and `triple` share their code, and so their cache. What keeps `triple` from
# running the graph that doubles?

# %%
minidynamo.set_logs("recompiles")  # Or start Python with MINIDYNAMO_LOGS=recompiles.
print(minidynamo.compile(double)(x), minidynamo.compile(triple)(x))
minidynamo.set_logs("")

# %% [markdown]
# ## The real thing
#
# TorchDynamo uses the same hook, in `torch/csrc/dynamo/eval_frame.c`, and its callback is in
# `torch/_dynamo/convert_frame.py`. Its replacement is a code object, made by editing the frame's
# bytecode, where ours is a function generated as source. Its cache also hangs on the code object:

# %%
torch.compile(model, backend="eager")(x)
for function in (model, activate):
    entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)
    print(f"entries on the code of {function.__name__}: {len(entries)}")

# %% [markdown]
# **Predict:** does Dynamo's hook also catch `activate`, after the break?

# %%
under_both(model, (x,))

# %% [markdown]
# ## Exercises
#
# Write your answers in `tutorials/exercises/02_frame_hook.py`, and check them with
# `python tutorials/check.py 2`.
#
# 1. **`frames_of`**: list the frames of a call, with the real hook.
# 2. **`replacing`**: swap one function for another, at any depth, for the length of one call.
