"""Solutions for chapter 5. Try the exercises first."""

import torch

from minidynamo.cpython.decode import decode


def clip_and_scale(x, limit):
    x = torch.where(x.abs().max() > limit, x * (limit / x.norm()), x)
    return x + x.clamp(min=0).sum()


def live_variables(function, line):
    instructions = decode(function.__code__).instructions
    line += function.__code__.co_firstlineno
    start = next(at for at, each in enumerate(instructions) if each.line == line)

    def is_live(name):
        seen, pending = set(), [start]
        while pending:
            position = pending.pop()
            instruction = instructions[position]
            if (instruction.name, instruction.argument) == ("LOAD_FAST", name):
                return True
            if position in seen or (instruction.name, instruction.argument) == ("STORE_FAST", name):
                continue
            seen.add(position)
            if instruction.name in ("JUMP", "POP_JUMP_IF", "FOR_ITER"):
                pending.append(instruction.argument.target)
            if instruction.name not in ("JUMP", "RETURN_VALUE"):
                pending.append(position + 1)
        return False

    return set(filter(is_live, function.__code__.co_varnames))


def trampoline(part, *values):
    while isinstance(result := part(*values), list):
        *values, part = result
    return result
