"""Functions in a kernel's feature space, and orthonormal coordinates in which to learn them.

A kernel is a named one, a user's function or a precomputed matrix. It is called on two arrays of
points, and has a `diagonal`. A point is a row of numbers, or for a precomputed kernel the number of
a row.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Annotated, Any, Self

import numpy as np
from scipy import linalg

from pbjax._numerics.checks import check_list, count, one_of
from pbjax._numerics.reduction import blocks
from pbjax._rows import Rows
from pbjax.models._counts import without_groups
from pbjax.models._encoding import Encoder
from pbjax.models._kernels import KERNELS, Kernel, as_matrix, checked_gram
from pbjax.storage import Variants

KernelFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]

SEMIDEFINITE = "The kernel is positive semidefinite, on all inputs and not only on these."
FIXED_INPUTS = (
    "The kernel, every list of settings or classes, and any scaling or selection of the columns "
    "were fixed without looking at these rows, not even at their inputs."
)
_CELLS_PER_BLOCK = 1 << 20
_CHECKED_ROWS = 500
_KERNEL_ERROR = 1e-13  # the most that rounding moves κ(x, z), as a share of √(κ(x, x)·κ(z, z))
_RANK_TOLERANCE = 1e-8


@dataclasses.dataclass(frozen=True)
class CustomKernel:
    """A kernel given by the user as a function from two matrices of rows to a Gram matrix."""

    function: KernelFunction

    def __call__(self, A: np.ndarray, B: np.ndarray) -> np.ndarray:
        return checked_gram(np.array(self.function(A, B), np.float64), A, B)

    def diagonal(self, A: np.ndarray) -> np.ndarray:
        return np.concatenate([np.diag(self(A[rows], A[rows])) for rows in blocks(len(A), 128)])


@dataclasses.dataclass(frozen=True)
class KernelProbe:
    """Stands for a `CustomKernel` in a file: some training rows, and its matrix on them."""

    rows: np.ndarray
    values: np.ndarray

    def recognised(self, function: Any) -> CustomKernel:
        """Wrap `function` as a loaded model's kernel. Raise unless it gives the saved values."""
        if not callable(function):
            raise ValueError("its kernel is a function: in Python, pass that to load as kernel=")
        # The function may work in float32, which another machine rounds in another way.
        error = CustomKernel(function)(self.rows, self.rows) - self.values
        if abs(error).max() > 1e-6 * abs(self.values).max():
            raise ValueError("kernel does not give the values of the one that was certified")
        return CustomKernel(function)


@dataclasses.dataclass(frozen=True)
class PrecomputedKernel:
    """κ as a table with a column for each training row. Its points are row and column numbers."""

    matrix: np.ndarray

    def __call__(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self.matrix[np.ix_(rows, columns)]

    def diagonal(self, rows: np.ndarray) -> np.ndarray:
        return self.matrix[rows, rows]


AnyKernel = Kernel | CustomKernel | PrecomputedKernel


def users_kernel(X: np.ndarray, function: str | KernelFunction) -> tuple[np.ndarray, AnyKernel]:
    """Return the points and kernel object for a kernel function or a "precomputed" `X`.

    Raises unless the kernel is symmetric and positive semidefinite on a sample of the points.
    """
    kernel: AnyKernel
    if callable(function):
        points, kernel = X, CustomKernel(function)
    elif X.shape[0] == X.shape[1]:
        points, kernel = np.arange(len(X)), PrecomputedKernel(X)
    else:
        raise ValueError(f"a precomputed kernel must be square, got shape {X.shape}")
    some = points[np.random.default_rng(0).permutation(len(X))[:_CHECKED_ROWS]]
    matrix = kernel(some, some)
    slack = 1e-6 * abs(matrix).max()
    if abs(matrix - matrix.T).max() > slack or (kernel.diagonal(points) < 0).any():
        raise ValueError("the kernel's matrix is not symmetric with a non-negative diagonal")
    if np.linalg.eigvalsh(matrix)[0] < -slack * math.sqrt(len(some)):
        raise ValueError("the kernel is not positive semidefinite, so no Gaussian prior has it")
    return points, kernel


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
        """Encode a table's rows as the kernel's inputs, if there is an encoder."""
        return rows if self.encoder is None else self.encoder(rows)

    def scores(self, rows: Any, *, standard: bool = False) -> np.ndarray:
        """Evaluate the expansion f on each row, in batches.

        Args:
            rows: A table if there is an encoder, and otherwise points.
            standard: Divide by √(κ(x, x) + β²), the standard deviation of a drawn function's score.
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
        """The squared norm of each weight vector, never below the true one.

        Args:
            sums: The values of f − bias at the landmarks, if they are known already.
        """
        used = self.pruned() if sums is None else self
        sums = used._sums(used.landmarks) if sums is None else sums
        squares = np.maximum(0, np.sum(used.coefficients * sums, axis=0))
        # Large coefficients of opposite signs cancel, and their rounding errors do not.
        lengths = np.sqrt(self.kernel.diagonal(used.landmarks))
        allowance = _KERNEL_ERROR * np.tensordot(lengths, abs(used.coefficients), 1) ** 2
        return squares + allowance + self._bias_weight() ** 2

    def kl(self) -> float:
        """The KL from N(w, I) to N(0, I), summed over all weight vectors w and rounded up."""
        return float(np.sum(self.squared_norms())) / 2

    def times(self, factor: float | np.ndarray) -> Self:
        """Return the kernel expansion with its coefficients and bias multiplied by `factor`."""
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
        """Select the functions at `index` from the expansion's array of functions."""
        shape = self.coefficients.shape[1:]
        bias, intercept = (np.broadcast_to(x, shape)[index] for x in (self.bias, self.intercept))
        coefficients = self.coefficients[:, *index]
        return dataclasses.replace(self, coefficients=coefficients, bias=bias, intercept=intercept)

    def pruned(self) -> Self:
        """Drop the landmarks that no function uses. One stays, so that no matrix is empty."""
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
        """Evaluate the expansion without its bias, on points that are already encoded."""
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
        """A basis for the span of these points. Any that the others span already is left out."""
        norms = np.sqrt(kernel.diagonal(points))
        norms[norms == 0] = 1
        cosines = kernel(points, points)
        cosines /= norms
        cosines /= norms[:, None]
        factor, pivots, rank, _ = linalg.lapack.dpstrf(
            cosines.T, tol=_RANK_TOLERANCE, lower=True, overwrite_a=True
        )
        kept, factor = pivots[:rank] - 1, factor[:rank, :rank]
        return cls(kernel, points[kept], np.triu(factor.T * norms[kept]).T, encoder)

    def __len__(self) -> int:
        return len(self.landmarks)

    def coordinates(self, points: np.ndarray) -> np.ndarray:
        """Project each point's kernel features on the basis, giving one row for each point."""
        values = self.kernel(points, self.landmarks).T
        return linalg.blas.dtrsm(1.0, self.factor, values, lower=True, overwrite_b=True).T

    def padded_coordinates(self, points: np.ndarray, most: int) -> np.ndarray:
        """Project the points on the basis, zero-padded so similar ranks share compiled code."""
        width = min(1 << len(self).bit_length(), most, len(points))
        return np.pad(self.coordinates(points), [(0, 0), (0, width - len(self))])

    def expansion(self, weights: np.ndarray, intercept: Any = None) -> Expansion:
        """Convert `weights`, whose first axis runs over the basis, to a kernel expansion.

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


@dataclasses.dataclass(frozen=True)
class KernelList:
    """The kernels that a user asked for, and the inputs to train them on.

    Attributes:
        X: The rows as they were given, or the precomputed matrix.
        points: What the kernels take for those rows.
        by_width: The kernel of each width σ.
        is_rbf: Whether these are Gaussian kernels, for which κ(x, x) is always 1.
        assumptions: What a certificate assumes of the kernels.
    """

    X: np.ndarray
    points: np.ndarray
    by_width: dict[float, AnyKernel]
    is_rbf: bool
    assumptions: tuple[str, ...]

    @classmethod
    def of(cls, X: Any, kernel: str | KernelFunction, sigma: Any, degree: int) -> Self:
        """Validate the kernel arguments, and build a kernel on inputs/σ for each width σ."""
        X = as_matrix(X)
        if callable(kernel) or kernel == "precomputed":
            if sigma is not None:
                raise ValueError("sigma applies only to the rbf, linear and poly kernels")
            points, given = users_kernel(X, kernel)
            return cls(X, points, {1.0: given}, False, (FIXED_INPUTS, SEMIDEFINITE))
        one_of("kernel", kernel, (*KERNELS, "precomputed"))
        is_rbf, degree = kernel == "rbf", count("degree", degree)
        default = math.sqrt(X.shape[1]) * (2.0 ** np.arange(-2, 3) if is_rbf else 1)
        widths = check_list("sigma", default if sigma is None else sigma).tolist()
        kernels = (Kernel(kernel, (0.5 if is_rbf else 1) / w**2, 0.0, degree) for w in widths)
        return cls(X, X, dict(zip(widths, kernels, strict=True)), is_rbf, (FIXED_INPUTS,))

    @property
    def widths(self) -> np.ndarray:
        return np.array(list(self.by_width))

    def rows(self, y: np.ndarray, groups: Any) -> Rows:
        """Pair the inputs with `y` as `Rows` of independent draws. Raises if given groups."""
        groups = without_groups(groups, "row", ", or use PACBayesClassifier or PACBayesRegressor")
        if self.points is self.X:
            return Rows.labelled(self.X, y, groups=groups)
        # A precomputed kernel's rows depend on the order of the others, and their sums do not.
        rows = Rows.labelled(self.X.sum(axis=1), y, groups=groups)
        if groups is None:  # it has no columns to shuffle, so any repeat may be a copy
            pairs = np.c_[_first_equal_points(self.X), y]
            rows.copies = np.unique(pairs, axis=0, return_inverse=True)[1].ravel()
        return rows


def _first_equal_points(matrix: np.ndarray) -> np.ndarray:
    """For each point of a kernel's matrix, the first point that equals it up to rounding."""
    diagonal, firsts = np.diag(matrix), []
    for rows in blocks(len(matrix), 512):
        sums = diagonal[rows, None] + diagonal
        firsts.append(np.argmax(sums - 2 * matrix[rows] <= 1e-9 * sums, axis=1))
    return np.concatenate(firsts)
