import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pbjax import Certificate
from pbjax.estimators import PACBayesRegressor
from pbjax.models.finite import select


@pytest.fixture
def losses(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).beta([1, 2, 3], 5, (300, 3)).round(3) * 5)
    table.columns = ["=SUM(A1)", "second", "third"]
    table.assign(id=[f"q{k // 2}" for k in range(300)]).to_csv(tmp_path / "losses.csv", index=False)
    return table


def test_select_prints_the_librarys_certificates_and_writes_the_weights(pbjax, losses):
    line, found = (
        "select losses.csv --losses --range 0 5 --independent",
        select(losses, loss_range=(0, 5)),
    )
    result = pbjax(f"{line} --json --weights weights.csv")
    assert Certificate.from_json(result.out).bound == pytest.approx(found.certificate.bound)
    weights = pd.read_csv("weights.csv")
    assert weights.model[0] == "'=SUM(A1)" and weights.weight.tolist() == pytest.approx(
        found.weights
    )
    single = pbjax(f"{line} --single")
    assert "is for the single best model" in single.text and "occam" in single.out


def test_losses_that_are_declared_zero_or_one_get_the_exact_tail(pbjax, losses):
    (losses > 2).astype(int).set_axis(list("abc"), axis=1).to_csv("errors.csv", index=False)
    line = "select errors.csv --losses --range 0 1 --single --json"
    plain, exact = (Certificate.from_json(pbjax(line + x).out) for x in ("", " --zero-one"))
    assert exact.bound < plain.bound and exact.verify()
    assert "at an end" in pbjax("select losses.csv --losses --range 0 5 --group id --zero-one").err


def test_select_counts_groups(pbjax, losses):
    result = pbjax("select losses.csv --losses --range 0 5 --group id --json")
    assert Certificate.from_json(result.out).n == 150


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("select losses.csv --range 0 5", "pass --scores if higher is better"),
        ("select losses.csv --losses --group id --independent", "not allowed with"),
        ("select losses.csv --losses", "outside --range 0 1 (a column that is no model's"),
        ("select losses.csv --losses --range 5 0", "--range must be (low, high)"),
        ("select losses.csv --losses --range 0 5 --group id --bound x", "bound must be one of"),
        ("select losses.csv --losses --weights losses.csv", "would overwrite the data"),
        (
            "select data.csv --losses --range -9 9 --drop code --drop label",
            "'weight' is missing in data row",
        ),
        ("certify data.csv --task regression", "needs --range LO HI"),
        ("certify data.csv --range 0 1", "--range needs --task regression"),
        ("certify data.csv --task regression --range 0 1", "'label' must hold numbers"),
        ("certify data.csv --task regression --range 0 1 --target größe", "in data row 2, outside"),
        ("certify data.csv --task regression --range 0 1 --prior sequential", "a learned prior"),
        ("certify data.csv --task regression --range 0 1 --predictor gibbs", "needs --prior"),
        ("certify data.csv --prior sequential --predictor deterministic", "gibbs"),
    ],
)
def test_bad_input(pbjax, losses, frame, line, message):
    result = pbjax(line)
    assert result.status == 2 and message in result.text.replace('"', "'")


def test_a_regressor_without_a_range_predicts_and_has_nothing_to_verify(pbjax, frame):
    PACBayesRegressor(random_state=0).fit(frame[["code"]], frame["größe"]).save("model")
    assert len(pbjax("predict model data.csv").out.split()) == 201
    assert "has no certificate" in pbjax("verify model").err


def test_regression_from_a_table_to_predictions(pbjax, frame):
    result = pbjax("certify data.csv --task regression --range -5 5 --target größe --save model")
    assert (
        "true mean absolute error" in result.text
        and "no better than predicting a constant" in result.text
    )
    assert "verified" in pbjax("verify model").text and Path("model").exists()
    printed = pd.read_csv(io.StringIO(pbjax("predict model data.csv").out)).prediction
    features = frame.drop(columns="größe")
    model = PACBayesRegressor(target_range=(-5, 5), random_state=0).fit(features, frame["größe"])
    np.testing.assert_allclose(printed, model.predict(features), rtol=1e-9)
