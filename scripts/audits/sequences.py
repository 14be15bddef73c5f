"""The bounds for dependent losses and for all n at once, with a stop at the worst moment."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from audits._adversary import jointly, lower, worst
from audits._mistakes import bounds
from audits.case import DELTA, Case, Trials

_STEPS, _MODELS, _MEAN = 200, 4, 0.3
_KL, _N = np.log([[_MODELS], [1]]), np.arange(1, _STEPS + 1)

# From a uniform draw, the last loss and the mean so far, to a loss and its mean and variance.
Step = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[Any, Any, Any]]


def _sticky(draw: np.ndarray, last: np.ndarray, _: np.ndarray) -> tuple[Any, Any, Any]:
    """A loss of ½ comes with probability 0.7 after another, and with 0.2 after a loss of 0."""
    chance = 0.2 + last
    return (draw < chance) / 2, chance / 2, chance * (1 - chance) / 4


def _gambler(draw: np.ndarray, _: np.ndarray, mean: np.ndarray) -> tuple[Any, Any, Any]:
    """The expectation never changes, but while the luck is bad the stakes are halved."""
    stake = np.where(mean > _MEAN, 0.5, 1)
    return _MEAN + stake * ((draw < _MEAN) - _MEAN), _MEAN + 0 * stake, stake**2 * 0.21


def _played(step: Step, rng: np.random.Generator, repetitions: int) -> np.ndarray:
    """The losses, means and variances, each of shape (repetitions, models, steps)."""
    last = total = np.zeros((repetitions, _MODELS))
    course = []
    for n in _N:
        course.append(step(rng.random(last.shape), last, total / max(1, n - 1)))
        last = course[-1][0].clip(0, 1)
        total = total + last
    return np.moveaxis(np.array(course), 0, -1).clip(0, 1)


class _Seen(NamedTuple):
    """Means so far, for the most misleading model at each step and for all models together."""

    risk: np.ndarray
    truth: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(cls, course: np.ndarray, side: str) -> "_Seen":
        means = course.cumsum(axis=-1) / _N
        luck = (means[1] - means[0]) * (1 if side == "upper" else -1)
        one = np.take_along_axis(means, luck.argmax(axis=1)[None, :, None], axis=2)
        return cls(*np.concatenate([one, means.mean(axis=2, keepdims=True)], axis=2))


def _judge(course: np.ndarray) -> Callable[..., Trials]:
    """A function that holds a bound to the truth, on some sides, at the last step or at all."""
    seen = {side: _Seen.of(course, side) for side in ("upper", "lower")}

    def judged(bound: Callable[..., Any], *sides: str, stop: bool, **options: Any) -> Trials:
        looks, found = slice(None) if stop else slice(-1, None), []
        for side in sides:
            risk, truth, variance = (x[..., looks] for x in seen[side])
            spread = [variance] if bound is bounds.martingale_bernstein else []
            end = {"side": side} if side == "lower" else {}
            value = bound(risk, *spread, _KL, _N[looks], DELTA, **end, **options)
            found.append(worst((Trials.upper if side == "upper" else lower)(value, truth)))
        return jointly(*found)

    return judged


def _drifting(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    judged, found = _judge(_played(_sticky, rng, repetitions)), {}
    families = {
        "`martingale_bernstein`": (bounds.martingale_bernstein, {"increment": 0.4}),
        "`martingale_hoeffding`": (bounds.martingale_hoeffding, {"width": 0.5}),
        "`martingale_kl`, drift": (bounds.martingale_kl, {"drift": True}),
    }
    for name, (bound, options) in families.items():
        both = partial(judged, bound, "upper", "lower", two_sided=True, **options)
        found[f"{name}, both sides"] = both(stop=False)
        found[f"{name}, both sides, anytime"] = both(stop=True, anytime=True)
        if bound is not bounds.martingale_kl:
            for side in ("upper", "lower"):
                found[f"{name}, {side}, fixed λ"] = judged(bound, side, stop=True, lam=1, **options)
    return found


def _steady(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    judged, both = _judge(_played(_gambler, rng, repetitions)), ("upper", "lower")
    return {
        "`martingale_kl`, both sides": judged(bounds.martingale_kl, *both, stop=False),
        "`martingale_kl`, both sides, anytime": judged(
            bounds.martingale_kl, *both, stop=True, anytime=True
        ),
        "`anytime`": judged(bounds.anytime, "upper", stop=True),
    }


@jax.jit(static_argnums=0)
def _bets(bound: Callable[..., Any], losses: Any, weights: Any, kl: Any) -> Any:
    return jax.vmap(bound, (0, 0, 0, None))(losses, weights, kl, DELTA)


def _betting(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    losses, looks = rng.choice([0, 0.2, 1], (repetitions, 64, _MODELS), p=[0.3, 0.6, 0.1]), []
    for n in (8, 16, 32, 64):
        weights = special.softmax(-2 * losses[:, :n].sum(axis=1), axis=1)
        kl = abs(special.rel_entr(weights, 1 / _MODELS).sum(axis=1))
        looks.append(Trials.upper(_bets(bounds.coin_betting, losses[:, :n], weights, kl), 0.22))
    return {"`coin_betting`, 4 looks": jointly(*looks)}


CASES = [
    Case("4 chains whose losses come in runs, 200 steps", _drifting, 5000),
    Case("4 gamblers who vary their stakes, 200 steps", _steady, 5000, quick=100),
    Case("4 models with rare large losses, n from 8 to 64", _betting, 10_000),
]
