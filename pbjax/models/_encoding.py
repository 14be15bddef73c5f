"""Encoding of a table's numeric and categorical columns as feature vectors."""

import dataclasses
from collections import Counter
from typing import Any, Self

import jax
import numpy as np

from pbjax.storage import require_match

_MOST_LEVELS = 100
_FAR = 1e6  # an outlier is brought in to here, where its powers cannot overflow


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Inputs:
    """The rows of a table. Missing values are NaN among `numbers` and None among `texts`."""

    numbers: np.ndarray
    texts: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> "Inputs":
        return Inputs(self.numbers[rows], self.texts[rows])


@dataclasses.dataclass(frozen=True)
class Encoder:
    """A fixed map from rows to vectors whose variances add up to about 1.

    A number x becomes gain·(x − centre)/unit, with asinh before the gain if `logarithmic`. A
    missing number becomes 0, and sets an indicator if its column is `flagged`. A text sets the
    indicator of its level, or none if it is not among the `levels`. `rare` is the share of such
    texts in each column of the rows that the encoder learned from. An indicator that is set has the
    value `indicator`.
    """

    centre: np.ndarray
    unit: np.ndarray
    gain: np.ndarray
    logarithmic: bool
    flagged: np.ndarray
    levels: tuple[tuple[str | None, ...], ...]
    indicator: float
    rare: np.ndarray

    def __call__(self, inputs: Inputs) -> np.ndarray:
        numbers = _measured(inputs.numbers, self.centre, self.unit, self.logarithmic)
        parts = [np.clip(numbers * self.gain, -_FAR, _FAR)]
        parts.append(self.indicator * np.isnan(inputs.numbers[:, self.flagged]))
        for texts, levels in zip(inputs.texts.T, self.levels, strict=True):
            position = {level: i for i, level in enumerate(levels)}
            codes = np.array([position.get(text, -1) for text in texts], int)
            parts.append(self.indicator * (codes[:, None] == np.arange(len(levels))))
        return np.hstack(parts)

    def unseen(self, inputs: Inputs) -> np.ndarray:
        """For each categorical column, the fraction of rows whose category is unknown."""
        pairs = zip(inputs.texts.T, map(set, self.levels), strict=True)
        return np.array([np.mean([text not in known for text in texts]) for texts, known in pairs])

    def drift(self, inputs: Inputs) -> np.ndarray:
        """For each column of numbers, the mean of (x − centre)/unit, each clipped to ±5."""
        distances = np.clip(_measured(inputs.numbers, self.centre, self.unit, False), -5, 5)
        return distances.sum(axis=0) / np.maximum(1, (~np.isnan(inputs.numbers)).sum(axis=0))

    @classmethod
    def learn(cls, inputs: Inputs, scaling: str) -> Self:
        """Fit an encoder that centres each numeric column on its median and rescales it.

        `scaling` is "range", "standard" (standard deviation) or "log" (the range after asinh).
        """
        missing = np.isnan(inputs.numbers)
        known = np.where(missing.all(axis=0), 0, inputs.numbers)
        centre = np.nanquantile(known, 0.5, axis=0, method="lower") if known.size else known.sum(0)
        # The mean distance from the median, summed in an order that cannot overflow.
        unit = np.nansum(abs(known / 2 - centre / 2) / len(known), axis=0)
        unit = 2 * np.where(unit > 0, np.minimum(unit, 1e307), 1)
        numbers = _measured(inputs.numbers, centre, unit, scaling == "log")
        spread = numbers.std(axis=0) if scaling == "standard" else np.ptp(numbers, axis=0)
        gain = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
        variances = (numbers * gain).var(axis=0)[spread > 0]
        gain /= np.sqrt(variances.mean()) if variances.size else 1

        levels = tuple(_common_levels(texts) for texts in inputs.texts.T)
        flagged = missing.any(axis=0)
        draft = cls(centre, unit, gain, scaling == "log", flagged, levels, 1.0, np.empty(0))
        draft = dataclasses.replace(draft, rare=draft.unseen(inputs))
        size = np.sqrt(draft(inputs).var(axis=0).sum()) or 1.0
        return dataclasses.replace(draft, gain=gain / size, indicator=float(1 / size))

    @classmethod
    def from_ranges(cls, low: np.ndarray, high: np.ndarray) -> Self:
        """Build an encoder from declared ranges alone, as if each column were uniform."""
        gain, flagged = np.full(len(low), np.sqrt(3 / len(low))), np.zeros(len(low), bool)
        return cls(
            low / 2 + high / 2, high / 2 - low / 2, gain, False, flagged, (), 0.0, np.empty(0)
        )

    def _check_loaded(self) -> None:
        shapes = {x.shape for x in (self.centre, self.unit, self.gain, self.flagged)}
        require_match(len(shapes) == 1 and self.rare.shape == (len(self.levels),), "columns")


def _measured(x: np.ndarray, centre: np.ndarray, unit: np.ndarray, logarithmic: bool) -> np.ndarray:
    with np.errstate(over="ignore"):
        z = np.clip((x - centre) / unit, -1e100, 1e100)
    z[np.isnan(z)] = 0
    return np.arcsinh(z) if logarithmic else z


def _common_levels(texts: np.ndarray) -> tuple[str | None, ...]:
    """The most frequent categories, without any that occur once and so cannot generalise."""
    return tuple(level for level, count in Counter(texts).most_common(_MOST_LEVELS) if count > 1)
