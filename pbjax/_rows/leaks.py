"""Detecting data leakage: a loss function that closes over the rows on which it is evaluated.

The arrays are compared with the rows by their values, in ways that other draws, such as the prior's
part of a split, match about once in a million times.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import bdtrc

from pbjax._jaxpr.programs import Program, closed_over, longest_axis_read_at
from pbjax._numerics.arrays import is_key
from pbjax._numerics.checks import is_traced
from pbjax._numerics.reduction import blocks
from pbjax._rows.rows import Rows

_STEPS, _LEAST_STEPS, _AGREEMENT = 1024, 32, 0.98
_MOST_VALUES, _MOST_HELD, _MOST_PAIRS = 2**20, 2**14, 10**7
_CHANCE = 1e-6


def require_unseen(loss: Program, rows: Rows) -> None:
    """Raise if the loss, whose last argument has the layout of the data, closes over these rows."""
    leaves, held = jax.tree.leaves(rows.data), closed_over(loss)
    arrays = [np.asarray(x) for x in held if _is_readable(x)]
    for position, leaf in enumerate(leaves, -len(leaves)):
        seen = [x for x in held if x is leaf]
        if _is_readable(leaf) and held:
            if (
                _numbers_rows(leaf, rows.index)
                and longest_axis_read_at(loss, position) > leaf.max()
            ):
                raise ValueError(
                    "data holds row numbers, at which the loss reads arrays that it closes over. "
                    "It could read other rows too, and copies would go unseen: give those arrays "
                    "as data, as in data=(X, y), and let the loss take them from its row"
                )
            seen += [*_sharing_a_column(arrays, leaf, rows.index), *_sharing_rows(arrays, leaf)]
        if seen:
            raise ValueError(
                f"the loss closes over an array of shape {seen[0].shape} that holds the problem's "
                "own rows, so it has seen those that it scores. Take landmarks or neighbours from "
                "the other part of Rows(data).split. If the array defines the posterior, whose kl "
                "pays for it, make it a floating-point leaf of that"
            )


def _is_readable(x: Any) -> bool:
    return not (is_traced(x) or is_key(x) or jnp.iscomplexobj(x)) and x.size > 1


def _numbers_rows(leaf: np.ndarray, index: np.ndarray) -> bool:
    """Whether a leaf holds row numbers: one column of distinct, closely spaced whole numbers."""
    if leaf.size != len(leaf) or leaf.min() < 0 or np.any(leaf % 1):
        return False
    is_dense = len(leaf) ** 2 > 30 * (float(leaf.max()) + 1)
    return np.array_equal(leaf.ravel(), index) or (is_dense and len(np.unique(leaf)) == len(leaf))


def _sharing_a_column(
    arrays: list[np.ndarray], leaf: np.ndarray, index: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the arrays with a column that rises and falls with a column of `leaf`, on any scale.

    An array may have the rows in the problem's order, or be the table that they were taken from.
    """
    picks = np.random.default_rng(0).permutation(len(leaf))[:_STEPS]
    own = _steps(leaf[picks])
    own = own[:, ~_agree(own, _steps(np.c_[picks, index[picks]])).any(axis=1)]  # no mere counters
    for array in arrays:
        views = [np.moveaxis(array, axis, 0) for axis in range(array.ndim)]
        places = itertools.product(views, (picks, index[picks]))
        for theirs in (view[at] for view, at in places if at.max() < len(view)):
            some = own[:, :: 1 + own.shape[1] * theirs[0].size // _MOST_PAIRS]
            # Columns that are too short or too sparse to tell singly may still all be equal.
            held, given = (_rounded(x, np.float32).ravel() for x in (theirs, leaf[picks]))
            is_same = abs(own).sum() >= _LEAST_STEPS and np.array_equal(held, given)
            if is_same or _agree(some, _steps(theirs)).any():
                yield array


def _steps(rows: np.ndarray) -> np.ndarray:
    table = rows.reshape(len(rows), -1)
    return (table[1:] > table[:-1]).astype(np.float32) - (table[1:] < table[:-1])


def _agree(steps: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each column of `steps` nearly always equals each of `others`, or its negative.

    Entries are signs (−1, 0, 1). Columns with few nonzero signs never count as agreeing.
    """
    most = np.sqrt(np.outer(abs(steps).sum(axis=0), abs(others).sum(axis=0)))
    return abs(steps.T @ others) >= np.maximum(_LEAST_STEPS, _AGREEMENT * most)


def _sharing_rows(arrays: list[np.ndarray], leaf: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the arrays that hold more of `leaf`'s unique rows or values than chance explains."""
    width = leaf[0].size

    @functools.cache
    def own(read: Any, dtype: Any) -> tuple[np.ndarray, float]:
        values, counts = np.unique(read(leaf.reshape(-1, width), dtype), return_counts=True)
        # By Good and Turing, a new draw is one of those about as often as a row has just one twin.
        return values[counts == 1], min(1, 4 * (np.sum(counts == 2) + 5) / max(1, counts.sum()))

    for array in arrays:
        tables: list[Any] = []
        if leaf.size <= _MOST_VALUES:
            tables += [(_fractions, array.flat[:: 1 + array.size // _MOST_HELD])]
        if width > 1 and width in (array[0].size, array[..., 0].size, array.shape[-1]):
            tables += [(_hashes, array.reshape(-1, width)), (_hashes, array.reshape(width, -1).T)]
        dtype = array.dtype if jnp.issubdtype(array.dtype, jnp.floating) else np.float32
        for read, table in tables:
            (once, chance), theirs = own(read, dtype), np.unique(read(table, dtype))
            found = np.sum(once.searchsorted(theirs, "right") > once.searchsorted(theirs))
            if found and bdtrc(found - 1, len(theirs), chance) < _CHANCE:
                yield array


def _hashes(table: np.ndarray, dtype: Any) -> np.ndarray:
    weights = np.random.default_rng(0).integers(2**64, size=table.shape[1], dtype=np.uint64)
    parts = (table[block] for block in blocks(len(table), max(1, _MOST_VALUES // table.shape[1])))
    hashes = [np.einsum("ij,j", _rounded(x, dtype).view(np.uint32), weights) for x in parts]
    return np.concatenate(hashes)


def _fractions(table: np.ndarray, dtype: Any) -> np.ndarray:
    return (values := _rounded(table, dtype))[values != np.round(values)]


@np.errstate(over="ignore")
def _rounded(x: np.ndarray, dtype: Any) -> np.ndarray:
    return x.astype(dtype, copy=False).astype(np.float32, copy=False)
