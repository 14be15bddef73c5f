"""Unusable files, wrong options, unknown columns and size limits."""

import gzip

import pytest

from pbjax.data import DataError, read_table

CSV = "Age,Body mass,label\n" + "1,2,3\n4,5,6\n" * 50


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\ufeff \n\n", "is empty"),
        (",,\n,,\n", "is empty"),
        (gzip.compress(b"", mtime=0), "is empty"),
        ("a,b\n", "no data rows"),
        (gzip.compress(CSV.encode(), mtime=0)[:-9], "compressed file is damaged"),
        (bytes(range(256)), "save the table as CSV"),
        (CSV + "1,\0,3\n", "line 102 holds a NUL"),
        ("a\nü\n".encode() + b"\xfc\n", "neither wholly UTF-8"),
        ('[{"a": 1}]', "JSON"),
        ("<!DOCTYPE html>", "HTML"),
        (b"\xd0\xcf\x11\xe0", "xls"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_unusable_files(read, tmp_path, content, message):
    with pytest.raises(DataError) as caught:
        read(content)
    path, _, cause = str(caught.value).partition(": ")
    assert path == str(tmp_path / "table")
    assert message in cause


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(DataError, match="no such file"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(DataError, match="is a directory"):
        read_table(tmp_path)


@pytest.mark.parametrize("option", ["separator", "decimal", "encoding", "sheet"])
def test_wrong_options_are_named(read, option):
    with pytest.raises(DataError, match=f"--{option}"):
        read(CSV, **{option: "nonsense"})


@pytest.mark.parametrize("key", ["Body mass", "bodymass", "2", 2])
def test_columns_are_found_by_name_or_position(read, key):
    assert read(CSV).column(key) == "Body mass"


@pytest.mark.parametrize(
    ("key", "message"), [("lable", "did you mean 'label'"), (0, "1 to 3"), (4, "1 to 3")]
)
def test_unknown_columns(read, key, message):
    with pytest.raises(DataError, match=message):
        read(CSV).column(key)


@pytest.mark.parametrize(
    ("limit", "size", "unit"),
    [
        ("_errors.MAX_BYTES", len(CSV), "bytes"),
        ("_errors.MAX_ROWS", 100, "rows"),
        ("_errors.MAX_COLUMNS", 3, "columns"),
        ("_errors.MAX_CELLS", 300, "cells"),
        ("_read.MAX_LINES", 101, "lines"),
        ("_read.MAX_LINE_LENGTH", 20, "characters"),
    ],
)
def test_limits_are_exact_and_apply_after_decompression(read, monkeypatch, limit, size, unit):
    content = gzip.compress(CSV.encode())
    monkeypatch.setattr(f"pbjax.data.{limit}", size)
    assert read(content).frame.shape == (100, 3)
    monkeypatch.setattr(f"pbjax.data.{limit}", size - 1)
    with pytest.raises(DataError, match=f"limit of {size - 1} {unit}"):
        read(content)
