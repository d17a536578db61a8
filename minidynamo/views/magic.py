"""The cell magic `%%minidynamo`, which runs a notebook's cell and explains what it compiled."""

import ast
from typing import Any

from minidynamo.plugins import NAMES
from minidynamo.views.diagrams import DIAGRAMS
from minidynamo.views.explanation import STAGES, Views, choose, watch


def run_cell(shell: Any, cell: str) -> Any:
    """Give the value of the last line. `shell.run_cell` would keep an error from the notebook."""
    source = shell.transform_cell(cell)
    filename = shell.compile.cache(source)  # So that views and tracebacks can quote its lines.
    body = ast.parse(source, filename).body
    value = body.pop().value if body and isinstance(body[-1], ast.Expr) else None
    exec(compile(ast.Module(body, []), filename, "exec"), shell.user_ns)
    return value and eval(compile(ast.Expression(value), filename, "eval"), shell.user_ns)


def load_ipython_extension(shell: Any) -> None:
    def minidynamo(line: str, cell: str) -> Any:
        """`%%minidynamo [stage ...]`: a stage is drawn if it has a diagram, or else printed."""
        for stage in line.split():
            choose({**DIAGRAMS, **STAGES}, stage)
        with watch() as calls:
            result = run_cell(shell, cell)
        print(Views(calls.events) if calls else "This cell called no compiled function.")
        for stage in line.split() if calls else ():
            if stage in DIAGRAMS:
                shell.display_pub.publish(*shell.display_formatter.format(calls.diagram(stage)))
            else:
                print(f"\n{calls.text(stage)}")
        return result

    shell.register_magic_function(minidynamo, "cell")


NAMES.update(load_ipython_extension=load_ipython_extension)
