"""Programs that change the world between the calls of a function that they compile."""

import functools

from harness import assert_same, observe, of_kind

import minidynamo
from minidynamo import events
from minidynamo.events.tracing import Fallback, GraphCaptured


def outcome(function, *args):
    """The result of a call, or the type and text of its error."""
    try:
        return function(*args)
    except minidynamo.MinidynamoError:
        raise
    except Exception as error:
        return type(error).__name__, str(error)


def check_scenario(scenario, backend="auto", **options):
    """`scenario(compile)` must give what it gives when `compile` does nothing."""
    want = observe(scenario, lambda function: function)["value"]
    assert not isinstance(want, Exception), repr(want)
    with events.recording() as record:
        got = observe(scenario, functools.partial(minidynamo.compile, backend=backend, **options))
    assert_same(got["value"], want)
    assert of_kind(record, GraphCaptured) and not of_kind(record, Fallback)
    return record
