"""Layers as primitives. `codegen/decompositions/rules.py` says what a rule is."""

from minidynamo.codegen.decompositions import RULES

_earlier = dict(RULES)

from minidynamo.nn.decompositions import activations, losses, normalizations  # noqa: E402, F401

RULES.update(_earlier)  # A rule that somebody wrote for a layer before it was first met stays.
