"""A pass of your own: see what it changes, and let check mode catch a wrong version of it."""

import torch

import minidynamo

aten = torch.ops.aten


def multiply_by_rsqrt(graph_module, reciprocal=aten.rsqrt.default):
    """Rewrite `a / sqrt(b)` as `a * rsqrt(b)`: where `b` is broadcast, that saves divisions."""
    graph = graph_module.graph
    for node in graph.find_nodes(op="call_function", target=aten.div.Tensor):
        numerator, root = node.args
        if not isinstance(root, torch.fx.Node) or root.target is not aten.sqrt.default:
            continue
        if root.meta["val"].dtype != root.args[0].meta["val"].dtype:
            continue  # The root of an integer: leave promotion alone.
        with graph.inserting_before(node):
            factor = graph.call_function(reciprocal, root.args)
            product = graph.call_function(aten.mul.Tensor, (numerator, factor))
        node.replace_all_uses_with(product)
        graph.erase_node(node)
    return graph_module


def forgets_the_root(graph_module):
    return multiply_by_rsqrt(graph_module, reciprocal=aten.reciprocal.default)


def rms_norm(x, weight):
    mean_square = (x * x).mean(-1, keepdim=True)
    return x / torch.sqrt(mean_square + 1e-6) * weight


def main():
    x, weight = torch.randn(64, 512), torch.randn(512)
    before = minidynamo.explain(rms_norm, backend="numpy")(x, weight)
    right = {"aten": [multiply_by_rsqrt]}
    after = minidynamo.explain(rms_norm, backend="numpy", passes=right, check=True)(x, weight)
    print(before.diff(after))

    wrong = minidynamo.compile(rms_norm, passes={"aten": [forgets_the_root]}, check=True)
    try:
        wrong(x, weight)
    except minidynamo.CheckError as error:
        print(f"\nCheckError: {error}")


if __name__ == "__main__":
    main()
