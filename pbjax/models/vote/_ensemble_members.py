"""The voters inside a scikit-learn ensemble, and the checks that its bags can be trusted."""

import copy
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import clone
from sklearn.ensemble import BaggingClassifier, ExtraTreesClassifier, RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import check_is_fitted, has_fit_parameter, validate_data

from pbjax._rows import in_order
from pbjax._rows.fitted import encode_categories, has_categories, read_internal

KINDS = (RandomForestClassifier, ExtraTreesClassifier, BaggingClassifier)
_AFTER_FITTING = {"decision_function", "predict", "predict_log_proba", "predict_proba", "score"}
_OR_HOLD_OUT = "or pass rows that it never saw, with held_out=True"


class Members:
    """A snapshot of a fitted ensemble's voters, which fitting it again does not change."""

    def __init__(self, model: Any) -> None:
        check_is_fitted(model)
        is_bagging = isinstance(model, BaggingClassifier)
        if not is_bagging and read_internal(model, "n_outputs_") != 1:
            raise ValueError("the ensemble predicts several outputs, and a vote has one")
        self.model, self.classes = copy.copy(model), model.classes_
        self._voters = list(model.estimators_)
        self._columns = list(model.estimators_features_) if is_bagging else [None] * len(self)
        self._class_weight = None if is_bagging else model.class_weight
        self._has_categories = not is_bagging and has_categories(model)
        # A bagged tree encodes its categories itself, so its nodes do not read the rows as given.
        self._are_trees = all(
            _is_plain_tree(voter) and not (is_bagging and has_categories(voter))
            for voter in self._voters
        )

    def __len__(self) -> int:
        return len(self._voters)

    def votes(self, X: Any) -> Iterator[np.ndarray]:
        """Yield each voter's labels for the rows of `X`."""
        for voter, inputs in self._with_inputs(X):
            if self._has_categories:  # the forest has encoded them, and its trees cannot
                codes = voter.tree_.value[voter.tree_.apply(inputs), 0].argmax(axis=1)
            else:
                codes = voter.predict(inputs).astype(int)
            yield self.classes[codes]

    def plain_trees(self) -> list[tuple[Any, np.ndarray, np.ndarray | None]]:
        """List (tree, class labels, columns) per voter, or [] unless all are numeric trees."""
        if self._has_categories or not self._are_trees:
            return []
        labels = (self.classes[tree.classes_.astype(int)] for tree in self._voters)
        return [*zip(self._voters, labels, self._columns, strict=True)]

    def out_of_bag(self, X: Any, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The votes on the training rows, as indices into `classes`, and which are out of bag.

        Both are rows × voters. Raises unless `X` and `y` are the training rows in their order.
        """
        if flaw := next(self._flaws(), None):
            raise ValueError(f"{flaw}, {_OR_HOLD_OUT}")
        rows = read_internal(self.model, "_n_samples")
        if len(y) != rows or set(y.tolist()) != set(self.classes.tolist()):
            raise _wrong_rows_error(f"it was fitted on {rows:,} rows of {self.classes}")
        codes, bags = np.searchsorted(self.classes, y), self.model.estimators_samples_
        if len(bags) != len(self):
            raise ValueError(f"warm_start has lost the bags of some voters: refit, {_OR_HOLD_OUT}")
        unseen = np.empty((len(self), len(y)), bool)
        votes = np.empty(unseen.shape, np.min_scalar_type(len(self.classes)))
        for k, ((voter, inputs), bag) in enumerate(zip(self._with_inputs(X), bags, strict=True)):
            counts = np.bincount(bag, minlength=len(y))
            if self._are_trees:
                if self._class_weight:  # "balanced_subsample"
                    counts = counts * compute_sample_weight("balanced", codes, indices=bag)
                predicted = _checked_tree(voter, inputs, codes, counts)
            else:
                predicted = voter.predict(inputs)
                if k == 0 and any(
                    clone(voter).fit(inputs[bag], codes[bag]).predict(inputs) != predicted
                ):
                    raise _wrong_rows_error("a voter changes when it is fitted again on its bag")
            votes[k], unseen[k] = predicted, counts == 0
        return votes.T, unseen.T

    def _with_inputs(self, X: Any) -> Iterator[tuple[Any, Any]]:
        """Yield each voter with the columns of `X` that it reads."""
        options = {"accept_sparse": "csr", "ensure_all_finite": False, "reset": False}
        X = in_order(X, getattr(self.model, "feature_names_in_", None))
        if self._has_categories:
            X = np.asarray(encode_categories(self.model, X), np.float32)
        else:
            dtype = np.float32 if self._are_trees else None
            X = validate_data(self.model, X, dtype=dtype, **options)
        for voter, columns in zip(self._voters, self._columns, strict=True):
            yield voter, X if columns is None else X[:, columns]

    def _flaws(self) -> Iterator[str]:
        """Yield the ways in which a bag may depend on the rows, or a voter on rows outside it."""
        model, voter = self.model, self._voters[0]
        kind = next(kind for kind in KINDS if isinstance(model, kind))
        if own := _overridden_methods(model, kind) - _AFTER_FITTING:
            yield (
                f"{type(model).__name__} has its own {min(own)}, so its bags may depend on the "
                "rows: use scikit-learn's own class"
            )
        if self._has_categories:
            yield (
                "with categorical_features, the forest's encoder saw every row, also those outside "
                "a tree's bag: encode them by a list that is known beforehand"
            )
        weights = read_internal(model, "_sample_weight") if _weights_move_bags(kind) else None
        if self._class_weight not in (None, "balanced_subsample"):
            yield "class_weight makes the bags depend on the labels: drop it"
        if weights is not None and np.ptp(weights) > 0:
            yield "sample_weight makes the bags depend on the rows: drop it"
        if self._are_trees and voter.class_weight is not None:
            yield "the trees' class_weight may read all labels: drop it"
        if not self._are_trees and _takes_weights(voter):
            yield (
                f"{type(voter).__name__} was shown the rows outside its bag, with weight 0, and "
                "may have read them: bag make_pipeline(estimator) without metadata routing"
            )


def _overridden_methods(model: Any, kind: type) -> set[str]:
    """The methods of `kind` that a subclass replaces, other than those for its settings."""
    added = (vars(base).items() for base in type(model).__mro__ if base not in kind.__mro__)
    names = {name for own in added for name, x in own if callable(x) or isinstance(x, property)}
    return {name for name in names if hasattr(kind, name) and not name.startswith(("__", "set_"))}


def is_tree_on_numbers(voter: Any) -> bool:
    """Whether a voter is a decision tree whose nodes alone determine its votes."""
    return _is_plain_tree(voter) and voter.n_outputs_ == 1 and not has_categories(voter)


def _is_plain_tree(voter: Any) -> bool:
    """Whether a voter is a decision tree that fits and predicts as scikit-learn's own do."""
    kind = ExtraTreeClassifier if isinstance(voter, ExtraTreeClassifier) else DecisionTreeClassifier
    return isinstance(voter, kind) and _overridden_methods(voter, kind) <= {"score"}


@functools.cache
def _weights_move_bags(kind: type) -> bool:
    """Whether this scikit-learn draws the bags by `sample_weight`, as older ones did not."""
    X, y = np.zeros((40, 1)), np.arange(40) % 2
    with warnings.catch_warnings(action="ignore"):
        fits = [kind(n_estimators=1, random_state=0).fit(X, y, sample_weight=w) for w in (y, 1 - y)]
    return not np.array_equal(*(fit.estimators_samples_[0] for fit in fits))


def _takes_weights(voter: Any) -> bool:
    """Whether bagging shows this voter all rows, and expresses its bag as sample weights."""
    settings, automatic = get_config(), "enable_metadata_auto_requests"
    # Requests that nobody made count only while routing is on.
    is_idle = automatic in settings and not settings["enable_metadata_routing"]
    with config_context(**({automatic: False} if is_idle else {})):
        is_routed = get_routing_for_object(voter).consumes("fit", ["sample_weight"])
    return bool(is_routed) or has_fit_parameter(voter, "sample_weight")


def _checked_tree(tree: Any, X: Any, codes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return a tree's predictions on `X`, after checking that it was trained on these rows.

    Raises unless its leaves' class counts match the labels `codes`, with each row `counts` times.
    """
    leaves, nodes = tree.apply(X), tree.tree_
    # A tree that was given its bag alone may lack a class.
    shares = np.zeros((nodes.node_count, codes.max() + 1))
    shares[:, tree.classes_.astype(int)] = nodes.value[:, 0]
    held = np.bincount(leaves * shares.shape[1] + codes, counts, shares.size).reshape(shares.shape)
    is_leaf = nodes.children_left < 0
    matches = np.allclose(held.sum(axis=1)[is_leaf], nodes.weighted_n_node_samples[is_leaf])
    if tree.monotonic_cst is None:  # which clips the shares
        matches &= np.allclose(held[is_leaf], (shares.T * nodes.weighted_n_node_samples).T[is_leaf])
    if not matches:
        raise _wrong_rows_error("a tree's leaves do not hold its bag of them")
    return shares.argmax(axis=1)[leaves]


def _wrong_rows_error(reason: str) -> ValueError:
    return ValueError(
        f"X and y are not the ensemble's training rows in their order ({reason}). Pass those, "
        f"{_OR_HOLD_OUT}"
    )
