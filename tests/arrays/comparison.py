"""Call a NumPy program compiled and not, and compare all that NumPy lets a caller see."""

import warnings

import numpy as np
from comparer import assert_same
from harness import of_kind

import minidynamo
from minidynamo import events
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.lowering import RanEagerly
from minidynamo.events.tracing import Fallback

TOLERANCE = {np.float32: 2e-4, np.float64: 1e-10}


def observe(function, make_arguments):
    arguments = make_arguments()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*arguments)
        except ArithmeticError as error:
            result = repr(error)
    return {"warnings": [str(each.message) for each in caught], "call": (result, arguments)}


def assert_alike(got, want, least_tolerance=0):
    tolerances = {kind: (max(each, least_tolerance),) * 2 for kind, each in TOLERANCE.items()}
    assert_same(got, want, tolerances=tolerances, scaled=True)


def compare(function, make_arguments, backend, least_tolerance=0, fullgraph=True, **options):
    """Returns the kernels, and the reasons for which NumPy's calls ran after all."""
    compiled = minidynamo.compile(function, backend=backend, fullgraph=fullgraph, **options)
    with events.recording() as record:
        got = observe(compiled, make_arguments)
    assert not of_kind(record, Fallback)
    assert_alike(got, observe(function, make_arguments), least_tolerance)
    return of_kind(record, KernelGenerated), of_kind(record, RanEagerly)
