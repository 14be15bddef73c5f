"""Gaussian processes, as functions and as `PACBayesRegressor(prior="origin")`."""

import math

import numpy as np
from scipy import stats
from scipy.special import ndtr
from sklearn.gaussian_process.kernels import RBF

from accounts import DELTA, account, blobs, figures, normal_mean, shuffling, spy
from accounts.problems import normal_kl
from pbjax.estimators import PACBayesRegressor
from pbjax.models import gp
from pbjax.models.gp import _training

N = 120
X, Y = blobs(N)
TARGETS = np.tanh(X[:, 0]) + 0.1 * X[:, 1]
OUTWARD = {"slack": {"empirical_risk": 1e-4}}  # by which a process rounds its risk


def process(posterior, steps, points):
    """The means and deviations at the points, the KL, and the weight of the prior on its grid."""
    prior = posterior.prior
    powers, kernel = 1 + np.broadcast_to(prior.warp, 2), RBF(prior.length)
    Z, X = (np.array([*map(stats.yeojohnson, A.T, powers)]).T for A in (posterior.inducing, points))
    whitening = np.linalg.cholesky(kernel(Z) + posterior.jitter * np.eye(len(Z)))
    a = np.linalg.solve(whitening, kernel(Z, X)).T
    root = np.tril(posterior.lower, -1) + np.diag(np.exp(posterior.log_scale))
    variances = 1 - np.sum(a**2, axis=1) + np.sum((a @ root) ** 2, axis=1)

    def weight(step):
        scales = (1e-300, 1 / 32, 1 / 4, 1) if np.ndim(step) else (2,)
        ends = np.add.outer([-0.5, 0.5], np.atleast_1d(step))
        return np.mean([np.diff(stats.cauchy.cdf(ends, scale=s), axis=0).prod() for s in scales])

    return (
        prior.mean + prior.amplitude * a @ posterior.mean,
        prior.amplitude * variances**0.5,
        normal_kl(posterior.mean, root, np.eye(len(Z))),
        {name: weight(step) for name, step in steps.items()},
    )


@account(r"gp\.fit_.*")
def processes(patch):
    searches, given = (
        spy(patch, _training, "_search"),
        {"delta": DELTA, "predictor": "deterministic"},
    )
    model = gp.fit_classifier(X, Y, inducing=4, learn=["length"], **given)
    means, deviations, kl, weights = process(model.posterior, searches[-1].settings, X)
    risk, share = (
        ndtr((1 - 2 * Y) * means / deviations).mean(),
        weights["prior's length"],
    )
    yield (
        model.certificate,
        figures("seeger", N, risk, kl, delta=DELTA * share, factor=2, **OUTWARD),
    )

    model = gp.fit_regressor(X, TARGETS, inducing=4, loss="inverted_gaussian", band=0.4, **given)
    means, deviations, kl, weights = process(model.posterior, searches[-1].settings, X)
    errors = (means - TARGETS)[:, None]
    risk = normal_mean(
        lambda z: 1 - np.exp(-(((errors + np.outer(deviations, z)) / 0.4) ** 2))
    ).mean()
    share = DELTA * math.prod(weights.values())
    yield model.certificate, figures("seeger", N, risk, kl, delta=share, factor=1.264, **OUTWARD)


@account(r"PACBayesRegressor\(.*prior='origin'.*")
def origin_regressor(patch):
    order, searches = shuffling(patch), spy(patch, _training, "_search")

    def fit(reserved, unlabelled=None, **options):
        model = PACBayesRegressor(prior="origin", delta=DELTA, **options)
        trained, rows = model.fit(X, TARGETS, unlabelled=unlabelled)._trained, order()[reserved:]
        points = trained.encoder(model._inputs(X[rows]))
        *marginals, kl, weights = process(trained.process.posterior, searches[-1].settings, points)
        return (
            model.certificate_,
            stats.norm(*marginals),
            TARGETS[rows],
            kl,
            DELTA * math.prod(weights.values()),
        )

    found, law, y, kl, share = fit(0, blobs(25)[0], loss="band", band=0.4, predictor="gibbs")
    yield (
        found,
        figures(
            "seeger", N, np.mean(law.cdf(y - 0.4) + law.sf(y + 0.4)), kl, delta=share, **OUTWARD
        ),
    )

    found, law, y, kl, share = fit(N // 5, loss="squared", target_range=(-2, 2))
    first, second = (
        normal_mean(
            lambda z, k=k: (
                (((law.mean()[:, None] + np.outer(law.std(), z)).clip(-2, 2) - y[:, None]) / 4) ** k
            )
        )
        for k in (2, 4)
    )
    own = {"variance": second.mean() - first.mean() ** 2, "loss_range": (0, 16)}
    own["slack"] = OUTWARD["slack"] | {"variance": 1e-4 / 16}  # the same, on the unit scale
    yield found, figures("kl_variance", N - N // 5, 16 * first.mean(), kl, delta=share, **own)
