"""Solutions for chapter 2. Try the exercises first."""

from minidynamo._runtime import Hooked
from minidynamo.guards.program import GuardProgram
from minidynamo.guards.sources import Argument


def frames_of(function, *args):
    names = []

    def callback(hooked, cache, called, arguments):
        names.append(called.__name__)  # With no entry, the next call is a miss again.

    Hooked(function, callback, object(), function.__code__)(*args)
    return names


def replacing(function, old, new):
    key = object()  # A key of its own, or two replacements of one function would share an entry.

    def callback(hooked, cache, called, arguments):
        if called is not old:
            return None
        outputs = [Argument(index, f"argument_{index}") for index in range(len(arguments))]
        entry = GuardProgram([], outputs).entry(key, new)
        cache.entries.append(entry)
        return entry

    return Hooked(function, callback, key, function.__code__)
