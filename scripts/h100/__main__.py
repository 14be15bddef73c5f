"""Compile the main programs for an H100, and fail on what would be wrong or slow there."""

import re
import sys
from collections.abc import Callable
from typing import NamedTuple

from jax.stages import Lowered

from h100 import programs
from h100.pretending import traced_for

_GROWTH = 1.3  # of a count of kernels that passes


class Expected(NamedTuple):
    """The kernels of some programs as last recorded, and whether a certificate rests on them."""

    lower: Callable[[], list[Lowered]]
    kernels: int
    is_certified: bool = True


EXPECTED = {
    "kl-inverse": Expected(programs.inverse, 1),
    "reduced sweep on four GPUs": Expected(programs.reduced_sweep, 28),
    "batched trainings": Expected(programs.trainings, 61),
    "a problem's steps": Expected(programs.problem_steps, 56, is_certified=False),
    "a problem's draws": Expected(programs.problem_draws, 26),
    "annealing": Expected(programs.annealing, 32, is_certified=False),
    "the classifier": Expected(programs.classifier, 43),
}


def main() -> None:
    faults = []
    print("| Program | Kernels | Loops that wait for the host |\n|---|---|---|")
    for name, expected in EXPECTED.items():
        with traced_for("gpu"):
            lowered = expected.lower()
        source = "\n".join(program.as_text() for program in lowered)
        if own := source_faults(source, is_certified=expected.is_certified):
            faults += [f"{name}: {fault}" for fault in own]
            continue
        compiled = "\n".join(program.compile().as_text() for program in lowered)
        kernels = len(re.findall(r" (?:fusion|custom-call|sort)\(", compiled))
        waits = len(re.findall(r" while\((?!.*known_trip_count)", compiled))
        print(f"| {name} | {kernels} | {waits} |", flush=True)
        if kernels > _GROWTH * expected.kernels + 1:
            faults.append(f"{name}: {kernels} kernels, where {expected.kernels} are recorded")
    sys.exit("\n".join(faults) or 0)


def source_faults(source: str, *, is_certified: bool) -> list[str]:
    """What is wrong with a program in StableHLO."""
    products = re.findall(r"stablehlo\.(?:dot_general|convolution)\b.*xf32>.*", source)
    in_tf32 = [line for line in products if "HIGHEST" not in line] if is_certified else []
    faults = [f"this product would run in TF32: {line}" for line in in_tf32[:1]]
    return faults + ["it calls back to the host"] * bool(
        re.search(r"custom_call @\w*callback", source)
    )


if __name__ == "__main__":
    main()
