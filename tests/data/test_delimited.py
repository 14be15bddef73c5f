"""One table, saved in many ways, always gives the values that were written."""

import bz2
import csv
import gzip
import io
import lzma
import zipfile

import numpy as np
import pytest

from pbjax.data import DataError

TABLE = {
    "age": [31, 45, 27, 60, 38, 52, 31, 31],
    "weight kg": [70.5, -0.25, None, 1234.5, 81.75, 66.5, 59.25, 59.25],
    "city": ["Zürich", "São Paulo", "Zürich", None, "São Paulo", "Zürich", "Zürich", "Zürich"],
    "class": ["yes", "no", "no", "yes", "no", "yes", "no", "no"],
}


def saved(separator=",", decimal=".", missing="", header=True, **dialect):
    def cell(value):
        return missing if value is None else str(value).replace(".", decimal)

    file = io.StringIO()
    writer = csv.writer(file, delimiter=separator, lineterminator="\n", **dialect)
    writer.writerows([list(TABLE)] * header)
    writer.writerows(map(cell, row) for row in zip(*TABLE.values(), strict=True))
    return file.getvalue()


def zipped(content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("table.csv", content)
        archive.writestr("__MACOSX/._table.csv", "\0")
    return file.getvalue()


VARIANTS = {
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "spaces": saved(" ", missing="NA"),
    "padded cells": saved().replace(",", " , "),
    "CRLF": saved().replace("\n", "\r\n"),
    "CR": saved().replace("\n", "\r"),
    "no final line end": saved().rstrip(),
    "empty lines": "\n" + saved().replace("\n", "\n\n"),
    "rows of separators": saved().replace("\n", "\n,,,\n"),
    "trailing separators": saved().replace("\n", ",\n"),
    "title": "Survey of 2024\n\n" + saved(),
    "padded titles": "Survey,,,\nExported:,today,,\n,,,\n" + saved(),
    "comments": "# made by me, today\n" + saved() + "# end\n",
    "declared separator": "sep=:\n" + saved(":"),
    "decomposed accents": saved().replace("ü", "u\u0308", 1),
    "thousands": saved(";", ",").replace("1234,5", "1.234,5"),
    "true minus": saved().replace("-", "−"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant(columns, name):
    assert columns(VARIANTS[name]) == TABLE


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("decimal", ".,")
@pytest.mark.parametrize("separator", ",;\t|")
def test_separators_and_decimal_marks(columns, separator, decimal, header):
    names = list(TABLE) if header else list("1234")
    expected = dict(zip(names, TABLE.values(), strict=True))
    assert columns(saved(separator, decimal, header=header)) == expected


@pytest.mark.parametrize("missing", ["?", "NA", "N/A", "NaN", "NULL", "#N/A"])
def test_missing_values(columns, missing):
    assert columns(saved(missing=missing)) == TABLE


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_detected_encodings(columns, encoding):
    assert columns(saved().encode(encoding)) == TABLE


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("name", ["x", "BMI", "MZ", "ID3"])  # as some binary formats begin
@pytest.mark.parametrize(("cell", "above"), [("é", 1), ("€uro", 1), ("°C ±", 1), ("é", 50_000)])
def test_a_single_accent_anywhere_decides_the_encoding(read, encoding, name, cell, above):
    content = f"{name},n\n" + "a,1\n" * above + f"{cell},2"
    assert read(content.encode(encoding)).frame[name].iloc[-1] == cell


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_must_be_named(columns, encoding):
    for content in saved(), "a,b\n1,2\n":
        with pytest.raises(DataError, match="--encoding"):
            columns(content.encode(encoding))
    assert columns(saved().encode(encoding), encoding=encoding) == TABLE


def test_other_encodings_must_be_named(columns):
    content = "город,n\nМосква,1\nКазань,2\n".encode("cp1251")
    with pytest.raises(DataError, match="--encoding"):
        columns(content)
    assert columns(content, encoding="cp1251") == {"город": ["Москва", "Казань"], "n": [1, 2]}


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zipped])
def test_compression(columns, compress):
    assert columns(compress(saved().encode())) == TABLE


def test_types(read):
    assert list(read(saved()).frame.dtypes) == [np.int64, np.float64, object, object]


def test_notes_say_how_the_file_was_read(read):
    content = "Survey\n" + saved(";", ",") + ";;;\n"
    assert read(gzip.compress(content.encode("cp1252"))).notes == (
        "compressed",
        "Windows-1252 (a guess; --encoding overrides it)",
        "separated by ';'",
        "skipped 1 line above the table, from 'Survey'",
        "header on line 2",
        "skipped 1 empty row",
        "decimal commas",
        "2 missing values",
    )


def test_given_separator(columns):
    assert columns(saved("~"), separator="~") == columns(saved("§"), separator="§") == TABLE
    assert columns(saved("\t"), separator="tab") == TABLE


def test_quoted_cells_keep_their_content_and_line_breaks_are_noted(read):
    table = read('n,text\n1,"a, ""b"""\n2,"c\n\n3,d"\n4,5" disk\n')
    assert table.frame["text"].tolist() == ['a, "b"', "c\n\n3,d", '5" disk']
    assert "1 row with a line break inside a cell" in table.notes


def test_a_gap_in_a_single_column_is_a_row(columns):
    assert columns('y\n1\n""\n0\n') == {"y": [1, None, 0]}


def test_a_single_column_with_decimal_commas(columns):
    assert columns("x\n1,5\n3,25\n") == {"x": [1.5, 3.25]}
    assert columns("1,5\n3,25\n", decimal=",") == {"1": [1.5, 3.25]}
    assert columns("1,5\n3,25\n") == {"1": [1, 3], "2": [5, 25]}
