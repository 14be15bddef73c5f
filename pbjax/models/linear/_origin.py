"""`PACBayesClassifier(prior="origin")`: the prior learns from no label, and the posterior from all.

A few reserved rows give a spectrum of features, and short training runs pick its scaling and width.
A Gaussian posterior is then tuned together with the listed `Settings`. For a deterministic
predictor, a draw from it is annealed.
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
from pbjax.problems import Certified, Listed, Problem, Rows, Tuned, search_lists

_PRIOR = Gaussian(0.0)  # of the weights, once the features are multiplied by their units
_DECAYS, _INTERCEPTS = (-0.5, 3.5), (-5, -1)
_MIXED = 16  # features that may covary
_TOLERANCE = 2e-3
# Annealing moves the decay and the intercept too, so its prior mixes over them and no list is paid.
_MIXING_PRIOR = Gaussian((0.0, np.array([1.3, -3.0])), (0.0, np.log([0.8, 1.5])))
_SHARPNESS = 4.2  # of the softmax that steers it, per standard deviation of a Gaussian's score
_ANNEALING_WORK = 10**11  # the most stages × rows × weights


class Settings(NamedTuple):
    """The hyperparameters of the prior and the posterior. Training starts from the defaults.

    Attributes:
        decay: Under the prior, a feature's standard deviation is exp(e^decay × level),
            where the level is its scaled log eigenvalue.
        intercept: The log standard deviation of the constant feature.
        precision: A weight's variance starts at 1/(1 + e^precision × its feature's prior variance).
    """

    decay: Any = 1.0
    intercept: Any = -1.5
    precision: Any = 7.0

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
        """The Gibbs risk at hyperparameters `at`, or past two classes an upper bound."""
        units = jnp.exp(at.log_units(self.levels))
        scores = weights.standard_scores(units, self.features, self.remainder)
        return self.shares @ margin_losses(scores, self.labels, 0.0)

    @jax.jit
    def posterior(self, guess: Array, moves: ClassWeights, at: Settings) -> ClassWeights:
        """Convert the optimiser's variables `moves` to a posterior over the classifier's weights.

        They are offsets from the mean `guess` and from the covariance that the hyperparameters `at`
        imply, rescaled to suit gradient descent.
        """
        step = max(1, guess.shape[1]) ** -0.5  # what all classes share has a larger gradient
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
        weights, units = self.posterior(guess, zeros, at), jnp.exp(at.log_units(self.levels))
        norms = jnp.linalg.norm(weights.standard_scores(units, *self[:2]), axis=1)
        length = math.sqrt(2 * math.log(classes + 1))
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
        spectrum = Spectrum(self.settings.kernel, scaling, width, is_round=is_round)
        spectrum = spectrum.fitted(landmarks[: size.landmarks], count)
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

    def problem(self, **listed: Any) -> Problem:
        """Build the `Problem` for the weights' posterior, at the `listed` hyperparameters.

        The caller must pay in δ for choosing them. Training uses the float32 batch, but the
        certificate uses all rows, and the same scores as prediction.
        """
        at = Settings(**listed)

        def measure(weights: ClassWeights, rows: Rows) -> Evidence:
            scores = self.machine(weights, at).scores(rows.data[0])
            losses = row_losses(scores, rows.data[1], 0.0, jointly=True)
            return Evidence(min(1, rows.weights @ losses))

        return Problem.from_statistics(
            measure,
            _PRIOR,
            n=self.plan.rows,
            surrogate=lambda weights, _: Evidence(self.batch.risk(weights, at)),
            delta=self.plan.ledger,
            **self.plan.settings.wording(self.plan.rows, margin=0.0),
        )

    def machine(self, weights: ClassWeights, at: Settings) -> SpectralMachine:
        """Build the float64 classifier for the posterior `weights` at the settings `at`."""
        units = np.exp(at.log_units(self.spectrum.levels))
        wide = ClassWeights(*(np.asarray(x, np.float64) for x in weights))
        return SpectralMachine(self.plan.encoder, self.spectrum, units, wide)

    def tuned(self, start: Settings) -> Tuned:
        """Train a posterior jointly with hyperparameters from finite grids, paid for in δ."""
        steps = {"decay": self.plan.step, "intercept": 3 * self.plan.step}
        lists = {
            name: Listed(values, start=getattr(start, name), unit=steps[name])
            for name, values in _lists(self.plan).items()
        }
        guess, zeros = self.batch.first_guess(len(self.plan.classes), start)

        def coordinates(point: tuple[ClassWeights, Array], **listed: Any) -> ClassWeights:
            precision = start.precision + 3 * self.plan.step * point[1]
            return self.batch.posterior(guess, point[0], Settings(**listed, precision=precision))

        options: Any = {"steps": _FINAL.steps, "tol": _TOLERANCE, "progress": False}
        return search_lists(self.problem, lists, (zeros, 0.0), coordinates=coordinates, **options)

    def annealed(self, found: Tuned) -> tuple[SpectralMachine, Certified]:
        """Anneal the weights, the decay and the intercept from a trained Gaussian, and certify."""
        at, rows, classes = Settings(**found.settings), self.plan.rows, len(self.plan.classes)
        machine = self.machine(found.posterior, at)
        mean, log_scale, _ = machine.weights

        def weights_of(hypothesis: Any) -> Array:
            units = jnp.exp(Settings(*hypothesis[1]).log_units(jnp.array(self.spectrum.levels)))
            return units[:, None] * hypothesis[0]

        def mistake(hypothesis: Any, row: Any) -> Array:
            """Whether `predict` errs, or is so near a tie that float32 features cannot tell."""
            (x, label), weights = row, weights_of(hypothesis)
            scores, doubt = x @ weights @ helmert(classes), 1e-6 * (abs(x) @ abs(weights)).sum()
            return (label < 0) | (jnp.sum(scores + doubt >= scores[label]) != 1)

        def soft_mistake(hypothesis: Any, row: Any) -> Array:
            scores = _SHARPNESS * (row[0] @ weights_of(hypothesis) @ helmert(classes))
            return 1 - jax.nn.softmax(scores) @ jax.nn.one_hot(row[1], classes)

        words: Any = self.plan.settings.wording(rows, 0.0) | {"predictor": None}
        rows = rows.with_data((machine.standard_features(rows.data[0]), rows.data[1]))
        problem = Problem(
            mistake, rows, _MIXING_PRIOR, surrogate=soft_mistake, delta=self.plan.ledger, **words
        )
        # The more that the weights have learned, the less the hyperparameters can vary under them.
        spread = min(0.1, 0.5 / math.sqrt(1 + found.posterior.kl(_PRIOR)))
        log_scales = log_scale[:, None] + 0 * mean, np.log([spread, 3 * spread])
        start = jax.tree.map(np.float32, Gaussian((mean, np.array(at[:2])), log_scales))
        work = min(len(rows), _FINAL.rows) * mean.size
        options: Any = {"stages": np.clip(_ANNEALING_WORK // work, 30, 300), "progress": False}
        kept = problem.anneal(start, key=jax.random.key(0), most_rows=_FINAL.rows, **options)
        drawn, settings = (x.astype(np.float64) for x in kept.hypothesis)
        machine = self.machine(machine.weights._replace(mean=drawn), Settings(*settings))
        # The prior's mean ties all classes, which counts as a mistake.
        return machine, dataclasses.replace(kept, untrained_bound=1.0)


def train_from_origin(rows: Rows, settings: ClassifierSettings) -> Classification:
    """Train and certify a linear or kernel classifier whose prior has mean 0.

    The hyperparameters are picked from fixed grids, and the bound pays for that choice.
    """
    plan = _plan(rows, settings)
    start = Settings(decay=0.0) if plan.seen is None else Settings()
    features = _best_features(plan, start)
    best = features.tuned(start)
    # A draw from the round prior cannot be stored, so it cannot be annealed.
    if settings.predictor == "deterministic" and plan.seen is not None and len(plan.classes) > 1:
        machine, kept = features.annealed(best)
    else:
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
    decays = np.linspace(*_DECAYS, math.ceil(1.1 * plan.rows.n**0.25))
    # The round prior's features come from the bound's rows, and may shape nothing.
    decays = np.zeros(1) if plan.seen is None else decays
    return {"decay": decays, "intercept": np.linspace(*_INTERCEPTS, 3)}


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
        decay, intercept, precision = jnp.array(start) + step * point[1]
        at = Settings(decay.clip(*_DECAYS), intercept.clip(*_INTERCEPTS), precision)
        weights = batch.posterior(guess, point[0], at)
        return Claim(n=n).objective(Evidence(batch.risk(weights, at), weights.kl(_PRIOR)), delta)

    return minimize(objective, (zeros, jnp.zeros(3)), steps=_SEARCH.steps, tol=_TOLERANCE).value
