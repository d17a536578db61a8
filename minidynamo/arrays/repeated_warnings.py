"""A graph that fails runs twice more, as a rehearsal and uncompiled. Its warnings are shown once.

The filters are left alone, so that a warning that is an error is one each time.
"""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class Repeats:
    """Stands in for `warnings.showwarning`, until it has dropped as many as it was told of."""

    def __init__(self, category: type) -> None:
        self.category = category
        self.show, self.thread = warnings.showwarning, threading.get_ident()
        self.expected: list[tuple[str, str, int]] = []
        self.is_learning = True

    def __call__(self, message: Any, category: Any, filename: str, line: int, *rest: Any) -> None:
        key = str(message), filename, line
        is_ours = threading.get_ident() == self.thread and issubclass(category, self.category)
        if is_ours and self.is_learning:
            self.expected.append(key)
        elif is_ours and key in self.expected:
            self.expected.remove(key)
            self.leave_if_done()
        else:
            self.show(message, category, filename, line, *rest)

    def leave_if_done(self) -> None:
        if not self.expected and warnings.showwarning is self:
            warnings.showwarning = self.show


@contextlib.contextmanager
def already_shown(category: type = RuntimeWarning) -> Iterator[list[Any]]:
    """The block repeats what the failed graph warned of. Drop that now, and the next time too."""
    repeats = Repeats(category)
    try:
        warnings.showwarning = repeats  # type: ignore[assignment]
        yield repeats.expected
    except BaseException:
        repeats.expected.clear()  # There is no next time.
        raise
    finally:
        repeats.is_learning = False
        repeats.leave_if_done()
