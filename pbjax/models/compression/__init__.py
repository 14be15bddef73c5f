"""One deterministic classifier, trained and certified on all rows, because it is short to describe.

`pick_to_learn` describes it by a few of the rows, and `learn_code` by a short message.
"""

from pbjax.models.compression._code import code_length, learn_code
from pbjax.models.compression._picking import KernelLearner, pick_to_learn
from pbjax.models.compression._result import CompressedModel

__all__ = ["CompressedModel", "KernelLearner", "code_length", "learn_code", "pick_to_learn"]
