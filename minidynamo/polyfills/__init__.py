"""Plug-in: Python's builtins and library, as far as they are written in C (Dynamo: `polyfills`).

Without it, each of these is a graph break. The core has only what plain functions and classes need:
no generators, sets, `raise` or `except`.

    primitives, builtins, containers
        Mostly polyfills: plain Python that the tracer inlines in place of the real function
    proxies
        The real `zip`, `sorted` and the like, run on objects that trace what is asked of them
    container_models, objects, library, tensors
        Mostly models, which work on the tracer's variables, as those in tracer/models/ do
    loggers, switches, scans, tensor_subclasses
        `logging`; default devices and attention backends; `associative_scan`; plain subclasses
    lru_caches, real_caches
        A call under `lru_cache` as it is traced, and as guards and rewritten frames see it
    generators, raising, sets, statements
        Models too, and the handlers of the instructions that only these features use

A polyfill is only traced. So it uses nothing but what the tracer knows, and leaves errors to
CPython by calling `give_up`. Importing this package registers them all.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
