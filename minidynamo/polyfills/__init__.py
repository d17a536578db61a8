"""Stand-ins: plain Python that the tracer inlines in place of functions written in C.

This code is only traced, but for the few helpers that are registered as `pure`. So it uses nothing
but what the tracer knows, calls imported names rather than attributes of modules, and leaves errors
to CPython by calling `give_up`. Dynamo: `polyfills`. Importing this package registers them.
"""

from minidynamo.polyfills import (
    autograd,  # noqa: F401
    builtins,  # noqa: F401
    containers,  # noqa: F401
    iterators,  # noqa: F401
)
from minidynamo.tracer import language  # noqa: F401
