"""Simple voters with outputs in [−1, 1], each standing also for its negation."""

import dataclasses
from typing import Protocol, Self

import numpy as np

from pbjax._numerics.checks import Domain, require
from pbjax.models._encoding import Encoder, Inputs
from pbjax.models.linear._kernels import Kernel

_THRESHOLDS, _MOST_STUMPS = 10, 2048
_OUTPUT = Domain("a voter's output, in [−1, 1]", lambda x: (x >= -1) & (x <= 1))


class Voters(Protocol):
    """Gives the rows × voters matrix of outputs."""

    @property
    def encoder(self) -> Encoder | None: ...

    def __call__(self, inputs: Inputs) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Precomputed:
    """The columns themselves."""

    encoder: None = None

    def __call__(self, inputs: Inputs) -> np.ndarray:
        if inputs.texts.size:
            raise ValueError("precomputed voters must be numbers in [−1, 1], and X holds text")
        require("X", inputs.numbers, _OUTPUT)
        return inputs.numbers


@dataclasses.dataclass(frozen=True)
class Stumps:
    """+1 where an encoded column exceeds a threshold, and else −1. One voter always says +1."""

    encoder: Encoder
    columns: np.ndarray
    thresholds: np.ndarray

    @classmethod
    def learn(cls, seen: Inputs) -> Self:
        """Cut each column between the values at its quantiles."""
        encoder = Encoder.learn(seen, "standard")
        points = encoder(seen)
        each = int(np.clip((_MOST_STUMPS - 1) // max(1, points.shape[1]), 1, _THRESHOLDS))
        levels, stumps = np.arange(1, each + 1) / (each + 1), []
        for k, values in enumerate(points.T):
            distinct = np.unique(values)
            places = np.searchsorted(distinct, np.quantile(values, levels, method="lower"))
            places = np.unique(np.minimum(places, len(distinct) - 2))
            stumps += [(k, distinct[j : j + 2].mean()) for j in places if j >= 0]
        columns, thresholds = np.reshape(stumps, (-1, 2)).T
        return cls(encoder, columns.astype(int), thresholds)

    def __call__(self, inputs: Inputs) -> np.ndarray:
        above = self.encoder(inputs)[:, self.columns] > self.thresholds
        return np.c_[np.where(above, 1.0, -1.0), np.ones(len(inputs))]


@dataclasses.dataclass(frozen=True)
class Similarities:
    """2κ − 1 for the RBF kernel κ to each landmark, which is an example, and a constant +1."""

    encoder: Encoder
    kernel: Kernel
    landmarks: np.ndarray

    def __call__(self, inputs: Inputs) -> np.ndarray:
        return np.c_[
            2 * self.kernel(self.encoder(inputs), self.landmarks) - 1, np.ones(len(inputs))
        ]
