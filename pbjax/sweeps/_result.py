"""What `sweep` returns: its cells, its best cells, their tables, and its file."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import numpy as np

from pbjax.certificates import Certificate
from pbjax.posteriors._protocol import require_buildable
from pbjax.storage import Json, Stored, require_match, restored
from pbjax.sweeps._cells import params_in
from pbjax.sweeps._grid import CHARGED, COMPETING, Axis, Grid, objects
from pbjax.sweeps._tables import FAILED, STATUSES, concatenate

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

# Gives the certificate and the parameters of the cell at a position.
Certifier = Callable[[list[int]], tuple[Certificate, Any]]


class _Winners(NamedTuple):
    """The best cell's certificate (or None) and posterior, for each δ and entry of `over`."""

    certificates: tuple[Certificate | None, ...]
    params: Any


class _File(NamedTuple):
    """A sweep's saved form. An axis of functions or other code keeps only its entries' names."""

    axes: tuple[Axis, ...]
    delta: Json
    delta_mc: float | None
    key: Any
    values: Any
    outputs: Any
    status: Any
    positions: Any
    counts: dict[str, int]
    winners: _Winners | None
    side: str = "upper"


@dataclasses.dataclass(frozen=True, eq=False)
class Best:
    """The best bounds of a sweep: one for each δ and each entry of `over`.

    Attributes:
        value: The bounds. Each holds with its own δ. NaN marks a slice whose cells all failed.
        at: For each posterior, prior and choice axis, the entry at which the bound lies.
        index: The positions of those entries, or −1 where `value` is NaN.
        axes: The names of the dimensions of `value`.
        status: The status of those cells.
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
        """The best cell's `Certificate`, with its risk and KL computed again in float64.

        With several δ or entries of `over` it is an array, with None where every cell failed.
        """
        if (winners := self._sweep._winners) is None:
            raise ValueError(
                'a certificate needs cells that return a Measurement, or "risk", "kl" and "n"'
            )
        return objects(winners.certificates).reshape(np.shape(self.value))[()]

    @property
    def params(self) -> Any:
        """The best cells' posteriors, from the `Measurement`, "params" or `Fit` that `fn` returned.

        `certificate` is about these. With several δ or entries of `over`, every leaf has those
        as leading dimensions, in the order of `axes`.
        """
        winners = self._sweep._winners
        if (params := params_in(self.output) if winners is None else winners.params) is None:
            raise ValueError('the cells return neither "params" nor one Fit')
        return params

    def to_pandas(self) -> "pd.DataFrame":
        """Return a DataFrame like `Sweep.to_pandas`, with a row for each δ and entry of `over`."""
        slices = dict(zip(self.axes, np.indices(np.shape(self.value)), strict=True))
        columns = self._sweep._variables(self.value, self.status, self.output)
        return self._sweep._frame(slices | self.index, columns)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep(Stored, format="pbjax sweep", version=3, noun="sweep", contents=_File):
    """The result of `sweep`: a bound for every cell of the grid, or with `keep` for the best.

    `save` stores all of it but the function. After `load`, a static entry that is neither a number
    nor a string is its name, and a container of your own, such as a flax module, is a dictionary.
    `load(path, like=example)` rebuilds such containers in `outputs` and in the winners' `params`.

    Attributes:
        values: The bounds, with NaN for a cell that failed. `dims` names their dimensions.
        side: Whether `values` are "upper" or "lower" bounds.
        outputs: What the cells returned, if more than a number. Every leaf begins with `dims`. A
            part whose shape differs along a static axis is an array of objects, one for each cell.
        counts: How many cells of the whole grid ended with each status.
    """

    values: np.ndarray
    side: str
    outputs: Any
    counts: dict[str, int]
    _grid: Grid
    _statuses: np.ndarray | None  # if cells train, the position of each one's in `STATUSES`
    _positions: np.ndarray | None  # with `keep`, each cell's place along the competing dimensions
    # The winners, or for each subgrid that holds one, by its static entries, what certifies it.
    _certified: _Winners | Mapping[tuple[int, ...], Certifier] | None = None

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
        """The names of the dimensions of `values`.

        With `keep`, the posterior, prior and choice axes are replaced by a last dimension, "rank".
        """
        return (*self.axes,) if self._positions is None else (*self._slicing, "rank")

    @property
    def index(self) -> dict[str, np.ndarray]:
        """For each axis by name, the index along it of every entry of `values`.

        With `keep`, the index is −1 where too few cells succeeded to fill a rank.
        """
        indices = np.indices(self.values.shape, sparse=True)
        along: dict[str, np.ndarray] = dict(zip(self.dims, indices, strict=True))
        if self._positions is not None:
            names = self._grid.lengths(*COMPETING)
            along |= zip(names, np.moveaxis(self._positions, -1, 0), strict=True)
        return {name: np.broadcast_to(along[name], self.values.shape) for name in self.axes}

    @property
    def choices(self) -> dict[str, int]:
        """The length of each axis of priors or choices, among whose entries δ is divided."""
        return self._grid.lengths(*CHARGED)

    @property
    def status(self) -> Any:
        """Each cell's status, which is "ok" or "nan", or the worst `Fit.status` if it trains."""
        return self._status_at(...)

    def best(self) -> Best:
        """Return the tightest bound over posteriors, priors and choices, for each δ and `over`.

        A failed cell never wins.
        """
        rows = self._best_rows
        lost = np.isnan(value := self.values[rows])
        if lost.any():
            message = f"every cell is NaN in {lost.sum()} of {lost.size} slices of the sweep"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        names, along = self._grid.lengths(*COMPETING), self.index
        index = {name: np.where(lost, -1, along[name][rows])[()] for name in names}
        at = {name: _take(self.axes[name], index[name], lost, kinds="biuf") for name in names}
        output = _take(self.outputs, rows, lost)
        return Best(value, at, index, self._slicing, self._status_at(rows), output, self)

    def to_pandas(self) -> "pd.DataFrame":
        """Return a DataFrame with a row per cell: its axis entries, "value" and scalar outputs.

        An axis of vectors or pytrees is labelled by position, and a function by its name.
        """
        return self._frame(self.index, self._all_variables())

    def to_xarray(self) -> "xr.Dataset":
        """Return an xarray Dataset of "value" and each output that has one shape in all cells.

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
            for name, x in self._all_variables().items()
        }
        notes: dict[str, Any] = {"delta_mc": grid.delta_mc} if grid.delta_mc else {}
        notes |= {} if self.side == "upper" else {"side": self.side}
        return xr.Dataset(variables, coordinates, notes)

    def __repr__(self) -> str:
        notes = [" × ".join(f"{axis.name}: {len(axis)}" for axis in self._grid.axes) or "one cell"]
        if self.side == "lower":
            notes.append("lower bounds")
        if self.choices:
            notes.append(f"δ divided among {math.prod(self.choices.values()):,}")
        if self._positions is not None:
            notes.append(f"the best {self.values.shape[-1]:,} kept")
        ends = [
            f"{n:,} {end.replace('nan', 'NaN')}" for end, n in self.counts.items() if end != "ok"
        ]
        return f"Sweep({'; '.join(filter(None, [*notes, ', '.join(ends)]))})"

    @property
    def _slicing(self) -> tuple[str, ...]:
        return (*self._grid.lengths("over", "delta"),)

    @property
    def _better(self) -> np.ufunc:
        """The function that picks the better of two values. NaN loses against any number."""
        return np.fmin if self.side == "upper" else np.fmax

    @functools.cached_property
    def _best_rows(self) -> tuple[np.ndarray, ...]:
        """The index into `values` of the best cell for each δ and `over`. Ties go to the first."""
        order = np.argsort([name not in self._slicing for name in self.dims], kind="stable")
        table = self.values.transpose(order)
        slices, rivals = table.shape[: len(self._slicing)], table.shape[len(self._slicing) :]
        table = table.reshape(*slices, math.prod(rivals))
        first = np.argmax(table == self._better.reduce(table, axis=-1, keepdims=True), axis=-1)
        places = [*np.indices(slices), *(np.unravel_index(first, rivals) if rivals else ())]
        return tuple(places[k] for k in np.argsort(order))

    @functools.cached_property
    def _best_positions(self) -> list[np.ndarray]:
        """For each axis, the best cell's position along it, for each δ and entry of `over`."""
        return [along[self._best_rows] for along in self.index.values()]

    @functools.cached_property
    def _winners(self) -> _Winners | None:
        """The best cells' certificates, which are made when they are first asked for."""
        if not isinstance(self._certified, Mapping):
            return self._certified
        lost, found = np.isnan(self.values[self._best_rows]), {}
        for place in (place for place in np.ndindex(lost.shape) if not lost[place]):
            position = [int(along[place]) for along in self._best_positions]
            found[place] = self._certified[tuple(position[k] for k in self._grid.static)](position)
            require_buildable(found[place][1])
        if not found:
            params = params_in(_take(self.outputs, self._best_rows, lost))
            return _Winners((None,) * lost.size, params)
        missing = None, next(iter(found.values()))[1]
        certificates, trees = zip(
            *(found.get(k, missing) for k in np.ndindex(lost.shape)), strict=True
        )
        rows = concatenate(jax.tree.map(lambda leaf: np.asarray(leaf)[None], trees), 1)
        return _Winners(certificates, _take(rows, np.arange(lost.size).reshape(lost.shape), lost))

    def _status_at(self, rows: Any) -> Any:
        codes = 0 if self._statuses is None else self._statuses[rows]
        names = np.array(STATUSES)[np.where(np.isnan(self.values[rows]), FAILED, codes)]
        return names if names.ndim else str(names)

    def _all_variables(self) -> dict[str, np.ndarray]:
        return self._variables(
            self.values, self._statuses is not None and self.status, self.outputs
        )

    def _variables(self, values: Any, status: Any, outputs: Any) -> dict[str, np.ndarray]:
        """Collect named columns: "value", "status" if cells train, and each output array."""
        variables = {"value": np.asarray(values)}
        if self._statuses is not None:
            variables["status"] = np.asarray(status)
        if taken := set(variables) & set(self.axes):
            raise ValueError(f"rename the axis {min(taken)!r}: the results need that name")
        for path, leaf in jax.tree.leaves_with_path(outputs):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            if name != "value" and name.rpartition(".")[2] != "_code" and leaf.dtype != object:
                while name in (*variables, *self.axes, *self.dims, "delta"):
                    name = f"output.{name}"
                variables[name] = leaf if leaf.dtype.kind in "biufc" else leaf.astype(np.float32)
        return variables

    def _frame(self, index: dict[str, Any], variables: dict[str, np.ndarray]) -> "pd.DataFrame":
        """Build a DataFrame of the axis labels at `index` and the variables that are scalars."""
        import pandas as pd

        labels = {axis.name: _labels(axis, np.ravel(index[axis.name])) for axis in self._grid.axes}
        scalars = {k: x.ravel() for k, x in variables.items() if x.ndim == variables["value"].ndim}
        return pd.DataFrame(labels | scalars)

    def _detach(self) -> _File:
        try:
            winners = self._winners
        except (TypeError, ValueError) as error:
            winners, message = None, f"the sweep is saved without certificates: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        grid, arrays = self._grid, (self.values, self.outputs, self._statuses, self._positions)
        axes = tuple(
            dataclasses.replace(a, values=None) if a.names and a.values.dtype == object else a
            for a in grid.axes
        )
        delta = np.asarray(grid.delta).tolist()
        return _File(axes, delta, grid.delta_mc, grid.key, *arrays, self.counts, winners, self.side)

    @classmethod
    def _from_contents(cls, file: _File) -> Self:
        axes = tuple(
            dataclasses.replace(a, values=objects(a.names)) if a.names and a.values is None else a
            for a in file.axes
        )
        delta = np.array(file.delta, float)
        grid = Grid(axes, delta if delta.ndim else float(delta), file.delta_mc, file.key)
        _check(file, grid)
        results = file.values, file.side, file.outputs, file.counts
        return cls(*results, grid, file.status, file.positions, file.winners)

    def _attach(self, *, like: Any = None) -> Self:
        if like is None:
            return self
        trees = {"params": (winners := self._winners) and winners.params, "outputs": self.outputs}
        trees = restored(trees, like, stacked=True)
        winners = winners and winners._replace(params=trees["params"])
        return dataclasses.replace(self, outputs=trees["outputs"], _certified=winners)

    def _certificates_by_name(self) -> dict[str, Any]:
        places = np.ndindex(*self._grid.lengths("over", "delta").values())
        found = zip(places, self._winners.certificates, strict=True) if self._winners else ()
        return {f"winner {list(place)}": certificate for place, certificate in found}


def _check(file: _File, grid: Grid) -> None:
    """Raise unless the parts of a loaded sweep fit together."""
    shape, positions, status = file.values.shape, file.positions, file.status
    rivals, slices = ([grid.shape[k] for k in part] for part in (grid.competing, grid.slicing))
    is_known = len(grid.lengths(*COMPETING, "over", "delta")) == len(grid.axes)
    if not is_known or file.side not in ("upper", "lower"):
        raise ValueError("an axis is repeated, or its kind or the side is unknown")
    are_named = (a.names is None or a.values.shape == (len(a.names),) for a in grid.axes)
    require_match(all(are_named), "names and entries")
    expected = grid.shape if positions is None else (*slices, shape[-1])
    leading = {x.shape[: len(shape)] for x in jax.tree.leaves(file.outputs)}
    if leading | {shape} != {expected}:
        raise ValueError("its arrays do not match its axes")
    if positions is not None:
        is_inside = ((positions >= -1) & (positions < rivals)).all()
        require_match(positions.shape == (*shape, len(rivals)) and is_inside, "positions and axes")
    if status is not None:
        is_named = np.isin(status, range(len(STATUSES))).all()
        require_match(status.shape == shape and is_named, "statuses and values")
    if file.winners is not None:
        require_match(len(file.winners.certificates) == math.prod(slices), "winners and axes")


def _take(tree: Any, index: Any, lost: np.ndarray, *, kinds: str = "f") -> Any:
    """Index every leaf of `tree` by `index`, which picks a cell for each δ and entry of `over`.

    Where `lost` is true, objects become None, and numbers of the NumPy `kinds` become NaN.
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


def _labels(axis: Axis, index: np.ndarray) -> np.ndarray:
    """Return the axis's labels at the positions `index`, with NaN where a position is −1."""
    labels = axis.labels[index]
    return np.where(index < 0, np.nan, labels) if (index < 0).any() else labels
