"""The errors and warnings that users of minidynamo can meet."""

import contextlib
from collections.abc import Iterator

from minidynamo.settings import name_of


class MinidynamoError(Exception):
    """The base of the errors that minidynamo raises on purpose. They always reach the caller."""


class GraphBreakError(MinidynamoError):
    """A function compiled with `fullgraph=True` cannot be captured as one graph."""


class BackendUnavailableError(MinidynamoError):
    """The chosen backend needs something that this machine lacks."""


class ExtensionError(MinidynamoError):
    """A pass, rule, policy, target or handler of the user's failed. The cause is its error."""


@contextlib.contextmanager
def blaming(role: str, function: object, but: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Keep an error in the user's `function` from being taken for a fault in minidynamo."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (MinidynamoError, *but)):
            raise
        message = f"{role} {name_of(function)} failed: {type(error).__name__}: {error}"
        raise ExtensionError(message) from error


class CheckError(MinidynamoError):
    """With `check=True`, compiled code disagrees with eager. What is not to blame is None."""

    culprit_pass: str | None = None
    node: str | None = None
    kernel: str | None = None
    location: tuple[str, int, str] | None = None
    """The file, line and function of the user's code behind `node`."""


class InternalError(MinidynamoError):
    """A fault inside minidynamo, raised in strict mode. Its cause is the original error."""


class FallbackWarning(UserWarning):
    """Something runs uncompiled, or unfused, that minidynamo should have compiled."""


class RecompileLimitWarning(UserWarning):
    """A frame was recompiled so often that calls which miss its cache now run uncompiled."""
