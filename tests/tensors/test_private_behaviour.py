"""What torch's private names are taken to do. A failure here names the one that has changed."""

import ctypes

import pytest
import torch
from torch.autograd import forward_ad

from minidynamo.tensors import operators
from minidynamo.tensors import torch_private as private
from minidynamo.tensors.fake_tensor import Metadata

aten = torch.ops.aten


class Listener(list):
    """A dispatch mode that is not a `TorchDispatchMode`."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.append(op)
        return op(*args, **(kwargs or {}))

    def __enter__(self):
        private.push_dispatch_mode(self)
        return self

    def __exit__(self, *exception):
        private.pop_dispatch_mode()


class Hollow(torch.Tensor):
    __torch_function__ = private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise LookupError(op)


def leaf():
    return torch.ones(2, 3, requires_grad=True)


def test_any_object_can_be_a_dispatch_mode():
    x = torch.ones(2)
    with Listener() as ops:
        assert torch._C._len_torch_dispatch_stack() == 1
        x.sin()
        with private.without_dispatch_to_python():
            x.cos()
    assert ops == [aten.sin.default] and isinstance(ops[0], private.OpOverload)
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_tensor_without_data_has_a_layout_that_can_change():
    like = Metadata.of(torch.ones(4, 6)[1:, ::2])
    x = private.make_tensor_without_data(Hollow, like, False)
    assert Metadata.of(x).key == like.key
    with pytest.raises(LookupError, match="sin"):
        x.sin()
    with pytest.raises(RuntimeError, match="data pointer"):
        x.data_ptr()
    private.set_layout(x, like.viewed([7], [5], 2))
    assert (x.shape, x.stride(), x.storage_offset()) == ((7,), (5,), 8)


def test_cpp_asks_python_for_sizes_on_request():
    x = private.make_tensor_without_data(Hollow, Metadata.of(torch.ones(3)), True)
    with pytest.raises(LookupError, match="size|dim"):
        x.size()


def test_torch_function_can_be_switched_off():
    with torch.device("meta"):
        assert torch._C._len_torch_function_stack() == 1
        assert torch._C._is_torch_function_mode_enabled()
        [mode] = torch.overrides._get_current_function_mode_stack()
        assert (type(mode).__name__, mode.device.type) == ("DeviceContext", "meta")
        with private.without_torch_function():
            assert torch.ones(1).device.type == "cpu"


def test_switches_of_autocast_grad_mode_and_inference_mode():
    x = torch.ones(2, 2)
    assert not private.is_any_autocast_enabled()
    with torch.autocast("cpu"):
        assert private.is_any_autocast_enabled()
        with private.without_autocast():
            assert (x @ x).dtype == torch.float32
    with torch.enable_grad():
        private.set_grad_enabled(False)
        assert not torch.is_grad_enabled()
    with private.InferenceMode(True):
        assert (x + 1).is_inference() and not torch.is_grad_enabled()
        with private.InferenceMode(False):
            assert not (x + 1).is_inference() and torch.is_grad_enabled()


def test_views_share_a_storage_and_a_version():
    x = torch.ones(4)
    view, detached = x[1:][1:], x.detach()
    assert private.is_view(view) and not private.is_view(detached)
    assert private.share_storage(view, detached) and not private.share_storage(x, x.clone())
    view.add_(1)
    x.data.add_(1)
    assert private.version_of(x) == private.version_of(detached) == 1


def test_tensors_that_are_not_what_they_seem():
    x, seen = torch.ones(2), []
    assert private.is_zero_tensor(torch._efficientzerotensor(2)) and not private.is_zero_tensor(x)

    def look(row):
        seen.extend(
            [private.is_functorch_wrapped(row), torch._C._are_functorch_transforms_active()]
        )
        return row

    look(x), torch.vmap(look)(x)
    assert seen == [False, False, True, True]
    assert forward_ad._current_level == -1
    with forward_ad.dual_level():
        assert private.has_tangent(torch._make_dual(x, x.clone(), level=0))
        assert not private.has_tangent(x)


def test_schemas_say_what_is_written():
    assert private.schema_of(aten.add_.Tensor).arguments[0].alias_info.is_write
    assert operators.out_names(aten.add.out) == operators.returned_names(aten.add.out) == ("out",)


def test_batch_norm_writes_and_unsafe_view_aliases_without_saying_so():
    x, mean, variance = torch.randn(4, 2), torch.zeros(2), torch.ones(2)
    aten.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5)
    assert mean.all() and not private.schema_of(aten.native_batch_norm.default).is_mutable
    flat = aten._unsafe_view(x, [8])
    assert private.share_storage(flat, x) and not private.is_view(flat)


def test_a_composite_kernel_calls_other_ops():
    x = torch.ones(2, 2)
    assert private.is_composite(aten.matmul.default) and not private.is_composite(aten.mm.default)
    assert not private.is_composite(aten.silu_backward.default)
    with Listener() as ops:
        private.run_composite(aten.matmul.default, (x, x), {})
    assert ops == [aten.mm.default]


def test_the_fake_implementation_of_a_custom_op_can_be_found_and_given_a_context():
    library = torch.library.Library("assumptions", "DEF")
    library.define("op(Tensor x) -> Tensor")
    op = torch.ops.assumptions.op.default
    assert private.fake_implementation(op) is None
    torch.library.register_fake("assumptions::op", lambda x: torch.library.get_ctx(), lib=library)
    with private.fake_implementation_context(lambda: "context"):
        assert private.fake_implementation(op)(None) == "context"
    library._destroy()


def test_hooks_for_saved_tensors_can_be_seen_and_ignored():
    packed = []
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    with torch.autograd.graph.saved_tensors_hooks(packed.append, lambda _: None):
        assert torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        assert private.ignore_saved_tensors_hooks(True) is False
        leaf().sin()
        assert private.ignore_saved_tensors_hooks(False) is True and not packed
        leaf().sin()
    assert packed


def test_a_lazy_graph_module_follows_its_graph():
    graph = torch.fx.Graph()
    node = graph.call_function(torch.sin, (graph.placeholder("x"),))
    graph.output(node)
    module = private.LazyGraphModule(torch.nn.Module(), graph)
    assert module.forward(torch.zeros(())) == 0
    node.target = torch.cos
    module.recompile()
    assert module.forward(torch.zeros(())) == 1 and "torch.cos" in module.code
    assert type(module).forward.__code__.co_filename in torch.fx.graph_module._loader.eval_cache


def test_a_module_keeps_its_parts_in_three_dicts():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    norm = vars(module)["_modules"]["0"]
    assert vars(norm)["_parameters"]["weight"] is norm.weight
    assert vars(norm)["_buffers"]["running_mean"] is norm.running_mean


def test_the_runtime_finds_the_fast_way_to_read_a_tensors_metadata():
    """Without it guards still work, but slowly."""
    capsule = torch.Tensor.__dlpack_c_exchange_api__
    signature = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_uint32), ctypes.py_object, ctypes.c_char_p
    )
    contents_of = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    assert contents_of(capsule, b"dlpack_exchange_api")[0] == 1  # The major version.


def test_the_active_dispatch_modes_are_listed():
    listener = Listener()
    private.push_dispatch_mode(listener)
    try:
        (found,) = private.dispatch_modes()
    finally:
        private.pop_dispatch_mode()
    assert found is listener and private.dispatch_modes() == []


def test_modes_that_were_left_on_are_turned_off():
    with private.modes_restored():
        private.push_dispatch_mode(Listener())
        private.ignore_saved_tensors_hooks(True)
    assert private.dispatch_modes() == [] and not private.ignore_saved_tensors_hooks(False)


def test_a_custom_ops_kernel_is_found():
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    torch.library.custom_op("private_behaviour::double", double, mutates_args=())
    assert private.python_kernel(torch.ops.private_behaviour.double.default) is double
    assert private.python_kernel(aten.add.Tensor) is None


def test_functions_of_aten_are_told_from_others():
    assert private.is_aten_function(torch.mm) and not private.is_aten_function(torch.save)


def test_the_profiler_is_noticed():
    with torch.profiler.profile():
        assert private.is_profiler_enabled() and eval(private.PROFILER_IS_ON, vars(torch.autograd))
    assert not (private.is_profiler_enabled() or eval(private.PROFILER_IS_ON, vars(torch.autograd)))


def test_a_quick_label_is_an_event_around_its_ops():
    with torch.profiler.profile() as heard, private.QuickLabel("mine"):
        torch.ones(1)
    (label,) = [each for each in heard.events() if each.name == "mine"]
    assert [each.name for each in label.cpu_children] == ["aten::ones"]
