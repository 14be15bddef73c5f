"""Weighted draws. The sampler's weights are taken as given here: its own tests check them."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import pbjax as pb
from accounts import DELTA, account, figures, spy
from pbjax.posteriors import Gaussian

KEY, N = jax.random.key(0), 120
POINTS = np.random.default_rng(0).normal(1, 0.3, N).astype(np.float32)


def sampler_runs(patch):
    """The list that gets each later run's result, while it still holds all of the particles."""
    return spy(patch, pb.Problem, "_weighted")


def weighted(run, n, risk, delta, *, is_best=False):
    """One of m particles, of weight W and kept with the chance a, has the log ratio ln(am/W)."""
    ensemble = run.posterior
    chances = shares = special.softmax(ensemble.logits)
    if run.hypothesis is not None:
        first = jax.tree.leaves(run.hypothesis)[0]
        shares = [np.array_equal(x, first) for x in jax.tree.leaves(ensemble.hypotheses)[0]]
    ratios = np.log(len(chances) * (1 if is_best else chances + 1e-300)) - ensemble.log_weights
    ratio = np.average(ratios, weights=shares)
    return figures("weighted_draws", n, risk, max(0, ratio), delta=delta, log_ratio=ratio)


@account(r"Problem\.(anneal|certify_weighted).*")
def weighted_hypotheses(patch):
    def loss(h, x):
        return jnp.tanh(h - x) ** 2

    problem = pb.Problem(loss, POINTS, Gaussian(0.0), delta=DELTA, choices={"mine": 3})
    annealed = problem.anneal(Gaussian(0.9, -2.0), key=KEY, stages=5, particles=4, keep="ensemble")
    drawn, log_weights = np.asarray(annealed.posterior.hypotheses), annealed.posterior.log_weights
    risks = np.mean(np.tanh(np.float64(drawn)[:, None] - POINTS) ** 2, axis=1)
    risk = special.softmax(annealed.posterior.logits) @ risks
    yield annealed.certificate, weighted(annealed, N, risk, DELTA / 3 / 8)
    for keep in ("draw", "best"):
        found = problem.certify_weighted(drawn, log_weights, key=KEY, keep=keep)
        risk = risks[drawn == found.hypothesis][0]
        yield found.certificate, weighted(found, N, risk, DELTA / 3 / 8, is_best=keep == "best")
