"""Labelled rows, checked, shuffled and split."""

import dataclasses
import itertools
import warnings
import zlib
from collections.abc import Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax._numerics.checks import (
    FINITE,
    NON_NEGATIVE,
    OPEN_UNIT,
    count,
    on_host,
    one_key,
    require,
    scalar,
    unmasked,
)
from pbjax._numerics.reduction import count_rows
from pbjax.certificates._groups import column, number_groups
from pbjax.models._sample import Sample
from pbjax.models._splitting import (
    BY_CONTENT,
    BY_POSITION,
    looks_ordered,
    shuffle_by_content,
    shuffle_by_position,
)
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
    array = unmasked("X", given)
    array = np.array(array.tolist()) if array.dtype == object else array  # a table of mixed types
    if array.dtype.kind in "OSUMm":
        raise TypeError("X must hold only numbers, and none may be missing")
    if jnp.issubdtype(array.dtype, jnp.floating) and not np.isfinite(array).all():
        require("X", array, FINITE)
    return array


def key_for(purpose: str, key: Array) -> Array:
    """A key of its own for each purpose, so that one key can safely be given to every step."""
    return jax.random.fold_in(one_key(key), zlib.crc32(purpose.encode()))


def generator(purpose: str, key: Array) -> np.random.Generator:
    return np.random.default_rng(on_host(key_for(purpose, key)))


def labelled(
    network: Network,
    weights: Weights,
    X: Any,
    y: Any,
    groups: Any,
    key: Array,
    *,
    split: Literal["key", "split_key"] | None = None,
) -> Sample:
    """The rows in a random order, once their labels fit the network.

    Args:
        split: If a split will be cut from that order, the argument that `key` was given as.
    """
    inputs = Arrays.of(X)
    labels = column("y", y, len(inputs))
    classes = network.count_classes(weights, inputs[:FEW_ROWS].tree)
    known = np.isin(labels, np.arange(classes))
    if not known.all():
        raise ValueError(
            f"y must number the network's {classes} classes from 0, got "
            f"{labels.tolist()[known.argmin()]!r} at index {known.argmin()}"
        )
    sample = _shuffled(inputs, labels.astype(np.int32), groups, key, split)
    network.require_separate_rows(weights, sample.inputs[:FEW_ROWS].tree)
    return sample


def _shuffled(
    inputs: Arrays, labels: np.ndarray, groups: Any, key: Array, split: str | None
) -> Sample:
    """Rows in a random order go by position, which `split` can repeat from their number alone."""
    numbers, rng = number_groups(groups, len(labels)), generator("split", key)
    grouping, arrays = None if groups is None else numbers, jax.tree.leaves(inputs.tree)
    if split and looks_ordered(arrays, labels, grouping):
        if split == "key":
            order = shuffle_by_content([*arrays, labels], grouping, rng)
            return Sample.of(inputs, labels, grouping, order, BY_CONTENT)
        warnings.warn(
            "split_key splits by position, and these rows are not in a random order. The "
            "certificate holds only if that key was drawn at random, and not typed. Otherwise "
            "first put the rows in the order that split(len(y), key=key, X=X, y=y) gives.",
            stacklevel=4,
        )
    order = shuffle_by_position(numbers, rng)
    return Sample.of(inputs, labels, grouping, order, BY_POSITION if split else None)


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
    rows: int,
    *,
    key: Array,
    prior_fraction: float = 0.5,
    groups: Any = None,
    X: Any = None,
    y: Any = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the prior's rows and of the bound's, drawn at random and never stratified.

    Given `X` and `y`, it is the split that `train_and_certify` makes with the same `key`, and it
    suits sorted rows too. Without them it goes by position, as `split_key=` does. For rows in a
    random order the two are the same.

    Args:
        rows: How many rows there are.
        key: The source of the split.
        prior_fraction: The prior's share of the rows, or of the groups.
        groups: For each row, the subject that it belongs to. A group stays on one side.
        X: The rows.
        y: Their classes, numbered from 0.
    """
    if (X is None) != (y is None):
        raise ValueError("X and y go together: give both, or neither")
    numbers = np.arange(count("rows", rows))
    if X is None:
        sample = _shuffled(Arrays.of(numbers), numbers, groups, key, None)
    else:
        if len(inputs := Arrays.of(X)) != rows:
            raise ValueError(f"rows is {rows}, but X has {len(inputs)}")
        require("y", labels := column("y", y, rows).tolist(), NON_NEGATIVE)
        sample = _shuffled(inputs, np.array(labels, np.int32), groups, key, "key")
    first, second = halves(sample, prior_fraction)
    return first.inputs.numbers, second.inputs.numbers
