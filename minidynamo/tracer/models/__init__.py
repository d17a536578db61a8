"""Models: what callables written in C do, said in terms of symbolic values.

Each is a function under `@model(...)`. To teach the tracer a builtin, add one here, or a stand-in
in ../stand_ins if it is easier to say in plain Python. Importing this package registers them.
"""

from minidynamo.arrays import models  # noqa: F401
from minidynamo.tracer.models import (
    builtins,  # noqa: F401
    checkpoint,  # noqa: F401
    classes,  # noqa: F401
    deques,  # noqa: F401
    descriptors,  # noqa: F401
    dicts,  # noqa: F401
    iterators,  # noqa: F401
    library,  # noqa: F401
    lists,  # noqa: F401
    markers,  # noqa: F401
    numeric,  # noqa: F401
    sets,  # noqa: F401
    switches,  # noqa: F401
    tensors,  # noqa: F401
)
