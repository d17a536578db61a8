"""Which of torch's callables are recorded as one node of the graph (Dynamo: `trace_rules.py`).

A callable qualifies if all that it does passes through torch's dispatcher, where a fake tensor
sees it. The rest of torch is inlined like any Python, or has a model, or breaks the graph.
"""

import functools
import types
from typing import Any

import torch

from minidynamo.cache.skip_rules import TORCH
from minidynamo.tensors import torch_private

C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
PYTHON_NAMESPACES = (torch.nn.functional, torch.functional, torch_private.masked_functions)

OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift div"
# These only rearrange their arguments for an ATen op that has another name.
WITHOUT_AN_ATEN_NAME = frozenset(
    """tensor as_tensor asarray new_tensor float double half bfloat16 long int short char byte bool
    cfloat cdouble cpu cuda __getitem__ __setitem__ __neg__ __pos__ __abs__ __invert__ __eq__
    __ne__ __lt__ __le__ __gt__ __ge__ __reversed__""".split()
    + [f"__{side}{name}__" for name in OPERATORS.split() for side in ("", "r", "i")]
)

# These answer from a tensor's metadata, and so need no node.
QUESTIONS = frozenset(
    """size dim ndimension numel nelement stride element_size is_contiguous is_floating_point
    is_complex is_signed is_conj is_neg is_same_size get_device result_type __len__
    broadcast_shapes""".split()
)

# These are ATen ops, but what they do to a tensor's identity or history has no place in a graph.
NEVER_RECORDED = frozenset(
    """backward retain_grad requires_grad_ detach_ set_ resize_ resize_as_ record_stream pin_memory
    is_pinned is_set_to storage_offset is_inference manual_seed from_file rename rename_ new
    refine_names align_to save warn wait item equal allclose""".split()
)


@functools.cache
def candidates() -> dict[int, tuple[str, Any, bool]]:
    """By id: the name of a callable, the callable, and whether it is a method of Tensor."""
    found: dict[int, tuple[str, Any, bool]] = {}
    for namespace in torch_private.C_NAMESPACES:
        for name in dir(namespace):
            if type(function := getattr(namespace, name)) is types.BuiltinFunctionType:
                found[id(function)] = name, function, False
    for module in PYTHON_NAMESPACES:
        for name, function in vars(module).items():
            if is_written_in_torch(function) and function.__module__ == module.__name__:
                found[id(function)] = name, function, False
    for cls in (torch_private.TensorBase, torch.Tensor):
        for name, method in vars(cls).items():
            if type(method) in C_METHODS or is_written_in_torch(method):
                found.setdefault(id(method), (name, method, True))
    return found


def is_written_in_torch(function: Any) -> bool:
    """A patch may have copied the name and module of what it replaces, but not its file."""
    return type(function) is types.FunctionType and function.__code__.co_filename.startswith(TORCH)


def is_op(real: Any) -> bool:
    if issubclass(type(real), torch_private.OpOverload | torch_private.OpOverloadPacket):
        return True
    return id(real) in candidates() and qualifies(id(real))


@functools.cache
def qualifies(key: int) -> bool:
    name, function, is_method = candidates()[key]
    if name in NEVER_RECORDED:
        return False
    if name in QUESTIONS or name in WITHOUT_AN_ATEN_NAME:
        return True
    if type(function) is types.FunctionType and not is_method:
        return not name.startswith("_")
    return not name.startswith("__") and hasattr(torch.ops.aten, name)


def qualified_name(real: Any) -> str | None:
    """For a member of `torch.ops`, its name, after its namespace unless that is ATen's."""
    name = torch_private.qualified_op_name(real)
    return name and name.removeprefix("aten::")


def method_name(real: Any) -> str | None:
    name, _, is_method = candidates().get(id(real), ("", None, False))
    return name if is_method else None


def is_question(real: Any) -> bool:
    return candidates().get(id(real), ("",))[0] in QUESTIONS


def is_enum_member(real: Any) -> bool:
    """Whether this belongs to one of torch's C++ enums, which are not `enum.Enum`s."""
    cls = type(real)
    return type(cls).__name__ == "pybind11_type" and hasattr(cls, "__members__")
