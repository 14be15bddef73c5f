"""A damaged data file gives a well-formed table or a `DataError`."""

import bz2
import functools
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fuzzing import damage
from fuzzing.target import Target
from pbjax.data import DataError, Table, read_table

_FRAME = pd.DataFrame(
    {"n": range(12), "x": [0.5, -1.25, None, 3e-5] * 3, "class": ["a", "b c", "é"] * 4}
)
_CSV = "Survey\n" + _FRAME.to_csv()
_ARFF = (
    b"@relation r\n@attribute x real\n@attribute c {a,'b c'}\n@attribute s string\n@data\n"
    b"1.5,a,u\n?,'b c','v w' % note\n{0 2, 1 a}\n"
)
_OPTIONS: list[dict[str, Any]] = [{}] * 3
_OPTIONS += [{"header": True}, {"header": False}, {"decimal": ","}, {"text": ["1"]}]


def _written(write: Callable[..., object], **options: Any) -> bytes:
    write(file := io.BytesIO(), **options)
    return file.getvalue()


_SAMPLES: dict[str, Callable[[], bytes]] = {
    "csv": _CSV.encode,
    "semicolons": _FRAME.to_csv(sep=";", decimal=",", header=False, index=False).encode,
    "spaces": ("# " + _FRAME.to_csv(sep=" ", na_rep="?", index=False)).encode,
    "one column": _FRAME["x"].to_csv(index=False).encode,
    "utf-16": lambda: _CSV.encode("utf-16"),
    "arff": lambda: _ARFF,
    "libsvm": lambda: b"+1 1:0.5 3:2\n-1 qid:2 2:1e-3 # note\n1\n0 1:4\n",
    "gzip": lambda: gzip.compress(_CSV.encode(), mtime=0),
    "bzip2": lambda: bz2.compress(_CSV.encode()),
    "xz": lambda: lzma.compress(_CSV.encode()),
    "zip": lambda: damage.zipped({"table.csv": _CSV.encode()}),
    "npz": lambda: _written(np.savez, X=_FRAME[["n", "x"]].to_numpy(), y=np.arange(12) % 3),
    "npz of text": lambda: _written(np.savez, n=_FRAME["n"], y=_FRAME["class"].to_numpy("U3")),
    "xlsx": lambda: _written(_FRAME.to_excel),
    "parquet": lambda: _written(_FRAME.to_parquet, engine="pyarrow"),
}
_INSIDE = {
    "npz": [damage.inside(damage.spliced), damage.inside(damage.recast), damage.rearranged] * 2,
    "npz of text": [damage.inside(damage.spliced)] * 4,
    "xlsx": [damage.inside(damage.spliced), damage.inside(damage.spliced, "sheet1.xml")] * 3,
}


def _check(table: Table, _: Table) -> None:
    frame = table.frame
    assert frame.size and frame.columns.is_unique, "the table is empty, or repeats a name"
    assert set(map(str, frame.dtypes)) <= {"int64", "float64", "object"}, "a type is strange"
    assert not np.isinf(frame.select_dtypes("float").to_numpy(float)).any(), "a cell is infinite"


def _target(kind: str, path: Path) -> Target:
    sample = _SAMPLES[kind]()

    def load(path: Path) -> Table:
        content = path.read_bytes()
        options = {} if content == sample else _OPTIONS[zlib.crc32(content) % len(_OPTIONS)]
        try:
            return read_table(path, **options)
        except ValueError as error:
            assert isinstance(error, DataError), f"no DataError: {error}"
            raise

    damages = [*damage.BYTES, *[damage.spliced] * 4, *_INSIDE.get(kind, [])]
    return Target([sample], damages, load, _check)


TARGETS = {f"table, {kind}": functools.partial(_target, kind) for kind in _SAMPLES}
