"""The certificates of the best cells, from figures that are computed again in float64."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pbjax._jaxpr.programs import Program
from pbjax._jaxpr.replay import PARAMS_TAG, replay, widen_on_host
from pbjax._numerics.precision import is_narrow, widening
from pbjax._rows import Rows
from pbjax.certificates import Certificate
from pbjax.certificates._certify import loosest
from pbjax.posteriors._adapter import require_buildable
from pbjax.sweeps._cells import CellFunction, TracedCell, params_in, plain_figures
from pbjax.sweeps._tables import Record, Results, concatenate, row_of, take
from pbjax.sweeps._terms import Figures, PlainTerms, Terms

_APART = (
    "The best cell gave other statistics in float64, so its certificate is the looser of the two. "
    "Draw splits, features and priors outside fn, or sweep inside jax.enable_x64(True)."
)
_COUNTS = ("n", "draws")


class Winners(NamedTuple):
    """For each slice, the best cell's certificate or None, and the posterior that it is about."""

    certificates: np.ndarray
    params: Any


class WideCell(NamedTuple):
    """A cell traced in float64. The program returns its figures, parameters and traced rows."""

    program: Program
    terms: Terms


def trace_in_float64(function: CellFunction, cell: TracedCell) -> WideCell | Exception | None:
    """The cell in float64, or why that failed, or None if the sweep has all that it would give.

    Call it during the sweep, so that a global which changes afterwards changes nothing.
    """
    is_wide = jax.enable_x64.value and not any(map(is_narrow, cell.analysis.column_types))
    if is_wide and not (cell.terms and cell.terms.has_traced_rows):
        return None
    found: list[Any] = []

    def wide(*inputs: Any) -> tuple[Figures, Any, Any]:
        reading = function.read(cell.subgrid, *inputs)
        found.append(reading.terms)
        rows = reading.measurement and reading.measurement._traced_rows
        return reading.figures, reading.params, rows

    try:
        with widening():
            program = Program.of(wide, *widen_on_host(cell.subgrid.inputs()))
        kept = [x.copy() if isinstance(x, np.ndarray) else x for x in program.constants]
        return WideCell(dataclasses.replace(program, constants=kept), *found)
    except Exception as error:  # The sweep's results must outlive a fault in this part of fn.
        return error


class SubgridCertifier:
    """Certifies cells of one subgrid. What `minimize` trained there is put in, not trained anew.

    Args:
        wide: What `trace_in_float64` gave.
        columns: The subgrid's table.
    """

    def __init__(
        self, cell: TracedCell, terms: Terms, wide: WideCell | Exception | None, columns: Record
    ) -> None:
        self._subgrid, self._terms, self._wide = cell.subgrid, terms, wide
        self._outputs, self._measured = cell.recorded(columns)
        self._trained = [columns[str(k)] for k in cell.analysis.trained_columns]

    def certify(self, row: tuple[int, ...], position: Sequence[int]) -> tuple[Certificate, Any]:
        """The certificate and parameters of the cell in this row of the table."""
        if isinstance(self._wide, Exception):
            message = f"a certificate needs fn to run in float64, but there: {self._wide}"
            raise TypeError(message) from self._wide
        grid, (swept, params) = self._subgrid.grid, self._recorded(row)
        if self._wide is None:
            return self._terms.certify(swept, grid, position), params
        with widening():
            inputs = widen_on_host(self._subgrid.inputs(position))
        trained = [column[row] for column in self._trained]
        again, wide_params, rows = replay(self._wide.program, inputs, PARAMS_TAG, trained)
        if rows is not None:
            _check_rows(*rows)
        if np.isnan(again["risk"]):
            raise ValueError(
                "the best cell's risk is NaN when it is measured again in float64: does its loss "
                "leave its range on some draws?"
            )
        certificate = self._wide.terms.certify(again, grid, position)
        apart = {name for name in again if not _agree(name, swept[name], again[name])}
        if apart:
            # The trained parameters may have seen rows that now count as new. The sweep's own
            # figures are free of that.
            certificate = loosest([self._terms.certify(swept, grid, position), certificate])
        if apart - self._terms.sampled(again):  # One key gives other draws in float64.
            warnings.warn(_APART, RuntimeWarning, stacklevel=2)
            return certificate, widen_on_host(params)
        return certificate, wide_params

    def _recorded(self, row: tuple[int, ...]) -> tuple[Figures, Any]:
        if isinstance(self._terms, PlainTerms):
            output = row_of(self._outputs, row)
            return plain_figures(output, self._terms.bound), params_in(output)
        return row_of(self._measured, row)


@dataclasses.dataclass(frozen=True, eq=False)
class Certifier:
    """Certifies the best cells of a sweep, when they are first asked for.

    Attributes:
        subgrids: The certifier of each subgrid that holds a best cell, by its number.
        sources: For each slice, the number of that subgrid and then the cell's row in its table.
            It is None if there are no static axes.
    """

    subgrids: Mapping[int, SubgridCertifier]
    sources: tuple[np.ndarray, ...] | None

    def __call__(self, results: Results) -> Winners:
        rows, index = results.best_rows, results.index
        lost = np.isnan(results.values[rows])
        numbers, *own_rows = self.sources or (np.zeros(lost.shape, int), *rows)
        certificates, found = np.full(lost.shape, None), {}
        for place in (place for place in np.ndindex(lost.shape) if not lost[place]):
            position = [int(along[row_of(rows, place)]) for along in index.values()]
            certifier, row = self.subgrids[int(numbers[place])], row_of(tuple(own_rows), place)
            certificates[place], found[place] = certifier.certify(row, position)
            require_buildable(found[place])
        if not found:
            return Winners(certificates, params_in(take(results.outputs, rows, lost)))
        trees = [found.get(place, next(iter(found.values()))) for place in np.ndindex(lost.shape)]
        stacked = concatenate(jax.tree.map(lambda leaf: np.asarray(leaf)[None], trees), 1)
        return Winners(certificates, take(stacked, np.arange(lost.size).reshape(lost.shape), lost))


def _check_rows(data: Any, may_be_copies: bool) -> None:
    """The checks that the cell's problem could not make while its rows were traced."""
    if Rows(data, groups=None if may_be_copies else "independent").is_original is not None:
        raise ValueError(
            "some of the best cell's rows may be copies, which a problem cannot allow for once fn "
            "has computed them: make rows = pbjax.Rows(data) outside fn, and give the problem "
            "rows.with_data(features)"
        )


def _agree(name: str, swept: Any, again: Any) -> bool:
    """Whether two values of a figure differ by no more than float32 explains."""
    if name in _COUNTS:
        return bool(np.float32(swept) == np.float32(again))
    return math.isclose(swept, again, rel_tol=1e-3, abs_tol=1e-2 if name == "kl" else 1e-7)
