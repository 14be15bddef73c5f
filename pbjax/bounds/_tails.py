"""Bounds from a count, which invert a binomial tail. SciPy does that on the host, in float64."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from scipy import special

from pbjax._numerics.arrays import check_arguments, poison
from pbjax._numerics.checks import (
    AT_LEAST_ONE,
    KL,
    NON_NEGATIVE,
    OPEN_UNIT,
    Domain,
    is_traced,
    require,
)
from pbjax._numerics.rounding import pad

# A function from (count, n − count, δ, kl) to the probability at which a binomial tail is inverted.
_Root = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]

# A count that was computed as rate × n may miss its whole number by a rounding error.
_COUNT = Domain(
    "a whole number, not a rate",
    lambda x: (x >= 0) & (x < np.inf) & ((x + 4e-7 * x) % 1 <= 8e-7 * x),
)
_FAR = 300.0  # a tail probability below e^−300 is summed in logarithms
_TERMS = 1024  # the terms summed one by one in such a tail; a geometric series bounds the rest


def test_set(errors: ArrayLike, n: ArrayLike, delta: ArrayLike, *, kl: ArrayLike = 0.0) -> Array:
    """The test-set bound: the largest p with P(Binomial(n, p) ≤ errors) ≥ δ·exp(−kl).

    No bound on a 0/1 loss from a held-out count is tighter. SciPy computes the quantile on the
    host, in float64. First derivatives are those of the Beta quantile, which extends the bound to
    real `errors` and `n`; there are no second derivatives.

    Args:
        errors: The number of mistakes, a whole number from 0 to n.
        n: The number of examples, none of which helped to build the predictor, or the set of them.
        delta: The probability of failure.
        kl: For a predictor that these examples picked from a countable set, −ln of its prior
            weight, as in `occam`. It may be thousands of nats.

    Example:
        >>> print(f"{test_set(100, 1000, 0.05):.4f} {test_set(100, 1000, 0.05, kl=50):.4f}")
        0.1170 0.2205
    """
    return _from_count(_beta_quantile, "errors", errors, n, delta, kl)


test_set.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it by its name


def pick_to_learn(picked: ArrayLike, n: ArrayLike, delta: ArrayLike) -> Array:
    """The Pick-to-Learn bound on the true error of a model trained on rows that it picked.

    It is the e that solves δ·P(B > picked) = e·n·P(B = picked), for B ~ Binomial(n, e), computed
    like `test_set`. It pays nothing for which rows were picked, and holds only if they were picked
    as `pbjax.models.compression.pick_to_learn` does.

    Args:
        picked: The number of rows that were picked, or on which the model errs.
        n: The number of examples, the picked ones included.
        delta: The probability of failure.

    Example:
        >>> print(f"{pick_to_learn(100, 10_000, 0.05):.5f}")
        0.01335
    """
    return _from_count(_compression_root, "picked", picked, n, delta, 0.0)


def _from_count(
    root: _Root, name: str, count: ArrayLike, n: ArrayLike, delta: ArrayLike, kl: ArrayLike
) -> Array:
    (count, n, delta, kl), valid = check_arguments(
        **{name: (count, _COUNT)}, n=(n, AT_LEAST_ONE), delta=(delta, OPEN_UNIT), kl=(kl, KL)
    )
    count += lax.stop_gradient(jnp.round(count) - count)
    require(f"n − {name}", n - count, NON_NEGATIVE)
    p = pad(_solve(root, jnp.stack(jnp.broadcast_arrays(count, n - count, delta, kl), axis=-1)))
    return poison(jnp.where(p > 1, 1, p), valid & (count <= n))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve(root: _Root, arguments: Array) -> Array:
    return _on_host(root, arguments, with_gradient=False)[..., 0]


@_solve.defjvp
def _solve_jvp(root: _Root, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    results = _on_host(root, *primals, with_gradient=True)
    return results[..., 0], jnp.sum(results[..., 1:] * tangents[0], axis=-1)


def _on_host(root: _Root, arguments: Array, *, with_gradient: bool) -> Array:
    """Evaluate `root`, a SciPy function that inverts a binomial tail, also from inside `jit`.

    The last axis of `arguments` holds the count, n − count, δ and the KL. That of the result holds
    the bound and, with `with_gradient`, its derivatives in those four.
    """
    if is_traced(arguments):
        return _by_callback(root, arguments, with_gradient)
    # A callback needs JAX's CPU backend, which JAX_PLATFORMS=cuda leaves out.
    return jnp.asarray(_in_numpy(root, np.asarray(arguments), with_gradient))


@jax.jit(static_argnums=(0, 2))  # without jit, every call would compile the callback again
def _by_callback(root: _Root, arguments: Array, with_gradient: bool) -> Array:
    # A callback may run on a thread outside `enable_x64`, so the floats travel as raw bytes.
    dtype = arguments.dtype

    def callback(raw: Array) -> np.ndarray:
        results = _in_numpy(root, np.ascontiguousarray(raw).view(dtype)[..., 0], with_gradient)
        return np.ascontiguousarray(results[..., None]).view(np.uint8)

    shape = (*arguments.shape[:-1], 1 + 4 * with_gradient, dtype.itemsize)
    raw = lax.bitcast_convert_type(arguments, jnp.uint8)
    blank = jax.ShapeDtypeStruct(shape, "uint8")
    results = jax.pure_callback(callback, blank, raw, vmap_method="broadcast_all")
    return lax.bitcast_convert_type(results, dtype)


def _in_numpy(root: _Root, given: np.ndarray, with_gradient: bool) -> np.ndarray:
    """Evaluate the tail bound `root`, rounded up, and if asked its finite-difference gradient."""
    count, others, delta, kl = arguments = given.astype(np.float64).reshape(-1, 4).T
    shifts = 1e-5 * np.stack([count + 1, others, np.minimum(delta, 1 - delta), kl + 1])
    with np.errstate(all="ignore"):
        # Round up past SciPy's error, which grows as the tail probability shrinks.
        columns = [root(*arguments) * (1 + 1e-13 * np.clip(kl - np.log(delta), 10, 1000))]
        for moved in range(4 * with_gradient):
            step = np.where(np.arange(4)[:, None] == moved, shifts, 0)
            rise = root(*(arguments + step)) - root(*(arguments - step))
            columns.append(rise / (2 * shifts[moved]))
    is_trivial = (others == 0) | (kl == np.inf)
    results = np.where(is_trivial[:, None], np.eye(len(columns))[0], np.stack(columns, axis=-1))
    return results.reshape(*given.shape[:-1], len(columns)).astype(given.dtype)


def _beta_quantile(
    k: np.ndarray, rest: np.ndarray, delta: np.ndarray, kl: np.ndarray
) -> np.ndarray:
    """The largest p with P(Binomial(k + rest, p) ≤ k) ≥ δ·e^−kl."""
    p = special.betainccinv(k + 1, rest, delta * np.exp(-kl))
    if (is_far := (kl > 1) & (kl - np.log(delta) > _FAR)).any():
        k, rest, target = k[is_far].clip(0), rest[is_far], (np.log(delta) - kl)[is_far]
        p[is_far] = _bisect(lambda p: _log_tail(k, rest, p) >= target, k / (k + rest))
    return p


def _log_tail(k: np.ndarray, rest: np.ndarray, p: np.ndarray) -> np.ndarray:
    """An upper bound on ln P(Binomial(k + rest, p) ≤ k), for a p well above k/(k + rest)."""
    rate, j = k / (k + rest), np.arange(_TERMS)[:, None]
    ratios = (k - j).clip(0) * (1 - p) / ((rest + 1 + j) * p)  # of each term to the one before
    terms = np.cumprod(ratios, axis=0)
    total = 1 + terms[:-1].sum(axis=0) + terms[-1] / (1 - ratios[-1])
    fall = special.rel_entr(k, (k + rest) * p) + special.xlog1py(rest, (p - rate) / (1 - p))
    return np.log(total * _chance_of(k, rest, rate)) - fall


def _compression_root(k: np.ndarray, rest: np.ndarray, delta: np.ndarray, _: object) -> np.ndarray:
    def is_below(e: np.ndarray) -> np.ndarray:
        return delta * special.betainc(k + 1, rest, e) <= e * (k + rest) * _chance_of(k, rest, e)

    return _bisect(is_below, k.clip(0) / (k + rest))


def _chance_of(k: np.ndarray, rest: np.ndarray, p: np.ndarray) -> np.ndarray:
    """P(Binomial(k + rest, p) = k). Differences of ln Γ would lose its digits for a large n."""
    from scipy import stats  # slow to import, and seldom needed

    return stats.beta.pdf(p, k + 1, rest + 1) / (k + rest + 1)


def _bisect(holds: Callable[[np.ndarray], np.ndarray], start: np.ndarray) -> np.ndarray:
    """Return the first float in [`start`, 1] at which `holds` is false, by bisection on bits."""
    low, high = (np.array(end, np.float64).view(np.int64) for end in (start, np.ones_like(start)))
    low = low.clip(np.float64(1e-100).view(np.int64), high)
    while (high - low > 1).any():
        middle = low + (high - low) // 2
        inside = holds(middle.view(np.float64)) | (middle == low)
        low, high = np.where(inside, middle, low), np.where(inside, high, middle)
    return high.view(np.float64)
