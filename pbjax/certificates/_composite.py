"""Guarantees that rest on several events, each with a certificate and a share of δ of its own."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from pbjax._numerics.rounding import float_above, float_below
from pbjax.certificates._certificate import Certificate
from pbjax.certificates._display import FOR_COMPARISON
from pbjax.certificates._record import MOST_LEVELS, Ledger, levels
from pbjax.certificates._verification import (
    ERRS,
    INNER,
    NO_BETTER,
    OUTER,
    WORSE,
    is_vacuous,
    overspending,
    stage_name,
    summary,
)

_NESTED = (
    "What the inner part bounds is the mean loss on the outer part's examples, and the outer bound "
    "increases in that mean."
)


def combine(
    rule: str,
    parts: Mapping[str, Certificate],
    ledger: Ledger,
    predictor: str,
    quantity: str,
    assumptions: Sequence[str],
    *,
    units: str = "fraction",
) -> Certificate:
    """Combine several certificates by `rule` into one that holds whenever all of them do.

    Args:
        rule: "sum", "difference", "recursive", "nested", "disagreement", "worst" or "f1".
        parts: Certificates by name, each made with a part of δ from `ledger.divided`. Each pays for
            its own union bounds.
        ledger: The total δ, which the parts share.
    """
    if flaw := overspending(ledger, parts):
        raise ValueError(flaw)
    fields = summary(rule, parts)
    side, (low, high) = fields["side"], fields["loss_range"]
    exact = min(max(fields.pop("bound"), Fraction(low)), Fraction(high))
    bound = float_above(exact) if side == "upper" else float_below(exact)
    return Certificate(
        bound=bound,
        delta=ledger.total,
        predictor=predictor,
        quantity=quantity,
        units=units,
        theorem=rule,
        parameters={},
        margin=None,
        factor=1.0,
        ledger=ledger,
        assumptions=tuple(assumptions),
        vacuous=is_vacuous(bound, side, rule, (low, high)),
        parts=parts,
        is_error_rate=all(part.is_error_rate for part in parts.values()),
        **fields,
    )


def recursion(
    stages: Sequence[Sequence[Certificate]],
    ledger: Ledger,
    quantity: str,
    assumptions: Sequence[str],
) -> Certificate:
    """The Recursive PAC-Bayes certificate of the last of a chain of Gibbs classifiers.

    Args:
        stages: The certificates of each stage. The first has one, on its error rate. Each later
            stage has three upper bounds: on how often it is no better than the last, errs, and is
            worse.
        ledger: The total δ, which all those certificates share.
    """
    parts = {
        stage_name(number, event): part
        for number, stage in enumerate(stages, 1)
        for event, part in zip(
            [NO_BETTER, ERRS, WORSE] if number > 1 else [ERRS], stage, strict=True
        )
    }
    whole = combine("recursive", parts, ledger, "gibbs", quantity, assumptions)
    return dataclasses.replace(whole, is_error_rate=True)


def nest(inner: Certificate, outer: Certificate) -> Certificate:
    """Chain two certificates, where `inner` bounds the empirical risk that `outer` starts from."""
    return joined("nested", {INNER: inner, OUTER: outer}, outer, _NESTED)


def joined(
    rule: str, parts: Mapping[str, Certificate], like: Certificate, *assumptions: str
) -> Certificate:
    """Combine certificates that were each made with a δ of their own, and add those up.

    The result has the predictor, quantity and units of `like`, and lists its parts' assumptions.
    """
    if max(map(levels, parts.values())) >= MOST_LEVELS:
        raise ValueError(f"certificates nest at most {MOST_LEVELS} levels deep")
    ledgers = [part.ledger.shares for part in parts.values()]
    shares = {name: _total([x.get(name, 0) for x in ledgers]) for own in ledgers for name in own}
    assumptions += tuple(
        f"({name}) {words}"
        for name, part in parts.items()
        for words in part.assumptions
        if not words.startswith(FOR_COMPARISON)
    )
    named = like.predictor, like.quantity
    whole = combine(rule, parts, Ledger(shares), *named, assumptions, units=like.units)
    return dataclasses.replace(whole, is_error_rate=like.is_error_rate)


def _total(shares: Sequence[float]) -> float:
    """Add shares of δ in decimal, as a `Ledger` does, and round the total up."""
    exact = sum(Fraction(repr(share)) for share in shares)
    total = float(exact)
    return total if Fraction(repr(total)) >= exact else math.nextafter(total, 1)
