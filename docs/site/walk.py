"""Write docs/walk.md: the text of walk.md.in, with real values from a run. `make walk` runs this.

In that text, a line `@ function argument ...` stands for the function's source, those of its
arguments in its first call, and its result. `@generated` is the same for generated code.
"""

import inspect
import linecache
import pkgutil
import re
import sys
import textwrap
import types
from dataclasses import dataclass, field
from pathlib import Path

import torch

import minidynamo
from minidynamo.cache.code_cache import CacheEntry
from minidynamo.codegen import loops, values
from minidynamo.cpython.instructions import Program
from minidynamo.guards.program import GuardProgram
from minidynamo.guards.sources import Source
from minidynamo.tensors import Effects, FakeTensor
from minidynamo.tracer import values as variables

CHECKOUT = Path(__file__).parents[2]
PAGE = CHECKOUT / "docs" / "walk.md"
sys.path.append(str(CHECKOUT / "tutorials"))

from course import source_of  # noqa: E402

PROGRAM = """\
import torch

import minidynamo


def f(x, y):
    return (x * y + 1).relu().sum()


compiled = minidynamo.compile(f, backend="numpy")
compiled(torch.arange(1000.0), torch.full((1000,), -0.25))
"""


def show(value) -> str:
    """A value as text that is the same in every run."""
    match value:
        case FakeTensor() | str():
            return str(value).rstrip()
        case torch.Tensor():
            start = ", ".join(f"{each:g}" for each in value.flatten()[:3].tolist())
            return f"tensor([{start}, ...])" if value.dim() else f"tensor({start})"
        case torch.fx.GraphModule():
            return re.sub(r";  .* = None", "", value.code.strip())
        case Program():
            pairs = ((each.name, show(each.argument)) for each in value.instructions)
            return "\n".join(f"{name} {text}".removesuffix(" 0") for name, text in pairs)
        case variables.Tensor():
            return f"Tensor({value.source.name if value.source else value.node}: {value.fake})"
        case Source():
            return f"{type(value).__name__}({value.name})"
        case Effects():
            return "no effects" if value == Effects() else repr(value)
        case values.Value():
            return f"the lazy value {formula(value)}, of shape {list(value.shape)}"
        case loops.Buffer():
            return f"Buffer({value.name})"
        case loops.Kernel() | [loops.Kernel()]:
            return str(value[0] if isinstance(value, list) else value)
        case GuardProgram():
            return "\n".join(guard.check.expression for guard in value.guards.values())
        case CacheEntry():
            return f"a CacheEntry with {len(value.guards.guards)} guards"
        case list() | tuple():
            text = ", ".join(map(show, value))
            return f"[{text}]" if isinstance(value, list) else f"({text}{',' * (len(value) == 1)})"
        case types.CodeType():
            return f"the code of {value.co_name}"
    return f"the function {value.__name__}" if callable(value) else repr(value)


def formula(value: values.Value) -> str:
    operands = ", ".join(map(formula, value.inputs))
    if isinstance(value, values.Pointwise | values.Reduction):
        return f"{value.op}({operands})"
    return operands or str(getattr(value, "value", "input"))


@dataclass(eq=False)
class Stop:
    name: str
    arguments: list[str]
    code: types.CodeType | None
    """None for generated code, until it has run."""
    frame: types.FrameType | None = None
    rows: list[tuple[str, str]] = field(default_factory=list)

    def is_at(self, code: types.CodeType) -> bool:
        is_generated = code.co_filename.startswith("<minidynamo") and code.co_name == self.name
        return code is self.code or (self.code is None and is_generated)

    def text(self) -> str:
        if self.code.co_filename.startswith("<minidynamo"):
            heading, source = "**Generated:**", textwrap.dedent(inspect.getsource(self.code))
        else:
            file, source = source_of(self.name)
            heading = f"**`{self.code.co_qualname}`**, in `{file}`:"
        lines = [
            f"{label}:\n{textwrap.indent(text, '    ')}" if "\n" in text else f"{label}: {text}"
            for label, text in self.rows
        ]
        return "\n".join(
            [heading, "", "```py", source.rstrip(), "```", "", "```text", *lines, "```"]
        )


def run(stops: list[Stop]) -> None:
    reached = []

    def profile(frame, event, result):
        for stop in stops:
            if event == "call" and stop not in reached and stop.is_at(frame.f_code):
                reached.append(stop)
                stop.code, stop.frame = frame.f_code, frame
                stop.rows = [(f"given {x}", show(frame.f_locals[x])) for x in stop.arguments]
            elif event == "return" and frame is stop.frame:
                stop.rows.append(("gave back", show(result)))

    linecache.cache["example.py"] = len(PROGRAM), None, PROGRAM.splitlines(True), "example.py"
    minidynamo.reset()
    sys.setprofile(profile)
    try:
        exec(compile(PROGRAM, "example.py", "exec"), {})
    finally:
        sys.setprofile(None)
    if reached != stops:
        raise ValueError(f"the run goes another way than the text: {[x.name for x in reached]}")


def page() -> str:
    parts: list[str | Stop] = []
    for line in Path(__file__).with_name("walk.md.in").read_text("utf-8").splitlines():
        match line.split():
            case ["@program"]:
                parts.append(f"```python\n{PROGRAM}```")
            case ["@c", name]:
                file, source = source_of(name)
                parts.append(f"**`{name.partition(':')[2]}`**, in `{file}`:\n\n```c\n{source}\n```")
            case ["@generated", name, *arguments]:
                parts.append(Stop(name, arguments, None))
            case ["@", name, *arguments]:
                code = inspect.unwrap(pkgutil.resolve_name(name)).__code__
                parts.append(Stop(name, arguments, code))
            case _:
                parts.append(line)
    run([part for part in parts if isinstance(part, Stop)])
    return "".join(f"{part.text() if isinstance(part, Stop) else part}\n" for part in parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
