"""`Process`, a prior over functions, and `SparsePosterior`, the family that trains against it.

The values at the inducing points Z get independent noise of variance jitter·κ(z, z). With CCᵀ their
covariance, v = C⁻¹·values is standard normal, and f(x) given v has the mean ⟨a, v⟩ and the variance
κ(x, x) − ‖a‖², where a = C⁻¹κ(Z, x). That holds for any Z and any jitter, so the prior of f depends
on neither. The jitter also limits rounding: a relative error of η in κ moves the mean and the
standard deviation of f(x) by about η/jitter standard deviations.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from pbjax._numerics.arrays import floats
from pbjax._numerics.checks import FINITE, POSITIVE, Domain, is_traced, one_of, require, scalar
from pbjax._numerics.precision import float64
from pbjax._numerics.special import at_most, exp_remainder, safe_sqrt

LEAST_JITTER = 1e-6
_JITTER = Domain(f"from {LEAST_JITTER:g} to 1", lambda x: (x >= LEAST_JITTER) & (x <= 1))
_FAR = 1e6  # length scales, to which a coordinate is clipped so that its powers cannot overflow


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Process:
    """A Gaussian process as a prior: f has a constant mean, and the covariance amplitude²·κ.

    Attributes:
        kernel: With r the distance between two points, "rbf" is exp(−r²/2) and "matern" is the
            Matérn kernel of order 5/2. "linear" is 1 + ⟨x, z⟩, and "poly" is (1 + ⟨x, z⟩)³.
        length: What the columns are divided by: one number, or one for each column.
        amplitude: The standard deviation of f where κ(x, x) is 1.
        mean: The mean of f, everywhere.
        warp: Each column first goes through the Yeo–Johnson transform, with the power 1 + warp.
            At 0 it stays as it is, and at −1 its positive values go to ln(1 + x).
    """

    kernel: str = "rbf"
    _: dataclasses.KW_ONLY
    length: float | Sequence[float] = 1.0
    amplitude: float = 1.0
    mean: float = 0.0
    warp: float | Sequence[float] = 0.0

    def __post_init__(self) -> None:
        one_of("kernel", self.kernel, ("rbf", "matern", "linear", "poly"))
        domains = {"length": POSITIVE, "amplitude": POSITIVE, "mean": FINITE, "warp": FINITE}
        for name, domain in domains.items():
            value, check = getattr(self, name), functools.partial(scalar, name, domain=domain)
            is_list = name in ("length", "warp") and np.ndim(value)
            object.__setattr__(self, name, tuple(map(check, value)) if is_list else check(value))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Kernel:
    """A `Process` as a pytree of arrays, with a length and a warp for each column."""

    name: str = dataclasses.field(metadata={"static": True})
    length: Any
    warp: Any
    amplitude: Any
    mean: Any

    @classmethod
    def of(cls, prior: Process, columns: int) -> Self:
        """Convert `prior` to a `Kernel`. Raises unless it suits this many columns."""
        _require_process(prior)
        for name, value in {"length": prior.length, "warp": prior.warp}.items():
            if np.ndim(value) and (size := np.size(value)) != columns:
                raise ValueError(f"the prior's {name} has {size} entries, for {columns} columns")
        length, warp = np.full(columns, prior.length), np.full(columns, prior.warp)
        return cls(prior.kernel, length, warp, prior.amplitude, prior.mean)

    @functools.partial(jax.jit, static_argnames="jitter")
    def project(self, inducing: Any, X: Any, jitter: float = LEAST_JITTER) -> tuple[Array, ...]:
        """Project f(x) on its values at the inducing points Z, for each row x of `X`.

        Returns a = L⁻¹κ(Z, x), where LLᵀ is κ(Z, Z) with jitter, then κ(x, x) − ‖a‖² and κ(x, x).
        """
        Z, X = (jnp.clip(warped(A, self.warp) / self.length, -_FAR, _FAR) for A in (inducing, X))
        factor = jnp.linalg.cholesky(self._matrix(Z, Z) + jitter * jnp.diag(self._diagonal(Z)))
        features = solve_triangular(factor, self._matrix(Z, X), lower=True).T
        variance = self._diagonal(X)
        # p noisy values cannot tell more about f(x) than p noisy copies of f(x) would.
        least = variance * jitter / (jitter + len(Z))
        residual = variance - jnp.sum(features**2, axis=1)
        return features, jnp.where(residual < least, least, residual), variance

    @functools.partial(jax.jit, static_argnames="jitter")
    def marginals(self, inducing: Any, X: Any, jitter: float, *gaussian: Any) -> Any:
        """The mean and standard deviation of f on `X`, for the Gaussian of a `SparsePosterior`."""
        (a, residual, _), (mean, log_scale, lower) = self.project(inducing, X, jitter), gaussian
        root = jnp.tril(lower, -1) + jnp.diag(jnp.exp(log_scale))
        spread = jnp.sqrt(residual + jnp.sum((a @ root) ** 2, axis=1))
        return self.mean + self.amplitude * (a @ mean), self.amplitude * spread

    def _matrix(self, A: Array, B: Array) -> Array:
        if self.name == "rbf":
            return jnp.exp(-squared_distances(A, B) / 2)
        if self.name == "matern":
            r = math.sqrt(5) * safe_sqrt(squared_distances(A, B))
            return (1 + r + r**2 / 3) * jnp.exp(-r)
        return (1 + jnp.matmul(A, B.T, precision="highest")) ** (3 if self.name == "poly" else 1)

    def _diagonal(self, A: Array) -> Array:
        return (1 + jnp.sum(A**2, axis=1)) ** {"linear": 1, "poly": 3}.get(self.name, 0)


def warped(X: Any, warp: Any) -> Array:
    """The Yeo–Johnson transform with the power 1 + warp, so that a warp of 0 changes nothing."""
    sign = jnp.where(X < 0, -1, 1).astype(X.dtype)
    log = jnp.log1p(sign * X)
    exponent = at_most((1 + sign * warp) * log, 80)
    is_small = abs(exponent) < 1e-5
    safe, series = jnp.where(is_small, 1, exponent), 1 + exponent / 2 + exponent**2 / 6
    return sign * log * jnp.where(is_small, series, jnp.expm1(safe) / safe)


@jax.custom_jvp
def squared_distances(A: Array, B: Array) -> Array:
    """‖a − b‖² on all pairs, from differences: ‖a‖² + ‖b‖² − 2⟨a, b⟩ cancels far from 0."""

    def add_column(total: Array, columns: tuple[Array, Array]) -> tuple[Array, None]:
        return total + (columns[0][:, None] - columns[1]) ** 2, None

    return lax.scan(add_column, jnp.zeros((len(A), len(B)), jnp.result_type(A, B)), (A.T, B.T))[0]


@squared_distances.defjvp
def _distances_jvp(points: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    """The JVP of `squared_distances`, by fast matrix products. No certificate rests on it."""
    (A, B), (dA, dB) = points, tangents
    own = jnp.sum(A * dA, axis=1)[:, None] + jnp.sum(B * dB, axis=1)
    return squared_distances(A, B), 2 * (own - dA @ B.T - A @ dB.T)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SparsePosterior:
    """A sparse GP posterior: any Gaussian at inducing points, and the prior given those.

    It serves `Problem.exact`, with losses that are written in terms of `marginals`. Every array
    trains, the inducing points too, and none costs more than the KL. The points may be rows of the
    sample: with all of its rows the posterior is exact.

    Attributes:
        prior: The process that it starts from. Training leaves it alone.
        inducing: The points, of shape (p, columns).
        mean: The mean of their values, in coordinates where the prior is standard normal.
        log_scale: In those coordinates the covariance is SSᵀ. This is the log of S's diagonal.
        lower: A matrix whose entries below the diagonal are those of S.
        jitter: The variance of the noise on those values, as a share of the prior's variance.

    Example:
        >>> X, y = np.array([[-1.0], [0.0], [1.0]]), np.array([-1.0, 1.0, 1.0])
        >>> posterior = SparsePosterior.at(Process(), X).conditioned(X, y, noise=0.5**0.5)
        >>> print(f"{posterior.kl(Process()):.2f}")
        1.26
    """

    prior: Process = dataclasses.field(metadata={"static": True})
    inducing: Any
    mean: Any
    log_scale: Any
    lower: Any
    jitter: float = dataclasses.field(metadata={"static": True}, default=1e-4)

    @classmethod
    def at(cls, prior: Process, inducing: ArrayLike, *, jitter: float = 1e-4) -> Self:
        """Create a posterior equal to `prior`, to train. The default jitter suits float32."""
        require("inducing", inducing, FINITE)
        if np.ndim(inducing) != 2 or not np.size(inducing):
            raise ValueError(f"inducing must be a matrix of points, got shape {np.shape(inducing)}")
        (points,) = floats(inducing)
        Kernel.of(prior, points.shape[1])
        zeros = jnp.zeros(len(points), points.dtype)
        return cls(prior, points, zeros, zeros, jnp.diag(zeros), scalar("jitter", jitter, _JITTER))

    def conditioned(self, X: ArrayLike, y: ArrayLike, *, noise: ArrayLike) -> Self:
        """The Bayesian posterior on these inducing points, for targets with Gaussian noise.

        `noise` is one standard deviation, or one for each row. Outside a JAX transformation the
        solve is in float64.
        """
        require("noise", noise, POSITIVE)
        require("y", y, FINITE)
        if np.shape(y) != (n := np.shape(X)[:1]):
            raise ValueError(f"y must have shape {n}, got {np.shape(y)}")
        if np.shape(noise) not in ((), (1,), n, (*n, 1)):
            raise ValueError(f"noise must be one number or have shape {n}, got {np.shape(noise)}")
        found = self._in_float64(SparsePosterior._solve, X, y, noise)
        mean, root = (jnp.asarray(array, floats(self.mean)[0].dtype) for array in found)
        return dataclasses.replace(self, mean=mean, log_scale=jnp.log(jnp.diag(root)), lower=root)

    def marginals(self, X: ArrayLike) -> tuple[Array, Array]:
        """The mean and the standard deviation of f at each row of `X`.

        Outside a JAX transformation they are computed in float64, as they are for a certificate.
        """
        return self._in_float64(SparsePosterior._marginals, X)

    def kl(self, prior: Process) -> Array:
        """KL(self‖prior). It is ∞ for any process but the posterior's own `prior`."""
        _require_process(prior)
        mean, log_scale, lower = self._arrays()
        squares = jnp.sum(mean**2) + jnp.sum(jnp.tril(lower, -1) ** 2)
        kl = (squares + jnp.sum(exp_remainder(2 * log_scale))) / 2
        return kl if prior == self.prior else jnp.full_like(kl, jnp.inf)

    def _in_float64(self, method: Callable[..., Any], X: Any, *others: Any) -> Any:
        """Call `method(self, kernel, X, *others)`, in float64 unless JAX is tracing."""
        require("X", X, FINITE)
        if np.shape(X)[1:] != ((columns := np.shape(self.inducing)[1]),):
            raise ValueError(f"X must be a matrix with {columns} columns, got shape {np.shape(X)}")
        kernel = Kernel.of(self.prior, columns)
        with jax.default_matmul_precision("highest"):
            if is_traced((self, X, others, jnp.zeros(()))):
                return method(self, kernel, *floats(X, *others))
            with float64():
                wide = (np.asarray(array, np.float64) for array in (X, *others))
                return jax.device_get(method(jax.tree.map(np.float64, self), kernel, *wide))

    def _marginals(self, kernel: Kernel, X: Any) -> tuple[Array, Array]:
        return kernel.marginals(*floats(self.inducing, X), self.jitter, *self._arrays())

    def _solve(self, kernel: Kernel, X: Any, y: Any, noise: Any) -> tuple[Array, Array]:
        """Solve by QR for the whitened posterior's mean and triangular covariance factor."""
        features = kernel.project(*floats(self.inducing, X), self.jitter)[0]
        p, noise = features.shape[1], noise.reshape(-1, 1)
        # The inverse of R is upper-triangular, so the order of the coordinates is reversed.
        observed = jnp.c_[kernel.amplitude * features[:, ::-1], y - kernel.mean] / noise
        upper = jnp.linalg.qr(jnp.r_[observed, jnp.eye(p + 1, dtype=observed.dtype)], mode="r")[:p]
        upper *= jnp.sign(jnp.diag(upper))[:, None]
        root = solve_triangular(upper[:, :p], jnp.eye(p, dtype=upper.dtype))
        return (root @ upper[:, p])[::-1], root[::-1, ::-1]

    def _arrays(self) -> list[Array]:
        """Return `mean`, `log_scale` and `lower`, checked: broadcasting would understate the KL."""
        scalar("jitter", self.jitter, _JITTER)
        arrays, p = floats(self.mean, self.log_scale, self.lower), len(self.inducing)
        if (shapes := [array.shape for array in arrays]) != [(p,), (p,), (p, p)]:
            raise ValueError(f"mean, log_scale and lower do not fit {p} inducing points: {shapes}")
        return arrays


def _require_process(prior: Any) -> None:
    if not isinstance(prior, Process):
        raise TypeError(f"prior must be a pbjax.models.gp.Process, got {prior!r:.60}")
