"""Predictors, ledgers, weights and statistics in a problem, and the `Certified` that it gives."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import pbjax as pb
from pbjax import predictors
from pbjax.posteriors import Categorical, Dirichlet, Gaussian, Product

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X, NEW = RNG.normal(size=(2, 400, 3))
Y = np.sign(X[:, 0] + 0.3 * RNG.normal(size=400))
PRIOR, POSTERIOR = Gaussian(np.zeros(3)), Gaussian(np.array([4.0, 0.3, 0.0]), np.log(0.5))


def predict(w, x):
    return jnp.sign(x @ w)


def errs(w, row):
    return predict(w, row[0]) != row[1]


def softly(w, row):
    return jax.nn.sigmoid(-row[1] * (row[0] @ w))


def margin_losses(theta):
    def losses(posterior, rows):
        x, y = rows
        lead = y * (x @ posterior.mean) / jnp.linalg.norm(x, axis=1)
        return jax.scipy.special.ndtr((theta * 0.5 - lead) / jnp.exp(posterior.log_scale))

    return losses


def drawn(data=(X, Y), prior=PRIOR, **options):
    return pb.Problem(errs, data, prior, surrogate=softly, predict=predict, **options)


def kl_root(risk, radius):
    def gap(p):
        return special.rel_entr(risk, p) + special.rel_entr(1 - risk, 1 - p) - radius

    return optimize.brentq(gap, risk, 1 - 1e-12, xtol=1e-14)


def test_one_draw_is_certified_by_its_own_errors_and_its_log_ratio():
    found = drawn(predictor=predictors.one_draw()).certified(POSTERIOR, key=KEY)
    w, certificate = np.float64(found.hypothesis), found.certificate
    ratio = stats.norm.logpdf(w, POSTERIOR.mean, 0.5).sum() - stats.norm.logpdf(w).sum()
    assert certificate.statistics["log_ratio"] == pytest.approx(ratio, abs=1e-4)
    assert certificate.empirical_risk == pytest.approx(np.mean(np.sign(X @ w) != Y))
    assert certificate.ledger.shares == {"bound": 0.05} and certificate.draws is None
    assert (certificate.theorem, certificate.predictor) == ("disintegrated", "deterministic")
    assert certificate.verify()
    np.testing.assert_array_equal(found.predict(NEW), np.sign(NEW @ w))


def test_one_draw_bounds_a_reward_from_below():
    options = {"predictor": predictors.one_draw(), "side": "lower"}
    problem = pb.Problem(lambda w, row: ~errs(w, row), (X, Y), PRIOR, **options)
    found = problem.certify(POSTERIOR, key=KEY)
    assert 0.7 < found.bound < found.empirical_risk and found.verify()


def test_the_gibbs_predictor_draws_anew_for_every_row_and_call():
    found = drawn().certified(Gaussian(np.array([1.0, 0, 0])), key=KEY, draws=400)
    same = np.tile([[1.0, 0, 0]], (4000, 1))
    first, second = found.predict(same), found.predict(same)
    assert found.hypothesis is None and np.any(first != second)
    assert np.mean(first > 0) == pytest.approx(stats.norm.cdf(1), abs=0.03)
    np.testing.assert_array_equal(found.predict(same, key=KEY), found.predict(same, key=KEY))


@pytest.mark.parametrize(
    ("predictor", "theta", "factor"),
    [(predictors.at_margin(1.5), 1.5, 1 / stats.norm.cdf(1.5)), (predictors.scaled(2), 0, 2)],
)
def test_a_factor_enters_the_bound_and_the_objective(predictor, theta, factor):
    given = margin_losses(theta), (X, Y), PRIOR
    gibbs, own = pb.Problem.exact(*given), pb.Problem.exact(*given, predictor=predictor)
    found, plain = own.certified(POSTERIOR), gibbs.certify(POSTERIOR)
    assert found.certificate.bound == pytest.approx(factor * plain.bound, rel=1e-9)
    assert found.certificate.verify() and np.array_equal(found.hypothesis, POSTERIOR.mean)
    assert -math.expm1(-own.objective(POSTERIOR)) == pytest.approx(factor * plain.bound, rel=1e-3)
    far = Gaussian(-30 * POSTERIOR.mean, POSTERIOR.log_scale)  # whose bound is vacuous
    assert np.linalg.norm(jax.grad(own.objective)(far).mean) > 0.01


def test_a_vote_takes_its_concentration_from_the_posterior():
    from pbjax.models.vote import dirichlet_risk

    votes, y = 1 * (X + X[:, :1] > 0), 1 * (Y > 0)
    problem = pb.Problem.exact(
        lambda posterior, rows: dirichlet_risk(posterior, *rows, margin=0.05),
        pb.Rows((votes, y), groups="independent"),
        Dirichlet.uniform(3),
        predictor=predictors.vote(0.05),
    )
    found = problem.certified(Dirichlet(np.log([60.0, 20, 20])))
    certificate = found.certificate
    assert certificate.statistics == pytest.approx({"concentration": 100})
    gibbs = float(pb.bounds.seeger(certificate.empirical_risk, certificate.kl, 400, 0.05))
    assert certificate.bound == pytest.approx(gibbs / stats.beta.cdf(0.55, 50, 50), rel=1e-4)
    np.testing.assert_allclose(found.hypothesis, [0.6, 0.2, 0.2], rtol=1e-5)
    assert certificate.verify()


def test_an_average_of_draws_predicts_under_a_convex_loss():
    def clipped(w, x):
        return jnp.clip(x @ w, -1, 1)

    problem = pb.Problem(
        lambda w, row: (clipped(w, row[0]) - row[1]) ** 2,
        (X, Y),
        PRIOR,
        loss_range=(0, 4),
        predictor=predictors.convex_mean(),
        predict=clipped,
    )
    found = problem.certified(Gaussian(np.array([0.3, 0, 0]), np.log(0.1)), key=KEY, draws=400)
    assert found.certificate.averaged and found.certificate.verify()
    np.testing.assert_allclose(found.predict(NEW[:20] / 2), 0.15 * NEW[:20, 0], atol=0.03)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"predictor": predictors.scaled(2), "side": "lower"}, "needs an upper bound"),
        ({"predictor": predictors.convex_mean(), "quantity": "error rate"}, "not convex"),
        ({"predictor": predictors.one_draw(), "bound": "catoni"}, "theorem of its own"),
        ({"predictor": predictors.vote(0.1)}, "needs exact losses"),
        ({"predictor": predictors.Predictor("deterministic", uses="mean")}, "needs a factor"),
        ({"predictor": predictors.scaled(2), "loss_range": (1, 10)}, "must start at 0"),
        ({"bound": ["martingale_hoeffding", "seeger"]}, "one quantity of one predictor"),
    ],
)
def test_a_predictor_that_the_bound_does_not_cover_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        drawn(**options)


def test_a_ledger_as_delta_keeps_its_weights():
    ledger = pb.Ledger.of(0.04, choices={"width": 3}).weighted("depth", 0.1)
    given = margin_losses(0), (X, Y), PRIOR
    found = pb.Problem.exact(*given, delta=ledger, choices={"depth": 2}).certify(POSTERIOR)
    plain = pb.Problem.exact(*given, delta=0.04 / 60).certify(POSTERIOR)
    assert found.bound == pytest.approx(plain.bound, rel=1e-9) and found.delta == 0.04


def test_a_list_of_bounds_is_charged_and_the_tightest_certifies():
    given = margin_losses(0), (X, Y), PRIOR
    found = pb.Problem.exact(*given, bound=["mcallester", "seeger"]).certify(POSTERIOR)
    assert (found.theorem, found.ledger.choices) == ("seeger", {"bound": 2})


@pytest.mark.parametrize("predictor", [predictors.gibbs(), predictors.one_draw()])
def test_a_good_prior_is_kept_with_the_binomial_tail(predictor):
    learned = Gaussian(np.array([1.0, 0, 0]), np.log(1e-9))
    found = drawn(prior=learned, predictor=predictor).fit(
        learned, key=KEY, keep_prior=True, steps=5, draws=400
    )
    errors = np.sum(np.sign(X[:, 0]) != Y)
    expected = stats.beta.isf(0.95 * 0.05, errors + 1, 400 - errors)
    assert found.certificate.bound == found.untrained_bound == pytest.approx(expected, rel=1e-6)
    assert found.certificate.verify()
    np.testing.assert_array_equal(found.predict(NEW), np.sign(NEW[:, 0]))


def test_a_poor_prior_gives_way_to_a_posterior_with_a_twentieth_of_delta():
    problem = pb.Problem.exact(
        margin_losses(0), (X, Y), Gaussian(0.0), predictor=predictors.scaled(2)
    )
    found = problem.certified(POSTERIOR, keep_prior=True)
    assert found.certificate.ledger.delta() == pytest.approx(0.05 / 20)
    assert found.certificate.bound < found.untrained_bound == 1
    kept = pb.Problem.exact(margin_losses(0), (X, Y), POSTERIOR).certified(PRIOR, keep_prior=True)
    risk = float(margin_losses(0)(POSTERIOR, (X, Y)).mean())
    assert kept.certificate.bound == pytest.approx(kl_root(risk, -math.log(0.0475) / 400), 1e-5)
    assert kept.certificate.verify()


def test_a_prior_is_not_kept_by_a_bound_for_independent_rows_if_they_are_not():
    with pytest.raises(ValueError, match="keep_prior needs independent examples"):
        drawn(bound="martingale_kl").certified(POSTERIOR, key=KEY, keep_prior=True)


@pytest.mark.parametrize("batch_size", [None, 100])
def test_weights_steer_training_and_never_the_certificate(batch_size):
    points = np.r_[RNG.normal(-1, 0.1, 300), RNG.normal(1, 0.1, 100)]

    def losses(posterior, x):
        return jnp.tanh(posterior.mean - x) ** 2

    problem, weights = pb.Problem.exact(losses, points, Gaussian(0.0)), np.where(points > 0, 30, 1)
    found = problem.fit(Gaussian(0.0), weights=weights, batch_size=batch_size, steps=200)
    assert found.posterior.mean == pytest.approx(1, abs=0.1)
    risk = np.mean(np.tanh(found.posterior.mean - points) ** 2)
    assert found.certificate.empirical_risk == pytest.approx(risk, rel=1e-4)
    only = pb.Problem.exact(losses, np.tile(points[300:], 4), Gaussian(0.0), groups="independent")
    weighted = problem.objective(Gaussian(0.3), weights=points > 0)
    assert weighted == pytest.approx(float(only.objective(Gaussian(0.3))), rel=1e-5)


def test_training_on_some_rows_in_other_coordinates_keeps_n():
    problem = pb.Problem.exact(margin_losses(0), (X, Y), PRIOR)
    found = problem.fit(np.ones(3), coordinates=lambda w: Gaussian(2 * w), most_rows=100)
    best = problem.fit(np.ones(3), coordinates=Gaussian).certificate
    assert found.certificate.n == 400 and best.bound < found.certificate.bound < 1.3 * best.bound


def test_statistics_train_and_certify_by_any_bound():
    mistakes = RNG.random((600, 5)) < [0.1, 0.15, 0.2, 0.3, 0.5]
    both = mistakes.T @ (mistakes / 600)

    def measure(posterior):
        return pb.Evidence(posterior.weights @ both @ posterior.weights)

    prior = Categorical.uniform(5)
    problem = pb.Problem.from_statistics(measure, prior, n=600, bound="tandem")
    found = problem.certified(problem.train(prior).params, untrained=prior)
    w = special.softmax(np.float64(found.posterior.logits))
    expected = pb.certify(w @ both @ w, special.rel_entr(w, 0.2).sum(), 600, 0.05, bound="tandem")
    assert found.certificate.bound == pytest.approx(expected.bound, rel=1e-6)
    assert found.certificate.bound < found.untrained_bound and found.certificate.verify()
    assert found.certificate.predictor == "vote"


def test_statistics_of_copied_rows_count_the_originals():
    rows = pb.Rows(np.tile(RNG.random((100, 2)), (3, 1)))

    def measure(posterior, rows):
        return pb.Evidence(rows.weights @ rows.data @ posterior.weights)

    prior = Categorical.uniform(2)
    assert pb.Problem.from_statistics(measure, prior, n=rows).certify(prior).n == 100


def test_statistics_without_any_kl_are_refused():
    problem = pb.Problem.from_statistics(lambda w: pb.Evidence(w**2), None, n=100)
    with pytest.raises(TypeError, match="must hold the kl"):
        problem.certify(0.1)


class Ball(NamedTuple):
    centre: jax.Array

    def sample(self, key):
        return {"w": self.centre + jax.random.normal(key, self.centre.shape)}

    def kl(self, prior):
        return jnp.sum((self.centre - prior.centre) ** 2) / 2


def test_a_family_of_ones_own_is_saved_and_comes_back_as_itself(tmp_path):
    def score(h, x):
        return x @ h["w"]

    table, prior = pd.DataFrame(X, columns=[*"abc"]), Ball(np.zeros(3))
    problem = pb.Problem(lambda h, row: errs(h["w"], row), (table, Y), prior, predict=score)
    found = problem.certified(Ball(np.array([5.0, 0, 0])), key=KEY, draws=400)
    found.save(path := tmp_path / "ball.pbjax")
    loaded = pb.load(path, predict=score, like=prior)
    assert type(loaded.posterior) is Ball and loaded.certificate == found.certificate
    np.testing.assert_array_equal(
        loaded.predict(table[[*"cab"]], key=KEY), found.predict(X, key=KEY)
    )
    with pytest.raises(TypeError, match="like="):
        pb.load(path, predict=score).predict(X)
    with pytest.raises(TypeError, match="give predict="):
        pb.load(path, like=prior).predict(X)
    with pytest.raises(ValueError, match="does not give what the certified function did"):
        pb.load(path, predict=lambda h, x: -score(h, x), like=prior)


def test_a_deterministic_result_is_saved_with_its_hypothesis(tmp_path):
    found = drawn(predictor=predictors.one_draw()).certified(POSTERIOR, key=KEY)
    found.save(tmp_path / "one")
    loaded = pb.load(tmp_path / "one", predict=predict)
    np.testing.assert_array_equal(loaded.hypothesis, found.hypothesis)
    np.testing.assert_array_equal(loaded.predict(NEW), found.predict(NEW))
    assert repr(loaded) == repr(found)


def test_a_factor_below_one_is_refused():
    with pytest.raises(ValueError, match="factor must be"):
        predictors.Predictor("deterministic", uses="mean", factor=0.5)


def test_noise_too_small_to_move_a_weight_still_counts_in_the_log_ratio():
    posterior, prior = Gaussian(np.ones(1000), -44.98), Gaussian(np.ones(1000), -45.0)
    problem = pb.Problem(lambda w, x: x > w[0], X[:, 0], prior, predictor=predictors.one_draw())
    found = problem.certify(posterior, key=KEY)
    assert found.statistics["log_ratio"] == pytest.approx(found.kl, abs=4)  # whose spread is 0.9


@pytest.mark.parametrize("predictor", [predictors.gibbs(), predictors.one_draw()])
def test_a_prior_that_is_drawn_again_for_each_rival_pays_for_them(predictor):
    problem = drawn(prior=POSTERIOR, predictor=predictor)
    found = problem.certified(PRIOR, key=KEY, keep_prior=True, draws=400, compared={"start": 40})
    assert found.certificate.theorem == "test_set"
    assert found.certificate.ledger.delta() == pytest.approx(0.95 * 0.05 / 40)


def test_one_bound_in_a_list_excuses_no_other():
    listed = [partial(pb.bounds.sample_compression, size=100), "seeger"]
    problem = pb.Problem(lambda w, row: (X @ row[0]).max() > w[0], (X, Y), PRIOR, bound=listed)
    with pytest.raises(ValueError, match="closes over"):
        problem.certify(POSTERIOR, key=KEY)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bound": "tandem", "predict": predict}, "about the vote predictor"),
        ({"bound": "tandem", "predictor": predictors.gibbs()}, "about its own predictor"),
        ({"bound": "occam"}, "about one hypothesis"),
    ],
)
def test_statistics_certify_only_the_predictor_that_their_theorem_is_about(options, cause):
    with pytest.raises(ValueError, match=cause):
        problem = pb.Problem.from_statistics(lambda _: pb.Evidence(0.1), PRIOR, n=100, **options)
        problem.certify(POSTERIOR)


class LogNormal(NamedTuple):
    mean: jax.Array

    def sample(self, key):
        return jnp.exp(self.mean + 0.1 * jax.random.normal(key))

    def kl(self, prior):
        return 50 * (self.mean - prior.mean) ** 2


def test_the_mean_that_predicts_is_the_mean_of_the_draws():
    def certified(posterior, hypothesis=lambda h: h):
        options = {"predictor": predictors.scaled(2), "predict": lambda h, x: hypothesis(h)}
        problem = pb.Problem.exact(lambda _, x: 0.1 + 0 * x, X[:, 0], posterior, **options)
        return problem.certified(posterior)

    with pytest.raises(TypeError, match="mean of the hypotheses which it draws"):
        certified(LogNormal(0.5))
    both = certified(Product({"a": Gaussian(2.0), "b": Gaussian(3.0)}), lambda h: h["a"] * h["b"])
    np.testing.assert_array_equal(both.predict(X[:3, 0]), [6, 6, 6])


def test_a_result_keeps_its_own_arrays_and_matches_every_table_by_name(tmp_path):
    table, mean = pd.DataFrame(X, columns=[*"abc"]), np.array([4.0, 0, 0])
    problem = pb.Problem(
        lambda w, row: predict(w, row["x"]) != row["y"],
        {"x": table, "y": Y},
        PRIOR,
        predictor=predictors.scaled(2),
        predict=lambda w, row: predict(w, row["x"]),
    )
    found = problem.certified(Gaussian(mean), key=KEY, draws=400)
    mean *= -1
    np.testing.assert_array_equal(found.predict({"x": table[[*"cab"]]}), np.sign(X[:, 0]))
    found.save(tmp_path / "found")
    with pytest.raises(ValueError, match="does not give what"):
        pb.load(tmp_path / "found", predict=lambda w, row: jnp.sign(row["x"][1] + row["x"] @ w))
    with pytest.raises(ValueError, match="like must be a Gaussian"):
        pb.load(tmp_path / "found", like=Ball(np.zeros(3)))
