"""Tensors without data, and sizes without values: what tracing computes with.

Fake tensors (PyTorch: `FakeTensorMode`), in the order in which one call meets them:

    fake_mode.py    runs the call, or what substitutes.py has in its place, and catches each ATen op
    effects.py      says what the op does besides returning; overlap.py refuses some writes
    inference.py    finds the metadata of its results, by a rule (view_rules.py, size_rules.py) or
                    by trying the real kernel
    fake_tensor.py  makes a tensor of that

Symbolic sizes (PyTorch: `ShapeEnv`) start in shape_env.py, which guards expressions.py's formulas.
numbers.py makes them look like numbers to torch, and ranges.py keeps them within what ops accept.

operators.py reads an op's schema, and custom_ops.py its Python. global_state.py has torch's
switches, and torch_private.py the names that torch may change.
"""

from minidynamo.tensors import substitutes
from minidynamo.tensors.effects import Effects
from minidynamo.tensors.expressions import Expr
from minidynamo.tensors.fake_mode import FakeMode
from minidynamo.tensors.fake_tensor import FakeTensor, NeedsData, Storage, refusal, storage_of
from minidynamo.tensors.global_state import enter_inference_mode, exit_inference_mode
from minidynamo.tensors.numbers import calculate, expression_of, hint_of, simplified, specialize
from minidynamo.tensors.shape_env import ShapeEnv
