"""A fusion group: NumPy calls in a row, as lazy values.

Its kernels read the arrays from before the group, and write to new ones. Only then, and if NumPy
would have had nothing to warn about, are the user's writes to old arrays carried out, but for those
that the calls could simply make again. So

- `x[1:] = x[:-1] * 2` reads the old values, as it does in NumPy;
- until the end, the calls themselves can still run instead, with their own warnings and errors.

A call that reads what such a write would have changed has to start the next group, unless it
reads exactly the elements that were written.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import fx

from minidynamo.arrays.fake_array import FakeArray, PrivateStorage
from minidynamo.arrays.kernels import layouts, rules
from minidynamo.arrays.kernels.layouts import basic_index, example_of, is_array, part_of, steps_of
from minidynamo.arrays.kernels.replacements import used_outside
from minidynamo.arrays.kernels.rules import Weak, call_rule, call_ufunc, convert, kernel_type
from minidynamo.codegen import values
from minidynamo.codegen.sizes import hint
from minidynamo.codegen.values import Number, TensorBox, Unsupported, Value, View
from minidynamo.tensors import Storage
from minidynamo.tensors.overlap import overlaps_itself

Veto = Callable[[TensorBox], str | None]
"""Given what a call computes, a reason to leave it to NumPy after all."""

_WEAK = {torch.SymInt: int, torch.SymFloat: float}


@dataclass(frozen=True, eq=False)
class Write:
    """`array[key] = value`, put off."""

    array: fx.Node
    key: tuple[Any, ...]
    layout: FakeArray
    value: TensorBox


def destination_of(node: fx.Node) -> fx.Node | None:
    """The array that an in-place operator, or a call with `out=`, both writes and returns."""
    same = (each for each in node.all_input_nodes if example_of(each) is example_of(node))
    return next(same, None) if node.meta.get("written") and is_array(node) else None


def count_of(value: Value) -> int:
    """How many elements it has."""
    return hint(math.prod(value.shape))


def parts_of(
    result: TensorBox, operands_of: Callable[[Value], Iterable[Value]] = lambda value: value.inputs
) -> Iterator[Value]:
    """The values that one call is made of, down to and including the arrays that it reads."""
    pending, seen = list(result.inputs), set(result.inputs)
    while pending:
        yield (value := pending.pop())
        if not isinstance(value, TensorBox):
            new = [each for each in dict.fromkeys(operands_of(value)) if each not in seen]
            pending += new
            seen.update(new)


class FusionGroup:
    def __init__(self, module: object, veto: Veto | None) -> None:
        self._module, self._veto = module, veto
        self.nodes: list[fx.Node] = []
        self.inputs: dict[tuple[fx.Node, torch.dtype], TensorBox] = {}
        """The arrays from outside, and the Python numbers in each dtype that they take."""
        self.results: dict[fx.Node, TensorBox] = {}
        """What each call computes, in order. Views compute nothing."""
        self.made: dict[Storage, Write] = {}
        """Each array that the group makes, and what it holds by now."""
        self.writes: list[Write] = []
        self.early_arrays = 0
        """How many are allocated before the group, although the program makes them within it."""

    def add(self, node: fx.Node) -> None:
        """Take in the next call, or raise `Unsupported`."""
        inputs = self.inputs.copy()
        try:
            self._translate(node)
        except Unsupported:
            self.inputs = inputs
            raise
        self.nodes.append(node)

    def affects(self, node: fx.Node) -> bool:
        """Whether a node stands for an array that the group makes."""
        return is_array(node) and example_of(node).storage in self.made

    def is_written(self, array: fx.Node) -> bool:
        return any(write.layout.storage is example_of(array).storage for write in self.writes)

    def outputs(self) -> dict[fx.Node, TensorBox]:
        """The arrays that it makes, and of which at least a view is used later."""
        storages = (example_of(each).storage for each in used_outside(self.nodes) if is_array(each))
        return {self.made[each].array: self.made[each].value for each in storages}

    def _translate(self, node: fx.Node) -> None:
        if layouts.is_view(node):
            layout = example_of(node)
            if not self.affects(node) or layout.dtype != self.made[layout.storage].layout.dtype:
                raise Unsupported("it is not a plain view")
        elif node.target is operator.setitem:
            self._assign(node, *node.args)
        elif destination := destination_of(node):
            self._write(node, destination, (...,), self._compute(node, destination))
        elif is_array(node) and not node.meta.get("written"):
            layout = self._usable(node)
            if not layouts.as_tensor(layout).is_dense() or layout.offset:
                raise Unsupported("its result is not a dense array")
            value = self._compute(node, None)
            if value.dtype != kernel_type(layout.dtype):
                raise Unsupported("NumPy chose another dtype than the rule")
            result = TensorBox(layout.shape, value.dtype, (value,), steps_of(layout), node)
            if reason := self._veto and self._veto(result):
                raise Unsupported(reason)
            self.results[node] = result
            self.made[layout.storage] = Write(node, (...,), layout, result)
        else:
            raise Unsupported("it has no decomposition into loops")

    def _usable(self, node: fx.Node) -> FakeArray:
        if not is_array(node):
            raise Unsupported(f"it takes a {type(example_of(node)).__name__}")
        if example_of(node).size == 0:
            raise Unsupported("one of its arrays is empty")
        return example_of(node)

    # Reading

    def _operand(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            constant = getattr(self._module, str(node.target))
            if isinstance(constant, np.generic):
                return Number((), kernel_type(constant.dtype), constant.item())
            return constant
        if kind := _WEAK.get(type(example_of(node))):
            return Weak(kind, functools.partial(self._input, node, (), ()))
        return self._read(node, self._usable(node))

    def _input(self, node: fx.Node, shape: Any, steps: Any, dtype: torch.dtype) -> TensorBox:
        return self.inputs.setdefault((node, dtype), TensorBox(shape, dtype, (), steps, node))

    def _read(self, node: fx.Node, layout: FakeArray) -> Value:
        dtype = kernel_type(layout.dtype)
        if made := self.made.get(layout.storage):
            if layout.moves_by:
                raise Unsupported("it reads a changing part of an array that is not in memory yet")
            view = layout.shape, dtype, (made.value,), steps_of(layout)
            is_whole = layout == made.layout
            return made.value if is_whole else View(*view, layout.offset // layout.itemsize)
        for write in reversed(self.writes):
            if write.layout == layout:
                return write.value
            if write.layout.storage is layout.storage:
                raise Unsupported("it reads an array of which a part has just been written")
        return self._input(node, layout.shape, steps_of(layout), dtype)

    def _compute(self, node: fx.Node, destination: fx.Node | None) -> Value:
        target: Any = node.target
        ufunc = None if target in rules.PRODUCTS else rules.ufunc_of(target)
        has_rule = target is np.clip if destination else target in rules.RULES
        if ufunc is None and not has_rule:
            raise Unsupported("it has no decomposition into loops")
        if target in rules.PRODUCTS and not self._is_handy_product(node):
            raise Unsupported("BLAS is faster on arrays that are in memory anyway")
        given = node.args[: ufunc.nin] if ufunc else node.args
        options = {name: value for name, value in node.kwargs.items() if name != "out"}
        args, kwargs = fx.node.map_arg((given, options), self._operand)
        result = self._usable(destination or node)
        if ufunc is None:
            dtype, operands = kernel_type(result.dtype), (*args, *kwargs.values())
            if destination and any(isinstance(x, Value) and x.dtype != dtype for x in operands):
                raise Unsupported("its output has another dtype")
            return call_rule(rules.RULES[target], dtype, *args, **kwargs)
        if ufunc is not target:
            if example_of(node).is_scalar and result.dtype.kind in "iu":
                raise Unsupported("integer scalars warn when they overflow")
            is_root = ufunc is np.power and type(args[1]) is float and args[1] == 0.5
            if is_root and result.shape:
                return call_ufunc(np.sqrt, args[:1], result.dtype)
        return call_rule(self._masked_ufunc, ufunc, args, destination, **kwargs)

    def _is_handy_product(self, node: fx.Node) -> bool:
        """Whether fusing it saves storing its larger operand, or it is too small to end a group."""
        operands = [each for each in node.all_input_nodes if is_array(each)]
        size = max((example_of(each).size for each in operands), default=0)
        largest = [each for each in operands if example_of(each).size == size]
        if any(each in self.results and len(each.users) == 1 for each in largest):
            return True
        return 16 * size <= max(map(count_of, self.results.values()), default=0)

    def _masked_ufunc(
        self, ufunc: np.ufunc, args: Any, out: Any, /, *, dtype: Any = None, where: Any = True
    ) -> Value:
        if where is True:
            return call_ufunc(ufunc, args, dtype)
        if out is None or not isinstance(where, Value) or where.dtype != torch.bool:
            raise Unsupported("`where=` leaves elements unset")
        # NumPy skips the other elements, and so does not warn about them. Nothing warns about 1.
        args = [values.where(where, x, 1) if isinstance(x, TensorBox | View) else x for x in args]
        old = self._unmasked(out)
        return values.where(where, convert(call_ufunc(ufunc, args, dtype), old.dtype), old)

    # Writing

    def _assign(self, node: fx.Node, array: Any, index: Any, source: Any) -> None:
        whole, key = self._usable(array), basic_index(index)
        is_node = isinstance(source, fx.Node)
        if key and is_node and is_array(source) and example_of(source) == part_of(whole, key):
            return  # The end of `x[1:] += y`, which has written there already.
        value = self._operand(source) if is_node else source
        value = convert(value, kernel_type(whole.dtype))
        if key is not None:
            if not is_node or not (self.affects(source) or self.affects(array)):
                raise Unsupported("it only copies")
            self._write(node, array, key, value)
            return
        mask: Any = self._operand(index) if isinstance(index, fx.Node) else None
        is_mask = isinstance(mask, Value) and (mask.dtype, mask.shape) == (torch.bool, whole.shape)
        if not is_mask or value.shape:
            raise Unsupported("it is neither a constant slice, nor one number under a mask")
        self._write(node, array, (...,), values.where(mask, value, self._unmasked(array)))

    def _unmasked(self, array: fx.Node) -> Value:
        """What a masked write keeps. A kernel stores that again, over another thread's writes."""
        layout = example_of(array)
        is_private = isinstance(layout.storage, PrivateStorage)
        if not (is_private or any(write.layout == layout for write in self.writes)):
            raise Unsupported("a kernel would store all of an input, not only what the mask picks")
        return self._read(array, layout)

    def _write(self, node: fx.Node, array: fx.Node, key: tuple[Any, ...], value: Value) -> None:
        layout = part_of(self._usable(array), key)
        value = convert(value, kernel_type(layout.dtype))
        if layout.size == 0 or len(value.shape) > len(layout.shape):
            raise Unsupported("it writes nothing, or drops axes")
        forwards = layouts.as_tensor(layout).map(abs)
        if overlaps_itself(forwards):
            raise Unsupported("it may write one element twice")
        steps = steps_of(layout) if layout.storage in self.made else forwards.compacted().stride
        result = TensorBox(layout.shape, value.dtype, (value,), steps, node)
        if made := self.made.get(layout.storage):
            if layout != made.layout:
                raise Unsupported("it writes a part of an array that is not in memory yet")
            self.made[layout.storage] = replace(made, value=result)
        else:
            self.writes = [write for write in self.writes if write.layout != layout]
            self.writes.append(Write(array, key, layout, result))
        self.results[node] = result
