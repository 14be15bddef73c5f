"""Kernels: the named ones, a user's function, and a precomputed matrix.

A kernel is called on two arrays of points, and has a `diagonal`. A point is a row of numbers, or
for a precomputed kernel the number of a row.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from pbjax._numerics.checks import check_list, count, one_of
from pbjax._numerics.reduction import blocks
from pbjax._rows import Rows
from pbjax.models._encoding import SCALINGS, Encoder, Inputs
from pbjax.models._kernels import KERNELS, Kernel, as_matrix, checked_gram
from pbjax.models._kernels import SCHEMA as SCHEMA

KernelFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]

FIXED_INPUTS = (
    "The kernel, every list of settings or classes, and any scaling or selection of the columns "
    "were fixed without looking at these rows, not even at their inputs."
)
SEMIDEFINITE = "The kernel is positive semidefinite, on all inputs and not only on these."
_GAMMAS = {"rbf": 2.0 ** np.arange(-6, 7), "poly": 2.0 ** np.arange(-4, 3), "linear": np.ones(1)}
_CHECKED_ROWS = 500


@dataclasses.dataclass(frozen=True)
class CustomKernel:
    """A user's function of two matrices of rows."""

    function: KernelFunction

    def __call__(self, A: np.ndarray, B: np.ndarray) -> np.ndarray:
        return checked_gram(np.array(self.function(A, B), np.float64), A, B)

    def diagonal(self, A: np.ndarray) -> np.ndarray:
        return paired(self, A, A)


@dataclasses.dataclass(frozen=True)
class KernelProbe:
    """Stands for a `CustomKernel` in a file: some training rows, and its matrix on them."""

    rows: np.ndarray
    values: np.ndarray

    def recognised(self, function: Any) -> CustomKernel:
        """The kernel of a function, if that gives the stored matrix."""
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


def paired(kernel: AnyKernel, A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """κ(A[i], B[i]) for each i."""
    return np.concatenate([np.diag(kernel(A[rows], B[rows])) for rows in blocks(len(A), 128)])


@dataclasses.dataclass(frozen=True)
class KernelList:
    """The kernels that a user asked for, one for each width σ, and the rows to train them on.

    Attributes:
        X: The rows as they were given, or the precomputed matrix.
        points: What stands for those rows before the kernels.
    """

    X: np.ndarray
    points: np.ndarray
    by_width: dict[float, AnyKernel]

    @classmethod
    def of(cls, X: Any, kernel: str | KernelFunction, sigma: Any, degree: int) -> Self:
        """From the arguments of `svm_grid`. A named kernel sees the inputs divided by σ."""
        X = as_matrix(X)
        if not callable(kernel):
            one_of("kernel", kernel, (*KERNELS, "precomputed"))
        if callable(kernel) or kernel == "precomputed":
            if sigma is not None:
                raise ValueError("sigma applies only to the rbf, linear and poly kernels")
            points, given = users_kernel(X, kernel)
            return cls(X, points, {1.0: given})
        default = math.sqrt(X.shape[1]) * (2.0 ** np.arange(-2, 3) if kernel == "rbf" else 1)
        half, degree = 0.5 if kernel == "rbf" else 1, count("degree", degree)
        widths = check_list("sigma", default if sigma is None else sigma).tolist()
        return cls(X, X, {w: Kernel(kernel, half / w**2, 0.0, degree) for w in widths})

    def rows(self, y: np.ndarray, groups: Any) -> Rows:
        """The labelled rows, each of which counts as a draw."""
        if self.points is self.X:
            rows = Rows.labelled(self.X, y, groups=groups)
        else:
            # A precomputed kernel's rows depend on the order of the others, and their sums do not.
            rows = Rows.labelled(self.X.sum(axis=1), y, groups=groups)
            if groups is None:  # it has no columns to shuffle, so any repeat may be a copy
                pairs = np.c_[_first_equal_points(self.X), y]
                rows.copies = np.unique(pairs, axis=0, return_inverse=True)[1].ravel()
        if rows.groups is not None:
            raise ValueError(
                'this model counts every row, so groups can only be "independent": for rows that '
                "share a subject, use PACBayesClassifier or PACBayesRegressor"
            )
        return rows

    @property
    def widths(self) -> np.ndarray:
        return np.array(list(self.by_width))

    @property
    def is_rbf(self) -> bool:
        """Whether κ(x, x) is 1 for every x."""
        return all(isinstance(k, Kernel) and k.name == "rbf" for k in self)

    @property
    def assumptions(self) -> list[str]:
        is_named = all(isinstance(kernel, Kernel) for kernel in self)
        return [FIXED_INPUTS] if is_named else [FIXED_INPUTS, SEMIDEFINITE]

    def __iter__(self) -> Iterator[AnyKernel]:
        return iter(self.by_width.values())


def _first_equal_points(matrix: np.ndarray) -> np.ndarray:
    """For each point of a kernel's matrix, the first that only rounding could set apart from it."""
    diagonal, firsts = np.diag(matrix), []
    for rows in blocks(len(matrix), 512):
        sums = diagonal[rows, None] + diagonal
        firsts.append(np.argmax(sums - 2 * matrix[rows] <= 1e-9 * sums, axis=1))
    return np.concatenate(firsts)


def users_kernel(X: np.ndarray, function: str | KernelFunction) -> tuple[np.ndarray, AnyKernel]:
    """The points and the kernel for a function of rows, or for "precomputed" the matrix `X`.

    Raises if some rows show that it is no kernel. One that passes may still be none.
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


def kernels_to_try(name: str) -> list[Kernel]:
    """The fixed list of widths from which an estimator chooses, for encoded rows."""
    return [Kernel(name, float(gamma)) for gamma in _GAMMAS[name]]


def encoders_to_try(name: str, seen: Inputs) -> list[Encoder]:
    """The scalings from which an estimator chooses. A linear model stays linear in the columns."""
    scalings = [scaling for scaling in SCALINGS if scaling != "log" or name == "rbf"]
    return [Encoder.learn(seen, scaling) for scaling in scalings]
