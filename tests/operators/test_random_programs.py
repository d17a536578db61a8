"""Random programs of dtypes, strides, views, writes and reductions, compared with eager."""

from collections import Counter

import pytest
from harness import of_kind
from hypothesis import given
from hypothesis import strategies as st
from operators.observation import assert_agree, observe
from operators.programs import DEVICE, programs, seeded

import minidynamo
from minidynamo import events
from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.support import tile_programs
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.lowering import GraphLowered, GraphNotLowered
from minidynamo.events.tracing import Fallback, GraphBreak

SCALES = ("small", "many tiles", "split reductions")


def as_if_large(patch, scale):
    """Make tiny tensors take the paths of large ones."""
    if scale != "small":
        for name, value in {"TILE_BYTES": 0, "LEAST_TILE": 10, "GRAIN": 1}.items():
            patch.setattr(tile_programs, name, value)
    if scale == "split reductions":
        patch.setattr(Kernel, "is_split", property(lambda kernel: bool(kernel.reduced)))


def compare(program, backend, dynamic=False, scale="small"):
    """With symbolic sizes, a second call has other sizes. Returns the kinds of event."""
    minidynamo.reset()
    function = program.function()
    compiled = minidynamo.compile(function, backend=backend, dynamic=dynamic)
    with events.recording() as record, pytest.MonkeyPatch.context() as patch:
        as_if_large(patch, scale)
        for growth in (0, 2) if dynamic else (0,):
            got = observe(compiled, program.arguments(growth))
            assert_agree(got, observe(function, program.arguments(growth)), least_tolerance=1e-3)
    assert not of_kind(record, Fallback)
    return {type(event) for event in record}


ON_THE_CPU = [("numpy", 50), ("auto", 15), pytest.param("c", 15, marks=pytest.mark.slow)]


@pytest.mark.parametrize("backend, count", ON_THE_CPU if DEVICE == "cpu" else [("auto", 50)])
def test_random_programs(backend, count):
    seen = Counter()

    @seeded(count)
    @given(programs(), st.sampled_from([False, False, True]), st.sampled_from(SCALES))
    def run(program, dynamic, scale):
        kinds = compare(program, backend, dynamic, scale)
        seen.update(["programs", *(kind.__name__ for kind in kinds)])
        seen["whole"] += not kinds & {GraphBreak, GraphNotLowered}

    run()
    print(backend, dict(seen))
    assert seen["whole"] >= 0.7 * seen["programs"]
    compiled = GraphLowered if backend == "auto" else KernelGenerated  # Tiny loops do not pay.
    assert seen[compiled.__name__] >= 0.5 * seen["programs"]
