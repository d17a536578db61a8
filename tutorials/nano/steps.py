"""The ten steps of nano, and the file as it stands after each.

A snapshot is the reference, in which the functions of later steps have only their specification.

    python tutorials/nano/steps.py 3 > after_step_3.py
"""

import argparse
import ast
import inspect
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

REFERENCE = Path(__file__).with_name("nano.py")


@dataclass(frozen=True)
class Step:
    number: int
    name: str
    title: str
    chapter: str
    specifications: dict[str, str]
    """For each function that the student writes, in a good order, what its docstring gains."""

    @property
    def functions(self) -> tuple[str, ...]:
        return tuple(self.specifications)


HOOK = {
    "hook": """
        Return `Compiled(function, compiler, key, root_code)`. Calling that turns the hook on, calls
        `function`, and turns the hook off. Meanwhile `compiler` is asked about each new frame.

        - `key` tells our entries from those of other compilers. Use the compiler itself.
        - The hook skips the code of libraries, except for `root_code`. So give it the `__code__` of
          the function, or of `forward` for an `nn.Module`. If there is no `__code__`, give None.
        """,
    "Compiler.cache_for": """
        - If `place` is one of our CodeCaches already, return it. That happens after a graph break.
        - Otherwise it stands for the start of `code`. Make one CodeCache for it the first time, and
          keep that in `self.caches`. Its program is `decode(code)`, its point is instruction 0 with
          the parameters bound, `ResumePoint(0, program.parameters)`, and it has no siblings: {}.
        """,
    "Compiler.entry_for": """
        Look through `cache.all_entries`, oldest first. An entry fits if `guard.holds(call)` for all
        its guards, which are step 3's affair. If none fits, and there are fewer than
        RECOMPILE_LIMIT, get a new one from `self.convert(cache, call)`, keep it, and return it.
        """,
    "Compiler.__call__": """
        `function` is about to run with the tuple `values` as its arguments. `hooked` is not needed.
        Make the Call. Find the cache for `place` and `function.__code__`, and then the entry.

        - If there is no entry, or its `rewritten` is None, return None. Python then runs the frame.
        - Otherwise return `_runtime.Entry(self, (), (), run)`. The hook calls the function `run` in
          place of the frame, with no arguments, and that must return `entry.rewritten(call)`.
          (The empty tuples are for guards in C, which minidynamo has and nano has not.)
        """,
}

INTERPRETER = {
    "Frame.step": """
        Take `self.program.instructions[self.index]`, and move `self.index` on by one before running
        it, so that a jump can overrule that. Return what its handler returns:
        `OPCODES[instruction.name](self, instruction.name, instruction.argument)`.

        Each instruction takes one from `self.trace.fuel`. Raise Unsupported if that falls below
        zero, or if the instruction has no handler.
        """,
    "Frame.move": """
        Use `self.stack` directly, not `self.pop`. `self.slots` is a dict of the bound locals.

        LOAD_CONST value          push Constant(value)
        PUSH_NULL                 push NULL
        POP_TOP                   drop the top
        COPY n                    push the nth from the top, where the top is the first
        SWAP n                    exchange the top and the nth from the top
        LOAD_FAST name            push that local; if it is not bound, raise Unsupported
        LOAD_FAST_AND_CLEAR name  push that local, or NULL if it is not bound, and unbind it
        STORE_FAST name           pop into that local; storing NULL unbinds it
        """,
    "Frame.compute": """
        `self.pop()` gives the top, and `self.pop_many(n)` a list of the top n, deepest first.

        OPERATOR (function, n)  pop n operands; push `self.trace.apply(function, *operands)`
        LOAD_ATTR name          pop the owner; push `self.trace.get_attribute(owner, name)`
        CALL (n, keywords)      pop n + 2; push `self.trace.invoke(callee, args, kwargs)`

        For CALL, leave out any NULL from what you popped. The first that remains is the callee, and
        the rest are arguments. The last `len(keywords)` of them, often none, have those names.
        """,
    "Frame.control": """
        To jump, set `self.index` to `branch.target`. Only RETURN_VALUE returns anything.

        JUMP          jump
        POP_JUMP_IF   `self.pop()` a Variable, and jump if it is as `branch.when` says. For True and
                      False, ask `self.trace.apply(operator.truth, variable).value`. For the strings
                      "None" and "not None", ask whether `variable.value is None`.
        GET_ITER      replace the top by `self.trace.apply(iter, top)`
        FOR_ITER      pop the iterator. `self.trace.apply(next, iterator, NULL)` is its next item.
                      If that is NULL, jump. Otherwise push the iterator again, and then the item.
        RETURN_VALUE  return `self.stack.pop()`, which does not look at the value
        """,
    "Frame.load_name": """
        `self.trace.item(container, key, label)` gives the Variable under a key. The label is only
        for people to read. If the value that you end with is MISSING, raise Unsupported.

        LOAD_GLOBAL key  look in `self.trace.part(self.function, "__globals__")`, and if the value
                         is MISSING there, in the function's "__builtins__"
        LOAD_DEREF key   the container is the cell `self.look_at(self.slots[key])`; its key is None
        """,
    "Trace.fold": """
        `self.operands(args, kwargs)` gives the plain arguments and keyword arguments. Call the
        function on those by way of `attempt`, and return the result as a Constant. If the result is
        something that could change later (see `is_constant`), raise Unsupported.
        """,
    "Trace.record": """
        `self.operands(args, kwargs, part)` gives plain arguments and keyword arguments, in which a
        Tensor has become its example if `part` is "value", and its node if `part` is "node".

        1. Get the result for the examples: `example_result(function, args, kwargs, self.outside)`.
        2. If that `is_constant`, as `x.size(0)` is, return a Constant and add no node. The
           exception is `operator.setitem`, which gives None and must be in the graph all the same.
        3. Add a node to `self.graph`. If the function is the attribute of `torch.Tensor` that has
           its `__name__`, use `call_method(name, args, kwargs)`, and otherwise
           `call_function(function, args, kwargs)`.
        4. Return `self.wrap(result, node, args)`, where `args` are the Variables.
        """,
}

GUARDS = {
    "facts_about": """
        Two values must have equal facts only if one graph is right for both. Facts outlive the
        call, so they must not hold on to a tensor or any other object of the user's.

        - A tensor that `is_plain_tensor`: its type, dtype, shape, strides and `requires_grad`.
        - A value that `is_constant` is baked into the graph: its type and its value. Take care:
          1 == 1.0 == True, also inside tuples, and 0.0 == -0.0, while NaN is not equal to itself.
          The `repr` of a float, a range or a slice has none of these troubles. For a tuple, take
          its type and the facts about each item.
        - Anything else: just its type, since each thing that is read from it gets its own guard.
        """,
    "aliasing": """
        Return a list. A trace has one Variable for each object, so a graph for `f(a, a)` has one
        input, and is wrong for `f(a, b)`. Go by `id`, because `==` of tensors compares elements.
        """,
    "global_state": """
        Return a tuple of `is_torch_ordinary()`, whether grad mode is on, and the default dtype.
        """,
    "Guard.holds": """
        `source.load(call)` gives a source's value in this call. Pass the values of `self.sources`
        to `self.describe`, as separate arguments, and compare the result with `self.expected`.
        Loading may raise, if a list has become shorter, say. Then the guard does not hold.
        """,
    "guards_for": """
        Return a list of `Guard(describe, sources, expected)`, with what `describe` gives now:

        1. one for `global_state`, which needs no sources;
        2. one for `facts_about` each source, in the order of `reads`, so that the type of an object
           is checked before anything is read from it;
        3. one for the `aliasing` of all the sources whose values are not constants.

        With this, `compile(function, backend="eager")` works. Read `convert` to see how.
        """,
}

GRAPH_BREAKS = {
    "live_values": """
        Return `ResumePoint(index, locals, nulls)` and a list.

        - `index` is that of the frame's next instruction.
        - `locals` is a sorted tuple of the names in `frame.slots`. Leave out the free variables,
          which the function carries with it: `free_slot(name)` for each of the `co_freevars` of
          `frame.program.code`.
        - `nulls` is a tuple that says, for each slot of `frame.stack`, whether it is NULL.
        - The list has the Variables of those locals, in that order, and then those of the stack
          that are not NULL, from the bottom up. Do not `look_at` them: that would guard them.
        """,
    "break_stub": """
        `encode.stub_code(cache.program, point)` gives the code, and a list with a ResumePoint for
        each way out: falling through, jumping, and raising into a handler.

        Return `_runtime.BreakStub(code, caches)`, with a tuple of one CodeCache for each way out,
        `CodeCache(cache.program, way_out, cache.siblings)`.
        Keep these in `cache.siblings`, a dict by ResumePoint that all caches of one function share,
        and make only those that are not there yet. Otherwise each turn of a loop would compile.
        """,
    "break_graph": """
        An instruction that failed may have been half done, and so we start again. `failure.step` is
        how many instructions had finished. `interpret(cache.program, cache.point, call, stop)` runs
        `stop` instructions, and gives a RewrittenFrame that hands over the live values.

        That too may raise Unsupported: an iterator, for one, cannot be handed over. Its `step` is
        then where the thing was made. Stop there instead, and so on until it works.

        Set the RewrittenFrame's `reason` to the text of the first failure, and its `stub` to the
        `break_stub` for its `point`, and return it.
        """,
}

SIDE_EFFECTS = {
    "Journal.write": """
        - A container with a `source` came from outside. Append the write to this journal. One that
          the trace made needs no entry, since it is built from its items at the end.
        - If the container is open (its `items` are not None), also `store` the Variable in those
          items, by way of `attempt`, since an index may be out of range.

        Never touch `container.value`, which is the user's real object.
        """,
    "Journal.last_write": """
        `Trace.item` asks this before it reads the real object. Compare containers with `is`.
        """,
    "Journal.replay": """
        `Trace.contents` has just read `container.items` from the real object, which has seen none
        of our writes. `store` in those items each write to this container, oldest first.
        """,
    "commit": """
        `writes` is a list of (container, key, value), and `source.load(call)` gives a real object.
        The graph has run by now. Use `store`, and keep the order.
        """,
    "assign": """
        Each is a `frame.trace.journal.write(container, key, value)`, with values from `frame.pop`.

        STORE_GLOBAL key  pop the value. The container is the function's "__globals__".
        STORE_DEREF key   pop the value. The container is the cell, with the key None. See
                          `Frame.load_name` for both.
        STORE_ATTR key    pop the owner, and then the value. `attributes_to_write` gives the
                          container.
        STORE_SUBSCR      pop the index, the container, and then the value. The container may be a
                          tensor, so do not write, but call
                          `frame.trace.apply(operator.setitem, container, index, value)`.
        """,
    "change": """
        `container` and `args` are Variables, and `type(container.value)` is list or dict. Write to
        `trace.journal`, where the key MISSING appends.

        - `operator.setitem` with (key, value), if `trace.unwrap(key)` is an int or a str. Open a
          list first, with `trace.contents`, so that its length is guarded and the index is checked.
        - `list.append` with (item,), on a list. Do not open the list, or a log that grows would
          cause a recompile in every call.
        - `list.extend` or `operator.iadd` with (iterable,), on a list, unless the iterable is a
          Temporary. Its Variables are `trace.apply(list, iterable).items`.

        Raise Unsupported for all else. Return the container for `iadd`, or else Constant(None).
        """,
}

CALLS_AND_MODULES = {
    "bind": """
        Return a dict from the name of each parameter of `code` to a Variable.

        1. Make `FunctionType(code, {}, closure=cells)`, with a tuple of one `CellType()` for each
           of the `co_freevars`. Set its `__defaults__` and `__kwdefaults__` to those of `function`,
           each as `trace.contents(trace.part(function, name))`, which also guards them.
        2. Call `bind` of its `inspect.signature` by way of `attempt`, and then `apply_defaults`.
        3. `trace.lift` each of the `arguments`, since `*args` is still a plain tuple, for example.

        A comprehension of Python 3.11 has one parameter, ".0", which `inspect` renames. If that is
        the first of `code.co_varnames`, return {".0": args[0]}.
        """,
    "inline": """
        The code is `trace.part(function, "__code__").value`. Make a Frame with its decoded program,
        and with the slots from `bind`. Call `step` until that gives something other than None.

        Keep `trace.depth` one higher while the frame runs, and raise Unsupported if it is 40
        already. Let any Unsupported pass: the outermost frame will break at its own call.
        """,
    "inherited_attribute": """
        Go by `on_class.value`:

        - A Python function is bound: `Method(MethodType, items=(on_class, owner))`.
        - A `property` is called: `trace.invoke` its getter, `trace.part(on_class, "fget")`.
        - If it is MISSING and `owner.value` is an `nn.Module`, it may be `registered`.
        - If it is still missing, or its type has a `__get__` of another kind, raise Unsupported.
        - Anything else is a plain class attribute: return `on_class`.
        """,
    "call_special": """
        With `kind = type(owner.value)`, the Variable for the method, with a guard on it, is
        `trace.read(label, class_attribute, kind, name)`. If its value is a Python function,
        `trace.invoke` it with `owner` before the arguments. Otherwise raise Unsupported.
        """,
    "call_module": """
        `trace.read(label, is_hookless, module.source)` gives a Constant, and guards it. If its
        value is false, raise Unsupported. Otherwise get the attribute "forward" and invoke that.
        Nothing more is needed: parameters are attributes, so they become inputs of the graph.
        """,
}

LOWERING = {
    "decompose": """
        `args` are real tensors and numbers. Write plain torch code: the Recorder hears what it
        does. Use only `+ - * <=`, negation, `torch.exp`, `torch.reciprocal`, `torch.where`, and
        operators that have a rule here. A large input must not give NaN where eager does not.

        aten.sigmoid.default (x)                          1 / (1 + exp(-x))
        aten.silu.default (x)                             x * sigmoid(x)
        aten.pow.Tensor_Scalar (x, n)                     only for n of 2 or 3
        aten.rsub.Scalar (x, number)                      number - x, but that is `rsub` again;
                                                          no rule if there is a third argument
        aten.tanh_backward.default (grad, y)              grad * (1 - y * y)
        aten.threshold_backward.default (grad, x, limit)  0.0 where x <= limit, and else grad
        """,
    "Recorder.record": """
        1. If there are no `kwargs`, and all `tensors_in(args)` have a dtype in FLOATS, try
           `decompose`. A mode is off while it handles an operator, so do that inside `with self:`.
           If there is a rule, its operators have now been recorded: return its result.
        2. Otherwise run `op`, `self.emit` a node for it, `self.remember` that the node computes the
           result, and return the result.
        """,
    "Recorder.node_of": """
        `self.views` maps a tensor's `untyped_storage()` to a dict from `layout_of(tensor)` to node.

        If the storage or the layout is not there, the tensor is a view that a write has made stale.
        Then `self.emit` an `aten.as_strided.default` of `self.base_of(tensor)`, with the first
        three parts of the layout, and `self.remember` it.
        """,
    "updated": """
        Clone `base`. Call `op` on the view `as_strided(*layout)` of the clone, followed by the
        other arguments. Return the clone.
        """,
    "Recorder.functionalize": """
        The base, `self.base_of(args[0])`, is the tensor that owns the memory. First get a node for
        what the base will hold after the write:

        - `TWINS.get(op.overloadpacket)` may be an operator that does the same without writing. Use
          it if `args[0]`, the base and the twin's result all have the same `layout_of`. Call it
          inside `with self:`, so that it is recorded, and take `self.node_of` its result.
        - Otherwise `self.emit(updated, base, layout[:3], op, *args[1:], **kwargs)`, with the layout
          of `args[0]`.

        All nodes for this memory are now stale: clear the dict that `self.views` has for the base's
        storage, and `self.remember` the new node for the base. Last, really run `op`, and return
        its result.
        """,
    "lower": """
        Make a Recorder, and let it `run_graph`. End its graph with `graph.output` of a tuple of the
        `node_of` each output, and return `fx.GraphModule({}, graph)`.

        With this, `compile(function, backend="aten")` works where no gradient is needed.
        """,
}

FUSION = {
    "schedule": """
        Return a list of groups, each a list of nodes in the graph's order. A group is one node that
        is not `is_fusible(node, dtypes)`, or fusible nodes with one `node.meta["val"].shape`. Each
        group must come after all those that it reads from (see `node.all_input_nodes`).

        Keep a waiting group for each shape, and go through the nodes. If a node reads from waiting
        groups other than the one that it will join, those must run now: move them to the result.
        Then a fusible node joins the waiting group of its shape, and any other goes straight to the
        result. What still waits at the end is needed by nobody, and is left out.
        """,
    "print_numpy": """
        `inputs` and `outputs` are the `boundary` of `nodes`. For `(x * y).sin()`, return:

            def kernel(inputs, outputs):
                for in0, in1, out0, tmp0 in tiles(inputs, outputs, ['float32']):
                    np.multiply(in0, in1, out=tmp0)
                    np.sin(tmp0, out=out0)

        Each node that is not an output needs a spare tile, of its own `node.meta["val"].dtype`,
        which may be bool. With a dict of a name for each node, `spell` gives the code for each of a
        node's `args`, and its line is `op_of(node).numpy.format(*operands, out=name)`.
        """,
    "make_kernel": """
        Print the source once, with `target.print(inputs, nodes, outputs)`, and `target.load` it to
        get `launch`. Add one to `stats["kernels"]`. Return a function, with the source as its
        attribute `source`, that takes a tensor for each input as separate arguments, and:

        1. makes new outputs with `torch.empty_strided`, each like its `node.meta["val"]`;
        2. calls `launch` with a list of the inputs, detached, and the list of the outputs, inside
           `np.errstate(all="ignore")`, since torch does not warn of `log(0)` and NumPy does;
        3. adds one to `stats["launches"]`, and returns the outputs.
        """,
    "fuse": """
        `schedule` the graph's nodes for `target.dtypes`, and `join` the groups with `make_kernel`.

        With this, `compile(function)` works where no gradient is needed.
        """,
}

BACKWARD = {
    "lower_joint": """
        Begin as in `lower`, and take the `node_of` each output at once. Then:

        1. Get a tangent from `recorder.add_input("tangent", example)`, where the example is ones
           like output number `root`.
        2. Inside `with recorder:`, call `gradients_of(outputs[root], inputs, tangent)` by way of
           `attempt`. Autograd runs ATen operators too, and so the backward pass is recorded.
        3. The graph's output is a pair of lists: the nodes of the outputs, and for each input the
           node of its gradient, or None if it has none.
        """,
    "partition": """
        The joint graph has, in order: the placeholders of the inputs, the forward nodes, the
        placeholder of the tangent, the backward nodes, and the output node, whose `args[0]` is the
        pair (outputs, gradients).

        Save just those inputs and forward nodes that a backward node reads (see `boundary`), or
        that are gradients themselves. Return the two GraphModules, each made by `extract`.
        """,
    "CompiledFunction.forward": """
        `plan.forward(*inputs)` gives `plan.count` outputs, and then the tensors to save.

        1. Keep `plan`, and `captured_backward(plan, inputs)`, on `ctx`. Do that first, since the
           latter notes the state of the random generator.
        2. Run the forward graph. Give the saved tensors to `ctx.save_for_backward`, so that
           autograd frees them, and notices if one is overwritten.
        3. `detach` each output, or autograd would forbid writes to one that is a view. Give all but
           number `plan.root` to `ctx.mark_non_differentiable`. Return the outputs as a tuple.
        """,
    "CompiledFunction.backward": """
        Return a tuple: None for `plan`, and then the gradient of each input. The tangent is number
        `plan.root`. The saved tensors are `ctx.saved_tensors`, but only ask for them if
        `plan.saves`: eager lets a graph that saves nothing be differentiated many times.

        - If grad mode is on (that is `create_graph=True`), or the tangent is not `is_plain_tensor`,
          or not `is_torch_ordinary()`, call what `captured_backward` gave you, with the tangent.
        - Otherwise call `plan.backward(*saved, tangent)`. That was recorded for certain strides, so
          first copy the tangent into `torch.empty_like(plan.tangent, device="cpu")`.
        """,
}

TRITON = {
    "print_offset": """
        The code is an expression in `index`, which counts the elements of `shape` row by row. Along
        dimension d, that element is at `index // (product of the later sizes) % shape[d]`. Multiply
        each such position by its stride in `example.expand(shape)`, and add them up.

        Return just "index" for a contiguous tensor of that very shape. The result must be a block
        of offsets even if all are zero, so it is then "index * 0", and not "0".
        """,
    "print_triton": """
        All nodes have the shape of `outputs[0].meta["val"]`. For `(x * y).sin()`, where x has the
        shape (5, 3) and y has (3,), return:

            def kernel(in0, in1, out0, BLOCK: tl.constexpr):
                index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
                mask = index < 15
                v0 = tl.load(in0 + (index), mask=mask)
                v1 = tl.load(in1 + (index // 1 % 3 * 1), mask=mask)
                v2 = v0 * v1
                v3 = tl.sin(v2)
                tl.store(out0 + (index), v3, mask=mask)

        A node's code is `op_of(node).triton.format(*operands)`. Outputs have strides too, so they
        need `print_offset` as inputs do. With this, `compile(function, backend="triton")` works.
        """,
}

STEPS = (
    Step(1, "hook", "Run something else in a frame's place", "02_frame_hook", HOOK),
    Step(2, "interpreter", "From bytecode to a graph", "03_bytecode", INTERPRETER),
    Step(3, "guards", "Know when a graph is right for another call", "04_guards", GUARDS),
    Step(4, "graph_breaks", "Let Python run one instruction", "05_graph_breaks", GRAPH_BREAKS),
    Step(5, "side_effects", "Do the writes after the graph", "06_side_effects", SIDE_EFFECTS),
    Step(6, "calls_and_modules", "One graph for many functions", "07_modules", CALLS_AND_MODULES),
    Step(7, "lowering", "A few simple operators, and no writes", "08_lowering", LOWERING),
    Step(8, "fusion", "Many operators in one pass over memory", "08_fusion", FUSION),
    Step(9, "backward", "Record the backward pass, and train a GPT", "10_autograd", BACKWARD),
    Step(10, "triton", "The same kernels, for a GPU", "09_triton_and_c", TRITON),
)


def definitions(source: str) -> dict[str, ast.FunctionDef]:
    """The functions and methods of a file, by names such as `hook` and `Frame.step`."""
    found = {}
    for statement in ast.parse(source).body:
        is_class = isinstance(statement, ast.ClassDef)
        for each in statement.body if is_class else [statement]:
            if isinstance(each, ast.FunctionDef):
                found[f"{statement.name}.{each.name}" if is_class else each.name] = each
    return found


def blank_body(definition: ast.FunctionDef, step: Step, specification: str) -> str:
    parts = [ast.get_docstring(definition), inspect.cleandoc(specification).rstrip()]
    docstring = "\n\n".join(filter(None, parts))
    # The first line of a docstring shares its line with the quotes, as a specification's cannot.
    opening = "" if parts[0] else "\n"
    body = f'"""{opening}{docstring}\n"""\nraise NotImplementedError  # Step {step.number}\n'
    return textwrap.indent(body, " " * definition.body[0].col_offset)


def snapshot(number: int) -> str:
    """The source of nano after so many steps: 0 is the starting file, and 10 the reference."""
    if number not in range(len(STEPS) + 1):
        raise ValueError(f"there is no snapshot {number!r}; they are 0 to {len(STEPS)}")
    source = REFERENCE.read_text(encoding="utf-8")
    lines, found = source.splitlines(keepends=True), definitions(source)
    for step in STEPS[number:]:
        for name, specification in step.specifications.items():
            definition = found[name]
            start, end = definition.body[0].lineno - 1, definition.end_lineno
            # Empty strings keep the other lines at their numbers.
            lines[start:end] = [""] * (end - start)
            lines[start] = blank_body(definition, step, specification)
    return "".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print nano as it stands after a step.")
    parser.add_argument("step", type=int, choices=range(len(STEPS) + 1))
    number = parser.parse_args().step
    if not REFERENCE.exists():
        parser.error("this copy of the course has no finished nano; ask for the snapshot")
    sys.stdout.write(snapshot(number))
