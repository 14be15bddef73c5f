"""Losses with only an upper limit, and certificates that score a subsample of the rows."""

from typing import Any

import jax
import numpy as np

import pbjax as pb
from audits.case import DELTA, Case, Trials, repeated
from pbjax.posteriors import Categorical

_MODELS, _LIMITS = 32, (-np.inf, 2.0)
_UNIFORM = Categorical(np.zeros(_MODELS))
_GIVEN: dict[str, Any] = {"delta": DELTA, "loss_range": _LIMITS, "groups": "independent"}


def _look_up(model: Any, row: Any) -> Any:
    return row[model]


def _losses(rng: np.random.Generator, n: int) -> tuple[np.ndarray, float]:
    """Mostly a little below 0, with a long tail of gains, and at the limit in one row of 25."""
    table = np.where(rng.random((n, _MODELS)) < 0.04, 2, -rng.exponential(0.1, (n, _MODELS)))
    return table, 0.04 * 2 - 0.96 * 0.1


def luckiest(rng: np.random.Generator) -> dict[str, Trials]:
    """Few rows, so that the choice of a model matters, and the draws hardly do."""
    (table, truth), key = _losses(rng, 60), jax.random.key(rng.integers(2**31))
    posterior = Categorical(30.0 * np.eye(_MODELS)[table.mean(axis=0).argmin()])
    found = {
        f'`Problem(bound="{bound}")` with one limit': pb.Problem(
            _look_up, table, _UNIFORM, bound=bound, **_GIVEN
        ).certify(posterior, key=key, draws=6000)
        for bound in ("bet", "kl_variance")
    }
    found['`Problem.exact(bound="kl_variance")` with one limit'] = pb.Problem.exact(
        lambda q, rows: rows @ q.weights,
        table,
        _UNIFORM,
        squares=lambda q, rows: rows**2 @ q.weights,
        bound="kl_variance",
        **_GIVEN,
    ).certify(posterior)
    return {name: Trials.of(certificate, truth) for name, certificate in found.items()}


def few_draws(rng: np.random.Generator) -> dict[str, Trials]:
    """Many sorted rows, and so few draws that they often miss every loss at the limit."""
    (table, truth), key = _losses(rng, 20_000), jax.random.key(rng.integers(2**31))
    rows, prior, found = np.sort(table[:, 0]), Categorical(np.zeros(1)), {}
    for bound, draws in [
        ("bet", pb.Subsample(40)),
        ("kl_variance", pb.Subsample(40)),
        ("bet", pb.Tolerance(0.1)),
    ]:
        problem = pb.Problem(lambda h, x: x, rows, prior, bound=bound, mc_fraction=0.9, **_GIVEN)
        name = f'`Problem(bound="{bound}")` with a `{type(draws).__name__}`'
        found[name] = Trials.of(problem.certify(prior, key=key, draws=draws), truth)
    given = _GIVEN | {"loss_range": (0, 1), "mc_fraction": 0.9}
    # Nearly tight: draws that miss every mistake give a bound just below this rate.
    plain = pb.Problem(lambda h, x: x, np.sort(rng.random(20_000) < 0.05), prior, **given)
    certificate = plain.certify(prior, key=key, draws=pb.Subsample(40))
    return found | {'`Problem(bound="seeger")` with a `Subsample`': Trials.of(certificate, 0.05)}


def taken_for_all(rng: np.random.Generator) -> dict[str, Trials]:
    table, truth = _losses(rng, 40)
    given = {"bound": "kl_variance", "statistics": {"variance": table[:, 0].var()}}
    found = pb.certify(table[:, 0].mean(), 0, 20_000, DELTA, loss_range=_LIMITS, **given)
    return {"A subsample's moments, given as those of all rows": Trials.of(found, truth)}


CASES = [
    Case("The luckiest of 32 models with a long tail of gains, n = 60", repeated(luckiest), 100),
    Case("40 draws from 20,000 sorted rows", repeated(few_draws), 100),
    Case("40 draws from 20,000 sorted rows", repeated(taken_for_all), 200, quick=60, planted=True),
]
