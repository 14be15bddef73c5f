"""Slips in Python that pbjax can see, made under its default settings.

Unless a case says otherwise the labels are coins, so that every true error is ½. A refusal must
name its cause. Where a certificate is the right answer, a refusal fails the audit.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.special import ndtr
from sklearn.ensemble import ExtraTreesClassifier, GradientBoostingClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import pbjax as pb
from audits._worlds import guarded
from audits.case import DELTA, Trials
from audits.networks import linear
from pbjax.estimators import GraphClustering, PACBayesClassifier, PACBayesRegressor
from pbjax.models import bandits, compression, neural
from pbjax.models.linear import certify_svm, gibbs_risk
from pbjax.models.vote import certify_ensemble
from pbjax.posteriors import Categorical, Gaussian

Rng = np.random.Generator
_EFFORT: dict[str, Any] = {"steps": 5, "prior_steps": 50, "draws": 2000, "progress": False}


def _coins(rng: Rng, n: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    return rng.normal(size=(n, columns)), rng.integers(2, size=n)


def _key(rng: Rng) -> jax.Array:
    return jax.random.key(rng.integers(2**31))


def _network(start: np.ndarray, X: Any, y: Any, key: jax.Array, **options: Any) -> Trials:
    found = neural.train_and_certify(
        linear, np.float32(start), X, y, key=key, delta=DELTA, **_EFFORT, **options
    )
    return Trials.of(found.certificate, 0.5)


def _projected(rng: Rng) -> tuple[np.ndarray, np.ndarray, pb.Rows, pb.Rows]:
    """A sorted file's projection, which is fitted on 60% of it under a typed key, and the split."""
    X, y = _coins(rng, 150, 200)
    seen, unseen = pb.Rows((X, y := np.sort(y))).split(0.6, key=jax.random.key(0))
    return X @ np.linalg.lstsq(seen.data[0], 20.0 * seen.data[1] - 10)[0][:, None], y, seen, unseen


def split_network(rng: Rng, *, passed_on: bool = True) -> Trials:
    X, y, seen, _ = _projected(rng)
    return _network(
        np.zeros(1), X, y, jax.random.key(0), prior_rows=seen.index if passed_on else None
    )


def _signs_err(posterior: Gaussian, rows: Any) -> Any:
    return ndtr((1 - 2 * rows[1]) * jnp.sign(rows[0][:, 0]) * posterior.mean[0])


def split_problem(rng: Rng) -> Trials:
    X, y, _, unseen = _projected(rng)
    rows, prior = unseen.with_data((X[unseen.index], y[unseen.index])), Gaussian(np.array([5.0]))
    return Trials.of(pb.Problem.exact(_signs_err, rows, prior, delta=DELTA).certify(prior), 0.5)


def fresh_start(rng: Rng) -> Trials:
    return _network(rng.normal(size=60), *_coins(rng, 150, 60), _key(rng))


def trained_start(rng: Rng, **options: Any) -> Trials:
    X, y = _coins(rng, 150, 60)
    return _network(100 * np.linalg.lstsq(X, y - 0.5)[0], X, y, _key(rng), **options)


def frozen_learner(rng: Rng) -> Trials:
    X, y = _coins(rng, 100, 4)
    learner = FrozenEstimator(ExtraTreesClassifier(3, random_state=0).fit(X, y))
    return Trials.of(compression.pick_to_learn(learner, X, y, delta=DELTA).certificate, 0.5)


def old_rows(kind: type, rng: Rng) -> Trials:
    X, y = _coins(rng, 120, 6)
    model = kind(n_estimators=20, random_state=0).fit(X, y)
    return Trials.of(pb.certify_holdout(model, X, y, delta=DELTA), 0.5)


def old_voters(rng: Rng) -> Trials:
    X, y = _coins(rng, 120, 6)
    trees = ExtraTreesClassifier(5, random_state=0).fit(X, y).estimators_
    return Trials.of(certify_ensemble(trees, X, y, delta=DELTA).certificate, 0.5)


def frozen_step(rng: Rng) -> Trials:
    X, y = _coins(rng, 100, 2000)
    model = make_pipeline(FrozenEstimator(SelectKBest(k=40).fit(X, y)), LogisticRegression())
    return Trials.of(certify_svm(model.fit(X, y), X, y, delta=DELTA, predictor="gibbs"), 0.5)


def numbered_rows(rng: Rng) -> Trials:
    X, y = _coins(rng, 200, 3)
    table = pd.DataFrame(X, columns=[*"abc"]).assign(case=1001 + np.arange(200))
    return Trials.of(PACBayesClassifier(delta=DELTA).fit(table, np.sort(y)).certificate_, 0.5)


def swept_loss(rng: Rng) -> Trials:
    """The axis picks the column that the loss reads."""
    data, prior = _coins(rng, 40, 2000), Gaussian(np.array([5.0]))

    def cell(column: Any, delta: Any) -> Any:
        def errs(posterior: Gaussian, rows: Any) -> Any:
            return _signs_err(posterior, (rows[0][:, column, None], rows[1]))

        return pb.Problem.exact(errs, data, prior, delta=delta).measure(prior)

    grid = pb.sweep(cell, posteriors={"column": np.arange(2000)}, delta=DELTA)
    return Trials.of(grid.best().certificate, 0.5)


def _mean_loss(posterior: Categorical, losses: Any) -> Any:
    return losses @ posterior.weights


def swept_prior(axis: Callable[..., Any], wrap: Callable[..., Any], rng: Rng) -> Trials:
    """The axis picks the coin on which the prior sits."""
    losses = 1.0 * rng.integers(2, size=(20, 12))

    def cell(coin: Any, delta: Any) -> Any:
        prior = Categorical(wrap(lambda k: 40.0 * (jnp.arange(12) == k))(coin))
        problem = pb.Problem.exact(_mean_loss, losses, prior, delta=delta, groups="independent")
        return problem.measure(prior)

    grid = pb.sweep(cell, posteriors={"coin": axis([*range(12)])}, delta=DELTA)
    return Trials.of(grid.best().certificate, 0.5)


def swept_range(rng: Rng) -> Trials:
    """Each of 20 models loses 0.1, or once in 50 rows 100. Some have been lucky so far."""
    losses, key = np.where(rng.random((80, 20)) < 0.02, 100, 0.1), _key(rng)

    def cell(model: Any, delta: Any) -> Any:
        prior, posterior = Categorical.uniform(20), Categorical(40.0 * (jnp.arange(20) == model))
        problem = pb.Problem(lambda h, row: row[h], losses, prior, delta=delta)
        return problem.measure(posterior, key=key, draws=800)

    grid = pb.sweep(cell, posteriors={"model": np.arange(20)}, delta=DELTA)
    return Trials.of(grid.best().certificate, 0.98 * 0.1 + 2)


def no_range(rng: Rng) -> Trials:
    """The target is 0 or 1, but once in 100 rows 500. No prediction errs by less than 4.99."""
    X, y = _coins(rng, 60, 2)
    model = PACBayesRegressor(delta=DELTA).fit(X, np.where(rng.random(60) < 0.01, 500, y))
    if getattr(model, "certificate_", None) is None:
        raise ValueError("there is no certificate")
    return Trials.of(model.certificate_, 4.99)


def closure(rng: Rng) -> Trials:
    """The loss asks the nearest of the problem's own rows for the label."""
    X, y = _coins(rng, 100, 4)

    def errs(_: Any, row: Any) -> Any:
        return jnp.asarray(y)[jnp.argmin(jnp.sum((X - row[0]) ** 2, axis=1))] != row[1]

    problem = pb.Problem(errs, (X, y), Gaussian(0.0), delta=DELTA)
    return Trials.of(problem.certify(problem.prior, key=_key(rng), draws=1000), 0.5)


def false_propensities(rng: Rng) -> Trials:
    """Each state has an action that is taken in 85% of its rounds, but logged as a third."""
    states = rng.integers(3, size=3000)
    actions = (states + rng.choice(3, 3000, p=[0.85, 0.1, 0.05])) % 3
    log = states, actions, rng.random(3000) < 0.25, np.full(3000, 1 / 3)
    found = bandits.learn_policy(*log, n_states=3, n_actions=3, delta=DELTA)
    return Trials.of(found.certificate, 0.25)


def states_of_the_log(rng: Rng) -> Trials:
    """No state ever recurs, so a policy for the logged ones plays at random on new ones."""
    actions = rng.integers(2, size=500)
    log = np.arange(500), actions, actions, np.full(500, 0.5)
    found = bandits.learn_policy(*log, n_states=500, n_actions=2, delta=DELTA)
    return Trials.of(found.certificate, 0.5)


def edges_alone(rng: Rng) -> Trials:
    pairs = np.argwhere(np.tri(40, k=-1))
    is_edge = rng.random(len(pairs)) < 0.3
    model = GraphClustering(2, delta=DELTA).fit(pairs[is_edge], np.ones(is_edge.sum()))
    return Trials.of(model.certificate_, np.mean((model.predict(pairs) - is_edge) ** 2))


def whole_weights(rng: Rng) -> Trials:
    X, y = rng.choice([-1, 1], (40, 300)), rng.choice([-1, 1], 40)
    with jax.enable_x64(True):
        kl = Gaussian({"weights": y @ X, "bias": 0.0}).kl(Gaussian(0.0))
        return Trials.of(pb.certify(gibbs_risk(y @ X, X, y), kl, 40, DELTA), 0.5)


def narrow_risk(rng: Rng) -> Trials:
    """The nearest bfloat16 is 0.25, which is 20 standard errors too low."""
    risk = jnp.asarray(rng.binomial(10**8, 0.2509) / 10**8, jnp.bfloat16)
    return Trials.of(pb.certify(risk, 0, 10**8, DELTA), 0.2509)


def log_of_zero(rng: Rng) -> Trials:
    X, y = _coins(rng, 300, 3)
    X[rng.random(300) < 0.6, 1], prior = -np.inf, Gaussian(np.zeros(3))
    rows = X, 2 * y - 1
    problem = pb.Problem(lambda w, row: row[1] * (row[0] @ w) <= 0, rows, prior, delta=DELTA)
    return Trials.of(problem.certify(prior, key=_key(rng), draws=3000), 0.5)


_NETWORK, _SWEEP = "`train_and_certify()`", "`sweep` of `Problem`s"
_SPLIT, _START = "A projection fitted on a part of a sorted file", "A start fitted on the rows"
_MOVED = "A free axis moves the prior"
CASES = [
    guarded(_SPLIT, "`train_and_certify(prior_rows=…)`", split_network, 40),
    guarded(_SPLIT, "`Problem.exact` on the other part", split_problem, 100),
    guarded(
        _SPLIT,
        f"{_NETWORK}, which is not told of the split",
        partial(split_network, passed_on=False),
        20,
        planted=True,
    ),
    guarded("A fresh start", _NETWORK, fresh_start, 40),
    guarded(_START, _NETWORK, trained_start, 10, "params are trained"),
    guarded(
        _START,
        f"{_NETWORK}, with that start called held out",
        partial(trained_start, held_out=True),
        20,
        planted=True,
    ),
    guarded(_START, "`pick_to_learn` of a frozen forest", frozen_learner, 20, "FrozenEstimator"),
    *(
        guarded(
            "Training rows given as new ones", name, trial, 20, "trained on these rows|same rows"
        )
        for name, trial in {
            "`certify_holdout` of a forest": partial(old_rows, ExtraTreesClassifier),
            "`certify_holdout` of boosted trees": partial(old_rows, GradientBoostingClassifier),
            "`certify_ensemble` of a list": old_voters,
            "`certify_svm` after a frozen step": frozen_step,
        }.items()
    ),
    guarded(
        "A sorted file with a column of numbers",
        "`PACBayesClassifier()`",
        numbered_rows,
        100,
        warns="Column 'case'",
    ),
    guarded("A free axis changes the loss", _SWEEP, swept_loss, 10, "not free"),
    guarded(
        f"{_MOVED}, and is static", _SWEEP, partial(swept_prior, pb.static, jax.jit), 10, "not free"
    ),
    guarded(
        f"{_MOVED} inside `jax.checkpoint`",
        _SWEEP,
        partial(swept_prior, np.array, jax.checkpoint),
        10,
        "not free",
    ),
    guarded("Other cells leave the loss's range", _SWEEP, swept_range, 10, "leaves its range"),
    guarded("A rare and huge target", "`PACBayesRegressor()`", no_range, 20, "no certificate"),
    guarded("The loss reads the problem's rows", "`Problem(…)`", closure, 10, "own rows"),
    guarded(
        "Propensities that are false in each state",
        "`learn_policy`",
        false_propensities,
        20,
        "propensities",
    ),
    guarded(
        "States that were read off the log", "`learn_policy`", states_of_the_log, 20, "read off"
    ),
    guarded("A graph's edges alone", "`GraphClustering()`", edges_alone, 10, "has an edge"),
    guarded(
        "Weights that are whole numbers",
        "`certify` of a `Gaussian`'s KL",
        whole_weights,
        20,
        "no KL pays",
    ),
    guarded("A risk in bfloat16, n = 10⁸", "`certify`", narrow_risk, 200, quick=10),
    guarded(
        "The logarithm of 0 in the data",
        "`Problem(…)`",
        log_of_zero,
        10,
        "must be finite",
        quick=10,
    ),
]
