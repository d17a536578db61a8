# %% [markdown]
# # 9. Triton and C
#
# **A fused loop says what to compute. What does it take to run it well on a CPU, and on a GPU?**
#
# This chapter assumes chapter 8b, and that you can read a little C. It takes about an hour, and the
# exercises as long again. It needs no GPU: Triton has an interpreter. A cell that needs a C
# compiler or Triton says so if that is missing, and the rest still runs.

# %% tags=["remove-cell"]
from importlib.util import find_spec

SOURCE = ""  # On a hosted service: the course's git+https://, https:// or file:// URL.
if not (find_spec("course") and find_spec("minidynamo")):
    assert SOURCE, "The course is not installed. Set SOURCE, or see the course's README."
    # %pip install --quiet "{SOURCE}" "{SOURCE}#subdirectory=tutorials"

# %%
import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from course import available, demo, draw, inductor_available, quote, race, show

import minidynamo
from minidynamo.codegen.c.c_library import find_compiler

torch.manual_seed(0)


def polynomial(x):
    return ((x * 0.5 + 1) * x - 2) * x + 3


x = torch.randn(2**20)

# %% [markdown]
# ## By hand: C
#
# A NumPy kernel keeps its temporaries in the cache, but each of its operations is still a loop that
# loads and stores. In C they stay in registers. A C backend is three steps: print the loop, call
# the compiler, and load the library.
#
# **Predict:** `polynomial` is six operations. How does one C loop, on one thread, compare with
# eager?


# %%
def build(expression, folder):
    source = f"""
    void kernel(long count, const float *restrict in, float *restrict out) {{
        for (long i = 0; i < count; i++) {{
            float x = in[i];
            out[i] = {expression};
        }}
    }}"""
    library = Path(folder, "kernel.so")
    command = [*find_compiler(), "-O3", "-shared", "-fPIC", "-xc", "-"]
    subprocess.run([*command, "-o", library], input=source, text=True, check=True)
    kernel = ctypes.CDLL(str(library)).kernel
    kernel.argtypes = ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p

    def call(x):
        out = torch.empty_like(x)
        kernel(x.numel(), x.data_ptr(), out.data_ptr())
        return out

    return call


if available("c"):
    # Windows cannot delete a library that is loaded.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        by_hand = build("((x * 0.5f + 1) * x - 2) * x + 3", folder)
    race({"eager": polynomial, "C by hand": by_hand}, x)

# %% [markdown]
# The kernel gets bare addresses. Give it a transposed tensor, or one of doubles, and it computes
# nonsense without complaint. This is why the guards of chapter 4 check dtypes and strides.
#
# ## By hand: Triton's model
#
# A GPU has thousands of slow threads. Triton hides them: you write what one *program* does to one
# *block* of elements, with operations on whole blocks, and launch a *grid* of programs that may run
# in any order. A block's size is a power of two, so a *mask* keeps the last one within bounds.
# All of that can be said in NumPy.
#
# **Predict:** 10 elements, in blocks of 4. How many programs run, and what is the last one's mask?


# %%
def program(program_id, source, target, count, BLOCK):
    offsets = program_id * BLOCK + np.arange(BLOCK)
    mask = offsets < count
    print(f"program {program_id}: offsets {offsets}, mask {mask.astype(int)}")
    block = np.zeros(BLOCK)
    block[mask] = source[offsets[mask]]  # tl.load(source + offsets, mask)
    block = polynomial(block)
    target[offsets[mask]] = block[mask]  # tl.store(target + offsets, block, mask)


source, target = np.arange(10.0), np.empty(10)
for program_id in (2, 0, 1):
    program(program_id, source, target, count=10, BLOCK=4)
print("right:", np.array_equal(target, polynomial(source)))

# %% [markdown]
# So a Triton kernel is close to a tiled NumPy kernel. The difference is that Triton compiles the
# block's operations together, and keeps the values in between in registers.
#
# ## Build your part: Triton
#
# Step 10 is the last, but it needs only steps 1 to 8, so you may take it now. The groups stay as
# they are, and you write a second printer: the `program` above, in Triton's words. A block's
# offsets are computed from the strides, which is all that a broadcast or a transpose needs.
# Triton's interpreter runs the kernels, so you need no GPU.
#
# Check your work with `python tutorials/check.py --step 10`.
#
# **Predict:** a row of 100 is added to a matrix of 25 by 100. At which offset does element `index`
# of the result find its part of the row?

# %%
demo(10)

# %% [markdown]
# ## Ours
#
# Fusion is done once, and the three targets only print its result. What each primitive is called in
# each language is one entry of one table:

# %%
from minidynamo.codegen.ops import OPS

quote("minidynamo.codegen.ops.Op")
for name in ("mul", "exp", "where"):
    print(f"{name:<6} {OPS[name].numpy:<12} {OPS[name].c:<18} {OPS[name].triton}")

# %% [markdown]
# The targets differ most in how they reduce. Here is a normalisation, which needs the sum of a row
# before it can write any of it. The width is not a power of two, on purpose.
#
# **Predict:** how many times does each language go through a row?


# %%
def rms_norm(x, weight):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * weight


def explained(backend, rows):
    inputs = torch.randn(rows, 1000), torch.randn(1000)
    explanation = minidynamo.explain(rms_norm, backend=backend)(*inputs)
    torch.testing.assert_close(explanation.result, rms_norm(*inputs))
    return explanation


draw(explained("numpy", rows=512).diagram("loops"), "09_loops")

# %%
if available("c"):
    show(explained("c", rows=512).kernels[0].source, "c")

# %% [markdown]
# C goes through each row twice, and the second time finds it in the cache. OpenMP shares the rows
# among threads. With one running sum, each addition would wait for the one before, and a compiler
# may not reorder floats. So the kernel keeps many partial sums, which vector instructions add to
# side by side, and totals them at the end.

# %%
if available("triton"):
    show(explained("triton", rows=8).kernels[0].source)

# %% [markdown]
# Triton loads each row once, in a block of `ROWS` whole rows, and reduces the block. The mask now
# does a second job: what lies past the end of the row must not count in the sum.
#
# That kernel has just run, in Triton's interpreter, and agreed with eager. On a CUDA tensor the
# same source is compiled for the GPU, as [the manual](../docs/gpu.md) describes. There is no timing
# for Triton here, since the interpreter's would say nothing.

# %%
inputs = torch.randn(512, 1000), torch.randn(1000)
rivals = {"eager": rms_norm, "NumPy": minidynamo.compile(rms_norm, backend="numpy")}
if available("c"):
    rivals["C"] = minidynamo.compile(rms_norm, backend="c")
race(rivals, *inputs)

# %% [markdown]
# ## The real thing
#
# Inductor prints Triton for a GPU, in `torch/_inductor/codegen/triton.py`, and C++ for a CPU, in
# `cpp.py`. `TORCH_LOGS=output_code` shows either. The first compile takes a quarter of a minute or
# more, most of it in the C++ compiler.
#
# **Predict:** we left the vector instructions to the C compiler. Does Inductor?

# %%
if inductor_available():
    from torch._inductor.utils import run_and_get_code

    rivals["Inductor"] = torch.compile(rms_norm)
    _, (module,) = run_and_get_code(rivals["Inductor"], *inputs)
    show(module[module.index('extern "C"') :].split("'''")[0], "cpp")
    race(rivals, *inputs)

# %% [markdown]
# It does not: it writes them itself, with ATen's `Vectorized` classes. The loops are the same two.
# Those classes come in large C++ headers, which is much of why it takes so long to compile.
#
# ### CUDA graphs
#
# On a GPU, Python only *launches* each kernel, and goes on. When the kernels are short, the GPU
# finishes each before the next is launched, and better kernels gain nothing. A *CUDA graph* records
# a run of launches once, and replays them all with one call. It has nothing to do with an FX graph.
#
# `torch.compile(mode="reduce-overhead")` records the wrapper of each compiled graph in that way, in
# `torch/_inductor/cudagraph_trees.py`. A recording holds addresses and sizes, and runs no Python.
# All of its costs follow from that:
#
# | A recording holds | So |
# |---|---|
# | The addresses of its inputs | Inputs are first copied there, except parameters and the like |
# | The addresses of its results | A later run overwrites them. Clone a result that you keep |
# | The sizes | A graph with dynamic shapes is recorded again for each size that occurs |
# | Only work of the GPU | Inductor cuts the graph around CPU ops, and sizes that depend on data |
#
# minidynamo has no such mode. You can record a compiled function yourself, with `torch.cuda.graph`,
# after a first call has compiled it. This section comes from reading PyTorch's source: nothing in
# it was run for this page.
#
# ## Exercises
#
# Write your answers in `tutorials/exercises/09_triton_and_c.py`, and check them with
# `python tutorials/check.py 9`. They need neither Triton nor a C compiler.
#
# 1. **`offset_of`**: print the address of an element of a tensor with any strides.
# 2. **`softmax_program`**: softmax of a row as one program of a grid. Mind what the mask hides.
# 3. **`logsumexp`**: reduce a row that is too long for one block, in one pass. This is the idea at
#    the heart of FlashAttention.
