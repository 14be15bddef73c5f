"""Training a network's prior on the cross-entropy, and its posterior on the bound."""

import dataclasses
import operator
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pbjax import bounds, predictors
from pbjax._numerics.arrays import key_for
from pbjax._numerics.checks import count
from pbjax.certificates import Bound
from pbjax.models._networks.choice import chosen_weights, warn_of_copies
from pbjax.models._networks.network import Apply, Network, Surrogate, Weights, shuffled
from pbjax.models.neural._distributions import (
    LOG_STEP,
    Distribution,
    GridPrior,
    by_name,
    distribution_of,
    index_weight,
    named_prior,
    network_around,
    shaped_like_model,
    with_start_index,
)
from pbjax.optimize import minimize, on_views, use_of_paths
from pbjax.problems import Listed, Problem, Rows, adam, search_lists

Augment = Callable[[Array, Any], Any]
Optimizer: TypeAlias = optax.GradientTransformation | None
Path = str | os.PathLike[str]

STEPS, BATCH_SIZE = 1000, 250
_PRIOR_RATE, _RATE = 3e-3, 3e-2  # Adam's highest learning rates


class TrainedPosterior(NamedTuple):
    """The result of `train_posterior`: the posterior, its prior and the training curve.

    Attributes:
        posterior: Shaped like the model, with None for every leaf that is not random.
        prior: The prior to certify against: the one given, or a `GridPrior` at its learned index.
        trace: The objective on each step's batch.
    """

    posterior: Distribution
    prior: Distribution | GridPrior
    trace: Array


def train_prior(
    apply_fn: Apply,
    params: Any,
    X: Any,
    y: Any,
    *,
    key: Array,
    only: Any = None,
    optimizer: Optimizer = None,
    steps: int = STEPS,
    batch_size: int = BATCH_SIZE,
    augment: Augment | None = None,
    checkpoint: Path | None = None,
    progress: bool = True,
) -> Any:
    """Train a network on the cross-entropy, and return its parameters: the mean of a prior.

    Give it the prior's rows alone. The options are those of `train_and_certify`, but `checkpoint`
    is one file.
    """
    network = Network.of(apply_fn, params)
    start = chosen_weights(network, only)
    warn_of_copies(network, start)
    network, rows = network.for_rows(X, y)
    options: Any = {
        "steps": steps,
        "batch_size": batch_size,
        "checkpoint": checkpoint,
        "progress": progress,
    }
    mean = trained_mean(
        network,
        start,
        shuffled(rows, key),
        optimizer,
        augment,
        key=key_for("prior", key),
        **options,
    )
    return network.at(mean).params


def train_posterior(
    apply_fn: Apply,
    prior: Distribution | GridPrior,
    X: Any,
    y: Any,
    *,
    key: Array,
    params: Any = None,
    n: int | None = None,
    delta: float = 0.05,
    objective: str | Bound = bounds.seeger_objective,
    surrogate: Surrogate | None = None,
    optimizer: Optimizer = None,
    steps: int = STEPS,
    batch_size: int = BATCH_SIZE,
    checkpoint: Path | None = None,
    progress: bool = True,
) -> TrainedPosterior:
    """Train a posterior, starting at the prior, to minimise a bound on a surrogate loss.

    The other options are those of `train_and_certify`, but `checkpoint` is one file.

    Args:
        prior: A `Gaussian`, `Laplace` or `GridPrior` over the leaves that are to be random.
        params: The whole model, if the prior covers only a part. Its other leaves stay fixed.
        n: The number of independent examples that the certificate will have. By default, the rows.
    """
    prior = with_start_index(prior)
    network, start = network_around(apply_fn, distribution_of(prior), "prior", params)
    warn_of_copies(network, start.mean)
    network, rows = network.for_rows(X, y)
    posterior, learned, trace = trained_posterior(
        network,
        named_prior(prior, start, network.aliases),
        shuffled(rows, key),
        optimizer,
        surrogate=surrogate,
        delta=delta,
        bound=objective,
        n=n,
        key=key_for("posterior", key),
        steps=steps,
        batch_size=batch_size,
        checkpoint=checkpoint,
        progress=progress,
    )
    if isinstance(prior, GridPrior) and isinstance(learned, GridPrior):
        prior = dataclasses.replace(prior, index=learned.index)
    return TrainedPosterior(shaped_like_model(network, posterior), prior, trace)


def trained_mean(
    network: Network,
    start: Weights,
    rows: Rows,
    optimizer: Optimizer,
    augment: Augment | None,
    **options: Any,
) -> Weights:
    """Train the weights on the cross-entropy, and return them. Options go to `minimize`."""

    def loss(weights: Weights, batch: tuple[Any, Array], key: Array) -> Array:
        x, labels = batch
        logits = network.logits(weights, x if augment is None else augment(key, x))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    optimizer = optimizer or adam(_PRIOR_RATE, count("steps", options["steps"]))
    shown = on_views((optimizer, network.view(_places(start))))
    return minimize(loss, start, shown, data=rows.data, tol=0, **options).params


def trained_posterior(
    network: Network,
    prior: Distribution | GridPrior,
    rows: Rows,
    optimizer: Optimizer,
    *,
    surrogate: Surrogate | None,
    delta: float,
    **options: Any,
) -> TrainedPosterior:
    """Train a posterior over named weights on the bound. Options go to `Problem.train`.

    The optimiser moves the posterior's mean and log scale relative to the prior, in the prior's
    standard units. So one learning rate suits any scale, and a grid's scale can move beneath the
    posterior without changing the KL.
    """
    base, loss = by_name(distribution_of(prior), "prior"), network.mistakes(surrogate)
    first = (prior.index if isinstance(prior, GridPrior) else None) or 0

    def build(index: Any = 0) -> Problem:
        log_scale = jax.tree.map(lambda s: s + LOG_STEP * (first - index), base.log_scale)
        prior = type(base)(base.mean, log_scale)
        return Problem(loss, rows, prior, delta=delta, predictor=predictors.one_draw())  # all of δ

    def posterior_at(point: Any, index: Any = 0) -> Distribution:
        return _at_offset(base, point[0], LOG_STEP * (first - index), jnp.exp)

    # A checkpoint has a last leaf for the grid's scale, also where there is no grid.
    offset, lists = jax.tree.map(jnp.zeros_like, base), {}
    start = (offset,) if first else (offset, jnp.zeros((), jnp.float32))
    if first:
        lists["index"] = Listed.integers(index_weight, lowest=1, start=first, unit=-1 / LOG_STEP)
    options["optimizer"] = _on_both_fields(network, offset, optimizer, options["steps"])
    found = search_lists(
        build, lists, start, search="snap", coordinates=posterior_at, tol=0, **options
    )
    if isinstance(prior, GridPrior):
        prior = dataclasses.replace(prior, index=int(found.settings["index"]))
    # On the host, so that a recursion's next checkpoint finds the same bits on any device.
    wide, moved = jax.tree.map(
        lambda leaf: np.asarray(leaf, np.float64), (base, found.variables[0])
    )
    posterior = _at_offset(wide, moved, LOG_STEP * (first - found.settings.get("index", 0)), np.exp)
    posterior = jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), posterior, base)
    return TrainedPosterior(posterior, prior, found.trace[:-1])


def _at_offset(base: Any, offset: Any, widening: Any, exp: Callable[[Any], Any]) -> Distribution:
    """Build a posterior from a prior `base` and a standardised `offset` of mean and log scale.

    With the unit u = base scale·e^widening, the mean moves by u·offset.mean, and the scale is u
    times the offset's scale.
    """
    log_unit = jax.tree.map(lambda s: s + widening, base.log_scale)
    mean = jax.tree.map(lambda m, s, u: m + exp(s) * u, base.mean, log_unit, offset.mean)
    return type(base)(mean, jax.tree.map(operator.add, log_unit, offset.log_scale))


def _places(weights: Weights, first: int = 0) -> dict[str, int]:
    """Map each weight's name to its index among the optimiser's leaves, counting from `first`."""
    return {name: first + place for place, name in enumerate(sorted(weights))}


class _Renamed(NamedTuple):
    """A posterior's two fields, renamed so that a mask for a layer's "scale" matches neither."""

    centre: Any
    other_scale: Any


def _on_both_fields(
    network: Network, offset: Distribution, given: Optimizer, steps: int
) -> Optimizer:
    """Adapt the user's optimiser to a posterior, so that its optax masks or labels still match.

    If the masks name `mean` and `log_scale`, the optimiser gets a tree with those fields. If they
    name the model's parameters, it runs separately on the means and on the log scales, each shaped
    like the model. In both cases the default optimiser trains a `GridPrior`'s scale. An optimiser
    that ignores the names of leaves trains everything.
    """
    leaves, default = jax.tree.leaves(offset), adam(_RATE, count("steps", steps))
    means, scales = (network.view(_places(offset.mean, k)) for k in (0, len(offset.mean)))
    both, widening = type(offset)(means, scales), len(leaves)
    if given and use_of_paths(given, both, leaves, against=_Renamed(means, scales)) == "reads":
        return on_views((given, both), (default, widening))
    if given and use_of_paths(given, means, leaves) != "blind":
        return on_views((given, means), (given, scales), (default, widening))
    return on_views((given or default, (both, widening)))
