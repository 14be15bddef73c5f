"""Gaussians from other libraries, as posteriors and priors."""

import jax
import numpy as np
from scipy import special, stats

from accounts import DELTA, account, figures, sampling_error
from accounts.problems import normal_kl
from audits import elsewhere


@account("From elsewhere: .*")
def from_elsewhere(patch):
    rng = np.random.default_rng(0)
    mean, picked = rng.normal(size=elsewhere.SIZE), np.arange(4 * elsewhere.SIZE) // 4
    rows, n = (elsewhere.AXES[picked], np.sign(mean[picked])), len(picked)
    for _, pair in elsewhere.pairs(mean, rng):
        found, chance = elsewhere.certified(pair, rows, jax.random.key(0))
        risk, share = np.where(mean > 0, 1 - chance, chance).mean(), 1 / len(pair.prior_covariances)
        root, *prior_roots = np.linalg.cholesky([pair.covariance, *pair.prior_covariances])
        kl = -special.logsumexp([-normal_kl(pair.mean, root, x) for x in prior_roots], b=share)
        if pair.predictor:
            density, h = stats.multivariate_normal.logpdf, found.hypothesis
            of_prior = [density(h, cov=each) for each in pair.prior_covariances]
            ratio = density(h, pair.mean, pair.covariance) - special.logsumexp(of_prior, b=share)
            expected = figures("disintegrated", n, risk, kl, log_ratio=ratio)
        else:
            shares = {"delta": 0.8 * DELTA, "delta_mc": 0.2 * DELTA}
            expected = figures("seeger", n, risk, kl, slack=sampling_error(5000), **shares)
        yield found.certificate, expected
