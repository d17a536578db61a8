"""The solution for chapter 8a. Try the exercise first."""

import torch

aten = torch.ops.aten

TWINS = {aten.add_.Tensor: aten.add.Tensor, aten.mul_.Tensor: aten.mul.Tensor}
# What the base becomes when a view is given a value. A transpose is all of its base.
UNDO = {
    aten.select.int: aten.select_scatter.default,
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.transpose.int: lambda base, value, *dims: aten.transpose.int(value, *dims),
}


class Memory:
    def __init__(self, contents):
        self.contents = contents

    def read(self):
        return self.contents

    def write(self, value):
        self.contents = value


class View:
    def __init__(self, operator, base, where):
        self.operator, self.base, self.where = operator, base, where

    def read(self):
        return self.operator(self.base.read(), *self.where)

    def write(self, value):
        self.base.write(UNDO[self.operator](self.base.read(), value, *self.where))


def functionalise(graph):
    new, tensors, inputs = torch.fx.Graph(), {}, []
    tracer = torch.fx.proxy.GraphAppendingTracer(new)

    def read(arguments):
        return torch.fx.map_arg(arguments, lambda node: tensors[node].read())

    for node in graph.nodes:
        if node.op == "placeholder":
            tensors[node] = Memory(torch.fx.Proxy(new.placeholder(node.name), tracer))
            inputs.append(node)
        elif node.op == "output":
            new.output([each.node for each in read([node.args[0], *inputs])])
        elif node.target in UNDO:
            tensors[node] = View(node.target, tensors[node.args[0]], node.args[1:])
        elif node.target in TWINS:
            tensors[node] = tensors[node.args[0]]
            tensors[node].write(TWINS[node.target](*read(node.args)))
        else:
            tensors[node] = Memory(node.target(*read(node.args)))
    return new
