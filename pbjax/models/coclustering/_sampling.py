"""Checks of how the entries of a table, or the edges of a graph, were drawn."""

import math
from typing import Any

import numpy as np

from pbjax._rows import Rows
from pbjax._rows.repeats import suspected_copies
from pbjax.models._counts import require_uncopied

_ENTRIES_READ = 300_000  # in the search for copies


def checked_rows(pairs: np.ndarray, values: np.ndarray, is_undirected: bool, groups: Any) -> Rows:
    """The entries as rows that know their copies. An edge in the other direction is one."""
    ends = np.sort(pairs, axis=1) if is_undirected else pairs
    if is_undirected:  # sorted ends would repeat more than shuffled columns do
        pairs = np.random.default_rng(0).permuted(ends, axis=1)
    rows = Rows.labelled(pairs, values, groups=groups)
    rows.copies = None
    if groups is None and _seem_copied(pairs, values):
        rows.copies = _numbered(ends, values)
        return rows
    # Where the table is so full that chance repeats hide any copies, there is no second bound.
    read = ends.sum(axis=1) % (1 + len(ends) // _ENTRIES_READ) == 0  # copies stay together
    mirrored = ", in either direction" * is_undirected
    require_uncopied(_numbered(ends[read], values[read]), "entries", mirrored)
    return rows


def _seem_copied(pairs: np.ndarray, values: np.ndarray) -> bool:
    """Whether entries repeat more than chance explains. Of a large table, a subtable is read."""
    stride = math.ceil((len(pairs) / _ENTRIES_READ) ** (1 / pairs.shape[1]))
    read = ~np.any((pairs - pairs[0]) % stride, axis=1)
    pairs, values = pairs[read], values[read]
    if (entries := suspected_copies([pairs, values])) is None:
        return False
    # If a pair's rating never varies, then it is no surprise that it recurs with the pair.
    varies = len(np.unique(entries)) > len(np.unique(pairs, axis=0))
    return varies or suspected_copies([pairs]) is not None


def _numbered(*columns: np.ndarray) -> np.ndarray:
    return np.unique(np.column_stack(columns), axis=0, return_inverse=True)[1].ravel()


def require_absent_edges(pairs: np.ndarray, weights: np.ndarray, lowest: Any, graph: str) -> None:
    """Refuse a list of the edges that exist, on which a bound says nothing of other pairs."""
    has_gaps = np.mean(weights == 0) > 0.002  # scaling to the range gives a list a stray 0
    if has_gaps or not (lowest == 0 or np.all(weights == weights[0])):
        return
    ends = np.sort(pairs, axis=1) if graph == "undirected" else pairs
    nodes, edges = len(np.unique(ends)), len(np.unique(ends[ends[:, 0] != ends[:, 1]], axis=0))
    if edges * (1 + (graph == "undirected")) < nodes * (nodes - 1):
        raise ValueError(
            "every pair, or nearly, has an edge, so a bound would say nothing of other pairs. "
            "Sample the pairs whatever their weight, or list them all, with the weight 0 where "
            "there is no edge. If no pair at all has the weight 0, start the labels above it"
        )
