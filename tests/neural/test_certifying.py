"""Certificates of a linear score w·x, whose Gibbs risk has a closed form."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import pbjax as pb
from pbjax import Certificate, bounds
from pbjax.models import neural
from pbjax.posteriors import Gaussian, Laplace

KEY, N = jax.random.key(0), 500
RNG = np.random.default_rng(0)
X = RNG.normal(size=(N, 2)).astype(np.float32)
Y = (X[:, 0] + 0.3 * RNG.normal(size=N) > 0).astype(int)
W = np.array([2.0, 0.5], np.float32)
POSTERIOR, PRIOR = Gaussian(W, np.log(np.float32([0.5, 0.8]))), Gaussian(0.0)
KL = 0.5 * sum(w**2 + s**2 - 1 - 2 * math.log(s) for w, s in [(2, 0.5), (0.5, 0.8)])


def score(w, x):
    return x @ w


def certify(posterior=POSTERIOR, prior=PRIOR, X=X, y=Y, apply_fn=score, **options):
    options = {"key": KEY, "draws": 20_000} | options
    return neural.certify_posterior(apply_fn, posterior, prior, X, y, **options)


def errs(posterior):
    """Each row's probability of a mistake."""
    spread = np.linalg.norm(X * np.exp(posterior.log_scale), axis=1)
    return stats.norm.sf((2 * Y - 1) * (X @ posterior.mean) / spread)


def upper(q, c):
    return optimize.brentq(
        lambda p: special.rel_entr([q, 1 - q], [p, 1 - p]).sum() - c, q, 1 - 1e-15, xtol=1e-15
    )


def log_xi(n):
    return math.log(stats.binom.pmf(range(n + 1), n, np.arange(n + 1) / n).sum())


def test_the_bound_spends_both_shares_and_counts_whole_passes():
    c = certify(delta=0.035, draws=49_900, choices={"width": 3}, compared={"run": 4})
    assert (c.n, c.draws, c.delta, c.predictor) == (N, 50_000, 0.035, "gibbs")
    assert c.ledger.shares == {"bound": 0.028, "monte_carlo": 0.007}
    assert c.kl == pytest.approx(KL, rel=1e-6)
    assert c.empirical_risk == pytest.approx(errs(POSTERIOR).mean(), abs=0.004)
    raised = upper(c.empirical_risk, math.log(12 / 0.007) / 50_000)
    assert c.bound == pytest.approx(upper(raised, (KL + log_xi(N) + math.log(3 / 0.028)) / N), 1e-6)
    assert Certificate.from_json(c.to_json()).verify() and "50,000 draws" in repr(c)


def test_the_sampled_risk_varies_as_that_of_independent_draws():
    risks = [certify(key=jax.random.key(seed), draws=2 * N).empirical_risk for seed in range(60)]
    p = errs(POSTERIOR)
    statistic = np.sum((np.array(risks) - p.mean()) ** 2) / (np.mean(p * (1 - p)) / (2 * N))
    assert 1e-3 < stats.chi2.cdf(statistic, 60) < 1 - 1e-3


def test_a_changed_posterior_gets_new_noise_from_the_same_key():
    nudged = Gaussian(W + np.float32([0, 1e-6]), POSTERIOR.log_scale)
    first, again, other = (
        neural.certify_draw(score, q, PRIOR, X, Y, key=KEY)[0]
        for q in (POSTERIOR, POSTERIOR, nudged)
    )
    assert (first == again).all() and abs(first - other).max() > 0.01


def test_a_grid_of_scales_is_charged_to_the_bound_alone():
    prior = neural.GridPrior(W, index=7)
    plain = Gaussian.isotropic(W, scale=math.sqrt(0.1 * math.exp(-0.07)))
    charged, free = certify(prior=prior), certify(prior=plain)
    assert charged.kl == pytest.approx(free.kl, rel=1e-6) and charged.verify()
    assert free.ledger.delta() / charged.ledger.delta() == pytest.approx(49 * math.pi**2 / 6)
    assert charged.ledger.delta("monte_carlo") == free.ledger.delta("monte_carlo")


def test_another_bound_states_what_it_fixes():
    c = certify(bound=partial(bounds.catoni, c=0.5))
    assert c.theorem == "catoni" and c.verify() and "c was fixed" in c.assumptions[-1]


def test_a_group_counts_once():
    groups = np.where(errs(POSTERIOR) > 0.1, np.arange(N), -1)  # the easy rows are one subject
    c, p = certify(groups=groups), errs(POSTERIOR)
    means = [p[groups == group].mean() for group in np.unique(groups)]
    assert (c.n, c.quantity) == (len(means), "error rate per group")
    assert c.empirical_risk == pytest.approx(np.mean(means), abs=0.012)


def test_rows_that_see_their_batch_are_refused_even_if_the_mean_hides_it():
    with pytest.raises(ValueError, match="other scores in a batch than alone"):
        neural.certify_draw(lambda w, x: (x - x.mean(0)) @ w, Gaussian(0 * W), PRIOR, X, Y, key=KEY)


def test_a_network_that_holds_the_table_from_which_its_rows_were_split_is_refused():
    whole = (X - X.mean(axis=0)) / X.std(axis=0)
    _, part = pb.Rows((X, Y)).split(0.5, key=KEY)
    with pytest.raises(ValueError, match="closes over"):
        neural.certify_posterior(
            lambda w, x: x @ w + (x @ whole.T).max(axis=1), POSTERIOR, PRIOR, part, None, key=KEY
        )


def test_nan_is_a_mistake():
    assert certify(apply_fn=lambda w, x: x @ w * jnp.nan, y=0 * Y).bound == 1


def test_a_part_is_random_and_the_rest_comes_from_params():
    def apply_fn(params, x):
        return x["a"] @ params["body"] @ params["head"]

    params = {"body": jnp.eye(2), "head": jnp.zeros(2)}
    posterior = Gaussian({"head": W}, {"head": POSTERIOR.log_scale})
    c = certify(posterior, X={"a": X}, apply_fn=apply_fn, params=params)
    assert c.empirical_risk == pytest.approx(errs(POSTERIOR).mean(), abs=0.006)
    assert neural.kl_by_leaf(posterior, PRIOR) == pytest.approx({"head": c.kl}, rel=1e-9)


@pytest.mark.parametrize(("family", "law"), [(Gaussian, stats.norm), (Laplace, stats.laplace)])
def test_one_draw_is_certified_by_its_own_density_ratio(family, law):
    posterior, prior = family(W, POSTERIOR.log_scale), family(W - 0.5, 0.1)
    ratios = []
    for seed in range(8):
        w, c = neural.certify_draw(score, posterior, prior, X, Y, key=jax.random.key(seed))
        densities = law.logpdf(w, W, [0.5, 0.8]) - law.logpdf(w, W - 0.5, math.exp(0.1))
        ratios.append(densities.sum())
        risk = np.mean((X @ np.asarray(w) > 0) != Y)
        assert (c.predictor, c.draws, c.delta, c.empirical_risk) == (
            "deterministic",
            None,
            0.05,
            risk,
        )
        assert c.bound == pytest.approx(
            upper(risk, (ratios[-1] + log_xi(N) + math.log(20)) / N), 1e-5
        )
        assert c.verify()
    assert min(ratios) < 0 < max(ratios)


def test_the_disintegrated_bound_holds_where_the_posterior_is_an_overfit():
    """For a coin-flipping class, the posterior picks the best of 200 hypotheses."""
    n, rng = 30, np.random.default_rng(0)
    best = rng.binomial(n, 0.5, (5000, 200)).min(1) / n
    paid, unpaid = (np.asarray(bounds.disintegrated(best, r, n, 0.2)) for r in (math.log(200), 0))
    assert np.mean(paid < 0.5) <= 0.2 < np.mean(unpaid < 0.5)
    assert bounds.disintegrated(0.25, -50.0, n, 0.2) == pytest.approx(0.25)


def test_a_recursion_counts_independent_draws_on_the_later_rows():
    chain, stages = [Gaussian(W / 2, -0.5), POSTERIOR, POSTERIOR], np.arange(N) % 3
    c = neural.certify_recursive(
        score, chain, PRIOR, X, Y, key=KEY, stage_of_row=stages, delta=0.045, draws=40_000
    )
    assert (c.delta, c.n, c.theorem) == (0.045, N, "recursive") and c.verify()
    assert c.parts["stage 1, errs"].ledger.shares == {"bound": 0.012, "monte_carlo": 0.003}
    for t in (1, 2):
        new, old = (errs(chain[k])[stages >= t] for k in (t, t - 1))
        exact = {"no better": 1 - (1 - new) * old, "errs": new, "worse": new * (1 - old)}
        for event, chances in exact.items():
            part = c.parts[f"stage {t + 1}, {event}"]
            assert part.empirical_risk == pytest.approx(chances.mean(), abs=0.005)
            assert part.ledger.shares == {"bound": 0.004, "monte_carlo": 0.001}
            assert part.n == len(new)
            assert part.kl == pytest.approx(float(chain[t].kl(chain[t - 1])), rel=1e-5)


BAD = {
    "classes from 0, got -1 at index": {"y": 2 * Y - 1},
    "classes from 0, got 'a'": {"y": ["a"] * N},
    "y must hold one value for each of the 500": {"y": Y[1:]},
    "X holds NaN in row": {"X": np.where(X > 2, np.nan, X)},
    "rows × classes": {"apply_fn": lambda w, x: (x @ w).sum()},
    "must be a Gaussian, as the posterior is": {"prior": Laplace(0.0)},
    "has shape": {"prior": Gaussian(np.zeros(3))},
    "prior's mean (lacks|has the extra)": {"prior": Gaussian({"w": W})},
    "must be finite": {"posterior": Gaussian(W * np.nan)},
    "must be a Gaussian or a Laplace": {"posterior": W},
    "has no index": {"prior": neural.GridPrior(W)},
    "params has no weight": {"params": {"w": W}},
    "give the whole model as params": {"posterior": Gaussian({"w": W, "body": None})},
    "in a batch than alone": {"apply_fn": lambda w, x: (x - x.mean(0)) @ w},
    "key must be": {"key": 0},
    "draws must be": {"draws": 0},
    "mc_fraction must be": {"mc_fraction": 1},
    "unlike first_order": {"bound": bounds.first_order},
    "unlike lever": {"bound": "lever"},
    "unlike transductive": {"bound": partial(bounds.transductive, unlabelled=10)},
    "unlike martingale_hoeffding": {"bound": partial(bounds.martingale_hoeffding, width=0.1)},
    "mc_fraction must be a real number": {"mc_fraction": None},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        certify(**BAD[message])


def test_a_recursion_refuses_stages_that_are_empty_or_cut_a_group():
    call = partial(neural.certify_recursive, score, [POSTERIOR] * 2, PRIOR, X, Y, key=KEY)
    with pytest.raises(ValueError, match="each of 0 to 1"):
        call(stage_of_row=np.ones(N, int))
    with pytest.raises(ValueError, match="more than one stage"):
        call(stage_of_row=np.arange(N) % 2, groups=np.arange(N) // 2)
