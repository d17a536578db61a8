"""Exercises for chapter 2. Check them with `python tutorials/check.py 2`."""

from minidynamo._runtime import Hooked
from minidynamo.guards.program import GuardProgram
from minidynamo.guards.sources import Argument


def frames_of(function, *args):
    """Call the function under the real hook, and list the names of the frames that it hears of."""
    raise NotImplementedError


def replacing(function, old, new):
    """A callable that runs `function`, but in which each call of `old` runs `new` instead.

    Change none of the three. `old` and `new` have the same positional parameters, in any number.
    An entry may have no guards at all.
    """
    raise NotImplementedError
