"""`fit_regressor` and `fit_classifier`: their arguments, and the priors that they start from."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from pbjax._numerics.checks import FINITE, Domain, interval, one_of, require, scalar, within
from pbjax._rows import Rows, column, column_names
from pbjax.certificates._baseline import beside_constant
from pbjax.certificates._theorems import Bound
from pbjax.models.gp._grid import HYPERPARAMETERS
from pbjax.models.gp._losses import REGRESSION_LOSSES, SIGN, Loss
from pbjax.models.gp._posterior import Process
from pbjax.models.gp._predictors import ProcessClassifier, ProcessRegressor
from pbjax.models.gp._training import INDUCING, Settings, train_and_certify
from pbjax.models.linear._kernels import as_matrix
from pbjax.models.linear._predictors import classes_and_signs
from pbjax.models.linear._regressor import BOUNDS, POWERS

# The variance of a squared error has the fourth power of this size.
_SIZE = Domain("from 1e-70 to 1e70 (if y is not, rescale it)", lambda x: (x >= 1e-70) & (x <= 1e70))
_SCALED = (
    "Any scaling of the columns or the target, and the prior at the centre of the grid, were fixed "
    "without looking at these rows, not even at their inputs."
)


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
    sized = regression_loss(loss, band, ends)
    settings = Settings(
        loss=sized,
        prior=default_prior("rbf", X.shape[1], sized) if prior is None else prior,
        learned=_hyperparameters(learn),
        inducing=inducing,
        predictor=predictor,
        delta=delta,
        theorems=theorems_for(sized, "best"),
        choices=choices,
        assumptions=[_SCALED, *declared_range(ends)],
    )
    y = y.astype(np.float64)
    posterior, certificate = train_and_certify(X, y, Rows.labelled(X, y, groups=groups), settings)
    return ProcessRegressor(certificate, posterior, ends, columns=columns)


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
    settings = Settings(
        loss=loss,
        prior=default_prior("rbf", X.shape[1], loss) if prior is None else prior,
        learned=[name for name in _hyperparameters(learn) if name != "amplitude"],
        inducing=inducing,
        predictor=predictor,
        delta=delta,
        choices=choices,
        assumptions=[_SCALED, "No label can occur but these two."],
    )
    rows = Rows.labelled(X, signs, groups=groups)
    posterior, certificate = train_and_certify(X, signs, rows, settings)
    certificate = beside_constant(certificate, signs, rows.weights)
    return ProcessClassifier(certificate, posterior, classes, columns=columns)


def regression_loss(name: str, band: float | None, ends: tuple[float, float] | None) -> Loss:
    """The loss with its sizes. It raises if they are missing, or belong to another."""
    one_of("loss", name, REGRESSION_LOSSES)
    if name not in POWERS:
        if band is None:
            raise ValueError(f"loss={name!r} needs band, its width in the target's units")
        return Loss(name, scalar("band", band, _SIZE))
    if band is not None:
        raise ValueError(f"loss={name!r} takes no band: pass loss='band'")
    if ends is None:
        raise ValueError(f"loss={name!r} needs target_range, known without looking at these rows")
    return Loss(name, scalar("the length of the target's range", ends[1] - ends[0], _SIZE), ends[0])


def theorems_for(loss: Loss, bound: str) -> tuple[Bound, ...]:
    """The inequalities that a name stands for. A band's loss gains nothing from its variance."""
    if bound == "empirical_bernstein" and not loss.is_clipped:
        raise ValueError(f"bound={bound!r} is for the absolute and squared losses")
    return BOUNDS[bound if loss.is_clipped else "seeger"]


def default_prior(kernel: str, columns: float, loss: Loss) -> Process:
    """For columns whose variances add up to `columns`."""
    if loss.name == SIGN:
        return Process(kernel, length=columns**0.5)
    if loss.is_clipped:
        half = loss.width / 2
        return Process(kernel, length=2 * columns**0.5, amplitude=half, mean=loss.low + half)
    return Process(kernel, length=2 * columns**0.5, amplitude=4 * loss.width)


def declared_range(ends: tuple[float, float] | None) -> list[str]:
    """What a certificate assumes of a range, if there is one."""
    if ends is None:
        return []
    return [f"The target's range, [{ends[0]!r}, {ends[1]!r}], was known beforehand."]


def _hyperparameters(learn: Collection[str]) -> list[str]:
    names = [learn] if isinstance(learn, str) or not isinstance(learn, Collection) else list(learn)
    for name in names:
        one_of("each entry of learn", name, HYPERPARAMETERS)
    return names
