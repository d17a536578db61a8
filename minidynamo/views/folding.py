"""Tell the few guards that a reader cares about from the many that only keep things safe.

One `nn.Linear` needs about seventy. Most say that `Module.__call__` and the functions behind it
are still the same and that nobody has added a hook. These are folded into a count.
"""

import enum
import functools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from minidynamo.events.tracing import GuardRecord
from minidynamo.views.entries import counted


class Fold(enum.Enum):
    NAMES = "on which function or class each name means"
    LIBRARY = "inside libraries, such as on module hooks"
    STATE = "on global state, such as grad mode"


# The forms that `guards/checks.py` and `guards/sources.py` print.
TENSOR = re.compile(
    r"(?P<layout>.*) and .*\.dtype == torch\.(?P<dtype>\w+) and "
    r".*\.device == torch\.device\('(?P<device>.*)'\) and (?P<frozen>not )?.*\.requires_grad"
)
STATIC = re.compile(r".*\.shape == \((?P<sizes>.*?),?\) and .*\.stride\(\) == (?P<strides>.*)")
DISTINCT = re.compile(r"len\(\{id\(each\) for each in \(.*\)\}\) == (?P<count>\d+)")
VALUE = re.compile(r" (==|!=|[<>]=?) | is (True|False)$")
METHOD = re.compile(r" in vars\(|\.__(code|defaults|kwdefaults)__| is (function|MISSING)$")
NAMESPACE = re.compile(r"^G$|^lookup\(|\.__(globals|builtins)__$")
HOLDER = re.compile(
    r"^(this_function|G)$|^cell_of_|\)$| [-+*/%<>=!]+ "
    r"|\.(__closure__(\[\d+\])?|__globals__|_modules|_parameters|_buffers)$"
)

# From the way in which a guard reaches a value, to the way in which the user's line does.
SHORTHANDS = {
    r"\._modules\['(\d+)'\]": r"[\1]",
    r"\._(?:modules|parameters|buffers)\['(\w+)'\]": r".\1",
    r"\blookup\((\w+), '(\w+)'\)": r"\1.\2",
    r"\b(?:G|\w[\w.\[\]']*\.__globals__)\['(\w+)'\]": r"\1",
}
STRING = r"""(?P<string>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""


@dataclass(frozen=True)
class Shown:
    """A guard that is worth a line, in short."""

    guard: GuardRecord
    text: str


def shorten(expression: str) -> str:
    """`self._modules['mlp']._parameters['bias']` is what a user knows as `self.mlp.bias`."""

    def replace(template: str, found: re.Match[str]) -> str:
        return found["string"] or found.expand(template)  # The user's strings stay as they are.

    for pattern, template in SHORTHANDS.items():
        expression = re.sub(f"{pattern}|{STRING}", functools.partial(replace, template), expression)
    return expression


def visible_path(guard: GuardRecord) -> tuple[str, ...]:
    """The objects on the way to the guarded one, without the dicts and cells that hold them."""
    steps = [step for step in guard.path if not HOLDER.search(step)] or guard.path[-1:]
    return tuple(map(shorten, steps))


def fold_of(guard: GuardRecord) -> Fold | None:
    root, expression = guard.path[0], guard.expression
    if TENSOR.fullmatch(expression) or DISTINCT.fullmatch(expression):
        return None
    if not root.isidentifier() and not root.startswith("lookup("):
        return Fold.STATE  # It starts from a call, and not from anything that the frame was given.
    is_global = any(map(NAMESPACE.search, guard.path))
    is_value = VALUE.search(expression) or (
        expression.endswith(" is None") and not guard.in_library
    )
    if METHOD.search(expression) or (is_global and not is_value):
        return Fold.NAMES
    if guard.in_library and (is_global or not is_value or expression.startswith("len(")):
        return Fold.LIBRARY
    return None


def in_short(guard: GuardRecord, classes: dict[str, str]) -> str:
    subject = guard.path[-1]
    if distinct := DISTINCT.fullmatch(guard.expression):
        return f"{subject} and {int(distinct['count']) - 1} others are distinct objects"
    if not (tensor := TENSOR.fullmatch(guard.expression)):
        return re.sub(rf"^type\({re.escape(subject)}\) is \w+ and ", "", guard.expression)
    if static := STATIC.fullmatch(tensor["layout"]):
        layout = f"[{static['sizes']}], strides {static['strides']}"
    else:
        layout = ", " + tensor["layout"].replace(f"{subject}.", "").replace(" and", ",")
    rest = tensor["device"] + ("" if tensor["frozen"] else ", requires grad")
    return f"{subject}: {classes.get(subject, 'Tensor')} {tensor['dtype']}{layout}, {rest}"


def fold(guards: Sequence[GuardRecord]) -> tuple[list[Shown], Counter[Fold]]:
    """The guards to show, in the order of tracing, and how many of each other kind there are."""
    tensors = {guard.path[-1] for guard in guards if TENSOR.fullmatch(guard.expression)}
    classes = {}
    for guard in guards:
        before, _, cls = guard.expression.partition(f"type({guard.path[-1]}) is ")
        if not before and cls.isidentifier():
            classes[guard.path[-1]] = cls
    shown, folded = [], Counter[Fold]()
    for guard in guards:
        subject = guard.path[-1]
        if subject in tensors and guard.expression == f"type({subject}) is {classes.get(subject)}":
            continue  # The tensor's own line says it.
        if kind := fold_of(guard):
            folded[kind] += 1
        else:
            shown.append(Shown(guard, shorten(in_short(guard, classes))))
    return shown, folded


def summaries(folded: Counter[Fold]) -> Iterable[str]:
    return (f"{counted(folded[kind], 'guard')} {kind.value}" for kind in Fold if folded[kind])
