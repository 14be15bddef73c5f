"""Small networks under smooth priors with no label set aside, as Gaussians and after annealing.

Every setting that shapes a prior or a network is from `image_lists.py`, and all of those lists are
charged. The steps and stages were fixed before the one run at this key, which no trial used.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.datasets import split, table
from benchmarks.image_lists import CHOICES
from benchmarks.measure import at_most
from benchmarks.networks import layers, mnist
from pbjax.models import neural
from pbjax.posteriors import cosine_waves


def _of_length_one(x: Any) -> Any:
    return x / (1e-6 + (x**2).sum(axis=-1, keepdims=True) ** 0.5)


def _waves(side: int, count: int, fall: float = 0, knee: float = 2) -> np.ndarray:
    """A square's slowest waves but the constant, with a power that falls past the knee."""
    basis, frequencies = cosine_waves((side, side), count=count)
    return np.float32(basis * (1 + (frequencies / knee) ** 2) ** (-fall / 4))[..., 1:]


def smooth_inputs(images: np.ndarray, waves: int, fall: float, knee: float) -> np.ndarray:
    """The square roots of the pixels on their slowest waves, at length 1, and then a constant.

    Independent weights on these are a smooth prior on a first layer over the pixels.
    """
    basis = _waves(28, waves + 1, fall, knee)
    x = _of_length_one(np.tensordot(np.sqrt(images, dtype=np.float32), basis))
    return np.pad(x, ((0, 0), (0, 1)), constant_values=0.2)


def dense(weights: list[Array], x: Array) -> Array:
    return jax.nn.relu(x @ weights[0]) @ weights[1]


def patches(images: np.ndarray, width: int, stride: int, waves: int) -> np.ndarray:
    """Each patch on its slowest waves, so that a product with smooth filters is a convolution."""
    basis = _waves(width, waves)
    views = sliding_window_view(np.float32(images / 255), (width, width), axis=(1, 2))
    parts = np.array_split(views[:, ::stride, ::stride], 60)
    found = np.concatenate([np.tensordot(part, basis) for part in parts])
    return found.reshape(len(images), -1, waves - 1)


def convolutional(side: int, windows: int, fall: float, knee: float) -> Callable[..., Array]:
    """A layer of filters, the root of their means in Gaussian windows, and a smooth last layer."""
    centres = (np.arange(windows) + 0.5) * side / windows - 0.5
    along = np.exp(-2 * ((np.arange(side) - centres[:, None]) * windows / side) ** 2)
    pooling = np.float32(np.kron(along, along))
    basis = _waves(windows, windows**2, fall, knee).reshape(windows**2, -1)

    def scores(weights: list[Array], x: Array) -> Array:
        maps = jax.nn.relu(jnp.einsum("bpw,wf->bfp", x, weights[0]))
        pooled = jnp.sqrt(maps @ pooling.T + 1e-3) @ basis
        return _of_length_one(pooled.reshape(len(x), -1)) @ weights[1]

    return scores


def _start(*shapes: tuple[int, int]) -> list[Array]:
    return [layer["w"] for layer in layers(jax.random.key(0), shapes)]


def certify(
    apply_fn: Any, start: Any, data: list[np.ndarray], targets: dict[str, float], **options: Any
) -> None:
    """Train and anneal once. Print the certificates of the one network and of its Gaussian."""
    X, y, test, test_labels = data
    shared = {"key": jax.random.key(2026), "delta": 0.035, "choices": CHOICES, "progress": False}
    shared |= {name: options.pop(name) for name in shared.keys() & options.keys()}
    began, options = time.process_time(), options | {"prior": "init", "predictor": "deterministic"}
    found = neural.train_and_certify(apply_fn, start, X, y, **shared, **options)
    at_most("Minutes of CPU", (time.process_time() - began) / 60, targets["minutes"])
    one, error = found.certificate, np.mean(found.predict(test) != test_labels)
    label = f"Annealed: risk {one.empirical_risk:.4f}, {one.kl:.0f} nats, test error {error:.4f}"
    at_most(f"{label}, certificate", one.bound, targets["annealed"])
    given = apply_fn, found.posterior, found.prior, X, y
    gibbs = neural.certify_posterior(*given, draws=600_000, **shared)
    label = f"Gibbs: risk {gibbs.empirical_risk:.4f}, KL {gibbs.kl:.0f}, certificate"
    at_most(label, gibbs.bound, targets.get("gibbs", 1))


def _images(folder: Path | None, name: str, inputs: Any, *settings: Any) -> list[np.ndarray]:
    data = mnist(folder and folder / f"{name}.npz", 554 if name == "mnist" else 40996)
    data[::2] = [inputs(images, *settings) for images in data[::2]]
    return data


def mnist_dense(folder: Path | None) -> None:
    """48 hidden units on MNIST's 120 slowest waves."""
    data, start = _images(folder, "mnist", smooth_inputs, 120, 1, 8), _start((121, 48), (48, 10))
    targets = {"minutes": 15, "annealed": 0.095, "gibbs": 0.15}
    certify(dense, start, data, targets, steps=20_000, batch_size=500, anneal_stages=1500)


def fashion_dense(folder: Path | None) -> None:
    """32 hidden units on Fashion-MNIST's 80 slowest waves."""
    data = _images(folder, "fashion-mnist", smooth_inputs, 80, 2, 8)
    options = {"steps": 12_000, "batch_size": 500, "anneal_stages": 1000}
    certify(dense, _start((81, 32), (32, 10)), data, {"minutes": 15, "annealed": 0.205}, **options)


def mnist_convolutional(folder: Path | None) -> None:
    """8 filters of 5 × 5 pixels at a stride of 2, pooled in 4 × 4 windows."""
    data, start = _images(folder, "mnist", patches, 5, 2, 6), _start((5, 8), (8 * 15, 10))
    targets = {"minutes": 60, "annealed": 0.07}
    certify(convolutional(12, 4, 1, 2), start, data, targets, steps=12_000, anneal_stages=150)


def digits(folder: Path | None) -> None:
    """A 64-32-10 network on 80% of optdigits, with every default of `train_and_certify`."""
    X, y = table("optdigits", folder)
    X, y = X.to_numpy(np.float32) / 16, np.unique(y, return_inverse=True)[1]
    (train, test), start = split(len(y), 0), layers(jax.random.key(0), [(64, 32), (32, 10)])

    def scores(params: Any, x: Array) -> Array:
        return jax.nn.relu(x @ params[0]["w"] + params[0]["b"]) @ params[1]["w"] + params[1]["b"]

    data, targets = [X[train], y[train], X[test], y[test]], {"minutes": 15, "annealed": 0.16}
    certify(scores, start, data, targets, delta=0.05, choices=None)
