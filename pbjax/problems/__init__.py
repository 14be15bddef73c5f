"""A bounded loss, rows and a prior, on which any posterior trains and is certified."""

from pbjax._rows import Rows
from pbjax.certificates._claim import Measurement
from pbjax.problems._problem import Problem

__all__ = ["Measurement", "Problem", "Rows"]
