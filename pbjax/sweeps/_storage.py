"""What a sweep's file holds."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from pbjax._numerics.checks import one_of
from pbjax.certificates import Certificate
from pbjax.storage import Json
from pbjax.sweeps._axes import COMPETING, Axis, objects
from pbjax.sweeps._grid import Grid
from pbjax.sweeps._tables import STATUSES, Results
from pbjax.sweeps._winners import Winners


class _StoredAxis(NamedTuple):
    """An axis. If its entries are code, such as functions, only their names are stored."""

    name: str
    kind: str
    values: Any
    weights: Any
    names: tuple[str, ...] | None = None

    @classmethod
    def of(cls, axis: Axis) -> Self:
        values = None if axis.names is not None and axis.values.dtype == object else axis.values
        return cls(axis.name, axis.kind, values, axis.weights, axis.names)

    def axis(self) -> Axis:
        values, names = self.values, self.names
        if names is not None:
            values = objects(names) if values is None else values
            if values.shape != (len(names),):
                raise ValueError("the names on an axis do not match its entries")
        return Axis(self.name, self.kind, values, self.weights, names)


class _StoredWinners(NamedTuple):
    certificates: tuple[Certificate | None, ...]
    params: Any


class SweepFile(NamedTuple):
    """A sweep's grid, results and winners, as they are stored."""

    axes: tuple[_StoredAxis, ...]
    delta: Json
    delta_mc: float | None
    key: Any
    values: Any
    outputs: Any
    status: Any
    positions: Any
    counts: dict[str, int]
    winners: _StoredWinners | None
    side: str = "upper"

    @classmethod
    def of(cls, results: Results, winners: Winners | None) -> Self:
        grid = results.grid
        return cls(
            axes=tuple(map(_StoredAxis.of, grid.axes)),
            delta=np.asarray(grid.delta).tolist(),
            delta_mc=grid.delta_mc,
            key=grid.key,
            values=results.values,
            outputs=results.outputs,
            status=results.statuses,
            positions=results.positions,
            counts=results.counts,
            winners=winners and _StoredWinners(tuple(winners.certificates.flat), winners.params),
            side=results.side,
        )

    def unpacked(self) -> tuple[Results, Winners | None]:
        """The results and the winners, checked against the axes."""
        delta = np.array(self.delta, float)
        grid = Grid(
            axes=tuple(stored.axis() for stored in self.axes),
            delta=delta if delta.ndim else float(delta),
            delta_mc=self.delta_mc,
            key=self.key,
        )
        results = Results(
            grid=grid,
            side=self.side,
            values=self.values,
            outputs=self.outputs,
            counts=self.counts,
            statuses=self.status,
            positions=self.positions,
        )
        _check(results)
        if self.winners is None:
            return results, None
        slices = [grid.shape[k] for k in grid.slicing]
        certificates = objects(self.winners.certificates).reshape(slices)
        return results, Winners(certificates, self.winners.params)


def _check(results: Results) -> None:
    grid, shape = results.grid, results.values.shape
    positions, statuses = results.positions, results.statuses
    one_of("side", results.side, ("upper", "lower"))
    if len({axis.name for axis in grid.axes}) < len(grid.axes) or any(
        axis.kind not in (*COMPETING, "over", "delta") for axis in grid.axes
    ):
        raise ValueError("an axis is repeated, or of an unknown kind")
    rivals, slices = ([grid.shape[k] for k in part] for part in (grid.competing, grid.slicing))
    expected = grid.shape if positions is None else (*slices, shape[-1])
    arrays = jax.tree.leaves((results.outputs, statuses))
    if shape != expected or any(x.shape[: len(shape)] != shape for x in arrays):
        raise ValueError("its arrays do not match its axes")
    if positions is not None and (
        positions.shape != (*shape, len(rivals)) or ((positions < -1) | (positions >= rivals)).any()
    ):
        raise ValueError("a cell lies outside its axes")
    if statuses is not None and (
        statuses.shape != shape or not np.isin(statuses, range(len(STATUSES))).all()
    ):
        raise ValueError("a status is unknown")
