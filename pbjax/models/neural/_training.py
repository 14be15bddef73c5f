"""Training a prior, and training a posterior by minimising its bound."""

import dataclasses
from typing import Any, NamedTuple

from jax import Array

from pbjax import bounds
from pbjax._numerics.arrays import key_for
from pbjax._numerics.checks import OPEN_UNIT, count, scalar
from pbjax.certificates._calling import as_function
from pbjax.certificates._theorems import Bound
from pbjax.models.neural import _descent
from pbjax.models.neural._choice import chosen_weights, warn_of_copies
from pbjax.models.neural._descent import Augment, Descent, Optimizer, Path
from pbjax.models.neural._naming import Distribution
from pbjax.models.neural._network import Apply, Network
from pbjax.models.neural._priors import (
    GridPrior,
    distribution_of,
    named_prior,
    shaped_like_model,
    with_start_index,
)
from pbjax.models.neural._rows import checked_rows
from pbjax.models.neural._scoring import Surrogate
from pbjax.models.neural._split import shuffled
from pbjax.problems._training import BATCH_SIZE, STEPS


class TrainedPosterior(NamedTuple):
    """What `train_posterior` returns.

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
    sample = shuffled(checked_rows(network, start, X, y, None), key)
    descent = Descent(optimizer, steps, batch_size, key_for("prior", key), checkpoint, progress)
    return network.at(_descent.descend_prior(network, start, sample, descent, augment)).params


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
    """Start at the prior, and minimise a bound on a smooth stand-in for the error rate.

    The other options are those of `train_and_certify`, but `checkpoint` is one file.

    Args:
        prior: A `Gaussian`, `Laplace` or `GridPrior` over the leaves that are to be random.
        params: The whole model, if the prior covers only a part. Its other leaves stay fixed.
        n: The number of independent examples that the certificate will have. By default, the rows.
    """
    prior = with_start_index(prior)
    network, start = Network.around(apply_fn, distribution_of(prior), "prior", params)
    warn_of_copies(network, start.mean)
    sample = shuffled(checked_rows(network, start.mean, X, y, None), key)
    goal = _descent.Goal(as_function(objective), surrogate, scalar("delta", delta, OPEN_UNIT))
    descent = Descent(optimizer, steps, batch_size, key_for("posterior", key), checkpoint, progress)
    n = sample.n if n is None else count("n", n)
    named = named_prior(prior, start.mean, network.aliases)
    posterior, learned, trace = _descent.descend_posterior(network, named, sample, n, goal, descent)
    if isinstance(prior, GridPrior) and isinstance(learned, GridPrior):
        prior = dataclasses.replace(prior, index=learned.index)
    return TrainedPosterior(shaped_like_model(network, posterior), prior, trace)
