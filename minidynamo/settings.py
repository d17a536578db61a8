"""`minidynamo.config`: the limits and switches of the compiler (Dynamo: `config.py`)."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass
class Config:
    strict: bool = os.environ.get("MINIDYNAMO_STRICT", "0") not in ("", "0")
    """Raise on a fault inside minidynamo, instead of warning and running uncompiled."""

    recompile_limit: int = 8
    """How many versions of one frame are compiled before further misses run uncompiled."""

    max_instructions: int = 2_000_000
    """How many instructions one trace may interpret, inlined calls included."""

    max_graph_nodes: int = 50_000
    """How many operations one graph may hold."""

    max_loop_turns: int = 5_000
    """How many turns of one loop are unrolled."""

    max_inline_depth: int = 100
    """How deeply calls are inlined."""

    max_container_items: int = 10_000
    """The size of the largest list, tuple, dict or set whose items are traced and guarded."""

    def __setattr__(self, name: str, value: object) -> None:
        kinds = {field.name: field.type for field in dataclasses.fields(self)}
        if name not in kinds:
            raise AttributeError(f"unknown option {name!r}; the options are {', '.join(kinds)}")
        if type(value) is not kinds[name] or (type(value) is int and value < 1):
            expected = "True or False" if kinds[name] is bool else "a positive int"
            raise ValueError(f"config.{name} must be {expected}, not {value!r}")
        super().__setattr__(name, value)

    @contextlib.contextmanager
    def patch(self, **options: object) -> Iterator[None]:
        """Change options for the length of a `with` block."""
        before = dataclasses.asdict(self)
        try:
            for name, value in options.items():
                setattr(self, name, value)
            yield
        finally:
            for name in options.keys() & before.keys():
                setattr(self, name, before[name])


config = Config()
