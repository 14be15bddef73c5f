"""Cosine waves, in which a prior with independent coordinates is smooth over space or time."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy.fft import dct

from pbjax._numerics import checks


def cosine_waves(
    shape: Sequence[int], *, count: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """List the slowest cosine waves on the axes of an image or a signal, with their frequencies.

    Let a layer's weights be `waves @ coefficients`. Independent coefficients then make a smooth
    prior on the weights, and the waves that are left out cost no KL and no time. To change the
    prior's spectrum, multiply each wave by a function of its frequency.

    Args:
        shape: The lengths of the axes, such as (28, 28).
        count: How many waves to keep. By default they are a whole basis.

    Returns:
        The orthonormal waves, of shape (*shape, count), and each one's frequency in half periods
        across the longest axis. The first wave is constant, with the frequency 0.

    Example:
        >>> waves, frequencies = cosine_waves((28, 28), count=4)
        >>> waves.shape, frequencies.round(2).tolist()
        ((28, 28, 4), [0.0, 1.0, 1.0, 1.41])
    """
    lengths = [checks.count("each length in shape", length) for length in np.ravel(shape).tolist()]
    if not lengths or (count and count > math.prod(lengths)):
        raise ValueError(f"the shape {tuple(lengths)} has fewer than {count or 1} waves")
    numbers = np.indices(lengths).reshape(len(lengths), -1)
    frequencies = np.linalg.norm(numbers.T * max(lengths) / np.array(lengths), axis=1)
    slowest = np.argsort(frequencies.round(9), kind="stable")
    slowest = slowest if count is None else slowest[: checks.count("count", count)]
    along_axes = [
        dct(1.0 * (np.arange(length)[:, None] == k), type=3, axis=0, norm="ortho")
        for length, k in zip(lengths, numbers[:, slowest], strict=True)
    ]
    waves = functools.reduce(lambda so_far, axis: so_far[..., None, :] * axis, along_axes)
    return waves, frequencies[slowest]
