"""What `fit_regressor` and `fit_classifier` return, and their files."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from pbjax._numerics.checks import POSITIVE, Domain, one_of
from pbjax._numerics.precision import float64
from pbjax._rows import in_order
from pbjax.certificates import Certificate
from pbjax.certificates._theorems import PREDICTORS
from pbjax.models import _model_file as file
from pbjax.models._certified import Certified
from pbjax.models.gp._losses import Loss
from pbjax.models.gp._posterior import Process, SparsePosterior, in_blocks, require_columns
from pbjax.models.linear._file import RANGE
from pbjax.models.linear._kernels import as_matrix


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _CertifiedProcess(Certified, file.Storable):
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
class ProcessRegressor(_CertifiedProcess):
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
class ProcessClassifier(_CertifiedProcess):
    """A Gaussian process whose sign tells two classes apart.

    Attributes:
        certificate: The guarantee about `predict`.
        posterior: A `SparsePosterior`, whose `prior` has the hyperparameters that the bound chose.
        classes: The labels of a negative and of a positive f.
        columns: The names that the columns of X had, by which a new table's are matched, or None.
    """

    classes: np.ndarray

    def predict(self, X: Any) -> np.ndarray:
        """The certified predictor's label for each row."""
        values = predictions(*self._marginals(X), self.certificate.predictor)
        return self.classes[(values > 0).astype(int)]

    def decision_function(self, X: Any, *, return_std: bool = False) -> Any:
        """The posterior's mean of f for each row, and with `return_std` also its deviation."""
        means, deviations = self._marginals(X)
        return (means, deviations) if return_std else means


def _check_posterior(posterior: SparsePosterior) -> None:
    if not posterior.inducing.size:
        raise ValueError("it has no inducing points")
    with float64():
        found = posterior.marginals(posterior.inducing[:1])
    if not np.isfinite(found).all():
        raise ValueError("its posterior is not finite")


def _check_model(model: _CertifiedProcess) -> None:
    one_of("predictor", model.certificate.predictor, PREDICTORS)
    if model.columns is not None and len(model.columns) != model.posterior.inducing.shape[1]:
        raise ValueError("its columns and their names do not match")


def _columns_of(model: _CertifiedProcess) -> file.TableModel:
    return file.TableModel(model, model.posterior.inducing.shape[1], model.columns)


_AS_GIVEN = file.exactly(float, int, list)  # `Process` checks these
_PROCESS = file.record(
    Process,
    {
        "kernel": file.TEXT,
        "length": _AS_GIVEN,
        "amplitude": file.number(POSITIVE),
        "mean": file.number(),
        "warp": _AS_GIVEN,
    },
)
_POSTERIOR = file.record(
    SparsePosterior,
    {
        "prior": _PROCESS,
        "inducing": file.array("points", "columns"),
        "mean": file.array("points", domain=file.MODERATE),
        "log_scale": file.array("points", domain=Domain("below 100", lambda x: x < 100)),
        "lower": file.array("points", "points", domain=file.MODERATE),
        "jitter": file.number(),
    },
    check=_check_posterior,
)
_SHARED = {"certificate": file.CERTIFICATE, "posterior": _POSTERIOR, "columns": file.COLUMNS}
UNCERTIFIED = file.record(
    UncertifiedRegressor,
    {"posterior": _POSTERIOR, "target_range": RANGE, "predictor": file.TEXT},
    check=lambda model: one_of("predictor", model.predictor, PREDICTORS),
)
REGRESSOR = file.record(
    ProcessRegressor, {**_SHARED, "target_range": file.optional(RANGE)}, check=_check_model
)
_CLASSIFIER = file.record(
    ProcessClassifier, {**_SHARED, "classes": file.labels(2)}, check=_check_model
)
file.store_as(ProcessRegressor, "pbjax process regressor", REGRESSOR, for_tables=_columns_of)
file.store_as(ProcessClassifier, "pbjax process classifier", _CLASSIFIER, for_tables=_columns_of)
