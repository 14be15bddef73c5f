import io

import numpy as np
import pytest
from scipy.io import arff

from pbjax.data import DataError

HEADER = "@relation r\n@attribute x real\n@attribute class {EU,NA,'far east'}\n@data\n"


def test_dense_rows_agree_with_scipy(read):
    rng = np.random.default_rng(0)
    rows = [f"{rng.normal()!r},{rng.choice(['EU', 'NA'])}\n" for _ in range(50)]
    content = "% A comment\n" + HEADER + "1,'far east'\n" + "".join(rows) + "?,EU\n"
    expected, _ = arff.loadarff(io.StringIO(content))
    frame = read(content).frame
    np.testing.assert_array_equal(frame["x"], expected["x"])
    assert frame["class"].tolist() == expected["class"].astype(str).tolist()


def test_sparse_rows_default_to_zero_and_the_first_declared_value(columns):
    assert columns(HEADER + "{0 1.5}\n{1 'far east'}\n{}\n{0 ?, 1 ?}\n") == {
        "x": [1.5, 0, 0, None],
        "class": ["EU", "far east", "EU", None],
    }


def test_declared_numbers_stay_text(columns):
    assert columns("@RELATION r\n@ATTRIBUTE 'a b' {0,1}\n@DATA\n1\n0\n") == {"a b": ["1", "0"]}


def test_strings_keep_their_content_and_their_rows(columns):
    content = "@relation r\n@attribute s string\n@data\n''\n'it\\'s 5 %, ok'\n?\n"
    assert columns(content) == {"s": [None, "it's 5 %, ok", None]}


def test_a_comment_may_end_a_line(columns):
    assert columns(HEADER + "1,EU % isn't sure\n") == {"x": [1], "class": ["EU"]}


def test_a_comma_may_end_a_row(columns):
    assert columns(HEADER + "1,EU,\n") == {"x": [1], "class": ["EU"]}


def test_an_unsupported_type_is_located(read):
    with pytest.raises(DataError, match=r"line 2: .* no ARFF attribute of a supported type"):
        read("@relation r\n@attribute update relational\n@data\n1\n")


def test_text_columns_are_not_checked(columns):
    assert columns(HEADER + "01,US\n", text=["x", "class"]) == {"x": ["01"], "class": ["US"]}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,E", "line 5, column 'class': 'E' is not among the declared values"),
        ("one,EU", "line 5, column 'x': 'one' is not a number"),
        ("inf,EU", "line 5, column 'x': the value is infinite"),
        ("1", "line 5 has 1 value where the header declares 2"),
        ("1,,EU", "line 5 has 3 values where the header declares 2"),
        ("{0 1, 0 2}", "line 5: ' 0 2' is not a new index"),
        ("{2 1}", "line 5: '2 1' is not a new index"),
        ("", "no data rows"),
    ],
)
def test_refusals(read, rows, message):
    with pytest.raises(DataError, match=message):
        read(HEADER + rows)
