"""npz, Parquet and xlsx."""

import io
import pickle
import re
import sys
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from pbjax.data import DataError

TABLE = {"n": [1, 2, 3], "x": [0.1, None, -2.5e-7], "class": ["a", "b", None]}
ROWS = [list(TABLE), *zip(*TABLE.values(), strict=True)]


def npz(**arrays):
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()


def parquet(frame):
    return frame.to_parquet(engine="pyarrow")


def xlsx(**sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


@pytest.mark.parametrize("names", [("X", "y"), ("x_train", "y_train"), ("inputs", "answers")])
def test_npz_features_are_flattened_before_their_labels(read, names):
    x, y = np.random.default_rng(0).normal(size=(5, 2, 3)), np.arange(5)
    frame = read(npz(**dict(zip(names, (x, y), strict=True)))).frame
    assert list(frame) == [*"123456", "label"]
    np.testing.assert_array_equal(frame, np.column_stack([x.reshape(5, 6), y]))


def test_npz_arrays_beside_x_and_y_are_not_loaded(read):
    table = read(npz(X=[[1, 2], [3, 4]], y=[0, 1], names=np.array(["a", "b"], object)))
    assert table.frame.shape == (2, 3) and "did not read 'names'" in table.notes


def test_npz_vectors_are_named_columns(columns):
    assert columns(npz(y=[b"a", b"b"], age=[3, 4])) == {"age": [3, 4], "label": ["a", "b"]}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": np.ones((2, 2)), "y": np.ones(3)}, "'X' has 2 rows"),
        ({"X": np.ones((2, 2)), "y": np.eye(2)}, r"'y' has shape \(2, 2\)"),
        ({"a": np.ones((2, 2)), "b": np.ones((2, 2))}, "save them as X and y"),
        ({"X": np.ones((0, 2))}, "is empty"),
        ({"X": np.ones((2, 2), complex)}, "not real numbers"),
        ({"X": np.frombuffer(b"\xff" * 8, "U2")}, "text is not Unicode"),
        ({"X": [[1], [np.inf]]}, "row 2, column '1': the value is infinite"),
    ],
)
def test_npz_refusals(read, arrays, message):
    with pytest.raises(DataError, match=message):
        read(npz(**arrays))


class FailsWhenUnpickled:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


def test_nothing_is_unpickled(read):
    for content in npz(X=np.array([[FailsWhenUnpickled()]])), pickle.dumps(FailsWhenUnpickled()):
        with pytest.raises(DataError, match="never loaded"):
            read(content)


def test_parquet(columns):
    frame = pd.DataFrame(TABLE, index=[7, 3, 5])
    assert columns(parquet(frame)) == TABLE
    assert columns(parquet(frame.astype({"class": "category", "n": "Int8"}))) == TABLE


@pytest.mark.parametrize("index", [pd.Index([7, 3, 5]), pd.RangeIndex(2020, 2023)])
def test_parquet_named_index_comes_first(columns, index):
    found = columns(parquet(pd.DataFrame(TABLE, index=index.rename("year"))))
    assert list(found.items()) == [("year", list(index)), *TABLE.items()]


def test_parquet_checksums_are_checked_where_the_writer_left_them(read):
    options = {"compression": None, "write_statistics": False, "write_page_checksum": True}
    content = pd.DataFrame({"class": ["spam", "ham"]}).to_parquet(engine="pyarrow", **options)
    with pytest.raises(DataError, match=r"damaged.*checksum"):
        read(content.replace(b"spam", b"spat"))


def test_parquet_lists_of_one_length_are_that_many_columns(columns):
    content = parquet(pd.DataFrame({"e": [[0.5, 2], None, [1.5, 3]], "y": [1, 2, 3]}))
    expected = {"e.1": [0.5, None, 1.5], "e.2": [2, None, 3], "y": [1, 2, 3]}
    assert list(columns(content).items()) == list(expected.items())
    assert columns(content, text=["e"])["e"] == ["[0.5, 2.0]", None, "[1.5, 3.0]"]


@pytest.mark.parametrize("cells", [[[1], [2, 3]], [["a"], ["b"]], [{"k": 1}, {"k": 2}], [[], []]])
def test_other_nested_parquet_columns_must_be_left_out(columns, cells):
    content = parquet(pd.DataFrame({"x": cells, "y": [1, 2]}))
    with pytest.raises(DataError, match=r"column 'x' holds lists .* --drop"):
        columns(content)
    assert columns(content, text=["x"]) == {"x": [*map(str, cells)], "y": [1, 2]}


def test_parquet_keeps_long_integers_beside_a_gap(columns):
    frame = pd.DataFrame({"id": pd.array([2**53 + 1, None], "Int64"), "ok": [True, False]})
    assert columns(parquet(frame)) == {"id": [str(2**53 + 1), None], "ok": ["True", "False"]}


def test_xlsx_table_away_from_the_corner(columns):
    rows = [[None, "Survey"], [], *([None, *row] for row in ROWS)]
    assert columns(xlsx(Notes=[["See the next sheet"]], Data=rows)) == TABLE


def test_xlsx_sheets(columns):
    content = xlsx(Small=ROWS[:2], Large=ROWS)
    assert columns(content, sheet="large") == columns(content, sheet="2") == TABLE
    with pytest.raises(DataError, match="pick one with --sheet"):
        columns(content)
    with pytest.raises(DataError, match="the sheets are 'Small', 'Large'"):
        columns(content, sheet="Other")


@pytest.mark.parametrize(
    ("saved", "flag", "is_computed"),
    [("", "", False), ("0", "", False), ("2", 'fullCalcOnLoad="1"', False), ("2", "", True)],
)
def test_xlsx_formulas_must_have_been_computed(columns, saved, flag, is_computed):
    source = zipfile.ZipFile(io.BytesIO(xlsx(Data=[["a", "b"], [1, "=A2+1"]])))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as book:
        for name in source.namelist():
            text = re.sub("</f>.*?</c>", f"</f><v>{saved}</v></c>", source.read(name).decode())
            book.writestr(name, text.replace('fullCalcOnLoad="1"', flag))
    if is_computed:
        assert columns(file.getvalue()) == {"a": [1], "b": [2]}
    else:
        with pytest.raises(DataError, match="row 2 has a formula that may never have been"):
            columns(file.getvalue())


@pytest.mark.parametrize("options", [{}, {"decimal": ","}])
def test_a_typed_number_keeps_its_value_beside_decimal_commas(columns, options):
    numbers, texts = ["1.234", "2.5"], ["1,5", "2,25"]
    sheet = xlsx(Data=[["x", "t"], *zip(map(float, numbers), texts, strict=True)])
    for content in sheet, parquet(pd.DataFrame({"x": map(Decimal, numbers), "t": texts})):
        assert columns(content, **options) == {"x": [1.234, 2.5], "t": [1.5, 2.25]}


@pytest.mark.parametrize("module", ["python_calamine", "openpyxl", "pyarrow.parquet"])
def test_a_missing_reader_is_named(read, monkeypatch, module):
    content = {"openpyxl": xlsx(Data=ROWS), "pyarrow.parquet": b"PAR1\0"}
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DataError, match=f"needs {module[:6]}.*: pip install .* extra 'tables'"):
        read(content.get(module, b"\xd0\xcf\x11\xe0"))
