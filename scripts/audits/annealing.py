"""Weighted draws: `Problem.anneal`, a user's own sampler, and the mistakes that weights invite."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import pbjax as pb
from audits._mistakes import bounds
from audits.case import DELTA, Case, Trials, repeated
from pbjax.posteriors import Categorical, Gaussian

_MODELS, _N = 8, 50
# Some model makes no error with a probability just below δ, where Catoni's form is exact at C = ∞.
_RISK = 1 - (0.995 * DELTA / _MODELS) ** (1 / _N)
_SHARP = partial(pb.bounds.catoni, c=10.0)


def _key(rng: np.random.Generator) -> jax.Array:
    return jax.random.key(rng.integers(2**31))


def _in_cell(h: Any, row: Any) -> Any:
    """The real line is cut into cells of equal prior mass, and each cell is one model."""
    return row[jnp.sum(h > special.ndtri(np.arange(1, _MODELS) / _MODELS))]


def _near_cell(h: Any, row: Any) -> Any:
    return 0.99 * _in_cell(h, row) + 0.01 * jax.nn.sigmoid(h)


def annealed(rng: np.random.Generator, keep: str, **options: Any) -> dict[str, Trials]:
    rows = pb.Rows(rng.random((_N, _MODELS)) < _RISK, groups="independent")
    problem = pb.Problem(
        _in_cell, rows, Gaussian(0.0), surrogate=_near_cell, delta=DELTA, **options
    )
    found = problem.anneal(Gaussian(0.2), key=_key(rng), stages=10, particles=32, keep=keep)
    name = f'`Problem.anneal(keep="{keep}")`' + " with `catoni`" * bool(options)
    return {name: Trials.of(found.certificate, _RISK)}


def own_sampler(rng: np.random.Generator, keep: str) -> dict[str, Trials]:
    """The sampler proposes from the Gibbs posterior itself, and so has exact weights."""
    table = rng.random((_N, _MODELS)) < _RISK
    log_shares = special.log_softmax(-10.0 * table.sum(axis=0))
    drawn = rng.choice(_MODELS, 2, p=np.exp(log_shares))
    given = pb.Rows(table, groups="independent"), Categorical(np.zeros(_MODELS))
    problem = pb.Problem(lambda h, row: row[h], *given, bound=_SHARP, delta=DELTA)
    log_weights = -np.log(_MODELS) - log_shares[drawn]
    found = problem.certify_weighted(drawn, log_weights, key=_key(rng), keep=keep)
    return {f'`Problem.certify_weighted(keep="{keep}")`': Trials.of(found.certificate, _RISK)}


# Below, there are very many hypotheses. Each errs on a row if a fair coin of its own says so.


def _tilted(rng: np.random.Generator, shape: Any, c: float) -> tuple[np.ndarray, np.ndarray]:
    """The risks on 1,000 rows of draws from the Gibbs posterior at nC, and their exact −ln W."""
    errors = rng.binomial(1000, special.expit(-c), shape)
    return errors / 1000, -c * errors - 1000 * np.log((1 + np.exp(-c)) / 2)


def _tail(errs: bool, rng: np.random.Generator, repetitions: int) -> Any:
    risk, log_ratio = _tilted(rng, repetitions, 0.5)
    if not errs:
        return bounds.weighted_draws(risk, log_ratio, 1000, DELTA)
    level = np.minimum(0.5, DELTA * np.exp(-log_ratio))
    return stats.beta.isf(level, 1000 * risk + 1, 1000 * (1 - risk))


def _best_run(errs: bool, rng: np.random.Generator, repetitions: int) -> Any:
    risks, log_ratios = _tilted(rng, (repetitions, 1000), 0.0)
    log_ratio = log_ratios[:, 0] + (0 if errs else np.log(1000))
    return bounds.weighted_draws(risks.min(axis=1), log_ratio, 1000, DELTA, c=0.2)


def _normalised(errs: bool, rng: np.random.Generator, repetitions: int) -> Any:
    risks, log_ratios = _tilted(rng, (repetitions, 8), 0.5)
    if errs:
        log_ratios = -special.log_softmax(-log_ratios, axis=1)
    return bounds.weighted_draws(risks.mean(axis=1), log_ratios.mean(axis=1), 1000, DELTA)


def _greedy(errs: bool, rng: np.random.Generator, repetitions: int) -> Any:
    """A draw from the prior makes 1,000 moves, whose proposals are draws from the prior."""
    risks, log_ratios = _tilted(rng, (repetitions, 1000), 0.0)
    risk = risks.min(axis=1) if errs else risks[:, -1]
    return bounds.weighted_draws(risk, log_ratios[:, 0], 1000, DELTA, c=0.2)


def _twins(problem: str, mistake: str, bound: Callable[..., Any]) -> list[Case]:
    """The correct procedure and the mistaken one, on the same samples."""

    def run(errs: bool, *arguments: Any) -> dict[str, Trials]:
        name = "`weighted_draws`" + f", {mistake}" * errs
        return {name: Trials.upper(bound(errs, *arguments), 0.5)}

    named = f"Countless fair coins, n = 1,000: {problem}"
    return [Case(named, partial(run, errs), 2000, 100, errs) for errs in (False, True)]


_FLAWLESS = "8 models that often make no error, n = 50"
CASES = [
    Case(_FLAWLESS, repeated(partial(annealed, keep="draw", bound=_SHARP)), 150),
    Case(_FLAWLESS, repeated(partial(annealed, keep="best")), 20),
    Case(_FLAWLESS, repeated(partial(annealed, keep="ensemble", bound=_SHARP)), 60),
    *(Case(_FLAWLESS, repeated(partial(own_sampler, keep=k)), 200) for k in ("draw", "ensemble")),
    *_twins("a draw from a Gibbs posterior", "replaced by the binomial tail at δW", _tail),
    *_twins("the best of 1,000 runs or particles", "with the choice uncharged", _best_run),
    *_twins("8 particles", "with the weights normalised", _normalised),
    *_twins("a chain", "with moves that accept only a lower risk", _greedy),
]
