import io

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from pbjax.data import DataError


@pytest.mark.parametrize("zero_based", [True, False])
def test_agrees_with_scikit_learn(read, zero_based):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 6)) * (rng.random((40, 6)) < 0.4)
    x[0] = 0
    file = io.BytesIO()
    dump_svmlight_file(x, rng.choice([-1, 1], 40), file, zero_based=zero_based, comment="made up")
    features, labels = load_svmlight_file(io.BytesIO(file.getvalue()))
    frame = read(file.getvalue()).frame
    assert list(frame) == [*(str(i + 1 - zero_based) for i in range(6)), "label"]
    np.testing.assert_array_equal(frame, np.column_stack([features.toarray(), labels]))


def test_expected_names_give_the_full_width(columns):
    found = columns("1 qid:7 2:0.5\n", expected=["1", "2", "3"])
    assert found == {"1": [0], "2": [0.5], "3": [0], "label": [1]}


def test_rows_may_lack_labels(columns):
    assert columns("1:0.5\n2:3\n") == {"1": [0.5, 0], "2": [0, 3]}


def test_times_of_day_are_not_pairs(columns):
    assert columns("10:30\n11:45\n", header=False) == {"1": ["10:30", "11:45"]}
    assert columns("id at\n1 10:30\n2 11:45\n") == {"id": [1, 2], "at": ["10:30", "11:45"]}


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ("My data", "line 1: 'data' is not a LIBSVM pair"),
        ("1 1:x", "line 1: '1:x' is not a LIBSVM pair"),
        ("1,2 1:1", "line 1 has several labels"),
        ("1 1:1 1:2", "line 1: '1:2' is not a LIBSVM pair of a new index"),
        ("1 1:inf", "line 1, column '1': the value is infinite"),
        ("1 99999999999:1", "limit of 50,000 columns"),
    ],
)
def test_refusals(read, first, message):
    with pytest.raises(DataError, match=message):
        read(f"{first}\n1 1:1\n0 2:3\n")
