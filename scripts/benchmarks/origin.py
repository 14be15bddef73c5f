"""`PACBayesClassifier(prior="origin")` on tables, on small tables, and as a head on features."""

import multiprocessing
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.preprocessing import StandardScaler

from benchmarks import baselines
from benchmarks.datasets import DELTA, SOURCES, load, split
from benchmarks.image_features import gradient_features
from benchmarks.measure import at_most, once, peak_gb
from benchmarks.networks import mnist
from pbjax.estimators import PACBayesClassifier

_TARGETS = {
    "gibbs": dict(zip(SOURCES, (0.060, 0.150, 0.375, 0.030, 0.125), strict=True)),
    "deterministic": dict(zip(SOURCES, (0.100, 0.215, 0.500, 0.042, 0.175), strict=True)),
}
# For each set of images, its number on OpenML and the targets of both predictors.
_IMAGES = {"mnist": (554, 0.050, 0.041), "fashion-mnist": (40996, 0.175, 0.162)}


def _one_split(X: np.ndarray, y: np.ndarray, seed: int) -> dict[str, float]:
    (train, test), figures = split(len(y), seed), {}
    for predictor in _TARGETS:
        model = PACBayesClassifier(prior="origin", predictor=predictor, delta=DELTA)
        certificate = (
            model.set_params(random_state=seed)
            .fit(X[train], y[train], groups="independent")
            .certificate_
        )
        figures |= {predictor: certificate.bound, f"{predictor} KL": certificate.kl}
    return figures | {"test error": 1 - model.score(X[test], y[test])}


def _svm_error(X: np.ndarray, y: np.ndarray, seed: int) -> dict[str, float]:
    train, test = split(len(y), seed)
    scaled = StandardScaler().fit(X[train]).transform(X)
    svm = baselines.tuned_svm(scaled[train], y[train], folds=10)
    return {"SVM's error": 1 - svm.score(scaled[test], y[test])}


def _means(X: np.ndarray, y: np.ndarray, figures: Callable[..., Any] = _one_split) -> pd.Series:
    return pd.DataFrame(figures(X, y, seed) for seed in range(5)).mean()


def _small_tables() -> dict[str, Any]:
    names = "iris", "wine", "breast_cancer"
    return {name: getattr(datasets, f"load_{name}")(return_X_y=True) for name in names}


def tables(folder: Path | None) -> None:
    """Both predictors on 80% of each set, over five splits."""
    found = {}
    for name in SOURCES:
        means = found[name] = _means(*load(name, folder))
        print(f"{name}: {means.round(4).to_dict()}")
        for predictor, targets in _TARGETS.items():
            at_most(f"  {predictor}", means[predictor], targets[name])
    table = pd.DataFrame(found).T
    at_most("Deterministic, geometric mean", np.exp(np.log(table["deterministic"]).mean()), 0.088)
    at_most("Its mean test error", table["test error"].mean(), 0.0898)


def small_tables(_: Path | None) -> None:
    """The same on the tables that come with scikit-learn."""
    for name, rows in _small_tables().items():
        print(f"{name}: {_means(*rows).round(4).to_dict()}", flush=True)


def rival(folder: Path | None) -> None:
    """The test error of an SVM from a 10-fold grid search, on the same splits of all tables."""
    for name, rows in ({name: load(name, folder) for name in SOURCES} | _small_tables()).items():
        print(f"{name}: {_means(*rows, _svm_error).round(4).to_dict()}", flush=True)


def _in_a_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(work, arguments)


def _first_and_second_fit(name: str, folder: Path | None) -> list[float]:
    X, y = load(name, folder)
    model, (train, _) = PACBayesClassifier(prior="origin", delta=DELTA), split(len(y), 0)
    return [once(lambda: model.fit(X[train], y[train]))[0] for _ in range(2)]


def fit_time(folder: Path | None) -> None:
    """The deterministic predictor, which takes longer. A first fit includes all compilation."""
    for name in SOURCES:
        first, second = _in_a_new_process(_first_and_second_fit, name, folder)
        at_most(f"{name}: {second:.1f} s when compiled; first fit", first, 30)


def _head(X: np.ndarray, y: np.ndarray, predictor: str) -> PACBayesClassifier:
    options = {"prior": "origin", "kernel": "linear", "predictor": predictor, "delta": 0.035}
    return PACBayesClassifier(**options).fit(X, y)


def heads(folder: Path | None) -> None:
    """Linear heads on image features that learn nothing, with all 60,000 training images."""
    for name, (number, *targets) in _IMAGES.items():
        images, labels, test_images, test_labels = mnist(folder and folder / f"{name}.npz", number)
        X, test = gradient_features(images), gradient_features(test_images)
        for predictor, target in zip(_TARGETS, targets, strict=True):
            model = _head(X, labels, predictor)
            found, error = model.certificate_, 1 - model.score(test, test_labels)
            label = f"{name}, {predictor}: KL {found.kl:.0f}, test error {error:.4f}, certificate"
            at_most(label, found.bound, target)


def _large_head(predictor: str) -> tuple[float, float]:
    """Ten overlapping classes, in columns whose variances fall off as an embedding's do."""
    rng = np.random.default_rng(0)
    y, X = rng.integers(10, size=60_000), rng.standard_normal((60_000, 1000), np.float32)
    X += (rng.normal(size=(10, 1000)) * 2 / np.sqrt(np.arange(1, 1001))).astype(np.float32)[y]
    X /= np.sqrt(np.arange(1, 1001, dtype=np.float32))
    return once(lambda: _head(X, y, predictor))[0], peak_gb()


def head_size(_: Path | None) -> None:
    """A first fit to 60,000 × 1,000 features in ten classes."""
    for predictor in _TARGETS:
        seconds, peak = _in_a_new_process(_large_head, predictor)
        at_most(f"{predictor}, seconds", seconds, 180)
        at_most(f"{predictor}, peak memory with the data, in GB", peak, 4)
