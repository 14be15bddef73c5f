"""`Ratings`: the observed entries of a table, their scale of labels, and checks of both."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

from pbjax._numerics.checks import (
    FINITE,
    array_without_mask,
    count,
    interval,
    one_of,
    require,
    within,
)
from pbjax._rows import Rows, column
from pbjax._rows.repeats import with_both_cases
from pbjax.certificates import Certificate
from pbjax.models._counts import without_groups
from pbjax.models.coclustering._sampling import checked_rows, require_absent_edges
from pbjax.models.coclustering._tallies import EntryLayout

_POWERS = {"absolute": 1, "squared": 2, "zero_one": 0}
_GRAPHS = ("directed", "undirected")
_MOST_LABELS = 256
SAMPLING = "The entries are independent draws from the distribution that the predictor will meet."


@dataclasses.dataclass(frozen=True)
class Scale:
    """The ascending labels from which a cell predicts, and the name of the loss.

    A *value* is a rating mapped to [0, 1], or under the 0/1 loss the position of its label.
    """

    labels: tuple[Any, ...]
    loss: str

    @classmethod
    def of(cls, labels: Any, loss: str) -> Self:
        one_of("loss", loss, _POWERS)
        listed = column("labels", labels).tolist()
        if not 2 <= len(set(listed)) == len(listed) <= _MOST_LABELS:
            raise ValueError(f"labels must be 2 to {_MOST_LABELS} different values, got {labels}")
        if _POWERS[loss] or not all(isinstance(label, str) for label in listed):
            if any(isinstance(label, str) for label in listed):
                raise ValueError("labels must be numbers, or all text with loss='zero_one'")
            require("labels", listed, FINITE)
            interval("labels", (min(listed), max(listed)))
        return cls(tuple(sorted(listed)), loss)

    @property
    def power(self) -> int:
        return _POWERS[self.loss]

    @property
    def worst(self) -> float:
        """The largest loss, in the ratings' units."""
        return (float(self.labels[-1]) - float(self.labels[0])) ** self.power if self.power else 1.0

    @property
    def knots(self) -> np.ndarray:
        """The value of each label."""
        return self.values(np.array(self.labels))

    def values(self, ratings: np.ndarray) -> np.ndarray:
        """The value of each rating. With a numerical loss, a rating may lie between two labels."""
        if not self.power:
            places = {label: place for place, label in enumerate(self.labels)}
            try:
                return np.array([places[rating] for rating in ratings.tolist()], np.float64)
            except KeyError as error:
                raise ValueError(f"the rating {error} is not among the labels") from None
        ratings = np.array(ratings.tolist()) if ratings.dtype == object else ratings
        if ratings.dtype.kind not in "biuf":
            raise ValueError(f"the {self.loss} loss needs numbers, and the ratings are not")
        low, high = float(self.labels[0]), float(self.labels[-1])
        # In float32, a rating of 0.1 lies just above the label 0.1.
        rounded = np.float32 if ratings.dtype == np.float32 else float
        ends = float(rounded(low)), float(rounded(high))
        require("ratings", ratings, within("the range of labels", *ends))
        return np.clip((ratings.astype(np.float64) - low) / (high - low), 0, 1)

    def losses(self, values: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """The loss in [0, 1] between values, elementwise."""
        gaps = abs(values - predicted)
        return gaps**self.power if self.power else np.sign(gaps)

    def constant_risk(self, values: np.ndarray) -> float:
        """The mean loss of the best single label."""
        return min(float(self.losses(values, knot).mean()) for knot in self.knots)

    @property
    def matrix(self) -> np.ndarray:
        """The loss between any two labels."""
        return self.losses(self.knots[:, None], self.knots)


class Ratings:
    """Entries of a table with two or more axes, or weighted edges of a graph.

    Args:
        pairs: For each entry, its position from 0 along each axis.
        ratings: Each entry's rating. With a numerical loss it may lie between two labels.
        shape: The number of items along each axis, known beforehand. For a graph, (n, n).
        labels: The ratings that a cell may predict, known beforehand. They span all ratings.
        loss: "absolute", "squared" or "zero_one".
        graph: "directed" or "undirected", if both axes are the same nodes and share clusters.
        groups: Only "independent", which vouches that equal entries are chance. Otherwise entries
            that seem to hold copies get the looser of the bounds on all and on distinct ones.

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
        groups: str | None = None,
    ) -> None:
        self._groups = without_groups(groups, "entry")
        self.shape, self.graph = checked_sizes("shape", shape), graph
        if graph is not None:
            one_of("graph", graph, _GRAPHS)
            if self.shape != self.shape[:1] * 2:
                raise ValueError(f"the shape of a graph must be (n, n), got {shape}")
        self._pairs, self._scale = checked_pairs(pairs, self.shape), Scale.of(labels, loss)
        self._ratings = column("ratings", ratings, len(self._pairs)).copy()
        self._values = self._scale.values(self._ratings)
        if max(self.shape) * len(self._scale.labels) >= 2**31:
            raise ValueError(f"shape {shape} has too many items to hold a row for each")

    @property
    def n(self) -> int:
        """The number of entries."""
        return len(self._pairs)

    @functools.cached_property
    def _rows(self) -> Rows:
        """Which entries may be copies. It raises if they were evidently not drawn at random."""
        if self.graph:
            require_absent_edges(self._pairs, self._ratings, self._scale.labels[0], self.graph)
        return checked_rows(self._pairs, self._values, self.graph == "undirected", self._groups)

    @functools.cached_property
    def _countings(self) -> tuple["Ratings", ...]:
        """These entries, and then the originals alone if some are suspected of being copies."""
        return self, *(self._subset(counted.rows) for counted in self._rows.countings[1:])

    def _certified(self, certify: Callable[["Ratings", list[str]], Certificate]) -> Certificate:
        """The looser of their certificates. `certify` is also told what to assume of the draws."""
        if len(self._countings) == 1:
            return certify(self, [SAMPLING, *self._rows.assumptions[1:]])
        both = [certify(counted, []) for counted in self._countings]
        return with_both_cases(both, self.n, self._countings[1].n)

    def _subset(self, own: np.ndarray, other: np.ndarray | None = None) -> "Ratings":
        """Some entries. Any that repeat one of the `other` entries count as copies."""
        part = self._moved(self._pairs[own], self._ratings[own], self.shape)
        part._rows = self._rows.take(own)
        if other is not None:
            part._rows.is_original = self._rows._part(own, other).is_original
        return part

    def _moved(self, pairs: np.ndarray, ratings: np.ndarray, shape: Sequence[int]) -> "Ratings":
        """The same examples, at other positions."""
        labels, loss = self._scale.labels, self._scale.loss
        moved = Ratings(pairs, ratings, shape=shape, labels=labels, loss=loss, graph=self.graph)
        moved._rows = self._rows
        return moved

    @functools.cached_property
    def _layout(self) -> EntryLayout:
        places = np.interp(self._values, self._scale.knots, np.arange(len(self._scale.labels)))
        with jax.ensure_compile_time_eval():  # it outlives any trace that is the first to ask
            return EntryLayout.of(self._pairs, places, self._scale.matrix, self.graph is not None)

    @functools.cached_property
    def _excess(self) -> float:
        """What sharing a value between two labels adds to the mean loss of every prediction."""
        if self._scale.loss != "squared":
            return 0.0
        knots = self._scale.knots
        return float(np.mean(np.interp(self._values, knots, knots**2) - self._values**2))


def checked_sizes(name: str, given: Any, axes: int | None = None) -> tuple[int, ...]:
    """A whole number for each axis."""
    if np.ndim(given) != 1 or len(given) < 2 or len(given) != (axes or len(given)):
        raise ValueError(
            f"{name} needs a number for each of {axes or '2 or more'} axes, got {given}"
        )
    return tuple(count(name, size) for size in given)


def checked_pairs(pairs: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Rows of whole numbers that lie in a table of this shape."""
    pairs = array_without_mask("pairs", pairs)
    if pairs.ndim != 2 or pairs.shape[1] != len(shape) or not len(pairs):
        raise ValueError(f"pairs must have shape (entries, {len(shape)}), got {pairs.shape}")
    if pairs.dtype.kind not in "iu":
        raise TypeError(f"pairs must be whole numbers, got {pairs.dtype}")
    if (outside := ((pairs < 0) | (pairs >= shape)).any(axis=1)).any():
        first = outside.argmax()
        raise ValueError(f"pairs[{first}] is {pairs[first].tolist()}, outside the shape {shape}")
    return pairs.astype(np.int32)
