"""From the tracer's graph of torch calls to functional graphs of ATen ops (PyTorch: AOTAutograd).

    pipeline.py   `lower`: record, clean, compile
    recording.py  runs the graph on fake tensors
    recorder.py   writes down the ATen ops beneath it, as a graph (graphs.py)
    cleanup.py    removes dead and repeated nodes

That is all for a graph that only computes new tensors. For views and writes, read on:

    aliases.py    expresses them without mutation
    excerpts.py   cuts the graph around the writes that have to stay in place
    wrapper.py    writes the function that rebuilds what the caller can observe, with run_time.py
"""

from minidynamo.lowering.pipeline import Compiler, lower
