"""The gallery's lists become cards. Each thumbnail is a figure that is stored in its notebook."""

import re
from html import escape
from pathlib import Path

import nbformat
from sphinx.application import Sphinx

_ENTRY = re.compile(r"^- \[(.+?)\]\((.+?)\.ipynb\): (.+)\n", re.M)


def _thumbnail(path: Path) -> str:
    """The figure of the cell with the tag "thumbnail", in base64."""
    cells = nbformat.read(path, as_version=4).cells
    (cell,) = (cell for cell in cells if "thumbnail" in cell.metadata.get("tags", ()))
    figures = (output.get("data", {}).get("image/png") for output in cell.outputs)
    return next(filter(None, figures)).strip()


def _make_cards(app: Sphinx, page: str, source: list[str]) -> None:
    if page != "docs/gallery":
        return

    def card(title: str, stem: str, words: str) -> str:
        image = _thumbnail(Path(app.srcdir, "docs", f"{stem}.ipynb"))
        return (
            f'<a href="{stem}.html"><img alt="" src="data:image/png;base64,{image}">'
            f"<strong>{escape(title)}</strong><span>{escape(words)}</span></a>"
        )

    def cards(found: re.Match[str]) -> str:
        return f'<div class="cards">{"".join(card(*x) for x in _ENTRY.findall(found[0]))}</div>\n'

    entries = "".join(f"{title} <{stem}>\n" for title, stem, _ in _ENTRY.findall(source[0]))
    source[0] = re.sub(f"(?:{_ENTRY.pattern})+", cards, source[0], flags=re.M)
    source[0] += f"\n```{{toctree}}\n:hidden:\n\n{entries}```\n"


def setup(app: Sphinx) -> None:
    app.connect("source-read", _make_cards)
