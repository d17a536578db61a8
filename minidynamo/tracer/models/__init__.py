"""Models: what callables written in C do, said in terms of symbolic values.

Each is a function under `@model(...)`. These are what the language itself needs. Other builtins
are in the plug-in polyfills/. Importing this package registers them.
"""

from minidynamo.tracer.models import (  # noqa: F401
    builtins,
    classes,
    descriptors,
    dicts,
    lists,
    markers,
    numeric,
    tensors,
)
