"""Which interpreters are supported, and which one this is."""

import importlib.util
import sys
import sysconfig

VERSION = sys.version_info[:2]


def require_runtime() -> None:
    """Refuse, before anything worse can happen, an interpreter that the C runtime does not fit."""
    if (
        sys.implementation.name != "cpython"
        or not (3, 11) <= sys.version_info[:2] <= (3, 14)
        or sysconfig.get_config_var("Py_GIL_DISABLED")
    ):
        raise ImportError(
            "minidynamo supports CPython 3.11, 3.12, 3.13 and 3.14 with the GIL "
            f"(not the free-threaded builds); this is {sys.implementation.name} {sys.version}"
        )
    if importlib.util.find_spec("minidynamo._runtime") is None:
        raise ImportError(
            "minidynamo's C runtime has not been built for this Python. In the checkout, run "
            "`pip install -e .`, or `python start.py setup` and then use the Python in .venv."
        )
