"""The navigation is the index's own lists of links, so that it is written once."""

import re

from sphinx.application import Sphinx


def _append_trees(app: Sphinx, page: str, source: list[str]) -> None:
    if page != app.config.root_doc:
        return
    for section in source[0].split("\n## ")[1:]:
        caption = section.partition("\n")[0]
        links = re.findall(r"^- \[(.+?)\]\((.+?)\)", section, re.M)
        entries = "".join(f"{title} <{path}>\n" for title, path in links)
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}```\n"


def setup(app: Sphinx) -> None:
    app.connect("source-read", _append_trees)
