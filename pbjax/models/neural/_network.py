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
from pbjax._numerics.compilation import compiled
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
    """`apply_fn`, with a snapshot of the model for every leaf that is not given by name."""

    apply_fn: Apply
    structure: Any
    leaves: dict[str, Any]

    @classmethod
    def of(cls, apply_fn: Apply, params: Any, weights: Weights | None = None) -> Self:
        """A network that has a place for each of these weights."""
        if not callable(apply_fn):
            raise TypeError(f"apply_fn must be a function of (params, x), got {apply_fn!r:.60}")
        if hasattr(apply_fn, "init") and hasattr(apply_fn, "apply"):
            raise TypeError("apply_fn is a flax linen module: pass model.apply")
        leaves = {name: _frozen(leaf) for name, leaf in named(params).items()}
        for name, weight in (weights or {}).items():
            if not is_weight(leaves.get(name)) or leaves[name].shape != weight.shape:
                raise ValueError(f"params has no weight {name!r} of shape {weight.shape}")
        return cls(apply_fn, jax.tree.structure(params), leaves)

    @classmethod
    def around(cls, apply_fn: Apply, mean: Any, weights: Weights, params: Any) -> Self:
        """The network of a distribution with this mean, and any other leaves from `params`."""
        if params is None and any(x is None for x in jax.tree.leaves(mean, lambda x: x is None)):
            raise ValueError("the mean has None for some leaves: give the whole model as params")
        return cls.of(apply_fn, mean if params is None else params, weights)

    def weights(self, only: Choice = None) -> Weights:
        """The floating-point arrays but for running statistics, or those under the given paths."""
        every = {name: leaf for name, leaf in self.leaves.items() if is_weight(leaf)}
        if not every:
            raise ValueError("params has no floating-point array to train")
        if only is None:
            running = {k for path in _running_statistics(self.params) for k in _under(path, every)}
            found = {"params": [name for name in every if name not in running]}
        elif callable(only):
            found = {"only": [name for name in every if only(name)]}
        else:
            paths = [only] if isinstance(only, str) else only
            found = {repr(path): _under(path, every) for path in paths}
        for choice, names in (found or {"only": []}).items():
            if not names:
                raise ValueError(f"{choice} picks none of the weights, which are {[*every]!s:.400}")
        chosen = {name: every[name] for names in found.values() for name in names}
        return by_name(Gaussian(chosen), "network").mean

    def at(self, weights: Weights) -> Self:
        """The network with these weights, in the types of those that they replace."""
        cast = {name: weight.astype(self.leaves[name].dtype) for name, weight in weights.items()}
        return dataclasses.replace(self, leaves=self.leaves | cast)

    @property
    def params(self) -> Any:
        """A new copy of the whole model, in the user's own structure."""
        return jax.tree.unflatten(self.structure, self.leaves.values())

    def shaped(self, weights: Weights) -> Any:
        """Named weights in the structure of `params`, with None for the rest."""
        return jax.tree.unflatten(self.structure, map(weights.get, self.leaves))

    def logits(self, weights: Weights, x: Any) -> Array:
        """One score for each row and class. A single score is the logit of class 1."""
        scores, rows = self.apply_fn(self.at(weights).params, x), len(jax.tree.leaves(x)[0])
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

    def require_separate_rows(self, weights: Weights, x: Any) -> None:
        """Raise if a batch gets other scores than its rows alone, which are what is certified."""

        def both(weights: Weights, x: Any) -> tuple[Array, Array]:
            return self.logits(weights, x), jax.vmap(self.alone, (None, 0))(weights, x)

        if not is_close(*compiled(both, weights, x)(weights, x)):
            raise ValueError(
                "apply_fn gives a row other scores in a batch than alone: turn off dropout and "
                "batch statistics, as model.eval() does, and take no means over the batch"
            )


def _under(path: str, names: Collection[str]) -> list[str]:
    return [name for name in names if f"{name}/".startswith(f"{path}/")]


def _running_statistics(params: Any) -> list[str]:
    """The paths at which flax keeps those of batch normalisation, in linen and in NNX."""

    def is_running(node: Any) -> bool:
        return type(node).__name__ == "BatchStat"

    nodes = jax.tree.leaves_with_path(params, is_leaf=is_running)
    paths = (keystr(path, simple=True, separator="/") for path, node in nodes if is_running(node))
    return ["batch_stats", *paths]


def is_close(scores: Any, others: Any) -> bool:
    """Whether scores differ by no more than another batch size or device could explain."""
    scores, others = (np.asarray(x, np.float64) for x in (scores, others))
    slack = 0.03 * np.abs(others[np.isfinite(others)]).max(initial=0)
    return scores.shape == others.shape and np.allclose(scores, others, 0, slack, equal_nan=True)


def _frozen(leaf: Any) -> Any:
    """A NumPy array as JAX would see it, in a copy that cannot change."""
    if isinstance(leaf, np.ndarray):
        leaf = np.array(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))
        leaf.flags.writeable = False
    return leaf
