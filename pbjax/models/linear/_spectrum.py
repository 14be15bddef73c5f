"""Features from the leading eigenvectors of a kernel matrix, for a prior that favours smoothness.

Each feature has a variance of about 1 on the landmarks. Its *level* is the logarithm of how much
of the kernel it carries, and a prior gives it a deviation that falls with that.

If the landmarks are rows that the bound does not count, any such prior is allowed. Landmarks from
the bound's own rows allow only the *round* prior, the kernel's Gaussian process. That one is the
same whatever the landmarks, which then only decide where the posterior can move.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax._jaxpr.compilation import jit_by_size
from pbjax.models._encoding import Encoder
from pbjax.models._gram import gram

_KNOTS = 64
_RADIUS = 100.0  # an outlier is brought in to here, where its distances keep their digits
_LEAST_SHARE = 1e-5  # of the largest eigenvalue. Smaller ones are mostly rounding error.
_LEADING = 32  # features, whose levels are scaled to average −1
_UNUSED = -30.0  # the level of a feature that is always 0
_FRIENDLESS = 0.01  # of the mean degree. It is added to each, so that outliers stay minor.
_STATIC = {"static": True}


class Scaling(NamedTuple):
    """An encoded column z becomes gain·z + rank_gain·(the rank of z among its knots)."""

    gain: Any
    rank_gain: Any
    knots: Any

    def __call__(self, encoded: Array) -> Array:
        if not self.knots.shape[1]:
            return self.gain * encoded
        return self.gain * encoded + self.rank_gain * _ranks(self.knots, encoded)


class Width(NamedTuple):
    """A kernel's γ. With `as_graph` at 1, it is normalised as in spectral clustering."""

    gamma: Any
    as_graph: Any = 0.0


# A wide kernel finds trends, and a narrow graph finds clusters.
WIDTHS = {
    "rbf": [*map(Width, (1 / 16, 1 / 4, 1.0, 2.0)), *(Width(g, 1.0) for g in (4.0, 8.0, 32.0))],
    "poly": [*map(Width, (1 / 8, 1 / 2, 2.0))],
    "linear": [Width(1.0)],
}


def scalings_to_try(kernel: str, encoder: Encoder, encoded: np.ndarray) -> list[Scaling]:
    """For standardised columns: those, the columns in their own units, and for "rbf" their ranks.

    Own units suit pixels and embeddings, and ranks suit columns with long tails.
    """
    ones, numbers = np.ones(encoded.shape[1]), len(encoder.gain)
    knots = np.quantile(encoded, np.linspace(0, 1, _KNOTS * (kernel == "rbf")), axis=0).T
    standard = Scaling(ones, 0 * ones, knots)
    with np.errstate(divide="ignore"):
        log_units = np.where(encoder.gain > 0, np.log(encoder.unit) - np.log(encoder.gain), -1e4)
    units = np.exp(log_units - log_units.max(initial=-1e4))
    units /= np.sqrt(np.mean(units**2)) if numbers else 1
    scalings = [standard, standard._replace(gain=np.concatenate([units, ones[numbers:]]))]
    if kernel == "rbf":
        scalings.append(Scaling(0 * ones, ones, knots))
    return [Scaling(*map(np.asarray, _of_variance_one(s, encoded))) for s in scalings]


def unscaled(columns: int) -> Scaling:
    """The scaling that changes nothing."""
    return Scaling(np.ones(columns), np.zeros(columns), np.zeros((columns, 0)))


@jit_by_size(1000)
def _of_variance_one(scaling: Scaling, encoded: Array) -> Scaling:
    size = jnp.sqrt(scaling(encoded).var(axis=0).sum())
    size = jnp.where(size > 1e-6, size, 1)
    return Scaling(scaling.gain / size, scaling.rank_gain / size, scaling.knots)


@functools.partial(jax.vmap, in_axes=(0, 1), out_axes=1)
def _ranks(knots: Array, values: Array) -> Array:
    """From −½ to ½. Equal values share the middle of their ranks."""

    def count(total: Array, knot: Array) -> tuple[Array, None]:
        return total + (values > knot) + (values >= knot), None

    total, _ = jax.lax.scan(count, jnp.zeros_like(values), knots, unroll=8)
    return total / (2 * len(knots)) - 0.5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Spectrum:
    """A map from encoded rows to features: (their similarities to landmarks)·projection − offset.

    Attributes:
        levels: One for each feature. For the round prior they are its log deviations.
        is_round: Whether the features leave a remainder of the kernel, which a draw also has.
    """

    kernel: str = dataclasses.field(metadata=_STATIC)
    scaling: Scaling
    width: Width
    landmarks: Any
    least_degree: Any = 1.0
    projection: Any = None
    offset: Any = None
    levels: Any = None
    is_round: bool = dataclasses.field(metadata=_STATIC, default=False)

    def __call__(self, encoded: Array) -> tuple[Array, Array]:
        """Each row's features after a constant 1, and the variance of the remainder."""
        points = self._points(encoded)
        similarities = self._normalised(gram(self.kernel, points, self.landmarks))
        features = jnp.matmul(similarities, self.projection, precision="highest") - self.offset
        remainder = jnp.zeros(len(points), points.dtype)
        if self.is_round:
            whole = jax.vmap(lambda x: gram(self.kernel, x[None], x[None])[0, 0])(points)
            remainder = jnp.maximum(whole - jnp.sum(features**2 * jnp.exp(2 * self.levels), 1), 0)
        return jnp.pad(features, [(0, 0), (1, 0)], constant_values=1), remainder

    def _points(self, encoded: Array) -> Array:
        points = self.scaling(encoded)
        if self.kernel != "linear":
            points /= jnp.maximum(1, jnp.linalg.norm(points, axis=1, keepdims=True) / _RADIUS)
        return points * jnp.sqrt(self.width.gamma)

    def _normalised(self, similarities: Array) -> Array:
        return similarities * self._row_factors(similarities)[:, None]

    def _row_factors(self, similarities: Array) -> Array:
        """For a graph, one over the root of each row's degree."""
        if self.kernel != "rbf":
            return jnp.ones(len(similarities), similarities.dtype)
        return (similarities.mean(axis=1) + self.least_degree) ** (-self.width.as_graph / 2)

    def _of_reserved_rows(self, matrix: Array, size: int) -> Self:
        """The principal axes of the landmarks' centred kernel matrix."""
        count = len(matrix)
        matrix *= 1 - self.width.as_graph * jnp.eye(count, dtype=matrix.dtype)
        draft = dataclasses.replace(self, least_degree=_FRIENDLESS * abs(matrix).mean() + 1e-12)
        factors = draft._row_factors(matrix)
        matrix *= factors * factors[:, None]
        means = matrix.mean(axis=0)
        values, vectors = _leading(matrix - means - means[:, None] + means.mean(), size)
        is_used = values > _LEAST_SHARE * jnp.maximum(values[0], abs(matrix).max() + 1e-9)
        values = jnp.where(is_used, values, 1)
        projection = (vectors - vectors.mean(axis=0)) * is_used / values * count**0.5
        levels = jnp.log(values / values[0])
        leading = jnp.sum((levels * is_used)[:_LEADING]) / jnp.maximum(1, is_used[:_LEADING].sum())
        return dataclasses.replace(
            draft,
            projection=factors[:, None] * projection,
            offset=jnp.matmul(means, projection, precision="highest"),
            levels=jnp.where(is_used, levels / jnp.maximum(-leading, 1e-3), _UNUSED),
        )

    def _of_any_rows(self, matrix: Array, size: int) -> Self:
        """Independent coordinates of the round prior.

        Each eigenvalue is raised, far past its rounding error. That stands for noise on the
        landmarks' values, and keeps the remainder a variance.
        """
        values, vectors = _leading(matrix, size)
        values = jnp.maximum(values, 0) + _LEAST_SHARE * values[0] + 1e-12
        return dataclasses.replace(
            self,
            projection=vectors / values * len(matrix) ** 0.5,
            offset=jnp.zeros_like(values),
            levels=jnp.log(values / len(matrix)) / 2,
        )


@jit_by_size(100_000, static_argnames=("kernel", "size", "is_round"))
def spectrum_of(
    encoded: Array, scaling: Scaling, width: Width, *, kernel: str, size: int, is_round: bool
) -> Spectrum:
    """At most `size` features, with these rows as the landmarks."""
    draft = Spectrum(kernel, scaling, width, None, is_round=is_round)
    draft = dataclasses.replace(draft, landmarks=draft._points(encoded))
    matrix = gram(kernel, draft.landmarks, draft.landmarks)
    if kernel == "linear":
        size = max(1, min(size, encoded.shape[1]))
    spectrum = (draft._of_any_rows if is_round else draft._of_reserved_rows)(matrix, size)
    if kernel != "linear":
        return spectrum
    # The axes themselves can stand in for the landmarks, which are then not needed or stored.
    axes = jnp.matmul(spectrum.projection.T, spectrum.landmarks, precision="highest")
    return dataclasses.replace(
        spectrum, landmarks=axes, projection=jnp.eye(len(axes), dtype=axes.dtype)
    )


def _leading(matrix: Array, size: int) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(matrix)
    return values[::-1][:size], vectors[:, ::-1][:, :size]
