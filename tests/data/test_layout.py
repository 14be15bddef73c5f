"""Telling data from headers, titles, row labels and totals."""

import io

import numpy as np
import pandas as pd
import pytest

from pbjax.data import DataError

ROWS = "1.5,2\n3.5,4\n5.5,7\n2.5,9\n"
AB = {"a": [1.5, 3.5, 5.5, 2.5], "b": [2, 4, 7, 9]}


@pytest.mark.parametrize(
    "content",
    [
        "red,cat\nblue,dog\ngreen,bird\n",
        "2019,2020,2021\n5,6,7\n8,1,3\n",
        "0,1,2,3\n5,6,7,1\n8,1,3,0\n",
    ],
)
def test_an_ambiguous_first_row_needs_a_flag(read, content):
    with pytest.raises(DataError, match=r"line 1 .* pass --header or --no-header"):
        read(content)
    assert list(read(content, header=True).frame) == content.split()[0].split(",")
    assert len(read(content, header=False).frame) == 3


def test_columns_of_years_are_data(read):
    assert len(read("1990,1995,2001\n1980,1999,2020\n").frame) == 2


@pytest.mark.parametrize("header", ["", "cap,odor\n"])
def test_text_is_a_header_unless_it_recurs(read, header):
    table = read(header + "flat,foul\nbell,none\nflat,none\n" * 5)
    assert (len(table.frame), table.has_header) == (15, bool(header))


def test_expected_names_settle_the_header(read):
    content = "colour,pet\nblue,dog\ngreen,bird\n"
    assert read(content, expected=["colour", "pet"]).has_header
    assert not read(content, expected=["size", "shape"]).has_header


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
def test_header_of_numpy_savetxt(columns, delimiter):
    file = io.StringIO()
    np.savetxt(file, np.transpose(list(AB.values())), header=f"a{delimiter}b", delimiter=delimiter)
    assert columns(file.getvalue()) == AB


def test_a_hash_can_belong_to_a_name(columns):
    assert list(columns("# of rooms,b\n" + ROWS)) == ["# of rooms", "b"]
    assert list(columns("#,b\n" + ROWS)) == ["#", "b"]


def test_a_comment_as_wide_as_the_header_is_skipped(columns):
    assert columns("# made by me, today\na,b\n" + ROWS) == AB


def test_a_title_above_rows_without_a_header(columns):
    assert list(columns("Survey,\n" + ROWS).values()) == list(AB.values())


@pytest.mark.parametrize("header", [None, False])
def test_a_sparse_first_row_is_not_dropped_as_a_title(columns, header):
    rows = "blue,1,2\ngreen,3,4\nblue,5,6\n"
    with pytest.raises(DataError, match=r"line 1 .* could be a title or data"):
        columns("red,,\n" + rows, header=header)
    assert columns("red,NA,NA\n" + rows, header=False)["1"] == ["red", "blue", "green", "blue"]


@pytest.mark.parametrize("header", [None, True])
def test_names_above_unquoted_decimal_commas_are_not_a_title(read, header):
    with pytest.raises(DataError, match=r"line 1 .* has 2 cells above rows of 4"):
        read("a,b\n1,5,2,5\n2,5,3,5\n", header=header)


@pytest.mark.parametrize("units", ["kg,cm", "-,-", "---,---"])
def test_a_row_of_units_is_refused(read, units):
    with pytest.raises(DataError, match=r"line 2 .* row of units"):
        read(f"a,b\n{units}\n{ROWS}")


@pytest.mark.parametrize("header", ["a,b", "0,1"])
def test_joined_files_lose_only_their_repeated_header(read, header):
    table = read(f"{header}\n1.5,2.5\n3.5,4.5\n5.5,0.5\n" * 2)
    assert table.frame.to_numpy().tolist() == [[1.5, 2.5], [3.5, 4.5], [5.5, 0.5]] * 2
    assert "skipped 1 repeated header" in table.notes


@pytest.mark.parametrize("content", ["0,1,2\n0,1,2\n1,1,0\n0,1,2\n", "a,b\na,b\nb,a\na,b\n"])
def test_data_equal_to_the_header_is_kept(read, content):
    rows = [line.split(",") for line in content.split()[1:]]
    assert read(content, header=True).frame.astype(str).to_numpy().tolist() == rows


def test_row_labels_of_pandas_and_r_are_left_out(columns):
    assert columns(pd.DataFrame(AB).to_csv()) == AB
    assert columns(pd.DataFrame(AB, index=[1, 2, 3, 4]).to_csv(sep=" ", index_label=False)) == AB


def test_blank_and_repeated_names(columns):
    assert columns("a,,a\n1,2,3\n4,5,6\n") == {"a": [1, 4], "2": [2, 5], "a (2)": [3, 6]}


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("Total,10,14", "line 6 looks like a totals row"),
        ("Source: a survey,,", "line 6 looks like a footnote"),
        ("e,1", "line 6 has 2 cells"),
        ("e,1,2,3", "line 6 has 4 cells"),
        ('"e,1,2', "line 6 opens a quote"),
    ],
)
def test_a_last_row_that_does_not_fit_is_refused(read, last, message):
    with pytest.raises(DataError, match=message):
        read(f"name,x,y\na,1,2\nb,2,3\nc,3,4\nd,4,5\n{last}\n")


@pytest.mark.parametrize(
    ("text", "last"),
    [
        ("grade,score\ngood,9\npoor,1\ngood,8\npoor,2\naverage,5\n", ["average", 5]),
        ("size,bytes\n" + "".join(f"{2**k},{8 * 2**k}\n" for k in range(12)), [2048, 16384]),
        ("kind,x,y\na,1,2\nb,2,3\na,3,4\nc,NA,NA\n", ["c", None, None]),
    ],
)
def test_a_last_row_that_only_looks_like_a_footer_can_be_kept(columns, text, last):
    with pytest.raises(DataError, match="pass --keep-last"):
        columns(text)
    assert [cells[-1] for cells in columns(text, keep_last=True).values()] == last
