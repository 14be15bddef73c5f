"""What `sweep` returns, and its tables in pandas and xarray."""

import dataclasses
import math
import warnings
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from pbjax.storage import (
    Stored,
    restored,
)
from pbjax.sweeps._axes import CHARGED, Axis
from pbjax.sweeps._cells import params_in
from pbjax.sweeps._grid import Grid
from pbjax.sweeps._storage import SweepFile
from pbjax.sweeps._tables import Results, take
from pbjax.sweeps._winners import Certifier, Winners

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


@dataclasses.dataclass(frozen=True, eq=False)
class Best:
    """The best bounds of a sweep: one for each δ and each entry of `over`.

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
        if (winners := self._sweep._winners) is None:
            raise ValueError(
                'a certificate needs cells that return a Measurement, or "risk", "kl" and "n"'
            )
        return winners.certificates[()]

    @property
    def params(self) -> Any:
        """The posteriors that the winners measured, or returned as "params" or in a `Fit`.

        `certificate` is about them. With several slices, every leaf begins with `axes`.
        """
        winners = self._sweep._winners
        if (params := params_in(self.output) if winners is None else winners.params) is None:
            raise ValueError('the cells return neither "params" nor one Fit')
        return params

    def to_pandas(self) -> "pd.DataFrame":
        """One row for each δ and entry of `over`, with the columns of `Sweep.to_pandas`."""
        results = self._sweep._results
        slices = dict(zip(self.axes, np.indices(np.shape(self.value)), strict=True))
        columns = _variables(results, self.value, self.status, self.output)
        return _frame(results, slices | self.index, columns)


@dataclasses.dataclass(eq=False, repr=False)
class Sweep(Stored, format="pbjax sweep", version=3, noun="sweep", contents=SweepFile):
    """A bound on every cell of a grid, or with `keep` on the best cells.

    `save` stores all of it but the function. After `load`, a static entry that is neither a number
    nor a string is its name, and a container of your own, such as a flax module, is a dictionary.
    `load(path, like=example)` rebuilds such containers in `outputs` and in the winners' `params`.
    """

    _results: Results
    _certificates: Winners | Certifier | None  # of the best cells, or what makes them when asked

    @property
    def values(self) -> np.ndarray:
        """The bounds, with NaN for a cell that failed. `dims` names their dimensions."""
        return self._results.values

    @property
    def side(self) -> str:
        """Whether `values` are "upper" or "lower" bounds."""
        return self._results.side

    @property
    def outputs(self) -> Any:
        """What the cells returned, if more than a number. Every leaf begins with `dims`.

        A part whose shape differs along a static axis is an array of objects, one for each cell.
        """
        return self._results.outputs

    @property
    def counts(self) -> dict[str, int]:
        """How many cells of the whole grid ended with each status."""
        return self._results.counts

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
        """The names of the axes. With `keep`, one last "rank" stands for all that compete."""
        return self._results.dims

    @property
    def index(self) -> dict[str, np.ndarray]:
        """For each axis, the position along it of each of `values`. An empty rank has −1."""
        return self._results.index

    @property
    def choices(self) -> dict[str, int]:
        """The lengths of the charged axes."""
        return self._grid.lengths(*CHARGED)

    @property
    def status(self) -> Any:
        """Each cell's end, which is "ok" or "nan", or the worst `Fit.status` if it trains."""
        return self._results.status_at(...)

    def best(self) -> Best:
        """The best over posteriors, priors and choices: the least, or the largest lower bound.

        A failed cell never wins.
        """
        grid, rows = self._grid, self._results.best_rows
        lost = np.isnan(value := self.values[rows])
        if lost.any():
            message = f"every cell is NaN in {lost.sum()} of {lost.size} slices of the sweep"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        at, index, along = {}, {}, self.index
        for axis in (grid.axes[k] for k in grid.competing):
            index[axis.name] = np.where(lost, -1, along[axis.name][rows])[()]
            at[axis.name] = take(axis.values, index[axis.name], lost, kinds="biuf")
        return Best(
            value=value,
            at=at,
            index=index,
            axes=tuple(grid.axes[k].name for k in grid.slicing),
            status=self._results.status_at(rows),
            output=take(self.outputs, rows, lost),
            _sweep=self,
        )

    def to_pandas(self) -> "pd.DataFrame":
        """One row for each cell, with columns for the axes, "value" and each number returned.

        An axis of vectors or pytrees is labelled by position, and a function by its name.
        """
        return _frame(self._results, self.index, self._variables())

    def to_xarray(self) -> "xr.Dataset":
        """A dataset with "value" and each array that has one shape in all cells.

        It needs the extra `xarray`.
        """
        try:
            import xarray as xr
        except ImportError as error:
            message = "to_xarray needs xarray: install it, or pbjax's xarray extra"
            raise ImportError(message) from error

        dims, index, grid = self.dims, self.index, self._grid
        coordinates: dict[str, Any] = {
            axis.name: (axis.name, axis.labels, {"kind": axis.kind})
            if axis.name in dims
            else (dims, _labels(axis, index[axis.name]), {"kind": axis.kind})
            for axis in grid.axes
        }
        coordinates.setdefault("delta", self.delta)
        variables = {
            name: ([*dims, *(f"{name}_{k}" for k in range(x.ndim - len(dims)))], x)
            for name, x in self._variables().items()
        }
        notes: dict[str, Any] = {"delta_mc": grid.delta_mc} if grid.delta_mc else {}
        notes |= {} if self.side == "upper" else {"side": self.side}
        return xr.Dataset(variables, coordinates, notes)

    @property
    def _grid(self) -> Grid:
        return self._results.grid

    @property
    def _winners(self) -> Winners | None:
        if isinstance(self._certificates, Certifier):
            self._certificates = self._certificates(self._results)
        return self._certificates

    def _variables(self) -> dict[str, np.ndarray]:
        status = None if self._results.statuses is None else self.status
        return _variables(self._results, self.values, status, self.outputs)

    def __repr__(self) -> str:
        notes = [" × ".join(f"{axis.name}: {len(axis)}" for axis in self._grid.axes) or "one cell"]
        if self.side == "lower":
            notes.append("lower bounds")
        if self.choices:
            notes.append(f"δ divided among {math.prod(self.choices.values()):,}")
        if self._results.positions is not None:
            notes.append(f"the best {self.values.shape[-1]:,} kept")
        ends = [
            f"{n:,} {end.replace('nan', 'NaN')}" for end, n in self.counts.items() if end != "ok"
        ]
        return f"Sweep({'; '.join(filter(None, [*notes, ', '.join(ends)]))})"

    def _detach(self) -> SweepFile:
        try:
            winners = self._winners
        except (TypeError, ValueError) as error:
            winners, message = None, f"the sweep is saved without certificates: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return SweepFile.of(self._results, winners)

    @classmethod
    def _from_contents(cls, contents: SweepFile) -> Self:
        return cls(*contents.unpacked())

    def _attach(self, *, like: Any = None) -> Self:
        if like is None:
            return self
        winners = self._winners
        trees = {"params": winners and winners.params, "outputs": self.outputs}
        trees = restored(trees, like, stacked=True)
        results = dataclasses.replace(self._results, outputs=trees["outputs"])
        return type(self)(results, winners and winners._replace(params=trees["params"]))

    def _certificates_by_name(self) -> dict[str, Any]:
        found = np.ndenumerate(self._winners.certificates) if self._winners else ()
        return {f"winner {list(place)}": certificate for place, certificate in found}


def _variables(results: Results, values: Any, status: Any, outputs: Any) -> dict[str, np.ndarray]:
    """The values, the status of cells that train, and each array of the outputs under its path."""
    variables = {"value": np.asarray(values)}
    if results.statuses is not None:
        variables["status"] = np.asarray(status)
    axes = [axis.name for axis in results.grid.axes]
    if taken := set(variables) & set(axes):
        raise ValueError(f"rename the axis {min(taken)!r}: the results need that name")
    for path, leaf in jax.tree.leaves_with_path(outputs):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name != "value" and name.rpartition(".")[2] != "_code" and leaf.dtype != object:
            while name in (*variables, *axes, *results.dims, "delta"):
                name = f"output.{name}"
            variables[name] = leaf if leaf.dtype.kind in "biufc" else leaf.astype(np.float32)
    return variables


def _frame(
    results: Results, index: dict[str, Any], variables: dict[str, np.ndarray]
) -> "pd.DataFrame":
    """A row for each value, with the labels at `index` and the variables that are one number."""
    import pandas as pd

    labels = {a.name: _labels(a, np.ravel(index[a.name])) for a in results.grid.axes}
    numbers = {
        name: x.ravel() for name, x in variables.items() if x.ndim == variables["value"].ndim
    }
    return pd.DataFrame(labels | numbers)


def _labels(axis: Axis, index: np.ndarray) -> np.ndarray:
    """The labels at these positions, and NaN for −1."""
    labels = axis.labels[index]
    return np.where(index < 0, np.nan, labels) if (index < 0).any() else labels
