"""Features from a kernel matrix's leading eigenvectors, and Gaussian posteriors over their weights.

Each feature has a variance of about 1 on the landmarks. Its *level* is the logarithm of how much
of the kernel it carries, and a prior gives it a standard deviation that falls with its level.

If the landmarks are rows that the bound does not count, any such prior is allowed. Landmarks from
the bound's own rows allow only the *round* prior, which is the kernel's Gaussian process. That
prior is the same whatever the landmarks, which then only decide where the posterior can move.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import helmert

from pbjax._numerics.reduction import blocks
from pbjax.models._encoding import Encoder, Inputs
from pbjax.models._kernels import Kernel
from pbjax.posteriors import Gaussian

ROWS_AT_ONCE = 1024
_KNOTS = 64
_RADIUS = 100.0  # an outlier is brought in to here, where its distances keep their digits
_LEAST_SHARE = 1e-5  # of the largest eigenvalue. Smaller ones are mostly rounding error.
_LEADING = 32  # features, whose levels are scaled to average −1
_UNUSED = -30.0  # the level of a feature that is always 0
_FRIENDLESS = 0.01  # of the mean degree. It is added to each degree, so that outliers stay minor.


class Scaling(NamedTuple):
    """A rescaling of each column z to gain·z + rank_gain·(z's quantile among `knots` − ½)."""

    gain: Any
    rank_gain: Any
    knots: Any

    def __call__(self, encoded: np.ndarray) -> np.ndarray:
        scaled = self.gain * encoded
        for k in np.flatnonzero(self.rank_gain):
            knots, values = self.knots[k], encoded[:, k]
            # Equal values share the middle of their ranks.
            ranks = knots.searchsorted(values, "left") + knots.searchsorted(values, "right")
            scaled[:, k] += self.rank_gain[k] * (ranks / (2 * len(knots)) - 0.5)
        return scaled


class Width(NamedTuple):
    """A kernel's inverse width γ. `as_graph`=1 normalises it by degree, like a graph's weights."""

    gamma: Any
    as_graph: Any = 0.0


# A wide kernel finds trends, and a narrow graph finds clusters.
WIDTHS = {
    "rbf": [*map(Width, (1 / 16, 1 / 4, 1.0, 2.0)), *(Width(g, 1.0) for g in (4.0, 8.0, 32.0))],
    "poly": [*map(Width, (1 / 8, 1 / 2, 2.0))],
    "linear": [Width(1.0)],
}


def scalings_to_try(kernel: str, encoder: Encoder, encoded: np.ndarray) -> list[Scaling]:
    """The candidate input scalings: standardised, original units, and for "rbf" ranks.

    Original units suit pixels and embeddings, and ranks suit columns with long tails.
    """
    ones, numbers = np.ones(encoded.shape[1]), len(encoder.gain)
    knots = np.quantile(encoded, np.linspace(0, 1, _KNOTS * (kernel == "rbf")), axis=0).T
    with np.errstate(divide="ignore"):
        log_units = np.where(encoder.gain > 0, np.log(encoder.unit) - np.log(encoder.gain), -1e4)
    units = np.exp(log_units - log_units.max(initial=-1e4))
    units /= np.sqrt(np.mean(units**2)) if numbers else 1

    def of_variance_one(gain: np.ndarray, rank_gain: np.ndarray) -> Scaling:
        size = np.sqrt(Scaling(gain, rank_gain, knots)(encoded).var(axis=0).sum())
        size = size if size > 1e-6 else 1
        return Scaling(gain / size, rank_gain / size, knots)

    gains = [(ones, 0 * ones), (np.append(units, ones[numbers:]), 0 * ones), (0 * ones, ones)]
    return [of_variance_one(*pair) for pair in gains[: 3 if kernel == "rbf" else 2]]


@dataclasses.dataclass(frozen=True)
class Spectrum:
    """A map from encoded rows to kernel eigenfeatures: κ(rows, landmarks)·projection − offset.

    Attributes:
        levels: Each feature's scaled log eigenvalue, or if `is_round` its prior log standard
            deviation.
        is_round: Whether the prior is isotropic in the kernel's feature space. A drawn score then
            also has the variance that these features leave unexplained.
    """

    kernel: str
    scaling: Scaling
    width: Width
    landmarks: Any = None
    least_degree: Any = 1.0
    projection: Any = None
    offset: Any = None
    levels: Any = None
    is_round: bool = False

    def fitted(self, encoded: np.ndarray, size: int) -> Self:
        """Fit the map to at most `size` eigenfeatures, with the `encoded` rows as landmarks."""
        kernel, points = self.kernel, self.points(encoded)
        draft = dataclasses.replace(self, landmarks=points)
        matrix = Kernel(kernel, constant=0.0)(points, points)
        size = max(1, min(size, encoded.shape[1])) if kernel == "linear" else size
        with_axes = draft._with_round_axes if self.is_round else draft._with_principal_axes
        found = with_axes(matrix, size)
        if kernel != "linear":
            return found
        # The axes themselves can stand in for the landmarks, which are then not needed or stored.
        axes = found.projection.T @ points
        return dataclasses.replace(found, landmarks=axes, projection=np.eye(len(axes)))

    def __call__(self, encoded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the features, with a constant 1 first, and each row's unexplained variance."""
        points, kernel = self.points(encoded), Kernel(self.kernel, constant=0.0)
        similarities, remainder = kernel(points, self.landmarks), np.zeros(len(points))
        features = similarities @ self.projection * self._row_factors(similarities) - self.offset
        if self.is_round:
            explained = features**2 @ np.exp(2 * self.levels)
            remainder = np.maximum(kernel.diagonal(points) - explained, 0)
        return np.insert(features, 0, 1, axis=1), remainder

    def points(self, encoded: np.ndarray) -> np.ndarray:
        """Rescale encoded rows, so that a kernel with γ = 1 on them has the chosen width."""
        points = self.scaling(encoded)
        if self.kernel != "linear":
            points /= np.maximum(1, np.linalg.norm(points, axis=1, keepdims=True) / _RADIUS)
        return points * np.sqrt(self.width.gamma)

    def _row_factors(self, similarities: np.ndarray) -> np.ndarray:
        """Each row's kernel normalisation: 1/√degree as in spectral clustering if on, or else 1."""
        degrees = similarities.mean(axis=1, keepdims=True) + self.least_degree
        return degrees ** (-self.width.as_graph / 2)

    def _with_principal_axes(self, matrix: np.ndarray, size: int) -> Self:
        """Return this feature map fitted by kernel PCA of the landmarks' kernel `matrix`."""
        matrix *= 1 - self.width.as_graph * np.eye(len(matrix))
        draft = dataclasses.replace(self, least_degree=_FRIENDLESS * abs(matrix).mean() + 1e-12)
        factors = draft._row_factors(matrix)
        matrix *= factors * factors.T
        means = matrix.mean(axis=0)
        values, vectors = _leading(matrix - means - means[:, None] + means.mean(), size)
        is_used = values > _LEAST_SHARE * max(values[0], abs(matrix).max() + 1e-9)
        values = np.where(is_used, values, 1)
        axes = (vectors - vectors.mean(axis=0)) * is_used / values * len(matrix) ** 0.5
        levels = np.log(values / values[0])
        leading = np.sum((levels * is_used)[:_LEADING]) / max(1, is_used[:_LEADING].sum())
        levels = np.where(is_used, levels / max(-leading, 1e-3), _UNUSED)
        return dataclasses.replace(
            draft, projection=factors * axes, offset=means @ axes, levels=levels
        )

    def _with_round_axes(self, matrix: np.ndarray, size: int) -> Self:
        """Return this feature map fitted so that the kernel's GP prior has independent weights.

        Each eigenvalue is raised far past its rounding error. That acts as noise on the landmarks'
        values, and keeps the variance that the features leave unexplained nonnegative.
        """
        values, vectors = _leading(matrix, size)
        values = np.maximum(values, 0) + _LEAST_SHARE * values[0] + 1e-12
        axes, levels = vectors / values * len(matrix) ** 0.5, np.log(values / len(matrix)) / 2
        return dataclasses.replace(self, projection=axes, offset=0 * values, levels=levels)


def _leading(matrix: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = np.linalg.eigh(matrix)
    return values[::-1][:size], vectors[:, ::-1][:, :size]


class ClassWeights(NamedTuple):
    """Normal weights for K classes, which share one covariance.

    What all classes' scores have in common changes no prediction, and so stays as in the prior.
    That leaves K − 1 columns of weights, for Helmert's contrasts between the classes. Each column
    is its mean plus exp(log_scale)·(I + mixing)·(standard normal noise).

    Attributes:
        mean: A row for each feature, and K − 1 columns.
        log_scale: One for each feature.
        mixing: A square for the first few features, of which only the part below the diagonal is
            read. It lets them covary, and leaves the determinant as it is.
    """

    mean: Any
    log_scale: Any
    mixing: Any

    @jax.jit
    def kl(self, prior: Gaussian) -> Array:
        """The KL divergence to a prior with one scale for all weights."""
        diagonal = Gaussian(self.mean, jnp.broadcast_to(self.log_scale[:, None], self.mean.shape))
        scales = jnp.exp(self.log_scale[: len(self.mixing), None] - prior.log_scale)
        mixed = jnp.sum((scales * jnp.tril(self.mixing, -1)) ** 2)
        return diagonal.kl(prior) + self.mean.shape[1] * mixed / 2

    def standard_scores(self, units: Any, features: Any, remainder: Any) -> Any:
        """Each class's mean score, in standard deviations of a drawn score, in NumPy or JAX.

        Args:
            units: Each feature's multiplier, which is the prior standard deviation of its weight.
            features: A row for each example.
            remainder: For each example, a variance that the weights do not account for.
        """
        spread = self.spread(units, features, remainder)
        contrasts = features @ (units[:, None] * self.mean) / spread
        return contrasts @ helmert(self.mean.shape[1] + 1)

    def spread(self, units: Any, features: Any, remainder: Any) -> Any:
        """A column of each row's standard deviation of a drawn score, as in `standard_scores`."""
        xp, first = features.__array_namespace__(), len(self.mixing)
        scales = units * xp.exp(self.log_scale)
        factor = scales[:first, None] * (xp.eye(first) + xp.tril(self.mixing, -1))
        variance = features**2 @ xp.where(xp.arange(len(scales)) < first, 0, scales**2)
        variance += remainder + xp.sum((features[:, :first] @ factor) ** 2, axis=1)
        return xp.sqrt(variance)[:, None]


@dataclasses.dataclass(frozen=True, eq=False)
class SpectralMachine:
    """A trained classifier: its encoder, spectral feature map and posterior over weights."""

    encoder: Encoder
    spectrum: Spectrum
    units: np.ndarray
    weights: ClassWeights

    def scores(self, rows: Inputs, *, standard: bool = True) -> np.ndarray:
        """Each class's mean score in float64, scaled so that a draw adds N(0, 1) noise."""
        return np.vstack([self.weights.standard_scores(self.units, *x) for x in self._blocks(rows)])

    def standard_features(self, rows: Inputs) -> np.ndarray:
        """The features in float32, each row's divided by the standard deviation of its scores."""
        spread = functools.partial(self.weights.spread, self.units)
        return np.vstack([np.float32(x[0] / spread(*x)) for x in self._blocks(rows)])

    def _blocks(self, rows: Inputs) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for block in blocks(max(1, len(rows)), ROWS_AT_ONCE):
            yield self.spectrum(self.encoder(rows[block]))
