"""The driver: from an ATen graph to a function that runs it (Inductor: `compile_fx.py`).

Translate each op into a lazy value, schedule kernels and calls, plan memory, print, and run.
"""

import functools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch import fx

from minidynamo.codegen import report
from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.scheduler import GraphScheduler
from minidynamo.codegen.source import Names, run_module
from minidynamo.codegen.targets import COST_MODELS, TARGETS, CostModel, Signature
from minidynamo.codegen.translation import Translation, fakes_of
from minidynamo.codegen.wrapper import WrapperCodegen, is_read, symbol_sources
from minidynamo.errors import BackendUnavailableError, FallbackWarning
from minidynamo.events import emit_lazily, timed
from minidynamo.events.kernels import KernelGenerated, WrapperGenerated
from minidynamo.plugins import Table
from minidynamo.tensors.operators import name_of

_HEADER = """\
import math

from minidynamo.codegen.support.buffers import allocate, with_strides
from minidynamo.codegen.support.unpatched import Tensor, torch

aten = torch.ops.aten
"""

RESERVED = {*_HEADER.replace(",", " ").split(), "call", "consume", "inputs", "labelled", "profiler"}
"""What the wrapper uses itself, so that no variable may have the name. Each target has more."""

AROUND_GENERATION: Table[str, Callable[[fx.GraphModule, GraphScheduler], AbstractContextManager]]
AROUND_GENERATION = Table("around generation")
"""Context managers in which the steps are printed and built. One may edit the steps first."""

REFUSALS: Table[str, Callable[[list[Kernel], dict[str, str]], dict[fx.Node, str]]]
REFUSALS = Table("refusals")
"""Given the kernels and their languages, the ops that cannot be printed, each with the reason."""

WRAPPERS: Table[str, type[WrapperCodegen]] = Table("wrappers")
"""Under "quick", a printer of wrappers that reuse memory and call ATen in cheaper ways."""


def target_names() -> list[str]:
    return ["auto", *TARGETS.names()]


def check_available(name: str) -> None:
    """Raise `BackendUnavailableError`, with a remedy, if a target cannot work on this machine."""
    if name == "auto":
        return
    if (target := TARGETS.find(name)) is None:
        raise ValueError(f"unknown target {name!r}; the targets are {', '.join(target_names())}")
    if target.check_available:
        target.check_available()


@timed("code generation")
def compile_graph(module: fx.GraphModule, target: str) -> Callable[..., tuple[Any, ...]]:
    """Fuse an ATen graph into kernels, and return the function that calls them."""
    check_available(target)
    if target == "auto":
        costs = _cost_models(module.graph)
        languages = {device: model.target for device, model in costs.items()}
    else:
        costs, languages = {}, dict.fromkeys(TARGETS[target].devices, target)
    scheduler = _schedule(module.graph, languages, [*costs.values()])
    with ExitStack() as stack:
        for around in AROUND_GENERATION.values():
            stack.enter_context(around(module, scheduler))
        source, constants = _print_module(module, scheduler, languages)
        return run_module(source, constants)["call"]


def _cost_models(graph: fx.Graph) -> dict[str, CostModel]:
    """For each type of device that gets any kernels."""
    devices = {fake.device.type for fake in fakes_of(graph.nodes)}
    models = {device: COST_MODELS.find(device) for device in devices}
    return {device: each for device, each in models.items() if each and _works(each.target, device)}


@functools.cache
def _works(target: str, device: str) -> bool:
    try:
        check_available(target)
    except BackendUnavailableError as error:
        message = f"{device.upper()} graphs run unfused: {error}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
        return False
    return True


def _schedule(graph: fx.Graph, languages: dict[str, str], costs: list[CostModel]) -> GraphScheduler:
    """Translate and schedule, and again without the ops whose kernels turn out not to pay."""
    losers = {node: reason for model in costs for node, reason in model.too_small(graph).items()}
    losers |= {node: node.meta["unfused"] for node in graph.nodes if "unfused" in node.meta}
    reserved = RESERVED.union(*(TARGETS[each].reserved for each in languages.values()))
    symbols = [*symbol_sources(graph), *(str(x.meta["val"]) for x in graph.nodes if is_read(x))]
    while True:
        translation = Translation(graph, languages, losers, [model.veto for model in costs])
        scheduler = GraphScheduler(graph, translation, Names(reserved, symbols))
        found: dict[fx.Node, str] = {}
        for refuse in REFUSALS.values():
            found |= refuse(scheduler.kernels, languages)
        for model in costs:
            found = found or model.unprofitable(scheduler.kernels, translation.decomposed)
        if not found:
            return scheduler
        losers = translation.unfused | found


def _print_module(
    module: fx.GraphModule, scheduler: GraphScheduler, languages: dict[str, str]
) -> tuple[str, dict[str, Any]]:
    """Plan memory and print. Returns the source, and the objects that it refers to by name."""
    targets = {device: TARGETS[language] for device, language in languages.items()}
    may_reuse = all(each.in_place for each in targets.values()) and not scheduler.is_one_kernel
    quick = WRAPPERS.find("quick") if may_reuse else None
    wrapper, unfused = (quick or WrapperCodegen)(module, scheduler), scheduler.translation.unfused
    printed: dict[str, list[tuple[Kernel, Signature, str]]] = {}
    for number, kernel in enumerate(scheduler.kernels):
        language = languages[kernel.device.type]
        signature = wrapper.signatures[kernel] = Signature.of(kernel, _name(kernel, number))
        source = TARGETS[language].print_kernel(kernel, signature)
        if load := TARGETS[language].load:
            wrapper.constants[signature.name] = load(source, kernel, signature)
        printed.setdefault(language, []).append((kernel, signature, source))
        described = kernel, signature.name, language, source, unfused, scheduler.boundaries
        emit_lazily(KernelGenerated, functools.partial(report.kernel_event, *described))
    definitions = [TARGETS[language].print_definitions(printed[language]) for language in printed]
    source = "\n\n".join([_HEADER, *definitions, wrapper.print_function(targets)])
    parts = source, wrapper.signatures.values(), unfused, scheduler.steps, str(wrapper.write)
    emit_lazily(WrapperGenerated, lambda: report.wrapper_event(*parts))
    return source, wrapper.constants


def _name(kernel: Kernel, number: int) -> str:
    names = (name_of(node.target).rpartition("::")[2] for node in sorted(kernel.origins))
    ops = dict.fromkeys(name.strip("_") for name in names)
    return "_".join(["fused", *list(ops)[:4], str(number)])
