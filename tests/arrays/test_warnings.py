"""NumPy's warnings come from the user's module and line, as often as they do uncompiled."""

import types
import warnings

import numpy as np
import pytest
from harness import collect, name_of

import minidynamo

PROGRAMS = []
program = collect(PROGRAMS)
backends = pytest.mark.parametrize("backend", ["auto", "numpy", "c", "eager"])

helpers = types.ModuleType("helpers")
HELPERS = """
def invert(x):
    x = x * 1
    x /= x
    x[0] = x[1]
    return 1 / (x * 0 > 1)
"""
exec(compile(HELPERS, "helpers.py", "exec"), vars(helpers))


def observe(function, *filters):
    """What three calls warn of, raise and log, under some filters."""
    log = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.resetwarnings()
        for action, options in filters:
            warnings.filterwarnings(action, **options)
        for _ in range(3):
            x = np.zeros(4)
            try:
                function(x, np.array([7]), log)
            except (Warning, IndexError, FloatingPointError) as error:
                log.append(repr(error))
            log.append(x.tobytes())
    return [(str(each.message), each.filename, each.lineno) for each in caught], log


@program
def several_lines(x, index, log):
    log.append("before")
    y = 1 / x
    log.append("between")
    z = np.log(x) + np.sqrt(x - 1)
    return y + z, 1 / x


@program
def another_module(x, index, log):
    return np.log(x) * 2, helpers.invert(x), sum(1 / x for _ in range(2))


@program
def a_function_that_numpy_writes_in_python(x, index, log):
    with np.errstate(invalid="ignore"):
        missing = x / x
    return np.nanmean(missing), np.nanmax(missing)


@program
def after_a_write(x, index, log):
    x += 1
    return 1 / (x - 1)


@program
def before_an_error(x, index, log):
    y = 1 / x + np.log(x)
    return y[index]


@program
def before_an_error_that_is_handled(x, index, log):
    x += 1
    y = 1 / (x - 1)
    try:
        return y[index]
    except IndexError:
        return 1 / (x - 1)


@program
def before_a_floating_point_error(x, index, log):
    y = 1 / x
    with np.errstate(invalid="raise"):
        return y - y


FILTERS = [
    [("always", {})],
    [("default", {})],
    [("once", {})],
    [("module", {})],
    [("always", {}), ("error", {"module": __name__})],
    [("always", {}), ("error", {"module": "helpers"})],
    [("always", {}), ("error", {"message": "invalid"})],
    [("error", {}), ("ignore", {"module": __name__})],
    [("always", {}), ("ignore", {"lineno": 4})],
]


@backends
@pytest.mark.parametrize("function", PROGRAMS, ids=name_of)
def test_filters_act_as_they_do_uncompiled(function, backend):
    compiled = minidynamo.compile(function, backend=backend)
    show = warnings.showwarning
    for filters in FILTERS:
        assert observe(compiled, *filters) == observe(function, *filters), filters
    assert observe(function, ("always", {}))[0] and minidynamo.stats().graphs
    assert warnings.showwarning is show


def test_a_warning_is_not_shown_again_after_a_recompile():
    def invert(x):
        return 1 / x

    compiled = minidynamo.compile(invert)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        invert(np.zeros(2))
        compiled(np.zeros(13))
        compiled(np.zeros(17))
    assert len(caught) == 1 and minidynamo.stats().graphs == 2
