"""What the private homes of torch's functions, its switches and Dynamo's marks are taken to be."""

import contextvars
import ctypes
import gc
import linecache

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import attention

from minidynamo.tensors import torch_private as private

aten = torch.ops.aten


def test_functions_are_where_we_look_for_them():
    assert torch.Tensor.__base__ is private.TensorBase
    assert private.aten_functions.mm is private.VF.mm is torch.mm
    assert private.nn_functions is eval(private.NN_FUNCTIONS)
    assert private.nn_functions.linear is torch.nn.functional.linear
    assert any(getattr(each, "fft_fft", None) for each in private.C_NAMESPACES)
    assert private.masked_functions.sum is torch.masked.sum
    assert private.tensor_module.Tensor is torch.Tensor
    assert ctypes.CDLL(private.EXTENSION_FILE).PyInit__C


def test_ops_are_found_and_named():
    assert (type(torch.ops), type(aten), type(aten.add)) == private.OP_FINDERS
    assert isinstance(aten.add, private.OpOverloadPacket)
    assert private.qualified_op_name(aten.add.Tensor) == "aten::add"
    assert private.qualified_op_name(torch.add) is None

    @torch.library.custom_op("private_functions::copy", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    assert private.op_of_custom(copy) is torch.ops.private_functions.copy.default


def test_the_functions_that_have_a_model():
    x = torch.ones(2)
    assert private.infer_size(torch.Size([3, 1]), x.shape) == (3, 2)
    assert list(private.group_tensors([[x]], False)) == [(x.device, x.dtype)]
    assert private.pytree.tree_leaves({"a": [1, 2]}) == [1, 2]
    assert private.associative_scan.__name__ == "associative_scan"
    assert private.log_api_usage("minidynamo") is None
    has_autocast, parse_to, extra_backend = private.PURE_FUNCTIONS
    assert has_autocast("cpu") and parse_to(x)[1] is x.dtype and extra_backend()


@pytest.mark.filterwarnings("ignore")
def test_what_intercepts_ops_is_noticed():
    def ask(x):
        answers.append((private.is_jit_tracing(), private.is_transform_active()))
        return x + 1

    answers = []
    for call in (ask, torch.vmap(ask), lambda x: torch.jit._get_trace_graph(ask, x)):
        call(torch.ones(2))
    assert answers == [(False, False), (False, True), (True, False)]
    assert private.dispatch_mode_count() == 0
    with forward_ad.dual_level():
        assert getattr(forward_ad, private.FORWARD_AD_LEVEL) == 0


def test_a_validator_of_distributions_asks_if_all_are_true():
    assert len(private.VALIDATORS) == 1 or torch.__version__ < "2.16"
    for validator in private.VALIDATORS:
        assert validator(torch.ones(2) > 0, "") and not validator(torch.arange(2) > 0, "")


def test_the_note_of_sdpa_kernel_is_its_only_context_variable():
    found = [each for each in vars(attention).values() if isinstance(each, contextvars.ContextVar)]
    assert [each.name for each in found] in ([], [private.ATTENTION_NOTE])


def test_a_default_device_is_a_function_mode():
    with torch.device("cpu"):
        assert private.has_function_mode() and private.function_mode_count() == 1
        assert private.function_modes() == [private.function_mode_at(0)]
        mode = private.pop_function_mode()
        is_off = not private.has_function_mode()
        private.push_function_mode(mode)
    assert is_off and type(mode) is private.DeviceContext


def test_switches_are_found_by_name():
    assert private.getter("mkldnn_enabled")() is torch.backends.mkldnn.enabled
    assert callable(private.setter("mkldnn_enabled")) and private.getter("no_such_switch") is None
    assert torch.is_grad_enabled in private.GETTERS
    assert {"cpu", "cuda", "mps"} <= set(private.AUTOCAST_DEVICES)
    get_precision, _ = private.fp32_precision_accessors
    assert get_precision("cuda", "matmul") == torch.backends.cuda.matmul.fp32_precision


def test_the_source_of_a_dead_graph_is_forgotten():
    module = private.forgetful(torch.fx.symbolic_trace(torch.nn.ReLU()))
    filename = module.forward.__code__.co_filename
    assert linecache.getlines(filename)
    del module
    gc.collect()
    assert filename not in linecache.cache


@pytest.mark.slow
@pytest.mark.every_python
def test_what_the_user_tells_dynamo_is_found():
    import torch._dynamo as dynamo

    x, function = torch.ones(2, 2, 2, 2), lambda: 1
    marks = dynamo.mark_dynamic, dynamo.maybe_mark_dynamic, dynamo.decorators.mark_unbacked
    for dim, mark in enumerate((*marks, dynamo.mark_static)):
        mark(x, dim)
    names = *private.DYNAMIC_MARKS, private.STATIC_MARK
    assert [getattr(x, name) for name in names] == [{0}, {1}, {2}, {3}]
    assert getattr(torch.compiler.assume_constant_result(function), private.CONSTANT_MARK)
    assert id(torch.compiler.allow_in_graph(function)) in private.ids_allowed_in_graph()
    assert private.dynamo_global("decorators", "mark_static") is dynamo.mark_static
    assert dynamo.lookup_backend("eager") is private.dynamo_backends()["eager"]
    with torch.compiler.set_stance("force_eager"):
        assert private.dynamo_stance().stance == "force_eager"


def test_fx_can_be_told_where_a_callable_lives(monkeypatch):
    class Homeless:
        __name__ = "twice"
        __module__ = property()  # Reading it raises.

        def __call__(self, x):
            return 2 * x

    monkeypatch.setattr(torch.fx.graph, "_get_qualified_name", torch.fx.graph._get_qualified_name)
    private.let_fx_print(Homeless, "home")
    graph = torch.fx.Graph()
    graph.output(graph.call_function(Homeless(), (graph.placeholder("x"),)))
    module = torch.fx.GraphModule({}, graph)
    assert "home_twice(x)" in module.code and module(3) == 6
