"""Gaussian processes on concrete, beside the posterior of the marginal likelihood."""

import collections
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.scipy.special import ndtr
from scipy.stats import cauchy
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel

import pbjax as pb
from benchmarks import datasets
from benchmarks.measure import at_most
from pbjax.estimators import PACBayesRegressor
from pbjax.models.gp import Process, SparsePosterior, fit_regressor

_BAND, _TARGET, _RESERVED = 10.0, 0.28, 41
_ESTIMATOR = "PACBayesRegressor(predictor='gibbs')"
_NO_WARPS = ("length", "lengths", "amplitude", "mean")
_CHANCE = "independent"  # the table's few repeats are taken as chance
_GIVEN: dict[str, Any] = {"delta": datasets.DELTA, "groups": _CHANCE}

# A method's name, its certificate, and its predictions for the test rows.
Results = Iterator[tuple[str, pb.Certificate, np.ndarray]]


def concrete(folder: Path | None) -> None:
    """A band of 10 MPa, on a random 80% of the rows at δ = 0.01, as the mean of five splits."""
    if folder is None:
        print("This part needs --data, with concrete.csv.gz in it.")
        return
    X, y = datasets.table("concrete", folder)
    X, rows = X.to_numpy(float), collections.defaultdict(list)
    for seed in range(5):
        train, test = datasets.split(len(y), seed)
        for methods in (_estimators, _on_the_same_rows):
            for name, certificate, predictions in methods(X[train], y[train], X[test]):
                charge = math.log(certificate.delta / certificate.ledger.delta())
                missed = np.mean(abs(predictions - y[test]) > _BAND)
                figures = certificate.bound, certificate.empirical_risk, certificate.kl
                rows[name].append((*figures, charge, missed))
    print("| Method | Certificate | Empirical risk | KL | Nats charged | Test misses |")
    print("|---" * 6 + "|")
    for name, found in rows.items():
        cells = "{:.3f} | {:.3f} | {:.0f} | {:.0f} | {:.3f}".format(*np.mean(found, axis=0))
        print(f"| {name} | {cells} |")
    at_most("certificate", np.mean(rows[_ESTIMATOR], axis=0)[0], _TARGET)
    for prior in ("learned", "origin"):
        bound, error = np.mean([_absolute_error(X, y, prior, seed) for seed in range(5)], axis=0)
        print(f"absolute error, {prior} prior: certificate {bound:.2f}, test {error:.2f} MPa")


def _absolute_error(X: np.ndarray, y: np.ndarray, prior: str, seed: int) -> tuple[float, float]:
    train, test = datasets.split(len(y), seed)
    model = PACBayesRegressor(prior=prior, target_range=(0, 100), delta=datasets.DELTA)
    model.fit(X[train], y[train], groups=_CHANCE)
    return model.certificate_.bound, abs(model.predict(X[test]) - y[test]).mean()


def _estimators(X: np.ndarray, y: np.ndarray, new: np.ndarray) -> Results:
    for predictor in ("gibbs", "deterministic"):
        options = {"loss": "band", "band": _BAND, "delta": datasets.DELTA, "predictor": predictor}
        model = PACBayesRegressor(prior="origin", **options).fit(X, y, groups=_CHANCE)
        yield f"PACBayesRegressor({predictor=})", model.certificate_, model.predict(new)


def _on_the_same_rows(X: np.ndarray, y: np.ndarray, new: np.ndarray) -> Results:
    """Gibbs predictors that share their reserved rows, their scaling and their grid of priors."""
    centre, scale = X[:_RESERVED].mean(axis=0), X[:_RESERVED].std(axis=0)
    prior = Process(length=2 * X.shape[1] ** 0.5, amplitude=4 * _BAND, mean=y[:_RESERVED].mean())
    X, y, new = (X[_RESERVED:] - centre) / scale, y[_RESERVED:], (new - centre) / scale
    for name, options in {
        "The bound, exact, no warps": {"learn": _NO_WARPS, "inducing": len(y)},
        "The bound, exact": {"inducing": len(y)},
        "The bound, 16 inducing points": {"inducing": 16},
    }.items():
        model = fit_regressor(X, y, band=_BAND, prior=prior, **_GIVEN, **options)
        yield name, model.certificate, model.predict(new)
    for name, lengths in {"one length": 1.0, "a length for each": np.ones(X.shape[1])}.items():
        posterior, certificate = _marginal_likelihood(X, y, prior, lengths)
        with jax.enable_x64(True):
            draws = np.random.default_rng(0).normal(*posterior.marginals(new))
        yield f"The marginal likelihood, exact, {name}", certificate, draws


def _weight(steps: Any, scales: list[float]) -> float:
    """The weight of these whole steps on the grid of priors, averaged over Cauchy scales."""
    ends = np.add.outer([-0.5, 0.5], steps)
    return float(np.mean([np.diff(cauchy.cdf(ends, scale=s), axis=0).prod() for s in scales]))


def _marginal_likelihood(
    X: np.ndarray, y: np.ndarray, centre: Process, lengths: float | np.ndarray
) -> tuple[SparsePosterior, pb.Certificate]:
    """Bayes's posterior, for scikit-learn's hyperparameters rounded to the grid."""
    kernel = y.var() * RBF(lengths * X.shape[1] ** 0.5) + WhiteKernel(y.var() / 10)
    with warnings.catch_warnings(action="ignore"):  # a length may run to its limit
        found = GaussianProcessRegressor(kernel).fit(X, y - centre.mean).kernel_
    doublings = np.log2(np.broadcast_to(found.k1.k2.length_scale, X.shape[1]) / centre.length)
    shared = np.round(2 * np.median(doublings))
    amplitude = np.round(np.log2(found.k1.k1.constant_value**0.5 / centre.amplitude))
    own = np.round(doublings - shared / 2)
    weight = _weight([shared, amplitude], [2]) * _weight(own, [1e-300, 1 / 32, 1 / 4, 1])
    length, amplitude = centre.length * 2 ** (shared / 2 + own), centre.amplitude * 2**amplitude
    prior = Process(length=length, amplitude=amplitude, mean=centre.mean)

    def misses(posterior: SparsePosterior, rows: tuple[jax.Array, jax.Array]) -> jax.Array:
        mean, deviation = posterior.marginals(rows[0])
        return sum(ndtr((sign * (rows[1] - mean) - _BAND) / deviation) for sign in (1, -1))

    choices = {"prior": math.ceil(1 / weight)}
    problem = pb.Problem.exact(misses, (X, y), prior, **_GIVEN, choices=choices)
    with jax.enable_x64(True):
        start = SparsePosterior.at(prior, X, jitter=1e-6)
        posterior = start.conditioned(X, y, noise=found.k2.noise_level**0.5)
    return posterior, problem.certify(posterior)
