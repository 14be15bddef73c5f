"""Labelled rows, checked, and split without looking at them."""

import dataclasses
import itertools
import zlib
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from pbjax._numerics.checks import FINITE, OPEN_UNIT, count, is_key, on_host, require, scalar
from pbjax._numerics.reduction import count_rows
from pbjax.certificates.groups import column, number_groups
from pbjax.models._sample import Sample
from pbjax.models.neural._network import Network, Weights


@dataclasses.dataclass(frozen=True)
class Arrays:
    """A pytree of NumPy arrays that is indexed by row."""

    tree: Any

    @classmethod
    def of(cls, X: Any) -> Self:
        """A list is one array; a tuple or a dictionary holds several."""
        tree = jax.tree.map(np.asarray, X, is_leaf=lambda node: isinstance(node, list))
        for leaf in jax.tree.leaves(tree):
            if leaf.dtype.kind in "OSUMm":
                raise TypeError(f"X must hold arrays of numbers, got the type {leaf.dtype}")
            if leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
                require("X", leaf, FINITE)
        count_rows(tree)
        return cls(tree)

    def __len__(self) -> int:
        return count_rows(self.tree)

    def __getitem__(self, rows: Any) -> "Arrays":
        return Arrays(jax.tree.map(lambda leaf: leaf[rows], self.tree))


def key_for(purpose: str, key: Array) -> Array:
    """A key of its own for each purpose, so that one key can safely be given to every step."""
    if not is_key(key) and (np.shape(key), getattr(key, "dtype", None)) == ((2,), np.uint32):
        key = jax.random.wrap_key_data(key)
    if not is_key(key) or key.shape:
        raise TypeError(f"key must be one key, such as jax.random.key(0), got {key!r:.60}")
    return jax.random.fold_in(key, zlib.crc32(purpose.encode()))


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
    return _shuffled(inputs, labels.astype(np.int32), groups, key)


def _shuffled(inputs: Any, labels: np.ndarray, groups: Any, key: Array) -> Sample:
    numbers = None if groups is None else number_groups(groups, len(labels))
    return Sample.shuffled(inputs, labels, numbers, generator("split", key))


def cuts(sample: Sample, fractions: Sequence[float]) -> list[int]:
    """0, the number of draws in each of these leading fractions, and n. No part is empty."""
    ends = [0, *(round(fraction * sample.n) for fraction in fractions), sample.n]
    if any(start >= stop for start, stop in itertools.pairwise(ends)):
        things = "groups" if sample.grouped else "rows"
        raise ValueError(f"{sample.n} {things} are too few to cut at the fractions {[*fractions]}")
    return ends


def halves(sample: Sample, prior_fraction: float) -> tuple[Sample, Sample]:
    """The prior's rows and the bound's."""
    _, cut, end = cuts(sample, [scalar("prior_fraction", prior_fraction, OPEN_UNIT)])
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
