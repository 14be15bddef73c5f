"""Checks of discrete data: its codes, duplicated samples, and item lists read off the data."""

import functools
import math
from typing import Any

import numpy as np

from pbjax._numerics.checks import Domain
from pbjax._rows.repeats import INDEPENDENT

FALSE_ALARM = 1e-6  # about the most often that a check refuses a sound sample


@functools.cache  # a domain is a static argument of compiled checks
def whole_numbers(low: int, high: int, noun: str = "a whole number") -> Domain:
    """The domain of the integers from `low` to `high`, of any type. Errors call one a `noun`."""
    words = f"{noun} from {low} to {high}"
    return Domain(words, lambda x: (x >= low) & (x <= high) & (x == x.round()))


def without_groups(groups: Any, thing: str, remedy: str = "") -> Any:
    """Check the `groups` argument of a model whose bound cannot count a group as one draw."""
    if groups is None or (isinstance(groups, str) and groups == INDEPENDENT):
        return groups
    raise ValueError(
        f"groups can only be {INDEPENDENT!r} here, since the bound counts each {thing} as a draw: "
        f"if some share a subject, keep one {thing} of each group, picked at random{remedy}"
    )


def require_uncopied(identities: np.ndarray, things: str, remedy: str = "") -> None:
    """Raise if the whole sample seems duplicated. Equal rows have equal `identities`.

    Among independent draws, a row that occurs at all is less likely to occur a multiple of k times
    than not, for any k > 1.
    """
    counts = np.unique(identities, return_counts=True)[1]
    for k in (2, 3, 5):
        if 2 * np.sum(counts % k == 0) - len(counts) > 5 * math.sqrt(len(counts)):
            raise ValueError(
                f"most {things} come in {k} copies, so they are not independent draws: give each "
                f"observation once{remedy}"
            )


def require_listed(items: np.ndarray, size: int, things: str, remedy: str) -> None:
    """Raise if the vocabulary of `size` items was evidently built from the sample `items`.

    If many items occur once, some should never occur. The test statistic is a product over items
    of a, b or c for a count of 0, 1 or 2, and of 1 otherwise. With (b − 1)² = 2(1 − a)(1 − c), its
    mean is at most 1 under any Poisson counts. With exactly n draws instead, a false alarm is at
    most e√n times as likely.
    """
    none, once, twice = np.bincount(np.bincount(items, minlength=size), minlength=3)[:3]
    a, c = np.meshgrid(*[[1e-3, 0.3, 0.6, 0.9, 0.99]] * 2)
    nats = none * np.log(a) + once * np.log1p(np.sqrt(2 * (1 - a) * (1 - c))) + twice * np.log(c)
    if nats.max() > math.log(nats.size * math.e * math.sqrt(len(items)) / FALSE_ALARM):
        raise ValueError(
            f"{once:,} of the {size:,} {things} occur just once, and yet only {none:,} never do. "
            f"So their list was read off the data, and new ones will occur: {remedy}"
        )
