"""`extend` reaches every table, whenever the plug-ins that fill them are loaded."""

import re
import subprocess
import sys
from pathlib import Path

from minidynamo import extend


def run(program):
    subprocess.run([sys.executable, "-c", f"if True:{program}"], check=True)


def test_temporarily_restores_every_table():
    before = {name: dict(table) for name, table in extend.tables().items()}
    with extend.temporarily():
        for table in extend.tables().values():
            table.update(dict.fromkeys([*table, "added"]))
    assert extend.tables() == before


def test_the_manual_names_every_table():
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
    rows = page.partition("| Defined under |")[2].partition("\n\n")[0]
    assert set(re.findall(r'"([^"]+)"', rows)) == set(extend.tables())


def test_no_plug_in_is_left_to_register_inside_temporarily():
    run("""
        import importlib, pkgutil, minidynamo
        from minidynamo import extend, plugins
        with extend.temporarily():
            before = {name: dict(table) for name, table in extend.tables().items()}
            for folder in filter(plugins.is_present, plugins.PLUGINS):
                package = importlib.import_module(f"minidynamo.{folder}")
                for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                    if "triton_functions" not in module.name:  # It needs Triton.
                        importlib.import_module(module.name)
            late = [name for name, table in plugins.TABLES.items() if table != before.get(name)]
        assert not late, late
        assert extend.tables() == before
    """)


def test_guard_can_be_named_first_in_traced_code():
    run("""
        import sys, torch, minidynamo
        function = lambda x: x * minidynamo.guard(len, x)
        compiled = minidynamo.compile(function, backend="numpy", fullgraph=True)
        assert "minidynamo.research" not in sys.modules
        assert [compiled(torch.ones(2)).tolist() for _ in range(2)] == [[2, 2]] * 2
        assert (minidynamo.stats().graphs, minidynamo.stats().recompiles) == (1, 0)
    """)
