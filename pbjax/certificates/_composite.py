"""Guarantees that rest on several events, each with a certificate and a share of δ of its own."""

from collections.abc import Sequence
from fractions import Fraction

from pbjax._numerics.rounding import float_above, float_below
from pbjax.certificates._certificate import Certificate
from pbjax.certificates._ledger import Ledger
from pbjax.certificates._rules import Parts, summary
from pbjax.certificates._verification import is_vacuous, overspending


def combine(
    rule: str,
    parts: Parts,
    ledger: Ledger,
    predictor: str,
    quantity: str,
    assumptions: Sequence[str],
    *,
    units: str = "fraction",
) -> Certificate:
    """The certificate that holds whenever all of its parts do.

    Args:
        rule: "sum", "difference" or "recursive".
        parts: Certificates by name, issued on what `ledger.divided` gives. They carry any choices.
        ledger: The shares that the parts spend between them.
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
        **fields,
    )
