"""Arguments as JAX arrays: random keys, one floating type, and NaN for a bad traced value."""

import functools
import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from pbjax._numerics.checks import Domain, is_traced, require
from pbjax._numerics.precision import is_narrow


def is_foreign(x: Any) -> bool:
    """Whether `x` is an array that NumPy accepts and JAX does not, such as a pandas Series."""
    is_convertible = hasattr(type(x), "__array__") or isinstance(x, range)
    return is_convertible and not isinstance(x, Array | np.ndarray | np.generic)


def is_key(x: Any) -> bool:
    """Whether `x` has the type of `jax.random.key`."""
    has_type = hasattr(x, "dtype") and not is_foreign(x)
    return has_type and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def one_key(key: Any) -> Array:
    """Check that `key` is one random key, and convert a `PRNGKey` to the type of `key(0)`."""
    if not is_key(key) and (np.shape(key), getattr(key, "dtype", None)) == ((2,), np.uint32):
        key = jax.random.wrap_key_data(key)
    if not is_key(key) or key.shape:
        raise TypeError(f"key must be like jax.random.key(0), got {key!r:.60}")
    return key


def on_host(x: Any) -> np.ndarray:
    """Copy a concrete array to NumPy. A random key becomes its bits."""
    return np.asarray(jax.random.key_data(x) if is_key(x) else x)


def key_for(purpose: str, key: Any) -> Array:
    """Derive an independent key for `purpose`, so that a user can give one key to every step."""
    return jax.random.fold_in(one_key(key), zlib.crc32(purpose.encode()))


def nth_key(key: Array, number: Array) -> Array:
    """Derive the key with this `number` from a key that `key_for` returned.

    It adds the number to the key's bits, which compiles much faster than `fold_in`. That is safe
    because a counter-based generator gives independent streams for keys that differ in any way.
    """
    bits = jax.random.key_data(key)
    return jax.random.wrap_key_data(bits + number.astype(bits.dtype), impl=jax.random.key_impl(key))


def generator_for(purpose: str, key: Array) -> np.random.Generator:
    """Derive from a JAX key an independent NumPy generator for `purpose`."""
    return np.random.default_rng(on_host(key_for(purpose, key)))


def floats(*values: ArrayLike) -> list[Array]:
    """Convert values to arrays of one float type, at least float32. Integers never widen it."""
    arrays: list[Any] = [*values]
    for k, v in enumerate(values):
        if is_foreign(v) or not (np.isscalar(v) or hasattr(v, "dtype")):
            arrays[k] = jnp.asarray(v) if is_traced(v) else np.asarray(v)
    inexact = [v for v in arrays if jnp.issubdtype(jnp.result_type(v), jnp.floating)]
    dtype = jnp.promote_types(jnp.result_type(float, *inexact), jnp.float32)
    return [jnp.asarray(float(v) if isinstance(v, int) else v, dtype) for v in arrays]


def past_rounding(x: Any, *, up: bool, limits: tuple[float, float] = (-math.inf, math.inf)) -> Any:
    """Widen a low-precision `x`, and move it up or down past every value that rounds to it.

    A float64 or an integer is returned as it is. The result is not moved out of `limits`, within
    which the true value is known to lie.
    """
    if not is_narrow(x):
        return x
    xp, info = jnp if is_traced(x) else np, jnp.finfo(x.dtype)
    wide = xp.asarray(x, float)
    underflow = float(info.smallest_subnormal) if info.minexp > -126 else 0.0  # as in float16
    step = xp.where(xp.isfinite(wide), abs(wide) * float(info.eps) + underflow, 0)
    least, most = xp.minimum(wide, limits[0]), xp.maximum(wide, limits[1])
    return xp.clip(wide + step if up else wide - step, least, most)


def check_arguments(**arguments: tuple[ArrayLike, Domain]) -> tuple[list[Array], Array]:
    """Check named arguments against their domains, and convert them to one floating-point type.

    A bad concrete argument raises. A traced one cannot, and is marked in the mask that is returned.

    Returns:
        The arrays, and a mask that is true where all of them are valid, to be given to `poison`.
    """
    for name, (value, domain) in arguments.items():
        require(name, value, domain)
    values, domains = zip(*arguments.values(), strict=True)
    arrays = floats(*values)
    try:
        jnp.broadcast_shapes(*(array.shape for array in arrays))
    except ValueError:
        shapes = ", ".join(f"{k} {a.shape}" for k, a in zip(arguments, arrays, strict=True))
        raise ValueError(f"the shapes do not broadcast together: {shapes}") from None
    for name, value, array, domain in zip(arguments, values, arrays, domains, strict=True):
        if not is_traced(value):
            _require_representable(name, value, domain, array.dtype)
    moved, valid = _within(domains, arrays)
    return [x if y is None else y for x, y in zip(arrays, moved, strict=True)], valid


@functools.partial(jax.jit, static_argnums=0)
def _within(domains: tuple[Domain, ...], arrays: list[Array]) -> tuple[list[Array | None], Array]:
    """Return the arrays clipped to range, and a mask of where all lie in their domains.

    An array whose domain has no `ends` to clip to is returned as None.
    """
    pairs = [*zip(arrays, domains, strict=True)]
    masks = [domain.contains(array) for array, domain in pairs]
    moved = [_clipped(domain.ends, array) if domain.ends else None for array, domain in pairs]
    return moved, functools.reduce(jnp.logical_and, masks)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _clipped(ends: tuple[float, float], x: Array) -> Array:
    """Clip `x` to `ends`, with a derivative of 1 everywhere, so that training can leave an end."""
    low, high = ends
    x = lax.select(x < low, jnp.full_like(x, low), x)  # a maximum would flush a subnormal x
    return x if high == math.inf else lax.select(x > high, jnp.full_like(x, high), x)


_clipped.defjvp(lambda ends, primals, tangents: (_clipped(ends, *primals), tangents[0]))


def _require_representable(name: str, value: Any, domain: Domain, dtype: np.dtype) -> None:
    """Raise if rounding pushes a valid value out of its domain, as float32 does to δ = 1e-50."""
    with np.errstate(over="ignore"):
        narrow = np.asarray(value, dtype)
    flushed = np.where(abs(narrow) < np.finfo(dtype).tiny, 0, narrow)
    if not np.all(domain.contains(flushed)):
        remedy = ": work inside `with jax.enable_x64(True):`" if dtype == np.float32 else ""
        raise ValueError(f"{name} is not {domain.description} once rounded to {dtype}{remedy}")


@jax.jit
def poison(result: Array, valid: Array) -> Array:
    """NaN where `valid` is false, in the gradient too, which a plain `where` would leave at 0."""
    factor = jnp.where(valid, 1, jnp.nan).astype(result.dtype)
    return result * factor - (factor - 1)  # XLA takes a cast False times NaN to be 0
