"""What `gpu_report.py` checks and times, on the default device and on the CPU."""

import decimal
import time
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

import pbjax as pb
from benchmarks import workloads
from benchmarks.measure import once
from pbjax.certificates._theorems import THEOREMS
from pbjax.models.linear import _ridge, gibbs_risk

Check = tuple[str, float, bool]  # what is checked, its worst figure, and whether that passes
_ACCURACY = {("upper", 32): 1e-5, ("upper", 64): 1e-12, ("lower", 32): 1e-3, ("lower", 64): 1e-10}


def arithmetic(cases: int) -> Iterator[Check]:
    """The device's rounding, against 60-digit decimals, SciPy and NumPy."""
    for (side, bits), accuracy in _ACCURACY.items():
        yield _inverse(side, bits, accuracy, cases)
    yield _second_routes(cases // 20)
    X, y = workloads.two_classes(512, 512)
    with jax.default_matmul_precision("tensorfloat32"):
        narrow = float(jax.jit(gibbs_risk)(np.ones(512), X, y))
    with jax.enable_x64(True):
        error = abs(narrow / float(gibbs_risk(np.ones(512), X, y)) - 1)
    yield "A float32 risk under TF32: relative error", error, error < 3e-6


def _inverse(side: str, bits: int, accuracy: float, cases: int) -> Check:
    q, c = workloads.inverse_arguments(cases)
    # The last lower roots are subnormal in float32 and in float64.
    q, c = (
        np.asarray(x, f"float{bits}") for x in (np.r_[q, 0.1, 0.012356], np.r_[c, 9.2, 8.85674])
    )
    with jax.enable_x64(bits == 64):
        roots = np.asarray((pb.kl_inverse if side == "upper" else pb.kl_inverse_lower)(q, c))
    inward = roots.astype(float) * (1 - accuracy if side == "upper" else 1 + accuracy)
    faults = 0
    for risk, budget, root, nearer in zip(
        *(x.tolist() for x in (q, c, roots, inward)), strict=True
    ):
        faults += _kl(risk, root) < budget or (root > 0 and _kl(risk, nearer) > budget)
    return (
        f"The {side} kl-inverse in float{bits}: roots unsafe, or off by {accuracy:g}",
        faults,
        not faults,
    )


def _kl(q: float, p: float) -> Decimal:
    if not 0 < p < 1:
        return Decimal("inf")
    with decimal.localcontext(prec=60):
        a, b = Decimal(q), Decimal(p)
        return a * (a / b).ln() + (1 - a) * ((1 - a) / (1 - b)).ln()


def _second_routes(cases: int) -> Check:
    names = [k for k, t in THEOREMS.items() if t.general and not t.statistics and not t.fixed]
    rng, faults = np.random.default_rng(0), 0
    for name in [*names, "occam", "test_set"]:
        for n in rng.integers(10, 10**6, cases).tolist():
            errors, kl = int(n * rng.random() ** 4), 100 * rng.random() ** 4
            faults += not pb.certify(errors / n, kl, n, 0.01, bound=name).verify()
    return f"{len(names) + 2} bounds against SciPy: certificates that differ", faults, not faults


class Comparison(NamedTuple):
    """Seconds of one program, and how far its bounds on the two devices are apart, relatively."""

    name: str
    first: float
    warm: float
    cpu: float
    difference: float
    agrees: bool
    remark: str = ""


def comparisons(*, is_quick: bool) -> Iterator[Comparison]:
    """Each main program. Trainings and draws may differ more between devices than arithmetic."""
    values, mus, rows, steps = (10**4, 10, 300, 20) if is_quick else (10**7, 10**4, 8000, 2000)
    cells = mus * 1000 * 10
    with jax.enable_x64(True):
        arguments, placed = workloads.inverse_arguments(values), {}

        def inverse() -> Any:
            if (device := jax.default_device.value) not in placed:
                placed[device] = jax.device_put(arguments)
            return jax.jit(pb.kl_inverse)(*placed[device])

        yield _compare(f"kl-inverse of {values:,} values, float64", inverse, 1e-12)
        for how, cell in (
            ("all evaluated", workloads.learned_prior_bound),
            ("screened", workloads.figures),
        ):
            found = _compare(
                f"The best of {cells:,} cells, {how}, float64",
                lambda cell=cell: workloads.figures_sweep(mus, 1000, cell=cell, keep=1).values,
                1e-12,
            )
            yield found._replace(remark=f"{cells / found.warm:.2g} cells a second")

    trainings = workloads.Trainings.simulated()
    yield _compare(
        "256 trainings", lambda: [c.bound for c in trainings.sweep().best().certificate], 1e-3
    )

    def train_and_certify() -> float:
        problem, key = workloads.network_problem(), jax.random.key(0)
        fit = problem.train(problem.prior, steps=steps, batch_size=128, key=key, progress=False)
        return problem.certify(fit.params, key=key).bound

    yield _compare(f"A problem's {steps:,} steps, and its draws", train_and_certify, 0.1)
    found = _compare(
        f"The classifier on {rows:,} rows", lambda: workloads.classify(rows).bound, 0.02
    )
    share = _share_on_device(lambda: workloads.classify(rows))
    yield found._replace(remark=f"{share:.0%} on the device, with its copies")


def _compare(name: str, work: Callable[[], Any], tolerance: float) -> Comparison:
    def times(device: Any) -> tuple[float, float, np.ndarray]:
        with jax.default_device(device):
            (first, _), (warm, bounds) = once(work), once(work)
        return first, warm, np.asarray(bounds)

    first, warm, bounds = times(jax.devices()[0])
    _, cpu, reference = times(jax.devices("cpu")[0])
    difference = float(np.max(abs(bounds / reference - 1)))
    return Comparison(name, first, warm, cpu, difference, difference <= tolerance)


def _share_on_device(fit: Callable[[], Any]) -> float:
    """How much of a warm fit goes to the calls that leave NumPy."""
    spent = []

    def timed(fn: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            seconds, result = once(lambda: fn(*arguments, **options))
            spent.append(seconds)
            return result

        return call

    with mock.patch.object(_ridge, "_trained", timed(_ridge._trained)):
        began = time.perf_counter()
        fit()
        return sum(spent) / (time.perf_counter() - began)
