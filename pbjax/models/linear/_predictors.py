"""The certified kernel predictors, and the grid search over their hyperparameters."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax._numerics.checks import FINITE, NON_NEGATIVE, require
from pbjax._numerics.precision import float64, local_devices
from pbjax._rows import in_order
from pbjax.certificates import Certificate, Ledger
from pbjax.models._kernels import Kernel, as_matrix
from pbjax.models.linear._expansion import CustomKernel, Expansion, KernelProbe, PrecomputedKernel
from pbjax.problems import WithCertificate
from pbjax.storage import Labels, Stored, TableModel, require_match
from pbjax.sweeps import Sweep, sweep

_PROBED_ROWS = 32
MUS = np.geomspace(0.25, 1000, 128)  # the lengths μ to try for a posterior's mean


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _KernelPredictor(WithCertificate, Stored):
    """A Gaussian posterior over functions, with covariance noise²·(κ + intercept²).

    A file holds no code. If the kernel is a function, give it to `load` again as `kernel`.
    """

    certificate: Certificate
    settings: Mapping[str, float]
    _mean: Expansion
    columns: tuple[str, ...] | None = dataclasses.field(default=None, kw_only=True)

    def decision_function(self, X: Any) -> np.ndarray:
        """The posterior's mean score. With a precomputed kernel, `X` is κ(new, training rows)."""
        X, mean = self._matrix(X), self._mean
        if X.shape[1] != self._width:
            raise ValueError(f"X must have {self._width} columns, got {X.shape[1]}")
        if isinstance(mean.kernel, PrecomputedKernel):
            return dataclasses.replace(mean, kernel=PrecomputedKernel(X)).scores(np.arange(len(X)))
        return mean.scores(X)

    @property
    def _width(self) -> int:
        kernel = self._mean.kernel
        table = kernel.matrix if isinstance(kernel, PrecomputedKernel) else self._mean.landmarks
        return table.shape[1]

    def _matrix(self, X: Any) -> np.ndarray:
        return as_matrix(in_order(X, self.columns))

    def _remarks(self) -> Iterator[str]:
        yield f"The bound chose {', '.join(f'{k} = {x:.4g}' for k, x in self.settings.items())}."

    def _scores(self, X: Any, diagonal: Any) -> np.ndarray:
        """The certified predictor's scores. A Gibbs one is drawn afresh for each row."""
        scores = self.decision_function(X)
        if self.certificate.predictor != "gibbs":
            return scores
        if not isinstance(self._mean.kernel, PrecomputedKernel):
            diagonal = self._mean.kernel.diagonal(self._matrix(X))
        elif diagonal is None or np.shape(diagonal) not in ((), scores.shape):
            raise ValueError("Gibbs draws from a precomputed kernel need diagonal=, κ(x, x) by row")
        require("diagonal", diagonal, NON_NEGATIVE)
        spread = np.sqrt(np.asarray(diagonal) + self._mean.intercept**2)
        # Where there is no variance there is no mean either, and the sign is a fair coin.
        spread = np.maximum(self.settings.get("noise", 1) * spread, 1e-300)
        return scores + spread * np.random.default_rng().standard_normal(len(scores))

    def _detach(self) -> Self:
        kernel, rows = self._mean.kernel, self._mean.landmarks[:_PROBED_ROWS]
        if isinstance(kernel, CustomKernel):
            return self._with_kernel(KernelProbe(rows, kernel(rows, rows)))
        if isinstance(kernel, PrecomputedKernel):  # only its width is needed
            return self._with_kernel(PrecomputedKernel(kernel.matrix[:0]))
        return self._with_kernel(kernel)

    def _attach(self, *, kernel: Callable[..., np.ndarray] | None = None) -> Self:
        if isinstance(probe := self._mean.kernel, KernelProbe):
            return self._with_kernel(probe.recognised(kernel))
        if kernel is not None:
            raise ValueError("its kernel is not a function, so load takes none")
        return self

    def _with_kernel(self, kernel: Any) -> Self:
        mean = dataclasses.replace(self._mean.pruned(), kernel=kernel)
        return dataclasses.replace(self, _mean=mean)

    def _check_loaded(self) -> None:
        kernel, landmarks = self._mean.kernel, self._mean.landmarks
        fits = self._width and landmarks.size and self._mean.coefficients.ndim == 1
        if isinstance(kernel, PrecomputedKernel):
            are_rows = landmarks.dtype.kind == "i" and landmarks.ndim == 1
            fits = fits and are_rows and landmarks.min() >= 0 and landmarks.max() < self._width
        require_match(fits, "kernel and landmarks")
        if isinstance(kernel, Kernel):
            require("a trial score", self._mean.scores(landmarks[:1]), FINITE)

    def _table_model(self) -> TableModel:
        return TableModel(self, self._width, self.columns)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KernelClassifier(_KernelPredictor, format="pbjax kernel classifier", version=2):
    """A two-class kernel classifier with a certificate on its error rate.

    Attributes:
        certificate: The guarantee about `predict`.
        settings: The entry of each list that the bound chose.
        columns: The names by which a table's columns are matched, if `X` had any.
        classes: The labels of a negative and of a positive score.
        untrained_bound: The bound of a posterior left at the learned prior's mean.
    """

    classes: Labels
    untrained_bound: float | None

    def predict(self, X: Any, *, diagonal: Any = None) -> np.ndarray:
        """Predict labels. A Gibbs predictor on a precomputed kernel needs `diagonal`, κ(x, x)."""
        return self.classes[(self._scores(X, diagonal) > 0).astype(int)]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KernelRegressor(_KernelPredictor, format="pbjax kernel regressor", version=2):
    """A certified kernel regressor for a target with a known range.

    Attributes:
        certificate: The guarantee about `predict`: a bound on the mean squared error.
        settings: The entry of each list that the bound chose.
        columns: The names by which a table's columns are matched, if `X` had any.
        target_range: The lowest and highest value of the target.
    """

    target_range: tuple[float, float]

    def predict(self, X: Any, *, diagonal: Any = None) -> np.ndarray:
        """Predict targets. A Gibbs predictor on a precomputed kernel needs `diagonal`, κ(x, x)."""
        return np.clip(self._scores(X, diagonal), *self.target_range)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KernelRanker(_KernelPredictor, format="pbjax kernel ranker", version=2):
    """A scorer that ranks the second of two classes above the first.

    Attributes:
        certificate: The guarantee about `predict`: a bound on 1 − AUC.
        settings: The entry of each list that the bound chose.
        columns: The names by which a table's columns are matched, if `X` had any.
        classes: The label that should score low, and the one that should score high.
    """

    classes: Labels

    def predict(self, X: Any) -> np.ndarray:
        """Return ranking scores. A Gibbs ranker draws one scorer per call, for all rows."""
        scores = self.decision_function(X)
        if self.certificate.predictor != "gibbs":
            return scores
        distinct, rows = np.unique(self._matrix(X), axis=0, return_inverse=True)
        values, vectors = np.linalg.eigh(self._mean.kernel(distinct, distinct))
        draw = np.sqrt(np.maximum(values, 0)) * np.random.default_rng().standard_normal(len(values))
        return scores + (vectors @ draw)[rows.ravel()]


@dataclasses.dataclass(frozen=True)
class ListSearch:
    """A grid search for the hyperparameters that minimise a bound.

    Attributes:
        bound: A JAX function of an entry from each list, and of the δ for one candidate. It is not
            capped at 1, so that vacuous cells rank too.
        charged: Candidate values, by name, that change the prior or the loss. They divide δ.
        free: Candidate values that change only the posterior, and so cost no δ.
    """

    bound: Callable[..., Array]
    charged: Mapping[str, np.ndarray]
    free: Mapping[str, np.ndarray]

    def ledger(self, outside: Ledger) -> Ledger:
        """Return `outside` with its δ divided among the candidate priors and losses on the grid."""
        return outside.charging({name: len(values) for name, values in self.charged.items()})

    def sweep(self, delta: Any) -> Sweep:
        """Evaluate the bound on the whole grid in float64, one axis per varied hyperparameter."""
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
        """The value of each hyperparameter at the grid point with the smallest bound."""
        at, lists = self.sweep(outside.delta()).best().at, {**self.charged, **self.free}
        return {name: float(at.get(name, values[0])) for name, values in lists.items()}


def position(values: np.ndarray, entry: Array) -> Array:
    """The index of the element of `values` nearest to `entry`, for lookups under tracing."""
    return jnp.argmin(abs(values - entry))
