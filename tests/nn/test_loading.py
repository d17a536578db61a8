"""The plug-in loads at the first op that the core has no rule for, and replaces nobody's rule."""

import subprocess
import sys

PROGRAM = """
import sys, torch, minidynamo
from minidynamo.codegen.decompositions import elementwise

def run(function):
    x = torch.randn(8, 6)
    result = minidynamo.compile(function, backend="numpy", fullgraph=True)(x)
    return result, function(x)

torch.testing.assert_close(*run(lambda x: (torch.sin(x) + 1).relu().t()[1:].sum(0)))
assert "minidynamo.nn" not in sys.modules

elementwise(torch.ops.aten.mish.default)(lambda x: x * 0 + 7)
torch.testing.assert_close(*run(lambda x: x.softmax(1).diagonal()))
assert "minidynamo.nn.decompositions" in sys.modules
assert (run(lambda x: torch.nn.functional.mish(x) * 1)[0] == 7).all()
"""


def test_it_loads_at_need_and_keeps_an_earlier_rule():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
