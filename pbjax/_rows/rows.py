"""`Rows`: data that is checked once, and knows which of its rows are independent draws."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax._numerics.arrays import generator_for, on_host
from pbjax._numerics.checks import OPEN_UNIT, is_traced, scalar
from pbjax._numerics.reduction import count_rows
from pbjax._rows.columns import column_names, numeric
from pbjax._rows.repeats import (
    GROUPS_ASSUMPTION,
    ROWS_ASSUMPTION,
    Certified,
    Counted,
    are_fine_rows_copied,
    countings,
    despite_copies,
    firsts,
    number_groups,
    suspected_copies,
)
from pbjax._rows.splitting import BY_CONTENT, in_sequence, shuffle_by_content

_VOUCHED = "No row is a copy of another: any that are equal are so by chance."
_MOST_DENSE_CELLS = 20_000_000


class Rows:
    """A validated data set for a `Problem`, which can be split into prior data and bound data.

    NaN and infinities are refused. Integers too large for JAX become floats. If rows repeat
    more often than shuffled columns would, some may be copies. A certificate is then the looser of
    two: on all rows, and on the distinct rows that repeat none in another part of a split.

    Args:
        data: A pytree of arrays or tables, with one entry for each row.
        groups: For each row, the subject that it belongs to. A group counts once, and stays on one
            side of a split. "independent" vouches instead that rows are equal only by chance.
            Either gives one bound, and not the looser of two.

    Attributes:
        data: The same pytree, of NumPy arrays in their own precision.
        index: Each row's position in the data that was first given.
        groups: Each row's group, numbered from 0, or None.
        tables: The column names of each table in `data` that has any.
        assumptions: What a certificate assumes of how these rows were drawn and split.

    Example:
        >>> seen, unseen = Rows(np.arange(10.0) ** 2).split(0.3, key=jax.random.key(0))
        >>> len(seen), unseen.n, bool(np.all(unseen.data == unseen.index**2))
        (3, 7, True)
    """

    def __init__(self, data: Any, *, groups: Any = None) -> None:
        leaves = jax.tree.leaves(data, is_leaf=_is_list_of_numbers)
        tree = jax.tree.map(functools.partial(numeric, "data"), data, is_leaf=_is_list_of_numbers)
        try:
            length = count_rows(tree)
        except ValueError:
            shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]
            raise ValueError(
                f"data must be arrays with one entry for each row, but their shapes are {shapes}"
            ) from None
        if isinstance(tree, list) and len(tree) > length:
            raise ValueError(
                f"data is a list of {len(tree)} arrays, which would be read as columns of {length} "
                "rows: stack them if they are rows, and make the list a tuple if they are not"
            )
        self._hold(tree, length, groups, leaves)

    @classmethod
    def labelled(cls, X: Any, y: np.ndarray, *, groups: Any = None) -> Self:
        """Build `Rows` from labels and unchecked inputs, which may be text, sparse or missing.

        Only a model reads the inputs. Those that are arrays are compared, to find duplicate rows.
        `data` holds those arrays, and then `y`.
        """
        rows = object.__new__(cls)
        rows._hold((*_comparable_arrays(X, len(y)), y), len(y), groups, [X])
        return rows

    def _hold(self, data: Any, length: int, groups: Any, given: list[Any]) -> None:
        self.data, self.index = data, np.arange(length)
        self.tables = tuple(filter(None, map(column_names, given)))
        self.groups = number_groups(groups, length)
        self._may_be_copies = groups is None
        self.assumptions = [ROWS_ASSUMPTION if self.groups is None else GROUPS_ASSUMPTION]
        self.assumptions += [_VOUCHED] * (groups is not None and self.groups is None)

    def __len__(self) -> int:
        return len(self.index)

    def __repr__(self) -> str:
        return f"Rows({len(self):,} rows{f' in {self.n:,} groups' * (self.groups is not None)})"

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The column names of the first table in `data`, or None."""
        return next(iter(self.tables), None)

    @property
    def _every(self) -> Counted:
        return Counted(np.arange(len(self)), self.groups)

    @functools.cached_property
    def n(self) -> int:
        """The number of independent examples, which are the groups or else the rows."""
        return self._every.n

    @property
    def weights(self) -> np.ndarray:
        """Each row's weight in the mean over independent examples (groups, or else rows)."""
        return self._every.weights

    @functools.cached_property
    def members(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The row indices sorted by group, each group's offset among them, and its size."""
        groups = np.arange(len(self)) if self.groups is None else self.groups
        sizes = np.bincount(groups)
        return np.argsort(groups, kind="stable"), np.cumsum(sizes) - sizes, sizes

    @functools.cached_property
    def copies(self) -> np.ndarray | None:
        """An integer per row, equal for equal rows, or None if no duplicates are suspected."""
        if not self._may_be_copies or is_traced(self.data):
            return None
        return suspected_copies(self._arrays())

    @functools.cached_property
    def is_original(self) -> np.ndarray | None:
        """A mask of the rows left after dropping duplicates, or None if none are suspected."""
        return None if self.copies is None else firsts(self.copies)

    @property
    def countings(self) -> list[Counted]:
        """The row sets to certify on, one of all rows and one without any suspected duplicates."""
        return countings(self._every, self.is_original)

    def split(self, fraction: float, *, key: Array) -> tuple[Self, Self]:
        """Split the examples at random, never stratified, into `fraction` of them and the rest.

        The draw comes from a hash of the rows and the key. So a typed key is safe on a sorted file,
        and the same rows in any order give the same parts. Other rows, such as these after scaling,
        give another split: pass the parts or their `index` on, and do not split again.
        """
        size = round(scalar("fraction", fraction, OPEN_UNIT) * self.n)
        if not 0 < size < self.n:
            things = "rows" if self.groups is None else "groups"
            raise ValueError(f"{self.n} {things} are too few for a fraction of {fraction}")
        order = self.order(generator_for("split", key))
        examples = np.arange(len(self)) if self.groups is None else in_sequence(self.groups[order])
        first, second = order[examples < size], order[examples >= size]
        return self._part(first, second), self._part(second, first)

    def order(self, rng: np.random.Generator) -> np.ndarray:
        """Return the random permutation of the rows that `split` uses, with each group together."""
        if is_traced(self.data):
            raise TypeError("a split reads the rows, so make it outside jit, vmap and sweep")
        return shuffle_by_content(self._arrays(), self.groups, rng)

    def shuffled(self, rng: np.random.Generator) -> Self:
        """Return the rows shuffled as by `order`, so that `examples` can slice them into splits."""
        rows = self.in_order(self.order(rng))
        rows.assumptions = [*dict.fromkeys([*self.assumptions, BY_CONTENT])]
        return rows

    def in_order(self, positions: np.ndarray) -> Self:
        """Reorder all rows by `positions`, which must keep each group together.

        Among duplicate rows, the first in the new order becomes the original.
        """
        rows = self.take(positions)
        rows.groups = None if rows.groups is None else in_sequence(rows.groups)
        if rows.copies is not None:  # a row that another part of a split holds stays out
            is_own = np.isin(rows.copies, rows.copies[rows.is_original])
            rows.is_original = firsts(rows.copies) & is_own
        return rows

    def examples(self, start: int, stop: int | None = None) -> Self:
        """Slice the groups (or rows) from `start` to `stop`, after `shuffled` or `in_order`."""
        if self.groups is None:
            return self.take(slice(start, stop))
        return self.take(
            slice(*self.groups.searchsorted([start, self.n if stop is None else stop]))
        )

    def thinned(self, most: int) -> Self:
        """Select at most `most` rows, taking the first rows of as many groups as possible."""
        if len(self) <= most or self.groups is None:
            return self.take(slice(most))
        order, starts, _ = self.members
        places = np.empty(len(self), int)
        places[order] = np.arange(len(self)) - starts[self.groups[order]]
        return self.take(np.sort(np.argsort(places, kind="stable")[:most]))

    def with_data(self, data: Any, *, checked: bool = True) -> Self:
        """Return a copy with new `data` for the same rows, such as features fitted on prior data.

        Unless they are `checked`, the arrays may hold text or NaN, and are kept as they are.
        """
        same, new = copy.copy(self), Rows(data) if checked else None
        if (length := len(new) if new else len(jax.tree.leaves(data)[0])) != len(self):
            raise ValueError(f"data must have these {len(self):,} rows, got {length:,}")
        same.copies, same.is_original, same._may_be_copies = self.copies, self.is_original, False
        same.data, same.tables = (new.data, new.tables) if new else (data, self.tables)
        return same

    def certified(self, certify: Callable[[Counted], Certified]) -> Certified:
        """Certify on all rows and, if duplicates are suspected, without them. Return the looser.

        Args:
            certify: Certifies one fixed predictor on some of these rows. Its argument has their
                positions as `rows`, their `n`, `groups` and `weights`, and `mean(values)`, which
                averages a value of every row over them. It is called once or twice.
        """
        return despite_copies(certify, self._every, self.is_original)

    def counting(self, counted: Counted) -> Self:
        """Select the rows in `counted`, and mark them as free of suspected copies."""
        part = copy.copy(self) if len(counted.rows) == len(self) else self.take(counted.rows)
        part.copies = part.is_original = None
        return part

    def take(self, positions: np.ndarray | slice) -> Self:
        """The rows at these positions, none twice. Pick them without looking at the rows.

        They keep their groups, and whether each is an original or may be a copy.
        """
        part = copy.copy(self)
        for name in ("n", "members"):
            vars(part).pop(name, None)
        part.data = jax.tree.map(lambda leaf: leaf[positions], self.data)
        part.index = self.index[positions]
        if self.groups is not None:
            part.groups = np.unique(self.groups[positions], return_inverse=True)[1]
        part.copies, part.is_original = (
            None if marks is None else marks[positions] for marks in (self.copies, self.is_original)
        )
        return part

    def _part(self, own: np.ndarray, other: np.ndarray) -> Self:
        part = self.take(own)
        part.assumptions = [*dict.fromkeys([*self.assumptions, BY_CONTENT])]
        if self.copies is not None and part.is_original is not None:
            part.is_original = part.is_original & ~np.isin(self.copies[own], self.copies[other])
        return part

    def _arrays(self) -> list[np.ndarray]:
        return [on_host(leaf) for leaf in jax.tree.leaves(self.data)]


def unpacked(X: Any, y: Any, groups: Any) -> tuple[Any, Any, Rows | None]:
    """Return (inputs, labels, rows): unpacked from `X` if it is a `Rows`, and else (X, y, None)."""
    if not isinstance(X, Rows):
        return X, y, None
    if not (isinstance(X.data, tuple) and len(X.data) == 2 and y is None and groups is None):
        raise ValueError("a Rows as X must hold the pair (X, y) and any groups: pass y=None")
    return X.data[0], X.data[1], X


def of_outputs(rows: Rows, outputs: np.ndarray) -> Rows:
    """Copy `rows`, clearing suspected duplicates unless a model's continuous `outputs` repeat."""
    same = copy.copy(rows)
    if rows.copies is not None and not are_fine_rows_copied(outputs):
        same.copies = same.is_original = None
    return same


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and all(
        np.isscalar(entry) or _is_list_of_numbers(entry) for entry in node
    )


def _comparable_arrays(X: Any, length: int) -> Iterator[np.ndarray]:
    """Yield the arrays in `X` with one entry per row. A large sparse one is randomly projected."""
    for leaf in jax.tree.leaves(X, is_leaf=lambda node: isinstance(node, list)):
        if hasattr(leaf, "toarray") and leaf.shape[0] * leaf.shape[1] > _MOST_DENSE_CELLS:
            leaf = leaf @ np.random.default_rng(0).normal(size=(leaf.shape[1], 2))
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # it is no array
            dense = leaf.toarray() if hasattr(leaf, "toarray") else leaf
            array = np.asarray(dense, object if isinstance(leaf, list) else None)
            if array.shape[:1] == (length,):
                yield array
