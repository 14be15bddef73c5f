"""A damaged file gives a well-formed table or a one-line DataError, and nothing else."""

import gzip
import io
import random
import zipfile

import numpy as np
import pandas as pd
import pytest

from pbjax.data import DataError

ROUNDS = 150
FRAME = pd.DataFrame(
    {"n": range(12), "x": [0.5, -1.25, None, 3e-5] * 3, "class": ["a", "b c", "é"] * 4}
)
TEXTS = {
    "csv": "Survey\n" + FRAME.to_csv(),
    "semicolons": FRAME.to_csv(sep=";", decimal=",", header=False, index=False),
    "spaces": "# " + FRAME.to_csv(sep=" ", na_rep="?", index=False),
    "one column": FRAME["x"].to_csv(index=False),
    "arff": "@relation r\n@attribute x real\n@attribute c {a,'b c'}\n@attribute s string\n@data\n"
    "1.5,a,u\n?,'b c','v w' % note\n{0 2, 1 a}\n",
    "libsvm": "+1 1:0.5 3:2\n-1 qid:2 2:1e-3 # note\n1\n0 1:4\n",
}
ZIPPED = ["npz", "xlsx"]
PIECES = [
    *(bytes([byte]) for byte in b",;\t |\n\r\"'\\{}%#:?-.e0\0\x1a\x1c\x85\xff"),
    *(b"inf", b"NA", b"1e999", b"9" * 20, b"9" * 400, b"\n\n", b"\xef\xbb\xbf", "²٣".encode()),
]
OPTIONS = [{}, {}, {}, {"header": True}, {"header": False}, {"decimal": ","}, {"text": ["1"]}]


def intact(kind):
    if kind in TEXTS:
        return TEXTS[kind].encode()
    if kind == "gzip":
        return gzip.compress(intact("csv"), mtime=0)
    if kind == "utf-16":
        return TEXTS["csv"].encode("utf-16")
    file = io.BytesIO()
    if kind == "npz":
        np.savez(file, X=FRAME[["n", "x"]].to_numpy(), y=FRAME["class"].to_numpy(dtype="U3"))
    elif kind == "xlsx":
        pytest.importorskip("openpyxl")
        FRAME.to_excel(file)
    else:
        pytest.importorskip("pyarrow")
        FRAME.to_parquet(file)
    return file.getvalue()


def mutate(content, rng):
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(content) + 1)
        length = rng.choice([0, 0, 1, 1, 1, 1, 8, rng.randrange(len(content) + 1)])
        piece = rng.choice([rng.choice(PIECES), rng.choice(PIECES), rng.randbytes(1), b""])
        content = content[:start] + piece + content[start + length :]
    return content


def mutate_inside(content, rng):
    """Damages one member of a zip archive, and keeps its checksum right."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(file, "w") as target:
        chosen = rng.choice([n for n in source.namelist() if "docProps" not in n])
        for name in source.namelist():
            member = source.read(name)
            target.writestr(name, mutate(member, rng) if name == chosen else member)
    return file.getvalue()


@pytest.mark.parametrize("kind", [*TEXTS, *ZIPPED, "gzip", "utf-16", "parquet"])
def test_mutations(read, kind):
    rng = random.Random(kind)
    content = intact(kind)
    assert len(read(content).frame) > 2
    for _ in range(ROUNDS):
        damage = rng.choice([mutate, mutate_inside]) if kind in ZIPPED else mutate
        try:
            frame = read(damage(content, rng), **rng.choice(OPTIONS)).frame
        except DataError as error:
            assert "\n" not in str(error)
        else:
            assert frame.size and frame.columns.is_unique
            assert set(map(str, frame.dtypes)) <= {"int64", "float64", "object"}
            assert not np.isinf(frame.select_dtypes("float").to_numpy(float)).any()
