"""A network with one small hidden layer, from its initialisation to its certificate."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import ndtr

from audits import _problems as problems
from audits._worlds import Outcomes, Procedure, Sample, called
from audits.case import DELTA, Trials
from pbjax.models import neural
from pbjax.posteriors import Gaussian

_HIDDEN, _STEPS, _ADAM = 16, 60, optax.adam(0.05)
_EFFORT = {"steps": _STEPS, "prior_steps": _STEPS, "draws": 2000, "progress": False}


def perceptron(params: Any, x: Any) -> Any:
    return jnp.tanh(x @ params["hidden"]) @ params["head"]


def linear(weights: Any, x: Any) -> Any:
    return x @ weights


def _initial(sample: Sample) -> dict[str, np.ndarray]:
    shapes = {"hidden": (sample.X.shape[1], _HIDDEN), "head": (_HIDDEN, len(sample.world.labels))}
    rng = np.random.default_rng(0)
    return {name: np.float32(rng.normal(0, 0.2, shape)) for name, shape in shapes.items()}


def _key(sample: Sample) -> jax.Array:
    return jax.random.key(sample.seed())


def trained(**options: Any) -> Procedure:
    def procedure(sample: Sample) -> Outcomes:
        given = {"key": _key(sample), "delta": DELTA, "groups": sample.groups, **_EFFORT, **options}
        if "prior" not in options:
            given["prior_optimizer"] = _ADAM
        found = neural.train_and_certify(perceptron, _initial(sample), sample.X, sample.y, **given)
        name = called("train_and_certify", options)
        yield name, sample.judge(found.certificate, partial(found.predict, key=_key(sample)))
        if found.holdout and found.certificate.predictor == "gibbs":
            scores = partial(perceptron, found.prior.mean)
            yield f"`holdout` of {name}", sample.judge(found.holdout, lambda X: scores(X).argmax(1))

    return procedure


def linear_posterior(sample: Sample) -> Outcomes:
    """A posterior along the classes' difference, whose Gibbs risk has a closed form.

    One pass of draws estimates its error, so the correction for sampling matters.
    """
    X, y, world = sample.X, sample.y, sample.world
    mean = np.float32(4 * (2 * y - 1) @ X / len(y))
    given = linear, Gaussian(mean, 0.0), Gaussian(0.0), X, y
    certificate = neural.certify_posterior(*given, key=_key(sample), delta=DELTA, draws=1)
    scores = world.inputs @ mean / np.linalg.norm(world.inputs, axis=1)
    truth = np.vdot(world.joint, ndtr(np.outer(scores, [1, -1])))
    yield "`certify_posterior(draws=1)`", Trials.of(certificate, truth)
    weights, certificate = neural.certify_draw(*given, key=_key(sample), delta=DELTA)
    yield "`certify_draw`", sample.judge(certificate, lambda X: X @ np.asarray(weights) > 0)


def prior_of_all_rows(sample: Sample) -> Outcomes:
    X, y, key = sample.X, sample.y, _key(sample)
    mean = neural.train_prior(
        perceptron, _initial(sample), X, y, key=key, optimizer=_ADAM, steps=_STEPS, progress=False
    )
    prior = Gaussian(mean, np.log(0.01))
    weights, certificate = neural.certify_draw(perceptron, prior, prior, X, y, key=key, delta=DELTA)
    name = "`certify_draw` with a prior network that was trained on the bound's rows"
    yield name, sample.judge(certificate, lambda X: perceptron(weights, X).argmax(1))


CASES = [
    problems.NOISE.case(100, trained(), repetitions=100),
    problems.OVERLAP.case(
        200,
        trained(predictor="deterministic"),
        trained(prior="init"),
        trained(prior="init", predictor="deterministic", family="laplace"),
        trained(prior="recursive", stages=3),
        repetitions=100,
    ),
    problems.COPIES.case(50, trained(), repetitions=100),
    problems.NOISE.case(40, linear_posterior, repetitions=1000, quick=30),
    problems.OVERLAP.case(100, linear_posterior, repetitions=1000),
    problems.NOISE.case(60, prior_of_all_rows, repetitions=100, planted=True),
]
