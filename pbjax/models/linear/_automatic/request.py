"""What is asked of a certified classifier, and what comes back."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._issuing import issue
from pbjax.certificates._theorems import Bound
from pbjax.models._encoding import SCALINGS, Encoder, Inputs
from pbjax.models._sample import Sample
from pbjax.models.linear._automatic.machine import Machine
from pbjax.models.linear._kernels import Kernel

_GAMMAS = {
    "rbf": 2.0 ** np.arange(-6, 7),
    "poly": 2.0 ** np.arange(-4, 3),
    "linear": np.ones(1),
}
SCHEMA = (
    "The columns, their types (number or text), the settings and the seed would be the same for "
    "any sample. Keeping the best of several runs voids the guarantee."
)
_DECLARED = "The declared scales and classes were known beforehand, not read off these rows."


@dataclasses.dataclass(frozen=True)
class Request:
    """The user's settings, checked.

    Attributes:
        ranges: The lowest and highest value of each numeric column, if they were declared.
        classes: The numbers of the classes, ascending, if they were declared.
    """

    delta: float
    kernel: str
    predictor: str
    ranges: tuple[np.ndarray, np.ndarray] | None
    classes: np.ndarray | None

    def kernels(self) -> list[Kernel]:
        """The fixed list of widths."""
        return [Kernel(self.kernel, float(gamma)) for gamma in _GAMMAS[self.kernel]]

    def encoders(self, seen: Inputs) -> list[Encoder]:
        """The scalings to choose from. A linear classifier stays linear in the user's columns."""
        if self.ranges is not None:
            return [Encoder.from_ranges(*self.ranges)]
        scalings = [s for s in SCALINGS if s != "log" or self.kernel == "rbf"]
        return [Encoder.learn(seen, scaling) for scaling in scalings]

    def known_classes(self, seen: np.ndarray) -> np.ndarray:
        """The classes that can be predicted. Rows of any other always count as errors."""
        return np.unique(seen) if self.classes is None else self.classes

    def issue(
        self, bound: Bound, risk: float, kl: float, sample: Sample, ledger: Ledger, margin: float
    ) -> Certificate:
        """The certificate for a posterior with this loss at `margin` on `sample`."""
        declared = self.ranges is not None or self.classes is not None
        assumptions = [*sample.assumptions, SCHEMA, *[_DECLARED] * declared]
        words = self.predictor, sample.quantity, assumptions
        theta = margin if self.predictor == "deterministic" else None
        return issue(bound, risk, kl, sample.n, ledger, *words, margin=theta)


@dataclasses.dataclass(frozen=True)
class Stage:
    """One Gaussian posterior, the classes that it scores, and the chance that it is used."""

    machine: Machine
    classes: np.ndarray
    share: float


@dataclasses.dataclass(frozen=True)
class Trained:
    """A posterior with its certificate.

    Attributes:
        stages: The Gaussians of which the posterior is a mixture. Mostly there is one.
        untrained_bound: The bound if the posterior had stayed equal to the prior.
        holdout: The test-set bound of a learned prior's mean.
    """

    stages: Sequence[Stage]
    certificate: Certificate
    untrained_bound: float
    holdout: Certificate | None
