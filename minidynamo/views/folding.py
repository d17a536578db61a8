"""Tell the few guards that a reader cares about from the many that only keep things safe.

One `nn.Linear` needs about seventy. Most say that `Module.__call__` and the functions behind it
are still the same and that nobody has added a hook. These are folded into a count.
"""

import enum
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from minidynamo.events.tracing import Location
from minidynamo.guards.names import STRING, with_short_paths
from minidynamo.views.entries import counted
from minidynamo.views.guard_records import GuardKind, GuardOrigin, GuardRecord


class Fold(enum.Enum):
    NAMES = "on which function or class each name means"
    CONSTANTS = "on constants in globals, closures and classes"
    LIBRARY = "inside libraries, such as on module hooks"
    STATE = "on global state, such as grad mode"


MOST_CONSTANTS = 12
ATTRIBUTE = re.compile(r"(.*)\.(dtype|dtype\.metadata|shape|strides|flags\.\w+)")
ABOUT_A_CALLEE = re.compile(r" in vars\(| is MISSING$|^reads_callers_locals\(")
LAYER = re.compile(r"\._modules\['(\d+)'\]$")
HOLDER = re.compile(
    r"^(this_function|G)$|^cell_of_|\)$| [-+*/%<>=!]+ "
    r"|\.(__closure__(\[\d+\])?|__globals__|_modules|_parameters|_buffers)$"
)

CLASS_ATTRIBUTE = r"\blookup\((\w+), '(\w+)'\)"
GLOBAL = r"\b(?:G|\w[\w.\[\]']*\.__globals__)\['(\w+)'\]"


@dataclass(frozen=True, eq=False)
class Shown:
    """A line that stands for one guard, for those of one array, or for one on many layers."""

    guards: tuple[GuardRecord, ...]
    text: str
    path: tuple[str, ...]
    """The objects on the way to the guarded one, without the dicts and cells that hold them."""
    layers: tuple["Shown", ...] = ()
    """If it stands for many layers, the line of each."""

    @property
    def location(self) -> Location:
        return self.guards[0].location

    @property
    def brief(self) -> str:
        has_layout = self.guards[0].kind in (GuardKind.TENSOR, GuardKind.TYPE)
        return self.text.partition(", strides")[0] if has_layout else self.text


@functools.lru_cache(maxsize=8192)  # The guards of a model share most of their paths.
def shorten(expression: str) -> str:
    """From the way in which a guard reaches a value, to the way in which the user's line does."""
    text = with_short_paths(expression)  # In each step, the user's strings stay as they are.
    text = re.sub(f"{CLASS_ATTRIBUTE}|{STRING}", lambda x: x["string"] or f"{x[1]}.{x[2]}", text)
    return re.sub(f"{GLOBAL}|{STRING}", lambda x: x["string"] or x[1], text)


def fold_of(guard: GuardRecord) -> Fold | None:
    kind, origin = guard.kind, guard.origin
    if kind is GuardKind.TENSOR or (kind is GuardKind.ALIASING and origin is GuardOrigin.INPUT):
        return None
    if origin is GuardOrigin.STATE or guard.expression.endswith(".is_inference() is False"):
        return Fold.STATE
    is_value = kind in (GuardKind.VALUE, GuardKind.CONDITION)
    is_value = is_value and not (guard.in_library and guard.expected == "None")
    is_method = ABOUT_A_CALLEE.search(guard.expression)
    is_itself = guard.path[-1].endswith((".__name__", f".{guard.expected.removeprefix('torch.')}"))
    if is_method or is_itself or origin is GuardOrigin.FUNCTION or guard.expected == "function":
        return Fold.NAMES
    if origin is GuardOrigin.NAMESPACE and not is_value and kind is not GuardKind.LENGTH:
        return Fold.NAMES
    if guard.in_library and (origin is GuardOrigin.NAMESPACE or not is_value):
        return Fold.LIBRARY
    return None


def in_short(guard: GuardRecord, classes: dict[str, str]) -> Shown:
    subject = guard.path[-1]
    if guard.kind is GuardKind.TENSOR:
        text = f"{subject}: {classes.get(subject, 'Tensor')} {guard.expected}"
    elif guard.kind is GuardKind.ALIASING:
        text = f"{subject} is {guard.expected}"
    else:
        text = re.sub(r"^type\((.+?)\) is (int|float) and (?=(repr\()?\1)", "", guard.expression)
    steps = [step for step in guard.path if not HOLDER.search(step)] or guard.path[-1:]
    if steps[0] in ("args", "kwargs") and not steps[:2][-1].startswith(steps[0]):
        steps = steps[1:]  # It goes by the name of the parameter that it was passed to.
    return Shown((guard,), shorten(text), tuple(map(shorten, steps)))


def across_layers(lines: list[Shown]) -> list[Shown]:
    """The same guard on `h[0]`, `h[1]` and so on to `h[11]` becomes one on `h[0..11]`."""
    alike: dict[object, list[tuple[Shown, str, int]]] = defaultdict(list)
    for line in lines:
        if found := next(filter(None, map(LAYER.search, line.guards[0].path)), None):
            layer = shorten(found.string)
            key = (line.location, layer.rpartition("[")[0], line.text.replace(layer, ""))
            alike[key].append((line, layer, int(found[1])))
    merged: dict[Shown, Shown | None] = {}
    for group in alike.values():
        (first, layer, start), end = group[0], group[-1][2]
        if len(group) > 2:
            is_range = [number for _, _, number in group] == [*range(start, end + 1)]
            numbers = f"{start}..{end}" if is_range else ", ".join(str(n) for _, _, n in group)
            layers = f"{layer.rpartition('[')[0]}[{numbers}]"
            parts = tuple(line for line, _, _ in group)
            guards = tuple(guard for line in parts for guard in line.guards)
            path = tuple(step.replace(layer, layers) for step in first.path)
            merged |= dict.fromkeys(parts)
            merged[first] = Shown(guards, first.text.replace(layer, layers), path, parts)
    return [*filter(None, (merged.get(line, line) for line in lines))]


def by_array(lines: list[Shown]) -> list[Shown]:
    """A NumPy array has a guard for each attribute. Like a tensor, it gets one line."""
    subjects: dict[str, dict[str, Shown]] = defaultdict(dict)
    for line in lines:
        if found := ATTRIBUTE.fullmatch(line.guards[0].path[-1]):
            subjects[found[1]][found[2]] = line
    merged: dict[Shown, Shown | None] = {}
    for line in lines:
        guard, parts = line.guards[0], subjects.get(line.guards[0].path[-1], {})
        if guard.expected == "ndarray" and {"dtype", "shape", "strides"} <= parts.keys():
            wanted = {name: part.guards[0].expected for name, part in parts.items()}
            dtype = wanted["dtype"].removeprefix("numpy.dtype('").removesuffix("')")
            layout = f"[{wanted['shape'].strip('(,)')}], strides {wanted['strides']}"
            flags = [f", not {x.removeprefix('flags.')}" for x in wanted if wanted[x] == "False"]
            text = f"{shorten(guard.path[-1])}: ndarray {dtype}{layout}{''.join(flags)}"
            guards = (guard, *(part.guards[0] for part in parts.values()))
            merged |= dict.fromkeys(parts.values()) | {line: Shown(guards, text, line.path)}
    return [*filter(None, (merged.get(line, line) for line in lines))]


def fold(guards: Sequence[GuardRecord]) -> tuple[list[Shown], Counter[Fold]]:
    """The guards to show, in the order of tracing, and how many of each other kind there are."""
    tensors = {guard.path[-1] for guard in guards if guard.kind is GuardKind.TENSOR}
    classes = {guard.path[-1]: guard.expected for guard in guards if guard.kind is GuardKind.TYPE}
    shown, folded = [], Counter[Fold]()
    for guard in guards:
        if guard.kind is GuardKind.TYPE and guard.path[-1] in tensors:
            continue  # The tensor's own line says it.
        if kind := fold_of(guard):
            folded[kind] += 1
        else:
            shown.append(in_short(guard, classes))
    named = (each for each in shown if each.guards[0].origin is GuardOrigin.NAMESPACE)
    constants = {each for each in named if each.guards[0].kind is not GuardKind.TENSOR}
    if len(constants) > MOST_CONSTANTS:  # Then they are a framework's, and the inputs matter more.
        folded[Fold.CONSTANTS] = len(constants)
        shown = [each for each in shown if each not in constants]
    return across_layers(by_array(shown)), folded


def summaries(folded: Counter[Fold]) -> Iterable[str]:
    return (f"{counted(folded[kind], 'guard')} {kind.value}" for kind in Fold if folded[kind])
