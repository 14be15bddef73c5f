"""Test and time pbjax on this machine's accelerator, beside its CPU, and write a table.

It runs from a checkout, offline, with JAX and pbjax's other dependencies and nothing else. With no
accelerator it sets the CPU beside itself. The exit status is 1 if a check fails.
"""

import argparse
import os
import platform
import sys
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if platforms := os.environ.get("JAX_PLATFORMS"):  # the comparison needs the CPU too
    os.environ["JAX_PLATFORMS"] = ",".join(dict.fromkeys([*platforms.split(","), "cpu"]))
sys.path.insert(0, str(Path(__file__).parents[1]))

import jax

from benchmarks import accelerator
from pbjax.storage import replacing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu_report.md"), metavar="FILE")
    parser.add_argument("--quick", action="store_true", help="small sizes, whose times mean little")
    arguments = parser.parse_args()
    device, lines = jax.devices()[0], []

    def write(*new: str) -> None:
        """The file is whole after every line, so that a run which is cut short leaves its part."""
        lines.extend(new)
        print(*new, sep="\n", flush=True)
        with replacing(arguments.output) as file:
            file.write("\n".join([*lines, ""]).encode())

    write(
        f"# pbjax on {device.device_kind}\n",
        f"JAX {jax.__version__}, Python {platform.python_version()}, {jax.device_count()} × "
        f"{device.device_kind} ({device.client.platform_version.splitlines()[-1]}), of which "
        f"one is used, and {os.cpu_count()} {platform.machine()} cores.\n",
        "| Arithmetic | Worst case | Verdict |\n|---|---|---|",
    )
    passed = []
    for name, worst, holds in accelerator.arithmetic(40 if arguments.quick else 400):
        write(f"| {name} | {worst:.2g} | {_verdict(holds)} |")
        passed.append(holds)
    write(
        "\n| Program | First call | Warm | CPU | Times faster | Remark | Difference | Verdict |",
        "|---|---|---|---|---|---|---|---|",
    )
    for found in accelerator.comparisons(is_quick=arguments.quick):
        times = " | ".join(f"{x:.3g} s" for x in (found.first, found.warm, found.cpu))
        write(
            f"| {found.name} | {times} | {found.cpu / found.warm:.3g} | {found.remark} | "
            f"{found.difference:.1e} | {_verdict(found.agrees)} |"
        )
        passed.append(found.agrees)
    sys.exit(0 if all(passed) else 1)


def _verdict(holds: bool) -> str:
    return "passes" if holds else "FAILS"


if __name__ == "__main__":
    main()
