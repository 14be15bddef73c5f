"""Gathering the records of chunks on the host: every cell, or only the best."""

import math
from typing import Protocol

import numpy as np

from pbjax.sweeps import _status
from pbjax.sweeps._grid import Box, Grid

Record = dict[str, np.ndarray]


class Table(Protocol):
    """Arrays by name, which share their leading dimensions."""

    columns: Record

    def add(self, box: Box, record: Record) -> None: ...

    def counts(self) -> np.ndarray:
        """How many cells have ended with each status."""


def _cut(box: Box, dimensions: list[int] | range) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Where a chunk goes in a table, and the part of its record that is not padding."""
    spans = [box[k] for k in dimensions]
    return tuple(slice(s.start, s.stop) for s in spans), tuple(slice(len(s)) for s in spans)


class AllCells:
    """Arrays shaped like the grid."""

    def __init__(self, grid: Grid) -> None:
        self._shape, self.columns = grid.shape, Record()

    def add(self, box: Box, record: Record) -> None:
        target, source = _cut(box, range(len(box)))
        for name, x in record.items():
            if tuple(map(len, box)) == self._shape:
                self.columns[name] = np.asarray(x[source])
                continue
            if name not in self.columns:
                self.columns[name] = np.empty(self._shape + x.shape[len(box) :], x.dtype)
            self.columns[name][target] = x[source]

    def counts(self) -> np.ndarray:
        if "status" in self.columns:
            return np.bincount(self.columns["status"].ravel(), minlength=len(_status.NAMES))
        counts = np.zeros(len(_status.NAMES), int)
        counts[_status.FAILED] = np.count_nonzero(np.isnan(self.columns["value"]))
        counts[0] = math.prod(self._shape) - counts[_status.FAILED]
        return counts


class BestCells:
    """For each slice its best cells in order, with their "position" along the other dimensions."""

    def __init__(self, grid: Grid, keep: int) -> None:
        self._kept, self.columns = grid.kept, Record()
        rivals = math.prod(grid.shape[k] for k in grid.free)
        self._shape = (*(grid.shape[k] for k in grid.kept), min(keep, rivals))
        self._counts = np.zeros(len(_status.NAMES), np.int64)

    def add(self, box: Box, record: Record) -> None:
        (target, source), rank = _cut(box, self._kept), len(self._kept)
        record = {name: x[source] for name, x in record.items()}
        self._counts += record.pop("counts").reshape(-1, len(self._counts)).sum(axis=0)
        for name, x in record.items():
            if name not in self.columns:
                blank = {"value": np.nan, "position": -1}.get(name, 0)
                self.columns[name] = np.full(self._shape + x.shape[rank + 1 :], blank, x.dtype)
        both = {k: np.concatenate([self.columns[k][target], x], rank) for k, x in record.items()}
        # Among equals the first in the grid wins, whatever order the chunks came in.
        order = np.lexsort([*np.moveaxis(both["position"], -1, 0)[::-1], both["value"]])
        order = order[..., : self._shape[-1]]
        for name, x in both.items():
            index = order.reshape(order.shape + (1,) * (x.ndim - order.ndim))
            self.columns[name][target] = np.take_along_axis(x, index, rank)

    def counts(self) -> np.ndarray:
        return self._counts
