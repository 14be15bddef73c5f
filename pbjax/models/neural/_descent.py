"""The two descents: of a prior's mean on its own rows, and of a posterior on the bound."""

import dataclasses
import operator
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pbjax._numerics.checks import count
from pbjax._numerics.special import at_most
from pbjax.certificates._calling import evaluate, statistic_names, unwrap
from pbjax.certificates._theorems import Bound
from pbjax.models._sample import Sample
from pbjax.models.neural._certifying import require_gibbs
from pbjax.models.neural._naming import Distribution, Weights, by_name
from pbjax.models.neural._network import Network
from pbjax.models.neural._priors import LOG_STEP, GridPrior, distribution_of
from pbjax.models.neural._scoring import Mistakes, Surrogate
from pbjax.optimize import _views
from pbjax.optimize._checkpoint import Call
from pbjax.optimize._minimize import minimize_by_steps
from pbjax.optimize._views import checked_optimizer, use_of_paths
from pbjax.problems._training import RATE, adam

Augment = Callable[[Array, Any], Any]
Optimizer: TypeAlias = optax.GradientTransformation | None
Path = str | os.PathLike[str]
_Optimizers = list[tuple[_views.Optimizer, Any]]  # each with its view of the leaves

_PRIOR_RATE = 3e-3


class Goal(NamedTuple):
    """The bound that a posterior minimises, and the loss within it."""

    objective: Bound
    surrogate: Surrogate | None
    delta: float


@dataclasses.dataclass(frozen=True)
class Descent:
    """The settings of one run over minibatches. Its checkpoint keeps the `notes`."""

    optimizer: Optimizer
    steps: int
    batch_size: int
    key: Array
    checkpoint: Path | None
    progress: bool
    notes: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size"):
            object.__setattr__(self, name, count(name, getattr(self, name)))
        checked_optimizer(self.optimizer)

    def run(
        self, loss: Callable[..., Array], start: Any, sample: Sample, optimizers: _Optimizers
    ) -> tuple[Any, Array]:
        """The parameters that minimise `loss(params, (x, labels), key)`, and the trace."""
        data = sample.inputs.tree, sample.labels
        call = Call(start, data, self.key, self.steps, self.batch_size)
        options: Any = {"checkpoint": self.checkpoint, "progress": self.progress}
        return minimize_by_steps(loss, call, optimizers, notes=self.notes, **options)


def descend_prior(
    network: Network, start: Weights, sample: Sample, descent: Descent, augment: Augment | None
) -> Weights:
    """Ordinary training, on the cross-entropy."""

    def loss(weights: Weights, batch: tuple[Any, Array], key: Array) -> Array:
        x, labels = batch
        logits = network.logits(weights, x if augment is None else augment(key, x))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    optimizer = checked_optimizer(descent.optimizer) or adam(_PRIOR_RATE, descent.steps)
    return descent.run(loss, start, sample, [(optimizer, network.view(_places(start)))])[0]


def descend_posterior(
    network: Network,
    prior: Distribution | GridPrior,
    sample: Sample,
    n: int,
    goal: Goal,
    descent: Descent,
) -> tuple[Distribution, Distribution | GridPrior, Array]:
    """The posterior over named weights, the prior at its final scale, and the objective's trace.

    The optimiser moves the posterior's mean and log scale relative to the prior, in the prior's
    standard units. So one learning rate suits any scale, and a grid's scale can move beneath the
    posterior without changing the KL.
    """
    base = by_name(distribution_of(prior), "prior")
    index = prior.index if isinstance(prior, GridPrior) else None
    family, bound = type(base), bound_of_losses(goal.objective, n, goal.delta)
    mistakes = Mistakes(network, goal.surrogate)
    # The grid's wider scales. As an array it is an argument, and another index needs no compiling.
    above = np.full(1, (index or 1) - 1, np.float32)

    def loss(state: tuple[Any, Array], batch: tuple[Any, Array], key: Array) -> Array:
        offset, widening = state
        kl = offset.kl(family(0.0))
        if index is not None:
            (room,) = jnp.asarray(above)
            widening = at_most(widening, LOG_STEP * room)
            kl += 2 * jnp.log1p(jax.nn.relu(room - widening / LOG_STEP))
        drawn = _at_offset(base, offset, 0 if index is None else widening, jnp.exp)
        return bound(mistakes.for_training(drawn, batch, key).first, kl)

    start = jax.tree.map(jnp.zeros_like, base), jnp.zeros((), jnp.float32)
    optimizers = _posterior_optimizers(network, start, descent)
    (offset, widening), trace = descent.run(loss, start, sample, optimizers)
    if not isinstance(prior, GridPrior) or index is None:
        return _at_offset_on_host(base, offset, 0), prior, trace
    final = max(1, round(index - float(widening) / LOG_STEP))
    prior = dataclasses.replace(prior, index=final)
    return _at_offset_on_host(base, offset, LOG_STEP * (index - final)), prior, trace


def bound_of_losses(objective: Bound, n: int, delta: float) -> Callable[[Array, Array], Array]:
    """A bound as a function of one batch's losses and the KL."""
    options = unwrap(objective)[2]
    known = {
        "variance": jnp.var,
        "second_moment": lambda losses: jnp.mean(losses**2),
        "excess": lambda losses: jax.nn.relu(losses - options.get("pivot", 0.5)).mean(),
    }
    names = statistic_names(objective)
    require_gibbs("objective", objective, known)

    def value(losses: Array, kl: Array) -> Array:
        losses *= 1 - 1e-5  # the kl objective is infinite at a risk of 1
        statistics = {name: known[name](losses) for name in names}
        return evaluate(objective, losses.mean(), kl, n, delta, statistics)

    return value


def _at_offset(base: Any, offset: Any, widening: Any, exp: Callable[[Any], Any]) -> Distribution:
    """The distribution that lies at `offset` from a widened `base`, in its standard units."""
    log_unit = jax.tree.map(lambda s: s + widening, base.log_scale)
    mean = jax.tree.map(lambda m, s, u: m + exp(s) * u, base.mean, log_unit, offset.mean)
    return type(base)(mean, jax.tree.map(operator.add, log_unit, offset.log_scale))


def _at_offset_on_host(base: Distribution, offset: Distribution, widening: float) -> Distribution:
    """The same on any device, since a recursion's next checkpoint knows it by its bits."""
    wide = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), (base, offset))
    found = _at_offset(wide[0], wide[1], widening, np.exp)
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), found, base)


def _places(weights: Weights, first: int = 0) -> dict[str, int]:
    """Where each weight comes among the leaves of a run, which has them in the order of names."""
    return {name: first + place for place, name in enumerate(sorted(weights))}


class _Renamed(NamedTuple):
    """A posterior's fields under other names. A mask for a layer's "scale" sees no difference."""

    centre: Any
    other_scale: Any


def _posterior_optimizers(
    network: Network, start: tuple[Distribution, Array], descent: Descent
) -> _Optimizers:
    """The user's optimiser on the tree that its masks or labels were written for.

    That is the posterior's if they name its fields. Otherwise it is the model's, and the optimiser
    takes the means and the log scales in turn. Neither tree has a place for the grid's scale, which
    then gets the default.
    """
    offset, leaves, default = start[0], jax.tree.leaves(start), adam(RATE, descent.steps)
    means, scales = (network.view(_places(offset.mean, k)) for k in (0, len(offset.mean)))
    both, widening = type(offset)(means, scales), len(leaves) - 1
    if (optimizer := checked_optimizer(descent.optimizer)) is None:
        return [(default, (both, widening))]
    if use_of_paths(optimizer, both, leaves, against=_Renamed(means, scales)) == "reads":
        return [(optimizer, both), (default, widening)]
    if use_of_paths(optimizer, means, leaves) != "blind":
        return [(optimizer, means), (optimizer, scales), (default, widening)]
    return [(optimizer, (both, widening))]
