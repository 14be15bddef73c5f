"""The training of `PACBayesRegressor(prior="origin")`: a Gaussian process on raw columns."""

import dataclasses
from typing import Annotated, Any

import numpy as np

from pbjax._rows import Rows
from pbjax.certificates import Certificate, Ledger
from pbjax.models._encoding import Encoder, Inputs
from pbjax.models._kernels import SCHEMA
from pbjax.models._regression import POWERS, seen_range
from pbjax.models.gp._losses import Loss
from pbjax.models.gp._models import ProcessRegressor, declared_range, predictions
from pbjax.models.gp._process import SparsePosterior, in_blocks
from pbjax.models.gp._training import certify, train
from pbjax.storage import Variants

_MOST_SHOWN = 20_000  # rows from which the scales are learned


@dataclasses.dataclass(frozen=True, eq=False)
class UncertifiedRegressor:
    """A process whose target's range was read off some rows, so that nothing bounds its loss."""

    posterior: SparsePosterior
    target_range: tuple[float, float]
    predictor: str

    certificate = None

    def predict(self, X: np.ndarray, *, return_std: bool = False) -> Any:
        means, deviations = in_blocks(self.posterior.marginals, X)
        values = predictions(means, deviations, self.predictor, self.target_range, True)
        return (values, deviations) if return_std else values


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
    """Fit a process to shuffled rows of (Inputs, y).

    Unlabelled rows, or else a few reserved ones, give the columns' scales and categories. A loss
    that lacks its range trains on the range of the reserved targets, and gets no certificate.
    """
    if bound == "empirical_bernstein" and loss not in POWERS:
        raise ValueError(f"bound={bound!r} is for the absolute and squared losses")
    ends, assumptions = target_range, [SCHEMA, *declared_range(target_range)]
    lacks_range, middle = loss in POWERS and ends is None, {}
    if unlabelled is None or lacks_range:
        # A twentieth of the examples, but 32 if that is no more than a fifth.
        cut = min(1000, max(1, rows.n // 20, min(32, rows.n // 5)))
        reserved, rows = rows.examples(0, cut), rows.examples(cut)
        ends = seen_range(reserved.data[1]) if lacks_range else ends
        middle = {"mean": np.quantile(reserved.data[1], 0.5, method="lower")}
        shown = reserved.thinned(_MOST_SHOWN).data[0]
    if unlabelled is not None:
        shown = unlabelled[:_MOST_SHOWN]
        assumptions.append("The unlabelled rows are independent of the labelled ones.")

    # Numbers get a standard deviation of 1, which is the scale of a warp. Indicators are 0 or 1.
    sized, encoder = Loss.of_regression(loss, band, ends), Encoder.learn(shown, "standard")
    encoder = dataclasses.replace(encoder, gain=encoder.gain / encoder.indicator, indicator=1.0)
    prior = sized.default_prior(kernel, max(1.0, _points(encoder, shown).var(axis=0).sum()))
    inputs, y = rows.data
    rows = rows.with_data((_points(encoder, inputs), np.clip(y, *ends) if ends else y))
    prior = dataclasses.replace(prior, **middle)
    posterior, ledger = train(rows, sized, prior, Ledger.of(delta), predictor)
    if lacks_range and ends:
        return TableProcess(encoder, UncertifiedRegressor(posterior, ends, predictor))
    certificate = certify(posterior, rows, sized, ledger, predictor, assumptions, bound)
    return TableProcess(encoder, ProcessRegressor(certificate, posterior, ends))


def _points(encoder: Encoder, inputs: Inputs) -> np.ndarray:
    """The encoded rows, or a column of zeros if they have none, as texts that never repeat do."""
    points = encoder(inputs)
    return points if points.shape[1] else np.zeros((len(inputs), 1))
