"""The lists that a kernel machine chooses from by its bound, and the sweep that chooses."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax import predictors
from pbjax._numerics.checks import check_list, count, one_of
from pbjax._numerics.devices import local_devices
from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import blocks
from pbjax._rows import Rows
from pbjax.certificates import Ledger
from pbjax.models._kernels import KERNELS, Kernel, as_matrix
from pbjax.models.linear._expansion import SEMIDEFINITE, AnyKernel, KernelFunction, users_kernel
from pbjax.sweeps import Sweep, sweep

MUS = np.geomspace(0.25, 1000, 128)  # the lengths μ to try for a posterior's mean
MARGINS = {"deterministic": np.array([0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3]), "gibbs": np.zeros(1)}
ROWS_PER_STEP = 64  # a sweep holds this many losses in memory for every cell
FIXED_INPUTS = (
    "The kernel, every list of settings or classes, and any scaling or selection of the columns "
    "were fixed without looking at these rows, not even at their inputs."
)


def predictor_at(margin: Any, name: str) -> predictors.Predictor:
    """The "gibbs" predictor, or the "deterministic" one that is certified at this margin."""
    return predictors.gibbs() if name == "gibbs" else predictors.at_margin(margin)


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
        """Check the arguments of `svm_grid`. A named kernel sees the inputs divided by σ."""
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
        """The labelled rows, each of which counts as a draw. Groups are refused."""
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


def _first_equal_points(matrix: np.ndarray) -> np.ndarray:
    """For each point of a kernel's matrix, the first point that equals it up to rounding."""
    diagonal, firsts = np.diag(matrix), []
    for rows in blocks(len(matrix), 512):
        sums = diagonal[rows, None] + diagonal
        firsts.append(np.argmax(sums - 2 * matrix[rows] <= 1e-9 * sums, axis=1))
    return np.concatenate(firsts)


@dataclasses.dataclass(frozen=True)
class ListSearch:
    """A search for the least bound over all combinations of some lists.

    Attributes:
        bound: A JAX function of an entry from each list, and of the δ for one candidate. It is not
            capped at 1, so that vacuous cells rank too.
        charged: The lists that change the prior or the loss.
        free: The lists that change only the posterior.
    """

    bound: Callable[..., Array]
    charged: Mapping[str, np.ndarray]
    free: Mapping[str, np.ndarray]

    def ledger(self, outside: Ledger) -> Ledger:
        """The caller's ledger, with the charged lists added."""
        return outside.charging({name: len(values) for name, values in self.charged.items()})

    def sweep(self, delta: Any) -> Sweep:
        """The bound in every cell, in float64. A list of one entry makes no axis."""
        lists = {**self.charged, **self.free}
        fixed = {name: values[0] for name, values in lists.items() if len(values) == 1}
        charged, free = (
            {name: values for name, values in part.items() if name not in fixed}
            for part in (self.charged, self.free)
        )

        def cell(**entries: Any) -> Array:
            return self.bound(**jax.tree.map(jnp.asarray, fixed), **entries)

        with float64():
            return sweep(
                cell, choices=charged, posteriors=free, delta=delta, devices=local_devices()
            )

    def best(self, outside: Ledger) -> dict[str, float]:
        """The entry of every list at which the bound is least."""
        at, lists = self.sweep(outside.delta()).best().at, {**self.charged, **self.free}
        return {name: float(at.get(name, values[0])) for name, values in lists.items()}


def position(values: np.ndarray, entry: Array) -> Array:
    """The index of a sweep's entry in its list, with which a cell looks up a table of results."""
    return jnp.argmin(abs(values - entry))
