"""Solutions for chapter 13. Try the exercises first."""

import torch

from minidynamo import extend

aten = torch.ops.aten


def cancel_negations(graph_module):
    for node in graph_module.graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        if all(getattr(each, "target", None) is aten.neg.default for each in node.args):
            node.args = tuple(each.args[0] for each in node.args)


def huber_rule(x, limit):
    size = extend.apply("abs", x)
    return extend.where(size <= limit, x * x / 2, (size - limit / 2) * limit)


def counting_backend(counts):
    def compiler(graph_module):
        for node in graph_module.graph.nodes:
            if node.target in (aten.mm.default, aten.addmm.default):
                left, right = (each.meta["val"] for each in node.args[-2:])
                counts.append(left.numel() * right.shape[1])
        return graph_module.forward

    return lambda graph_module, inputs: extend.lower(graph_module, inputs, compiler)
