"""Repeat each way to a certificate on problems whose true risk is known, and count violations.

The exit status is 1 if a procedure fails significantly more often than δ allows or is always
vacuous, if it refuses where a certificate is due, raises or warns, or if a planted mistake goes
unnoticed.
"""

import argparse
import csv
import importlib
import io
import pkgutil
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

import audits
from audits._mistakes import MISTAKES
from audits.case import CONFIDENCE, DELTA, Case, Finding
from pbjax.storage import replacing

COLUMNS = (
    "Procedure",
    "Problem",
    "Violated",
    f"{CONFIDENCE:.1%} interval",
    "Refused",
    "Vacuous",
    "Room",
    *MISTAKES,
    "Verdict",
)
RECORD = Path(__file__).parents[1] / "docs" / "audit.csv"


def parts() -> list[str]:
    """The modules of `audits` that hold cases."""
    names = (module.name for module in pkgutil.iter_modules(audits.__path__))
    return [name for name in names if name != "case" and not name.startswith("_")]


def cases(part: str) -> list[Case]:
    return importlib.import_module(f"audits.{part}").CASES


def cells(found: Finding) -> tuple[str, ...]:
    """The entries under `COLUMNS`."""
    is_silent = found.refused == found.repetitions
    return (
        found.procedure,
        found.case.problem,
        f"{found.violations:,} of {found.repetitions:,}",
        "{:.3f} to {:.3f}".format(*found.interval),
        f"{found.refused:,}",
        f"{found.vacuous / found.repetitions:.0%}",
        "" if is_silent else f"{found.room:.3f}",
        *("" if is_silent or found.case.planted else found.under(each) for each in MISTAKES),
        found.verdict,
    )


def row(entries: tuple[str, ...]) -> str:
    """A line of a Markdown table."""
    return f"| {' | '.join(entries)} |"


def record(part: str, found: list[tuple[str, ...]], problem: str = "") -> None:
    """Replace this part's rows whose problem holds this text. Parts may run side by side."""
    with FileLock(Path(tempfile.gettempdir(), "pbjax-audit.lock")):
        _, *rows = csv.reader(RECORD.read_text("utf-8").splitlines())
        rows = [old for old in rows if old[0] != part or problem not in old[2]]
        rows += [[part, *new] for new in found]
        rows.sort(key=lambda entries: entries[0])
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
            [("Part", *COLUMNS), *rows]
        )
        with replacing(RECORD) as file:
            file.write(text.getvalue().encode())


def table(part: str, a: argparse.Namespace) -> Iterator[tuple[str, ...]]:
    """The part's rows. A case that raises leaves one that fails, and the others go on."""
    for case in cases(part):
        repetitions = case.quick if a.quick else case.repetitions
        if repetitions and a.problem in case.problem:
            began = time.perf_counter()
            try:
                yield from map(cells, case.findings(a.seed, a.repetitions or repetitions))
            except Exception as error:
                traceback.print_exc()
                yield (type(error).__name__, case.problem, *[""] * (len(COLUMNS) - 3), "RAISED")
            print(f"{case.problem}: {time.perf_counter() - began:.1f} s", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts())}; by default all")
    parser.add_argument("--quick", action="store_true", help="only what the tests run")
    parser.add_argument("--problem", default="", help="only problems whose name holds this text")
    parser.add_argument("--repetitions", type=int, help="in place of each case's own number")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--record", action="store_true", help="put the rows in docs/audit.csv")
    a = parser.parse_args()
    if a.record and (a.quick or a.repetitions or a.seed):
        parser.error("--record is for each case's own repetitions, at seed 0")
    if unknown := set(a.parts) - set(parts()):
        parser.error(f"there is no part {min(unknown)!r}: choose from {', '.join(parts())}")
    if a.seed < 0 or (a.repetitions is not None and a.repetitions < 1):
        parser.error("--seed must be at least 0, and --repetitions at least 1")

    passed = []
    print(row(COLUMNS), "|---" * len(COLUMNS) + "|", sep="\n")
    for part in a.parts or parts():
        found = []
        for entries in table(part, a):
            print(row(entries), flush=True)
            found.append(entries)
        passed += [entries[-1].islower() for entries in found]
        if a.record:
            record(part, found, a.problem)
    if not passed:
        parser.error("no case matches")
    print(f"\n{sum(passed)} of {len(passed)} rows pass at δ = {DELTA}.")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
