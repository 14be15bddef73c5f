"""What `sweep` returns."""

import dataclasses
import math
import warnings
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from pbjax.sweeps.axes import CHARGED, MINIMISED, Axis

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, eq=False)
class Best:
    """The smallest bounds of a sweep: one for each δ and each entry of `over`.

    Attributes:
        value: The bounds. Each holds with its own δ. NaN marks a slice with no other value.
        at: For each posterior, prior and choice axis, the entry at which the bound lies.
        index: The positions of those entries, or −1 where `value` is NaN.
        axes: The names of the dimensions of `value`.
    """

    value: Any
    at: dict[str, Any]
    index: dict[str, Any]
    axes: tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """A bound on every cell of a grid.

    Attributes:
        values: The bounds, with one dimension for each axis.
        delta: The probability of failure as it was given, before any division.
    """

    values: np.ndarray
    _axes: tuple[Axis, ...]
    delta: Any

    @property
    def axes(self) -> dict[str, Any]:
        """The entries of each axis by name, in the order of the dimensions of `values`."""
        return {axis.name: axis.values for axis in self._axes}

    @property
    def choices(self) -> dict[str, int]:
        """The lengths of the charged axes. Pass this to `certify` with the best cell's figures."""
        return {axis.name: len(axis) for axis in self._axes if axis.kind in CHARGED}

    def best(self) -> Best:
        """The minimum over posteriors, priors and choices. A NaN cell never wins."""
        free = [axis for axis in self._axes if axis.kind in MINIMISED]
        kept = [axis for axis in self._axes if axis.kind not in MINIMISED]
        table = self.values.transpose([self._axes.index(axis) for axis in (*kept, *free)])
        table = table.reshape(*map(len, kept), math.prod(map(len, free)))
        value = np.fmin.reduce(table, axis=-1)
        lost = np.isnan(value)
        if lost.any():
            message = f"every cell is NaN in {lost.sum()} of {lost.size} slices of the sweep"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        flat = np.argmax(table == value[..., None], axis=-1)
        positions = np.unravel_index(flat, tuple(map(len, free))) if free else ()
        at, index = {}, {}
        for axis, position in zip(free, positions, strict=True):
            at[axis.name] = _entries(axis, position, lost)
            index[axis.name] = np.where(lost, -1, position)[()]
        return Best(value, at, index, tuple(axis.name for axis in kept))

    def to_pandas(self) -> "pd.DataFrame":
        """One row for each cell: a column for each axis, and "value".

        An axis of vectors or pytrees is labelled by position.
        """
        import pandas as pd

        if "value" in self.axes:
            raise ValueError("rename the axis 'value': the bounds need that column")
        labels = np.meshgrid(*(axis.labels for axis in self._axes), indexing="ij")
        columns = {name: grid.ravel() for name, grid in zip(self.axes, labels, strict=True)}
        return pd.DataFrame(columns | {"value": self.values.ravel()})

    def __repr__(self) -> str:
        axes = " × ".join(f"{axis.name}: {len(axis)}" for axis in self._axes) or "one cell"
        failed = int(np.isnan(self.values).sum())
        notes = f"; δ divided by {math.prod(self.choices.values()):,}" if self.choices else ""
        return f"Sweep({axes}{notes}{f'; {failed:,} NaN' if failed else ''})"


def _entries(axis: Axis, position: np.ndarray, lost: np.ndarray) -> Any:
    def pick(leaf: np.ndarray) -> Any:
        if not (lost.any() and isinstance(leaf, np.ndarray)):
            return leaf[position]
        return np.where(lost.reshape(lost.shape + (1,) * (leaf.ndim - 1)), np.nan, leaf[position])

    return jax.tree.map(pick, axis.values)
