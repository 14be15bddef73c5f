"""A network's priors and posteriors over named weights, the grid of scales, and their KL."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax._numerics import trees
from pbjax._numerics.checks import FINITE, count, require
from pbjax._numerics.precision import float64
from pbjax.certificates import Ledger
from pbjax.models._networks.network import (
    Apply,
    Network,
    Weights,
    aliases_of,
    is_weight,
    leaves_by_path,
    training_type,
    typical_size,
)
from pbjax.posteriors import Gaussian, Laplace, RandomCoordinates, is_learnable
from pbjax.storage import Variants

Distribution = Gaussian | Laplace

LOG_TOP, LOG_STEP = math.log(0.1) / 2, 1 / 200  # the grid's log scale at index 0, and its step
_LAW = ("sample", "kl", "_sample", "_kl", "_leaves")  # the methods that say what a family is


@dataclasses.dataclass(frozen=True)
class GridPrior:
    """The priors at `mean` with scale² = 0.1·exp(−index/100), for every whole index from 1 on.

    `train_posterior` learns the index, and a certificate is charged 2·ln(index) + ln(π²/6) for it.
    This is the grid of Dziugaite and Roy.

    Attributes:
        mean: A pytree of arrays that never saw the bound's rows, such as the initialisation.
        index: The scale's place in the grid. Training starts by default near the size of `mean`.
        family: `Gaussian` or `Laplace`.
    """

    mean: Any
    _: dataclasses.KW_ONLY
    index: int | None = None
    family: type[Distribution] = dataclasses.field(default=Gaussian, metadata={"stored": False})

    def __post_init__(self) -> None:
        if self.index is not None:
            object.__setattr__(self, "index", count("index", self.index))

    @property
    def distribution(self) -> Distribution:
        """The Gaussian or Laplace prior with the scale that `index` selects from the grid."""
        if self.index is None:
            raise ValueError("this GridPrior has no index: use the one from train_posterior")
        return self.family(self.mean, LOG_TOP - LOG_STEP * self.index)


@dataclasses.dataclass(frozen=True)
class PickedPrior:
    """A prior that was picked from lists with the bound's rows. Its certificates pay for the lists.

    Attributes:
        distribution: The `Gaussian` or `Laplace` that was picked.
        choices: The name and the length of each list.
    """

    distribution: Annotated[Distribution, Variants(gaussian=Gaussian, laplace=Laplace)]
    choices: Mapping[str, int]

    @property
    def mean(self) -> Any:
        """The mean of the distribution."""
        return self.distribution.mean


Prior = Distribution | GridPrior | PickedPrior


def with_start_index(prior: Prior) -> Prior:
    """Give a `GridPrior` that has no index the one whose scale is near the weights' size."""
    if not isinstance(prior, GridPrior) or prior.index:
        return prior
    size = typical_size([leaf for leaf in trees.flatten(prior.mean)[0] if is_weight(leaf)])
    index = max(1, round((LOG_TOP - math.log(0.7 * size)) / LOG_STEP))
    return dataclasses.replace(prior, index=index)


def distribution_of(prior: Prior) -> Distribution:
    """Return the distribution of a `GridPrior` or a `PickedPrior`, and another prior unchanged."""
    return prior.distribution if isinstance(prior, GridPrior | PickedPrior) else prior


def named_prior(prior: Prior, like: Distribution, aliases: Mapping[str, str]) -> Prior:
    """Key a prior by the weight names of the posterior `like`. Raise if the families differ."""
    named = by_name(distribution_of(prior), "prior", like.mean, aliases)
    if type(named) is not type(like):
        raise TypeError(f"the prior must be a {type(like).__name__}, as the posterior is")
    if isinstance(prior, GridPrior):
        return dataclasses.replace(prior, mean=named.mean)
    return PickedPrior(named, prior.choices) if isinstance(prior, PickedPrior) else named


def shaped_like_model(network: Network, named: Any) -> Any:
    """Restructure a posterior or a prior, keyed by weight name, as the model's pytree."""
    if isinstance(named, PickedPrior):
        return PickedPrior(shaped_like_model(network, named.distribution), named.choices)
    if isinstance(named, GridPrior):
        return dataclasses.replace(named, mean=network.shaped(named.mean))
    return type(named)(network.shaped(named.mean), network.shaped(named.log_scale))


def index_weight(index: Any) -> Any:
    """The share of δ for one index in the grid of prior scales: 6/(π·index)². They total 1."""
    return 6 / (math.pi * index) ** 2


def charge_prior(ledger: Ledger, prior: Any) -> Ledger:
    """Charge the ledger for the lists of a `PickedPrior`, or for a `GridPrior`'s index."""
    if isinstance(prior, PickedPrior):
        return Ledger.of(ledger, choices=prior.choices)
    if not isinstance(prior, GridPrior) or prior.index is None:
        return ledger
    return ledger.weighted("place in the grid of scales", index_weight(prior.index) * (1 - 1e-12))


def nearest_index(posterior: Any, grid: GridPrior) -> Array:
    """Return the index of the grid's prior scale: its own if set, else the one of least KL.

    It works under tracing. In the log scale s, the KL of d weights is d·s + A·exp(−p·s) + const,
    with p = 2 for a Gaussian and 1 for a Laplace. One derivative gives A, and so the minimum.
    """
    if grid.index is not None:
        return jnp.array(float(grid.index))
    power, low = 2 if issubclass(grid.family, Gaussian) else 1, math.log(1e-6)
    _, slope = jax.jvp(lambda s: posterior.kl(grid.family(grid.mean, s)), (low,), (1.0,))
    weights = RandomCoordinates(posterior.mean).size
    best = low + jnp.log(jnp.maximum(1, 1 - lax.stop_gradient(slope) / weights)) / power
    return jnp.maximum(1, jnp.round((LOG_TOP - best) / LOG_STEP))


def kl_by_leaf(posterior: Distribution, prior: Prior) -> dict[str, float]:
    """KL(posterior‖prior) for each leaf, by its path. The values add up to the whole KL."""
    named = by_name(posterior, "posterior")
    prior = named_prior(distribution_of(prior), named, aliases_of(posterior.mean))
    with float64():
        terms = _kl_by_leaf(*jax.tree.map(lambda leaf: np.array(leaf, np.float64), (named, prior)))
    # A leaf's terms are each at least 0, so that none cancel.
    return {name: float(terms[name]) * (1 + 1e-12) for name in named.mean}


@jax.jit
def _kl_by_leaf(posterior: Any, prior: Any) -> dict[str, Array]:
    def leaf(d: Any, name: str) -> Any:
        return type(d)(d.mean[name], d.log_scale[name])

    return {name: leaf(posterior, name).kl(leaf(prior, name)) for name in posterior.mean}


def network_around(
    apply_fn: Apply, distribution: Distribution, role: str, params: Any
) -> tuple[Network, Distribution]:
    """Build the network around a distribution's mean, and key the distribution by weight name."""
    own, mean = by_name(distribution, role), distribution.mean
    network = Network.of(apply_fn, whole_model(mean, params))
    for alias, first in aliases_of(mean).items():
        if network.aliases.get(alias, alias) != network.aliases.get(first, first):
            raise ValueError(f"the {role} shares {first!r} with {alias!r}, and params does not")
    weights = {network.aliases.get(name, name): weight for name, weight in own.mean.items()}
    for name, weight in weights.items():
        leaf: Any = network.leaves.get(name)
        if not is_weight(leaf) or leaf.shape != weight.shape:
            raise ValueError(f"params has no weight {name!r} of shape {weight.shape}")
    return network, by_name(distribution, role, weights, network.aliases)


def whole_model(mean: Any, params: Any) -> Any:
    """Return `params` if given, or else a distribution's `mean`, which must have no None leaf."""
    if params is None and any(x is None for x in jax.tree.leaves(mean, lambda x: x is None)):
        raise ValueError("the mean has None for some leaves: give the whole model as params")
    return mean if params is None else params


def _family_of(distribution: Any, role: str) -> type[Distribution]:
    """Return the family, `Gaussian` or `Laplace`. Raise for a subclass with its own law or KL."""
    kind = type(distribution)
    for family in (Gaussian, Laplace):
        if isinstance(distribution, family):
            if own := [name for name in _LAW if getattr(kind, name) is not getattr(family, name)]:
                raise TypeError(
                    f"the {role} is a {kind.__name__} with its own {own[0]}, but a network's "
                    f"weights would be drawn from a plain {family.__name__}. "
                    "NetworkProblem.certify takes any family"
                )
            return family
    raise TypeError(
        f"the {role} must be a Gaussian or a Laplace, got {kind.__name__}. NetworkProblem.certify "
        "takes any family"
    )


def by_name(
    distribution: Distribution,
    role: str,
    like: Weights | None = None,
    aliases: Mapping[str, str] | None = None,
) -> Distribution:
    """Key a distribution by weight name, with a mean and a log scale of each weight's shape.

    Args:
        role: What an error calls it.
        like: The weights that it must cover. By default they are its own random leaves.
        aliases: The other names of shared weights. By default they are those in its own mean.
    """
    family, mean = _family_of(distribution, role), distribution.mean
    own_aliases = aliases_of(mean)
    distinct = {k: leaf for k, leaf in leaves_by_path(mean).items() if k not in own_aliases}
    are_random = dict(zip(distinct, RandomCoordinates(mean).are_random, strict=True))
    if like is None:
        like = {name: leaf for name, leaf in distinct.items() if are_random[name]}
        for name, leaf in like.items():
            if not is_weight(leaf):
                raise ValueError(
                    f"the {role}'s leaf {name!r} is not a floating-point array: put None in its "
                    "place, and give the whole model as params"
                )
        if not like:
            raise ValueError(f"the {role} has no leaves")
    aliases = {**own_aliases, **(aliases or {})}
    aliases = {alias: first for alias, first in aliases.items() if alias not in like}
    fixed = {name for name in distinct if not are_random[name] and name not in like}
    fields = {"mean": mean, "log_scale": distribution.log_scale}
    return family(
        *(_like(like, tree, aliases, fixed, f"the {role}'s {k}") for k, tree in fields.items())
    )


def require_fixed_in_prior(mean: Any, prior_mean: Any) -> None:
    """Raise if a non-random leaf of the posterior's mean is not the prior's: no KL covers it."""
    leaves, known = leaves_by_path(mean), leaves_by_path(prior_mean)
    names = trees.flatten(mean)[1].distinct([*leaves])
    for name, is_random in zip(names, RandomCoordinates(mean).are_random, strict=True):
        if is_random or not is_learnable(leaf := leaves[name], name):
            continue
        is_same = np.array_equal(leaf, known[name]) if name in known else not np.ndim(leaf)
        if not is_same:
            raise ValueError(
                f"the posterior's leaf {name!r} is not a floating-point array, so no KL pays for "
                "it, and the prior does not hold the same. If it owes nothing to these rows, give "
                "the whole model as params"
            )


def _like(
    like: Weights, tree: Any, aliases: Mapping[str, str], fixed: set[str], label: str
) -> Weights:
    """Check a mean or log-scale `tree`, and return it with the names and shapes of `like`."""
    given = _once(leaves_by_path(tree), aliases, fixed, label)
    if given.get("params") is tree and tree is not None and not np.ndim(tree):
        given = dict.fromkeys(like, tree)
    if odd := sorted(set(given) ^ set(like)):
        fault = "lacks" if odd[0] in like else "has the extra leaf"
        raise ValueError(f"{label} {fault} {odd[0]!r}")
    arrays = {}
    for name, leaf in like.items():
        require(f"{label} of {name!r}", given[name], FINITE)
        if (shape := np.shape(given[name])) not in ((), leaf.shape):
            raise ValueError(f"{label} of {name!r} has shape {shape}, and not {leaf.shape}")
        arrays[name] = jnp.broadcast_to(jnp.asarray(given[name], training_type(leaf)), leaf.shape)
    return arrays


def _once(
    leaves: dict[str, Any], aliases: Mapping[str, str], fixed: set[str], label: str
) -> dict[str, Any]:
    """Drop the non-random leaves `fixed`, and keep tied leaves once. Raise if tied ones differ."""
    found: dict[str, Any] = {}
    for name, leaf in leaves.items():
        if (first := aliases.get(name, name)) in fixed:
            continue
        if found.setdefault(first, leaf) is not leaf and not np.array_equal(found[first], leaf):
            raise ValueError(f"the model shares {first!r} with {name!r}, but {label} differs there")
    return found
