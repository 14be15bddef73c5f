"""Fitting a Gaussian process by its bound, and the certified processes that result."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from pbjax._numerics.checks import FINITE, interval, require, within
from pbjax._rows import Rows, column, column_names, in_order
from pbjax.certificates import Certificate, Ledger, beside_constant
from pbjax.models._fitting import in_blocks
from pbjax.models._kernels import as_matrix, classes_and_signs
from pbjax.models.gp._losses import SIGN, Loss
from pbjax.models.gp._process import Process, SparsePosterior
from pbjax.models.gp._training import HYPERPARAMETERS, INDUCING, certify, train
from pbjax.problems import WithCertificate
from pbjax.storage import Labels, Stored, TableModel

_SCALED = (
    "Any scaling of the columns or the target, and the prior at the centre of the grid, were fixed "
    "without looking at these rows, not even at their inputs."
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _CertifiedProcess(WithCertificate, Stored):
    certificate: Certificate
    posterior: SparsePosterior
    columns: tuple[str, ...] | None = dataclasses.field(default=None, kw_only=True)

    def _marginals(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        return in_blocks(self.posterior.marginals, as_matrix(in_order(X, self.columns)))

    def _remarks(self) -> Iterator[str]:
        prior, names = self.posterior.prior, ("length", "warp", "amplitude", "mean")
        sizes = ", ".join(f"{name} {_in_words(getattr(prior, name))}" for name in names)
        yield (
            f"The prior has the {prior.kernel} kernel, with {sizes}. There are "
            f"{len(self.posterior.inducing):,} inducing points."
        )

    def _check_loaded(self) -> None:
        require("a trial prediction", self.posterior.marginals(self.posterior.inducing[:1]), FINITE)

    def _table_model(self) -> TableModel:
        return TableModel(self, self.posterior.inducing.shape[1], self.columns)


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

        With `return_std`, also the posterior's standard deviation of f there. That is before any
        clipping, and leaves out the noise of a target around f.
        """
        marginals, claimed = self._marginals(X), self.certificate
        values = predictions(*marginals, claimed.predictor, self.target_range, claimed.averaged)
        return (values, marginals[1]) if return_std else values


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
        values = predictions(*self._marginals(X), self.certificate.predictor, None, False)
        return self.classes[(values > 0).astype(int)]

    def decision_function(self, X: Any, *, return_std: bool = False) -> Any:
        """The posterior's mean of f for each row, and with `return_std` its standard deviation."""
        means, deviations = self._marginals(X)
        return (means, deviations) if return_std else means


def fit_regressor(
    X: Any,
    y: Any,
    *,
    loss: str = "band",
    band: float | None = None,
    target_range: tuple[float, float] | None = None,
    prior: Process | None = None,
    learn: Collection[str] = HYPERPARAMETERS,
    inducing: int = INDUCING,
    predictor: str = "gibbs",
    delta: float = 0.05,
    groups: Any = None,
    choices: Mapping[str, int] | None = None,
) -> ProcessRegressor:
    """Fit a Gaussian process by minimising a bound on its true loss. No row is set aside.

    Args:
        X: The inputs, best centred and of about unit size. They may not be scaled by statistics of
            these rows: `PACBayesRegressor(prior="origin")` takes raw columns.
        y: The targets.
        loss: "band" is 1 for an error beyond ±`band`, and "inverted_gaussian" is
            1 − exp(−(error/band)²). "absolute" and "squared" need a `target_range`.
        band: The width of the first two, in the target's units, fixed without these rows.
        target_range: The lowest and highest target that can occur. Predictions are clipped to it.
        prior: The centre of the grid of priors. By default it has the rbf kernel, a length for
            columns of unit size, and an amplitude in proportion to the band or the range.
        learn: What moves on the grid, and is charged: any of "length", which all columns share,
            "lengths" and "warps", of which each column has its own, "amplitude" and "mean".
        inducing: The number of inducing points. With as many as rows, the posterior is exact.
        predictor: What `predict` does, and so what is certified. "gibbs" draws a function for each
            row and call, and "deterministic" is the posterior's mean. That multiplies the bound by
            2 for "band", and by 1.264 for "inverted_gaussian".
        delta: The probability that the certificate may fail.
        groups: For each row, the subject that it belongs to. Each group then counts once.
            "independent" vouches instead that equal rows are chance, as in `pbjax.Rows`.
        choices: The lists from which anything else was picked with these rows, by name and length.

    Example:
        >>> X = np.random.default_rng(0).normal(size=(250, 1))
        >>> fit_regressor(X, np.sin(X[:, 0]), band=0.1).certificate.bound < 0.2
        True
    """
    ends = None if target_range is None else interval("target_range", target_range)
    X, columns = as_matrix(X), column_names(X)
    y = column("y", y, len(X))
    require("y", y, FINITE if ends is None else within("target_range", *ends))
    rows, sized = Rows((X, y.astype(float)), groups=groups), Loss.of_regression(loss, band, ends)
    prior = sized.default_prior("rbf", X.shape[1]) if prior is None else prior
    ledger = Ledger.of(delta, choices=choices)
    posterior, ledger = train(rows, sized, prior, ledger, predictor, learn, inducing)
    found = certify(posterior, rows, sized, ledger, predictor, [_SCALED, *declared_range(ends)])
    return ProcessRegressor(found, posterior, ends, columns=columns)


def fit_classifier(
    X: Any,
    y: Any,
    *,
    prior: Process | None = None,
    learn: Collection[str] = HYPERPARAMETERS,
    inducing: int = INDUCING,
    predictor: str = "gibbs",
    delta: float = 0.05,
    groups: Any = None,
    choices: Mapping[str, int] | None = None,
) -> ProcessClassifier:
    """Fit a Gaussian process to two classes, by minimising a bound on the true error of its sign.

    The arguments are those of `fit_regressor`. A sign does not depend on the amplitude, so that is
    never learned. The deterministic predictor has twice the bound of the Gibbs one.
    """
    X, columns, loss = as_matrix(X), column_names(X), Loss(SIGN)
    classes, signs = classes_and_signs(y, len(X))
    rows, ledger = Rows((X, signs), groups=groups), Ledger.of(delta, choices=choices)
    prior = loss.default_prior("rbf", X.shape[1]) if prior is None else prior
    posterior, ledger = train(rows, loss, prior, ledger, predictor, learn, inducing)
    assumptions = [_SCALED, "No label can occur but these two."]
    found = certify(posterior, rows, loss, ledger, predictor, assumptions)
    found = beside_constant(found, signs, rows.weights)
    return ProcessClassifier(found, posterior, classes, columns=columns)


def declared_range(ends: tuple[float, float] | None) -> list[str]:
    """What a certificate assumes of the target's range, if one was declared."""
    return [f"The target's range, {[*ends]}, was known beforehand."] if ends else []


def predictions(
    means: Any, deviations: Any, predictor: str, ends: tuple[float, float] | None, averaged: bool
) -> np.ndarray:
    """Predict from the marginals of f, by a Gibbs draw or the mean, clipped to `ends`.

    If `averaged`, the deterministic prediction is the mean of the clipped f.
    """
    if predictor == "gibbs":
        # Noise that repeats would tie the rows together, so it comes from the operating system.
        means = means + deviations * np.random.default_rng().standard_normal(len(means))
    elif averaged and ends:  # The clipped f lies above the low end by its absolute error there.
        loss = Loss("absolute", ends[1] - ends[0], ends[0])
        shares = in_blocks(lambda *block: loss.expected(*block, loss.low), means, deviations)
        means = loss.low + loss.width * shares
    return means if ends is None else np.clip(means, *ends)


def _in_words(value: Any) -> str:
    if np.ndim(value) == 0:
        return f"{value:.4g}"
    if len(value) > 12:
        return f"{min(value):.4g} to {max(value):.4g}"
    return f"({', '.join(map(_in_words, value))})"


@dataclasses.dataclass(frozen=True, eq=False)
class UncertifiedRegressor:
    """A GP regressor with no certificate, as its target's range was read off the data."""

    posterior: SparsePosterior
    target_range: tuple[float, float]
    predictor: str

    certificate = None

    def predict(self, X: np.ndarray, *, return_std: bool = False) -> Any:
        means, deviations = in_blocks(self.posterior.marginals, X)
        values = predictions(means, deviations, self.predictor, self.target_range, True)
        return (values, deviations) if return_std else values
