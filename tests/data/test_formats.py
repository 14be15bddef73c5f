"""JSON Lines, workbooks of other programs, and the corners of other formats."""

import bz2
import gzip
import io
import lzma
import sys

import pandas as pd
import pytest
import xlwt

from pbjax.data import DataError, read_table

IS_NEW_PYTHON = sys.version_info >= (3, 14)
TABLE = {"name": ["a", "b", "a"], "mass": [1.5, 2.0, None], "count": [1, 2, 3]}


def test_json_lines_with_gaps_objects_lists_and_truths(columns):
    content = (
        '{"q": "a\\nb", "ok": {"x": true}, "v": 3.10}\n\n{"q": "ü", "v": null, "tags": ["k"]}\n'
    )
    expected = {
        "q": ["a\nb", "ü"],
        "ok.x": ["true", None],
        "v": [3.1, None],
        "tags": [None, '["k"]'],
    }
    assert columns(content) == columns(content.encode("utf-16")) == expected
    assert columns(f"# a run\n```json\n{content}```\n") == expected
    assert columns(content, text=["v"])["v"] == ["3.10", None]


@pytest.mark.parametrize("second", ['{"a": 1', "[1]", '{"a":' * 5000])
def test_a_bad_line_of_json_is_named(read, second):
    with pytest.raises(DataError, match="line 2 is not one whole JSON object"):
        read('{"a": 1}\n' + second)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{}\n{"a": 1, "b": 2}', {"a": [None, 1], "b": [None, 2]}),
        ('{"z": "02134"}\n{"z": "2134"}', {"z": ["02134", "2134"]}),
        ('{"z": "15"}\n{"z": 2.5}', {"z": [15, 2.5]}),
        ('{"a": [1, 2.5, "3", null]}', {"a": ['[1, 2.5, "3", null]']}),
        ('{"a": {"b": 1}, "a.b": 2}', {"a.b": [1], "a.b (2)": [2]}),
        ('{"a": true}\n{"a": 1}\n{"a": NaN}', {"a": ["true", "1", None]}),
        ('{"a": "\\ud83d\\ude00"}', {"a": ["😀"]}),
    ],
)
def test_json_values_keep_their_meaning(columns, content, expected):
    assert columns(content) == expected


def test_a_decimal_mark_applies_to_json_strings_and_never_to_json_numbers(columns):
    content = '{"v": "1,250", "w": 1.250}\n{"v": "2,500", "w": 2.500}\n'
    assert columns(content, decimal=",") == {"v": [1.25, 2.5], "w": [1.25, 2.5]}
    assert columns(content, decimal=".") == {"v": [1250, 2500], "w": [1.25, 2.5]}
    with pytest.raises(DataError, match="--decimal"):
        columns(content)


@pytest.mark.parametrize("second", [r'{"a": "\ud800"}', r'{"\uDC00": 1}', r'{"a": ["\ud800"]}'])
def test_a_lone_surrogate_is_located(read, second):
    with pytest.raises(DataError, match="line 2 holds a lone surrogate"):
        read('{"a": 1}\n' + second)


def test_too_many_lines_of_json_are_refused_before_any_is_parsed(read, monkeypatch):
    monkeypatch.setattr("pbjax.data._errors.MAX_ROWS", 3)
    with pytest.raises(DataError, match="limit of 3 rows"):
        read('{"a": \n' * 4)


def test_ods_and_xls(columns):
    pd.DataFrame(TABLE).to_excel(ods := io.BytesIO(), engine="odf", index=False, startrow=2)
    sheet = (book := xlwt.Workbook()).add_sheet("one")
    for k, (name, values) in enumerate(TABLE.items()):
        for row, value in enumerate([name, *values]):
            sheet.write(row, k + 1, value)
    book.save(xls := io.BytesIO())
    assert columns(ods.getvalue()) == columns(xls.getvalue()) == TABLE


@pytest.mark.parametrize("options", [{}, {"separator": "::"}])
def test_double_colons(columns, options):
    assert columns("1::7::5\n2::9::3\n", **options) == {"1": [1, 2], "2": [7, 9], "3": [5, 3]}


def test_an_extension_does_not_decide_the_compression(tmp_path):
    (tmp_path / "plain.gz").write_text("a,b\n1,2\n")
    (tmp_path / "packed.xz").write_bytes(gzip.compress(b"a,b\n1,2\n"))
    assert [read_table(file).frame.b[0] for file in tmp_path.iterdir()] == [2, 2]


@pytest.mark.parametrize("module", [gzip, bz2, lzma, "zstd"])
@pytest.mark.parametrize("chunk", [7, 2**20])
def test_every_stream_is_read_or_the_file_is_refused(read, monkeypatch, module, chunk):
    if module == "zstd":
        module = pytest.importorskip("compression.zstd" if IS_NEW_PYTHON else "backports.zstd")
    monkeypatch.setattr("pbjax.data._read._CHUNK", chunk)
    first, second = module.compress(b"x,y\n" + b"1,0\n" * 50), module.compress(b"3,1\n" * 50)
    for padding in b"", bytes(8):
        assert read(first + padding + second + padding).frame.y.tolist() == [0] * 50 + [1] * 50
    for broken in second[:-5], second[:1], b"?" + second[1:], second[:7] + b"?" + second[21:]:
        with pytest.raises(DataError, match="damaged"):
            read(first + broken)


def test_debts_in_brackets(columns):
    content = 'x,y\n$5.00,1\n"($1,200.50)",1\n$(3.00),1\n$ -,1\n'
    assert columns(content)["x"] == [5, -1200.5, -3, 0]


@pytest.mark.parametrize("word", ["0x10", "true", "2024-01-31", "10:30"])
def test_what_another_parser_would_convert_is_a_stray_word(read, word):
    with pytest.raises(DataError, match="is not a number"):
        read("a,b\n" + "".join(f"{k},1\n" for k in range(30)) + f"{word},1\n7,1\n")


def test_arff_values_lie_between_commas_tabs_or_spaces(columns):
    header = (
        "@relation r\n@attribute x real\n@attribute y real\n@attribute c {a,'?','b c'}\n@data\n"
    )
    rows = "1 2 a\n3\t 4\t'b c'\n5,6,a %why, not\n?,8,'?'\n9,?,?\n"
    assert columns(header + rows) == {
        "x": [1, 3, 5, None, 9],
        "y": [2, 4, 6, 8, None],
        "c": ["a", "b c", "a", "?", None],
    }


def test_a_precomputed_kernel_is_refused_and_indices_from_0_are_not(read):
    with pytest.raises(DataError, match="precomputed kernel"):
        read("1 0:1 1:4 2:1\n-1 0:2 1:1 2:9\n")
    assert read("1 0:3 1:4 2:1\n-1 0:2 1:1 2:9\n").frame.shape == (2, 4)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "row",
    [
        "7;2,5;ü",
        "",
        ";;",
        " ; ; ",
        "n;x;kind",
        "# note",
        '1;2;"a;b"',
        "?;NA;",
        "1;2;a;",
        "1;2",
        "1;oops;a",
        "1;2;\0",
    ],
)
def test_a_large_file_is_read_as_a_small_one_is(read, monkeypatch, row, end):
    def outcome():
        try:
            table = read(content.encode())
        except DataError as error:
            return str(error)
        return table.frame.to_csv(), [*table.frame.dtypes], table.notes

    rows = [f"{k % 7};{k},5;{'ab'[k % 2]}" for k in range(60)]
    content = end.join(["A title", "n;x;kind", *rows, row, *rows])
    small = outcome()
    monkeypatch.setattr("pbjax.data._delimited._BLOCK_LENGTH", 200)
    assert outcome() == small
