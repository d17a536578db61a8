"""Calls to try, drawn from `op_db` and `module_db`: PyTorch's own test inputs, as installed."""

import functools
import math
import random
import sys
from dataclasses import dataclass

import torch
from operators.observation import map_tensors
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

DTYPES = (torch.float32, torch.int64, torch.bfloat16)

EDGES = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.5, -3.0, 20.0, -100.0, math.inf, -math.inf]
WHOLE_EDGES = [0, 1, -1, 2, 3, -7, 63, 64, -100]
# The sign that eager gives a computed NaN depends on where in the tensor it lies.
READ_THE_SIGN = {"copysign", "signbit"}
# So does the derivative of these at NaN. Kernels follow eager's vector loops, not its scalar tail.
NEED_WHOLE_VECTORS = {f"nn.functional.{name}" for name in "elu selu celu hardtanh relu6".split()}


def _call_unseeded(function, *args, **kwargs):
    return function(*args, **kwargs)


# op_db reseeds around each random op. That breaks the graph, and would hide the random stream.
for _name, _module in list(sys.modules.items()):
    if _name.startswith("torch.testing._internal") and hasattr(_module, "wrapper_set_seed"):
        _module.wrapper_set_seed = _call_unseeded


def _seeded_choice(make, count, seed):
    random.seed(seed)
    torch.manual_seed(random.getrandbits(32))
    made = list(make())
    return random.Random(seed).sample(made, min(count, len(made)))


def _transposed_in_memory(x):
    if x.layout is not torch.strided or x.dim() < 2 or not x.is_contiguous():
        return x
    return x.detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_(x.requires_grad)


def _with_gaps(x):
    if x.layout is not torch.strided or x.dim() < 1 or not x.is_contiguous():
        return x
    return x.detach().repeat_interleave(2, -1)[..., 1::2].requires_grad_(x.requires_grad)


def _in_turn_of_layouts(calls):
    layouts = (lambda x: x, _transposed_in_memory, _with_gaps)
    turns = enumerate(calls, random.randrange(3))
    return [map_tensors(layouts[turn % 3], call) for turn, call in turns]


@dataclass
class Operator:
    """A call is a tuple of a function, its positional arguments and its keywords."""

    info: object
    kind = "operators"

    @property
    def name(self):
        return self.info.full_name

    def dtypes(self, device):
        supported = self.info.supported_dtypes(device)
        return [each for each in DTYPES if each in supported] or [*{torch.complex64} & supported]

    @property
    def has_defined_values(self):
        return "empty" not in self.name and "resize" not in self.name

    @property
    def in_place(self):
        return self.info.inplace_variant

    def calls(self, device, dtype, count, seed):
        info = self.info
        gradients = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
        gradients = gradients and dtype.is_floating_point
        make = functools.partial(info.sample_inputs_func, info, device, dtype, gradients)
        chosen = _seeded_choice(make, count, f"{seed} {self.name} {dtype}")
        calls = _in_turn_of_layouts(map(self._call, chosen))
        if isinstance(info, UnaryUfuncInfo | BinaryUfuncInfo) and calls:
            edges = EDGES + [math.nan] * (self.name not in READ_THE_SIGN)
            edges = edges if dtype.is_floating_point else WHOLE_EDGES
            edges = edges * 64 if self.name in NEED_WHOLE_VECTORS else edges
            edges = torch.tensor(edges, dtype=dtype, device=device)
            operands = [edges[:, None], edges] if isinstance(info, BinaryUfuncInfo) else [edges]
            operands = [each.clone().requires_grad_(gradients) for each in operands]
            function, args, kwargs = calls[0]
            calls.append((function, (*operands, *args[len(operands) :]), kwargs))
        return calls

    def bad_calls(self, device, count, seed):
        if self.info.error_inputs_func is None:
            return []
        make = functools.partial(self.info.error_inputs_func, self.info, device)
        return [self._call(each.sample_input) for each in _seeded_choice(make, count, seed)]

    def _call(self, sample):
        return self.info.op, (sample.input, *sample.args), dict(sample.kwargs)


@dataclass
class Module:
    info: object
    kind = "modules"
    has_defined_values = True
    in_place = None

    @property
    def name(self):
        return self.info.name

    def dtypes(self, device):
        return [torch.float32, torch.bfloat16]

    def calls(self, device, dtype, count, seed):
        def make():
            for training in (True, False):
                options = {"device": device, "dtype": dtype, "training": training}
                for each in self.info.module_inputs_func(self.info, requires_grad=True, **options):
                    if each.forward_input is not None:
                        yield each, training

        calls = []
        for sample, training in _seeded_choice(make, count, f"{seed} {self.name} {dtype}"):
            built, given = sample.constructor_input, sample.forward_input
            module = self.info.module_cls(*built.args, **built.kwargs)
            module.to(device, dtype).train(training)
            if self.info.is_lazy:
                module(*given.args, **given.kwargs)  # Until then, it has no weights to copy.
            calls.append((module, tuple(given.args), dict(given.kwargs)))
        return _in_turn_of_layouts(calls)

    def bad_calls(self, device, count, seed):
        return []


ENTRIES = {each.name: each for each in (*map(Operator, op_db), *map(Module, module_db))}
