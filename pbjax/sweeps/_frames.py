"""A sweep as a pandas frame or an xarray dataset."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from pbjax.sweeps._axes import Axis

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from pbjax.sweeps._result import Sweep


def to_pandas(sweep: "Sweep") -> "pd.DataFrame":
    import pandas as pd

    index = sweep.index
    labels = {axis.name: _labels(axis, index[axis.name]) for axis in sweep._grid.axes}
    numbers = {name: x for name, x in _variables(sweep).items() if x.ndim == sweep.values.ndim}
    return pd.DataFrame({name: x.ravel() for name, x in (labels | numbers).items()})


def to_xarray(sweep: "Sweep") -> "xr.Dataset":
    try:
        import xarray as xr
    except ImportError as error:
        raise ImportError("to_xarray needs xarray: install it, or pbjax's xarray extra") from error

    dims, index, grid = sweep.dims, sweep.index, sweep._grid
    coordinates: dict[str, Any] = {
        axis.name: (axis.name, axis.labels, {"kind": axis.kind})
        if axis.name in dims
        else (dims, _labels(axis, index[axis.name]), {"kind": axis.kind})
        for axis in grid.axes
    }
    coordinates.setdefault("delta", sweep.delta)
    variables = {
        name: ([*dims, *(f"{name}_{k}" for k in range(x.ndim - len(dims)))], x)
        for name, x in _variables(sweep).items()
    }
    return xr.Dataset(variables, coordinates, {"delta_mc": grid.delta_mc} if grid.delta_mc else {})


def _labels(axis: Axis, index: np.ndarray) -> np.ndarray:
    return (
        np.where(index < 0, np.nan, axis.labels[index]) if (index < 0).any() else axis.labels[index]
    )


def _variables(sweep: "Sweep") -> dict[str, np.ndarray]:
    """The values, the status of cells that train, and each leaf of the outputs under its path."""
    variables = {"value": sweep.values}
    if sweep._codes is not None:
        variables["status"] = np.asarray(sweep.status)
    if taken := set(variables) & set(sweep.axes):
        raise ValueError(f"rename the axis {min(taken)!r}: the results need that name")
    for path, leaf in jax.tree.leaves_with_path(sweep.outputs):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name != "value" and name.rpartition(".")[2] != "_code":
            while name in (*variables, *sweep.axes, *sweep.dims, "delta"):
                name = f"output.{name}"
            variables[name] = leaf if leaf.dtype.kind in "biufc" else leaf.astype(np.float32)
    return variables
