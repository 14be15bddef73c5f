"""`sweep`: check the arguments, run the job, and assemble the result."""

import functools
import inspect
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Required, TypedDict, Unpack

import jax
from jax import Array
from jax.typing import ArrayLike

from pbjax import bounds
from pbjax._numerics.checks import count
from pbjax._numerics.devices import named_devices
from pbjax.certificates._theorems import Bound, as_function, unwrap
from pbjax.sweeps import _cell, _status
from pbjax.sweeps._certifier import Certifier, in_float64
from pbjax.sweeps._grid import make_grid
from pbjax.sweeps._job import Job
from pbjax.sweeps._result import Sweep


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
    bound: str | Bound = bounds.seeger,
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
    divided among all priors and choices, so the smallest cell is a valid bound. It returns one
    number, or a pytree with that number as its "value", or one with "risk", "kl" and "n", from
    which the sweep computes the bound and can certify the winner. It may call `minimize`.

    The grid is evaluated in chunks that fit the devices, with one compilation. Work that depends on
    one axis alone is done once for each entry of that axis.

    An axis is an array, a list of entries, or any other pytree whose arrays are stacked along their
    first dimension. The result's axes are in the order written in the call.

    Args:
        fn: A JAX function.
        **axes: `delta`, and any of the other four as dictionaries from names to axes.

            - `posteriors`: what changes the posterior alone. Choosing among these is free.
            - `priors`: what changes the prior. The list must be fixed without the bound's data.
            - `choices`: whatever else is charged like priors, such as Catoni's C or a kernel width.
            - `over`: for figures, such as a curve over n. `best` never chooses among these.
            - `delta`: one probability of failure, or several, which form an axis like `over`.
        bound: What is applied to "risk", "kl" and "n". A cell may return its options, such as "c".
        weights: For axes of priors or choices, each entry's share of δ in place of an equal one.
            They must be fixed without the bound's data, and total at most 1.
        delta_mc: For cells that sample their risk and return "draws", the probability that any
            correction fails. It is divided among all cells that compete, and adds to `delta`.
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
    taken = inspect.signature(fn).parameters
    if "delta" not in taken and not any(p.kind == p.VAR_KEYWORD for p in taken.values()):
        raise TypeError("fn must take delta, its cell's share of δ, even if it does not use it")
    bound = as_function(bound)
    if unwrap(bound)[2].get("side") == "lower":
        raise ValueError("a sweep looks for the smallest bound: let fn return 1 − a lower bound")
    if bound in (bounds.test_set, bounds.coin_betting, bounds.finite_alphabet):
        raise ValueError(f"{bound.__name__} takes no summary statistics: call it inside fn")
    grid = make_grid(axes, weights, delta_mc, key)
    keep = None if keep is None else count("keep", keep)
    batch_size = None if batch_size is None else count("batch_size", batch_size)
    if keep and any(axis.name == "rank" for axis in grid.axes):
        raise ValueError("rename the axis 'rank': with keep, the result needs that name")

    # A GPU would otherwise multiply float32 matrices to three digits.
    with jax.default_matmul_precision("highest"):
        job = Job.of(_cell.trace(fn, grid, bound), grid, bound, keep)
        wide = functools.cache(
            lambda: in_float64(fn, grid, bound, job.cell) if job.certified else None
        )
        table = job.run(named_devices(devices), batch_size, checkpoint, progress, meanwhile=wide)

    columns, cell = table.columns, job.cell
    structure = jax.tree.structure(job.program.result[1])
    outputs = jax.tree.unflatten(structure, [columns[str(k)] for k in cell.leaves])
    trained = [columns[str(k)] for k in cell.trained]
    certifier = Certifier(wide(), grid, bound, outputs, trained) if job.certified else None
    counts = {name: int(n) for name, n in zip(_status.NAMES, table.counts(), strict=True) if n}
    if cell.codes and "nan" in counts:
        message = f"{counts['nan']:,} of {math.prod(grid.shape):,} cells met NaN, and cannot win"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    codes, positions = columns.get("status"), columns.get("position")
    return Sweep(columns["value"], outputs, counts, grid, codes, positions, certifier)
