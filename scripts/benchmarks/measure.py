"""Timing, and figures set beside their targets."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax


def once(work: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds that a call takes, and its result."""
    began = time.perf_counter()
    result = jax.block_until_ready(work())
    return time.perf_counter() - began, result


def warm(label: str, work: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    """The median of several calls after the first."""
    first, result = once(work)
    seconds = statistics.median(once(work)[0] for _ in range(repeats))
    print(f"{label}: {seconds:.4g} s (first call {max(0, first - seconds):.2g} s more)", flush=True)
    return seconds, result


def peak_gb() -> float:
    """This process's own peak memory. On Linux, `getrusage` would include its parent's."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9


def at_least(label: str, value: float, target: float) -> None:
    print(f"{label}: {value:.4g} (target ≥ {target:g}: {_verdict(value >= target)})", flush=True)


def at_most(label: str, value: float, target: float) -> None:
    print(f"{label}: {value:.4g} (target ≤ {target:g}: {_verdict(value <= target)})", flush=True)


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"
