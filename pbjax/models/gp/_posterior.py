"""`Process`, a prior over functions, and `SparsePosterior`, the family that trains against it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.arrays import floats
from pbjax._numerics.checks import FINITE, POSITIVE, Domain, is_traced, one_of, require, scalar
from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import blocks
from pbjax._numerics.special import exp_remainder
from pbjax.models._fitting import pad_to
from pbjax.models.gp._kernel import KERNELS, LEAST_JITTER, Kernel, conditional_by_qr, moments

_JITTER = Domain(f"from {LEAST_JITTER:g} to 1", lambda x: (x >= LEAST_JITTER) & (x <= 1))
_ROWS_PER_CALL = 1024


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Process:
    """A Gaussian process as a prior: f has a constant mean, and the covariance amplitude²·κ.

    Attributes:
        kernel: With r the distance between two points, "rbf" is exp(−r²/2) and "matern" is the
            Matérn kernel of order 5/2. "linear" is 1 + ⟨x, z⟩, and "poly" is its cube.
        length: What the columns are divided by: one number, or one for each column.
        amplitude: The deviation of f where κ(x, x) is 1.
        mean: That of f, everywhere.
        warp: Each column first goes through Yeo and Johnson's transform, with the power 1 + warp.
            At 0 it stays as it is, and at −1 its positive values go to ln(1 + x).
    """

    kernel: str = "rbf"
    _: dataclasses.KW_ONLY
    length: float | Sequence[float] = 1.0
    amplitude: float = 1.0
    mean: float = 0.0
    warp: float | Sequence[float] = 0.0

    def __post_init__(self) -> None:
        one_of("kernel", self.kernel, KERNELS)
        checked = {
            "length": _for_columns("length", self.length, POSITIVE),
            "amplitude": scalar("amplitude", self.amplitude, POSITIVE),
            "mean": scalar("mean", self.mean, FINITE),
            "warp": _for_columns("warp", self.warp, FINITE),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def _for_columns(name: str, value: Any, domain: Domain) -> float | tuple[float, ...]:
    if np.ndim(value) == 0:
        return scalar(name, value, domain)
    return tuple(scalar(name, entry, domain) for entry in value)


def kernel_of(prior: Process, columns: int) -> Kernel:
    """The prior's kernel, with a length and a warp for each of this many columns."""
    for name, value in {"length": prior.length, "warp": prior.warp}.items():
        if np.shape(value) not in ((), (columns,)):
            raise ValueError(
                f"the prior's {name} has {np.size(value)} entries, and there are {columns} columns"
            )
    return Kernel(prior.kernel, np.full(columns, prior.length), np.full(columns, prior.warp))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SparsePosterior:
    """Any Gaussian law for the values at some inducing points, and given those the prior's law.

    It serves `Problem.exact`, with losses that are written in terms of `marginals`. Every array
    trains, the inducing points too, and none costs more than the KL. They may be rows of the
    sample: with all of its rows the posterior is exact.

    Attributes:
        prior: The process that it starts from. Training leaves it alone.
        inducing: The points, of shape (p, columns).
        mean: That of their values, in coordinates where the prior is standard normal.
        log_scale: In those coordinates the covariance is SSᵀ. This is the log of S's diagonal.
        lower: A matrix whose entries below the diagonal are those of S.
        jitter: The variance of the noise on those values, as a share of the prior's.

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
        """The prior itself, as a start for training. The default jitter is enough for float32."""
        require_process(prior)
        require("inducing", inducing, FINITE)
        if np.ndim(inducing) != 2 or not np.size(inducing):
            raise ValueError(f"inducing must be a matrix of points, got shape {np.shape(inducing)}")
        (points,) = floats(inducing)
        p, columns = points.shape
        kernel_of(prior, columns)
        zeros = functools.partial(jnp.zeros, dtype=points.dtype)
        return cls(
            prior, points, zeros(p), zeros(p), zeros((p, p)), scalar("jitter", jitter, _JITTER)
        )

    def conditioned(self, X: ArrayLike, y: ArrayLike, *, noise: ArrayLike) -> Self:
        """Bayes's posterior on these inducing points, for targets with noise of this deviation.

        `noise` is one number, or one for each row. Outside a transformation it solves in float64.
        """
        require("noise", noise, POSITIVE)
        require("y", y, FINITE)
        n = np.shape(X)[:1]
        if np.shape(y) != n:
            raise ValueError(f"y must have shape {n}, got {np.shape(y)}")
        if np.shape(noise) not in ((), (1,), n, (*n, 1)):
            raise ValueError(f"noise must be one number or have shape {n}, got {np.shape(noise)}")
        if is_traced((self, X, y, noise, jnp.zeros(()))):
            law = self._given(X, y, noise)
        else:
            with float64():
                wide = (np.asarray(array, np.float64) for array in (X, y, noise))
                law = jax.device_get(jax.tree.map(np.float64, self)._given(*wide))
        mean, root = (jnp.asarray(array, floats(self.mean)[0].dtype) for array in law)
        return dataclasses.replace(self, mean=mean, log_scale=jnp.log(jnp.diag(root)), lower=root)

    def _given(self, X: Any, y: Any, noise: Any) -> tuple[Array, Array]:
        kernel, inducing, rows = self._operands(X)
        a = kernel.project(inducing, rows, self.jitter).coordinates
        noise = jnp.asarray(noise).reshape(-1, 1)
        targets = (jnp.asarray(y)[:, None] - self.prior.mean) / noise
        return conditional_by_qr(a * (self.prior.amplitude / noise), targets)

    def marginals(self, X: ArrayLike) -> tuple[Array, Array]:
        """The mean and the deviation of f at each row of `X`.

        Outside a transformation they are computed in float64, as they are for a certificate.
        """
        if is_traced((self, X, jnp.zeros(()))):
            return self._marginals(X)
        require("X", X, FINITE)
        with float64():
            wide = jax.tree.map(np.float64, self)._marginals(np.asarray(X, np.float64))
            return jax.tree.map(np.asarray, wide)

    def _marginals(self, X: ArrayLike) -> tuple[Array, Array]:
        kernel, inducing, rows = self._operands(X)
        mean, deviation = _standard_marginals(kernel, inducing, *self._law(), rows, self.jitter)
        return self.prior.mean + self.prior.amplitude * mean, self.prior.amplitude * deviation

    def kl(self, prior: Process) -> Array:
        """KL(self‖prior). For any process but its own, it gives ∞."""
        require_process(prior)
        mean, log_scale, lower = self._law()
        squares = jnp.sum(mean**2) + jnp.sum(jnp.tril(lower, -1) ** 2)
        kl = (squares + jnp.sum(exp_remainder(2 * log_scale))) / 2
        return kl if prior == self.prior else jnp.full_like(kl, jnp.inf)

    def _law(self) -> list[Array]:
        """The arrays of the Gaussian. One that broadcast would be counted short in the KL."""
        scalar("jitter", self.jitter, _JITTER)
        arrays, p = floats(self.mean, self.log_scale, self.lower), len(self.inducing)
        if (shapes := [array.shape for array in arrays]) != [(p,), (p,), (p, p)]:
            raise ValueError(f"mean, log_scale and lower do not fit {p} inducing points: {shapes}")
        return arrays

    def _operands(self, X: Any) -> tuple[Kernel, Array, Array]:
        require("X", X, FINITE)
        inducing, rows = floats(self.inducing, X)
        require_columns(rows, inducing.shape[1])
        return kernel_of(self.prior, inducing.shape[1]), inducing, rows


@functools.partial(jax.jit, static_argnames="jitter")
def _standard_marginals(
    kernel: Kernel, inducing: Any, mean: Any, log_scale: Any, lower: Any, X: Any, jitter: float
) -> tuple[Array, Array]:
    """Those of (f − the prior's mean)/amplitude."""
    with jax.default_matmul_precision("highest"):
        root = jnp.tril(lower, -1) + jnp.diag(jnp.exp(log_scale))
        return moments(kernel.project(inducing, X, jitter), mean, root)


def in_blocks(fn: Callable[[np.ndarray], Any], X: np.ndarray) -> Any:
    """What `fn` gives for each row, in float64 and NumPy. One compilation serves any number."""
    parts = []
    with float64():
        for rows in blocks(len(X), _ROWS_PER_CALL):
            parts.append(jax.tree.map(np.asarray, fn(pad_to(X[rows], _ROWS_PER_CALL))))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(X)], *parts)


def require_process(prior: Any) -> None:
    if not isinstance(prior, Process):
        raise TypeError(f"prior must be a pbjax.models.gp.Process, got {prior!r:.60}")


def require_columns(X: Any, columns: int) -> None:
    if X.ndim != 2 or X.shape[1] != columns:
        raise ValueError(f"X must be a matrix with {columns} columns, got shape {X.shape}")
