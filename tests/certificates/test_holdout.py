import exact
import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.tree import DecisionTreeClassifier

from pbjax import certify_holdout


def test_matches_the_clopper_pearson_limit():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(900, 2)), columns=["a", "b"])
    y = pd.Series(np.where(X.a + rng.normal(size=900) > 0, "yes", "no"))
    model = DecisionTreeClassifier(max_depth=2).fit(X[:300], y[:300])
    certificate = certify_holdout(model, X[300:], y[300:], delta=0.01, choices={"model": 2})
    errors = int((model.predict(X[300:]) != y[300:]).sum())
    limit = stats.binomtest(errors, 600, alternative="less").proportion_ci(0.995).high
    assert certificate.bound == pytest.approx(limit, rel=1e-9)
    assert (certificate.n, certificate.predictor, certificate.kl) == (600, "deterministic", 0)
    assert certificate.verify()


def test_a_group_counts_once_with_its_mean_loss():
    groups = ["big"] * 100 + [f"small {i}" for i in range(19)]
    y = np.array([1] * 50 + [0] * 69)
    certificate = certify_holdout(np.zeros_like, y, y, groups=groups)
    assert certificate.n == 20
    assert certificate.bound == pytest.approx(float(exact.kl_inverse(0.025, mpmath.log(20) / 20)))
    assert certificate.verify()


@pytest.mark.parametrize(
    ("predictions", "y", "message"),
    [
        ([0, 1], [0, 1, 1], "each of the 3 rows"),
        ([[0.2, 0.8]] * 2, [0, 1], "got shape"),
        ([0.2, 0.8], [0, 1], "fractions"),
        ([0, 1], ["0", "1"], "labels like"),
        ([0, 1], [0, np.nan], "y is missing"),
        (["a", "b"], ["a", np.nan], "y is missing"),
        (["a", "b"], pd.array(["a", None], "string"), "y is missing"),
        ([], [], "empty"),
    ],
)
def test_bad_labels(predictions, y, message):
    with pytest.raises(ValueError, match=message):
        certify_holdout(lambda _: np.array(predictions), None, y)
