"""Identifiers of rows, columns and nodes: whole numbers or text, in any order."""

from typing import Any

import numpy as np
import pandas as pd

from pbjax._numerics.checks import array_without_mask


def identifier_columns(pairs: Any, axes: int) -> list[np.ndarray]:
    """The identifiers along each axis, as integers or as text."""
    if not isinstance(pairs, pd.DataFrame | np.ndarray):
        pairs = np.array(pairs, object)  # NumPy would turn the numbers beside text into text
    if pairs.ndim != 2 or pairs.shape[1] != axes or not len(pairs):
        raise ValueError(
            f"pairs must have a row of {axes} identifiers for each entry, got shape {pairs.shape}"
        )
    by_place = pairs.iloc if isinstance(pairs, pd.DataFrame) else array_without_mask("pairs", pairs)
    return [_as_integers_or_text(np.asarray(by_place[:, axis]), axis) for axis in range(axes)]


def _as_integers_or_text(values: np.ndarray, axis: int) -> np.ndarray:
    if (missing := pd.isna(values)).any():
        raise ValueError(f"column {axis} of pairs is missing (NaN) at index {missing.argmax()}")
    kind = pd.api.types.infer_dtype(values)
    if kind == "string":
        return values.astype(object, copy=False)
    if kind == "integer" and values.min() >= -(2**63) and values.max() < 2**63:
        return values.astype(np.int64, copy=False)
    if kind in ("floating", "mixed-integer-float"):
        numbers = values.astype(np.float64)
        if np.all((abs(numbers) < 2**53) & (numbers == np.round(numbers))):
            return numbers.astype(np.int64)
    raise ValueError(
        f"column {axis} of pairs must be all text, or all whole numbers that fit in 64 bits; it "
        f"holds {kind} values such as {values[:1].tolist()[0]!r}"
    )


def distinct_items(columns: list[np.ndarray], shared: bool) -> tuple[np.ndarray, ...]:
    """The ascending identifiers of each axis, or if they are `shared` those of all in one list."""
    if shared:
        if len({column.dtype for column in columns}) > 1:
            raise ValueError("one end of the edges is text, and the other is numbers")
        columns = [np.concatenate(columns)]
    return tuple(np.sort(pd.unique(column)) for column in columns)


def item_positions(columns: list[np.ndarray], items: tuple[np.ndarray, ...]) -> np.ndarray:
    """Each identifier's position among the items of its axis, or −1."""
    found = np.empty((len(columns[0]), len(columns)), np.int32)
    for axis, column in enumerate(columns):
        known = items[axis % len(items)]
        if column.dtype != known.dtype:
            raise ValueError(
                f"column {axis} of pairs holds identifiers like {column[:1].tolist()[0]!r}, but "
                f"the model knows ones like {known[:1].tolist()[0]!r}"
            )
        found[:, axis] = pd.Index(known).get_indexer(column)
    return found
