"""Try one entry of `op_db` or `module_db` in every way that docs/operators.md lists."""

import functools
import traceback
import warnings
from dataclasses import dataclass, field

import torch
from comparer import Snapshot, assert_same
from harness import of_kind
from operators.observation import (
    fresh_copy,
    in_float64,
    observe,
    tensors_of,
)

import minidynamo
from minidynamo import events
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.lowering import GraphNotLowered
from minidynamo.events.tracing import Fallback, GraphBreak


@dataclass
class Verdict:
    name: str
    samples: int = 0
    graphs: int = 0
    """How many compiled programs were compared with eager."""
    has_kernel: bool = False
    """Whether the op by itself, or its derivative, became a generated kernel."""
    breaks: list = field(default_factory=list)
    unlowered: list = field(default_factory=list)
    failures: list = field(default_factory=list)

    @property
    def outcome(self):
        """The worst that happened to any sample."""
        if self.failures:
            return "differs"
        if not self.samples:
            return "no sample"
        if self.breaks:
            return "graph break"
        if self.unlowered:
            return "not lowered"
        return "kernel" if self.has_kernel else "ATen call"


def alone(calls):
    return [function(*args, **kwargs) for function, args, kwargs in calls]


def in_a_chain(calls):
    """Each op between pointwise ops and reductions that are exact, so that they add no error."""
    results, loss = [], 0
    for function, args, kwargs in calls:
        for result in _floats_and_integers(function(*map(_negated_twice, args), **kwargs)):
            doubled = result + result
            results.append(doubled.detach())
            if doubled.numel():
                results.append(doubled.detach().amax(-1))
            if doubled.requires_grad:
                places = torch.arange(doubled.numel(), device=doubled.device)
                weights = places.view(doubled.shape) % 4 - 1.5
                loss = loss + (doubled * weights).sum()
    # One root makes one backward graph. Its value is a sum that may cancel, and so is hidden.
    return results, (loss - loss.detach() if isinstance(loss, torch.Tensor) else None)


def _is_plain(value):
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return is_dense and not value.is_complex()


def _negated_twice(value):
    if isinstance(value, list):
        return [_negated_twice(each) for each in value]
    return -(-value) if _is_plain(value) and value.dtype is not torch.bool else value


def _floats_and_integers(result):
    if isinstance(result, list | tuple):
        return [leaf for each in result for leaf in _floats_and_integers(each)]
    return [result] if _is_plain(result) else []


class Trial:
    def __init__(self, entry, count, seed, targets, device):
        self.entry, self.count, self.seed, self.targets = entry, count, seed, targets
        self.device, self.dtypes = device, entry.dtypes(device)
        self.verdict = Verdict(entry.name)

    def run(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for dtype in self.dtypes:
                self._try_dtype(dtype)
            for call in self.entry.bad_calls(self.device, self.count, self.seed):
                self._compare("a bad call", alone, [call])
        return self.verdict

    def _try_dtype(self, dtype):
        calls = self.entry.calls(self.device, dtype, self.count, self.seed)
        self.verdict.samples += len(calls)
        has_gradients = any(each.requires_grad for each in tensors_of(calls))
        has_kernel = self._try(f"{dtype} alone", alone, calls, counts=True)
        if has_gradients:
            has_kernel |= self._try(f"{dtype} with gradients", alone, calls, True, counts=True)
        self.verdict.has_kernel |= has_kernel
        self._try(f"{dtype} in a chain", in_a_chain, calls, has_gradients)
        if self.entry.in_place:
            writes = [(self.entry.in_place, args, kwargs) for _, args, kwargs in calls]
            self._try(f"{dtype} in place", alone, writes)
        if dtype is self.dtypes[0]:
            self._try(f"{dtype} with symbolic sizes", alone, calls, has_gradients, dynamic=True)
        # Without a kernel, the targets generate the same code.
        for target in self.targets[1:] if has_kernel else ():
            self._try(f"{dtype} alone on {target}", alone, calls, backend=target)
            label = f"{dtype} in a chain on {target}"
            self._try(label, in_a_chain, calls, has_gradients, backend=target)

    def _try(self, label, program, calls, gradients=False, counts=False, **options):
        """Compare all calls in one graph. Returns whether that made a kernel."""
        record, raised = self._compare(label, program, calls, gradients, **options)
        breaks, unlowered = of_kind(record, GraphBreak), of_kind(record, GraphNotLowered)
        if (raised or breaks or unlowered) and len(calls) > 1:
            # One call must not keep the others from being compiled.
            each = functools.partial(self._try, label, program, **options)
            return any([each([call], gradients, counts) for call in calls])
        if counts and not raised:
            _add_new(self.verdict.breaks, [each.reason for each in breaks[:1]])
            _add_new(self.verdict.unlowered, [each.reason for each in unlowered])
        return bool(of_kind(record, KernelGenerated))

    def _compare(self, label, program, calls, gradients=False, **options):
        """Returns the events of the compiled call, and whether eager raised."""
        want = observe(program, [fresh_copy(calls, gradients)])
        raised = want["exception"] is not None
        if raised and len(calls) > 1:
            return [], raised
        half_written = raised and "out" in calls[0][2]  # It may have been resized, and no more.
        exact = functools.cache(
            lambda: observe(program, in_float64([fresh_copy(calls, gradients)]))
        )
        minidynamo.reset()
        compiled = minidynamo.compile(program, **{"backend": self.targets[0], **options})
        self.verdict.graphs += 1
        with events.recording() as record:
            try:
                got = observe(compiled, [fresh_copy(calls, gradients)])
                # After a break, the helpers of the chain are frames that meet many kinds of value.
                assert of_kind(record, GraphBreak) or not of_kind(record, Fallback), "fell back"
                if half_written or not self.entry.has_defined_values:
                    got, want = Snapshot(got).facts_only(), Snapshot(want).facts_only()
                assert_same(got, want, truth=exact)
            except AssertionError as error:
                _add_new(self.verdict.failures, [f"{label}: {error}"])
            except minidynamo.MinidynamoError:
                _add_new(self.verdict.failures, [f"{label}: {traceback.format_exc()}"])
        return record, raised


def _add_new(known, items):
    known += [item for item in items if item not in known]
