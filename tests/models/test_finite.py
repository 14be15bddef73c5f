from functools import partial

import numpy as np
import pytest
from scipy import optimize, special, stats

from pbjax import Certificate, bounds
from pbjax.models.finite import select

rng = np.random.default_rng(0)
# The first model has the lowest mean, and the second far less variance.
LOSSES = np.c_[rng.random(4000) < 0.19, rng.beta(42, 158, 4000), rng.beta(2, 2, 4000)]


@pytest.mark.slow
def test_the_posterior_is_the_minimiser_that_a_search_of_the_simplex_finds(x64):
    losses = LOSSES[:300]
    found = select(losses, prior=[1, 2, 1])
    a, b = (x.ravel() for x in np.meshgrid(*[np.linspace(0, 1, 401)] * 2))
    weights = np.c_[a, b, 1 - a - b][a + b <= 1].clip(0)
    kl = special.rel_entr(weights, [0.25, 0.5, 0.25]).sum(axis=1).clip(0)
    values = np.asarray(bounds.seeger(weights @ losses.mean(axis=0), kl, 300, 0.05))
    assert values.min() - 1e-6 < found.certificate.bound <= values.min() + 1e-9
    assert found.certificate.kl == pytest.approx(
        special.rel_entr(found.weights, [0.25, 0.5, 0.25]).sum()
    )


def test_the_single_best_pays_its_prior_weight_and_nothing_else():
    found, q = select(LOSSES, prior=[1, 2, 1], delta=0.1), LOSSES[:, 0].mean()
    limit = optimize.brentq(
        lambda p: special.rel_entr([q, 1 - q], [p, 1 - p]).sum() - np.log(4 / 0.1) / 4000, q, 0.9
    )
    assert found.best == 0 and found.best_certificate.bound == pytest.approx(limit, rel=1e-9)
    assert found.best_certificate.predictor == "deterministic" and found.best_certificate.verify()
    assert select(LOSSES, prior=[1e-30, 1, 1]).best == 1


@pytest.mark.slow
@pytest.mark.parametrize("bound", ["empirical_bernstein", "coin_betting"])
def test_a_variance_sensitive_bound_prefers_the_steady_model(bound):
    found = select(LOSSES[:1500] + np.array([0, -0.01, 0]), bound=bound)
    assert found.weights[1] > 0.9 and found.certificate.verify()
    assert found.certificate.bound < 0.22 and found.certificate.theorem == bound


def test_the_variance_is_the_average_of_each_models_own():
    losses = np.c_[np.arange(4000) % 2, 1 - np.arange(4000) % 2]  # their average never varies
    found = select(np.c_[losses, losses[:, 0]], bound="empirical_bernstein")
    assert found.certificate.statistics["variance"] == pytest.approx(0.25 * 4000 / 3999)


def test_a_declared_range_scales_the_certificate():
    bound = partial(bounds.split_kl, pivot=0.2)
    unit, scaled = (
        select(LOSSES, bound=bound),
        select(10 * LOSSES - 3, loss_range=(-3, 7), bound=bound),
    )
    for name in ("certificate", "best_certificate"):
        certificate = Certificate.from_json(getattr(scaled, name).to_json())
        assert certificate.bound == pytest.approx(10 * getattr(unit, name).bound - 3)
        assert (
            certificate.verify() and certificate.loss_range == (-3, 7) and not certificate.vacuous
        )


def test_lever_has_the_exact_gibbs_posterior_and_charges_its_list():
    found = select(LOSSES, bound="lever", gamma=[3, 30, 3000])
    assert found.certificate.parameters == {"gamma": 30} and found.certificate.verify()
    assert (
        found.certificate.ledger.choices == {"gamma": 3}
        and not found.best_certificate.ledger.choices
    )
    np.testing.assert_allclose(found.weights, special.softmax(-30 * LOSSES.mean(axis=0)), 1e-12)


def test_copies_in_a_group_count_once():
    rows = np.repeat(np.arange(300), 1 + np.arange(300) % 3)
    found = select(LOSSES[rows], groups=rows, prior=[1, 2, 1]).certificate
    assert (found.n, found.bound) == (
        300,
        pytest.approx(select(LOSSES[:300], prior=[1, 2, 1]).certificate.bound),
    )


@pytest.mark.slow
def test_the_luckiest_of_many_equal_models_is_covered():
    rng = np.random.default_rng(1)
    results = [select(rng.random((60, 200)) < 0.4, delta=0.2) for _ in range(12)]
    assert all(r.best_certificate.empirical_risk < 0.3 for r in results)
    assert sum(min(r.certificate.bound, r.best_certificate.bound) < 0.4 for r in results) <= 4


@pytest.mark.parametrize(
    ("losses", "options", "message"),
    [
        ([[0.1, 1.5]], {}, r"in loss_range, \[0.0, 1.0\], got 1.5 at index 0, 1"),
        ([[0.1, np.nan]], {}, "got nan"),
        ([0.1, 0.2], {}, "rows × models"),
        ([[0.1]], {"loss_range": (1, 0)}, "low < high"),
        ([[0.1]], {"bound": "tandem"}, "bound must be one of"),
        ([[0.1]], {"bound": partial(bounds.seeger, side="lower")}, "upper bounds"),
        ([[0.1]], {"gamma": 3}, "belongs to the bound 'lever'"),
        ([[0.1]], {"prior": [1, 1]}, "each of 1 models"),
    ],
)
def test_bad_input(losses, options, message):
    with pytest.raises(ValueError, match=message):
        select(losses, **options)


def test_an_anytime_choice_covers_the_single_model_too():
    single = select(LOSSES[:300], bound="anytime").best_certificate
    assert single.theorem == "anytime" and single.kl == pytest.approx(np.log(3)) and single.verify()


def test_losses_at_the_end_of_their_range():
    losses = np.tile(np.float32([0, 0.1]), (60, 1))
    found = select(losses, loss_range=(0, 0.1), bound="unexpected_bernstein")
    assert found.best == 0 and found.certificate.bound < 0.03


def test_a_statistic_at_its_largest_is_not_rounded_out_of_range():
    found = select(np.ones((60, 2)), bound="unexpected_bernstein").certificate
    assert found.vacuous and found.statistics["second_moment"] >= 1 and found.verify()


def test_a_loss_that_is_declared_zero_or_one_gets_the_exact_tail():
    errs = np.random.default_rng(0).random((500, 3)) < [0.3, 0.1, 0.11]
    found = select(errs, prior=[1, 1, 8])
    best, share = found.best_certificate, [0.1, 0.1, 0.8][found.best]
    assert stats.binom.cdf(errs[:, found.best].sum(), 500, best.bound) == pytest.approx(
        0.05 * share
    )
    assert (
        best.verify()
        and best == select(1.0 * errs, prior=[1, 1, 8], zero_one=True).best_certificate
    )
    for unsure in (select(1.0 * errs, prior=[1, 1, 8]), select(errs, groups=np.arange(500))):
        assert unsure.best_certificate.theorem == "occam"
    with pytest.raises(ValueError, match="at an end of loss_range"):
        select(errs / 2, zero_one=True)


@pytest.mark.slow
@pytest.mark.parametrize("bound", ["seeger", "empirical_bernstein", "coin_betting", "lever"])
def test_scores_get_the_mirror_image_of_their_losses_certificates(bound):
    scores = 2 + 3 * np.random.default_rng(0).beta([2, 5], 2, (200, 2))
    found = select(scores, loss_range=(2, 5), scores=True, bound=bound)
    mirror = select(7 - scores, loss_range=(2, 5), bound=bound)
    assert found.best == 1
    for name in ("certificate", "best_certificate"):
        certificate = getattr(found, name)
        assert certificate.verify() and "true mean score" in str(certificate)
        assert certificate.bound == pytest.approx(7 - getattr(mirror, name).bound, rel=1e-6)
        assert certificate.bound < certificate.empirical_risk


def test_a_count_prints_exactly_and_the_bound_still_outward():
    found = select((np.arange(100) < 72)[:, None], scores=True).best_certificate
    text = " ".join(str(found).split())
    assert "empirical risk 0.72 " in text and "(weight 1)" in text
    assert f"at least {np.floor(1e4 * stats.beta.ppf(0.05, 72, 29)) / 1e4}." in text


def test_float32_losses_at_the_ends_of_their_range_count_as_whole_errors():
    n = 200_000
    losses = np.where(np.arange(n) < n // 10, 0.3, 0.2).astype(np.float32)[:, None]
    found = select(losses, loss_range=(0.2, 0.3), zero_one=True).best_certificate
    tail = stats.beta.ppf(1 - found.ledger.delta(), n // 10 + 1, n - n // 10)
    assert found.bound == pytest.approx(0.2 + 0.1 * tail)
