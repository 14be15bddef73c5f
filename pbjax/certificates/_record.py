"""The fields of a certificate, and the `Ledger` that accounts for its δ."""

import dataclasses
import decimal
import math
import sys
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Literal, NoReturn, Self

from pbjax._numerics.checks import OPEN_UNIT, POSITIVE_UNIT, count, scalar
from pbjax._numerics.rounding import float_below

BOUND, MONTE_CARLO, PRIOR = "bound", "monte_carlo", "prior"
MC_FRACTION = 0.2
MOST_LEVELS = 16  # of parts within parts
UNIT_RANGE, REAL_LINE = (0.0, 1.0), (-math.inf, math.inf)


class FrozenDict(dict[str, Any]):
    """A dictionary that cannot change. Unlike a mapping proxy, it can be hashed and copied."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a certificate cannot be changed")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return FrozenDict, (dict(self),)


@dataclasses.dataclass(frozen=True)
class Ledger:
    """An account of how the failure probability δ is split among events and union bounds.

    Attributes:
        shares: The probability allowed for each way to fail: "bound" for the inequality itself,
            "monte_carlo" for a risk that was estimated by sampling, and "prior" for a KL that rests
            on an estimate of the prior's mean.
        choices: The length of each list from which something was picked after seeing the data.
            Every share is divided equally among all combinations; "prior" only among the kernels.
        weights: For a list in `choices` whose entries carry unequal weights, the weight of the one
            that was picked. It takes the place of 1/length, except in "monte_carlo". So a list
            without end, from which one entry is sampled, has the length 1.
        compared: The length of each list of posteriors whose sampled risks were compared. They
            divide "monte_carlo" further, and nothing else.
    """

    shares: Mapping[str, float]
    choices: Mapping[str, int] = dataclasses.field(default_factory=dict)
    weights: Mapping[str, float] = dataclasses.field(default_factory=dict, kw_only=True)
    compared: Mapping[str, int] = dataclasses.field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        checks = {"shares": _share, "choices": count, "weights": _weight, "compared": count}
        for field, check in checks.items():
            given = getattr(self, field)
            if not isinstance(given, Mapping) or not all(isinstance(k, str) for k in given):
                raise TypeError(f"{field} must map names to numbers, got {given!r}")
            entries = {name: check(f"{field}[{name!r}]", value) for name, value in given.items()}
            object.__setattr__(self, field, FrozenDict(entries))
        if unknown := set(self.weights) - set(self.choices):
            raise ValueError(f"weights names {min(unknown)!r}, which is not among the choices")
        if not 0 < self.total < 1:
            raise ValueError(f"the shares of delta must total less than 1, got {self.total}")

    @classmethod
    def of(cls, delta: "float | Ledger", *, choices: Mapping[str, int] | None = None) -> "Ledger":
        """Make a ledger that gives all of δ to the bound, or add `choices` to a given ledger."""
        if isinstance(delta, Ledger):
            return delta.charging(cls.of(delta.total, choices=choices).choices)
        return cls({BOUND: _share("delta", delta)}, {} if choices is None else choices)

    @property
    def total(self) -> float:
        """The probability that anything fails. Shares add as they are written, in decimal."""
        return float(sum(Fraction(repr(share)) for share in self.shares.values()))

    @property
    def combinations(self) -> int:
        """The number of candidates that the union bound covers."""
        return math.prod(self.choices.values())

    def charging(self, lists: Mapping[str, int]) -> Self:
        """Return a copy that also pays a union bound over `lists`, given as {name: candidates}."""
        ledger = self
        for name, size in lists.items():
            if size > 1 and name in self.weights:  # which takes the place of 1/length
                ledger = ledger.weighted(name, float_below(Fraction(1, size)), length=size)
            elif size > 1:
                choices = {**ledger.choices, name: self.choices.get(name, 1) * size}
                ledger = dataclasses.replace(ledger, choices=choices)
        return ledger

    def weighted(self, name: str, weight: float, *, length: int = 1) -> Self:
        """Return a copy that pays a weighted union bound for picking one of a list of candidates.

        Args:
            name: The list's name.
            weight: The picked candidate's weight, fixed without the data. All total at most 1.
            length: How many candidates have their risk sampled. The list itself may be infinite.
        """
        size = self.choices.get(name, 1)  # a user's list may have the same name
        weights = {**self.weights, name: weight * self.weights.get(name, 1 / size)}
        choices = {**self.choices, name: size * length}
        return dataclasses.replace(self, choices=choices, weights=weights)

    def comparing(self, lists: Mapping[str, int]) -> Self:
        """Return a copy that splits the Monte Carlo δ among compared posteriors: {name: count}."""
        sizes = dataclasses.replace(self, compared=lists).compared
        more = {name: self.compared.get(name, 1) * size for name, size in sizes.items()}
        return dataclasses.replace(self, compared={**self.compared, **more})

    def keeping_prior(self) -> tuple[Self, Self]:
        """Split δ into ledgers for the prior and the trained posterior, so either may be kept.

        A prior that never saw the rows is one fixed predictor, and has the tightest bounds there
        are. Training seldom beats that, so the prior gets 95% of δ.
        """
        for_prior = self.weighted("keeping the prior", 0.95)
        return for_prior, self.charging({"keeping the trained posterior": 20})

    def sampling(self, mc_fraction: float, *, compared: Mapping[str, int] | None = None) -> Self:
        """Return a copy with `mc_fraction` of the bound's δ moved to the Monte Carlo estimate."""
        whole = decimal.Decimal(repr(self.shares[BOUND]))
        with decimal.localcontext(prec=12, rounding=decimal.ROUND_FLOOR):
            moved = whole * decimal.Decimal(repr(_share("mc_fraction", mc_fraction)))
            shares = {**self.shares, BOUND: float(whole - moved), MONTE_CARLO: float(moved)}
        compared = self.compared if compared is None else compared
        return dataclasses.replace(self, shares=shares, compared=compared)

    def divided(self, ways: int) -> Self:
        """Return a copy with each share of δ divided by `ways`, for events that must all hold."""
        with decimal.localcontext(prec=12, rounding=decimal.ROUND_FLOOR):
            shares = {k: float(decimal.Decimal(repr(v)) / ways) for k, v in self.shares.items()}
        return dataclasses.replace(self, shares=shares)

    def delta(self, share: str = BOUND) -> float:
        """The failure probability left in `share` after the union bounds, rounded down."""
        # The slack covers the difference between adding in decimal and in binary.
        exact = Fraction(self.shares[share]) * (1 - Fraction(1, 2**51)) / self.combinations
        if share == MONTE_CARLO:
            exact /= math.prod(self.compared.values())
        else:
            exact *= math.prod(Fraction(w) * self.choices[k] for k, w in self.weights.items())
        if exact < sys.float_info.min:
            raise ValueError("delta divided among the choices underflows; add ln(count) to kl")
        return float_below(exact)


def _share(name: str, value: float) -> float:
    return scalar(name, value, OPEN_UNIT)


def _weight(name: str, value: float) -> float:
    return scalar(name, value, POSITIVE_UNIT)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Record:
    """A `Certificate` without its methods. That class describes the fields."""

    bound: float
    delta: float
    n: int
    empirical_risk: float
    kl: float
    predictor: str
    quantity: str
    units: str
    side: Literal["upper", "lower"]
    theorem: str
    parameters: Mapping[str, Any]
    draws: int | None
    margin: float | None
    factor: float
    ledger: Ledger
    assumptions: tuple[str, ...]
    vacuous: bool
    statistics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    loss_range: tuple[float, float] = (0.0, 1.0)
    averaged: bool = False
    parts: Mapping[str, Self] = dataclasses.field(default_factory=dict)
    is_error_rate: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "parameters", FrozenDict(self.parameters))
        object.__setattr__(self, "statistics", FrozenDict(self.statistics))
        object.__setattr__(self, "parts", FrozenDict(self.parts))
        object.__setattr__(self, "loss_range", tuple(self.loss_range))
        object.__setattr__(self, "assumptions", tuple(self.assumptions))


def is_bounded(loss_range: tuple[float, float]) -> bool:
    """Whether both ends of the loss's range are finite."""
    return all(map(math.isfinite, loss_range))


def unit_ends(loss_range: tuple[float, float]) -> tuple[float, float]:
    """The losses that map to 0 and 1 in a theorem. With an infinite end, the loss only shifts."""
    low, high = loss_range
    if math.isinf(low):
        return UNIT_RANGE if math.isinf(high) else (high - 1, high)
    return low, low + 1 if math.isinf(high) else high


def has_worst_loss(loss_range: tuple[float, float], side: str) -> bool:
    """Whether the range is finite at the end towards which a bound on this side lies."""
    return math.isfinite(loss_range[side == "upper"])


def levels(record: Record) -> int:
    """How many levels of parts are nested in a certificate, which is 0 if it has no parts."""
    return max((1 + levels(part) for part in record.parts.values()), default=0)
