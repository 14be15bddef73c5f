"""Gathering results on the host: chunks into a subgrid's table, and subgrids into the grid's.

A table holds every cell, or with `keep` the best cells of each slice along a last dimension. In
a table a lower bound is negated, so that the best value is the smallest.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax.optimize import _execution
from pbjax.sweeps._grid import Box, Grid, Subgrid, objects

# Arrays that share their leading dimensions: "value", a column under each number, and perhaps
# "status". With `keep` there is also each cell's "position" along the competing dimensions.
Record = dict[str, np.ndarray]

# From best to worst. A cell that trains nothing is "ok" or "nan". Files hold these positions.
STATUSES = ("ok", "converged", "step limit", "stalled", "saturated", "nan")
FAILED = STATUSES.index("nan")
# The value of a cell whose loss left its range. It beats any bound, so no table drops that cell.
OUT_OF_RANGE = -(2.0**120)
_STATUS_OF_CODE = np.array([STATUSES.index(name) for name in _execution.NAMES], np.int8)


def worst_status(values: Array, codes: Sequence[Array]) -> Array:
    """For each cell, the worst status of its runs of `minimize`, or "nan" if its value is NaN."""
    own = jnp.where(jnp.isnan(values), FAILED, 0).astype(jnp.int8)
    ends = (jnp.asarray(_STATUS_OF_CODE)[code].reshape(*values.shape, -1) for code in codes)
    return functools.reduce(jnp.maximum, (end.max(axis=-1) for end in ends), own)


class AllCells:
    """A table that holds every cell of a subgrid."""

    def __init__(self, subgrid: Subgrid) -> None:
        self._shape, self.columns = subgrid.shape, Record()

    def add(self, box: Box, record: Record) -> None:
        target, source = _placement(box)
        for name, x in record.items():
            if tuple(map(len, box)) == self._shape:
                self.columns[name] = np.asarray(x[source])
                continue
            if name not in self.columns:
                self.columns[name] = np.empty(self._shape + x.shape[len(box) :], x.dtype)
            self.columns[name][target] = x[source]

    @property
    def counts(self) -> np.ndarray:
        """How many cells have ended with each status."""
        if "status" in self.columns:
            return np.bincount(self.columns["status"].ravel(), minlength=len(STATUSES))
        counts = np.zeros(len(STATUSES), int)
        counts[FAILED] = np.count_nonzero(np.isnan(self.columns["value"]))
        counts[0] = math.prod(self._shape) - counts[FAILED]
        return counts


class BestCells:
    """A sorted table of a subgrid's `keep` best cells for each δ and entry of `over`."""

    def __init__(self, subgrid: Subgrid, keep: int) -> None:
        self.slicing, self.columns = subgrid.grid.slicing, Record()
        rivals = math.prod(subgrid.shape[k] for k in subgrid.grid.competing)
        self._shape = (*(subgrid.shape[k] for k in self.slicing), min(keep, rivals))
        self.counts = np.zeros(len(STATUSES), np.int64)

    def add(self, box: Box, record: Record) -> None:
        (target, source), last = _placement([box[k] for k in self.slicing]), len(self.slicing)
        record = {name: x[source] for name, x in record.items()}
        self.counts += record.pop("counts").reshape(-1, len(STATUSES)).sum(axis=0)
        for name, x in record.items():
            if name not in self.columns:
                blank = {"value": np.nan, "position": -1}.get(name, 0)
                self.columns[name] = np.full(self._shape + x.shape[last + 1 :], blank, x.dtype)
        both = {k: np.concatenate([self.columns[k][target], x], last) for k, x in record.items()}
        order = _ranking(both["value"], both["position"])[..., : self._shape[-1]]
        for name, x in both.items():
            index = order.reshape(order.shape + (1,) * (x.ndim - order.ndim))
            self.columns[name][target] = np.take_along_axis(x, index, last)


def join(
    grid: Grid, tables: Sequence[AllCells | BestCells], outputs: Sequence[Any], keep: int | None
) -> dict[str, Any]:
    """Join the tables of all subgrids into the grid's "value", "status", "position" and "output".

    `outputs` has the pytree of each table's columns.
    """
    shape = tables[0].columns["value"].shape
    trains = any("status" in table.columns for table in tables)
    blank = {
        "status": np.zeros(shape, np.int8) if trains else None,
        "position": None,
        "value": None,
    }
    parts = [
        {name: table.columns.get(name, x) for name, x in blank.items()} | {"output": output}
        for table, output in zip(tables, outputs, strict=True)
    ]
    if not grid.static:
        return parts[0]
    rows = math.prod(shape)
    flat = jax.tree.map(lambda x: x.reshape(rows, *x.shape[len(shape) :]), parts)
    whole, sources = concatenate(flat, rows), _sources(grid, shape, keep)
    if keep:
        order = _ranking(whole["value"][sources], whole["position"][sources])
        sources = np.take_along_axis(sources, order[..., :keep], -1)
    return jax.tree.map(lambda x: x[sources], whole)


def concatenate(trees: Sequence[Any], rows: int) -> Any:
    """Concatenate pytrees whose leaves have so many rows each.

    Where the trees differ in shape or in structure, the result has an array of objects, which holds
    that part of each row.
    """
    if all(isinstance(tree, np.ndarray) for tree in trees):
        if len({tree.shape for tree in trees}) == 1:
            return np.concatenate(trees)
    else:
        children, nodes = zip(*map(_top_level, trees), strict=True)
        if all(node == nodes[0] for node in nodes):
            joined = [concatenate(same, rows) for same in zip(*children, strict=True)]
            return jax.tree.unflatten(nodes[0], joined)
    return objects([row_of(tree, k) for tree in trees for k in range(rows)])


def row_of(tree: Any, row: Any) -> Any:
    """Index every leaf of `tree` by `row`."""
    return jax.tree.map(lambda leaf: leaf[row], tree)


def _top_level(tree: Any) -> tuple[list[Any], Any]:
    """Flatten a pytree by one level, and return the root's children and its `PyTreeDef`."""
    return jax.tree.flatten(tree, lambda x: x is not tree)


def _sources(grid: Grid, shape: tuple[int, ...], keep: int | None) -> np.ndarray:
    """Return indices that arrange the concatenated results of all subgrids in the grid's shape.

    A subgrid is the cells with the same static entries, and its results have `shape`. With `keep`,
    the last dimension lists all subgrids' candidates for one δ and entry of `over`.
    """
    lengths, dimensions = [grid.shape[k] for k in grid.static], [*range(len(grid.shape))]
    dimensions = grid.slicing if keep else dimensions
    numbers = np.arange(math.prod(lengths) * math.prod(shape)).reshape(*lengths, *shape)
    for j, k in enumerate(grid.static):
        if k in dimensions:  # there, each table has the length 1
            numbers = numbers.swapaxes(j, len(lengths) + dimensions.index(k))
    numbers = np.moveaxis(numbers, range(len(lengths)), range(-len(lengths), 0))
    return numbers.reshape([grid.shape[k] for k in dimensions] + ([-1] if keep else []))


def _ranking(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Argsort `values` along the last axis, with NaN last and ties broken by grid position."""
    return np.lexsort([*np.moveaxis(positions, -1, 0)[::-1], values])


def _placement(spans: Sequence[range]) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Return the slices of a table that a chunk fills, and those that drop the chunk's padding."""
    return tuple(slice(s.start, s.stop) for s in spans), tuple(slice(len(s)) for s in spans)
