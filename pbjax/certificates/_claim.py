"""`Claim` and `Evidence`: what a certificate is to guarantee, and the statistics measured for it.

The claim gives the objective to train on, rounds the evidence outward, corrects it for sampling,
spends the ledger's δ, and words the result. `Problem` is built on it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._numerics.arrays import floats
from pbjax._numerics.checks import (
    FINITE,
    KL,
    NON_NEGATIVE,
    RISK,
    Domain,
    count,
    is_traced,
    one_of,
    rounded_range,
    scalar,
)
from pbjax._numerics.precision import float64
from pbjax._numerics.rounding import float_above, float_below, pad_signed
from pbjax._numerics.special import at_most, one_minus_exp
from pbjax._rows import Counted, Rows
from pbjax.certificates._calling import (
    SUMMARIES,
    BoundCall,
    as_function,
    evaluate,
    theorem_of,
    unwrap,
)
from pbjax.certificates._certificate import Certificate
from pbjax.certificates._corrections import CORRECTIONS, Sampled
from pbjax.certificates._record import (
    MC_FRACTION,
    MONTE_CARLO,
    REAL_LINE,
    UNIT_RANGE,
    Ledger,
    has_worst_loss,
    is_bounded,
    unit_ends,
)
from pbjax.certificates._theorems import Bound, Theorem
from pbjax.certificates._verification import is_vacuous
from pbjax.divergences import kl_inverse, kl_inverse_lower
from pbjax.predictors import Predictor

Side = Literal["upper", "lower"]


_NUMBER = Domain("a number", lambda x: x > -math.inf)
_STATIC = {"static": True}  # marks a field of a pytree that is no array
_KNEE = 0.9  # the bound beyond which an objective with a factor grows linearly


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Evidence:
    """A posterior's measured risk, KL and other statistics, for the loss in [0, 1], unrounded.

    Attributes:
        risk: The mean loss on the sample.
        kl: KL(posterior‖prior). An `int`, such as the 0 of a fixed predictor, is exact.
        statistics: What else the bound takes, by name.
        draws: If the risk and the statistics were sampled, the number of independent draws.
    """

    risk: Any
    kl: Any = 0
    statistics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    draws: int | None = dataclasses.field(metadata=_STATIC, default=None)


class Quantity(NamedTuple):
    """The name, units and range of the quantity that a certificate bounds."""

    name: str = "risk"
    units: str = "fraction"
    range: tuple[float, float] = (0.0, 1.0)
    is_error_rate: bool = False

    @property
    def ends(self) -> tuple[float, float]:
        """The values, in the quantity's own units, that rescaled losses of 0 and 1 stand for."""
        return unit_ends(self.range)

    @property
    def limits(self) -> tuple[float, float]:
        """The range of the rescaled loss, which is [0, 1] unless the original is unbounded."""
        return _with_infinite_ends(UNIT_RANGE, self.range)


def _with_infinite_ends(ends: tuple[float, float], of: tuple[float, float]) -> tuple[float, float]:
    return of[0] if math.isinf(of[0]) else ends[0], of[1] if math.isinf(of[1]) else ends[1]


def error_rate(qualifier: str = "") -> Quantity:
    """Return the `Quantity` for an error rate, with an optional qualifier such as "per group"."""
    return Quantity(f"error rate {qualifier}".strip(), is_error_rate=True)


ERROR_RATE = error_rate()


class Rounding(NamedTuple):
    """Upper limits on the float64 rounding error in a measured risk, KL and other statistics.

    Attributes:
        relative: As a share of each figure.
        absolute: In addition, for the risk and the statistics, where their terms can cancel.
        absolute_kl: In addition, for the KL, whose terms always can.
    """

    relative: float
    absolute: float
    absolute_kl: float

    def kl_above(self, kl: float) -> float:
        """Raise a computed KL by the most that rounding can have lowered it."""
        return kl * (1 + self.relative) + self.absolute_kl


EXACT = Rounding(0, 0, 0)  # for counts, and for figures that are on the safe side as they come
SUMS = Rounding(1e-12, 0, 1e-14)  # for means of terms that are right to the last few digits
PRODUCTS = Rounding(1e-9, 1e-12, 1e-12)  # for what comes through matrix products or quadrature


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Claim:
    """The specification of a certificate: its predictor, quantity, inequality and assumptions.

    Attributes:
        n: The number of independent examples that the prior never saw.
        bound: The inequality, with any options set by `functools.partial`.
        predictor: What the guarantee is about, with any factor that the bound is multiplied by.
        quantity: What is bounded.
        assumptions: What must be true, in plain words.
        side: The side that is bounded, unless `bound` has that option set. A theorem with no lower
            side of its own is applied to 1 − loss, and the evidence's statistics are then of that.
        rounding: How far the evidence may be off.
    """

    n: int
    bound: Bound = bounds.seeger
    predictor: Predictor = Predictor()  # noqa: RUF009
    quantity: Quantity = Quantity()  # noqa: RUF009
    assumptions: Sequence[str] = ()
    side: Side = "upper"
    rounding: Rounding = SUMS

    def __post_init__(self) -> None:
        theorem = self.theorem
        if theorem.lower:
            side = self.options.get("side", self.side)
            object.__setattr__(self, "side", side)
            object.__setattr__(self, "bound", functools.partial(self.bound, side=side))
        one_of("side", self.side, ("upper", "lower"))
        if "upper" not in theorem.sides:
            object.__setattr__(self, "side", "lower")
        if self.side == "lower" and not (theorem.gives_lower_bound or theorem.can_be_reflected):
            raise ValueError(f"{theorem.name} gives no lower bound")
        span = self.quantity.range
        is_covered = theorem.one_limit and has_worst_loss(span, self.side)
        if not (is_covered or is_bounded(span) or span in (theorem.range, REAL_LINE)):
            raise ValueError(
                f"{theorem.name} gives no {self.side} bound in the loss_range {span}. Only bet and "
                "kl_variance allow an infinite end, and only the end that is not being bounded"
            )

    @property
    def theorem(self) -> Theorem:
        """The `Theorem` that describes this claim's bound."""
        return theorem_of(self.bound)

    @property
    def options(self) -> dict[str, Any]:
        """The options that `functools.partial` has set on `bound`."""
        return unwrap(self.bound)[2]

    @property
    def is_reflected(self) -> bool:
        """Whether this is a lower bound that comes from an upper bound on 1 − loss."""
        theorem = self.theorem
        return self.side == "lower" and not (theorem.gives_lower_bound or theorem.is_custom)

    @property
    def risk_limits(self) -> tuple[float, float]:
        """The range in which the empirical risk must lie, on the scale that the theorem uses."""
        theorem = self.theorem
        return self.quantity.limits if theorem.one_limit or not theorem.bounded_risk else UNIT_RANGE

    def _limits_on(self, ends: tuple[float, float]) -> tuple[float, float]:
        """`risk_limits` on a scale where `ends` stand for 0 and 1."""
        return _with_infinite_ends(ends, self.risk_limits)

    @property
    def _risk_domain(self) -> Domain:
        """The values that a measured risk may take, with room for rounding."""
        least, most = self.risk_limits
        if not self.theorem.bounded_risk:
            return FINITE if least < 0 else NON_NEGATIVE
        if (least, most) == UNIT_RANGE:
            return RISK
        return rounded_range("in loss_range", max(least, -1e15), min(most, 1e15), 1e-6)

    def _is_outside(self, risk: Any) -> Array:
        """Whether an empirical risk, which may be traced, is outside the theorem's range."""
        (wide,) = floats(risk)
        return self.theorem.bounded_risk & ~jnp.isnan(wide) & ~self._risk_domain.contains(wide)

    def but(self, **changes: Any) -> Self:
        """This claim with some attributes replaced."""
        return dataclasses.replace(self, **changes)

    def select(self, evidence: Evidence) -> Evidence:
        """The evidence with only those statistics that this claim's theorem takes."""
        statistics = {name: evidence.statistics[name] for name in self.theorem.statistics}
        return dataclasses.replace(evidence, statistics=statistics)

    def objective(self, evidence: Evidence, delta: Any) -> Array:
        """Return a differentiable training objective that has the bound's optimum and no plateau.

        It includes the predictor's factor, but not the units or the correction for sampling. For
        the default bound it is −ln(1 − bound).
        """
        factor = self.predictor.multiplier
        if self.theorem.objective is None:
            value = self._evaluate(self.bound, evidence, delta)
            return value * factor if self.side == "upper" else 1 - value
        (risk,) = floats(evidence.risk if self.side == "upper" else 1 - evidence.risk)
        risk = at_most(risk, 1 - max(1e-12, float(jnp.finfo(risk.dtype).eps)))  # ∞ at 1
        options = {k: v for k, v in self.options.items() if k != "side"}
        value = as_function(self.theorem.objective)(risk, evidence.kl, self.n, delta, **options)
        return _with_factor(value, factor) if is_traced(factor) or factor != 1 else value

    def value(self, evidence: Evidence, delta: Any, delta_mc: Any = None) -> Array:
        """The bound in the quantity's units, for use inside `jit`. It is not rounded outward.

        `delta_mc` is what sampled evidence may spend on its correction.
        """
        value = self._evaluate(self.bound, self._corrected(evidence, delta_mc), delta)
        (low, high), most = self.quantity.ends, self.quantity.limits[1]
        return low + (high - low) * jnp.where(
            (value < 0) & (self.side == "lower"),
            0,
            at_most(value * self.predictor.multiplier, most),
        )

    def certify(self, evidence: Evidence, ledger: Ledger) -> Certificate:
        """Evaluate the bound on concrete float64 evidence, and return its `Certificate`."""
        theorem, (_, function, options) = self.theorem, unwrap(self.bound)
        if theorem.certify_with:
            other = theorem.certify_with
            raise ValueError(f"{theorem.name} is for training: certify with pbjax.bounds.{other}")
        parameters = {} if theorem.is_custom else _numbers(options)
        function = self.bound if theorem.is_custom else functools.partial(function, **parameters)
        parameters.pop("side", None)
        evidence, n = self._rounded(evidence), count("n", self.n)
        call = BoundCall(
            function, evidence.risk, evidence.kl, n, ledger.delta(), evidence.statistics, parameters
        )
        with float64():
            if theorem.summary:
                risk = 1 - call.risk if self.is_reflected else call.risk
                call = SUMMARIES[theorem.summary](call._replace(risk=risk))
            statistics = self._recorded(call.statistics)
            evidence = Evidence(evidence.risk, call.kl, statistics, evidence.draws)
            wide = jax.device_put(jax.tree.map(np.float64, evidence))
            wide = self._corrected(wide, evidence.draws and ledger.delta(MONTE_CARLO))
            size, delta = jax.device_put((np.float64(n), np.float64(call.delta)))
            result = self.but(n=size)._evaluate(call.function, wide, delta)
            if theorem.is_custom and self.side == "lower":
                result = jnp.maximum(result, 0)
            least, most = self.quantity.limits
            value = scalar("the bound's value", result, _NUMBER if least < 0 else NON_NEGATIVE)
            if theorem.is_custom:
                _check_custom(result, float(wide.risk), self.side)
        low, high = map(Fraction, self.quantity.ends)
        outward = float_above if self.side == "upper" else float_below
        predictor = self.predictor
        value = min(most, value * predictor.multiplier)
        if math.isinf(value) and self.side == "lower":
            raise ValueError(f"{theorem.name} overflows: is its risk the {theorem.risk_name}?")
        bound = value if math.isinf(value) else outward(low + (high - low) * Fraction(value))
        return Certificate(
            bound=bound,
            delta=ledger.total,
            n=n,
            empirical_risk=float(low + (high - low) * Fraction(evidence.risk)),
            kl=evidence.kl,
            predictor=predictor.name,
            quantity=self.quantity.name,
            units=self.quantity.units,
            side=self.side,
            theorem=theorem.name,
            parameters={**call.parameters, **({"reflected": 1.0} if self.is_reflected else {})},
            draws=evidence.draws,
            margin=None if predictor.margin is None else float(predictor.margin),
            factor=predictor.multiplier,
            ledger=ledger,
            assumptions=tuple(self.assumptions),
            vacuous=is_vacuous(bound, self.side, theorem.name, self.quantity.range),
            statistics=statistics,
            loss_range=self.quantity.range,
            averaged=predictor.uses == "average",
            is_error_rate=self.quantity.is_error_rate,
        )

    def certify_losses(self, losses: Any, kl: Any, rows: Rows, ledger: Ledger) -> Certificate:
        """Certify the risk from the posterior's mean loss on each row, mapped to [0, 1].

        Each group in `rows` counts as one example. Suspected duplicate rows can loosen the bound.
        """
        return rows.certified(
            lambda counted: self.but(n=counted.n).certify(
                Evidence(counted.mean(losses), kl), ledger
            )
        )

    def certify_mistakes(self, mistakes: np.ndarray, rows: Rows, ledger: Ledger) -> Certificate:
        """Certify a classifier's error rate by the test-set bound, from its held-out mistakes.

        It is the exact binomial tail, or `bounds.occam` for groups, whose loss is not 0 or 1.
        """

        def certify(counted: Counted) -> Certificate:
            own = self.but(n=counted.n, bound=bounds.test_set, quantity=ERROR_RATE, rounding=EXACT)
            if counted.groups is not None:
                own = own.but(bound=bounds.occam, quantity=error_rate("per group"), rounding=SUMS)
            return own.certify(Evidence(counted.mean(mistakes)), ledger)

        return rows.certified(certify)

    def _evaluate(self, bound: Bound, evidence: Evidence, delta: Any) -> Any:
        risk = 1 - evidence.risk if self.is_reflected else evidence.risk
        value = evaluate(bound, risk, evidence.kl, self.n, delta, evidence.statistics)
        return 1 - at_most(pad_signed(value) + 2.0**-51, 1) if self.is_reflected else value

    def _rounded(self, evidence: Evidence) -> Evidence:
        """Check the evidence, convert it to Python numbers, and round it to loosen the bound."""
        theorem, (relative, absolute, _) = self.theorem, self.rounding

        def outward(x: float, *, up: bool) -> float:
            return x + (abs(x) * relative + absolute) * (1 if up else -1)

        least, most = self.risk_limits
        risk = min(scalar("risk", evidence.risk, self._risk_domain), 2 * most)
        risk = min(most, max(least, outward(risk, up=self.side == "upper")))
        kl = scalar("kl", evidence.kl, KL)
        if theorem.kl_argument == "kl" and not isinstance(evidence.kl, int):
            kl = self.rounding.kl_above(kl)
        statistics = dict(evidence.statistics)
        for name in statistics.keys() & theorem.statistics.keys():
            x = scalar(name, statistics[name], FINITE)
            statistics[name] = outward(x, up=theorem.statistics[name].round_up)
        draws = None if evidence.draws is None else count("draws", evidence.draws)
        return Evidence(risk, kl, statistics, draws)

    def _recorded(self, statistics: Mapping[str, Any]) -> dict[str, float]:
        """Convert statistics to floats. For built-in bounds, tiny negative values become 0."""
        found = {name: scalar(name, x, FINITE) for name, x in statistics.items()}
        if self.theorem.is_custom:
            return found
        return {name: max(0.0, x) if RISK.contains(x) else x for name, x in found.items()}

    def _corrected(self, evidence: Evidence, delta_mc: Any) -> Evidence:
        """Correct sampled evidence for Monte Carlo error, which may fail with `delta_mc`."""
        theorem = self.theorem
        if evidence.draws is None:
            return evidence
        if theorem.predictor == "deterministic":
            raise ValueError(f"{theorem.name} is about one hypothesis, which has no draws")
        # A theorem for terms of any size may be given a range, and these are then in [0, 1].
        has_range = is_bounded(self.quantity.range) and not is_bounded(theorem.range)
        is_mean = theorem.bounded_risk or has_range
        if not is_mean or (evidence.statistics and not theorem.correction):
            raise ValueError(
                f"{theorem.name} needs exact statistics: only a risk in [0, 1] may be sampled"
            )
        log: Any = math.log if isinstance(delta_mc, float) else jnp.log
        draws = evidence.draws if is_traced(evidence.draws) else float(evidence.draws)
        if not (evidence.statistics and theorem.correction):
            inverse = kl_inverse if self.side == "upper" else kl_inverse_lower
            return Evidence(inverse(evidence.risk, -log(delta_mc) / draws), evidence.kl)
        risk = 1 - evidence.risk if self.is_reflected else evidence.risk
        sampled = Sampled(risk, evidence.statistics, self.options, draws, -log(delta_mc))
        risk, statistics = CORRECTIONS[theorem.correction](sampled)
        return Evidence(1 - risk if self.is_reflected else risk, evidence.kl, statistics)


@jax.jit
def _with_factor(objective: Array, factor: Any) -> Array:
    """Convert the objective −ln(1 − bound) to −ln(1 − factor·bound), made linear near its pole."""
    knee = -math.log1p(-_KNEE)
    bound = one_minus_exp(at_most(objective, knee)) + (1 - _KNEE) * jax.nn.relu(objective - knee)
    scaled = factor * bound
    return jax.nn.relu(scaled - _KNEE) / (1 - _KNEE) - jnp.log1p(-at_most(scaled, _KNEE))


def _numbers(options: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v if isinstance(v, str) else scalar(k, v, FINITE) for k, v in options.items()}


def _check_custom(result: Any, risk: float, side: Side) -> None:
    value = float(result)
    if value < risk if side == "upper" else value > risk:
        where, kind = ("below", "an upper") if side == "upper" else ("above", "a lower")
        raise ValueError(
            f"the bound's value {value} is {where} the risk {risk}: is it {kind} bound?"
        )
    if np.asarray(result).dtype == np.float32:
        raise ValueError("the bound returned float32, and a certificate needs float64")


def tightest(certificates: Iterable[Certificate]) -> Certificate:
    """Return the certificate with the tightest bound. Their δ must cover this choice among them."""
    return min(certificates, key=lambda c: c.bound if c.side == "upper" else -c.bound)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Measurement:
    """A posterior's measured risk and KL, from `Problem.measure`, for `sweep` to certify.

    Attributes:
        params: The posterior.
    """

    _evidence: Evidence
    params: Any
    _claim: Claim = dataclasses.field(metadata=_STATIC)
    # The problem's ledger, of which a sweep takes the charges, and the part of δ for any sampling.
    _ledger: Ledger | None = dataclasses.field(metadata=_STATIC, default=None)
    _mc_fraction: float = dataclasses.field(metadata=_STATIC, default=MC_FRACTION)
    # Whether a loss was seen outside its range, and the same problem's evidence for any posterior.
    _has_left_range: Any = False
    _of_posterior: Callable[[Any], Any] | None = dataclasses.field(metadata=_STATIC, default=None)
    # If some rows may be copies, the evidence on the originals, and their number.
    _on_originals: Evidence | None = None
    _originals: int | None = dataclasses.field(metadata=_STATIC, default=None)
    # Rows that were traced, and so never checked, and whether any that repeat may be copies.
    _traced_rows: tuple[Any, Any] | None = None

    @property
    def risk(self) -> Array:
        """The mean loss in its own units, before any correction for sampling."""
        low, high = self._claim.quantity.ends
        return low + (high - low) * self._evidence.risk

    @property
    def kl(self) -> Array:
        """KL(posterior‖prior)."""
        return self._evidence.kl

    def __repr__(self) -> str:
        return f"Measurement(of the {self._claim.quantity.name}, n={self._claim.n:,})"
