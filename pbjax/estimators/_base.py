"""The base of the estimators on tables: it shuffles the rows, and notes their columns."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import bdtrc
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from pbjax._rows import Rows, column_names, in_order
from pbjax._rows.repeats import number_groups
from pbjax._rows.splitting import row_hashes, shuffle_by_content
from pbjax.estimators._columns import as_frame, as_inputs, numbering_columns, warn_of_singles
from pbjax.models._encoding import Encoder, Inputs
from pbjax.storage import Json, Stored, TableModel, require_match


@dataclasses.dataclass(frozen=True, kw_only=True)
class EstimatorFile:
    """The fields that every tabular estimator saves to its file.

    A subclass adds the attributes that were learned, in the order in which `_adopt` takes them.
    """

    settings: Json
    columns: tuple[str, ...] | None
    is_text: tuple[bool, ...]
    left_out: tuple[int, ...] = ()
    table: Json = None

    @classmethod
    def learned(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if not field.kw_only]

    def blank_row(self) -> Inputs:
        """One row of zeros and missing texts, on which a loaded model is tried."""
        texts = sum(self.is_text)
        return Inputs(np.zeros((1, len(self.is_text) - texts)), np.full((1, texts), None))

    def _check_loaded(self) -> None:
        names, table = self.columns or (), self.table
        require_match(self.columns is None or len(names) == len(self.is_text), "columns and names")
        if table is not None:
            check_table(table, [*names, table["target"], *table.get("ignored", [])])
            numeric = {name for name, text in zip(names, self.is_text, strict=True) if not text}
            units, dates = table.get("units", {}), table.get("dates", {})
            are_texts = all(isinstance(text, str) for text in [*units.values(), *dates.values()])
            has_mark = table.get("decimal") in (None, ".", ",")
            require_match(are_texts and has_mark and set(dates) <= numeric, "columns and formats")


def check_table(table: Json, used: Iterable[str]) -> None:
    """Raise unless `table`, a saved description of the training file, lists the `used` columns."""
    columns = table["columns"]
    are_names = isinstance(columns, list) and all(isinstance(name, str) for name in columns)
    if not (isinstance(table["named"], bool) and are_names and set(used) <= set(columns)):
        raise ValueError("its columns are not those of its table")


def settings_of(model: BaseEstimator) -> dict[str, Any]:
    """An estimator's settings as JSON. A random generator becomes None, since it has moved on."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple | range):
            return [*map(plain, value)]
        if isinstance(value, np.random.RandomState):
            return None
        return np.asarray(value).tolist() if hasattr(value, "__array__") else value

    return {name: plain(value) for name, value in model.get_params().items()}


class TableEstimator(Stored, BaseEstimator):
    """The base class of estimators on numeric and text columns, with missing values."""

    random_state: int | np.random.RandomState | None
    _is_text: np.ndarray
    _left_out: Sequence[int] = ()  # the positions among the numeric columns that count as 0
    _table_layout: dict[str, Any] | None = None  # of the file that `pbjax certify` trained on

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.non_deterministic = self._is_drawn()
        return tags

    def _is_drawn(self) -> bool:
        """Whether `predict` is the Gibbs predictor: as certified, or before a fit as set."""
        return getattr(getattr(self, "certificate_", None) or self, "predictor", None) == "gibbs"

    def _encoder(self) -> Encoder | None:
        """The encoder that knows the categories seen in training."""
        raise NotImplementedError

    def _shuffled_rows(
        self, frame: pd.DataFrame, is_text: np.ndarray, labels: np.ndarray, groups: Any
    ) -> Rows:
        """Build shuffled `Rows` of `(Inputs, labels)`, with any row-ID column set to 0."""
        inputs = as_inputs(frame, is_text)
        warn_of_singles(frame.loc[:, is_text])
        names, numbers = frame.columns[~is_text], number_groups(groups, len(frame))
        inputs.numbers[:, numbering_columns(inputs, names, labels, numbers)] = 0
        rows = Rows.labelled((inputs.numbers, inputs.texts), labels, groups=groups)
        if rows.n < 2:
            cause = "there is 1 sample" if groups is None else "all rows are in one group"
            raise ValueError(f"{cause}: a certificate needs many independent ones")
        rows = rows.shuffled(self._rng())
        return rows.with_data((inputs[rows.index], labels[rows.index]), checked=False)

    def _unlabelled(
        self, given: Any, frame: pd.DataFrame, is_text: np.ndarray, rows: Rows
    ) -> Inputs | None:
        """The `unlabelled` argument of `fit`, checked against X and in a random order."""
        if given is None:
            return None
        others = as_frame(given)
        are_named = hasattr(given, "columns") and all(isinstance(name, str) for name in frame)
        if others.shape[1] != frame.shape[1] or (are_named and [*others] != [*frame]):
            raise ValueError(
                f"unlabelled must have the {frame.shape[1]} columns of X, in the same order"
            )
        if len(others) < 2:
            raise ValueError("unlabelled needs at least 2 rows")
        inputs = as_inputs(others, is_text)
        inputs.numbers[:, _blanked(frame, is_text, rows)] = 0
        _require_other_rows(inputs, rows.data[0])
        return inputs[shuffle_by_content([inputs.numbers, inputs.texts], None, self._rng())]

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(check_random_state(self.random_state).randint(2**31, size=4))

    def _note_columns(self, X: Any, frame: pd.DataFrame, is_text: np.ndarray, rows: Rows) -> None:
        validate_data(self, X if hasattr(X, "columns") else frame, skip_check_array=True)
        self._is_text, self._table_layout = is_text, None
        self._left_out = _blanked(frame, is_text, rows)

    def _inputs(self, X: Any) -> Inputs:
        check_is_fitted(self)
        names = getattr(self, "feature_names_in_", ())
        if len(names) and set(names) == set(column_names(X) or ()):
            X = in_order(X, names)
        frame = as_frame(X)
        named = X if hasattr(X, "columns") else frame
        validate_data(self, named, skip_check_array=True, reset=False)
        inputs = as_inputs(frame, self._is_text)
        inputs.numbers[:, list(self._left_out)] = 0
        if (encoder := self._encoder()) is None:
            return inputs
        for change in _changes(encoder, inputs[:10_000], frame.columns, self._is_text):
            warnings.warn(
                f"{change}. The certificate covers only rows like the training rows.", stacklevel=3
            )
        return inputs

    def _detach(self) -> EstimatorFile:
        check_is_fitted(self)
        contents: Any = self._contents
        return contents(
            *(getattr(self, name) for name in contents.learned()),
            settings=settings_of(self),
            columns=self._table_model().names,
            is_text=self._is_text,
            left_out=self._left_out,
            table=self._table_layout,
        )

    @classmethod
    def _from_contents(cls, contents: EstimatorFile) -> Self:
        model = cls(**contents.settings)
        is_text = model._is_text = np.array(contents.is_text, bool)
        model.n_features_in_, model._table_layout = len(is_text), contents.table
        model._left_out = [range(np.sum(~is_text)).index(k) for k in contents.left_out]
        if contents.columns is not None:
            model.feature_names_in_ = np.array(contents.columns, object)
        model._adopt(*(getattr(contents, name) for name in contents.learned()))
        return model

    def _table_model(self) -> TableModel:
        names = self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else None
        return TableModel(self, self.n_features_in_, names, self._is_text, self._table_layout)


def _blanked(frame: pd.DataFrame, is_text: np.ndarray, rows: Rows) -> list[int]:
    """Find the numeric columns that vary in `frame` but have been set to 0 throughout `rows`."""
    zeros, places = np.flatnonzero(~rows.data[0].numbers.any(axis=0)), np.flatnonzero(~is_text)
    return [k for k in zeros.tolist() if frame.iloc[:, places[k]].nunique() > 1]


def _changes(
    encoder: Encoder, inputs: Inputs, names: pd.Index, is_text: np.ndarray
) -> Iterator[str]:
    """Yield a warning for each column of `inputs` that is clearly unlike the training data."""
    # Twice the usual share of strange categories, and then more than chance would add.
    usual = 2 * encoder.rare + 0.1 + 0.5 / np.sqrt(len(inputs))
    for name, share, most in zip(names[is_text], encoder.unseen(inputs), usual, strict=True):
        if share > most:
            yield f"{share:.0%} of column {name!r} is not among the categories seen in training"
    drifts, numeric = abs(encoder.drift(inputs)), names[~is_text].tolist()
    for k in np.flatnonzero(encoder.gain):
        name, values = numeric[k], inputs.numbers[:, k]
        # In training a drift is at most 1. Repeats of a value are no further evidence.
        if drifts[k] > 1.25 and drifts[k] > 1.25 + 6 / np.sqrt(len(np.unique(values))):
            yield f"Column {name!r} is far from its values in training, as if in other units"
        elif not encoder.flagged[k] and len(values) >= 5 and np.isnan(values).all():
            yield f"Column {name!r} is empty, and had no gaps in training"


def _require_other_rows(unlabelled: Inputs, labelled: Inputs) -> None:
    """Raise if the unlabelled and the labelled inputs share far more rows than chance explains.

    There are two tests. For independent tables, a row of A appears in B no more often than a row of
    B repeats within B. And of the rows that occur exactly twice overall, at most about half have
    one copy in each table. The second test detects even a few shared rows if nothing else repeats.
    """
    tables = [pd.Series(row_hashes([rows.numbers, rows.texts])) for rows in (unlabelled, labelled)]
    counts = pd.concat(tables).value_counts()
    twice = counts.index[counts == 2]
    across = np.sum(twice.isin(tables[0]) & twice.isin(tables[1]))
    is_shared = bdtrc(across - 1, len(twice), 0.5) < 1e-6
    for rows, table in itertools.permutations(tables):
        found, chance = rows.isin(table).mean(), table.duplicated(keep=False).mean()
        spread = np.sqrt(found * (1 / len(rows) + 2 * chance / len(table)))
        is_shared |= found > chance + 0.02 + 5 * spread
    if is_shared:
        raise ValueError(
            "unlabelled repeats rows of X. The prior may not see the rows of the bound, not even "
            "their inputs: give other rows, or leave it out"
        )
