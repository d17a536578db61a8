"""Run the benchmarks, then print the table of targets and draw it. This is `make bench`.

    python benchmarks/run.py [PART ...] [--record]

Each part is a script here with a function `rows()`, and runs in a process of its own. What it
measured is kept in out/bench/, so the table is whole even if only some parts have run again.
"""

import argparse
import contextlib
import dataclasses
import importlib
import io
import json
import multiprocessing
import re
import shutil
import sys
import time
from pathlib import Path

from harness import Row, describe_machine, print_rows, progress

PARTS = ("compile_time", "calls", "fused_kernels", "models", "whole_jobs", "numpy_programs")

CHECKOUT = Path(__file__).resolve().parents[1]
RESULTS = CHECKOUT / "out" / "bench"
PAGE = CHECKOUT / "docs" / "benchmarks.md"


class Echo(io.StringIO):
    """Keeps what is printed, and shows it too."""

    def write(self, text: str) -> int:
        print(text, end="", file=sys.__stdout__, flush=True)
        return super().write(text)


def run_part(part: str) -> None:
    with contextlib.redirect_stdout(Echo()) as tables:
        rows = [dataclasses.asdict(row) for row in importlib.import_module(part).rows()]
    text = json.dumps({"rows": rows, "tables": tables.getvalue()}, indent=1)
    (RESULTS / f"{part}.json").write_text(text, encoding="utf-8")


def draw(rows: list[Row], path: Path) -> None:
    """A bar for each row, from "as good as the peer" to our figure, and a mark at the target."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    met, missed = "#3b7ea1", "#d9822b"
    figure = Figure(figsize=(10, 1.3 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        axes.barh(place, row.ratio - 1, 0.6, left=1, color=met if row.met else missed)
        axes.vlines(row.target, place - 0.42, place + 0.42, color="black", linewidth=2)
        label = f"{row.ratio:.3g}" + ", missed" * (not row.met)
        axes.text(max(row.ratio, row.target, 1) * 1.08, place, label, va="center")
    labels = [f"{row.measure}\nagainst {row.peer}".replace("`", "") for row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=8.5)
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    figures = [number for row in rows for number in (row.ratio, row.target)]
    axes.set(xscale="log", xlim=(min(*figures, 1) / 1.3, max(figures) * 3))
    axes.set(xlabel="times better than the peer", ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    keys = [Patch(color=met), Patch(color=missed), Line2D([], [], color="black", marker="|", ls="")]
    figure.legend(keys, ["met", "missed", "target"], loc="outside upper right", ncols=3)
    figure.savefig(path, dpi=110)


def record(sections: dict[str, str], picture: Path) -> None:
    """Put each text between its `<!-- name -->` and `<!-- end -->` in the page of the manual."""
    page = PAGE.read_text(encoding="utf-8")
    for name, text in sections.items():
        if found := re.search(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", page, re.DOTALL):
            page = f"{page[: found.start()]}\n{text.strip()}\n\n{page[found.end() :]}"
    PAGE.write_text(page, encoding="utf-8")
    shutil.copy(picture, PAGE.parent / "images" / picture.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"of {', '.join(PARTS)}; or none")
    parser.add_argument("--record", action="store_true", help="rewrite docs/benchmarks.md")
    options = parser.parse_args()
    if unknown := set(options.parts) - {*PARTS, "none"}:
        parser.error(f"there is no part {unknown.pop()!r}; the parts are {', '.join(PARTS)}")
    RESULTS.mkdir(parents=True, exist_ok=True)
    chosen, failed, start = [part for part in PARTS if part in options.parts], [], time.monotonic()
    for number, part in enumerate(chosen, 1):
        progress(f"part {number} of {len(chosen)}: {part}, after {time.monotonic() - start:.0f} s")
        (RESULTS / f"{part}.json").unlink(missing_ok=True)
        process = multiprocessing.get_context("spawn").Process(target=run_part, args=[part])
        process.start()
        process.join()
        failed += [part] * bool(process.exitcode)

    paths = [path for part in PARTS if (path := RESULTS / f"{part}.json").exists()]
    results = {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in paths}
    if rows := [Row(**row) for result in results.values() for row in result["rows"]]:
        with contextlib.redirect_stdout(Echo()) as table:
            print(f"\n{describe_machine()}.")
            print_rows(rows)
        draw(rows, picture := RESULTS / "benchmarks.png")
        progress(f"drew {picture}, after {time.monotonic() - start:.0f} s")
        if options.record:
            tables = {part: result["tables"] for part, result in results.items()}
            record({"targets": table.getvalue(), **tables}, picture)
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
