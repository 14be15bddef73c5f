"""Sweeps at scale: 10⁸ cells, whole trainings, and the same answer on any devices."""

import functools
import itertools
import math
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import optimize, special
from threadpoolctl import threadpool_limits

import pbjax as pb
from benchmarks import datasets
from benchmarks.measure import at_least, at_most, peak_gb, warm
from benchmarks.networks import mnist
from benchmarks.workloads import Trainings, figures_sweep, learned_prior_bound


def _spambase(folder: Path | None, logs: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The bound's rows, and a direction for the priors that is learned from the other fifth."""
    X, y = datasets.load("spam", folder)
    bound, prior = datasets.split(len(y), seed=0)
    X = np.log1p(X) if logs else X
    X = np.c_[(X - X[prior].mean(axis=0)) / X[prior].std(axis=0), np.ones(len(y))]
    direction = np.linalg.solve(
        X[prior].T @ X[prior] + 10 * np.eye(X.shape[1]), y[prior] @ X[prior]
    )
    return X[bound], y[bound], direction / np.linalg.norm(direction)


def _scipy_training(signed: np.ndarray, prior: np.ndarray, delta: float) -> float:
    """The kl bound by L-BFGS-B, with the implicit gradient written by hand."""
    n = len(signed)
    cost = math.log((math.sqrt(math.pi * n / 2) * math.exp(1 / (12 * n)) + 2 / 3) / delta)

    def bound(w: np.ndarray) -> tuple[float, np.ndarray]:
        margins, shift = signed @ w, w - prior
        q, c = float(special.ndtr(-margins).mean()), float(shift @ shift / 2 + cost) / n
        p = optimize.brentq(
            lambda p: q * math.log(q / p) + (1 - q) * math.log((1 - q) / (1 - p)) - c, q, 1 - 1e-12
        )
        risk_slope = np.exp(-0.5 * margins**2) @ signed / (-n * math.sqrt(2 * math.pi))
        odds = math.log(p * (1 - q) / (q * (1 - p)))
        return p, p * (1 - p) / (p - q) * (odds * risk_slope + shift / n)

    return optimize.minimize(bound, prior, jac=True, method="L-BFGS-B").fun


def trainings(folder: Path | None) -> None:
    """32 priors × 8 δ on spambase. Both widths use about the default tolerance of float32."""
    for logs in (False, True):
        print(f"\nstandardised {'logarithms' if logs else 'columns'}")
        _trainings(*_spambase(folder, logs))


def _trainings(X: np.ndarray, y: np.ndarray, direction: np.ndarray) -> None:
    etas, deltas = Trainings.etas, Trainings.deltas
    signed = y[:, None] * X / np.linalg.norm(X, axis=1, keepdims=True)

    def loop() -> list[list[float]]:
        shares = deltas / len(etas)
        return [[_scipy_training(signed, eta * direction, d) for d in shares] for eta in etas]

    scipy, reference = warm("SciPy loop", loop, 5)
    with threadpool_limits(1):
        scipy = min(scipy, warm("SciPy loop, one BLAS thread", loop, 5)[0])
    for precision, warm_start in itertools.product(("float32", "float64"), (False, True)):
        swept = Trainings(X, y, direction, {"warm_start": warm_start}).sweep
        with jax.enable_x64(precision == "float64"):
            ours, grid = warm(f"sweep in {precision}, warm_start={warm_start}", swept, 11)
        at_most("largest difference between the bounds", np.max(abs(grid.values - reference)), 1e-4)
        at_least("times faster", scipy / ours, 8 if precision == "float32" else 6)


def chunks(folder: Path | None) -> None:
    """64 trainings on 20,000 rows of MNIST, odd against even: default chunks against set ones."""
    images, digits, *_ = mnist(folder and folder / "mnist.npz")
    X, y = images[:20_000].reshape(20_000, -1), 2 * (digits[:20_000].astype(int) % 2) - 1
    direction = y @ X / np.linalg.norm(y @ X)
    axes = {"priors": {"eta": np.linspace(1, 30, 64)}, "delta": 0.05}
    default, *given = (
        warm(
            f"batch_size={size}",
            functools.partial(Trainings(X, y, direction).sweep, **axes, batch_size=size),
            1,
        )[0]
        for size in (None, 16, 32)
    )
    at_most("the default's time over the best", default / min(given), 1.2)


def _learned_prior(mus: int, etas: int, **options: Any) -> pb.sweeps.Sweep:
    """The learned-prior bound on μ × priors × 10 δ, with n = 4000."""
    return figures_sweep(mus, etas, cell=learned_prior_bound, **options)


def _child(task: str, *arguments: object) -> subprocess.Popen[str]:
    """A fresh process that runs one of this module's `_task_` functions."""
    command = [sys.executable, "-m", __name__, task, *map(str, arguments)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[1], text=True)


def _wait(*children: subprocess.Popen[str]) -> None:
    if any([child.wait() for child in children]):  # noqa: C419 (wait for all)
        raise RuntimeError("a benchmark's process failed")


def reduced(_: Path | None) -> None:
    """10⁸ cells against 10⁶, in float64, in a process of their own for its peak memory."""
    _wait(_child("reduced"))


def _task_reduced() -> None:
    small, _ = warm("10⁶ cells (1000 × 100 × 10)", lambda: _learned_prior(1000, 100, keep=1), 51)
    large, _ = warm("10⁸ cells (10⁴ × 1000 × 10)", lambda: _learned_prior(10**4, 1000, keep=1), 3)
    long, _ = warm("10⁸ cells (10⁵ × 100 × 10)", lambda: _learned_prior(10**5, 100, keep=1), 3)
    at_most("time per cell, over that of 10⁶", large / small / 100, 1.3)
    at_most("the same with the examples' work in proportion", long / small / 100, 1.3)
    at_most("peak memory in GB", peak_gb(), 2)


def agreement(_: Path | None) -> None:
    """One grid of 2001 × 203 × 10 cells, on simulated CPU devices and after a kill."""
    with tempfile.TemporaryDirectory() as scratch, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        folder, port = Path(scratch), probe.getsockname()[1]
        probe.close()
        _wait(_child("grid", folder / "1 device", 1))
        _wait(_child("grid", folder / "4 devices", 4))
        _wait(*(_child("grid", folder / "2 × 2 devices", 2, "", port, rank) for rank in (0, 1)))
        chunks = folder / "chunks"
        killed = _child("grid", folder / "killed and resumed", 1, chunks)
        while len([*chunks.glob("chunk*.zip")]) < 8 and killed.poll() is None:
            time.sleep(0.005)
        killed.kill()
        killed.wait()
        saved = len([*chunks.glob("chunk*.zip")])
        _wait(_child("grid", folder / "killed and resumed", 1, chunks))
        print(f"killed after {saved} of {len([*chunks.glob('chunk*.zip')])} chunks")
        first = pb.sweeps.Sweep.load(folder / "1 device")
        for name in ("4 devices", "2 × 2 devices", "killed and resumed"):
            other = pb.sweeps.Sweep.load(folder / name)
            at_most(f"{name}: largest difference", np.max(abs(other.values - first.values)), 1e-12)
            moved = sum(np.sum(first.best().index[k] != x) for k, x in other.best().index.items())
            at_most(f"{name}: best cells that moved", moved, 0)


def _task_grid(path: str, devices: str, chunks: str = "", port: str = "", rank: str = "0") -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(devices))
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    grid = _learned_prior(2001, 203, checkpoint=chunks or None)
    if rank == "0":
        grid.save(path)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    globals()[f"_task_{sys.argv[1]}"](*sys.argv[2:])
