"""Calling a backend of the user's.

It is handed real inputs. If it records the graph by running it, as `make_fx`, `jit.trace` and
AOTAutograd do, what it returns is only right for their sizes and numbers. So unless a plug-in can
tell, other sizes run as traced. (Dynamo hands over fake tensors with its symbols instead.)
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy
import torch
from torch.fx import GraphModule

from minidynamo.backends import WRAPPERS, Function
from minidynamo.lowering.graphs import copy_of

# Compiled code must not keep a backend alive, so it holds a function that gives it.
WeakBackend = Callable[[], Any]


def compile_graph(backend: WeakBackend, graph: GraphModule, inputs: list[Any]) -> Function:
    has_numbers = not all(isinstance(each, torch.Tensor | numpy.ndarray) for each in inputs)
    try:
        if has_numbers or graph.meta["fake_mode"].shape_env.symbols:
            return (WRAPPERS.find("sizes") or for_one_size)(backend, graph, inputs)
        return call_backend(backend, graph, inputs)
    except Exception:  # The cause may be an op of a plug-in's, which then has the trace restarted.
        for part in graph.modules():
            if trace_without_it := getattr(part, "meta", {}).get("if refused"):
                trace_without_it()
        raise


def call_backend(backend: WeakBackend, graph: GraphModule, inputs: list[Any]) -> Function:
    compiled = backend()(graph, inputs)
    if not callable(compiled):
        raise TypeError(f"a backend must return a callable, not {type(compiled).__name__}")
    return compiled


def for_one_size(backend: WeakBackend, graph: GraphModule, inputs: list[Any]) -> Function:
    as_traced, sizes = copy_of(graph), sizes_of(inputs)
    compiled = call_backend(backend, graph, inputs)
    return lambda *given: (compiled if sizes_of(given) == sizes else as_traced.forward)(*given)


def sizes_of(inputs: Sequence[Any]) -> Hashable:
    def describe(value: Any) -> Hashable:
        if isinstance(value, torch.Tensor):
            return value.shape, value.stride()
        return (value.shape, value.strides) if isinstance(value, numpy.ndarray) else repr(value)

    return tuple(map(describe, inputs))
