"""An estimator on tables that has a model file."""

import os
from typing import Self

from sklearn.utils.validation import check_is_fitted

from pbjax.estimators import _storage
from pbjax.estimators._base import TableEstimator


class StoredEstimator(TableEstimator):
    """Adds `save` and `load`."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model and its certificate to one file, which holds training rows."""
        check_is_fitted(self)
        _storage.write(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` or `pbjax certify --save` wrote, in any release so far."""
        return _storage.read(cls, path)[0]
