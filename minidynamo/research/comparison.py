"""Do two functions agree on these inputs, as far as rounding allows?

No fixed tolerance can tell. A rounding error may cancel into a large one, or flip a comparison.
So when results differ, the reference runs again with a little noise on the operands of every op.
Each element may then be off by as much as that moved it (stochastic arithmetic, as in CESTAC).
"""

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import torch
from torch.fx import GraphModule, Interpreter, Node

from minidynamo.errors import MinidynamoError
from minidynamo.tensors import operators, torch_private
from minidynamo.tensors.effects import random_state, set_random_state
from minidynamo.tensors.fake_tensor import Metadata

Outcome = dict[str, Any]
"""All that a call did, by description: its results, its writes, its draws, its gradients."""

# The relative size of the noise: many roundings of a wide float, or one of a narrow one.
NOISE = {torch.float64: 2**-44, torch.float32: 2**-18, torch.float16: 2**-10, torch.bfloat16: 2**-7}
MARGIN = 4
NOISY_PAIRS = 12  # An element that rounding flips like a coin must not survive them all by chance.


class Reference:
    """What a graph does with copies of the inputs. Nothing that the caller can see changes."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any], grads: bool) -> None:
        self.module, self.inputs, self.grads = module, inputs, grads
        self.names = [node.name for node in module.graph.find_nodes(op="placeholder")]
        self.expected = self._try(module.forward)
        """None if it raises, which leaves nothing to compare."""

    def disagreement(self, candidate: Callable[..., Any]) -> str | None:
        if self.expected is None:
            return None
        try:
            outcome = self.run(candidate, grads="gradients" in self.expected)
        except MinidynamoError:
            raise
        except Exception as error:
            return f"it raises {type(error).__name__}: {error}"
        for what, expected in self.expected.items():
            if difference(outcome.get(what), expected):
                noisy = [each.get(what) for each in self._variations]
                if found := difference(outcome.get(what), expected, noisy):
                    return f"{what} {found}"
        return None

    @functools.cached_property
    def _variations(self) -> list[Outcome]:
        """Noise comes in opposite pairs, so that one of each pushes a value across a threshold."""
        noises = [_Noise(seed, sign) for seed in range(NOISY_PAIRS) for sign in (1, -1)]
        return [*filter(None, (self._try(_Disturbed(self.module, x).run, x) for x in noises))]

    def _try(self, function: Callable[..., Any], mode: Any = None) -> Outcome | None:
        for grads in dict.fromkeys((self.grads, False)):  # Only the backward pass may be failing.
            with contextlib.suppress(Exception):
                return self.run(function, grads, mode)
        return None

    def run(self, function: Callable[..., Any], grads: bool = False, mode: Any = None) -> Outcome:
        inputs, leaves = clone_together(self.inputs), {}
        for place, given in enumerate(self.inputs):
            if self.grads and isinstance(given, torch.Tensor) and given.requires_grad:
                leaf = leaves[self.names[place]] = inputs[place].requires_grad_()
                if not given.is_leaf:  # Unlike a leaf, it may be written to.
                    with torch_private.InferenceMode(False):
                        inputs[place] = torch.ops.aten._unsafe_view.default(leaf, leaf.shape)
        devices = {torch.device("cpu"), *(each.device for each in operators.tensors_in(inputs))}
        with _isolated(devices, mode):
            results = operators.values_in(function(*inputs))
            outcome = {f"result {place}": each for place, each in enumerate(results)}
            outcome |= {f"the input {n}": x for n, x in zip(self.names, inputs, strict=True)}
            ends = [each for each in operators.tensors_in(outcome) if each.grad_fn is not None]
            for device in devices:
                outcome[f"the random generator of {device}"] = bytes(random_state(device).numpy())
            if grads and leaves:
                outcome["gradients"] = None
                gradients = zip(leaves, _gradients(ends, [*leaves.values()]), strict=True)
                outcome |= {f"the gradient of {name}": each for name, each in gradients}
        return outcome


def difference(got: Any, expected: Any, noisy: Sequence[Any] = ()) -> str | None:
    """How `got` differs from `expected` by more than rounding, given variations of `expected`."""
    ours, theirs = _as_tensor(got), _as_tensor(expected)
    if theirs is None:
        is_alike = not isinstance(expected, bytes | numpy.ndarray) or numpy.all(got == expected)
        return None if is_alike else "differs"
    if ours is None or (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        kinds = [None if x is None else f"{x.dtype}{list(x.shape)}" for x in (ours, theirs)]
        return f"is {kinds[0]}, and should be {kinds[1]}"
    wrong = _unequal(ours, theirs)
    if not wrong.any():
        return None
    if theirs.dtype not in NOISE:
        for other in map(_as_tensor, noisy):
            wrong &= ~_unequal(other, theirs)
    else:
        exact = theirs.double()
        sizes = exact.abs().nan_to_num(0, 0, 0)
        typical = sizes[sizes > 0].median().nan_to_num(0)
        allowed = NOISE[theirs.dtype] * (sizes + typical) + torch.finfo(theirs.dtype).tiny
        for other in map(_as_tensor, noisy):
            allowed = allowed.maximum((other.double() - exact).abs().nan_to_num(0, 0, 0))
            # The edge of a domain, or of the range of the dtype, is within reach of rounding.
            wrong &= other.isfinite().eq(exact.isfinite()) | (ours.isfinite() & exact.isfinite())
        wrong &= ~((ours.double() - exact).abs() <= MARGIN * allowed)
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    return (
        f"differs in {int(wrong.sum()):,} of {wrong.numel():,} elements; at {list(at)} it is "
        f"{ours[at].item():.8g}, and should be {theirs[at].item():.8g}"
    )


def _unequal(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first != second) & ((first == first) | (second == second))


def _as_tensor(value: Any) -> Any:
    if isinstance(value, numpy.ndarray | numpy.generic | int | float | complex):
        with contextlib.suppress(TypeError):
            value = torch.from_numpy(numpy.array(value))
    if not isinstance(value, torch.Tensor):
        return None
    value = value.detach().to_dense().resolve_conj().cpu()  # MPS has no float64.
    return torch.view_as_real(value) if value.is_complex() else value


def clone(value: Any) -> Any:
    """A copy with the same strides, which compiled code counts on."""
    if isinstance(value, torch.Tensor):
        extent = Metadata.of(value).extent() if value.numel() else 0
        memory = value.detach().as_strided([extent], [1]).clone()
        return memory.as_strided(value.shape, value.stride()).data
    if not isinstance(value, numpy.ndarray) or value.dtype.hasobject:
        return value
    low, high = numpy.lib.array_utils.byte_bounds(value)
    offset = value.__array_interface__["data"][0] - low
    twin = numpy.ndarray(value.shape, value.dtype, bytearray(high - low), offset, value.strides)
    twin[...] = value
    return twin


def clone_together(values: Sequence[Any]) -> list[Any]:
    """Copies that overlap where tensors do. A write to overlapping arrays is never in a graph."""
    users = Counter(each.untyped_storage() for each in operators.tensors_in(values))

    def copy_of(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and hasattr(value, "held"):
            return value  # It has no elements, and only carries the Python state of a hook.
        is_shared = isinstance(value, torch.Tensor) and users[value.untyped_storage()] > 1
        return copy.deepcopy(value.detach(), storages) if is_shared else clone(value)

    storages: dict[int, Any] = {}
    return [*map(copy_of, values)]


def _gradients(ends: list[torch.Tensor], leaves: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """For random tangents: with ones, a wrong gradient of softmax would still add up to zero."""
    generator = torch.Generator().manual_seed(0)
    tangents = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in ends]
    with torch_private.without_autocast():
        return torch.autograd.grad(ends, leaves, tangents, materialize_grads=True)


@contextlib.contextmanager
def _isolated(devices: set[torch.device], mode: Any) -> Iterator[None]:
    """Draw what the real call will, and save nothing with the hooks of an enclosing checkpoint."""
    with contextlib.ExitStack() as stack:
        for device in devices:
            stack.callback(set_random_state, device, random_state(device))
        ignore_hooks = torch_private.ignore_saved_tensors_hooks
        stack.callback(ignore_hooks, ignore_hooks(True))
        stack.callback(torch_private.set_grad_enabled, torch.is_grad_enabled())
        stack.enter_context(numpy.errstate(all="ignore"))
        if mode is not None:
            torch_private.push_dispatch_mode(mode)
            stack.callback(torch_private.pop_dispatch_mode)
        yield


class _Noise:
    """A dispatch mode in which each op gets operands that are slightly off.

    Memory that was never written may hold anything, so there the noise is as large as can be.
    """

    def __init__(self, seed: int, sign: int) -> None:
        self.generator, self.seed, self.sign = torch.Generator().manual_seed(seed), seed, sign

    def fill(self, empty: torch.Tensor) -> torch.Tensor:
        if not (empty.is_floating_point() or empty.is_complex()):
            return empty.fill_(self.seed)
        largest = torch.finfo(empty.dtype).max
        return empty.fill_(self.sign * largest / self.seed if self.seed else torch.nan)

    def shake(self, tensor: torch.Tensor) -> torch.Tensor:
        noise = torch.rand(tensor.shape, generator=self.generator, device="cpu").double() - 0.5
        size = self.sign * NOISE[tensor.dtype.to_real()]
        shaken = (tensor.cpu() * (1 + size * (noise + noise.sign() / 2))).to(tensor.dtype)
        return tensor.copy_(shaken.where(shaken.isfinite(), tensor.cpu()))

    def disturb(self, array: numpy.ndarray, node: Node) -> None:
        is_empty = node.target in (numpy.empty, numpy.empty_like)
        if (is_empty or array.dtype.kind in "fc") and _as_tensor(array) is not None:
            with torch_private.without_dispatch_to_python():
                tensor = torch.from_numpy(array.copy())
                array[...] = (self.fill(tensor) if is_empty else self.shake(tensor)).numpy()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = operators.written_tensors(op, args, kwargs or {})

        def shaken(value: Any) -> Any:
            is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
            if not is_dense or value.dtype.to_real() not in NOISE:
                return value
            if any(value is each for each in written):
                return self.shake(value)
            value = clone(value)
            self.shake(value.as_strided([value.untyped_storage().nbytes() // value.itemsize], [1]))
            return value

        if not (operators.is_view(op) or operators.changes_layout(op)):
            args = operators.map_values(shaken, args)
        result = op(*args, **(kwargs or {}))
        is_empty = "empty" in operators.name_of(op).split("_") and op.namespace == "aten"
        return self.fill(result) if is_empty else result


class _Disturbed(Interpreter):
    """No dispatch mode sees NumPy's calls, so here it gets at the arrays that they compute."""

    def __init__(self, module: GraphModule, mode: _Noise) -> None:
        super().__init__(module)
        self.mode = mode

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        if not isinstance(result, numpy.ndarray | numpy.inexact) or node.op == "get_attr":
            return result
        is_given = any(result is self.env[each] for each in node.all_input_nodes)
        is_new = result.base is None and not is_given
        if is_new or node.op == "placeholder" or node.meta.get("written"):
            self.mode.disturb(array := numpy.asarray(result), node)
            return result if array is result else array[()]
        return result
