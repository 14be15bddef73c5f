"""The classification sets that scikit-learn bundles."""

from pbjax.data._columns import type_columns
from pbjax.data._errors import DataError, listing, show
from pbjax.data._names import LABEL
from pbjax.data._options import Options
from pbjax.data._table import Table, make_table

EXAMPLES = ("digits", "iris", "wine", "breast_cancer")


def load_example(name: str) -> Table:
    """Loads a small classification set. Nothing is downloaded.

    Args:
        name: "digits", "iris", "wine" or "breast_cancer".

    Returns:
        The features, then the class under the name "label", numbered from 0 as in scikit-learn.

    Raises:
        DataError: The name is none of those.

    Examples:
        >>> load_example("iris").frame.shape
        (150, 5)
    """
    if name not in EXAMPLES:
        raise DataError(f"there is no example {show(name)}; the examples are {listing(EXAMPLES)}")
    from sklearn import datasets

    bunch = getattr(datasets, f"load_{name}")()
    columns = dict(zip(map(str, bunch.feature_names), bunch.data.T, strict=True))
    columns[LABEL] = bunch.target
    notes = [f"scikit-learn's {name} data"]
    return make_table(type_columns(columns, Options(), notes), True, notes)
