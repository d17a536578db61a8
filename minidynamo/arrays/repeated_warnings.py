"""A graph that fails runs twice more, as a rehearsal and uncompiled. Its warnings are shown once.

The filters are left alone, so that a warning that is an error is one each time.
"""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def already_shown(category: type = RuntimeWarning) -> Iterator[list[Any]]:
    """The block repeats what the failed graph warned of. Drop that now, and the next time too."""
    show, thread, is_learning = warnings.showwarning, threading.get_ident(), True
    expected: list[tuple[str, str, int]] = []

    def stand_in(message: Any, kind: Any, filename: str, line: int, *rest: Any) -> None:
        key = str(message), filename, line
        is_ours = threading.get_ident() == thread and issubclass(kind, category)
        if is_ours and is_learning:
            expected.append(key)
        elif is_ours and key in expected:
            expected.remove(key)
            leave_if_done()
        else:
            show(message, kind, filename, line, *rest)

    def leave_if_done() -> None:
        if not expected and warnings.showwarning is stand_in:
            warnings.showwarning = show

    try:
        warnings.showwarning = stand_in  # type: ignore[assignment]
        yield expected
    except BaseException:
        expected.clear()  # There is no next time.
        raise
    finally:
        is_learning = False
        leave_if_done()
