"""A user's kernel, evaluated on the training rows. Those are referred to by their numbers."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.utils import check_array

from pbjax._numerics.checks import count, listed, one_of, unmasked
from pbjax._numerics.reduction import blocks
from pbjax.models.linear._kernels import KERNELS, Kernel

Function = Callable[[np.ndarray, np.ndarray], np.ndarray]

FIXED_INPUTS = (
    "The kernel, every list of settings or classes, and any scaling or selection of the columns "
    "were fixed without looking at these rows, not even at their inputs."
)
_SEMIDEFINITE = "The kernel is positive semidefinite, on all inputs and not only on these."
_CELLS_PER_BLOCK = 1 << 22
_CHECKED_ROWS = 500


@dataclasses.dataclass(frozen=True)
class Gram:
    """κ between rows of `X`. If `kernel` is None, `X` is itself the matrix of κ."""

    X: np.ndarray
    kernel: Kernel | Function | None

    def __len__(self) -> int:
        return len(self.X)

    def __call__(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        if self.kernel is None:
            return self.X[np.ix_(rows, columns)]
        return self.between(self.X[rows], columns)

    def between(self, Z: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """κ between new points and some training rows."""
        if self.kernel is None:
            return Z[:, columns]
        values = np.array(self.kernel(Z, self.X[columns]), np.float64)
        if values.shape != (len(Z), len(columns)) or not np.isfinite(values).all():
            raise ValueError("kernel(A, B) must give a finite matrix of shape (len(A), len(B))")
        return values

    def squares(self, Z: np.ndarray | None = None) -> np.ndarray:
        """κ(z, z) for new points, or by default for the training rows."""
        if self.kernel is None:
            return np.diag(self.X).copy()
        Z = self.X if Z is None else Z
        if isinstance(self.kernel, Kernel):
            return self.kernel.norms(Z) ** 2
        return np.concatenate([np.diag(self.kernel(Z[b], Z[b])) for b in blocks(len(Z), 128)])

    def norms(self, rows: np.ndarray) -> np.ndarray:
        return np.sqrt(self.squares()[rows])

    def times(self, coefficients: np.ndarray, Z: np.ndarray | None = None) -> np.ndarray:
        """Σⱼ coefficients[j]·κ(xⱼ, z) for new points, or by default for the training rows."""
        Z = self.X if Z is None else Z
        used = np.flatnonzero(coefficients.reshape(len(self), -1).any(axis=1))
        if not len(used):
            return np.zeros((len(Z), *coefficients.shape[1:]))
        size = max(1, _CELLS_PER_BLOCK // len(used))
        parts = [self.between(Z[b], used) @ coefficients[used] for b in blocks(len(Z), size)]
        return np.concatenate(parts)

    def squared_norms(self, coefficients: np.ndarray, products: np.ndarray) -> np.ndarray:
        """‖Σⱼ coefficients[j]·φ(xⱼ)‖², rounded up, given `times(coefficients)`."""
        return np.maximum(0, np.sum(coefficients * products, axis=0)) + self.rounding(coefficients)

    def rounding(self, coefficients: np.ndarray) -> np.ndarray:
        """An allowance for the cancellation in such a squared norm."""
        return 1e-14 * np.tensordot(np.sqrt(self.squares()), abs(coefficients), 1) ** 2

    @property
    def assumptions(self) -> list[str]:
        return [FIXED_INPUTS] if isinstance(self.kernel, Kernel) else [FIXED_INPUTS, _SEMIDEFINITE]

    def check(self) -> None:
        """Raise if some rows show that κ is no kernel. One that passes may still be none."""
        if self.kernel is None and self.X.shape[0] != self.X.shape[1]:
            raise ValueError(f"a precomputed kernel must be square, got shape {self.X.shape}")
        rows = np.random.default_rng(0).permutation(len(self))[:_CHECKED_ROWS]
        gram = self(rows, rows)
        slack = 1e-6 * abs(gram).max()
        if abs(gram - gram.T).max() > slack or (self.squares() < 0).any():
            raise ValueError("the kernel's matrix is not symmetric with a non-negative diagonal")
        if np.linalg.eigvalsh(gram)[0] < -slack * math.sqrt(len(rows)):
            raise ValueError("the kernel is not positive semidefinite, so no Gaussian prior has it")


def grams(X: Any, kernel: str | Function, sigma: Any, degree: int) -> dict[float, Gram]:
    """The kernel at each width. Named kernels see the inputs divided by σ."""
    X = matrix(X)
    if not callable(kernel):
        one_of("kernel", kernel, (*KERNELS, "precomputed"))
    if callable(kernel) or kernel == "precomputed":
        if sigma is not None:
            raise ValueError("sigma applies only to the rbf, linear and poly kernels")
        (gram := Gram(X, kernel if callable(kernel) else None)).check()
        return {1.0: gram}
    default = math.sqrt(X.shape[1]) * (2.0 ** np.arange(-2, 3) if kernel == "rbf" else 1)
    half, degree = 0.5 if kernel == "rbf" else 1, count("degree", degree)
    return {
        width: Gram(X, Kernel(kernel, half / width**2, 0.0, degree))
        for width in listed("sigma", default if sigma is None else sigma).tolist()
    }


def matrix(X: Any) -> np.ndarray:
    """A private copy of `X`, as finite float64."""
    X = unmasked("X", X) if np.ma.isMaskedArray(X) else X
    return check_array(X, dtype=np.float64, copy=True, input_name="X")
