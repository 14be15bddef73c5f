"""How a user opens each file in `tests/frozen`, and the numbers that come out.

These calls use the public interface alone, so that any release can run them. To record a new file,
run `python tests/released.py NAME…` under the release that wrote it.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin

import pbjax as pb
from pbjax.estimators import CoClustering, PACBayesClassifier, PACBayesRegressor
from pbjax.models import bandits, neural
from pbjax.sweeps import Sweep

FROZEN = Path(__file__).with_name("frozen")
RESULTS = FROZEN / "results.json"
KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(120, 2)).astype(np.float32)
Y = 1 * (X[:, 0] > X[:, 1])


def figures(*certificates):
    assert all(c.verify() for c in certificates if c)
    return [[c.bound, c.delta, c.n, c.empirical_risk, c.kl] for c in certificates if c]


def certificate(path):
    return {"certificates": figures(pb.Certificate.from_json(path.read_bytes()))}


def classes(path):
    found = pb.load(path)
    return {"certificates": figures(*found.error, *found.recall, *found.precision, *found.f1)}


def classifier(path):
    model = PACBayesClassifier.load(path)
    rows = pd.read_csv(FROZEN / "model-v1.csv")[["x", "kind"]]
    with mock.patch.object(np.random, "default_rng", return_value=np.random.default_rng(0)):
        found = {"labels": model.predict(rows)}
    if hasattr(model, "decision_function"):
        found["scores"] = model.decision_function(rows)
    return found | {"certificates": figures(model.certificate_, model.holdout_)}


def regressor(path):
    model = PACBayesRegressor.load(path)
    predictions = model.predict(pd.read_csv(FROZEN / "regressor-v1.csv").iloc[:, :-1])
    return {"predictions": predictions, "certificates": figures(model.certificate_, model.holdout_)}


def clustering(path):
    model = CoClustering.load(path)
    chances = model.predict_proba([(f"u{row}", f"f{col}") for row in range(3) for col in range(2)])
    return {"chances": chances, "certificates": figures(model.certificate_, model.holdout_)}


def laplacian(A, B):
    return np.exp(-abs(A[:, None] - B).sum(axis=2) / 2)


VOTERS = [lambda x: x[:, 0] > 0, lambda x: x[:, 1] < 0, lambda x: x[:, 0] > 0.9 * x[:, 1]]
NAMED = pd.DataFrame(X, columns=["x", "z"])
TABLE = pd.DataFrame({"x": np.where(X[:, 1] > 1, np.nan, X[:, 0]), "kind": np.where(Y, "a", "b")})


def predictor(path, rows=X, **given):
    """A vote, a vote estimator or a kernel machine."""
    model = pb.load(path, **given)
    found = {"predictions": model.predict(rows[:12])}
    if hasattr(model, "decision_function"):
        found["scores"] = model.decision_function(rows[:12])
    own = model.certificate_ if hasattr(model, "fit") else model.certificate
    return found | {"certificates": figures(own)}


def uncertified(path):
    """A regressor that had no range, and left out its column "id"."""
    model = pb.load(path)
    assert model.certificate_ is None
    return {"predictions": model.predict(NAMED.assign(id=-1)[:12])}


def process(path, rows=X):
    deviations = pb.load(path).predict(rows[:12], return_std=True)[1]
    return predictor(path, rows) | {"deviations": deviations}


class Halves(ClassifierMixin, BaseEstimator):
    """An estimator that no release of scikit-learn can change."""

    def fit(self, X, y):
        return self

    def predict(self, X):
        return 1 * (X[:, 0] > X[:, 1])


def compressed(path, **given):
    return predictor(path, **given) | {"picked": pb.load(path, **given).picked}


def certified(path):
    found = pb.load(path, predict=lambda w, x: x @ w)
    return {
        "predictions": found.predict(NAMED[["z", "x"]][:12]),
        "posterior": [found.posterior.mean, found.posterior.log_scale],
        "scale": found.settings["scale"],
        "certificates": figures(found.certificate),
    }


def selection(path):
    found = pb.load(path)
    both = figures(found.certificate, found.best_certificate)
    return {"weights": found.weights, "best": found.best, "certificates": both}


def density(path):
    found = pb.load(path)
    return {
        "log_prob": found.log_prob([*np.ndindex(4, 3)]),
        "certificates": figures(found.certificate),
    }


def policy(path):
    found = pb.load(path)
    if isinstance(chances := found.policy, bandits.SoftmaxPolicy):
        chances = found.policy.probabilities(KEY, X[:5], draws=10)
    return {"chances": chances, "certificates": figures(found.certificate, found.gain)}


def bandit(path):
    learner = bandits.Bandit.load(path)
    return {"rounds": learner.rounds, "policy": learner.policy}


def saved_sweep(path):
    grid = Sweep.load(path)
    best = grid.best()
    return {"values": grid.values, "at": best.at["eta"], "certificates": figures(*best.certificate)}


def static_sweep(path):
    grid = Sweep.load(path)
    best = grid.best()
    found = {"side": grid.side, "values": grid.values, "certificates": figures(*best.certificate)}
    at = {name: best.at[name].tolist() for name in ("width", "squash")}
    return found | at | {"params": np.concatenate(best.params), "n": grid.axes["n"]}


def sweep_checkpoint(path):
    def fn(mu, delta):
        return jnp.multiply(mu, np.array([1, 2], np.float32)).sum()

    path.rename(path.with_name("chunk-0.zip"))
    axes = {"posteriors": {"mu": np.arange(12.0)}, "delta": 0.05}
    return {"values": pb.sweep(fn, **axes, checkpoint=path.parent).values}


def steps_in(path):
    """How far a checkpoint had got. Only those steps are promised, and not how a run goes on."""
    with np.load(path) as arrays:
        return int(arrays["0"])


def minibatch_training(path):
    def objective(x, batch):
        return jnp.mean((x - batch) ** 2)

    options = {"steps": 60, "data": np.linspace(0, 4, 40, dtype=np.float32), "batch_size": 8}
    done = steps_in(path)
    fit = pb.minimize(objective, 0.0, optax.adam(0.1), checkpoint=path, **options)
    assert fit.steps == steps_in(path) == 60 and fit.params == pytest.approx(2, abs=0.2)
    return {"trace": fit.trace[:done]}


def training_with_a_state(path):
    """The file was written after 21 of the 60 steps."""

    def objective(x, mean, batch):
        aux = {"spread": jnp.var(batch), "gap": x - mean}
        return jnp.mean((x - batch) ** 2), (0.9 * mean + 0.1 * batch.mean(), aux)

    options = {"steps": 60, "data": np.linspace(0, 4, 40, dtype=np.float32), "batch_size": 8}
    options |= {"state": 0.0, "has_aux": True, "checkpoint": path}
    done = steps_in(path)
    fit = pb.minimize(objective, 0.0, optax.adam(0.1), **options)
    assert fit.steps == 60 and [fit.params, fit.state] == pytest.approx([2, 2], abs=0.2)
    return {name: trace[:done] for name, trace in fit.traces.items()}


def problem_training(path):
    """Its 120 rows were repeated in each batch. The file was written after 21 of the 60 steps."""
    prior = pb.posteriors.Gaussian.diagonal(np.zeros(2))
    problem = pb.Problem(
        lambda w, row: jax.nn.sigmoid(row[0] @ w * (1 - 2 * row[1])), (X, Y), prior
    )
    start, done = pb.posteriors.FullGaussian.from_gaussian(prior), steps_in(path)
    fit = problem.train(start, key=KEY, steps=60, checkpoint=path)
    assert fit.steps == 60 and fit.value < fit.trace[0]
    return {"kl": fit.traces["kl"][:done]}


def annealing(path):
    """The file was written after 12 of the 30 stages."""
    problem = pb.Problem(lambda h, x: jnp.tanh(h - x) ** 2, X[:, 0], pb.posteriors.Gaussian(0.0))
    start, options = pb.posteriors.Gaussian(0.1, -1.0), {"stages": 30, "particles": 3}
    with np.load(path) as arrays:
        steps = arrays["0"]
    assert problem.anneal(start, key=KEY, checkpoint=path, **options).certificate.bound < 0.6
    with np.load(path) as arrays:
        np.testing.assert_array_equal(arrays["0"], steps)
    return {"steps": steps}


def ensemble(path):
    found = pb.load(path)
    return {**vars(found.posterior), "certificates": figures(found.certificate)}


def valley(params):
    return 1 + jnp.sum((params["a"] - 3) ** 2) + jnp.cosh(params["b"] - params["a"]).sum()


def exact_training(path, optimizer=None):
    start = {"a": jnp.zeros(2), "b": jnp.array([1.0, -2.0]), "count": 3}
    done = steps_in(path)
    fit = pb.minimize(valley, start, optimizer, steps=40, checkpoint=path)
    assert fit.value < 4  # the least is 3
    return {"start": fit.trace[: min(5, done)]}


class Layers(NamedTuple):
    """Its leaves are not in the order of their names, and two have one shape."""

    lower: np.ndarray
    head: np.ndarray


def layered(params, x):
    return jnp.tanh(x @ params.lower) @ params.head


def network_training(path, prior_scale="grid"):
    start = Layers(*np.float32(np.random.default_rng(1).normal(0, 0.3, (2, 2, 2))))
    options = {"steps": 40, "prior_steps": 40, "batch_size": 20, "draws": 2000, "checkpoint": path}
    options |= {"prior_optimizer": optax.adam(0.05), "optimizer": optax.adam(0.02)}
    options |= {"prior_scale": prior_scale, "predictor": "deterministic"}
    # The checkpoint holds the trained posterior, so that must not lose to its prior.
    with mock.patch.object(pb.Certified, "unless", lambda trained, untrained: trained):
        network = neural.train_and_certify(layered, start, X, Y, key=KEY, **options)
    posterior = network.posterior
    return {"mean": posterior.mean, "log_scale": posterior.log_scale, "rows": network.bound_rows}


def network(path, apply_fn=lambda params, x: x @ params["w"], params=None):
    params = {"w": np.zeros(2, np.float32)} if params is None else params
    loaded = neural.CertifiedNetwork.load(path, apply_fn, params)
    return {
        "posterior": np.concatenate([*map(np.ravel, jax.tree.leaves(loaded.posterior))]),
        "classes": np.unique(loaded.predict(X, key=KEY)),  # which draws a key gives may change
        "scores": apply_fn(loaded.params, X[:5]),
        "certificates": figures(loaded.certificate, loaded.holdout),
    }


def one_layer_twice():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    return nnx.Sequential(layer, layer)


OPENERS = {
    "annealing-v1.zip": annealing,
    "bandit-v1.zip": bandit,
    "bandit-v2.zip": lambda path: (
        bandit(path) | {"regret": bandits.certify_regret(pb.load(path)).bound}
    ),
    "boosted-vote-v1.pbjax": lambda path: predictor(path, TABLE),
    "certificate-v1.json": certificate,
    "certificate-v2.json": certificate,
    "certificate-v3.json": certificate,
    "certificate-v4.json": certificate,
    "certificate-v4-unbounded.json": certificate,
    "certified-v1.pbjax": certified,
    "certified-v1-ensemble.pbjax": ensemble,
    "checkpoint-v1.zip": sweep_checkpoint,
    "checkpoint-v2.zip": sweep_checkpoint,
    "classes-v1.json": classes,
    "clustering-v1.pbjax": clustering,
    "clustering-v2.pbjax": clustering,
    "clustering-v3.pbjax": clustering,
    "compressed-v1-constant.pbjax": compressed,
    "compressed-v1-fingerprint.pbjax": lambda path: compressed(path, model=Halves(), X=X),
    "compressed-v1-kernel.pbjax": compressed,
    "compressed-v1-network.pbjax": lambda path: compressed(
        path, apply_fn=lambda params, x: x @ params["w"], params={"w": np.zeros(2, np.float32)}
    ),
    "compression-vote-v1.pbjax": lambda path: predictor(path, TABLE),
    "density-v1.pbjax": density,
    "dirichlet-stumps-v1.pbjax": lambda path: predictor(path, TABLE),
    "dirichlet-vote-v1-columns.pbjax": lambda path: predictor(path, 1 * (X * [1, -1] > 0)),
    "dirichlet-vote-v1.pbjax": predictor,
    "kernel-classifier-v1.pbjax": predictor,
    "kernel-classifier-v1-names.pbjax": lambda path: predictor(path, NAMED[["z", "x"]]),
    "kernel-classifier-v2.pbjax": predictor,
    "kernel-ranker-v1.pbjax": lambda path: predictor(path, laplacian(X, X)),
    "kernel-ranker-v2.pbjax": lambda path: predictor(path, laplacian(X, X)),
    "kernel-regressor-v1.pbjax": lambda path: predictor(path, kernel=laplacian),
    "kernel-regressor-v2.pbjax": lambda path: predictor(path, kernel=laplacian),
    "mincq-vote-v1.pbjax": lambda path: predictor(path, np.tanh(X)),
    "model-v1-checksum.pbjax": classifier,
    "model-v1-stages.pbjax": classifier,
    "model-v1.pbjax": classifier,
    "model-v2.pbjax": classifier,
    "model-v3-spectral.pbjax": classifier,
    "model-v3.pbjax": classifier,
    # Its posterior is unfinished, so only the rows that its prior never saw are promised.
    "network-training-v1": lambda path: {"rows": network_training(path)["rows"]},
    "network-training-v1-notes": lambda path: network_training(path, prior_scale=None),
    "network-v1-untied.pbjax": lambda path: network(path, lambda m, x: m(x), one_layer_twice()),
    "network-v1.pbjax": network,
    "network-v2-layers.pbjax": network,
    "network-v2.pbjax": network,
    "policy-v1-softmax.pbjax": policy,
    "policy-v1.pbjax": policy,
    "process-classifier-v1.pbjax": predictor,
    "process-regressor-v1.pbjax": process,
    "regressor-v1.pbjax": regressor,
    "regressor-v2.pbjax": lambda path: process(path, TABLE),
    "regressor-v3.pbjax": uncertified,
    "regressor-v4-origin.pbjax": lambda path: process(path, TABLE),
    "regressor-v4.pbjax": regressor,
    "selection-v1.pbjax": selection,
    "sweep-v1.zip": saved_sweep,
    "sweep-v2.zip": static_sweep,
    "sweep-v3.zip": static_sweep,
    "training-v1-adam.zip": lambda path: exact_training(path, optax.adam(0.1)),
    "training-v1-lbfgs.zip": exact_training,
    "training-v1-state.zip": training_with_a_state,
    "training-v1.zip": minibatch_training,
    "training-v2-lbfgs.zip": exact_training,
    "training-v2.zip": minibatch_training,
    "training-v1-problem.zip": problem_training,
    "vote-v1-fingerprints.pbjax": lambda path: predictor(path, model=VOTERS, X=X),
    "vote-v1.pbjax": lambda path: predictor(path, NAMED),
}


def opened(name, folder):
    """The results of a copy of the file, since a checkpoint is written to when it resumes."""
    source, copy = FROZEN / name, Path(folder, name)
    (shutil.copytree if source.is_dir() else shutil.copy)(source, copy)
    return {part: np.asarray(found).tolist() for part, found in OPENERS[name](copy).items()}


if __name__ == "__main__":
    results = json.loads(RESULTS.read_bytes())
    for name in sys.argv[1:]:
        assert name not in results, "a recorded result is never replaced"
        with tempfile.TemporaryDirectory() as folder:
            results[name] = opened(name, folder)
    lines = (f"{json.dumps(name)}: {json.dumps(results[name])}" for name in sorted(results))
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
