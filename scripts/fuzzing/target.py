"""A reader under test, and the verdict on each damaged file that it is given."""

import collections
import contextlib
import dataclasses
import resource
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any

from fuzzing.damage import Damage

_MOST_SECONDS = 30
_MOST_BYTES = 2**29


class Hang(BaseException):
    """No reader's `except Exception` can take this for damage."""


@dataclasses.dataclass
class Outcome:
    """How many files were accepted, the count of each refusal, and each defect with its file."""

    accepted: int = 0
    refusals: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    defects: list[tuple[str, bytes]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Target:
    """A damaged file must be refused in one line, or else give something that passes `check`.

    Attributes:
        samples: Intact files.
        damages: What may happen to one.
        load: Reads a path. It may refuse with `ValueError`, and with nothing else.
        check: Given what a damaged file and its sample gave, raises unless that is sound.
        names_file: Whether a refusal must hold the path.
    """

    samples: Sequence[bytes]
    damages: Sequence[Damage]
    load: Callable[[Path], Any]
    check: Callable[[Any, Any], object]
    names_file: bool = True

    def fuzz(self, path: Path, rounds: int, seed: int) -> Outcome:
        """Try this many damaged files, each written to `path`."""
        outcome, rng, intact = Outcome(), Random(seed), {}
        for sample in self.samples:
            path.write_bytes(sample)
            intact[sample] = self.load(path)
            self.check(intact[sample], intact[sample])
        for _ in range(rounds):
            sample = rng.choice(self.samples)
            path.write_bytes(content := rng.choice(self.damages)(sample, rng))
            try:
                with _limited():
                    self._try(path, intact[sample], outcome)
            except (Exception, Hang) as error:
                outcome.defects.append((f"{type(error).__name__}: {error!s:.200}", content))
        return outcome

    def _try(self, path: Path, intact: Any, outcome: Outcome) -> None:
        try:
            found = self.load(path)
        except ValueError as error:
            if "\n" in str(error) or (self.names_file and str(path) not in str(error)):
                raise
            outcome.refusals[str(error).replace(str(path), "FILE")] += 1
        else:
            self.check(found, intact)
            outcome.accepted += 1


@contextlib.contextmanager
def _limited() -> Iterator[None]:
    """Raise if the block takes too long or too much memory. Warnings are no defect."""

    def interrupt(*_: Any) -> None:
        raise Hang(f"no end after {_MOST_SECONDS} s of CPU time")

    def peak() -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    before, handler = peak(), signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
    if peak() - before > _MOST_BYTES:
        raise MemoryError(f"the peak of memory rose by more than {_MOST_BYTES:,} bytes")
