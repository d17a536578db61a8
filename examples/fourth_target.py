"""A target of your own: kernels as plain Python loops, one number at a time.

They are very slow, and a debugger can step through them. A printer for Rust, Numba or WebAssembly
has the same shape, with other spellings and a `load` that calls its compiler.
"""

import itertools

import torch

import minidynamo
from minidynamo import extend

HEADER = "import numpy as np\nfrom math import inf, nan\nfrom minidynamo.extend import flat\n\n"
SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
FUNCTIONS = "abs exp log sqrt tanh sin cos floor ceil trunc rint signbit".split()

# NumPy's scalars round and wrap as tensors do. An op that is not listed here is left to ATen.
SPELLINGS = {
    "load": "{buffer}[{index}]",
    "store": "{buffer}[{index}] = {0}",
    "position": "np.int64({index})",
    "cast": "{0}.astype(np.{dtype})",
    "where": "{1} if {0} else {2}",
    "neg": "-{0}",
    "not": "~{0}",
    **{op: f"{{0}} {sign} {{1}}" for op, sign in SIGNS.items()},
    **{op: f"np.{op}({{0}})" for op in FUNCTIONS},
    **{op: f"np.{op}({{0}}, {{1}})" for op in ("maximum", "minimum")},
    **dict.fromkeys(["constant", "argument", *extend.FOLDS], "np.{dtype}({value})"),
}
DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64]


def print_kernel(kernel, signature):
    """For each point of the parallel axes: a loop for each fold, then one for the stores."""
    body, reduced = kernel.body, sorted(kernel.reduced)

    def loop(axes, lines):
        for axis in reversed(axes):
            size = signature.spell(kernel.sizes[axis])
            lines = [f"for i{axis} in range({size}):", *(f"    {line}" for line in lines)]
        return lines

    def assign(number):
        text = extend.spell(body[number], signature, SPELLINGS)
        return text if body[number].op == "store" else f"v{number} = {text}"

    def compute(wanted):  # The folds that they need have had their own loops by now.
        needed = kernel.needed_by(wanted, known=lambda number: body[number].op in extend.FOLDS)
        return [assign(number) for number in needed if body[number].op not in extend.FOLDS]

    row = []
    for fold in kernel.numbers_of(*extend.FOLDS):
        (term,), combine = body[fold].operands, extend.FOLDS[body[fold].op].combine
        step = f"v{fold} = " + SPELLINGS[combine].format(f"v{fold}", f"v{term}")
        row += [assign(fold), *loop(reduced, [*compute([term]), step])]
    for is_inside, stores in itertools.groupby(kernel.numbers_of("store"), kernel.is_per_element):
        row += loop(reduced if is_inside else [], compute(stores))
    lines = [f"{buffer.name} = flat({buffer.name})" for buffer in signature.buffers]
    lines += loop(kernel.parallel, row)
    head = f'@np.errstate(all="ignore")\ndef {signature.name}({", ".join(signature.parameters)}):'
    return HEADER + "\n    ".join([head, *lines]) + "\n"


def gate(x, weight):
    return (x @ weight).erf().softmax(-1) * x


def main():
    reserved = ["flat", "inf", "nan"]
    extend.register_target("loops", print_kernel, SPELLINGS, dtypes=DTYPES, reserved=reserved)
    x, weight = torch.randn(2, 64, 64)
    ours = minidynamo.explain(gate, backend="loops")(x, weight)
    print(ours.kernels[0].source)
    print(ours.kernels[0].refusals[0], end="\n\n")
    print(ours.profile(x, weight), end="\n\n")
    print(extend.conformance("loops"))


if __name__ == "__main__":
    main()
