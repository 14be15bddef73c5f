"""A network with one small hidden layer, from its initialisation to its certificate."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import ndtr

from audits import _problems as problems
from audits._worlds import Outcomes, Procedure, Sample, World, called
from audits.case import Trials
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


def _vouched(sample: Sample) -> dict[str, Any]:
    """Over so many repetitions, a guard would now and then take a lucky start for a trained one."""
    return {"held_out": True, **sample.given}


def trained(**options: Any) -> Procedure:
    def procedure(sample: Sample) -> Outcomes:
        given = {"key": _key(sample), **_vouched(sample), **_EFFORT, **options}
        if "prior" not in options:
            given["prior_optimizer"] = _ADAM
        found = neural.train_and_certify(perceptron, _initial(sample), sample.X, sample.y, **given)
        name = called("train_and_certify", options)
        yield name, sample.judge(found.certificate, partial(found.predict, key=_key(sample)))
        if found.holdout and found.certificate.predictor == "gibbs":
            scores = partial(perceptron, found.prior.mean)
            yield f"`holdout` of {name}", sample.judge(found.holdout, lambda X: scores(X).argmax(1))

    return procedure


def _along_the_classes(X: np.ndarray, y: np.ndarray) -> Gaussian:
    return Gaussian(np.float32(4 * (2 * y - 1) @ X / len(y)), 0.0)


def _gibbs_risk(posterior: Gaussian, world: World) -> float:
    """That of a linear score with unit noise on its weights, in closed form."""
    scores = world.inputs @ posterior.mean / np.linalg.norm(world.inputs, axis=1)
    return np.vdot(world.joint, ndtr(np.outer(scores, [1, -1])))


def linear_posterior(sample: Sample) -> Outcomes:
    """A single pass of draws estimates the error, so the correction for sampling matters."""
    posterior = _along_the_classes(sample.X, sample.y)
    given = linear, posterior, Gaussian(0.0), sample.X, sample.y
    certificate = neural.certify_posterior(*given, key=_key(sample), draws=1, **_vouched(sample))
    truth = _gibbs_risk(posterior, sample.world)
    yield "`certify_posterior(draws=1)`", Trials.of(certificate, truth)
    weights, certificate = neural.certify_draw(*given, key=_key(sample), **_vouched(sample))
    yield "`certify_draw`", sample.judge(certificate, lambda X: X @ np.asarray(weights) > 0)


def learned_scale(sample: Sample) -> Outcomes:
    posterior, grid = _along_the_classes(sample.X, sample.y), neural.GridPrior(0.0)
    start = np.zeros_like(posterior.mean)
    problem = neural.NetworkProblem(linear, sample.X, sample.y, grid, params=start, **sample.given)
    narrow = Gaussian(posterior.mean / 10, np.log(0.1))  # the same classifiers, within the grid
    found = problem.certify_network(narrow, key=_key(sample), draws=2000).certificate
    name = "`NetworkProblem.certify_network` with a `GridPrior`"
    yield name, Trials.of(found, _gibbs_risk(posterior, sample.world))


def linear_chain(sample: Sample) -> Outcomes:
    X, y, stages = sample.X, sample.y, np.arange(len(sample.y)) % 2
    chain = [_along_the_classes(X[stages <= k], y[stages <= k]) for k in range(2)]
    options = {"key": _key(sample), "stage_of_row": stages, "draws": 2000, **_vouched(sample)}
    certificate = neural.certify_recursive(linear, chain, Gaussian(0.0), X, y, **options)
    yield "`certify_recursive`", Trials.of(certificate, _gibbs_risk(chain[-1], sample.world))


def prior_of_all_rows(sample: Sample) -> Outcomes:
    X, y, key = sample.X, sample.y, _key(sample)
    mean = neural.train_prior(
        perceptron, _initial(sample), X, y, key=key, optimizer=_ADAM, steps=_STEPS, progress=False
    )
    prior = Gaussian(mean, np.log(0.01))
    weights, certificate = neural.certify_draw(
        perceptron, prior, prior, X, y, key=key, **_vouched(sample)
    )
    name = "`certify_draw` with a prior network that was trained on the bound's rows"
    yield name, sample.judge(certificate, lambda X: perceptron(weights, X).argmax(1))


CASES = [
    problems.NOISE.case(100, trained(), repetitions=100),
    problems.OVERLAP.case(
        200,
        trained(predictor="deterministic"),
        trained(prior="init"),
        trained(prior="init", predictor="deterministic", anneal_stages=30),
        trained(prior="init", predictor="deterministic", family="laplace", anneal_stages=0),
        trained(prior="recursive", stages=3),
        repetitions=30,
    ),
    problems.COPIES.case(50, trained(), repetitions=40),
    problems.NOISE.case(40, linear_posterior, repetitions=300),
    problems.OVERLAP.case(80, learned_scale, repetitions=100),
    problems.OVERLAP.case(100, linear_chain, repetitions=100),
    problems.NOISE.case(60, prior_of_all_rows, repetitions=20, planted=True),
]
