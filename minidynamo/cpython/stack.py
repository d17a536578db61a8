"""Room on CPython's stack of frames.

That stack grows in chunks of 16 KB, each mapped when a call needs it and unmapped when that call
returns. The tracer recurses deeply and makes many short calls, so it would cross the edge of a
chunk thousands of times, at the cost of a page fault each.
"""

from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def call_with_room(function: Callable[[], Result]) -> Result:
    return function()


# A chunk's size is a power of two. This frame needs just over half of one, and leaves the rest.
call_with_room.__code__ = call_with_room.__code__.replace(co_stacksize=1 << 15)
