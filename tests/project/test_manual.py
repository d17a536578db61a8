"""The manual's snippets run, what it names exists, and what is generated in it is current."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *CHECKOUT.glob("tutorials/**/README.md")]
PAGES += sorted(CHECKOUT.glob("docs/*.md"))
sys.path.append(str(CHECKOUT / "docs" / "site"))


def name_of(page):
    return page.relative_to(CHECKOUT).as_posix()


def snippets_of(page):
    """The page with all but its Python made blank, so that a traceback has the page's lines."""
    parts = re.split(r"(?<=^```python\n)(.*?)(?=^```)", page.read_text("utf-8"), flags=re.S | re.M)
    return "".join(part if at % 2 else "\n" * part.count("\n") for at, part in enumerate(parts))


def output_of(script, folder):
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if snippets_of(page).strip()], ids=name_of)
def test_the_snippets_of_a_page_run(page, tmp_path):
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(snippets_of(page) + "print('the last snippet ran')", encoding="utf-8")
    assert "the last snippet ran" in output_of(script, tmp_path)


@pytest.mark.slow
def test_the_demo(tmp_path):
    output = output_of(CHECKOUT / "examples" / "demo.py", tmp_path)
    for part in ("3 graphs, 1 graph break", "1 graph, 0 graph breaks", "Guards (", "def fused_"):
        assert part in output
    assert len(re.findall(r"same as eager\. .* a speed-up of \d", output)) == 2
    names = {f"{name}_{stage}.svg" for name in ("branch", "block") for stage in ("graph", "guards")}
    assert {path.name for path in (tmp_path / "out").iterdir()} >= names


@pytest.mark.slow
def test_the_catalogue_of_graph_breaks_is_current():
    import catalogue

    assert catalogue.PAGE.read_text(encoding="utf-8") == catalogue.page(), "run `make catalogue`"


@pytest.mark.slow
def test_the_walk_is_current(tmp_path):
    script = tmp_path / "print_walk.py"
    site = CHECKOUT / "docs" / "site"
    script.write_text(
        f"import sys; sys.path.append({str(site)!r}); import walk; print(walk.page())"
    )
    page = (CHECKOUT / "docs" / "walk.md").read_text(encoding="utf-8")
    assert output_of(script, tmp_path) == page + "\n", "run `make walk`"


def test_the_index_lists_every_page_and_chapter():
    index = CHECKOUT / "docs" / "index.md"
    links = re.findall(r"^\| \[.*?\]\((.*?)\)", index.read_text("utf-8"), re.MULTILINE)
    listed = {(index.parent / link).resolve() for link in links}
    assert listed == {*PAGES, *CHECKOUT.glob("tutorials/[0-9]*.py")} - {index}


def test_the_files_that_the_architecture_names_exist():
    text = (CHECKOUT / "docs" / "architecture.md").read_text(encoding="utf-8")
    paths = re.findall(r"`((?:minidynamo|codegen|runtime|tests|torch)/[\w/.]*)`", text)
    assert len(paths) > 40
    site_packages = Path(torch.__file__).parents[1]
    roots = {path: site_packages if path.startswith("torch/") else CHECKOUT for path in paths}
    shipped = [path for path in paths if not path.startswith("torch/csrc/")]  # A wheel has no C.
    assert [path for path in shipped if not (roots[path] / path).exists()] == []
    for path, name in re.findall(r"`(torch/[\w/]+\.py)` \| `(\w+)`", text):
        source = (site_packages / path).read_text(encoding="utf-8")
        assert re.search(rf"(def|class) {name}\b", source), f"{path} has no {name}"
