"""Tracing `fn` for a cell, and reading what it returns: a value, figures and parameters."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pbjax import bounds
from pbjax._jaxpr.grids import CellProgram
from pbjax._jaxpr.programs import Program
from pbjax._jaxpr.replay import CODE_TAG, PARAMS_TAG
from pbjax._numerics.arrays import floats, is_key
from pbjax._numerics.checks import is_traced, one_of
from pbjax.certificates._calling import as_function, theorem_of, unwrap
from pbjax.certificates._claim import Measurement, Side
from pbjax.certificates._theorems import Bound
from pbjax.optimize import Fit
from pbjax.posteriors._adapter import with_visible_arrays
from pbjax.sweeps._axes import COMPETING
from pbjax.sweeps._freedom import FreeAxes
from pbjax.sweeps._grid import Entry, Grid, Subgrid
from pbjax.sweeps._tables import OUT_OF_RANGE
from pbjax.sweeps._terms import (
    USUAL,
    Figures,
    MeasuredTerms,
    PlainTerms,
    Terms,
    require_summary_statistics,
    split_traced_options,
)

DEFAULT_BOUND = bounds.seeger
_SIDES = ("upper", "lower")
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_FORMS = (
    "fn must return one number, a Fit, a tuple that starts with either, a Measurement, or a pytree "
    'with "value" or with "risk", "kl" and "n"'
)


class Reading(NamedTuple):
    """What one call of `fn` returned.

    Attributes:
        output: All of it, with a dictionary in place of a `Measurement`.
        terms: What its figures guarantee, or None if it has none and so cannot be certified.
        params: The posterior that the figures are about, if it names one.
    """

    output: Any
    side: Side
    terms: Terms | None
    figures: Figures
    params: Any
    measurement: Measurement | None = None


@dataclasses.dataclass(frozen=True)
class CellFunction:
    """The user's `fn`, with the `bound` and `side` of the call."""

    fn: Callable[..., Any]
    bound: Bound
    side: Side | None

    def __post_init__(self) -> None:
        taken = inspect.signature(self.fn).parameters
        if "delta" not in taken and not any(p.kind == p.VAR_KEYWORD for p in taken.values()):
            raise TypeError("fn must take delta, its cell's share of δ, even if it does not use it")
        self._plain_terms(self.bound)

    def read(self, subgrid: Subgrid, entries: Sequence[Entry], key: Any) -> Reading:
        """Call `fn` for one cell, inside a trace."""
        # A measurement's problem must outlive the call, which it would not inside a `jit`.
        fn = inspect.unwrap(self.fn, stop=lambda fn: not isinstance(fn, jax.stages.Wrapped))
        output = fn(**subgrid.keywords(entries, key))
        if measurements := _instances(output, Measurement):
            return self._read_measurement(output, measurements, subgrid.grid)
        bound = self.bound
        if isinstance(output, Mapping) and _names_a_theorem(output.get("bound")):
            bound = as_function(output["bound"])
            bound, options = split_traced_options(bound)
            output = options | {name: x for name, x in output.items() if name != "bound"}
        terms = self._plain_terms(bound)
        figures = plain_figures(output, bound)
        if ("draws" in figures) != (subgrid.grid.delta_mc is not None):
            raise ValueError(
                'a sampled risk needs both delta_mc= and "draws" beside the "risk", "kl" and "n" '
                "of fn"
            )
        return Reading(output, terms.side, terms if figures else None, figures, params_in(output))

    def _plain_terms(self, bound: Bound) -> PlainTerms:
        require_summary_statistics(bound)
        side = unwrap(bound)[2].get("side")
        # A user's own function may mean something else by an option of that name.
        if side is None or (theorem_of(bound).is_custom and str(side) not in _SIDES):
            side = theorem_of(bound).sides[0] if self.side is None else self.side
        one_of("side", side, _SIDES)
        if side not in (theorem := theorem_of(bound)).sides:
            raise ValueError(f"{theorem.name} gives no {side} bound")
        if self.side not in (None, side):
            raise ValueError(f"side is {self.side!r}, but the bound has side={side!r} set")
        return PlainTerms(bound, side)

    def _read_measurement(self, output: Any, found: list[Measurement], grid: Grid) -> Reading:
        if len(found) > 1:
            raise ValueError(
                f"fn returns {len(found)} measurements, and a cell has one certificate: put what "
                "tells them apart on an axis"
            )
        if self.bound is not DEFAULT_BOUND:
            raise ValueError("fn returns a Measurement, which has its own bound: leave bound= out")
        (measurement,) = found
        if code := [x for x in jax.tree.leaves(measurement.params) if callable(x)]:
            raise TypeError(
                f"the posterior holds the function {code[0]!r:.60}, but a sweep takes only arrays: "
                "take the model apart with equinox.partition, and let the loss combine it again"
            )
        params = with_visible_arrays(measurement.params)
        terms, figures = MeasuredTerms.split(measurement, grid)
        if self.side not in (None, terms.side):
            raise ValueError(f"side is {self.side!r}, but fn measures for the {terms.side} side")
        figures = {name: _number(f"the measurement's {name}", x) for name, x in figures.items()}
        low, high = terms.claim.quantity.ends
        risks = {k: low + (high - low) * x for k, x in figures.items() if k.endswith("risk")}
        shown = figures | risks | {"n": terms.claim.n}
        shown |= {"params": params, **({"draws": terms.draws} if terms.draws else {})}
        output = jax.tree.map(
            lambda x: shown if x is measurement else x, output, is_leaf=lambda x: x is measurement
        )
        return Reading(output, terms.side, terms, figures, params, measurement)


@dataclasses.dataclass(frozen=True, eq=False)
class TracedCell:
    """The program that all cells of a subgrid share.

    It returns the value, negated if it is a lower bound; the output, unless that is just the value;
    and for a `Measurement` its figures and parameters.
    """

    subgrid: Subgrid
    program: Program
    analysis: CellProgram
    side: Side
    terms: Terms | None

    def recorded(self, columns: Mapping[str, Any]) -> tuple[Any, Any]:
        """The last two of those results, from the columns of a table."""
        leaves = [columns[str(k)] for k in self.analysis.output_columns]
        return jax.tree.unflatten(jax.tree.structure(self.program.result[1:]), leaves)


def trace_cells(function: CellFunction, grid: Grid) -> list[TracedCell]:
    """The traced cell of each subgrid. They must fit into one account of δ."""
    cells, free = [], FreeAxes(grid)
    for subgrid in grid.subgrids():
        try:
            cells.append(_trace(function, subgrid, free))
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

    def require_equal(kinds: Sequence[str], part: Callable[[TracedCell], Any], error: str) -> None:
        """Raise if two cells differ in `part`, although they differ only along such axes."""
        first: dict[tuple[int, ...], TracedCell] = {}
        for cell in cells:
            others = (p for k, p in cell.subgrid.fixed.items() if grid.axes[k].kind not in kinds)
            if part(other := first.setdefault(tuple(others), cell)) != part(cell):
                raise ValueError(f"the cells with {other.subgrid} and with {cell.subgrid} {error}")

    require_equal((*COMPETING, "over"), lambda cell: cell.side, "bound different sides")
    require_equal(
        COMPETING,
        lambda cell: cell.terms and cell.terms.mc_fraction,
        "compete, but do not set the same part of δ aside for sampling: sample in both, with one "
        "mc_fraction, or in neither",
    )
    return cells


def _trace(function: CellFunction, subgrid: Subgrid, free: FreeAxes) -> TracedCell:
    found: list[tuple[Side, Terms | None, Any]] = []

    def cell(entries: list[Entry], key: Any) -> tuple[tuple[Array, Any, Any], list[Any]]:
        output, side, terms, figures, params, measurement = function.read(subgrid, entries, key)
        event, given = free.event(subgrid, terms and terms.event(figures), measurement, params)
        found.append((side, terms, event))
        measured = (figures, params) if measurement else None
        output, measured, figures = _counts_as_floats((output, measured, figures))
        if any(map(is_key, jax.tree.leaves(output))):
            raise TypeError("fn must not return a random key: return jax.random.key_data of it")
        if (value := _stated_value(output)) is None and terms:
            value = _number("the bound", terms.value(figures, subgrid.grid, entries))
        (value,) = floats(_bare_value(output) if value is None else value)
        value = value if side == "upper" else -value
        if measurement:
            value = jnp.where(measurement._has_left_range, OUT_OF_RANGE, value)
        elif isinstance(terms, PlainTerms):
            value = jnp.where(terms.has_left_range(figures), OUT_OF_RANGE, value)
        return (value, None if is_array(output) else output, measured), given

    entries, key = subgrid.inputs()
    whole = Program.of(cell, entries, key)
    if is_traced(whole.constants):
        raise TypeError("sweep returns NumPy arrays: call it outside jit, vmap and grad")
    ((side, terms, event),) = found
    widths = [len(jax.tree.leaves(inputs)) for inputs in (*entries, key)]
    free.require(subgrid, event, whole, widths)
    program = whole.first()
    analysis = CellProgram.of(
        program, widths, code_tag=CODE_TAG, trained_tag=PARAMS_TAG if terms else None
    )
    return TracedCell(subgrid, program, analysis, side, terms)


def plain_figures(output: Any, bound: Bound) -> Figures:
    """The "risk", "kl" and "n" with all else that a cell gives `bound`, or nothing."""
    if any(_field(output, name) is None for name in USUAL):
        return {}
    own = [name for name in [*inspect.signature(bound).parameters][1:] if name != "delta"]
    found = {name: _field(output, name) for name in (*USUAL, "draws", *own)}
    return {name: _number(repr(name), x) for name, x in found.items() if x is not None}


def params_in(output: Any) -> Any:
    """A cell's "params", or those of the one `Fit` in it, or None."""
    found = _field(output, "params")
    return _field(_only_fit(output), "params") if found is None else found


def is_array(x: Any) -> bool:
    """Whether `x` is a leaf, and no container."""
    return x is not None and jax.tree_util.all_leaves([x])


def _stated_value(output: Any) -> Any:
    for name in ("value", "bound"):
        if (stated := _field(output, name)) is not None:
            return _number(repr(name), stated)
    return None


def _bare_value(output: Any) -> Any:
    """The value of a cell that names none and has no figures."""
    if 0 < len(lacking := [name for name in USUAL if _field(output, name) is None]) < len(USUAL):
        raise ValueError(f"{_FORMS}; it lacks {lacking[0]!r}")
    starts_with_number = type(output) in (tuple, list) and bool(output) and is_array(output[0])
    if (fit := _only_fit(output)) is not None and not starts_with_number:
        return _number("the Fit's value", fit.value)
    first = output[0] if starts_with_number else output
    if not is_array(first) or jnp.shape(first):
        raise ValueError(f"{_FORMS}; got {jax.tree.map(jnp.shape, output)}")
    return first


def _counts_as_floats(tree: Any) -> Any:
    """As a float, a count neither overflows nor becomes part of the compiled code."""
    return jax.tree.map(lambda x: float(x) if type(x) is int else x, tree)


def _field(output: Any, name: str) -> Any:
    """An entry of a dictionary or an attribute of a record, or None."""
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _names_a_theorem(x: Any) -> bool:
    return isinstance(x, str) or callable(x)


def _instances(output: Any, kind: type) -> list[Any]:
    nodes = jax.tree.leaves(output, lambda x: isinstance(x, kind))
    return [x for x in nodes if isinstance(x, kind)]


def _only_fit(output: Any) -> Fit | None:
    return fits[0] if len(fits := _instances(output, Fit)) == 1 else None


def _number(name: str, x: Any) -> Any:
    if not is_array(x) or jnp.shape(x):
        raise ValueError(f"{name} must be one number for a cell, got {jax.tree.map(jnp.shape, x)}")
    return x
