import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from pbjax.estimators import PACBayesClassifier

REPEATABLE = [
    "check_classifier_data_not_an_array",
    "check_classifiers_train",
    "check_estimators_pickle",
    "check_fit_idempotent",
    "check_supervised_y_2d",
]


def exemptions(model):
    return dict.fromkeys(REPEATABLE, "it draws afresh") if model.predictor == "gibbs" else {}


@pytest.mark.filterwarnings("default::UserWarning")
@parametrize_with_checks(
    [PACBayesClassifier(), PACBayesClassifier(predictor="gibbs")], expected_failed_checks=exemptions
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module")
def table():
    """The label needs a category, a number and a gap, and is otherwise free of noise."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "colour": rng.choice(["red", "green", None], 500),
            "size": pd.array(rng.integers(0, 10, 500) * 10**6, "Int64"),
            "gap": np.where(rng.random(500) < 0.3, np.nan, 1.0),
            "code": pd.Categorical(rng.integers(3, size=500)),
            "flag": rng.random(500) < 0.5,
            "name": [f"person {i}" for i in range(500)],
        }
    )
    y = np.where((frame.colour == "red") ^ (frame["size"] > 4e6), "yes", "no")
    return frame, np.where(frame.gap.isna(), "unknown", y)


@pytest.mark.filterwarnings("ignore:Column 'name' is text that seldom recurs")
def test_a_raw_table_needs_no_preparation(table):
    frame, y = table
    model = PACBayesClassifier(random_state=0).fit(frame, y)
    assert model.certificate_.bound < 0.12 and model.score(frame, y) > 0.95
    strange = frame.assign(colour="blue", code=7.0, size=pd.NA)
    with pytest.warns(
        UserWarning,
        match="100% of column 'co(lour|de)' is not among the categories|'size' is empty",
    ):
        assert set(model.predict(strange)) <= set(y)
    assert (
        model.predict(frame.assign(code=frame.code.astype(float))) == model.predict(frame)
    ).all()


def test_a_list_of_mixed_rows_is_read_like_a_frame(table):
    frame, y = table[0][["colour", "gap"]].fillna({"colour": "none"}), table[1]
    model = PACBayesClassifier(random_state=0)
    assert model.fit(frame.to_numpy().tolist(), y).certificate_ == model.fit(frame, y).certificate_


@pytest.mark.filterwarnings("ignore:Column 'name' is text that seldom recurs")
def test_the_seed_alone_decides_the_certificate(table):
    first = PACBayesClassifier(random_state=1).fit(*table).certificate_
    with jax.enable_x64(True):
        assert PACBayesClassifier(random_state=1).fit(*table).certificate_ == first
    assert PACBayesClassifier(random_state=2).fit(*table).certificate_ != first


def test_the_linear_kernel_is_linear_in_the_columns():
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(200, 2))
    model = PACBayesClassifier(kernel="linear", random_state=0).fit(X, np.log(X).sum(axis=1) > 0)
    line = np.linspace(-20, 20, 2001)[:, None] * rng.normal(size=(50, 1, 2)) + 1
    crossings = np.diff(model.predict(line.reshape(-1, 2)).reshape(50, -1), axis=1).sum(axis=1)
    assert crossings.max() == 1


@pytest.mark.slow
@pytest.mark.parametrize("prior", ["learned", "origin", "sequential"])
@pytest.mark.parametrize("X", [[[0.0], [1.0]], [[np.nan]] * 6, [["a"]] * 6])
def test_hopeless_data_gets_an_honest_certificate(prior, X):
    model = PACBayesClassifier(prior=prior, predictor="gibbs", random_state=0)
    certificate = model.fit(X, np.arange(len(X)) % 2).certificate_
    assert certificate.bound > 0.5 and certificate.verify()


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"delta": 1}, {}, "delta must be strictly between 0 and 1"),
        ({"kernel": "sigmoid"}, {}, "kernel must be one of"),
        ({"prior": "sequential"}, {}, "predictor must be 'gibbs'"),
        ({"scales": (0, [1, 2, 3])}, {}, "each one number or a list of 2"),
        ({"scales": (0, [1, 0])}, {}, "high ≤ low for the column at index 1"),
        ({"classes": [0, 2]}, {}, "y holds 1, which is not among the declared"),
        ({}, {"X": [[1, np.inf]] * 4}, "column 1 is infinite"),
        ({}, {"y": [1, 1, 1, 1]}, "one class"),
        ({}, {"y": ["a", "b", None, "a"]}, "y is missing"),
        ({}, {"y": ["a", "b", 1, "a"]}, "mixes text and numbers"),
        ({}, {"y": [0.1, 0.2, 0.3, 0.4]}, "continuous"),
        ({}, {"groups": [1, 1, 1, 1]}, "one group"),
        ({}, {"groups": [1, 2]}, "each of the 4 rows"),
    ],
)
def test_bad_input_is_named(settings, changes, message):
    arguments = {"X": np.eye(4, 2), "y": [0, 1, 0, 1]} | changes
    with pytest.raises(ValueError, match=message):
        PACBayesClassifier(**settings).fit(**arguments)


def test_durations_are_refused_by_name():
    frame = pd.DataFrame({"day": pd.timedelta_range(0, periods=4)})
    with pytest.raises(TypeError, match="column 'day' holds timedelta"):
        PACBayesClassifier().fit(frame, [0, 1, 0, 1])
