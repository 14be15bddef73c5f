"""`sweep`: check the arguments, evaluate the grid, and assemble the result."""

import functools
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Required, TypedDict, Unpack

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.checks import count
from pbjax._numerics.devices import first_local, named_devices, on_accelerator
from pbjax.certificates._calling import as_function
from pbjax.certificates._claim import Side
from pbjax.certificates._theorems import Bound
from pbjax.sweeps._cells import DEFAULT_BOUND, CellFunction, trace_cells
from pbjax.sweeps._grid import make_grid
from pbjax.sweeps._result import Sweep
from pbjax.sweeps._running import run
from pbjax.sweeps._tables import OUT_OF_RANGE, Results, join
from pbjax.sweeps._terms import MeasuredTerms
from pbjax.sweeps._winners import Certifier, SubgridCertifier, trace_in_float64


class Axes(TypedDict, total=False):
    """The axes of `sweep`. They are collected, so that the result can keep their order."""

    posteriors: Mapping[str, Any] | None
    priors: Mapping[str, Any] | None
    choices: Mapping[str, Any] | None
    over: Mapping[str, Any] | None
    delta: Required[ArrayLike]


def sweep(
    fn: Callable[..., Any],
    *,
    bound: str | Bound = DEFAULT_BOUND,
    side: Side | None = None,
    weights: Mapping[str, ArrayLike] | None = None,
    delta_mc: float | None = None,
    key: Array | None = None,
    keep: int | None = None,
    batch_size: int | None = None,
    devices: str | Sequence[Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **axes: Unpack[Axes],
) -> Sweep:
    """Evaluate a bound, or train a posterior, in every cell of a grid.

    `fn` takes one entry of each axis by name, and `delta`. The `delta` that it gets is already
    divided among all priors and choices, so the best cell is a valid bound. It may call `minimize`.
    It returns one number, or a pytree with that number as its "value". If it returns what
    `Problem.measure` gives, or "risk", "kl" and "n", the sweep computes the bound itself and can
    certify the winner.

    An axis is an array, a list of entries, or any other pytree whose arrays are stacked along their
    first dimension. `fn` gets these entries traced. It gets names, functions and the entries of
    `static(values)` as they are. The result's axes are in the order written in the call.

    The grid is evaluated in chunks that fit the devices, with one compilation for each combination
    of static entries. Within that, work that depends on one axis alone is done once for each entry.

    Args:
        fn: A JAX function.
        **axes: `delta`, and any of the other four as dictionaries from names to axes.

            - `posteriors`: what changes the posterior alone. Choosing among these is free, so one
              that is seen to change the loss, the rows, the prior or the bound is refused.
            - `priors`: what changes the prior. The list must be fixed without the bound's data.
            - `choices`: whatever else is charged like priors, such as Catoni's C or a kernel width.
            - `over`: for figures, such as a curve over n. `best` never chooses among these.
            - `delta`: one probability of failure, or several, which form an axis like `over`.
        bound: What is applied to "risk", "kl" and "n". A cell may return its options, such as "c",
            or under "bound" another function or name.
        side: "lower" if the values are lower bounds, so that the largest is the best. By default it
            is the side of `bound` or of the measurement.
        weights: For axes of priors or choices, each entry's share of δ in place of an equal one.
            They must be fixed without the bound's data, and total at most 1.
        delta_mc: For cells that sample their risk and return "draws", the probability that any
            correction fails. It is divided among all cells that compete, and adds to `delta`.
            Without it, a sampled measurement takes its `mc_fraction` out of `delta`.
        key: If given, `fn` also takes its cell's own `key`, which must not shape the prior.
        keep: Hold only this many of the best cells for each δ and each entry of `over`.
        batch_size: The most cells on one device at once. The default fits its memory.
        devices: "cpu", "gpu" or a list of JAX devices. The default is all, in every process.
        checkpoint: A folder for finished chunks. The same call resumes from it.
        progress: Whether a run of more than two seconds shows a bar on standard error.

    Example:
        >>> import jax.numpy as jnp
        >>> def cell(mu, eta, delta):
        ...     return {"risk": 0.5 * jnp.exp(-1.0 * mu), "kl": (mu - eta) ** 2 / 2, "n": 1000}
        >>> grid = sweep(cell, posteriors={"mu": range(9)}, priors={"eta": [0, 2]}, delta=0.05)
        >>> best = grid.best()
        >>> print(grid.values.shape, f"{best.certificate.bound:.4f}", best.at["mu"], best.at["eta"])
        (9, 2) 0.0199 6 2
    """
    if unknown := set(axes) - set(Axes.__annotations__):
        raise TypeError(f"sweep's axes are {', '.join(Axes.__annotations__)}, not {min(unknown)}")
    if "delta" not in axes:
        raise TypeError("sweep needs delta")
    function = CellFunction(fn, as_function(bound), side)
    grid = make_grid(axes, weights, delta_mc, key)
    keep = None if keep is None else count("keep", keep)
    batch_size = None if batch_size is None else count("batch_size", batch_size)
    if keep and any(axis.name == "rank" for axis in grid.axes):
        raise ValueError("rename the axis 'rank': with keep, the result needs that name")

    devices, default = named_devices(devices), jax.default_device.value
    if (first_local(devices).platform != "cpu") != on_accelerator():
        default = first_local(devices)  # a training is traced for the kind of device that it gets

    # A GPU would otherwise multiply float32 matrices to three digits.
    with jax.default_matmul_precision("highest"), jax.default_device(default):
        cells = trace_cells(function, grid)
        terms = [cell.terms for cell in cells if cell.terms]
        is_certifiable = len(terms) == len(cells)
        in_float64 = functools.cache(lambda k: trace_in_float64(function, cells[k]))
        tables = run(
            cells,
            keep=keep,
            batch_size=batch_size,
            devices=devices,
            checkpoint=checkpoint,
            progress=progress,
            # With static axes, it is not yet known which subgrids will need float64.
            meanwhile=lambda: in_float64(0) if is_certifiable and not grid.static else None,
        )

    outputs = [cell.recorded(table.columns)[0] for cell, table in zip(cells, tables, strict=True)]
    results, sources = join(grid, cells[0].side, tables, outputs, keep)
    _require_range_kept(results)
    is_measured = any(isinstance(x, MeasuredTerms) for x in terms)
    if "nan" in results.counts and (is_measured or results.statuses is not None):
        failed, size = results.counts["nan"], math.prod(grid.shape)
        message = f"{failed:,} of {size:,} cells met NaN, and cannot win"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if not is_certifiable:
        return Sweep(results, None)
    winning = [0] if sources is None else np.unique(sources[0]).tolist()
    certifiers = {
        k: SubgridCertifier(cells[k], terms[k], in_float64(k), tables[k].columns) for k in winning
    }
    return Sweep(results, Certifier(certifiers, sources))


def _require_range_kept(results: Results) -> None:
    """One loss outside its range shows the range to be false, also for the cells that kept it."""
    mark = OUT_OF_RANGE if results.side == "upper" else -OUT_OF_RANGE
    for row in np.argwhere(results.values == mark)[:1]:
        index, axes = results.index, results.grid.axes
        place = ", ".join(f"{a.name} = {a.labels[index[a.name][tuple(row)]]}" for a in axes)
        raise ValueError(
            f"the loss leaves its range in the cell with {place or 'no axis'}, so no cell's bound "
            "holds: clip the loss, or widen loss_range. A plain risk must be mapped to [0, 1]"
        )
