"""What Pick-to-Learn can train: an estimator, a kernel machine, or a network.

A learner holds all rows, since it scores them. Its model depends on the picked ones alone.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import pandas as pd
from scipy import linalg, sparse
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import _safe_indexing

from pbjax._numerics.checks import POSITIVE, array_without_mask, scalar
from pbjax._numerics.reduction import capacity
from pbjax._rows import Rows, column
from pbjax.models._fitting import pad_to
from pbjax.models._kernels import Kernel, as_matrix
from pbjax.models._networks.network import Apply, Network
from pbjax.models._networks.start import require_fresh_start, require_rows_outside
from pbjax.models.compression._result import Constant, KernelMachine

Train = Callable[[Any, Any, np.ndarray], Any]


class Round(NamedTuple):
    """A classifier, the rows on which it errs, and by how much a rival class leads on each."""

    classifier: Any
    wrong: np.ndarray
    leads: np.ndarray


class Learner(Protocol):
    """`X` is the rows as `predict` takes them, and `y` their labels."""

    X: Any
    y: np.ndarray

    def learn(self, picked: np.ndarray) -> Round:
        """Train on these rows, which begin with those of the last call."""

    def require_fresh(self) -> None:
        """Raise if it has seen rows already, which might be these."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelLearner:
    """For `pick_to_learn`, kernel ridge regression on the classes, with 1 + an RBF kernel.

    It keeps the kernel's values between rounds, which takes 4 bytes × rows × picked rows, and a
    Cholesky factor, which takes 8 bytes × picked rows². The columns are not rescaled, so they
    should be alike, as those of an embedding are.

    Attributes:
        sigma: The width in exp(−‖x − z‖²/2σ²). The default is the root mean square distance of the
            first round's rows from their mean.
        ridge: What is added to the kernel matrix's diagonal.
    """

    sigma: float | None = None
    ridge: float = 0.01

    def __post_init__(self) -> None:
        scalar("ridge", self.ridge, POSITIVE)
        if self.sigma is not None:
            scalar("sigma", self.sigma, POSITIVE)


def learner_for(given: Any, X: Any, y: Any, apply_fn: Apply | None, params: Any) -> Learner:
    """The learner that the arguments of `pick_to_learn` describe."""
    if isinstance(X, Rows):
        raise TypeError("pick_to_learn sets no rows aside, so give it X and y, and not a Rows")
    if sparse.issparse(X):
        raise TypeError("X must be dense: pass X.toarray(), or let a pipeline make the features")
    is_estimator = isinstance(given, BaseEstimator) and is_classifier(given)
    if is_estimator or isinstance(given, KernelLearner):
        if apply_fn is not None or params is not None:
            raise TypeError("apply_fn and params go with a function that trains a network")
        return _OfEstimator(given, X, y) if is_estimator else _OfKernel(given, X, y)
    if not callable(given) or isinstance(given, type):
        raise TypeError(
            "learner must be a scikit-learn classifier, a KernelLearner(), or a function of "
            f"(params, X, y) that trains a network, got {given!r:.60}"
        )
    if apply_fn is None or params is None:
        raise TypeError("a function that trains a network needs apply_fn and the initial params")
    return _OfNetwork(given, Network.of(apply_fn, params), X, y)


def _leads(scores: np.ndarray, classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The best score less that of the true class. It is infinite if that has no score."""
    own = np.where(labels[:, None] == classes, scores, -np.inf).max(axis=1)
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(scores.max(axis=1) - own, nan=np.inf, posinf=np.inf)


def _judged(classifier: Any, scores: np.ndarray, classes: np.ndarray, y: np.ndarray) -> Round:
    wrong = np.flatnonzero((classes[scores.argmax(axis=1)] != y) | np.isnan(scores).any(axis=1))
    return Round(classifier, wrong, _leads(scores[wrong], classes, y[wrong]))


class _OfEstimator:
    """A fresh clone is fitted in each round."""

    def __init__(self, estimator: Any, X: Any, y: Any) -> None:
        self.X = X if isinstance(X, pd.DataFrame | pd.Series) else array_without_mask("X", X)
        self.y, self._estimator = column("y", y, len(self.X)), estimator
        self._is_checked = False

    def require_fresh(self) -> None:
        parts = jax.tree.leaves([self._estimator, *self._estimator.get_params().values()])
        if any(isinstance(part, FrozenEstimator) for part in parts):
            raise ValueError(
                "the learner holds a FrozenEstimator. If that was fitted on any of these rows, "
                "unfreeze it, or use certify_holdout on new rows. If not, pass held_out=True"
            )

    def learn(self, picked: np.ndarray) -> Round:
        classes = np.unique(self.y[picked])
        model: Any = Constant(classes)
        if len(classes) > 1:
            try:
                model = clone(self._estimator).fit(_safe_indexing(self.X, picked), self.y[picked])
            except ValueError as error:
                error.add_note(f"It was given {len(picked)} rows. If it needs more, raise start.")
                raise
        predicted = column("a prediction", model.predict(self.X), len(self.y))
        if not self._is_checked and len(set(predicted.tolist())) > 1:
            self._require_separate_rows(model, predicted)
        wrong = np.flatnonzero(predicted != self.y)
        return Round(model, wrong, self._leads(model, wrong))

    def _require_separate_rows(self, model: Any, predicted: np.ndarray) -> None:
        """One row may differ, since rounding can break a tie either way."""
        rows, self._is_checked = np.unique(np.linspace(0, len(self.y) - 1, 32, dtype=int)), True
        alone = np.ravel([model.predict(_safe_indexing(self.X, [row])) for row in rows])
        if np.sum(alone != predicted[rows]) > 1:
            raise ValueError(
                "the learner predicts another class for a row alone than among the others. Its "
                "predict must not be random, and a step that scales must learn that in its fit"
            )

    def _leads(self, model: Any, wrong: np.ndarray) -> np.ndarray:
        """Without a score for each class, all errors count as equally bad."""
        score = getattr(model, "decision_function", getattr(model, "predict_proba", None))
        if score and len(wrong):
            scores = np.asarray(score(_safe_indexing(self.X, wrong)))
            scores = np.outer(scores, [0, 1]) if scores.ndim == 1 else scores
            if scores.shape[1] == len(model.classes_):
                return _leads(scores, model.classes_, self.y[wrong])
        return np.zeros(len(wrong))


class _OfKernel:
    def __init__(self, settings: KernelLearner, X: Any, y: Any) -> None:
        self.X, self._settings = as_matrix(X), settings
        self.y, self._known = column("y", y, len(self.X)), 0
        self._columns = np.empty((0, len(self.X)), np.float32)  # picked rows × all rows
        self._factor = np.empty((0, 0))  # of the picked rows' kernel matrix, with the ridge

    def require_fresh(self) -> None:
        """It starts from nothing."""

    def learn(self, picked: np.ndarray) -> Round:
        if not self._known:
            self._centre = self.X[picked].mean(axis=0)
            self._points = self.X - self._centre
            spread = np.linalg.norm(self._points[picked]) / np.sqrt(len(picked))
            self._kernel = Kernel("rbf", 0.5 / (self._settings.sigma or spread or 1) ** 2)
        if len(picked) > len(self._columns):
            self._columns = pad_to(self._columns, min(capacity(len(picked), 64), len(self.X)))
        landmarks, columns = self._points[picked], self._columns[: len(picked)]
        columns[self._known :] = self._kernel(landmarks[self._known :], self._points)
        self._extend_factor(landmarks)
        self._known, classes = len(picked), np.unique(self.y[picked])
        targets = 1.0 * (self.y[picked, None] == classes)
        weights = linalg.cho_solve((self._factor.T, False), targets, check_finite=False)
        machine = KernelMachine(self._kernel, self._centre, landmarks, weights, classes)
        return _judged(machine, (weights.T.astype(np.float32) @ columns).T, classes, self.y)

    def _extend_factor(self, landmarks: np.ndarray) -> None:
        """Give the Cholesky factor a row for each landmark that is new in this round."""
        old, new = np.hsplit(self._kernel(landmarks[self._known :], landmarks), [self._known])
        left = linalg.solve_triangular(self._factor, old.T, lower=True, check_finite=False).T
        rest = new + self._settings.ridge * np.eye(len(new)) - left @ left.T
        corner = linalg.cholesky(rest, lower=True)
        self._factor = pad_to(self._factor, len(landmarks), len(landmarks))
        self._factor[self._known :] = np.hstack([left, corner])


class _OfNetwork:
    """Each round's training goes on from the last one's parameters."""

    def __init__(self, train: Train, network: Network, X: Any, y: Any) -> None:
        self._network, self._rows = network.for_rows(X, y)
        require_rows_outside(network, self._rows)
        (self.X, self.y), self._train = self._rows.data, train

    def require_fresh(self) -> None:
        require_fresh_start(self._network, self._rows)

    def learn(self, picked: np.ndarray) -> Round:
        params = self._train(self._network.params, *self._rows.take(picked).data)
        network = Network.of(self._network.apply_fn, params)
        if network.leaves.keys() != self._network.leaves.keys():
            raise TypeError(
                f"learner must return params like those it is given, got {params!r:.60}"
            )
        self._network = network = dataclasses.replace(network, made_up=self._network.made_up)
        scores = network.scores(self.X).astype(np.float64)
        return _judged(network, scores, np.arange(scores.shape[1]), self.y)
