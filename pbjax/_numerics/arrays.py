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
    """Whether NumPy reads `x` as an array and JAX does not, as with a pandas Series or a tensor."""
    is_convertible = hasattr(type(x), "__array__") or isinstance(x, range)
    return is_convertible and not isinstance(x, Array | np.ndarray | np.generic)


def is_key(x: Any) -> bool:
    """Whether `x` has the type of `jax.random.key`."""
    has_type = hasattr(x, "dtype") and not is_foreign(x)
    return has_type and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def as_array(x: Any) -> Any:
    """A foreign array in NumPy, with whole numbers as floats. Anything else stays as it is."""
    if not is_foreign(x):
        return x
    array = np.asarray(x)
    return array.astype(float) if array.dtype.kind in "iuO" else array


def one_key(key: Any) -> Array:
    """One random key, from `jax.random.key` or `jax.random.PRNGKey`."""
    if not is_key(key) and (np.shape(key), getattr(key, "dtype", None)) == ((2,), np.uint32):
        key = jax.random.wrap_key_data(key)
    if not is_key(key) or key.shape:
        raise TypeError(f"key must be like jax.random.key(0), got {key!r:.60}")
    return key


def on_host(x: Any) -> np.ndarray:
    """A concrete array in NumPy, and for random keys their bits."""
    return np.asarray(jax.random.key_data(x) if is_key(x) else x)


def key_for(purpose: str, key: Any) -> Array:
    """A key of its own for each purpose, so that one key can safely be given to every step."""
    return jax.random.fold_in(one_key(key), zlib.crc32(purpose.encode()))


def nth_key(key: Array, number: Array) -> Array:
    """One of many keys from one that `key_for` gave. Unlike `fold_in`, it is quick to compile.

    A counter-based generator gives independent streams for keys that differ in any way.
    """
    bits = jax.random.key_data(key)
    return jax.random.wrap_key_data(bits + number.astype(bits.dtype), impl=jax.random.key_impl(key))


def generator_for(purpose: str, key: Array) -> np.random.Generator:
    """A NumPy generator of its own for each purpose, from one key."""
    return np.random.default_rng(on_host(key_for(purpose, key)))


def floats(*values: ArrayLike) -> list[Array]:
    """The values as arrays of one floating type, float32 at least. Integers never widen it."""
    given = (np.asarray(v) if is_foreign(v) else v for v in values)
    arrays = [v if np.isscalar(v) or hasattr(v, "dtype") else _from_sequence(v) for v in given]
    inexact = [v for v in arrays if jnp.issubdtype(jnp.result_type(v), jnp.floating)]
    dtype = jnp.promote_types(jnp.result_type(float, *inexact), jnp.float32)
    return [jnp.asarray(float(v) if isinstance(v, int) else v, dtype) for v in arrays]


def _from_sequence(values: Any) -> Any:
    return jnp.asarray(values) if is_traced(values) else np.asarray(values)


def past_rounding(x: Any, *, up: bool, limits: tuple[float, float] = (-math.inf, math.inf)) -> Any:
    """A narrow `x` in a wider type, beyond all that rounds to it. Any other stays as it is.

    It is not moved out of `limits`, within which the true value is known to lie.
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
    """Check arguments by name and bring them to one floating type.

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
    """Each array within the ends of its domain, if that has any, and where all are valid."""
    pairs = [*zip(arrays, domains, strict=True)]
    masks = [domain.contains(array) for array, domain in pairs]
    moved = [_clipped(domain.ends, array) if domain.ends else None for array, domain in pairs]
    return moved, functools.reduce(jnp.logical_and, masks)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _clipped(ends: tuple[float, float], x: Array) -> Array:
    """`x` clipped to `ends`, but with slope 1 everywhere, so that a training can leave an end."""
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
