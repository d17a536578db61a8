# %% [markdown]
# # 3. Bytecode and symbolic interpretation
#
# **The hook hands us a frame that has not started. How can we learn what it would do to tensors,
# without running it?**
#
# This chapter assumes chapters 1 and 2. It takes about 45 minutes, and the exercises as long again.

# %% tags=["remove-cell"]
from importlib.util import find_spec

SOURCE = ""  # On a hosted service: the course's git+https://, https:// or file:// URL.
if not (find_spec("course") and find_spec("minidynamo")):
    assert SOURCE, "The course is not installed. Set SOURCE, or see the course's README."
    # %pip install --quiet "{SOURCE}" "{SOURCE}#subdirectory=tutorials"

# %%
import dis
import operator

import torch
from course import demo, draw, quote, report, show, torch_logs, under_both

import minidynamo
from minidynamo.cpython.decode import decode


def affine(x, scale):
    return x * (scale + 1) - 3


# %% [markdown]
# ## A stack machine
#
# CPython compiles a function to *bytecode*. Its instructions name no registers: each takes its
# operands from the top of a stack, and pushes its result there.
#
# **Predict:** in what order are `x`, `scale`, `1` and `3` pushed? How deep does the stack get?

# %%
dis.dis(affine)
print("greatest depth:", affine.__code__.co_stacksize)

# %% [markdown]
# Bytecode is private to CPython, and every release changes it. So minidynamo first decodes it to a
# *neutral* instruction set, and nothing after that knows the version. For one thing, all
# arithmetic, comparisons and subscripts become `OPERATOR`, with a function and a count of operands.


# %%
def repeat(x, times):
    for turn in range(times):
        x = x * 2 if turn % 2 == 0 else x.sin()
    return x / x.shape[0]


for index, instruction in enumerate(decode(repeat.__code__).instructions):
    print(f"{index:3}  {instruction.name:<14}{instruction.argument}")

# %% [markdown]
# The loop and the `if` are gone: there are only jumps. A call has a second slot beside the
# callable, which is `NULL` unless CPython keeps a method's `self` there. `CALL` has the count of
# its arguments, and the names of those that are keywords. `GET_ITER` and the like ignore their `0`.
#
# ## By hand: an interpreter
#
# These few instructions are enough for `repeat`. Every operation on a value goes through the one
# function `apply`, which for now just does it.

# %%
NULL = object()


def interpret(function, arguments, apply):
    program = decode(function.__code__)
    variables = dict(zip(program.parameters, arguments, strict=True))
    stack, position = [], 0

    def pop(count):
        return [stack.pop() for _ in range(count)][::-1]

    while True:
        instruction = program.instructions[position]
        position += 1
        match instruction.name, instruction.argument:
            case "LOAD_CONST", constant:
                stack.append(constant)
            case "LOAD_FAST", name:
                stack.append(variables[name])
            case "STORE_FAST", name:
                variables[name] = stack.pop()
            case "LOAD_GLOBAL", name:
                stack.append((function.__builtins__ | function.__globals__)[name])
            case "LOAD_ATTR", name:
                stack.append(apply(getattr, stack.pop(), name))
            case "OPERATOR", (operation, count):
                stack.append(apply(operation, *pop(count)))
            case "PUSH_NULL", _:
                stack.append(NULL)
            case "SWAP", depth:
                stack[-1], stack[-depth] = stack[-depth], stack[-1]
            case "CALL", (count, ()):
                stack.append(apply(*(each for each in pop(count + 2) if each is not NULL)))
            case "GET_ITER", _:
                stack.append(apply(iter, stack.pop()))
            case "FOR_ITER", branch:
                stack.append(next(stack[-1], NULL))
                if stack[-1] is NULL:
                    pop(2)
                    position = branch.target
            case "JUMP", branch:
                position = branch.target
            case "POP_JUMP_IF", branch:
                if apply(bool, stack.pop()) == branch.when:
                    position = branch.target
            case "RETURN_VALUE", _:
                return stack.pop()
            case unknown:
                raise NotImplementedError(unknown)


x = torch.tensor([1.0, 2.0, 3.0, 4.0])
print("interpreted:", interpret(repeat, [x, 3], operator.call))
print("CPython:    ", repeat(x, 3))

# %% [markdown]
# ## By hand: the same interpreter, on symbols
#
# Now change the values, and leave the interpreter alone. A `Symbol` stands for a tensor whose data
# we do not have. It holds a *node* of the graph that will compute it, and an example on torch's
# `meta` device, which has a shape and a dtype but no memory.
#
# The new `apply` has one decision to make. If every operand is known, it does the operation now.
# If one is a symbol, it writes the operation down for later. That is *symbolic interpretation*.
#
# **Predict:** what is in the graph of `repeat(x, 3)`? Is there a loop, a `%`, or `x.shape[0]`?


# %%
class Symbol:
    def __init__(self, node, example):
        self.node, self.example = node, example


def trace(function, *arguments):
    graph = torch.fx.Graph()

    def apply(operation, *operands):
        if not any(isinstance(each, Symbol) for each in operands):
            return operation(*operands)
        if operation is bool:
            raise NotImplementedError("which way to jump depends on the data of a tensor")
        example = operation(*(getattr(each, "example", each) for each in operands))
        if operation is getattr and callable(example):  # A method: wait for its call.
            return lambda *rest: apply(getattr(torch, operands[1]), operands[0], *rest)
        if not isinstance(example, torch.Tensor):  # A shape or a dtype: the example knows it.
            return example
        nodes = tuple(getattr(each, "node", each) for each in operands)
        return Symbol(graph.call_function(operation, nodes), example)

    symbols = [
        Symbol(graph.placeholder(name), each.to("meta")) if torch.is_tensor(each) else each
        for name, each in zip(function.__code__.co_varnames, arguments, strict=False)
    ]
    graph.output(interpret(function, symbols, apply).node)
    return torch.fx.GraphModule({}, graph)


traced = trace(repeat, x, 3)
show(traced.code.strip())
print(traced(x))

# %% [markdown]
# All the Python has evaporated. The loop was *unrolled*, each `if` was decided, and the size became
# the constant 4. What remains is a straight line of tensor operations, in PyTorch's FX format. The
# price is that this graph is only right when `times` is 3 and `x` has 4 rows. Chapter 4 pays it.
#
# The impostor of chapter 1 took a branch on data without noticing. An interpreter sees the jump.


# %%
def clip(x):
    if x.sum() > 0:
        x = x - 1
    return x


try:
    trace(clip, x)
except NotImplementedError as error:
    print("cannot trace:", error)

# %% [markdown]
# ## Build your part: the interpreter
#
# In step 2 your `interpret` becomes nano's `Frame`, and the two halves of your `apply` become
# `Trace.fold`, which computes now, and `Trace.record`, which adds a node. Each value is now a
# `Variable`, so that the trace knows which came from outside. And the instructions are not
# CPython's own, which change with each version, but those that minidynamo's `decode` makes of them.
#
# Check your work with `python tutorials/check.py --step 2`.
#
# **Predict:** in `x.sin() * (n + 1)`, which instructions add a node to the graph?

# %%
demo(2)

# %% [markdown]
# ## Ours
#
# minidynamo has the same loop. It finds each handler in a table, and also follows exceptions to
# their `except` blocks.

# %%
quote("minidynamo.tracer.frame.Frame.run")

# %% [markdown]
# A handler is a few lines, and its docstring is its effect on the stack: before `--` after.

# %%
quote(
    "minidynamo.tracer.opcodes.expressions.operator",
    "minidynamo.tracer.opcodes.control.pop_jump_if",
    "minidynamo.tracer.operators.truth",
)

# %% [markdown]
# Your tracer kept plain Python objects on its stack. Ours keeps only `Variable`s, so that it
# always knows where each came from, and can change a list without changing the user's list.
#
# | Variable | Stands for |
# |---|---|
# | `Constant` | What is the same in every call: `2`, `range`, `torch.relu` |
# | `Tensor` | Your `Symbol`: a node, and a *fake tensor* as its example |
# | `Lazy` | Something from outside that nothing has looked at yet (chapter 4) |
# | `Object`, `List`, `Dict`, ... | What has an identity, with its pending changes (chapter 6) |
# | `Number` | An int or float that may differ from call to call (chapter 11) |
#
# A fake tensor is like one on the `meta` device, but it claims to be on the device of the real one.
# Chapter 8a builds one, and shows why that matters.
#
# The second half of your `apply` is `record`. Find its two steps: `run_on_fakes` learns the shape
# and dtype of the result, and `trace.graph.add` adds a node. The lines around them add guards, and
# note what the operation does besides returning, such as drawing random numbers.

# %%
quote("minidynamo.tracer.tensor_ops.record")

# %% [markdown]
# `steps` lists each instruction that was traced, with the stack before it. A `Lazy` is "unread".
#
# **Predict:** which instructions of `affine` add a node to the graph? Does `scale + 1`?

# %%
explanation = minidynamo.explain(affine, backend="eager")(x, 2)
print(explanation.steps)

# %% [markdown]
# Two do. `scale + 1` is done at once, and leaves a guard behind instead. The first operation on a
# tensor also guards the state of torch. The next chapter is about those.
#
# Here is `repeat` as blocks of instructions and the jumps between them, with the nodes that each
# instruction added.

# %%
explanation = minidynamo.explain(repeat, backend="eager")(x, 3)
draw(explanation.diagram("bytecode"), "03_bytecode")

# %% [markdown]
# For a longer trace, the report has a stepper. Go through `repeat` with it, and watch the stack,
# the locals and the graph.

# %%
report(explanation, "03_report")

# %% [markdown]
# ## The real thing
#
# In Dynamo the loop is `InstructionTranslatorBase.step`, in `torch/_dynamo/symbolic_convert.py`, a
# handler is a method with the name of its opcode, and a value is a `VariableTracker`. It works on
# each version's own bytecode. `TORCH_LOGS=trace_bytecode` prints each instruction, with the stack
# before it.

# %%
with torch_logs("trace_bytecode"):
    torch.compile(affine, backend="eager")(x, 2)

# %%
quote("torch._dynamo.symbolic_convert.InstructionTranslatorBase.SWAP")

# %% [markdown]
# **Predict:** does Dynamo get the same graph from `repeat` as you did?

# %%
under_both(repeat, (x, 3))

# %% [markdown]
# ## Exercises
#
# Write your answers in `tutorials/exercises/03_bytecode.py`, and check them with
# `python tutorials/check.py 3`.
#
# 1. **`copy`**: write the handler for `COPY`, which `a < b < c` needs. The check puts your handler
#    into minidynamo's own table, and compiles functions with it.
# 2. **`for_iter`**: likewise for the instruction that unrolls loops.
# 3. **`greatest_depth`**: find how deep a function's stack can get, without running it. It is one
#    more interpreter, whose only value is a depth, and which takes both sides of each jump.
