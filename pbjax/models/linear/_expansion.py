"""Functions in a kernel's feature space, and orthonormal coordinates in which to learn them."""

import dataclasses
from typing import Annotated, Any, Self

import numpy as np
from scipy import linalg

from pbjax._numerics import dense
from pbjax._numerics.reduction import blocks
from pbjax.models._encoding import Encoder
from pbjax.models.linear._kernels import AnyKernel, Kernel, KernelProbe, PrecomputedKernel
from pbjax.storage import (
    Variants,
)

_CELLS_PER_BLOCK = 1 << 20
_KERNEL_ERROR = 1e-13  # the most that rounding moves κ(x, z), as a share of √(κ(x, x)·κ(z, z))
_RANK_TOLERANCE = 1e-8


@dataclasses.dataclass(frozen=True, eq=False)
class Expansion:
    """f(x) = Σⱼ coefficients[j]·κ(landmarks[j], x) + bias, or an array of such functions.

    It is the mean of a Gaussian posterior. The noise around it lives in the kernel's whole feature
    space, whatever the landmarks span. So a posterior may choose its landmarks freely, and few of
    them cost accuracy but not validity.

    Attributes:
        coefficients: A row for each landmark. Any further axes run over the functions, such as one
            for each class. `bias` and `intercept` broadcast against those axes.
        intercept: The size β of a constant feature, whose weight bias/β carries the bias.
        encoder: What turns the rows of a table into points. The landmarks are points already.
    """

    kernel: Annotated[
        AnyKernel, Variants(named=Kernel, function=KernelProbe, precomputed=PrecomputedKernel)
    ]
    landmarks: np.ndarray
    coefficients: np.ndarray
    bias: float | np.ndarray = 0.0
    intercept: float | np.ndarray = 0.0
    encoder: Encoder | None = None

    def __post_init__(self) -> None:
        if self.coefficients.shape[0] != self.landmarks.shape[0]:
            raise ValueError("its landmarks and coefficients do not match")

    def points(self, rows: Any) -> np.ndarray:
        """The rows as the kernel sees them."""
        return rows if self.encoder is None else self.encoder(rows)

    def scores(self, rows: Any, *, standard: bool = False) -> np.ndarray:
        """f on each row, a block of rows at a time.

        Args:
            rows: A table if there is an encoder, and otherwise points.
            standard: Divide by √(κ(x, x) + β²), a score's deviation under standard normal noise.
        """
        used, sums = self.pruned(), np.empty((len(rows), *self.coefficients.shape[1:]))
        diagonal = np.empty(len(rows))
        for block in blocks(len(rows), max(64, _CELLS_PER_BLOCK // max(1, *used.landmarks.shape))):
            points = self.points(rows[block])
            sums[block] = np.tensordot(self.kernel(points, used.landmarks), used.coefficients, 1)
            diagonal[block] = self.kernel.diagonal(points) if standard else 1
        if not standard:
            return sums + self.bias
        diagonal = diagonal.reshape(-1, *[1] * (sums.ndim - 1))
        return (sums + self.bias) / np.sqrt(diagonal + self.intercept**2)

    def inner(self, other: "Expansion") -> np.ndarray:
        """The inner products of the weight vectors, for the same kernel and intercept."""
        used = self.pruned()
        products = np.sum(used.coefficients * other._sums(used.landmarks), axis=0)
        return products + self._bias_weight() * other._bias_weight()

    def squared_norms(self, sums: np.ndarray | None = None) -> np.ndarray:
        """The squared length of each weight vector, never below the true one.

        Args:
            sums: f − bias at the landmarks, if another library has computed that.
        """
        used = self.pruned() if sums is None else self
        sums = used._sums(used.landmarks) if sums is None else sums
        squares = np.maximum(0, np.sum(used.coefficients * sums, axis=0))
        # Large coefficients of opposite signs cancel, and their rounding errors do not.
        lengths = np.sqrt(self.kernel.diagonal(used.landmarks))
        allowance = _KERNEL_ERROR * np.tensordot(lengths, abs(used.coefficients), 1) ** 2
        return squares + allowance + self._bias_weight() ** 2

    def kl(self) -> float:
        """What it costs to move standard Gaussians by all of these functions, rounded up."""
        return float(np.sum(self.squared_norms())) / 2

    def times(self, factor: float | np.ndarray) -> Self:
        return dataclasses.replace(
            self, coefficients=factor * self.coefficients, bias=factor * self.bias
        )

    def plus(self, other: "Expansion") -> Self:
        """The sum of two expansions with the same kernel, intercept and encoder."""
        return dataclasses.replace(
            self,
            landmarks=np.concatenate([self.landmarks, other.landmarks]),
            coefficients=np.concatenate([self.coefficients, other.coefficients]),
            bias=self.bias + other.bias,
        )

    def pick(self, *index: Any) -> Self:
        """The functions at an index into the array of them."""
        parts = self.coefficients.shape[1:], np.shape(self.bias), np.shape(self.intercept)
        shape = np.broadcast_shapes(*parts)
        coefficients = np.broadcast_to(self.coefficients, (len(self.landmarks), *shape))
        return dataclasses.replace(
            self,
            coefficients=coefficients[:, *index],
            bias=np.broadcast_to(self.bias, shape)[index],
            intercept=np.broadcast_to(self.intercept, shape)[index],
        )

    def pruned(self) -> Self:
        """Without the landmarks that no function uses. One stays, so that no matrix is empty."""
        used = np.asarray(self.coefficients.any(axis=tuple(range(1, self.coefficients.ndim))))
        used[:1] |= not used.any()
        if used.all():
            return self
        return dataclasses.replace(
            self, landmarks=self.landmarks[used], coefficients=self.coefficients[used]
        )

    def _bias_weight(self) -> np.ndarray:
        return np.divide(self.bias, self.intercept) if np.any(self.bias) else np.zeros(())

    def _sums(self, points: np.ndarray) -> np.ndarray:
        """f − bias on points, which need no encoding."""
        return Expansion(self.kernel, self.landmarks, self.coefficients).scores(points)


@dataclasses.dataclass(frozen=True, eq=False)
class Basis:
    """Nyström coordinates: an orthonormal basis for the span of the landmarks' features.

    Attributes:
        factor: The lower Cholesky factor of the landmarks' kernel matrix.
        encoder: What made the points out of a table's rows. Expansions in this basis inherit it.
    """

    kernel: AnyKernel
    landmarks: np.ndarray
    factor: np.ndarray
    encoder: Encoder | None = None

    @classmethod
    def spanning(
        cls, kernel: AnyKernel, points: np.ndarray, encoder: Encoder | None = None
    ) -> Self:
        """Drop each point that the others span already, as all but d + 1 do if κ is linear."""
        norms = np.sqrt(kernel.diagonal(points))
        norms[norms == 0] = 1
        cosines = kernel(points, points)
        cosines /= norms
        cosines /= norms[:, None]
        kept, factor = dense.pivoted_cholesky(cosines, _RANK_TOLERANCE)
        return cls(kernel, points[kept], np.triu(factor.T * norms[kept]).T, encoder)

    def __len__(self) -> int:
        return len(self.landmarks)

    def coordinates(self, points: np.ndarray) -> np.ndarray:
        """The projection of each point's features, one row for each."""
        return dense.solve_each_row(self.factor, self.kernel(points, self.landmarks))

    def standard_coordinates(self, points: np.ndarray) -> np.ndarray:
        """The same for features scaled to length 1, whose products are standard scores."""
        return self.coordinates(points) / np.sqrt(self.kernel.diagonal(points))[:, None]

    def padded_coordinates(self, points: np.ndarray, most: int) -> np.ndarray:
        """The coordinates, widened with zeros so that similar ranks share compiled code."""
        width = min(1 << len(self).bit_length(), most, len(points))
        return np.pad(self.coordinates(points), [(0, 0), (0, width - len(self))])

    def expansion(self, weights: np.ndarray, intercept: Any = None) -> Expansion:
        """The functions with these coordinates, which run along the first axis.

        Weights past the basis's length are padding. With an `intercept`, the last one belongs to a
        constant feature of that size.
        """
        columns = weights.reshape(len(weights), np.prod(weights.shape[1:], dtype=int))[: len(self)]
        solved = linalg.solve_triangular(self.factor, columns, trans="T", lower=True)
        return Expansion(
            kernel=self.kernel,
            landmarks=self.landmarks,
            coefficients=solved.reshape(len(self), *weights.shape[1:]),
            bias=0.0 if intercept is None else intercept * weights[-1],
            intercept=0.0 if intercept is None else intercept,
            encoder=self.encoder,
        )
