"""A solution to lab 2. Try the lab first.

`check=True` names `fuse_normalisation`. Without `keepdim`, the sums of the rows are broadcast along
the columns, which only a square matrix allows. And `fuse_bias` ignored the `alpha` of `add`. Both
matched an op, but not all of its arguments.
"""

import torch

import minidynamo

aten = torch.ops.aten

# The passes. Nodes that nothing uses any more are removed afterwards.


def calls_of(graph_module, operator):
    return graph_module.graph.find_nodes(op="call_function", target=operator)


def is_call(value, operator):
    return isinstance(value, torch.fx.Node) and value.target is operator


def replace(node, operator, *arguments):
    with node.graph.inserting_before(node):
        node.replace_all_uses_with(node.graph.call_function(operator, arguments))


def fuse_bias(graph_module):
    """x @ weight + bias -> addmm(bias, x, weight)"""
    for node in calls_of(graph_module, aten.add.Tensor):
        product, bias = node.args
        if node.kwargs.get("alpha", 1) != 1:
            continue
        if is_call(product, aten.mm.default) and isinstance(bias, torch.fx.Node):
            result, factors, vector = (each.meta["val"] for each in (node, product, bias))
            if result.shape == factors.shape and vector.dtype == factors.dtype:
                replace(node, aten.addmm.default, bias, *product.args)


def fuse_gate(graph_module):
    """x * sigmoid(x) -> silu(x)"""
    for node in calls_of(graph_module, aten.mul.Tensor):
        x, gate = node.args
        if is_call(gate, aten.sigmoid.default) and gate.args[0] is x:
            replace(node, aten.silu.default, x)


def fuse_normalisation(graph_module):
    """exp(x) / sum(exp(x), dim) -> softmax(x, dim)"""
    for node in calls_of(graph_module, aten.div.Tensor):
        weights, total = node.args
        if is_call(weights, aten.exp.default) and is_call(total, aten.sum.dim_IntList):
            summed, dims, *keepdim = total.args
            if not any(keepdim):
                continue
            if summed is weights and dims and len(dims) == 1 and not total.kwargs:
                replace(node, aten._softmax.default, weights.args[0], dims[0], False)


PASSES = {"aten": [fuse_bias, fuse_gate, fuse_normalisation]}

# The model, which is right as it is.


def walk(probabilities, points, weight, bias):
    hidden = points @ weight + bias
    hidden = hidden * torch.sigmoid(hidden)
    affinity = (hidden @ hidden.t()).exp()
    return (affinity / affinity.sum(1)) @ probabilities


def main():
    torch.manual_seed(0)
    inputs = torch.randn(5, 3), torch.randn(3, 2) / 2, torch.randn(2) / 2
    compiled = minidynamo.compile(walk, backend="aten", passes=PASSES)
    eager = fused = torch.tensor([1.0, 0, 0, 0, 0])
    for step in range(1, 4):
        eager, fused = walk(eager, *inputs), compiled(fused, *inputs)
        remark = "" if torch.allclose(eager, fused) else "  <- WRONG"
        print(f"step {step}: eager adds up to {eager.sum():.3f}, fused {fused.sum():.3f}{remark}")


if __name__ == "__main__":
    main()
