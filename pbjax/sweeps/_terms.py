"""What a cell's figures guarantee: the bound on them while it is traced, and their certificate.

A cell gives either plain "risk", "kl" and "n", or a `Measurement`. Its *figures* are the numbers
among these, by name, and differ from cell to cell. Its *terms* are the rest: a subgrid shares them.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._jaxpr.floors import tag_as_increasing
from pbjax._numerics.arrays import floats
from pbjax._numerics.checks import AT_LEAST_ONE, KL, RISK, is_traced, require
from pbjax._numerics.precision import is_narrow
from pbjax._rows.repeats import with_both_cases
from pbjax.certificates import Certificate, certify
from pbjax.certificates._calling import evaluate, statistic_names, theorem_of, unwrap
from pbjax.certificates._certify import WEIGHTS, loosest, outward, outward_corners
from pbjax.certificates._claim import Claim, Evidence, Measurement, Quantity, Side
from pbjax.certificates._ledger import BOUND, MONTE_CARLO, Ledger
from pbjax.certificates._theorems import Bound
from pbjax.divergences import kl_inverse, kl_inverse_lower
from pbjax.sweeps._grid import Entry, Grid

Figures = dict[str, Any]
USUAL = ("risk", "kl", "n")
_ORIGINALS = "originals_"  # begins the names of the figures that leave out rows which may be copies
# Tracing the default bound anew would take a fifth of the time of a small sweep.
_seeger = jax.jit(bounds.seeger)


@dataclasses.dataclass(frozen=True)
class PlainTerms:
    """For the figures "risk", "kl" and "n", with any "draws", statistics and options of `bound`."""

    bound: Bound
    side: Side
    mc_fraction = None  # A sampled risk needs the sweep's `delta_mc`.
    has_traced_rows = False

    def event(self, figures: Figures) -> tuple[Any, Figures]:
        """What two cells must share for one event to cover both: Python values, and numbers."""
        (_, kl, n), bound, _ = self._arguments(figures)
        gamma = {"kl": kl} if theorem_of(bound).kl_argument == "gamma" else {}
        return unwrap(bound)[1], {"n": n, **gamma, **_fixed_options(bound)}

    def has_left_range(self, figures: Figures) -> Any:
        """Whether the risk shows that the loss does not lie in [0, 1]."""
        (risk,) = floats(figures["risk"])
        return theorem_of(self.bound).bounded_risk & ~jnp.isnan(risk) & ~RISK.contains(risk)

    def sampled(self, figures: Figures) -> set[str]:
        """The figures that come from random draws."""
        return {"risk"} if "draws" in figures else set()

    def value(self, figures: Figures, grid: Grid, entries: Sequence[Entry]) -> Array:
        """The bound of a traced cell."""
        (risk, kl, n), bound, statistics = self._arguments(figures)
        quantity = Quantity(range=theorem_of(bound).range)
        claim = functools.partial(Claim, n=n, bound=bound, side=self.side, quantity=quantity)
        if is_narrow(risk, than=np.float32) or is_narrow(kl, than=np.float32):
            moved = outward(Evidence(risk, kl), claim())
            risk, kl = moved.risk, moved.kl
        if "draws" in figures:
            if not (theorem := theorem_of(bound)).bounded_risk:
                raise ValueError(f"{theorem.name} needs an exact risk, as its own has no limit")
            if statistics:
                raise ValueError(
                    f"only the risk may be sampled, and the bound also needs {[*statistics]}"
                )
            inverse = kl_inverse if self.side == "upper" else kl_inverse_lower
            risk = inverse(risk, -grid.log_sampling_share(entries) / figures["draws"])
        kl, share = _tagged_for_screening(bound, kl, grid.share(entries))
        if self.side == "upper" and bound is bounds.seeger:
            for name, x, domain in zip(USUAL, (risk, kl, n), (RISK, KL, AT_LEAST_ONE), strict=True):
                require(name, x, domain)
            return _seeger(risk, kl, n, share)
        if self.side == "upper":
            return evaluate(bound, risk, kl, n, share, statistics)
        if claim().is_reflected and (others := set(statistics) - {"variance"}):
            raise ValueError(
                f"{min(others)} depends on where the loss starts: bound 1 − loss from above"
            )
        return claim().value(Evidence(risk, kl, statistics), share)

    def certify(self, figures: Figures, grid: Grid, position: Sequence[int]) -> Certificate:
        """The certificate of the cell at this position."""
        (risk, kl, n), bound, statistics = self._arguments(figures)
        ledger = grid.ledger(position)
        return certify(
            risk,
            kl,
            n,
            ledger.shares[BOUND],
            bound=bound,
            side=self.side,
            statistics=statistics,
            choices=ledger.choices,
            weights=ledger.weights,
            draws=figures.get("draws"),
            delta_mc=ledger.shares.get(MONTE_CARLO),
            compared=ledger.compared,
        )

    def _arguments(self, figures: Figures) -> tuple[list[Any], Bound, Figures]:
        """The usual three, the bound with the cell's options set, and its further statistics."""
        names = set(statistic_names(self.bound)) - set(theorem_of(self.bound).fixed)
        statistics = {k: x for k, x in figures.items() if k in names}
        options = {k: x for k, x in figures.items() if k not in (*USUAL, "draws", *statistics)}
        return [figures[name] for name in USUAL], _with_options(self.bound, options), statistics


@dataclasses.dataclass(frozen=True)
class MeasuredTerms:
    """For the figures of a `Measurement`: "risk", "kl", its statistics, and traced options.

    Attributes:
        claim: The measurement's, without those options of its bound that are figures.
        statistics: The names of the figures that are statistics.
        countings: For all rows, and for the originals if some may be copies: n and the number of
            draws, by the prefix of their figures.
        choices: The lists that the measurement has charged itself.
        mc_fraction: The part of δ that goes to the sampling, unless the evidence is exact or the
            sweep has a `delta_mc`.
    """

    claim: Claim
    statistics: tuple[str, ...]
    countings: Mapping[str, tuple[Any, int | None]]
    choices: Mapping[str, int]
    mc_fraction: float | None
    has_traced_rows: bool

    @classmethod
    def split(cls, measurement: Measurement, grid: Grid) -> tuple[Self, Figures]:
        """The terms and the figures of a measurement."""
        claim, evidence = measurement._claim, measurement._evidence
        require_summary_statistics(claim.bound)
        if evidence.draws is None and grid.delta_mc is not None:
            raise ValueError("delta_mc is for sampled risks, and fn's measurement is exact")
        bound, traced = split_traced_options(claim.bound)
        # Under an axis's name, a list would be taken for that axis, and have its weights.
        choices = {
            f"{name} (within a cell)" if name in grid.lengths("priors", "choices") else name: length
            for name, length in (measurement._ledger.choices if measurement._ledger else {}).items()
        }
        splits_delta = evidence.draws is not None and grid.delta_mc is None
        parts = {"": (claim.n, evidence)}
        if measurement._originals and measurement._on_originals:
            parts[_ORIGINALS] = measurement._originals, measurement._on_originals
        terms = cls(
            claim=claim.but(bound=bound),
            statistics=tuple(evidence.statistics),
            countings={prefix: (n, part.draws) for prefix, (n, part) in parts.items()},
            choices=choices,
            mc_fraction=measurement._mc_fraction if splits_delta else None,
            has_traced_rows=measurement._traced_rows is not None,
        )
        figures = {
            prefix + name: x
            for prefix, (_, part) in parts.items()
            for name, x in {"risk": part.risk, **part.statistics}.items()
        }
        return terms, {**figures, "kl": evidence.kl, **traced}

    @property
    def draws(self) -> int | None:
        return self.countings[""][1]

    @property
    def side(self) -> Side:
        return self.claim.side

    def event(self, figures: Figures) -> tuple[Any, Figures]:
        """What two cells must share for one event to cover both: Python values, and numbers."""
        claim, _ = self._rebuilt(figures)[0]
        values = unwrap(claim.bound)[1], claim.n, claim.quantity, self.choices
        return values, _fixed_options(claim.bound)

    def sampled(self, figures: Figures) -> set[str]:
        """The figures that come from random draws."""
        return set() if self.draws is None else self._means

    def value(self, figures: Figures, grid: Grid, entries: Sequence[Entry]) -> Array:
        """The bound of a traced cell, in the units of its loss."""
        amend = functools.partial(self._amended, grid)
        delta_mc = None if self.draws is None else grid.sampling_share(entries, amend)
        share = grid.share(entries, amend)
        kl, share = _tagged_for_screening(self.claim.bound, figures["kl"], share)
        values = [c.value(x, share, delta_mc) for c, x in self._rebuilt(figures | {"kl": kl})]
        return functools.reduce(jnp.maximum if self.side == "upper" else jnp.minimum, values)

    def certify(self, figures: Figures, grid: Grid, position: Sequence[int]) -> Certificate:
        """The certificate of the cell at this position."""
        ledger, found = self._amended(grid, grid.ledger(position)), []
        for claim, evidence in self._rebuilt(figures):
            own = claim.but(assumptions=(*claim.assumptions, *[WEIGHTS] * bool(ledger.weights)))
            found.append(loosest(own.certify(x, ledger) for x in outward_corners(evidence, own)))
        return with_both_cases(found, found[0].n, found[1].n) if found[1:] else found[0]

    @property
    def _means(self) -> set[str]:
        return {prefix + name for prefix in self.countings for name in ("risk", *self.statistics)}

    def _amended(self, grid: Grid, ledger: Ledger) -> Ledger:
        """A ledger of the sweep, with what the measurement has charged and set aside."""
        ledger = ledger.charging(self.choices)
        if self.mc_fraction is None:
            return ledger
        return ledger.sampling(self.mc_fraction, compared=grid.lengths("posteriors"))

    def _rebuilt(self, figures: Figures) -> list[tuple[Claim, Evidence]]:
        options = {k: x for k, x in figures.items() if k not in ("kl", *self._means)}
        bound, found = _with_options(self.claim.bound, options), []
        for prefix, (n, draws) in self.countings.items():
            statistics = {name: figures[prefix + name] for name in self.statistics}
            evidence = Evidence(figures[prefix + "risk"], figures["kl"], statistics, draws)
            found.append((self.claim.but(bound=bound, n=n), evidence))
        return found


Terms = PlainTerms | MeasuredTerms


def require_summary_statistics(bound: Bound) -> None:
    """Raise unless the bound can be called with a risk, a KL, n and δ."""
    if (theorem := theorem_of(bound)).takes_counts_or_arrays:
        raise ValueError(f"{theorem.name} takes no summary statistics: call it inside fn")


def split_traced_options(bound: Bound) -> tuple[Bound, Figures]:
    """The bound with None for each traced option, so that it outlives the trace, and those."""
    traced = {name: x for name, x in unwrap(bound)[2].items() if is_traced(x)}
    return _with_options(bound, dict.fromkeys(traced)), traced


def _tagged_for_screening(bound: Bound, kl: Any, share: Array) -> tuple[Any, Array]:
    """Our general bounds loosen as the KL grows. Of a user's, nothing is known."""
    theorem = theorem_of(bound)
    if theorem.is_custom or not theorem.general or not is_traced(kl):
        return kl, share
    if unwrap(bound)[1] in (bounds.seeger, bounds.catoni):
        return _tagged(kl, share)
    return tag_as_increasing(kl), share  # a grid that depends on δ can tighten as δ shrinks


@jax.jit
def _tagged(kl: Any, share: Array) -> tuple[Any, Array]:
    return tag_as_increasing(kl), -tag_as_increasing(-share)


def _with_options(bound: Bound, options: Mapping[str, Any]) -> Bound:
    return functools.partial(bound, **options) if options else bound


def _fixed_options(bound: Bound) -> dict[str, Any]:
    """Those of its options that are set, and must not be picked with the data."""
    theorem, options = theorem_of(bound), unwrap(bound)[2]
    return {name: x for name, x in options.items() if theorem.is_custom or name in theorem.fixed}
