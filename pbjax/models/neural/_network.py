"""A user's model, seen as a function of named weights."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax._jaxpr.compilation import compile_for
from pbjax._numerics import trees
from pbjax._numerics.checks import is_traced
from pbjax.models.neural._naming import (
    Distribution,
    Weights,
    aliases_of,
    by_name,
    is_weight,
    leaves_by_path,
)

Apply = Callable[[Any, Any], Array]


@dataclasses.dataclass(frozen=True)
class Network:
    """`apply_fn`, with a snapshot of the model for every leaf that is not given by name.

    Attributes:
        leaves: Each distinct leaf, by its first name.
        aliases: For every other name of a shared leaf, that first name.
    """

    apply_fn: Apply
    layout: trees.Layout
    leaves: dict[str, Any]
    aliases: dict[str, str]

    @classmethod
    def of(cls, apply_fn: Apply, params: Any, *, sharing: str = "all") -> Self:
        if not callable(apply_fn):
            raise TypeError(f"apply_fn must be a function of (params, x), got {apply_fn!r:.60}")
        if hasattr(apply_fn, "init") and hasattr(apply_fn, "apply"):
            raise TypeError("apply_fn is a flax linen module: pass model.apply")
        leaves, layout = trees.flatten(params, sharing=sharing)
        names = layout.distinct([*leaves_by_path(params)])
        copies = {id(leaf): _frozen(leaf) for leaf in leaves}
        snapshot = {name: copies[id(leaf)] for name, leaf in zip(names, leaves, strict=True)}
        return cls(apply_fn, layout, snapshot, aliases_of(params) if layout.shares else {})

    @classmethod
    def around(
        cls, apply_fn: Apply, distribution: Distribution, role: str, params: Any
    ) -> tuple[Self, Distribution]:
        """A distribution's network, with any other leaves from `params`, and itself by name."""
        own, mean = by_name(distribution, role), distribution.mean
        network = cls.of(apply_fn, whole_model(mean, params))
        for alias, first in aliases_of(mean).items():
            if network.aliases.get(alias, alias) != network.aliases.get(first, first):
                raise ValueError(f"the {role} shares {first!r} with {alias!r}, and params does not")
        weights = {network.aliases.get(name, name): weight for name, weight in own.mean.items()}
        for name, weight in weights.items():
            leaf: Any = network.leaves.get(name)
            if not is_weight(leaf) or leaf.shape != weight.shape:
                raise ValueError(f"params has no weight {name!r} of shape {weight.shape}")
        if not network.aliases:
            return network, own
        return network, by_name(distribution, role, weights, network.aliases)

    def at(self, weights: Weights) -> Self:
        """The network with these weights, in the types of those that they replace."""
        cast = {name: weight.astype(self.leaves[name].dtype) for name, weight in weights.items()}
        return dataclasses.replace(self, leaves=self.leaves | cast)

    @property
    def params(self) -> Any:
        """A new copy of the whole model, in the user's own structure."""
        return self.layout.build([*self.leaves.values()])

    def shaped(self, weights: Weights) -> Any:
        """Named weights in the structure of `params`, with None for the rest."""
        return self.layout.build([*map(weights.get, self.leaves)])

    def view(self, places: dict[str, int]) -> Any:
        """The same for an optimiser, which must meet a shared weight only once."""
        return self.layout.build_once([*map(places.get, self.leaves)])

    def logits(self, weights: Weights, x: Any) -> Array:
        """One score for each row and class. A single score is the logit of class 1."""
        scores, rows = self.apply_fn(self.at(weights).params, x), len(jax.tree.leaves(x)[0])
        shape = getattr(scores, "shape", None)
        if rows == 1 and shape is not None and len(shape) < 2:  # `squeeze` took the batch's axis
            scores, shape = scores.reshape(1, -1), (1, scores.size)
        if shape in ((rows,), (rows, 1)):
            return jnp.pad(scores.reshape(rows, 1), ((0, 0), (1, 0)))
        if shape is None or len(shape) != 2 or shape[0] != rows:
            raise ValueError(
                f"apply_fn must return an array of scores, rows × classes: for {rows} of the rows "
                f"it gave {f'shape {shape}' if shape is not None else type(scores).__name__}"
            )
        return scores

    def count_classes(self, weights: Weights, x: Any) -> int:
        """The number of scores of a row, once `apply_fn` is seen to take batches of any size."""
        classes = jax.eval_shape(self.logits, weights, x).shape[1]
        advice = (
            "pbjax scores each row as a batch of one, from which squeeze() drops an axis too many: "
            "give squeeze its axis, or use reshape(len(x), -1)"
        )
        try:
            one = jax.eval_shape(self.logits, weights, jax.tree.map(lambda leaf: leaf[:1], x))
        except Exception as error:
            raise ValueError(f"apply_fn fails on one row ({error}). {advice}") from error
        if one.shape[1] != classes:
            raise ValueError(
                f"apply_fn gives a row {classes} scores in a batch, and {one.shape[1]} alone. "
                f"{advice}"
            )
        return classes

    def alone(self, weights: Weights, row: Any) -> Array:
        """One row's scores, from a batch of its own, so that no other row can move them."""
        return self.logits(weights, jax.tree.map(lambda leaf: leaf[None], row))[0]

    def weights_in(self, hypothesis: Any) -> Weights:
        """The weights of a draw by name. No other leaf is read, since no KL pays for those."""
        leaves = {self.aliases.get(name, name): x for name, x in leaves_by_path(hypothesis).items()}
        weights = {name: leaf for name, leaf in leaves.items() if is_weight(leaf)}
        for name, weight in weights.items():
            if name not in self.leaves or np.shape(self.leaves[name]) != weight.shape:
                raise ValueError(f"params has no weight {name!r} of shape {weight.shape}")
        return {name: x for name, x in weights.items() if is_weight(self.leaves[name])}

    def require_separate_rows(self, weights: Weights, x: Any) -> None:
        """Raise if a batch gets other scores than its rows alone, which are what is certified."""

        def both(weights: Weights, x: Any) -> tuple[Array, Array]:
            return self.logits(weights, x), jax.vmap(self.alone, (None, 0))(weights, x)

        if is_traced((self.leaves, weights, x, jnp.zeros(()))):
            return
        if not is_close(*compile_for(both, weights, x)(weights, x)):
            raise ValueError(
                "apply_fn gives a row other scores in a batch than alone: turn off dropout and "
                "batch statistics, as model.eval() does, and take no means over the batch"
            )


def whole_model(mean: Any, params: Any) -> Any:
    """`params` if they were given, and otherwise a distribution's mean, which must lack nothing."""
    if params is None and any(x is None for x in jax.tree.leaves(mean, lambda x: x is None)):
        raise ValueError("the mean has None for some leaves: give the whole model as params")
    return mean if params is None else params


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
