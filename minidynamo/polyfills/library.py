"""Functions of numbers, and the standard library's C, but for containers and iterators."""

import contextvars
import functools
import math
import operator
import re
import sys
import threading
import types
import weakref
from typing import Any

import torch

from minidynamo._runtime import MISSING
from minidynamo.guards.checks import is_present
from minidynamo.guards.sources import Apply, Known
from minidynamo.polyfills.objects import is_callable
from minidynamo.polyfills.primitives import Absent, give_up
from minidynamo.tensors.torch_private import ATTENTION_NOTE
from minidynamo.tracer import (
    attributes,
    calls,
    data,
    iteration,
    mappings,
    numbers,
    operators,
    reading,
    sequences,
)
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.kinds import CONTEXT_VARIABLES, SCALARS
from minidynamo.tracer.models.classes import register_new
from minidynamo.tracer.models.numeric import register_immutable
from minidynamo.tracer.registry import MODELS, model, model_of_each, polyfill, pure
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    Lazy,
    Number,
    Object,
    Tensor,
    Variable,
    new_dict,
    new_object,
    new_tuple,
)

# `int`, `float`, `math` and `re` are mostly pure. Some functions also take symbolic numbers.

register_immutable(re.Pattern, re.Match)
pure(re.compile, re.escape, re.findall, re.fullmatch, re.match, re.search, re.split, re.sub)


def register_conversion(function: Any, special_methods: str, symbolic: Any = None) -> None:
    """A function of numbers, which asks other objects for one of its special methods."""
    promised = {int: int, float: float, operator.index: int}.get(function)

    @model(function)
    def convert(trace: Trace, /, *args: Variable, **kwargs: Variable) -> Variable:
        operands = [reading.read(trace, each) for each in args]
        if operands and isinstance(first := operands[0], Object):
            is_plain = isinstance(first, Tensor) and not first.fake.requires_grad  # Or it warns.
            if is_plain and function in (int, float) and (item := SCALARS.find("item")):
                return data.fold(trace, function, [item(trace, first), *operands[1:]], kwargs)
            if issubclass(first.cls, torch.Tensor):
                reason = f"{function.__name__}() reads the data of a tensor"
                raise Unsupported(Break.TENSOR_DATA, reason)
            for name in special_methods.split():
                if result := calls.try_special(trace, first, name, *operands[1:], **kwargs):
                    if promised and reading.type_of(trace, result) is not promised:
                        raise Unsupported(Break.RAISES, f"{name} gives no {promised.__name__}")
                    return result
        if len(operands) == 1 and isinstance(operands[0], Number) and not kwargs:
            if operands[0].cls is promised:
                return operands[0]
        result = None if kwargs else numbers.operate(trace, symbolic or function, *operands)
        return result or data.fold(trace, function, operands, kwargs)


register_conversion(int, "__int__ __index__", math.trunc)
register_conversion(float, "__float__")
register_conversion(operator.index, "__index__")
register_conversion(round, "__round__")
for _name in ("floor", "ceil", "trunc"):
    register_conversion(getattr(math, _name), f"__{_name}__")
for _name in ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tanh", "pow", "fabs"):
    register_conversion(getattr(math, _name), "")


@model(math.fsum)
def exact_sum(trace: Trace, items: Variable, /) -> Variable:
    return data.fold(trace, math.fsum, [new_tuple(iteration.all_items(trace, items))], {})


pure(*(each for each in vars(math).values() if callable(each) and id(each) not in MODELS))


# `operator`


@model_of_each(*operators.BINARY)
def binary(function: Any, trace: Trace, left: Variable, right: Variable, /) -> Variable:
    name, in_place = operators.BINARY[function]
    return operators.binary(trace, name, left, right, in_place)


model(operator.setitem)(operators.set_item)
model(operator.contains)(operators.contains)
model(operator.is_)(reading.is_same)


@polyfill(operator.is_not)
def is_not(left: Any, right: Any, /) -> bool:
    return left is not right


@polyfill(operator.itemgetter)
def itemgetter(key: Any, /, *more: Any) -> Any:
    return lambda owner: tuple(owner[each] for each in (key, *more)) if more else owner[key]


def follow(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name)
    return owner


@polyfill(operator.attrgetter)
def attrgetter(path: str, /, *more: str) -> Any:
    if not all(type(each) is str for each in (path, *more)):
        give_up("attrgetter() of what is not a string")
    return lambda x: tuple(follow(x, each) for each in (path, *more)) if more else follow(x, path)


@polyfill(operator.methodcaller)
def methodcaller(name: str, /, *args: Any, **kwargs: Any) -> Any:
    if type(name) is not str:
        give_up("methodcaller() of what is not a string")
    return lambda owner: getattr(owner, name)(*args, **kwargs)


# `functools`, and binding a method by hand


@model(functools.partial)
def new_partial(
    trace: Trace, function: Variable, /, *args: Variable, **keywords: Variable
) -> Variable:
    if not is_callable(trace, function):
        raise Unsupported(Break.RAISES, "partial() needs a callable")
    function = reading.read(trace, function)
    if function.cls is functools.partial:  # It takes over the arguments of another partial.
        function, inner_args, inner_keywords = (
            reading.read(trace, attributes.get_attribute(trace, function, name))
            for name in ("func", "args", "keywords")
        )
        args = (*sequences.items_of(trace, inner_args), *args)
        pairs = mappings.entries_of(trace, inner_keywords).items()
        keywords = {str(name): value for name, (_, value) in pairs} | keywords
    return new_object(
        functools.partial, func=function, args=new_tuple(args), keywords=new_dict(keywords)
    )


@model(types.MethodType)
def new_method(trace: Trace, function: Variable, owner: Variable, /) -> Variable:
    if not is_callable(trace, function) or reading.is_none(trace, owner):
        raise Unsupported(Break.RAISES, "a method needs a callable and an instance")
    return new_object(types.MethodType, __func__=function, __self__=owner)


@polyfill(functools.partial.__call__)
def call_partial(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return self.func(*self.args, *args, **{**self.keywords, **kwargs})


@polyfill(functools.reduce)
def reduce(function: Any, iterable: Any, total: Any = Absent, /) -> Any:
    try:
        items = (item for item in iterable)
    except TypeError:
        give_up("reduce() of what is not iterable")
    for item in items:
        total = item if total is Absent else function(total, item)
    if total is Absent:
        give_up("reduce() of nothing")
    return total


@polyfill(functools.cached_property.__get__)
def get_cached(self: Any, instance: Any, owner: Any = None) -> Any:
    """The real one takes a lock in 3.11, and no longer does in later versions."""
    if instance is None:
        return self
    if self.attrname is None or not hasattr(instance, "__dict__"):
        give_up("a cached_property that has nowhere to keep its value")
    if self.attrname not in instance.__dict__:
        instance.__dict__[self.attrname] = self.func(instance)
    return instance.__dict__[self.attrname]


# What keeps state in C


@model_of_each(sys.getrecursionlimit, threading.get_ident)
def get_number(getter: Any, trace: Trace, /) -> Variable:
    return Lazy(getter(), Apply(getter))


@model(contextvars.ContextVar.get)
def get_context_variable(
    trace: Trace, variable: Object, default: Variable | None = None, /
) -> Variable:
    assert variable.source
    reader = trace.frames[-1].program.code.co_name
    if variable.real.name == ATTENTION_NOTE and reader != "sdpa_kernel":
        raise unsupported("asking whether sdpa_kernel() has set a priority")
    source = Apply(contextvars.ContextVar.get, variable.source, Known(MISSING))
    real = variable.real.get(MISSING)
    trace.guard(is_present(source, real is not MISSING))
    if real is not MISSING:
        return Lazy(real, source)
    if default is not None:
        return default
    try:
        return Lazy(variable.real.get(), Apply(contextvars.ContextVar.get, variable.source))
    except LookupError:
        raise Unsupported(Break.RAISES, "a context variable has no value") from None


@model_of_each(contextvars.ContextVar.set, contextvars.ContextVar.reset)
def set_context_variable(method: Any, trace: Trace, variable: Object, value: Variable, /) -> Any:
    if variable.real.name == ATTENTION_NOTE:  # Of torch 2.16's `sdpa_kernel`. To read it breaks.
        return None
    if not (change := CONTEXT_VARIABLES.get(variable.real)):
        raise calls.unknown_call(method)
    return change(method, trace, value)


@model(weakref.ref.__call__)
def dereference(trace: Trace, reference: Object, /) -> Variable:
    if trace.journal.writes or trace.has_dropped:
        raise unsupported("a weak reference, whose target this graph may have let die,")
    assert reference.source
    return Lazy(weakref.ref.__call__(reference.real), Apply(weakref.ref.__call__, reference.source))


register_new(types.SimpleNamespace, Object)
