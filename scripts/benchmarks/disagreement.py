"""A CNN that was trained on all labelled images of MNIST, certified by the unlabelled fifth."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

import pbjax as pb
from benchmarks.image_features import gradient_features
from benchmarks.measure import at_most, once
from benchmarks.networks import MODELS, Layers, cnn, distorted, layers, mnist
from mnist import SPLIT_SEED
from pbjax.models.compression import KernelLearner, pick_to_learn

DELTA = 0.01  # half for the reference, and half for the disagreement
_STEPS, _BATCH, _RATE = 5000, 128, 3e-3
_SCHEDULE = optax.warmup_cosine_decay_schedule(_RATE / 10, _RATE, _STEPS // 20, _STEPS)
_OPTIMIZER = optax.adamw(_SCHEDULE, weight_decay=0.1)


@jax.jit
def _step(params: Layers, state: Any, images: Array, labels: Array, seed: int) -> Any:
    def loss(params: Layers) -> Array:
        scores = cnn(params, distorted(jax.random.key(seed), images))
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()

    updates, state = _OPTIMIZER.update(jax.grad(loss)(params), state, params)
    return optax.apply_updates(params, updates), state


def _trained(images: np.ndarray, labels: np.ndarray, seed: int) -> Any:
    """The prediction function of a CNN that is trained from scratch, by plain optax."""
    params = layers(jax.random.key(seed), MODELS["cnn"][1])
    state, rng = _OPTIMIZER.init(params), np.random.default_rng(seed)
    for k, rows in enumerate(rng.integers(len(labels), size=(_STEPS, _BATCH))):
        params, state = _step(params, state, images[rows], labels[rows], seed * _STEPS + k)
    scores = jax.jit(cnn)
    return lambda X: np.concatenate([scores(params, x).argmax(1) for x in np.array_split(X, 50)])


def trained_on_all(folder: Path | None) -> None:
    """Each of the two references is a claim of its own, at δ = 0.01 in all."""
    X, y, X_test, y_test = mnist(folder and folder / "mnist.npz")
    # The CNN's settings were chosen within the first 36,000 rows of this order.
    order = np.random.default_rng(SPLIT_SEED).permutation(len(y)).argsort()
    labelled, unlabelled = np.split(order, [48_000])
    seen, held = np.split(labelled, [36_000])

    def by_holdout() -> tuple[Any, pb.Certificate]:
        predict = _trained(X[seen], y[seen], seed=2)
        return predict, pb.certify_holdout(predict, X[held], y[held], delta=DELTA / 2)

    def by_compression() -> tuple[Any, pb.Certificate]:
        rows = gradient_features(X[labelled]), y[labelled]
        found = pick_to_learn(KernelLearner(), *rows, delta=DELTA / 2, progress=False)
        return lambda images: found.predict(gradient_features(images)), found.certificate

    seconds, model = once(lambda: _trained(X[labelled], y[labelled], seed=1))
    print(f"The model: test error {np.mean(model(X_test) != y_test):.4f}, {seconds:.0f} s")
    for name, make, target in (
        ("a CNN with a hold-out bound", by_holdout, 0.0178),
        ("Pick-to-Learn, with no label set aside", by_compression, 0.0345),
    ):
        seconds, reference = once(make)
        found = pb.certify_by_disagreement(model, reference, X[unlabelled], delta=DELTA / 2)
        assert found.verify() and found.delta == DELTA
        for part, c in found.parts.items():
            print(f"{part}: {c.empirical_risk:.4f} of {c.n:,}, at most {c.bound:.4f}")
        error = np.mean(reference[0](X_test) != y_test)
        print(f"The reference: test error {error:.4f}, {seconds:.0f} s")
        at_most(f"Through {name}", found.bound, target)
