"""The search for a prior on the grid, and for inducing points.

It minimises the bound over continuous hyperparameters and rounds them in turn, letting the others
adapt. The posterior meanwhile is that of least squares, which follows a change of the kernel at
once. Nothing that the search computes enters a certificate.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import capacity
from pbjax.certificates._claim import Claim, Evidence
from pbjax.models._fitting import pad_to
from pbjax.models.gp._grid import MEAN_STEP, Steps
from pbjax.models.gp._kernel import LEAST_JITTER, Kernel, Projection, conditional, moments
from pbjax.models.gp._losses import SIGN, Loss
from pbjax.models.gp._posterior import Process, kernel_of
from pbjax.optimize import minimize

_MOST_ROWS, _STEPS = 4096, 40
_MOST_NATS = 300  # of the charge for the columns, so that its share of δ stays a float
_OUTLIER = 6  # spreads, beyond which least squares does not follow a target
# A column's own length or warp is kept if it is at least so many steps. Each rule is tried.
_THRESHOLDS = (0.5, 0.9, 1.5, math.inf)
_OWN = ("lengths", "warps")  # the hyperparameters of which each column has its own


class LeastSquares(NamedTuple):
    """Gaussian observations of (f − the prior's mean)/amplitude, with their deviation."""

    targets: Any
    noise: Any

    def precisions(self, projection: Projection, counts: Any) -> Any:
        """`counts` is what each row counts for. The jitter keeps a far row from swamping others."""
        return counts / (self.noise**2 + LEAST_JITTER * projection.variance)


class Found(NamedTuple):
    """A point of the grid, and a start for the posterior on all rows."""

    steps: Steps
    inducing: np.ndarray
    start: LeastSquares


class _Point(NamedTuple):
    """All that the search moves. The first four are as in `Steps`.

    Attributes:
        level: The prior's mean, in spreads from the targets' centre.
        moves: Those of the inducing points, in each column's spread.
        log_noise: That of least squares, in spreads.
        gain: What its targets are multiplied by.
        shift: That of the posterior's mean from least squares, in its own deviations.
    """

    length: Any
    lengths: Any
    warps: Any
    amplitude: Any
    level: Any
    moves: Any
    log_noise: Any
    gain: Any
    shift: Any


class _Task(NamedTuple):
    """All that stays fixed. Rows and columns are padded with zeros, to share compiled code.

    Attributes:
        amplitude: The declared prior's, like `kernel` and `mean`.
        centre: That of the targets, like `spread`.
        units: Each column's spread.
    """

    kernel: Kernel
    amplitude: Any
    mean: Any
    loss: Loss
    X: Any
    y: Any
    counts: Any
    centre: Any
    spread: Any
    inducing: Any
    units: Any
    n: Any
    delta: Any

    def steps(self, point: _Point) -> Steps:
        amplitude, mean = self.amplitude_and_mean(point)
        steps = (mean - self.mean) / (MEAN_STEP * amplitude)
        return Steps(point.length, point.lengths, point.warps, point.amplitude, steps)

    def amplitude_and_mean(self, point: _Point) -> tuple[Any, Any]:
        return self.amplitude * 2.0**point.amplitude, self.centre + self.spread * point.level

    def least_squares(self, point: _Point, y: Any) -> LeastSquares:
        scale = self.spread / self.amplitude_and_mean(point)[0]
        most = (math.inf if self.loss.is_clipped else _OUTLIER) * self.spread
        targets = point.gain * ((y - self.centre).clip(-most, most) / self.spread) - point.level
        return LeastSquares(scale * targets, scale * math.e**point.log_noise)


def search(
    X: np.ndarray,
    y: np.ndarray,
    counts: np.ndarray,
    *,
    n: float,
    delta: float,
    loss: Loss,
    prior: Process,
    learned: Collection[str],
    inducing: int,
) -> Found:
    """The best point that was found, with this many inducing points or else all the rows.

    Args:
        counts: What each row counts for. The rows of a group count 1 in all.
        n: The sample size of the bound that is minimised.
        learned: The hyperparameters that may move.
    """
    order, columns = np.random.default_rng(0).permutation(len(y)), X.shape[1]
    rows = order[:_MOST_ROWS]
    scaled = counts[rows] * (counts.sum() / counts[rows].sum())
    task = _task(X[rows], y[rows], scaled, n, delta, loss, prior, inducing)
    free = {"moves", "log_noise", "gain", "shift", *learned, *["level"] * ("mean" in learned)}

    def descend(point: _Point, fixed: Collection[str]) -> tuple[float, _Point]:
        """The least objective and its point, with these names held where they are on the grid."""
        own = Steps(0, point.lengths[:columns], point.warps[:columns], 0, 0)
        charge = -sum(math.log(max(own.weight(name), 1e-300)) for name in _OWN if name in fixed)
        if charge > _MOST_NATS:
            return math.inf, point
        mask = _Point(*(name in free and name not in fixed for name in _Point._fields))
        with float64():
            # NumPy's scalars are strongly typed, so every call shares one compilation.
            arguments = jax.tree.map(np.asarray, (task, point, mask, float(charge)))
            value, point = jax.tree.map(np.asarray, _descend(*arguments))
        return float(np.nan_to_num(value, nan=np.inf)), point

    fixed: list[str] = []
    best = shared = descend(_start(task, learned), [name for name in _OWN if name in free])
    if free & set(_OWN):
        # Idle columns drive the shared length up, to where the function is nearly linear and has
        # no slope back. So once the columns have their own lengths, all else starts again too.
        apart = descend(shared[1], fixed)[1]
        starts = [apart, *[_start(task, learned, apart.lengths)] * ("lengths" in free)]
        best = min((descend(start, fixed) for start in starts), key=_value)
    for name in (name for name in _OWN if name in free):
        fixed.append(name)
        rounded = [best[1]._replace(**{name: k}) for k in _roundings(getattr(best[1], name))]
        best = min((descend(point, fixed) for point in rounded), key=_value)
    point = min(shared, best, key=_value)[1]
    for name in ("length", "amplitude"):
        fixed.append(name)
        point = descend(point._replace(**{name: np.round(getattr(point, name))}), fixed)[1]

    mean = np.round(task.steps(point).mean) if "mean" in learned else 0
    steps = Steps(
        point.length, point.lengths[:columns], point.warps[:columns], point.amplitude, mean
    )
    point = point._replace(level=(steps.prior(prior).mean - task.centre) / task.spread)
    moved = (task.inducing + task.units * point.moves)[:, :columns]
    points = X if inducing >= len(X) else np.vstack([moved, X[order[len(moved) : inducing]]])
    return Found(steps, points, task.least_squares(point, y))


def _task(
    X: np.ndarray,
    y: np.ndarray,
    counts: np.ndarray,
    n: float,
    delta: float,
    loss: Loss,
    prior: Process,
    inducing: int,
) -> _Task:
    rows, columns = capacity(len(y), 256), 16 * -(-X.shape[1] // 16)
    kernel, padding = kernel_of(prior, X.shape[1]), (0, columns - X.shape[1])
    moving = min(inducing, 32 if rows <= 256 else 64 if rows <= 1024 else 128)
    centre, spread = _centre_and_spread(y, loss)
    return _Task(
        kernel=Kernel(
            kernel.name, np.pad(kernel.length, padding, "edge"), np.pad(kernel.warp, padding)
        ),
        amplitude=prior.amplitude,
        mean=prior.mean,
        loss=loss,
        X=pad_to(X, rows, columns),
        y=np.pad(y, (0, rows - len(y)), "edge"),
        counts=pad_to(counts, rows),
        centre=centre,
        spread=spread,
        inducing=pad_to(X[np.arange(moving) % len(X)], moving, columns),
        units=pad_to(_spreads(X), columns),
        n=float(n),
        delta=delta,
    )


def _spreads(X: np.ndarray) -> np.ndarray:
    """About each column's deviation, whatever lies in its outer twentieths."""
    low, high = np.quantile(X / 4, [0.05, 0.95], axis=0)
    return 1.2 * (high - low)


def _centre_and_spread(y: np.ndarray, loss: Loss) -> tuple[float, float]:
    if loss.name == SIGN:
        return 0.0, 1.0
    if loss.is_clipped:
        shares = (y - loss.low) / loss.width
        return loss.low + loss.width * shares.mean(), loss.width * max(shares.std(), 1e-3)
    centre = float(np.quantile(y, 0.5, method="lower"))
    return centre, max(float(np.quantile(abs(y - centre), 0.68, method="lower")), loss.width)


def _start(task: _Task, learned: Collection[str], lengths: Any = 0.0) -> _Point:
    """A prior of the size of the data, as far as it may be learned, with these own lengths."""
    relative = np.minimum(task.units / (task.kernel.length * 2.0**lengths), 1e100)
    size = float(np.linalg.norm(relative)) or 1.0
    moved = {
        "length": 2 * math.log2(size),
        "amplitude": math.log2(task.spread) - math.log2(task.amplitude),
    }
    return _Point(
        **{name: value if name in learned else 0.0 for name, value in moved.items()},
        lengths=lengths + np.zeros(len(task.units)),
        warps=np.zeros(len(task.units)),
        level=0.0 if "mean" in learned else (task.mean - task.centre) / task.spread,
        moves=np.zeros_like(task.inducing),
        log_noise=0.0,
        gain=1.0,
        shift=np.zeros(len(task.inducing)),
    )


def _value(found: tuple[float, _Point]) -> float:
    return found[0]


def _roundings(steps: np.ndarray) -> np.ndarray:
    """The different ways to round the columns' own steps."""
    return np.unique([np.round(steps) * (abs(steps) >= least) for least in _THRESHOLDS], axis=0)


@jax.jit
def _descend(task: _Task, start: _Point, mask: _Point, charge: Array) -> tuple[Array, _Point]:
    """The least objective and its point, moving only what `mask` marks.

    The columns' own steps pay a smooth charge while they move, and `charge` once they are fixed.
    """
    flat, unravel = ravel_pytree(start)
    may_move = ravel_pytree(jax.tree.map(jnp.full_like, start, mask))[0] > 0

    def point_at(vector: Array) -> _Point:
        return unravel(jnp.where(may_move, vector, flat))

    def objective(vector: Array) -> Array:
        steps = task.steps(point := point_at(vector))
        steps = steps._replace(lengths=mask.lengths * steps.lengths, warps=mask.warps * steps.warps)
        return _objective(task, point, charge + steps.smooth_charge())

    fit = minimize(objective, flat, steps=_STEPS, tol=1e-2)
    return fit.value, point_at(fit.params)


def _objective(task: _Task, point: _Point, charge: Array) -> Array:
    inducing = task.inducing + task.units * point.moves
    projection = task.steps(point).kernel(task.kernel).project(inducing, task.X, LEAST_JITTER)
    start = task.least_squares(point, task.y)
    weighted = projection.coordinates.T * start.precisions(projection, task.counts)
    mean, root = conditional(weighted @ projection.coordinates, weighted @ start.targets)
    mean += root @ point.shift
    kl = (mean @ mean + jnp.sum(root**2) - len(mean)) / 2 - jnp.sum(jnp.log(jnp.diag(root)))

    amplitude, level = task.amplitude_and_mean(point)
    centres, deviations = moments(projection, mean, root)
    losses = task.loss.expected(level + amplitude * centres, amplitude * deviations, task.y)
    risk = task.counts @ losses / jnp.sum(task.counts)
    return Claim(n=task.n).objective(Evidence(risk, kl + charge), task.delta)
