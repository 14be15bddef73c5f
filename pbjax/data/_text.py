"""Cells as text: tidying them, and the spellings of a missing value."""

import unicodedata
from collections.abc import Iterable

# Among labels, a word is a name: NA may be North America. Only these marks are missing there.
NO_LABEL = frozenset({"", "?", "#N/A", "<NA>", r"\N"})

# "None" and "none" are absent on purpose: they name real categories.
MISSING = NO_LABEL | {"NA", "N/A", "n/a", "NaN", "nan", "NULL"}

# These mean "missing" among numbers only, in any case.
PLACEHOLDERS = frozenset({"na", "n/a", "n.a.", "nan", "null", "none", "-", "--", "–", "—", "."})

_INVISIBLE = str.maketrans({"\xa0": " ", "\u202f": " ", "\ufeff": None, "\u200b": None})


def clean(cell: str) -> str:
    """Removes the differences that cannot be seen: outer spaces, and how accents are stored."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell.translate(_INVISIBLE))
    return cell.strip()


def is_blank(cell: str) -> bool:
    """Tells whether a clean cell would be a missing value in a column of numbers."""
    return cell in MISSING or cell.lower() in PLACEHOLDERS


def lookalikes(levels: Iterable[str]) -> tuple[str, str] | None:
    """Finds two words that differ only in case, character width or a final full stop."""
    seen: dict[str, str] = {}
    for level in levels:
        key = unicodedata.normalize("NFKC", level).casefold().rstrip(".")
        if len(key) > 1 and seen.setdefault(key, level) != level:
            return seen[key], level
    return None
