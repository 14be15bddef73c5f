"""The observed entries of a table, checked and laid out for fast sums."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pbjax._numerics.checks import count, one_of, unmasked
from pbjax.certificates._groups import column
from pbjax.models.coclustering._scale import Scale
from pbjax.models.coclustering._table import Table

GRAPHS = ("directed", "undirected")


class Ratings:
    """Entries of a table with two or more axes, or weighted edges of a graph.

    Args:
        pairs: For each entry, its position from 0 along each axis.
        ratings: Each entry's rating. With a numerical loss it may lie between two labels.
        shape: The number of items along each axis, known beforehand. For a graph, (n, n).
        labels: The ratings that a cell may predict, known beforehand. They span all ratings.
        loss: "absolute", "squared" or "zero_one".
        graph: "directed" or "undirected", if both axes are the same nodes and share clusters.

    Example:
        >>> Ratings([[0, 1], [2, 0]], [5, 3.5], shape=(3, 2), labels=range(1, 6)).n
        2
    """

    def __init__(
        self,
        pairs: Any,
        ratings: Any,
        *,
        shape: Sequence[int],
        labels: Any,
        loss: str = "absolute",
        graph: str | None = None,
    ) -> None:
        self.shape, self.graph = sizes("shape", shape), graph
        if graph is not None:
            one_of("graph", graph, GRAPHS)
            if self.shape != self.shape[:1] * 2:
                raise ValueError(f"the shape of a graph must be (n, n), got {shape}")
        self._pairs, self._scale = positions(pairs, self.shape), Scale.of(labels, loss)
        self._ratings = column("ratings", ratings, len(self._pairs)).copy()
        self._values = self._scale.values(self._ratings)
        if max(self.shape) * len(self._scale.labels) >= 2**31:
            raise ValueError(f"shape {shape} has too many items to hold a row for each")

    @property
    def n(self) -> int:
        """The number of entries."""
        return len(self._pairs)

    def _subset(self, rows: np.ndarray) -> "Ratings":
        return self._like(self._pairs[rows], self._ratings[rows], self.shape)

    def _like(self, pairs: np.ndarray, ratings: np.ndarray, shape: Sequence[int]) -> "Ratings":
        """Other entries, on the same scale."""
        labels, loss = self._scale.labels, self._scale.loss
        return Ratings(pairs, ratings, shape=shape, labels=labels, loss=loss, graph=self.graph)

    @functools.cached_property
    def _table(self) -> Table:
        with jax.ensure_compile_time_eval():  # it outlives any trace that is the first to ask
            return Table.of(self._pairs, self._values, self._scale, self.graph is not None)

    @functools.cached_property
    def _excess(self) -> float:
        """What sharing a value between two labels adds to the mean loss of every prediction."""
        if self._scale.loss != "squared":
            return 0.0
        knots = self._scale.knots
        return float(np.mean(np.interp(self._values, knots, knots**2) - self._values**2))


def sizes(name: str, given: Any, axes: int | None = None) -> tuple[int, ...]:
    """A whole number for each axis."""
    if np.ndim(given) != 1 or len(given) < 2 or len(given) != (axes or len(given)):
        raise ValueError(
            f"{name} needs a number for each of {axes or '2 or more'} axes, got {given}"
        )
    return tuple(count(name, size) for size in given)


def positions(pairs: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Rows of whole numbers that lie in a table of this shape."""
    pairs = unmasked("pairs", pairs)
    if pairs.ndim != 2 or pairs.shape[1] != len(shape) or not len(pairs):
        raise ValueError(f"pairs must have shape (entries, {len(shape)}), got {pairs.shape}")
    if pairs.dtype.kind not in "iu":
        raise TypeError(f"pairs must be whole numbers, got {pairs.dtype}")
    if (outside := ((pairs < 0) | (pairs >= shape)).any(axis=1)).any():
        first = outside.argmax()
        raise ValueError(f"pairs[{first}] is {pairs[first].tolist()}, outside the shape {shape}")
    return pairs.astype(np.int32)
