"""Labelled rows, checked, and split without looking at them."""

import dataclasses
import itertools
import zlib
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from pbjax._numerics.checks import FINITE, OPEN_UNIT, count, on_host, one_key, require, scalar
from pbjax._numerics.reduction import count_rows
from pbjax.certificates._groups import column, number_groups
from pbjax.models._sample import Sample
from pbjax.models.neural._network import Network, Weights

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
    array = np.asarray(given)
    array = np.array(array.tolist()) if array.dtype == object else array  # a table of mixed types
    if array.dtype.kind in "OSUMm":
        raise TypeError("X must hold only numbers, and none may be missing")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        require("X", array, FINITE)
    return array


def key_for(purpose: str, key: Array) -> Array:
    """A key of its own for each purpose, so that one key can safely be given to every step."""
    return jax.random.fold_in(one_key(key), zlib.crc32(purpose.encode()))


def generator(purpose: str, key: Array) -> np.random.Generator:
    return np.random.default_rng(on_host(key_for(purpose, key)))


def labelled(network: Network, weights: Weights, X: Any, y: Any, groups: Any, key: Array) -> Sample:
    """The rows in the order from which `split` cuts, once their labels fit the network."""
    inputs = Arrays.of(X)
    labels = column("y", y, len(inputs))
    classes = jax.eval_shape(network.logits, weights, inputs[:1].tree).shape[1]
    known = np.isin(labels, np.arange(classes))
    if not known.all():
        raise ValueError(
            f"y must number the network's {classes} classes from 0, got "
            f"{labels.tolist()[known.argmin()]!r} at index {known.argmin()}"
        )
    sample = _shuffled(inputs, labels.astype(np.int32), groups, key)
    network.require_separate_rows(weights, sample.inputs[:FEW_ROWS].tree)
    return sample


def _shuffled(inputs: Any, labels: np.ndarray, groups: Any, key: Array) -> Sample:
    numbers = None if groups is None else number_groups(groups, len(labels))
    return Sample.shuffled(inputs, labels, numbers, generator("split", key))


def cuts(sample: Sample, fractions: Sequence[float], setting: str) -> list[int]:
    """0, the number of draws in each of these leading fractions, and n. No part is empty."""
    ends = [0, *(round(fraction * sample.n) for fraction in fractions), sample.n]
    if any(start >= stop for start, stop in itertools.pairwise(ends)):
        things = "groups" if sample.grouped else "rows"
        raise ValueError(f"{sample.n} {things} are too few for {setting}")
    return ends


def halves(sample: Sample, prior_fraction: float) -> tuple[Sample, Sample]:
    """The prior's rows and the bound's."""
    _, cut, end = cuts(
        sample,
        [scalar("prior_fraction", prior_fraction, OPEN_UNIT)],
        f"prior_fraction={prior_fraction}",
    )
    return sample.draws(0, cut), sample.draws(cut, end)


def split(
    rows: int, *, key: Array, prior_fraction: float = 0.5, groups: Any = None
) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the prior's rows and of the bound's, drawn at random and never stratified.

    With the same key it is the split that `train_and_certify` makes.

    Args:
        rows: How many rows there are.
        key: The source of the split.
        prior_fraction: The prior's share of the rows, or of the groups.
        groups: For each row, the subject that it belongs to. A group stays on one side.
    """
    numbers = np.arange(count("rows", rows))
    first, second = halves(_shuffled(numbers, numbers, groups, key), prior_fraction)
    return first.labels, second.labels
