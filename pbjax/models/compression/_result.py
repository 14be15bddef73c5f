"""A compressed model with its certificate, and the kinds of classifier that it may hold."""

import copy
import dataclasses
from typing import Annotated, Any, Self

import numpy as np

from pbjax._numerics.reduction import blocks
from pbjax._rows import column, in_order
from pbjax.certificates import Certificate
from pbjax.models._fitting import Fingerprints
from pbjax.models._kernels import Kernel, as_matrix
from pbjax.models._networks.network import Columns, Network, StoredWeights, with_columns
from pbjax.problems import WithCertificate
from pbjax.storage import Labels, Stored, TableModel, Variants, require_match

_ROWS_PER_BLOCK = 2048
_NEEDS = {StoredWeights: ("apply_fn", "params"), Fingerprints: ("model", "X")}  # in `load`


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """A classifier that always predicts its one class. scikit-learn cannot fit a single class."""

    classes_: Labels

    def predict(self, X: Any) -> np.ndarray:
        return np.repeat(self.classes_, len(X))


@dataclasses.dataclass(frozen=True, eq=False)
class KernelMachine:
    """A kernel classifier, which predicts the class with the largest Σ coefficient·κ(x, landmark).

    Attributes:
        centre: What is subtracted from a row before it meets the landmarks.
        coefficients: Landmarks × classes.
    """

    kernel: Kernel
    centre: np.ndarray
    landmarks: np.ndarray
    coefficients: np.ndarray
    classes_: Labels

    def predict(self, X: Any) -> np.ndarray:
        X = as_matrix(X)
        if X.shape[1] != len(self.centre):
            raise ValueError(f"X has {X.shape[1]} columns, and the model takes {len(self.centre)}")
        scores = (
            self.kernel(X[rows] - self.centre, self.landmarks) @ self.coefficients
            for rows in blocks(len(X), _ROWS_PER_BLOCK)
        )
        return self.classes_[np.concatenate([each.argmax(axis=1) for each in scores])]

    def _check_loaded(self) -> None:
        require_match(self.coefficients.shape[1:] == self.classes_.shape, "scores and classes")
        self.predict(self.centre[None])


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CompressedModel(WithCertificate, Stored, format="pbjax compressed model"):
    """A deterministic classifier with a compression bound on the error rate of its `predict`.

    A file holds no code. For a network, `load` takes the function again as `apply_fn`, and an
    example of its structure as `params`. For a scikit-learn estimator, call `save(path, X=X)` with
    enough rows to tell it from others, and `load(path, model=model, X=X)` with the fitted `model`.

    Attributes:
        certificate: The guarantee.
        picked: The numbers of the rows that `pick_to_learn` trained it on, in the order picked.
            For `learn_code` it is None.
    """

    certificate: Certificate
    picked: np.ndarray | None = None
    _classifier: Annotated[
        Any,
        Variants(
            constant=Constant, fingerprint=Fingerprints, kernel=KernelMachine, network=StoredWeights
        ),
    ]
    _columns: Columns = None

    @property
    def model(self) -> Any:
        """A copy of a network's parameters, or else of the fitted classifier."""
        found = self._classifier
        return found.params if isinstance(found, Network) else copy.deepcopy(found)

    def predict(self, X: Any) -> np.ndarray:
        """Predict each row's class. Named columns are matched by name."""
        return column("the prediction", self._classifier.predict(with_columns(X, self._columns)))

    def _detach(self, *, X: Any = None) -> Self:
        classifier = self._classifier
        if isinstance(classifier, Network):
            classifier = StoredWeights.of(classifier)
        elif not isinstance(classifier, Constant | KernelMachine):
            if X is None:
                raise ValueError(
                    "a scikit-learn estimator cannot be stored. Pass some rows as X=: the file "
                    "then holds a fingerprint of its predictions, and load takes it and them "
                    "again, as model= and X="
                )
            classifier = _fingerprint(classifier, X)
        return dataclasses.replace(self, _classifier=classifier)

    def _attach(self, **given: Any) -> Self:
        needed = _NEEDS.get(type(stored := self._classifier), ())
        if {name for name, value in given.items() if value is not None} != set(needed):
            names = " and ".join(f"{name}=" for name in needed)
            raise ValueError(f"in Python, load must be given {names or 'nothing'} beside this file")
        if isinstance(stored, StoredWeights):
            network = stored.restore(given["apply_fn"], given["params"], None)
            return dataclasses.replace(self, _classifier=network)
        if isinstance(stored, Fingerprints):
            if _fingerprint(given["model"], given["X"]) != stored:
                raise ValueError("model does not predict on X as the saved one did")
            return dataclasses.replace(self, _classifier=given["model"])
        return self

    def _table_model(self) -> TableModel:
        if not isinstance(self._classifier, KernelMachine):
            raise ValueError("only the compressed model of a KernelLearner predicts from a table")
        (names,) = self._columns or (None,)
        return TableModel(self, len(self._classifier.centre), names)


def _fingerprint(model: Any, X: Any) -> Fingerprints:
    X = in_order(X, getattr(model, "feature_names_in_", None))
    return Fingerprints.of([column("a prediction", model.predict(X))])
