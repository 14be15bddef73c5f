"""From rows and a loss to a certified posterior: search the grid, train, and certify."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._jaxpr.compilation import compile_for
from pbjax._numerics.checks import count, one_of
from pbjax._numerics.precision import float64
from pbjax._rows import Counted, Rows
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._claim import Rounding, certify_tightest
from pbjax.certificates._theorems import PREDICTORS, Bound
from pbjax.models.gp._grid import HYPERPARAMETERS
from pbjax.models.gp._kernel import LEAST_JITTER, Kernel, Projection
from pbjax.models.gp._losses import FACTORS, Loss
from pbjax.models.gp._posterior import (
    Process,
    SparsePosterior,
    in_blocks,
    kernel_of,
    require_process,
)
from pbjax.models.gp._search import Found, LeastSquares, search
from pbjax.models.linear._regressor import POWERS
from pbjax.predictors import Predictor
from pbjax.problems import Problem

INDUCING = 256
_CORRELATED = 64  # the best determined directions, among which the covariance is wholly free
_STEPS, _SMALL = 100, 512


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """What is declared before the rows are seen.

    Attributes:
        prior: The centre of the grid.
        learned: The hyperparameters that may move on it.
        theorems: The inequalities, of which the tightest certifies.
    """

    loss: Loss
    prior: Process
    learned: Collection[str]
    inducing: int
    predictor: str
    delta: float
    theorems: Sequence[Bound] = (bounds.seeger,)
    choices: Mapping[str, int] | None = None
    assumptions: Sequence[str] = ()

    def __post_init__(self) -> None:
        require_process(self.prior)
        one_of("predictor", self.predictor, PREDICTORS)


def train_and_certify(
    X: np.ndarray, y: np.ndarray, rows: Rows, settings: Settings
) -> tuple[SparsePosterior, Certificate]:
    """The posterior that minimises the bound, and the certificate of the declared predictor."""
    posterior, ledger = train(X, y, rows, settings)
    return posterior, _certificate(posterior, X, y, rows, ledger, settings)


def train(
    X: np.ndarray, y: np.ndarray, rows: Rows, settings: Settings
) -> tuple[SparsePosterior, Ledger]:
    """The posterior that minimises the bound, and the ledger that has paid for its prior.

    With suspected copies that is the bound on the originals, which is the looser.
    """
    ledger = Ledger.of(settings.delta, choices=settings.choices)
    ledger = ledger.charging({"bound": len(settings.theorems)})
    n = rows.countings[-1].n
    found = search(
        X,
        y,
        n * rows.weights,
        n=_searched_size(n, settings.predictor),
        delta=ledger.delta(),
        loss=settings.loss,
        prior=settings.prior,
        learned=settings.learned,
        inducing=count("inducing", settings.inducing),
    )
    for name in HYPERPARAMETERS:
        if name in settings.learned or np.any(getattr(found.steps, name)):
            ledger = ledger.weighted(f"prior's {name}", found.steps.weight(name))
    prior = found.steps.prior(settings.prior)
    return _trained(prior, found, X, y, rows, settings.loss, ledger), ledger


def _searched_size(n: int, predictor: str) -> float:
    """The n for which the prior is chosen.

    On a small sample a constant function can have a slightly better bound than one that predicts
    far better. If the mean is to predict, each example then counts up to twice.
    """
    return max(n, min(2 * n, _SMALL)) if predictor == "deterministic" else n


class _Moves(NamedTuple):
    """A Gaussian, in coordinates where that of least squares is standard normal.

    L-BFGS needs few steps there. The prior is then diagonal, with its own mean and precisions.
    """

    mean: Any
    log_scale: Any
    lower: Any

    def times_root(self, features: Array) -> Array:
        """features·T, where TTᵀ is the covariance."""
        mixed = features[:, : len(self.lower)] @ jnp.tril(self.lower, -1)
        scaled = features * jnp.exp(self.log_scale)
        return scaled + jnp.pad(mixed, [(0, 0), (0, len(self.mean) - len(self.lower))])

    def kl(self, prior: tuple[Array, Array, Array]) -> Array:
        """With the ledger's charge in nats, which weighs on the bound as a KL does."""
        mean, precisions, charge = prior
        squares = (self.mean - mean) ** 2 + jnp.exp(2 * self.log_scale)
        mixed = precisions[: len(self.lower)] @ jnp.sum(jnp.tril(self.lower, -1) ** 2, axis=1)
        own = precisions * squares - 1 - jnp.log(precisions) - 2 * self.log_scale
        return (jnp.sum(own) + mixed) / 2 + charge


def _trained(
    prior: Process,
    found: Found,
    X: np.ndarray,
    y: np.ndarray,
    rows: Rows,
    loss: Loss,
    ledger: Ledger,
) -> SparsePosterior:
    """With the prior and the inducing points fixed, this is a linear model on fixed features."""
    kernel, inducing, p = kernel_of(prior, X.shape[1]), found.inducing, len(found.inducing)
    projection = in_blocks(lambda rows: _project(kernel, inducing, rows), X)
    # As arrays these are arguments of the compiled code, which then serves other priors too.
    level, amplitude, sizes = np.array([prior.mean]), np.array([prior.amplitude]), _as_arrays(loss)

    def losses(moves: _Moves, rows: tuple[Array, ...]) -> Array:
        features, centres, residual, y = rows
        deviations = jnp.sqrt(residual + jnp.sum(moves.times_root(features) ** 2, axis=1))
        means = level + amplitude * (centres + features @ moves.mean)
        return sizes.expected(means, amplitude * deviations, y)

    with float64():
        axes, centre, moved_prior, features, centres = _whitened(
            projection, found.start, rows.countings[-1].n * rows.weights
        )
        data = rows.with_data((features, centres, projection.residual, y))
        charged = *moved_prior, jnp.log(ledger.total / ledger.delta())
        problem = Problem.exact(losses, data, charged, delta=ledger.total)
        unmoved = _Moves(np.zeros(p), np.zeros(p), np.zeros((min(p, _CORRELATED),) * 2))
        moves = problem.train(unmoved, steps=_STEPS, progress=False).params
        mean, log_scale, lower = map(np.asarray, _law(axes, centre, moves))
    return SparsePosterior(prior, inducing, mean, log_scale, lower, LEAST_JITTER)


def _as_arrays(loss: Loss) -> Loss:
    return jax.tree.map(lambda size: np.array([size]), loss)


@jax.jit
def _project(kernel: Kernel, inducing: Array, X: Array) -> Projection:
    return kernel.project(inducing, X, LEAST_JITTER)


@jax.jit
def _whitened(projection: Projection, start: LeastSquares, counts: Array) -> tuple[Any, ...]:
    """The coordinates of `_Moves`: v = centre + axes·w. Then the prior and the rows in them."""
    a = projection.coordinates
    weighted = a.T * start.precisions(projection, counts)
    values, vectors = jnp.linalg.eigh(weighted @ a)
    variances, vectors = 1 / (1 + jnp.maximum(values[::-1], 0)), vectors[:, ::-1]
    axes = vectors * jnp.sqrt(variances)
    offset = (weighted @ start.targets) @ axes
    centre = axes @ offset
    return axes, centre, (-offset, variances), a @ axes, a @ centre


@jax.jit
def _law(axes: Array, centre: Array, moves: _Moves) -> tuple[Array, Array, Array]:
    """The arrays of a `SparsePosterior`."""
    triangle = jnp.linalg.qr(moves.times_root(axes).T, mode="r").T
    triangle *= jnp.sign(jnp.diag(triangle))
    return centre + axes @ moves.mean, jnp.log(jnp.diag(triangle)), jnp.tril(triangle, -1)


def _certificate(
    posterior: SparsePosterior,
    X: np.ndarray,
    y: np.ndarray,
    rows: Rows,
    ledger: Ledger,
    settings: Settings,
) -> Certificate:
    """From the finished posterior alone, by the very code with which it predicts."""
    loss, marginals = settings.loss, in_blocks(posterior.marginals, X)
    quantity = loss.quantity(grouped=rows.groups is not None)
    sizes, highest = _as_arrays(loss), quantity.range[1]

    def squares(_posterior: SparsePosterior, rows: tuple[Array, Array, Array]) -> Array:
        return highest**2 * sizes.moment(*rows, 2 * POWERS[loss.name])

    def certify(counted: Counted) -> Certificate:
        with float64():
            part = rows.with_data((*marginals, y)).take(counted.rows)
            part.copies = part.is_original = None  # so that the problem counts every one
            problem = Problem.exact(
                lambda _, rows: highest * sizes.expected(*rows),
                part,
                posterior.prior,
                loss_range=quantity.range,
                squares=None if settings.theorems[-1] is bounds.seeger else squares,
                bound=settings.theorems[-1],
                assumptions=settings.assumptions,
            )
            measured = compile_for(lambda: problem.measure(posterior))()
        claim = measured._claim.but(quantity=quantity, rounding=_rounding(posterior))
        if settings.predictor == "deterministic":
            factor = 1.0 if loss.is_clipped else FACTORS[loss.name]  # a clipped loss is convex
            claim = claim.but(
                predictor=Predictor(
                    "deterministic", factor=factor, uses="average" if loss.is_clipped else "mean"
                )
            )
        claims = [claim.but(bound=bound) for bound in settings.theorems]
        return certify_tightest(claims, measured._evidence, ledger)

    return rows.certified(certify)


def _rounding(posterior: SparsePosterior) -> Rounding:
    """A loss in [0, 1] moves by no more than f(x) does, in units of its own deviation.

    The kernel's rounding moves it by about 10⁻¹⁴/jitter for each unit of the mean's length. Adding
    the prior's mean moves it by that number's last digit.
    """
    prior, p = posterior.prior, len(posterior.mean)
    of_kernel = 1e-14 / posterior.jitter * (10 + float(np.linalg.norm(posterior.mean)))
    least_deviation = prior.amplitude * (posterior.jitter / (1 + p)) ** 0.5
    return Rounding(1e-9, 4 * (of_kernel + 2.0**-52 * abs(prior.mean) / least_deviation), 1e-9)
