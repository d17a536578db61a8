"""The errors and warnings that users of minidynamo can meet."""


class MinidynamoError(Exception):
    """The base of the errors that minidynamo raises on purpose. They always reach the caller."""


class GraphBreakError(MinidynamoError):
    """A function compiled with `fullgraph=True` cannot be captured as one graph."""


class BackendUnavailableError(MinidynamoError):
    """The chosen backend needs something that this machine lacks."""


class InternalError(MinidynamoError):
    """A fault inside minidynamo, raised in strict mode. Its cause is the original error."""


class FallbackWarning(UserWarning):
    """Something runs uncompiled, or unfused, that minidynamo should have compiled."""


class RecompileLimitWarning(UserWarning):
    """A frame was recompiled so often that calls which miss its cache now run uncompiled."""
