"""The test-set bound of a fitted classifier, and its comparison with a constant prediction."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from pbjax._rows import Rows, column, unpacked
from pbjax._rows.fitted import as_new_to
from pbjax.certificates._certificate import Certificate
from pbjax.certificates._claim import Claim
from pbjax.certificates._display import FOR_COMPARISON
from pbjax.certificates._record import Ledger
from pbjax.predictors import Predictor

_UNSEEN = (
    "Nothing about the predictor was trained, tuned or chosen with these rows, but for the choices "
    "charged."
)
_AT_RANDOM = "They were split off at random, without looking at the data."


def certify_holdout(
    model: Any,
    X: Any,
    y: Any,
    *,
    delta: float = 0.05,
    groups: Any = None,
    choices: Mapping[str, int] | None = None,
) -> Certificate:
    """Bound the error rate of any fitted classifier, from rows that it never saw.

    Args:
        model: An object with `predict`, or a function, that gives one label for each row of `X`.
        X: Rows that played no part in training, tuning or preprocessing. Split them off at random,
            without stratifying.
        y: Their labels, or None if `X` is a `Rows` of inputs and labels. A `Rows` from a split also
            records which of its rows are repeated on the other side of the split.
        delta: The probability of failure.
        groups: For each row, the subject that it belongs to. Each group then counts once, and no
            group may have rows among those that the model saw. "independent" vouches instead that
            rows are equal only by chance.
        choices: If this is the best of several models on these rows, how many: `{"model": 3}`.

    Raises:
        ValueError: The model shows that it was trained on these rows.

    Example:
        >>> labels = np.arange(1000) % 10 > 0
        >>> print(f"{certify_holdout(lambda X: X >= 0, np.arange(1000), labels).bound:.4f}")
        0.1170
    """
    ledger = Ledger.of(delta, choices=choices)
    predict = getattr(model, "predict", model)
    if not callable(predict):
        raise TypeError(f"model must have predict or be a function, got {type(model).__name__}")
    X, y, rows = unpacked(X, y, groups)
    y = column("y", y)
    if not len(y):
        raise ValueError("y is empty: the bound needs at least one row")
    predictions = column("the prediction", predict(X), len(y))
    require_labels(predictions, y)
    predictor = getattr(getattr(model, "certificate_", None), "predictor", "deterministic")
    rows = as_new_to([model], X, y, rows or Rows.labelled(X, y, groups=groups))
    found = holdout_of_mistakes(predictions != y, rows, ledger, predictor, _AT_RANDOM)
    return beside_constant(found, y, rows.weights)


def holdout_of_mistakes(
    mistakes: np.ndarray, rows: Rows, ledger: Ledger, predictor: str, *more: str
) -> Certificate:
    """Certify a classifier's error rate by the test-set bound, from its held-out mistakes.

    `predictor` is its name in the certificate, and `more` are further assumptions.
    """
    assumptions = [*rows.assumptions, _UNSEEN, *more]
    claim = Claim(n=rows.n, predictor=Predictor(predictor), assumptions=assumptions)
    return claim.certify_mistakes(mistakes, rows, ledger)


def require_labels(predictions: np.ndarray, y: np.ndarray) -> None:
    """Raise if the predictions are scores, or labels of another type than those in `y`."""
    if len({isinstance(array[0], str) for array in (predictions, y)}) > 1 and not any(
        predictions == y
    ):
        raise ValueError(f"the model predicts labels like {predictions[0]!r}, but y has {y[0]!r}")
    if predictions.dtype.kind == "f" and not np.isin(predictions[predictions % 1 != 0], y).all():
        raise ValueError("the model predicts fractions, such as scores, where labels are needed")
    if not any(isinstance(array[0], str) for array in (predictions, y)):
        strange, missed = ~np.isin(predictions, y), ~np.isin(y, predictions)
        if min(strange.sum(), missed.sum()) > max(10, len(y) / 5):
            warnings.warn(
                f"the model often predicts {predictions[strange][0]}, which is not in y, and never "
                f"{y[missed][0]}: are the labels coded in the same way?",
                stacklevel=3,
            )


def beside_constant(certificate: Certificate, labels: Any, weights: np.ndarray) -> Certificate:
    """Return the certificate, with a remark if a constant classifier about matches its bound.

    `weights` says what each of the labelled rows counts for, and totals 1.
    """
    totals: dict[Any, float] = {}
    for label, weight in zip(np.asarray(labels).tolist(), weights.tolist(), strict=True):
        totals[label] = totals.get(label, 0) + weight
    error = max(0.0, 1 - max(totals.values()))
    if certificate.bound < 0.9 * error:
        return certificate
    remark = (
        f"{FOR_COMPARISON}a constant does as well as this bound, or nearly: always predicting the "
        f"commonest class errs on {error:.2%} of these rows."
    )
    return dataclasses.replace(certificate, assumptions=(*certificate.assumptions, remark))
