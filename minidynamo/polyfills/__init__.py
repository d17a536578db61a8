"""Plug-in: Python's builtins and library, as far as they are written in C (Dynamo: `polyfills`).

Without it, each of these is a graph break. The core has only what plain functions and classes need.

    primitives, builtins, iterators, containers, copying, autograd
        Polyfills: plain Python that the tracer inlines in place of the real function
    edits, dict_views, deques, numeric, partials, descriptors, introspection, library, tensors,
    switches
        Mostly models, which work on the tracer's variables, as those in tracer/models/ do
    generators, sets, text, imports, matching
        Models too, and the handlers of the instructions that only these features use

A polyfill is only traced, but for the few helpers that are registered as `pure`. So it uses nothing
but what the tracer knows, calls imported names rather than attributes of modules, and leaves errors
to CPython by calling `give_up`. Importing this package registers them all.
"""

from minidynamo.polyfills import (  # noqa: F401
    autograd,
    builtins,
    containers,
    copying,
    deques,
    descriptors,
    dict_views,
    edits,
    generators,
    imports,
    introspection,
    iterators,
    library,
    matching,
    numeric,
    partials,
    sets,
    switches,
    tensors,
    text,
)
