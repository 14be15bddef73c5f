"""`CoClustering` and `GraphClustering`."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from pbjax._numerics.checks import OPEN_UNIT, POSITIVE, count, one_of, scalar
from pbjax._rows import column, column_names, in_order
from pbjax.certificates import Ledger
from pbjax.estimators._base import check_table, settings_of
from pbjax.estimators._identifiers import distinct_items, identifier_columns, item_positions
from pbjax.models.coclustering import Ratings
from pbjax.models.coclustering._clustering import competing_bounds, require_predictor
from pbjax.models.coclustering._estimator import ClusterSettings, FittedClustering, train
from pbjax.models.coclustering._initial_clusterings import cell_shape
from pbjax.models.coclustering._ratings import Scale, checked_sizes
from pbjax.storage import (
    Json,
    Stored,
    TableModel,
    require_match,
)

_UNDECLARED = 10**9
_TENTHS = tuple(k / 10 for k in range(11))


class _File(NamedTuple):
    """What a clustering's file holds. `table` describes the file that it was trained on, if any."""

    settings: Json
    items: tuple[Json, ...]
    trained: FittedClustering
    names: tuple[str, ...] = ()
    table: Json = None

    def _check_loaded(self) -> None:
        predictor = self.trained.predictor
        sides, scale = predictor.assignments, Scale.of(predictor.scale.labels, predictor.scale.loss)
        require_predictor(self.trained.certificate.predictor, scale)
        clusters = [size for _, size in map(np.shape, sides)] * (2 if len(sides) == 1 else 1)
        require_match(predictor.cells.shape == (*clusters, len(scale.labels)), "clusters and cells")
        require_match(
            [len(side) - 1 for side in sides] == [*map(len, self.items)], "items and rows"
        )
        if self.table is not None:
            check_table(self.table, self.table["used"])


def _checked_items(saved: list[Any]) -> np.ndarray:
    (items,) = distinct_items(identifier_columns([[item] for item in saved], 1), shared=False)
    if items.tolist() != saved:
        raise ValueError("its identifiers are not ascending")
    return items


class _Clusterer(Stored, BaseEstimator, format="pbjax clustering", version=3, contents=_File):
    """What clustering a table and clustering a graph share."""

    labels: Any
    loss: str
    delta: float
    prior: str
    beta: float | str
    bound: str
    predictor: str | None
    restarts: int
    steps: int
    choose_clusters: bool
    random_state: int | np.random.RandomState | None

    def _layout(self) -> tuple[tuple[int, ...], tuple[int, ...], str | None]:
        """The numbers of clusters, the declared shape, and the kind of graph if it is one."""
        raise NotImplementedError

    def fit(self, pairs: Any, ratings: Any, *, groups: str | None = None) -> Self:
        """Train the posterior and certify it.

        Args:
            pairs: An array or DataFrame with each entry's identifiers: whole numbers or text.
            ratings: Each entry's value. With a numerical loss it may lie between two labels.
            groups: Only "independent", which vouches that equal entries are chance. Otherwise
                entries that seem to hold copies get the looser of two bounds.
        """
        clusters, shape, graph = self._layout()
        settings = self._checked_settings(clusters, shape)
        columns = identifier_columns(pairs, len(clusters))
        items = distinct_items(columns, shared=graph is not None)
        seen = [len(known) for known in items] * (2 if graph else 1)
        if any(map(int.__gt__, seen, shape)):
            raise ValueError(f"pairs has {tuple(seen)} different items, but {shape} are declared")
        given: dict[str, Any] = {"labels": self.labels, "loss": self.loss, "groups": groups}
        entries = Ratings(item_positions(columns, items), ratings, shape=seen, graph=graph, **given)
        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31, size=4))
        return self._adopt(train(entries, settings, rng), items, column_names(pairs))

    def predict(self, pairs: Any) -> np.ndarray:
        """The certified predictor's rating for each entry. An unseen item counts as typical."""
        probabilities = self.predict_proba(pairs)
        return self._trained.predictor.predictions(self.certificate_.predictor, probabilities)

    def predict_proba(self, pairs: Any) -> np.ndarray:
        """The Gibbs predictor's probability of each label in `scale_`, for each entry."""
        found, loops = self._places(pairs)
        if len(found) >= 20 and np.any((found < 0).mean(axis=0) > 0.9):
            warnings.warn(
                "nearly all identifiers in a column of pairs are new: are the columns in order?",
                stacklevel=2,
            )
        return self._trained.predictor.probabilities(found, loops)

    def score(self, pairs: Any, ratings: Any) -> float:
        """The mean loss of `predict` in the ratings' units, negated so that more is better."""
        predicted, scale = self.predict(pairs), self._trained.predictor.scale
        values = scale.values(column("ratings", ratings, len(predicted)))
        return -scale.worst * float(scale.losses(values, scale.values(predicted)).mean())

    def _places(self, pairs: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """Each item's row, or −1, and for a graph which entries join a node to itself."""
        check_is_fitted(self)
        columns = identifier_columns(in_order(pairs, self._names), self.cells_.ndim - 1)
        found = item_positions(columns, self.items_)
        return found, columns[0] == columns[1] if len(self.items_) == 1 else None

    def _checked_settings(
        self, clusters: tuple[int, ...], shape: tuple[int, ...]
    ) -> ClusterSettings:
        scale, delta = Scale.of(self.labels, self.loss), scalar("delta", self.delta, OPEN_UNIT)
        predictor = self.predictor or ("mean" if scale.power else "mode")
        require_predictor(predictor, scale)
        competing_bounds(self.bound, scale, Ledger.of(delta))
        one_of("prior", self.prior, ("combinatorial", "learned"))
        if isinstance(beta := self.beta, str):
            one_of("beta, if it is no number,", beta, ("bound", "validation"))
        else:
            beta = scalar("beta", beta, POSITIVE)
        if self.choose_clusters and (self.prior, beta) != ("combinatorial", "bound"):
            raise ValueError('choose_clusters needs prior="combinatorial" and beta="bound"')
        return ClusterSettings(
            n_clusters=clusters,
            shape=shape,
            delta=delta,
            learns_prior=self.prior == "learned",
            beta=beta,
            bound=self.bound,
            predictor=predictor,
            restarts=count("restarts", self.restarts),
            steps=count("steps", self.steps),
            chooses_clusters=bool(self.choose_clusters),
        )

    def _adopt(
        self, trained: FittedClustering, items: tuple[np.ndarray, ...], names: Sequence[str] | None
    ) -> Self:
        self._names, self._table_layout = names, None
        self._trained, self.items_, self.beta_ = trained, items, trained.beta
        self.assignments_ = tuple(side[:-1] for side in trained.predictor.assignments)
        self.cells_, self.scale_ = trained.predictor.cells, np.array(trained.predictor.scale.labels)
        self.certificate_, self.holdout_ = trained.certificate, trained.holdout
        self.untrained_bound_, self.n_clusters_ = trained.untrained_bound, self.cells_.shape[:-1]
        return self

    def _detach(self, *, table: Json = None) -> _File:
        check_is_fitted(self)
        items, names = tuple(each.tolist() for each in self.items_), tuple(self._names or ())
        return _File(settings_of(self), items, self._trained, names, table or self._table_layout)

    @classmethod
    def _from_contents(cls, contents: _File) -> Self:
        own: Any = GraphClustering if len(contents.items) == 1 else CoClustering
        if cls is not _Clusterer and not issubclass(cls, own):
            raise ValueError(f"its settings are not those of a {cls.__name__}")
        model = (own if cls is _Clusterer else cls)(**contents.settings)
        items = tuple(map(_checked_items, contents.items))
        model._adopt(contents.trained, items, contents.names or None)
        model._table_layout = contents.table
        return model

    def _table_model(self) -> TableModel:
        return TableModel(
            self, names=self._names, layout=self._table_layout, takes_identifiers=True
        )


class CoClustering(_Clusterer):
    """Predicts a table's missing entries from soft clusters of its rows and of its columns.

    Args:
        n_clusters: The number of clusters along each axis. There may be more than two axes.
        shape: The most items that each axis can have, known beforehand. The default of 10⁹ each
            costs (k − 1)/2 nats for every factor of e by which it is too large.
        labels: The rating scale, known beforehand. Each cell predicts one of these.
        loss: "absolute", "squared" or "zero_one".
        delta: The probability that the certificate may fail.
        prior: "combinatorial", or "learned" on a random three quarters of the entries.
        beta: The weight of the loss against the KL. "bound" picks it for the tightest certificate,
            and "validation" for the best predictions. Or give a number.
        bound: "seeger", "empirical_bernstein", or "best" for the smaller, at δ/2 each.
        predictor: "gibbs" draws each prediction. Its "mean", the default, has the same bound. Its
            "median", or for the 0/1 loss its "mode", the default there, has twice the bound.
        restarts: The number of starts for each β.
        steps: The number of block updates in each run.
        choose_clusters: Whether `n_clusters` is only the most, and the bound picks the numbers.
            That choice is charged.
        random_state: The seed of the splits and starts. It does not fix Gibbs draws.

    Attributes:
        certificate_: The guarantee about `predict`, in the ratings' units or their square.
        items_: For each axis, the identifiers seen, ascending.
        assignments_: For each axis, those items' probabilities of each cluster.
        n_clusters_: The number of clusters along each axis, as given or as chosen.
        cells_: Each cell's probability of each label in `scale_`, the ascending labels.
        beta_: The β that was used. It is 0 if a learned prior was best left as it is.
        untrained_bound_: With a learned prior, the bound at posterior = prior.
        holdout_: With a learned prior, the kl bound of its predictor. Relying on both costs both δ.
    """

    def __init__(
        self,
        n_clusters: Sequence[int] = (10, 10),
        *,
        shape: Sequence[int] | None = None,
        labels: Sequence[Any] = (1, 2, 3, 4, 5),
        loss: str = "absolute",
        delta: float = 0.05,
        prior: str = "combinatorial",
        beta: float | str = "bound",
        bound: str = "best",
        predictor: str | None = None,
        restarts: int = 4,
        steps: int = 40,
        choose_clusters: bool = False,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.n_clusters, self.shape, self.labels, self.loss = n_clusters, shape, labels, loss
        self.delta, self.prior, self.beta, self.bound = delta, prior, beta, bound
        self.predictor, self.restarts, self.steps = predictor, restarts, steps
        self.choose_clusters, self.random_state = choose_clusters, random_state

    def _layout(self) -> tuple[tuple[int, ...], tuple[int, ...], None]:
        axes = len(checked_sizes("n_clusters", self.n_clusters))
        shape = [_UNDECLARED] * axes if self.shape is None else self.shape
        return cell_shape(self.n_clusters, axes), checked_sizes("shape", shape, axes), None


class GraphClustering(_Clusterer):
    """Predicts the weights of a graph's edges from one soft clustering of its nodes.

    The pairs must be sampled whatever their weight, so absent edges count, with the weight 0. The
    other settings and the attributes are those of `CoClustering`, with one axis of items.

    Args:
        n_clusters: The number of clusters.
        n_nodes: The most nodes that the graph can have, known beforehand. The default is 10⁹.
        directed: Whether the order of a pair matters. If not, give each sampled pair once.
        labels: The weights that a cell may predict, which span all weights.
    """

    def __init__(
        self,
        n_clusters: int = 10,
        *,
        n_nodes: int | None = None,
        directed: bool = False,
        labels: Sequence[Any] = _TENTHS,
        loss: str = "squared",
        delta: float = 0.05,
        prior: str = "combinatorial",
        beta: float | str = "bound",
        bound: str = "best",
        predictor: str | None = None,
        restarts: int = 4,
        steps: int = 40,
        choose_clusters: bool = False,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.n_clusters, self.n_nodes, self.directed = n_clusters, n_nodes, directed
        self.labels, self.loss, self.delta, self.prior, self.beta = labels, loss, delta, prior, beta
        self.bound, self.predictor, self.restarts, self.steps = bound, predictor, restarts, steps
        self.choose_clusters, self.random_state = choose_clusters, random_state

    def _layout(self) -> tuple[tuple[int, ...], tuple[int, ...], str]:
        k = count("n_clusters", self.n_clusters)
        n = _UNDECLARED if self.n_nodes is None else count("n_nodes", self.n_nodes)
        return cell_shape((k, k), 2), (n, n), "directed" if self.directed else "undirected"
