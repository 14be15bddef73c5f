"""Certificates that follow a training or a search: `minimize`, `sweep` and `select`."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import special

import pbjax as pb
from audits.case import DELTA, Case, Trials, repeated
from pbjax.models.finite import select
from pbjax.models.linear import gibbs_risk
from pbjax.posteriors import Gaussian

_POINTS = np.random.default_rng(0).normal(size=(200, 20))
_POINTS /= np.linalg.norm(_POINTS, axis=1, keepdims=True)


class Sphere(NamedTuple):
    """200 equally likely points of length 1 in 20 dimensions, and each one's chance of +1."""

    positive: np.ndarray
    n: int

    def sample(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        rows = rng.integers(len(_POINTS), size=self.n)
        return _POINTS[rows], np.where(rng.random(self.n) < self.positive[rows], 1.0, -1.0)

    def risk(self, w: np.ndarray) -> float:
        """Of the posterior N(w, I)."""
        says = special.ndtr(_POINTS @ np.asarray(w, np.float64))
        return np.mean(says * (1 - self.positive) + (1 - says) * self.positive)


NOISE = Sphere(np.full(len(_POINTS), 0.5), 30)
_SEPARABLE = Sphere(1.0 * (_POINTS[:, 0] > 0), 200)


def _figures(w: Any, prior: Any, X: Any, y: Any) -> dict[str, Any]:
    return {"risk": gibbs_risk(w, X, y), "kl": ((w - prior) ** 2).sum() / 2, "n": len(y)}


def _trained(prior: Any, X: Any, y: Any, delta: Any) -> Any:
    def objective(w: Any) -> Any:
        return pb.bounds.seeger_objective(**_figures(w, prior, X, y), delta=delta)

    return pb.minimize(objective, prior, steps=50)


@jax.jit
def _minimiser(prior: Any, X: Any, y: Any) -> Any:
    return _trained(prior, X, y, DELTA).params


def minimised(world: Sphere, prior: np.ndarray, X: np.ndarray, y: np.ndarray) -> Trials:
    """Train from this prior, and certify the result."""
    w = np.asarray(_minimiser(prior, X, y), np.float64)
    with jax.enable_x64(True):
        certificate = pb.certify(**_figures(w, prior, X, y), delta=DELTA)
    return Trials.of(certificate, world.risk(w))


def _minimize(world: Sphere, rng: np.random.Generator) -> dict[str, Trials]:
    return {"`minimize`, then `certify`": minimised(world, np.zeros(20), *world.sample(rng))}


def _trainings(rng: np.random.Generator) -> dict[str, Trials]:
    X, y = NOISE.sample(rng)

    def cell(prior: Any, delta: Any) -> dict[str, Any]:
        fit = _trained(prior, X, y, delta)
        return {"fit": fit, **_figures(fit.params, prior, X, y)}

    best = pb.sweep(cell, priors={"prior": 30 * _POINTS[:16]}, delta=DELTA, progress=False).best()
    return {"`sweep` of trainings": Trials.of(best.certificate, NOISE.risk(best.params))}


def _weighted_priors(rng: np.random.Generator) -> dict[str, Trials]:
    """Each model errs as often as it can while `occam` only just fails when it makes no error."""
    n, weights = 100, 1 / np.arange(1, 257)
    weights /= weights.sum()
    truths = 1 - (0.995 * DELTA * weights) ** (1 / n)
    best = pb.sweep(
        lambda risk, delta: {"risk": risk, "kl": np.float64(0), "n": n},
        priors={"risk": rng.binomial(n, truths) / n},
        weights={"risk": weights},
        bound=pb.bounds.occam,
        delta=DELTA,
    ).best()
    np.testing.assert_allclose(best.value, best.certificate.bound, rtol=1e-4)
    return {"`sweep`, unequal weights": Trials.of(best.certificate, truths[best.index["risk"]])}


def _sampled_risks(rng: np.random.Generator) -> dict[str, Trials]:
    """A draw from any posterior is always wrong, with probability ½, or else always right."""

    def cell(posterior: Any, delta: Any, key: Any) -> dict[str, Any]:
        risk = jnp.mean(jax.random.bernoulli(key, 0.5, (20,)), dtype=float)
        return {"risk": risk, "kl": np.float64(0), "n": 10**6, "draws": 20}

    axis, key = {"posterior": range(64)}, jax.random.key(rng.integers(2**31))
    with jax.enable_x64(True):
        best = pb.sweep(cell, posteriors=axis, delta=0.01, delta_mc=0.19, key=key).best()
        return {"`sweep` of sampled risks": Trials.of(best.certificate, 0.5)}


def _of_winners(best: Any, truths: Any) -> Trials:
    """For a sweep with one repetition in each entry of `over`."""
    return Trials.stacked(Trials.of(*pair) for pair in zip(best.certificate, truths, strict=True))


def _static_priors(side: Any, rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    """As `_weighted_priors`, in three named families. For a lower bound, successes are counted."""
    n, weights = 100, {"first": 0.6, "second": 0.3, "third": 0.1}
    truths = 1 - (0.995 * DELTA * np.array([*weights.values()]) / 32) ** (1 / n)
    truths = truths if side == "upper" else 1 - truths
    means = {
        name: rng.binomial(n, truth, (repetitions, 32)) / n
        for name, truth in zip(weights, truths, strict=True)
    }

    def cell(family: str, member: Any, run: Any, delta: Any) -> dict[str, Any]:
        return {"risk": jnp.asarray(means[family])[run, member], "kl": 0.0, "n": n}

    best = pb.sweep(
        cell,
        priors={"family": [*weights], "member": range(32)},
        over={"run": range(repetitions)},
        weights={"family": [*weights.values()]},
        bound=partial(pb.bounds.catoni, c=20.0),  # as tight as `occam` at no error, on both sides
        side=side,
        delta=DELTA,
        progress=False,
    ).best()
    name = f"`sweep`, an axis of names, {side} bounds"
    return {name: _of_winners(best, truths[best.index["family"]])}


def _problems(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    """The cost is −1 for a right answer and 3 for a wrong one. Half of the labels are coins."""
    world = Sphere(np.where(_POINTS[:, 0] > 0, 0.8, 0.5), 100)
    X, y = map(np.stack, zip(*(world.sample(rng) for _ in range(repetitions)), strict=True))

    def cell(scale: Any, rate: Any, run: Any, key: Any, delta: Any) -> Any:
        problem = pb.Problem(
            lambda w, row: jnp.where(row[1] * (row[0] @ w) > 0, -1.0, 3.0),
            (jnp.asarray(X)[run], jnp.asarray(y)[run]),
            Gaussian.isotropic(np.zeros(20), scale=scale),
            surrogate=lambda w, row: 4 * jax.nn.sigmoid(-4 * row[1] * (row[0] @ w) / scale) - 1,
            loss_range=(-1, 3),
            groups="independent",
            delta=delta,
        )
        fit = problem.train(problem.prior, optax.adam(rate), key=key, steps=30, batch_size=100)
        return problem.measure(fit.params, key=key, draws=1000)

    best = pb.sweep(
        cell,
        priors={"scale": [0.3, 1.0]},
        posteriors={"rate": [0.003, 0.01, 0.03, 0.1]},
        over={"run": range(repetitions)},
        delta=DELTA,
        key=jax.random.key(rng.integers(2**31)),
        progress=False,
    ).best()
    mean, scale = best.params.mean, np.exp(best.params.log_scale).reshape(repetitions, -1)
    says = special.ndtr(mean @ _POINTS.T / np.sqrt((scale + 0 * mean) ** 2 @ _POINTS.T**2))
    errors = np.mean(says * (1 - world.positive) + (1 - says) * world.positive, axis=1)
    return {"`sweep` of sampled `Problem`s": _of_winners(best, 4 * errors - 1)}


def _select(bound: Any, name: str, rng: np.random.Generator) -> dict[str, Trials]:
    """The losses lie in [−1, 3], and the 200 rows are 100 subjects, each seen twice."""
    chances, values = [0.9, 0.07, 0.03], np.array([-1.0, 1.0, 3.0])
    losses = np.repeat(rng.choice(values, (100, 16), p=chances), 2, axis=0)
    known = {"loss_range": (-1, 3), "prior": 1 / np.arange(1, 17), "groups": np.arange(200) // 2}
    found = select(losses, bound=bound, delta=DELTA, **known)
    trials = {f"`select`, {name}": Trials.of(found.certificate, values @ chances)}
    if bound in ("seeger", "anytime"):  # every other bound shares one of these two
        trials[f"`select`, {name}: the best"] = Trials.of(found.best_certificate, values @ chances)
    return trials


def _scores(rng: np.random.Generator) -> dict[str, Trials]:
    found = select(rng.random((100, 16)) < 0.7, scores=True, delta=DELTA, groups="independent")
    return {
        "`select`, scores": Trials.of(found.certificate, 0.7),
        "`select`, scores: the best": Trials.of(found.best_certificate, 0.7),
    }


_OF_SELECT = ("seeger", "empirical_bernstein", "unexpected_bernstein", "split_kl", "anytime")
_BOUNDS = {f"`{name}`": name for name in (*_OF_SELECT, "coin_betting", "lever", "hoeffding")}
_BOUNDS["`catoni`, fixed C"] = partial(pb.bounds.catoni, c=1.5)
_SLOW = {"`coin_betting`": 30}  # repetitions

CASES = [
    Case("Linear, pure noise, n = 30", repeated(partial(_minimize, NOISE)), 1000),
    Case("Linear, separable, n = 200", repeated(partial(_minimize, _SEPARABLE)), 1000),
    Case("Linear, pure noise, 16 priors, n = 30", repeated(_trainings), 200),
    Case(
        "256 priors that often make no error, n = 100", repeated(_weighted_priors), 1000, quick=20
    ),
    Case("64 posteriors, 20 draws from each", repeated(_sampled_risks), 500),
    *(
        Case("3 families of 32 priors, n = 100", partial(_static_priors, side), 1000)
        for side in ("upper", "lower")
    ),
    Case("Linear costs, 2 priors × 4 rates, n = 100", _problems, 100),
    Case("16 models that are right 70% of the time, n = 100", repeated(_scores), 300),
    *(
        Case(
            "16 equally good models, 100 groups",
            repeated(partial(_select, bound, name)),
            _SLOW.get(name, 150),
        )
        for name, bound in _BOUNDS.items()
    ),
]
