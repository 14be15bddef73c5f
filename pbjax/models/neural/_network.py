"""A user's model, seen as a function of named weights."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import keystr

from pbjax._numerics.checks import FINITE, require
from pbjax.posteriors import Gaussian, Laplace

Apply = Callable[[Any, Any], Array]
Choice = str | Collection[str] | Callable[[str], bool] | None
Distribution = Gaussian | Laplace
Weights = dict[str, Array]


def named(tree: Any) -> dict[str, Any]:
    """The leaves of a pytree by their paths, such as "layers/0/w". A bare array is "params"."""
    paths = jax.tree.leaves_with_path(tree)
    leaves = {keystr(path, simple=True, separator="/") or "params": leaf for path, leaf in paths}
    if len(leaves) < len(paths):
        raise ValueError("two leaves have the same path: rename the keys that contain a slash")
    return leaves


def is_weight(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)


def by_name(distribution: Distribution, role: str, like: Weights | None = None) -> Distribution:
    """The same distribution over named weights, each with a mean and a scale of its own shape."""
    if not isinstance(distribution, Gaussian | Laplace):
        kind = type(distribution).__name__
        raise TypeError(f"the {role} must be a Gaussian or a Laplace, got {kind}")
    if like is None:
        like = named(distribution.mean)
        for name, leaf in like.items():
            if not is_weight(leaf):
                raise ValueError(
                    f"the {role}'s leaf {name!r} is not a floating-point array: put None in its "
                    "place, and give the whole model as params"
                )
        if not like:
            raise ValueError(f"the {role} has no leaves")
    fields = distribution.mean, distribution.log_scale
    labels = f"the {role}'s mean", f"the {role}'s log_scale"
    return type(distribution)(*(_like(like, *pair) for pair in zip(fields, labels, strict=True)))


def _like(like: Weights, tree: Any, label: str) -> Weights:
    given = named(tree)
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


@dataclasses.dataclass(frozen=True)
class Network:
    """`apply_fn`, with the `params` that supply every leaf that is not given by name."""

    apply_fn: Apply
    params: Any

    @classmethod
    def of(cls, apply_fn: Apply, params: Any, weights: Weights | None = None) -> Self:
        """A network that has a place for each of these weights."""
        if not callable(apply_fn):
            raise TypeError(f"apply_fn must be a function of (params, x), got {apply_fn!r:.60}")
        leaves = named(params)
        for name, weight in (weights or {}).items():
            if not is_weight(leaves.get(name)) or leaves[name].shape != weight.shape:
                raise ValueError(f"params has no weight {name!r} of shape {weight.shape}")
        return cls(apply_fn, params)

    def weights(self, only: Choice = None) -> Weights:
        """The floating-point arrays, or those under the given paths."""
        every = {name: leaf for name, leaf in named(self.params).items() if is_weight(leaf)}
        if only is None or callable(only):
            names = [*filter(only, every)] if only else [*every]
        else:
            paths = [only] if isinstance(only, str) else only
            under = {p: [k for k in every if f"{k}/".startswith(f"{p}/")] for p in paths}
            names = [name for found in under.values() for name in found] * all(under.values())
        if not names:
            have = (
                f"its weights are {[*every]!s:.400}" if every else "it has no floating-point array"
            )
            raise ValueError(f"only={only!r} picks nothing in params: {have}")
        return by_name(Gaussian({name: every[name] for name in names}), "network").mean

    def with_weights(self, weights: Weights) -> Any:
        """The whole model, in the user's own structure and types."""
        leaves = named(self.params)
        cast = {k: weights[k].astype(jnp.result_type(leaves[k])) for k in weights}
        return jax.tree.unflatten(jax.tree.structure(self.params), (leaves | cast).values())

    def shaped(self, distribution: Distribution) -> Distribution:
        """A distribution over named weights shaped like `params`, with None for the rest."""
        structure, names = jax.tree.structure(self.params), named(self.params)
        fields = distribution.mean, distribution.log_scale
        return type(distribution)(
            *(jax.tree.unflatten(structure, map(f.get, names)) for f in fields)
        )

    def logits(self, weights: Weights, x: Any) -> Array:
        """One score for each row and class. A single score is that of class 1 against class 0."""
        scores, rows = self.apply_fn(self.with_weights(weights), x), len(jax.tree.leaves(x)[0])
        shape = getattr(scores, "shape", None)
        if shape in ((rows,), (rows, 1)):
            return jnp.pad(scores.reshape(rows, 1), ((0, 0), (1, 0)))
        if shape is None or len(shape) != 2 or shape[0] != rows:
            raise ValueError(
                f"apply_fn must return an array of scores, rows × classes: for {rows} of the rows "
                f"it gave {f'shape {shape}' if shape is not None else type(scores).__name__}"
            )
        return scores

    def alone(self, weights: Weights, row: Any) -> Array:
        """One row's scores, from a batch of its own, so that no other row can move them."""
        return self.logits(weights, jax.tree.map(lambda leaf: leaf[None], row))[0]
