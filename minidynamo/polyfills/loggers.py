"""`logging`: a logger that is off costs one guard. One that is on breaks the graph, and logs.

The real functions take a lock, which only protects what they fill in on their first call.
"""

import logging

from minidynamo.guards.checks import is_exactly
from minidynamo.guards.sources import Apply, Known
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.registry import methods, model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Lazy, Object, Variable


@model(logging.Logger.isEnabledFor)
def is_enabled_for(trace: Trace, logger: Object, level: int, /) -> bool:
    written = {id(each.real) for each in trace.journal.writes}
    if not logger.source or not written.isdisjoint(settings_of(logger.real)):
        raise unsupported("a logger that this graph has made or changed")
    is_on = logging.Logger.isEnabledFor(logger.real, level)
    source = Apply(logging.Logger.isEnabledFor, logger.source, Known(level))
    guard = trace.guard(is_exactly(source, is_on))
    if is_on:
        trace.break_guards.append(guard)
    return is_on


def settings_of(logger: logging.Logger | None) -> list[int]:
    """The ids of the dicts that say whether it is on."""
    return [id(vars(logger)), *settings_of(logger.parent)] if logger else []


@model(*methods(logging.Logger, "_log"))
def log(trace: Trace, /, *args: Variable, **kwargs: Variable) -> None:
    raise Unsupported(Break.LOGGER_ON, "a logger is on at the level of this message")


@model(logging.Manager.getLogger)
def get_logger(trace: Trace, manager: Object, name: str, /) -> Variable:
    """Making a logger a little early changes nothing that it does."""
    assert manager.source
    source = Apply(logging.Manager.getLogger, manager.source, Known(name))
    return Lazy(manager.real.getLogger(name), source)
