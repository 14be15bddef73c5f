"""The tutorial's way to an SVM: train a grid of them, and let the bound choose."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np

from pbjax._numerics.checks import OPEN_UNIT, count, listed, one_of, scalar
from pbjax._numerics.precision import float64
from pbjax.certificates import Ledger
from pbjax.models._splitting import shuffle_by_content
from pbjax.models.linear._gram import Function, Gram, grams
from pbjax.models.linear._grid_bound import GridBound, Options
from pbjax.models.linear._labels import signed
from pbjax.models.linear._learners import LEARNERS, MINIMISERS, Learner
from pbjax.models.linear._predictors import KernelClassifier
from pbjax.sweeps import Sweep

_MOST_ROWS = 20_000
_COSTS = {"probit": (0.3, 1.0, 3.0), "kl": (1.0,)}


def svm_grid(
    X: Any,
    y: Any,
    *,
    learner: str = "svm",
    kernel: str | Function = "rbf",
    sigma: Any = None,
    C: Any = None,
    intercept: Any = (0.125, 0.5),
    degree: int = 3,
    prior_fraction: float = 0.5,
    restarts: int = 3,
    landmarks: int = 2048,
    random_state: int = 0,
) -> "SVMGrid":
    """A two-class learner at every width σ and cost C, trained when first needed.

    `X` is used as it is. Scale it by known ranges or by other rows: scaling by its own statistics
    voids the certificate.

    Args:
        X: The inputs, or for a precomputed kernel its square matrix.
        y: Two labels.
        learner: "svm"; "prior-svm", which is regularised towards an SVM on the prior's rows;
            "eta-prior-svm", which may also rescale that SVM for free; "probit", which minimises
            Catoni's bound; or "kl", which minimises the kl bound.
        kernel: "rbf", exp(−‖x − z‖²/2σ²); "linear", ⟨x,z⟩/σ²; "poly", (⟨x,z⟩/σ² + 1)^degree;
            "precomputed"; or a function of two matrices of rows.
        sigma: The widths. The default suits columns of variance 1: √d, times ¼ to 4 for "rbf".
        C: The costs: by default 0.01 to 10⁴, or 0.3 to 3 for "probit". "kl" has none.
        intercept: The values β of the constant feature that carries the bias.
        degree: That of the "poly" kernel.
        prior_fraction: The share of rows that a learned prior is trained on.
        restarts: The number of starts of "probit" and "kl".
        landmarks: The most rows whose features span the solutions of "probit" and "kl".
        random_state: The seed of the split and the restarts.

    Example:
        >>> X = np.random.default_rng(0).normal(size=(2000, 2))
        >>> model = svm_grid(X, X[:, 0] > 0).select(prior="learned", predictor="gibbs")
        >>> model.certificate.n, model.certificate.bound < 0.1
        (1000, True)
    """
    one_of("learner", learner, LEARNERS)
    if learner == "kl" and C is not None:
        raise ValueError("the kl learner has no C")
    by_width = grams(X, kernel, sigma, degree)
    first = next(iter(by_width.values()))
    classes, signs = signed(y, len(first))
    if learner not in MINIMISERS and len(signs) > _MOST_ROWS:
        raise ValueError(f"an SVM takes at most {_MOST_ROWS:,} rows: use PACBayesClassifier")
    # The rows of a precomputed kernel depend on the order of the others, and their sums do not.
    content = first.X.sum(axis=1) if first.kernel is None else first.X
    order = shuffle_by_content([content, signs], None, np.random.default_rng(random_state))
    shuffled = first.X[np.ix_(order, order)] if first.kernel is None else first.X[order]
    cut = round(scalar("prior_fraction", prior_fraction, OPEN_UNIT) * len(signs))
    trainer = Learner(
        name=learner,
        grams={width: Gram(shuffled, gram.kernel) for width, gram in by_width.items()},
        y=signs[order],
        cut=min(max(cut, 1), len(signs) - 1),
        costs=listed("C", _COSTS.get(learner, np.logspace(-2, 4, 7)) if C is None else C),
        intercepts=listed("intercept", intercept),
        restarts=count("restarts", restarts),
        landmarks=count("landmarks", landmarks),
        seed=random_state,
    )
    return SVMGrid(trainer, by_width, np.argsort(order), classes)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SVMGrid:
    """What `svm_grid` returns. One grid serves any number of priors, but each is a separate claim.

    `select` and `sweep` share these options:

    - `prior`: "origin" is N(0, I). "learned" lies η along the solution on the prior's rows, which
      then leave the bound. "expectation" lies at η·E[yφ(x)], and costs half of δ but no rows.
    - `eta`: the list of η, by default ten from 1 to 100. It is charged.
    - `tau`: the list of τ, the prior's standard deviation along its direction. It is charged.
    - `mu`: the lengths to try for the posterior's mean. They are free.
    - `predictor`: "deterministic" or "gibbs".
    - `radius`: for the expectation prior, a bound on √κ(x, x) over every x that can occur. The
      "rbf" kernel needs none.
    - `unlabelled`: bound the error on this many other rows of a fixed pool, from which the labelled
      ones were picked at random. The inputs of the whole pool may then be used for scaling.
    """

    _learner: Learner
    _grams: dict[float, Gram]
    _places: np.ndarray
    _classes: np.ndarray

    def sweep(self, *, delta: Any = 0.05, **options: Unpack[Options]) -> Sweep:
        """The bound at every σ, C, β, η, τ, margin, μ and δ, in one compiled call."""
        return GridBound(self._learner, **options).search().sweep(delta)

    def select(
        self,
        *,
        delta: float = 0.05,
        choices: Mapping[str, int] | None = None,
        **options: Unpack[Options],
    ) -> KernelClassifier:
        """The classifier with the smallest bound, certified with every list charged.

        `choices` holds anything else that was picked with these rows, such as `{"prior": 3}`.
        """
        bound, learner = GridBound(self._learner, **options), self._learner
        outside = Ledger.of(delta, choices=choices)
        at = bound.search().best(outside.delta())
        with float64():
            cell = tuple(map(int, bound.cell(at["sigma"], at["C"], at["intercept"])))
        untrained = None
        if bound.prior == "learned":
            untrained = bound.certificate(learner.priors, at | {"mu": at["eta"]}, outside).bound
        scale = at["mu"] / learner.posteriors.norms[cell]
        return KernelClassifier(
            bound.certificate(learner.posteriors, at, outside),
            at,
            self._grams[at["sigma"]],
            scale * learner.posteriors.coefficients[cell][self._places],
            scale * learner.posteriors.bias[cell],
            self._classes,
            untrained,
        )
