"""Published data sets, against pandas and scikit-learn."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

from pbjax.data import DataError, load_example, read_table

DATA = Path(__file__).parents[3] / "shared" / "data"
NAMES = [
    *("concrete", "letter", "mushroom", "obd_bts", "obd_random", "optdigits"),
    *("parkinsons", "pima", "ringnorm", "spambase", "waveform", "winequality"),
]


@pytest.mark.parametrize("name", NAMES)
def test_agrees_with_pandas_with_and_without_the_header(read, name):
    path = DATA / f"{name}.csv.gz"
    if not path.exists():
        pytest.skip(f"shared/data/{path.name} is absent")
    expected = pd.read_csv(path, na_values="?")
    named = read_table(path).frame
    bare = read(gzip.decompress(path.read_bytes()).partition(b"\n")[2]).frame
    assert named.equals(bare.set_axis(named.columns, axis=1))
    assert list(named) == list(expected)
    for column, values in expected.items():
        if pd.api.types.is_numeric_dtype(values):
            # Before 3.1, pandas' default parser is not exact.
            np.testing.assert_allclose(named[column], values, rtol=1e-12)
        else:
            assert named[column].tolist() == [None if pd.isna(v) else v for v in values]


@pytest.mark.parametrize("name", ["digits", "iris", "wine", "breast_cancer"])
def test_examples(name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    frame = load_example(name).frame
    np.testing.assert_array_equal(frame.drop(columns="label"), x)
    np.testing.assert_array_equal(frame["label"], y)


def test_unknown_example():
    with pytest.raises(DataError, match="the examples are 'digits', 'iris'"):
        load_example("mnist")
