"""Gathering results on the host: chunks into a subgrid's table, and subgrids into the grid's.

A table holds every cell, or with `keep` the best cells of each slice along a last dimension. Until
the tables become `Results`, a lower bound is negated, so that the best value is the smallest.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax.optimize import _result
from pbjax.sweeps._axes import objects
from pbjax.sweeps._grid import Box, Grid, Subgrid

# Arrays that share their leading dimensions: "value", a column under each number, and perhaps
# "status". With `keep` there is also each cell's "position" along the competing dimensions.
Record = dict[str, np.ndarray]

# From best to worst. A cell that trains nothing is "ok" or "nan". Files hold these positions.
STATUSES = ("ok", "converged", "step limit", "stalled", "saturated", "nan")
FAILED = STATUSES.index("nan")
# The value of a cell whose loss left its range. It beats any bound, so no table drops that cell.
OUT_OF_RANGE = -(2.0**120)
_STATUS_OF_CODE = np.array([STATUSES.index(name) for name in _result.NAMES], np.int8)


def worst_status(values: Array, codes: Sequence[Array]) -> Array:
    """For each cell, the worst end among its runs of `minimize`, or failure if its value is NaN."""
    own = jnp.where(jnp.isnan(values), FAILED, 0).astype(jnp.int8)
    ends = (jnp.asarray(_STATUS_OF_CODE)[code].reshape(*values.shape, -1) for code in codes)
    return functools.reduce(jnp.maximum, (end.max(axis=-1) for end in ends), own)


class AllCells:
    """A table shaped like a subgrid."""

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
    """A table with the best cells of each slice of a subgrid, in order."""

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


@dataclasses.dataclass(frozen=True, eq=False)
class Results:
    """All that a sweep found, but for certificates. The arrays begin with the dimensions `dims`.

    Attributes:
        side: "upper" if the best value is the smallest, and "lower" if it is the largest.
        counts: How many cells of the whole grid ended with each status.
        statuses: Each cell's position in `STATUSES`, if cells train.
        positions: With `keep`, each cell's place along the competing dimensions.
    """

    grid: Grid
    side: str
    values: np.ndarray
    outputs: Any
    counts: dict[str, int]
    statuses: np.ndarray | None
    positions: np.ndarray | None

    @property
    def dims(self) -> tuple[str, ...]:
        if self.positions is None:
            return tuple(axis.name for axis in self.grid.axes)
        return (*(self.grid.axes[k].name for k in self.grid.slicing), "rank")

    @property
    def index(self) -> dict[str, np.ndarray]:
        """For each axis, the position along it of each of `values`."""
        indices = np.indices(self.values.shape, sparse=True)
        along: dict[str, np.ndarray] = dict(zip(self.dims, indices, strict=True))
        if self.positions is not None:
            names = [self.grid.axes[k].name for k in self.grid.competing]
            along |= zip(names, np.moveaxis(self.positions, -1, 0), strict=True)
        return {a.name: np.broadcast_to(along[a.name], self.values.shape) for a in self.grid.axes}

    @functools.cached_property
    def best_rows(self) -> tuple[np.ndarray, ...]:
        """The index of `values` that gives the best cell of each slice, the first among equals."""
        slicing, competing = self.grid.slicing, self.grid.competing
        if self.positions is not None:
            slicing, competing = list(range(len(slicing))), [len(slicing)]
        table = self.values.transpose([*slicing, *competing])
        slices, rivals = table.shape[: len(slicing)], table.shape[len(slicing) :]
        table = table.reshape(*slices, math.prod(rivals))
        first = np.argmax(table == self.better.reduce(table, axis=-1, keepdims=True), axis=-1)
        places = [*np.indices(slices), *(np.unravel_index(first, rivals) if competing else ())]
        return tuple(places[k] for k in np.argsort([*slicing, *competing]))

    @property
    def better(self) -> np.ufunc:
        """The better of two values. NaN loses against any number."""
        return np.fmin if self.side == "upper" else np.fmax

    def status_at(self, rows: Any) -> Any:
        """How these cells ended, in words."""
        codes = 0 if self.statuses is None else self.statuses[rows]
        names = np.array(STATUSES)[np.where(np.isnan(self.values[rows]), FAILED, codes)]
        return names if names.ndim else str(names)


def join(
    grid: Grid,
    side: str,
    tables: Sequence[AllCells | BestCells],
    outputs: Sequence[Any],
    keep: int | None,
) -> tuple[Results, tuple[np.ndarray, ...] | None]:
    """The tables of all subgrids as one. `outputs` has the pytree of each table's columns.

    Returns:
        The results, and if there are static axes, where the best cell of each slice came from: the
        number of its table, and then its row there.
    """
    shape, sources = tables[0].columns["value"].shape, None
    trains = any("status" in table.columns for table in tables)
    parts = [
        {
            "value": table.columns["value"],
            "status": table.columns.get("status", np.zeros(shape, np.int8)) if trains else None,
            "position": table.columns.get("position"),
            "output": output,
        }
        for table, output in zip(tables, outputs, strict=True)
    ]
    whole = parts[0]
    if grid.static:
        rows = math.prod(shape)
        flat = jax.tree.map(lambda x: x.reshape(rows, *x.shape[len(shape) :]), parts)
        whole, sources = concatenate(flat, rows), _sources(grid, shape, keep)
        if keep:
            order = _ranking(whole["value"][sources], whole["position"][sources])
            sources = np.take_along_axis(sources, order[..., :keep], -1)
        whole = jax.tree.map(lambda x: x[sources], whole)
    totals = sum(table.counts for table in tables)
    results = Results(
        grid=grid,
        side=side,
        values=whole["value"] if side == "upper" else np.asarray(-whole["value"]),
        outputs=whole["output"],
        counts={name: int(n) for name, n in zip(STATUSES, np.array(totals), strict=True) if n},
        statuses=whole["status"],
        positions=whole["position"],
    )
    if sources is None:
        return results, None
    return results, np.unravel_index(sources[results.best_rows], (len(tables), *shape))


def concatenate(trees: Sequence[Any], rows: int) -> Any:
    """Pytrees whose leaves have so many rows each, one after another.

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
    """Every leaf at this index."""
    return jax.tree.map(lambda leaf: leaf[row], tree)


def take(tree: Any, index: Any, lost: np.ndarray, *, kinds: str = "f") -> Any:
    """Every leaf at `index`, which picks a row for each slice.

    In the slices that are `lost`, objects are None, and numbers of these NumPy kinds are NaN.
    """

    def pick(leaf: Any) -> Any:
        picked = leaf[index]
        if not (lost.any() and isinstance(leaf, np.ndarray)):
            return picked
        if leaf.dtype == object:
            return np.where(lost, np.array(None), picked) if lost.ndim else None
        mask = lost.reshape(lost.shape + (1,) * (picked.ndim - lost.ndim))
        return np.where(mask, np.nan, picked) if leaf.dtype.kind in kinds else picked

    return jax.tree.map(pick, tree)


def _top_level(tree: Any) -> tuple[list[Any], Any]:
    """The children of a pytree's root, and the root without them."""
    return jax.tree.flatten(tree, lambda x: x is not tree)


def _sources(grid: Grid, shape: tuple[int, ...], keep: int | None) -> np.ndarray:
    """The numbers of the rows of all tables, which have this shape, laid out as one table.

    With `keep`, the tables of subgrids that compete lie side by side along the last dimension.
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
    """The order along the last dimension: NaN last, and among equals the first in the grid."""
    return np.lexsort([*np.moveaxis(positions, -1, 0)[::-1], values])


def _placement(spans: Sequence[range]) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Where a chunk goes in a table, and the part of its record that is not padding."""
    return tuple(slice(s.start, s.stop) for s in spans), tuple(slice(len(s)) for s in spans)
