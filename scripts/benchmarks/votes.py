"""Majority votes: certificates of random forests, size, and the tutorial's learners."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from sklearn.ensemble import RandomForestClassifier

import pbjax as pb
from benchmarks import datasets
from benchmarks.measure import at_most, once, peak_gb
from pbjax.estimators import KLBoostClassifier, MinCqClassifier, SampleCompressionClassifier
from pbjax.models.vote import certify_ensemble

_TARGETS = {"spambase": 0.315, "optdigits": 0.395, "letter": 0.452}


def forests(folder: Path | None) -> None:
    """100 trees on a random 80% of the rows, δ = 0.05, as the mean of five splits."""
    for name, target in _TARGETS.items():
        X, y = datasets.table(name, folder)
        X, rows = X.to_numpy(), {}
        for seed in range(5):
            train, test = datasets.split(len(y), seed)
            forest = RandomForestClassifier(100, random_state=seed).fit(X[train], y[train])
            found = {"forest's test error": np.mean(forest.predict(X[test]) != y[test])}
            for bound in ("tandem", "chebyshev_cantelli", "first_order", "c_bound"):
                if bound != "c_bound" or len(forest.classes_) == 2:
                    vote = certify_ensemble(forest, X[train], y[train], bound=bound)
                    found[bound] = vote.certificate.bound
                    found[f"{bound}, equal weights"] = vote.untrained_bound
                    found[f"{bound}, test error"] = np.mean(vote.predict(X[test]) != y[test])
            found["forest's hold-out bound"] = pb.certify_holdout(forest, X[test], y[test]).bound
            for label, value in found.items():
                rows.setdefault(label, []).append(value)
        means = {label: np.mean(values) for label, values in rows.items()}
        print(f"\n{name}", *(f"{label}: {value:.4f}" for label, value in means.items()), sep="\n")
        at_most("certificate", means["tandem"], target)
        extra = means["tandem, test error"] - means["forest's test error"]
        at_most("test error beyond the forest's, in points", 100 * extra, 0.5)


def size(_: Path | None) -> None:
    """1,000 trees × 100,000 rows, in a process of its own for its peak memory."""
    subprocess.run([sys.executable, "-m", __name__], cwd=Path(__file__).parents[1], check=True)


def learners(folder: Path | None) -> None:
    """Default settings and δ = 0.05, on one 80/20 split: the certificate, and the test error."""
    for name in datasets.SOURCES:
        X, y = datasets.load(name, folder)
        train, test = datasets.split(len(y), seed=0)
        for model in (
            KLBoostClassifier(),
            KLBoostClassifier(loss="exponential"),
            MinCqClassifier(),
            SampleCompressionClassifier(),
        ):
            label = f"{name}, {model}"
            bound = model.set_params(random_state=0).fit(X[train], y[train]).certificate_.bound
            print(f"{label}: {bound:.3f}, {1 - model.score(X[test], y[test]):.3f}", flush=True)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100_000, 10))
    y = X[:, :3].sum(axis=1) + 0.3 * rng.normal(size=len(X)) > 0
    trees = RandomForestClassifier(1000, max_depth=3, max_features=1, n_jobs=-1, random_state=0)
    trees.fit(X, y)
    seconds, _ = once(lambda: certify_ensemble(trees, X, y).weights)
    print(f"certify_ensemble: {seconds:.3g} s, compiling included")
    at_most("peak memory in GB", peak_gb(), 4)
