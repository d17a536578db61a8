"""The plug-in is loaded by the first thing of NumPy's that the tracer meets, whichever that is."""

import subprocess
import sys

import numpy as np
import pytest

from minidynamo import plugins
from minidynamo.arrays import models
from minidynamo.arrays.functions import LISTED
from minidynamo.tracer import kinds


class Subclass(np.ndarray):
    pass


VALUES = [np.ones(2), np.ones(2).view(Subclass), np.float32(1), np.True_, np.dtype("f4")]
VALUES += [np.finfo("f4"), np.iinfo("i4"), np.errstate, np.errstate(), np.ndarray.__len__]
VALUES += [np.dtype, np.finfo, np.promote_types, np.issubdtype, np.broadcast_shapes]


def test_all_that_it_knows_would_load_it(monkeypatch):
    (provided,) = plugins.PLUGINS["arrays"].values()
    assert np.ndarray in models.KINDS
    for real in (*VALUES, *(listed.function for listed in LISTED.values())):
        needs = set()
        monkeypatch.setattr(plugins, "load", needs.add)
        kinds.kind_of(real)
        assert needs.intersection(provided), real


@pytest.mark.slow
def test_a_program_of_tensors_does_not_load_it():
    program = """
import sys, torch, minidynamo
minidynamo.compile(lambda x: (x * x + 1).relu().sum(), backend="numpy")(torch.ones(9))
assert "minidynamo.arrays" not in sys.modules
assert minidynamo.compile(lambda x: x.numpy() * 2, fullgraph=True)(torch.ones(1)) == [2]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
