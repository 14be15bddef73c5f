"""Numbers keep their value, and what is ambiguous is refused."""

import numpy as np
import pytest

from pbjax.data import DataError

PAST_THE_SAMPLE = 1200


def column(*cells):
    return "n\tx\n" + "".join(f"0\t{cell}\n" for cell in cells)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mark", ".,")
@pytest.mark.parametrize("largest", [12, 300])  # beyond 2**53, cells are parsed one by one
def test_floats_round_trip(columns, mark, largest):
    rng = np.random.default_rng(0)
    values = [*(rng.normal(size=2000) * 10 ** rng.uniform(-300, largest, 2000)).tolist(), 5e-324]
    assert columns(column(*values).replace(".", mark))["x"] == values


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "2"], [1234.5, 2]),
        (["1.234,5", "2"], [1234.5, 2]),
        (["1.234", "2,5"], [1234, 2.5]),
        (["1 234,5", "2"], [1234.5, 2]),
        (["$1.50", "$2"], [1.5, 2]),
        (["5%", "7.5%"], [0.05, 0.075]),
        (["(1.5)", "2"], [-1.5, 2]),
        (["1.5", "-", "null", "None"], [1.5, None, None, None]),
        ([2**63 - 1, 1], [2**63 - 1, 1]),
        ([2**53 + 1, "NA", 1], [str(2**53 + 1), None, "1"]),
        ([2, "more", 4, 2, "more", 4], ["2", "more", "4", "2", "more", "4"]),
        ([1, "none", 2, 1, "none", 2], ["1", "none", "2", "1", "none", "2"]),
        (["True", "False"], ["True", "False"]),
        (["+", "-", "-"], ["+", "-", "-"]),
        (["-", "-"], ["-", "-"]),
    ],
)
def test_cells(columns, cells, expected):
    assert columns(column(*cells), header=True)["x"] == expected


@pytest.mark.parametrize("before", [0, PAST_THE_SAMPLE])
@pytest.mark.parametrize("cell", ["2.345", "2,345"])
def test_three_digits_after_a_mark_need_a_flag(columns, cell, before):
    content = "a;b\n" + "1;1\n" * before + f"2;{cell}\n"
    with pytest.raises(DataError, match="decimal mark or a thousands separator"):
        columns(content)
    assert {columns(content, decimal=mark)["b"][-1] for mark in ".,"} == {2.345, 2345}


@pytest.mark.parametrize("before", [1, PAST_THE_SAMPLE])
def test_mixed_decimal_marks_are_refused(read, before):
    with pytest.raises(DataError, match=r"'2,5'.*--decimal"):
        read(column(*["1.5"] * before, "2,5"))


@pytest.mark.parametrize("cell", ["inf", "-Infinity", "1e999"])
def test_infinite_values_are_located(read, cell):
    with pytest.raises(DataError, match="line 3, column 'x': the value is infinite"):
        read(column(1.5, cell, 2))


def test_a_stray_word_is_located_unless_the_column_is_text(columns):
    content = column(*range(20), "#DIV/0!", 5)
    with pytest.raises(DataError, match="line 22, column 'x': '#DIV/0!' is not a number"):
        columns(content)
    assert columns(content, text=["x"])["x"][-2:] == ["#DIV/0!", "5"]


@pytest.mark.parametrize(("cell", "value"), [("0.5", 0.5), ("0,5", 0.5), ("null", None)])
def test_a_late_fraction_or_gap_keeps_its_value(columns, cell, value):
    start = [1] * PAST_THE_SAMPLE
    assert columns(column(*start, cell, 2.0 if value is None else 2))["x"] == [*start, value, 2]


def test_blocks_of_different_types_are_joined_exactly(columns, monkeypatch):
    monkeypatch.setattr("pbjax.data._delimited._BLOCK_LENGTH", 1)
    assert columns(column(1, 2.5, "NA"))["x"] == [1, 2.5, None]
    assert columns(column(2**53 + 1, "1.0"))["x"] == [2**53 + 1, 1]
    assert columns(column(*"123456", *"abcdefg"))["x"] == list("123456abcdefg")


@pytest.mark.parametrize("cell", ["007", "True", "0x10", "1e", str(2**63)])
def test_a_column_that_turns_out_to_be_text_keeps_its_cells_as_written(columns, monkeypatch, cell):
    monkeypatch.setattr("pbjax.data._delimited._BLOCK_LENGTH", 500)
    cells = [*["01"] * PAST_THE_SAMPLE, *[cell] * 200, *["x"] * 200]
    assert columns(column(*cells))["x"] == cells
