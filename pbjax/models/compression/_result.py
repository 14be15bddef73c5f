"""A compressed model with its certificate, and the kinds of classifier that it may hold."""

import copy
import dataclasses
from typing import Any, Self

import numpy as np

from pbjax._numerics.reduction import blocks
from pbjax._rows import column
from pbjax.certificates import Certificate
from pbjax.models._certified import Certified
from pbjax.models._model_file import Storable
from pbjax.models.linear._kernels import Kernel, as_matrix
from pbjax.models.neural._network import Apply, Network
from pbjax.models.neural._result import Probe
from pbjax.models.neural._rows import Arrays, Columns, with_columns
from pbjax.models.neural._scoring import fixed_classes
from pbjax.storage._archive import FilePath

_ROWS_PER_BLOCK = 2048


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """Always names the one class in `classes_`. scikit-learn cannot learn from a single class."""

    classes_: np.ndarray

    def predict(self, X: Any) -> np.ndarray:
        return np.repeat(self.classes_, len(X))


@dataclasses.dataclass(frozen=True, eq=False)
class KernelMachine:
    """Names the class with the largest Σ coefficient·κ(x, landmark).

    Attributes:
        centre: What is subtracted from a row before it meets the landmarks.
        coefficients: Landmarks × classes.
    """

    kernel: Kernel
    centre: np.ndarray
    landmarks: np.ndarray
    coefficients: np.ndarray
    classes_: np.ndarray

    def predict(self, X: Any) -> np.ndarray:
        X = as_matrix(X)
        if X.shape[1] != len(self.centre):
            raise ValueError(f"X has {X.shape[1]} columns, and the model takes {len(self.centre)}")
        scores = (
            self.kernel(X[rows] - self.centre, self.landmarks) @ self.coefficients
            for rows in blocks(len(X), _ROWS_PER_BLOCK)
        )
        return self.classes_[np.concatenate([each.argmax(axis=1) for each in scores])]


@dataclasses.dataclass(frozen=True, eq=False)
class FixedNetwork:
    """A network that scores each row alone, and the probe by which a file recognises it."""

    network: Network
    probe: Probe | None

    @classmethod
    def of(cls, network: Network, inputs: Arrays) -> Self:
        return cls(network, Probe.of(network, inputs.tree))

    def predict(self, X: Any) -> np.ndarray:
        return fixed_classes(self.network, {}, Arrays.of(X))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CompressedModel(Certified, Storable):
    """One deterministic classifier. The certificate is about `predict`.

    Attributes:
        certificate: The guarantee.
        picked: The numbers of the rows that `pick_to_learn` trained it on, in the order picked.
            For `learn_code` it is None.
    """

    certificate: Certificate
    picked: np.ndarray | None = None
    _classifier: Any
    _columns: Columns = None

    @property
    def model(self) -> Any:
        """A copy of a network's parameters, or else of the fitted classifier."""
        found = self._classifier
        return found.network.params if isinstance(found, FixedNetwork) else copy.deepcopy(found)

    def predict(self, X: Any) -> np.ndarray:
        """Each row's class. Named columns are matched by name."""
        return column("the prediction", self._classifier.predict(with_columns(X, self._columns)))

    def save(self, path: FilePath, *, X: Any = None) -> None:
        """Write the model and its certificate to one file. That of a kernel holds the picked rows.

        A scikit-learn estimator cannot be stored without running code from the file. For one, pass
        enough rows `X` to tell it from others: the file then holds a digest of its predictions.
        """
        self._save(path, X=X)

    @classmethod
    def load(
        cls,
        path: FilePath,
        *,
        apply_fn: Apply | None = None,
        params: Any = None,
        model: Any = None,
        X: Any = None,
    ) -> Self:
        """Read what `save` wrote.

        Args:
            path: The file.
            apply_fn: For a network, the function that was certified.
            params: For a network, its structure, such as a fresh initialisation.
            model: For a scikit-learn estimator, the fitted `model` that was certified.
            X: For that too, the rows that were given to `save`.
        """
        return cls._load(path, apply_fn=apply_fn, params=params, model=model, X=X)
