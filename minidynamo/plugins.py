"""The one list of plug-ins, and the tables in which they register themselves.

The core runs alone. A plug-in is a folder that can be deleted. It is imported when the core first
misses something that it provides, and then fills the same tables as `minidynamo.extend` does.
"""

import functools
import importlib.util
import sys
from typing import Any, TypeVar

Key = TypeVar("Key")
Entry = TypeVar("Entry")

# Each folder, and for each of its modules what that provides: entries of a table, or one of them.
PLUGINS: dict[str, dict[str, tuple[str, ...]]] = {
    "arrays": {"models": ("kinds: numpy", "kinds: from_numpy()", "kinds: numpy()")},
    "autograd": {
        "checkpoint": ("models: torch.utils.checkpoint",),
        "control_flow": ("models: torch", "models: torch._higher_order_ops.while_loop"),
        "functions": ("models: torch.autograd.function",),
        "hooks": ("models: torch._tensor",),
        "training": ("lowerings: gradients",),
    },
    "cheap_breaks": {
        "plain_custom_ops": ("custom ops",),
        "waiting_writes": ("stretches",),
        "unrolling": ("loops: turns", "loops: calls"),
        "liveness": ("hand-offs: locals",),
        "native_loops": ("hand-offs: failures", "hand-offs: segments", "hand-offs: stubs"),
    },
    "codegen.c": {"c_target": ("targets: c",)},
    "codegen.conformance": {"trial": ("names: conformance",)},
    "codegen.formulas": {"rules": ("decompositions",)},
    "codegen.native": {},
    "codegen.savings": {"lifetimes": ("lifetimes",), "quick_wrapper": ("wrappers",)},
    "codegen.tiles": {
        "cost": ("cost models: cpu",),
        "stages": ("staged tiles: numpy",),
        "tile_programs": ("tile runners: native",),
    },
    "codegen.triton": {
        "triton_cost": ("cost models: cuda",),
        "triton_target": ("targets: triton",),
    },
    "interop": {
        "arguments": ("controls: compile", "controls: options", "controls: backends"),
        "marks": ("controls: dimensions", "controls: functions"),
        "recorders": ("backend wrappers: sizes", "names: get_backend"),
        "stances": ("controls: stances", "controls: misses"),
    },
    "nn": {
        "channels_last": ("layouts: convolution.default",),
        "compiled_module": ("proxies: modules",),
        "decompositions": ("decompositions",),
        "dynamo_patches": ("models: torch._dynamo.mutation_guard",),
        "layer_rules": ("size rules",),
        "substitutes": (
            "substitutes: for symbols",
            "substitutes: interpolate",
            "substitutes: max_pool1d",
            "substitutes: one_hot",
        ),
        "tensor_rules": ("size rules", "view rules"),
        "functional_twins": (
            "functional twins: aten.bernoulli_.float",
            "functional twins: aten.cudnn_batch_norm.default",
            "functional twins: aten.native_batch_norm.default",
        ),
    },
    "optimizers": {
        "foreach": ("substitutes: foreach", "models: torch.utils._foreach_utils"),
        "order": ("layouts: copy_.default",),
        "steps": ("models: torch.optim.optimizer", "changing numbers: lr"),
    },
    "polyfills": {
        "builtins": ("polyfills", "opcodes", "sets", "kinds: torch"),
        "profiler": ("models: torch.autograd.profiler",),
    },
    "reasons": {"library_calls": ("rewordings",)},
    "research": {
        "other_tracers": ("lowerings: other tracers",),
        "experiment": ("backend wrappers: options",),
        "loop_passes": ("names: rewrite",),
        "opcodes": ("names: opcode", "names: opcodes"),
        "patterns": ("names: replace_pattern",),
        "primitives": ("names: primitive",),
        "rules": ("names: decomposes", "names: elementwise"),
        "tables": ("names: tables", "names: temporarily"),
        "targets": ("names: register_target", "names: spell", "names: flat"),
        "user_guards": ("names: guard", "names: depends_on"),
    },
    "scalars": {"branches": ("scalars", "kinds: item()", "kinds: equal()", "kinds: allclose()")},
    "views": {
        "command_line": ("names: main",),
        "dump": ("names: dump",),
        "explanation": ("names: Explanation", "names: explain", "names: watch"),
        "labels": ("names in kernels: labelled",),
        "logs": ("names: set_logs",),
        "kernel_records": ("describers: kernel", "describers: wrapper"),
        "magic": ("names: load_ipython_extension",),
        "records": ("describers",),
        "step_recording": ("recorders",),
    },
}


class Table(dict[Key, Entry]):
    """A place where plug-ins, and researchers, add to what the core can do."""

    def __init__(self, name: str) -> None:
        self.name = name
        TABLES[name] = self

    def find(self, key: Key) -> Entry | None:
        """The entry, for which a plug-in may have to be loaded first."""
        if key not in self:
            load(self.name)
        if key not in self and type(key) is str:
            load(f"{self.name}: {key}")
        return self.get(key)

    def names(self) -> list[str]:
        """The keys that `find` would find, without loading anything."""
        offered = [
            need.removeprefix(f"{self.name}: ")
            for folder, modules in PLUGINS.items()
            for provided in modules.values()
            for need in provided
            if need.startswith(f"{self.name}: ") and is_present(folder)
        ]
        return [*(str(key) for key in self if key not in offered), *offered]


TABLES: dict[str, Table] = {}

NAMES: Table[str, Any] = Table("names")
"""What plug-ins add to `minidynamo` itself, such as `explain`."""

TORCH_CONTROLS: Table[str, Any] = Table("controls")
"""What gives a meaning here to the options, marks and stances that are meant for torch.compile."""


def ask_torch(control: str, *args: Any) -> Any:
    """Heed a mark or a stance. There can be none before the user has imported Dynamo."""
    heed = TORCH_CONTROLS.find(control) if "torch._dynamo" in sys.modules else None
    return heed(*args) if heed else None


@functools.cache
def load(need: str) -> None:
    """Import what provides this, unless it has been deleted."""
    for folder, modules in PLUGINS.items():
        for module, provided in modules.items():
            if need in provided and is_present(folder):
                importlib.import_module(f"minidynamo.{folder}.{module}")


def is_present(folder: str) -> bool:
    return importlib.util.find_spec(f"minidynamo.{folder}") is not None
