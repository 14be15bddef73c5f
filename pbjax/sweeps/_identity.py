"""Digests by which two runs, or two processes, know that they make the same sweep."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from importlib import metadata
from typing import Any

import jax
import numpy as np

from pbjax._numerics.checks import on_host
from pbjax._numerics.compilation import Structure
from pbjax._numerics.programs import Program
from pbjax.sweeps._grid import Grid


def identity(grid: Grid, program: Program, keep: int | None) -> dict[str, str]:
    """A digest of each part of a sweep, by the words for that part."""
    import pbjax

    names = [[axis.name, axis.kind] for axis in grid.axes]
    arrays = [[axis.values, axis.weights] for axis in grid.axes]
    steps = re.sub(r"0x[0-9a-f]+", "", repr(Structure(program.jaxpr)))
    libraries = [f"{name} {metadata.version(name)}" for name in ("jax", "optax")]
    return {
        "axes": _digest([*(word for pair in names for word in pair), *jax.tree.leaves(arrays)]),
        "delta": _digest([grid.delta, grid.delta_mc or 0.0]),
        "key": _digest(jax.tree.leaves(grid.key)),
        "keep": _digest([keep or 0]),
        "precision": str(program.result[0].dtype),
        "function": _digest([steps]),
        "data": _digest(program.constants),
        "software": ", ".join([f"pbjax {pbjax.__version__}", *libraries]),
    }


def _digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        array = np.frombuffer(part.encode(), np.uint8) if isinstance(part, str) else on_host(part)
        digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def from_all_processes(value: np.ndarray) -> np.ndarray:
    """Every process's array, stacked. All must call this together."""
    from jax.experimental import multihost_utils

    return np.asarray(multihost_utils.process_allgather(value))


def require_agreement(parts: dict[str, str], chunk: Sequence[int]) -> None:
    """Raise in every process unless all of them were asked for the same sweep."""
    parts = parts | {"batch_size or checkpoint": str(chunk)}
    digests = np.array([[*bytes.fromhex(_digest([part]))] for part in parts.values()], np.uint8)
    differs = (from_all_processes(digests) != digests).any(axis=(0, 2))
    if differs.any():
        raise ValueError(
            f"the processes differ in the sweep's {[*parts][differs.argmax()]}. Make the same call "
            "in each, or pass devices=jax.local_devices() to let each sweep on its own"
        )
