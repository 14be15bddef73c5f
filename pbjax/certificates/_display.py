"""A certificate in words, for terminals and notebooks. Bounds are rounded outward."""

import dataclasses
import textwrap
from collections.abc import Iterator
from html import escape

from pbjax._numerics.rounding import confidence, digits
from pbjax.certificates._record import (
    UNIT_RANGE,
    Ledger,
    Record,
    has_worst_loss,
    is_bounded,
    unit_ends,
)
from pbjax.certificates._second_route import correct_for_sampling
from pbjax.certificates._theorems import THEOREMS, Theorem

FOR_COMPARISON = "For comparison, "  # begins a remark, which is stored among the assumptions
_WIDTH = 88
_FLAGS = ("anytime", "drift", "grid", "reflected", "two_sided")


def figure(c: Record) -> str:
    """Format a certificate's bound, rounded so as to loosen it. An error rate is a percentage."""
    return digits(c.bound, up=c.side == "upper", percent=c.is_error_rate)


def _input(value: float, *, up: bool, significant: int = 4) -> str:
    """Format a risk or KL, ignoring error past 10 digits, so that 72/100 rounds up to just 0.72."""
    return digits(float(f"{value:.10g}"), up=up, significant=significant)


def statement(certificate: Record) -> str:
    """The guarantee in one sentence."""
    c, upper = certificate, certificate.side == "upper"
    known = {"gibbs": "Gibbs predictor", "policy": "policy", "vote": "majority vote"}
    known |= {"density": "density estimate"}
    predictor = known.get(c.predictor, f"{c.predictor} predictor")
    value = figure(c) + ("" if c.units == "fraction" else f" ({c.units})")
    return (
        f"With probability at least {confidence(c.delta)}, the true {c.quantity} of the "
        f"{predictor} is at {'most' if upper else 'least'} {value}."
        + (" This is vacuous." if c.vacuous else "")
    )


def _rows(c: Record) -> list[tuple[str, str]]:
    settings = ", ".join(
        name if name in _FLAGS else f"{name} = {x if isinstance(x, str) else format(x, '.4g')}"
        for name, x in c.parameters.items()
        if x or name not in _FLAGS
    )
    low, high = unit_ends(c.loss_range)
    scaled = "" if (low, high) == (0, 1) else " (with that range mapped to [0, 1])"
    scaled *= is_bounded(c.loss_range)
    # What a theorem takes in place of a mean loss has no meaning in the units of the loss.
    name = None if c.predictor == "policy" else THEOREMS.get(c.theorem, Theorem()).risk_name
    if name and scaled:
        mapped = (c.empirical_risk - low) / (high - low)
        c = dataclasses.replace(c, empirical_risk=mapped, loss_range=UNIT_RANGE)
        settings += ", for the loss mapped to [0, 1]"
    risk = _input(c.empirical_risk, up=c.side == "upper")
    if c.factor != 1:
        at = "" if c.margin is None else f", at margin {c.margin:.3g}"
        risk += f" (of the Gibbs predictor{at})"
    if c.averaged:
        risk += " (of the Gibbs predictor; the mean prediction's is no higher)"
    if c.draws is not None:
        how = "each part is corrected" if c.parts else f"{_corrected_digits(c)} once corrected"
        risk += f" (sampled; {how} for its {c.draws:,} draws)"
    shares = " + ".join(f"{share!r} ({name})" for name, share in c.ledger.shares.items())
    as_sampled = "" if c.draws is None else " (as sampled, before its correction)"
    is_policy = c.predictor == "policy"
    seen, ends = ("estimate", "range") if is_policy else ("empirical risk", "loss range")
    if name:
        seen = f"1 − {name}" if "reflected" in c.parameters else name
    least, most = c.loss_range
    span = f"{least:g} to {most:g}" if has_worst_loss(c.loss_range, c.side) else "no upper limit"
    span = span.replace("to inf", "or more").replace("-inf to", "at most")
    span += " (of what the estimate averages over the rounds)" * is_policy
    factor = f"{_input(c.factor, up=True, significant=5)} (multiplies the Gibbs bound)"
    compared = f"{_compared(c.ledger)}, charged to the sampling's share of δ alone"
    return [
        ("theorem", f"{c.theorem} ({settings})" if settings else c.theorem),
        ("n", f"{c.n:,}"),
        (seen, risk),
        *([(ends, span)] if c.loss_range != (0, 1) and not name else []),
        *((name, f"{x:.4g}{scaled}{as_sampled}") for name, x in c.statistics.items()),
        ("KL", _input(c.kl, up=True)),
        *([("factor", factor)] if c.factor != 1 else []),
        ("δ", f"{c.delta!r} = {shares}" if len(c.ledger.shares) > 1 else repr(c.delta)),
        *([] if c.parts else [("choices charged", _choices(c.ledger) or "none")]),
        *([("compared", compared)] if c.ledger.compared else []),
        *(("part", _part(name, part)) for name, part in _all_parts(c)),
    ]


def _all_parts(c: Record, prefix: str = "") -> Iterator[tuple[str, Record]]:
    """Yield the name and record of every sub-certificate, at any depth, parents first."""
    for name, part in c.parts.items():
        yield prefix + name, part
        yield from _all_parts(part, f"{prefix}{name}, ")


def corrected_risk(c: Record) -> float:
    """The empirical risk that enters the theorem, corrected for Monte Carlo error if sampled."""
    if c.parts:
        return c.empirical_risk
    low, high = unit_ends(c.loss_range)
    return c.empirical_risk if c.draws is None else low + (high - low) * correct_for_sampling(c)[0]


def _corrected_digits(c: Record) -> str:
    try:
        return digits(corrected_risk(c), up=c.side == "upper")
    except (ArithmeticError, KeyError, TypeError, ValueError):  # an unsound one must print too
        return "unknown"


def _choices(ledger: Ledger) -> str:
    def entry(name: str, length: int) -> str:
        if name not in ledger.weights:
            return f"{length:,} ({name})"
        weight = f"weight {_input(ledger.weights[name], up=False)}"
        return f"{length:,} ({name}, {weight})" if length > 1 else f"{name} ({weight})"

    return " × ".join(entry(*item) for item in ledger.choices.items())


def _compared(ledger: Ledger) -> str:
    return " × ".join(f"{length:,} ({name})" for name, length in ledger.compared.items())


def _part(name: str, c: Record) -> str:
    upper, choices, compared = c.side == "upper", _choices(c.ledger), _compared(c.ledger)
    risk = _input(c.empirical_risk, up=upper)
    if c.draws is not None and not c.parts:
        risk += f", corrected to {_corrected_digits(c)}"
    return (
        f"{name} {'≤' if upper else '≥'} {digits(c.bound, up=upper)} (from "
        f"{risk}, n {c.n:,}, KL {_input(c.kl, up=True)})"
        + (f", charged {choices}" if choices else "")
        + (f", compared {compared}" if compared else "")
    )


def as_text(certificate: Record) -> str:
    """Render a certificate's statement, figures and assumptions as plain text."""
    lines = [_wrap(statement(certificate), "", "")]
    lines += [
        _wrap(value, f"  {printable(label):<16} ", " " * 19) for label, value in _rows(certificate)
    ]
    assumed, remarks = _assumptions_and_remarks(certificate)
    lines += ["It assumes that:", *(_wrap(words, "  - ", "    ") for words in assumed)]
    return "\n".join([*lines, *(_wrap(words, "", "") for words in remarks)])


def _assumptions_and_remarks(certificate: Record) -> tuple[list[str], list[str]]:
    remarks = [words for words in certificate.assumptions if words.startswith(FOR_COMPARISON)]
    return [words for words in certificate.assumptions if words not in remarks], remarks


def printable(words: str) -> str:
    """Replace control and other unprintable characters with their escape sequences."""
    return "".join(ch if ch.isprintable() else ascii(ch)[1:-1] for ch in words)


def _wrap(words: str, first: str, rest: str) -> str:
    return textwrap.fill(printable(words), _WIDTH, initial_indent=first, subsequent_indent=rest)


def _markup(words: str) -> str:
    return escape(printable(words))


def as_html(certificate: Record) -> str:
    """Render a certificate's statement, figures and assumptions as HTML, for a notebook."""
    left = 'style="text-align:left"'
    rows = "".join(
        f"<tr><th {left}>{_markup(label)}</th><td {left}>{_markup(value)}</td></tr>"
        for label, value in _rows(certificate)
    )
    assumed, remarks = _assumptions_and_remarks(certificate)
    assumptions = "".join(f"<li>{_markup(words)}</li>" for words in assumed)
    beside = "".join(f"<p>{_markup(words)}</p>" for words in remarks)
    return (
        f"<div><p><strong>{_markup(statement(certificate))}</strong></p><table>{rows}</table>"
        f"<p>It assumes that:</p><ul>{assumptions}</ul>{beside}</div>"
    )
