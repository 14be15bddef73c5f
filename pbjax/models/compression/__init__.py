"""Compression bounds: train one deterministic classifier on all rows, and certify it on them.

`pick_to_learn` compresses it to a few of the rows, and `learn_code` to a short code of its weights.
"""

from pbjax.models.compression._code import code_length, learn_code
from pbjax.models.compression._picking import KernelLearner, pick_to_learn
from pbjax.models.compression._result import CompressedModel

__all__ = ["CompressedModel", "KernelLearner", "code_length", "learn_code", "pick_to_learn"]
