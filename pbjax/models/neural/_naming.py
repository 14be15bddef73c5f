"""Models and distributions over them, as dictionaries from the paths of their weights."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax._numerics import trees
from pbjax._numerics.checks import FINITE, require
from pbjax.posteriors import Gaussian, Laplace
from pbjax.posteriors._coordinates import Coordinates, could_be_learned

Distribution = Gaussian | Laplace
Weights = dict[str, Array]

_LAW = ("sample", "kl", "_sample", "_kl", "_leaves")  # the methods that say what a family is


def leaves_by_path(tree: Any) -> dict[str, Any]:
    """The leaves of a pytree by their paths, such as "layers/0/w". A bare array is "params"."""
    paths = trees.paths(tree)
    if len(set(paths)) < len(paths):
        raise ValueError("two leaves have the same path: rename the keys that contain a slash")
    return dict(zip(paths, jax.tree.leaves(trees.with_arrays(tree)), strict=True))


def aliases_of(tree: Any) -> dict[str, str]:
    """For every later name of a shared leaf, its first."""
    paths, layout = trees.paths(tree), trees.flatten(tree)[1]
    firsts = layout.distinct(paths)
    pairs = zip(paths, layout.numbers, strict=True)
    return {path: firsts[number] for path, number in pairs if path != firsts[number]}


def is_weight(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    return is_array and jnp.issubdtype(leaf.dtype, jnp.floating)


def family_of(distribution: Any, role: str) -> type[Distribution]:
    """`Gaussian` or `Laplace`. A network's weights are drawn from that, so it must be the law."""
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
    """The same distribution over named weights, each with a mean and a scale of its own shape.

    Args:
        role: What an error calls it.
        like: The weights that it must cover. By default they are its own random leaves.
        aliases: The other names of shared weights. By default they are those in its own mean.
    """
    family, mean = family_of(distribution, role), distribution.mean
    own_aliases = aliases_of(mean)
    distinct = {
        name: leaf for name, leaf in leaves_by_path(mean).items() if name not in own_aliases
    }
    are_random = dict(zip(distinct, Coordinates(mean).are_random, strict=True))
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
    """Raise if a posterior's mean brings data of its own in a leaf that no KL pays for."""
    leaves, known = leaves_by_path(mean), leaves_by_path(prior_mean)
    names = trees.flatten(mean)[1].distinct([*leaves])
    for name, is_random in zip(names, Coordinates(mean).are_random, strict=True):
        if is_random or not could_be_learned(leaf := leaves[name], name):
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
    given = _once(leaves_by_path(tree), aliases, fixed, label)
    if given.get("params") is tree and tree is not None and not np.ndim(tree):
        given = dict.fromkeys(like, tree)
    if odd := sorted(set(given) ^ set(like)):
        raise ValueError(
            f"{label} {'lacks' if odd[0] in like else 'has the extra leaf'} {odd[0]!r}"
        )
    arrays = {}
    for name, leaf in like.items():
        require(f"{label} of {name!r}", given[name], FINITE)
        if np.shape(given[name]) not in ((), leaf.shape):
            shape = np.shape(given[name])
            raise ValueError(f"{label} of {name!r} has shape {shape}, and not {leaf.shape}")
        dtype = jnp.promote_types(jax.dtypes.canonicalize_dtype(leaf.dtype), jnp.float32)
        arrays[name] = jnp.broadcast_to(jnp.asarray(given[name], dtype), leaf.shape)
    return arrays


def _once(
    leaves: dict[str, Any], aliases: Mapping[str, str], fixed: set[str], label: str
) -> dict[str, Any]:
    """The leaves that are not fixed, each under its first name alone."""
    found: dict[str, Any] = {}
    for name, leaf in leaves.items():
        if (first := aliases.get(name, name)) in fixed:
            continue
        if found.setdefault(first, leaf) is not leaf and not np.array_equal(found[first], leaf):
            raise ValueError(f"the model shares {first!r} with {name!r}, but {label} differs there")
    return found
