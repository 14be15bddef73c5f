"""`sweep`: check the arguments, evaluate the chunks that are needed, and assemble the result."""

import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Required, TypedDict, Unpack

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pbjax import bounds
from pbjax._jaxpr.compilation import recall_or_build
from pbjax._jaxpr.grids import CellProgram
from pbjax._numerics.checks import count
from pbjax._numerics.precision import first_local, named_devices, on_accelerator
from pbjax._progress import progress_bar
from pbjax.certificates import Bound, as_function
from pbjax.certificates._claim import Side
from pbjax.sweeps._cells import CellFunction
from pbjax.sweeps._checkpoint import StoredChunks, headers_in, identity_of, require_agreement
from pbjax.sweeps._chunks import MOST_CELLS, Chunking, ChunkLoop, limits_of
from pbjax.sweeps._grid import Box, make_grid
from pbjax.sweeps._result import Sweep
from pbjax.sweeps._tables import OUT_OF_RANGE, STATUSES, AllCells, BestCells, Record, join
from pbjax.sweeps._tracing import TracedCell, trace_cells

FEWEST_SCREENED = 2**22  # for fewer cells, a second compilation costs more than it saves
_FEWEST_UNDER_ONE_FLOOR = 8
_CHECKPOINTS = 16  # the fewest chunks, so that a checkpoint has something to save


class Axes(TypedDict, total=False):
    """The keyword arguments that give `sweep` its axes, collected so as to keep their order."""

    posteriors: Mapping[str, Any] | None
    priors: Mapping[str, Any] | None
    choices: Mapping[str, Any] | None
    over: Mapping[str, Any] | None
    delta: Required[ArrayLike]


def sweep(
    fn: Callable[..., Any],
    *,
    bound: str | Bound = bounds.seeger,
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
        run = _Run(devices if grid.axes else [first_local(devices)], keep, batch_size)
        tables = run.tables(cells, checkpoint, progress)

    pairs, side = [*zip(cells, tables, strict=True)], cells[0].side
    whole = join(grid, tables, [cell.recorded(table.columns)[0] for cell, table in pairs], keep)
    totals = zip(STATUSES, np.sum([table.counts for table in tables], axis=0).tolist(), strict=True)
    values = whole["value"] if side == "upper" else np.asarray(-whole["value"])
    counts = {status: total for status, total in totals if total}
    result = Sweep(values, side, whole["output"], counts, grid, whole["status"], whole["position"])
    # One loss outside its range shows the range to be false, also for the cells that kept it.
    for row in np.argwhere(whole["value"] == OUT_OF_RANGE)[:1]:
        at = [f"{a.name} = {a.labels[result.index[a.name][tuple(row)]]}" for a in grid.axes]
        raise ValueError(
            f"the loss leaves its range in the cell with {', '.join(at) or 'no axis'}, so no "
            "cell's bound holds: clip the loss, or widen loss_range. A plain risk must be mapped "
            "to [0, 1]"
        )
    is_measured = any(cell.terms and not cell.terms.is_plain for cell in cells)
    if "nan" in counts and (is_measured or whole["status"] is not None):
        message = f"{counts['nan']:,} of {math.prod(grid.shape):,} cells met NaN, and cannot win"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if not all(cell.terms for cell in cells):
        return result
    certifiers = {}
    for cell, table in pairs:
        fixed = cell.subgrid.fixed
        if np.all([result._best_positions[k] == fixed[k] for k in fixed], axis=0).any():
            # The cell is traced now, so that later changes to global variables have no effect.
            certify = functools.partial(cell.certify, cell.in_float64, table.columns)
            certifiers[*fixed.values(),] = certify
    return dataclasses.replace(result, _certified=certifiers)


@dataclasses.dataclass(frozen=True)
class _Run:
    """Evaluates the subgrids of a sweep, with the call's `devices`, `keep` and `batch_size`."""

    devices: Sequence[Any]
    keep: int | None
    batch_size: int | None

    @property
    def processes(self) -> list[int]:
        return sorted({device.process_index for device in self.devices})

    def tables(
        self, cells: Sequence[TracedCell], checkpoint: Any, progress: bool
    ) -> list[AllCells | BestCells]:
        """Evaluate each subgrid, reusing any chunks in `checkpoint`, and return their tables."""
        grid, processes = cells[0].subgrid.grid, self.processes
        if self.keep is None:
            _require_room(cells)
        if 1 < len(processes) < jax.process_count():
            raise ValueError("devices must come from one process or from all")
        is_shared, is_first = len(processes) > 1, jax.process_index() == processes[0]
        folder = None if checkpoint is None else Path(checkpoint)
        headers = headers_in(folder) if folder else {}
        plans = []  # Every subgrid is checked before the first is evaluated.
        for cell in cells:
            identity = identity_of(grid, self.keep, cell.program) if is_shared or folder else {}
            stored = StoredChunks(folder, headers, cell.subgrid, identity) if folder else None
            chunking = self._chunking(cell, stored)
            if is_shared:
                require_agreement(identity, (*chunking.chunk, folder is None))
            table = BestCells(cell.subgrid, self.keep) if self.keep else AllCells(cell.subgrid)
            plans.append((table, self._records(cell, chunking, stored, table)))
        with progress_bar(math.prod(grid.shape), shown=progress and is_first, unit=" cells") as bar:
            for table, records in plans:
                for box, record in records:
                    table.add(box, record)
                    bar.update(math.prod(map(len, box)))
        return [table for table, _ in plans]

    def _chunking(self, cell: TracedCell, stored: StoredChunks | None) -> Chunking:
        """Choose the chunk shape: the checkpoint's, else by `batch_size`, else by memory."""
        shape, limits = cell.subgrid.shape, limits_of(self.devices)
        chunking = Chunking(shape, (stored and stored.chunk) or shape, len(self.devices))
        if stored and stored.chunk is not None:
            if (size := math.prod(chunking.block)) > (self.batch_size or math.inf):
                raise ValueError(
                    f"the checkpoint's chunks put {size:,} cells on a device: allow that "
                    "batch_size, or name another folder"
                )
            return chunking
        if self.batch_size is not None:
            return chunking.fitting(self.batch_size)
        most = limits.trainings if cell.analysis.codes else limits.cells
        if stored:
            on_each_device = math.prod(cell.subgrid.grid.shape) / len(self.devices)
            most = min(most, math.ceil(on_each_device / _CHECKPOINTS))
        return chunking.fitting(most, cell.analysis, limits.bytes)

    def _records(
        self, cell: TracedCell, chunking: Chunking, stored: StoredChunks | None, table: Any
    ) -> Iterator[tuple[Box, Record]]:
        """Yield each chunk of a subgrid with its results. Add each to `table` before the next."""
        if self.keep and not (stored or self.batch_size) and (floors := _floors_for(cell)):
            yield from self._screened(cell, floors, table)
            return
        loop = ChunkLoop(cell, cell.analysis, chunking, self.devices, self.keep)
        if stored:
            yield from stored.resume(loop, self.processes)
        else:
            # With static axes, it is not yet known which subgrids will need float64.
            wins = cell.terms and not cell.subgrid.fixed
            yield from loop.overlap(loop.boxes(), lambda: wins and cell.in_float64)

    def _screened(
        self, cell: TracedCell, program: CellProgram, table: BestCells
    ) -> Iterator[tuple[Box, Record]]:
        """Evaluate and yield only the chunks that may hold a best cell. The result is unchanged.

        One cheap pass bounds each chunk's values from below. The chunks are then evaluated, the
        most promising first, until every remaining lower bound is above the cells that are kept.
        """
        shape, spanned, limits = cell.subgrid.shape, program.spanned, limits_of(self.devices)
        chunking = Chunking(shape, shape, len(self.devices))
        coarse = chunking.fitting(MOST_CELLS, program, limits.floor_bytes)
        loop = ChunkLoop(cell, program, coarse, self.devices)
        short = [1 if k in spanned else length for k, length in enumerate(shape)]
        floors = np.full(short, np.inf, cell.program.result[0].dtype)
        for box, record in loop.overlap(loop.boxes()):
            spans = [range(1) if k in spanned else span for k, span in enumerate(box)]
            own = floors[tuple(slice(span.start, span.stop) for span in spans)]
            found = record["value"].min(tuple(spanned), keepdims=True)
            np.minimum(own, found[tuple(map(slice, own.shape))], out=own)
        # The chunks are short along the dimensions in which the floors differ.
        thin = [k for k in cell.subgrid.grid.competing if k not in spanned]
        while math.prod(chunk := chunking.chunk) > limits.screened * len(self.devices):
            if all(chunk[k] == 1 for k in thin):
                break
            chunking = chunking.halved(max(thin, key=chunk.__getitem__))
        chunking = chunking.fitting(limits.cells, cell.analysis, limits.bytes)
        loop = ChunkLoop(cell, cell.analysis, chunking, self.devices, self.keep)
        for boxes in _promising(floors, chunking, table):
            yield from loop.overlap(boxes)
        table.counts[STATUSES.index("ok")] += math.prod(shape) - table.counts.sum()


def _floors_for(cell: TracedCell) -> CellProgram | None:
    """A program that bounds cells' values from below to skip losers, or None if not worth it."""
    shape, competing = cell.subgrid.shape, tuple(cell.subgrid.grid.competing)
    if cell.analysis.codes or math.prod(shape) < FEWEST_SCREENED:
        return None
    floors = recall_or_build((cell.analysis, competing), lambda: cell.analysis.floors(competing))
    under_one_floor = math.prod(shape[k] for k in floors.spanned)
    return floors if under_one_floor >= _FEWEST_UNDER_ONE_FLOOR else None


def _promising(floors: np.ndarray, chunking: Chunking, table: BestCells) -> Iterator[list[Box]]:
    """Yield lists of chunks, best first, skipping those that the lower bounds `floors` exclude."""
    slicing = table.slicing
    competing = [k for k in range(floors.ndim) if k not in slicing]
    for k in competing:
        floors = np.minimum.reduceat(floors, range(0, floors.shape[k], chunking.chunk[k]), k)
    # The bound as computed is monotone only to within its rounding.
    eps, largest = np.finfo(floors.dtype).eps, abs(floors[np.isfinite(floors)]).max(initial=0)
    floors = np.where(np.isnan(floors), -np.inf, floors * (1 - np.sign(floors) * eps**0.5))
    floors -= 16 * eps * largest

    def least_in_each_chunk(x: np.ndarray) -> np.ndarray:
        for k in slicing:
            x = np.minimum.reduceat(x, range(0, x.shape[k], chunking.chunk[k]), k)
        return np.broadcast_to(x, chunking.counts).ravel()

    def above(values: np.ndarray) -> np.ndarray:
        """Return each chunk's minimum of (cells' lower bound − `values`), with NaN as −∞."""
        with np.errstate(invalid="ignore"):
            return least_in_each_chunk(np.nan_to_num(floors - values, nan=-np.inf))

    lowest = floors.min(tuple(competing), keepdims=True, where=floors > -np.inf, initial=np.inf)
    waiting = np.argsort(above(lowest), kind="stable")
    size = 1
    while len(waiting):
        yield [chunking.box(np.unravel_index(k, chunking.counts)) for k in waiting[:size]]
        gaps = above(np.expand_dims(table.columns["value"][..., -1], competing))
        waiting = waiting[size:][gaps[waiting[size:]] <= 0]
        size *= 2


def _require_room(cells: Sequence[TracedCell]) -> None:
    """Raise if the results of all cells would not fit in this machine's memory."""
    needed = sum(math.prod(cell.subgrid.shape) * cell.analysis.recorded_bytes for cell in cells)
    if hasattr(os, "sysconf") and needed > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise MemoryError(
            f"the results of {math.prod(cells[0].subgrid.grid.shape):,} cells need "
            f"{needed / 1e9:,.0f} GB, more than this machine has: pass keep= to hold only the best"
        )
