"""Telling the user that something runs uncompiled. A fault of ours never costs them a result."""

import inspect
import traceback
import warnings
from dataclasses import dataclass

from minidynamo import events
from minidynamo.cache.skip_rules import is_library
from minidynamo.errors import FallbackWarning, InternalError
from minidynamo.events.tracing import Fallback
from minidynamo.settings import config


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the user's nearest line."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    ours = [is_library(at.f_code.co_filename) or "__generated__" in at.f_globals for at in frames]
    del frames  # It holds this frame, which would hold it.
    depth = next((index for index, is_ours in enumerate(ours) if not is_ours), 0)
    warnings.warn(message, category, stacklevel=depth + 1)


def report_fault(frame: str, fault: Exception) -> None:
    reason = f"{type(fault).__name__}: {fault}"
    events.emit(Fallback(frame, reason))
    if config.strict:
        raise InternalError(f"minidynamo failed on {frame}: {reason}") from fault
    advice = "Set MINIDYNAMO_STRICT=1 for the traceback."
    warn(
        f"{frame} runs uncompiled after a fault in minidynamo ({reason}). {advice}", FallbackWarning
    )


@dataclass
class FaultReporter:
    """The handler for the faults of one compiled graph, which may fail on every call."""

    frame: str
    has_warned: bool = False

    def __call__(self, fault: Exception) -> None:
        if config.strict or not self.has_warned:
            self.has_warned = not config.strict
            report_fault(self.frame, fault)


def pass_on(error: Exception) -> None:
    """The handler for a graph from the user's own backend."""
    raise error
