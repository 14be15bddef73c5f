"""The examples in the manual run as written, all in this process.

`scripts/docs` checks the links, and `scripts/notebooks.py` runs the notebooks.
"""

import argparse
import itertools
import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def blocks(page, language):
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```$", page.read_text("utf-8"), re.S | re.M)
    assert {kind for kind, _ in found} <= {"python", "sh", "text"}, f"{page} has an unchecked block"
    return [code for kind, code in found if kind == language]


def commands():
    """Each call of a program of ours, in a shell block or in the README's table."""
    lines = [line for page in PAGES for code in blocks(page, "sh") for line in code.splitlines()]
    lines += re.findall(r"`(pbjax \w+ .*?)`", PAGES[0].read_text("utf-8"))
    for line in itertools.chain.from_iterable(line.split("&&") for line in lines):
        words = shlex.split(line.removeprefix(".venv/bin/python "), comments=True)
        if words and words[0].startswith(("pbjax", "scripts/", "tests/", ".ci/")):
            yield shlex.join(itertools.takewhile(lambda word: word not in ("<", ">", "|"), words))


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """An empty folder, and settings that an example may change."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plt, "show", lambda: None)
    plt.switch_backend("agg")
    plt.close("all")
    was_x64 = jax.config.jax_enable_x64
    with plt.rc_context():
        yield
    jax.config.update("jax_enable_x64", was_x64)
    plt.close("all")


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples_run(page, scratch, monkeypatch):
    Path("survey.csv").write_text("body mass;label\n1,5;a\n2,5;b\n")
    # It needs a scheduler. tests/sweeps/test_processes.py makes the real call.
    monkeypatch.setattr(jax.distributed, "initialize", lambda: None)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {})


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_as_it_ran_and_uses_only_what_is_public(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    (thumbnail,) = (cell for cell in cells if "thumbnail" in cell.metadata.get("tags", ()))
    assert any("image/png" in output.get("data", ()) for output in thumbnail.outputs)
    code = "\n".join(cell.source for cell in cells)
    assert re.search(r"^ *assert ", code, re.M) and not re.search(r"\._[a-z]|import _", code)


@pytest.mark.parametrize("command", sorted(set(commands())))
def test_commands_parse(command, monkeypatch):
    program, *arguments = shlex.split(command)
    if program != "pbjax" and not (program.endswith(".py") and program.startswith("scripts/")):
        assert os.access(ROOT / program, os.R_OK if program.endswith(".py") else os.X_OK)
        return

    def parse_and_stop(parser, *_, parse=argparse.ArgumentParser.parse_args):
        parse(parser, arguments)
        sys.exit("parsed")

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    script = ROOT / ("pbjax/__main__.py" if program == "pbjax" else program)
    with pytest.raises(SystemExit, match="parsed"):
        runpy.run_path(str(script), run_name="__main__")


def test_the_readme_links_to_pages_that_exist():
    """It is not a page of the site."""
    links = re.findall(r"\]\((?!http)([^)#]*)", PAGES[0].read_text("utf-8"))
    assert links and [link for link in links if not (ROOT / link).is_file()] == []
