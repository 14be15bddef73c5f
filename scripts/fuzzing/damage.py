"""Ways to damage a file. Each takes its bytes and a generator, and returns other bytes."""

import io
import json
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from random import Random
from typing import Any

import numpy as np

Damage = Callable[[bytes, Random], bytes]

MARKUP = "<script>\x1b[2J\u202e\ud800\n"
_HUGE = 2**40  # so large that an allocation fails at once
_PIECES = [
    *(bytes([byte]) for byte in b",;\t |\n\r\"'\\{}%#:?-.e019\0\x1a\x1c\x85\xff"),
    *(b"inf", b"NA", b"1e999", b"9" * 20, b"9" * 400, b"\n\n", b"\xef\xbb\xbf", "²٣".encode()),
]
_VALUES = [
    *(None, True, False, "", "inf", "custom: mine", MARKUP, [], [[]], [None], {}, {"a": 1}),
    *(0, 1, -1, 2, 0.5, _HUGE, 10**400, 5e-324, 1e-160, 9e307, -9e307, math.nan, math.inf),
]
_CELLS = ["", "NA", "word", "0", "-1", "0.5", "1e308", "-1e308", "5e-324", "9" * 19, "=1", "\x1b"]


def flipped(content: bytes, rng: Random) -> bytes:
    """One bit differs."""
    changed = bytearray(content)
    changed[rng.randrange(len(changed))] ^= 1 << rng.randrange(8)
    return bytes(changed)


def cut(content: bytes, rng: Random) -> bytes:
    return content[: rng.choice([0, rng.randrange(len(content)), rng.randrange(len(content))])]


def spliced(content: bytes, rng: Random) -> bytes:
    """A few stretches are lost, or replaced by what means something to a parser."""
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(content) + 1)
        length = rng.choice([0, 0, 1, 1, 1, 1, 8, rng.randrange(len(content) + 1)])
        piece = rng.choice([rng.choice(_PIECES), rng.choice(_PIECES), rng.randbytes(1), b""])
        content = content[:start] + piece + content[start + length :]
    return content


def miswritten(content: bytes, rng: Random) -> bytes:
    """In a CSV file, a cell or a whole column holds an awkward value."""
    rows = [line.split(",") for line in content.decode().splitlines()]
    column, value = rng.randrange(len(rows[0])), rng.choice(_CELLS)
    for row in rng.choice([[rng.choice(rows)], rows[1:], rows[1::2], rows[2:]]):
        row[column] = value
    return "\n".join(map(",".join, rows)).encode()


def edited(content: bytes, rng: Random) -> bytes:
    """In a JSON document, one or two entries are missing, repeated, moved or changed."""
    document = json.loads(content)
    for _ in range(rng.choice([1, 1, 2])):
        places = list(_places(document))
        (parent, key), (donor, other) = rng.choice(places), rng.choice(places)
        old, way = parent[key], rng.randrange(7)
        if way == 0:
            del parent[key]
        elif way == 1 and isinstance(parent, list):
            parent.insert(key, old)
        elif way == 1:
            parent[rng.choice([MARKUP, f"{key}\0"])] = parent.pop(key) if rng.randrange(2) else old
        elif way == 2:
            parent[key] = json.loads(json.dumps(donor[other]))
        elif way <= 4 and type(old) in (int, float) and abs(old) < 1e300:
            parent[key] = rng.choice([-old, 2 * old, old / 2, old + 1, old * (1 - 1e-6), [old]])
        else:
            parent[key] = json.loads(json.dumps(rng.choice(_VALUES)))
    return json.dumps(document).replace('\\u0000":', '":').encode()  # which repeats a key


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 4)):
            yield value, key
            yield from _places(value[key])


def recast(content: bytes, rng: Random) -> bytes:
    """A NumPy file holds another shape or type, or one other value."""
    array = np.load(io.BytesIO(content))
    rows, changed = np.atleast_1d(array), array.copy()
    with np.errstate(all="ignore"):
        if array.size:
            value = np.array(rng.choice([np.nan, np.inf, -1, 0, 3, 1e30]))
            changed.flat[rng.randrange(array.size)] = value.astype(array.dtype)
        kind = rng.choice([bool, np.int8, np.float16, ">f8", np.complex64, "U3", "M8[s]", object])
        retyped = np.ones(array.shape, int).astype(kind) if rng.randrange(2) else array[None]
    empty = np.empty((_HUGE, *rows.shape[1:-1], 0), array.dtype)
    others = [changed, retyped, rows[1:], rows[:0], rows[::-1], rows[..., :1], rows.T, empty]
    np.save(file := io.BytesIO(), rng.choice([changed, retyped, *others]))
    return file.getvalue()


def members(content: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(contents: Mapping[str, bytes]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in contents.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


def inside(damage: Damage, ending: str = "") -> Damage:
    """That damage to a member of a zip archive whose name ends so. The archive stays sound."""

    def apply(content: bytes, rng: Random) -> bytes:
        found = members(content)
        name = rng.choice([name for name in found if name.endswith(ending)])
        return zipped(found | {name: damage(found[name], rng)})

    return apply


def rearranged(content: bytes, rng: Random) -> bytes:
    """A zip archive lacks a member, or two have changed places."""
    found = members(content)
    first, second = rng.choices(list(found), k=2)
    found[first], found[second] = found[second], found[first]
    return zipped({k: v for k, v in found.items() if k != first or first != second})


BYTES = (flipped, flipped, cut, spliced)
STRUCTURE = (*[inside(edited, ".json"), inside(recast, ".npy")] * 3, inside(spliced), rearranged)
