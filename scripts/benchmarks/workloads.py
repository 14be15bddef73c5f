"""pbjax's main programs on simulated data, to be timed or compiled.

They use only what the last release had, so that it can run them too.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pbjax as pb
from pbjax.estimators import PACBayesClassifier
from pbjax.models.linear import gibbs_risk

MARGINS, ALIGNMENT = np.random.default_rng(0).normal(0.2, 0.15, 4000), 0.9


def inverse_arguments(size: int) -> tuple[np.ndarray, np.ndarray]:
    """q log-uniform in [1e-4, 0.9], and c in [1e-6, 1]."""
    logs = np.random.default_rng(0).uniform(np.log([1e-4, 1e-6]), np.log([0.9, 1]), (size, 2))
    q, c = np.exp(logs.T.copy())
    return q, c


def figures(mu: Array, eta: Array, delta: Array) -> dict[str, Any]:
    """A posterior of length μ, and a prior of length η that points nearly the same way."""
    risk = jnp.mean(jax.scipy.special.erfc(mu * MARGINS / np.sqrt(2))) / 2
    return {"risk": risk, "kl": (mu**2 - 2 * mu * eta * ALIGNMENT + eta**2) / 2, "n": len(MARGINS)}


def learned_prior_bound(mu: Array, eta: Array, delta: Array) -> Array:
    """Their bound as a bare number, which a sweep cannot screen."""
    return pb.bounds.seeger(**figures(mu, eta, delta), delta=delta)


def figures_sweep(
    mus: int, etas: int, deltas: int = 10, cell: Any = figures, **options: Any
) -> Any:
    return pb.sweep(
        cell,
        posteriors={"mu": np.geomspace(0.1, 100, mus)},
        priors={"eta": np.linspace(1, 100, etas)},
        delta=np.geomspace(1e-4, 0.1, deltas),
        progress=False,
        **options,
    )


def regression() -> tuple[np.ndarray, np.ndarray]:
    """The rows of the first example in docs/problems.md."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 5))
    return X, X @ np.array([2, -1, 0, 0, 1]) + 0.3 * rng.normal(size=2000)


def two_classes(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Two Gaussians that differ in their mean and their spread, labelled −1 and +1."""
    rng = np.random.default_rng(0)
    y = rng.choice([-1, 1], rows)
    return (
        rng.normal(size=(rows, columns)) * (1 + 0.2 * y[:, None]) + y[:, None] / columns**0.5
    ), y


@dataclasses.dataclass(frozen=True)
class Trainings:
    """A linear posterior for each of 32 priors along `direction`, and each of 8 δ."""

    X: np.ndarray
    y: np.ndarray
    direction: np.ndarray
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # of `minimize`
    etas = np.linspace(1, 40, 32)
    deltas = np.geomspace(1e-4, 0.1, 8)

    @classmethod
    def simulated(cls) -> Self:
        return cls(*two_classes(4000, 50), np.ones(50) / 50**0.5)

    def cell(self, eta: Array, delta: Array) -> dict[str, Any]:
        def statistics(w: Array) -> dict[str, Any]:
            kl = jnp.sum((w - prior) ** 2) / 2
            return {"risk": gibbs_risk(w, self.X, self.y), "kl": kl, "n": len(self.y)}

        prior = eta * self.direction
        fit = pb.minimize(
            lambda w: pb.bounds.seeger(**statistics(w), delta=delta),
            prior,
            tol=3e-4,
            **self.options,
        )
        return {"params": fit.params, **statistics(fit.params)}

    def sweep(self, **options: Any) -> Any:
        axes = {"priors": {"eta": self.etas}, "delta": self.deltas}
        return pb.sweep(self.cell, **axes | options, progress=False)


def network_problem() -> Any:
    """The error of a network with one hidden layer, under weights that are drawn for each row."""

    def score(weights: dict[str, Array], row: Any) -> Array:
        return row[1] * (jnp.tanh(row[0] @ weights["hidden"]) @ weights["out"])

    rng, (X, y) = np.random.default_rng(1), two_classes(4000, 50)
    start = {"hidden": rng.normal(size=(50, 128)) / 8, "out": np.zeros(128)}
    prior = pb.posteriors.Gaussian.diagonal(jax.tree.map(np.float32, start), scale=0.05)
    return pb.Problem(
        lambda h, row: jax.nn.sigmoid(-4 * score(h, row)), (X.astype(np.float32), y), prior
    )


def classify(rows: int) -> Any:
    """The certificate of a default fit."""
    return PACBayesClassifier(random_state=0).fit(*two_classes(rows, 20)).certificate_
