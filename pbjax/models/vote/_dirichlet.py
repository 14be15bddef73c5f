"""A vote whose weights have a Dirichlet posterior, for voters that never saw the rows."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

import numpy as np
from scipy.special import softmax
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from pbjax._numerics.checks import array_without_mask, one_of
from pbjax._rows import Rows, column, column_names, in_order, unpacked
from pbjax.certificates import Ledger
from pbjax.certificates._baseline import beside_constant
from pbjax.certificates._holdout import require_labels
from pbjax.certificates._leaks import as_new_to
from pbjax.models.vote._dirichlet_training import Lists, Training
from pbjax.models.vote._ensemble import HELD_OUT, Vote, columns_of, rows_of, voters_of
from pbjax.models.vote._stored_voters import Fingerprints, StoredTrees
from pbjax.posteriors import Dirichlet
from pbjax.storage import (
    Labels,
    Variants,
)

_MOST_CLASSES = 1000


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class VoteColumns(BaseEstimator):
    """Voters that are given by their predictions, as the columns of X.

    Attributes:
        n_features_in_: Their number. It and their names are what `validate_data` reads.
        is_text: Whether their labels are text.
    """

    n_features_in_: int = dataclasses.field(metadata={"stored": "width"})
    feature_names_in_: tuple[str, ...] | None = dataclasses.field(metadata={"stored": "names"})
    is_text: bool

    @classmethod
    def of(cls, X: Any) -> Self:
        matrix = _matrix(X)
        return cls(matrix.shape[1], column_names(X), isinstance(matrix[0, 0], str))

    def __len__(self) -> int:
        return self.n_features_in_

    def votes(self, X: Any) -> Iterator[np.ndarray]:
        matrix = _matrix(X := in_order(X, self.feature_names_in_))
        validate_data(self, X, reset=False, skip_check_array=True)
        for k, labels in enumerate(matrix.T):
            labels = column(f"the vote of voter {k}", labels)
            kinds = set(map(type, labels if labels.dtype == object else labels[:1]))
            if any(issubclass(kind, str) != self.is_text for kind in kinds):
                wanted = "text" if self.is_text else "numbers"
                raise ValueError(f"the votes in column {k} must be {wanted}")
            yield np.array(labels.tolist()) if labels.dtype == object else labels


def _matrix(X: Any) -> np.ndarray:
    matrix = np.array(X, object) if isinstance(X, list | tuple) else array_without_mask("X", X)
    if matrix.ndim != 2 or not matrix.size:
        raise ValueError(f"X must hold the votes as rows × voters, got shape {matrix.shape}")
    return matrix


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DirichletVote(Vote, format="pbjax dirichlet vote"):
    """A majority vote whose weights are drawn from a Dirichlet, or are its mean.

    Attributes:
        posterior: That Dirichlet.
        weights: Its mean.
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

    def predict(self, X: Any) -> np.ndarray:
        """The class with the most weight. The Gibbs predictor draws new weights for each row."""
        return super().predict(X)

    def _winners(self, X: Any) -> np.ndarray:
        labels, totals = self._tallies(X, np.exp(self.posterior.log_concentration))
        require_among(labels.tolist(), self._classes)
        is_drawn = self.certificate.predictor == "gibbs"
        return labels[drawn_winners(totals) if is_drawn else totals.argmax(axis=0)]


def drawn_winners(totals: np.ndarray) -> np.ndarray:
    """The winner of each row under fresh weights, from classes × rows of total concentrations.

    The classes' weights are in proportion to independent Gamma draws of these shapes. Those are
    compared as logarithms, since at a small shape they underflow.
    """
    rng = np.random.default_rng()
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
        margin: The same for the deterministic vote's margin γ: by default 16 from 0.0022 to 0.4.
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
    ledger, lists = (
        Ledger.of(delta, choices=choices),
        Lists.checked(predictor, concentration, margin),
    )
    X, y, given = unpacked(X, y, groups)
    if isinstance(model, str):
        one_of("model", model, ["precomputed"])
    voters = VoteColumns.of(X) if isinstance(model, str) else voters_of(model)
    if not len(y := column("y", y, rows_of(X))):
        raise ValueError("y is empty: the bound needs at least one row")
    X = in_order(X, columns := columns_of(model, X))
    known = _classes_of(model)
    classes = known if classes is None else _declared(classes)
    require_among([] if known is None else known.tolist(), classes)
    votes, truth = _numbered(voters.votes(X), y, classes)
    if isinstance(model, str):  # equal votes are no equal rows
        rows = given or Rows(np.arange(len(y)), groups=groups)
    else:
        models = model if isinstance(model, list | tuple) else [model]
        rows = as_new_to(models, X, y, given or Rows.labelled(X, y, groups=groups))
    posterior, certificate, untrained = Training(
        votes=votes,
        y=truth,
        rows=rows,
        n_classes=None if classes is None else len(classes),
        lists=lists,
        ledger=ledger,
        assumptions=[HELD_OUT],
    ).run()
    return DirichletVote(
        posterior=posterior,
        certificate=beside_constant(certificate, y, rows.weights),
        untrained_bound=untrained,
        _voters=voters,
        _classes=classes,
        columns=columns,
    )


def _classes_of(model: Any) -> np.ndarray | None:
    """Those that fitted voters know. Counting them on the rows could miss a rare one."""
    models = model if isinstance(model, list | tuple) else [model]
    if not all(hasattr(each, "classes_") for each in models):
        return None
    return np.unique(np.concatenate([each.classes_ for each in models]))


def _declared(classes: Any) -> np.ndarray:
    if np.ndim(classes) != 1 or not len(classes):
        raise ValueError(f"classes must list the labels that voters can name, got {classes!r:.60}")
    return np.unique(column("classes", classes))


def require_among(labels: list[Any], classes: np.ndarray | None) -> None:
    if classes is not None and (strangers := set(labels) - set(classes.tolist())):
        raise ValueError(f"a voter can name {strangers.pop()!r}, which is not among the classes")


def _numbered(
    votes: Iterator[np.ndarray], y: np.ndarray, classes: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Rows × voters of votes, and the labels, with the classes numbered from 0."""
    numbers: dict[Any, int] = {}

    def number(labels: np.ndarray) -> np.ndarray:
        require_labels(labels, y)
        named, places = np.unique(labels, return_inverse=True)
        codes = [numbers.setdefault(label, len(numbers)) for label in named.tolist()]
        if len(numbers) > _MOST_CLASSES:
            raise ValueError(f"the votes and y hold more than {_MOST_CLASSES:,} classes")
        return np.array(codes, np.int16)[places]

    matrix = np.column_stack([number(labels) for labels in votes])
    require_among([*numbers], classes)
    return matrix, number(y)
