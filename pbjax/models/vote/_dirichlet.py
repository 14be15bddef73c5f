"""A vote whose weights have a Dirichlet posterior: its risk in closed form, and its training."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy.special import softmax

from pbjax import predictors
from pbjax._numerics.arrays import check_arguments, poison
from pbjax._numerics.checks import Domain, check_list, count, one_of
from pbjax._numerics.precision import float64
from pbjax._numerics.special import beta_cdf
from pbjax._rows import Rows, column
from pbjax.certificates import Ledger, beside_constant, error_rate
from pbjax.models._counts import whole_numbers
from pbjax.models._fitting import Fingerprints
from pbjax.models.vote._voters import (
    HELD_OUT,
    StoredTrees,
    Vote,
    VoteColumns,
    held_out_votes,
    labelled_rows,
    voters_of,
)
from pbjax.posteriors import Dirichlet
from pbjax.problems import Certified, Listed, Problem, search_lists, tune
from pbjax.storage import Labels, Variants

_CONCENTRATIONS = tuple(4.0**k for k in range(9))
_MARGINS = tuple(float(f"{0.4 * 2 ** (-k / 2):.2g}") for k in range(16))
_CONCENTRATION = Domain("between 0.001 and 500,000", lambda x: (x >= 1e-3) & (x <= 5e5))
_MARGIN = Domain("in [0, 0.49]", lambda x: (x >= 0) & (x <= 0.49))
_MOST_CLASSES, _VOTES_AT_ONCE = 1000, 1 << 24


def dirichlet_risk(
    posterior: Dirichlet,
    votes: ArrayLike,
    y: ArrayLike,
    *,
    n_classes: int | None = None,
    margin: ArrayLike = 0.0,
) -> Array:
    """For each row, the probability that the vote errs under weights drawn from `posterior`.

    It is exact for two classes and an upper bound for more, as `Problem.exact` needs. Past a total
    concentration of 10⁶ it is an upper bound too. It is differentiable in the posterior and the
    margin.

    Args:
        posterior: A Dirichlet with one concentration for each voter.
        votes: Rows × voters: the class that each voter names, as a number.
        y: Each row's class.
        n_classes: If given, classes are numbered from 0 up to this, and each rival class is met
            singly. Otherwise the voters that err count as one rival, which is looser for more than
            two classes.
        margin: γ, at most 0.49. A draw counts as an error unless the right class has more than
            ½ + γ of the weight that it and a rival hold, for every rival.

    Example:
        >>> posterior = Dirichlet.from_concentration([6, 3, 2])
        >>> print(f"{dirichlet_risk(posterior, [[0, 1, 2]], [0], n_classes=3)[0]:.4f}")
        0.2070
    """
    if not isinstance(posterior, Dirichlet):
        raise TypeError(f"posterior must be a Dirichlet, got {type(posterior).__name__}")
    n_classes = None if n_classes is None else count("n_classes", n_classes)
    ends = (-(2**24), 2**24) if n_classes is None else (0, n_classes - 1)  # exact in float32
    (named,), are_votes = check_arguments(votes=(votes, whole_numbers(*ends)))
    (truth,), are_labels = check_arguments(y=(y, whole_numbers(*ends)))
    alpha = posterior.concentration
    if alpha.ndim != 1 or truth.ndim != 1 or named.shape != (len(truth), len(alpha)):
        raise ValueError(
            f"votes must be rows × voters, but it has shape {named.shape}, y {truth.shape} and the "
            f"posterior {alpha.shape}"
        )
    (gamma,), valid = check_arguments(margin=(margin, _MARGIN))
    named, truth, share = named.astype(int), truth.astype(int), 0.5 + gamma.astype(alpha.dtype)
    valid &= are_votes.all() & are_labels.all() & jnp.isfinite(alpha.sum())
    return poison(_risks(alpha, named, truth, share, n_classes or 2), valid)


@functools.partial(jax.jit, static_argnames="n_classes")
def _risks(alpha: Array, votes: Array, y: Array, share: Array, n_classes: int) -> Array:
    """Bound, for each row, the probability that a Dirichlet(`alpha`)-weighted vote fails on it.

    The vote fails if w/(w + r) ≤ `share`, where w is the total weight of the voters for the true
    class and r that for some wrong class. This ratio is Beta distributed, so for two classes the
    result is exact. For more, it is the smaller of a union bound over the wrong classes and the
    probability with all wrong classes merged into one.
    """
    if n_classes <= 2:
        is_right = votes == y[:, None]
        return beta_cdf(share, is_right @ alpha, ~is_right @ alpha)
    places = jnp.arange(len(y))[:, None], (votes - y[:, None]) % n_classes
    totals = jnp.zeros((len(y), n_classes), alpha.dtype).at[places].add(alpha)
    right, rivals = totals[:, :1], totals[:, 1:]
    chances = beta_cdf(share, right, jnp.hstack([rivals.sum(axis=1, keepdims=True), rivals]))
    pooled, singly = chances[:, 0], chances[:, 1:].sum(axis=1)
    return jnp.where(singly < pooled, singly, pooled)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DirichletVote(Vote, format="pbjax dirichlet vote"):
    """A majority vote whose weights are a Dirichlet's mean, or are drawn from it for each row.

    Attributes:
        posterior: The Dirichlet over the voters' weights.
        weights: The posterior's mean.
        certificate: The guarantee about `predict`.
        untrained_bound: The bound of equal weights, under the most concentrated prior listed.
    """

    weights: np.ndarray = dataclasses.field(init=False)
    _voters: Annotated[
        Any, Variants(trees=StoredTrees, fingerprints=Fingerprints, precomputed=VoteColumns)
    ]
    posterior: Dirichlet
    _classes: Labels | None

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", softmax(self.posterior.log_concentration))

    def _winners(self, labels: np.ndarray, shares: np.ndarray) -> np.ndarray:
        _require_among(labels.tolist(), self._classes)
        is_drawn = self.certificate.predictor == "gibbs"
        return labels[drawn_winners(self.posterior, shares) if is_drawn else shares.argmax(axis=0)]


def drawn_winners(posterior: Dirichlet, shares: np.ndarray) -> np.ndarray:
    """Each row's winning class under newly drawn weights, from classes × rows of mean weights.

    The classes' drawn weights are in proportion to independent Gamma variables. Those are compared
    as logarithms, since at a small concentration they underflow.
    """
    rng, totals = np.random.default_rng(), shares * np.exp(posterior.log_concentration).sum()
    with np.errstate(divide="ignore", over="ignore"):
        falls = rng.exponential(size=totals.shape) / totals
    return np.argmax(np.log(rng.gamma(totals + 1)) - falls, axis=0)


def certify_dirichlet(
    model: Any,
    X: Any,
    y: Any,
    *,
    predictor: str = "deterministic",
    delta: float = 0.05,
    classes: Any = None,
    concentration: Any = None,
    margin: Any = None,
    groups: Any = None,
    choices: Mapping[str, int] | None = None,
) -> DirichletVote:
    """Train a Dirichlet over the voters' weights by minimising a bound on the error of their vote.

    Args:
        model: A fitted `RandomForestClassifier`, `ExtraTreesClassifier` or `BaggingClassifier`, a
            list of any fitted classifiers or functions, or "precomputed" if each column of X is
            one voter's predictions.
        X: Rows that no voter saw.
        y: Their labels, of two classes or many. It is None if `X` is a `Rows` of both.
        predictor: "deterministic" votes with the posterior's mean. "gibbs" draws new weights for
            each row, and has the smaller bound.
        delta: The probability of failure.
        classes: Every class that a voter can name, known without these rows. By default they are
            the voters' `classes_`. Without them, the deterministic bound counts the voters that
            err as one rival, which is looser for more than two classes.
        concentration: The total concentration of the symmetric prior, or a list from which the
            bound picks, which is charged. By default it is the powers of 4 from 1 to 65,536.
        margin: The deterministic vote's margin γ, or a list, which is charged. By default there
            are 16, from 0.0022 to 0.4.
        groups: For each row, the subject that it belongs to. Each group then counts once, and no
            voter may have seen any of its rows. "independent" vouches instead that rows are equal
            only by chance.
        choices: Whatever else was picked with these rows, such as `{"predictor": 2}`.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> y = rng.integers(2, size=1000)
        >>> votes = y[:, None] ^ (rng.random((1000, 15)) < 0.25)  # each errs a quarter of the time
        >>> certify_dirichlet("precomputed", votes, y, predictor="gibbs").certificate.bound < 0.05
        True
    """
    ledger = Ledger.of(delta, choices=choices)
    if isinstance(model, str):
        one_of("model", model, ["precomputed"])
    X, y, rows, columns = labelled_rows(model, X, y, groups)
    voters = VoteColumns.of(X) if isinstance(model, str) else voters_of(model)
    classes = _known_classes(model, classes)
    rows, named = held_out_votes(model, voters, X, y, rows)
    _require_among(named, classes)
    n_classes = 2 if classes is None else max(2, len(classes))
    found = tune_dirichlet(rows, ledger, [HELD_OUT], predictor, n_classes, concentration, margin)
    return DirichletVote(
        posterior=found.posterior,
        certificate=beside_constant(found.certificate, y, rows.weights),
        untrained_bound=cast(float, found.untrained_bound),
        _voters=voters,
        _classes=classes,
        columns=columns,
    )


def tune_dirichlet(
    rows: Rows,
    ledger: Ledger,
    assumptions: Sequence[str],
    predictor: str,
    n_classes: int = 2,
    concentration: Any = None,
    margin: Any = None,
) -> Certified:
    """Train and certify a Dirichlet on rows of `(votes, y)`, with the classes numbered from 0.

    `n_classes` is the number that the voters can name on any row, or 2 if that is unknown. The
    other arguments are those of `certify_dirichlet`.
    """
    one_of("predictor", predictor, ("deterministic", "gibbs"))
    if is_gibbs := predictor == "gibbs":
        if margin is not None:
            raise ValueError("margin is for the deterministic predictor, and not the Gibbs one")
        margin = 0
    concentration = _CONCENTRATIONS if concentration is None else concentration
    totals = check_list("concentration", concentration, _CONCENTRATION)
    margins = check_list("margin", _MARGINS if margin is None else margin, _MARGIN)
    voters, occurring = rows.data[0].shape[1], int(max(map(np.max, rows.data))) + 1
    if occurring > _MOST_CLASSES:
        raise ValueError(f"the votes and y hold more than {_MOST_CLASSES:,} classes")
    # Pooling the rival classes and meeting them singly are two bounds on the Gibbs predictor's
    # loss. For the deterministic vote they are two losses, and so a choice.
    ways = [occurring] if is_gibbs else sorted({2, n_classes})

    def problem(concentration: float, margin: Any, classes: int) -> Problem:
        met = occurring if classes > 2 else 2
        return Problem.exact(
            lambda posterior, batch: _risks(posterior.concentration, *batch, 0.5 + margin, met),
            rows,
            Dirichlet(np.full(voters, np.log(concentration / voters))),
            predictor=predictors.gibbs() if is_gibbs else predictors.vote(margin, classes=classes),
            delta=ledger,
            quantity=error_rate("" if rows.groups is None else "per group"),
            assumptions=assumptions,
            rows_at_once=max(1, _VOTES_AT_ONCE // voters),
        )

    def posterior_at(point: Any, concentration: float, **_: Any) -> Dirichlet:
        """The Dirichlet of log concentrations `point`, scaled with the prior's for warm starts."""
        return Dirichlet(point + max(0, np.log(concentration / voters)))

    def lists(total: float, margins: np.ndarray, margin: float, ways: list[int]) -> Any:
        """Build the search grids for the prior's concentration, the margin and the class count."""
        margin = float(np.clip(margin, margins[0], margins[-1]))
        return {
            "concentration": Listed(totals, log=True, start=total, search="walk"),
            "margin": Listed(margins, log=margins[0] > 0, start=margin),
            "classes": Listed(ways),
        }

    training: Any = {"coordinates": posterior_at, "steps": 100, "tol": 1e-2, "progress": False}
    total, point, spread = float(voters), np.zeros(voters), 0.0
    with float64():
        # A sparse prior drops a voter for good, so the walk thins the voters out gradually. A
        # margin would hold them all in place, so a first walk has almost none. With exactly none
        # it would need a compiled program of its own.
        if margins[-1] > 0:
            first = lists(total, 1e-9 * margins, 0, ways[-1:])
            thinned = search_lists(problem, first, point, search="snap", **training)
            total, point = thinned.settings["concentration"], thinned.variables
            spread = _spread(float(thinned.posterior.concentration.sum()), ways[-1])
        found = tune(problem, lists(total, margins, spread / 2, ways), point, **training)
        # Equal weights are the most concentrated prior, with the margin that suits it.
        classes = found.settings["classes"]
        margin = margins[abs(margins - 2.5 * _spread(totals[-1], classes)).argmin()]
        equal = problem(totals[-1], margin, classes).with_ledger(found.certificate.ledger)
        found = found.unless(equal.certified(equal.prior))
    return dataclasses.replace(found, posterior=jax.tree.map(np.asarray, found.posterior))


def _spread(total: float, classes: int) -> float:
    """The standard deviation of a class's weight share against a tied rival, under a Dirichlet.

    `total` is the total concentration, spread evenly over the `classes`.
    """
    return (4 + 8 * total / classes) ** -0.5


def _known_classes(model: Any, declared: Any) -> np.ndarray | None:
    """The classes that the voters can name, as declared or as fitted, or None if unknown.

    They are never counted on the rows, which could lack a rare one.
    """
    models = model if isinstance(model, list | tuple) else [model]
    fitted = [each.classes_ for each in models if hasattr(each, "classes_")]
    known = np.unique(np.concatenate(fitted)) if len(fitted) == len(models) else None
    if declared is None:
        return known
    if np.ndim(declared) != 1 or not len(declared):
        raise ValueError(f"classes must list the labels that voters can name, got {declared!r:.60}")
    classes = np.unique(column("classes", declared))
    _require_among([] if known is None else known.tolist(), classes)
    return classes


def _require_among(labels: list[Any], classes: np.ndarray | None) -> None:
    if classes is not None and (strangers := set(labels) - set(classes.tolist())):
        raise ValueError(f"a voter can name {strangers.pop()!r}, which is not among the classes")
