"""Rows that are saved in the order of their labels, and split under the default seed.

On noise, n and the chance of a 1 are such that this seed's split by position is unlucky, so that a
return to such a split would show. The planted mistakes are that return.
"""

import dataclasses
from functools import partial
from unittest import mock

import jax
import numpy as np
from sklearn.ensemble import RandomForestClassifier

from audits import _problems as problems
from audits._worlds import Outcomes, Procedure, Sample, World, fitted
from audits.clusterings import SHY_USERS, coins
from audits.kernels import selected
from audits.networks import trained
from pbjax import Rows
from pbjax._rows.splitting import shuffle_by_position
from pbjax.estimators import KLBoostClassifier, PACBayesClassifier, PACBayesRegressor
from pbjax.models import neural
from pbjax.models.vote import certify_ensemble

classifier = partial(fitted, PACBayesClassifier)


def sorted_by_label(world: World) -> World:
    return dataclasses.replace(world, name=f"{world.name}, sorted, seed 0", is_sorted=True)


def noise(chance: float) -> World:
    inputs = np.random.default_rng(0).normal(size=(512, 1))
    return sorted_by_label(problems.binary(f"noise with {chance:.0%} ones", inputs, chance))


def network(sample: Sample) -> Outcomes:
    """Its one weight is the score of every row, so the prior soon predicts the commoner class."""

    def constant(weight: jax.Array, x: jax.Array) -> jax.Array:
        return weight + 0 * x[:, 0]

    effort = {"steps": 1, "prior_steps": 20, "draws": 20_000, "progress": False}
    options = {"key": jax.random.key(sample.seed()), "held_out": True, **sample.given, **effort}
    found = neural.train_and_certify(constant, np.zeros(1), sample.X, sample.y, **options)
    holdout = sample.judge(found.holdout, lambda X: constant(found.prior.mean, X) > 0)
    yield "`holdout` of `train_and_certify()`", holdout


def forest(sample: Sample) -> Outcomes:
    """scikit-learn draws the bags by position, and pbjax can only say so."""
    model = RandomForestClassifier(5, max_samples=0.3, max_depth=1, random_state=sample.seed())
    X, y = sample.X, sample.y
    vote = certify_ensemble(model.fit(X, y), X, y, bound="first_order", **sample.given)
    yield "`certify_ensemble(bound='first_order')`", sample.judge(vote.certificate, vote.predict)


def by_position(procedure: Procedure) -> Procedure:
    def order(rows: Rows, rng: np.random.Generator) -> np.ndarray:
        return shuffle_by_position(np.arange(len(rows)), rng)

    def planted(sample: Sample) -> Outcomes:
        with mock.patch.object(Rows, "order", order):
            outcomes = list(procedure(sample))
        yield from ((f"{name}, split by position", trials) for name, trials in outcomes)

    return planted


CASES = [
    noise(0.2788).case(630, classifier(kernel="linear"), repetitions=500, quick=40),
    noise(0.2788).case(
        630,
        classifier(kernel="linear", prior="sequential", predictor="gibbs"),
        classifier(kernel="linear", prior="origin", predictor="gibbs"),
        fitted(PACBayesRegressor, kernel="linear", target_range=(0, 1)),
        fitted(KLBoostClassifier),
        selected("svm", prior="learned", predictor="gibbs"),
        forest,
        repetitions=30,
    ),
    noise(0.16).case(168, network, repetitions=100),
    sorted_by_label(problems.OVERLAP).case(
        200, trained(), trained(prior="recursive", stages=2), repetitions=20
    ),
    sorted_by_label(problems.UNEVEN_GROUPS).case(80, classifier(), repetitions=200),
    sorted_by_label(SHY_USERS).case(300, coins(prior="learned"), repetitions=100),
    noise(0.2788).case(
        630, by_position(classifier(kernel="linear")), repetitions=100, quick=40, planted=True
    ),
    noise(0.16).case(168, by_position(network), repetitions=50, planted=True),
]
