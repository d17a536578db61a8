"""The libraries that were built before, on disk (Inductor: `codecache.py`).

An entry is `<folder>/<key>/<digest>.so`. The key covers everything that the machine code depends
on. The digest is that of the file itself, since loading a damaged library can crash the process.
To load a library is to run it, so nothing is loaded that another user could have put there.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import stat
import tempfile
import warnings
from pathlib import Path

from minidynamo.settings import variable


def entry_for(facts: object) -> Path:
    if not (folder := variable("MINIDYNAMO_CACHE_DIR")):
        import platformdirs  # Only the C target needs it.

        folder = platformdirs.user_cache_dir("minidynamo", appauthor=False)
    folder = os.path.realpath(os.path.expanduser(os.path.expandvars(folder)))
    return Path(folder, _digest(repr(facts).encode()))


def load(entry: Path) -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        for path in entry.glob("*.so") if _is_private(entry) else ():
            if _only_we_write(path) and _digest(path.read_bytes()) == path.stem:
                with contextlib.suppress(OSError):
                    return ctypes.CDLL(str(path))
    return None


def store(library: bytes, entry: Path) -> None:
    """Another process sees all of the file or none. Without a writable cache, we do without."""
    with contextlib.suppress(OSError):
        for folder in (*reversed(entry.parents), entry):
            if not folder.exists():
                folder.mkdir(mode=0o700, exist_ok=True)
        if not _is_private(entry):
            return
        handle, part = tempfile.mkstemp(dir=entry, suffix=".part")
        try:
            with open(handle, "wb") as file:
                file.write(library)
            os.replace(part, entry / f"{_digest(library)}.so")
        finally:
            Path(part).unlink(missing_ok=True)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _is_private(entry: Path) -> bool:
    shared = [each for each in (entry, entry.parent) if not _only_we_write(each)]
    shared += [each for each in entry.parent.parents if not _keeps_its_folders(each)]
    if shared:
        _warn_once(shared[-1])
    return not shared


def _only_we_write(path: Path, others: int = stat.S_IWGRP | stat.S_IWOTH) -> bool:
    if os.name != "posix":  # Windows has no such bits. A user's own folders are private there.
        return True
    status = path.lstat()
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & others


def _keeps_its_folders(ancestor: Path) -> bool:
    """Whether nobody else can swap a folder in it for theirs.

    The sticky bit of `/tmp` forbids that. Many systems give each user a group of their own, and
    let it write to all that they make.
    """
    status = ancestor.stat()
    if status.st_mode & stat.S_ISVTX:
        return _only_we_write(ancestor, others=0)
    if os.name == "posix" and status.st_gid == os.geteuid():
        return _only_we_write(ancestor, others=stat.S_IWOTH)
    return _only_we_write(ancestor)


@functools.cache
def _warn_once(folder: Path) -> None:
    warnings.warn(
        f"C kernels are not cached, because other users can write to {folder}. Use `chmod go-w`, "
        "or point MINIDYNAMO_CACHE_DIR at a folder of your own.",
        RuntimeWarning,
        stacklevel=1,
    )
