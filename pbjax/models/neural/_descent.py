"""The two descents: of a prior's mean on its own rows, and of a posterior on the bound."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pbjax._numerics.checks import count
from pbjax._numerics.special import at_most
from pbjax.certificates._theorems import Bound
from pbjax.models._sample import Sample
from pbjax.models.neural._drawing import Drawing
from pbjax.models.neural._network import Distribution, Network, Weights, by_name
from pbjax.models.neural._objective import Surrogate, of_losses, soft_error
from pbjax.models.neural._priors import LOG_STEP, GridPrior, resolved
from pbjax.optimize import Fit
from pbjax.optimize._driver import require_optimizer, warn_of_nan
from pbjax.optimize._stepping import minimize_by_steps

Augment = Callable[[Array, Any], Any]
Optimizer: TypeAlias = optax.GradientTransformation | None
Path = str | os.PathLike[str]

STEPS, BATCH_SIZE = 1000, 250


class Goal(NamedTuple):
    """The bound that a posterior minimises, and the loss within it."""

    objective: Bound
    surrogate: Surrogate | None
    delta: float


@dataclasses.dataclass(frozen=True)
class Descent:
    """The settings of one run over minibatches."""

    optimizer: Optimizer
    steps: int
    batch_size: int
    key: Array
    checkpoint: Path | None
    progress: bool

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size"):
            object.__setattr__(self, name, count(name, getattr(self, name)))
        require_optimizer(self.optimizer)

    def run(self, loss: Callable[..., Array], start: Any, sample: Sample, rate: float) -> Fit:
        """Minimise `loss(params, (x, labels), key)`, by default with Adam at a peak `rate`."""
        schedule = optax.warmup_cosine_decay_schedule(rate / 10, rate, self.steps // 20, self.steps)
        fit = minimize_by_steps(
            loss,
            start,
            optax.adam(schedule) if self.optimizer is None else self.optimizer,
            steps=self.steps,
            data=(sample.inputs.tree, sample.labels),
            batch_size=self.batch_size,
            key=self.key,
            checkpoint=self.checkpoint,
            progress=self.progress,
        )
        warn_of_nan(fit)
        return fit


def prior_mean(
    network: Network, start: Weights, sample: Sample, descent: Descent, augment: Augment | None
) -> Weights:
    """Ordinary training, on the cross-entropy."""

    def loss(weights: Weights, batch: tuple[Any, Array], key: Array) -> Array:
        x, labels = batch
        logits = network.logits(weights, x if augment is None else augment(key, x))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return descent.run(loss, start, sample, rate=3e-3).params


def posterior(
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
    base, index = by_name(resolved(prior), "prior"), getattr(prior, "index", None)
    family, bound = type(base), of_losses(goal.objective, n, goal.delta)
    drawing = Drawing.of(network, base, sample.inputs.tree)
    # The grid's wider scales. As an array it is an argument, and another index needs no compiling.
    above = np.full(1, (index or 1) - 1, np.float32)

    def placed(offset: Distribution, widening: Any) -> Distribution:
        log_unit = jax.tree.map(lambda s: s + widening, base.log_scale)
        mean = jax.tree.map(lambda m, s, u: m + jnp.exp(s) * u, base.mean, log_unit, offset.mean)
        return family(mean, jax.tree.map(jnp.add, log_unit, offset.log_scale))

    def loss(state: tuple[Any, Array], batch: tuple[Any, Array], key: Array) -> Array:
        (offset, widening), (x, labels) = state, batch
        kl = offset.kl(family(0.0))
        if index is not None:
            (room,) = jnp.asarray(above)
            widening = at_most(widening, LOG_STEP * room)
            kl += 2 * jnp.log1p(jax.nn.relu(room - widening / LOG_STEP))
        drawn = placed(offset, 0 if index is None else widening)
        logits = drawing.logits(drawn, x, key, shared=True)
        losses = (goal.surrogate or soft_error)(logits, labels)
        if jnp.shape(losses) != labels.shape:
            raise ValueError(f"surrogate must give one loss for each row, got {jnp.shape(losses)}")
        return bound(losses, kl)

    fit = descent.run(
        loss, (jax.tree.map(jnp.zeros_like, base), jnp.zeros((), jnp.float32)), sample, rate=3e-2
    )
    offset, widening = fit.params
    if not isinstance(prior, GridPrior) or index is None:
        return placed(offset, 0), prior, fit.trace
    final = max(1, round(index - float(widening) / LOG_STEP))
    prior = dataclasses.replace(prior, index=final)
    return placed(offset, LOG_STEP * (index - final)), prior, fit.trace
