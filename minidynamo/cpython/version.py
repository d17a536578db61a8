"""Which interpreters are supported, and which one this is."""

import sys
import sysconfig

VERSION = sys.version_info[:2]


def require_supported() -> None:
    if (
        sys.implementation.name != "cpython"
        or not (3, 11) <= sys.version_info[:2] <= (3, 14)
        or sysconfig.get_config_var("Py_GIL_DISABLED")
    ):
        raise ImportError(
            "minidynamo supports CPython 3.11, 3.12, 3.13 and 3.14 with the GIL "
            f"(not the free-threaded builds); this is {sys.implementation.name} {sys.version}"
        )
