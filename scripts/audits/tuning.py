"""`tune`, the predictors, a prior that is kept, and problems from statistics."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import pbjax as pb
from audits.case import DELTA, Case, Trials, repeated
from pbjax import predictors
from pbjax.posteriors import Categorical, Gaussian

_MODELS, _ROWS = 32, 250
_UNIFORM = Categorical(np.zeros(_MODELS))


def _errs(model: Any, row: Any) -> Any:
    return row[model] > 0


def _averaged(posterior: Categorical, rows: Any) -> Any:
    return rows @ posterior.weights


def coins(rng: np.random.Generator) -> dict[str, Trials]:
    """Every model errs on half of all rows, and the posterior favours the lucky ones."""
    table, key = 1.0 * rng.integers(2, size=(_ROWS, _MODELS)), jax.random.key(rng.integers(2**31))
    rows, means = pb.Rows(table, groups="independent"), table.mean(axis=0)
    lucky, one = Categorical(-200 * means), predictors.one_draw()
    problem = partial(pb.Problem, _errs, rows, _UNIFORM, delta=DELTA)

    def listed(model: int) -> pb.Problem:
        prior = Categorical(30.0 * np.eye(_MODELS)[model])
        return pb.Problem.exact(_averaged, rows, prior, delta=DELTA)

    def measure(posterior: Categorical) -> pb.Evidence:
        return pb.Evidence(posterior.weights @ means)

    lists = {"model": pb.Listed(range(4), weights=[4, 2, 1, 1])}
    measured = pb.Problem.from_statistics(measure, _UNIFORM, n=_ROWS, delta=DELTA)
    exact = pb.Problem.exact(_averaged, rows, _UNIFORM, delta=DELTA)
    kept: Any = {"key": key, "keep_prior": True, "draws": 2000}
    found = {
        "`one_draw`": problem(predictor=one).certified(lucky, key=key),
        '`one_draw` with `side="lower"`': problem(predictor=one, side="lower").certified(
            Categorical(200 * means), key=key
        ),
        "`keep_prior`": problem().certified(lucky, **kept),
        "`keep_prior` with `one_draw`": problem(predictor=one).certified(lucky, **kept),
        "`keep_prior` in an exact problem": exact.certified(lucky, keep_prior=True),
        "`Problem.from_statistics`": measured.certified(lucky, untrained=_UNIFORM),
        "`tune` on a weighted grid": pb.tune(listed, lists, lambda each: each.prior, steps=2),
    }
    return {name: Trials.of(each.certificate, 0.5) for name, each in found.items()}


def half_spaces(rng: np.random.Generator) -> dict[str, Trials]:
    """Two Gaussian classes in 3 dimensions, whose centres lie 3 apart along the first."""
    y = rng.choice([-1.0, 1.0], 400)
    signed = y[:, None] * rng.normal(size=(400, 3)) + [1.5, 0, 0]
    rows = pb.Rows(signed / np.linalg.norm(signed, axis=1, keepdims=True))

    def build(centre: Any, margin: Any = None) -> pb.Problem:
        def losses(mean: Gaussian, x: Any) -> Any:
            return jax.scipy.special.ndtr((0 if margin is None else margin) - x @ mean.mean)

        predictor = predictors.scaled(2) if margin is None else predictors.at_margin(margin)
        prior = Gaussian(centre * jnp.eye(3)[0])
        return pb.Problem.exact(losses, rows, prior, predictor=predictor, delta=DELTA)

    lists = {"centre": pb.Listed.integers(start=3)}
    margins = {"margin": pb.Listed([0.5, 1.0, 2.0, 3.0])}
    options: Any = {"coordinates": lambda w, **_: Gaussian(w), "steps": 30, "progress": False}
    found = {
        "`tune` on whole numbers, with `scaled`": pb.tune(build, lists, np.ones(3), **options),
        "`tune` with `at_margin`": pb.tune(build, lists | margins, np.ones(3), **options),
    }
    return {
        name: Trials.of(each.certificate, stats.norm.sf(1.5 * w[0] / np.linalg.norm(w)))
        for name, each in found.items()
        for w in [np.float64(each.hypothesis)]
    }


def forecasts(rng: np.random.Generator) -> dict[str, Trials]:
    """Constant forecasts of a fair coin, under the squared loss."""
    values, y = np.linspace(0.4, 0.6, 8), 1.0 * rng.integers(2, size=_ROWS)
    logits = -300 * ((values - y[:, None]) ** 2).mean(axis=0)
    problem = pb.Problem.exact(
        lambda posterior, y: (values - y[:, None]) ** 2 @ posterior.weights,
        pb.Rows(y, groups="independent"),
        Categorical(np.zeros(8)),
        predictor=predictors.convex_mean(),
        loss_range=(0.16 - 1e-9, 0.36 + 1e-9),
        delta=DELTA,
    )
    truth = 0.25 + (special.softmax(logits) @ values - 0.5) ** 2
    return {"`convex_mean`": Trials.of(problem.certify(Categorical(logits)), truth)}


CASES = [
    Case("32 fair coins, n = 250", repeated(coins), 150),
    Case("Two Gaussian classes, n = 400", repeated(half_spaces), 50),
    Case("8 forecasts of a fair coin, n = 250", repeated(forecasts), 200),
]
