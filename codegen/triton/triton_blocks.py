"""Choose the block that one Triton program computes (Inductor: `triton_heuristics.py`).

It is chosen at each launch, so that a kernel with symbolic sizes gets a fitting one for any size.
Triton compiles a version for each, and there are few, as all are powers of two.
"""

import functools


def longest_whole_row(rows: int | None, columns_are_adjacent: bool) -> int:
    """The most columns that one block holds. With more, a program has to loop over them.

    With None for `rows`, it holds however many there are at the launch.
    """
    height = 64 if rows is None else min(_power_of_two(rows), 64)
    return 8192 if columns_are_adjacent else 4096 // height


@functools.lru_cache(maxsize=1024)
def choose_block(
    rows: int, columns: int | None = None, columns_are_adjacent: bool = True, loops: bool = False
) -> dict[str, int]:
    """A few thousand elements, and as long as may be along the axis that memory runs in."""
    if columns is None:
        block = {"ROWS": min(_power_of_two(rows), 1024)}
    else:
        width = _power_of_two(columns)
        if loops:
            width = min(width, longest_whole_row(rows, columns_are_adjacent), 2048)
        height = max(1024 // width, 1 if columns_are_adjacent else 64)
        block = {"ROWS": min(_power_of_two(rows), height), "COLUMNS": width}
    return block | {"num_warps": min(max(block["ROWS"] * block.get("COLUMNS", 1) // 256, 1), 8)}


def grid(rows: int, block: dict[str, int], chunks: int = 1) -> tuple[int, int]:
    """How many programs there are along the rows, and along the columns."""
    return -(-rows // block["ROWS"]), chunks


def _power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
