"""The one comparer of the tests: are two values the same in all that a program can see?

Both are flattened into a `Snapshot`, a list of facts and of numbers. Facts must be equal: types,
dtypes, sizes, strides, autograd's flags, the order of keys and of sets, and which parts are one
object or share memory. Only floats may differ, by rounding. Aliasing is seen within one value, so
compare results and arguments together.
"""

import collections
import dataclasses
import enum
import inspect
import re
import traceback
import types

import numpy as np
import torch

ROUNDING = {
    torch.float16: (2e-3, 2e-3),
    torch.bfloat16: (2e-2, 2e-2),
    torch.float32: (1e-4, 1e-4),
    torch.float64: (1e-9, 1e-9),
    np.float16: (1e-4, 1e-6),
    np.float32: (1e-4, 1e-6),
    np.float64: (1e-9, 1e-9),
    float: (1e-4, 1e-6),
}
"""The relative and the absolute tolerance for each type of float."""

EXACT = {}
"""A type without a tolerance must be equal, down to the sign of a zero."""


def assert_same(got, want, where="result", tolerances=ROUNDING, scaled=False, truth=None):
    """Either value may be a `Snapshot`, or hold some.

    With `scaled`, the absolute tolerance grows with the largest number in each tensor. `truth()`
    gives `want` as computed in float64: being as near to that as `want` is will do.
    """
    ours, theirs = Snapshot(got, where), Snapshot(want, where)
    for (place, our_fact), (_, their_fact) in zip(ours.facts, theirs.facts, strict=True):
        is_equal = our_fact is their_fact or our_fact == their_fact
        assert is_equal, f"{place}: {our_fact!r} for {their_fact!r}"
    for (place, kind, a), (_, _, b) in zip(ours.numbers, theirs.numbers, strict=True):
        relative, absolute = tolerances.get(kind, (0, 0))
        if scaled and absolute:
            absolute *= np.abs(b[np.isfinite(b)]).max(initial=1)
        wrong = ~_are_close(a, b, relative, absolute)
        if wrong.any() and truth and relative:
            precise = {name: each for name, _, each in Snapshot(truth(), where).numbers}
            if place in precise:
                wrong &= ~_are_as_accurate(a, b, precise[place], relative, absolute)
        if wrong.any():
            index = tuple(map(int, np.argwhere(wrong)[0]))
            count = f"{wrong.sum()} of {wrong.size} differ"
            raise AssertionError(f"{place}: {a[index]} for {b[index]} at {index}; {count}")


def _are_close(a, b, relative, absolute):
    if b.dtype.kind not in "fc":
        return np.asarray((a == b) | ((a != a) & (b != b)))
    with np.errstate(all="ignore"):
        close = np.isclose(a, b, relative, absolute, equal_nan=True)
        if not relative and not absolute:
            close &= (np.signbit(a.real) == np.signbit(b.real)) | np.isnan(b)
    return np.asarray(close)


def _are_as_accurate(a, b, precise, relative, absolute):
    with np.errstate(all="ignore"):
        their_error = np.nan_to_num(np.abs(b - precise), nan=0, posinf=0).max()
        return _are_close(a, precise, relative, absolute) | (np.abs(a - precise) <= 2 * their_error)


class Snapshot:
    """A value as it is at this moment, whatever happens to it afterwards."""

    def __init__(self, value, where=""):
        self.facts = []
        self.numbers = []
        self._objects = {}
        self._blocks = []
        self._add(value, where)

    def facts_only(self):
        """For values that are undefined, as those of `torch.empty` are."""
        self.numbers.clear()
        return self

    def parts_of(self, value):
        """What a container or an object holds, by label. None if only `==` can tell."""
        match value:
            case BaseException():
                parts = _parts_of_error(value)
            case dict():
                parts = {" keys": tuple(value)}
                for place, (key, item) in enumerate(value.items()):
                    is_plain = type(key) in (str, int)
                    parts[f"[{key!r}]" if is_plain else f" value {place}"] = item
            case list() | tuple() | set() | frozenset() | collections.deque():
                parts = {f"[{place}]": item for place, item in enumerate(value)}
            case _ if _is_known_by_attributes(value):
                parts = {}
            case _:
                return None
        if isinstance(value, collections.deque):
            parts[".maxlen"] = value.maxlen
        return parts | {f".{name}": item for name, item in getattr(value, "__dict__", {}).items()}

    def strides_of(self, tensor):
        """The stride of a dimension of size one moves nothing, and eager's own kernels vary."""
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        return [stride for size, stride in pairs if size > 1 and tensor.numel()]

    def _note(self, where, **facts):
        self.facts += [(f"{where} {name}", fact) for name, fact in facts.items()]

    def _add(self, value, where):
        if isinstance(value, Snapshot):
            self.facts += [(where + place, fact) for place, fact in value.facts]
            self.numbers += [(where + place, *rest) for place, *rest in value.numbers]
            return
        self._note(where, type=type(value).__name__)
        if isinstance(value, np.generic):
            self._note(where, dtype=value.dtype)
            self.numbers.append((where, value.real.dtype.type, np.array(value)))
        elif isinstance(value, float | complex):
            self.numbers.append((where, float, np.array(value)))
        elif isinstance(value, torch.Tensor):
            if self._is_new(value, where):
                self._add_tensor(value, where)
        elif isinstance(value, np.ndarray):
            if self._is_new(value, where):
                self._add_array(value, where)
        elif (parts := self.parts_of(value)) is None:
            self._note(where, value=value)
        elif isinstance(value, tuple | frozenset) or self._is_new(value, where):
            self._note(where, parts=list(parts))
            for label, part in parts.items():
                self._add(part, where + label)

    def _is_new(self, value, where):
        is_new = id(value) not in self._objects
        self._note(where, identity="a new object" if is_new else self._objects[id(value)][0])
        self._objects.setdefault(id(value), (where, value))  # Kept alive, so that ids stay unique.
        return is_new

    def _add_tensor(self, tensor, where):
        self._note(where, dtype=tensor.dtype, shape=tuple(tensor.shape), device=tensor.device)
        self._note(where, layout=tensor.layout, is_conj=tensor.is_conj())
        self._note(where, requires_grad=tensor.requires_grad, is_leaf=tensor.is_leaf)
        self._note(where, is_inference=tensor.is_inference())
        if tensor.layout is torch.strided:
            self._note(where, strides=self.strides_of(tensor))
        if tensor.layout is torch.strided and tensor.numel() and not tensor.is_meta:
            start, size = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
            self._add_memory(where, tensor.data_ptr(), start, start + size)
        if not tensor.is_meta:
            self.numbers.append((where, tensor.dtype.to_real(), _numbers_in(tensor)))
        if tensor.is_leaf or tensor.retains_grad:
            self._add(tensor.grad, f"{where}.grad")

    def _add_array(self, array, where):
        self._note(where, dtype=array.dtype, c_type=array.dtype.char, shape=array.shape)
        self._note(where, strides=array.strides, writeable=array.flags.writeable)
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if array.size:
            self._add_memory(where, array.ctypes.data, *np.lib.array_utils.byte_bounds(owner))
        self.numbers.append((where, array.real.dtype.type, np.array(array)))

    def _add_memory(self, where, address, start, stop):
        """Which earlier tensor or array lies in the same block of memory, and how far away."""
        sharing = (
            f"{address - other_address} bytes from {other}"
            for other, other_address, other_start, other_stop in self._blocks
            if start < other_stop and other_start < stop
        )
        self._note(where, memory=next(sharing, "its own"))
        self._blocks.append((where, address, start, stop))


def _numbers_in(tensor):
    plain = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg()
    if plain.dtype is torch.bool:  # Any byte but zero is true.
        plain = plain.view(torch.uint8) != 0
    elif plain.is_complex():
        plain = plain.to(torch.complex128)
    elif plain.is_floating_point() and plain.itemsize < 4:
        plain = plain.float()
    plain = plain.flatten() if plain.ndim > 64 else plain  # NumPy has no more dimensions.
    return plain.clone().numpy()  # An array would keep the original from being resized.


def _is_known_by_attributes(value):
    if not hasattr(value, "__dict__") or isinstance(value, types.ModuleType | enum.Enum):
        return False
    if inspect.isroutine(value) or inspect.isclass(value):
        return False
    is_record = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
    return is_record or type(value).__eq__ is object.__eq__


def _parts_of_error(error):
    lines = traceback.walk_tb(error.__traceback__)
    return {
        " message": re.sub(" at 0x[0-9a-f]+", "", str(error)),
        ".args": error.args,
        " traceback": tuple(f"{frame.f_code.co_name}:{line}" for frame, line in lines),
        ".__cause__": error.__cause__,
        ".__context__": error.__context__,
        ".__suppress_context__": error.__suppress_context__,
    }
