"""What an audit repeats, and how the repetitions are judged."""

import dataclasses
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import stats

from pbjax import Certificate
from pbjax.certificates._record import unit_ends

DELTA = 0.2
# An exact bound fails with probability δ itself, so a laxer level would raise false alarms.
CONFIDENCE = 0.999


class Trials(NamedTuple):
    """For each repetition, how far the bound was on the safe side, and whether it said nothing.

    `room` is a share of the loss's range, if that is finite. A negative or NaN one is a violation.
    """

    room: Any
    vacuous: Any

    @classmethod
    def upper(cls, bound: Any, truth: Any) -> Self:
        """For upper bounds on a loss in [0, 1]."""
        bound = np.minimum(1, np.asarray(bound, np.float64))
        return cls(bound - np.asarray(truth, np.float64), bound > 0.9999)

    @classmethod
    def of(cls, certificate: Certificate, truth: float) -> Self:
        """One repetition. The certificate must also verify, and claim no more than `DELTA`."""
        if (outcome := certificate.verify()).status == "failed" or certificate.delta > DELTA:
            raise AssertionError(f"{outcome}, with delta = {certificate.delta}")
        (low, high), sign = (
            unit_ends(certificate.loss_range),
            1 if certificate.side == "upper" else -1,
        )
        return cls(sign * (certificate.bound - float(truth)) / (high - low), certificate.vacuous)


# From a generator and a number of repetitions, to the trials of each procedure by its name.
Run = Callable[[np.random.Generator, int], Mapping[str, Trials]]


def repeated(trial: Callable[[np.random.Generator], Mapping[str, Trials]]) -> Run:
    """A run from a function that draws one sample and certifies it."""

    def run(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
        found = defaultdict(list)
        for child in rng.spawn(repetitions):
            for procedure, outcome in trial(child).items():
                found[procedure].append(outcome)
        return {name: Trials(*zip(*outcomes, strict=True)) for name, outcomes in found.items()}

    return run


@dataclasses.dataclass(frozen=True)
class Finding:
    """How one procedure fared on one problem. `room` is the median."""

    procedure: str
    problem: str
    planted: bool
    repetitions: int
    violations: int
    vacuous: int
    room: float

    @property
    def interval(self) -> tuple[float, float]:
        """Clopper and Pearson's, for the probability of a violation."""
        return tuple(stats.binomtest(self.violations, self.repetitions).proportion_ci(CONFIDENCE))

    @property
    def is_caught(self) -> bool:
        """Whether violations are significantly commoner than δ."""
        return self.interval[0] > DELTA

    @property
    def passes(self) -> bool:
        """A planted mistake must be caught. Anything else must not be, nor be always vacuous."""
        return self.is_caught == self.planted and self.vacuous < self.repetitions


@dataclasses.dataclass(frozen=True)
class Case:
    """A problem whose true risk is known, and the procedures that are run on it.

    Attributes:
        quick: The repetitions in the quick part, which leaves out a case with 0.
        planted: Whether the procedures hold a deliberate mistake.
    """

    problem: str
    run: Run
    repetitions: int
    quick: int = 0
    planted: bool = False

    def findings(self, seed: int, repetitions: int) -> Iterator[Finding]:
        """The draws depend on the seed and the problem's name, and not on the other cases."""
        rng = np.random.default_rng([seed, zlib.crc32(self.problem.encode())])
        # Small worlds repeat rows by chance, and planted mistakes are meant to look wrong.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            outcomes = self.run(rng, repetitions)
        for procedure, trials in outcomes.items():
            room = np.asarray(trials.room)
            if room.shape != (repetitions,):
                raise AssertionError(f"{procedure} gave {room.shape} of {repetitions} trials")
            counts = int(np.sum(~(room >= 0))), int(np.sum(trials.vacuous))
            yield Finding(
                procedure, self.problem, self.planted, repetitions, *counts, float(np.median(room))
            )
