"""Solutions for chapter 8. Try the exercises first."""

from minidynamo.codegen.ops import FOLDS


def concatenate(top, bottom):
    rows = top.shape[0]

    def at(i, j):
        return f"({top.at(i, j)} if {i} < {rows} else {bottom.at(f'({i} - {rows})', j)})"

    return (rows + bottom.shape[0], top.shape[1]), at


def may_merge(first, second):
    if first.size != second.size:
        return False
    # Where one writes what the other reads or writes, both must do so on the same turn.
    turns = range(first.size)
    return not any(
        first.write(i) in (*second.reads(j), second.write(j)) or second.write(j) in first.reads(i)
        for i in turns
        for j in turns
        if i != j
    )


def one_reduction_each(first, second):
    reductions = sum(statement.op in FOLDS for statement in first.body + second.body)
    return True if reductions <= 1 else "it would have two reductions"
