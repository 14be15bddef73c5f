"""A network's rows, checked against it."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from pbjax._numerics.checks import FINITE, array_without_mask, require
from pbjax._numerics.reduction import count_rows
from pbjax._rows import column
from pbjax.models.neural._naming import Weights
from pbjax.models.neural._network import Network

FEW_ROWS = 8


@dataclasses.dataclass(frozen=True)
class Arrays:
    """A pytree of NumPy arrays that is indexed by row, and the numbers that its rows first had."""

    tree: Any
    numbers: np.ndarray

    @classmethod
    def of(cls, X: Any) -> Self:
        """A list or a table is one array; a tuple or a dictionary holds several."""
        tree = jax.tree.map(_numeric, X, is_leaf=lambda node: isinstance(node, list))
        return cls(tree, np.arange(count_rows(tree)))

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> "Arrays":
        return Arrays(jax.tree.map(lambda leaf: leaf[rows], self.tree), self.numbers[rows])


def _numeric(given: Any) -> np.ndarray:
    array = array_without_mask("X", given)
    array = np.array(array.tolist()) if array.dtype == object else array  # a table of mixed types
    if array.dtype.kind in "OSUMm":
        raise TypeError("X must hold only numbers, and none may be missing")
    if jnp.issubdtype(array.dtype, jnp.floating) and not np.isfinite(array).all():
        require("X", array, FINITE)
    return array


def checked_rows(network: Network, weights: Weights, X: Any, y: Any) -> tuple[Arrays, np.ndarray]:
    """The inputs and the labels, once those fit the network."""
    inputs = Arrays.of(X)
    labels = column("y", y, len(inputs))
    classes = network.count_classes(weights, inputs[:FEW_ROWS].tree)
    known = np.isin(labels, np.arange(classes))
    if not known.all():
        raise ValueError(
            f"y must number the network's {classes} classes from 0, got "
            f"{labels.tolist()[known.argmin()]!r} at index {known.argmin()}"
        )
    return inputs, labels.astype(np.int32)
