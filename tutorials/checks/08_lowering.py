"""The check for the exercise of chapter 8a."""

import random

import torch
from course import expect

aten = torch.ops.aten


def random_view(example):
    dim = random.randrange(example.dim())
    size = example.shape[dim]
    start = random.randrange(size)
    views = [(aten.slice.Tensor, dim, start, random.randint(start + 1, size), random.randint(1, 2))]
    if example.dim() > 1:
        views += [(aten.select.int, dim, start), (aten.transpose.int, dim, dim - 1)]
    return random.choice(views)


def random_program(inputs, length):
    """A graph of views, writes and new tensors, each of any tensor that was made before."""
    graph = torch.fx.Graph()
    examples = {graph.placeholder(name): each.clone() for name, each in inputs.items()}

    def call(operator, *arguments):
        node = graph.call_function(operator, arguments)
        examples[node] = operator(*torch.fx.map_arg(arguments, examples.get))
        return node

    for _ in range(length):
        tensor, kind = random.choice(list(examples)), random.random()
        if kind < 0.5:
            operator, *where = random_view(examples[tensor])
            call(operator, tensor, *where)
        elif kind < 0.9:
            alike = [node for node in examples if examples[node].shape == examples[tensor].shape]
            other = random.choice([call(aten.cos.default, random.choice(alike)), 1.5])
            call(random.choice([aten.add_.Tensor, aten.mul_.Tensor]), tensor, other)
        else:
            call(aten.sin.default, tensor)
    graph.output(random.choice(list(examples)))
    return graph


def check_functionalise(answers):
    for length in range(2, 42):  # The shortest first, so that a failure is easy to read.
        inputs = {"x": torch.randn(3, 3, 4).double(), "y": torch.randn(4, 4).double()}
        program = torch.fx.GraphModule({}, random_program(inputs, length))
        code = f"For this program:\n{program.code.strip()}\n"
        written = [each.clone() for each in inputs.values()]
        expected = [program(*written), *written]

        functional = torch.fx.GraphModule({}, answers.functionalise(program.graph))
        for node in functional.graph.nodes:
            if node.op.startswith("call"):
                is_pure = hasattr(node.target, "_schema") and not node.target._schema.is_mutable
                assert is_pure, f"{code}your graph calls {node.target}, not a pure ATen operator"
        results = functional(*inputs.values())
        is_list = isinstance(results, list | tuple) and len(results) == len(expected)
        assert is_list, f"{code}your graph must return a list of the result, x and y"
        for name, *pair in zip(["the result", *inputs], results, expected, strict=True):
            expect(*pair, f"{code}{name}, at the end,")
