"""Training a network's prior on the cross-entropy, and its posterior on the bound."""

import dataclasses
import functools
import math
import operator
import os
from collections.abc import Callable, Mapping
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
from pbjax.models._networks.network import (
    Apply,
    Network,
    Surrogate,
    Weights,
    shuffled,
    soft_error,
    typical_size,
)
from pbjax.models.neural._distributions import (
    LOG_STEP,
    Distribution,
    GridPrior,
    PickedPrior,
    Prior,
    by_name,
    distribution_of,
    index_weight,
    named_prior,
    network_around,
    shaped_like_model,
    with_start_index,
)
from pbjax.optimize import minimize, on_views, use_of_paths
from pbjax.problems import Listed, Problem, Rows, Tuned, adam, search_lists

Augment = Callable[[Array, Any], Any]
Optimizer: TypeAlias = optax.GradientTransformation | None
Path = str | os.PathLike[str]

STEPS, BATCH_SIZE = 1000, 250
# Adam's highest learning rates. Under a prior with the mean 0, a posterior has further to go.
_PRIOR_RATE, _RATE, _FAST_RATE = 3e-3, 3e-2, 0.1
_SCALES = [2.0**power for power in range(-8, 4)]
_SHARPNESS = 5.0  # of the default surrogate, where the posterior learns everything
_MOST_LAYERS = 16  # beyond which neighbouring leaves share a scale


class TrainedPosterior(NamedTuple):
    """The result of `train_posterior`: the posterior, its prior and the training curve.

    Attributes:
        posterior: Shaped like the model, with None for every leaf that is not random.
        prior: The prior to certify against: the one given, or a `GridPrior` at its learned index.
        trace: The objective on each step's batch.
    """

    posterior: Distribution
    prior: Prior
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
    prior: Prior,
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
    return minimize(loss, start, shown, data=rows.data, **options).params


def trained_posterior(
    network: Network, prior: Prior, rows: Rows, optimizer: Optimizer, **options: Any
) -> TrainedPosterior:
    """Train a posterior over named weights from the prior, and a `GridPrior`'s scale with it."""
    base = by_name(distribution_of(prior), "prior")
    if not isinstance(prior, GridPrior) or not (first := prior.index):
        found = _descended(network, base, rows, optimizer, **options)
        return TrainedPosterior(found.posterior, prior, found.trace)

    def widening(index: Any) -> dict[str, Any]:
        return dict.fromkeys(base.mean, LOG_STEP * (first - index))

    lists = {"index": Listed.integers(index_weight, lowest=1, start=first, unit=-1 / LOG_STEP)}
    found = _descended(network, base, rows, optimizer, lists, widening, **options)
    prior = dataclasses.replace(prior, index=int(found.settings["index"]))
    return TrainedPosterior(found.posterior, prior, found.trace)


def trained_with_layers(
    network: Network,
    start: Distribution,
    rows: Rows,
    optimizer: Optimizer,
    options_for: Callable[[str], dict[str, Any]],
) -> TrainedPosterior:
    """Train a posterior under a prior whose mean, and scale for each layer, are picked from lists.

    The mean is that of `start` or 0, and a scale is a power of 2 times the size of the layer's
    initial weights. For each mean, a short run trains the scales. The better one then goes on.

    Args:
        options_for: Gives the options of a training run, by its name.
    """
    means, typical = start.mean, typical_size(start.mean.values())
    sizes = {name: typical_size([x]) if np.any(x) else typical for name, x in means.items()}
    # A constant leaf, such as the gain of a normalisation, was not drawn around 0.
    zeros = {name: x * (np.ptp(x) == 0) for name, x in jax.device_get(means).items()}
    layers = min(len(means), _MOST_LAYERS)
    layer_of = {name: f"layer {k * layers // len(means)}" for k, name in enumerate(sorted(means))}

    def widening(**scales: Any) -> dict[str, Any]:
        return {name: _log(scales[layer]) for name, layer in layer_of.items()}

    def sharpened(name: str, rate: float) -> dict[str, Any]:
        options, default = options_for(name), functools.partial(soft_error, sharpness=_SHARPNESS)
        return options | {"rate": rate, "surrogate": options["surrogate"] or default}

    def searched(name: str, mean: Weights, scale: float, rate: float) -> tuple[Tuned, Any, float]:
        base = by_name(type(start)(mean, jax.tree.map(math.log, sizes)), "prior")
        lists = dict.fromkeys(layer_of.values(), Listed(_SCALES, log=True, start=scale))
        options = sharpened(name, rate)
        options["steps"] = -(-options["steps"] // 4)
        return _descended(network, base, rows, optimizer, lists, widening, **options), base, rate

    both = searched("at-start", means, 0.5, _RATE), searched("at-zero", zeros, 1.0, _FAST_RATE)
    best, base, rate = min(both, key=lambda found: found[0].value)
    log_scale = {k: math.log(sizes[k]) + x for k, x in widening(**best.settings).items()}
    prior = by_name(type(start)(base.mean, log_scale), "prior")
    options = sharpened("layers", rate) | {"offset": best.variables[0]}
    found = _descended(network, prior, rows, optimizer, **options)
    choices = {"prior's mean": len(both), "scales of the layers": len(_SCALES) ** layers}
    return TrainedPosterior(found.posterior, PickedPrior(prior, choices), found.trace)


def _log(scale: Any) -> Any:
    return math.log(scale) if isinstance(scale, float) else jnp.log(scale)


def _descended(
    network: Network,
    base: Distribution,
    rows: Rows,
    optimizer: Optimizer,
    lists: Mapping[str, Listed] | None = None,
    widening: Callable[..., Mapping[str, Any]] | None = None,
    *,
    surrogate: Surrogate | None,
    delta: float,
    offset: Distribution | None = None,
    rate: float = _RATE,
    **options: Any,
) -> Tuned:
    """Minimise the bound over a posterior and any listed settings. Options go to `Problem.train`.

    The optimiser moves the posterior's mean and log scale relative to the prior, in the prior's
    standard units. So one learning rate suits any scale, and the prior's scales can move beneath
    the posterior without changing the KL.

    Args:
        base: The prior, over named weights.
        widening: Maps the settings to what each weight's log scale gains over that in `base`.
        offset: Where the optimiser starts, by default at the prior.
        rate: The highest learning rate of the default optimiser.
    """
    loss, lists = network.mistakes(surrogate), lists or {}
    widening = widening or (lambda: dict.fromkeys(base.mean, 0.0))

    def build(**settings: Any) -> Problem:
        log_scale = jax.tree.map(operator.add, base.log_scale, widening(**settings))
        prior = type(base)(base.mean, log_scale)
        return Problem(loss, rows, prior, delta=delta, predictor=predictors.one_draw())  # all of δ

    def posterior_at(point: Any, **settings: Any) -> Distribution:
        return _at_offset(base, point[0], widening(**settings), jnp.exp)

    # A checkpoint has a last leaf for a scale, also where none is trained.
    offset = offset or jax.tree.map(jnp.zeros_like, base)
    start = (offset,) if lists else (offset, jnp.zeros((), jnp.float32))
    default = adam(rate, count("steps", options["steps"]), b2=0.999 if rate == _RATE else 0.99)
    options["optimizer"] = _on_both_fields(network, offset, optimizer, default, len(lists))
    found = search_lists(build, lists, start, search="snap", coordinates=posterior_at, **options)
    # On the host, so that the next run's checkpoint finds the same bits on any device.
    wide, moved = jax.tree.map(
        lambda leaf: np.asarray(leaf, np.float64), (base, found.variables[0])
    )
    posterior = _at_offset(wide, moved, widening(**found.settings), np.exp)
    posterior = jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), posterior, base)
    return found._replace(posterior=posterior, trace=found.trace[:-1])


def _at_offset(base: Any, offset: Any, widening: Any, exp: Callable[[Any], Any]) -> Distribution:
    """Build a posterior from a prior `base` and a standardised `offset` of mean and log scale.

    With the unit u = base scale·e^widening, the mean moves by u·offset.mean, and the scale is u
    times the offset's scale.
    """
    log_unit = jax.tree.map(operator.add, base.log_scale, widening)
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
    network: Network, offset: Distribution, given: Optimizer, default: Optimizer, settings: int
) -> Optimizer:
    """Adapt the user's optimiser to a posterior, so that its optax masks or labels still match.

    If the masks name `mean` and `log_scale`, the optimiser gets a tree with those fields. If they
    name the model's parameters, it runs separately on the means and on the log scales, each shaped
    like the model. In both cases the default optimiser trains the prior's scales, which are
    the last `settings` leaves. An optimiser that ignores the names of leaves trains everything.
    """
    leaves = jax.tree.leaves(offset)
    means, scales = (network.view(_places(offset.mean, k)) for k in (0, len(offset.mean)))
    both = type(offset)(means, scales)
    widening: Any = len(leaves)
    widening = [*range(widening, widening + settings)] if settings > 1 else widening
    if given and use_of_paths(given, both, leaves, against=_Renamed(means, scales)) == "reads":
        return on_views((given, both), (default, widening))
    if given and use_of_paths(given, means, leaves) != "blind":
        return on_views((given, means), (given, scales), (default, widening))
    return on_views((given or default, (both, widening)))
