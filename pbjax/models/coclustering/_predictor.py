"""Predictions from a clustering, in float64 on the host."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
from scipy.special import softmax

from pbjax.models.coclustering._clustering import Clustering
from pbjax.models.coclustering._scale import Scale

_BLOCK = 2**21  # numbers in a temporary array


@dataclasses.dataclass(frozen=True)
class Predictor:
    """A clustering as probabilities. Each axis has a last row for all items without their own."""

    assignments: tuple[np.ndarray, ...]
    cells: np.ndarray
    scale: Scale

    @classmethod
    def of(cls, posterior: Clustering, scale: Scale, strangers: Sequence[np.ndarray] = ()) -> Self:
        """Other items are assigned like the mean row, or by the logits `strangers`."""
        sides = [softmax(np.asarray(side, np.float64), axis=1) for side in posterior.assignments]
        last = [side.mean(axis=0) for side in sides]
        if strangers:
            last = [softmax(np.asarray(row, np.float64)) for row in strangers]
        cells = softmax(np.asarray(posterior._all_cells(), np.float64), axis=-1)
        return cls(tuple(map(np.vstack, zip(sides, last, strict=True))), cells, scale)

    def probabilities(self, pairs: np.ndarray, loops: np.ndarray | None = None) -> np.ndarray:
        """The Gibbs predictor's distribution over the labels, for each entry.

        In a graph, `loops` marks the entries that join a node to itself: by default, equal rows.
        """
        if len(self.assignments) > 1:
            return expected_cells(self.assignments, self.cells, pairs)
        found = expected_cells(self.assignments * 2, self.cells, pairs)
        loops = pairs[:, 0] == pairs[:, 1] if loops is None else loops
        found[loops] = self.assignments[0][pairs[loops, 0]] @ np.diagonal(self.cells).T
        return found

    def predictions(self, predictor: str, probabilities: np.ndarray) -> np.ndarray:
        """What a predictor makes of these distributions. The Gibbs predictor draws afresh."""
        labels = np.array(self.scale.labels)
        if predictor == "mean":
            return np.clip(probabilities @ labels, labels[0], labels[-1])
        if predictor == "mode":
            return labels[probabilities.argmax(axis=1)]
        shape = len(probabilities), 1
        level = 0.5 if predictor == "median" else np.random.default_rng().random(shape)
        return labels[(probabilities.cumsum(axis=1)[:, :-1] < level).sum(axis=1)]

    def risk(self, predictor: str, pairs: np.ndarray, values: np.ndarray) -> float:
        """The mean loss in [0, 1] against these values, which for "gibbs" is the expected one."""
        scale, probabilities = self.scale, self.probabilities(pairs)
        if predictor == "gibbs":
            losses = scale.losses(values[:, None], scale.knots)
            return float(np.vdot(probabilities, losses) / len(values))
        predicted = scale.values(self.predictions(predictor, probabilities))
        return float(scale.losses(values, predicted).mean())


def expected_cells(
    assignments: Sequence[np.ndarray], cells: np.ndarray, pairs: np.ndarray
) -> np.ndarray:
    """For each entry, the mean over its items' clusters of the vector that their cell holds."""
    found = np.empty((len(pairs), cells.shape[-1]))
    # Entries that share their first item share most of the work.
    order, size = np.argsort(pairs[:, 0]), max(1, _BLOCK // cells[0].size)
    for rows in np.array_split(order, range(size, len(order), size)):
        items, repeats = np.unique(pairs[rows, 0], return_inverse=True)
        part = np.tensordot(assignments[0][items], cells, 1)[repeats]
        for axis, side in enumerate(assignments[1:], 1):
            part = side[pairs[rows, axis], None, :] @ part.reshape(len(rows), side.shape[1], -1)
        found[rows] = part[:, 0]
    return found
