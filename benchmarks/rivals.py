"""The compilers that the kernel and model benchmarks race, and the options that choose them."""

import argparse
import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from harness import keep_freed_memory

import minidynamo
from minidynamo.codegen import check_available

Compiler = Callable[[Any], Any]


def parse_options(description: str, seconds: float, words: Sequence[str] | None) -> Any:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", default="", help="a part of the names of the programs to run")
    parser.add_argument("--no-peer", dest="peer", action="store_false", help="skip torch.compile")
    parser.add_argument("--dynamic", action="store_true", help="add rivals with symbolic sizes")
    parser.add_argument("--seconds", type=float, default=seconds, help="how long each race lasts")
    options = parser.parse_args(words)
    if options.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        sys.exit(0)
    return options


def chosen_names(options: Any, names: Collection[str]) -> list[str]:
    chosen = [name for name in names if options.only.lower() in name.lower()]
    if not chosen:
        raise SystemExit(f"nothing has {options.only!r} in its name: {'; '.join(names)}")
    return chosen


def choose_rivals(options: Any) -> dict[str, Compiler]:
    compile = functools.partial(minidynamo.compile, fullgraph=True, dynamic=False)
    rivals: dict[str, Compiler] = {"default": compile}
    has_peer = options.peer
    if options.device == "cpu":
        try:
            check_available("c")
            rivals["C"] = functools.partial(compile, backend="c")
        except minidynamo.BackendUnavailableError as error:
            print(f"Without C or Inductor: {error}")
            has_peer = False
    for name in list(rivals) if options.dynamic else ():
        rivals[f"{name}, dynamic"] = functools.partial(rivals[name], dynamic=True)
    if has_peer:
        rivals["Inductor"] = functools.partial(torch.compile, dynamic=False)
    return rivals


@contextlib.contextmanager
def strictly() -> Iterator[None]:
    """No figure may come from a fallback to eager, or from a library that an earlier run built."""
    keep_freed_memory()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler prints between our rows.
    with tempfile.TemporaryDirectory() as folder, minidynamo.config.patch(strict=True):
        os.environ.setdefault("MINIDYNAMO_CACHE_DIR", folder)
        yield
