"""Distributions on finitely many inputs, where the risk of a predictor is a finite sum."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np
from sklearn.utils import _safe_indexing

from audits.case import DELTA, Case, Trials, repeated
from pbjax import Certificate

# A Gibbs predictor is asked about every input equally often, and at least this often in all. With
# equal masses its risk is then known to a standard error of 0.004 of the loss's range, at worst.
GIBBS_PREDICTIONS = 2**14

Outcomes = Iterator[tuple[str, Trials]]
Procedure = Callable[["Sample"], Outcomes]


@dataclasses.dataclass(frozen=True, eq=False)
class World:
    """A draw picks a subject uniformly, and gives all of its inputs one label.

    Attributes:
        chances: For each subject, the probability of each of the `labels`.
        sizes: How many successive inputs each subject has. By default it has one.
        is_sorted: Whether a sample comes in the order of its labels, and every seed is 0.
        copies: If not 0, no two draws are equal, and they are copied at random until a sample has
            this many times as many rows.
        vouches: Whether a sample without groups is called "independent". With so few inputs, rows
            repeat by chance.
    """

    name: str
    inputs: Any
    chances: np.ndarray
    labels: np.ndarray
    sizes: np.ndarray | None = None
    is_sorted: bool = False
    copies: float = 0
    vouches: bool = True

    @functools.cached_property
    def joint(self) -> np.ndarray:
        """The mass of each input with each label. Every subject counts equally."""
        sizes = np.ones(len(self.chances), int) if self.sizes is None else self.sizes
        return np.repeat(self.chances / sizes[:, None], sizes, axis=0) / len(sizes)

    @property
    def is_coin(self) -> bool:
        """Whether every predictor has an error rate, and a mean absolute error, of exactly ½."""
        return self.labels.tolist() == [0, 1] and bool(np.all(self.chances == 0.5))

    def draw(self, rng: np.random.Generator, n: int) -> "Sample":
        rows = subjects = rng.choice(len(self.chances), n, replace=not self.copies)
        y, groups = self.labels[rng.multinomial(1, self.chances[subjects]).argmax(axis=1)], None
        if self.sizes is not None:
            ends = np.cumsum(self.sizes)
            rows = np.concatenate([np.arange(ends[k] - self.sizes[k], ends[k]) for k in subjects])
            groups = np.repeat(np.arange(n), self.sizes[subjects])
            y = y[groups]
        if self.copies:
            order = rng.permutation(np.r_[:n, rng.integers(n, size=round((self.copies - 1) * n))])
            rows, y = rows[order], y[order]
        if self.is_sorted:
            order = np.argsort(y, kind="stable")
            rows, y, groups = rows[order], y[order], None if groups is None else groups[order]
        given = "independent" if groups is None and self.vouches else groups
        return Sample(self, _safe_indexing(self.inputs, rows), y, given, rng)

    def risk(self, predictions: Any, quantity: str = "error rate") -> float:
        """What a certificate calls `quantity`, for one or more passes over all the inputs."""
        predictions, labels = np.reshape(predictions, (-1, len(self.joint), 1)), self.labels
        if quantity.startswith("error rate"):
            losses = predictions != labels
        else:
            losses = abs(predictions - labels) ** {"absolute": 1, "squared": 2}[quantity.split()[1]]
        return float(np.vdot(self.joint, losses.mean(axis=0)))

    def case(self, n: int, *procedures: Procedure, **options: Any) -> Case:
        """The procedures, which share each sample of n draws. The options are those of `Case`."""

        def trial(rng: np.random.Generator) -> dict[str, Trials]:
            sample = self.draw(rng, n)
            return dict(outcome for procedure in procedures for outcome in procedure(sample))

        return Case(f"{self.name}, n = {n:,}", repeated(trial), **options)


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """The rows of one repetition, and its source of any further randomness."""

    world: World
    X: Any
    y: np.ndarray
    groups: np.ndarray | str | None
    rng: np.random.Generator

    @property
    def given(self) -> dict[str, Any]:
        """The options that every procedure gets."""
        return {"delta": DELTA, "groups": self.groups}

    def seed(self) -> int:
        return 0 if self.world.is_sorted else int(self.rng.integers(2**31))

    def seeding(self) -> Any:
        """A context in which a Gibbs predictor's noise follows the seed, and not the system."""
        return mock.patch.object(np.random, "default_rng", lambda: self.rng)

    def judge(self, certificate: Certificate, predict: Callable[[Any], Any]) -> Trials:
        """Hold a certificate against the true risk of `predict`."""
        size = len(self.world.inputs)
        passes = -(-GIBBS_PREDICTIONS // size) if certificate.predictor == "gibbs" else 1
        with self.seeding(), warnings.catch_warnings():
            # A few dozen rows can be unlike their world by chance, and `predict` then says so.
            warnings.filterwarnings("ignore", ".*covers only rows like the training rows")
            predictions = predict(_safe_indexing(self.world.inputs, np.tile(range(size), passes)))
        return Trials.of(certificate, self.world.risk(predictions, certificate.quantity))


def guarded(
    problem: str,
    procedure: str,
    trial: Callable[[np.random.Generator], Trials],
    repetitions: int,
    refusal: str | None = None,
    **options: Any,
) -> Case:
    """A case of one procedure, which may refuse with a message that matches `refusal`.

    Without that a certificate is due, and any refusal counts against it.
    """

    def judged(rng: np.random.Generator) -> dict[str, Trials]:
        return {procedure: Trials.unless_refused(refusal or "", lambda: trial(rng))}

    return Case(problem, repeated(judged), repetitions, may_refuse=bool(refusal), **options)


def called(name: str, options: Mapping[str, Any]) -> str:
    """A call as it would be written, for the table."""
    return f"`{name}({', '.join(f'{key}={value!r}' for key, value in options.items())})`"


def fitted(kind: type, unnamed: Mapping[str, Any] | None = None, **options: Any) -> Procedure:
    """An estimator with these options, and with `unnamed` ones that the table leaves out.

    Its `holdout_` is about a predictor that it does not expose, and so is judged only on a coin.
    """

    def procedure(sample: Sample) -> Outcomes:
        model = kind(delta=DELTA, random_state=sample.seed(), **unnamed or {}, **options)
        model.fit(sample.X, sample.y, groups=sample.groups)
        name = called(kind.__name__, options)
        yield name, sample.judge(model.certificate_, model.predict)
        holdout = getattr(model, "holdout_", None)
        if holdout and sample.world.is_coin and "squared" not in holdout.quantity:
            yield f"`holdout_` of {name}", Trials.of(holdout, 0.5)

    return procedure
