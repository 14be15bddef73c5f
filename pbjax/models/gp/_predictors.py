"""What `fit_regressor` and `fit_classifier` return."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from pbjax._numerics.checks import FINITE, require
from pbjax._numerics.precision import float64
from pbjax._rows import in_order
from pbjax.certificates import Certificate
from pbjax.models.gp._losses import Loss
from pbjax.models.gp._posterior import SparsePosterior, in_blocks, require_columns
from pbjax.models.linear._kernels import as_matrix
from pbjax.problems import WithCertificate
from pbjax.storage import (
    Labels,
    Stored,
    TableModel,
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _CertifiedProcess(WithCertificate, Stored):
    certificate: Certificate
    posterior: SparsePosterior
    columns: tuple[str, ...] | None = dataclasses.field(default=None, kw_only=True)

    def _marginals(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        X = as_matrix(in_order(X, self.columns))
        require_columns(X, self.posterior.inducing.shape[1])
        return in_blocks(self.posterior.marginals, X)

    def _remarks(self) -> Iterator[str]:
        prior = self.posterior.prior
        names = ("length", "warp", "amplitude", "mean")
        sizes = ", ".join(f"{name} {_in_words(getattr(prior, name))}" for name in names)
        yield (
            f"The prior has the {prior.kernel} kernel, with {sizes}. There are "
            f"{len(self.posterior.inducing):,} inducing points."
        )

    def _check_loaded(self) -> None:
        with float64():
            means, deviations = self.posterior.marginals(self.posterior.inducing[:1])
        require("a trial prediction", [means.item(), deviations.item()], FINITE)

    def _table_model(self) -> TableModel:
        return TableModel(self, self.posterior.inducing.shape[1], self.columns)


def predictions(
    means: np.ndarray,
    deviations: np.ndarray,
    predictor: str,
    ends: tuple[float, float] | None = None,
    *,
    averaged: bool = False,
) -> np.ndarray:
    """A predictor's values within a range. If `averaged`, they are the mean of the clipped f."""
    if predictor == "gibbs":
        # Noise that repeats would tie the rows together, so it comes from the operating system.
        means = means + deviations * np.random.default_rng().standard_normal(len(means))
    elif averaged and ends:
        means = ends[0] + (ends[1] - ends[0]) * _clipped_means(means, deviations, *ends)
    return means if ends is None else np.clip(means, *ends)


def _in_words(value: Any) -> str:
    if np.ndim(value) == 0:
        return f"{value:.4g}"
    if len(value) > 12:
        return f"{min(value):.4g} to {max(value):.4g}"
    return f"({', '.join(map(_in_words, value))})"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ProcessRegressor(_CertifiedProcess, format="pbjax process regressor"):
    """A Gaussian process that predicts a number.

    Attributes:
        certificate: The guarantee about `predict`.
        posterior: A `SparsePosterior`, whose `prior` has the hyperparameters that the bound chose.
        target_range: If one was declared, the range to which predictions are clipped.
        columns: The names that the columns of X had, by which a new table's are matched, or None.
    """

    target_range: tuple[float, float] | None

    def predict(self, X: Any, *, return_std: bool = False) -> Any:
        """The certified predictor's value for each row.

        With `return_std`, also the posterior's deviation of f there. That is before any clipping,
        and leaves out the noise of a target around f.
        """
        (means, deviations), claimed = self._marginals(X), self.certificate
        values = predictions(
            means, deviations, claimed.predictor, self.target_range, averaged=claimed.averaged
        )
        return (values, deviations) if return_std else values


@dataclasses.dataclass(frozen=True, eq=False)
class UncertifiedRegressor:
    """A process whose range was read off some rows, so that nothing bounds its mean loss."""

    posterior: SparsePosterior
    target_range: tuple[float, float]
    predictor: str

    certificate = None

    def predict(self, X: np.ndarray, *, return_std: bool = False) -> Any:
        means, deviations = in_blocks(self.posterior.marginals, X)
        values = predictions(means, deviations, self.predictor, self.target_range, averaged=True)
        return (values, deviations) if return_std else values


def _clipped_means(means: np.ndarray, deviations: np.ndarray, low: float, high: float) -> Any:
    """The mean of a clipped f, as a share of the range. That is its error for a target of `low`."""
    loss = Loss("absolute", high - low, low)
    return in_blocks(lambda rows: _above_low(loss, rows), np.column_stack([means, deviations]))


@jax.jit
def _above_low(loss: Loss, rows: Any) -> Any:
    return loss.moment(rows[:, 0], rows[:, 1], loss.low, 1)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ProcessClassifier(_CertifiedProcess, format="pbjax process classifier"):
    """A Gaussian process whose sign tells two classes apart.

    Attributes:
        certificate: The guarantee about `predict`.
        posterior: A `SparsePosterior`, whose `prior` has the hyperparameters that the bound chose.
        classes: The labels of a negative and of a positive f.
        columns: The names that the columns of X had, by which a new table's are matched, or None.
    """

    classes: Labels

    def predict(self, X: Any) -> np.ndarray:
        """The certified predictor's label for each row."""
        values = predictions(*self._marginals(X), self.certificate.predictor)
        return self.classes[(values > 0).astype(int)]

    def decision_function(self, X: Any, *, return_std: bool = False) -> Any:
        """The posterior's mean of f for each row, and with `return_std` also its deviation."""
        means, deviations = self._marginals(X)
        return (means, deviations) if return_std else means
