"""From the tracer's graph of torch calls to functional graphs of ATen ops (PyTorch: AOTAutograd).

Start with `pipeline.py`, which names the other files in the order in which they run.
"""

from minidynamo.lowering.pipeline import Compiler, lower

__all__ = ["Compiler", "lower"]
