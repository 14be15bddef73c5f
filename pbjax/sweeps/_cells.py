"""Reading what `fn` returns for a cell, and the bound and the certificate that follow from it.

Plain "risk", "kl" and "n" become a `Measurement` here. A measurement is then split into *figures*,
which are its traced numbers and differ from cell to cell, and *terms*, which a subgrid shares.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._jaxpr.programs import INCREASING, tagged
from pbjax._numerics.checks import AT_LEAST_ONE, KL, RISK, is_traced, one_of, require
from pbjax._numerics.precision import is_narrow
from pbjax._rows.repeats import with_both_cases
from pbjax.certificates import EXACT, Bound, Certificate, Claim, Evidence, Measurement, Quantity
from pbjax.certificates import _certify as certifying
from pbjax.certificates._calling import as_function, statistic_names, theorem_of, unwrap
from pbjax.certificates._claim import Side
from pbjax.certificates._record import BOUND, MONTE_CARLO, REAL_LINE
from pbjax.optimize import Fit
from pbjax.posteriors._protocol import with_visible_arrays
from pbjax.sweeps._grid import Charges, Entry, Grid, Subgrid

Figures = dict[str, Any]

_USUAL = ("risk", "kl", "n")
_SIDES = ("upper", "lower")
_ORIGINALS = "originals_"  # begins the names of the figures that leave out rows which may be copies
_NOT_SHOWN = ("margin_", "factor_", _ORIGINALS + "n", _ORIGINALS + "draws")
_FORMS = (
    "fn must return one number, a Fit, a tuple that starts with either, a Measurement, or a pytree "
    'with "value" or with "risk", "kl" and "n"'
)
_seeger = jax.jit(bounds.seeger)  # tracing it anew would take a fifth of the time of a small sweep


@dataclasses.dataclass(frozen=True, eq=False)
class Terms:
    """The part of a sweep cell's bound that is fixed at trace time: all but the traced statistics.

    Attributes:
        claim: What is bounded and by which theorem, with placeholders for the numbers.
        known: The numbers that are not traced, by name. The traced ones are called figures.
        statistics: The names of the numbers that the bound takes as statistics.
        options: The names of the figures that are options of the bound.
        is_plain: Whether the cell gave its risk, KL and n itself, and no `Measurement`.
    """

    claim: Claim
    known: Figures
    statistics: tuple[str, ...]
    options: tuple[str, ...]
    charges: Charges
    is_plain: bool

    @classmethod
    def split(cls, measurement: Measurement, grid: Grid, *, is_plain: bool) -> tuple[Self, Figures]:
        """Split a `Measurement` into constant `Terms` and a dictionary of its traced numbers."""
        claim, evidence, ledger = measurement._claim, measurement._evidence, measurement._ledger
        _require_summary_statistics(claim.bound)
        if evidence.draws is None and grid.delta_mc is not None:
            raise ValueError("delta_mc is for sampled risks, and fn's measurement is exact")
        if ledger and (others := set(ledger.shares) - {BOUND, MONTE_CARLO}):
            raise ValueError(f"a sweep cannot divide the share {min(others)!r} of a problem's δ")
        options = _traced_options(claim.bound)
        numbers = {"kl": evidence.kl, **options}
        numbers |= {"margin_": claim.predictor.margin, "factor_": claim.predictor.factor}
        for prefix, n, part in [
            ("", claim.n, evidence),
            (_ORIGINALS, measurement._originals, measurement._on_originals),
        ]:
            if part is not None:
                own = {"risk": part.risk, "n": n, "draws": part.draws, **part.statistics}
                numbers |= {prefix + name: x for name, x in own.items()}
        numbers = {k: _number(f"the cell's {k}", x) for k, x in numbers.items() if x is not None}
        figures = {name: x for name, x in numbers.items() if is_traced(x)}
        known = {k: _snapshot(x) for k, x in numbers.items() if k not in figures}
        blank = claim.but(
            n=1,
            bound=_with_options(claim.bound, dict.fromkeys(options)),
            predictor=dataclasses.replace(claim.predictor, margin=None, factor=1.0, bound=None),
        )
        splits_delta = evidence.draws is not None and grid.delta_mc is None
        charges = Charges(ledger, measurement._mc_fraction if splits_delta else None)
        return cls(blank, known, (*evidence.statistics,), (*options,), charges, is_plain), figures

    def event(self, figures: Figures) -> tuple[Any, Figures]:
        """Return what two cells must share for one δ to cover both, as (settings, numbers).

        These include the theorem, the bounded quantity, n and the options fixed before the data.
        """
        (claim, evidence), *_ = self._rebuilt(figures)
        theorem, ledger = claim.theorem, self.charges.ledger
        fixed = {k: x for k, x in claim.options.items() if theorem.is_custom or k in theorem.fixed}
        fixed |= {"n": claim.n, "kl": evidence.kl if theorem.kl_argument == "gamma" else None}
        lists = ledger and (ledger.choices, ledger.weights, ledger.compared)
        return (unwrap(claim.bound)[1], claim.quantity, lists), fixed

    def sampled(self, numbers: Figures) -> set[str]:
        """Return the names of the statistics that are Monte Carlo estimates."""
        means = ("risk", *self.statistics) if "draws" in numbers else ()
        return {prefix + name for prefix in ("", _ORIGINALS) for name in means}

    def value(self, figures: Figures, grid: Grid, entries: Sequence[Entry]) -> Array:
        """Compute a sweep cell's bound, in the loss's units, from its traced risk, KL and so on."""
        numbers, values = counts_as_floats(self.known) | figures, []
        delta_mc = grid.share(entries, self.charges, MONTE_CARLO) if "draws" in numbers else None
        share = grid.share(entries, self.charges)
        for claim, evidence in self._rebuilt(numbers):
            if is_narrow(evidence.risk, than=np.float32) or is_narrow(evidence.kl, than=np.float32):
                evidence = certifying.outward(evidence, claim)
            kl, delta = _tagged_for_screening(claim, evidence.kl, share)
            if unwrap(claim.bound)[1:] == (bounds.seeger, {"side": "upper"}):
                for name, domain in zip(_USUAL, (RISK, KL, AT_LEAST_ONE), strict=True):
                    require(name, numbers[name], domain)
                if self.is_plain and delta_mc is None:  # the commonest sweep, traced at once
                    return _seeger(evidence.risk, kl, claim.n, delta)
                claim = claim.but(bound=_seeger)
            if self.is_plain and claim.side == "upper":  # uncapped, so vacuous cells still differ
                claim = claim.but(quantity=Quantity(range=REAL_LINE))
            values.append(claim.value(dataclasses.replace(evidence, kl=kl), delta, delta_mc))
        looser = jnp.maximum if self.claim.side == "upper" else jnp.minimum
        return _number("the bound", functools.reduce(looser, values))

    def certify(self, figures: Figures, grid: Grid, position: Sequence[int]) -> Certificate:
        """Build the certificate of the cell at `position` from its statistics, `figures`."""
        ledger, found = grid.ledger(position, self.charges), []
        weighted = [certifying.WEIGHTS] if ledger.weights else []
        for claim, evidence in self._rebuilt(figures):
            assumptions = (*dict.fromkeys([*claim.assumptions, *weighted]),)
            own = claim.but(n=certifying.least_count("n", claim.n), assumptions=assumptions)
            draws = certifying.least_count("draws", evidence.draws)
            corners = certifying.outward_corners(dataclasses.replace(evidence, draws=draws), own)
            found.append(certifying.loosest(own.certify(x, ledger) for x in corners))
        return with_both_cases(found, found[0].n, found[1].n) if found[1:] else found[0]

    def _rebuilt(self, figures: Figures) -> list[tuple[Claim, Evidence]]:
        """Pair the bound's statement (`Claim`) with its statistics, filled in from `figures`.

        The list has a pair for all rows and, if duplicates are suspected, one for the rest.
        """
        numbers, found = self.known | figures, []
        bound = _with_options(self.claim.bound, {name: numbers[name] for name in self.options})
        margin, factor = numbers.get("margin_"), numbers["factor_"]
        predictor = dataclasses.replace(self.claim.predictor, margin=margin, factor=factor)
        for prefix in ("", _ORIGINALS) if _ORIGINALS + "n" in numbers else ("",):
            risk, n, draws = (numbers.get(prefix + name) for name in ("risk", "n", "draws"))
            statistics = {name: numbers[prefix + name] for name in self.statistics}
            claim = self.claim.but(n=n, bound=bound, predictor=predictor)
            found.append((claim, Evidence(risk, numbers["kl"], statistics, draws)))
        return found


class Reading(NamedTuple):
    """The parsed result of calling the user's `fn` for one cell of a sweep.

    Attributes:
        output: What `fn` returned, with a dictionary in place of a `Measurement`.
        measurement: The one returned, or one built from "risk", "kl" and "n", or else None.
    """

    output: Any
    side: Side
    measurement: Measurement | None
    terms: Terms | None
    figures: Figures


@dataclasses.dataclass(frozen=True)
class CellFunction:
    """The function that `sweep` evaluates in each cell, with the sweep's `bound` and `side`."""

    fn: Callable[..., Any]
    bound: Bound
    side: Side | None

    def __post_init__(self) -> None:
        taken = inspect.signature(self.fn).parameters
        if "delta" not in taken and not any(p.kind == p.VAR_KEYWORD for p in taken.values()):
            raise TypeError("fn must take delta, its cell's share of δ, even if it does not use it")
        self._side_of(self.bound)

    def read(self, subgrid: Subgrid, entries: Sequence[Entry], key: Any) -> Reading:
        """Call `fn` for one cell, inside a trace."""
        # A measurement's problem must outlive the call, which it would not inside a `jit`.
        fn = inspect.unwrap(self.fn, stop=lambda fn: not isinstance(fn, jax.stages.Wrapped))
        output, bound = fn(**subgrid.keywords(entries, key)), self.bound
        if measurements := _instances(output, Measurement):
            return self._read_measurement(output, measurements, subgrid.grid)
        named = output.get("bound") if isinstance(output, Mapping) else None
        if isinstance(named, str) or callable(named):
            bound = as_function(named)
            output = _traced_options(bound) | {k: x for k, x in output.items() if k != "bound"}
        side = self._side_of(bound)
        has_figures = all(_field(output, name) is not None for name in _USUAL)
        is_sampled = has_figures and _field(output, "draws") is not None
        if is_sampled != (subgrid.grid.delta_mc is not None):
            raise ValueError(
                'a sampled risk needs both delta_mc= and "draws" beside the "risk", "kl" and "n" '
                "of fn"
            )
        if not has_figures:
            return Reading(output, side, None, None, {})
        measurement = _as_measurement(output, bound, side)
        terms, figures = Terms.split(measurement, subgrid.grid, is_plain=True)
        return Reading(output, side, measurement, terms, figures)

    def _side_of(self, bound: Bound) -> Side:
        """Return "upper" or "lower": as set on `bound`, else on the sweep, else by the theorem."""
        _require_summary_statistics(bound)
        theorem, side = theorem_of(bound), unwrap(bound)[2].get("side")
        # A user's own function may mean something else by an option of that name.
        if side is None or (theorem.is_custom and str(side) not in _SIDES):
            side = theorem.sides[0] if self.side is None else self.side
        one_of("side", side, _SIDES)
        if side not in theorem.sides:
            raise ValueError(f"{theorem.name} gives no {side} bound")
        if self.side not in (None, side):
            raise ValueError(f"side is {self.side!r}, but the bound has side={side!r} set")
        return side

    def _read_measurement(self, output: Any, every: list[Measurement], grid: Grid) -> Reading:
        found, side = every[0], every[0]._claim.side
        if len(every) > 1:
            raise ValueError(
                f"fn returns {len(every)} measurements, and a cell has one certificate: put "
                "what tells them apart on an axis"
            )
        if self.bound is not bounds.seeger:
            raise ValueError("fn returns a Measurement, which has its own bound: leave bound= out")
        if self.side not in (None, side):
            raise ValueError(f"side is {self.side!r}, but fn measures for the {side} side")
        if code := [x for x in jax.tree.leaves(found.params) if callable(x)]:
            raise TypeError(
                f"the posterior holds the function {code[0]!r:.60}, but a sweep takes only arrays: "
                "take the model apart with equinox.partition, and let the loss combine it again"
            )
        params, (low, high) = with_visible_arrays(found.params), found._claim.quantity.ends
        terms, figures = Terms.split(found, grid, is_plain=False)
        shown = {k: x for k, x in (terms.known | figures).items() if k not in _NOT_SHOWN}
        shown |= {k: low + (high - low) * x for k, x in shown.items() if k.endswith("risk")}
        shown["params"] = params
        output = jax.tree.map(
            lambda x: shown if x is found else x, output, is_leaf=_is(Measurement)
        )
        return Reading(output, side, dataclasses.replace(found, params=params), terms, figures)


def stated_value(output: Any, *, has_figures: bool) -> Any:
    """Extract the scalar that ranks a cell, or None if it must be computed from risk, KL and n."""
    for name in ("value", "bound"):
        if (stated := _field(output, name)) is not None:
            return _number(repr(name), stated)
    if has_figures:
        return None
    if len(lacking := [name for name in _USUAL if _field(output, name) is None]) < len(_USUAL):
        raise ValueError(f"{_FORMS}; it lacks {lacking[0]!r}")
    starts_with_number = type(output) in (tuple, list) and bool(output) and is_array(output[0])
    if len(fits := _instances(output, Fit)) == 1 and not starts_with_number:
        return _number("the Fit's value", fits[0].value)
    first = output[0] if starts_with_number else output
    if not is_array(first) or jnp.shape(first):
        raise ValueError(f"{_FORMS}; got {jax.tree.map(jnp.shape, output)}")
    return first


def params_in(output: Any) -> Any:
    """A cell's "params", or those of the one `Fit` in it, or None."""
    found, fits = _field(output, "params"), _instances(output, Fit)
    return fits[0].params if found is None and len(fits) == 1 else found


def is_array(x: Any) -> bool:
    """Whether `x` is a leaf, and no container."""
    return x is not None and jax.tree_util.all_leaves([x])


def counts_as_floats(tree: Any) -> Any:
    """Turn Python integers into floats, which neither overflow nor enter the compiled code."""
    return jax.tree.map(lambda x: float(x) if type(x) is int else x, tree)


def _as_measurement(output: Any, bound: Bound, side: Side) -> Measurement:
    """Build a `Measurement` from a cell's "risk", "kl", "n" and other arguments of `bound`."""
    names = [name for name in [*inspect.signature(bound).parameters][1:] if name != "delta"]
    given = {name: _field(output, name) for name in (*_USUAL, "draws", *names)}
    given = {name: _number(repr(name), x) for name, x in given.items() if x is not None}
    risk, kl, n, draws = (given.pop(name, None) for name in (*_USUAL, "draws"))
    theorem, needed = theorem_of(bound), statistic_names(bound)
    statistics = {k: given.pop(k) for k in needed if k in given and k not in theorem.fixed}
    bound = _with_options(bound, given)
    quantity = certifying.requested_quantity(bound, None, None, None)
    is_sampled = draws is not None
    claim = certifying.users_claim(bound, n, side=side, quantity=quantity, is_sampled=is_sampled)
    if is_sampled:
        require("draws", draws, AT_LEAST_ONE)
    if is_sampled and statistics:
        raise ValueError(f"only the risk may be sampled, and the bound also needs {[*statistics]}")
    if claim.is_reflected and (others := set(statistics) - {"variance"}):
        raise ValueError(
            f"{min(others)} depends on where the loss starts: bound 1 − loss from above"
        )
    return Measurement(
        Evidence(risk, kl, statistics, draws),
        params_in(output),
        claim.but(rounding=EXACT),
        _has_left_range=claim._is_outside(risk),
    )


def _require_summary_statistics(bound: Bound) -> None:
    if (theorem := theorem_of(bound)).takes_counts_or_arrays:
        raise ValueError(f"{theorem.name} takes no summary statistics: call it inside fn")


def _tagged_for_screening(claim: Claim, kl: Any, share: Array) -> tuple[Any, Array]:
    """Return (KL, δ), each tagged if the bound is known to be monotone in it, as no custom one is.

    The tags let a sweep bound many cells' values from below, and skip those that cannot win.
    """
    if claim.theorem.is_custom or not claim.theorem.general or not is_traced(kl):
        return kl, share
    if unwrap(claim.bound)[1] in (bounds.seeger, bounds.catoni):
        return _both_tagged(kl, share)
    return tagged(kl, INCREASING), share  # a grid that depends on δ can tighten as δ shrinks


@jax.jit
def _both_tagged(kl: Any, share: Array) -> tuple[Any, Array]:
    return tagged(kl, INCREASING), -tagged(-share, INCREASING)


def _traced_options(bound: Bound) -> Figures:
    return {name: x for name, x in unwrap(bound)[2].items() if is_traced(x)}


def _with_options(bound: Bound, options: Mapping[str, Any]) -> Bound:
    return functools.partial(bound, **options) if options else bound


def _field(output: Any, name: str) -> Any:
    """An entry of a dictionary or an attribute of a record, or None."""
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _is(kind: type) -> Callable[[Any], bool]:
    return lambda x: isinstance(x, kind)


def _instances(output: Any, kind: type) -> list[Any]:
    return [*filter(_is(kind), jax.tree.leaves(output, _is(kind)))]


def _snapshot(x: Any) -> Any:
    """Copy a scalar, so that a later change to the user's array does not affect it."""
    return x if np.isscalar(x) else np.asarray(x)[()]


def _number(name: str, x: Any) -> Any:
    if not is_array(x) or jnp.shape(x):
        raise ValueError(f"{name} must be one number for a cell, got {jax.tree.map(jnp.shape, x)}")
    return x
