"""Tracing a sweep's cells, checking that axes of posteriors need no δ, and certifying the best.

One event covers every posterior, but only for one loss, sample, prior and inequality. So a problem
is measured once more, on an abstract posterior. That program is never run: it must read nothing
that depends on a traced axis of `posteriors`, and be the same for every entry of a static one.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pbjax._jaxpr.compilation import Structure, digest
from pbjax._jaxpr.grids import CellProgram, replay, widen_on_host
from pbjax._jaxpr.programs import Program
from pbjax._numerics import trees
from pbjax._numerics.arrays import floats, is_key
from pbjax._numerics.checks import is_traced
from pbjax._numerics.precision import is_narrow, widening
from pbjax._rows import Rows
from pbjax.certificates._certify import loosest
from pbjax.sweeps._cells import CellFunction, Reading, counts_as_floats, is_array, stated_value
from pbjax.sweeps._grid import Entry, Grid, Subgrid
from pbjax.sweeps._tables import OUT_OF_RANGE, Record, row_of

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_REMEDY = "so picking is not free: move that axis from posteriors to choices, or to priors"
_APART = (
    "The best cell gave other statistics in float64, so its certificate is the looser of the two. "
    "Draw splits, features and priors outside fn, or sweep inside jax.enable_x64(True)."
)


class TracedCell:
    """The traced program that all cells with the same static entries (a subgrid) share.

    It returns a cell's bound, negated if it is a lower bound; the output of the user's `fn`, unless
    that is one number; and the traced statistics and parameters of any `Measurement`.

    Attributes:
        terms: What turns those statistics into a bound, or None if the cell cannot be certified.
    """

    def __init__(self, function: CellFunction, subgrid: Subgrid, free: "_FreeAxes") -> None:
        self._function, self.subgrid = function, subgrid
        entries, key = subgrid.inputs()
        whole = Program.of(functools.partial(self._cell, free), entries, key)
        if is_traced(whole.constants):
            raise TypeError("sweep returns NumPy arrays: call it outside jit, vmap and grad")
        dimensions = tuple(k for k, entry in enumerate(entries) for _ in jax.tree.leaves(entry))
        free.require(subgrid, self._event, whole, dimensions)
        self.program = whole.only(lambda both: both[0], prune=False)  # an unused run has a status
        self.analysis = CellProgram.of(self.program, dimensions, records_trained=bool(self.terms))

    def recorded(self, columns: Record) -> tuple[Any, Any]:
        """Rebuild the cells' outputs, and their statistics and params, from a table's columns."""
        leaves = [columns[str(k)] for k in self.analysis.output_columns]
        return jax.tree.unflatten(jax.tree.structure(self.program.result[1:]), leaves)

    @functools.cached_property
    def in_float64(self) -> tuple[Program, Any] | Exception | None:
        """The cell retraced in float64 for certification, as (program, `Terms`).

        The program returns the statistics, the parameters and any traced rows. If tracing fails
        this is the exception, and if the sweep's own results suffice it is None.
        """
        is_wide = jax.enable_x64.value and not any(is_narrow(v.aval) for v in self.analysis.columns)
        if is_wide and not self._has_traced_rows:
            return None
        found: list[Any] = []

        def wide(*inputs: Any) -> Any:
            *_, measurement, terms, figures = self._function.read(self.subgrid, *inputs)
            assert measurement is not None
            found.append(terms)
            return figures, measurement.params, measurement._traced_rows

        try:
            with widening():
                program = Program.of(wide, *widen_on_host(self.subgrid.inputs()))
        except Exception as error:  # The sweep's results must outlive a fault in this part of fn.
            return error
        kept = [x.copy() if isinstance(x, np.ndarray) else x for x in program.constants]
        return dataclasses.replace(program, constants=kept), found[0]

    def certify(self, wide: Any, columns: Record, position: Sequence[int]) -> tuple[Any, Any]:
        """Return the certificate and the parameters of the best cell, which is at `position`.

        It runs again as `wide`, from `in_float64`, with the parameters that `minimize` found.
        """
        grid, terms, row = self.subgrid.grid, self.terms, (*self.subgrid.own_position(position),)
        row = (*(row[k] for k in grid.slicing), 0) if "position" in columns else row
        if isinstance(wide, Exception):
            message = f"a certificate needs fn to run in float64, but there: {wide}"
            raise TypeError(message) from wide
        assert terms is not None
        swept, params = row_of(self.recorded(columns)[1], row)
        if wide is None:
            return terms.certify(swept, grid, position), params
        with widening():
            inputs = widen_on_host(self.subgrid.inputs(position))
        trained = [columns[str(k)][row] for k in self.analysis.trained_columns]
        again, wide_params, rows = replay(wide[0], inputs, trained)
        swept, again = terms.known | swept, wide[1].known | again
        checked = rows and Rows(rows[0], groups=None if rows[1] else "independent")
        if rows and checked.is_original is not None:
            raise ValueError(
                "some of the best cell's rows may be copies, which a problem cannot allow for once "
                "fn has computed them: make rows = pbjax.Rows(data) outside fn, and give the "
                "problem rows.with_data(features)"
            )
        if np.isnan(again["risk"]):
            raise ValueError(
                "the best cell's risk is NaN when it is measured again in float64: does its loss "
                "leave its range on some draws?"
            )
        certificate = wide[1].certify(again, grid, position)
        if apart := {name for name in again if not _agree(name, swept.get(name), again[name])}:
            # The trained parameters may have seen rows that now count as new. The sweep's own
            # figures are free of that.
            certificate = loosest([terms.certify(swept, grid, position), certificate])
        if apart - terms.sampled(again):  # One key gives other draws in float64.
            warnings.warn(_APART, RuntimeWarning, stacklevel=2)
            return certificate, widen_on_host(params)
        return certificate, wide_params

    def _cell(self, free: "_FreeAxes", entries: list[Entry], key: Any) -> tuple[Any, list[Any]]:
        """Trace one cell. Return its results, and the arrays that must not vary with posteriors."""
        reading = self._function.read(self.subgrid, entries, key)
        output, self.side, measurement, self.terms, figures = reading
        self._has_traced_rows = measurement and measurement._traced_rows is not None
        self._event, given = free.event(self.subgrid, reading)
        if any(map(is_key, jax.tree.leaves(output := counts_as_floats(output)))):
            raise TypeError("fn must not return a random key: return jax.random.key_data of it")
        value = stated_value(output, has_figures=bool(self.terms))
        if value is None and self.terms:
            value = self.terms.value(figures, self.subgrid.grid, entries)
        (value,) = floats(value)
        value = value if self.side == "upper" else -value
        if measurement:
            value = jnp.where(measurement._has_left_range, OUT_OF_RANGE, value)
        measured = measurement and counts_as_floats((figures, measurement.params))
        return (value, None if is_array(output) else output, measured), given


def trace_cells(function: CellFunction, grid: Grid) -> list[TracedCell]:
    """Trace one cell per subgrid, and check that all agree on the side and on how δ is divided."""
    cells, free = [], _FreeAxes(grid)
    for subgrid in grid.subgrids():
        try:
            cells.append(TracedCell(function, subgrid, free))
        except Exception as error:
            if subgrid.fixed:
                error.add_note(f"This was in the cells with {subgrid}.")
            traced = [a.name for a in grid.axes if a.static is None and a.kind != "delta"]
            if traced and (isinstance(error, _NEEDS_VALUES) or "trace" in str(error).lower()):
                error.add_note(
                    f"fn gets traced entries of {', '.join(map(repr, traced))}. If it needs an "
                    "axis as Python values, for a shape or a branch, give pbjax.static(values)."
                )
            raise
    rivals: dict[tuple[int | None, ...], TracedCell] = {}
    for cell in cells:
        if cell.side != cells[0].side:
            raise ValueError(f"{_both(cells[0].subgrid, cell.subgrid)} bound different sides")
        other = rivals.setdefault(tuple(map(cell.subgrid.fixed.get, grid.slicing)), cell)
        if len({x.terms and x.terms.charges.mc_fraction for x in (cell, other)}) > 1:
            raise ValueError(
                f"{_both(other.subgrid, cell.subgrid)} compete, but do not set the same part of δ "
                "aside for sampling: sample in both, with one mc_fraction, or in neither"
            )
    return cells


class _FreeAxes:
    """A check that axes of posteriors, which cost no δ, change no loss, data, prior or bound.

    Each subgrid is compared with the first that differs from it only along those axes.
    """

    def __init__(self, grid: Grid) -> None:
        axes = enumerate(grid.axes)
        self._free = {k: axis for k, axis in axes if axis.kind == "posteriors" and len(axis) > 1}
        self._has_static = any(axis.static is not None for axis in self._free.values())
        self._tracers: dict[tuple[int, ...], Callable[[Any], Program]] = {}
        self._events: dict[tuple[int, ...], tuple[Subgrid, Any]] = {}

    def event(self, subgrid: Subgrid, reading: Reading) -> tuple[Any, list[Any]]:
        """Return (settings, traced arrays) that define a cell's loss, data, prior and bound.

        One δ covers all posteriors only if these are the same for each.
        """
        if not self._free:
            return None, []
        *_, measurement, terms, figures = reading
        if terms and "log_ratio" in terms.claim.theorem.statistics:
            raise ValueError(f"{terms.claim.theorem.name} covers one draw in all, {_REMEDY}")
        given: Any
        values, given = terms.event(figures) if terms else (None, None)
        if measurement and measurement._of_posterior:
            own = _on_abstract(measurement.params)
            first = self._tracers.setdefault(self._group(subgrid), own)
            try:
                steps, constants, read = first(measurement._of_posterior).essence()
            except jax.errors.UnexpectedTracerError:
                raise TypeError("make the problem outside jit: sweep compiles fn itself") from None
            except Exception as error:
                if first is own:
                    raise
                raise ValueError(
                    f"the loss or the prior does not suit the other cells' posteriors, {_REMEDY}"
                ) from error
            # A prior that is broadcast is another one for hypotheses of another shape.
            shapes = [x.shape for x in own(_one_draw).result] if self._has_static else None
            values, given = (values, Structure(steps), read, shapes), (given, constants)
        leaves, structure = jax.tree.flatten(given)
        known = [None if is_traced(x) else self._identity(x) for x in leaves]
        return (values, structure, known), [x for x in leaves if is_traced(x)]

    def require(self, subgrid: Subgrid, event: Any, cell: Program, axes: Sequence[int]) -> None:
        """Raise if an axis of posteriors changes the loss, the rows, the prior or the bound.

        Args:
            event: The untraced settings that must not change, from the method `event`.
            cell: A program whose second result holds the traced arrays that must not change.
            axes: The grid axis of each argument leaf. Any further leaves are the sweep's key.
        """
        if not self._free:
            return
        steps, constants, read = cell.only(lambda both: both[1]).essence()
        dimensions = [axes[k] for k in read if k < len(axes)]
        if names := [axis.name for k, axis in self._free.items() if k in dimensions]:
            raise ValueError(
                f"the loss, the rows, the prior or the bound depend on {names[0]!r}, or on the "
                f"key, {_REMEDY}"
            )
        event = event, Structure(steps), [*map(self._identity, constants)], read
        other, first = self._events.setdefault(self._group(subgrid), (subgrid, event))
        if first != event:
            raise ValueError(
                f"{_both(other, subgrid)} differ in their loss, rows, prior, bound or choices, "
                f"{_REMEDY}. A bound that is defined inside fn is new in each"
            )

    def _group(self, subgrid: Subgrid) -> tuple[int, ...]:
        return tuple(position for k, position in subgrid.fixed.items() if k not in self._free)

    def _identity(self, x: Any) -> Any:
        """A digest of an array, or else `x`, to compare. None if no posterior axis is static."""
        if not self._has_static:
            return None
        return digest([x]) if isinstance(x, jax.Array | np.ndarray) else x


def _on_abstract(posterior: Any) -> Callable[[Any], Program]:
    """Return a function that, given `fn`, traces `fn(posterior)` into a `Program`.

    The posterior's floating-point and traced leaves become inputs, so their values play no part.
    """
    leaves, layout = trees.flatten(posterior)
    pairs = enumerate(zip(leaves, layout.are_floating(leaves), strict=True))
    blanks = {k: jax.eval_shape(jnp.asarray, x) for k, (x, real) in pairs if real or is_traced(x)}
    leaves = [blanks.get(k, x) for k, x in enumerate(leaves)]  # the result outlives these tracers
    return lambda fn: Program.of(
        lambda given: fn(layout.build([given.get(k, x) for k, x in enumerate(leaves)])), blanks
    )


def _one_draw(posterior: Any) -> list[Any]:
    """Sample a hypothesis and return its traced arrays, or [] if the posterior cannot sample."""
    drawn = posterior.sample(jax.random.key(0)) if hasattr(posterior, "sample") else None
    return [x for x in jax.tree.leaves(drawn) if is_traced(x)]


def _both(first: Subgrid, second: Subgrid) -> str:
    return f"the cells with {first} and with {second}"


def _agree(name: str, swept: Any, again: Any) -> bool:
    """Whether the sweep's and the recomputed value of a statistic agree up to float32 error."""
    if swept is None or name.removeprefix("originals_") in ("n", "draws"):
        return bool(np.float32(swept) == np.float32(again))
    return math.isclose(swept, again, rel_tol=1e-3, abs_tol=1e-2 if name == "kl" else 1e-7)
