"""What pyproject.toml cannot say: the C extensions, and where `minidynamo.codegen` lives."""

import sys
import sysconfig
from pathlib import Path

# Before setuptools is imported, which may itself fail on an old Python.
if (
    sys.implementation.name != "cpython"
    or not (3, 11) <= sys.version_info[:2] <= (3, 14)
    or sysconfig.get_config_var("Py_GIL_DISABLED")
):
    sys.exit(
        "minidynamo supports CPython 3.11, 3.12, 3.13 and 3.14 with the GIL "
        f"(not the free-threaded builds); this is {sys.implementation.name} {sys.version}"
    )

import numpy
from setuptools import Extension, find_packages, setup

if sys.platform == "win32":
    FLAGS, SPEED, LIBRARIES = ["/std:c11"], [], []
else:  # Without traps the compiler may vectorize a choice. No value changes.
    FLAGS, SPEED = ["-Wall", "-Wextra"], ["-O3", "-g0", "-fno-trapping-math"]
    LIBRARIES = ["m", "pthread"]


def runtime_files(pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path("runtime").glob(pattern))


runtime = Extension(
    "minidynamo._runtime",
    sources=runtime_files("*.c"),
    depends=runtime_files("*.h"),
    extra_compile_args=FLAGS,
)
tile_runner = Extension(
    "minidynamo._tiles",
    sources=runtime_files("tiles/*.c"),
    depends=[*runtime_files("tiles/*.h"), "codegen/native/floats.h"],
    include_dirs=[numpy.get_include()],
    libraries=LIBRARIES,
    extra_compile_args=[*FLAGS, *SPEED],
)
has_tile_runner = Path("codegen/tiles/__init__.py").exists()  # It is a plug-in.

setup(
    package_dir={"minidynamo": "minidynamo", "minidynamo.codegen": "codegen"},
    packages=[
        *find_packages(include=["minidynamo*"]),
        *(f"minidynamo.{name}" for name in find_packages(include=["codegen*"])),
    ],
    package_data={"minidynamo": ["py.typed", "*.pyi"], "minidynamo.codegen.native": ["*.h"]},
    ext_modules=[runtime, tile_runner] if has_tile_runner else [runtime],
)
