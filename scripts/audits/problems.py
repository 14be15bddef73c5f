"""`Problem` with each of its options, and the options of `certify` that change what is claimed."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pbjax as pb
from audits._mistakes import hoeffding_below
from audits.case import DELTA, Case, Trials, repeated
from pbjax.posteriors import Categorical, Gaussian

_MODELS, _LOW, _HIGH = 32, 2.0, 5.0
_UNIFORM = Categorical(np.zeros(_MODELS))
_SPREAD = ("empirical_bernstein", "unexpected_bernstein", "split_kl")


def _key(rng: np.random.Generator) -> jax.Array:
    return jax.random.key(rng.integers(2**31))


def _look_up(model: Any, row: Any) -> Any:
    return row[model]


def _averaged(posterior: Categorical, rows: Any, power: int = 1) -> Any:
    return rows**power @ posterior.weights


def _luckiest(table: np.ndarray, side: str) -> Categorical:
    """Nearly all the weight on the model that looks best, though all are equally good."""
    means = table.mean(axis=0)
    return Categorical(30.0 * (means == (means.min() if side == "upper" else means.max())))


def equal_models(rng: np.random.Generator) -> dict[str, Trials]:
    """Every model's loss is drawn from Beta(2, 2), on a range that is not [0, 1]."""
    table, truth = _LOW + (_HIGH - _LOW) * rng.beta(2, 2, (250, _MODELS)), (_LOW + _HIGH) / 2

    def certificates() -> Iterator[tuple[str, pb.Certificate]]:
        for side in ("upper", "lower"):
            posterior = _luckiest(table, side)
            given: dict[str, Any] = {"delta": DELTA, "loss_range": (_LOW, _HIGH), "side": side}
            for bound in ("seeger", *_SPREAD[: 3 if side == "upper" else 1]):
                options = f'bound="{bound}", side="{side}"'
                problem = pb.Problem(_look_up, table, _UNIFORM, bound=bound, **given)
                yield f"`Problem({options})`", problem.certify(posterior, key=_key(rng), draws=2000)
            for bound in ("seeger", "empirical_bernstein"):
                given |= {"bound": bound, "squares": partial(_averaged, power=2)}
                problem = pb.Problem.exact(_averaged, table, _UNIFORM, **given)
                yield f'`Problem.exact(bound="{bound}", side="{side}")`', problem.certify(posterior)

    return {name: Trials.of(certificate, truth) for name, certificate in certificates()}


def rare_draws(rng: np.random.Generator) -> dict[str, Trials]:
    """The loss owes nothing to the row, and a single pass of draws often sees no error."""
    prior = Categorical(np.log([0.99, 0.01]))
    problem = pb.Problem(lambda h, row: h, np.zeros(200), prior, delta=DELTA, mc_fraction=0.9)
    found = problem.certify(prior, key=_key(rng), draws=1)
    return {"`Problem.certify(draws=1)`": Trials.of(found, 0.01)}


def subjects(rng: np.random.Generator, *, grouped: bool = True) -> dict[str, Trials]:
    """A subject's rows all have one loss, and there are more of them if that loss is 0."""
    errs = rng.random(30) < 0.3
    groups = np.repeat(np.arange(30), np.where(errs, 5, 20))
    groups = np.pad(groups, (0, 600 - len(groups)), mode="edge")  # one shape for every sample
    rows, prior = 1.0 * errs[groups], Gaussian(0.0)
    given: dict[str, Any] = {"delta": DELTA, "groups": groups if grouped else "independent"}
    drawn = pb.Problem(lambda h, row: row, rows, prior, **given)
    found = drawn.certify(prior, key=_key(rng), draws=1000)
    if not grouped:
        return {"`Problem` with a subject's rows counted as independent": Trials.of(found, 0.3)}
    closed = pb.Problem.exact(lambda q, rows: rows, rows, prior, **given).certify(prior)
    return {
        "`Problem(groups=…)`": Trials.of(found, 0.3),
        "`Problem.exact(groups=…)`": Trials.of(closed, 0.3),
    }


def trained(rng: np.random.Generator) -> dict[str, Trials]:
    """A location is fitted to Gaussian points in 10 dimensions, under a Gaussian kernel's loss."""
    points, prior = rng.normal(0, 0.3, (20, 10)), Gaussian.diagonal(np.zeros(10), scale=0.1)

    def miss(h: Any, x: Any) -> Any:
        return -jnp.expm1(-jnp.sum((h - x) ** 2) / 2)

    problem, key = pb.Problem(miss, points, prior, delta=DELTA), _key(rng)
    posterior = problem.train(prior, key=key, steps=100, batch_size=20, progress=False).params
    spread = 1 + 0.3**2 + np.exp(2 * np.float64(posterior.log_scale))
    truth = 1 - np.prod(np.exp(-(np.float64(posterior.mean) ** 2) / (2 * spread)) / np.sqrt(spread))
    found = problem.certify(posterior, key=key, draws=2000)
    return {"`Problem.train`, then `certify` with the same key": Trials.of(found, truth)}


def tasks(rng: np.random.Generator, *, nested: bool = True) -> dict[str, Trials]:
    """On each of 20 tasks, each of 32 rules errs at a rate that is drawn from Beta(½, ½)."""
    count, rows, kl = 20, 500, np.log(_MODELS)
    risk = rng.binomial(rows, rng.beta(0.5, 0.5, (count, _MODELS))).mean(axis=0).min() / rows
    if not nested:
        seen = pb.certify(risk, kl, count * rows, DELTA)
        return {"A bound on the tasks seen, quoted for a new task": Trials.of(seen, 0.5)}
    found = pb.certify(pb.certify(risk, kl, count * rows, DELTA / 2), kl, count, DELTA / 2)
    return {"`certify` with a certificate as its risk": Trials.of(found, 0.5)}


def rewards(rng: np.random.Generator) -> dict[str, Trials]:
    """One fixed policy wins 30 or loses 10, with equal chances."""
    mean, given = 40 * rng.binomial(100, 0.5) / 100 - 10, {"loss_range": (-10, 30), "side": "lower"}
    found = {
        '`certify(loss_range=…, side="lower")` with a list of δ': pb.certify(
            mean, 0, 100, [0.01, DELTA], **given
        )[1],
        '`certify(side="lower")` by reflecting `catoni`': pb.certify(
            mean, 0, 100, DELTA, bound=partial(pb.bounds.catoni, c=0.35), **given
        ),
        "`certify` with a user's lower bound": pb.certify(
            mean, 0, 100, DELTA, bound=hoeffding_below, **given
        ),
    }
    return {name: Trials.of(certificate, 10) for name, certificate in found.items()}


CASES = [
    Case("The luckiest of 32 equal models, n = 250", repeated(equal_models), 100),
    Case("A posterior that errs in 1% of its draws, n = 200", repeated(rare_draws), 200),
    Case("30 subjects, with fewer rows where they err", repeated(subjects), 200, quick=10),
    Case(
        "30 subjects, with fewer rows where they err",
        repeated(partial(subjects, grouped=False)),
        100,
        planted=True,
    ),
    Case("A location in 10 dimensions, n = 20", repeated(trained), 50),
    Case("The luckiest of 32 rules on 20 tasks", repeated(tasks), 500, quick=20),
    Case(
        "The luckiest of 32 rules on 20 tasks",
        repeated(partial(tasks, nested=False)),
        500,
        quick=20,
        planted=True,
    ),
    Case("A fair bet, n = 100", repeated(rewards), 500, quick=20),
]
