"""Calling a value (Dynamo: `call_function` on each `VariableTracker`)."""

import inspect
import types
from typing import Any

from minidynamo import markers
from minidynamo.cache.skip_rules import OPTIM, is_library, is_off_limits
from minidynamo.cpython.decode import decode
from minidynamo.cpython.instructions import free_slot
from minidynamo.guards.sources import Argument, ClosureCell, Item, Known
from minidynamo.settings import config
from minidynamo.tracer import (
    attributes,
    data,
    kinds,
    mappings,
    objects,
    reading,
    registry,
    sequences,
    tensor_ops,
    torch_callables,
)
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.torch_callables import C_METHODS
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    Constant,
    Dict,
    Lazy,
    Object,
    Tuple,
    Variable,
    new_dict,
    new_tuple,
)

Keywords = dict[str, Variable]
BOUND = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)


def call(
    trace: Trace, callee: Variable, args: list[Variable], kwargs: Keywords | None = None
) -> Variable:
    callee, kwargs = reading.read(trace, callee), kwargs or {}
    try:
        if isinstance(callee, Constant) and (found := call_known(trace, callee.real, args, kwargs)):
            return found
        if callee.cls is types.FunctionType:
            return inline(trace, callee, args, kwargs)
        if callee.cls in BOUND and isinstance(callee, Object):
            function, owner = (objects.field(trace, callee, x) for x in ("__func__", "__self__"))
            assert function and owner
            return call(trace, function, [owner, *args], kwargs)
        return call_object(trace, callee, args, kwargs)
    except Unsupported as failure:
        failure.calls[trace.frames[-1]] = [callee, *args]
        raise


def call_object(trace: Trace, callee: Variable, args: list[Variable], kwargs: Keywords) -> Variable:
    if isinstance(callee, Constant) and objects.is_immutable(callee.cls):
        if not issubclass(callee.cls, type):
            raise unknown_call(callee.real)
    return call_special(trace, callee, "__call__", *args, **kwargs)


def unknown_call(real: Any) -> Unsupported:
    owner = getattr(real, "__objclass__", None)
    name = getattr(real, "__qualname__", None) or type(real).__name__
    name = name.rpartition(".")[2] if name.startswith(("pybind11", "PyCapsule")) else name
    if owner is not None and owner.__name__ == "TensorBase":
        return Unsupported(Break.TENSOR_DATA, f"Tensor.{real.__name__}() needs the real tensor")
    if refuse := kinds.kind_of_class(owner or type(real)).unknown_call:
        return refuse(real)
    return Unsupported(Break.UNKNOWN_CALL, f"{name}() is written in C and may have side effects")


def call_known(trace: Trace, real: Any, args: list[Variable], kwargs: Keywords) -> Variable | None:
    """Call what one of the tables knows, or return None."""
    key = id(real)
    if type(real) in C_METHODS:
        if not args or not issubclass(reading.type_of(trace, args[0]), real.__objclass__):
            raise unsupported(f"{real.__qualname__} on another type")
    if key in registry.MODELS:
        return call_model(trace, real, args, kwargs)
    is_op = key in markers.allowed_in_graph or torch_callables.is_op(real)
    if is_op and key not in registry.POLYFILLS:
        if args and real in tensor_ops.FROM_DATA:
            if isinstance(given := reading.read(trace, args[0]), kinds.PluginVariable):
                return given.record(trace, real, args, kwargs)
        if kwargs.keys() & {"alpha", "value"} and (read := kinds.SCALARS.find("factors")):
            kwargs = read(trace, real, kwargs)
        return tensor_ops.record(trace, real, args, kwargs)
    return call_builtin(trace, real, args, kwargs)


def call_builtin(
    trace: Trace, real: Any, args: list[Variable], kwargs: Keywords
) -> Variable | None:
    kinds.kind_of(real)  # It loads the plug-in, if any, that has the models of this package.
    if not registry.knows(real):
        return None
    if id(real) in registry.MODELS:
        return call_model(trace, real, args, kwargs)
    if id(real) in registry.POLYFILLS:
        return inline(trace, Constant(registry.POLYFILLS[id(real)]), args, kwargs)
    return data.fold(trace, real, args, kwargs)


def call_model(trace: Trace, real: Any, args: list[Variable], kwargs: Keywords) -> Variable:
    model = registry.MODELS[id(real)]
    wanted = registry.conversions(model, len(args), tuple(kwargs))
    if wanted is None:
        raise unsupported(f"{tensor_ops.name_of(real)}() with these arguments")
    values: list[Any] = [*args, *kwargs.values()]
    for place, kind, is_symbolic in wanted:
        convert = reading.read if is_symbolic else data.to_python
        found = values[place] = convert(trace, values[place])
        if not isinstance(found, kind):
            cls = found.cls if is_symbolic else type(found)
            raise unsupported(f"{tensor_ops.name_of(real)}() of a {cls.__name__}")
    if kwargs:
        values, kwargs = values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))
    return data.from_python(model(trace, *values, **kwargs))


def call_special(
    trace: Trace, owner: Variable, name: str, /, *args: Variable, **kwargs: Variable
) -> Variable:
    """Call a special method, which Python looks up on the class and never on the instance."""
    result = try_special(trace, owner, name, *args, **kwargs)
    if result is None:
        raise Unsupported(Break.RAISES, f"a {reading.type_of(trace, owner).__name__} has no {name}")
    return result


def try_special(
    trace: Trace, owner: Variable, name: str, /, *args: Variable, **kwargs: Variable
) -> Variable | None:
    cls = reading.type_of(trace, owner)
    method = objects.class_attribute(trace, cls, name)
    if method is None:
        return None
    method = reading.read(trace, method)
    if method.cls is types.FunctionType or method.cls in C_METHODS:
        return call(trace, method, [owner, *args], kwargs)
    return call(trace, attributes.bind(trace, method, owner, cls), list(args), kwargs)


def inline(trace: Trace, function: Variable, args: list[Variable], kwargs: Keywords) -> Variable:
    """Trace a Python function's own bytecode, into the same graph."""
    code = data.to_python(trace, part_of(trace, function, "__code__"))
    if is_off_limits(code.co_filename) and is_disabled_by_dynamo(trace, function):
        return call(trace, attributes.get_attribute(trace, function, "__wrapped__"), args, kwargs)
    refuse_if_off_limits(code, trace.frames[-1].program.code)
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise unsupported("async code")
    if not code.co_flags & inspect.CO_OPTIMIZED:
        raise unsupported("module-level code")
    if len(trace.frames) > config.max_inline_depth:
        raise Unsupported(Break.LIMIT, "calls are nested deeper than config.max_inline_depth")
    if not config.inlining and is_call_within_users_code(trace, code):
        raise Unsupported(Break.INLINING, f"{code.co_qualname}() is not inlined")
    slots = bind_arguments(trace, function, code, args, kwargs)
    if trace.frames[-1].instruction.name == "CALL_FUNCTION_EX":
        name_passed_on(trace, slots)
    if code.co_freevars:
        slots |= closure_of(trace, function, code)
    return trace.frames[-1].callee(decode(code), function, slots).run()


def name_passed_on(trace: Trace, slots: dict[str, Variable]) -> None:
    """A module or a decorator passes its `*args` on. The callee has better names than `args[0]`."""
    for name, value in slots.items():
        if type(source := value.source) is Item and type(source.operands[0]) is Argument:
            is_free = name not in trace.frames[0].slots and name not in trace.given_names
            if is_free and source.name.startswith(("args[", "kwargs[")):
                source.name = name
                trace.given_names.add(name)


def is_call_within_users_code(trace: Trace, code: types.CodeType) -> bool:
    """Comprehensions and generators do not count, since they cannot be frames of their own."""
    if code.co_flags & inspect.CO_GENERATOR or code.co_name.endswith("comp>"):
        return False
    return not is_library(code.co_filename) and not all(each.is_library for each in trace.frames)


def is_disabled_by_dynamo(trace: Trace, function: Any) -> bool:
    """Once torch.compile has run, parts of torch's optimizers are under a `disable` of its own."""
    home = getattr(function.real, "__module__", None) or ""
    return home.startswith("torch.optim.") and trace.frames[-1].location.filename.startswith(OPTIM)


def refuse_if_off_limits(code: types.CodeType, caller: types.CodeType) -> None:
    """Dynamo's markers are known by their file and name, because we never import it."""
    if not is_off_limits(code.co_filename):
        return
    match code.co_name:
        case "is_compiling" | "patched_init" | "patched_setstate":
            return
        case "graph_break" if caller.co_filename.startswith(OPTIM):
            return  # Each `step` has two, with which Dynamo gives the update a graph of its own.
        case "graph_break":
            raise Unsupported(Break.REQUESTED, "graph_break() was called")
        case "_fn" | "nonrecursive_disable_wrapper" | "disable":
            raise Unsupported(Break.REQUESTED, "a function is excluded by torch.compiler.disable")
    raise Unsupported(Break.UNKNOWN_CALL, f"{code.co_qualname}() is never traced")


def part_of(trace: Trace, function: Variable, name: str) -> Variable:
    """One of `__code__`, `__defaults__`, ... The polyfills are constants, and need no guards."""
    if isinstance(function, Constant):
        return data.from_python(getattr(function.real, name))
    assert isinstance(function, Object)
    return objects.field(trace, function, name) or Constant(None)


def closure_of(trace: Trace, function: Variable, code: types.CodeType) -> dict[str, Variable]:
    source = Known(function.real) if isinstance(function, Constant) else function.source
    if source:
        real = function.real.__closure__  # type: ignore[attr-defined]
        cells: list[Variable] = [
            Lazy(real[index], ClosureCell(source, index, name))
            for index, name in enumerate(code.co_freevars)
        ]
    else:
        closure = reading.read(trace, part_of(trace, function, "__closure__"))
        cells = sequences.items_of(trace, closure)
    return dict(zip(map(free_slot, code.co_freevars), cells, strict=True))


def bind_arguments(
    trace: Trace, function: Variable, code: types.CodeType, args: list[Variable], kwargs: Keywords
) -> dict[str, Variable]:
    """Python's own rules. A call that does not fit breaks, and so raises its own TypeError."""
    count, total = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    names, stars = code.co_varnames[:total], iter(code.co_varnames[total:])
    slots = dict(zip(names[:count], args, strict=False))
    if code.co_flags & inspect.CO_VARARGS:
        slots[next(stars)] = new_tuple(args[count:])
    elif len(args) > count:
        raise mismatch(code)

    extra = {}
    for name, value in kwargs.items():
        if name not in names[code.co_posonlyargcount :]:
            extra[name] = value
        elif name in slots:
            raise mismatch(code)
        else:
            slots[name] = value
    if code.co_flags & inspect.CO_VARKEYWORDS:
        slots[next(stars)] = new_dict(extra)
    elif extra:
        raise mismatch(code)

    for index, name in enumerate(names):
        if name not in slots:
            default = default_of(trace, function, name, index - count)
            if default is None:
                raise mismatch(code)
            slots[name] = default
    return slots


def mismatch(code: types.CodeType) -> Unsupported:
    return Unsupported(Break.RAISES, f"the arguments do not fit {code.co_qualname}()")


def default_of(trace: Trace, function: Variable, name: str, from_end: int) -> Variable | None:
    """`from_end` is negative for a positional parameter: -1 for the last of them."""
    kind = "__defaults__" if from_end < 0 else "__kwdefaults__"
    defaults = reading.read(trace, part_of(trace, function, kind))
    if isinstance(defaults, Dict):
        return mappings.lookup(trace, defaults, Constant(name))
    items = sequences.items_of(trace, defaults) if isinstance(defaults, Tuple) else []
    return items[from_end] if 0 < -from_end <= len(items) else None
