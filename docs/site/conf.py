"""Sphinx's settings for `make site`. The sources are the checkout itself, so its links hold."""

import posixpath
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

project = html_title = "minidynamo"
extensions = ["myst_nb", "sphinx_copybutton"]
root_doc = "docs/index"
include_patterns = ["README.md", "docs/*.md", "tutorials/**README.md", "tutorials/[0-9]*.py"]
exclude_patterns = [".*", "build", "out", "tests"]

myst_heading_anchors = 4
smartquotes = False  # Or `--` in a stack effect, and in a flag, would become a dash.
nb_custom_formats = {".py": ["chapters.executed", {}]}
nb_execution_mode = "off"  # `chapters.executed` gives the notebook with its outputs.
nb_render_markdown_format = "myst"

html_theme = "furo"
html_static_path = ["style.css"]
html_css_files = ["style.css"]
html_copy_source = html_show_copyright = html_use_index = False


def add_navigation(app, name, source):
    """Each table of the index becomes a part of the sidebar. A toctree would show in the file."""
    if name != root_doc:
        return
    for section in re.split(r"^## ", source[0], flags=re.MULTILINE)[1:]:
        rows = re.findall(r"^\| \[([^]]+)\]\((\S+?)\.(?:md|py)\)", section, re.MULTILINE)
        pages = [f"{title} </{posixpath.normpath(f'docs/{link}')}>" for title, link in rows]
        options = [":hidden:", f":caption: {section.splitlines()[0]}", ""]
        if pages:
            source[0] += "\n".join(["", "```{toctree}", *options, *pages, "```", ""])


def add_entrance(app, error):
    redirect = f'<!doctype html><meta http-equiv="refresh" content="0; url={root_doc}.html">\n'
    Path(app.outdir, "index.html").write_text(redirect, encoding="utf-8")


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_entrance)
