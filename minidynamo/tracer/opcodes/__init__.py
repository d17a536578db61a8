"""One handler for each neutral instruction. Each docstring gives its effect on the stack.

A handler is registered under its own name, and returns a value only to leave the frame with it.
"""

from minidynamo.tracer.opcodes import control, expressions, variables  # noqa: F401
