"""`PACBayesClassifier(prior="origin")`: the prior learns from no label, and the posterior from all.

A few reserved rows give a spectrum of features, and short training runs pick its scaling and width.
The posterior is then tuned together with the listed `Settings`. A loss with a margin may not depend
on what is trained, so the variances train freely only at a margin of 0.
"""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import helmert

from pbjax._jaxpr.compilation import jit_by_size
from pbjax.certificates import Claim, Evidence, Ledger
from pbjax.models._encoding import Encoder
from pbjax.models._fitting import pad_to, rounded_size
from pbjax.models.linear._classifier import Classification, ClassifierSettings, Component, numbered
from pbjax.models.linear._losses import margin_losses, row_losses
from pbjax.models.linear._spectrum import (
    ROWS_AT_ONCE,
    WIDTHS,
    ClassWeights,
    Scaling,
    SpectralMachine,
    Spectrum,
    Width,
    scalings_to_try,
)
from pbjax.optimize import minimize
from pbjax.posteriors import Gaussian
from pbjax.problems import Listed, Problem, Rows, Tuned, search_lists

_PRIOR = Gaussian(0.0)  # of the weights, once the features are multiplied by their units
_DECAYS, _INTERCEPTS, _PRECISIONS, _MARGINS = (-0.5, 3.5), (-5, -1), (3, 24), (1, 3.5)
_MIXED = 16  # features that may covary
_TOLERANCE = 2e-3


class Settings(NamedTuple):
    """The hyperparameters of the prior and the loss. Training starts from the defaults.

    Attributes:
        decay: Under the prior, a feature's standard deviation is exp(e^decay × level),
            where the level is its scaled log eigenvalue.
        intercept: The log standard deviation of the constant feature.
        precision: A weight's variance is 1/(1 + e^precision × its feature's prior variance).
        margin: θ, in standard deviations of the score.
    """

    decay: Any = 1.0
    intercept: Any = -1.5
    precision: Any = 7.0
    margin: Any = 0.0

    def log_units(self, levels: Any) -> Any:
        """The log prior standard deviation of the intercept and of each feature's weight.

        `levels` are the features' scaled log eigenvalues, in NumPy or JAX.
        """
        xp = levels.__array_namespace__()
        return xp.append(self.intercept, xp.exp(self.decay) * levels)


class _Size(NamedTuple):
    """Limits on one training run's size. `scores` is the limit on rows × classes."""

    landmarks: int
    features: int
    rows: int
    scores: int
    steps: int


_SEARCH = _Size(landmarks=512, features=128, rows=6000, scores=1 << 15, steps=60)
_FINAL = _Size(landmarks=2048, features=512, rows=1 << 16, scores=1 << 21, steps=200)


class _Batch(NamedTuple):
    """The rows to train on, in float32, with each one's share of the mean over examples."""

    features: Any
    remainder: Any
    labels: Any
    shares: Any
    levels: Any

    @jax.jit
    def risk(self, weights: ClassWeights, at: Settings) -> Array:
        """The Gibbs margin loss at hyperparameters `at`, or past two classes an upper bound."""
        units = jnp.exp(at.log_units(self.levels))
        scores = weights.standard_scores(units, self.features, self.remainder)
        return self.shares @ margin_losses(scores, self.labels, at.margin)

    @jax.jit
    def posterior(self, guess: Array, moves: ClassWeights, free: Any, at: Settings) -> ClassWeights:
        """Convert the optimiser's variables `moves` to a posterior over the classifier's weights.

        They are offsets from the mean `guess` and from the covariance that the hyperparameters `at`
        imply, rescaled to suit gradient descent. If `free` is 0, that covariance stays fixed.
        """
        step = free * max(1, guess.shape[1]) ** -0.5  # what all classes share has a larger gradient
        log_scale = -jax.nn.softplus(at.precision + 2 * at.log_units(self.levels)) / 2
        log_scale += 0.7 * step * moves.log_scale
        mean = (guess + moves.mean) * jnp.exp(log_scale)[:, None]
        return ClassWeights(mean, log_scale, step * moves.mixing)

    @jit_by_size(100, static_argnums=1)
    def first_guess(self, classes: int, at: Settings) -> tuple[Array, ClassWeights]:
        """Return an initial posterior mean, and zero offsets from it for the optimiser to train.

        The mean follows the classes' correlations with the features, in units of each weight's
        posterior standard deviation. At a mean of 0 the loss would be flat.
        """
        targets = self.shares[:, None] * jax.nn.one_hot(self.labels, classes) @ helmert(classes).T
        shrinkage = jax.nn.sigmoid(at.precision + 2 * at.log_units(self.levels)) + 1e-3
        guess, size = self.features.T @ targets * shrinkage[:, None], len(shrinkage)
        zeros = ClassWeights(*map(jnp.zeros, (guess.shape, size, [min(size, _MIXED)] * 2)))
        weights, units = self.posterior(guess, zeros, 0, at), jnp.exp(at.log_units(self.levels))
        norms = jnp.linalg.norm(weights.standard_scores(units, *self[:2]), axis=1)
        length = (1 + at.margin) * math.sqrt(2 * math.log(classes + 1))
        return guess * length / (self.shares @ norms + 1e-6), zeros


@dataclasses.dataclass(frozen=True)
class Plan:
    """How the data are split between a zero-mean prior's covariance and the bound.

    Attributes:
        rows: The bound's rows, labelled by position in `classes`.
        seen: The encoded inputs that shape the prior. If None, the prior is isotropic.
    """

    settings: ClassifierSettings
    rows: Rows
    classes: np.ndarray
    encoder: Encoder
    seen: np.ndarray | None
    ledger: Ledger

    @property
    def step(self) -> float:
        """The learning rate of the prior's hyperparameters, small as each affects every weight."""
        return 0.15 * max(1, len(self.classes) - 1) ** -0.5 * min(1, (4000 / self.rows.n) ** 0.25)

    def features(self, scaling: Scaling, width: Width, size: _Size) -> "Features":
        """Compute a kernel's eigenfeatures on the training rows, padded to share compiled code."""
        landmarks, is_round = self.seen, self.seen is None
        if landmarks is None:
            landmarks = self.encoder(self.rows.thinned(size.landmarks).data[0])
        count = min(size.features, rounded_size(max(64, 2 * math.isqrt(self.rows.n))))
        kernel = self.settings.kernel, scaling, width
        spectrum = Spectrum.of(landmarks[: size.landmarks], *kernel, count, is_round)
        rows = self.rows.thinned(min(size.rows, max(2048, size.scores // len(self.classes))))
        (inputs, labels), length = rows.data, rounded_size(len(rows))
        features = np.ones((length, 1 + len(spectrum.levels)), np.float32)
        remainder = np.zeros(length, np.float32)
        for block in np.array_split(np.arange(len(rows)), -(-len(rows) // ROWS_AT_ONCE)):
            features[block], remainder[block] = spectrum(self.encoder(inputs[block]))
        shares, levels = np.float32(pad_to(rows.weights, length)), np.float32(spectrum.levels)
        batch = _Batch(features, remainder, pad_to(labels, length), shares, levels)
        return Features(self, spectrum, jax.device_put(batch))


class Features(NamedTuple):
    """A kernel's eigenfeature map, with the data split and the training rows' features."""

    plan: Plan
    spectrum: Spectrum
    batch: _Batch

    def problem(self, at: Settings) -> Problem:
        """Build the `Problem` for the weights' posterior, at hyperparameters `at`.

        The caller must pay in δ for choosing `at`. Training uses the float32 batch, but the
        certificate uses all rows, and the same scores as prediction.
        """

        def measure(weights: ClassWeights, rows: Rows) -> Evidence:
            scores = self.machine(weights, at).scores(rows.data[0])
            losses = row_losses(scores, rows.data[1], at.margin, jointly=True)
            return Evidence(min(1, rows.weights @ losses))

        return Problem.from_statistics(
            measure,
            _PRIOR,
            n=self.plan.rows,
            surrogate=lambda weights, _: Evidence(self.batch.risk(weights, at)),
            delta=self.plan.ledger,
            **self.plan.settings.wording(self.plan.rows, at.margin),
        )

    def machine(self, weights: ClassWeights, at: Settings) -> SpectralMachine:
        """Build the float64 classifier for the posterior `weights` at the settings `at`."""
        units = np.exp(at.log_units(self.spectrum.levels))
        wide = ClassWeights(*(np.asarray(x, np.float64) for x in weights))
        return SpectralMachine(self.plan.encoder, self.spectrum, units, wide)

    def tuned(self, start: Settings, free: float, decay_step: float = 1) -> Tuned:
        """Train a posterior jointly with hyperparameters from finite grids, paid for in δ.

        If `free` is 1, the posterior's covariance is trained freely and the margin is 0. If it is
        0, the variances and the margin come from the grids. Both share one compiled program.
        """
        steps = Settings(decay_step, intercept=3, precision=3, margin=1)._asdict()
        lists = {
            name: Listed(values, start=getattr(start, name), unit=steps[name] * self.plan.step)
            for name, values in _lists(self.plan).items()
        }
        guess, zeros = self.batch.first_guess(len(self.plan.classes), start)

        def build(**listed: Any) -> Problem:
            at = Settings(**listed)
            return self.problem(at._replace(margin=(1 - free) * at.margin))

        def coordinates(point: tuple[ClassWeights, Array], **listed: Any) -> ClassWeights:
            at, trained = Settings(**listed), start.precision + 3 * self.plan.step * point[1]
            at = at._replace(precision=free * trained + (1 - free) * at.precision)
            return self.batch.posterior(guess, point[0], free, at)

        options: Any = {"steps": _FINAL.steps, "tol": _TOLERANCE, "progress": False}
        return search_lists(build, lists, (zeros, 0.0), coordinates=coordinates, **options)

    def cost(self, found: Tuned) -> float:
        """Score a run by its bound plus its mean classifier's training error, to compare runs.

        The error is included because a slightly lower bound can cost much accuracy.
        """
        machine = self.machine(found.posterior, Settings(**found.settings))
        features, remainder, labels, shares, _ = jax.device_get(self.batch)
        scores = machine.weights.standard_scores(machine.units, features, remainder)
        return shares @ (scores.argmax(axis=1) != labels) - math.expm1(-found.value)


def train_from_origin(rows: Rows, settings: ClassifierSettings) -> Classification:
    """Train and certify a linear or kernel classifier whose prior has mean 0.

    The hyperparameters are picked from fixed grids, and the bound pays for that choice.
    """
    plan = _plan(rows, settings)
    start = Settings(decay=0.0) if plan.seen is None else Settings()
    features = _best_features(plan, start)
    best = features.tuned(start, free=1.0)
    if settings.predictor == "deterministic":
        precision = start.precision + 3 * plan.step * float(best.variables[1]) + 3
        precision = float(np.clip(precision, *_lists(plan)["precision"][[0, -1]]))
        start = Settings(**best.settings)._replace(precision=precision, margin=2.0)
        # One run keeps the Gibbs posterior's decay, by steps that are too short to move it.
        steps = [1.0] if plan.seen is None else [1e-9, 1.0]
        found = [features.tuned(start, 0.0, step) for step in steps]
        best = min(best, *found, key=features.cost)
    prior = ClassWeights(*map(np.zeros_like, best.posterior))
    kept = best.problem.certified(best.posterior, untrained=prior)
    machine = features.machine(kept.posterior, Settings(**best.settings))
    return Classification.of([Component(machine, plan.classes, share=1.0)], kept)


def _plan(rows: Rows, settings: ClassifierSettings) -> Plan:
    """Reserve rows to build the prior on, unless unlabelled rows or known ranges and classes do."""
    ledger, seen, labels = Ledger.of(settings.delta), settings.unlabelled, rows.data[1]
    if seen is None and (settings.ranges is None or settings.classes is None):
        size, weight = _rows_to_reserve(rows, for_classes=settings.classes is None)
        ledger = ledger if weight == 1 else ledger.weighted("reserve", weight)
        reserved, rows = rows.examples(0, size), rows.examples(size)
        seen, labels = reserved.thinned(_FINAL.landmarks).data[0], reserved.data[1]
    shown: Any = None if seen is None else seen[: _FINAL.landmarks]
    (encoder,), classes = settings.encoders(shown, ["standard"]), settings.known_classes(labels)
    encoded = None if shown is None else encoder(shown)
    return Plan(settings, numbered(rows, classes), classes, encoder, encoded, ledger)


def _rows_to_reserve(rows: Rows, *, for_classes: bool) -> tuple[int, float]:
    """Return how many examples to set aside for the prior (about a tenth), and that size's δ share.

    A class that these examples lack is never predicted. With `for_classes`, the number grows by
    half while such classes hold over 1% of the rest. A union bound over sizes pays for that.
    """
    size = max(1, min(rows.n // 4, 25), min(rounded_size(rows.n // 11), _FINAL.landmarks))
    weight = 0.9 if for_classes else 1.0
    while for_classes and (larger := math.ceil(1.5 * size)) <= rows.n // 2:
        reserved, rest = rows.examples(0, size), rows.examples(size)
        if rest.weights @ ~np.isin(rest.data[1], reserved.data[1]) <= 0.01:
            break
        size, weight = larger, min(weight, 0.1) / 2
    return size, weight


def _lists(plan: Plan) -> dict[str, np.ndarray]:
    """The candidate values of each hyperparameter. More examples pay for a finer grid."""
    fineness = plan.rows.n**0.25
    lists = {
        "decay": np.linspace(*_DECAYS, math.ceil(1.1 * fineness)),
        "intercept": np.linspace(*_INTERCEPTS, 3),
        "precision": np.linspace(*_PRECISIONS, math.ceil(2 * fineness)),
        "margin": np.append(0, np.linspace(*_MARGINS, math.ceil(0.6 * fineness))),
    }
    if plan.seen is None:  # the features come from the bound's rows, and may shape nothing
        lists |= {"decay": np.zeros(1), "precision": np.array([-100.0])}
    return dict([*lists.items()][: 2 if plan.settings.predictor == "gibbs" else 4])


def _best_features(plan: Plan, start: Settings) -> Features:
    """Pick the input scaling and kernel width by short training runs, and build the features."""
    kernel, ones = plan.settings.kernel, np.ones(len(plan.encoder.gain))
    scalings = [Scaling(ones, 0 * ones, np.zeros((len(ones), 0)))]
    if plan.seen is not None and plan.settings.ranges is None:
        scalings = scalings_to_try(kernel, plan.encoder, plan.seen)
    # The round prior is the kernel's own process, which a graph does not have.
    widths = [Width(w.gamma) if plan.seen is None else w for w in WIDTHS[kernel]]
    ledger = plan.ledger.charging({"scaling": len(scalings), "width": len(widths)})
    delta = ledger.charging({name: len(x) for name, x in _lists(plan).items()}).delta()
    step = plan.step * np.array([plan.seen is not None, 3, 3])  # the round prior has its own decay
    sizes = step, float(plan.rows.n), max(1e-30, delta)  # within float32

    def objective(pair: tuple[Scaling, Width]) -> float:
        batch = plan.features(*pair, _SEARCH).batch
        return np.nan_to_num(_short_run(batch, len(plan.classes), start, *sizes), nan=np.inf)

    pairs = [*itertools.product(scalings, widths)]
    scaling, width = min(pairs, key=objective) if len(pairs) > 1 else pairs[0]
    return dataclasses.replace(plan, ledger=ledger).features(scaling, width, _FINAL)


@jit_by_size(10_000, static_argnums=1)
def _short_run(
    batch: _Batch, classes: int, start: Settings, step: Any, n: Any, delta: Any
) -> Array:
    """Train a Gibbs posterior briefly, and return its objective. Jitted, as it runs often."""
    guess, zeros = batch.first_guess(classes, start)

    def objective(point: tuple[ClassWeights, Array]) -> Array:
        decay, intercept, precision = jnp.array(start[:3]) + step * point[1]
        at = Settings(decay.clip(*_DECAYS), intercept.clip(*_INTERCEPTS), precision)
        weights = batch.posterior(guess, point[0], 1, at)
        return Claim(n=n).objective(Evidence(batch.risk(weights, at), weights.kl(_PRIOR)), delta)

    return minimize(objective, (zeros, jnp.zeros(3)), steps=_SEARCH.steps, tol=_TOLERANCE).value
