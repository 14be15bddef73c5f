"""Networks and compressed models. The network is one linear score, whose risk is known."""

import math

import jax
import numpy as np
from scipy import special, stats
from sklearn.neighbors import KNeighborsClassifier

from accounts import (
    DELTA,
    KEPT,
    TRAINED,
    Parts,
    account,
    blobs,
    figures,
    let_the_posterior_win,
    sampling_error,
)
from accounts.annealing import sampler_runs, weighted
from accounts.problems import diagonal_kl, laplace_kl
from pbjax.models import compression, neural
from pbjax.posteriors import Gaussian

N, KEY, DRAWS = 400, jax.random.key(0), 8000
X, Y = blobs(N)
START, ALL = np.float32([0.01, 0.02]), np.arange(N)
POSTERIOR = Gaussian(np.float32([0.5, 0.1]), np.float32([-1.5, -1.2]))
GIVEN = {"key": KEY, "delta": DELTA, "choices": {"mine": 4}}


def score(w, x):
    return x @ w


def normal(distribution):
    """The means and the log scales, in float64."""
    own = getattr(distribution, "distribution", distribution)
    return [np.broadcast_to(np.float64(x), 2) for x in (own.mean, own.log_scale)]


def errs(posterior, rows):
    mean, log_scale = normal(posterior)
    return special.ndtr((1 - 2 * Y) * (X @ mean) / np.linalg.norm(X * np.exp(log_scale), axis=1))[
        rows
    ]


def kl(posterior, prior, of_standard=diagonal_kl):
    (mean, log_scale), (centre, log_unit) = normal(posterior), normal(prior)
    return of_standard((mean - centre) / np.exp(log_unit), log_scale - log_unit)


def on_grid(prior):
    """The weight of a prior whose scale was learned."""
    return 6 / (math.pi * prior.index) ** 2 if isinstance(prior, neural.GridPrior) else 1


def sampled(chances, divergence, share, weight=1):
    """A fifth of the share pays for the draws. A prior's weight leaves that whole."""
    shares = {
        "delta": 0.8 * share * weight,
        "delta_mc": 0.2 * share,
        "slack": sampling_error(DRAWS),
    }
    return figures("seeger", len(chances), chances.mean(), divergence, draws=DRAWS, **shares)


def gibbs(posterior, prior, rows, share):
    return sampled(errs(posterior, rows), kl(posterior, prior), share, on_grid(prior))


def drawn(weights, posterior, prior, rows, share, law=stats.norm):
    q, p = (law(mean, np.exp(log_scale)) for mean, log_scale in map(normal, (posterior, prior)))
    ratio, wrong = np.sum(q.logpdf(weights) - p.logpdf(weights)), (X @ np.float64(weights) > 0) != Y
    divergence = kl(posterior, prior, diagonal_kl if law is stats.norm else laplace_kl)
    own = {"delta": share * on_grid(prior), "log_ratio": ratio, "slack": {"log_ratio": 1e-3}}
    return figures("disintegrated", len(rows), wrong[rows].mean(), divergence, **own)


def two_stages(prior, first, second, later, share):
    new, old = errs(second, later), errs(first, later)
    events = {"no better": 1 - old * (1 - new), "errs": new, "worse": new * (1 - old)}
    parts = {f"stage 2, {k}": sampled(x, kl(second, first), share / 6) for k, x in events.items()}
    return Parts({"stage 1, errs": gibbs(first, prior, ALL, share / 2), **parts})


@account("certify_(posterior|draw|recursive).*", "NetworkProblem.*")
def given_posteriors(patch):
    grid = neural.GridPrior(0 * START, index=20)
    given = score, POSTERIOR, grid, X, Y
    yield (
        neural.certify_posterior(*given, draws=DRAWS, **GIVEN),
        gibbs(POSTERIOR, grid, ALL, DELTA / 4),
    )
    weights, found = neural.certify_draw(*given, **GIVEN)
    yield found, drawn(weights, POSTERIOR, grid, ALL, DELTA / 4)

    chain = [POSTERIOR, Gaussian(np.float32([0.7, 0]), POSTERIOR.log_scale)]
    found = neural.certify_recursive(
        score, chain, grid, X, Y, stage_of_row=ALL % 2, draws=DRAWS, **GIVEN
    )
    yield found, two_stages(grid, *chain, ALL[1::2], DELTA / 4)

    problem = neural.NetworkProblem(score, X, Y, neural.GridPrior(0.0), params=START, delta=DELTA)
    found = problem.certify_network(POSTERIOR, key=KEY, draws=DRAWS)
    yield found.certificate, gibbs(POSTERIOR, found.prior, ALL, DELTA)


@account(r"(holdout of )?train_and_certify\(.*")
def trained_networks(patch):
    def fit(**options):
        effort = {"steps": 30, "prior_steps": 30, "draws": DRAWS, "held_out": True}
        found = neural.train_and_certify(score, START, X, Y, **effort, **options, **GIVEN)
        return found, found.posterior, found.prior, found.bound_rows

    found, posterior, prior, rows = fit(prior_scale=1e-9)  # every draw is the prior's mean
    wrong = np.mean((X @ normal(prior)[0] > 0)[rows] != Y[rows])
    yield found.certificate, figures("test_set", N // 2, wrong, delta=KEPT / 4)
    yield found.holdout, figures("test_set", N // 2, wrong, delta=DELTA / 4)

    found, posterior, prior, _ = fit(prior="init")  # from 2 means and, for one layer, 12 scales
    yield found.certificate, gibbs(posterior, prior, ALL, DELTA / 4 / 24)
    found, posterior, prior, _ = fit(prior="init", prior_scale="grid")
    yield found.certificate, gibbs(posterior, prior, ALL, DELTA / 4)
    one, runs = {"prior": "init", "predictor": "deterministic"}, sampler_runs(patch)
    found, *_ = fit(**one, anneal_stages=5)
    wrong = np.mean(found.predict(X) != Y)
    yield found.certificate, weighted(runs[-1], N, wrong, DELTA / 4 / 24 / 8)
    found, posterior, prior, _ = fit(**one, family="laplace", anneal_stages=0)
    yield (
        found.certificate,
        drawn(found.params, posterior, prior, ALL, DELTA / 4 / 24, stats.laplace),
    )
    found, second, first, rows = fit(prior="recursive", stages=2, prior_scale=0.1)
    yield (
        found.certificate,
        two_stages(Gaussian(START, math.log(0.1)), first, second, rows, DELTA / 4),
    )

    let_the_posterior_win(patch)
    found, posterior, prior, rows = fit(prior_scale=0.1)
    assert len(rows) == N // 2
    yield found.certificate, gibbs(posterior, prior, rows, TRAINED / 4)
    found, posterior, prior, rows = fit(prior_scale=0.1, predictor="deterministic")
    yield found.certificate, drawn(found.params, posterior, prior, rows, TRAINED / 4)


@account("learn_code.*")
def code(patch):
    found = compression.learn_code(score, 0 * START, X, Y, levels=3, steps=100, **GIVEN)
    symbols = np.bincount(1 + np.sign(np.asarray(found.model)).astype(int), minlength=3)
    # One of 256 steps, and then the symbols, whose frequencies have Jeffreys's prior.
    orders = 2 / np.prod(special.factorial(symbols))
    length = math.log(256 * orders / stats.dirichlet_multinomial.pmf(symbols, [0.5] * 3, 2))
    wrong = np.mean(found.predict(X) != Y)
    yield found.certificate, figures("test_set", N, wrong, length, delta=DELTA / 4)


@account("pick_to_learn of .*")
def picked(patch):
    """Half of δ is for the last round, and half for the 7 sizes from 2 to 8."""
    given = {"start": 2, "max_picked": 10, "delta": DELTA, "choices": {"mine": 4}}
    for learner in (KNeighborsClassifier(1), compression.KernelLearner()):
        found = compression.pick_to_learn(learner, X, Y, **given)
        counted = np.union1d(found.picked, np.flatnonzero(found.predict(X) != Y))
        is_last = len(found.picked) in (10, len(counted))
        share = DELTA / 4 / (2 if is_last else 2 * 7)
        yield found.certificate, figures("pick_to_learn", N, len(counted) / N, delta=share)
