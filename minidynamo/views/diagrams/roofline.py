"""A profile as a roofline plot: no op can be faster than memory feeds it, or than arithmetic."""

import functools
import math
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import torch

from minidynamo.views.drawing import COMPUTED, INK, KERNEL, Diagram, clipped, label, note

WIDTH, HEIGHT, NAMED = 6.0, 3.6, 9


@functools.cache
def limits(device: str, threads: int) -> tuple[float, float]:
    """Bytes a second in a copy too large for the caches, and FLOPs a second in a product."""

    def best(work: Callable[[], Any]) -> float:
        wait = getattr(torch, device).synchronize
        return min(timeit.repeat(lambda: (work(), wait()), number=1, repeat=4))

    source, result = torch.ones(2, 2**25, dtype=torch.float32, device=device)
    square = source[: 2**22].view(2**11, 2**11)
    bandwidth = 2 * source.nbytes / best(lambda: torch.neg(source, out=result))
    return bandwidth, 2 * len(square) ** 3 / best(lambda: square @ square)


def roofline(rows: Sequence[Any], device: str) -> Diagram:
    """Both axes are logarithmic. Graphviz only draws here: each node is pinned to its place."""
    bandwidth, arithmetic = limits(device, torch.get_num_threads())
    rows = [row for row in rows if row.bytes and row.flops * 100 >= row.bytes]
    points = [(math.log10(x.flops / x.bytes), math.log10(x.flops / x.seconds / 1e9)) for x in rows]
    ridge, roof = math.log10(arithmetic / bandwidth), math.log10(arithmetic / 1e9)
    xs, ys = zip(*points, (ridge - 2, roof - 2), (ridge + 0.5, roof + 0.1), strict=True)
    left, right = math.floor(min(xs)), math.ceil(max(xs))
    low, high = math.floor(min(*ys, roof - ridge + left)), math.ceil(max(ys))
    diagram = Diagram.blank("roofline", splines="false", outputorder="edgesfirst")
    diagram.engine = "neato"

    def pin(x: float, y: float, text: str = "", dx: float = 0, dy: float = 0, **looks: Any) -> str:
        at = (x - left) / (right - left) * WIDTH + dx, (y - low) / (high - low) * HEIGHT + dy
        name = f"n{len(diagram.body)}"
        diagram.node(name, text, pos="{:.3f},{:.3f}!".format(*at), **looks or {"shape": "plain"})
        return name

    def line(start: tuple[float, float], end: tuple[float, float], **looks: str) -> None:
        ends = (pin(*each, shape="point", style="invis", width="0.01") for each in (start, end))
        diagram.edge(*ends, dir="none", **looks or {"color": "#dde1e6"})

    for x in range(left, right + 1):
        line((x, low), (x, high))
        pin(x, low, f"{10.0**x:g}", dy=-0.15)
    for y in range(low, high + 1):
        line((left, y), (right, y))
        pin(left, y, f"{10.0**y:g}", dx=-0.3)
    for end in ((left, roof - ridge + left), (right, roof)):
        line((ridge, roof), end, color=INK, penwidth="2")
    pin((left + right) / 2, low, "FLOPs for each byte", dy=-0.4)
    pin(left, high, "GFLOPs a second", dy=0.25)
    for number, (row, (across, up)) in reversed([*enumerate(zip(rows, points, strict=True), 1)]):
        text, size = (str(number), "0.2") if number <= NAMED else ("", "0.08")
        style: Any = (KERNEL if row.is_kernel else COMPUTED).attributes
        pin(across, up, text, shape="circle", fixedsize="shape", width=size, height=size, **style)
    key = [
        (note(f"{number}. {clipped(row.name, 33)}"), note(clipped(f"  {row.where}", 30)))
        for number, row in enumerate(rows[:NAMED], 1)
    ]
    if key:
        pin(right, (low + high) / 2, label(key), dx=2.5)
    limit = f"the line: {bandwidth / 1e9:.0f} GB/s, then {arithmetic / 1e9:.0f} GFLOPs/s in float32"
    return diagram.finish({KERNEL: "kernel", COMPUTED: "library op"}, limit, "1 takes longest")
