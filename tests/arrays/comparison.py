"""Call a NumPy program compiled and not, and compare all that NumPy lets a caller see."""

import warnings

import numpy as np
from harness import of_kind

import minidynamo
from minidynamo import events
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.lowering import RanEagerly
from minidynamo.events.tracing import Fallback

TOLERANCE = {np.dtype(np.float32): 2e-4, np.dtype(np.float64): 1e-10}


def observe(function, make_arguments):
    arguments = make_arguments()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*arguments)
        except ArithmeticError as error:
            result = repr(error)
    results = result if isinstance(result, tuple) else (result,)
    return [*results, *arguments], [str(each.message) for each in caught]


def traits(value, others):
    if not isinstance(value, np.ndarray):
        return type(value)
    arrays = [each for each in others if isinstance(each, np.ndarray)]
    sharing = [(value is each, np.shares_memory(value, each)) for each in arrays]
    return value.dtype, value.shape, value.strides, value.flags.writeable, sharing


def assert_alike(got, want, least_tolerance=0):
    assert got[1] == want[1], f"warnings {got[1]} for {want[1]}"
    for place, (ours, theirs) in enumerate(zip(got[0], want[0], strict=True)):
        seen = traits(ours, got[0]), traits(theirs, want[0])
        assert seen[0] == seen[1], (place, *seen)
        if tolerance := TOLERANCE.get(getattr(theirs, "dtype", None)):
            tolerance = max(tolerance, least_tolerance)
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)


def compare(function, make_arguments, backend, least_tolerance=0, fullgraph=True, **options):
    """Returns the kernels, and the reasons for which NumPy's calls ran after all."""
    compiled = minidynamo.compile(function, backend=backend, fullgraph=fullgraph, **options)
    with events.recording() as record:
        got = observe(compiled, make_arguments)
    assert not of_kind(record, Fallback)
    assert_alike(got, observe(function, make_arguments), least_tolerance)
    return of_kind(record, KernelGenerated), of_kind(record, RanEagerly)
