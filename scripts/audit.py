"""Repeat each way to a certificate on problems whose true risk is known, and count violations.

The exit status is 1 if a procedure fails significantly more often than δ allows or is always
vacuous, or if a planted mistake goes unnoticed.
"""

import argparse
import importlib
import pkgutil
import sys
import time
from collections.abc import Iterator

import jax

import audits
from audits.case import CONFIDENCE, DELTA, Case, Finding

_HEADER = (
    f"| Procedure | Problem | Violated | {CONFIDENCE:.1%} interval | Vacuous | Room | Verdict |\n"
    "|---|---|---|---|---|---|---|"
)


def parts() -> list[str]:
    """The modules of `audits` that hold cases."""
    names = (module.name for module in pkgutil.iter_modules(audits.__path__))
    return [name for name in names if name != "case" and not name.startswith("_")]


def cases(part: str) -> list[Case]:
    return importlib.import_module(f"audits.{part}").CASES


def row(found: Finding) -> str:
    """A line of a Markdown table."""
    verdict = "caught" if found.planted else "holds"
    if not found.passes:
        verdict = "MISSED" if found.planted else "VIOLATED" if found.is_caught else "VACUOUS"
    cells = (
        found.procedure,
        found.problem,
        f"{found.violations:,} of {found.repetitions:,}",
        "{:.3f} to {:.3f}".format(*found.interval),
        f"{found.vacuous / found.repetitions:.0%}",
        f"{found.room:.3f}",
        verdict,
    )
    return f"| {' | '.join(cells)} |"


def findings(part: str, a: argparse.Namespace) -> Iterator[Finding]:
    for case in cases(part):
        repetitions = case.quick if a.quick else case.repetitions
        if repetitions and a.problem in case.problem:
            began = time.perf_counter()
            yield from case.findings(a.seed, a.repetitions or repetitions)
            print(f"{case.problem}: {time.perf_counter() - began:.1f} s", file=sys.stderr)
    jax.clear_caches()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts())}; by default all")
    parser.add_argument("--quick", action="store_true", help="only what the tests run")
    parser.add_argument("--problem", default="", help="only problems whose name holds this text")
    parser.add_argument("--repetitions", type=int, help="in place of each case's own number")
    parser.add_argument("--seed", type=int, default=0)
    a = parser.parse_args()
    if unknown := set(a.parts) - set(parts()):
        parser.error(f"there is no part {min(unknown)!r}: choose from {', '.join(parts())}")
    if a.seed < 0 or (a.repetitions is not None and a.repetitions < 1):
        parser.error("--seed must be at least 0, and --repetitions at least 1")

    passed = []
    print(_HEADER)
    for part in a.parts or parts():
        for found in findings(part, a):
            print(row(found), flush=True)
            passed.append(found.passes)
    if not passed:
        parser.error("no case matches")
    print(f"\n{sum(passed)} of {len(passed)} rows pass at δ = {DELTA}.")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
