"""Majority votes: random forests, Dirichlet votes, size, and the tutorial's learners."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from sklearn.ensemble import RandomForestClassifier

import pbjax as pb
from benchmarks import datasets
from benchmarks.measure import at_most, once, peak_gb
from pbjax.estimators import (
    DirichletStumpsClassifier,
    KLBoostClassifier,
    MinCqClassifier,
    SampleCompressionClassifier,
)
from pbjax.models.vote import certify_dirichlet, certify_ensemble

_TARGETS = {"spambase": 0.295, "optdigits": 0.285, "letter": 0.295}
_CHANCE = {"groups": "independent"}  # repeats count as draws, as in the published figures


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
                    vote = certify_ensemble(forest, X[train], y[train], bound=bound, **_CHANCE)
                    found[bound] = vote.certificate.bound
                    found[f"{bound}, equal weights"] = vote.untrained_bound
                    found[f"{bound}, test error"] = np.mean(vote.predict(X[test]) != y[test])
            holdout = pb.certify_holdout(forest, X[test], y[test], **_CHANCE)
            found["forest's hold-out bound"] = holdout.bound
            for label, value in found.items():
                rows.setdefault(label, []).append(value)
        means = {label: np.mean(values) for label, values in rows.items()}
        print(f"\n{name}", *(f"{label}: {value:.4f}" for label, value in means.items()), sep="\n")
        at_most("certificate", means["tandem"], target)
        extra = means["tandem, test error"] - means["forest's test error"]
        at_most("test error beyond the forest's, in points", 100 * extra, 0.5)


def mushroom(folder: Path | None) -> None:
    """A Dirichlet over stumps on a random 80% of the rows, δ = 0.05, as the mean of five splits."""
    X, y = datasets.table("mushroom", folder)
    for predictor, target in {"gibbs": 0.047, "deterministic": 0.066}.items():
        found = []
        for seed in range(5):
            train, test = datasets.split(len(y), seed)
            model = DirichletStumpsClassifier(predictor=predictor).fit(X.iloc[train], y[train])
            found.append((model.certificate_.bound, 1 - model.score(X.iloc[test], y[test])))
            print("{}, split {}: {:.4f}, test error {:.4f}".format(predictor, seed, *found[-1]))
        bound, error = np.mean(found, axis=0)
        at_most(f"{predictor} certificate, at a test error of {error:.4f}", bound, target)


def new_rows(folder: Path | None) -> None:
    """100 trees on 40% of spambase, certified on another 40%, δ = 0.05, over five splits."""
    X, y = datasets.table("spambase", folder)
    X, found = X.to_numpy(), {}
    for seed in range(5):
        train, test = datasets.split(len(y), seed)
        seen, new = np.array_split(train, 2)
        forest = RandomForestClassifier(100, random_state=seed).fit(X[seen], y[seen])
        given = forest, X[new], y[new]
        votes = {
            "Dirichlet, gibbs": certify_dirichlet(*given, predictor="gibbs", **_CHANCE),
            "Dirichlet, deterministic": certify_dirichlet(*given, **_CHANCE),
            "tandem": certify_ensemble(*given, held_out=True, **_CHANCE),
        }
        rows = {name: (vote.certificate, vote) for name, vote in votes.items()}
        rows["the forest's hold-out bound"] = pb.certify_holdout(*given, **_CHANCE), forest
        for name, (certificate, model) in rows.items():
            error = np.mean(model.predict(X[test]) != y[test])
            found.setdefault(name, []).append((certificate.bound, error))
    for name, pairs in found.items():
        print("{}: {:.4f}, test error {:.4f}".format(name, *np.mean(pairs, axis=0)))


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
            bound = model.fit(X[train], y[train], **_CHANCE).certificate_.bound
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
