"""The training of `PACBayesRegressor(prior="origin")`: a Gaussian process on raw columns.

A few reserved rows, or unlabelled ones, give the columns' scales and categories. All other rows
train the posterior and certify it.
"""

import dataclasses
from typing import Annotated, Any

import numpy as np

from pbjax._rows import Rows
from pbjax.certificates import Certificate
from pbjax.models._encoding import Encoder, Inputs
from pbjax.models.gp._fit import declared_range, default_prior, regression_loss, theorems_for
from pbjax.models.gp._grid import HYPERPARAMETERS
from pbjax.models.gp._losses import REGRESSION_LOSSES as REGRESSION_LOSSES
from pbjax.models.gp._predictors import (
    ProcessRegressor,
    UncertifiedRegressor,
)
from pbjax.models.gp._training import INDUCING, Settings, train, train_and_certify
from pbjax.models.linear._kernels import SCHEMA
from pbjax.models.linear._regressor import POWERS, seen_range
from pbjax.storage import (
    Variants,
)

_MOST_RESERVED, _MOST_SHOWN = 1000, 20_000
_UNLABELLED = "The unlabelled rows are independent of the labelled ones."


@dataclasses.dataclass(frozen=True)
class TableProcess:
    """A process, and the map from a table's rows to its inputs."""

    encoder: Encoder
    process: Annotated[
        ProcessRegressor | UncertifiedRegressor,
        Variants(certified=ProcessRegressor, uncertified=UncertifiedRegressor),
    ]

    holdout = untrained_bound = None  # no prior was learned

    @property
    def certificate(self) -> Certificate | None:
        return self.process.certificate

    def predict(self, inputs: Inputs, *, return_std: bool = False) -> Any:
        return self.process.predict(_points(self.encoder, inputs), return_std=return_std)


def train_process(
    rows: Rows,
    unlabelled: Inputs | None,
    *,
    delta: float,
    kernel: str,
    loss: str,
    band: float | None,
    bound: str,
    predictor: str,
    target_range: tuple[float, float] | None,
) -> TableProcess:
    """Reserve rows for what was not given, and train the posterior on the rest.

    A loss that lacks its range trains on that of the reserved rows, and gets no certificate.
    """
    rows = getattr(rows, "rows", rows)
    ends, assumptions = target_range, [SCHEMA, *declared_range(target_range)]
    lacks_range, middle = loss in POWERS and ends is None, None
    if unlabelled is None or lacks_range:
        reserved, rows = rows.examples(0, _reserved(rows.n)), rows.examples(_reserved(rows.n))
        ends = seen_range(reserved.data[1]) if lacks_range else ends
        middle = float(np.quantile(reserved.data[1], 0.5, method="lower"))
        shown = reserved.thinned(_MOST_SHOWN).data[0]
    if unlabelled is not None:
        shown = unlabelled[:_MOST_SHOWN]
        assumptions.append(_UNLABELLED)

    sized, encoder = regression_loss(loss, band, ends), _unit_encoder(shown)
    prior = default_prior(kernel, max(1.0, _points(encoder, shown).var(axis=0).sum()), sized)
    settings = Settings(
        loss=sized,
        prior=prior if middle is None else dataclasses.replace(prior, mean=middle),
        learned=HYPERPARAMETERS,
        inducing=INDUCING,
        predictor=predictor,
        delta=delta,
        theorems=theorems_for(sized, bound),
        assumptions=assumptions,
    )
    X, y = _points(encoder, rows.data[0]), rows.data[1]
    if lacks_range and ends is not None:
        posterior, _ = train(X, np.clip(y, *ends), rows, settings)
        return TableProcess(encoder, UncertifiedRegressor(posterior, ends, predictor))
    posterior, certificate = train_and_certify(X, y, rows, settings)
    return TableProcess(encoder, ProcessRegressor(certificate, posterior, ends))


def _reserved(n: int) -> int:
    """A twentieth of the examples, but 32 if that is no more than a fifth."""
    return min(_MOST_RESERVED, max(1, n // 20, min(32, n // 5)))


def _unit_encoder(inputs: Inputs) -> Encoder:
    """Numbers get a deviation of 1, which is the scale of a warp. Indicators are 0 or 1."""
    encoder = Encoder.learn(inputs, "standard")
    return dataclasses.replace(encoder, gain=encoder.gain / encoder.indicator, indicator=1.0)


def _points(encoder: Encoder, inputs: Inputs) -> np.ndarray:
    """Texts that never repeat give no column, and a process needs one."""
    points = encoder(inputs)
    return points if points.shape[1] else np.zeros((len(inputs), 1))
