"""Solutions for chapter 3. Try the exercises first."""

from minidynamo.cpython.decode import decode
from minidynamo.tracer.iteration import next_item


def copy(frame, depth):
    frame.push(frame.stack[-depth])


def for_iter(frame, branch):
    item = next_item(frame.trace, frame.stack[-1])
    if item is None:
        frame.pop()
        frame.jump(branch.target)
    else:
        frame.push(item)


def ways_out(position, instruction):
    """Each position that may come next, with the change of depth on the way there."""
    match instruction.name, instruction.argument:
        case "LOAD_CONST" | "LOAD_FAST" | "LOAD_GLOBAL" | "PUSH_NULL", _:
            return [(position + 1, 1)]
        case "STORE_FAST", _:
            return [(position + 1, -1)]
        case "OPERATOR", (_, count):
            return [(position + 1, 1 - count)]
        case "CALL", (count, _):
            return [(position + 1, -1 - count)]
        case "FOR_ITER", branch:
            return [(position + 1, 1), (branch.target, -1)]
        case "POP_JUMP_IF", branch:
            return [(position + 1, -1), (branch.target, -1)]
        case "JUMP", branch:
            return [(branch.target, 0)]
        case "RETURN_VALUE", _:
            return []
    return [(position + 1, 0)]


def greatest_depth(function):
    instructions = decode(function.__code__).instructions
    depths, pending = {0: 0}, [0]
    while pending:
        position = pending.pop()
        for after, change in ways_out(position, instructions[position]):
            if after not in depths:
                depths[after] = depths[position] + change
                pending.append(after)
    return max(depths.values())
