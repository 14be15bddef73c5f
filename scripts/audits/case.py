"""What an audit repeats, and how the repetitions are judged."""

import dataclasses
import re
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import stats

from audits._mistakes import DELTA, MISTAKES, bounds, mistaken
from pbjax import Certificate
from pbjax.certificates._record import unit_ends

# An exact bound fails with probability δ itself, so a laxer level would raise false alarms.
CONFIDENCE = 0.999
CAUGHT, MISSED, NO_CHANGE = "caught", "missed", "n/a"
_ROUNDING = 1e-6  # of a room. A mistake that moves it by no more does not apply.


class Trials(NamedTuple):
    """For each repetition, how far the bound was on the safe side, and whether it said nothing.

    Attributes:
        room: A share of the loss's range, if that is finite. A negative or NaN one is a violation.
        mistaken: Along a last axis, the room under each of `MISTAKES`. None for a bare bound.
        refused: Whether pbjax gave no certificate, which is no violation.
    """

    room: Any
    vacuous: Any
    mistaken: Any = None
    refused: Any = False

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
        low, high = unit_ends(certificate.loss_range)
        ends = np.array([certificate.bound, *(mistaken(certificate, m).bound for m in MISTAKES)])
        rooms = (ends - float(truth)) / (high - low) * (1 if certificate.side == "upper" else -1)
        return cls(rooms[0], certificate.vacuous, rooms[1:])

    @classmethod
    def unless_refused(cls, reason: str, judge: Callable[[], Self]) -> Self:
        """One repetition, or a refusal whose message matches `reason`. Other errors are raised."""
        try:
            return judge()
        except ValueError as error:
            if not re.search(reason, str(error)):
                raise
        return cls(np.inf, False, np.full(len(MISTAKES), np.inf), refused=True)

    @classmethod
    def stacked(cls, repetitions: Iterable[Self]) -> Self:
        room, vacuous, wrong, refused = zip(*repetitions, strict=True)
        return cls(room, vacuous, None if wrong[0] is None else wrong, refused)


# From a generator and a number of repetitions, to the trials of each procedure by its name.
Run = Callable[[np.random.Generator, int], Mapping[str, Trials]]


def repeated(trial: Callable[[np.random.Generator], Mapping[str, Trials]]) -> Run:
    """A run from a function that draws one sample and certifies it."""

    def run(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
        found = defaultdict(list)
        for child in rng.spawn(repetitions):
            for procedure, outcome in trial(child).items():
                found[procedure].append(outcome)
        return {name: Trials.stacked(outcomes) for name, outcomes in found.items()}

    return run


@dataclasses.dataclass(frozen=True)
class Finding:
    """How one procedure fared in one case.

    Attributes:
        room: The median, of the repetitions that were not refused.
        mistakes: The violations under each of `MISTAKES` that moves the bound.
    """

    procedure: str
    case: "Case"
    repetitions: int
    violations: int
    vacuous: int
    refused: int
    room: float
    mistakes: Mapping[str, int]

    @property
    def interval(self) -> tuple[float, float]:
        """Clopper and Pearson's, for the probability of a violation."""
        return tuple(stats.binomtest(self.violations, self.repetitions).proportion_ci(CONFIDENCE))

    @property
    def is_caught(self) -> bool:
        """Whether violations are significantly commoner than δ."""
        return self.interval[0] > DELTA

    @property
    def verdict(self) -> str:
        """In capitals if the audit fails. A guard may misfire in one repetition of a hundred."""
        if self.case.planted:
            return CAUGHT if self.is_caught else MISSED.upper()
        if self.is_caught:
            return "VIOLATED"
        if self.refused > self.repetitions // 100 and not self.case.may_refuse:
            return "REFUSED"
        if self.refused == self.repetitions:
            return "refused"
        return "holds" if self.vacuous + self.refused < self.repetitions else "VACUOUS"

    @property
    def passes(self) -> bool:
        return self.verdict.islower()

    def under(self, mistake: str) -> str:
        """Whether this row would fail if the procedure made the mistake."""
        if mistake not in self.mistakes:
            return NO_CHANGE
        wrong = dataclasses.replace(self, violations=self.mistakes[mistake])
        return CAUGHT if wrong.is_caught else MISSED


@dataclasses.dataclass(frozen=True)
class Case:
    """A problem whose true risk is known, and the procedures that are run on it.

    Attributes:
        quick: The repetitions in the quick part, which leaves out a case with 0.
        planted: Whether the procedures hold a deliberate mistake.
        may_refuse: Whether a refusal is a right answer.
        warns: A pattern for the warnings that are expected. Any other is an error.
    """

    problem: str
    run: Run
    repetitions: int
    quick: int = 0
    planted: bool = False
    may_refuse: bool = False
    warns: str | None = None

    def findings(self, seed: int, repetitions: int) -> Iterator[Finding]:
        """The draws depend on the seed and the problem's name, and not on the other cases."""
        outcomes = self._outcomes(seed, repetitions)
        wrong = {name: trials.mistaken for name, trials in outcomes.items()}
        if not self.planted and any(rooms is None for rooms in wrong.values()):
            again = [self._with(mistake, seed, repetitions) for mistake in MISTAKES]
            wrong = {name: np.transpose([run[name].room for run in again]) for name in outcomes}
        for procedure, trials in outcomes.items():
            room = np.asarray(trials.room)
            refused = np.broadcast_to(trials.refused, room.shape)
            if room.shape != (repetitions,):
                raise AssertionError(f"{procedure} gave {room.shape} of {repetitions} trials")
            rooms = [] if self.planted else np.transpose(wrong[procedure])
            yield Finding(
                procedure,
                self,
                repetitions,
                violations=_violations(room),
                vacuous=int(np.sum(trials.vacuous)),
                refused=int(refused.sum()),
                room=np.nan if refused.all() else float(np.median(room[~refused])),
                mistakes={
                    mistake: _violations(moved)
                    for mistake, moved in zip(MISTAKES, rooms, strict=False)
                    if not np.allclose(moved, room, rtol=0, atol=_ROUNDING)
                },
            )

    def _outcomes(self, seed: int, repetitions: int) -> Mapping[str, Trials]:
        rng = np.random.default_rng([seed, zlib.crc32(self.problem.encode())])
        with warnings.catch_warnings():
            for category in (UserWarning, RuntimeWarning):
                warnings.simplefilter("error", category)
            if self.warns:
                warnings.filterwarnings("ignore", f"(?s).*({self.warns})")
            return self.run(rng, repetitions)

    def _with(self, mistake: str, seed: int, repetitions: int) -> Mapping[str, Trials]:
        with bounds.making(mistake):
            return self._outcomes(seed, repetitions)


def _violations(room: np.ndarray) -> int:
    return int(np.sum(~(room >= 0)))
