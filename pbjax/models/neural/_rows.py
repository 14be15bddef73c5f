"""A network's rows, checked against it."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from pbjax._numerics.reduction import count_rows
from pbjax._rows import Rows, column, column_names, in_order, numeric, unpacked
from pbjax.models.neural._naming import Weights
from pbjax.models.neural._network import Network

FEW_ROWS = 8

Columns = tuple[tuple[str, ...] | None, ...] | None  # the column names of each table in X


def columns_of(X: Any) -> Columns:
    """The names of each table's columns, or None if no table has any."""
    names = tuple(map(column_names, jax.tree.leaves(X, _is_list)))
    return names if any(names) else None


def with_columns(X: Any, columns: Columns) -> Any:
    """`X`, with each of its tables in the order of these names."""
    if columns is None:
        return X
    tables, structure = jax.tree.flatten(X, _is_list)
    if len(tables) != len(columns):
        raise ValueError(f"X holds {len(tables)} arrays, and the model takes {len(columns)}")
    return jax.tree.unflatten(structure, map(in_order, tables, columns))


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


@dataclasses.dataclass(frozen=True)
class Arrays:
    """A pytree of NumPy arrays that is indexed by row, with its rows' first numbers and names."""

    tree: Any
    numbers: np.ndarray
    columns: Columns

    @classmethod
    def of(cls, X: Any) -> Self:
        """A list or a table is one array; a tuple or a dictionary holds several."""
        tree = jax.tree.map(functools.partial(numeric, "X"), X, is_leaf=_is_list)
        return cls(tree, np.arange(count_rows(tree)), columns_of(X))

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> "Arrays":
        tree = jax.tree.map(lambda leaf: leaf[rows], self.tree)
        return Arrays(tree, self.numbers[rows], self.columns)


class Labelled(NamedTuple):
    """Checked rows in the order given, as `Sample.of` takes them."""

    rows: Rows
    inputs: Arrays
    labels: np.ndarray


def checked_rows(network: Network, weights: Weights, X: Any, y: Any, groups: Any) -> Labelled:
    """The rows, once their labels fit the network. `X` may be a `Rows` that holds all three."""
    X, y, rows = unpacked(X, y, groups)
    inputs = Arrays.of(X)
    if rows is not None and rows.columns and isinstance(X, np.ndarray):
        inputs = dataclasses.replace(inputs, columns=(rows.columns,))
    labels = column("y", y, len(inputs))
    classes = network.count_classes(weights, inputs[:FEW_ROWS].tree)
    known = np.isin(labels, np.arange(classes))
    if not known.all():
        raise ValueError(
            f"y must number the network's {classes} classes from 0, got "
            f"{labels.tolist()[known.argmin()]!r} at index {known.argmin()}"
        )
    labels = labels.astype(np.int32)
    # Sorted rows begin with equal ones, on which a mean over the batch would not show.
    few = np.random.default_rng(0).permutation(len(labels))[:FEW_ROWS]
    network.require_separate_rows(weights, inputs[few].tree)
    return Labelled(rows or Rows((inputs.tree, labels), groups=groups), inputs, labels)
