"""`Ratings`: the observed entries of a table, their scale of labels, and checks of both."""

import copy
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from pbjax._numerics.checks import FINITE, interval, one_of, require, within
from pbjax._rows import Rows, column
from pbjax._rows.repeats import suspected_copies
from pbjax.certificates import ERROR_RATE, Quantity
from pbjax.models._counts import require_uncopied, without_groups
from pbjax.models._regression import mean_error
from pbjax.models._tallies import EntryLayout, checked_pairs, checked_sizes

_POWERS = {"absolute": 1, "squared": 2, "zero_one": 0}
_MOST_LABELS = 256
_ENTRIES_READ = 300_000  # in the search for copies


@dataclasses.dataclass(frozen=True)
class Scale:
    """A rating scale: the labels that a cell can predict, ascending, and the name of the loss.

    A *value* is a rating mapped to [0, 1], or under the 0/1 loss the position of its label.
    """

    labels: tuple[Any, ...]
    loss: str

    @classmethod
    def of(cls, labels: Any, loss: str) -> Self:
        """Check a user's labels and loss name, and build the rating scale from them."""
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
        """The exponent of the error in the loss, which is 0 for the 0/1 loss."""
        return _POWERS[self.loss]

    @property
    def quantity(self) -> Quantity:
        """The `Quantity` that a certificate bounds: the mean loss, with its units and range."""
        if not self.power:
            return ERROR_RATE
        return mean_error(self.loss, float(self.labels[-1]) - float(self.labels[0]), of="ratings'")

    @property
    def knots(self) -> np.ndarray:
        """The labels mapped to [0, 1], or under the 0/1 loss their positions."""
        return self.values(np.array(self.labels))

    def values(self, ratings: np.ndarray) -> np.ndarray:
        """Map ratings to [0, 1], or under the 0/1 loss to the positions of their labels.

        With a numerical loss, a rating may lie between two labels.
        """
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
        """The elementwise loss in [0, 1] between ratings and predictions, mapped by `values`."""
        gaps = abs(values - predicted)
        return gaps**self.power if self.power else np.sign(gaps)

    @property
    def matrix(self) -> np.ndarray:
        """The labels × labels matrix of losses in [0, 1]."""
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
            one_of("graph", graph, ("directed", "undirected"))
            if self.shape != self.shape[:1] * 2:
                raise ValueError(f"the shape of a graph must be (n, n), got {shape}")
        self._pairs, self._scale = checked_pairs(pairs, self.shape), Scale.of(labels, loss)
        self._values = self._scale.values(column("ratings", ratings, len(self._pairs)))
        if max(self.shape) * len(self._scale.labels) >= 2**31:
            raise ValueError(f"shape {shape} has too many items to hold a row for each")

    @property
    def n(self) -> int:
        """The number of entries."""
        return len(self._pairs)

    @functools.cached_property
    def _rows(self) -> Rows:
        """The entries as `Rows`, with duplicates marked. Raises if evidently not a sample."""
        rows = Rows.labelled(self._pairs, self._values, groups=self._groups)
        rows.copies, ends, values = None, self._pairs, self._values
        unsorted, is_undirected = ends, self.graph == "undirected"
        if is_undirected:  # An edge's mirror is a copy, but sorted ends repeat more than chance.
            ends = np.sort(ends, axis=1)
            unsorted = np.random.default_rng(0).permuted(ends, axis=1)
        if self.graph:
            _require_absent_edges(ends, values, self._scale, is_undirected)
        if self._groups is None and _seem_copied(unsorted, values):
            rows.copies = _numbered(ends, values)
        else:  # Where chance repeats would hide copies, only a sample copied as a whole shows.
            read = ends.sum(axis=1) % (1 + self.n // _ENTRIES_READ) == 0  # copies stay together
            mirrored = ", in either direction" * is_undirected
            require_uncopied(_numbered(ends[read], values[read]), "entries", mirrored)
        return rows

    def _part(self, rows: Rows) -> Self:
        """Return a copy of the ratings that holds only `rows`, a subset of `_rows`."""
        part = copy.copy(self)
        for name in ("_originals", "_layout", "_excess"):
            vars(part).pop(name, None)
        part._rows, (part._pairs, part._values) = rows, rows.data
        return part

    @functools.cached_property
    def _originals(self) -> Self:
        """The ratings without the repeated entries that are suspected to be copies."""
        return self._part(self._rows.counting(self._rows.countings[-1]))

    @functools.cached_property
    def _layout(self) -> EntryLayout:
        places = np.interp(self._values, self._scale.knots, np.arange(len(self._scale.labels)))
        with jax.ensure_compile_time_eval():  # it outlives any trace that is the first to ask
            return EntryLayout.of(self._pairs, places, self._scale.matrix, self.graph is not None)

    @functools.cached_property
    def _excess(self) -> float:
        """How much the mean squared loss grows when ratings are split between adjacent labels."""
        if self._scale.loss != "squared":
            return 0.0
        knots = self._scale.knots
        return float(np.mean(np.interp(self._values, knots, knots**2) - self._values**2))


def _seem_copied(pairs: np.ndarray, values: np.ndarray) -> bool:
    """Whether entries repeat more than chance explains. Of a large table, a subtable is read."""
    stride = math.ceil((len(pairs) / _ENTRIES_READ) ** (1 / pairs.shape[1]))
    read = ~np.any((pairs - pairs[0]) % stride, axis=1)
    pairs, values = pairs[read], values[read]
    if (entries := suspected_copies([pairs, values])) is None:
        return False
    # If a pair's rating never varies, then it is no surprise that it recurs with the pair.
    varies = len(np.unique(entries)) > len(np.unique(pairs, axis=0))
    return varies or suspected_copies([pairs]) is not None


def _numbered(*columns: np.ndarray) -> np.ndarray:
    """Give each entry an integer identifier, which is equal for equal entries."""
    return np.unique(np.column_stack(columns), axis=0, return_inverse=True)[1].ravel()


def _require_absent_edges(ends: Any, values: Any, scale: Scale, is_undirected: bool) -> None:
    """Raise if a graph's data lists only existing edges: a bound would not cover other pairs."""
    has_zero = scale.labels[0] <= 0 <= scale.labels[-1] if scale.power else 0 in scale.labels
    zero = scale.values(np.zeros(1)) if has_zero else np.nan
    has_gaps = np.mean(values == zero) > 0.002  # scaling to the range gives a list a stray 0
    if has_gaps or not (scale.labels[0] == 0 or np.all(values == values[0])):
        return
    nodes, edges = len(np.unique(ends)), len(np.unique(ends[ends[:, 0] != ends[:, 1]], axis=0))
    if edges * (1 + is_undirected) < nodes * (nodes - 1):
        raise ValueError(
            "every pair, or nearly, has an edge, so a bound would say nothing of other pairs. "
            "Sample the pairs whatever their weight, or list them all, with the weight 0 where "
            "there is no edge. If no pair at all has the weight 0, start the labels above it"
        )
