"""`tune`, the predictors, a prior that is kept, and problems from statistics."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import pbjax as pb
from accounts import DELTA, account, blobs, figures
from pbjax import predictors
from pbjax.posteriors import Categorical, Gaussian

KEY, N = jax.random.key(0), 120
TABLE = np.random.default_rng(0).random((N, 4)) < [0.5, 0.05, 0.3, 0.5]
WEIGHTS = np.array([0.1, 0.6, 0.2, 0.1])
PRIOR, POSTERIOR = Categorical(np.zeros(4)), Categorical(np.log(WEIGHTS))
RISK, KL = (TABLE @ WEIGHTS).mean(), special.rel_entr(WEIGHTS, 1 / 4).sum()
ROWS, GIVEN = pb.Rows(TABLE, groups="independent"), {"delta": DELTA, "choices": {"loss": 2}}


def errs(model, row):
    return row[model]


def averaged(posterior, rows):
    return rows @ posterior.weights


@account("one_draw.*")
def one_draw(patch):
    for side in ("upper", "lower"):
        problem = pb.Problem(errs, ROWS, PRIOR, predictor=predictors.one_draw(), side=side, **GIVEN)
        found = problem.certified(POSTERIOR, key=KEY)
        drawn = int(found.hypothesis)
        own = {"log_ratio": math.log(4 * WEIGHTS[drawn]), "side": side, "delta": DELTA / 2}
        yield found.certificate, figures("disintegrated", N, TABLE[:, drawn].mean(), KL, **own)


@account("keep_prior.*")
def kept_prior(patch):
    good, sure = Categorical(40.0 * np.eye(4)[1]), TABLE[:, 1].mean()
    for predictor in (predictors.gibbs(), predictors.one_draw()):
        problem = pb.Problem(errs, ROWS, good, predictor=predictor, **GIVEN)
        found = problem.certified(good, key=KEY, keep_prior=True, draws=N).certificate
        yield found, figures("test_set", N, sure, delta=0.95 * DELTA / 2)
    found = pb.Problem.exact(averaged, ROWS, good, **GIVEN).certified(PRIOR, keep_prior=True)
    yield found.certificate, figures("occam", N, sure, delta=0.95 * DELTA / 2)
    found = pb.Problem.exact(averaged, ROWS, PRIOR, **GIVEN).certified(good, keep_prior=True)
    yield found.certificate, figures("seeger", N, sure, math.log(4), delta=DELTA / 40)


@account(r"Problem\.from_statistics", "convex_mean")
def statistics_and_averages(patch):
    def measure(posterior):
        return pb.Evidence(posterior.weights @ TABLE.mean(axis=0))

    expected = figures("seeger", N, RISK, KL, delta=DELTA / 2)
    yield pb.Problem.from_statistics(measure, PRIOR, n=N, **GIVEN).certify(POSTERIOR), expected
    problem = pb.Problem.exact(averaged, ROWS, PRIOR, predictor=predictors.convex_mean(), **GIVEN)
    yield problem.certify(POSTERIOR), expected


@account("tune .*")
def tuned(patch):
    X, y = blobs(N, noise=0.2)
    x = (2 * y[:, None] - 1) * X / np.linalg.norm(X, axis=1, keepdims=True)

    def build(centre, margin):
        def losses(posterior, x):
            return jax.scipy.special.ndtr(margin - x @ posterior.mean)

        prior, predictor = Gaussian(centre * jnp.eye(2)[0]), predictors.at_margin(margin)
        return pb.Problem.exact(losses, x, prior, predictor=predictor, **GIVEN)

    shares = {0.5: 0.2, 1.0: 0.3, 2.0: 0.5}
    margins = pb.Listed([*shares], weights=[*shares.values()])
    lists = {"centre": pb.Listed.integers(start=2), "margin": margins}
    found = pb.tune(build, lists, np.ones(2), coordinates=lambda w, **_: Gaussian(w))
    w, (centre, margin) = np.float64(found.hypothesis), found.settings.values()
    mass = np.diff(stats.cauchy.cdf([centre - 0.5, centre + 0.5], scale=2))[0]
    risk, kl = stats.norm.cdf(margin - x @ w).mean(), np.sum((w - [centre, 0]) ** 2) / 2
    own = {"delta": DELTA / 2 * mass * shares[margin], "factor": 1 / stats.norm.cdf(margin)}
    yield found.certificate, figures("seeger", N, risk, kl, **own)
