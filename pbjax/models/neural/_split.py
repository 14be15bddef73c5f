"""Putting a network's rows in order, and cutting them into the prior's and the bound's."""

import itertools
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from pbjax._numerics.arrays import generator_for
from pbjax._numerics.checks import array_without_mask
from pbjax._rows.splitting import BY_CONTENT, shuffle_by_position
from pbjax.models._sample import Sample
from pbjax.models.neural._rows import Labelled
from pbjax.optimize._checkpoint import was_trained_on

_OWN_SPLIT = (
    "No prior_rows were given, and this split is not that of Rows.split. So nothing was fitted or "
    "tuned beforehand on any of the rows."
)
_GIVEN_SPLIT = (
    "The rows set aside were named by position, in prior_rows or by a checkpoint. They were drawn "
    "at random as by Rows.split, neither stratified nor drawn again for a better result, and "
    "whatever was fitted or tuned beforehand saw no others."
)


def shuffled(given: Labelled, key: Array) -> Sample:
    """In a random order from which no split is cut."""
    groups = np.arange(len(given.rows)) if given.rows.groups is None else given.rows.groups
    return Sample.of(*given, shuffle_by_position(groups, generator_for("split", key)))


def for_own_split(
    given: Labelled, key: Array, size: int, checkpoint: pathlib.Path | None
) -> Sample:
    """In the order of a split by content, which no public call repeats.

    If `Rows.split` repeated it on raw rows, a scaler would seem safe, and scaled rows split anew.

    Args:
        size: The number of draws that the first training sees.
        checkpoint: That training's file. One from pbjax 0.1 keeps the split that it was made for.
            A training resumes on no other rows than its own, so it never sees the bound's.
    """
    if checkpoint is not None and checkpoint.exists():
        by_position = shuffled(given, key).inputs.numbers
        for order in (by_position, given.rows.order(generator_for("split", key))):
            sample = Sample.of(*given, order, _GIVEN_SPLIT)
            first = sample.draws(0, size)
            if was_trained_on(checkpoint, (first.inputs.tree, first.labels)):
                return sample
    order = given.rows.order(generator_for("a network's own split", key))
    return Sample.of(*given, order, BY_CONTENT, _OWN_SPLIT)


def for_given_split(given: Labelled, key: Array, prior_rows: Any) -> tuple[Sample, int]:
    """The prior's rows and then the others, with the number of draws among the first."""
    rows, own = given.rows, array_without_mask("prior_rows", prior_rows)
    if own.ndim != 1 or own.dtype.kind not in "iuf" or not np.isin(own, range(len(rows))).all():
        raise ValueError(
            f"prior_rows must list positions from 0 to {len(rows) - 1}, as the index of a part of "
            f"Rows.split does, got {prior_rows!r:.60}"
        )
    own = own.astype(int)
    others = np.setdiff1d(np.arange(len(rows)), own)
    if not 0 < len(own) < len(rows) or len(own) + len(others) > len(rows):
        raise ValueError("prior_rows must name some of the rows and not all, each only once")
    first, second = rows.take(own), rows.take(others)
    if first.n + second.n > rows.n:
        raise ValueError("prior_rows holds a part of a group: give Rows the same groups=")
    order = np.r_[own[first.members[0]], others[second.order(generator_for("stages", key))]]
    return Sample.of(*given, order, _GIVEN_SPLIT), first.n


def cuts(n: int, fractions: Sequence[float], things: str, setting: str) -> list[int]:
    """The number of draws in each of these leading fractions of n. No part is empty."""
    ends = [round(fraction * n) for fraction in fractions]
    if any(start >= stop for start, stop in itertools.pairwise([0, *ends, n])):
        raise ValueError(f"{n} {things} are too few for {setting}")
    return ends
