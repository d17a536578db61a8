# %% [markdown]
# # 2. The frame hook
#
# **`compile(f)` changes neither `f` nor the functions that `f` calls. How does other code get to
# run in their place?**
#
# This chapter assumes chapter 1. It takes about half an hour, and the exercises as long again.

# %% tags=["remove-cell"]
from importlib.util import find_spec

SOURCE = ""  # On a hosted service: the course's git+https://, https:// or file:// URL.
if not (find_spec("course") and find_spec("minidynamo")):
    assert SOURCE, "The course is not installed. Set SOURCE, or see the course's README."
    # %pip install --quiet "{SOURCE}" "{SOURCE}#subdirectory=tutorials"

# %%
import ctypes
import sys

import torch
from course import demo, draw, quote, show, under_both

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
# share it. So each code object gets a *code cache*, a list of *cache entries*. An entry holds a
# replacement for the code, and the guards that say when it is right, such as `factor == 2`. Those
# are chapter 4's business. Here we only ask how a replacement gets to run.
#
# ## By hand: hearing of every call
#
# A decorator sees only the call that it wraps, so it would never hear of `activate`. Python does
# have a way to hear of every frame, which profilers use.
#
# **Predict:** when the profiler hears of `activate`, does it have its argument? Has it printed?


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
# Once CPython has made a frame and filled in the arguments, it passes the frame to one function,
# the bytecode interpreter, and finds that function through a pointer. PEP 523 lets an extension
# change the pointer. This is the only line of C that you need, from `runtime/hook.c`:
#
# ```c
# _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), evaluate_frame);
# ```
#
# From then on CPython calls `evaluate_frame` with each new frame, and whatever that returns is the
# result of the call. It is the *frame hook*. We can read the pointer from Python.
#
# **Predict:** where does it point before, during and after a compiled call?


# %%
def who_runs_frames():
    api = ctypes.pythonapi
    state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyInterpreterState_Get", api))()
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    pointer = signature(("_PyInterpreterState_GetEvalFrameFunc", api))(state)
    is_default = pointer == ctypes.cast(api._PyEval_EvalFrameDefault, ctypes.c_void_p).value
    return "CPython's interpreter" if is_default else "a hook"


print("before:", who_runs_frames())
print("during:", minidynamo.compile(who_runs_frames)())
print("after: ", who_runs_frames())

# %% [markdown]
# The hook is on only for the length of a compiled call, so the rest of your program pays nothing.
# It has to be written in C, but if it were Python it would read like this:
#
# ```python
# def evaluate_frame(frame):
#     if is_generator(frame.code) or is_library(frame.code):
#         return interpret(frame)  # CPython's own interpreter.
#     cache = cache_of(frame.code)  # In a slot of the code object, which PEP 523 also provides.
#     with hook_switched_off():  # Or we would compile the compiler.
#         entry = first_that_fits(cache.entries, frame) or callback(cache, frame)
#         if entry is not None:
#             return entry.replacement(*entry.values_from(frame))
#     return interpret(frame)
# ```
#
# ## By hand: a callback for the real hook
#
# When no entry fits, which is a *miss*, the hook calls back into Python. We can give it a callback
# of our own. `Hooked` is the type behind what `compile` returns. It takes the function to call, the
# callback, a key that tells this compiler's entries from those of others, and the code that was
# asked for by name, which is hooked even if it is a library's.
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
# Now let us replace a frame. `GuardProgram(guards, outputs).entry(key, replacement)` makes an
# entry. Ours has no guards, so it fits every call. Its `outputs` say what the replacement is given:
# `Argument(0, "x")` stands for the frame's first argument, and the name is only for messages.
#
# **Predict:** which calls print "activating"? How often is `activate` a miss?

# %%
from minidynamo.guards.program import GuardProgram
from minidynamo.guards.sources import Argument

KEY = object()


def quiet_activate(x):
    return x.clamp(min=0) * 2


def replace_activate(hooked, cache, function, arguments):
    if function is not activate:
        return None
    print("  miss: activate")
    entry = GuardProgram([], outputs=[Argument(0, "x")]).entry(KEY, quiet_activate)
    cache.entries.append(entry)
    return entry


hooked_model = Hooked(model, replace_activate, KEY, model.__code__)
for name, function in [("hooked", hooked_model), ("hooked", hooked_model), ("plain", model)]:
    print(f"{name}:")
    print(" ", function(x))

# %% [markdown]
# `model` and `activate` are untouched, and yet inside the hooked call the body of `activate` never
# ran. The second time our callback was not asked about it either: the hook found the entry.
#
# ## Build your part: the hook
#
# From here to chapter 10 you build *nano*, a whole compiler in one file,
# `tutorials/exercises/nano.py`. Its plumbing is there. The functions that are yours have only a
# docstring to write them from. If you are here just to read, run the cell and go on.
#
# Step 1 makes `replace_activate` general. nano keeps the entries and tries their guards in Python,
# where you can see it, and leaves the making of a new entry to a function `convert`, which the next
# steps will supply.
#
# Write the functions that are marked `# Step 1`, until `python tutorials/check.py --step 1` passes.
# In a notebook, `import course`, and use `course.edit(step=1)` and `course.check(step=1)`. The cell
# below runs your nano.
#
# **Predict:** the demo hooks `outer(x)`, which returns `double(F.relu(x))`, and calls it three
# times. How often is `convert` asked about each of the three functions?

# %%
demo(1)

# %% [markdown]
# ## Ours
#
# minidynamo's callback differs from yours in that it derives the entry from the bytecode, with the
# `compile` that chapter 1 showed. Before that, `reuse_or_skip` decides whether the frame is worth
# the trouble: most have nothing to do with tensors. And if compiling fails, the frame still runs,
# uncompiled. (`.native` is the entry in the form that the hook takes.)

# %%
quote("minidynamo.driver.Compiler.__call__")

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
