"""What all bounds share: checked arguments on the way in, rounding and edge cases going out."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.arrays import check_arguments, poison
from pbjax._numerics.checks import AT_LEAST_ONE, KL, OPEN_UNIT, RISK, Domain
from pbjax._numerics.rounding import pad

RATIO = Domain("finite and above 1", lambda x: (x > 1) & (x < jnp.inf))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Statistics:
    """A bound's arguments in one floating type. An infinite KL is set aside until `finish`."""

    risk: Array
    kl: Array
    n: Array
    delta: Array
    options: dict[str, Array]
    valid: Array
    infinite_kl: Array

    def cost(self, log_factor: ArrayLike = 0.0) -> Array:
        """KL + ln(factor/δ), rounded up."""
        return pad(self.kl + log_factor - jnp.log(self.delta))

    def shared(self, ways: int) -> Self:
        """With δ divided among this many events: a power of two, so that nothing is rounded."""
        return dataclasses.replace(self, delta=self.delta / ways)

    def finish(self, bound: Array, *, trivial: ArrayLike = jnp.inf) -> Array:
        """`bound`, but `trivial` where KL is infinite and NaN where an argument is invalid."""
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
    """Check the four common arguments, and any numerical options with their domains."""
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
