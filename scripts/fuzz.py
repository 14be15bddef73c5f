"""Give damaged files to every reader, loader and command, and report what goes wrong.

The exit status is 1 if a file causes a traceback, a hang, a huge allocation or a wrong result.
"""

import argparse
import collections
import sys
import tempfile
import time
from pathlib import Path

from fuzzing import archives, certificates, commands, tables
from fuzzing.target import Outcome

TARGETS = certificates.TARGETS | archives.TARGETS | tables.TARGETS | commands.TARGETS


def fuzz(name: str, rounds: int, seed: int) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "chunk-0.zip"  # only a sweep's checkpoint cares about the name
        return TARGETS[name](path).fuzz(path, rounds, seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="only those whose name holds one of these texts")
    parser.add_argument("--rounds", type=int, default=200, help="files for each target (200)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--refusals", action="store_true", help="print their messages too")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the files with a defect")
    a = parser.parse_args()
    if not (names := [k for k in TARGETS if any(text in k for text in a.targets or [""])]):
        parser.error(f"no target matches: they are {'; '.join(TARGETS)}")

    defects = 0
    for name in names:
        began, found = time.process_time(), fuzz(name, a.rounds, a.seed)
        print(
            f"{name}: {found.refusals.total():,} refused, {found.accepted:,} accepted, "
            f"{len(found.defects):,} defects, in {time.process_time() - began:.0f} s of CPU time",
            flush=True,
        )
        messages = collections.Counter(message for message, _ in found.defects)
        for message, times in [*messages.items(), *(found.refusals.items() if a.refusals else ())]:
            print(f"  {times} × {'defect ' * (message in messages)}{message!r}", flush=True)
        for number, (_, content) in enumerate(found.defects if a.keep else ()):
            a.keep.mkdir(parents=True, exist_ok=True)
            (a.keep / f"{name} {number}").write_bytes(content)
        defects += len(found.defects)
    sys.exit(1 if defects else 0)


if __name__ == "__main__":
    main()
