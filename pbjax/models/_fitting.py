"""What models share: padding, so that compiled code is reused, and fingerprints of code."""

import hashlib
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from pbjax._numerics.precision import float64

_BLOCK = 1024  # rows


class Fingerprints(NamedTuple):
    """Stands in a file for classifiers that are code: a digest of each one's predictions."""

    digests: tuple[str, ...]

    @classmethod
    def of(cls, predictions: Iterable[np.ndarray]) -> Self:
        texts = (json.dumps(labels.tolist(), default=str) for labels in predictions)
        return cls(tuple(hashlib.sha256(text.encode()).hexdigest() for text in texts))


def rounded_size(count: int) -> int:
    """The next number from `count` up that is 4, 5, 6 or 7 times a power of 2."""
    step = 1 << max(0, count.bit_length() - 3)
    return -(-count // step) * step


def pad_to(array: np.ndarray, *lengths: int) -> np.ndarray:
    """Pad the leading dimensions of `array` with zeros, up to `lengths`."""
    shape = (*lengths, *array.shape[len(lengths) :])
    return np.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])


def in_blocks(fn: Callable[..., Any], *arrays: np.ndarray) -> Any:
    """Apply `fn` to the rows in float64, in blocks of one size, so that it compiles only once."""
    n = len(arrays[0])
    places = np.arange(-(-n // _BLOCK) * _BLOCK).reshape(-1, _BLOCK) % n
    with float64():
        parts = [jax.device_get(fn(*(array[block] for array in arrays))) for block in places]
    return jax.tree.map(lambda *results: np.concatenate(results)[:n], *parts)
