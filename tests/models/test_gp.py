"""Fitted Gaussian processes, as functions, as an estimator and from the command line.

Most samples have 200 rows in the bound and two columns, so that they share compiled code.
"""

import io
import math
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from sklearn.gaussian_process.kernels import RBF

import pbjax as pb
from pbjax.cli import main
from pbjax.estimators import PACBayesRegressor, _regressor
from pbjax.models.gp import Process, SparsePosterior, fit_classifier, fit_regressor

RESERVED = 32


def draw(n, seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, size=(n, 2))
    return X, 50 + 15 * np.sin(2 * X[:, 0]) + rng.uniform(-3, 3, n)


def labels_of(X):
    return np.where(abs(X[:, 0]) > 1, "far", "near")


(X, Y), (NEW, NEW_Y), (MORE, MORE_Y) = draw(200, 0), draw(20_000, 1), draw(200 + RESERVED, 2)
CENTRE = Process(length=2, amplitude=20)


def banded(**options):
    return PACBayesRegressor(prior="origin", loss="band", band=5, **options)


@pytest.fixture(scope="module")
def gibbs():
    return fit_regressor(X, Y, band=5, prior=CENTRE, choices={"bands": 3})


@pytest.fixture(scope="module")
def estimator():
    return banded().fit(MORE, MORE_Y)


def moments_and_kl(posterior, X):
    """By dense algebra on the inducing values themselves, with no whitened coordinates."""
    prior = posterior.prior
    powers, kernel = 1 + np.broadcast_to(prior.warp, 2), RBF(prior.length)
    Z, X = (np.array([*map(stats.yeojohnson, A.T, powers)]).T for A in (posterior.inducing, X))
    gram = kernel(Z) + posterior.jitter * np.eye(len(Z))
    factor, gain = np.linalg.cholesky(gram), np.linalg.solve(gram, kernel(Z, X)).T
    root = factor @ (np.tril(posterior.lower, -1) + np.diag(np.exp(posterior.log_scale)))
    mean, covariance = factor @ posterior.mean, root @ root.T
    variances = 1 + np.sum(gain @ (covariance - gram) * gain, axis=1)
    ratio = np.linalg.solve(gram, covariance)
    kl = np.trace(ratio) + mean @ np.linalg.solve(gram, mean) - len(Z) - np.linalg.slogdet(ratio)[1]
    return prior.mean + prior.amplitude * gain @ mean, prior.amplitude * variances**0.5, kl / 2


def kl_bound(risk, kl, n, delta):
    xi = stats.binom.pmf(np.arange(n + 1), n, np.arange(n + 1) / n).sum()
    budget = (kl + math.log(xi / delta)) / n
    return optimize.brentq(
        lambda p: stats.entropy([risk, 1 - risk], [p, 1 - p]) - budget, risk, 1 - 1e-12
    )


def weight(steps, scales=(2,)):
    """That of whole steps on the grid, as the manual states it."""
    np.testing.assert_allclose(steps, np.round(steps), atol=1e-9)
    ends = np.add.outer([-0.5, 0.5], np.atleast_1d(steps))
    return np.mean([np.diff(stats.cauchy.cdf(ends, scale=s), axis=0).prod() for s in scales])


@pytest.mark.slow
def test_the_certificate_follows_from_the_posterior_and_the_place_of_its_prior(gibbs):
    certificate, prior = gibbs.certificate, gibbs.posterior.prior
    means, deviations, kl = moments_and_kl(gibbs.posterior, X)
    hits = stats.norm.cdf(Y + 5, means, deviations) - stats.norm.cdf(Y - 5, means, deviations)
    assert certificate.empirical_risk == pytest.approx(1 - hits.mean(), abs=1e-5)
    assert certificate.kl == pytest.approx(kl, rel=1e-6)

    # The lengths are a shared step and one for each column. The best way to split them is a floor.
    doublings, own = np.log2(np.broadcast_to(prior.length, 2) / 2), (1e-300, 1 / 32, 1 / 4, 1)
    shared = 2 * doublings[0] + 2 * np.arange(-9, 10)
    of_lengths = [weight(k) * weight(doublings - k / 2, own) for k in shared]
    of_rest = weight(math.log2(prior.amplitude / 20)) * weight(2 * prior.mean / prior.amplitude)
    of_rest *= weight(np.broadcast_to(prior.warp, 2), own)
    deltas = 0.05 / 3 * of_rest * np.array(of_lengths)
    delta = deltas[abs(deltas - certificate.ledger.delta()).argmin()]
    assert certificate.ledger.delta() == pytest.approx(delta, rel=1e-6)
    assert certificate.bound == pytest.approx(kl_bound(1 - hits.mean(), kl, 200, delta), abs=1e-4)
    assert certificate.verify() and certificate.bound < 0.35
    assert prior.length[1] > 2 * prior.length[0], "the second column is noise"


def test_a_gibbs_predictor_draws_afresh_from_its_marginals(gibbs):
    (values, spread), again = gibbs.predict(NEW, return_std=True), gibbs.predict(NEW)
    means, deviations, _ = moments_and_kl(gibbs.posterior, NEW)
    np.testing.assert_allclose(spread, deviations, rtol=1e-4)
    scores = (np.array([values, again]) - means) / deviations
    np.testing.assert_allclose(scores @ scores.T / len(NEW), np.eye(2), atol=0.07)
    assert np.mean(abs(values - NEW_Y) > 5) < gibbs.certificate.bound


def test_training_beats_every_posterior_of_least_squares(gibbs, x64):
    certificate = gibbs.certificate
    for noise in (1, 2, 4, 8, 16):
        means, deviations, kl = moments_and_kl(gibbs.posterior.conditioned(X, Y, noise=noise), X)
        hits = np.diff(stats.norm.cdf([Y - 5, Y + 5], means, deviations), axis=0)
        assert certificate.bound < kl_bound(1 - hits.mean(), kl, 200, certificate.ledger.delta())


def test_a_prior_that_is_not_learned_stays_and_costs_nothing(gibbs):
    prior = gibbs.posterior.prior
    model = fit_regressor(X, Y, band=5, prior=prior, learn=())
    assert model.posterior.prior == prior and not model.certificate.ledger.choices
    model = fit_regressor(X, Y, band=5, prior=prior, learn=["amplitude"])
    assert [*model.certificate.ledger.weights] == ["prior's amplitude"]
    assert model.posterior.prior.length == prior.length


def test_groups_count_once_and_equally():
    groups = np.minimum(np.arange(200), 99)
    y = np.where(groups == 99, Y + 100, Y)  # half of the rows, but a hundredth of the groups
    model = fit_regressor(X, y, band=5, groups=groups)
    means, deviations, _ = moments_and_kl(model.posterior, X)
    misses = 1 - np.diff(stats.norm.cdf([y - 5, y + 5], means, deviations), axis=0)[0]
    expected = pd.Series(misses).groupby(groups).mean().mean()
    assert model.certificate.empirical_risk == pytest.approx(expected, abs=1e-5)
    assert model.certificate.n == 100 and "per group" in model.certificate.quantity


@pytest.mark.slow
@pytest.mark.parametrize("predictor", ["gibbs", "deterministic"])
def test_a_sparse_classifier_moves_its_points_and_its_mean_pays_twice(predictor, tmp_path):
    model = fit_classifier(X, labels_of(X), inducing=6, predictor=predictor)
    certificate, factor = model.certificate, 2 if predictor == "deterministic" else 1
    means, deviations, kl = moments_and_kl(model.posterior, X)
    signs = np.where(labels_of(X) == "near", 1, -1)
    risk = stats.norm.cdf(0, signs * means, deviations).mean()
    expected = factor * kl_bound(risk, kl, 200, certificate.ledger.delta())
    assert certificate.bound == pytest.approx(expected, abs=1e-4) and certificate.verify()
    assert len(certificate.ledger.weights) == 4 and model.posterior.prior.amplitude == 1
    assert np.mean(model.predict(NEW) != labels_of(NEW)) < certificate.bound < 0.45
    assert (
        model.posterior.inducing.shape == (6, 2) and not np.isin(model.posterior.inducing, X).any()
    )

    model.save(tmp_path / "model")
    loaded = pb.load(tmp_path / "model")
    scores = loaded.decision_function(NEW, return_std=True)
    np.testing.assert_array_equal(scores, model.decision_function(NEW, return_std=True))
    assert loaded.certificate == certificate
    is_the_sign = np.array_equal(loaded.predict(NEW) == "near", scores[0] > 0)
    assert is_the_sign == (predictor == "deterministic")


@pytest.mark.slow
def test_the_mean_of_a_clipped_process_is_certified_with_no_factor(tmp_path):
    y = np.clip(Y, 40, 60)
    options = {"loss": "absolute", "target_range": (40, 60), "predictor": "deterministic"}
    model = fit_regressor(X, y, **options)
    means, deviations, _ = moments_and_kl(model.posterior, X)
    quantiles = stats.norm.ppf((np.arange(10_000)[:, None] + 0.5) / 10_000)
    draws, certificate = np.clip(means + deviations * quantiles, 40, 60), model.certificate
    np.testing.assert_allclose(model.predict(X), draws.mean(axis=0), atol=1e-3)
    assert certificate.empirical_risk == pytest.approx(abs(draws - y).mean(), rel=1e-3)
    assert (certificate.factor, certificate.theorem) == (1, "kl_variance")
    assert "bound" not in certificate.ledger.choices
    assert abs(model.predict(NEW) - np.clip(NEW_Y, 40, 60)).mean() < certificate.bound < 6
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(pb.load(tmp_path / "model").predict(NEW), model.predict(NEW))


def test_the_estimator_certifies_its_mean_at_twice_the_gibbs_bound(estimator, tmp_path):
    certificate, (values, deviations) = (
        estimator.certificate_,
        estimator.predict(NEW, return_std=True),
    )
    assert (certificate.n, certificate.factor, estimator.holdout_) == (200, 2, None)
    assert np.mean(abs(values - NEW_Y) > 5) < 0.05 < certificate.bound < 0.7
    assert estimator.predict([[9, 0]], return_std=True)[1] > 3 * np.median(deviations)
    estimator.save(tmp_path / "model")
    loaded = pb.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(NEW, return_std=True), (values, deviations))
    assert (loaded.certificate_, loaded.get_params()) == (certificate, estimator.get_params())


def test_the_units_and_the_order_of_the_rows_hardly_matter(estimator):
    assert banded().fit(MORE[::-1], MORE_Y[::-1]).certificate_ == estimator.certificate_
    model = banded().set_params(band=5e-9).fit(1e12 + 1e6 * MORE, 1 + 1e-9 * MORE_Y)
    assert model.certificate_.bound == pytest.approx(estimator.certificate_.bound, abs=0.08)


def test_the_bounds_rows_reach_neither_the_scales_nor_the_range(fixed_split, monkeypatch):
    def prepared(X, y):
        """The targets of the bound, and all that was settled before its training."""
        training = mock.Mock(return_value=(None, None))
        monkeypatch.setattr(_regressor, "train", training)
        encoder = PACBayesRegressor(prior="origin").fit(X, y)._trained.encoder
        rows, *settings = training.call_args.args
        return rows.data[1], (vars(encoder), settings)

    y = np.arange(232.0) % 29 + np.arange(232) / 1000
    targets, settled = prepared(MORE, y)
    assert len(targets) == 200
    is_inside = (y > targets.min()) & (y < targets.max())  # the others may have been clipped
    for rows, changes in [(np.isin(y, targets), False), (~np.isin(y, targets), True)]:
        scale = np.where(rows & is_inside, 100, 1)
        _, (encoder, settings) = prepared(scale[:, None] * MORE, scale * y)
        assert (settings != settled[1]) == changes
        assert (repr(encoder) != repr(settled[0])) == changes


def test_unlabelled_rows_give_the_scales_and_free_the_reserved_ones():
    models = [banded().fit(scale * X, Y, unlabelled=NEW[:500]) for scale in (1, 2)]
    np.testing.assert_equal(*(vars(model._trained.encoder) for model in models))
    assert models[0].certificate_.n == 200 and "unlabelled" in str(models[0].certificate_)
    with pytest.raises(ValueError, match="repeats rows of X"):
        banded().fit(X, Y, unlabelled=X)


@pytest.mark.slow
def test_from_a_raw_table_to_deviations_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame({"x": MORE[:, 0], "kind": np.where(MORE[:, 1] > 0, "a", "b")}).round(3)
    frame = frame.assign(who=np.arange(232) // 2, y=MORE_Y.round(3) + 20 * (frame.kind == "a"))
    frame.loc[::9, "x"] = np.nan
    frame.to_csv("data.csv", index=False)
    line = "certify data.csv --task regression --prior origin --band 5 --group who --save model"
    assert main(line.split()) == main(["verify", "model"]) == 0
    assert "miss rate per group (errors beyond ±5.0)" in " ".join(capsys.readouterr().out.split())
    assert main(["predict", "model", "data.csv", "--std"]) == 0
    printed = pd.read_csv(io.StringIO(capsys.readouterr().out))
    model = banded().fit(frame[["x", "kind"]], frame.y, groups=frame.who)
    assert model.certificate_.n == 116 - 23 and np.median(abs(printed.prediction - frame.y)) < 3
    expected = model.predict(frame[["x", "kind"]], return_std=True)
    np.testing.assert_allclose(printed[["prediction", "std"]].T, expected, rtol=0.2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--band 5", "--band needs --task regression"),
        ("--task regression --band 5", "--band needs --prior origin"),
        ("--task regression --prior origin --band 0", "--band must be"),
        ("--task regression --prior origin --loss band", "needs --band WIDTH"),
        ("--task regression --prior origin --loss squared --band 5", "takes no --band"),
    ],
)
def test_a_bad_command_is_named(options, cause, capsys):
    assert main(["certify", "--example", "iris", *options.split()]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: fit_regressor(X, Y), "needs band"),
        (lambda: fit_regressor(X, Y, loss="squared"), "needs target_range"),
        (lambda: fit_regressor(X, Y, loss="squared", band=1), "takes no band"),
        (lambda: fit_regressor(X, Y, band=1, target_range=(0, 50)), "y must be in target_range"),
        (lambda: fit_regressor(X, Y * np.nan, band=1), "y is missing"),
        (lambda: fit_regressor(X, Y, band=1, learn=["noise"]), "each entry of learn"),
        (lambda: fit_regressor(X, Y, band=1, learn=None), "each entry of learn"),
        (lambda: fit_regressor(X, Y, band=1, inducing=0), "inducing"),
        (lambda: fit_classifier(X, np.arange(200) % 3), "two"),
        (lambda: banded().set_params(prior="learned").fit(X, Y), "needs prior='origin'"),
        (lambda: banded(bound="empirical_bernstein").fit(X, Y), "absolute and squared"),
        (lambda: PACBayesRegressor().fit(X, Y, unlabelled=NEW), "needs prior='origin'"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_a_learned_prior_has_no_deviations(frozen, capsys):
    line = ["predict", str(frozen / "regressor-v1.pbjax"), str(frozen / "regressor-v1.csv")]
    assert main([*line, "--std"]) == 2 and "'origin' prior" in capsys.readouterr().err


def test_a_list_of_the_user_is_charged_even_under_a_name_of_the_ledger(gibbs):
    (name, *_), options = gibbs.certificate.ledger.weights, {"band": 5, "prior": CENTRE}
    same = fit_regressor(X, Y, choices={name: 3}, **options).certificate
    assert same.ledger.delta() == pytest.approx(gibbs.certificate.ledger.delta()) and same.verify()


def test_marginals_outside_a_transformation_are_those_that_are_certified():
    times = 1.7e9 + np.linspace(0, 2000, 9)[:, None]
    with jax.enable_x64(True):
        posterior = SparsePosterior.at(Process(length=200), times)
        posterior = posterior.conditioned(times, np.arange(9.0), noise=0.1)
        expected = jax.device_get(jax.jit(posterior.marginals)(times + 50))
    np.testing.assert_allclose(posterior.marginals(times + 50), expected, rtol=1e-9)


@pytest.mark.slow
def test_copied_rows_count_once():
    twice = np.arange(200) % 100
    model = fit_regressor(X[twice], Y[twice], band=5, prior=CENTRE)
    means, deviations, kl = moments_and_kl(model.posterior, X[:100])
    hits = np.diff(stats.norm.cdf([Y[:100] - 5, Y[:100] + 5], means, deviations), axis=0)
    expected = kl_bound(1 - hits.mean(), kl, 100, model.certificate.ledger.delta())
    assert model.certificate.bound == pytest.approx(expected, rel=1e-3)
    # Of 116 rows, one is counted only if neither it nor its copy gave the scales.
    reserving = banded().fit(np.tile(X[:116], (2, 1)), np.tile(Y[:116], 2)).certificate_
    assert 116 - RESERVED <= reserving.n <= 116 - RESERVED // 2 and reserving.verify()


def test_named_columns_are_matched_by_name(tmp_path):
    frame = pd.DataFrame(X, columns=["a", "b"])
    fit_regressor(frame, Y, band=5, predictor="deterministic").save(tmp_path / "model")
    model = pb.load(tmp_path / "model")
    assert abs(model.predict(frame[["b", "a"]]) - Y).mean() < 3
    with pytest.raises(ValueError, match="lacks the column 'b'"):
        model.predict(frame[["a"]])


@pytest.mark.slow
def test_without_a_range_a_mean_loss_has_no_certificate(tmp_path):
    PACBayesRegressor(prior="origin").fit(MORE, MORE_Y).save(tmp_path / "model")
    model = pb.load(tmp_path / "model")
    assert model.certificate_ is None and abs(model.predict(NEW) - NEW_Y).mean() < 2.5


def test_a_far_mean_is_found_and_costs_only_its_weight():
    near, far = (fit_regressor(X, offset + Y, band=5).certificate for offset in (0, 1e6))
    assert far.empirical_risk < 0.01 and far.kl < near.kl + 2


@pytest.mark.slow
def test_idle_columns_do_not_leave_the_function_linear():
    """The best line misses the band in a fifth of the rows."""
    X = np.random.default_rng(1).normal(size=(500, 5))
    assert fit_regressor(X, np.sin(X[:, 0]), band=0.2, inducing=32).certificate.bound < 0.11
