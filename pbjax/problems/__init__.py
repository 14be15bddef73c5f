"""A bounded loss, rows and a prior, on which any posterior trains and is certified."""

from pbjax._rows import Rows
from pbjax.certificates import Measurement
from pbjax.problems._certified import Certified, WithCertificate
from pbjax.problems._problem import Problem
from pbjax.problems._tuning import Listed, Tuned, search_lists, tune

__all__ = [
    "Certified",
    "Listed",
    "Measurement",
    "Problem",
    "Rows",
    "Tuned",
    "WithCertificate",
    "search_lists",
    "tune",
]
