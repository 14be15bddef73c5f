"""`PACBayesClassifier(prior="origin")`: the prior learns from no label, and the posterior from all.

A few rows' inputs give the scales and a spectrum. Small trainings pick the scaling and the
kernel's width. The winner is trained again at full size, and certified in float64.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._jaxpr.compilation import jit_by_size
from pbjax._numerics.precision import float64
from pbjax.certificates import Certificate, Ledger
from pbjax.models._encoding import Encoder, Inputs
from pbjax.models._fitting import pad_to, rounded_size
from pbjax.models._learned import certify_losses
from pbjax.models._sample import Sample
from pbjax.models.linear._classifier import Classification, ClassifierSettings, Component
from pbjax.models.linear._losses import row_losses
from pbjax.models.linear._spectral_posterior import SpectralMachine, in_blocks
from pbjax.models.linear._spectral_training import (
    NO_PRECISION,
    STANDARD_NORMAL,
    START,
    Freedom,
    Settings,
    Task,
    Variables,
    first_guess,
    settings_lists,
    train,
)
from pbjax.models.linear._spectrum import (
    WIDTHS,
    Scaling,
    Spectrum,
    Width,
    scalings_to_try,
    spectrum_of,
    unscaled,
)

_UNLABELLED = "The unlabelled rows are other rows than these, and independent of them."
_KNOWN_CLASSES = "The list of classes in y was known beforehand: any sample would give the same."


class _Size(NamedTuple):
    """The most that one training takes on. `scores` limits the rows times the classes."""

    landmarks: int
    features: int
    rows: int
    scores: int
    steps: int


_SEARCH = _Size(landmarks=512, features=128, rows=6000, scores=1 << 15, steps=60)
_FINAL = _Size(landmarks=2048, features=512, rows=1 << 16, scores=1 << 21, steps=200)
_SMALL = 2048  # examples


@dataclasses.dataclass(frozen=True)
class _Plan:
    """What the bound counts, and what the prior may see.

    Attributes:
        sample: The bound's rows, numbered by `classes`.
        seen: The encoded inputs that shape the prior. With none, the prior is round.
        ledger: With every list charged.
    """

    settings: ClassifierSettings
    sample: Sample
    classes: np.ndarray
    encoder: Encoder
    seen: np.ndarray | None
    ledger: Ledger

    @property
    def is_round(self) -> bool:
        return self.seen is None

    def spectrum(self, scaling: Scaling, width: Width, size: _Size) -> Spectrum:
        landmarks = self.seen
        if landmarks is None:
            landmarks = self.encoder(self.sample.thinned(size.landmarks).inputs)
        with float64():
            found = spectrum_of(
                *_as_type((landmarks[: size.landmarks], scaling, width), np.float64),
                kernel=self.settings.kernel,
                size=min(size.features, rounded_size(max(64, 2 * math.isqrt(self.sample.n)))),
                is_round=self.is_round,
            )
            return jax.device_get(found)

    def rows(self, size: _Size) -> Sample:
        return self.sample.thinned(min(size.rows, max(2048, size.scores // len(self.classes))))

    def task(self, rows: Sample, spectrum: Spectrum) -> Task:
        """With some rows repeated at no weight, so that like samples share their compiled code."""
        padded = rows.inputs[np.arange(rounded_size(len(rows.inputs))) % len(rows.inputs)]
        features, rest = in_blocks(functools.partial(_features, spectrum), self.encoder, padded)
        labels, weights = (pad_to(x, len(padded)) for x in (rows.labels, rows.weights))
        n, delta = float(self.sample.n), max(1e-30, self.ledger.delta())  # within float32
        task = Task(features, rest, labels, weights, spectrum.levels, n, delta)
        return jax.device_put(_as_type(task, np.float32))

    def gibbs_start(self) -> tuple[Settings, Freedom]:
        """The round prior has the kernel's own decay."""
        start = START._replace(decay=0.0) if self.is_round else START
        free = Freedom(Settings(decay=not self.is_round, intercept=1, precision=1), variances=1)
        return _as_type((start, jax.tree.map(float, free)), np.float32)


class _Candidate(NamedTuple):
    machine: SpectralMachine
    certificate: Certificate
    error: float  # of its mean, on the bound's rows


def train_from_origin(sample: Sample, settings: ClassifierSettings) -> Classification:
    """Pick the prior from its lists, train the posterior, and certify it."""
    plan = _plan(sample, settings)
    lists = _lists(plan)
    scalings = [unscaled(len(plan.encoder.gain))]
    if plan.seen is not None and settings.ranges is None:
        scalings = scalings_to_try(settings.kernel, plan.encoder, plan.seen)
    # The round prior is the kernel's own process, which a graph does not have.
    widths = [w._replace(as_graph=0.0) if plan.is_round else w for w in WIDTHS[settings.kernel]]
    charged = {"scaling": len(scalings), "width": len(widths)}
    charged |= {name: len(entries) for name, entries in lists.items()}
    plan = dataclasses.replace(plan, ledger=plan.ledger.charging(charged))

    spectrum = plan.spectrum(*_search(plan, scalings, widths), _FINAL)
    found = [_assess(plan, spectrum, v) for v in _trainings(plan, spectrum, lists)]
    # A mean can buy a slightly smaller bound with much accuracy, so its error counts too.
    best = min(found, key=lambda candidate: candidate.certificate.bound + candidate.error)
    weights = jax.tree.map(np.zeros_like, best.machine.weights)
    margin = best.certificate.margin or 0.0  # with one, a mean of 0 misses it and certifies nothing
    untrained = _certify(plan, dataclasses.replace(best.machine, weights=weights), margin)
    best = min(best, untrained, key=lambda candidate: candidate.certificate.bound)
    posterior = Component(best.machine, plan.classes, share=1.0)
    return Classification([posterior], best.certificate, untrained.certificate.bound, holdout=None)


def _plan(sample: Sample, settings: ClassifierSettings) -> _Plan:
    """Reserve rows, unless all that they would tell has been given."""
    ledger, seen, labels = Ledger.of(settings.delta), settings.unlabelled, sample.labels
    if seen is None and (settings.ranges is None or settings.classes is None):
        size, weight = _rows_to_reserve(sample, settings.classes is None)
        ledger = ledger if weight == 1 else ledger.weighted("reserve", weight)
        reserved, sample = sample.cut(size)
        seen, labels = reserved.thinned(_FINAL.landmarks).inputs, reserved.labels
    seen = None if seen is None else seen[: _FINAL.landmarks]
    encoder, classes = _encoder(settings, seen), settings.known_classes(labels)
    encoded = None if seen is None else encoder(seen)
    return _Plan(settings, sample.numbered_by(classes), classes, encoder, encoded, ledger)


def _encoder(settings: ClassifierSettings, seen: Inputs | None) -> Encoder:
    if settings.ranges is not None:
        return Encoder.from_ranges(*settings.ranges)
    assert seen is not None
    return Encoder.learn(seen, "standard")


def _rows_to_reserve(sample: Sample, for_classes: bool) -> tuple[int, float]:
    """About a tenth of the examples, and the weight of that choice.

    They also tell the classes, and one that they lack is never predicted. While such classes hold
    over 1% of the rest, the number grows by half. That is a choice, so each size has a weight.
    """
    size = max(1, min(sample.n // 4, 25), min(rounded_size(sample.n // 11), _FINAL.landmarks))
    weight = 0.9 if for_classes else 1.0
    while for_classes and (larger := math.ceil(1.5 * size)) <= sample.n // 2:
        reserved, rest = sample.cut(size)
        if rest.weights @ ~np.isin(rest.labels, reserved.labels) <= 0.01:
            break
        size, weight = larger, min(weight, 0.1) / 2
    return size, weight


def _lists(plan: _Plan) -> dict[str, np.ndarray]:
    """Those of the settings on which the prior or the loss depends."""
    lists = settings_lists(plan.sample.n)._asdict()
    if plan.is_round:  # its features come from the bound's rows, and may shape neither
        lists |= {"decay": np.zeros(1), "precision": np.array([NO_PRECISION])}
    return _of_prior(lists) if plan.settings.predictor == "gibbs" else lists


def _of_prior(lists: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Without a margin the loss is plain error, and the precision only part of the posterior."""
    return {name: lists[name] for name in ("decay", "intercept")}


def _search(plan: _Plan, scalings: list[Scaling], widths: list[Width]) -> tuple[Scaling, Width]:
    """The pair whose small Gibbs posterior has the least bound."""
    if len(scalings) == len(widths) == 1:
        return scalings[0], widths[0]
    rows, (settings, free) = plan.rows(_SEARCH), plan.gibbs_start()
    # A small table's search is as large as its last training, whose compiled code it then shares.
    steps = (_FINAL if plan.sample.n <= _SMALL else _SEARCH).steps

    def bound(pair: tuple[Scaling, Width]) -> float:
        task = plan.task(rows, plan.spectrum(*pair, _SEARCH))
        start = jax.device_get(first_guess(task, settings, len(plan.classes)))
        return float(np.nan_to_num(train(task, start, free, steps=steps)[1], nan=np.inf))

    return min(itertools.product(scalings, widths), key=bound)


def _trainings(
    plan: _Plan, spectrum: Spectrum, lists: dict[str, np.ndarray]
) -> Iterator[Variables]:
    """The Gibbs posterior, and for a deterministic predictor two that have a margin."""
    task = plan.task(plan.rows(_FINAL), spectrum)

    def trained(settings: Settings, free: Freedom) -> Variables:
        settings, free = _as_type((settings, free), np.float32)
        start = jax.device_get(first_guess(task, settings, len(plan.classes)))
        end = jax.device_get(train(task, start, free, steps=_FINAL.steps)[0])
        listed = _nearest(end.settings, lists if settings.margin else _of_prior(lists))
        fixed = free._replace(settings=_as_type(Settings(), np.float32))
        start = end._replace(settings=_as_type(listed, np.float32))
        end = jax.device_get(train(task, start, fixed, steps=_FINAL.steps)[0])
        return end._replace(settings=listed)

    yield (gibbs := trained(*plan.gibbs_start()))
    if plan.settings.predictor == "gibbs":
        return
    shaped = float(not plan.is_round)
    precision = gibbs.settings.precision + 3 if shaped else NO_PRECISION
    start = gibbs.settings._replace(precision=precision, margin=2.0)
    for decay in sorted({0.0, shaped}):
        yield trained(start, Freedom(Settings(decay, 1.0, shaped, 1.0), variances=0.0))


@jit_by_size(100_000)
def _features(spectrum: Spectrum, encoded: Array) -> tuple[Array, Array]:
    return _as_type(spectrum(encoded), np.float32)


def _nearest(settings: Settings, lists: dict[str, np.ndarray]) -> Settings:
    """Each setting that has a list, rounded to it."""
    gaps = {name: abs(entries - getattr(settings, name)) for name, entries in lists.items()}
    return settings._replace(**{name: lists[name][gap.argmin()] for name, gap in gaps.items()})


def _assess(plan: _Plan, spectrum: Spectrum, variables: Variables) -> _Candidate:
    with float64():
        wide = _as_type(variables, np.float64)
        units, weights = jax.device_get(_posterior(wide, spectrum.levels))
    machine = SpectralMachine(plan.encoder, spectrum, units, weights)
    return _certify(plan, machine, float(variables.settings.margin))


def _certify(plan: _Plan, machine: SpectralMachine, margin: float) -> _Candidate:
    """From the very scores that the classifier predicts with."""
    sample, settings = plan.sample, plan.settings
    scores = machine.scores(sample.inputs)
    losses = row_losses(scores, sample.labels, margin, jointly=True)
    with float64():
        kl = float(_kl(machine.weights))
    claim = settings.claim(bounds.seeger, sample, margin)
    if settings.unlabelled is not None:
        further = [_UNLABELLED, *[_KNOWN_CLASSES] * (settings.classes is None)]
        claim = claim.but(assumptions=[*claim.assumptions, *further])
    certificate = certify_losses(claim, losses, kl, sample.rows, plan.ledger)
    return _Candidate(machine, certificate, sample.weights @ (scores.argmax(1) != sample.labels))


_posterior = jit_by_size(1)(Variables.posterior)


@jax.jit
def _kl(weights: Any) -> Array:
    return weights.kl(STANDARD_NORMAL)


def _as_type(tree: Any, dtype: type) -> Any:
    """The tree with its real numbers in this type."""

    def cast(x: Any) -> Any:
        x = x if isinstance(x, Array) else np.asarray(x)
        return x.astype(dtype) if x.dtype.kind == "f" else x

    return jax.tree.map(cast, tree)
