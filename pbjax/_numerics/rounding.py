"""Outward rounding of arrays, of exact fractions and of printed digits."""

import decimal
import math
from fractions import Fraction
from typing import Any


def pad(x: Any, ulps: float = 16) -> Any:
    """Raise a non-negative `x` by `ulps` machine epsilons, relatively, to cover rounding errors."""
    return x * (1 + ulps * float(x.__array_namespace__().finfo(x.dtype).eps))


def pad_signed(x: Any, ulps: float = 16) -> Any:
    """Like `pad`, for an `x` of either sign."""
    return x + (pad(abs(x), ulps) - abs(x))


def float_above(exact: Fraction) -> float:
    """The smallest float that is not below `exact`."""
    nearest = float(exact)
    return nearest if nearest >= exact else math.nextafter(nearest, math.inf)


def float_below(exact: Fraction) -> float:
    """The largest float that is not above `exact`."""
    return 0.0 - float_above(-exact)  # never −0, which a vacuous bound would print


def digits(value: float, *, up: bool, significant: int = 4, percent: bool = False) -> str:
    """Format `value` to a few significant digits, rounded up or down."""
    if not math.isfinite(value):
        return str(value)
    rounding = decimal.ROUND_CEILING if up else decimal.ROUND_FLOOR
    context = decimal.Context(prec=significant, rounding=rounding)
    rounded = context.create_decimal(repr(float(value))).scaleb(2 if percent else 0).normalize()
    return f"{rounded:{'f' if -7 < rounded.adjusted() < 16 else 'e'}}{'%' if percent else ''}"


def confidence(delta: float) -> str:
    """Format 1 − δ as a percentage, rounded down, and so never as 100%."""
    context = decimal.Context(prec=10, rounding=decimal.ROUND_FLOOR)
    return f"{context.subtract(1, decimal.Decimal(repr(delta))).scaleb(2).normalize():f}%"
