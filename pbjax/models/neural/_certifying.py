"""Certificates for posteriors that are already trained."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from pbjax import bounds
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._groups import column, number_groups
from pbjax.certificates._ledger import MC_FRACTION
from pbjax.certificates._theorems import Bound, as_function
from pbjax.models.neural import _issuing
from pbjax.models.neural._choice import warn_of_statistics
from pbjax.models.neural._divergence import matched
from pbjax.models.neural._issuing import DRAWS, Sampler
from pbjax.models.neural._naming import Distribution, by_name, family_of, require_fixed_in_prior
from pbjax.models.neural._network import Apply, Network
from pbjax.models.neural._objective import require_gibbs
from pbjax.models.neural._priors import GridPrior, named_prior, resolved
from pbjax.models.neural._rows import Arrays
from pbjax.models.neural._split import labelled


def certify_posterior(
    apply_fn: Apply,
    posterior: Distribution,
    prior: Distribution | GridPrior,
    X: Any,
    y: Any,
    *,
    key: Array,
    params: Any = None,
    delta: float = 0.05,
    mc_fraction: float = MC_FRACTION,
    draws: int = DRAWS,
    bound: str | Bound = bounds.seeger,
    groups: Any = None,
    choices: Mapping[str, int] | None = None,
    compared: Mapping[str, int] | None = None,
    held_out: bool = False,
    progress: bool = True,
) -> Certificate:
    """Bound the error rate of the network that draws fresh weights for every prediction.

    Args:
        apply_fn: `apply_fn(params, x)` gives a batch's scores, rows × classes.
        posterior: A `Gaussian` or `Laplace` over the model's leaves, or over some of them. It may
            have been trained in any way, on any rows.
        prior: Of the same family and leaves, or a `GridPrior`.
        X: Rows that played no part in the prior, in the fixed leaves or in any preprocessing.
        y: Their classes, numbered from 0.
        key: The source of the draws.
        params: The whole model, if the posterior covers only a part.
        delta: The total probability of failure.
        mc_fraction: The part of `delta` that pays for estimating the error by sampling.
        draws: The least number of draws. They are made in whole passes, one draw for each row.
        bound: A bound of `(risk, kl, n, delta)`.
        groups: For each row, the subject that it belongs to. Each group then counts once.
        choices: The lists from which anything that changes the prior was picked with these rows.
        compared: The lists of posteriors among whose certificates the best is kept.
        held_out: Vouches that the model's running statistics saw other rows alone. Without it, any
            that have been updated draw a warning.
        progress: Whether a long run shows a bar.
    """
    bound = as_function(bound)
    require_gibbs("bound", bound)
    ledger = Ledger.of(delta, choices=choices).sampling(mc_fraction, compared=compared)
    _require_paid_for([posterior], prior, params)
    network, posterior = _network(apply_fn, posterior, params, held_out=held_out)
    prior = named_prior(prior, posterior.mean, network.aliases)
    sample = labelled(network, posterior.mean, X, y, groups, key)
    sampler = Sampler(network, draws, key, progress)
    return _issuing.gibbs(sampler, posterior, prior, sample, ledger, bound)


def certify_draw(
    apply_fn: Apply,
    posterior: Distribution,
    prior: Distribution | GridPrior,
    X: Any,
    y: Any,
    *,
    key: Array,
    params: Any = None,
    delta: float = 0.05,
    groups: Any = None,
    choices: Mapping[str, int] | None = None,
    held_out: bool = False,
) -> tuple[Any, Certificate]:
    """Draw one network from the posterior, and bound its error rate by the disintegrated bound.

    The arguments are those of `certify_posterior`. To keep the best of several calls, with other
    keys or other posteriors, charge their number: `choices={"draw": 5}`.

    Returns:
        The parameters that were drawn, for `apply_fn`, and their certificate.
    """
    ledger = Ledger.of(delta, choices=choices)
    _require_paid_for([posterior], prior, params)
    network, posterior = _network(apply_fn, posterior, params, held_out=held_out)
    prior = named_prior(prior, posterior.mean, network.aliases)
    sample = labelled(network, posterior.mean, X, y, groups, key)
    weights, certificate = _issuing.disintegrated(network, posterior, prior, sample, ledger, key)
    return network.at(weights).params, certificate


def certify_recursive(
    apply_fn: Apply,
    posteriors: Sequence[Distribution],
    prior: Distribution | GridPrior,
    X: Any,
    y: Any,
    *,
    key: Array,
    stage_of_row: Any,
    params: Any = None,
    delta: float = 0.05,
    mc_fraction: float = MC_FRACTION,
    draws: int = DRAWS,
    groups: Any = None,
    choices: Mapping[str, int] | None = None,
    held_out: bool = False,
    progress: bool = True,
) -> Certificate:
    """Bound the last of a chain of posteriors, each the prior of the next, by Recursive PAC-Bayes.

    The other arguments are those of `certify_posterior`, and `draws` counts for each stage.

    Args:
        posteriors: One for each stage. None may have seen the rows of a later stage.
        prior: The first stage's prior, which saw no rows.
        stage_of_row: For each row its stage, counted from 0, assigned without looking at the data.
    """
    if not isinstance(posteriors, Sequence) or not posteriors:
        raise TypeError("posteriors must be a list with one posterior for each stage")
    ledger = Ledger.of(delta, choices=choices).sampling(mc_fraction)
    _require_paid_for(posteriors, prior, params)
    network, first = _network(apply_fn, posteriors[0], params, held_out=held_out)
    prior = named_prior(prior, first.mean, network.aliases)
    chain = [by_name(q, "posterior", first.mean, network.aliases) for q in posteriors]
    chain = [matched(posterior, prior)[0] for posterior in chain]
    inputs = Arrays.of(X)
    labels, stages = column("y", y, len(inputs)), column("stage_of_row", stage_of_row, len(inputs))
    if set(stages.tolist()) != set(range(len(chain))):
        raise ValueError(f"stage_of_row must hold each of 0 to {len(chain) - 1}, and nothing else")
    numbers = number_groups(groups, len(inputs))
    if np.unique([numbers, stages], axis=1).shape[1] > numbers.max() + 1:
        raise ValueError("a group has rows in more than one stage")
    samples = [
        labelled(
            network,
            chain[0].mean,
            inputs[k].tree,
            labels[k],
            None if groups is None else numbers[k],
            key,
        )
        for k in (stages >= stage for stage in range(len(chain)))
    ]
    return _issuing.recursive(Sampler(network, draws, key, progress), chain, prior, samples, ledger)


def _network(
    apply_fn: Apply, posterior: Distribution, params: Any, *, held_out: bool = False
) -> tuple[Network, Distribution]:
    """The network, and the posterior over its named weights."""
    network, named = Network.around(apply_fn, posterior, "posterior", params)
    if not held_out:
        warn_of_statistics(network)
    return network, named


def _require_paid_for(
    posteriors: Sequence[Distribution], prior: Distribution | GridPrior, params: Any
) -> None:
    """Without `params` the fixed leaves come from the posterior, which has seen the rows."""
    family_of(resolved(prior), "prior")
    for posterior in posteriors:
        family_of(posterior, "posterior")
        if params is None:
            require_fixed_in_prior(posterior.mean, prior.mean)
