"""Column names: making them unique, and finding the one that a person means."""

from collections.abc import Sequence

from pbjax.data._errors import show
from pbjax.data._text import clean

LABEL = "label"


def positions(count: int) -> list[str]:
    """Returns the names of columns without a header: "1", "2", …"""
    return [str(position) for position in range(1, count + 1)]


def fold(name: str) -> str:
    """Returns a name without its case and spaces."""
    return "".join(clean(name).split()).casefold()


def unique_names(written: Sequence[str], notes: list[str]) -> list[str]:
    """Names a blank column by its position, and numbers the repeats of a name."""
    cleaned = [clean(name) for name in written]
    reserved = set(cleaned)
    repeats: dict[str, int] = {}
    names = []
    for position, given in enumerate(cleaned, 1):
        name = stem = given or str(position)
        if stem in repeats or (not given and stem in reserved):
            while name in reserved or name in repeats:
                repeats[stem] = repeats.get(stem, 1) + 1
                name = f"{stem} ({repeats[stem]})"
            notes.append(f"renamed a repeated column {show(stem)} to {show(name)}")
        repeats[name] = 1
        names.append(name)
    return names


def find_column(names: Sequence[str], key: str | int) -> str | None:
    """Resolves an exact name, then a position from 1, then a unique loose match."""
    if isinstance(key, str) and key in names:
        return key
    wanted = fold(str(key))
    if wanted.isdecimal() and len(wanted) < 10 and 1 <= int(wanted) <= len(names):
        return names[int(wanted) - 1]
    matches = [name for name in names if fold(name) == wanted]
    return matches[0] if len(matches) == 1 else None
