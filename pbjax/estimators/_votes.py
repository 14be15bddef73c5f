"""Votes of simple voters, for two classes: Dirichlet, boosting, MinCq and sample compression.

A voter's output lies in [−1, 1], and each voter also stands for its negation. Its signed weight is
its probability less that of its negation. The prior is uniform. The solvers take `Rows` whose data
is the rows × voters matrix of each voter's output times the label.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import optimize
from scipy.special import rel_entr, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from pbjax import bounds
from pbjax._numerics.checks import POSITIVE, Domain, check_list, one_of, require, scalar
from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import blocks, capacity
from pbjax._rows import Rows, of_outputs
from pbjax.certificates import Bound, Certificate, Evidence, Ledger, beside_constant, error_rate
from pbjax.estimators._base import EstimatorFile, TableEstimator
from pbjax.estimators._columns import as_frame, encode_labels, text_columns
from pbjax.models._encoding import Encoder, Inputs
from pbjax.models._fitting import pad_to
from pbjax.models._kernels import SCHEMA, Kernel
from pbjax.models.vote._dirichlet import drawn_winners, tune_dirichlet
from pbjax.posteriors import Categorical, Dirichlet
from pbjax.problems import Certified, Problem
from pbjax.storage import Labels, Variants, require_match

_GAMMAS, _WIDTHS, _LANDMARKS = (0.25, 0.5, 1.0, 2.0), (0.125, 0.5, 2.0), 511
_THRESHOLDS, _MOST_STUMPS = 10, 2048
_OUTPUT = Domain("a voter's output, in [−1, 1]", lambda x: (x >= -1) & (x <= 1))
_GAMMA = Domain("finite and at least 0.02", lambda x: (x >= 0.02) & (x < np.inf))
_TWO_CLASSES = "The label takes only these two values."
_APART = "The unlabelled rows, on which the stumps were cut, are independent of the labelled ones."
_UNSEEN = "No voter was trained, tuned or put on the list with these rows."
_ALIGNED = (
    "The posterior gives each voter and its negation together what the prior gives them, so no KL "
    "is charged."
)

# Sets of voters, each with its certified weights. The ledger has paid for the choice among them.
_Candidates = Iterator[tuple[Any, Certified]]


@dataclasses.dataclass(frozen=True)
class Precomputed:
    """Voters whose outputs are the columns of the table."""

    encoder: None = dataclasses.field(default=None, init=False)

    def __call__(self, inputs: Inputs) -> np.ndarray:
        if inputs.texts.size:
            raise ValueError("precomputed voters must be numbers in [−1, 1], and X holds text")
        require("X", inputs.numbers, _OUTPUT)
        return inputs.numbers


@dataclasses.dataclass(frozen=True)
class Stumps:
    """Decision stumps: +1 where a column exceeds a threshold, else −1, and a constant voter."""

    encoder: Encoder
    columns: np.ndarray
    thresholds: np.ndarray

    @classmethod
    def learn(cls, seen: Inputs) -> Self:
        """Build stumps with thresholds near the quantiles of each encoded column of `seen`."""
        encoder = Encoder.learn(seen, "standard")
        points = encoder(seen)
        each = int(np.clip((_MOST_STUMPS - 1) // max(1, points.shape[1]), 1, _THRESHOLDS))
        levels, stumps = np.arange(1, each + 1) / (each + 1), []
        for k, values in enumerate(points.T):
            distinct = np.unique(values)
            places = np.searchsorted(distinct, np.quantile(values, levels, method="lower"))
            places = np.unique(np.minimum(places, len(distinct) - 2))
            stumps += [(k, distinct[j : j + 2].mean()) for j in places if j >= 0]
        columns, thresholds = np.reshape(stumps, (-1, 2)).T
        return cls(encoder, columns.astype(int), thresholds)

    def __call__(self, inputs: Inputs) -> np.ndarray:
        above = self.encoder(inputs)[:, self.columns] > self.thresholds
        return np.c_[np.where(above, 1.0, -1.0), np.ones(len(inputs))]


@dataclasses.dataclass(frozen=True)
class Similarities:
    """Kernel voters: 2κ − 1 for the RBF kernel κ to each landmark example, and a constant +1."""

    encoder: Encoder
    kernel: Kernel
    landmarks: np.ndarray

    def __call__(self, inputs: Inputs) -> np.ndarray:
        values = self.kernel(self.encoder(inputs), self.landmarks)
        return np.c_[2 * values - 1, np.ones(len(inputs))]


@dataclasses.dataclass(frozen=True)
class _VoteFile(EstimatorFile):
    certificate_: Certificate
    classes_: Labels
    _voters: Annotated[
        Any, Variants(precomputed=Precomputed, stumps=Stumps, similarities=Similarities)
    ]
    weights_: np.ndarray


@dataclasses.dataclass(frozen=True)
class _DirichletFile(EstimatorFile):
    certificate_: Certificate
    classes_: Labels
    _voters: Stumps = dataclasses.field(metadata={"stored": "stumps"})
    posterior_: Dirichlet


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class _VoteClassifier(ClassifierMixin, TableEstimator, contents=_VoteFile):
    """The base class of the vote classifiers: `fit` keeps the candidate with the least bound."""

    delta: float = 0.05
    random_state: int | np.random.RandomState | None = 0
    _CODES: ClassVar = (-1, 1)  # the numbers that stand for the two classes in training

    def fit(self, X: Any, y: Any, *, groups: Any = None) -> Self:
        """Weight the voters, and certify their vote. Each of the rows' `groups` counts once.

        `groups="independent"` vouches instead that rows are equal only by chance.
        """
        return self._fit(X, y, groups, None)

    def decision_function(self, X: Any) -> np.ndarray:
        """The weighted vote in [−1, 1], which is positive where the second class wins."""
        inputs = self._inputs(X)
        parts = blocks(len(inputs), 4096)
        # A matrix product would break exact ties by rounding that depends on the other rows.
        terms = (np.multiply(self._voters(inputs[k]), self.weights_, order="C") for k in parts)
        return np.concatenate([part.sum(axis=1) for part in terms])

    def predict(self, X: Any) -> np.ndarray:
        """The class that wins the vote."""
        leads = self.decision_function(X)
        return self.classes_[(leads > 0).astype(int)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _fit(self, X: Any, y: Any, groups: Any, unlabelled: Any) -> Self:
        ledger, frame = Ledger.of(self.delta), as_frame(X)
        is_text, (classes, labels) = text_columns(frame), encode_labels(y, len(frame), None)
        if (number := len(classes)) > 2:
            raise ValueError(f"Only binary classification is supported. y holds {number} classes")
        rows = self._shuffled_rows(frame, is_text, np.take(self._CODES, labels), groups)
        # Among vacuous bounds, the fit to the rows decides.
        voters, best = min(
            self._candidates(rows, self._unlabelled(unlabelled, frame, is_text, rows), ledger),
            key=lambda pair: (pair[1].certificate.bound, pair[1].certificate.empirical_risk),
        )
        self._note_columns(X, frame, is_text, rows)
        certificate = beside_constant(best.certificate, rows.data[1], rows.weights)
        self._adopt(certificate, classes, voters, best.posterior)
        return self

    def _candidates(self, rows: Rows, unlabelled: Inputs | None, ledger: Ledger) -> _Candidates:
        raise NotImplementedError

    def _adopt(self, *learned: Any) -> None:
        self.certificate_, self.classes_, self._voters, self.weights_ = learned

    def _encoder(self) -> Encoder | None:
        return self._voters.encoder

    @classmethod
    def _from_contents(cls, contents: EstimatorFile) -> Self:
        model = super()._from_contents(contents)
        fits = model._voters(contents.blank_row()).shape == (1, *model.weights_.shape)
        require_match(fits and len(model.classes_) == 2, "classes, voters and weights")
        return model


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class DirichletStumpsClassifier(
    _VoteClassifier, format="pbjax dirichlet stumps", contents=_DirichletFile
):
    """A vote of decision stumps, with the Dirichlet posterior on weights that minimises the bound.

    The stumps' thresholds and categories come from a few rows that the bound leaves out, or from
    unlabelled ones. A union bound covers the settings that `models.vote.certify_dirichlet` tries.

    Args:
        predictor: "deterministic" votes with the posterior's mean. "gibbs" draws new weights for
            each row, and has the smaller bound.
        delta: The probability that the certificate may fail.
        random_state: The seed of the split.

    Attributes:
        certificate_: The guarantee about `predict`.
        posterior_: The Dirichlet over the stumps, followed by their negations.
        weights_: Each stump's mean weight less that of its negation.
    """

    predictor: str = "deterministic"
    _CODES: ClassVar = (0, 1)

    def fit(self, X: Any, y: Any, *, groups: Any = None, unlabelled: Any = None) -> Self:
        """Weight the stumps, and certify their vote.

        Args:
            X: A table of numbers and text, with gaps.
            y: Its labels, of two classes.
            groups: For each row, the subject that it belongs to. Each group then counts once.
                "independent" vouches instead that rows are equal only by chance.
            unlabelled: The inputs of other rows, and of other groups. The stumps are cut on them,
                and the bound then counts every row of X.
        """
        return self._fit(X, y, groups, unlabelled)

    @available_if(lambda model: not model._is_drawn())
    def decision_function(self, X: Any) -> np.ndarray:
        """The vote under the mean weights, in [−1, 1]: positive where the second class wins."""
        return super().decision_function(X)

    def predict(self, X: Any) -> np.ndarray:
        """The class that wins the vote. The Gibbs predictor draws new weights for each row."""
        if not self._is_drawn():
            return super().predict(X)
        shares = (1 + np.outer([-1, 1], super().decision_function(X))).clip(0) / 2
        return self.classes_[drawn_winners(self.posterior_, shares)]

    def _candidates(self, rows: Rows, unlabelled: Inputs | None, ledger: Ledger) -> _Candidates:
        seen, rows = _reserved(rows) if unlabelled is None else (unlabelled, rows)
        stumps, (inputs, labels) = Stumps.learn(seen), rows.data
        says_second = stumps(inputs) > 0
        rows = rows.with_data((np.c_[says_second, ~says_second], labels))
        assumptions = [*[_APART] * (unlabelled is not None), _TWO_CLASSES, SCHEMA]
        yield stumps, tune_dirichlet(rows, ledger, assumptions, self.predictor)

    def _adopt(self, *learned: Any) -> None:
        self.certificate_, self.classes_, self._voters, self.posterior_ = learned
        self.weights_ = np.subtract(*softmax(self.posterior_.log_concentration).reshape(2, -1))


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class KLBoostClassifier(_VoteClassifier, format="pbjax boosted vote"):
    """KL-regularised boosting: the weights minimise C·Σ loss(margin) + KL.

    Args:
        loss: "exponential", exp(−margin/γ), or "quadratic", (1 − margin/γ)².
        gamma: γ, or a list from which the best is chosen, with a union bound.
        C: The weight of the loss. By default the one with the smallest bound, at no cost in δ.
        voters: "stumps", whose thresholds come from a few rows that the bound leaves out, or
            "precomputed" if each column of X is the output in [−1, 1] of a voter fixed beforehand.
        delta: The probability that the certificate may fail.
        random_state: The seed of the split.

    Attributes:
        certificate_: The guarantee about `predict`.
        weights_: Each voter's weight less that of its negation.
    """

    loss: str = "quadratic"
    gamma: Any = _GAMMAS
    C: float | None = None
    voters: str = "stumps"

    def _candidates(self, rows: Rows, unlabelled: Inputs | None, ledger: Ledger) -> _Candidates:
        one_of("loss", self.loss, ("exponential", "quadratic"))
        c = None if self.C is None else scalar("C", self.C, POSITIVE)
        gammas = check_list("gamma", self.gamma, _GAMMA).tolist()
        voters, signed = _fixed_voters(self.voters, rows)
        ledger = ledger.charging({"gamma": len(gammas)})
        for loss in (MarginLoss(self.loss, gamma) for gamma in gammas):
            yield voters, _certified(*boost(signed, loss, ledger.delta(), c), signed, ledger, loss)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class MinCqClassifier(_VoteClassifier, format="pbjax mincq vote"):
    """MinCq: the weighted vote with the least mean squared margin at a given mean margin.

    Each voter and its negation together keep their prior weight, so the certificate, a C-bound, has
    no KL. That constraint keeps the margins small, so a useful bound needs thousands of rows.

    Args:
        margin: The mean margin. By default the one with the smallest bound, at no cost in δ.
        voters: As in `KLBoostClassifier`.
        delta: The probability that the certificate may fail.
        random_state: The seed of the split.

    Attributes:
        certificate_: The guarantee about `predict`.
        weights_: Each voter's weight less that of its negation.
    """

    margin: float | None = None
    voters: str = "stumps"

    def _candidates(self, rows: Rows, unlabelled: Inputs | None, ledger: Ledger) -> _Candidates:
        voters, signed = _fixed_voters(self.voters, rows)
        aligned = AlignedWeights(signed)
        if self.margin is None:
            found = map(aligned.towards, np.geomspace(0.5, 8, 9) * aligned.largest_margin)
        else:
            found = map(aligned.with_margin, [scalar("margin", self.margin, POSITIVE)])
        for weights in found:
            prior = 0.5 / len(weights)  # the certificate shows the KL, which its bound leaves out
            kl = rel_entr((prior + np.outer(weights, [0.5, -0.5])).clip(0), prior).sum()
            yield voters, _certified(weights, max(0.0, kl), signed, ledger, None)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class SampleCompressionClassifier(_VoteClassifier, format="pbjax compression vote"):
    """A vote of RBF kernels that are centred on training rows, and certified on those same rows.

    A sample-compression bound on the quadratic loss of the margin pays for that reuse. The best of
    three kernel widths is chosen, with a union bound.

    Args:
        gamma: As in `KLBoostClassifier`.
        aligned: Whether each voter and its negation must together keep their prior weight. That
            removes the KL from the bound, but shrinks the margins.
        delta: The probability that the certificate may fail.
        random_state: The seed of the split, which sets a few rows aside to scale the columns.

    Attributes:
        certificate_: The guarantee about `predict`.
        weights_: Each voter's weight less that of its negation.
    """

    gamma: Any = _GAMMAS
    aligned: bool = False

    def _candidates(self, rows: Rows, unlabelled: Inputs | None, ledger: Ledger) -> _Candidates:
        gammas = check_list("gamma", self.gamma, _GAMMA).tolist()
        ledger = ledger.charging({"width": len(_WIDTHS), "gamma": len(gammas)})
        seen, rows = _reserved(rows)
        encoder = Encoder.learn(seen, "log")
        # The prior is uniform on these positions: one row from each of the first groups. A copy
        # among them is one of the originals, or a reserved row, so their bound covers it too.
        landmarks = encoder(rows.data[0][rows.members[1][:_LANDMARKS]])
        for width in _WIDTHS:
            voters = Similarities(encoder, Kernel("rbf", width, constant=0), landmarks)
            signed = _signed(voters, rows, *[_ALIGNED] * bool(self.aligned))
            aligned = AlignedWeights(signed) if self.aligned else None
            for loss in (MarginLoss("quadratic", gamma, size=1) for gamma in gammas):
                if aligned:
                    weights, kl = aligned.towards(loss.gamma), 0.0
                else:
                    weights, kl = boost(signed, loss, ledger.delta(), None)
                yield voters, _certified(weights, kl, signed, ledger, loss)


def _reserved(rows: Rows) -> tuple[Inputs, Rows]:
    """Split off about a tenth of the rows to build voters. Return their inputs, and the rest."""
    cut = min(max(rows.n // 10, 20), 500, rows.n // 2)
    return rows.examples(0, cut).data[0], rows.examples(cut)


def _fixed_voters(kind: str, rows: Rows) -> tuple[Stumps | Precomputed, Rows]:
    """Return the voters (stumps or precomputed), and `Rows` of each voter's output × the label."""
    one_of("voters", kind, ("stumps", "precomputed"))
    if kind == "precomputed":
        given = Precomputed()
        return given, _signed(given, of_outputs(rows, given(rows.data[0])), _UNSEEN)
    seen, rows = _reserved(rows)
    return (stumps := Stumps.learn(seen)), _signed(stumps, rows)


def _signed(voters: Any, rows: Rows, *assumptions: str) -> Rows:
    """Replace the rows' data by each voter's output times the label, and add the assumptions."""
    inputs, labels = rows.data
    signed = rows.with_data(labels[:, None] * voters(inputs), checked=False)
    signed.assumptions = [*rows.assumptions, SCHEMA, *assumptions]
    return signed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MarginLoss:
    """A convex loss of the margin, which is never below the vote's error.

    Attributes:
        name: "exponential" or "quadratic".
        gamma: The γ in exp(−margin/γ) or (1 − margin/γ)².
        size: How many training examples each voter is built from, as in sample compression.
    """

    name: str = dataclasses.field(metadata={"static": True})
    gamma: Any
    size: int = dataclasses.field(default=0, metadata={"static": True})

    def __call__(self, margins: Any) -> Any:
        scaled = margins / self.gamma
        return (1 - scaled) ** 2 if self.name == "quadratic" else np.e**-scaled

    @property
    def bound(self) -> Bound:
        """The PAC-Bayes bound on this margin loss's true mean, as a function with γ filled in."""
        options = {"size": self.size} if self.size else {}
        return functools.partial(getattr(bounds, f"{self.name}_loss"), gamma=self.gamma, **options)


def boost(rows: Rows, loss: MarginLoss, delta: float, c: float | None) -> tuple[np.ndarray, float]:
    """Learn a vote over voters and their negations. Return each voter's net weight, and the KL.

    It minimises c·Σ loss + KL, or without `c` the loss's bound. `rows` hold label × voter output.
    """
    voters = rows.data.shape[1]
    tall, wide = capacity(len(rows), 512), capacity(voters, 128)  # like tables share compiled code
    padded = pad_to(rows.data, tall, wide), pad_to(rows.weights, tall), np.arange(wide) < voters
    with float64():
        weights, kl = _boost_padded(*padded, float(rows.n), loss, delta, c)
    return np.asarray(weights)[:voters], float(kl)


@jax.jit
def _boost_padded(
    signed: Array, shares: Array, is_voter: Array, n: Any, loss: MarginLoss, delta: Any, c: Any
) -> tuple[Array, Array]:
    def posterior_at(logits: Array) -> Categorical:
        return Categorical(jnp.where(is_voter, logits, -jnp.inf).ravel())

    def weights(posterior: Categorical) -> Array:
        return jnp.subtract(*posterior.weights.reshape(2, -1))

    problem = Problem.from_statistics(
        lambda posterior: Evidence(shares @ loss(signed @ weights(posterior))),
        posterior_at(start := jnp.zeros((2, len(is_voter)))),
        n=n,
        delta=delta,
        bound=loss.bound if c is None else lambda risk, kl, n, delta: risk + kl / (c * n),
    )
    posterior = problem.train(start, coordinates=posterior_at, steps=300, tol=1e-3).params
    return weights(posterior), posterior.kl(problem.prior)


class AlignedWeights:
    """Solves for vote weights within ±1/(number of voters), whose bound needs no KL term.

    The optimum lies on those limits, so the solver is SciPy's L-BFGS-B, which enforces them.
    """

    def __init__(self, rows: Rows) -> None:
        signed, weights, self._voters = rows.data, rows.weights, rows.data.shape[1]
        self._gram = (weights * signed.T) @ signed / self._voters**2
        self._means = weights @ signed / self._voters
        self._latest = np.zeros(self._voters)
        self.largest_margin = float(abs(self._means).sum())

    def towards(self, target: float) -> np.ndarray:
        """Find the voters' signed weights that minimise the mean of (margin − `target`)².

        Each weight stays within ±1/(number of voters). The search starts from the last solution.
        """

        def cost(v: np.ndarray) -> tuple[float, np.ndarray]:
            gradient = (self._gram @ v - target * self._means) * scale
            return v @ (gradient - target * self._means * scale) / 2, gradient

        scale = self._voters / (target * self.largest_margin or 1)
        options = {"maxiter": 1000, "ftol": 1e-12, "gtol": 1e-8}
        box = optimize.Bounds(-1, 1)
        found = optimize.minimize(cost, self._latest, jac=True, bounds=box, options=options)
        self._latest = np.clip(found.x, -1, 1)
        return self._latest / self._voters

    def with_margin(self, margin: float) -> np.ndarray:
        """MinCq's weights, which have the least mean squared margin at this mean margin."""
        if margin > self.largest_margin:
            raise ValueError(f"margin must be at most {self.largest_margin:.4g} for these voters")

        def excess(log_target: float) -> float:
            return self._voters * self._means @ self.towards(np.exp(log_target)) - margin

        ends = np.log(margin) - 1, np.log(margin) + 12
        if excess(ends[1]) <= 0:
            return np.sign(self._means) / self._voters
        return self.towards(np.exp(optimize.brentq(excess, *ends, xtol=1e-7)))


def _certified(
    weights: np.ndarray, kl: float, signed: Rows, ledger: Ledger, loss: MarginLoss | None
) -> Certified:
    """Certify the error of the vote with these voter weights, and return it as a `Certified`.

    `signed` holds each voter's output times the label. The bound is that of `loss`, a loss of the
    margin, or without one `bounds.aligned_c_bound`.
    """

    def measure(_: Any, rows: Rows) -> Evidence:
        margins, mean = rows.data @ weights, rows.weights.dot
        if loss:
            return Evidence(mean(loss(margins)), kl)
        return Evidence(mean(1 - margins) / 2, kl, {"disagreement": mean(1 - margins**2) / 2})

    return Problem.from_statistics(
        measure,
        None,
        n=signed,
        delta=ledger,
        bound=loss.bound if loss else bounds.aligned_c_bound,
        quantity=error_rate("" if signed.groups is None else "per group"),
    ).certified(weights)
