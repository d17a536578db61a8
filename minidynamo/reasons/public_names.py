"""The name by which a user knows a callable: `torch.nn.Linear`, whatever file defines it."""

import sys
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

from minidynamo.cache.skip_rules import is_library
from minidynamo.tracer.reading import unbound

# The standard library's public homes for what is defined elsewhere.
HOMES = {"posix": "os", "nt": "os", "genericpath": "os.path", "posixpath": "os.path"}


def public_name(real: Any) -> str:
    """With the shortest package that has it. What a function made is named after that function."""
    owner = getattr(real, "__objclass__", real)
    module, name = getattr(owner, "__module__", None) or "builtins", real.__qualname__
    if type(real) is FunctionType and not is_of_a_library(unwrapped(real)):
        module, name = real.__globals__.get("__name__", module), real.__code__.co_qualname
    name = name.partition(".<locals>")[0]
    if module == "builtins" or members("builtins").get(name) is real:
        return name
    parts = HOMES.get(module, module).lstrip("_").split(".")
    packages = [".".join(parts[: count + 1]) for count in range(len(parts))]
    own = name.rpartition(".")[2]
    for package in packages:
        if function_of(members(package).get(own)) is real:
            return f"{package}.{own}"
    first = name.partition(".")[0]  # The class of a method, or the function that made this one.
    outer = members(module).get(first, real)
    homes = (package for package in packages if members(package).get(first) is outer)
    shortest, declared = next(homes, module), getattr(outer, "__module__", None) or module
    return f"{declared if '._' in shortest else shortest}.{name}"


def function_of(member: Any) -> Any:
    """`random.choice` is a method of a hidden instance."""
    if type(member) is MethodType:
        return member.__func__
    return (type(member) is BuiltinMethodType and unbound(member)) or member


def members(package: str) -> dict[str, Any]:
    module = sys.modules.get(package)
    return vars(module) if isinstance(module, ModuleType) else {}


def unwrapped(real: Any) -> Any:
    """The function under its decorators."""
    while type(real) is FunctionType and "__wrapped__" in vars(real):
        real = vars(real)["__wrapped__"]
    return real


def is_of_a_library(real: Any) -> bool:
    """What is written in C counts."""
    if type(real) is FunctionType:
        return is_library(real.__code__.co_filename)
    module = real.__module__ if isinstance(real, type) else type(real).__module__
    file = members(module).get("__file__")
    return is_library(file) if file else module in sys.builtin_module_names or "cython" in module
