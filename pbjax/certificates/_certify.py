"""`certify`: a certificate from a risk and a KL that the user measured."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from pbjax import bounds
from pbjax._numerics.arrays import past_rounding
from pbjax._numerics.checks import (
    FINITE,
    OPEN_UNIT,
    Domain,
    count,
    interval,
    require,
    rounded_range,
    scalar,
)
from pbjax._numerics.precision import is_narrow
from pbjax._numerics.rounding import float_above, float_below
from pbjax.certificates._calling import as_function, theorem_of, unwrap
from pbjax.certificates._certificate import Certificate
from pbjax.certificates._claim import ERROR_RATE, EXACT, Claim, Evidence, Quantity, Side
from pbjax.certificates._composite import nest
from pbjax.certificates._record import (
    BOUND,
    MONTE_CARLO,
    REAL_LINE,
    UNIT_RANGE,
    Ledger,
    is_bounded,
    unit_ends,
)
from pbjax.certificates._theorems import INDEPENDENT, Bound
from pbjax.predictors import Predictor

_FIXED = "The prior and the loss were fixed without those examples, but for the choices charged."
DRAWS_ASSUMPTION = (
    "The draws are independent, were made after the posterior was fixed, and cover every example "
    "equally."
)
WEIGHTS = "The weights of a list were fixed in advance, and total at most 1."


def certify(
    risk: Any,
    kl: Any,
    n: Any,
    delta: Any,
    *,
    bound: str | Bound = bounds.seeger,
    choices: Mapping[str, int] | None = None,
    draws: int | None = None,
    delta_mc: float | None = None,
    weights: Mapping[str, float] | None = None,
    compared: Mapping[str, int] | None = None,
    statistics: Mapping[str, Any] | None = None,
    loss_range: tuple[float, float] | None = None,
    side: Side | None = None,
    quantity: str | None = None,
    units: str | None = None,
) -> Any:
    """Turn an empirical risk and a KL into a certificate.

    The certificate is about the posterior's Gibbs predictor, or about the majority vote if `bound`
    is for votes. It is evaluated in float64, and float64 inputs are taken as exact. An input of
    lower precision is shifted by its possible rounding error, so as to loosen the bound.

    Args:
        risk: The posterior's mean loss on the sample, within `loss_range`. Never a surrogate. It
            may be a certificate that bounds this mean. The two δ then add up, and the result holds
            both certificates as its parts.
        kl: KL(posterior‖prior). For `bounds.lever`, give the inverse temperature γ instead.
        n: The number of independent examples in `risk`. None may have helped to make the prior.
        delta: The probability that the inequality may fail. A list gives a list of certificates,
            each of which holds with its own δ.
        bound: A function of `(risk, kl, n, delta)`, from `pbjax.bounds` or your own,
            or the name of one of ours. Set options with `functools.partial`, through which
            `verify` can still recognise it.
        choices: For each thing that was picked with this sample and changes the prior or the
            bound, its name and the length of the list it came from. δ is divided among them.
        draws: If `risk` was sampled, the number of independent draws from the posterior behind it.
            They must be made after training, and either cover every example equally or pick each
            draw's example at random. For `kl_variance`, a draw must be one hypothesis's loss on one
            example, and the variance is that of these losses.
        delta_mc: The probability that the correction for sampling may fail. It adds to `delta`.
        weights: For a list in `choices` with unequal weights, the weight of the entry picked. The
            weights must be fixed without this sample, and total at most 1.
        compared: For each list of posteriors whose sampled risks were compared, its name and
            length. `delta_mc` is divided among them too.
        statistics: What the bound takes beside these, by name, such as `{"variance": 0.01}`.
        loss_range: The lowest and highest loss, by default 0 and 1. The risk, a variance and the
            result are on this scale. The bound's function and options see it mapped to [0, 1].
            For `kl_variance` and `bet`, the best end may be infinite.
        side: "lower" bounds the true mean from below, as for a reward. A function of your own must
            then be a lower bound.
        quantity: The name of what is bounded, such as "cost".
        units: Its units, such as "seconds".

    Example:
        >>> certificate = certify(0.1, 5.0, 1000, 0.05, choices={"prior": 10})
        >>> print(f"{certificate.bound:.4f} {certificate.verify().status}")
        0.1575 verified
    """
    if hasattr(risk, "predict"):
        raise TypeError("certify takes statistics: for a fitted model, see certify_holdout")
    if (draws is None) != (delta_mc is None):
        raise ValueError("draws and delta_mc go together: a sampled risk needs its own share of δ")
    if compared and draws is None:
        raise ValueError("compared needs draws: choosing among exact risks of posteriors is free")
    bound, statistics = as_function(bound), dict(statistics or {})
    if misplaced := set(statistics) & set(theorem_of(bound).fixed):
        raise ValueError(
            f"{min(misplaced)} is no statistic, but is fixed beforehand: set it on the bound, with "
            "functools.partial"
        )
    if draws is not None and statistics and not theorem_of(bound).one_limit:
        raise ValueError(
            f"{theorem_of(bound).name} needs exact statistics: only a risk in [0, 1] may be "
            "sampled. pbjax.Problem can sample the others too."
        )
    inner = risk if isinstance(risk, Certificate) else None
    if inner:
        _require_nestable(inner, bound, is_plain=not statistics and draws is None)
        risk, loss_range = inner.bound, inner.loss_range if loss_range is None else loss_range
        side, units = side or inner.side, inner.units if units is None else units
    claim = users_claim(
        bound,
        least_count("n", n),
        side=side,
        quantity=requested_quantity(bound, quantity, units, loss_range),
        is_sampled=draws is not None,
    )
    claim = claim.but(assumptions=[*claim.assumptions, *[WEIGHTS] * bool(weights)], rounding=EXACT)
    given = Evidence(risk, kl, statistics, least_count("draws", draws))
    corners = [
        Evidence(
            _mapped_risk(x.risk, claim), x.kl, _mapped_statistics(x.statistics, claim), x.draws
        )
        for x in outward_corners(given, claim, claim.quantity.ends)
    ]
    sampling = {} if draws is None else {MONTE_CARLO: scalar("delta_mc", delta_mc, OPEN_UNIT)}
    lists: dict[str, Any] = {"choices": choices, "weights": weights, "compared": compared}
    lists = {name: given for name, given in lists.items() if given is not None}

    found = []
    for share in delta if np.ndim(delta) else [delta]:
        ledger = Ledger({BOUND: scalar("delta", share, OPEN_UNIT), **sampling}, **lists)
        certificate = loosest(claim.certify(evidence, ledger) for evidence in corners)
        found.append(nest(inner, certificate) if inner else certificate)
    return found if np.ndim(delta) else found[0]


def requested_quantity(
    bound: Bound, name: str | None, units: str | None, loss_range: Any
) -> Quantity:
    """Build the `Quantity` to certify from the user's options, with the theorem's as defaults."""
    theorem = theorem_of(bound)
    ends = UNIT_RANGE if loss_range is None else _checked_range(loss_range)
    if ends != (0, 1) and theorem.range != (0, 1):
        raise ValueError(f"{theorem.name} takes no loss_range, since its loss needs no limit")
    if ends != (0, 1) and not theorem.rescalable:
        raise ValueError(f"{theorem.name} takes no loss_range: map the loss to [0, 1] yourself")
    if ends != (0, 1) and (options := set(theorem.in_loss_units) & set(unwrap(bound)[2])):
        raise ValueError(
            f"{min(options)} is in the units of a loss in [0, 1], so it goes with no other "
            "loss_range: map the loss yourself"
        )
    name = theorem.quantity if name is None else name
    ends = ends if theorem.range == (0, 1) else theorem.range
    if units is None:
        measured = "loss" if "upper" in theorem.sides else "reward"
        units = "fraction" if ends == (0, 1) else f"in the units of the {measured}"
    for argument, text in {"quantity": name, "units": units}.items():
        if not isinstance(text, str) or not text:
            raise TypeError(f"{argument} must be a name, got {text!r:.60}")
    return Quantity(name, units, ends, is_error_rate=(name, units, ends) == ERROR_RATE[:3])


def _checked_range(ends: Any) -> tuple[float, float]:
    """Check a `loss_range`, of which one end may be infinite."""
    require("loss_range", ends, Domain("two numbers", lambda x: ~np.isnan(x)))
    if np.shape(ends) != (2,) or np.isinf(ends).sum() != 1 or not ends[0] < ends[1]:
        return interval("loss_range", ends)
    interval("loss_range", unit_ends(ends))
    return float(ends[0]), float(ends[1])


def users_claim(
    bound: Bound, n: Any, *, side: Side | None, quantity: Quantity, is_sampled: bool
) -> Claim:
    """Build the `Claim` for statistics that a user measured, with the theorem's assumptions."""
    theorem, options = theorem_of(bound), unwrap(bound)[2]
    claim = Claim(
        n=n,
        bound=bound,
        side=side or "upper",
        predictor=Predictor(theorem.predictor),
        quantity=quantity,
    )
    if side not in (None, claim.side):
        raise ValueError(f"side is {side!r}, but the bound has side={claim.side!r} set")
    if claim.is_reflected and theorem.summary:  # which would read arrays of 1 − loss
        raise ValueError(f"{theorem.name} gives no lower bound")
    assumptions = [*sampling_of(claim), _FIXED]
    assumptions += theorem.assumptions(options, is_sampled=is_sampled, side=claim.side)
    return claim.but(assumptions=assumptions + [DRAWS_ASSUMPTION] * is_sampled)


def sampling_of(claim: Claim) -> list[str]:
    """State, for a certificate's assumptions, how the sample came about and where the loss lies."""
    theorem, (low, high) = claim.theorem, claim.quantity.range
    if theorem.one_limit and not is_bounded((low, high)):
        return [f"{INDEPENDENT}, and the loss lies in [{low!r}, {high!r}]."]
    mapped = f"The theorem is applied to the loss mapped from [{low!r}, {high!r}] to [0, 1]."
    return [theorem.sampling, *[mapped] * (claim.quantity.ends != (0, 1))]


def outward(evidence: Evidence, claim: Claim, ends: tuple[float, float] = UNIT_RANGE) -> Evidence:
    """Round a low-precision risk and KL in the direction that loosens the bound. Works in `jit`.

    Args:
        ends: The range of the loss, on the scale of this risk.
    """
    risk = past_rounding(evidence.risk, up=claim.side == "upper", limits=claim._limits_on(ends))
    is_kl = claim.theorem.kl_argument == "kl"
    kl = past_rounding(evidence.kl, up=True) if is_kl else evidence.kl
    return dataclasses.replace(evidence, risk=risk, kl=kl)


def outward_corners(
    evidence: Evidence, claim: Claim, ends: tuple[float, float] = UNIT_RANGE
) -> Iterator[Evidence]:
    """Yield a copy of the evidence for each way to round its low-precision statistics up or down.

    In every copy, a low-precision risk or KL is rounded so as to loosen the bound. For the other
    statistics no direction is safe in every bound: at a fixed risk, `split_kl` can fall as its
    excess grows. So the caller must certify every copy and keep the loosest certificate.
    """
    moved, given = outward(evidence, claim, ends), evidence.statistics
    if claim.theorem.summary in ("errors", "picks") and is_narrow(evidence.risk):
        # The risk is a count over n, so it is the furthest count that rounds to it.
        whole = (math.floor if claim.side == "upper" else math.ceil)(moved.risk * claim.n) / claim.n
        if abs(whole - moved.risk) <= 2 * abs(moved.risk - float(evidence.risk)):
            moved = dataclasses.replace(moved, risk=whole)

    def both_ends(x: Any) -> list[Any]:
        limits = UNIT_RANGE if np.ndim(x) else REAL_LINE  # arrays hold losses or weights
        return [past_rounding(x, up=up, limits=limits) for up in (True, False)]

    for corner in itertools.product(
        *(both_ends(x) if is_narrow(x) else [x] for x in given.values())
    ):
        yield dataclasses.replace(moved, statistics=dict(zip(given, corner, strict=True)))


def loosest(certificates: Iterable[Certificate]) -> Certificate:
    """The certificate with the weakest bound, among several that bound from the same side."""
    return max(certificates, key=lambda c: c.bound if c.side == "upper" else -c.bound)


def least_count(name: str, x: Any) -> Any:
    """Return the least integer that a low-precision count `x` could have been rounded from."""
    if not is_narrow(x):
        return x
    return min(count(name, x), math.ceil(past_rounding(x, up=False)))


def _mapped_risk(risk: Any, claim: Claim) -> Any:
    """Rescale the risk from the loss's range to [0, 1], rounding so as to loosen the bound."""
    low, high = claim.quantity.ends
    if (low, high) == (0, 1):
        return risk
    least, most = claim.quantity.range
    domain = rounded_range(f"in loss_range, [{least}, {most}]", least, most, 1e-6 * (high - low))
    require("risk", risk, FINITE)
    above_low = Fraction(scalar("risk", risk, domain)) - Fraction(low)
    rounded = float_above if claim.side == "upper" else float_below
    return rounded(above_low / (Fraction(high) - Fraction(low)))


def _mapped_statistics(statistics: Mapping[str, Any], claim: Claim) -> Mapping[str, Any]:
    """Rescale the statistics to the loss in [0, 1]. Only a variance can be mapped; others raise."""
    low, high = map(Fraction, claim.quantity.ends)
    if (low, high) == (0, 1) and not claim.is_reflected:
        return statistics
    if others := set(statistics) - {"variance"}:
        raise ValueError(
            f"{min(others)} depends on where the loss starts: map the loss to [0, 1] yourself, and "
            "bound it from above"
        )
    return {
        name: float_above(Fraction(scalar(name, x, FINITE)) / (high - low) ** 2)
        for name, x in statistics.items()
    }


def _require_nestable(inner: Certificate, bound: Bound, *, is_plain: bool) -> None:
    if (outcome := inner.verify()).status == "failed":
        raise ValueError(f"risk is a certificate that does not verify: {outcome.reason}")
    if not (is_bounded(inner.loss_range) and is_bounded(theorem_of(bound).range)):
        raise ValueError("certificates nest only for a loss with a finite range")
    if not is_plain or theorem_of(bound).summary:
        raise ValueError(
            "a risk that is a certificate needs a bound that increases in the risk and takes only "
            "a KL beside it, with no statistics and no draws"
        )
