# %% [markdown]
# # 12. NumPy programs
#
# **NumPy code has the same waste as PyTorch code. How can we compile it, and be sure that it still
# means what NumPy means?**
#
# This chapter assumes chapters 3, 6 and 8b. It takes about 45 minutes, and the exercises as long
# again.

# %% tags=["remove-cell"]
from importlib.util import find_spec

SOURCE = ""  # On a hosted service: the course's git+https://, https:// or file:// URL.
if not (find_spec("course") and find_spec("minidynamo")):
    assert SOURCE, "The course is not installed. Set SOURCE, or see the course's README."
    # %pip install --quiet "{SOURCE}" "{SOURCE}#subdirectory=tutorials"

# %%
import warnings

import numpy as np
import torch
from course import draw, quote, race, show, under_both

import minidynamo

random = np.random.default_rng(0)

# %% [markdown]
# The two libraries look so alike that one might translate each NumPy call to torch, and use the
# compiler that we have.
#
# **Predict:** on which of these do they agree?

# %%
for expression in ("x / 2", "x * 2.5", "x.sum()", "(x * 1.0).var()", "x[::-1]"):
    print(expression)
    for x in (np.array([1, 2, 3], np.uint8), torch.tensor([1, 2, 3], dtype=torch.uint8)):
        try:
            result = eval(expression, {"x": x})
            print(f"    {type(result).__name__}, {result.dtype}: {result.tolist()}")
        except ValueError as error:
            print("    ValueError:", error)

# %% [markdown]
# On none, if you count the dtype. They promote types by other rules, NumPy has scalars that are not
# arrays, the defaults differ, and torch has no negative strides. A translation must imitate all of
# that, for hundreds of functions.
#
# ## By hand: ask NumPy
#
# There is another way. Record each NumPy call *as a NumPy call*, so that running the graph cannot
# mean anything else. To learn the dtype and shape of a result, make the call on zeros, and look.
# That is a *probe*.
#
# **Predict:** what is the dtype of each of the three values? The `100` is a Python int.


# %%
class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, name, example, lines):
        self.name, self.example, self.lines = name, example, lines

    def __array_ufunc__(self, ufunc, method, *operands):
        with np.errstate(all="ignore"):  # Zeros may well be divided by zeros.
            example = ufunc(*(getattr(each, "example", each) for each in operands))
        name = f"v{len(self.lines)}"
        arguments = ", ".join(getattr(each, "name", repr(each)) for each in operands)
        self.lines.append(f"{name} = np.{ufunc.__name__}({arguments})  # {example.dtype}")
        return Traced(name, example, self.lines)


def brighten(pixels):
    return np.sqrt(pixels + 100) / np.float32(2)


pixels, lines = np.array([0, 100, 200], np.uint8), []
brighten(Traced("pixels", np.zeros_like(pixels), lines))
show("\n".join(lines))
print(brighten(pixels))

# %% [markdown]
# The sum stays a `uint8`, so 200 + 100 wraps around, and the root of a `uint8` is a `float16`. Few
# people would have got that right, and we did not have to.
#
# A probe on zeros can only tell what does not depend on the data. The shape of `np.unique(x)` does,
# and so does the dtype of `np.linalg.eig(x)`. So a tracer needs a list of functions that are safe
# to probe, and must break the graph at the others.
#
# ## Ours
#
# It is the same tracer as for tensors, with one more kind of value. This is its probe. Its
# `describe` also looks at where the result lies in memory, to tell if it is a view, and of what.

# %%
quote("minidynamo.arrays.probes.attempt")

# %% [markdown]
# Ufuncs and reductions are then turned into the lazy values of chapter 8b, each with the casts that
# NumPy would make. From there on nothing is new. Here is a step of the heat equation.
#
# **Predict:** the last line reads each cell's neighbours, and writes the cell. Can that be one
# loop?


# %%
def diffuse(grid):
    centre = grid[1:-1, 1:-1]
    around = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
    grid[1:-1, 1:-1] = centre + 0.2 * (around - 4 * centre)


grid = random.random((1000, 1000))
expected = grid.copy()
diffuse(expected)
explanation = minidynamo.explain(diffuse, backend="numpy")(grid)
print("the same as NumPy:", np.array_equal(grid, expected))
show(explanation.text("graph"))
print(*(kernel.name for kernel in explanation.kernels), sep="\n")

# %% [markdown]
# It cannot. One loop would read cells that it had already overwritten, where NumPy computes all of
# the right side first. So the arithmetic is one loop into a new array, and a second loop
# copies that. The slices cost nothing: each is the same memory, from another starting point.

# %%
draw(explanation.diagram("loops"), "12_loops")

# %% [markdown]
# **Predict:** this formula makes more than a dozen arrays of 8 MB. What does fusing it gain?


# %%
def haversine(latitude, longitude):
    """Kilometres from the point at latitude 0.9 and longitude 0.1, in radians."""
    north, east = np.sin((latitude - 0.9) / 2), np.sin((longitude - 0.1) / 2)
    return 12742 * np.arcsin(np.sqrt(north**2 + np.cos(0.9) * np.cos(latitude) * east**2))


race({"NumPy": haversine, "minidynamo": minidynamo.compile(haversine)}, *random.random((2, 10**6)))

# %% [markdown]
# Plain NumPy uses one thread and a kernel uses all that torch may, so a part of any gain is that.
#
# What NumPy means also includes its warnings, and `np.errstate`.
#
# **Predict:** does the compiled function warn as the plain one does?


# %%
def log_ratio(a, b):
    return np.log(a / b) + 1


for function in (log_ratio, minidynamo.compile(log_ratio, backend="numpy")):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        print(function(np.array([1.0, 0.0]), np.ones(2)), [str(each.message) for each in caught])

# %% [markdown]
# It does. A kernel cannot tell which of its operations divided by zero, but the processor keeps a
# flag that says one did. If that is set, the plain NumPy calls run instead.
#
# ## The real thing
#
# `torch.compile` translates. Its `torch/_numpy/` is an imitation of NumPy on tensors, and Dynamo
# puts calls of that into the graph. This has a real advantage: the result can run on a GPU, and be
# differentiated. Both systems capture these programs whole:

# %%
under_both(haversine, tuple(random.random((2, 4))))

# %% [markdown]
# **Predict:** are the results NumPy's own?


# %%
def total(x):
    return np.sum(np.mean(x, 1))


def noise(x):
    return x + np.random.rand(3)


def describe(result):
    return f"{type(result).__name__}, {result.dtype}: {np.round(result, 3)}"


for function, argument in ((total, np.ones((2, 3))), (brighten, pixels), (noise, np.zeros(3))):
    print(function.__name__)
    for name, version in {
        "NumPy": function,
        "minidynamo": minidynamo.compile(function),
        "torch.compile": torch.compile(function, backend="eager"),
    }.items():
        np.random.seed(0)
        print(f"    {name:<14}", describe(version(argument)))

# %% [markdown]
# Ours are, by construction. The imitation gives an array where NumPy gives a scalar, takes the root
# at another precision, and draws from torch's random numbers, which `np.random.seed` does not set.
#
# ## Exercises
#
# Write your answers in `tutorials/exercises/12_numpy.py`, and check them with
# `python tutorials/check.py 12`.
#
# 1. **`probe`**: find out from NumPy what a call gives, and whether that is a view.
# 2. **`may_write_in_place`**: when can a fused loop write straight into the array that it reads?
# 3. **`nearest_distances`**: make a NumPy function one graph.
