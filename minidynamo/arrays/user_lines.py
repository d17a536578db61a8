"""Make NumPy's warnings come from the user's own lines.

A warning belongs to the frame that called NumPy: its file and line are shown, filters match the
`__name__` among its globals, and their `__warningregistry__` says what was shown before. So a
graph's code is compiled again with those of the user, which costs a call nothing.
"""

import ast
import itertools
import types
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from minidynamo.cpython import generated


@dataclass(frozen=True)
class Caller:
    """Where a NumPy call was made, less the line. It is `meta["caller"][0]` of a node."""

    filename: str
    module: str
    registry: dict[Any, Any] = field(compare=False, repr=False)

    @staticmethod
    def of(filename: str, namespace: dict[str, Any]) -> "Caller":
        registry = namespace.setdefault("__warningregistry__", {})
        return Caller(filename, namespace.get("__name__", "<string>"), registry)

    def define(self, definition: ast.stmt, names: dict[str, Any]) -> Any:
        """Run the `def` of a function called `forward`, and return that."""
        own = {"__name__": self.module, "__warningregistry__": self.registry, "__generated__": True}
        namespace = names | own
        exec(compile(ast.Module([definition], []), self.filename, "exec"), namespace)
        return namespace.pop("forward")


def forward_of(module: fx.GraphModule) -> Callable[..., Any]:
    """`module.forward`, but for where its warnings come from."""
    nodes = [node for node in module.graph.nodes if node.op != "placeholder"]
    callers = Counter(node.meta["caller"][0] for node in nodes if "caller" in node.meta)
    if not callers or generated.is_dumping():  # A debugger stops in the graph's own file.
        return module.forward
    ((main, _),) = callers.most_common(1)
    code = module.graph.python_code("self")
    definition: Any = ast.parse(code.src).body[-1]
    # FX prints one line for each node, with the node's own statement first.
    lines = [[*line] for _, line in itertools.groupby(definition.body, lambda each: each.lineno)]
    names, number = dict(code.globals), 1
    _make_indices_once(definition, names)
    for node, line in zip(nodes, lines[-len(nodes) :], strict=True):
        caller, number = node.meta.get("caller", (main, number))
        if caller != main:
            line[0] = _called_elsewhere(line[0], caller, number, names)
        for statement in line:
            _move(statement, number)
    definition.body = [statement for line in lines for statement in line]
    return types.MethodType(main.define(definition, names), module)


def _make_indices_once(definition: ast.stmt, names: dict[str, Any]) -> None:
    """FX prints `1:-1` as a call of `slice`, which would be slower than the user's own line."""
    known: dict[str, str] = {}
    for part in ast.walk(definition):
        if isinstance(part, ast.Subscript):
            used = {each.id for each in ast.walk(part.slice) if isinstance(each, ast.Name)}
            if used - {"Ellipsis"} == {"slice"}:
                text = ast.unparse(part.slice)
                name = known.setdefault(text, f"_index_{len(names)}")
                names[name] = eval(text, {})
                part.slice = ast.Name(name, ast.Load())


def _called_elsewhere(
    statement: ast.stmt, caller: Caller, line: int, names: dict[str, Any]
) -> ast.stmt:
    """A frame has one file. So a statement from another becomes a function of its own."""
    found = [each for each in ast.walk(statement) if isinstance(each, ast.Name)]
    stored = ", ".join(each.id for each in found if isinstance(each.ctx, ast.Store))
    is_update = isinstance(statement, ast.AugAssign)
    given = ", ".join({each.id for each in found if is_update or isinstance(each.ctx, ast.Load)})
    definition = ast.parse(f"def forward({given}): {ast.unparse(statement)}; return [{stored}]")
    name = f"_elsewhere_{len(names)}"
    names[name] = caller.define(_move(definition.body[0], line), {})
    return ast.parse(f"[{stored}] = {name}({given})").body[0]


def _move(statement: ast.stmt, line: int) -> ast.stmt:
    for part in ast.walk(statement):
        vars(part).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)
    return statement
