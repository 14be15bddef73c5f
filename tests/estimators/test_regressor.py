import jax
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from sklearn.utils.estimator_checks import parametrize_with_checks

from pbjax import Ledger
from pbjax.estimators import PACBayesClassifier, PACBayesRegressor
from pbjax.estimators import _regressor as regressor
from pbjax.models._regression import clipped_mean, error_moment


def draw(n, seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, size=(n, 2))
    return X, 50 + 15 * np.sin(2 * X[:, 0]) + rng.uniform(-20, 20, n)


X, Y = draw(1000, 0)


@pytest.mark.filterwarnings("default::UserWarning")
@parametrize_with_checks([PACBayesRegressor()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("centre", [-9, -0.02, 0.3, 0.97, 1.2])
@pytest.mark.parametrize("noise", [1e-6, 0.05])
def test_closed_forms_match_quadrature(x64, centre, noise):
    def expected(f, target=0.5):
        kinks = np.clip((np.array([0, target, 1]) - centre) / noise, -9, 9)
        integrand = lambda z: f(np.clip(centre + noise * z, 0, 1)) * np.exp(-z * z / 2)  # noqa: E731
        return integrate.quad(integrand, -10, 10, points=kinks, epsabs=1e-14)[0] / np.sqrt(
            2 * np.pi
        )

    assert clipped_mean(np.array(centre), noise) == pytest.approx(expected(float), abs=1e-13)
    for target, power in [(0.0, 1), (0.3, 1), (0.3, 2), (0.95, 4), (1.0, 4)]:
        found = jax.jit(error_moment, static_argnums=3)(centre, noise, target, power)
        truth = expected(lambda x, t=target, p=power: abs(x - t) ** p, target)
        assert float(found) == pytest.approx(truth, abs=1e-13)


def test_the_recorded_variance_covers_that_of_drawn_hypotheses(x64):
    rng = np.random.default_rng(0)
    groups, (centres, targets) = np.arange(512) // 4, rng.uniform(0.45, 0.55, (2, 512))
    columns = np.zeros((512, 1)), centres, targets, groups, np.full(512, 0.25)
    bet, bernstein = (
        regressor._Goal(0.05, 0.5, 1, theorem).evidence(*columns)
        for theorem in ("best", "empirical_bernstein")
    )
    risk, square, variance = bet.risk, bet.statistics["curvature"], bernstein.statistics["variance"]
    # The noise is shared within a group, which is the worst case.
    draws = centres + 0.05 * rng.normal(size=(4000, 128))[:, groups]
    losses = abs(draws - targets).reshape(4000, 128, 4).mean(axis=2)
    assert float(risk) == pytest.approx(losses.mean(), rel=0.01)
    assert 1 < square / np.mean(losses**2) < 2
    assert 1 < variance / losses.var(axis=1, ddof=1).mean() < 3


@pytest.mark.parametrize(("loss", "power"), [("absolute", 1), ("squared", 2)])
def test_the_bound_covers_the_error_of_predict_in_the_targets_units(loss, power):
    model = PACBayesRegressor(target_range=(15, 85), loss=loss, random_state=0).fit(X, Y)
    (fresh, targets), c = draw(20_000, 1), model.certificate_
    error = np.mean(abs(model.predict(fresh) - targets) ** power)
    assert error < c.bound <= model.untrained_bound_ < (1.5 if power == 1 else 2.5) * error
    assert c.empirical_risk == pytest.approx(error, rel=0.1)
    assert c.verify() and (c.n, c.loss_range, c.ledger.choices) == (
        500,
        (0, 70**power),
        {"keeping the prior": 1},
    )


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "power"), [("absolute", 1), ("squared", 2)])
def test_a_prior_that_is_kept_has_the_bound_of_one_bet_on_its_predictions(loss, power, monkeypatch):
    blocks, honest = [], regressor.certify_bet
    monkeypatch.setattr(regressor, "certify_bet", lambda *a: blocks.append(a[2]) or honest(*a))
    model = PACBayesRegressor(target_range=(15, 85), loss=loss).fit(X, Y)
    losses = (abs(model.predict(X) - Y)[blocks[0].index] / 70) ** power
    for found, delta in ((model.certificate_, 0.95 * 0.05), (model.holdout_, 0.05)):
        lam = found.parameters["lam"]
        limit = (1 - stats.gmean(1 - lam * losses) * delta ** (1 / 500)) / lam
        assert found.bound == pytest.approx(70**power * limit, rel=1e-7) and found.verify()
    for other in ("seeger", "empirical_bernstein", "kl_variance"):
        assert found.bound < model.set_params(bound=other).fit(X, Y).certificate_.bound


def test_a_posterior_that_moves_is_certified_as_it_stands(monkeypatch):
    """With a prior that has learned nothing, the posterior must pay for all that it gains."""
    learn = regressor._ridge.fit_regressor
    monkeypatch.setattr(
        regressor._ridge, "fit_regressor", lambda *a: (learn(*a)[0].times(0), 0.5, np.full(9, 0.3))
    )
    monkeypatch.setattr(regressor, "_NOISE", 1)
    honest = Ledger.keeping_prior
    monkeypatch.setattr(Ledger, "keeping_prior", lambda own: (Ledger.of(1e-11), honest(own)[1]))
    targets = 15 * np.sin(2 * X[:, 0])
    model = PACBayesRegressor(target_range=(-15, 15), random_state=0).fit(X, targets)
    shift, c, fresh = model._trained.shift, model.certificate_, draw(5000, 1)[0]
    square = (
        shift.coefficients.T @ shift.kernel(shift.landmarks, shift.landmarks) @ shift.coefficients
    )
    assert c.kl == pytest.approx(square.item() / 2, rel=1e-3) and c.kl > 1
    error = np.mean(abs(model.predict(fresh) - 15 * np.sin(2 * fresh[:, 0])))
    assert error < c.bound < model.untrained_bound_
    assert c.ledger.choices == {"keeping the trained posterior": 20} and c.verify()


def test_pure_noise_is_never_certified_below_its_best_error():
    rng = np.random.default_rng(0)
    model = PACBayesRegressor(target_range=(0, 1), delta=0.2, random_state=0)
    limits = [
        model.fit(rng.normal(size=(120, 8)), rng.random(120)).certificate_.bound for _ in range(20)
    ]
    assert np.sum(np.less(limits, 0.25)) <= stats.binom.ppf(0.99, 20, 0.2)


def test_copies_in_a_group_count_once():
    rows = np.repeat(np.arange(100), 5)
    c = PACBayesRegressor(target_range=(15, 85)).fit(X[rows], Y[rows], groups=rows).certificate_
    assert c.n == 50 and c.empirical_risk > 5 and c.quantity.endswith("per group")


def test_a_saved_model_predicts_the_same(tmp_path):
    frame = pd.DataFrame({"x": X[:, 0], "sign": np.where(X[:, 1] > 0, "up", None)})
    model = PACBayesRegressor(target_range=(15, 85), kernel="linear").fit(frame, Y)
    model.save(tmp_path / "model")
    loaded = PACBayesRegressor.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(frame), model.predict(frame))
    assert (loaded.certificate_, loaded.holdout_) == (model.certificate_, model.holdout_)
    with pytest.raises(ValueError, match="holds a pbjax regressor"):
        PACBayesClassifier.load(tmp_path / "model")


def test_the_released_format_opens(frozen):
    model, table = (
        PACBayesRegressor.load(frozen / "regressor-v1.pbjax"),
        pd.read_csv(frozen / "regressor-v1.csv"),
    )
    np.testing.assert_allclose(model.predict(table.iloc[:, :-1]), table["prediction"], rtol=1e-9)
    assert model.certificate_.verify() and model.holdout_.verify()


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"target_range": (30, 85)}, Y, r"y must be in target_range, \[30.0, 85.0\]"),
        ({"target_range": (1, 1)}, Y, "low < high"),
        ({"loss": "huber"}, Y, "loss must be one of"),
        ({}, Y.astype(str), "y must be a real number"),
        ({}, 1e300 * Y, "rescale it"),
    ],
)
def test_bad_input(settings, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PACBayesRegressor(**settings).fit(X, y)
