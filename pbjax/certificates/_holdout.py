"""Test-set bounds of a fitted classifier: on its errors, or on its disagreements with another."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pbjax._rows import GROUPS_ASSUMPTION, Rows, column, unpacked
from pbjax._rows.fitted import as_new_to
from pbjax.certificates._certificate import Certificate
from pbjax.certificates._claim import ERROR_RATE, Claim, error_rate
from pbjax.certificates._composite import combine, joined
from pbjax.certificates._display import FOR_COMPARISON
from pbjax.certificates._record import Ledger
from pbjax.certificates._theorems import THEOREMS
from pbjax.certificates._verification import DISAGREEMENT, OUTER, REFERENCE
from pbjax.predictors import Predictor

UNSEEN = (
    "Nothing about the predictor was trained, tuned or chosen with these rows, but for the choices "
    "charged."
)
_AT_RANDOM = "They were split off at random, without looking at the data."
_SUBGROUPS = (
    "The rule that gives a row's subgroup was fixed without looking at these rows. A subgroup with "
    "no row here is not covered."
)
_UNLABELLED = (
    "The inputs come from the distribution that the reference is certified on. The reference never "
    "saw them, even without labels. If it is the best of several, its certificate pays for that."
)
_BOTH_UNSEEN = (
    "Pass only inputs that neither the model nor the reference saw, and split them off before any "
    "fitting. These were seen by the {}"
)


def certify_holdout(
    model: Any,
    X: Any,
    y: Any,
    *,
    delta: float = 0.05,
    groups: Any = None,
    by: Any = None,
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
        by: For each row, its subgroup, such as a sex, a site or its class. The subgroups share δ.
            The result's `parts` then holds each one's certificate, under its name as text, and its
            `bound` is the largest of theirs.
        choices: If this is the best of several models on these rows, how many: `{"model": 3}`.

    Raises:
        ValueError: The model shows that it was trained on these rows.

    Example:
        >>> labels = np.arange(1000) % 10 > 0
        >>> print(f"{certify_holdout(lambda X: X >= 0, np.arange(1000), labels).bound:.4f}")
        0.1170
    """
    ledger = Ledger.of(delta, choices=choices)
    predict = _predict_of("model", model)
    X, y, rows = unpacked(X, y, groups)
    y = column("y", y)
    if not len(y):
        raise ValueError("y is empty: the bound needs at least one row")
    predictions = column("the prediction", predict(X), len(y))
    require_labels(predictions, y)
    rows = as_new_to([model], X, y, rows or Rows.labelled(X, y, groups=groups))
    if by is not None:
        return _by_subgroup(predictions != y, rows, ledger, _predictor_of(model), by)
    found = holdout_of_mistakes(predictions != y, rows, ledger, _predictor_of(model), _AT_RANDOM)
    return beside_constant(found, y, rows.weights)


def _by_subgroup(
    mistakes: np.ndarray, rows: Rows, ledger: Ledger, predictor: str, by: Any
) -> Certificate:
    """Certify the error rate in each subgroup, with an equal share of δ.

    Given every draw's subgroup, the draws in each are still independent. So the number of subgroups
    may be read from the data, but only if no draw (a group of rows) lies in two of them.
    """
    by = column("by", by, len(rows))
    names, codes = np.unique(by.astype(str) if by.dtype == object else by, return_inverse=True)
    if len(names) > max(10, rows.n / 2):
        raise ValueError(f"by has {len(names):,} values for n = {rows.n:,}: put them in a few bins")
    if rows.groups is not None and len(np.unique(rows.groups * len(names) + codes)) > rows.n:
        raise ValueError(
            "a group has rows in several subgroups of by. Certify each subgroup's rows alone, and "
            "charge a list of subgroups that was fixed beforehand in choices="
        )
    parts, share = {}, ledger.divided(len(names))
    for code, name in enumerate(map(str, names)):
        own = np.flatnonzero(codes == code)
        part = holdout_of_mistakes(
            mistakes[own], rows.take(own), share, predictor, _AT_RANDOM, _SUBGROUPS
        )
        parts[name] = dataclasses.replace(part, quantity=f"{part.quantity} in subgroup {name}")
    assumptions = dict.fromkeys(words for part in parts.values() for words in part.assumptions)
    quantity = f"error rate{' per group' * (rows.groups is not None)} in each subgroup"
    return combine("worst", parts, Ledger(ledger.shares), predictor, quantity, [*assumptions])


def certify_by_disagreement(
    model: Any,
    reference: Any,
    X: Any,
    *,
    delta: float = 0.05,
    groups: Any = None,
    choices: Mapping[str, int] | None = None,
) -> Certificate:
    """Bound the error rate of any classifier, from a certified one and new inputs without labels.

    Wherever `model` errs, `reference` errs or the two disagree. So the bound is the reference's,
    plus the test-set bound on how often they disagree. The result has both as its `parts`.

    Args:
        model: An object with `predict`, or a function, that gives one label for each row of `X`. It
            may have been trained in any way on any rows but those of `X`, the reference's included.
        reference: A classifier with a certificate on its error rate: anything with `predict`, and
            `certificate` or `certificate_`. For a deterministic one it may also be the pair
            `(classifier, certificate)`, as after `certify_holdout`.
        X: Inputs that neither has seen, from the distribution of the reference's rows. It may be a
            part of `Rows(inputs).split`, which knows which of them repeat in the other part.
        delta: The probability that the bound on the disagreement fails. The reference's δ is added.
        groups: As in `certify_holdout`. Give them if, and only if, the reference counted groups.
        choices: If this is the best of several models on these inputs, how many: `{"model": 3}`.
            A choice among references must be charged here, and in their own certificates too.

    Raises:
        ValueError: Either classifier shows that it was trained on these inputs, or the reference's
            certificate is no upper bound on the error rate of its predictions.

    Example:
        >>> X, line = np.linspace(-1, 1, 2000), lambda X: X > 0
        >>> reference = line, certify_holdout(line, X[::2], X[::2] > 0.04, delta=0.025)
        >>> found = certify_by_disagreement(lambda X: X > 0.02, reference, X[1::2], delta=0.025)
        >>> print(f"{found.bound:.4f} {found.delta}")
        0.0490 0.05
    """
    ledger, rows = Ledger.of(delta, choices=choices), X if isinstance(X, Rows) else None
    reference, certificate = _with_error_rate(reference)
    if rows is not None:
        X = rows.data
        if groups is not None or (type(X) is tuple and len(X) == 2 and np.ndim(X[1]) == 1):
            raise ValueError("a Rows as X must hold the inputs and any groups, and no labels")
    ours = column("the model's prediction", _predict_of("model", model)(X))
    if not len(ours):
        raise ValueError("X is empty: the bound needs at least one input")
    theirs = column("the reference's prediction", _predict_of(REFERENCE, reference)(X), len(ours))
    require_labels(ours, theirs, name="the reference's prediction")
    # Copies go by the inputs alone, since a Gibbs reference can give two of them different labels.
    rows = rows or Rows.labelled(X, np.zeros(len(ours)), groups=groups)
    is_per_group = "per group" in certificate.quantity or any(
        GROUPS_ASSUMPTION in words for words in certificate.assumptions
    )
    if is_per_group != (rows.groups is not None):
        raise ValueError(
            "the reference's error rate is per group, so give each input's subject in groups="
            if is_per_group
            else "the reference's error rate is per row, and cannot be added to a rate per group: "
            "certify it with groups too, or pass one input of each group"
        )
    for name, each in {"model": model, REFERENCE: reference}.items():
        rows = as_new_to([each], X, theirs, rows, _BOTH_UNSEEN.format(name))
    found = holdout_of_mistakes(ours != theirs, rows, ledger, _predictor_of(model), _UNLABELLED)
    quantity = found.quantity.replace(ERROR_RATE.name, "rate of disagreement with the reference")
    parts = {REFERENCE: certificate, DISAGREEMENT: dataclasses.replace(found, quantity=quantity)}
    return joined("disagreement", parts, found)


def _with_error_rate(reference: Any) -> tuple[Any, Certificate]:
    """Return a classifier and its certificate. Raise unless that bounds its whole error rate."""
    is_pair = type(reference) is tuple and len(reference) == 2
    classifier, found = reference if is_pair else (reference, _certificate_of(reference))
    if not isinstance(found, Certificate):
        raise TypeError(
            "reference must be a fitted classifier with a certificate, or the pair (classifier, "
            f"certificate), got {type(reference).__name__}"
        )
    quantity, theorem = found.quantity, THEOREMS.get(found.parts.get(OUTER, found).theorem)
    if theorem and theorem.quantity not in ("risk", ERROR_RATE.name):  # whatever its user called it
        quantity = theorem.quantity
    is_whole = quantity in (ERROR_RATE.name, error_rate("per group").name)
    if not (is_whole and found.is_error_rate and found.side == "upper"):
        raise ValueError(
            f"the reference needs an upper bound on its error rate over all new rows, but has "
            f"the {found.side} bound on its {quantity!r}. If a Problem's loss counts the "
            'mistakes of predict, give it quantity="error rate"'
        )
    if found.predictor != _predictor_of(classifier):
        raise ValueError(
            f"the reference's certificate is about the {found.predictor} predictor, but it is "
            f"paired with a {_predictor_of(classifier)} one: pass the certified object itself"
        )
    if (outcome := found.verify()).status == "failed":
        raise ValueError(f"the reference's certificate does not verify: {outcome.reason}")
    return classifier, found


def _predict_of(name: str, model: Any) -> Callable[[Any], Any]:
    if not callable(predict := getattr(model, "predict", model)):
        raise TypeError(f"{name} must have predict or be a function, got {type(model).__name__}")
    return predict


def _certificate_of(model: Any) -> Any:
    """The certificate that a model carries, or None. A model's `predict` method stands for it."""
    if getattr(model, "__name__", None) == "predict":
        model = getattr(model, "__self__", model)
    return getattr(model, "certificate_", None) or getattr(model, "certificate", None)


def _predictor_of(model: Any) -> str:
    """What a certificate calls this model. One without a certificate is taken as deterministic."""
    return getattr(_certificate_of(model), "predictor", "deterministic")


def holdout_of_mistakes(
    mistakes: np.ndarray, rows: Rows, ledger: Ledger, predictor: str, *more: str
) -> Certificate:
    """Certify a classifier's error rate by the test-set bound, from its held-out mistakes.

    `predictor` is its name in the certificate, and `more` are further assumptions.
    """
    assumptions = [*rows.assumptions, UNSEEN, *more]
    claim = Claim(n=rows.n, predictor=Predictor(predictor), assumptions=assumptions)
    return claim.certify_mistakes(mistakes, rows, ledger)


def require_labels(predictions: np.ndarray, y: np.ndarray, *, name: str = "y") -> None:
    """Raise if the predictions are scores, or unlike the labels `y`, which are called `name`."""
    if len({isinstance(array[0], str) for array in (predictions, y)}) > 1 and not any(
        predictions == y
    ):
        raise ValueError(
            f"the model predicts labels like {predictions[0]!r}, but {name} has {y[0]!r}"
        )
    if predictions.dtype.kind == "f" and not np.isin(predictions[predictions % 1 != 0], y).all():
        raise ValueError("the model predicts fractions, such as scores, where labels are needed")
    if not any(isinstance(array[0], str) for array in (predictions, y)):
        strange, missed = ~np.isin(predictions, y), ~np.isin(y, predictions)
        if min(strange.sum(), missed.sum()) > max(10, len(y) / 5):
            warnings.warn(
                f"the model often predicts {predictions[strange][0]}, which is not in {name}, and "
                f"never {y[missed][0]}: are the labels coded in the same way?",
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
