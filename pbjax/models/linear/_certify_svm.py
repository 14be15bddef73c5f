"""`certify_svm`: a certificate for a classifier that scikit-learn has already trained."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._numerics.precision import float64
from pbjax._rows import Counted, Rows, column, in_order
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._baseline import beside_constant
from pbjax.certificates._claim import PRODUCTS, Claim, Evidence, error_rate
from pbjax.models.linear._losses import margin_risk, row_losses
from pbjax.models.linear._selection import (
    MUS,
    ROWS_PER_STEP,
    ListSearch,
    bound_on_predictor,
    claimed_margin,
    margins,
)
from pbjax.models.linear._sklearn import ModelFigures, Unwrapped, figures_of, refusal
from pbjax.predictors import Predictor

_SEARCH_SCORES = 8192
_BY_HAND = (
    "No scaling, imputation, selection of columns or other preprocessing that came before the "
    "model was fitted on these rows, not even on their inputs alone.",
    "The kernel, its parameters and the list of classes were fixed without these rows, but for the "
    "choices charged. Tuning them by hand is a choice. C is free.",
)


def certify_svm(
    model: Any,
    X: Any,
    y: Any,
    *,
    delta: float = 0.05,
    predictor: str = "deterministic",
    groups: Any = None,
    choices: Mapping[str, int] | None = None,
) -> Certificate:
    """Bound the true error of a fitted SVM or linear classifier, from its own training rows.

    The posterior is a Gaussian along the model's weights, and the prior is N(0, I). No rows are
    held out, and for that the bound is usually well above that of `pbjax.certify_holdout`.

    Args:
        model: A fitted `SVC`, `NuSVC`, `LinearSVC`, `LogisticRegression`, `SGDClassifier` or
            `Perceptron`. It may end a `Pipeline` whose steps learn nothing from the rows, or have
            won a `GridSearchCV` or `RandomizedSearchCV`, whose kernels are then charged.
        X: The training rows. Other rows from the same distribution serve too.
        y: Their labels.
        delta: The probability of failure.
        predictor: "deterministic" for the model itself. "gibbs" is for the model with noise added
            to its scores; the certificate's assumptions say how much.
        groups: For each row, the subject that it belongs to. Each group then counts once.
            "independent" vouches instead that rows are equal only by chance.
        choices: The length of each list from which you picked a kernel or a preprocessing by hand.

    Raises:
        ValueError: The model cannot be certified on these rows. The message says what to do.

    Example:
        >>> from sklearn.svm import SVC
        >>> X = np.random.default_rng(0).normal(size=(1000, 2))
        >>> y = X[:, 0] > 0
        >>> print(f"{certify_svm(SVC(gamma=0.1).fit(X, y), X, y).bound:.1f}")
        0.4
    """
    thetas, outside = margins(predictor), Ledger.of(delta, choices=choices)
    X = in_order(X, getattr(model, "feature_names_in_", None))
    y = column("y", y, np.shape(X)[0])
    found = Unwrapped(model, X, y, Rows.labelled(X, y, groups=groups)).bare()
    figures, rows = figures_of(found.model, found.X), found.rows
    labels = _class_numbers(y, found.model.classes_)
    outside = outside.charging({"grid": found.grid})

    # Any cell would be valid, so the search may look at a weighted draw of the fewer rows.
    fewer = rows.countings[-1]
    few, n = fewer.rows, fewer.n
    if rows.groups is not None or len(few) * figures.scores.shape[1] > _SEARCH_SCORES:
        size = max(512, _SEARCH_SCORES // figures.scores.shape[1])
        few = few[np.searchsorted(np.cumsum(fewer.weights), (np.arange(size) + 0.5) / size)]

    def bound(intercept: Array, margin: Array, mu: Array, delta: Array) -> Array:
        units = _unit_scores(figures, intercept)[0][few]
        risk = margin_risk(lambda x: mu * x, units, labels[few], margin, batch_size=ROWS_PER_STEP)
        return bound_on_predictor(bounds.seeger(risk, mu**2 / 2, n, delta), margin, predictor)

    search = ListSearch(bound, {"intercept": _intercepts(figures), "margin": thetas}, {"mu": MUS})
    at = search.best(outside)
    with float64():
        scores, norm = _unit_scores(figures, at["intercept"])
        if not (jnp.linalg.norm(scores, axis=1) <= 1 + 1e-6).all():  # by Cauchy-Schwarz
            raise refusal("its scores are larger than its weights allow", "Fit it again")
    losses = row_losses(at["mu"] * np.asarray(scores), labels, at["margin"])

    assumptions = [*rows.assumptions, *_BY_HAND, *found.assumptions, *figures.assumptions]
    if predictor == "gibbs":
        assumptions.append(
            "For each row, the Gibbs predictor adds to each column of the decision function "
            f"independent normal noise with standard deviation {float(norm) / at['mu']!r}·"
            f"√(κ(x, x) + {at['intercept'] ** 2!r}). It breaks a tie at random."
        )

    def certify(counted: Counted) -> Certificate:
        claim = Claim(
            n=counted.n,
            predictor=Predictor(predictor, margin=claimed_margin(at["margin"], predictor)),
            quantity=error_rate("" if rows.groups is None else "per group"),
            assumptions=assumptions,
            rounding=PRODUCTS,
        )
        evidence = Evidence(counted.mean(losses), at["mu"] ** 2 / 2)
        return claim.certify(evidence, search.ledger(outside))

    return beside_constant(rows.certified(certify), y, rows.weights)


def _class_numbers(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Each label's position among the model's classes, or −1."""
    positions = {label: k for k, label in enumerate(classes.tolist())}
    labels = np.array([positions.get(label, -1) for label in y.tolist()])
    if (labels < 0).all():
        raise ValueError(f"y holds labels like {y[0]!r}, but the model knows {classes.tolist()}")
    return labels


def _intercepts(figures: ModelFigures) -> np.ndarray:
    """The values of the constant feature. As they cannot follow the rows, they range widely."""
    if figures.bias_square is None:
        return np.zeros(1)
    return 2.0 ** (np.arange(-3, 1) if figures.is_bounded else np.arange(-4, 11, 2))


def _unit_scores(figures: ModelFigures, intercept: Any) -> tuple[Array, Array]:
    """Each class's score under weights of length 1 and inputs of length 1, and the true length."""
    square = figures.square + (figures.bias_square / intercept**2 if figures.bias_square else 0)
    norm = jnp.sqrt(jnp.where(square > 0, square, 1))
    spread = jnp.sqrt(jnp.maximum(figures.diagonal + intercept**2, 1e-300))
    scores = figures.scores / (norm * spread[:, None])
    if scores.shape[1] == 1:  # half of the vector for each class, in opposite directions
        scores = jnp.hstack([-scores, scores]) * math.sqrt(0.5)
    return scores, norm
