"""The kernels and the scalings from which an estimator chooses."""

import numpy as np

from pbjax.models._encoding import SCALINGS, Encoder, Inputs
from pbjax.models._kernels import KERNELS as KERNELS
from pbjax.models._kernels import SCHEMA as SCHEMA
from pbjax.models._kernels import Kernel as Kernel
from pbjax.models._kernels import as_matrix as as_matrix

_GAMMAS = {"rbf": 2.0 ** np.arange(-6, 7), "poly": 2.0 ** np.arange(-4, 3), "linear": np.ones(1)}


def kernels_to_try(name: str) -> list[Kernel]:
    """The fixed list of widths from which an estimator chooses, for encoded rows."""
    return [Kernel(name, float(gamma)) for gamma in _GAMMAS[name]]


def encoders_to_try(name: str, seen: Inputs) -> list[Encoder]:
    """The scalings from which an estimator chooses. A linear model stays linear in the columns."""
    scalings = [scaling for scaling in SCALINGS if scaling != "log" or name == "rbf"]
    return [Encoder.learn(seen, scaling) for scaling in scalings]
