"""Dense linear algebra by BLAS and LAPACK, which on a CPU beat XLA and compile nothing."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import linalg

from pbjax._numerics.precision import float64

product, eigh = np.matmul, np.linalg.eigh


def is_worth_moving(numbers: int) -> bool:
    """Whether work on a matrix of this size goes to an accelerator, which it never does."""
    return False


def on_device(jitted: Callable[..., Any], *arguments: Any) -> Any:
    """A jitted function's results, computed in float64 and copied to the host."""
    with float64():
        return jax.tree.map(np.array, jitted(*arguments))


def add_gram(total: np.ndarray, rows: np.ndarray) -> None:
    """Add rowsᵀ·rows to the lower triangle of `total`, which must be in Fortran order."""
    linalg.blas.dsyrk(1.0, rows.T, 1.0, total, lower=True, overwrite_c=True)


def cholesky(matrix: np.ndarray) -> np.ndarray:
    """The lower Cholesky factor, from the lower triangle alone. It may overwrite `matrix`."""
    return linalg.cholesky(matrix, lower=True, overwrite_a=True, check_finite=False)


def pivoted_cholesky(matrix: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """The rows that span the others to within `tolerance`, and their block's Cholesky factor.

    The factor is lower triangular, but its upper triangle is not cleared. `matrix` is overwritten.
    """
    factor, pivots, rank, _ = linalg.lapack.dpstrf(
        matrix.T, tol=tolerance, lower=True, overwrite_a=True
    )
    return pivots[:rank] - 1, factor[:rank, :rank]


def solve_each_row(lower: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """lower⁻¹·x for each row x of `rows`, which may be overwritten."""
    return linalg.blas.dtrsm(1.0, lower, rows.T, lower=True, overwrite_b=True).T
