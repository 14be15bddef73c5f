"""Pick-to-Learn: train on a few rows, add those on which the model errs most, and repeat.

The theorem needs one thing of this loop. Given the rows that end up picked or wrong, whether one
more row would change the outcome must be a matter of that row alone. So nothing here may look at
the other rows together: not at their mean loss, their positions, or how many of them are wrong.

A round picks one of any equal rows, and it makes no difference which. It picks a repeat of a picked
row only where the same input was picked with two labels, so that their numbers can settle it. If no
two draws share an input, the loop so does on copies of them what it does on the draws themselves.

A learner holds all rows, as `X` and `y`, since it scores them. Its `learn(picked)` trains on the
picked ones alone, which extend those of the last call.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy import linalg, sparse
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import _safe_indexing

from pbjax import bounds
from pbjax._numerics.checks import POSITIVE, array_without_mask, count, scalar
from pbjax._numerics.reduction import capacity
from pbjax._progress import progress_bar
from pbjax._rows import Counted, Rows, column
from pbjax._rows.repeats import firsts
from pbjax.certificates import (
    ERROR_RATE,
    EXACT,
    Certificate,
    Claim,
    Evidence,
    Ledger,
    beside_constant,
)
from pbjax.models._counts import without_groups
from pbjax.models._fitting import pad_to, rounded_size
from pbjax.models._kernels import Kernel, as_matrix
from pbjax.models._networks.network import Apply, Network, columns_of
from pbjax.models._networks.start import require_fresh_start
from pbjax.models.compression._result import CompressedModel, Constant, KernelMachine
from pbjax.predictors import Predictor

Train = Callable[[Any, Any, np.ndarray], Any]
_GROWTH = 32  # by default a round adds one row for each so many that are picked already
_SETTLED = (
    "The learner reads only the rows that it is given, and its model predicts each row by itself. "
    "Its settings, its start and any preprocessing outside it were fixed without these rows, but "
    "for the choices charged."
)


class Round(NamedTuple):
    """One round's classifier, the rows it misclassifies, and the negative margin on each."""

    classifier: Any
    wrong: np.ndarray
    leads: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelLearner:
    """A learner for `pick_to_learn`: kernel ridge regression on one-hot labels, with 1 + RBF.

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


def _leads(scores: np.ndarray, classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each row's best score minus its true class's score, or infinity if that class has none."""
    own = np.where(labels[:, None] == classes, scores, -np.inf).max(axis=1)
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(scores.max(axis=1) - own, nan=np.inf, posinf=np.inf)


def _judged(classifier: Any, scores: np.ndarray, classes: np.ndarray, y: np.ndarray) -> Round:
    wrong = np.flatnonzero((classes[scores.argmax(axis=1)] != y) | np.isnan(scores).any(axis=1))
    return Round(classifier, wrong, _leads(scores[wrong], classes, y[wrong]))


class _OfEstimator:
    """A Pick-to-Learn learner that fits a fresh clone of a scikit-learn estimator in each round."""

    def __init__(self, estimator: Any, X: Any, y: Any, held_out: bool) -> None:
        self.X = X if isinstance(X, pd.DataFrame | pd.Series) else array_without_mask("X", X)
        self.y, self._estimator, self._is_checked = column("y", y, len(self.X)), estimator, False
        parts = jax.tree.leaves([estimator, *estimator.get_params().values()])
        if not held_out and any(isinstance(part, FrozenEstimator) for part in parts):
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
        """Raise if rows get other predictions alone than in a batch. One may, for a broken tie."""
        rows, self._is_checked = np.unique(np.linspace(0, len(self.y) - 1, 32, dtype=int)), True
        alone = np.ravel([model.predict(_safe_indexing(self.X, [row])) for row in rows])
        if np.sum(alone != predicted[rows]) > 1:
            raise ValueError(
                "the learner predicts another class for a row alone than among the others. Its "
                "predict must not be random, and a step that scales must learn that in its fit"
            )

    def _leads(self, model: Any, wrong: np.ndarray) -> np.ndarray:
        """How far the best score exceeds the true class's on each wrong row, or 0 if unscored."""
        score = getattr(model, "decision_function", getattr(model, "predict_proba", None))
        if score and len(wrong):
            scores = np.asarray(score(_safe_indexing(self.X, wrong)))
            scores = np.outer(scores, [0, 1]) if scores.ndim == 1 else scores
            if scores.shape[1] == len(model.classes_):
                return _leads(scores, model.classes_, self.y[wrong])
        return np.zeros(len(wrong))


class _OfKernel:
    """A Pick-to-Learn learner that extends a kernel ridge regression by each round's rows."""

    def __init__(self, settings: KernelLearner, X: Any, y: Any) -> None:
        self.X, self._settings = as_matrix(X), settings
        self.y, self._known = column("y", y, len(self.X)), 0
        self._columns = np.empty((0, len(self.X)), np.float32)  # picked rows × all rows
        self._factor = np.empty((0, 0))  # of the picked rows' kernel matrix, with the ridge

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
    """A Pick-to-Learn learner that trains a network on from the previous round's parameters."""

    def __init__(self, train: Train, network: Network, X: Any, y: Any, held_out: bool) -> None:
        self._network, self._rows = network.for_rows(X, y)
        require_fresh_start(self._network, self._rows, held_out=held_out)
        (self.X, self.y), self._train = self._rows.data, train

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


def _learner_for(given: Any, X: Any, y: Any, apply_fn: Any, params: Any, held_out: bool) -> Any:
    """The learner that the arguments of `pick_to_learn` describe."""
    if isinstance(X, Rows):
        raise TypeError("pick_to_learn sets no rows aside, so give it X and y, and not a Rows")
    if sparse.issparse(X):
        raise TypeError("X must be dense: pass X.toarray(), or let a pipeline make the features")
    is_estimator = isinstance(given, BaseEstimator) and is_classifier(given)
    if is_estimator or isinstance(given, KernelLearner):
        if apply_fn is not None or params is not None:
            raise TypeError("apply_fn and params go with a function that trains a network")
        return _OfEstimator(given, X, y, held_out) if is_estimator else _OfKernel(given, X, y)
    if not callable(given) or isinstance(given, type):
        raise TypeError(
            "learner must be a scikit-learn classifier, a KernelLearner(), or a function of "
            f"(params, X, y) that trains a network, got {given!r:.60}"
        )
    if apply_fn is None or params is None:
        raise TypeError("a function that trains a network needs apply_fn and the initial params")
    return _OfNetwork(given, Network.of(apply_fn, params), X, y, held_out)


def pick_to_learn(
    learner: Any,
    X: Any,
    y: Any,
    *,
    apply_fn: Apply | None = None,
    params: Any = None,
    held_out: bool = False,
    delta: float = 0.05,
    start: int = 10,
    batch: int | None = None,
    max_picked: int | None = None,
    groups: str | None = None,
    choices: Mapping[str, int] | None = None,
    progress: bool = True,
) -> CompressedModel:
    """Train a classifier on as few of the rows as will make it right on the others, and certify it.

    The bound is a little above the share of rows that are picked or still wrong. Half of δ goes to
    the last round, and half to a list of earlier ones, which are better where labels are noisy.

    Args:
        learner: A scikit-learn classifier or pipeline, a `KernelLearner()`, or a function
            `learner(params, X, y)` that trains a network further on these rows and returns it.
        X: Independent rows. Any scaling that is fitted belongs inside the learner.
        y: Their labels. For a network they are numbered from 0.
        apply_fn: For a network, `apply_fn(params, x)` gives a batch's scores, rows × classes.
        params: For a network, a start that never saw these rows.
        held_out: Vouches that trained `params`, or a `FrozenEstimator` in the learner, never saw
            these rows. Without it they are refused.
        delta: The probability of failure.
        start: The number of different rows in the first round, which go by a hash of their content.
        batch: The most rows that a later round adds. The default is a 32nd of those picked so far.
        max_picked: The most rows to pick. The errors that are left then count in the bound. Noisy
            labels make the loop pick a share of all rows, so set this to limit time and memory.
        groups: "independent" vouches that rows are equal only by chance. The theorem has no room
            for real groups: give one row of each, picked at random.
        choices: The lists from which any setting was picked with these rows, and their sizes.
        progress: Whether a long run shows a bar.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> from pbjax.models.compression import KernelLearner
        >>> found = pick_to_learn(KernelLearner(), *load_digits(return_X_y=True))
        >>> len(found.picked) < 200 and found.certificate.bound < 0.15
        True
    """
    ledger, start = Ledger.of(delta, choices=choices), count("start", start)
    batch = None if batch is None else count("batch", batch)
    groups = without_groups(groups, "row", ", or use learn_code")
    learner = _learner_for(learner, X, y, apply_fn, params, held_out)
    if not (n := len(learner.y)):
        raise ValueError("y is empty: the bound needs at least one row")
    most = n if max_picked is None else min(n, count("max_picked", max_picked))
    rows = Rows.labelled(learner.X, learner.y, groups=groups)
    with progress_bar(None, shown=progress, unit=" rows", desc="Picking") as bar:
        model, picked, wrong, share = _pick(learner, rows, ledger, start, batch, most, bar)
    # The rounds may score with other rounding than `predict`, whose errors must count as well.
    errors = np.flatnonzero(model.predict(learner.X) != learner.y)
    found = _certify(rows, picked, np.r_[wrong, errors], share)
    found = beside_constant(found, learner.y, rows.weights)
    return CompressedModel(
        certificate=found, picked=picked, _classifier=model, _columns=columns_of(X)
    )


def _pick(
    learner: Any, rows: Rows, ledger: Ledger, start: int, batch: int | None, most: int, bar: Any
) -> tuple[Any, np.ndarray, np.ndarray, Ledger]:
    """Run Pick-to-Learn. Return the best stop's classifier, picked rows, wrong rows and ledger.

    It may stop at the first round to reach each of a fixed list of sizes, and at the last. It ends
    once the picked rows alone give no better bound. That test may look at all rows, since each stop
    has its own share of δ, whether or not it is reached.
    """
    (hashes, inputs), sizes = _hashes(learner.X, learner.y), _listed_sizes(start, most)
    last = ledger.weighted("picking to the end", 0.5)
    early = ledger.weighted("stopping early", 0.5).charging({"size": len(sizes)})
    picked, before = np.unique(hashes, return_index=True)[1][: sizes[0]], 0
    least = counted = np.inf  # the best stop's bound, and its number of picked or wrong rows
    while len(picked) < counted or _certify(rows, picked, picked, last).bound < least:
        classifier, wrong, leads = learner.learn(picked)
        is_new = ~np.isin(wrong, picked)
        wrong, leads = wrong[is_new], leads[is_new]
        bar.set_postfix(wrong=len(wrong), refresh=False)
        bar.update(len(picked) - before)
        worst = wrong[np.lexsort((hashes[wrong], -leads))]
        known = inputs[picked][firsts(hashes[picked])]  # an input for each of its labels
        is_disputed = np.isin(inputs[worst], known[~firsts(known)])
        is_open = is_disputed | ~np.isin(hashes[worst], hashes[picked])
        worst = worst[is_open & firsts(hashes[worst])]
        is_last = not len(worst) or len(picked) == most
        if is_last or any(before < size <= len(picked) for size in sizes):
            stop = picked, wrong, last if is_last else early
            if (found := _certify(rows, *stop)).bound < least:
                best, least = (classifier, *stop), found.bound
                counted = found.n * found.empirical_risk
        if is_last:
            break
        more = min(batch or max(1, len(picked) // _GROWTH), most - len(picked))
        picked, before = np.append(picked, worst[:more]), len(picked)
    return best


def _listed_sizes(start: int, most: int) -> list[int]:
    sizes = [min(start, most)]
    while (size := rounded_size(sizes[-1] + 1)) < most:
        sizes.append(size)
    return sizes


def _hashes(X: Any, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Hash each row with its label, and without it, from that row's exact content alone."""
    each = pd.DataFrame(np.column_stack([_hash(part) for part in jax.tree.leaves((X, y))]))
    return _hash(each), _hash(each.iloc[:, :-1])


def _hash(table: Any) -> np.ndarray:
    if not isinstance(table, pd.DataFrame | pd.Series):
        table = table.astype(np.float32) if table.dtype.kind == "V" else table  # such as bfloat16
        table = pd.DataFrame(table.reshape(len(table), -1), copy=False)
    return pd.util.hash_pandas_object(table, index=False).to_numpy()


def _certify(rows: Rows, picked: np.ndarray, wrong: np.ndarray, ledger: Ledger) -> Certificate:
    """Compute the compression bound, whose size is the number of picked or misclassified rows.

    In the bound that leaves out duplicate rows, a row and its duplicates count as one.
    """
    claim = Claim(n=rows.n, bound=bounds.pick_to_learn, quantity=ERROR_RATE, rounding=EXACT)
    assumptions = *rows.assumptions, _SETTLED, *claim.theorem.further
    claim = claim.but(predictor=Predictor("deterministic"), assumptions=assumptions)

    def certify(counted: Counted) -> Certificate:
        kinds = np.arange(rows.n) if rows.copies is None or counted.n == rows.n else rows.copies
        size = len(picked) + len(np.setdiff1d(kinds[wrong], kinds[picked]))
        return claim.but(n=counted.n).certify(Evidence(min(1, size / counted.n)), ledger)

    return rows.certified(certify)
