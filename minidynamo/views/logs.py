"""`MINIDYNAMO_LOGS`: tell of events as they happen, on `logging` (PyTorch: `TORCH_LOGS`)."""

import logging
import re
from collections.abc import Callable
from typing import Any

from minidynamo import events
from minidynamo.events import PhaseTimed, tracing
from minidynamo.events.kernels import KernelGenerated, WrapperGenerated
from minidynamo.events.lowering import GraphLowered, GraphNotLowered, GraphPartitioned, RanEagerly
from minidynamo.plugins import NAMES
from minidynamo.settings import OFF, ON, variable
from minidynamo.views.entries import title
from minidynamo.views.step_recording import SegmentTraced
from minidynamo.views.text import bytecode, describe, folded_guards

# For each channel, the kinds of event that it tells of, and in which words.
CHANNELS: dict[str, tuple[tuple[type[events.Event], ...], Callable[[Any], str]]] = {
    "trace": ((SegmentTraced,), describe),
    "graph": ((tracing.GraphCaptured,), lambda event: f"{event.frame}: {describe(event)}"),
    "guards": ((tracing.FrameCompiled,), lambda event: f"{title(event)}: {folded_guards(event)}"),
    "graph_breaks": ((tracing.GraphBreak,), describe),
    "recompiles": ((tracing.Recompiled,), describe),
    "rewritten": ((tracing.FrameCompiled,), describe),
    "bytecode": ((tracing.FrameCompiled,), bytecode),
    "sizes": ((tracing.SizeFixed,), describe),
    "aten": ((GraphLowered, GraphPartitioned), describe),
    "fusion": ((KernelGenerated, WrapperGenerated), describe),
    "kernels": ((WrapperGenerated,), lambda event: f"Generated code\n{event.source.rstrip()}"),
    "uncompiled": ((tracing.FrameSkipped, tracing.Fallback, GraphNotLowered, RanEagerly), describe),
    "timing": ((PhaseTimed,), describe),
}

_enabled: list[str] = []
_handler = logging.StreamHandler()
_handler.addFilter(lambda _: not logging.root.handlers)  # Or the program's own would print it too.
_handler.setFormatter(logging.Formatter("[%(name)s] %(message)s"))


def log(event: events.Event) -> None:
    for name in _enabled:
        kinds, words = CHANNELS[name]
        if isinstance(event, kinds) and (message := words(event)):
            logging.getLogger(f"minidynamo.{name}").info("%s", message)


def set_logs(channels: str) -> None:
    """Log these channels, and no others: names between commas, "all", or "" for none."""
    if not isinstance(channels, str):
        raise TypeError(f"set_logs() takes a string of names, not {type(channels).__name__}")
    words = re.split(r"[,;+\s]+", channels.lower().replace("-", "_"))
    names = ["all" if word in ON else word for word in words if word not in OFF]
    for name in names:
        if name not in (*CHANNELS, "all"):
            valid = ", ".join(CHANNELS)
            raise ValueError(f"unknown log channel {name!r}; the channels are {valid} and all")
    _enabled[:] = [name for name in CHANNELS if name in names or "all" in names]
    for name in _enabled:
        logging.getLogger(f"minidynamo.{name}").setLevel(logging.INFO)
    events.subscribers.discard(log)
    if _enabled:
        logging.getLogger("minidynamo").addHandler(_handler)
        events.subscribers.add(log)


NAMES["set_logs"] = set_logs

try:
    set_logs(variable("MINIDYNAMO_LOGS"))
except ValueError as error:
    raise ValueError(f"MINIDYNAMO_LOGS: {error}") from None
