"""Plug-in: working with other compilers.

arguments.py   `mode`, `options` and the other arguments of `torch.compile`, and its backends' names
marks.py       `mark_dynamic`, `allow_in_graph` and the other marks of torch's own
stances.py     `torch.compiler.set_stance`
recorders.py   lets others' backends compile our graphs

This file is the other direction: our backends as callables, for a backend of the user's to
delegate to, or for `torch.compile`.

A graph from the real Dynamo has its fake tensors, symbols and guards in objects that we cannot
read without importing it. But its `forward` is plain Python, so we compile that like any function.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from minidynamo.api import check_options, compile
from minidynamo.backends import Backend
from minidynamo.plugins import NAMES
from minidynamo.tensors import FakeMode


def get_backend(
    name: str = "auto",
    *,
    passes: Mapping[str, Any] | None = None,
    check: bool = False,
) -> Backend:
    """The callable `(graph_module, example_inputs) -> callable` behind a backend's name."""
    check_options(name, False, None, {"passes": passes, "check": check})
    return _Named(name, {"passes": passes, "check": check})


NAMES["get_backend"] = get_backend


class _Named:
    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.name, self.options, self.__name__ = name, options, f"minidynamo_{name}"

    def __call__(
        self, graph: GraphModule, example_inputs: list[Any], **of_torch: Any
    ) -> Callable[..., Any]:
        """`torch.compile` passes on its `mode` or `options`."""
        options = self.options | of_torch
        backend = check_options(self.name, False, None, options)
        if isinstance(graph.meta.get("fake_mode"), FakeMode):
            return backend(graph, example_inputs)
        _ = graph.code  # Dynamo puts off writing `forward` until this is asked for.
        is_dynamic = any(isinstance(each, torch.SymInt) for each in example_inputs)
        return compile(graph.forward, backend=self.name, dynamic=is_dynamic or None, **options)


# The `torch_dynamo_backends` entry points of pyproject.toml.
auto, numpy, c, triton = (_Named(name, {}) for name in ("auto", "numpy", "c", "triton"))
