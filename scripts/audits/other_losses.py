"""Losses without a limit, their quantiles and CVaR, and the ratios of a confusion matrix."""

from functools import partial
from typing import Any

import jax
import numpy as np
from scipy import stats

import pbjax as pb
from audits._adversary import averaged, jointly, luckiest, worst
from audits._mistakes import bounds
from audits.case import DELTA, Case, Trials, repeated
from pbjax.posteriors import Categorical

_MODELS = 32
_UNIFORM = Categorical(np.zeros(_MODELS))


def _above(bound: Any, truth: float) -> Trials:
    """For an upper bound with no limit, whose room is in the units of the loss."""
    bound = np.asarray(bound, np.float64)
    return worst(Trials(bound - truth, np.isinf(bound)))


def _mean_of_luckiest(means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    weights, kl = luckiest(-means)
    return np.einsum("rkh,rh->rk", weights, means), kl


def _unbounded(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    """Every model's loss has the mean 0, and the heaviest lower tail that the assumption allows."""
    n, size = 100, (repetitions, _MODELS)
    normal = _mean_of_luckiest(rng.normal(0, n**-0.5, size))
    gamma = _mean_of_luckiest(1 - rng.gamma(n, 1 / n, size))
    return {
        "`sub_gamma`, Gaussian": _above(bounds.sub_gamma(*normal, n, DELTA, variance=1), 0),
        "`sub_gamma`, gamma": _above(bounds.sub_gamma(*gamma, n, DELTA, variance=1, scale=1), 0),
    }


def _rare_disaster(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    """One row in 1,000 loses 2,000, and the variance is read off the sample."""
    losses = rng.normal(size=(repetitions, 100)) + 2000 * (rng.random((repetitions, 100)) < 1e-3)
    bound = bounds.sub_gamma(losses.mean(axis=1), 0, 100, DELTA, variance=losses.var(axis=1))
    return {"`sub_gamma` with the sample's own variance": _above(bound, 2)}


def _weighted(rng: np.random.Generator, repetitions: int, *, smoothed: bool) -> dict[str, Trials]:
    """Each of 32 rules matches the logger with a chance of 0.02, and is then paid 1."""
    n, lam = 400, 0.02
    matches = rng.binomial(n, 0.02, (repetitions, _MODELS)) / n
    weights, kl = luckiest(matches)
    risk = averaged(weights, matches) * (np.log1p(lam * 50) / lam if smoothed else 50)
    bound = np.asarray(bounds.log_smoothing(risk, kl, n, DELTA, lam=lam), np.float64)
    name = "`log_smoothing`" if smoothed else "`log_smoothing` given a mean that is not smoothed"
    return {name: worst(Trials(1 - bound, bound <= 0))}


def _tails(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    """Losses are uniform on [0, 1], so the worst fifth begins at 0.8 and has the mean 0.9."""
    n, thresholds = 200, np.array([0.7, 0.79, 0.85, 0.95])
    share, quantiles, means = DELTA / len(thresholds), [], []
    for losses in (rng.random((len(part), _MODELS, n)) for part in _parts(repetitions)):
        over = [losses - threshold for threshold in thresholds]
        quantiles.append([np.mean(x > 0, axis=2) for x in over])
        means.append([x.clip(0).mean(axis=2) for x in over])

    def at_best_threshold(bound: Any, figures: list[Any]) -> np.ndarray:
        found = zip(np.concatenate(figures, axis=1), thresholds, strict=True)
        return np.min(
            [bound(*_mean_of_luckiest(x), n, share, threshold=t, tail=0.2) for x, t in found],
            axis=0,
        )

    return {
        "`quantile`, 4 thresholds": _above(at_best_threshold(bounds.quantile, quantiles), 0.8),
        "`cvar`, 4 thresholds": worst(Trials.upper(at_best_threshold(bounds.cvar, means), 0.9)),
    }


def _parts(repetitions: int) -> list[np.ndarray]:
    """Few enough at a time for the memory."""
    return np.array_split(np.arange(repetitions), -(-repetitions // 500))


def _luckiest_model(table: np.ndarray) -> Categorical:
    return Categorical(30.0 * (np.arange(_MODELS) == table.mean(axis=0).argmin()))


def _problems(rng: np.random.Generator) -> dict[str, Trials]:
    """Every model's loss is exponential, and for the CVaR it is capped at 6."""
    table, key = rng.exponential(size=(500, _MODELS)), jax.random.key(rng.integers(2**31))
    posterior, thresholds = _luckiest_model(table > 1.5), np.arange(1, 4, 0.25)
    given: dict[str, Any] = {"tail": 0.2, "key": key, "draws": 1}

    def problem(table: np.ndarray) -> pb.Problem:
        return pb.Problem(lambda h, row: row[h], table, _UNIFORM, delta=DELTA, loss_range=(0, 6))

    start = stats.expon.isf(0.2)
    mean_of_worst = start + 1 - np.exp(start - 6)
    bound = partial(pb.bounds.sub_gamma, variance=2)  # the mean square of a positive loss
    exact = pb.Problem.exact(lambda q, x: x @ q.weights, table, _UNIFORM, delta=DELTA, bound=bound)
    return {
        "`Problem.certify_quantile`": Trials.of(
            problem(table).certify_quantile(posterior, thresholds, **given), start
        ),
        "`Problem.certify_cvar`": Trials.of(
            problem(table.clip(0, 6)).certify_cvar(posterior, thresholds, **given), mean_of_worst
        ),
        "`Problem.exact` with `sub_gamma`": Trials.of(exact.certify(_luckiest_model(table)), 1),
    }


_CONFUSION = np.array([[0.5, 0.06, 0.04], [0.03, 0.22, 0.05], [0.02, 0.02, 0.06]])


def _ratios(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    """Misses are 0.04 of all rows and hits 0.06, for every model."""
    shares = rng.multinomial(400, [0.04, 0.06, 0.9], (repetitions, _MODELS)) / 400
    misses, hits = shares[..., 0], shares[..., 1]
    weights, kl = luckiest(0.4 * hits - 0.6 * misses)
    bound = bounds.confusion_ratio(
        averaged(weights, misses), averaged(weights, hits), kl, 400, DELTA
    )
    return {"`confusion_ratio`": worst(Trials.upper(bound, 0.4))}


def _matrices(rng: np.random.Generator) -> dict[str, Trials]:
    """All twelve certificates must hold together, for the model that looks best."""
    n, hits = 400, np.diag(_CONFUSION)
    matrices = rng.multinomial(n, _CONFUSION.ravel(), _MODELS).reshape(-1, 3, 3)
    best = matrices[np.trace(matrices, axis1=1, axis2=2).argmax()]
    rows, columns = _CONFUSION.sum(axis=1), _CONFUSION.sum(axis=0)
    truths = np.r_[1 - hits / rows, hits / rows, hits / columns, 2 * hits / (rows + columns)]

    def judged(**options: Any) -> Trials:
        found = pb.certify_confusion(best, np.log(_MODELS), n, DELTA, **options)
        every = found.error + found.recall + found.precision + found.f1
        return jointly(*map(Trials.of, every, truths))

    return {"`certify_confusion`": judged(), "`certify_confusion`, sampled": judged(sampled=True)}


_REWARDS = "32 rules that are paid 50 in one round of 50, n = 400"
CASES = [
    Case("32 models with unbounded losses, n = 100", _unbounded, 10_000),
    Case("A rare and huge loss, n = 100", _rare_disaster, 10_000, planted=True),
    Case(_REWARDS, partial(_weighted, smoothed=True), 10_000),
    Case(_REWARDS, partial(_weighted, smoothed=False), 10_000, planted=True),
    Case("32 models with uniform losses, n = 200", _tails, 10_000),
    Case("The luckiest of 32 models with exponential losses, n = 500", repeated(_problems), 200),
    Case("32 models and a rare class, n = 400", _ratios, 10_000),
    Case("The luckiest of 32 models on three classes, n = 400", repeated(_matrices), 300),
]
