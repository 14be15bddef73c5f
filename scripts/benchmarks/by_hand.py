"""Two trainings as a researcher would write them in JAX and optax alone. They check nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from scipy import optimize, special

Posterior = dict[str, Array]


def _kl(q: Array, p: Array) -> Array:
    return q * jnp.log(q / p) + (1 - q) * jnp.log((1 - q) / (1 - p))


def _inverse(q: Array, c: Array) -> Array:
    """kl⁻¹ by bisection. One step of Newton's method then supplies the gradient."""

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        is_low = _kl(q, middle) < c
        return jnp.where(is_low, middle, ends[0]), jnp.where(is_low, ends[1], middle)

    p = lax.stop_gradient(lax.fori_loop(0, 24, halve, (q, jnp.ones_like(q) - 1e-6))[0])
    return p - (_kl(q, p) - c) * lax.stop_gradient(p * (1 - p) / (p - q))


def _log_xi(n: int) -> float:
    return float(np.log(np.sqrt(np.pi * n / 2) * np.exp(1 / (12 * n)) + 2 / 3))


def _statistics(posterior: Posterior, X: Array, y: Array, noise: Array) -> tuple[Array, Array]:
    """The risk and the KL of a full Gaussian, which is given in units of the prior's scale of 2."""
    root = jnp.exp(posterior["log_scale"])[:, None] * (
        jnp.eye(5) + jnp.tril(posterior["lower"], -1)
    )
    weights = 2 * (posterior["mean"] + noise @ root.T)
    risk = jnp.minimum(abs(jnp.sum(X * weights, axis=1) - y), 5).mean() / 5
    squares = jnp.sum(root**2) + jnp.sum(posterior["mean"] ** 2)
    return risk, (squares - 5) / 2 - posterior["log_scale"].sum()


@jax.jit
def train(X: Array, y: Array, key: Array) -> Posterior:
    """The first example of docs/problems.md, with pbjax's default optimiser."""
    n, rate = len(y), optax.warmup_cosine_decay_schedule(0.003, 0.03, 50, 1000)
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate, b2=0.99))

    def objective(posterior: Posterior, key: Array) -> Array:
        picks, draws = jax.random.split(key)
        rows, noise = jax.random.randint(picks, (250,), 0, n), jax.random.normal(draws, (250, 5))
        risk, kl = _statistics(posterior, X[rows], y[rows], noise)
        return -jnp.log1p(-_inverse(risk, (kl + _log_xi(n) - np.log(0.04)) / n))

    def step(both: tuple[Posterior, optax.OptState], key: Array) -> tuple[tuple, None]:
        updates, state = adam.update(jax.grad(objective)(both[0], key), both[1])
        return (optax.apply_updates(both[0], updates), state), None

    start = {"mean": jnp.zeros(5), "log_scale": jnp.zeros(5), "lower": jnp.zeros((5, 5))}
    return lax.scan(step, (start, adam.init(start)), jax.random.split(key, 1000))[0][0]


def certify(posterior: Posterior, X: np.ndarray, y: np.ndarray) -> float:
    """Its bound from 75 passes, with a fifth of δ = 0.05 for the draws."""

    def inverse(q: float, c: float) -> float:
        return optimize.brentq(
            lambda p: special.rel_entr(q, p) + special.rel_entr(1 - q, 1 - p) - c, q, 1 - 1e-12
        )

    rows, n = np.tile(np.arange(len(y)), 75), len(y)
    noise = np.random.default_rng(0).normal(size=(len(rows), 5))
    risk, kl = map(float, _statistics(posterior, X[rows], y[rows], noise))
    return 5 * inverse(inverse(risk, np.log(100) / len(rows)), (kl + _log_xi(n) - np.log(0.04)) / n)


@jax.jit
def linear_bounds(X: Array, y: Array, direction: Array, etas: Array, deltas: Array) -> Array:
    """`workloads.Trainings`, by `optax.lbfgs` on one cell after another."""
    signed, n = y[:, None] * X / jnp.linalg.norm(X, axis=1, keepdims=True), len(y)
    lbfgs = optax.lbfgs()

    def least(cell: Array) -> Array:
        prior, cost = cell[0] * direction, _log_xi(n) + jnp.log(len(etas) / cell[1])

        def bound(w: Array) -> Array:
            risk = jax.scipy.special.ndtr(-signed @ w).mean()
            return _inverse(risk, (jnp.sum((w - prior) ** 2) / 2 + cost) / n)

        def step(run: tuple) -> tuple:
            w, state, _ = run
            value, slope = optax.value_and_grad_from_state(bound)(w, state=state)
            move, state = lbfgs.update(slope, state, w, value=value, grad=slope, value_fn=bound)
            return w + move, state, value - optax.tree.get(state, "value")

        end = lax.while_loop(lambda run: run[2] > 1e-7, step, (prior, lbfgs.init(prior), 1.0))
        return optax.tree.get(end[1], "value")

    cells = jnp.stack(jnp.meshgrid(etas, deltas, indexing="ij"), axis=-1)
    return lax.map(least, cells.reshape(-1, 2))
