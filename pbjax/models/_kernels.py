"""The named kernels, and the checks of input that kernel models share."""

import dataclasses
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.utils import check_array
from sklearn.utils.extmath import row_norms

from pbjax._numerics.checks import array_without_mask, one_of
from pbjax._rows import column

KERNELS = ("rbf", "linear", "poly")
SCHEMA = (
    "The columns, their types (number or text), the settings and the seed would be the same for "
    "any sample. Keeping the best of several runs voids the guarantee."
)
_FAR = 100.0  # the γ‖x‖² past which ‖x − z‖² is computed from differences


@dataclasses.dataclass(frozen=True)
class Kernel:
    """exp(−γ‖x − z‖²), γ⟨x,z⟩ or (γ⟨x,z⟩ + coef0)^degree, plus a constant for the intercept."""

    name: str
    gamma: float = 1.0
    constant: float = 1.0
    degree: int = 3
    coef0: float = 1.0

    def __call__(self, A: np.ndarray, B: np.ndarray) -> np.ndarray:
        matrix = self._gaussian(A, B) if self.name == "rbf" else self._of_products(A @ B.T)
        return checked_gram(matrix, A, B)

    def diagonal(self, A: np.ndarray) -> np.ndarray:
        """κ(x, x) for each row of a dense or sparse matrix."""
        if self.name == "rbf":
            return np.full(A.shape[0], 1.0 + self.constant)
        return self._of_products(row_norms(A, squared=True))

    def _gaussian(self, A: np.ndarray, B: np.ndarray) -> np.ndarray:
        a, b = (self.gamma * np.einsum("ij,ij->i", rows, rows) for rows in (A, B))
        matrix = (2 * self.gamma * A) @ B.T
        matrix -= a[:, None]
        matrix -= b
        # Between two points that are both far out, that sum cancels to noise.
        if (far_a := a > _FAR).any() and (far_b := b > _FAR).any():
            matrix[np.ix_(far_a, far_b)] = -self.gamma * cdist(A[far_a], B[far_b], "sqeuclidean")
        np.exp(np.clip(matrix, -700, 0, out=matrix), out=matrix)
        matrix += self.constant
        return matrix

    def _of_products(self, products: np.ndarray) -> np.ndarray:
        products *= self.gamma
        if self.name == "poly":
            products = (products + self.coef0) ** self.degree
        return products + self.constant

    def _check_loaded(self) -> None:
        one_of("kernel", self.name, KERNELS)


def checked_gram(matrix: np.ndarray, A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """Return `matrix`, or raise unless it is a finite kernel matrix between `A` and `B`."""
    if matrix.shape != (len(A), len(B)) or not np.isfinite(matrix).all():
        raise ValueError("kernel(A, B) must give a finite matrix of shape (len(A), len(B))")
    return matrix


def as_matrix(X: Any) -> np.ndarray:
    """A private copy of `X`, as finite float64."""
    X = array_without_mask("X", X) if np.ma.isMaskedArray(X) else X
    return check_array(X, dtype=np.float64, copy=True, input_name="X")


def classes_and_signs(y: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the two sorted class labels, and `y` encoded as −1 (first) or +1 (second)."""
    classes, codes = np.unique(column("y", y, rows), return_inverse=True)
    if len(classes) != 2:
        remedy = ": PACBayesClassifier takes more" if len(classes) > 2 else ""
        raise ValueError(f"y must hold two classes, got {len(classes)}{remedy}")
    return classes, 2.0 * codes - 1
