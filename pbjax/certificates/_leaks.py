"""Signs that a scikit-learn model was trained on rows that are said to be new to it.

Only models that keep a trace of single rows can be checked: deep trees, SVMs and neighbours.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_TREES_READ, _LEAST_SINGLE_LEAVES, _LEAST_STORED = 10, 100, 20


def warn_if_trained_on(models: Sequence[Any], X: Any) -> None:
    """Warn if these models, or what they wrap, evidently saw rows of `X`."""
    try:
        found = _suspect_rows(models[:_TREES_READ], X)
    except (AttributeError, TypeError, ValueError):  # it only resembles a model that we know
        return
    # Where inputs repeat anyway, new rows can look like old ones.
    if found is not None and len(np.unique(found, axis=0)) > 0.9 * len(found):
        warnings.warn(
            "the model seems to have been trained on these rows, or on many of them, which voids "
            "the certificate: pass only rows that it never saw",
            stacklevel=3,
        )


def _suspect_rows(models: Sequence[Any], X: Any) -> np.ndarray | None:
    """The rows as a model sees them, if it bears their trace."""
    singles = 0
    for model, rows in (pair for outer in models for pair in _inside(outer, X)):
        if hasattr(model, "tree_"):
            if (filled := _single_leaves_filled(model.tree_, rows)) is None:
                return None
            singles += filled
        if singles >= _LEAST_SINGLE_LEAVES or _stores(model, rows):
            return rows
    return None


def _inside(model: Any, X: Any) -> Iterator[tuple[Any, np.ndarray]]:
    """The models within searches, pipelines and ensembles, each with its dense inputs."""
    if hasattr(model, "best_estimator_"):
        yield from _inside(model.best_estimator_, X)
    elif hasattr(model, "named_steps"):
        yield from _inside(model[-1], model[:-1].transform(X) if len(model) > 1 else X)
    elif hasattr(type(model), "estimators_samples_"):
        if (rows := _dense(X)) is not None:
            columns = getattr(model, "estimators_features_", [slice(None)] * _TREES_READ)
            for voter, own in zip(model.estimators_[:_TREES_READ], columns, strict=False):
                yield from _inside(voter, rows[:, own])
    elif any(hasattr(model, name) for name in ("tree_", "support_vectors_", "_fit_X")):
        rows = _dense(X)
        if rows is not None and rows.shape[1] == getattr(model, "n_features_in_", None):
            yield model, rows


def _dense(X: Any) -> np.ndarray | None:
    """The rows in the trees' float32, or None if they are sparse or hold text."""
    try:
        with np.errstate(over="ignore"):
            rows = np.asarray(X, np.float32)
    except (TypeError, ValueError):
        return None
    return rows if rows.ndim == 2 else None


def _stores(model: Any, rows: np.ndarray) -> bool:
    """Whether most of the training rows that the model keeps are among these."""
    kept = _dense(getattr(model, "support_vectors_", getattr(model, "_fit_X", None)))
    if kept is None or len(kept) < _LEAST_STORED:
        return False
    own = {row.tobytes() for row in kept}
    return 2 * len(own.intersection(row.tobytes() for row in rows)) > len(own)


def _single_leaves_filled(tree: Any, rows: np.ndarray) -> int | None:
    """How many leaves were grown from one row, or None if these rows cannot hold the tree's own.

    Up to twice as many new rows as the tree was given would miss many of those leaves.
    """
    if len(rows) > 2 * tree.weighted_n_node_samples[0]:
        return None
    is_leaf = tree.children_left < 0
    held, grown = np.bincount(tree.apply(rows), None, len(is_leaf)), tree.n_node_samples
    return int(np.sum(grown[is_leaf] == 1)) if (held >= grown)[is_leaf].all() else None
