"""Tracing `autograd.Function.apply` (Dynamo: `AutogradFunctionApplyVariable`).

`forward` runs once and at its place, so it is inlined, without grad mode, like any other function.
`backward` becomes a subgraph. One op, `custom_backward`, then ties that to what `forward` gave.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled, no_grad
from torch.autograd.function import BackwardCFunction, Function, FunctionCtx

from minidynamo.autograd import late_tracing, recorded_callbacks  # noqa: F401
from minidynamo.autograd.callbacks import custom_backward
from minidynamo.autograd.late_tracing import Tensors
from minidynamo.autograd.subgraphs import add_op, blamed_on, notes, refuse
from minidynamo.rewrite.rebuild import Builder
from minidynamo.tensors import torch_private
from minidynamo.tracer import attributes, data, numbers, reading, sequences, tensor_ops, values
from minidynamo.tracer.breaks import Break, Restart
from minidynamo.tracer.models.markers import give_up
from minidynamo.tracer.registry import model, polyfill
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Constant, Object, Tuple, Variable, new_tuple

TAKES_KEYWORDS = torch.__version__ >= "2.13"

# The Python in this part is inlined by the tracer.


class Context(FunctionCtx):
    """Stands for autograd's `ctx`. Its methods only set these attributes."""

    to_save: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    materialize_grads = True

    def __getattr__(self, name: str) -> Any:
        if hasattr(BackwardCFunction, name) or name == "_forward_cls":
            give_up(f"reading ctx.{name} of an autograd.Function")
        raise AttributeError(f"'{self._class_name}Backward' object has no attribute '{name}'")


@polyfill(getattr(vars(Function)["apply"], "__func__", vars(Function)["apply"]))  # In C from 2.14.
def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    sets_up = cls.setup_context is not Function.setup_context
    if sets_up and (TAKES_KEYWORDS or not kwargs):
        args += remaining_arguments(cls.forward, len(args), kwargs)
    if kwargs:
        give_up("an autograd.Function that is given these keywords")
    needs_grad = tuple([isinstance(each, Tensor) and each.requires_grad for each in args])
    has_backward = is_grad_enabled() and any(needs_grad)
    context: Any = Context()
    context._class_name, context.needs_input_grad = cls.__name__, needs_grad
    with no_grad():
        result = cls.forward(*args) if sets_up else cls.forward(context, *args)
        if sets_up:
            cls.setup_context(context, args, result)
    outputs = tuple(result) if isinstance(result, tuple) else (result,)
    if has_backward:
        context.saved_tensors = tuple(context.to_save)
        context.to_save = ()
    outputs = connect(cls, context, args, outputs, has_backward)
    return outputs if isinstance(result, tuple) else outputs[0]


def remaining_arguments(forward: Any, given: int, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """`setup_context` is told of all of them. Keywords that are used are taken out."""
    names = forward.__code__.co_varnames[: forward.__code__.co_argcount]
    defaults = dict(zip(names[::-1], (forward.__defaults__ or ())[::-1], strict=False))
    if not all(name in kwargs or name in defaults for name in names[given:]):
        give_up("an autograd.Function that lacks an argument")
    return tuple([kwargs.pop(name) if name in kwargs else defaults[name] for name in names[given:]])


def run_backward(cls: Any, context: Any, *gradients: Any) -> tuple[Any, ...]:
    """It also runs for real, on a miss. Autograd allows any number of Nones at the end."""
    backward = cls.backward if cls.vjp is Function.vjp else cls.vjp
    result = backward(context, *gradients)
    results = result if isinstance(result, tuple) else (result,)
    count = len(context.needs_input_grad)
    return results[:count] if all(each is None for each in results[count:]) else results


def connect(*args: Any) -> Any:
    """Only the tracer calls this. It returns the outputs as autograd would hand them on."""


# The tracer's side


@model(connect)
def _connect(
    trace: Trace, cls: Constant, context: Object, args: Tuple, outputs: Tuple, has_backward: bool, /
) -> Variable:
    feature = f"the autograd.Function {cls.real.__name__}"
    with blamed_on(Break.BACKWARD, feature):
        call = Call(trace, cls, context, _tensors_in(trace, args), _tensors_in(trace, outputs))
        if not has_backward and call.is_plain():
            return outputs
        results = call.record(has_backward)
    pairs = zip(results, sequences.items_of(trace, outputs), strict=True)
    return new_tuple(result or other for result, other in pairs)


def _tensors_in(trace: Trace, sequence: Variable, only_tensors: bool = False) -> Tensors:
    """With None for each item that is no tensor."""
    found: Tensors = []
    for item in sequences.items_of(trace, reading.read(trace, sequence)):
        is_tensor = issubclass(reading.type_of(trace, item), Tensor)
        found.append(reading.read(trace, item) if is_tensor else None)
        if not isinstance(found[-1], values.Tensor | None):
            raise refuse("it handles a kind of tensor that is not traced")
        if only_tensors and not is_tensor and not reading.is_none(trace, item):
            raise refuse("it saves or marks what is not a tensor")
    return found


class Call(late_tracing.Site):
    """One call of `apply`, once `forward` has been traced."""

    def __init__(
        self, trace: Trace, cls: Constant, context: Object, inputs: Tensors, outputs: Tensors
    ) -> None:
        super().__init__(trace)
        self.cls, self.context, self.inputs, self.outputs = cls, context, inputs, outputs
        self.options["name"] = cls.real.__name__
        for option, name in (("dirty", "dirty_tensors"), ("non_differentiable",) * 2):
            marked = self.listed(name)
            if None in marked or (option == "dirty" and not set(marked) <= set(outputs)):
                raise refuse("it marks a tensor that it does not return")
            if places := tuple(place for place, each in enumerate(outputs) if each in marked):
                self.options[option] = places
        materialize = data.to_python(trace, self.attribute("materialize_grads"))
        if type(materialize) is not bool:
            raise refuse("it passes set_materialize_grads() what is not a bool")
        if not materialize:
            self.options["materialize"] = False

    def attribute(self, name: str) -> Variable:
        return attributes.get_attribute(self.trace, self.context, name)

    def listed(self, name: str) -> Tensors:
        return _tensors_in(self.trace, self.attribute(name), only_tensors=True)

    def is_plain(self) -> bool:
        """Whether autograd, with no backward to come, would hand on the outputs as they are."""
        return "dirty" not in self.options and not any(
            each and (each in self.inputs or each.fake.requires_grad) for each in self.outputs
        )

    def record(self, has_backward: bool) -> Tensors:
        trace, graph = self.trace, self.trace.graph
        self.refuse_outputs()
        trace.torch_state.bring_graph_up_to_date()
        nodes = [tuple(x and graph.node_of(x) for x in xs) for xs in (self.inputs, self.outputs)]
        results = self.run_on_fakes()
        if has_backward:
            self.trace_backward(results)
        self.node = add_op(trace, custom_backward, (*self.arguments, *nodes), self.options, results)
        return results

    def refuse_outputs(self) -> None:
        for place, each in enumerate(self.outputs):
            is_dirty = place in self.options.get("dirty", ())
            if each is None or (each in self.inputs and not is_dirty):
                continue
            if is_dirty and (each.source or torch_private.is_view(each.fake)):
                raise refuse("it calls mark_dirty() on a view, or on an input of the graph")
            if each.source or each.node is None or each.node.graph is not self.trace.graph.graph:
                raise refuse("it returns a tensor from outside, which would gain a history")

    def run_on_fakes(self) -> Tensors:
        """Autograd gives each output its history, or makes a view of one that was an input."""
        fakes = [tuple(x and x.fake for x in xs) for xs in (self.inputs, self.outputs)]
        arguments = (None, None, *fakes)
        made, _ = tensor_ops.run_on_fakes(self.trace, custom_backward, arguments, self.options)
        return [
            output if output is None or output.fake is fake else values.Tensor(Tensor, fake)
            for output, fake in zip(self.outputs, made, strict=True)
        ]

    def trace_backward(self, results: Tensors) -> None:
        if any(map(self.has_option, ("boxed_grads_call", "clear_saved_tensors_on_access"))):
            raise refuse("it has boxed_grads_call or clear_saved_tensors_on_access")
        if absent := self.without_gradient(results):
            self.options["absent"] = absent
        given = [None if place in absent else each for place, each in enumerate(results)]
        name, held = f"{self.options['name']}_backward", [self.cls, self.context]
        saved = self.listed("saved_tensors")
        self.check_gradients(self.trace_callback(name, run_backward, held, given, saved))
        self.trace.at_end += (self,)

    def has_option(self, name: str) -> bool:
        found = attributes.find_attribute(self.trace, self.cls, name)
        return bool(data.to_python(self.trace, found or NONE))

    def without_gradient(self, results: Tensors) -> tuple[int, ...]:
        """The outputs for which `backward` will be given None."""
        unused = notes(self.trace, "unused outputs")
        gets_zeros = self.options.get("materialize", True)
        return tuple(
            place
            for place, each in enumerate(results)
            if each is None
            or not (gets_zeros or (each.fake.requires_grad and (self.number, place) not in unused))
        )

    def check_gradients(self, gradients: Tensors) -> None:
        """What the engine would refuse, it has to refuse in its own words."""
        if len(gradients) != len(self.inputs):
            raise refuse("its backward returns the wrong number of gradients")
        for gradient, given in zip(gradients, self.inputs, strict=True):
            if gradient and not (given and _fits(gradient.fake, given.fake)):
                raise refuse("its backward returns a gradient that does not fit its input")
        if self.trace.symbols:
            numbers.collect_guards(self.trace)

    def __call__(self, builder: Builder) -> None:
        would_miss = self.closure.reads_what_is_written() and not self.trace.options.fullgraph
        if would_miss or self.closure.is_outdated(builder):
            read = f"what {self.options['name']}.backward reads"
            raise self.failure(f"{read} is changed by the function, or outlives it")
        late_tracing.note_what_the_caller_sees(builder, self.node)
        if "materialize" in self.options:
            idle = (x for x in self.node.users if not x.users and x not in builder.outputs)
            unused = {(self.number, each.args[1]) for each in idle}
            if not unused <= (known := notes(self.trace, "unused outputs")):
                known |= unused
                raise Restart


def _fits(gradient: Any, given: Any) -> bool:
    """The engine sums over what was broadcast, and casts."""
    if not given.requires_grad:
        return True
    sizes = zip(reversed(given.shape), reversed(gradient.shape), strict=False)
    is_alike = gradient.device == given.device and gradient.is_complex() == given.is_complex()
    return is_alike and gradient.dim() >= given.dim() and all(x == y or x == 1 for x, y in sizes)
