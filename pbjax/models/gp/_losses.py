"""The losses of a drawn function, each with its mean over a Gaussian f(x) in closed form."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax._numerics.checks import Domain, one_of, scalar
from pbjax._numerics.special import normal_tail
from pbjax.certificates import Quantity, error_rate
from pbjax.models._regression import POWERS, error_moment, mean_error
from pbjax.models.gp._process import Process

BAND, INVERTED_GAUSSIAN, SIGN = "band", "inverted_gaussian", "sign"
REGRESSION_LOSSES = (BAND, INVERTED_GAUSSIAN, *POWERS)

# What a Gibbs bound is multiplied by to cover the posterior's mean. Half of the noise moves a
# prediction further from its target, which gives 2. For a residual of r widths, no noise takes the
# inverted Gaussian's mean below 1 − 1/(r√(2e)), nor below the loss at r if r² ≤ ½. The largest
# ratio of the loss 1 − exp(−r²) to that is 1.2632, near r = 1.7.
FACTORS = {SIGN: 2.0, BAND: 2.0, INVERTED_GAUSSIAN: 1.264}
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)
_FAR = 1e100  # so that a square stays finite
# The variance of a squared error has the fourth power of this size.
_SIZE = Domain("from 1e-70 to 1e70 (if y is not, rescale it)", lambda x: (x >= 1e-70) & (x <= 1e70))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss for a Gaussian process, given by its name and its band width or target range.

    Attributes:
        width: The band, or the length of the target's range.
        low: The low end of the target's range, for the losses that clip a prediction to it.
    """

    name: str = dataclasses.field(metadata={"static": True})
    width: Any = 1.0
    low: Any = 0.0

    @classmethod
    def of_regression(cls, name: str, band: float | None, ends: tuple[float, float] | None) -> Self:
        """Build a regression loss. Raises if a band or range is missing, or a band unused."""
        one_of("loss", name, REGRESSION_LOSSES)
        if name not in POWERS:
            if band is None:
                raise ValueError(f"loss={name!r} needs band, its width in the target's units")
            return cls(name, scalar("band", band, _SIZE))
        if band is not None:
            raise ValueError(f"loss={name!r} takes no band: pass loss='band'")
        if ends is None:
            raise ValueError(f"loss={name!r} needs target_range, known without seeing these rows")
        width = scalar("the length of the target's range", ends[1] - ends[0], _SIZE)
        return cls(name, width, ends[0])

    @property
    def is_clipped(self) -> bool:
        """Whether predictions are clipped to the target's range."""
        return self.name in POWERS

    def default_prior(self, kernel: str, variance: float) -> Process:
        """The default prior, scaled to the loss's width and the inputs' total `variance`."""
        if self.name == SIGN:
            return Process(kernel, length=variance**0.5)
        half = self.width / 2
        amplitude, mean = (half, self.low + half) if self.is_clipped else (4 * self.width, 0.0)
        return Process(kernel, length=2 * variance**0.5, amplitude=amplitude, mean=mean)

    @jax.jit
    def expected(self, mean: Array, deviation: Array, y: Array) -> Array:
        """Each row's mean loss in [0, 1], for f(x) of this mean and standard deviation."""
        if self.name == SIGN:
            return normal_tail(y * mean / deviation)
        if self.is_clipped:
            return self.moment(mean, deviation, y, POWERS[self.name])
        r, s = jnp.clip((y - mean) / self.width, -_FAR, _FAR), deviation / self.width
        if self.name == BAND:
            return normal_tail((1 - r) / s) + normal_tail((1 + r) / s)
        return -jnp.expm1(-(r**2) / (1 + 2 * s**2) - jnp.log1p(2 * s**2) / 2)

    @functools.partial(jax.jit, static_argnames="power")
    def moment(self, mean: Array, deviation: Array, y: Any, power: int) -> Array:
        """E |clipped f − y|^power, for a range that is scaled to a length of 1."""
        centre, target = (mean - self.low) / self.width, (y - self.low) / self.width
        s = deviation / self.width
        # The closed form cancels for a wide Gaussian, where quadrature is exact to rounding.
        is_wide = s > 1
        narrow = error_moment(centre, jnp.where(is_wide, 1, s), target, power)
        above = _integrated_tail(centre - target, s, 1 - target, power)
        below = _integrated_tail(target - centre, s, target, power)
        return jnp.where(is_wide, above + below, narrow)

    def quantity(self, *, grouped: bool) -> Quantity:
        """What a certificate of this loss bounds."""
        per_group = " per group" * grouped
        if self.name == SIGN:
            return error_rate(per_group.strip())
        if self.name == BAND:
            name = f"miss rate{per_group} (errors beyond ±{self.width!r})"
            return Quantity(name, is_error_rate=True)
        if self.name == INVERTED_GAUSSIAN:
            return Quantity(f"mean loss 1 − exp(−(error/{self.width!r})²){per_group}")
        return mean_error(self.name, self.width, grouped)


def _integrated_tail(bias: Array, s: Array, most: Any, power: int) -> Array:
    """E clip(r, 0, most)^power for r ~ N(bias, s²), as the integral of P(r > u) by d(u^power)."""
    u = jnp.asarray(most)[..., None] * (_NODES + 1) / 2
    tails = normal_tail((u - bias[..., None]) / s[..., None])
    return most / 2 * jnp.sum(_WEIGHTS * power * u ** (power - 1) * tails, axis=-1)
