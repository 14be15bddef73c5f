"""Kernels, and orthonormal coordinates for the span of some points in a kernel's feature space."""

import dataclasses
from typing import Protocol

import numpy as np
from scipy import linalg
from scipy.spatial.distance import cdist

KERNELS = ("rbf", "linear", "poly")
_RANK_TOLERANCE = 1e-8
_FAR = 100.0


class Similarity(Protocol):
    """A kernel on points of some kind."""

    def __call__(self, A: np.ndarray, B: np.ndarray, /) -> np.ndarray: ...

    def norms(self, A: np.ndarray, /) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Kernel:
    """exp(−γ‖x − z‖²), γ⟨x,z⟩ or (γ⟨x,z⟩ + coef0)^degree, plus a constant for the intercept."""

    name: str
    gamma: float = 1.0
    constant: float = 1.0
    degree: int = 3
    coef0: float = 1.0

    def __call__(self, A: np.ndarray, B: np.ndarray) -> np.ndarray:
        if self.name != "rbf":
            return self._of_products(A @ B.T)
        a, b = self.gamma * _squares(A), self.gamma * _squares(B)
        gram = (2 * self.gamma * A) @ B.T
        gram -= a[:, None]
        gram -= b
        # Between two points that are both far out, that sum cancels to noise.
        if (far_a := a > _FAR).any() and (far_b := b > _FAR).any():
            gram[np.ix_(far_a, far_b)] = -self.gamma * cdist(A[far_a], B[far_b], "sqeuclidean")
        np.exp(np.clip(gram, -700, 0, out=gram), out=gram)
        gram += self.constant
        return gram

    def norms(self, A: np.ndarray) -> np.ndarray:
        """√κ(x, x) for each row: the standard deviation of its score under unit Gaussian noise."""
        if self.name == "rbf":
            return np.full(len(A), np.sqrt(1 + self.constant))
        return np.sqrt(self._of_products(_squares(A)))

    def _of_products(self, products: np.ndarray) -> np.ndarray:
        products *= self.gamma
        if self.name == "poly":
            products = (products + self.coef0) ** self.degree
        return products + self.constant


def _squares(A: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", A, A)


@dataclasses.dataclass(frozen=True)
class Basis:
    """Nyström coordinates: an orthonormal basis for the span of the landmarks' features.

    Attributes:
        factor: The lower Cholesky factor of the landmarks' Gram matrix.
    """

    kernel: Similarity
    landmarks: np.ndarray
    factor: np.ndarray

    @classmethod
    def spanning(cls, kernel: Similarity, points: np.ndarray) -> "Basis":
        """Drop each point that the others span already, as all but d + 1 do if κ is linear."""
        norms = kernel.norms(points)
        norms[norms == 0] = 1
        cosines = kernel(points, points)
        cosines /= norms
        cosines /= norms[:, None]
        factor, pivots, rank, _ = linalg.lapack.dpstrf(
            cosines.T, tol=_RANK_TOLERANCE, lower=True, overwrite_a=True
        )
        kept = pivots[:rank] - 1
        return cls(kernel, points[kept], np.triu(factor[:rank, :rank].T * norms[kept]).T)

    def coordinates(self, points: np.ndarray) -> np.ndarray:
        """The projection of each point's features, one row for each."""
        gram = self.kernel(points, self.landmarks)
        return linalg.blas.dtrsm(1.0, self.factor, gram.T, lower=True, overwrite_b=True).T

    def padded_coordinates(self, points: np.ndarray, most: int) -> np.ndarray:
        """The same, widened with zeros so that kernels of similar rank share a compiled loop."""
        size = len(self.landmarks)
        width = min(1 << size.bit_length(), most, len(points))
        return np.pad(self.coordinates(points), [(0, 0), (0, width - size)])

    def coefficients(self, weights: np.ndarray) -> np.ndarray:
        """Columns of coordinates, rewritten as combinations of the landmarks."""
        return linalg.solve_triangular(self.factor, weights, trans="T", lower=True)
