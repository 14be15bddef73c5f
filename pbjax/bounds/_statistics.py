"""What the bounds share: checked arguments, edge cases, and grids for a tuned parameter."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pbjax._numerics.arrays import check_arguments, poison
from pbjax._numerics.checks import AT_LEAST_ONE, KL, OPEN_UNIT, RISK, Domain
from pbjax._numerics.rounding import pad
from pbjax._numerics.special import at_most, exp_remainder, safe_sqrt

RATIO = Domain("finite and above 1", lambda x: (x > 1) & (x < jnp.inf))
Form = Literal["exact", "grid", "closed"]
_E2 = math.e - 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Statistics:
    """A bound's checked arguments, in one floating-point type.

    Attributes:
        kl: The KL, with 0 in place of ∞ so that the arithmetic and its gradient stay finite.
        options: The bound's further numerical arguments, by name.
        valid: Where all arguments are in range. A traced argument cannot raise an error.
        infinite_kl: Where the KL was infinite.
    """

    risk: Array
    kl: Array
    n: Array
    delta: Array
    options: dict[str, Array]
    valid: Array
    infinite_kl: Array

    def cost(self, log_factor: ArrayLike = 0.0) -> Array:
        """Return the bound's complexity term, KL + `log_factor` + ln(1/δ), rounded up."""
        return pad(self.kl + log_factor - jnp.log(self.delta))

    def shared(self, ways: int) -> Self:
        """Return a copy with δ divided by `ways`. Give a power of 2, so that nothing is rounded."""
        return dataclasses.replace(self, delta=self.delta / ways)

    def finish(self, bound: Array, *, trivial: ArrayLike = jnp.inf) -> Array:
        """Return `bound`, but `trivial` where the KL is infinite and NaN for invalid arguments."""
        return _finish(bound, trivial, self.infinite_kl, self.valid)


@jax.jit
def _finish(bound: Array, trivial: ArrayLike, infinite_kl: Array, valid: Array) -> Array:
    return poison(jnp.where(infinite_kl, trivial, bound), valid)


def statistics(
    risk: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    risks: Domain = RISK,
    **options: tuple[ArrayLike, Domain],
) -> Statistics:
    """Check a bound's risk, KL, n, δ and other numerical arguments, and return `Statistics`.

    Args:
        risks: The values that `risk` may take.
        options: For each other argument, its value and the values that it may take.
    """
    (risk, kl, n, delta, *rest), valid = check_arguments(
        risk=(risk, risks),
        kl=(kl, KL),
        n=(n, AT_LEAST_ONE),
        delta=(delta, OPEN_UNIT),
        **options,
    )
    finite, infinite = _finite_part(kl)
    named = dict(zip(options, rest, strict=True))
    return Statistics(risk, finite, n, delta, named, valid, infinite)


@jax.jit
def _finite_part(kl: Array) -> tuple[Array, Array]:
    return jnp.where(kl == jnp.inf, 0, kl), kl == jnp.inf


class GeometricGrid(NamedTuple):
    """A grid for tuning a bound's parameter: exp(log_first)·ratio^j, for j from 0 to `last`.

    A bound may use whichever point is best on the data, if it adds `price` to the KL.
    """

    log_first: Array
    last: Array
    ratio: Array
    price: Array

    @classmethod
    def upward(cls, log_first: Array, log_end: ArrayLike, ratio: Array) -> Self:
        """Build the grid from exp(log_first) up to at least exp(log_end), splitting δ equally."""
        last = jnp.maximum(0, jnp.ceil((log_end - log_first) / jnp.log(ratio)))
        return cls(log_first, last, ratio, jnp.log1p(last))

    @classmethod
    def endless(cls, log_first: Array, log_end: ArrayLike, ratio: Array, unit: ArrayLike) -> Self:
        """Return part of an infinite grid that does not depend on n, for a time-uniform bound.

        The whole grid is exp(log_end)·ratio^−j for j = 0, 1, …, with the share 1/((j + 1)(j + 2))
        of δ. It never changes, so Ville's inequality covers every n at once. The result holds its
        points times `unit`, from about exp(log_first) up to at most exp(log_end).
        """
        log_ratio, log_unit = jnp.log(ratio), jnp.log(unit)
        top = jnp.maximum(0, jnp.ceil(log_unit / log_ratio))
        bottom = jnp.maximum(top, jnp.ceil((log_end + log_unit - log_first) / log_ratio))
        price = jnp.log((bottom + 1) * (bottom + 2))
        return cls(log_end + log_unit - bottom * log_ratio, bottom - top, ratio, price)

    def least(self, gap: Callable[[Array], Array], ideal: Array) -> Array:
        """Return the grid's minimum of `gap`, a function that falls until `ideal`, then rises."""
        log_ratio = jnp.log(self.ratio)
        nearest = jnp.round(lax.stop_gradient((jnp.log(ideal) - self.log_first) / log_ratio))
        places = [jnp.clip(nearest + step, 0, self.last) for step in (-1, 0, 1)]
        gaps = [gap(jnp.exp(self.log_first + j * log_ratio)) for j in places]
        return functools.reduce(at_most, gaps)


def bernstein_start(s: Statistics, max_variance: ArrayLike) -> Array:
    """The log of the best λ in Bernstein's bound at the largest variance and a KL of 0.

    No smaller λ is ever better, so a grid can start there.
    """
    return jnp.log(-jnp.log(s.delta) / (_E2 * max_variance * s.n)) / 2


def bernstein_gap(cost: Array, variance: Array, grid: GeometricGrid, form: Form) -> Array:
    """Minimise Bernstein's gap g(λ)·variance + cost/λ over the grid, with λ capped at 1.

    No loss may fall more than 1 below its expectation. With `form="closed"` the result is a
    closed-form upper bound on that minimum.
    """
    if form == "closed":
        root = (1 + grid.ratio) * safe_sqrt(_E2 * variance * cost)
        return jnp.where(cost <= _E2 * variance, root, 2 * cost)

    ideal = jnp.minimum(1, jnp.sqrt(cost / (_E2 * variance)))
    for _ in range(6 * (form == "exact")):  # the root of variance·(λe^λ − e^λ + 1) = cost
        series = 1 / 2 + ideal * (1 / 3 + ideal * (1 / 8 + ideal / 24))
        ideal = jnp.minimum(1, jnp.sqrt(cost / (series * variance)))
    return grid.least(lambda lam: bernstein_at(at_most(lam, 1), cost, variance, form), ideal)


def bernstein_at(lam: Array, cost: Array, variance: Array, form: Form) -> Array:
    """Bernstein's excess over the risk, g(λ)·variance + cost/λ, with g as in `bernstein`."""
    return (_E2 * lam if form == "grid" else exp_remainder(lam) / lam) * variance + cost / lam
