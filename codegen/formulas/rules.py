"""Registers all the rules of this folder."""

from minidynamo.codegen.decompositions import RULES

_earlier = dict(RULES)

from minidynamo.codegen.formulas import division, pointwise, positions, statistics  # noqa: E402, F401

RULES.update(_earlier)  # A rule that somebody wrote for an op before it was first met stays.
