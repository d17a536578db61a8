"""Tensors without data, and sizes without values: what tracing computes with.

Read `fake_mode.py` first, then `inference.py` and the rules. Symbolic sizes start in
`shape_env.py`. PyTorch's counterparts are `FakeTensorMode` and `ShapeEnv`.
"""

from minidynamo.tensors.effects import Effects
from minidynamo.tensors.expressions import Expr
from minidynamo.tensors.fake_mode import FakeMode
from minidynamo.tensors.fake_tensor import FakeTensor, NeedsData, Storage, refusal, storage_of
from minidynamo.tensors.numbers import calculate, expression_of, fix, hint_of, simplified
from minidynamo.tensors.regions import checkpoint, enter_inference_mode, exit_inference_mode
from minidynamo.tensors.shape_env import ShapeEnv

__all__ = [
    "Effects",
    "Expr",
    "FakeMode",
    "FakeTensor",
    "NeedsData",
    "ShapeEnv",
    "Storage",
    "calculate",
    "checkpoint",
    "enter_inference_mode",
    "exit_inference_mode",
    "expression_of",
    "fix",
    "hint_of",
    "refusal",
    "simplified",
    "storage_of",
]
