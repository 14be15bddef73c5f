"""Certified estimators that predict a table's entries or a graph's edges by clustering."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from pbjax._numerics.checks import array_without_mask, count
from pbjax._rows import column, column_names, in_order
from pbjax.estimators._base import check_table, settings_of
from pbjax.models._tallies import checked_clusters, checked_sizes
from pbjax.models.coclustering._clustering import checked_predictor
from pbjax.models.coclustering._ratings import Ratings, Scale
from pbjax.models.coclustering._training import FittedClustering, Settings, Training
from pbjax.storage import Json, Stored, TableModel, require_match

_UNDECLARED = 10**9


class _File(NamedTuple):
    """The saved fields of a clustering estimator. `table` describes any training file."""

    settings: Json
    items: tuple[Json, ...]
    trained: FittedClustering
    names: tuple[str, ...] = ()
    table: Json = None

    def _check_loaded(self) -> None:
        predictor = self.trained.predictor
        sides, scale = predictor.assignments, Scale.of(predictor.scale.labels, predictor.scale.loss)
        checked_predictor(self.trained.certificate.predictor, scale)
        clusters = [size for _, size in map(np.shape, sides)] * (2 if len(sides) == 1 else 1)
        require_match(predictor.cells.shape == (*clusters, len(scale.labels)), "clusters and cells")
        require_match([len(x) - 1 for x in sides] == [*map(len, self.items)], "items and rows")
        if self.table is not None:
            check_table(self.table, self.table["used"])


def _checked_items(saved: list[Any]) -> np.ndarray:
    (items,) = _distinct_items(_identifier_columns([[item] for item in saved], 1), shared=False)
    if items.tolist() != saved:
        raise ValueError("its identifiers are not ascending")
    return items


class _Clusterer(
    Settings, Stored, BaseEstimator, format="pbjax clustering", version=3, contents=_File
):
    """The base class of `CoClustering` and `GraphClustering`."""

    def _layout(self) -> tuple[tuple[int, ...], tuple[int, ...], str | None]:
        """Return each axis's cluster count and most items, and the kind of graph or None."""
        raise NotImplementedError

    def fit(self, pairs: Any, ratings: Any, *, groups: str | None = None) -> Self:
        """Train the posterior and certify it.

        Args:
            pairs: An array or DataFrame with each entry's identifiers: whole numbers or text.
            ratings: Each entry's value. With a numerical loss it may lie between two labels.
            groups: None, or "independent" to declare that equal entries are equal by chance. With
                None, data that seem duplicated get the looser of the bounds with and without
                duplicates.
        """
        clusters, shape, graph = self._layout()
        training = Training(self, clusters, shape, graph)
        columns = _identifier_columns(pairs, len(clusters))
        items = _distinct_items(columns, shared=graph is not None)
        seen = [len(known) for known in items] * (2 if graph else 1)
        if any(map(int.__gt__, seen, shape)):
            raise ValueError(f"pairs has {tuple(seen)} different items, but {shape} are declared")
        given: Any = {"labels": self.labels, "loss": self.loss, "graph": graph, "groups": groups}
        entries = Ratings(_item_positions(columns, items), ratings, shape=seen, **given)
        return self._adopt(training.fit(entries), items, column_names(pairs))

    def predict(self, pairs: Any) -> np.ndarray:
        """Predict each ID pair's rating by the certified predictor. A new ID counts as average."""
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
        losses = scale.losses(values, scale.values(predicted))
        return -scale.quantity.range[1] * float(losses.mean())

    def _places(self, pairs: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the row and column IDs' indices among those seen in `fit` (−1 if unseen).

        A second result marks the pairs that are self-loops in a graph. It is None for a table.
        """
        check_is_fitted(self)
        columns = _identifier_columns(in_order(pairs, self._names), self.cells_.ndim - 1)
        found = _item_positions(columns, self.items_)
        return found, columns[0] == columns[1] if len(self.items_) == 1 else None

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
        return TableModel(self, 0, self._names, layout=self._table_layout, takes_identifiers=True)


@dataclasses.dataclass(eq=False, repr=False)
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
        bound: "seeger", "kl_variance", "empirical_bernstein", or "best" for the loss.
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
        holdout_: With a learned prior, its hold-out bound. Relying on both costs both δ.
    """

    n_clusters: Sequence[int] = (10, 10)
    _: dataclasses.KW_ONLY
    shape: Sequence[int] | None = None

    def _layout(self) -> tuple[tuple[int, ...], tuple[int, ...], None]:
        axes = len(checked_sizes("n_clusters", self.n_clusters))
        shape = [_UNDECLARED] * axes if self.shape is None else self.shape
        return checked_clusters(self.n_clusters, axes), checked_sizes("shape", shape, axes), None


@dataclasses.dataclass(eq=False, repr=False)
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

    n_clusters: int = 10
    _: dataclasses.KW_ONLY
    n_nodes: int | None = None
    directed: bool = False
    labels: Sequence[Any] = tuple(k / 10 for k in range(11))
    loss: str = "squared"

    def _layout(self) -> tuple[tuple[int, ...], tuple[int, ...], str]:
        k = count("n_clusters", self.n_clusters)
        n = _UNDECLARED if self.n_nodes is None else count("n_nodes", self.n_nodes)
        return checked_clusters((k, k), 2), (n, n), "directed" if self.directed else "undirected"


def _identifier_columns(pairs: Any, axes: int) -> list[np.ndarray]:
    """The identifiers along each axis, as integers or as text."""
    if not isinstance(pairs, pd.DataFrame | np.ndarray):
        pairs = np.array(pairs, object)  # NumPy would turn the numbers beside text into text
    if pairs.ndim != 2 or pairs.shape[1] != axes or not len(pairs):
        raise ValueError(
            f"pairs must have a row of {axes} identifiers for each entry, got shape {pairs.shape}"
        )
    by_place = pairs.iloc if isinstance(pairs, pd.DataFrame) else array_without_mask("pairs", pairs)
    return [_as_integers_or_text(np.asarray(by_place[:, axis]), axis) for axis in range(axes)]


def _as_integers_or_text(values: np.ndarray, axis: int) -> np.ndarray:
    if (missing := pd.isna(values)).any():
        raise ValueError(f"column {axis} of pairs is missing (NaN) at index {missing.argmax()}")
    kind = pd.api.types.infer_dtype(values)
    if kind == "string":
        return values.astype(object, copy=False)
    if kind == "integer" and values.min() >= -(2**63) and values.max() < 2**63:
        return values.astype(np.int64, copy=False)
    if kind in ("floating", "mixed-integer-float"):
        numbers = values.astype(np.float64)
        if np.all((abs(numbers) < 2**53) & (numbers == np.round(numbers))):
            return numbers.astype(np.int64)
    raise ValueError(
        f"column {axis} of pairs must be all text, or all whole numbers that fit in 64 bits; it "
        f"holds {kind} values such as {values[:1].tolist()[0]!r}"
    )


def _distinct_items(columns: list[np.ndarray], shared: bool) -> tuple[np.ndarray, ...]:
    """The sorted distinct identifiers of each axis, pooled into one array if `shared`."""
    if shared:
        if len({names.dtype for names in columns}) > 1:
            raise ValueError("one end of the edges is text, and the other is numbers")
        columns = [np.concatenate(columns)]
    return tuple(np.sort(pd.unique(names)) for names in columns)


def _item_positions(columns: list[np.ndarray], items: tuple[np.ndarray, ...]) -> np.ndarray:
    """Each identifier's position among the items of its axis, or −1."""
    found = np.empty((len(columns[0]), len(columns)), np.int32)
    for axis, names in enumerate(columns):
        known = items[axis % len(items)]
        if names.dtype != known.dtype:
            raise ValueError(
                f"column {axis} of pairs holds identifiers like {names[:1].tolist()[0]!r}, but "
                f"the model knows ones like {known[:1].tolist()[0]!r}"
            )
        found[:, axis] = pd.Index(known).get_indexer(names)
    return found
