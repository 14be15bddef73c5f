"""Labelled rows in a random order, cut only between independent draws."""

import dataclasses
from typing import Any, Self

import numpy as np

from pbjax._rows import Rows
from pbjax._rows.repeats import firsts
from pbjax._rows.splitting import BY_CONTENT, in_sequence
from pbjax.certificates._claim import Quantity, error_rate


@dataclasses.dataclass(frozen=True)
class Sample:
    """Rows sorted by group, so that any run of groups is a slice.

    Attributes:
        inputs: The rows, as anything that NumPy indices select from.
        labels: Each row's class, numbered from 0.
        rows: Their groups, repeats and assumptions. A repeat's original is the first in this order.
    """

    inputs: Any
    labels: np.ndarray
    rows: Rows

    @classmethod
    def of(
        cls, rows: Rows, inputs: Any, labels: np.ndarray, order: np.ndarray, *split: str
    ) -> Self:
        """The inputs and labels of `rows`, in an order that keeps each group together.

        `split` says what a certificate assumes of that order, if a split is cut from it.
        """
        ordered = rows.with_data(rows.index).take(order)
        ordered.groups = None if ordered.groups is None else in_sequence(ordered.groups)
        if ordered.copies is not None:  # a row that another part of a split holds stays out
            is_own = np.isin(ordered.copies, ordered.copies[ordered.is_original])
            ordered.is_original = firsts(ordered.copies) & is_own
        ordered.assumptions = [*rows.assumptions, *split]
        return cls(inputs[order], labels[order], ordered)

    @classmethod
    def shuffled(
        cls, rows: Rows, inputs: Any, labels: np.ndarray, rng: np.random.Generator
    ) -> Self:
        """The inputs and labels of `rows`, in the random order that their content gives."""
        return cls.of(rows, inputs, labels, rows.order(rng), BY_CONTENT)

    @property
    def n(self) -> int:
        """The number of independent draws."""
        return self.rows.n

    @property
    def grouped(self) -> bool:
        return self.rows.groups is not None

    @property
    def groups(self) -> np.ndarray:
        """Each row's group, ascending from 0. Without `grouped`, each row is its own."""
        return np.arange(len(self.labels)) if self.rows.groups is None else self.rows.groups

    @property
    def weights(self) -> np.ndarray:
        """What each row counts for in the mean over draws."""
        return self.rows.weights

    @property
    def quantity(self) -> Quantity:
        """What a classifier's certificate on these rows bounds."""
        return error_rate("per group" if self.grouped else "")

    def group_means(self, values: np.ndarray) -> np.ndarray:
        """From a number for each row, one for each independent draw."""
        return np.bincount(self.groups, values) / np.bincount(self.groups)

    def draws(self, start: int, stop: int) -> "Sample":
        """The rows of the groups from `start` up to `stop`."""
        return self.take(slice(*np.searchsorted(self.groups, [start, stop])))

    def cut(self, size: int) -> tuple["Sample", "Sample"]:
        """The first `size` groups, and the rest."""
        return self.draws(0, size), self.draws(size, self.n)

    def head(self, rows: int) -> "Sample":
        """The first rows. The last group among them may be cut short."""
        return self.take(slice(rows))

    def thinned(self, most: int) -> "Sample":
        """At most this many rows, from as many groups as possible."""
        if len(self.labels) <= most:
            return self
        place_in_group = np.arange(len(self.groups)) - np.searchsorted(self.groups, self.groups)
        return self.take(np.sort(np.argsort(place_in_group, kind="stable")[:most]))

    def numbered_by(self, classes: np.ndarray) -> "Sample":
        """The same rows, labelled by position in the ascending `classes`, or −1 if not there."""
        positions = np.searchsorted(classes, self.labels)
        labels = np.where(np.isin(self.labels, classes), positions, -1)
        return dataclasses.replace(self, labels=labels)

    def take(self, rows: slice | np.ndarray) -> "Sample":
        """The rows at these ascending positions."""
        return Sample(self.inputs[rows], self.labels[rows], self.rows.take(rows))
