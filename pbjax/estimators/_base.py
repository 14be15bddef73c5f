"""The base of the estimators on tables: it shuffles the rows, and warns of suspect ones."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import bdtrc
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from pbjax._rows import Rows
from pbjax._rows.groups import number_groups
from pbjax._rows.splitting import row_hashes, shuffle_by_content
from pbjax.estimators._columns import ABOUT_SINGLES, as_frame, as_inputs, share_of_singles
from pbjax.models._encoding import Encoder, Inputs
from pbjax.models._model_file import Storable
from pbjax.models._sample import Sample

_MANY_DUPLICATES, _MANY_SINGLES, _FEW_ROWS = 0.05, 0.6, 20


class TableEstimator(Storable, BaseEstimator):
    """An estimator on columns of numbers and text, with gaps."""

    random_state: int | np.random.RandomState | None
    _is_text: np.ndarray
    _table_layout: dict[str, Any] | None = None  # of the file that `pbjax certify` trained on

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _encoder(self) -> Encoder | None:
        """The encoder that knows the categories seen in training."""
        raise NotImplementedError

    def _shuffled(
        self, frame: pd.DataFrame, is_text: np.ndarray, labels: np.ndarray, groups: Any
    ) -> Sample:
        inputs = as_inputs(frame, is_text)
        rows = Rows.labelled((inputs.numbers, inputs.texts), labels, groups=groups)
        sample = Sample.shuffled(rows, inputs, labels, self._rng())
        if sample.n < 2:
            cause = "there is 1 sample" if groups is None else "all rows are in one group"
            raise ValueError(f"{cause}: a certificate needs many independent ones")
        return sample

    def _unlabelled(self, given: Any, frame: pd.DataFrame, is_text: np.ndarray) -> Inputs | None:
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
        _require_other_rows(inputs, as_inputs(frame, is_text))
        return inputs[shuffle_by_content([inputs.numbers, inputs.texts], None, self._rng())]

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(check_random_state(self.random_state).randint(2**31, size=4))

    def _note_columns(self, X: Any, frame: pd.DataFrame, is_text: np.ndarray) -> None:
        validate_data(self, X if hasattr(X, "columns") else frame, skip_check_array=True)
        self._is_text, self._table_layout = is_text, None

    def _inputs(self, X: Any) -> Inputs:
        check_is_fitted(self)
        frame = as_frame(X)
        named = X if hasattr(X, "columns") else frame
        validate_data(self, named, skip_check_array=True, reset=False)
        inputs = as_inputs(frame, self._is_text)
        if (encoder := self._encoder()) is None:
            return inputs
        for change in _changes(encoder, inputs[:10_000], frame.columns, self._is_text):
            warnings.warn(
                f"{change}. The certificate covers only rows like the training rows.", stacklevel=3
            )
        return inputs


def _changes(
    encoder: Encoder, inputs: Inputs, names: pd.Index, is_text: np.ndarray
) -> Iterator[str]:
    """The ways in which these rows are evidently unlike those that the encoder was shown."""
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


def check_sampling(frame: pd.DataFrame, is_text: np.ndarray, groups: Any) -> None:
    """Warn of copied rows, of columns like a row number, and of text that teaches nothing."""
    groups = None if groups is None else number_groups(groups, len(frame))
    share = _share_of_duplicates(frame, groups)
    if share >= _MANY_DUPLICATES and share >= 1.5 * _share_of_duplicates(
        _with_columns_shuffled(frame), groups
    ):
        warnings.warn(
            f"{share:.0%} of the rows are duplicates of others. The guarantee needs independent "
            "rows: chance repeats are fine, but copies need groups= or --group.",
            stacklevel=3,
        )
    if len(frame) > _FEW_ROWS:
        for (name, values), text in zip(frame.items(), is_text, strict=True):
            if text and values.count() > _FEW_ROWS and share_of_singles(values) > _MANY_SINGLES:
                warnings.warn(
                    f"Column {name!r} is text that seldom recurs, so the model can hardly use it. "
                    f"{ABOUT_SINGLES}. In pandas, to_numeric and to_datetime convert a column.",
                    stacklevel=3,
                )
            if not text and _follows_row_order(values):
                warnings.warn(
                    f"Column {name!r} follows the order of the rows, like a row number or a time, "
                    "and may give that order away. If so, leave it out, as --drop does.",
                    stacklevel=3,
                )


def _require_other_rows(unlabelled: Inputs, labelled: Inputs) -> None:
    """Raise if the two share far more rows than chance explains.

    Were they independent, a row of one would be found in the other no more often than a row of that
    other is found again in its own table. And of the rows that occur just twice, no more than about
    half would be once in each, which shows even a few shared rows if there are no other repeats.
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


def _share_of_duplicates(frame: pd.DataFrame, groups: np.ndarray | None) -> float:
    """The share of rows that repeat one in another group."""
    rows = pd.util.hash_pandas_object(frame, index=False).to_frame()
    within = 0 if groups is None else rows.assign(group=groups).duplicated().sum()
    return float(rows.duplicated().sum() - within) / len(rows)


def _with_columns_shuffled(frame: pd.DataFrame) -> pd.DataFrame:
    """A table whose repeats come from chance alone, as they do when columns have few levels."""
    rng = np.random.default_rng(0)
    return frame.apply(lambda column: rng.permutation(column.to_numpy()))


def _follows_row_order(values: pd.Series) -> bool:
    is_sorted = values.is_monotonic_increasing or values.is_monotonic_decreasing
    return bool(is_sorted and values.nunique() > len(values) / 2)
