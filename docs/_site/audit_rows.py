"""The page on validity ends with a table for each part of the audit, from its recorded rows."""

import csv
import itertools
from pathlib import Path

from sphinx.application import Sphinx


def _append_tables(app: Sphinx, page: str, source: list[str]) -> None:
    if page != "docs/validity":
        return
    text = Path(app.srcdir, "docs/audit.csv").read_text("utf-8")
    (_, *columns), *rows = csv.reader(text.splitlines())
    source[0] += "\n### Every row\n"
    for part, own in itertools.groupby(rows, key=lambda row: row[0]):
        lines = [columns, ["---"] * len(columns), *(row[1:] for row in own)]
        table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        source[0] += f"\n<details><summary><code>{part}</code></summary>\n\n{table}\n</details>\n"


def setup(app: Sphinx) -> None:
    app.connect("source-read", _append_tables)
