"""A normal prediction that is clipped to [0, 1], in closed form, for a noise of at most 0.1."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtr

from pbjax._numerics.special import normal_tail

_FAR = 40  # standard deviations, past which the tail is 0 in float64


def clipped_mean(centre: np.ndarray, noise: float) -> np.ndarray:
    """E clip(centre + noise·z, 0, 1)."""

    def above(x: np.ndarray) -> np.ndarray:
        return x * ndtr(x / noise) + noise * np.exp(-((x / noise) ** 2) / 2) / math.sqrt(
            2 * math.pi
        )

    centre = np.clip(centre, -_FAR * noise, 1 + _FAR * noise)
    return above(centre) - above(centre - 1)


def error_moment(centre: Array, noise: Array, target: Array, power: int) -> Array:
    """E |clip(centre + noise·z, 0, 1) − target|^power, for a target in [0, 1]."""
    bias = jnp.clip(centre, -_FAR * noise, 1 + _FAR * noise) - target
    moment = _over(bias, noise, 1 - target, power) + _over(-bias, noise, target, power)
    return jnp.where(moment > 0, moment, 0)


def _over(bias: Array, noise: Array, most: Array, power: int) -> Array:
    """E clip(r, 0, most)^power for r ~ N(bias, noise²), by integrating by parts."""
    start, end = -bias / noise, (most - bias) / noise
    at_start, at_end = (noise * jnp.exp(-(z**2) / 2) / math.sqrt(2 * math.pi) for z in (start, end))
    before = normal_tail(start) - normal_tail(end)
    inside = bias * before + at_start - at_end
    for k in range(1, power):
        before, inside = inside, bias * inside + k * noise**2 * before - most**k * at_end
    return inside + most**power * normal_tail(end)
