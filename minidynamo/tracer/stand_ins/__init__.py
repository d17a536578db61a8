"""Stand-ins: plain Python that the tracer inlines in place of functions written in C.

None of this code ever runs for real; it is only traced. So it uses nothing but what the tracer
knows, imports names rather than modules, and leaves errors to CPython by calling `give_up`.
Dynamo: `polyfills`. Importing this package registers them.
"""

from minidynamo.tracer.stand_ins import (  # noqa: F401
    autograd,
    builtins,
    containers,
    iterators,
    language,
)
