"""The last steps of `coin_betting` and `finite_alphabet`: centre + stake·(1 − e^−c).

Each bound is the minimum of a dual problem over numbers ν. Any ν gives a valid bound, which depends
on the losses only through a *centre* and a *stake*. A certificate records those two numbers.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pbjax._numerics.checks import NON_NEGATIVE
from pbjax._numerics.rounding import pad
from pbjax._numerics.special import one_minus_exp
from pbjax.bounds._statistics import Statistics, statistics

Radius = Callable[[Statistics], Array]


def bound_from_stake(
    risk: ArrayLike,
    centre: ArrayLike,
    stake: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    radius: Radius,
) -> Array:
    """centre + stake·(1 − e^−c), rounded up. `radius` computes c from the checked arguments."""
    s = statistics(risk, kl, n, delta, centre=(centre, NON_NEGATIVE), stake=(stake, NON_NEGATIVE))
    gap = s.options["stake"] * one_minus_exp(radius(s))
    return s.finish(pad(s.options["centre"] + gap), trivial=1)


def bisect_log_gap(is_low: Callable[[Array], Array], c: Array, *, least: int, steps: int) -> Array:
    """Bisect from `least` to ln(1 + 1/√c) for the log of the gap between ν and the losses."""

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        is_below = is_low(middle)
        return jnp.where(is_below, middle, ends[0]), jnp.where(is_below, ends[1], middle)

    ends = jnp.full_like(c, least), jnp.log1p(1 / jnp.sqrt(c))
    return lax.fori_loop(0, steps, halve, ends)[0]
