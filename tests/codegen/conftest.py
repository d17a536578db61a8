"""Run a function through the code generator and in eager, and compare everything observable."""

import importlib.util
from dataclasses import dataclass

import comparer
import pytest
import torch
from torch import fx

from minidynamo import events
from minidynamo.codegen import compile_graph
from minidynamo.codegen.support.tiles import TILE_RUNNERS, Tiled
from minidynamo.events.kernels import KernelGenerated, WrapperGenerated
from minidynamo.lowering import lower
from minidynamo.tensors import FakeMode
from minidynamo.tensors.operators import tensors_in

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 2e-5, torch.float64: 1e-11}

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@dataclass
class Compiled:
    function: object
    kernels: list
    wrappers: list

    def __call__(self, *args):
        return self.function(*args)

    @property
    def source(self):
        return "\n".join(wrapper.source for wrapper in self.wrappers)

    @property
    def unfused(self):
        return [refusal.op for wrapper in self.wrappers for refusal in wrapper.unfused]


@dataclass
class Checker:
    target: str
    device: str = "cpu"

    def compile(self, function, *args):
        """Without the tracer: the graph is one call, which lowering runs on fake tensors."""
        graph = fx.Graph()
        inputs = tuple(graph.placeholder(f"arg{place}") for place in range(len(args)))
        graph.output(graph.call_function(lambda *inputs: function(*inputs), inputs))
        next(node for node in graph.nodes if node.op == "call_function").target.__name__ = "body"
        module = fx.GraphModule(torch.nn.Module(), graph)
        mode = module.meta["fake_mode"] = FakeMode()
        for node, arg in zip(inputs, args, strict=True):
            node.meta["example_value"] = mode.from_real(arg) if torch.is_tensor(arg) else arg
        with events.recording() as record:
            compiled = lower(module, args, lambda aten: compile_graph(aten, self.target))
        return Compiled(
            compiled,
            [event for event in record if isinstance(event, KernelGenerated)],
            [event for event in record if isinstance(event, WrapperGenerated)],
        )

    def __call__(self, function, *args, kernels=None, unfused=(), exact=False, slack=1):
        """`kernels` is how many there must be, and `unfused` the ops that ATen must be left."""
        ours, theirs = self.copies(args), self.copies(args)
        compiled = self.compile(function, *ours)
        state = torch.get_rng_state()
        expected = function(*theirs)
        torch.set_rng_state(state)
        self.assert_same([compiled(*ours), ours], [expected, theirs], exact, slack)
        count = len(compiled.kernels)
        assert count > 0 if kernels is None else count == kernels, compiled.source
        if unfused is not None:
            left = {op.split(".")[1] for op in compiled.unfused}
            assert left - {"copy_", "empty_strided"} == set(unfused), compiled.wrappers[0].unfused
        return compiled

    def copies(self, args):
        def copy(arg):
            if not isinstance(arg, torch.Tensor):
                return arg
            storage = arg.untyped_storage().clone().to(device=self.device)
            blank = torch.empty(0, dtype=arg.dtype, device=self.device)
            return blank.set_(storage, arg.storage_offset(), arg.shape, arg.stride())

        return [copy(arg) for arg in args]

    @staticmethod
    def assert_same(actual, expected, exact=False, slack=1):
        tolerances = {dtype: (slack * each,) * 2 for dtype, each in TOLERANCES.items()}
        got, want = list(tensors_in(actual)), list(tensors_in(expected))
        comparer.assert_same(got, want, tolerances=comparer.EXACT if exact else tolerances)


@pytest.fixture(
    params=[
        "numpy",
        pytest.param("python", marks=[pytest.mark.slow, pytest.mark.needs("codegen.tiles")]),
        "c",
        pytest.param("triton", marks=[needs_triton, pytest.mark.slow]),
        pytest.param("cuda", marks=[needs_triton, needs_gpu, pytest.mark.needs("codegen.triton")]),
    ]
)
def check(request, monkeypatch):
    """The kernel suite: each test that takes this fixture runs on every target."""
    target, device = ("triton", "cuda") if request.param == "cuda" else (request.param, "cpu")
    if target == "python":  # The NumPy source as it stands, without the tile runner.
        monkeypatch.setattr(Tiled, "program", None)
        target = "numpy"
    elif target == "numpy" and (trace := TILE_RUNNERS.find("native")):
        # A tile that the runner cannot run raises the reason.
        monkeypatch.setattr(Tiled, "run_in_python", lambda tile, *_: trace(tile))
    elif (target, device) == ("triton", "cpu"):
        request.getfixturevalue("stub_gpu")
    return Checker(target, device)


@pytest.fixture
def checker():
    """For a test that chooses its target: `checker("numpy")(function, *args)`."""
    return Checker
