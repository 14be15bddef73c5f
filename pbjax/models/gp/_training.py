"""Gaussian process training: search a grid of priors, train the posterior, and certify it.

A point of the grid is a whole number of steps in each hyperparameter. The search uses the posterior
of least squares, which follows a change of the kernel at once. None of its figures is certified.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from pbjax import predictors
from pbjax._numerics.checks import count, one_of
from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import capacity
from pbjax._rows import Rows
from pbjax.certificates import Certificate, Evidence, Ledger, Rounding
from pbjax.models._fitting import in_blocks
from pbjax.models._regression import POWERS
from pbjax.models.gp._losses import FACTORS, SIGN, Loss
from pbjax.models.gp._process import LEAST_JITTER, Kernel, Process, SparsePosterior
from pbjax.problems import Listed, Problem, Tuned, search_lists

HYPERPARAMETERS = ("length", "lengths", "warps", "amplitude", "mean")
INDUCING = 256
_LISTS = {name: f"prior's {name}" for name in HYPERPARAMETERS}  # as the ledger names them
_OF_COLUMNS = ("lengths", "warps")
_COLUMN_SCALES = (0, 1 / 32, 1 / 4, 1)  # of their Cauchy weights. At 0 all columns are alike.
_MOST_ROWS = 4096  # in the search
_OUTLIER = 6  # spreads, beyond which least squares does not follow a target
_CORRELATED = 64  # the best determined directions, among which the covariance is wholly free


def train(
    rows: Rows,
    loss: Loss,
    prior: Process,
    ledger: Ledger,
    predictor: str,
    learn: Collection[str] = HYPERPARAMETERS,
    inducing: int = INDUCING,
) -> tuple[SparsePosterior, Ledger]:
    """Train a GP posterior on rows of (X, y). Return it, and the ledger charged for its prior.

    `prior` is the centre of the grid, and `learn` names the hyperparameters that move on it.
    """
    one_of("predictor", predictor, ("deterministic", "gibbs"))
    names = [learn] if isinstance(learn, str) or not isinstance(learn, Collection) else learn
    for name in names:
        one_of("each entry of learn", name, HYPERPARAMETERS)
    learn = [name for name in names if (name, loss.name) != ("amplitude", SIGN)]
    (X, y), n, inducing = rows.data, rows.countings[-1].n, count("inducing", inducing)
    order = np.random.default_rng(0).permutation(len(y))
    stand_in = _LeastSquares.of(rows, order[:_MOST_ROWS], loss, prior, inducing)
    # On a small sample a constant function can have a slightly better bound than one that predicts
    # far better. If the mean is to predict, each example then counts up to twice in the search.
    searched = max(n, min(2 * n, 512)) if predictor == "deterministic" else n
    with float64():
        found = _search(stand_in, learn, searched, ledger)
        kernel, ledger = _on_grid(stand_in.kernel, found.settings), found.problem.ledger
        moved = stand_in.inducing + stand_in.units * np.asarray(found.posterior.moves)
        points = X if inducing >= len(X) else np.vstack([moved, X[order[len(moved) : inducing]]])

        # With the prior and the inducing points fixed, this is a linear model on fixed features.
        a, residual, variance = in_blocks(lambda block: kernel.project(points, block), X)
        observed = stand_in._replace(y=y, counts=n * rows.weights)
        axes, centre, whitened, data = _whitened(observed, kernel, found.posterior, a, variance)

        def losses(moves: _Whitened, rows: tuple[Array, ...]) -> Array:
            features, centres, residual, y = rows
            deviations = jnp.sqrt(residual + jnp.sum(moves.times_root(features) ** 2, axis=1))
            means = kernel.mean + kernel.amplitude * (centres + features @ moves.mean)
            return loss.expected(means, kernel.amplitude * deviations, y)

        projected, p = rows.with_data((*data, residual, y)), len(points)
        problem = Problem.exact(losses, projected, whitened, delta=ledger)
        start = _Whitened(np.zeros(p), np.zeros(p), np.zeros((min(p, _CORRELATED),) * 2))
        trained = problem.train(start, steps=100, progress=False).params
        mean, log_scale, lower = jax.device_get(trained.restored(axes, centre))
    length, warp = (x[0] if np.all(x == x[0]) else x for x in (kernel.length, kernel.warp))
    prior = dataclasses.replace(prior, length=length, warp=warp)
    prior = dataclasses.replace(prior, amplitude=kernel.amplitude, mean=kernel.mean)
    return SparsePosterior(prior, points, mean, log_scale, lower, LEAST_JITTER), ledger


def certify(
    posterior: SparsePosterior,
    rows: Rows,
    loss: Loss,
    ledger: Ledger,
    predictor: str,
    assumptions: Sequence[str],
    bound: str = "best",
) -> Certificate:
    """Certify a finished posterior on rows of (X, y), from the marginals with which it predicts."""
    quantity = loss.quantity(grouped=rows.groups is not None)
    mean = predictors.convex_mean() if loss.is_clipped else predictors.scaled(FACTORS[loss.name])
    # A loss in [0, 1] moves by no more than f(x) does, in its own standard deviations. The kernel's
    # rounding moves f by 10⁻¹⁴/jitter per unit of the mean's norm, and adding the prior's mean
    # moves it by that number's last digit.
    prior, highest = posterior.prior, quantity.range[1]
    of_kernel = 1e-14 / posterior.jitter * (10 + float(np.linalg.norm(posterior.mean)))
    least_deviation = prior.amplitude * (posterior.jitter / (1 + len(posterior.mean))) ** 0.5
    rounding = Rounding(1e-9, 4 * (of_kernel + 2.0**-52 * abs(prior.mean) / least_deviation), 1e-9)

    def squares(_: SparsePosterior, rows: tuple[Array, Array, Array]) -> Array:
        return highest**2 * loss.moment(*rows, 2 * POWERS[loss.name])

    best = "kl_variance" if loss.is_clipped else "seeger"
    return Problem.exact(
        lambda _, rows: highest * loss.expected(*rows),
        rows.with_data((*in_blocks(posterior.marginals, rows.data[0]), rows.data[1])),
        prior,
        squares=squares if loss.is_clipped else None,
        rounding=rounding,
        predictor=mean if predictor == "deterministic" else predictors.gibbs(),
        delta=ledger,
        bound=best if bound == "best" else bound,
        quantity=quantity,
        assumptions=assumptions,
    ).certify(posterior)


# The search


def _on_grid(centre: Kernel, settings: dict[str, Any]) -> Kernel:
    """The kernel whose hyperparameters lie the grid steps in `settings` away from `centre`."""
    length, lengths, warps, amplitude, mean = _steps(settings)
    amplitude = centre.amplitude * 2.0**amplitude
    length, mean = centre.length * 2.0 ** (length / 2 + lengths), centre.mean + amplitude * mean / 2
    return Kernel(centre.name, length, centre.warp + warps, amplitude, mean)


def _steps(settings: dict[str, Any]) -> list[Any]:
    """Read each hyperparameter's grid steps from `settings`, with 0 for one that is not learned."""
    return [settings.get(name, 0) for name in _LISTS.values()]


class _Variables(NamedTuple):
    """The posterior's parameters, which are trained during the hyperparameter search.

    Attributes:
        moves: How far the inducing points have moved, in each column's spread.
        shift: How far the posterior's mean is from least squares, in its own standard deviations.
        log_noise: The log of the noise that least squares assumes, in the targets' spread.
        gain: What least squares multiplies the centred targets by.
    """

    moves: Any
    shift: Any
    log_noise: Any = 0.0
    gain: Any = 1.0


class _LeastSquares(NamedTuple):
    """A cheap proxy for comparing priors: the least-squares posterior's loss on a subsample.

    Attributes:
        kernel: The centre of the grid.
        counts: The number of examples that each row stands for, which is 0 for padding.
        centre: A typical target. `spread` is a typical distance from it.
        units: The spread of each column.
    """

    kernel: Kernel
    loss: Loss
    X: Any
    y: Any
    counts: Any
    centre: float
    spread: float
    inducing: Any
    units: Any

    @staticmethod
    def of(rows: Rows, picked: Any, loss: Loss, prior: Process, inducing: int) -> "_LeastSquares":
        """Build the proxy on the `picked` rows, padded so that similar sizes compile only once."""
        X, y, weights = (array[picked] for array in (*rows.data, rows.weights))
        centre, spread = 0.0, 1.0
        if loss.is_clipped:
            centre, spread = y.mean(), loss.width * max(np.std((y - loss.low) / loss.width), 1e-3)
        elif loss.name != SIGN:
            centre = np.quantile(y, 0.5, method="lower")
            spread = max(np.quantile(abs(y - centre), 0.68, method="lower"), loss.width)
        places = np.arange(size := capacity(len(y), 256)) % len(y)
        counts = np.pad(weights * rows.countings[-1].n / weights.sum(), (0, size - len(y)))
        moving = places[: min(inducing, 32 if size <= 256 else 64 if size <= 1024 else 128)]
        low, high = np.quantile(X / 4, [0.05, 0.95], axis=0)
        kernel, sizes = Kernel.of(prior, X.shape[1]), (float(centre), float(spread))
        return _LeastSquares(
            kernel, loss, X[places], y[places], counts, *sizes, X[moving], 1.2 * (high - low)
        )

    def normal_equations(self, kernel: Kernel, at: _Variables, a: Any, variance: Any) -> Any:
        """Return AᵀWA and AᵀWt, for regressing scaled targets t on features A with precisions W."""
        most = (math.inf if self.loss.is_clipped else _OUTLIER) * self.spread
        targets = at.gain * (self.y - self.centre).clip(-most, most) + (self.centre - kernel.mean)
        noise = self.spread / kernel.amplitude * jnp.exp(at.log_noise)
        # The jitter keeps a far row from swamping the others.
        weighted = a.T * self.counts / (noise**2 + LEAST_JITTER * variance)
        return weighted @ a, weighted @ (targets / kernel.amplitude)

    @jax.jit
    def evidence(self, settings: dict[str, Any], at: _Variables) -> Evidence:
        """The least-squares posterior's risk and KL, under the prior at grid point `settings`."""
        kernel = _on_grid(self.kernel, settings)
        a, residual, variance = kernel.project(self.inducing + self.units * at.moves, self.X)
        information, pull = self.normal_equations(kernel, at, a, variance)
        identity = jnp.eye(len(pull))
        root = solve_triangular(jnp.linalg.cholesky(identity + information), identity, lower=True).T
        mean = root @ (pull @ root + at.shift)
        kl = (mean @ mean + jnp.sum(root**2) - len(mean)) / 2 - jnp.sum(jnp.log(jnp.diag(root)))
        deviations = kernel.amplitude * jnp.sqrt(residual + jnp.sum((a @ root) ** 2, axis=1))
        losses = self.loss.expected(kernel.mean + kernel.amplitude * (a @ mean), deviations, self.y)
        return Evidence(self.counts @ losses / jnp.sum(self.counts), kl)


def _search(stand_in: _LeastSquares, learn: Collection[str], n: int, ledger: Ledger) -> Tuned:
    """Search the grid of hyperparameters for the least bound of the least-squares posterior."""
    declared, zeros = stand_in.kernel, np.zeros(len(stand_in.units))

    def searched(mean: float, start: _Variables, held: Collection[str], steps: Any) -> Tuned:
        """Search the hyperparameter grid from `steps`, with `mean` as the central prior's mean."""
        own = stand_in._replace(kernel=dataclasses.replace(declared, mean=mean))
        own = jax.device_put(jax.tree.map(np.float64, own))  # or a 0 would compile anew

        def build(**settings: Any) -> Problem:
            measure = functools.partial(own.evidence, settings)
            return Problem.from_statistics(measure, None, n=n, delta=ledger)

        lists = {
            _LISTS[name]: Listed.integers(
                shape=zeros.shape if name in _OF_COLUMNS else (),
                scale=_COLUMN_SCALES if name in _OF_COLUMNS else 2,
                start=step,
                search="hold" if name in held else None,
            )
            for name, step in zip(HYPERPARAMETERS, steps, strict=True)
            if name in learn
        }
        return search_lists(build, lists, start, steps=40, tol=1e-2, progress=False)

    def from_data(lengths: np.ndarray) -> Tuned:
        """Search hyperparameters from the data's scale, with column lengths times 2^`lengths`."""
        relative = np.minimum(stand_in.units / (declared.length * 2.0**lengths), 1e100)
        length = 2 * math.log2(np.linalg.norm(relative) or 1)
        amplitude = math.log2(stand_in.spread) - math.log2(declared.amplitude)
        start = _Variables(np.zeros_like(stand_in.inducing), np.zeros(len(stand_in.inducing)))
        return searched(level, start, ["mean"], (length, lengths, 0, amplitude, 0))

    # A step of the mean is half of the amplitude, so the mean waits at the targets' centre until
    # the amplitude is rounded.
    level = stand_in.centre if "mean" in learn else declared.mean
    found = from_data(zeros)
    # Idle columns drive the shared length up, to where the function is nearly linear and has no
    # gradient back. So once the columns have their own lengths, all else starts again.
    if np.any(lengths := _steps(found.settings)[1]):
        found = min(found, from_data(lengths), key=lambda each: each.value)
    if "mean" not in learn:
        return found
    mean = 2 * (level - declared.mean) / _on_grid(declared, found.settings).amplitude
    steps = *_steps(found.settings)[:-1], mean
    return searched(declared.mean, found.posterior, [*_OF_COLUMNS, "amplitude"], steps)


# The last training run


class _Whitened(NamedTuple):
    """A Gaussian posterior, in coordinates where that of least squares is standard normal.

    L-BFGS needs few steps there. The covariance is TTᵀ, where T has the diagonal exp(`log_scale`),
    and the entries of `lower` below the diagonal of its first rows.
    """

    mean: Any
    log_scale: Any
    lower: Any

    def times_root(self, features: Array) -> Array:
        """Multiply `features` by the triangular square root of the posterior's covariance."""
        mixed = features[:, : len(self.lower)] @ jnp.tril(self.lower, -1)
        scaled = features * jnp.exp(self.log_scale)
        return scaled + jnp.pad(mixed, [(0, 0), (0, len(self.mean) - len(self.lower))])

    def kl(self, prior: tuple[Array, Array]) -> Array:
        """The KL to a diagonal prior, which is given as its mean and its precisions."""
        mean, precisions = prior
        squares = (self.mean - mean) ** 2 + jnp.exp(2 * self.log_scale)
        mixed = precisions[: len(self.lower)] @ jnp.sum(jnp.tril(self.lower, -1) ** 2, axis=1)
        own = precisions * squares - 1 - jnp.log(precisions) - 2 * self.log_scale
        return (jnp.sum(own) + mixed) / 2

    @jax.jit
    def restored(self, axes: Array, centre: Array) -> tuple[Array, Array, Array]:
        """Undo the whitening: return the Gaussian of centre + axes·w, for w drawn from this one.

        It comes as the `mean`, `log_scale` and `lower` of a `SparsePosterior`.
        """
        triangle = jnp.linalg.qr(self.times_root(axes).T, mode="r").T
        triangle *= jnp.sign(jnp.diag(triangle))
        return centre + axes @ self.mean, jnp.log(jnp.diag(triangle)), jnp.tril(triangle, -1)


@jax.jit
def _whitened(rows: _LeastSquares, kernel: Kernel, at: _Variables, a: Any, variance: Any) -> Any:
    """Reparametrise a sparse GP's weights v so that the least-squares posterior is N(0, I).

    Returns `axes` and `centre`, with v = centre + axes·w, then the prior's mean and precisions in
    w, and the slopes and offsets that give the rows' predictions `a`·v from w.
    """
    information, pull = rows.normal_equations(kernel, at, a, variance)
    values, vectors = jnp.linalg.eigh(information)
    variances = 1 / (1 + jnp.maximum(values[::-1], 0))
    axes = vectors[:, ::-1] * jnp.sqrt(variances)
    centre = axes @ (pull @ axes)
    return axes, centre, (-pull @ axes, variances), (a @ axes, a @ centre)
