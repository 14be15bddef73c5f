"""How tight, how fast and how large `PACBayesClassifier` and `pbjax certify` are."""

import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.stats import gmean
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from benchmarks import baselines
from benchmarks.datasets import DELTA, SOURCES, load, split
from benchmarks.measure import at_least, at_most, once, peak_gb, warm
from pbjax.estimators import PACBayesClassifier


def _certificates(name: str, folder: Path | None, seed: int) -> dict[str, object]:
    X, y = load(name, folder)
    train, test = split(len(y), seed)
    model = PACBayesClassifier(delta=DELTA, random_state=seed).fit(
        X[train], y[train], groups="independent"
    )
    assert model.holdout_ is not None
    return {
        "set": name,
        "certificate": model.certificate_.bound,
        "prior's share": 1 - model.certificate_.n / len(train),
        "prior kept": model.certificate_.bound == model.untrained_bound_,
        "test error": 1 - model.score(X[test], y[test]),
        "prior's hold-out": model.holdout_.bound,
        "SVM's hold-out": baselines.holdout(X[train], y[train])[0],
    }


def tightness(folder: Path | None) -> None:
    """The default certificate on 80% of each set, as the mean of five splits."""
    jobs = (delayed(_certificates)(name, folder, seed) for name in SOURCES for seed in range(5))
    means = pd.DataFrame(Parallel(n_jobs=-1)(jobs)).groupby("set", sort=False).mean()
    print(means.round(4).to_string())
    ratios = means.rdiv(means["certificate"], axis=0).apply(gmean)
    at_most("geometric mean over the SVM's hold-out bound", ratios["SVM's hold-out"], 0.86)
    at_most("geometric mean over our own prior's hold-out bound", ratios["prior's hold-out"], 1.02)


def command(folder: Path | None) -> None:
    """`pbjax certify` on spambase, from the start of the process to its end."""
    with tempfile.TemporaryDirectory() as scratch:
        X, y = load("spam", folder)
        pd.DataFrame(X).add_prefix("x").assign(label=y).to_csv(
            path := Path(scratch, "spambase.csv.gz"), index=False
        )
        line = [sys.executable, "-m", "pbjax", "certify", str(path), "--target", "label"]
        runs = [once(lambda: subprocess.run(line, check=True, capture_output=True)) for _ in "123"]
    at_most("slowest of three runs, in seconds", max(seconds for seconds, _ in runs), 20)


def _large_fit(rows: int) -> tuple[float, float, float]:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 50))
    y = X[:, 0] + X[:, 1] * X[:, 2] + 0.3 * rng.normal(size=rows) > 0
    model = PACBayesClassifier(random_state=0)
    model.fit(X[:10_000], y[:10_000])  # compiles
    seconds, _ = once(lambda: model.fit(X, y))
    return seconds, peak_gb(), model.certificate_.bound


def scale(_: Path | None) -> None:
    """Fits to 10⁵ and 10⁶ rows of 50 features, each in a process of its own."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        small, large = pool.map(_large_fit, [10**5, 10**6], chunksize=1)
    for rows, (seconds, peak, bound) in (("10⁵", small), ("10⁶", large)):
        print(f"{rows} rows: {seconds:.1f} s, {peak:.2f} GB, bound {bound:.4f}")
    at_most("peak memory with the data, in GB", large[1], 4)
    at_most("ratio of times", large[0] / small[0], 12)


def grid_search(folder: Path | None) -> None:
    """A default fit against a 10-fold search over 7 C × 5 widths on all cores, on one split."""
    for name in ("digits", "waveform", "ringnorm", "spam"):
        _against_grid_search(name, *load(name, folder))


def _against_grid_search(name: str, X: np.ndarray, y: np.ndarray) -> None:
    train, test = split(len(y), 0)
    model = PACBayesClassifier(delta=DELTA, random_state=0)
    ours, _ = warm(f"{name}, pbjax", lambda: model.fit(X[train], y[train]), 3)
    scaled = StandardScaler().fit(X[train]).transform(X)
    grid = {"C": baselines.CS, "gamma": baselines.gammas(X.shape[1])}
    search = GridSearchCV(SVC(), grid, cv=10, n_jobs=-1)
    theirs, _ = once(lambda: search.fit(scaled[train], y[train]))
    errors = 1 - model.score(X[test], y[test]), 1 - search.score(scaled[test], y[test])
    print(f"{name}, GridSearchCV: {theirs:.4g} s; test errors {errors[0]:.4f} and {errors[1]:.4f}")
    at_least("  times faster", theirs / ours, 10)
    at_most("  extra test error, in points", 100 * (errors[0] - errors[1]), 1)
