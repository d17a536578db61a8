"""All the tables at once: `extend.tables` and `extend.temporarily`."""

import contextlib
import importlib
from collections.abc import Iterator

from minidynamo import plugins
from minidynamo.api import reset


def tables() -> dict[str, plugins.Table]:
    """Every table, by its name, with the entries of all plug-ins."""
    for folder in filter(plugins.is_present, plugins.PLUGINS):
        for module in plugins.PLUGINS[folder]:
            importlib.import_module(f"minidynamo.{folder}.{module}")
    return dict(plugins.TABLES)


@contextlib.contextmanager
def temporarily() -> Iterator[None]:
    """Undo the changes to tables that are made inside the block, and forget all compiled code."""
    # A plug-in registers only once, so none may be left to load inside the block.
    saved = [(each, dict(each)) for each in tables().values()]
    reset()
    try:
        yield
    finally:
        for table, entries in saved:
            for key in table.keys() - entries.keys():
                del table[key]
            table.update(entries)
        reset()


plugins.NAMES.update(tables=tables, temporarily=temporarily)
