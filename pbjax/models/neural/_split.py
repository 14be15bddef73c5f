"""Shuffling a network's rows, and cutting them into the prior's and the bound's."""

import itertools
from collections.abc import Sequence
from typing import Any

from jax import Array

from pbjax._numerics.arrays import generator_for
from pbjax._numerics.checks import OPEN_UNIT, scalar
from pbjax._rows import Rows
from pbjax.models._sample import Sample
from pbjax.models.neural._naming import Weights
from pbjax.models.neural._network import Network
from pbjax.models.neural._rows import FEW_ROWS, checked_rows


def shuffled_sample(
    network: Network, weights: Weights, X: Any, y: Any, groups: Any, key: Array, split: Any = None
) -> Sample:
    """The rows in a random order, once their labels fit the network."""
    inputs, labels = checked_rows(network, weights, X, y)
    rows = Rows((inputs.tree, labels), groups=groups)
    sample = Sample.shuffled(rows, inputs, labels, generator_for("split", key))
    network.require_separate_rows(weights, sample.inputs[:FEW_ROWS].tree)
    return sample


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
