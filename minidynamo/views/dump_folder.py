"""The folder that `dump` writes to. It replaces its own files, and never one of the user's."""

import contextlib
import itertools
import os
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from minidynamo.cache import fallbacks
from minidynamo.errors import FallbackWarning

MAX_NAME_BYTES = 200  # File systems allow 255.


def signed(text: bytes, suffix: str) -> bytes:
    """Add a last line by which a later dump knows that nobody has edited the file."""
    mark = "#" if suffix == ".py" else "//"
    return text + f"\n{mark} Written by minidynamo.dump ({zlib.crc32(text):08x}).\n".encode()


def may_replace(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return not os.path.lexists(path)
    found = path.read_bytes()
    return found == signed(found[:-1].rpartition(b"\n")[0], path.suffix)


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"dump() takes the path of a folder, not {type(path).__name__}")
        if not os.fspath(path):
            raise ValueError("dump() takes the path of a folder, not an empty string")
        self.path = Path(os.path.abspath(path))  # The program may change its directory.
        self.taken: set[str] = set()
        self.has_warned = False
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except FileExistsError:
            raise NotADirectoryError(f"dump() needs a folder, but {self.path} is a file") from None
        except OSError as error:
            raise type(error)(f"dump() cannot write to {self.path}: {error.strerror}") from None

    def reserve(self, filename: str) -> str | None:
        """The path for a new file. Like `write`, it only warns: a call must not fail for this."""
        stem, suffix = os.path.splitext(filename)
        with self.warning_on_failure(filename):
            stem = stem.encode()[-MAX_NAME_BYTES:].decode(errors="ignore")
            for number in itertools.count(1):
                name = f"{stem}_{number}{suffix}" if number > 1 else stem + suffix
                if name.casefold() not in self.taken and may_replace(self.path / name):
                    self.taken.add(name.casefold())  # Some file systems ignore case.
                    return str(self.path / name)
        return None

    def write(self, path: str, text: str) -> None:
        file, data = Path(path), text.encode(errors="backslashreplace")
        with self.warning_on_failure(file.name):
            file.write_bytes(signed(data, file.suffix))

    @contextlib.contextmanager
    def warning_on_failure(self, filename: str) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            if not self.has_warned:
                self.has_warned = True
                fallbacks.warn(f"dump() cannot write {filename}: {error}", FallbackWarning)
