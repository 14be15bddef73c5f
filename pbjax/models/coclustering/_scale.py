"""The declared labels, and the loss between them."""

import dataclasses
from typing import Any, Self

import numpy as np

from pbjax._numerics.checks import FINITE, interval, one_of, require, within
from pbjax.certificates._groups import column

POWERS = {"absolute": 1, "squared": 2, "zero_one": 0}
_MOST_LABELS = 256


@dataclasses.dataclass(frozen=True)
class Scale:
    """The ascending labels from which a cell predicts, and the name of the loss.

    A *value* is a rating mapped to [0, 1], or under the 0/1 loss the position of its label.
    """

    labels: tuple[Any, ...]
    loss: str

    @classmethod
    def of(cls, labels: Any, loss: str) -> Self:
        one_of("loss", loss, POWERS)
        listed = column("labels", labels).tolist()
        if not 2 <= len(set(listed)) == len(listed) <= _MOST_LABELS:
            raise ValueError(f"labels must be 2 to {_MOST_LABELS} different values, got {labels}")
        if POWERS[loss] or not all(isinstance(label, str) for label in listed):
            if any(isinstance(label, str) for label in listed):
                raise ValueError("labels must be numbers, or all text with loss='zero_one'")
            require("labels", listed, FINITE)
            interval("labels", (min(listed), max(listed)))
        return cls(tuple(sorted(listed)), loss)

    @property
    def power(self) -> int:
        return POWERS[self.loss]

    @property
    def worst(self) -> float:
        """The largest loss, in the ratings' units."""
        return (float(self.labels[-1]) - float(self.labels[0])) ** self.power if self.power else 1.0

    @property
    def knots(self) -> np.ndarray:
        """The value of each label."""
        return self.values(np.array(self.labels))

    def values(self, ratings: np.ndarray) -> np.ndarray:
        """The value of each rating. With a numerical loss, a rating may lie between two labels."""
        if not self.power:
            places = {label: place for place, label in enumerate(self.labels)}
            try:
                return np.array([places[rating] for rating in ratings.tolist()], np.float64)
            except KeyError as error:
                raise ValueError(f"the rating {error} is not among the labels") from None
        ratings = np.array(ratings.tolist()) if ratings.dtype == object else ratings
        if ratings.dtype.kind not in "biuf":
            raise ValueError(f"the {self.loss} loss needs numbers, and the ratings are not")
        low, high = float(self.labels[0]), float(self.labels[-1])
        # In float32, a rating of 0.1 lies just above the label 0.1.
        rounded = np.float32 if ratings.dtype == np.float32 else float
        ends = float(rounded(low)), float(rounded(high))
        require("ratings", ratings, within("the range of labels", *ends))
        return np.clip((ratings.astype(np.float64) - low) / (high - low), 0, 1)

    def losses(self, values: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """The loss in [0, 1] between values, elementwise."""
        gaps = abs(values - predicted)
        return gaps**self.power if self.power else np.sign(gaps)

    def constant_risk(self, values: np.ndarray) -> float:
        """The mean loss of the best single label."""
        return min(float(self.losses(values, knot).mean()) for knot in self.knots)

    @property
    def matrix(self) -> np.ndarray:
        """The loss between any two labels."""
        return self.losses(self.knots[:, None], self.knots)
