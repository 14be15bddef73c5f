"""What `sweep` returns."""

import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from pbjax.certificates import Certificate
from pbjax.sweeps import _frames, _outputs, _status, _storage
from pbjax.sweeps._axes import CHARGED, stacked
from pbjax.sweeps._grid import Grid

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

Certifier = Callable[[tuple[int, ...], Sequence[int]], tuple[Certificate, Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class Best:
    """The smallest bounds of a sweep: one for each δ and each entry of `over`.

    Attributes:
        value: The bounds. Each holds with its own δ. NaN marks a slice whose cells all failed.
        at: For each posterior, prior and choice axis, the entry at which the bound lies.
        index: The positions of those entries, or −1 where `value` is NaN.
        axes: The names of the dimensions of `value`.
        status: How those cells ended.
        output: The pytree that they returned, if they returned more than a number.
    """

    value: Any
    at: dict[str, Any]
    index: dict[str, Any]
    axes: tuple[str, ...]
    status: Any
    output: Any = dataclasses.field(repr=False)
    _sweep: "Sweep" = dataclasses.field(repr=False)

    @property
    def certificate(self) -> Any:
        """The winner's `Certificate`, with its risk and KL computed again in float64.

        For several slices it is an array of them, with None where every cell failed.
        """
        if self._sweep._winners is None:
            raise ValueError('a certificate needs cells that return "risk", "kl" and "n"')
        return self._sweep._winners[0][()]

    @property
    def params(self) -> Any:
        """The "params" that the winners returned, or their `Fit`'s. `certificate` is about them."""
        if _outputs.params(self.output) is None:
            raise ValueError('the cells return neither "params" nor one Fit')
        winners = self._sweep._winners
        return _outputs.params(self.output) if winners is None else winners[1]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """A bound on every cell of a grid, or with `keep` on the best cells.

    Attributes:
        values: The bounds, with NaN for a cell that failed. `dims` names their dimensions.
        outputs: What the cells returned, if more than a number. Every leaf begins with `dims`.
        counts: How many cells of the whole grid ended with each status.
    """

    values: np.ndarray
    outputs: Any
    counts: dict[str, int]
    _grid: Grid
    _codes: np.ndarray | None  # each cell's status, if cells train
    _positions: np.ndarray | None  # with `keep`: each cell's place along the minimised axes
    _certifier: Certifier | None

    @property
    def delta(self) -> Any:
        """The probability of failure as it was given, before any division."""
        return self._grid.delta

    @property
    def axes(self) -> dict[str, Any]:
        """The entries of each axis by name, in the order written."""
        return {axis.name: axis.values for axis in self._grid.axes}

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the axes. With `keep`, one last "rank" stands for all that are minimised."""
        if self._positions is None:
            return tuple(self.axes)
        return (*(self._grid.axes[k].name for k in self._grid.kept), "rank")

    @property
    def index(self) -> dict[str, np.ndarray]:
        """For each axis, the position along it of each of `values`. An empty rank has −1."""
        indices = np.indices(self.values.shape, sparse=True)
        along: dict[str, np.ndarray] = dict(zip(self.dims, indices, strict=True))
        if self._positions is not None:
            names = [self._grid.axes[k].name for k in self._grid.free]
            along |= zip(names, np.moveaxis(self._positions, -1, 0), strict=True)
        return {name: np.broadcast_to(along[name], self.values.shape) for name in self.axes}

    @property
    def choices(self) -> dict[str, int]:
        """The lengths of the charged axes."""
        return self._grid.lengths(*CHARGED)

    @property
    def status(self) -> Any:
        """Each cell's end, which is "ok" or "nan", or the worst `Fit.status` if it trains."""
        return self._status_at(...)

    def best(self) -> Best:
        """The minimum over posteriors, priors and choices. A failed cell never wins."""
        rows, lost = self._rows, np.isnan(value := self.values[self._rows])
        if lost.any():
            message = f"every cell is NaN in {lost.sum()} of {lost.size} slices of the sweep"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        at, index, along = {}, {}, self.index
        for axis in (self._grid.axes[k] for k in self._grid.free):
            index[axis.name] = np.where(lost, -1, along[axis.name][rows])[()]
            at[axis.name] = _taken(axis.values, index[axis.name], lost, kinds="biuf")
        kept = tuple(self._grid.axes[k].name for k in self._grid.kept)
        output = _taken(self.outputs, rows, lost, kinds="f")
        return Best(value, at, index, kept, self._status_at(rows), output, self)

    def to_pandas(self) -> "pd.DataFrame":
        """One row for each cell, with columns for the axes, "value" and each number returned.

        An axis of vectors or pytrees is labelled by position.
        """
        return _frames.to_pandas(self)

    def to_xarray(self) -> "xr.Dataset":
        """A dataset with "value" and each array returned. It needs the extra `xarray`."""
        return _frames.to_xarray(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything to one file, atomically, with any certificates of the winners."""
        _storage.write(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote in any release so far. Nothing is unpickled."""
        return _storage.read(cls, path)

    @functools.cached_property
    def _rows(self) -> tuple[np.ndarray, ...]:
        """The index of `values` that gives the best cell of each slice."""
        kept, free = self._grid.kept, self._grid.free
        if self._positions is not None:
            kept, free = list(range(len(kept))), [len(kept)]
        table = self.values.transpose([*kept, *free])
        slices, rivals = table.shape[: len(kept)], table.shape[len(kept) :]
        table = table.reshape(*slices, math.prod(rivals))
        first = np.argmax(table == np.fmin.reduce(table, axis=-1, keepdims=True), axis=-1)
        places = [*np.indices(slices), *(np.unravel_index(first, rivals) if free else ())]
        return tuple(places[k] for k in np.argsort([*kept, *free]))

    @functools.cached_property
    def _winners(self) -> tuple[np.ndarray, Any] | None:
        """The certificate of each slice's best cell, and their parameters."""
        if self._certifier is None:
            return None
        lost, along = np.isnan(self.values[self._rows]), self.index
        certificates, found = np.full(lost.shape, None), {}
        for place in (place for place in np.ndindex(lost.shape) if not lost[place]):
            row = tuple(int(rows[place]) for rows in self._rows)
            position = [int(positions[row]) for positions in along.values()]
            certificates[place], found[place] = self._certifier(row, position)
        if not found:
            return certificates, _outputs.params(_taken(self.outputs, self._rows, lost, kinds="f"))
        trees = [found.get(place, next(iter(found.values()))) for place in np.ndindex(lost.shape)]
        order = np.arange(lost.size).reshape(lost.shape)
        return certificates, _taken(jax.tree.map(stacked, *trees), order, lost, kinds="f")

    def _status_at(self, rows: Any) -> Any:
        codes = 0 if self._codes is None else self._codes[rows]
        names = np.array(_status.NAMES)[
            np.where(np.isnan(self.values[rows]), _status.FAILED, codes)
        ]
        return names if names.ndim else str(names)

    def __repr__(self) -> str:
        notes = [" × ".join(f"{axis.name}: {len(axis)}" for axis in self._grid.axes) or "one cell"]
        if self.choices:
            notes.append(f"δ divided among {math.prod(self.choices.values()):,}")
        if self._positions is not None:
            notes.append(f"the best {self.values.shape[-1]:,} kept")
        ends = [
            f"{n:,} {end.replace('nan', 'NaN')}" for end, n in self.counts.items() if end != "ok"
        ]
        return f"Sweep({'; '.join(filter(None, [*notes, ', '.join(ends)]))})"


def _taken(tree: Any, index: Any, lost: np.ndarray, *, kinds: str) -> Any:
    """Every leaf at `index`. Those of these NumPy kinds are NaN in the slices that are lost."""

    def pick(leaf: Any) -> Any:
        picked = leaf[index]
        if not (lost.any() and isinstance(leaf, np.ndarray) and leaf.dtype.kind in kinds):
            return picked
        return np.where(lost.reshape(lost.shape + (1,) * (picked.ndim - lost.ndim)), np.nan, picked)

    return jax.tree.map(pick, tree)
