"""A Gaussian posterior with learned variances, over the weights of a spectrum's features."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import helmert

from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import blocks, capacity
from pbjax.models._encoding import Encoder, Inputs
from pbjax.models._fitting import pad_to
from pbjax.models.linear._spectrum import Spectrum
from pbjax.posteriors import Gaussian

_ROWS_AT_ONCE = 2048


class ClassWeights(NamedTuple):
    """Normal weights for K classes, which share one covariance.

    What all classes' scores have in common changes no prediction, and so stays as in the prior.
    That leaves K − 1 columns of weights, for orthonormal contrasts between the classes. Each is its
    mean plus exp(log_scale)·(I + mixing)·(standard normal noise).

    Attributes:
        mean: A row for each feature, and K − 1 columns.
        log_scale: One for each feature.
        mixing: A square for the first few features, of which only the part below the diagonal is
            read. It lets them covary, and leaves the determinant as it is.
    """

    mean: Any
    log_scale: Any
    mixing: Any

    def kl(self, prior: Gaussian) -> Array:
        """To a prior with one scale for all weights."""
        diagonal = Gaussian(self.mean, jnp.broadcast_to(self.log_scale[:, None], self.mean.shape))
        mixed = jnp.tril(self._factor(), -1) * jnp.exp(-prior.log_scale)
        return diagonal.kl(prior) + self.mean.shape[1] * jnp.sum(mixed**2) / 2

    def standard_scores(self, units: Array, features: Array, remainder: Array) -> Array:
        """Each class's mean score, in deviations of a drawn score.

        Args:
            units: What each feature is multiplied by, which is the prior's preference for it.
            features: A row for each example.
            remainder: For each example, a variance that the weights do not account for.
        """
        first = len(self.mixing)
        variances = (units * jnp.exp(self.log_scale)).at[:first].set(0) ** 2
        mixed = features[:, :first] @ (units[:first, None] * self._factor())
        variance = remainder + features**2 @ variances + jnp.sum(mixed**2, axis=1)
        contrasts = features @ (units[:, None] * self.mean) * jax.lax.rsqrt(variance)[:, None]
        return contrasts @ class_contrasts(self.mean.shape[1] + 1, contrasts.dtype)

    def _factor(self) -> Array:
        """The Cholesky factor of the first features' covariance."""
        first = len(self.mixing)
        unit_diagonal = jnp.eye(first, dtype=self.mixing.dtype) + jnp.tril(self.mixing, -1)
        return jnp.exp(self.log_scale[:first, None]) * unit_diagonal


def class_contrasts(classes: int, dtype: Any) -> np.ndarray:
    """K − 1 orthonormal rows of K entries, each of which sums to 0."""
    return helmert(classes).astype(dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class SpectralMachine:
    """A trained posterior, with all that turns a table's rows into its scores."""

    encoder: Encoder
    spectrum: Spectrum
    units: np.ndarray
    weights: ClassWeights

    def scores(self, rows: Inputs, *, standard: bool = True) -> np.ndarray:
        """The standard scores, in float64. A drawn classifier adds standard normal noise."""
        score = functools.partial(_scores, self.spectrum, self.units, self.weights)
        return in_blocks(score, self.encoder, rows)


@jax.jit
def _scores(spectrum: Spectrum, units: Array, weights: ClassWeights, encoded: Array) -> Array:
    return weights.standard_scores(units, *spectrum(encoded))


def in_blocks(fn: Any, encoder: Encoder, rows: Inputs) -> Any:
    """What `fn` gives for the encoded rows, in float64 and a padded block at a time."""
    size, parts = min(_ROWS_AT_ONCE, capacity(len(rows), 256)), []
    with float64():
        for block in blocks(max(1, len(rows)), size):
            parts.append(jax.device_get(fn(pad_to(encoder(rows[block]), size))))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(rows)], *parts)
