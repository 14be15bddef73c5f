"""Where the empirical Bernstein bound (PB-EB) beats the kl bound (PB-kl).

Draws their ratio over empirical risk and variance, and compares the two on three regression sets.
"""

import argparse
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import TwoSlopeNorm

import pbjax as pb
from benchmarks import datasets
from pbjax.estimators import PACBayesRegressor

DELTA, KL, SPLITS = 0.05, 18.0, 5
# The scales on which the targets are defined: a grade, the UPDRS, and MPa for ordinary concrete.
RANGES = {"winequality": (0, 10), "parkinsons": (0, 176), "concrete": (0, 100)}
BOUNDS = ("seeger", "empirical_bernstein", "kl_variance", "best")


def ratio(risk: jax.Array, variance: jax.Array, n: jax.Array, delta: jax.Array) -> jax.Array:
    bernstein = pb.bounds.empirical_bernstein(risk, variance, KL, n, delta)
    return bernstein / pb.bounds.seeger(risk, KL, n, delta)


def draw(path: Path) -> None:
    """A loss in [0, 1] with mean q has variance at most q(1 − q); above that the map is blank."""
    risks, variances = np.linspace(0.002, 0.5, 250), np.linspace(0, 0.25, 250)
    axes = {"n": [1000, 4000], "variance": variances, "risk": risks}
    with jax.enable_x64(True):
        grid = pb.sweep(ratio, over=axes, delta=DELTA)
    figure, panels = plt.subplots(1, 2, figsize=(10, 4), layout="constrained", sharey=True)
    for panel, n, values in zip(panels, axes["n"], grid.values, strict=True):
        values = np.where(variances[:, None] > risks * (1 - risks), np.nan, values)
        mesh = panel.pcolormesh(
            risks, variances, values, cmap="RdBu_r", norm=TwoSlopeNorm(1, 0.85, 1.5)
        )
        panel.contour(risks, variances, values, [1], colors="black", linewidths=1)
        panel.set(xlabel="empirical risk", title=f"n = {n:,}, KL = {KL:g}, δ = {DELTA}")
    panels[0].set(ylabel="sample variance")
    figure.colorbar(
        mesh, label="PB-EB / PB-kl", extend="both", ticks=[0.85, 0.9, 0.95, 1, 1.25, 1.5]
    )
    figure.savefig(path, dpi=120)
    print(f"Drew {path}.")


def compare(name: str, folder: Path | None, loss: str, by_group: bool) -> list[float]:
    """Means over 80/20 splits. Each bound has a posterior of its own, and the whole δ."""
    X, y = datasets.table(name, folder)
    subjects = X["subject#"].to_numpy() if by_group else np.arange(len(y))
    X, names = X.drop(columns=["subject#", "motor_UPDRS"], errors="ignore"), np.unique(subjects)
    power, rows = 1 + (loss == "squared"), []
    for seed in range(SPLITS):
        train = np.isin(subjects, names[datasets.split(len(names), seed)[0]])
        groups = subjects[train] if by_group else "independent"
        settings = {
            "target_range": RANGES[name],
            "loss": loss,
            "delta": DELTA,
            "random_state": seed,
        }
        models = [
            PACBayesRegressor(bound=bound, **settings).fit(X[train], y[train], groups=groups)
            for bound in BOUNDS
        ]
        kl, bernstein, *others = (model.certificate_.bound for model in models)
        errors = abs(models[-1].predict(X[~train]) - y[~train]) ** power
        tested = np.mean([errors[subjects[~train] == k].mean() for k in set(subjects[~train])])
        rows.append([models[0].certificate_.n, tested, kl, bernstein, bernstein / kl, *others])
    return list(np.mean(rows, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of the data sets; else only the map")
    parser.add_argument("--figure", type=Path, default=Path("empirical_bernstein.png"))
    arguments = parser.parse_args()
    draw(arguments.figure)
    if arguments.data is None:
        return
    heading = "n | Test error | PB-kl | PB-EB | PB-EB / PB-kl | `kl_variance` | Default"
    print(f"\n| Data | Loss | {heading} |\n{'|---' * 9}|")
    for label, name, by_group in [
        ("winequality", "winequality", False),
        ("concrete", "concrete", False),
        ("parkinsons by row: **no certificate**", "parkinsons", False),
        ("parkinsons by subject", "parkinsons", True),
    ]:
        for loss in ("absolute", "squared"):
            n, *figures = compare(name, arguments.data, loss, by_group)
            cells = " | ".join(f"{x:.3g}" if x < 1000 else f"{x:,.0f}" for x in figures)
            print(f"| {label} | {loss} | {n:,.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
