"""Train and certify any posterior, given a bounded loss, a data set and a prior."""

from pbjax._rows import Rows
from pbjax.certificates import Measurement
from pbjax.problems._certified import Certified, WithCertificate
from pbjax.problems._draws import DRAWS, Fixed, Subsample, Tolerance
from pbjax.problems._ensemble import Ensemble
from pbjax.problems._losses import DrawnLoss
from pbjax.problems._problem import Problem
from pbjax.problems._training import adam
from pbjax.problems._tuning import Listed, Tuned, search_lists, tune

__all__ = [
    "DRAWS",
    "Certified",
    "DrawnLoss",
    "Ensemble",
    "Fixed",
    "Listed",
    "Measurement",
    "Problem",
    "Rows",
    "Subsample",
    "Tolerance",
    "Tuned",
    "WithCertificate",
    "adam",
    "search_lists",
    "tune",
]
