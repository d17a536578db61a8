"""Models: what callables written in C do, said in terms of symbolic values.

Each is a function under `@model(...)`. To teach the tracer a builtin, add one here, or a stand-in
in ../stand_ins if it is easier to say in plain Python. Importing this package registers them.
"""

from minidynamo.tracer.models import (  # noqa: F401
    arrays,
    builtins,
    checkpoint,
    classes,
    deques,
    descriptors,
    dicts,
    iterators,
    library,
    lists,
    markers,
    numeric,
    sets,
    switches,
    tensors,
)
