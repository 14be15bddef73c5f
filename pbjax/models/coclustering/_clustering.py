"""The posterior: a random cluster for every item, and a random label for every cell."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax._numerics.rounding import pad
from pbjax.divergences._clustering import clustering_kl
from pbjax.divergences._families import categorical_kl
from pbjax.models.coclustering._ratings import Ratings


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Clustering:
    """Independent categorical distributions, as logits. `minimize` takes it as it is.

    Attributes:
        assignments: For each axis, an items × clusters matrix. A graph has one for both ends.
        cells: Of shape (clusters of each axis, …, labels), with the labels in ascending order.
        graph: As in `Ratings`. An undirected graph reads only the upper triangle of `cells`.
    """

    assignments: tuple[Array, ...]
    cells: Array
    graph: str | None = dataclasses.field(default=None, kw_only=True, metadata={"static": True})

    def probabilities(self) -> tuple[tuple[Array, ...], Array]:
        """The assignments and the cells as probabilities."""
        return tuple(map(jax.nn.softmax, self.assignments)), jax.nn.softmax(self._all_cells())

    def _all_cells(self) -> Array:
        if self.graph != "undirected":
            return self.cells
        return jnp.where(_upper(self.cells)[..., None], self.cells, jnp.swapaxes(self.cells, 0, 1))

    def kl(self, prior: "Clustering | None" = None, *, shape: Sequence[int] | None = None) -> Array:
        """The KL from `prior`, or by default a bound on that from the combinatorial prior.

        Args:
            prior: A clustering of the same shape, made without the ratings that the bound uses.
            shape: For the combinatorial prior, the declared numbers of items, if some have no row
                here. Those are assigned like the mean row.
        """
        if prior is None:
            rows = self.probabilities()[0]
            declared = [len(side) for side in rows] if shape is None else shape
            sides = [clustering_kl(side, items=declared[axis]) for axis, side in enumerate(rows)]
        else:
            require_alike(self, prior)
            sides = jax.tree.map(categorical_kl, list(self.assignments), list(prior.assignments))
        base = jnp.zeros_like(self.cells) if prior is None else prior.cells
        cells = categorical_kl(self.cells, base)
        cells = jnp.where(_upper(cells), cells, 0) if self.graph == "undirected" else cells
        return pad(sum((side.sum() for side in sides), cells.sum()), 1024)


def _upper(cells: Array) -> Array:
    return jnp.tri(len(cells), dtype=bool).T


def require_alike(posterior: Clustering, prior: Clustering) -> None:
    if not isinstance(prior, Clustering):
        raise TypeError(f"prior must be a Clustering or None, got {prior!r:.60}")
    if (ours := _layout(posterior)) != (theirs := _layout(prior)):
        raise ValueError(f"the prior has {theirs}, but the posterior has {ours}")


def require_match(posterior: Clustering, ratings: Ratings) -> None:
    """Raise unless the posterior has a row for each item, and a cell for all of its clusters."""
    if not isinstance(posterior, Clustering) or not isinstance(ratings, Ratings):
        got = f"{type(posterior).__name__} and {type(ratings).__name__}"
        raise TypeError(f"a Clustering and Ratings are needed, in that order; got {got}")
    *clusters, _ = np.shape(posterior.cells)
    sides = list(zip(ratings.shape, clusters, strict=False))
    found = [np.shape(side) for side in posterior.assignments] * (2 if posterior.graph else 1)
    labels = len(ratings._scale.labels)
    if (found, len(clusters), np.shape(posterior.cells)[-1], posterior.graph) != (
        (sides, len(ratings.shape), labels, ratings.graph)
    ):
        raise ValueError(
            f"the posterior has {_layout(posterior)}, which does not fit ratings of shape "
            f"{ratings.shape} with {labels} labels and graph={ratings.graph!r}"
        )


def _layout(clustering: Clustering) -> str:
    sides = [np.shape(side) for side in clustering.assignments]
    return f"assignments {sides}, cells {np.shape(clustering.cells)} and graph={clustering.graph!r}"
