"""The manual states every bound, and the table of topics names only what exists."""

import functools
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import pbjax as pb

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("docs/bounds*.md")), ROOT / "docs/martingales.md"]


@functools.cache
def read(page):
    return (ROOT / "docs" / page).read_text("utf-8")


def indexed():
    """Each row of the table of bounds, as name: (page, anchor, what was derived here)."""
    rows = re.findall(r"^\| \[`(\w+)`\]\((\S+)#(\w+)\) \|.*\|(.*)\|$", read("bounds.md"), re.M)
    return {name: rest for name, *rest in rows}


def statement(page, name):
    """The text under a heading, after what its group says for all of its members."""
    for group in re.split(r"^## ", read(page), flags=re.M):
        shared, *members = re.split(r"^### ", group, flags=re.M)
        for text in (shared, *members):
            if text.startswith(f"{name}\n"):
                return text if text is shared else shared + text
    raise AssertionError(f"{page} has no heading {name!r}")


def test_the_table_lists_exactly_the_public_bounds():
    assert sorted(indexed()) == sorted(pb.bounds.__all__)


@pytest.mark.parametrize("name", pb.bounds.__all__)
def test_a_bound_has_a_formula_and_an_origin(name):
    page, anchor, derived = indexed()[name]
    text = statement(page, name)
    assert anchor == name
    assert "\n$$\n" in text
    assert "**Source.**" in text or "**Derived here.**" in text
    assert ("**Derived here.**" in text) == bool(derived.strip())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_mathematics_survives_markdown(page):
    """A Git host reads Markdown first: escapes, emphasis, tags and the bars of a table."""
    text = page.read_text("utf-8")
    formula = r"^\$\$\n(.+)\n\$\$$|\$([^$\n]+)\$"
    assert "$" not in re.sub(formula, "", text, flags=re.M)
    formulas = ["".join(found) for found in re.findall(formula, text, re.M)]
    assert [f for f in formulas if re.search(r"\\\W|\W_|[|*<>]", f)] == []


def test_topics_name_what_exists():
    rows = [line for line in read("gallery.md").splitlines() if line.startswith("|")]
    spans = [span for row in rows for span in re.findall(r"`([^`]+)`", row)]
    assert len(spans) > 50
    latest = None
    for span in spans:
        if span.startswith("scripts/"):
            assert (ROOT / span).is_file()
        elif "=" in span:  # an option of the function before it
            option, value = span.split("=")
            source = inspect.getsource(inspect.getmodule(latest))
            assert re.search(rf"\b{option}`?:", source), span
            assert value.isdigit() or value == "True" or value in source, span
        else:
            latest = pkgutil.resolve_name(f"pbjax.{span}")
            assert callable(latest), span
