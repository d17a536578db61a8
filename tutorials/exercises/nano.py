"""nano: a whole `torch.compile` in one file. Use it as `nano.compile(function_or_module)`.

Steps 1 to 6 are the front end (Dynamo), which turns Python frames into FX graphs. Steps 7 to 10
are the backend (AOTAutograd and Inductor), which turns a graph into kernels. To see the whole
first, read `convert` and `compile_stage`.

Three rules keep it right. What it does not know, it leaves to Python. A graph never writes to its
inputs. And nothing that the program can see changes until the graph has run to its end.
"""

import builtins
import contextlib
import functools
import inspect
import itertools
import linecache
import math
import operator
import warnings
from collections import Counter, namedtuple
from dataclasses import dataclass, field
from operator import getitem
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace

import numpy as np
import torch
from torch import fx, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from minidynamo import _runtime
from minidynamo.cpython import encode
from minidynamo.cpython.decode import decode
from minidynamo.cpython.instructions import ResumePoint, free_slot

aten = torch.ops.aten
stats = Counter()  # Of "graphs", "breaks", "backwards", "kernels" and "launches".

# ---- Step 1. The hook: run something else in a frame's place -------------------------------------

RECOMPILE_LIMIT = 8

# If all the guards hold, `rewritten(call)` runs instead of the frame. None leaves it to Python.
CacheEntry = namedtuple("CacheEntry", "guards rewritten")


@dataclass
class Call:
    function: FunctionType
    values: tuple  # The frame's arguments, or after a graph break its live values.
    outputs: tuple = ()  # Of the graph, once that has run.
    loaded: dict = field(default_factory=dict)  # The value of each Source that has been loaded.


class CodeCache(_runtime.Cache):
    """The entries for one place in a program: its start, or a place after a graph break."""

    def __init__(self, program, point, siblings):
        self.program, self.point, self.all_entries = program, point, []
        self.siblings = siblings  # The program's caches for places after a break, by ResumePoint.

    def resume_code(self, throwing):
        """The hook asks for this, the rest of the function, when that must run uncompiled."""
        return encode.resume_code(self.program, self.point, throwing)


class Compiler:
    """The hook's callback. `convert(cache, call)` makes a CacheEntry for a call that none fits."""

    def __init__(self, convert):
        self.convert, self.caches = convert, {}

    def cache_for(self, place, code):
        """Our CodeCache for `place`, the object that the hook keeps for this code.

        - If `place` is one of our CodeCaches already, return it. That happens after a graph break.
        - Otherwise it stands for the start of `code`. Make one CodeCache for it the first time, and
          keep that in `self.caches`. Its program is `decode(code)`, its point is instruction 0 with
          the parameters bound, `ResumePoint(0, program.parameters)`, and it has no siblings: {}.
        """
        raise NotImplementedError  # Step 1

    def entry_for(self, cache, call):
        """The first entry whose guards hold, or else a new one, or None if there are too many.

        Look through `cache.all_entries`, oldest first. An entry fits if `guard.holds(call)` for all
        its guards, which are step 3's affair. If none fits, and there are fewer than
        RECOMPILE_LIMIT, get a new one from `self.convert(cache, call)`, keep it, and return it.
        """
        raise NotImplementedError  # Step 1

    def __call__(self, hooked, place, function, values):
        """The hook calls this as a frame is about to start, and after each graph break.

        `function` is about to run with the tuple `values` as its arguments. `hooked` is not needed.
        Make the Call. Find the cache for `place` and `function.__code__`, and then the entry.

        - If there is no entry, or its `rewritten` is None, return None. Python then runs the frame.
        - Otherwise return `_runtime.Entry(self, (), (), run)`. The hook calls the function `run` in
          place of the frame, with no arguments, and that must return `entry.rewritten(call)`.
          (The empty tuples are for guards in C, which minidynamo has and nano has not.)
        """
        raise NotImplementedError  # Step 1


class Compiled(_runtime.Hooked):
    """Calls a function with the hook on. As an attribute of a class, it binds as a method does."""

    def __get__(self, instance, owner=None):
        return self if instance is None else MethodType(self, instance)


def hook(function, compiler):
    """A function or module whose frames go to `compiler`. Those of libraries it calls do not.

    Return `Compiled(function, compiler, key, root_code)`. Calling that turns the hook on, calls
    `function`, and turns the hook off. Meanwhile `compiler` is asked about each new frame.

    - `key` tells our entries from those of other compilers. Use the compiler itself.
    - The hook skips the code of libraries, except for `root_code`. So give it the `__code__` of
      the function, or of `forward` for an `nn.Module`. If there is no `__code__`, give None.
    """
    raise NotImplementedError  # Step 1


# ---- Step 2. The interpreter: from bytecode to a graph. First, what it computes with -------------


class Unsupported(Exception):
    """We cannot do this exactly as Python would. The graph has to end before `step`."""

    step = None


def attempt(function, /, *args, **kwargs):
    """Do a piece of the user's program now. If it raises, Python shall raise, in its own way."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise Unsupported(str(error)) from None


@dataclass(eq=False)
class Source:
    """How to get a value again in a later Call: `step(*operands)`. An operand may be a Source."""

    name: str
    step: object = None  # Without one, the name is a field of the Call.
    operands: tuple = ()

    def load(self, call):
        if self.step is None:
            return getattr(call, self.name)
        if self not in call.loaded:
            operands = [x.load(call) if isinstance(x, Source) else x for x in self.operands]
            call.loaded[self] = self.step(*operands)
        return call.loaded[self]


@dataclass(eq=False)
class Variable:
    """What the interpreter holds in place of a value. One that came from outside has a source."""

    value: object
    source: Source = None
    node: fx.Node = None  # Of a Tensor.
    items: object = None  # Of a Container or a Method.
    born: int = 0  # Of a Temporary.


class Lazy(Variable):
    """An argument that nothing has looked at yet. If nothing does, it needs no guard."""


class Constant(Variable):
    """A value that cannot change, and is the same in every call that passes the guards."""


class Tensor(Variable):
    """The result of a `node`. The value is only an example, which tells its shape and dtype."""


class Container(Variable):
    """A list, tuple, dict or cell. Its `items` are Variables, or None until it is opened."""


class Object(Variable):
    """Any other value from outside. We rely on its type, and on what we read from it."""


class Method(Variable):
    """Its `items` are a function and the object that this is bound to."""


class Temporary(Variable):
    """An iterator or a new function, made at step `born`. It cannot outlive the trace."""


FUNCTION, VALUES, OUTPUTS = Source("function"), Source("values"), Source("outputs")
NULL, MISSING = Variable(0), object()  # CPython's empty slot on the stack; and "there is none".


def functions_in(home, names=None):
    names = names or [name for name in dir(home) if not name.startswith("_")]
    return {each for name in names if inspect.isroutine(each := getattr(home, name, None))}


# The functions that we know. Any other that is not written in Python breaks the graph.
ATEN = {name.removeprefix("aten::").split(".")[0] for name in torch._C._dispatch_get_all_op_names()}
ATEN -= {"backward", "detach_", "requires_grad_", "retain_grad", "rename_", "squeeze_"}
ATEN |= {"tensor", "float", "double", "half", "bfloat16", "long", "int", "bool", "cpu"}
METADATA = functions_in(torch.Tensor, "size dim numel is_floating_point is_contiguous".split())
TORCH = METADATA | functions_in(torch._C._VariableFunctions, ATEN) | functions_in(nn.functional)
TORCH |= functions_in(torch.Tensor, ATEN) | functions_in(torch, torch.functional.__all__)
OPERATORS = functions_in(operator) | {abs, pow, len}
OPERATORS -= {operator.call, operator.delitem, operator.is_, operator.is_not, operator.imatmul}
PURE = OPERATORS | functions_in(math) | {int, float, bool, str, range, slice, min, max, round, sum}
ITERATING = {iter, list, tuple, zip, enumerate, itertools.islice}
READING = {len, operator.truth, operator.not_, getitem, operator.add, operator.mul}
READING |= {next, reversed, dict.get, dict.keys, dict.values, dict.items}
WRITING = {list.append, list.extend, operator.iadd, operator.setitem}
KNOWN = TORCH | PURE | ITERATING | READING | WRITING | {isinstance}

# FX would print `0 += x` and `-2 ** x`. After a number, we record an operator that does the same.
AFTER_A_NUMBER = {getattr(operator, f"i{x.__name__.strip('_')}", None): x for x in OPERATORS}
AFTER_A_NUMBER |= {operator.pow: pow, operator.ipow: pow}

DATA = {type(None), type(...), bool, int, float, str, range, CodeType, type, type(torch.Tensor)}
DATA |= {torch.Size, torch.dtype, torch.device, torch.memory_format}
PLAIN_KEYS = torch._C._dispatch_keys(torch.empty(0))


def is_constant(value):
    """Whether it is plain data that cannot change, or a function that we know."""
    if type(value) is tuple:
        return all(map(is_constant, value))
    if type(value) is slice:
        return is_constant((value.start, value.stop, value.step))
    is_function = type(value) in (FunctionType, type(len), type(list.append))
    return type(value) in DATA or value is MISSING or (is_function and value in KNOWN)


def is_plain_tensor(value):
    """Whether it is a dense tensor on the CPU, and neither a subclass nor otherwise special."""
    is_tensor = type(value) in (torch.Tensor, nn.Parameter)
    return is_tensor and torch._C._dispatch_keys(value) == PLAIN_KEYS


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def lookup(place, key):
    """An item of a dict, or the contents of a cell, or MISSING."""
    if type(place) is CellType:
        return MISSING if place == CellType() else place.cell_contents
    return place.get(key, MISSING)


def class_attribute(cls, name):
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)


def is_usual(cls, method):
    """Whether a class keeps attributes in a dict, and has the usual `__getattribute__`, say."""
    usual = [getattr(base, method) for base in (object, ModuleType, SimpleNamespace, nn.Module)]
    return class_attribute(cls, method) in usual and class_attribute(cls, "__dict__") is not MISSING


class Probe(TorchDispatchMode):
    """Hears of each ATen operator that runs, and refuses those that a graph cannot hold.

    Our examples are real tensors, where minidynamo's and Dynamo's are fake. That takes time, but
    torch itself then tells us every shape. This class makes sure that no *data* gets into a graph.
    """

    _should_skip_dynamo = classmethod(lambda cls: False)  # Or torch would import the real one.

    def __init__(self, outside):
        super().__init__()
        self.outside, self.heard = outside, set()  # The storages of inputs; the ids of operands.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, tags, parameters = kwargs or {}, set(op.tags), op._schema.arguments
        if op is aten.index.Tensor and all(x.dtype.itemsize > 1 for x in tensors_in(args[1])):
            tags.clear()  # Only a mask gives a size that depends on data.
        if op is aten.squeeze_.dim:
            tags.clear()  # Only `matmul` does this, to a product of its own.
        if tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}:
            raise Unsupported(f"{op} depends on the data of a tensor")
        given = dict(zip((each.name for each in parameters), args, strict=False))
        is_batch_norm = given.get("training") and given.get("running_mean") is not None
        if op.namespace != "aten" or torch.Tag.inplace_view in tags or is_batch_norm:
            raise Unsupported(f"{op} has side effects")
        written = [each for each in parameters if each.alias_info and each.alias_info.is_write]
        if written and (written != parameters[:1] or args[0].untyped_storage() in self.outside):
            raise Unsupported(f"{op} writes to a tensor from outside the graph")
        self.heard.update(map(id, tensors_in(args, kwargs)))
        with torch.random.fork_rng([]):  # So that examples which work once will work every time.
            result = self.run(op, args, kwargs)
        if not all(map(is_plain_tensor, tensors_in(result))):
            raise Unsupported(f"{op} makes a special kind of tensor")
        return result

    def run(self, op, args, kwargs):
        return op(*args, **kwargs)


def example_result(function, args, kwargs, outside):
    """Run a function of torch on examples. Raise Unsupported unless it can go into a graph."""
    if {"out", "requires_grad"} & kwargs.keys() or any(map(callable, tree_leaves((args, kwargs)))):
        raise Unsupported(f"an unusual argument of {function.__name__}")
    with warnings.catch_warnings(action="error"), Probe(outside) as probe:
        result = attempt(function, *args, **kwargs)
    if function in METADATA or function is len:
        return result
    results = tensors_in(result)
    if function is not operator.setitem and not 0 < len(results) == len(tree_leaves(result)):
        raise Unsupported(f"{function.__name__} does not give tensors")
    unheard = {*map(id, tensors_in(args, kwargs))} - probe.heard - {*map(id, results)}
    if unheard and not function.__name__.endswith(("_as", "to")):  # As in `torch.tensor([x, y])`.
        raise Unsupported(f"{function.__name__} reads data behind ATen's back")
    return result


# ---- Step 2, continued: what operations on Variables mean ----------------------------------------


class Trace:
    """All that interpreting one Call has found: a graph, the values it read, and its writes."""

    def __init__(self, call):
        self.call, self.graph, self.journal = call, fx.Graph(), Journal()
        self.reads = {}  # The value of each Source that we relied on. Step 3 guards these.
        self.inputs, self.outside = [], set()  # The graph's input Tensors, and their storages.
        self.sources, self.seen = {}, {}  # One Source for each path; one Variable for each id.
        self.steps = 0  # How many instructions the outermost frame has finished.
        self.fuel, self.depth = 30_000, 0  # An endless loop or recursion must not hang us.

    def read(self, name, step, *operands):
        """The Variable for `step(*operands)`, a value from outside. An object has just one."""
        source = self.sources.setdefault((step, *operands), Source(name, step, operands))
        value = self.reads[source] = source.load(self.call)
        if is_constant(value):
            return Constant(value, source)
        if id(value) not in self.seen and is_plain_tensor(value):
            node = self.graph.placeholder(name.replace(".", "_"))
            example = value.detach().requires_grad_(value.requires_grad)
            self.seen[id(value)] = Tensor(example, source, node)
            self.inputs.append(self.seen[id(value)])
            self.outside.add(value.untyped_storage())
        kind = Container if type(value) in (list, tuple, dict, CellType) else Object
        return self.seen.setdefault(id(value), kind(value, source))

    def item(self, container, key, name):
        """The Variable under one key of a dict or cell. Its value is MISSING if there is none."""
        if container.items is not None:
            return container.items.get(key, Constant(MISSING))
        written = self.journal.last_write(container, key) if self.journal else None
        return written or self.read(name, lookup, container.source, key)

    def contents(self, variable):
        """Open a Container, and return its items. Of a Constant or a Temporary, the value."""
        if isinstance(variable, Constant | Temporary):
            return variable.value
        kind, source = type(variable.value), variable.source
        if not isinstance(variable, Container) or kind is CellType or len(variable.value) > 1000:
            raise Unsupported(f"the contents of this {kind.__name__}")
        if variable.items is None:
            keys = range(self.read(f"len({source.name})", len, source).value)
            if kind is dict:
                keys = self.unwrap(self.read(f"tuple({source.name})", tuple, source))
            items = {x: self.read(f"{source.name}[{x!r}]", getitem, source, x) for x in keys}
            variable.items = items if kind is dict else kind(items.values())
            if self.journal:
                self.journal.replay(variable)
        return variable.items

    def lift(self, value):
        """The Variable for something that was made during the trace, and may hold Variables."""
        if isinstance(value, Variable):
            return value
        if is_constant(value):
            return Constant(value)
        if type(value) is dict:
            items = {key: self.lift(each) for key, each in value.items()}
        elif isinstance(value, list | tuple):
            items = type(value)([self.lift(each) for each in value])
        else:
            return Temporary(value, born=self.steps)
        if type(items) is tuple and all(isinstance(each, Constant) for each in items):
            return Constant(tuple(each.value for each in items))
        return Container(items, items=items)

    def unwrap(self, variable, part=None):
        """The plain value of a Variable that is all constants. A Tensor gives its field `part`."""
        if isinstance(variable, Constant):
            return variable.value
        if isinstance(variable, Tensor) and part:
            return getattr(variable, part)
        if not isinstance(variable.value, list | tuple):
            raise Unsupported(f"the value of a {type(variable.value).__name__} is needed")
        items = [attempt(self.unwrap, each, part) for each in self.contents(variable)]
        return items if type(variable.value) is list else tuple(items)

    def operands(self, args, kwargs, part=None):
        options = {name: self.unwrap(each, part) for name, each in kwargs.items()}
        return tuple(self.unwrap(each, part) for each in args), options

    def apply(self, function, /, *args, **kwargs):
        """Call a real function on Variables. This is where each kind of call is sent its way."""
        first = args[0] if args else NULL
        if function in ITERATING:
            _, options = self.operands((), kwargs)
            return self.lift(attempt(function, *map(self.iterable, args), **options))
        if function is isinstance and len(args) == 2 and type(first) not in (Method, Temporary):
            return Constant(attempt(isinstance, first.value, self.unwrap(args[1])))
        if isinstance(first, Object) and function in (len, getitem):
            return call_special(self, first, f"__{function.__name__}__", args[1:], kwargs)
        if function in WRITING and type(first.value) in (list, dict) and not kwargs:
            return change(self, function, *args)
        has_tensor = any(isinstance(x, Tensor) for x in args) and not isinstance(first, Container)
        if has_tensor and isinstance(first, Constant):
            function = AFTER_A_NUMBER.get(function, function)
        if function in TORCH or (function in OPERATORS and has_tensor):
            return self.record(function, args, kwargs)
        if function in READING and not kwargs and args:  # Python does it, on a list of Variables.
            rest = args[1:] if function is next else [*map(self.contents, args[1:2]), *args[2:]]
            return self.lift(attempt(function, self.contents(first), *rest))
        if function in PURE:
            return self.fold(function, args, kwargs)
        raise Unsupported(f"a call of {getattr(function, '__name__', function)}")

    def iterable(self, variable):
        if isinstance(variable, Tensor):
            variable = self.apply(torch.Tensor.unbind, variable)
        elif isinstance(variable, Object):
            variable = call_special(self, variable, "__iter__", [], {})
        return self.contents(variable)

    def fold(self, function, args, kwargs):
        """Call a pure function of constants now, so that it leaves nothing in the graph.

        `self.operands(args, kwargs)` gives the plain arguments and keyword arguments. Call the
        function on those by way of `attempt`, and return the result as a Constant. If the result is
        something that could change later (see `is_constant`), raise Unsupported.
        """
        raise NotImplementedError  # Step 2

    def record(self, function, args, kwargs):
        """Add a call of a function of torch to the graph, and return the Variable of its result.

        `self.operands(args, kwargs, part)` gives plain arguments and keyword arguments, in which a
        Tensor has become its example if `part` is "value", and its node if `part` is "node".

        1. Get the result for the examples: `example_result(function, args, kwargs, self.outside)`.
        2. If that `is_constant`, as `x.size(0)` is, return a Constant and add no node. The
           exception is `operator.setitem`, which gives None and must be in the graph all the same.
        3. Add a node to `self.graph`. If the function is the attribute of `torch.Tensor` that has
           its `__name__`, use `call_method(name, args, kwargs)`, and otherwise
           `call_function(function, args, kwargs)`.
        4. Return `self.wrap(result, node, args)`, where `args` are the Variables.
        """
        raise NotImplementedError  # Step 2

    def wrap(self, result, node, args):
        """The Variable for the example `result` of a node that was given the Variables `args`."""
        if isinstance(result, torch.Tensor):
            variable = next((each for each in args if each.value is result), Tensor(result))
            variable.node = node  # `x.relu_()` gives `x` itself, which is still one Variable.
            return variable
        if result is None:
            return Constant(None)
        parts = [self.graph.call_function(getitem, (node, i)) for i in range(len(result))]
        items = [self.wrap(each, part, args) for each, part in zip(result, parts, strict=True)]
        return self.lift(type(result)(items))

    def get_attribute(self, owner, name):
        """`owner.name`. As in Python, a descriptor with `__set__` wins over the object's dict."""
        kind = type(owner.value)
        on_class = self.read(f"{kind.__name__}.{name}", class_attribute, kind, name)
        if isinstance(owner, Object):
            own = self.item(self.namespace(owner), name, f"{owner.source.name}.{name}")
            if own.value is not MISSING and not hasattr(type(on_class.value), "__set__"):
                return own
            return inherited_attribute(self, owner, name, on_class)
        if isinstance(owner, Tensor) and name in "shape ndim dtype device requires_grad".split():
            return Constant(getattr(owner.value, name))
        if isinstance(owner, Tensor) and name in ("T", "mT"):
            return self.record(getattr, [owner, Constant(name)], {})
        if kind.__module__ == "torch.return_types" and name in kind.__match_args__:
            return getattr(owner.items, name)
        is_method = type(on_class.value) in (FunctionType, type(list.append))
        if isinstance(owner, Tensor | Container) and is_method:
            return Method(MethodType, items=(on_class, owner))
        raise Unsupported(f"the attribute {name} of a {kind.__name__}")

    def namespace(self, owner, method="__getattribute__"):
        """The Container for an Object's `__dict__`, if its class does not override `method`."""
        kind = type(owner.value)
        if not self.read(f"{kind.__name__}.{method} is usual", is_usual, kind, method).value:
            raise Unsupported(f"the attributes of a {kind.__name__}")
        return self.read(f"vars({owner.source.name})", vars, owner.source)

    def part(self, function, name):
        """A part of a Python function, such as its `__globals__`."""
        if isinstance(function, Temporary):
            return getattr(function.value, name, Constant(None))
        return self.read(f"{function.source.name}.{name}", getattr, function.source, name)

    def invoke(self, callee, args, kwargs):
        """Call a Variable."""
        match callee:
            case Constant():
                return self.apply(callee.value, *args, **kwargs)
            case Method(items=(function, owner)):
                return self.invoke(function, [owner, *args], kwargs)
            case Object(value=FunctionType()) | Temporary(value=SimpleNamespace()):
                return inline(self, callee, args, kwargs)
            case Object(value=nn.Module()):
                return call_module(self, callee, args, kwargs)
            case Object() if inspect.isfunction(type(callee.value).__call__):
                return call_special(self, callee, "__call__", args, kwargs)
        raise Unsupported(f"a call of {callee.source.name if callee.source else 'an object'}")


# ---- Step 2, continued: the loop over instructions -----------------------------------------------

OPCODES = {}


def opcodes(names):
    """Register a function of (frame, name, argument) as the handler of some instructions."""

    def register(handler):
        OPCODES.update(dict.fromkeys(names.split(), handler))
        return handler

    return register


class Frame:
    """Runs a Program as CPython would, but with Variables in its `slots` and on its `stack`."""

    def __init__(self, trace, program, function, slots):
        self.trace, self.program, self.function = trace, program, function
        self.slots, self.stack, self.index = slots, [], 0
        if names := program.code.co_freevars:
            cells = trace.contents(trace.part(function, "__closure__"))
            slots.update(zip(map(free_slot, names), cells, strict=True))

    def look_at(self, variable):
        """Read a Lazy argument. From here on, the trace relies on it."""
        if isinstance(variable, Lazy):
            return self.trace.read(variable.source.name, getitem, VALUES, variable.value)
        return variable

    def pop(self):
        return self.look_at(self.stack.pop())

    def pop_many(self, count):
        return [self.look_at(self.stack.pop(place)) for place in range(-count, 0)]

    def step(self):
        """Run one instruction. Return the frame's result if it has one now, or else None.

        Take `self.program.instructions[self.index]`, and move `self.index` on by one before running
        it, so that a jump can overrule that. Return what its handler returns:
        `OPCODES[instruction.name](self, instruction.name, instruction.argument)`.

        Each instruction takes one from `self.trace.fuel`. Raise Unsupported if that falls below
        zero, or if the instruction has no handler.
        """
        raise NotImplementedError  # Step 2

    @opcodes("LOAD_CONST PUSH_NULL POP_TOP COPY SWAP LOAD_FAST LOAD_FAST_AND_CLEAR STORE_FAST")
    def move(self, name, argument):
        """Move Variables about, without looking at them.

        Use `self.stack` directly, not `self.pop`. `self.slots` is a dict of the bound locals.

        LOAD_CONST value          push Constant(value)
        PUSH_NULL                 push NULL
        POP_TOP                   drop the top
        COPY n                    push the nth from the top, where the top is the first
        SWAP n                    exchange the top and the nth from the top
        LOAD_FAST name            push that local; if it is not bound, raise Unsupported
        LOAD_FAST_AND_CLEAR name  push that local, or NULL if it is not bound, and unbind it
        STORE_FAST name           pop into that local; storing NULL unbinds it
        """
        raise NotImplementedError  # Step 2

    @opcodes("OPERATOR LOAD_ATTR CALL")
    def compute(self, name, argument):
        """Pop the operands, let the trace do the work, and push the result.

        `self.pop()` gives the top, and `self.pop_many(n)` a list of the top n, deepest first.

        OPERATOR (function, n)  pop n operands; push `self.trace.apply(function, *operands)`
        LOAD_ATTR name          pop the owner; push `self.trace.get_attribute(owner, name)`
        CALL (n, keywords)      pop n + 2; push `self.trace.invoke(callee, args, kwargs)`

        For CALL, leave out any NULL from what you popped. The first that remains is the callee, and
        the rest are arguments. The last `len(keywords)` of them, often none, have those names.
        """
        raise NotImplementedError  # Step 2

    @opcodes("JUMP POP_JUMP_IF GET_ITER FOR_ITER RETURN_VALUE")
    def control(self, name, branch):
        """Decide each jump now. So an `if` leaves nothing in the graph, and a loop is unrolled.

        To jump, set `self.index` to `branch.target`. Only RETURN_VALUE returns anything.

        JUMP          jump
        POP_JUMP_IF   `self.pop()` a Variable, and jump if it is as `branch.when` says. For True and
                      False, ask `self.trace.apply(operator.truth, variable).value`. For the strings
                      "None" and "not None", ask whether `variable.value is None`.
        GET_ITER      replace the top by `self.trace.apply(iter, top)`
        FOR_ITER      pop the iterator. `self.trace.apply(next, iterator, NULL)` is its next item.
                      If that is NULL, jump. Otherwise push the iterator again, and then the item.
        RETURN_VALUE  return `self.stack.pop()`, which does not look at the value
        """
        raise NotImplementedError  # Step 2

    @opcodes("LOAD_GLOBAL LOAD_DEREF")
    def load_name(self, name, key):
        """Push a global, a builtin, or the contents of a cell.

        `self.trace.item(container, key, label)` gives the Variable under a key. The label is only
        for people to read. If the value that you end with is MISSING, raise Unsupported.

        LOAD_GLOBAL key  look in `self.trace.part(self.function, "__globals__")`, and if the value
                         is MISSING there, in the function's "__builtins__"
        LOAD_DEREF key   the container is the cell `self.look_at(self.slots[key])`; its key is None
        """
        raise NotImplementedError  # Step 2

    @opcodes("BUILD_TUPLE BUILD_LIST BUILD_MAP BUILD_CONST_KEY_MAP LIST_APPEND LIST_EXTEND")
    @opcodes("MAKE_CELL UNPACK_SEQUENCE CONTAINS_OP")
    def use_container(self, name, count):
        trace, push = self.trace, self.stack.append
        match name:
            case "BUILD_TUPLE" | "BUILD_LIST":
                push(trace.lift((list if name == "BUILD_LIST" else tuple)(self.pop_many(count))))
            case "BUILD_MAP":
                items = self.pop_many(2 * count)
                pairs = zip(map(trace.unwrap, items[::2]), items[1::2], strict=True)
                push(trace.lift(attempt(dict, pairs)))
            case "BUILD_CONST_KEY_MAP":
                push(trace.lift(dict(zip(self.pop().value, self.pop_many(count), strict=True))))
            case "LIST_APPEND" | "LIST_EXTEND" if isinstance(self.stack[-count - 1], Container):
                items = [self.pop()] if name == "LIST_APPEND" else trace.iterable(self.pop())
                self.stack[-count].items += map(trace.lift, attempt(list, items))
            case "MAKE_CELL":
                contents = self.look_at(self.slots.get(count, Constant(MISSING)))
                self.slots[count] = Container(CellType(), items={None: contents})
            case "UNPACK_SEQUENCE" if len(items := trace.apply(list, self.pop()).items) == count:
                self.stack += reversed(items)
            case "CONTAINS_OP":
                key, container = self.pop_many(2)
                keys = trace.apply(tuple, container) if type(container.value) is dict else container
                push(Constant(trace.fold(operator.contains, [keys, key], {}).value != bool(count)))
            case _:
                raise Unsupported(f"this {name}")


def interpret(program, point, call, stop=None):
    """The RewrittenFrame for a call, from a ResumePoint to its end, or for `stop` steps."""
    trace = Trace(call)
    names = itertools.chain(point.locals, itertools.repeat("stack"))
    values = (Lazy(i, Source(name, getitem, (VALUES, i))) for i, name in enumerate(names))
    slots = {name: next(values) for name in point.locals}
    frame = Frame(trace, program, Object(call.function, FUNCTION), slots)
    frame.stack, frame.index = [NULL if null else next(values) for null in point.nulls], point.index
    try:
        while trace.steps != stop:
            if result := frame.step():
                return RewrittenFrame(trace, result)
            trace.steps += 1
        point, live = live_values(frame)
        return RewrittenFrame(trace, Container(live, items=live), point)
    except Unsupported as failure:
        failure.step = trace.steps if failure.step is None else failure.step
        raise


class RewrittenFrame:
    """What runs in a frame's place: the graph, then the writes, and it builds the result."""

    def __init__(self, trace, result, point=None):
        self.reads, self.point, self.outputs, built = trace.reads, point, [], {}
        self.result = self.source_of(result, built)
        self.writes = [(to.source, key, self.source_of(x, built)) for to, key, x in trace.journal]
        self.inputs = [each.source for each in trace.inputs]
        inputs = trace.graph.find_nodes(op="placeholder")
        nodes = [node for node in trace.graph.nodes if node.op != "placeholder"]
        self.graph = extract(inputs, nodes, self.outputs) if nodes else None
        self.compiled = self.stub = self.reason = None

    def source_of(self, variable, built):
        """A Source that gives the real value of a Variable, once the graph has run."""
        if isinstance(variable, Temporary) or built.get(variable) is MISSING:
            failure = Unsupported("an iterator, a new function or a cycle outlives the trace")
            failure.step = variable.born
            raise failure
        if not variable.source and variable not in built:
            built[variable] = MISSING  # If we meet it again among its own parts, it is a cycle.
            items = variable.items.values() if type(variable.items) is dict else variable.items
            parts = [self.source_of(x, built) for x in items or () if x.value is not MISSING]
            built[variable] = Source("built", *self.recipe(variable, parts))
        return variable.source or built[variable]

    def recipe(self, variable, parts):
        """The step and the operands of a Source that makes what the trace only imagined."""
        match variable:
            case Constant(value=value):
                return lambda: value, ()
            case Tensor():
                self.outputs.append(variable.node)
                return getitem, (OUTPUTS, len(self.outputs) - 1)
            case Method():
                return lambda function, owner: function.__get__(owner), parts
            case Container(value=CellType()):
                return CellType, parts
            case Container(value=dict()):
                keys = list(variable.items)
                return lambda *values: dict(zip(keys, values, strict=True)), parts
        return lambda kind, *items: kind(items), [type(variable.value), *parts]

    def __call__(self, call):
        if self.graph:
            inputs, random_state = [each.load(call) for each in self.inputs], torch.get_rng_state()
            try:
                call.outputs = self.compiled(*inputs)
            except Exception:
                torch.set_rng_state(random_state)
                try:
                    with torch.random.fork_rng([]):
                        self.graph.forward(*inputs)
                except Exception:
                    return _runtime.RUN_UNCOMPILED  # Nothing has changed: Python starts afresh.
                raise  # The graph as captured does not fail, so the fault is the backend's.
        result = self.result.load(call)
        if self.writes:
            commit(self.writes, call)
        return [*result, self.stub] if self.stub else result


def extract(inputs, nodes, outputs):
    """A GraphModule of its own for some nodes of a graph. It returns a tuple."""
    graph, copies = fx.Graph(), {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name.replace("self", "this"))
        copies[node].meta, copies[node].target = node.meta, copies[node].name
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(tuple(outputs), copies.__getitem__))
    return fx.GraphModule({}, graph)


# ---- Step 3. Guards: when is a graph right for another call? -------------------------------------


@dataclass
class Guard:
    describe: object
    sources: list
    expected: object

    def holds(self, call):
        """Whether `describe`, of the values of the sources, still gives what it gave at first.

        `source.load(call)` gives a source's value in this call. Pass the values of `self.sources`
        to `self.describe`, as separate arguments, and compare the result with `self.expected`.
        Loading may raise, if a list has become shorter, say. Then the guard does not hold.
        """
        raise NotImplementedError  # Step 3


def facts_about(value):
    """All that a trace may rely on in a value that it read, in a form that `==` can compare.

    Two values must have equal facts only if one graph is right for both. Facts outlive the
    call, so they must not hold on to a tensor or any other object of the user's.

    - A tensor that `is_plain_tensor`: its type, dtype, shape, strides and `requires_grad`.
    - A value that `is_constant` is baked into the graph: its type and its value. Take care:
      1 == 1.0 == True, also inside tuples, and 0.0 == -0.0, while NaN is not equal to itself.
      The `repr` of a float, a range or a slice has none of these troubles. For a tuple, take
      its type and the facts about each item.
    - Anything else: just its type, since each thing that is read from it gets its own guard.
    """
    raise NotImplementedError  # Step 3


def aliasing(*values):
    """For each value, the position of the first that is the same object: a, b, a gives 0, 1, 0.

    Return a list. A trace has one Variable for each object, so a graph for `f(a, a)` has one
    input, and is wrong for `f(a, b)`. Go by `id`, because `==` of tensors compares elements.
    """
    raise NotImplementedError  # Step 3


def is_torch_ordinary():
    """False under autocast, vmap, checkpointing and all else that changes what operators do."""
    modes = torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled()
    modes += torch.is_anomaly_enabled(), torch.autograd.forward_ad._current_level >= 0
    modes += torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    modes += torch._C._are_functorch_transforms_active(), torch._C._is_tracing()
    return not any(modes) and not torch._C._autograd._top_saved_tensors_default_hooks(True)


def global_state():
    """The switches of torch that change what a graph would do.

    Return a tuple of `is_torch_ordinary()`, whether grad mode is on, and the default dtype.
    """
    raise NotImplementedError  # Step 3


def guards_for(reads):
    """The Guards for a trace, given its `reads`: a dict of the value that each Source had.

    Return a list of `Guard(describe, sources, expected)`, with what `describe` gives now:

    1. one for `global_state`, which needs no sources;
    2. one for `facts_about` each source, in the order of `reads`, so that the type of an object
       is checked before anything is read from it;
    3. one for the `aliasing` of all the sources whose values are not constants.

    With this, `compile(function, backend="eager")` works. Read `convert` to see how.
    """
    raise NotImplementedError  # Step 3


def convert(backend, cache, call):
    """The whole front end, in order: make the CacheEntry for a call."""
    if not is_torch_ordinary():
        return CacheEntry(guards_for({}), None)
    with torch.random.fork_rng([]):  # Examples must not use up the user's random numbers.
        try:
            rewritten = interpret(cache.program, cache.point, call)
        except Unsupported as failure:
            rewritten = break_graph(cache, call, failure)
        if rewritten.graph:
            rewritten.compiled = backend(rewritten.graph, [x.load(call) for x in rewritten.inputs])
    stats.update(graphs=int(bool(rewritten.graph)), breaks=int(bool(rewritten.stub)))
    guards, rewritten.reads = guards_for(rewritten.reads), None  # Keep none of the user's objects.
    return CacheEntry(guards, rewritten)


# ---- Step 4. Graph breaks: let Python run one instruction, and carry on --------------------------


def break_graph(cache, call, failure):
    """The trace failed in the middle of an instruction. Trace again, and stop before that one.

    An instruction that failed may have been half done, and so we start again. `failure.step` is
    how many instructions had finished. `interpret(cache.program, cache.point, call, stop)` runs
    `stop` instructions, and gives a RewrittenFrame that hands over the live values.

    That too may raise Unsupported: an iterator, for one, cannot be handed over. Its `step` is
    then where the thing was made. Stop there instead, and so on until it works.

    Set the RewrittenFrame's `reason` to the text of the first failure, and its `stub` to the
    `break_stub` for its `point`, and return it.
    """
    raise NotImplementedError  # Step 4


def live_values(frame):
    """The ResumePoint at which a frame stands, and the list of Variables to hand over there.

    Return `ResumePoint(index, locals, nulls)` and a list.

    - `index` is that of the frame's next instruction.
    - `locals` is a sorted tuple of the names in `frame.slots`. Leave out the free variables,
      which the function carries with it: `free_slot(name)` for each of the `co_freevars` of
      `frame.program.code`.
    - `nulls` is a tuple that says, for each slot of `frame.stack`, whether it is NULL.
    - The list has the Variables of those locals, in that order, and then those of the stack
      that are not NULL, from the bottom up. Do not `look_at` them: that would guard them.
    """
    raise NotImplementedError  # Step 4


def break_stub(cache, point):
    """Code that runs the one instruction at `point`, with a cache for each way out of it.

    `encode.stub_code(cache.program, point)` gives the code, and a list with a ResumePoint for
    each way out: falling through, jumping, and raising into a handler.

    Return `_runtime.BreakStub(code, caches)`, with a tuple of one CodeCache for each way out,
    `CodeCache(cache.program, way_out, cache.siblings)`.
    Keep these in `cache.siblings`, a dict by ResumePoint that all caches of one function share,
    and make only those that are not there yet. Otherwise each turn of a loop would compile.
    """
    raise NotImplementedError  # Step 4


# ---- Step 5. Side effects: write them down, and do them after the graph --------------------------


def store(place, key, value):
    """Set an item of a list or a dict, or the contents of a cell. The key MISSING appends."""
    if type(place) is CellType:
        place.cell_contents = value
    elif key is MISSING:
        place.append(value)
    else:
        place[key] = value


class Journal(list):
    """The writes to Containers from outside, in order, each as (container, key, Variable)."""

    def write(self, container, key, value):
        """Note a `store`. The real object does not change yet, but the trace sees the write.

        - A container with a `source` came from outside. Append the write to this journal. One that
          the trace made needs no entry, since it is built from its items at the end.
        - If the container is open (its `items` are not None), also `store` the Variable in those
          items, by way of `attempt`, since an index may be out of range.

        Never touch `container.value`, which is the user's real object.
        """
        raise NotImplementedError  # Step 5

    def replay(self, container):
        """Bring the items of a container that has just been opened up to date.

        `Trace.contents` has just read `container.items` from the real object, which has seen none
        of our writes. `store` in those items each write to this container, oldest first.
        """
        raise NotImplementedError  # Step 5

    def last_write(self, container, key):
        """The Variable that was last stored under `key` in this container, or else None.

        `Trace.item` asks this before it reads the real object. Compare containers with `is`.
        """
        raise NotImplementedError  # Step 5


def commit(writes, call):
    """Really make the writes. In each, the container and the value are now Sources.

    `writes` is a list of (container, key, value), and `source.load(call)` gives a real object.
    The graph has run by now. Use `store`, and keep the order.
    """
    raise NotImplementedError  # Step 5


@opcodes("STORE_GLOBAL STORE_DEREF STORE_ATTR STORE_SUBSCR")
def assign(frame, name, key):
    """Globals, cells and attributes are all kept in containers, so one journal serves them all.

    Each is a `frame.trace.journal.write(container, key, value)`, with values from `frame.pop`.

    STORE_GLOBAL key  pop the value. The container is the function's "__globals__".
    STORE_DEREF key   pop the value. The container is the cell, with the key None. See
                      `Frame.load_name` for both.
    STORE_ATTR key    pop the owner, and then the value. `attributes_to_write` gives the
                      container.
    STORE_SUBSCR      pop the index, the container, and then the value. The container may be a
                      tensor, so do not write, but call
                      `frame.trace.apply(operator.setitem, container, index, value)`.
    """
    raise NotImplementedError  # Step 5


def attributes_to_write(trace, owner, name, value):
    """The Container for the owner's `__dict__`, if `owner.name = value` does no more than store."""
    kind = type(owner.value)
    on_class = trace.read(f"{kind.__name__}.{name}", class_attribute, kind, name)
    if not isinstance(owner, Object) or hasattr(type(on_class.value), "__set__"):
        raise Unsupported(f"setting the attribute {name} of a {kind.__name__}")
    is_foreign = isinstance(value, Object | Tensor) and value.source
    if issubclass(kind, nn.Module) and (is_foreign or registered(trace, owner, name)):
        raise Unsupported("setting what may be a parameter, buffer or submodule")
    return trace.namespace(owner, "__setattr__")


def registered(trace, module, name):
    """The parameter, buffer or submodule of that name, or None."""
    for kind in ("_parameters", "_buffers", "_modules"):
        if not isinstance(table := trace.item(trace.namespace(module), kind, kind), Container):
            raise Unsupported("an unusual module")
        if (found := trace.item(table, name, f"{module.source.name}.{name}")).value is not MISSING:
            return found


def change(trace, function, container, *args):
    """One of the WRITING functions, on a list or a dict.

    `container` and `args` are Variables, and `type(container.value)` is list or dict. Write to
    `trace.journal`, where the key MISSING appends.

    - `operator.setitem` with (key, value), if `trace.unwrap(key)` is an int or a str. Open a
      list first, with `trace.contents`, so that its length is guarded and the index is checked.
    - `list.append` with (item,), on a list. Do not open the list, or a log that grows would
      cause a recompile in every call.
    - `list.extend` or `operator.iadd` with (iterable,), on a list, unless the iterable is a
      Temporary. Its Variables are `trace.apply(list, iterable).items`.

    Raise Unsupported for all else. Return the container for `iadd`, or else Constant(None).
    """
    raise NotImplementedError  # Step 5


# ---- Step 6. Calls and modules: one graph for many functions -------------------------------------


def inline(trace, function, args, kwargs):
    """Interpret a call of a Python function in a new Frame of the same trace. Gives its result.

    The code is `trace.part(function, "__code__").value`. Make a Frame with its decoded program,
    and with the slots from `bind`. Call `step` until that gives something other than None.

    Keep `trace.depth` one higher while the frame runs, and raise Unsupported if it is 40
    already. Let any Unsupported pass: the outermost frame will break at its own call.
    """
    raise NotImplementedError  # Step 6


def bind(trace, function, code, args, kwargs):
    """The Variable for each parameter. `inspect` knows the rules, so we show it a look-alike.

    Return a dict from the name of each parameter of `code` to a Variable.

    1. Make `FunctionType(code, {}, closure=cells)`, with a tuple of one `CellType()` for each
       of the `co_freevars`. Set its `__defaults__` and `__kwdefaults__` to those of `function`,
       each as `trace.contents(trace.part(function, name))`, which also guards them.
    2. Call `bind` of its `inspect.signature` by way of `attempt`, and then `apply_defaults`.
    3. `trace.lift` each of the `arguments`, since `*args` is still a plain tuple, for example.

    A comprehension of Python 3.11 has one parameter, ".0", which `inspect` renames. If that is
    the first of `code.co_varnames`, return {".0": args[0]}.
    """
    raise NotImplementedError  # Step 6


def inherited_attribute(trace, owner, name, on_class):
    """An attribute that is not in an Object's own dict. `on_class` is what its class has.

    Go by `on_class.value`:

    - A Python function is bound: `Method(MethodType, items=(on_class, owner))`.
    - A `property` is called: `trace.invoke` its getter, `trace.part(on_class, "fget")`.
    - If it is MISSING and `owner.value` is an `nn.Module`, it may be `registered`.
    - If it is still missing, or its type has a `__get__` of another kind, raise Unsupported.
    - Anything else is a plain class attribute: return `on_class`.
    """
    raise NotImplementedError  # Step 6


def call_special(trace, owner, name, args, kwargs):
    """Call a method such as `__len__`, which Python looks for on the class alone.

    With `kind = type(owner.value)`, the Variable for the method, with a guard on it, is
    `trace.read(label, class_attribute, kind, name)`. If its value is a Python function,
    `trace.invoke` it with `owner` before the arguments. Otherwise raise Unsupported.
    """
    raise NotImplementedError  # Step 6


def call_module(trace, module, args, kwargs):
    """Go straight to a module's `forward`, behind a guard that no hook has been added.

    `trace.read(label, is_hookless, module.source)` gives a Constant, and guards it. If its
    value is false, raise Unsupported. Otherwise get the attribute "forward" and invoke that.
    Nothing more is needed: parameters are attributes, so they become inputs of the graph.
    """
    raise NotImplementedError  # Step 6


def is_hookless(module):
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    hooks = (vars(module)[x] or getattr(nn.modules.module, f"_global{x}") for x in kinds)
    return type(module).__call__ is nn.Module.__call__ and not any(hooks)


@opcodes("MAKE_FUNCTION CALL_FUNCTION_EX DICT_MERGE")
def use_function(frame, name, argument):
    trace = frame.trace
    if name == "MAKE_FUNCTION":
        parts = dict(zip([*argument, "__code__"], frame.pop_many(len(argument) + 1), strict=True))
        parts |= {x: trace.part(frame.function, x) for x in ("__globals__", "__builtins__")}
        frame.stack.append(Temporary(SimpleNamespace(**parts), born=trace.steps))
    elif name == "CALL_FUNCTION_EX":  # f(*args, **kwargs)
        callee, args, *rest = (each for each in frame.pop_many(3 + argument) if each is not NULL)
        kwargs = attempt(lambda: dict(**trace.contents(*rest))) if rest else {}
        frame.stack.append(trace.invoke(callee, trace.apply(list, args).items, kwargs))
    else:
        old, new = map(trace.contents, frame.pop_many(2))
        frame.stack.append(trace.lift(attempt(lambda: dict(**old, **new))))


# ---- Step 7. Lowering: a few simple operators, and no writes -------------------------------------

FLOATS = {torch.float32, torch.float64}
TWINS = {aten.add_: aten.add, aten.sub_: aten.sub, aten.mul_: aten.mul, aten.relu_: aten.relu}


def layout_of(tensor):
    """Which elements of its storage a tensor has: the arguments of `as_strided`, and a dtype."""
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype


def updated(base, layout, op, /, *args, **kwargs):
    """A write as a pure function: a copy of `base`, to one view of which `op` has written.

    Clone `base`. Call `op` on the view `as_strided(*layout)` of the clone, followed by the
    other arguments. Return the clone.
    """
    raise NotImplementedError  # Step 7


def decompose(op, args):
    """Compute an operator from simpler ones, which kernels know. None if there is no rule.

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
    """
    raise NotImplementedError  # Step 7


class Recorder(Probe):
    """Writes the ATen operators that run into a graph. It knows a tensor by storage and layout."""

    def __init__(self):
        super().__init__(set())
        self.graph = fx.Graph()
        self.views = {}  # For each storage, the node that now has the contents of each layout.
        self.bases = {}  # For each storage, the tensor that it was made for.

    def add_input(self, name, example):
        """Make a placeholder, and return a tensor like the example, in a storage of its own."""
        *layout, offset, dtype = layout_of(example)
        storage = example.untyped_storage().clone()
        twin = example.clone()  # Not a leaf, or autograd would refuse a write before we could.
        twin.data = torch.empty(0, dtype=dtype).set_(storage, offset, *layout)
        self.outside.add(storage)
        self.remember(twin, node := self.graph.placeholder(name))
        node.target = node.name  # Which is unique, even if the user has a `tangent` too.
        return twin

    def remember(self, result, node):
        """Note that `node` computes `result`. `node.meta["val"]` is like it, but has no data."""
        if isinstance(result, torch.Tensor):
            shape, strides, _, dtype = layout = layout_of(result)
            node.meta["val"] = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            self.bases.setdefault(result.untyped_storage(), result)
            self.views.setdefault(result.untyped_storage(), {})[layout] = node
        elif isinstance(result, list | tuple):
            for index, each in enumerate(result):
                self.remember(each, self.graph.call_function(getitem, (node, index)))

    def emit(self, function, *args, **kwargs):
        """Add a node. Tensors among the arguments are replaced by their nodes."""
        args, kwargs = tree_map_only(torch.Tensor, self.node_of, (args, kwargs))
        return self.graph.call_function(function, args, kwargs)

    def base_of(self, tensor):
        base = self.bases.get(storage := tensor.untyped_storage())
        if base is None or base.dtype != tensor.dtype or base.nbytes != storage.nbytes():
            raise Unsupported("a tensor is not a plain view of one that we know")
        return base

    def node_of(self, tensor):
        """The node for what a tensor holds now. After a write, a view is taken afresh.

        `self.views` maps a tensor's `untyped_storage()` to a dict from `layout_of(tensor)` to node.

        If the storage or the layout is not there, the tensor is a view that a write has made stale.
        Then `self.emit` an `aten.as_strided.default` of `self.base_of(tensor)`, with the first
        three parts of the layout, and `self.remember` it.
        """
        raise NotImplementedError  # Step 7

    def run(self, op, args, kwargs):
        if op is aten.lift_fresh.default:  # A tensor that was made of Python numbers.
            self.remember(args[0], self.emit(torch.tensor, args[0].tolist(), dtype=args[0].dtype))
        if op is aten.squeeze_.dim:  # It changes no data, only the layout that we know it by.
            self.record(aten.squeeze.dim, args, kwargs)
        if op in (aten.lift_fresh.default, aten.detach.default, aten.squeeze_.dim):
            return op(*args)
        return (self.functionalize if op._schema.is_mutable else self.record)(op, args, kwargs)

    def record(self, op, args, kwargs):
        """Run an operator that writes nothing, and put it, or its decomposition, in the graph.

        1. If there are no `kwargs`, and all `tensors_in(args)` have a dtype in FLOATS, try
           `decompose`. A mode is off while it handles an operator, so do that inside `with self:`.
           If there is a rule, its operators have now been recorded: return its result.
        2. Otherwise run `op`, `self.emit` a node for it, `self.remember` that the node computes the
           result, and return the result.
        """
        raise NotImplementedError  # Step 7

    def functionalize(self, op, args, kwargs):
        """Run an operator that writes to `args[0]`. The graph gets a new value for its base.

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
        """
        raise NotImplementedError  # Step 7

    def run_graph(self, graph_module, example_inputs):
        """Record all that a captured graph does. Return the inputs and outputs that it had."""
        names = [node.name for node in graph_module.graph.find_nodes(op="placeholder")]
        inputs = list(map(self.add_input, names, example_inputs))
        with self:
            outputs = graph_module.forward(*inputs)
        if len({each.untyped_storage() for each in outputs} - self.outside) != len(outputs):
            raise Unsupported("an output shares its memory with an input or another output")
        return inputs, outputs


def lower(graph_module, example_inputs):
    """A GraphModule that does the same in ATen operators, and writes nothing.

    Make a Recorder, and let it `run_graph`. End its graph with `graph.output` of a tuple of the
    `node_of` each output, and return `fx.GraphModule({}, graph)`.

    With this, `compile(function, backend="aten")` works where no gradient is needed.
    """
    raise NotImplementedError  # Step 7


# ---- Step 8. Fusion: many operators in one pass over memory --------------------------------------

TILE = 16_384  # Elements. A kernel's tiles should fit in the processor's cache together.
TANH = "tl.where(tl.abs({0}) < 0.04, {0} - {0} * {0} * {0} / 3, 1 - 2 / (tl.exp(2 * {0}) + 1))"
Op = namedtuple("Op", "arity numpy triton")
OPS = {
    aten.neg: Op(1, "np.negative({0}, out={out})", "{0} * -1.0"),
    aten.reciprocal: Op(1, "np.divide(1.0, {0}, out={out})", "1.0 / {0}"),
    aten.relu: Op(1, "np.maximum({0}, 0.0, out={out})", "tl.where({0} < 0.0, 0.0, {0})"),
    aten.tanh: Op(1, "np.tanh({0}, out={out})", TANH),
    aten.add: Op(2, "np.add({0}, {1}, out={out})", "{0} + {1}"),
    aten.sub: Op(2, "np.subtract({0}, {1}, out={out})", "{0} - {1}"),
    aten.mul: Op(2, "np.multiply({0}, {1}, out={out})", "{0} * {1}"),
    aten.div: Op(2, "np.divide({0}, {1}, out={out})", "{0} / {1}"),
    aten.gt: Op(2, "np.greater({0}, {1}, out={out})", "{0} > {1}"),
    aten.le: Op(2, "np.less_equal({0}, {1}, out={out})", "{0} <= {1}"),
    aten.where: Op(3, "{out}[...] = np.where({0}, {1}, {2})", "tl.where({0}, {1}, {2})"),
}
for name in ("abs", "exp", "log", "sqrt", "sin", "cos"):
    OPS[getattr(aten, name)] = Op(1, f"np.{name}({{0}}, out={{out}})", f"tl.{name}({{0}})")


def op_of(node):
    return OPS.get(getattr(node.target, "overloadpacket", None))


def is_fusible(node, dtypes=FLOATS):
    """Whether a kernel can compute a node. Type promotion, ints and halves are left to ATen."""
    if not op_of(node) or node.kwargs or len(node.args) != op_of(node).arity:
        return False
    operands = [x for x in node.args[-2:] if type(x) not in (int, float)]  # No number, no mask.
    found = {x.meta["val"].dtype if isinstance(x, fx.Node) else type(x) for x in operands}
    return len(found) == 1 and found <= dtypes and node.meta["val"].numel() > 0


def boundary(nodes):
    """The nodes that a group reads from outside itself, and those of its own that others read."""
    inside = set(nodes)
    inputs = {each: None for node in nodes for each in node.all_input_nodes if each not in inside}
    return list(inputs), [node for node in nodes if not inside.issuperset(node.users)]


def schedule(nodes, dtypes=FLOATS):
    """Put the nodes of a pure graph into groups, in an order in which the groups can run.

    Return a list of groups, each a list of nodes in the graph's order. A group is one node that
    is not `is_fusible(node, dtypes)`, or fusible nodes with one `node.meta["val"].shape`. Each
    group must come after all those that it reads from (see `node.all_input_nodes`).

    Keep a waiting group for each shape, and go through the nodes. If a node reads from waiting
    groups other than the one that it will join, those must run now: move them to the result.
    Then a fusible node joins the waiting group of its shape, and any other goes straight to the
    result. What still waits at the end is needed by nobody, and is left out.
    """
    raise NotImplementedError  # Step 8


def tiles(inputs, outputs, scratch):
    """Yield matching flat pieces of all the tensors, and one to spare for each dtype named."""
    arrays = [torch.from_dlpack(each).numpy() for each in inputs + outputs]  # Those stay resizable.
    modes = [["readonly"]] * len(inputs) + [["writeonly"]] * len(outputs)
    with np.nditer(arrays, ["external_loop", "buffered"], modes, buffersize=TILE) as walk:
        spare = [np.empty(min(TILE, walk.itersize), dtype) for dtype in scratch]
        for pieces in walk:
            yield *pieces, *(each[: len(pieces[0])] for each in spare)


def spell(operand, names):
    """The code for an operand, which is a node or a number."""
    if isinstance(operand, fx.Node):
        return names[operand]
    return repr(float(operand)) if math.isfinite(operand) else f"float('{operand}')"


def print_numpy(inputs, nodes, outputs):
    """The source of a kernel that takes each tile through all the nodes, while it is in cache.

    `inputs` and `outputs` are the `boundary` of `nodes`. For `(x * y).sin()`, return:

        def kernel(inputs, outputs):
            for in0, in1, out0, tmp0 in tiles(inputs, outputs, ['float32']):
                np.multiply(in0, in1, out=tmp0)
                np.sin(tmp0, out=out0)

    Each node that is not an output needs a spare tile, of its own `node.meta["val"].dtype`,
    which may be bool. With a dict of a name for each node, `spell` gives the code for each of a
    node's `args`, and its line is `op_of(node).numpy.format(*operands, out=name)`.
    """
    raise NotImplementedError  # Step 8


def define(source, **names):
    """Run the source of a kernel. Tracebacks, and Triton, find its text in `linecache`."""
    filename = f"<nano kernel {hash(source):x}>"
    linecache.cache[filename] = len(source), None, f"{source}\n".splitlines(True), filename
    exec(builtins.compile(source, filename, "exec"), names)
    return names["kernel"]


# `load(source)` gives a function of a list of input tensors, and a list of outputs to fill.
Target = namedtuple("Target", "print load dtypes")
NUMPY = Target(print_numpy, functools.partial(define, np=np, tiles=tiles), FLOATS)


def make_kernel(inputs, nodes, outputs, target):
    """A function from input tensors to a list of new outputs, which have eager's strides.

    Print the source once, with `target.print(inputs, nodes, outputs)`, and `target.load` it to
    get `launch`. Add one to `stats["kernels"]`. Return a function, with the source as its
    attribute `source`, that takes a tensor for each input as separate arguments, and:

    1. makes new outputs with `torch.empty_strided`, each like its `node.meta["val"]`;
    2. calls `launch` with a list of the inputs, detached, and the list of the outputs, inside
       `np.errstate(all="ignore")`, since torch does not warn of `log(0)` and NumPy does;
    3. adds one to `stats["launches"]`, and returns the outputs.
    """
    raise NotImplementedError  # Step 8


def join(groups, replace):
    """A GraphModule of groups of nodes. `replace(inputs, nodes, outputs)` may give a function."""
    graph, copies = fx.Graph(), {}
    for nodes in groups:
        inputs, outputs = boundary(nodes)
        if len(nodes) > 1 and (function := replace(inputs, nodes, outputs)):
            results = graph.call_function(function, tuple(copies[each] for each in inputs))
            for index, node in enumerate(outputs):
                copies[node] = graph.call_function(getitem, (results, index))
        else:
            for node in nodes:
                copies[node] = graph.node_copy(node, copies.__getitem__)
    return fx.GraphModule({}, graph)


def fuse(graph_module, target=NUMPY):
    """The lowered graph, with a kernel in place of each group of two or more nodes.

    `schedule` the graph's nodes for `target.dtypes`, and `join` the groups with `make_kernel`.

    With this, `compile(function)` works where no gradient is needed.
    """
    raise NotImplementedError  # Step 8


# ---- Step 9. The backward pass: record it too, and cut the graph in two --------------------------


def gradients_of(root, inputs, tangent, **options):
    """For each input, its gradient or None."""
    leaves = [each for each in inputs if each.requires_grad]
    found = iter(torch.autograd.grad(root, leaves, tangent, allow_unused=True, **options))
    return [next(found) if each.requires_grad else None for each in inputs]


def lower_joint(graph_module, example_inputs, root):
    """One ATen graph for both passes. The tangent is the gradient of output number `root`.

    Begin as in `lower`, and take the `node_of` each output at once. Then:

    1. Get a tangent from `recorder.add_input("tangent", example)`, where the example is ones
       like output number `root`.
    2. Inside `with recorder:`, call `gradients_of(outputs[root], inputs, tangent)` by way of
       `attempt`. Autograd runs ATen operators too, and so the backward pass is recorded.
    3. The graph's output is a pair of lists: the nodes of the outputs, and for each input the
       node of its gradient, or None if it has none.
    """
    raise NotImplementedError  # Step 9


def partition(joint):
    """Cut a joint graph into inputs -> (*outputs, *saved) and (*saved, tangent) -> gradients.

    The joint graph has, in order: the placeholders of the inputs, the forward nodes, the
    placeholder of the tangent, the backward nodes, and the output node, whose `args[0]` is the
    pair (outputs, gradients).

    Save just those inputs and forward nodes that a backward node reads (see `boundary`), or
    that are gradients themselves. Return the two GraphModules, each made by `extract`.
    """
    raise NotImplementedError  # Step 9


class CompiledFunction(torch.autograd.Function):
    """To autograd, a whole compiled graph is one operator. `compile_training` makes the plan."""

    @staticmethod
    def forward(ctx, plan, *inputs):
        """
        `plan.forward(*inputs)` gives `plan.count` outputs, and then the tensors to save.

        1. Keep `plan`, and `captured_backward(plan, inputs)`, on `ctx`. Do that first, since the
           latter notes the state of the random generator.
        2. Run the forward graph. Give the saved tensors to `ctx.save_for_backward`, so that
           autograd frees them, and notices if one is overwritten.
        3. `detach` each output, or autograd would forbid writes to one that is a view. Give all but
           number `plan.root` to `ctx.mark_non_differentiable`. Return the outputs as a tuple.
        """
        raise NotImplementedError  # Step 9

    @staticmethod
    def backward(ctx, *tangents):
        """
        Return a tuple: None for `plan`, and then the gradient of each input. The tangent is number
        `plan.root`. The saved tensors are `ctx.saved_tensors`, but only ask for them if
        `plan.saves`: eager lets a graph that saves nothing be differentiated many times.

        - If grad mode is on (that is `create_graph=True`), or the tangent is not `is_plain_tensor`,
          or not `is_torch_ordinary()`, call what `captured_backward` gave you, with the tangent.
        - Otherwise call `plan.backward(*saved, tangent)`. That was recorded for certain strides, so
          first copy the tangent into `torch.empty_like(plan.tangent, device="cpu")`.
        """
        raise NotImplementedError  # Step 9


def captured_backward(plan, inputs):
    """Kernels cannot be differentiated again. For that, autograd runs the captured graph anew."""
    versions, random_state = [each._version for each in inputs], torch.get_rng_state()

    def backward(tangent):
        if versions != [each._version for each in inputs]:
            raise RuntimeError("nano cannot differentiate twice: an input was modified in place")
        with torch.enable_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
            torch.set_rng_state(random_state)
            views = [each.view_as(each) for each in inputs]  # One may be made from another.
            root = plan.graph.forward(*views)[plan.root]
        return gradients_of(root, views, tangent, create_graph=torch.is_grad_enabled())

    return backward


def compile_training(finish, graph, example_inputs, root):
    """A function for a graph in which only output number `root` requires grad."""
    joint = lower_joint(graph, example_inputs, root)
    outputs, gradients = joint.graph.output_node().args[0]
    forward, backward = partition(joint)
    *saved, tangent = backward.graph.find_nodes(op="placeholder")
    plan = SimpleNamespace(graph=graph, root=root, count=len(outputs), tangent=tangent.meta["val"])
    plan.forward, plan.backward, plan.saves = finish(forward), finish(backward), bool(saved)
    stats["backwards"] += 1

    def train(*inputs):  # Autograd must not visit what lies behind an input that gets no gradient.
        inputs = [x if node else x.detach() for x, node in zip(inputs, gradients, strict=True)]
        return CompiledFunction.apply(plan, *inputs)

    return train


# ---- Step 10. Triton: the same kernels, for a GPU ------------------------------------------------

BLOCK = 1024  # Elements for each program, that is, for each instance of a kernel.


def print_offset(shape, example):
    """The code for where a tensor, broadcast to `shape`, keeps the element numbered `index`.

    The code is an expression in `index`, which counts the elements of `shape` row by row. Along
    dimension d, that element is at `index // (product of the later sizes) % shape[d]`. Multiply
    each such position by its stride in `example.expand(shape)`, and add them up.

    Return just "index" for a contiguous tensor of that very shape. The result must be a block
    of offsets even if all are zero, so it is then "index * 0", and not "0".
    """
    raise NotImplementedError  # Step 10


def print_triton(inputs, nodes, outputs):
    """The source of a kernel, each program of which loads, computes and stores one block.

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
    """
    raise NotImplementedError  # Step 10


def load_triton(source):
    """Our tensors are on the CPU, so Triton's interpreter runs what `triton.jit` would compile."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction

    kernel = InterpretedFunction(define(source, tl=tl, __name__="nano_kernel"))
    return lambda ins, outs: kernel[(math.ceil(outs[0].numel() / BLOCK),)](*ins, *outs, BLOCK=BLOCK)


TRITON = Target(print_triton, load_triton, {torch.float32})

# ---- All together --------------------------------------------------------------------------------


def compile_graph(finish, graph_module, example_inputs):
    """The whole backend. `finish` is given each lowered graph, and returns a faster one.

    The user may ask for the gradient of one output by another, so autograd has to see the edges
    between them. Hence a graph is compiled in stages, each up to an output that requires grad.
    """
    examples = fx.Interpreter(graph_module, garbage_collect_values=False)
    with Probe(set()):  # It draws the random numbers that the trace drew.
        examples.run(*example_inputs)
    stages, is_over = [], True
    for node in graph_module.graph.nodes:
        if is_over or node.op == "output":
            stages.append([])
        stages[-1].append(node)
        is_result = any(user.op == "output" for user in node.users)
        is_over = node.op == "placeholder" or (is_result and examples.env[node].requires_grad)
    return join(stages, functools.partial(compile_stage, finish, examples.env)).forward


def compile_stage(finish, examples, inputs, nodes, outputs):
    """A function for some nodes, or None if they are to run as they were captured."""
    if not all(isinstance(examples[node], torch.Tensor) for node in inputs + outputs):
        return None
    graph, values = extract(inputs, nodes, outputs), [examples[node] for node in inputs]
    roots = [index for index, node in enumerate(outputs) if examples[node].requires_grad]
    with contextlib.suppress(Unsupported):
        if len(roots) == 1:
            return compile_training(finish, graph, values, *roots)
        if not roots:
            fast = finish(lower(graph, values))
            return lambda *tensors: fast.forward(*[each.detach() for each in tensors])


BACKENDS = {
    "eager": lambda graph_module, example_inputs: graph_module.forward,
    "aten": functools.partial(compile_graph, lambda lowered: lowered),
    "numpy": functools.partial(compile_graph, fuse),
    "triton": functools.partial(compile_graph, functools.partial(fuse, target=TRITON)),
}


def compile(function=None, backend="numpy"):
    """Compile a function or module. `backend(graph_module, example_inputs)` returns a function."""
    chosen = BACKENDS.get(backend) if isinstance(backend, str) else backend
    if not callable(chosen):
        raise ValueError(f"the backend {backend!r} is not a function, nor one of {[*BACKENDS]}")
    if function is None:
        return functools.partial(compile, backend=backend)
    if not callable(function):
        raise TypeError(f"nano compiles a function or a module, and {function!r} is neither")
    compiled = hook(function, Compiler(functools.partial(convert, chosen)))
    compiled.__reduce_ex__ = reduce = lambda protocol: (compile, (function, backend))  # For copies.
    if not isinstance(function, nn.Module):
        return functools.update_wrapper(compiled, function, updated=())
    # A module of the same kind and with the same state, whose calls go to the original.
    parts = {"__call__": staticmethod(compiled), "__reduce_ex__": staticmethod(reduce)}
    parts["__deepcopy__"] = None  # One that the class has would not copy the original.
    parts["__new__"] = lambda cls, *args, **kwargs: type(function)(*args, **kwargs)  # For slices.
    module = object.__new__(type(type(function).__name__, (type(function),), parts))
    object.__setattr__(module, "__dict__", vars(function))
    return module
